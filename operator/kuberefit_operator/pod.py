"""The little that the operator needs to know of a pod."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from kuberefit.kube import Json
from kuberefit_operator import names

_STARTING = ("ContainerCreating", "PodInitializing")


@dataclass(frozen=True)
class Pod:
    name: str
    labels: Mapping[str, str]
    has_sidecar: bool = True
    # It is neither finished nor being deleted.
    alive: bool = True
    ip: str = ""
    # Since when our container in it, the sidecar or the rendezvous, has been running.
    running_since: datetime | None = None
    # Why our container is not running, if that is more than an ordinary start.
    trouble: str = ""

    @classmethod
    def parse(cls, body: Json) -> "Pod":
        metadata, spec, status = body["metadata"], body["spec"], body.get("status", {})
        labels = metadata.get("labels", {})
        ours = "rendezvous" if names.RENDEZVOUS_LABEL in labels else names.SIDECAR
        containers = [*spec.get("initContainers", ()), *spec["containers"]]
        states = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
        state: Json = next((each.get("state", {}) for each in states if each["name"] == ours), {})
        started = state.get("running", {}).get("startedAt")
        finished = status.get("phase") in ("Succeeded", "Failed")
        return cls(
            name=metadata["name"],
            labels=labels,
            has_sidecar=any(each["name"] == names.SIDECAR for each in containers),
            alive=not finished and "deletionTimestamp" not in metadata,
            ip=status.get("podIP", ""),
            running_since=datetime.fromisoformat(started) if started else None,
            trouble=_trouble(state),
        )

    @property
    def is_rendezvous(self) -> bool:
        return names.RENDEZVOUS_LABEL in self.labels


def _trouble(state: Json) -> str:
    reason: str = (state.get("waiting") or state.get("terminated") or {}).get("reason", "")
    return "" if reason in _STARTING else reason
