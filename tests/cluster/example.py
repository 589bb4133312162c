"""Drives the example workloads, and checks what they serve."""

import json
from contextlib import suppress

from tests.operator.toy import cold_logits
from tests.support.control_plane import Clients, CommandFailed, eventually

NAMESPACE = "kuberefit-test"
SYSTEM = "kuberefit-test-system"
TRAINER = f"/api/v1/namespaces/{NAMESPACE}/services/trainer:8000/proxy"

# Runs in the trainer's pod, so the requests go through DNS and the Service as a user's do.
FETCH = """
import sys, urllib.request
for _ in range(20):
    sys.stdout.buffer.write(urllib.request.urlopen("http://engine:8000/", timeout=20).read())
"""


def remove_the_chart(cluster: Clients, namespace: str) -> None:
    """Also what an uninstall keeps."""
    with suppress(CommandFailed):
        cluster.helm("uninstall", "kuberefit", "-n", namespace, "--ignore-not-found")
    cluster.kubectl("delete", "namespace", namespace, "--wait=false")
    cluster.kubectl("delete", "crd/refitjobs.kuberefit.dev", "--ignore-not-found")
    kept = "clusterroles,validatingadmissionpolicies,validatingadmissionpolicybindings"
    cluster.kubectl("delete", kept, "--selector=app.kubernetes.io/name=kuberefit")


class Example:
    def __init__(self, cluster: Clients) -> None:
        self.cluster = cluster
        # By version, from the engine's own loader run on the trainer's full tensors.
        self.logits: dict[int, list[float]] = {}

    def kubectl(self, *arguments) -> str:
        return self.cluster.kubectl("-n", NAMESPACE, *arguments)

    def get(self, *arguments: str):
        return self.cluster.get("-n", NAMESPACE, *arguments)

    @property
    def status(self) -> dict:
        return self.get("refitjob/grpo").get("status", {})

    def set(self, **spec: object) -> None:
        self.kubectl("patch", "refitjob/grpo", "--type=merge", "-p", json.dumps({"spec": spec}))
        self.wait("observedGeneration", self.get("refitjob/grpo")["metadata"]["generation"])

    def wait(self, field: str, value: object) -> None:
        condition = f"--for=jsonpath={{.status.{field}}}={value}"
        self.kubectl("wait", "refitjob/grpo", condition, "--timeout=240s")

    def reason(self, kind: str) -> str | None:
        return next(
            (c["reason"] for c in self.status.get("conditions", ()) if c["type"] == kind), None
        )

    def lives(self) -> dict[str, list[int]]:
        """How often each container of the trainer's and the engines' pods has restarted."""
        return {
            pod["metadata"]["uid"]: [
                each["restartCount"]
                for kind in ("initContainerStatuses", "containerStatuses")
                for each in pod["status"][kind]
            ]
            for pod in self.get("pods", "--selector=app in (trainer,engine)")["items"]
            if "deletionTimestamp" not in pod["metadata"]
        }

    def sidecars(self):
        pods = self.get("pods", "--selector=app in (trainer,engine)")["items"]
        return {pod["spec"]["initContainers"][-1]["image"] for pod in pods}

    def engines(self) -> dict[str, dict]:
        """Each engine pod's Ready condition."""
        return {
            pod["metadata"]["name"]: condition
            for pod in self.get("pods", "--selector=app=engine")["items"]
            for condition in pod["status"].get("conditions", ())
            if condition["type"] == "Ready" and "deletionTimestamp" not in pod["metadata"]
        }

    def await_ready(self, count: int) -> None:
        def ready() -> bool:
            return [each["status"] for each in self.engines().values()] == ["True"] * count

        eventually(ready, f"{count} engines to be Ready", 240)

    def answers(self) -> list[dict]:
        inside = ["exec", "deployment/trainer", "-c", "trainer", "--", "python", "-c", FETCH]
        return [json.loads(line) for line in self.kubectl(*inside).splitlines()]

    def train(self) -> int:
        step = self.kubectl("create", "--raw", f"{TRAINER}/step", "-f", "/dev/null")
        version = json.loads(step)["version"]
        checkpoint = self.cluster.run("kubectl", "get", "--raw", f"{TRAINER}/checkpoint")
        logits = cold_logits(checkpoint, world_size=1)
        assert logits not in self.logits.values()
        self.logits[version] = logits
        return version

    def check_served(self, version: int, replicas: int) -> None:
        """Every answer from the Service is that version's, and every replica answers."""
        self.await_ready(replicas)
        heard = set()

        def all_heard() -> bool:
            try:
                answers = self.answers()
            except CommandFailed:
                return False  # kube-proxy has not caught up with the pods yet.
            for answer in answers:
                assert answer["version"] == version
                assert answer["logits"] == self.logits[version]
                heard.add(answer["pod"])
            return heard == self.engines().keys()

        eventually(all_heard, "every replica to answer")
