"""Pods as KubeRay, JobSet, LeaderWorkerSet and Kueue make them from the examples' templates.

Those controllers do not run. Each function below adds what that controller's source adds.
"""

import base64
import copy
import json
import os
import signal
import ssl
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import jsonpatch
import pytest
import yaml
from kubernetes.utils import parse_quantity

from kuberefit.net.certificates import self_signed
from kuberefit.net.kube import path
from tests.operator.platform import pod_manifest, probe
from tests.operator.ranks import Engine, Trainer
from tests.support.control_plane import CommandFailed, eventually
from tests.support.programs import ROOT

NAMESPACE = "schedulers"
LWS = "leaderworkerset.sigs.k8s.io"
WEBHOOKS = path("admissionregistration.k8s.io/v1", "mutatingwebhookconfigurations", None)


@pytest.fixture(scope="module", autouse=True)
def namespace(platform):
    platform.namespace(NAMESPACE)


@contextmanager
def example(platform, name):
    """Yield an example's RefitJob, once it has been created, and its workload."""
    refitjob, workload, *_ = yaml.safe_load_all((ROOT / f"examples/{name}.yaml").read_text())
    job = platform.create_job(NAMESPACE, refitjob["metadata"]["name"], refitjob["spec"])
    try:
        yield job, workload
    finally:
        job.delete()


def from_template(template, name, labels=(), annotations=()):
    pod = {"apiVersion": "v1", "kind": "Pod", **copy.deepcopy(template)}
    pod["metadata"] |= {"name": name, "annotations": dict(annotations)}
    pod["metadata"]["labels"] |= dict(labels)
    return pod


def admit(platform, pod, **query):
    return platform.api.send("POST", path("v1", "pods", NAMESPACE), pod, **query)


def start(platform, pod):
    admit(platform, pod)
    running = platform.kubelet.pod(NAMESPACE, pod["metadata"]["name"])
    eventually(lambda: probe(running, "/healthz"), "the sidecar")
    return running


def sidecar_of(pod):
    return next(c for c in pod["spec"]["initContainers"] if c["name"] == "kuberefit-agent")


def await_why(pod, words):
    eventually(lambda: words in probe(pod, "/readyz?why").decode(), f"{pod.name}: {words}")


def ray_pod(rayjob, kind):
    cluster = rayjob["spec"]["rayClusterSpec"]
    group = cluster["headGroupSpec"] if kind == "head" else cluster["workerGroupSpecs"][0]
    labels = {
        "ray.io/is-ray-node": "yes",
        "ray.io/cluster": "rayjob-x7k2p",
        "ray.io/node-type": kind,
        "ray.io/group": group.get("groupName", "headgroup"),
        "app.kubernetes.io/created-by": "kuberay-operator",
    }
    return from_template(group["template"], f"rayjob-{kind}", labels)


def test_a_rayjobs_pods_are_ready_until_an_engine_starts_and_then_gated(platform):
    with example(platform, "rayjob") as (_, rayjob):
        head, worker = (start(platform, ray_pod(rayjob, kind)) for kind in ("head", "worker"))
        eventually(lambda: probe(head, "/readyz") and probe(worker, "/readyz"), "Ready pods")
        with closing(Engine(worker)) as engine, closing((trainer := Trainer(worker)).publisher):
            await_why(worker, "holds no version")
            trainer.publish()
            await_why(worker, "ok")
            assert engine.holds(1)


@pytest.fixture(scope="module")
def jobsets(platform):
    """The path of JobSets, whose kind is known here with no schema."""
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1alpha2", "served": True, "storage": True}
    spec = {
        "group": "jobset.x-k8s.io",
        "scope": "Namespaced",
        "names": {"plural": "jobsets", "kind": "JobSet"},
        "versions": [version | {"schema": {"openAPIV3Schema": schema}}],
    }
    metadata = {"name": "jobsets.jobset.x-k8s.io"}
    kinds = path("apiextensions.k8s.io/v1", "customresourcedefinitions", None)
    platform.api.send("POST", kinds, {"metadata": metadata, "spec": spec})
    platform.clients.kubectl("wait", f"crd/{metadata['name']}", "--for=condition=Established")
    return path("jobset.x-k8s.io/v1alpha2", "jobsets", NAMESPACE)


def jobset_pod(jobset, index, name):
    job = jobset["spec"]["replicatedJobs"][index]
    marks = {
        "jobset.sigs.k8s.io/jobset-name": jobset["metadata"]["name"],
        "jobset.sigs.k8s.io/replicatedjob-name": job["name"],
        "jobset.sigs.k8s.io/job-index": "0",
    }
    return from_template(job["template"]["spec"]["template"], name, marks, marks)


