"""The labels that say what each pod serves."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from kuberefit.v1.fleet_pb2 import REPLICA_STATE_FORMING, REPLICA_STATE_INSTALLING, Fleet, Replica
from kuberefit_operator import names
from kuberefit_operator.job import RefitJob
from kuberefit_operator.pod import Pod

# None removes a label, as in a merge patch.
Labels = dict[str, str | None]
_NONE: Labels = {names.VERSION_LABEL: None, names.REVISION_LABEL: None}


def changes(job: RefitJob, pods: Sequence[Pod], fleet: Fleet) -> Iterator[tuple[str, Labels]]:
    """By the pod's name. They are about the default weight set."""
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
