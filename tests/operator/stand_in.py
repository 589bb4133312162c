"""A stand-in for the kubelet, which needs no root.

It runs the kuberefit container of each pod as a process, with the arguments, variables and volumes
that the pod's spec gives it. Each pod gets a loopback address of its own. Volumes are
filled again when the pod changes. A real kubelet also does that once a minute.
"""

import base64
import itertools
import os
import random
import re
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from kuberefit.net.address import Address
from kuberefit.net.kube import ApiError, Json, path
from tests.support.control_plane import ControlPlane, eventually, write_kubeconfig
from tests.support.programs import ROOT

# Read once: pytest changes the environment while the kubelet's thread starts pods.
INHERITED = {name: value for name, value in os.environ.items() if not name.startswith("KUBE")}


@dataclass
class RunningPod:
    name: str
    namespace: str
    ip: str
    folder: Path
    # The pod's resource version when its volumes were filled.
    filled_at: str = ""
    processes: list[subprocess.Popen[bytes]] = field(default_factory=list)

    @property
    def socket(self) -> str:
        return f"unix://{self.folder}/kuberefit/agent.sock"

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text()

    def start(self, command: Sequence[str | Path], **env: str) -> None:
        with (self.folder / "log").open("a") as log:
            process = subprocess.Popen(
                command, cwd=ROOT, env=INHERITED | env, stdout=log, stderr=log
            )
        self.processes.append(process)

    def stop(self) -> None:
        # The operator gives its Lease up, and a supervisor takes its agent along.
        if "-operator-" in self.name or "--supervise" in self.processes[0].args:
            self.processes[0].terminate()
            with suppress(subprocess.TimeoutExpired):
                self.processes[0].wait(10)
        for process in self.processes:
            process.kill()
            process.wait()


