"""Asks the API server what no watch shows: where pods are, and which pods it has refused.

A pod that a quota or a LimitRange refuses never exists. Only its controller's Event tells of it.
"""

import time
from collections.abc import Mapping, Sequence

from kuberefit.net.kube import Api, ApiError, Json, path
from kuberefit.rendezvous.location import Location
from kuberefit_operator import names
from kuberefit_operator.conditions import Finding, Reason
from kuberefit_operator.job import RefitJob
from kuberefit_operator.pod import Pod
from kuberefit_operator.webhook import NO_SUCH_JOB

# A node seldom moves, so what was read of it is kept for this long.
KEEP_SECONDS = 300.0
# After a refusal, no node is asked for until this much later.
REFUSED_SECONDS = 30.0


class Nodes:
    """Caches the nodes' labels for all jobs. Two threads may read a node at once, to no harm."""

    def __init__(self, api: Api) -> None:
        self._api = api
        # Each with the time at which it was read.
        self._labels: dict[str, tuple[float, Mapping[str, str]]] = {}
        self._refusal = 0.0, ""

    def locate(
        self, pods: Sequence[Pod], keys: Sequence[str]
    ) -> tuple[dict[str, Location], Finding]:
        """Locate each pod. Nodes that lack a label count as one domain of that level."""
        for node, (read_at, _) in list(self._labels.items()):
            if time.monotonic() > read_at + KEEP_SECONDS:
                self._labels.pop(node, None)
        labels = {node: self._labels_of(node) for node in {pod.node for pod in pods} if node}
        locations = {
            pod.name: tuple((key, labels[pod.node].get(key, "")) for key in keys)
            for pod in pods
            if pod.node and (pod.has_sidecar or pod.is_store)
        }
        if cause := self._refusal[1]:
            return locations, Reason.NodesUnreadable(cause=cause)
        return locations, Reason.PodsLocated(keys=", ".join(keys))

    def _labels_of(self, node: str) -> Mapping[str, str]:
        if known := self._labels.get(node):
            return known[1]
        # The pod itself tells that much.
        labels = {names.HOST_LABEL: node}
        refused_at, cause = self._refusal
        if cause and time.monotonic() < refused_at + REFUSED_SECONDS:
            return labels
        try:
            body = self._api.find(path("v1", "nodes", None, node))
        except ApiError as error:
            if error.code != 403:
                raise
            self._refusal = time.monotonic(), cause or str(error)
            return labels
        labels |= body["metadata"].get("labels", {}) if body else {}
        self._labels[node], self._refusal = (time.monotonic(), labels), (0.0, "")
        return labels


_PLURALS = {
    ("apps/v1", "ReplicaSet"): "replicasets",
    ("apps/v1", "StatefulSet"): "statefulsets",
    ("batch/v1", "Job"): "jobs",
}


def find_refusal(api: Api, job: RefitJob) -> Finding | None:
    events = api.get(path("v1", "events", job.namespace), fieldSelector="reason=FailedCreate")
    by_time = sorted(events["items"], key=lambda event: event.get("lastTimestamp") or "")
    for event in {each["involvedObject"].get("uid"): each for each in by_time}.values():
        about, message = event["involvedObject"], event.get("message", "")
        plural = _PLURALS.get((about.get("apiVersion"), about.get("kind")))
        # One from before the job was applied is mended at the controller's next try.
        if plural is None or NO_SUCH_JOB in message:
            continue
        workload = api.find(path(about["apiVersion"], plural, job.namespace, about["name"]))
        if workload and workload["metadata"]["uid"] == about.get("uid") and _lacks_pods(workload):
            labels = workload["spec"]["template"]["metadata"].get("labels", {})
            if labels.get(names.JOB_LABEL) == job.name:
                return Reason.PodsRefused(who=f"{about['kind']} {about['name']}", cause=message)
    return None


def _lacks_pods(workload: Json) -> bool:
    spec, status = workload["spec"], workload.get("status", {})
    if workload["kind"] != "Job":
        return bool(status.get("replicas", 0) < spec["replicas"])
    over = spec.get("suspend") or any(c["status"] == "True" for c in status.get("conditions", ()))
    wanted = min(spec["parallelism"], spec.get("completions", spec["parallelism"]))
    return not over and status.get("active", 0) + status.get("succeeded", 0) < wanted
