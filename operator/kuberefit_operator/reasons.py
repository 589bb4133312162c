"""Every reason that a condition can give, with its message.

An agent's failure keeps its own reason, which is the name of a class in kuberefit.errors.
docs/troubleshooting.md has an entry for each.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

from kuberefit.v1.fleet_pb2 import Failure

MAX_MESSAGE = 1000


@dataclass(frozen=True)
class Finding:
    """A condition without its name and its time."""

    holds: bool | None
    reason: str
    message: str
    # Something is wrong, not merely still to come.
    fault: bool = False
    # Something may be wrong, though the condition holds.
    warning: bool = False


class Reason(Enum):
    # Connected
    AgentsConnected = Finding(True, "", "The rendezvous and the agents are up.")
    Starting = Finding(False, "", "The rendezvous is starting.")
    ProvisioningFailed = Finding(False, "", "Cannot set the job up: {cause}", True)
    RendezvousUnavailable = Finding(False, "", "The rendezvous is unavailable: {cause}", True)
    SidecarMissing = Finding(
        False,
        "",
        "There is no kuberefit-agent sidecar in {pods}. "
        "Put the label kuberefit.dev/job: {job} in the pod template, and create the pod again.",
        True,
    )
    AgentNotConnected = Finding(False, "", "No agent is connected from {pods}: {cause}.", True)
    SidecarOutOfMemory = Finding(
        False,
        "",
        "The sidecar in {pods} was OOMKilled, with a memory limit of {limit}. It needs room for "
        "the pod's share of the model. Raise the limit in spec.agent.resources.",
        True,
    )
    PodsRefused = Finding(False, "", "{who} cannot create its pods. {cause}", True)

    # Located
    PodsLocated = Finding(True, "", "Relays follow the node labels {keys}.")
    NodesUnreadable = Finding(
        False,
        "",
        "The operator may not read nodes, so relays follow only the host. "
        "Set the chart's operator.readNodes. {cause}",
        warning=True,
    )

    # Stored
    Storing = Finding(True, "", "The store keeps the job's versions on the claim {claim}.")
    StoreStarting = Finding(False, "", "The store is starting, and checks what is on its disk.")
    StoreUnavailable = Finding(False, "", "The store is unavailable: {cause}", warning=True)
    StoreFailing = Finding(False, "", "The store cannot keep a version. {cause}", warning=True)
    StoreDamaged = Finding(False, "", "The store has lost a revision. {cause}", warning=True)

    # Published
    Committed = Finding(True, "", "The trainer has committed a version.")
    TrainerFinished = Finding(True, "", "The trainer has finished. Its last version is {version}.")
    NotFinite = Finding(True, "", "The trainer may have diverged. {warning}", warning=True)
    CopiesDiffer = Finding(True, "", "The trainer's ranks disagree. {warning}", warning=True)
    VersionsLost = Finding(True, "", "The trainer's ranks are out of step. {warning}", warning=True)
    WaitingForTrainer = Finding(False, "", "No version is committed. Waiting for {waiting}.")

    # Synced
    UpToDate = Finding(True, "", "Every replica serves version {version}.")
    Suspended = Finding(True, "", "The job is suspended. New versions are not installed.")
    Pinned = Finding(True, "", "Every replica serves the pinned revision {revision}.")
    NoTarget = Finding(False, "", "There is no version to serve yet.")
    WaitingForEngine = Finding(False, "", "No engine has registered in {pods}.")
    Refitting = Finding(False, "", "Replicas are taking version {version}.")
    AwaitingInstall = Finding(
        False, "", "Version {version} is staged, and waits for the RL framework to install it."
    )
    Stalled = Finding(False, "", "No refit has ended in {seconds:.0f} s. {who}: {waiting}.", True)
    JobUnreadable = Finding(False, "", "{who} cannot read this RefitJob: {cause}", True)
    RevisionNotRetained = Finding(
        False, "", "Revision {revision} cannot be pinned. Retained revisions: {retained}.", True
    )

    # Ready
    ReplicaNotReady = Finding(False, "", "No version that it should serve is held by {pods}.")

    def __call__(self, **details: object) -> Finding:
        message = self.value.message.format(**details)
        return replace(self.value, reason=self.name, message=message[:MAX_MESSAGE])


def failed(who: str, failure: Failure) -> Finding:
    reason = failure.reason if re.fullmatch("[A-Za-z]{1,64}", failure.reason) else "RefitError"
    return Finding(False, reason, f"{who}: {failure.message}"[:MAX_MESSAGE], fault=True)


def some_pods(pods: Sequence[str]) -> str:
    """Names one pod, so that a message does not grow with the job."""
    return f"pod {min(pods)}" + (f" and {len(pods) - 1} more" if len(pods) > 1 else "")
