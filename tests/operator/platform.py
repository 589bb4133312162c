"""The chart installed on a real API server, with processes that stand in for the pods."""

import base64
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from kuberefit.net.address import Address
from kuberefit.net.kube import API_VERSION, Api, Json, job_path, path
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit_operator import names
from tests.operator.stand_in import Kubelet, RunningPod
from tests.support.control_plane import Clients, ControlPlane, eventually
from tests.support.programs import ROOT

CHART = ROOT / "charts/kuberefit"
SYSTEM = "kuberefit-system"
OPERATOR = "kuberefit-operator"
# One replica, since processes start slowly.
RELEASE = ("kuberefit", CHART, "-n", SYSTEM, "--set=operator.replicas=1")
CONTROLLERS = (
    "deployment",
    "replicaset",
    "garbagecollector",
    "job",
    "namespace",
    "resourcequota",
    "serviceaccount",
    "serviceaccount-token",
)


def http(url: str, data: bytes | None = None) -> bytes | None:
    """The body of a 200, else None."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(url, data, timeout=60) as response:
            return response.read()
    except urllib.error.URLError:
        return None


def probe(pod: RunningPod, route: str) -> bytes | None:
    return http(f"http://{pod.ip}:{names.HTTP_PORT}{route}")


def pod_manifest(name: str, labels: dict[str, str]) -> Json:
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": labels},
        "spec": {"containers": [{"name": "main", "image": "workload"}]},
    }


@dataclass
class Platform:
    api: Api
    clients: Clients
    kubelet: Kubelet

    def operator(self) -> RunningPod:
        pod = self.kubelet.pod(SYSTEM, OPERATOR)
        eventually(lambda: probe(pod, "/readyz"), "the operator")
        return pod

    @contextmanager
    def operator_stopped(self) -> Iterator[None]:
        try:
            self.scale_operator(0)
            yield
        finally:
            self.scale_operator(1)

    def scale_operator(self, replicas: int) -> list[RunningPod]:
        self.patch(path("apps/v1", "deployments", SYSTEM, OPERATOR), spec={"replicas": replicas})
        eventually(lambda: len(self.kubelet.running(SYSTEM)) == replicas, f"{replicas} operators")
        pods = self.kubelet.running(SYSTEM)
        eventually(lambda: all(probe(pod, "/readyz") for pod in pods), "the operator")
        return pods

    def patch(self, where: str, **fields: object) -> Json:
        return self.api.send("PATCH", where, fields, "merge-patch+json")

    def namespace(self, name: str) -> str:
        self.api.send("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        eventually(lambda: self.api.find(path("v1", "serviceaccounts", name, "default")))
        return name

    def create_job(self, namespace: str, name: str, spec: Json | None = None) -> "Job":
        body = {"apiVersion": API_VERSION, "kind": "RefitJob", "metadata": {"name": name}}
        self.api.send("POST", job_path(namespace), body | ({"spec": spec} if spec else {}))
        return Job(self, namespace, name)


@dataclass
class Job:
    platform: Platform
    namespace: str
    name: str

    @property
    def body(self) -> Json:
        return self.platform.api.get(job_path(self.namespace, self.name))

    @property
    def status(self) -> Json:
        return self.body.get("status", {})

    def condition(self, kind: str) -> Json:
        return next((c for c in self.status.get("conditions", ()) if c["type"] == kind), {})

    def await_reason(self, kind: str, reason: str) -> Json:
        return self._await(lambda: (c := self.condition(kind)).get("reason") == reason and c)

    def await_status(self, **fields: object) -> None:
        self._await(lambda: fields.items() <= self.status.items())

    def set(self, **spec: object) -> None:
        """Change the spec, and wait until the operator has acted on it."""
        where = job_path(self.namespace, self.name)
        body = self.platform.api.send("PATCH", where, {"spec": spec}, "merge-patch+json")
        self.await_status(observedGeneration=body["metadata"]["generation"])

    def add_pods(self, **labels_by_name: dict[str, str]) -> list[RunningPod]:
        """Pods with the injected sidecar running, and nothing in the user's container."""
        for name, labels in labels_by_name.items():
            manifest = pod_manifest(name, labels | {names.JOB_LABEL: self.name})
            if "node" in labels:  # In the scheduler's place. No kubelet confirms its deletion.
                manifest["spec"] |= {"nodeName": labels["node"], "terminationGracePeriodSeconds": 0}
            self.platform.api.send("POST", path("v1", "pods", self.namespace), manifest)
        pods = [self.platform.kubelet.pod(self.namespace, name) for name in labels_by_name]
        eventually(lambda: all(probe(pod, "/healthz") for pod in pods), "the sidecars")
        return pods

    def remove_pod(self, name: str) -> None:
        self.platform.api.send("DELETE", path("v1", "pods", self.namespace, name), None)

    def delete(self) -> None:
        """The job and the user's pods."""
        self.platform.api.send("DELETE", path("v1", "pods", self.namespace), None)
        self.platform.api.send("DELETE", job_path(self.namespace, self.name), None)

    def secret(self, key: str, suffix: str = "") -> str:
        where = path("v1", "secrets", self.namespace, names.child(self.name) + suffix)
        return base64.b64decode(self.platform.api.get(where)["data"][key]).decode()

    def address(self, key: str = "address") -> Address:
        parsed = Address.parse(self.secret(key))
        return replace(parsed, host=self.platform.kubelet.address(parsed.host))

    def rendezvous(self) -> RendezvousClient:
        return RendezvousClient(self.address())

    def events(self) -> list[Json]:
        where = path("v1", "events", self.namespace)
        return self.platform.api.get(where, fieldSelector="source=kuberefit")["items"]

    def _await(self, check):
        try:
            return eventually(check)
        except AssertionError:
            raise AssertionError(f"The status stayed at {self.status}") from None


@contextmanager
def installed(
    plane: ControlPlane, *values: str, module: str = "kuberefit", server: str | None = None
) -> Iterator[Platform]:
    clients = Clients(plane.kubeconfig, plane.folder)
    clients.helm("install", *RELEASE, "--create-namespace", *values)
    plane.start_controllers(*CONTROLLERS)
    with closing(Kubelet(plane, module, server)) as kubelet:
        # With no kube-proxy, the API server gets to the webhook by the operator's own address.
        ip = kubelet.address(f"{OPERATOR}.{SYSTEM}.svc")
        spec = {"type": "ExternalName", "externalName": ip}
        where = path("v1", "services", SYSTEM, OPERATOR)
        plane.api.send("PATCH", where, {"spec": spec}, "merge-patch+json")
        platform = Platform(plane.api, clients, kubelet)
        platform.operator()
        yield platform
