"""Where a job's pods are, from the labels of their nodes."""

import time
from collections.abc import Mapping, Sequence

from kuberefit.net.kube import Api, ApiError, path
from kuberefit.rendezvous.location import Location
from kuberefit_operator import names
from kuberefit_operator.pod import Pod
from kuberefit_operator.reasons import Finding, Reason

# A node seldom moves, so what was read of it is kept for this long.
KEEP_SECONDS = 300.0
# After a refusal, no node is asked for until this much later.
REFUSED_SECONDS = 30.0


class Nodes:
    """All jobs share it. Two threads may read one node at once, which does no harm."""

    def __init__(self, api: Api) -> None:
        self._api = api
        # Each with the time at which it was read.
        self._labels: dict[str, tuple[float, Mapping[str, str]]] = {}
        self._refusal = 0.0, ""

    def locate(
        self, pods: Sequence[Pod], keys: Sequence[str]
    ) -> tuple[dict[str, Location], Finding]:
        """Nodes that lack a label count as one domain of that level."""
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