def test_a_jobsets_trainer_can_depend_on_its_engines_also_after_a_restart(platform, jobsets):
    with example(platform, "jobset") as (job, jobset):
        platform.api.send("POST", jobsets, jobset)
        for life in ("first", "second"):
            serving = start(platform, jobset_pod(jobset, 0, f"{life}-engine"))
            await_why(serving, "no engine has registered")
            with closing(Engine(serving, polling=False)) as engine:
                await_why(serving, "ok")
                training = start(platform, jobset_pod(jobset, 1, f"{life}-trainer"))
                with closing((trainer := Trainer(training)).publisher):
                    trainer.publish()
                    await_why(serving, "holds no version")
                    engine.polling.set()
                    await_why(serving, "ok")
            for pod in (serving, training):
                job.remove_pod(pod.name)
            eventually(lambda life=life: not platform.kubelet.running(NAMESPACE, life))


@pytest.mark.parametrize(("order", "awaited"), [("InOrder", True), ("AnyOrder", False)])
def test_a_jobsets_engines_stay_gated_unless_something_waits_for_them(
    platform, jobsets, order, awaited
):
    with example(platform, "jobset") as (_, jobset):
        jobset["metadata"]["name"] = order.lower()
        jobset["spec"]["startupPolicy"] = {"startupPolicyOrder": order}
        del jobset["spec"]["replicatedJobs"][1]["dependsOn"]
        platform.api.send("POST", jobsets, jobset)
        pods = [admit(platform, jobset_pod(jobset, n, "p"), dryRun="All") for n in (0, 1)]
    early = ["--ready-before-weights" in sidecar_of(pod)["args"] for pod in pods]
    assert early == [awaited, False]


def lws_pod(lws, name):
    """A worker before its own webhook, which takes the worker's index from its name."""
    labels = {f"{LWS}/name": lws["metadata"]["name"], f"{LWS}/group-index": "0"}
    labels[f"{LWS}/group-key"] = "5f1c"
    template = lws["spec"]["leaderWorkerTemplate"]["workerTemplate"]
    return from_template(template, name, labels, {f"{LWS}/size": "2"})


def test_a_leaderworkersets_sidecar_restarts_with_no_restart_of_its_container(platform):
    with example(platform, "vllm-multinode") as (job, lws):
        pod = start(platform, lws_pod(lws, "group-0-1"))
        (training,) = job.add_pods(trainer={"app": "trainer"})
        sidecar = sidecar_of(platform.api.get(path("v1", "pods", NAMESPACE, pod.name)))
        assert not sidecar.keys() & {"livenessProbe", "startupProbe"}
        with closing(Engine(pod)) as engine, closing((trainer := Trainer(training)).publisher):
            trainer.publish()
            await_why(pod, "ok")
            os.kill(int((pod.folder / "kuberefit/agent.pid").read_text()), signal.SIGKILL)
            trainer.publish()
            eventually(lambda: engine.holds(2), "a refit through the new agent")
        (container,) = pod.processes
        assert container.poll() is None
        container.terminate()
        assert container.wait(60) == 0


@contextmanager
def later_webhook(platform, tmp_path, change):
    """Run a real webhook that the API server calls after ours."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request = review.pop("request")
            change(changed := copy.deepcopy(request["object"]))
            patch = jsonpatch.make_patch(request["object"], changed).to_string()
            review["response"] = {"uid": request["uid"], "allowed": True, "patchType": "JSONPatch"}
            review["response"]["patch"] = base64.b64encode(patch.encode()).decode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(review).encode())

    certificate, key = self_signed("localhost", timedelta(days=1))
    (tmp_path / "pair.pem").write_bytes(certificate + key)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tmp_path / "pair.pem")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        config = {"url": f"https://localhost:{server.server_port}"}
        hook = {
            "name": "mpod.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": config | {"caBundle": base64.b64encode(certificate).decode()},
            "rules": [
                {"apiGroups": [""], "apiVersions": ["v1"]}
                | {"resources": ["pods"], "operations": ["CREATE"]}
            ],
            "objectSelector": {"matchExpressions": [{"key": f"{LWS}/name", "operator": "Exists"}]},
        }
        platform.api.send("POST", WEBHOOKS, {"metadata": {"name": "lws"}, "webhooks": [hook]})
        try:
            yield
        finally:
            platform.api.send("DELETE", f"{WEBHOOKS}/lws", None)
            server.shutdown()


def test_a_label_and_a_container_that_a_later_webhook_adds_are_followed(platform, tmp_path):
    def change(pod):
        pod["metadata"]["labels"][f"{LWS}/worker-index"] = "1"
        pod["spec"]["containers"].insert(0, {"name": "proxy", "image": "proxy"})
        for container in pod["spec"]["initContainers"]:
            container.setdefault("env", []).insert(0, {"name": "LWS_WORKER_INDEX", "value": "1"})

    _, lws, _ = yaml.safe_load_all((ROOT / "examples/vllm-multinode.yaml").read_text())
    engines = {"selector": {"matchLabels": {f"{LWS}/worker-index": "1"}}}
    spec = {
        "inference": engines | {"agent": {"devices": {"rdma/e": 1}}},
        "trainer": {"agent": {"devices": {"rdma/t": 1}}},
    }
    job = platform.create_job(NAMESPACE, "vllm-multinode", spec)
    try:
        with later_webhook(platform, tmp_path, change):

            def changed():
                pod = admit(platform, lws_pod(lws, "group-0-1"), dryRun="All")
                return len(pod["spec"]["containers"]) == 2 and pod

            pod = eventually(changed, "the second webhook")
    finally:
        job.delete()
    sidecar, (proxy, engine) = sidecar_of(pod), pod["spec"]["containers"]
    assert "--role=inference" in sidecar["args"] and sidecar["env"][0]["name"] == "LWS_WORKER_INDEX"
    assert sidecar["resources"]["limits"] == {"rdma/e": "1"}
    assert "rdma/t" not in sidecar["resources"]["requests"]
    (address,) = (each for each in pod["spec"]["volumes"] if each["name"] == "kuberefit-address")
    assert address["secret"]["items"][0]["key"] == "read-address"
    assert "/run/kuberefit'" in str(proxy) and "/run/kuberefit-library" in str(engine)


def requested(spec, name):
    """Add up a pod's requests as the scheduler and Kueue do."""

    def of(container):
        return parse_quantity(container.get("resources", {}).get("requests", {}).get(name, 0))

    sidecars = peak = 0
    for container in spec.get("initContainers", ()):
        peak = max(peak, sidecars + of(container))
        sidecars += of(container) if container.get("restartPolicy") == "Always" else 0
    return max(peak, sidecars + sum(map(of, spec["containers"])))