class Kubelet:
    def __init__(self, plane: ControlPlane, module: str, server: str | None) -> None:
        """`module` is run in place of the images' entry point, and `server` is the API to use."""
        self._plane, self._api = plane, plane.api
        self._module, self._server = module, server or plane.server
        self._pods: dict[str, RunningPod] = {}
        self._network = f"127.{random.randrange(1, 255)}.{random.randrange(256)}"
        self._hosts = itertools.count(2)
        self._addresses: dict[str, str] = {}
        self._closed, self._lock = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def address(self, name: str) -> str:
        """A pod has its Service's address, in place of cluster DNS and kube-proxy."""
        with self._lock:
            if name not in self._addresses:
                self._addresses[name] = f"{self._network}.{next(self._hosts)}"
            return self._addresses[name]

    def pod(self, namespace: str, prefix: str) -> RunningPod:
        return eventually(lambda: self.running(namespace, prefix), f"pod {prefix} to start")[0]

    def running(self, namespace: str | None = None, prefix: str = "") -> list[RunningPod]:
        pods = list(self._pods.values())
        return [p for p in pods if namespace in (None, p.namespace) and p.name.startswith(prefix)]

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        for pod in self._pods.values():
            pod.stop()

    def _run(self) -> None:
        while not self._closed.is_set():
            listed = self._api.get("/api/v1/pods")
            wanted = {pod["metadata"]["uid"]: pod for pod in listed["items"] if _container(pod)}
            for uid in self._pods.keys() - wanted.keys():
                self._pods[uid].stop()
                del self._pods[uid]
            for uid, body in wanted.items():
                try:
                    if uid in self._pods:
                        self._fill_volumes(self._pods[uid], body)
                    else:
                        self._start(uid, body)
                except (ApiError, KeyError):
                    continue  # A Secret is not there yet, or is still empty.
            since = listed["metadata"]["resourceVersion"]
            next(self._api.watch("/api/v1/pods", 1, 120, resourceVersion=since), None)

    def _start(self, uid: str, body: Json) -> None:
        metadata, container = body["metadata"], _container(body)
        name, namespace, command = metadata["name"], metadata["namespace"], container["args"][0]
        # A Deployment's pod is named NAME-HASH-SUFFIX.
        service = name if command == "agent" else name.rsplit("-", 2)[0]
        folder = self._plane.folder / uid[:8]
        ip = self.address(f"{service}.{namespace}.svc")
        if command == "operator" and any(each.ip == ip for each in self.running()):
            ip = self.address(name)  # A second replica, which its Service does not lead to.
        pod = RunningPod(name, namespace, ip, folder)
        env = {each["name"]: self._value(each, body, pod) for each in container.get("env", ())}
        for source in container.get("envFrom", ()):
            data = self._secret(namespace, source["secretRef"]["name"])
            env = {name: value.decode() for name, value in data.items()} | env
        args = [re.sub(r"\$\((\w+)\)", lambda m: env[m[1]], arg) for arg in container["args"]]
        args = [arg.replace("=0.0.0.0", f"={pod.ip}") for arg in args]
        self._fill_volumes(pod, body)
        for mount in container["volumeMounts"]:
            if mount["mountPath"] == "/tmp":  # The other volumes may lie in this machine's.
                continue
            there, here = mount["mountPath"], folder / mount["name"]
            args = [re.sub(f"(^|=){there}", rf"\g<1>{here}", arg) for arg in args]
            env = {name: value.replace(f"{there}/", f"{here}/") for name, value in env.items()}
        if command == "agent":
            args.append(f"--kubeconfig={folder / 'kubeconfig'}")
        elif command == "operator":
            account = path("v1", "serviceaccounts", namespace, body["spec"]["serviceAccountName"])
            token = self._api.send("POST", f"{account}/token", {})["status"]["token"]
            env["KUBECONFIG"] = str(self._kubeconfig(folder, token))
        pod.start([sys.executable, "-m", self._module, *args], **env)
        self._pods[uid] = pod
        self._report_running(pod, container)

    def _report_running(self, pod: RunningPod, container: Json) -> None:
        state = {"running": {"startedAt": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")}}
        kind = "initContainerStatuses" if "restartPolicy" in container else "containerStatuses"
        states = [{"name": container["name"], "state": state}]
        status = {"phase": "Running", "podIP": pod.ip, kind: states}
        where = path("v1", "pods", pod.namespace, pod.name) + "/status"
        self._api.send("PATCH", where, {"status": status}, "merge-patch+json")

    def _kubeconfig(self, folder: Path, token: str) -> Path:
        authority = self._plane.authority if self._server.startswith("https") else None
        return write_kubeconfig(folder / "kubeconfig", self._server, token, authority)

    def _value(self, variable: Json, body: Json, pod: RunningPod) -> str:
        source = variable.get("valueFrom", {})
        if reference := source.get("fieldRef"):
            labels = {f"metadata.labels['{k}']": v for k, v in body["metadata"]["labels"].items()}
            fields = {"metadata.name": pod.name, "status.podIP": pod.ip, **labels}
            return fields.get(reference["fieldPath"], "")
        return variable["value"]

    def _fill_volumes(self, pod: RunningPod, body: Json) -> None:
        if pod.filled_at == body["metadata"]["resourceVersion"]:
            return
        for volume in body["spec"]["volumes"]:
            self._fill(pod.folder / volume["name"], volume, pod.namespace)
        if (token := pod.folder / "kuberefit-token/token").exists():
            self._kubeconfig(pod.folder, token.read_text())
        pod.filled_at = body["metadata"]["resourceVersion"]

    def _fill(self, folder: Path, volume: Json, namespace: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        files = {}
        if "secret" in volume:
            files = self._secret(namespace, volume["secret"]["secretName"])
            if items := volume["secret"].get("items"):
                files = {item["path"]: files[item["key"]] for item in items}
            if "address" in files:
                address = Address.parse(files["address"].decode())
                files["address"] = (
                    replace(address, host=self.address(address.host)).reveal().encode()
                )
        elif "configMap" in volume:
            body = self._api.get(path("v1", "configmaps", namespace, volume["configMap"]["name"]))
            files = {name: text.encode() for name, text in body["data"].items()}
        for name, data in files.items():
            (folder / "new").write_bytes(data)
            (folder / "new").replace(folder / name)

    def _secret(self, namespace: str, name: str) -> dict[str, bytes]:
        data = self._api.get(path("v1", "secrets", namespace, name))["data"]
        return {key: base64.b64decode(value) for key, value in data.items()}


def _container(pod: Json) -> Json:
    containers = [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]
    ours = [each for each in containers if "/kuberefit-" in each["image"]]
    return ours[-1] if ours else {}  # The sidecar follows the container that copies the library.
