"""Patches a job's running pods: their version labels, and an annotation after a rotation."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime, timedelta

from kuberefit.net.kube import Api, ApiError, Json, path
from kuberefit.v1.fleet_pb2 import REPLICA_STATE_FORMING, REPLICA_STATE_INSTALLING, Fleet, Replica
from kuberefit_operator import names
from kuberefit_operator.job import RefitJob
from kuberefit_operator.pod import Pod

# None removes a label, as in a merge patch.
Labels = dict[str, str | None]
_NONE: Labels = {names.VERSION_LABEL: None, names.REVISION_LABEL: None}


def label_changes(job: RefitJob, pods: Sequence[Pod], fleet: Fleet) -> Iterator[tuple[str, Labels]]:
    """Yield each pod's name and the labels that it lacks, for the default weight set."""
    replicas, connected = defaultdict(list), set(fleet.pods)
    for replica in fleet.replicas if job.label_pods else ():
        for name in replica.pods:
            replicas[name].append(replica)
    for pod in pods:
        own = replicas[pod.name]
        # Engines serve on while agents rejoin. An ordinary install takes one write, at its end.
        unknown = pod.name not in connected or any(r.state == REPLICA_STATE_FORMING for r in own)
        if job.label_pods and ((unknown and pod.ready) or any(map(_in_ordinary_install, own))):
            continue
        wanted = _labels_for(own)
        if any(pod.labels.get(key) != value for key, value in wanted.items()):
            yield pod.name, wanted


def _in_ordinary_install(replica: Replica) -> bool:
    return replica.state == REPLICA_STATE_INSTALLING and replica.ready


def _labels_for(replicas: list[Replica]) -> Labels:
    served = {(replica.serving.version, replica.serving.revision) for replica in replicas}
    if len(served) != 1:
        return _NONE
    ((version, revision),) = served
    if not revision:
        return _NONE
    return {names.VERSION_LABEL: str(version), names.REVISION_LABEL: str(revision)}


# By then a new token Secret has been filled in, and the kubelet has seen it.
SETTLE = timedelta(seconds=2)


class Patcher:
    """Patches one job's pods, on one thread. `on_patched` is given each pod as it then is."""

    def __init__(self, api: Api, namespace: str, on_patched: Callable[[Pod], None]) -> None:
        self._api, self._namespace, self._on_patched = api, namespace, on_patched
        self._refreshed_for: datetime | None = None

    def label(self, job: RefitJob, pods: Sequence[Pod], fleet: Fleet) -> None:
        for name, wanted in label_changes(job, pods, fleet):
            self._patch(name, {"labels": wanted})

    def refresh_secrets(self, pods: Sequence[Pod], renewed_at: datetime | None) -> None:
        """Change each pod, so that the kubelet updates its Secrets now and not in a minute."""
        settled = renewed_at is not None and datetime.now(UTC) > renewed_at + SETTLE
        if settled and renewed_at != self._refreshed_for:
            mark = {"annotations": {names.REFRESH: secrets.token_hex(4)}}
            for pod in pods:
                if pod.running_since:
                    self._patch(pod.name, mark)
            self._refreshed_for = renewed_at

    def _patch(self, name: str, metadata: Json) -> None:
        where = path("v1", "pods", self._namespace, name)
        try:
            body = self._api.send("PATCH", where, {"metadata": metadata}, "merge-patch+json")
        except ApiError as error:
            if error.code != 404:
                raise
        else:
            self._on_patched(Pod.parse(body))