@pytest.mark.parametrize(("asked", "sidecars"), [("72", 8), ("3", 1.5), (None, 0)])
def test_under_kueue_a_pod_asks_for_just_what_its_template_did(platform, asked, sidecars):
    template = yaml.safe_load((ROOT / "examples/kueue.yaml").read_text())["spec"]["template"]
    resources = template["spec"]["containers"][0]["resources"]
    resources["requests"] = resources["requests"] | {"cpu": asked} if asked else {}
    marks = {"kueue.x-k8s.io/podset": "main"}, {"kueue.x-k8s.io/workload": "job-trainer-1b2c3"}
    with example(platform, "vllm"):
        pod = admit(platform, from_template(template, "trainer-x", *marks), dryRun="All")
    for name in ("cpu", "memory"):
        assert requested(pod["spec"], name) == requested(template["spec"], name)
    assert parse_quantity(sidecar_of(pod)["resources"]["requests"]["cpu"]) == sidecars
    assert pod["spec"]["terminationGracePeriodSeconds"] == 300
    assert "startupProbe" not in sidecar_of(pod)


def test_a_rank_in_a_pod_waits_for_a_sidecar_that_starts_late(tmp_path):
    program = f"""if True:
        import pathlib, threading
        from kuberefit.agent import connection
        connection.DEFAULT_SOCKET = late = pathlib.Path({str(tmp_path / "agent.sock")!r})
        threading.Timer(0.5, late.touch).start()
        assert connection.locate(None).exists()
    """
    in_a_pod = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBEREFIT_RENDEZVOUS": ""}
    subprocess.run([sys.executable, "-c", program], env=os.environ | in_a_pod, check=True)


def test_helm_waits_for_weights_unless_the_job_serves_its_initial_ones(platform, tmp_path):
    (tmp_path / "templates").mkdir()
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: mine, version: 1.0.0}")
    (tmp_path / "templates/job.yaml").write_text(
        "apiVersion: kuberefit.dev/v1alpha1\nkind: RefitJob\nmetadata: {name: mine}\n"
        "spec:\n  inference:\n    serveInitialWeights: {{ .Values.early }}\n"
    )
    helm, release = platform.clients.helm, ["mine", tmp_path, "-n", NAMESPACE]
    helm("install", *release, "--set=early=false")
    pod = start(platform, pod_manifest("mine", {"kuberefit.dev/job": "mine"}))
    with closing(Engine(pod)):
        await_why(pod, "holds no version")
        with pytest.raises(CommandFailed, match="RefitJob"):
            helm("upgrade", *release, "--set=early=false", "--wait", "--timeout=3s")
        helm("upgrade", *release, "--set=early=true")
        await_why(pod, "ok")
        ready = {"conditions": [{"type": "Ready", "status": "True"}]}  # In the kubelet's place.
        platform.patch(path("v1", "pods", NAMESPACE, "mine") + "/status", status=ready)
        helm("upgrade", *release, "--set=early=true", "--wait", "--timeout=60s")
    platform.api.send("DELETE", path("v1", "pods", NAMESPACE), None)
    helm("uninstall", "mine", "-n", NAMESPACE)
