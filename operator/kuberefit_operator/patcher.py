"""The operator's two changes to running pods: their version labels, and a nudge."""

import secrets
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta

from kuberefit.net.kube import Api, ApiError, Json, path
from kuberefit.v1.fleet_pb2 import Fleet
from kuberefit_operator import labels, names
from kuberefit_operator.job import RefitJob
from kuberefit_operator.pod import Pod

# By then a new token Secret has been filled in, and the kubelet has seen it.
SETTLE = timedelta(seconds=2)


class Patcher:
    """For one job, on one thread. `on_patched` is given each pod as it then is."""

    def __init__(self, api: Api, namespace: str, on_patched: Callable[[Pod], None]) -> None:
        self._api, self._namespace, self._on_patched = api, namespace, on_patched
        self._nudged_for: datetime | None = None

    def label(self, job: RefitJob, pods: Sequence[Pod], fleet: Fleet) -> None:
        for name, wanted in labels.changes(job, pods, fleet):
            self._patch(name, {"labels": wanted})

    def nudge(self, pods: Sequence[Pod], renewed_at: datetime | None) -> None:
        """The kubelet updates a pod's Secret volumes when the pod changes, or once a minute."""
        settled = renewed_at is not None and datetime.now(UTC) > renewed_at + SETTLE
        if settled and renewed_at != self._nudged_for:
            mark = {"annotations": {names.NUDGE: secrets.token_hex(4)}}
            for pod in pods:
                if pod.running_since:
                    self._patch(pod.name, mark)
            self._nudged_for = renewed_at

    def _patch(self, name: str, metadata: Json) -> None:
        where = path("v1", "pods", self._namespace, name)
        try:
            body = self._api.send("PATCH", where, {"metadata": metadata}, "merge-patch+json")
        except ApiError as error:
            if error.code != 404:
                raise
        else:
            self._on_patched(Pod.parse(body))
