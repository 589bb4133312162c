"""The little that the operator needs to know of a pod."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from kuberefit.net.kube import Json
from kuberefit_operator import names

_STARTING = ("ContainerCreating", "PodInitializing")
# The container's name in each kind of pod that the operator runs itself, by that kind's label.
_OWN_PODS = {names.RENDEZVOUS_LABEL: "rendezvous", names.STORE_LABEL: "store"}


@dataclass(frozen=True)
class Pod:
    name: str
    labels: Mapping[str, str]
    has_sidecar: bool = True
    # It is neither finished nor being deleted.
    alive: bool = True
    ip: str = ""
    # Since when our container in it, the sidecar, the rendezvous or the store, has been running.
    running_since: datetime | None = None
    # Why our container is not running, if that is more than an ordinary start.
    trouble: str = ""
    node: str = ""
    created: str = ""
    ready: bool = False
    # "Succeeded" or "Failed", once the user's containers have ended and will not run again.
    outcome: str = ""
    # Our container's last life ended at this memory limit. "none" if it has no limit.
    killed_at_limit: str = ""
    # Why the scheduler finds no node for it.
    unschedulable: str = ""

    @classmethod
    def parse(cls, body: Json) -> "Pod":
        metadata, spec, status = body["metadata"], body["spec"], body.get("status", {})
        labels = metadata.get("labels", {})
        ours = next((name for label, name in _OWN_PODS.items() if label in labels), names.SIDECAR)
        containers = [*spec.get("initContainers", ()), *spec["containers"]]
        states = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
        # The sidecar cannot start while the library's containers fail, so their trouble is its own.
        failing = [each for each in states if _fails_to_bring_the_library(each)]
        own: Json = next(iter(failing or [each for each in states if each["name"] == ours]), {})
        state = own.get("state", {})
        end = state.get("terminated") or own.get("lastState", {}).get("terminated", {})
        container: Json = next((each for each in containers if each["name"] == ours), {})
        limit = container.get("resources", {}).get("limits", {}).get("memory", "none")
        started = state.get("running", {}).get("startedAt")
        outcome, conditions = _outcome(spec, status), status.get("conditions", ())
        return cls(
            name=metadata["name"],
            labels=labels,
            has_sidecar=any(each["name"] == names.SIDECAR for each in containers),
            alive=not outcome and "deletionTimestamp" not in metadata,
            ip=status.get("podIP", ""),
            running_since=datetime.fromisoformat(started) if started else None,
            trouble=_trouble(state),
            node=spec.get("nodeName", ""),
            created=metadata.get("creationTimestamp", ""),
            ready=any((c["type"], c["status"]) == ("Ready", "True") for c in conditions),
            outcome=outcome,
            killed_at_limit=limit if end.get("reason") == "OOMKilled" else "",
            unschedulable=next(
                (c.get("message", "") for c in conditions if c.get("reason") == "Unschedulable"), ""
            ),
        )

    @property
    def is_rendezvous(self) -> bool:
        return names.RENDEZVOUS_LABEL in self.labels

    @property
    def is_store(self) -> bool:
        return names.STORE_LABEL in self.labels


def _outcome(spec: Json, status: Json) -> str:
    """Say how the user's containers ended. The pod's phase waits for the sidecar to stop too."""
    ends = [each.get("state", {}).get("terminated") for each in status.get("containerStatuses", ())]
    policy = spec.get("restartPolicy", "Always")
    if ends and all(ends) and policy != "Always":
        if not any(end["exitCode"] for end in ends):
            return "Succeeded"
        if policy == "Never":
            return "Failed"
    return status["phase"] if status.get("phase") in ("Succeeded", "Failed") else ""


def _fails_to_bring_the_library(status: Json) -> bool:
    trouble = _trouble(status.get("state", {}))
    return status["name"].startswith(names.LIBRARY) and trouble not in ("", "Completed")


def _trouble(state: Json) -> str:
    reason: str = (state.get("waiting") or state.get("terminated") or {}).get("reason", "")
    return "" if reason in _STARTING else reason
