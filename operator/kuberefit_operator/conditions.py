"""Decides what each of a RefitJob's conditions says, given its pods and its fleet.

An agent's failure keeps its own reason, which is the name of a class in kuberefit.errors.
docs/troubleshooting.md has an entry for each reason.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from enum import Enum

from kuberefit.net.protocol import DEFAULT_SET, pin_of
from kuberefit.rendezvous.steering import by_set
from kuberefit.v1.fleet_pb2 import REPLICA_STATE_STAGED, Failure, Fleet, Replica
from kuberefit_operator.job import JobStatus, RefitJob, StoreSpec
from kuberefit_operator.pod import Pod

MAX_MESSAGE = 1000


@dataclass(frozen=True)
class Finding:
    """Holds what a condition says, without its type and its time."""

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
    Storing = Finding(True, "", "The store keeps the job's versions in {place}.")
    Following = Finding(True, "", "The store takes the job's versions from {place}.")
    StoreStarting = Finding(False, "", "The store is starting, and checks what is on its disk.")
    StoreUnavailable = Finding(False, "", "The store is unavailable: {cause}", warning=True)
    StoreFailing = Finding(False, "", "The store cannot keep a version. {cause}", warning=True)
    FollowingFailed = Finding(False, "", "The store cannot take versions. {cause}", warning=True)
    StoreDamaged = Finding(False, "", "The store has lost a revision. {cause}", warning=True)

    # Published
    Committed = Finding(True, "", "The trainer has committed a version.")
    TrainerFinished = Finding(True, "", "The trainer has finished. Its last version is {version}.")
    NotFinite = Finding(True, "", "The trainer may have diverged. {warning}", warning=True)
    # Only a job on release 0.2.0 commits such a version.
    CopiesDiffer = Finding(True, "", "The trainer's ranks disagree. {warning}", warning=True)
    VersionsLost = Finding(True, "", "The trainer's ranks are out of step. {warning}", warning=True)
    NewcomerRefused = Finding(True, "", "A newcomer was refused. {warning}", warning=True)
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
    """Name one pod, so that a message does not grow with the job."""
    return f"pod {min(pods)}" + (f" and {len(pods) - 1} more" if len(pods) > 1 else "")


# A process that has only just started is not yet missing.
GRACE = timedelta(seconds=40)
# For this long after its restart, a sidecar that has not recovered may be about to die again.
OOM_WINDOW = timedelta(minutes=5)


def no_rendezvous(pods: Sequence[Pod], cause: str, waited: timedelta) -> Finding:
    """Explain a rendezvous that has given no fleet for the time `waited`, with this `cause`."""
    ours = [pod for pod in pods if pod.is_rendezvous and pod.alive]
    if troubled := next((pod for pod in ours if pod.trouble), None):
        trouble = "OOMKilled" if troubled.killed_at_limit else troubled.trouble
        return Reason.RendezvousUnavailable(cause=f"pod {troubled.name} is in {trouble}.")
    if waited < GRACE:
        return Reason.Starting()
    if not ours:
        cause = "its Deployment has no pod."
    elif not any(pod.running_since for pod in ours):
        cause = f"pod {ours[0].name} has not started."
    return Reason.RendezvousUnavailable(cause=cause)


def connected(
    job: RefitJob, pods: Sequence[Pod], fleet: Fleet, now: datetime, renewed: datetime | None
) -> Finding:
    present = {*fleet.pods, *(pod.name for pod in pods if pod.is_rendezvous)}
    # Agents also get their grace after a restart of the rendezvous, and after new credentials.
    starts = [pod.running_since for pod in pods if pod.is_rendezvous and pod.running_since]
    starts += [renewed] if renewed else []
    absent = sorted((pod for pod in pods if pod.name not in present), key=lambda pod: pod.name)
    if bare := [pod.name for pod in absent if not pod.has_sidecar]:
        return Reason.SidecarMissing(pods=some_pods(bare), job=job.name)
    well = {pod for each in fleet.replicas if each.ready for pod in each.pods}
    well |= {trainer.pod for trainer in fleet.trainers}
    if killed := [p for p in pods if p.has_sidecar and p.name not in well and _was_killed(p, now)]:
        limit = min(killed, key=lambda pod: pod.name).killed_at_limit
        return Reason.SidecarOutOfMemory(pods=some_pods([pod.name for pod in killed]), limit=limit)
    lost = [
        pod
        for pod in absent
        if pod.trouble or (pod.running_since and now - max([pod.running_since, *starts]) > GRACE)
    ]
    if lost:
        state = f"is in {lost[0].trouble}" if lost[0].trouble else "cannot join the rendezvous"
        where = some_pods([pod.name for pod in lost])
        return Reason.AgentNotConnected(pods=where, cause=f"its sidecar {state}")
    return Reason.AgentsConnected()


def _was_killed(pod: Pod, now: datetime) -> bool:
    return bool(pod.killed_at_limit) and now - (pod.running_since or now) < OOM_WINDOW


def stored(spec: StoreSpec, pods: Sequence[Pod], fleet: Fleet) -> Finding:
    """Judge the store by its `pods`. Refits go on without it, so this is never the job's fault."""
    for store in (store for each in by_set(fleet).values() for store in each.stores):
        if store.failure.reason:
            failing = Reason.FollowingFailed if store.follows else Reason.StoreFailing
            return failing(cause=store.failure.message)
    for store in fleet.stores:
        if store.damage:
            return Reason.StoreDamaged(cause=store.damage)
        return (Reason.Following if store.follows else Reason.Storing)(place=spec.place)
    for pod in (pod for pod in pods if pod.alive):
        if pod.unschedulable:
            return Reason.StoreUnavailable(cause=f"pod {pod.name} has no node. {pod.unschedulable}")
        if pod.trouble:
            trouble = "OOMKilled" if pod.killed_at_limit else pod.trouble
            return Reason.StoreUnavailable(cause=f"pod {pod.name} is in {trouble}.")
    return Reason.StoreStarting()


def lacks_ranks(fleet: Fleet) -> bool:
    """Whether a pod that cannot be created may be what the job waits for."""
    sets = by_set(fleet).values()
    replicas = [replica for each in sets for replica in each.replicas]
    trainer = any(0 < len(each.trainers) == each.trainers[0].world_size for each in sets)
    return not (trainer and replicas and all(each.ranks == each.world_size for each in replicas))


def trainer_finished(job: RefitJob, pods: Sequence[Pod], fleet: Fleet) -> bool:
    """Whether the trainer's pods have ended well. The answer outlasts their deletion."""
    ranks = [trainer for each in by_set(fleet).values() for trainer in each.trainers]
    trainer_pods = {trainer.pod for trainer in ranks}
    running = (
        p for p in pods if p.alive and (p.name in trainer_pods or job.trainers.matches(p.labels))
    )
    if any(trainer.attached for trainer in ranks) or any(running):
        return False
    before = (each.condition("Published") for each in job.status.by_set.values())
    said = any(each and each.reason == Reason.TrainerFinished.name for each in before)
    ended = [pod for pod in pods if pod.outcome and job.role(pod.labels) != "inference"]
    if job.trainers:
        ended = [pod for pod in ended if job.trainers.matches(pod.labels)]
    return max(ended, key=lambda pod: pod.created).outcome == "Succeeded" if ended else said


def published(status: JobStatus, fleet: Fleet, finished: bool) -> Finding:
    for trainer in fleet.trainers:
        if trainer.HasField("failure"):
            return failed(f"Trainer rank {trainer.rank} in pod {trainer.pod}", trainer.failure)
    if fleet.HasField("refusal"):
        return failed("The trainer's last version was refused", fleet.refusal)
    if fleet.latest.revision and fleet.warning.reason in Reason.__members__:
        return Reason[fleet.warning.reason](warning=fleet.warning.message)
    if fleet.latest.revision or status.target_revision:
        version = fleet.latest.version if fleet.latest.revision else status.target_version
        return Reason.TrainerFinished(version=version) if finished else Reason.Committed()
    return Reason.WaitingForTrainer(waiting=fleet.waiting_for or "a trainer to publish")


def synced(
    job: RefitJob, status: JobStatus, pods: Sequence[Pod], fleet: Fleet, waited: timedelta
) -> Finding:
    target, version = status.target_revision, status.target_version
    pin = pin_of(job.steering.policy, status.name or DEFAULT_SET)
    replicas = sorted(fleet.replicas, key=lambda replica: replica.name)
    if pin not in (None, target):
        retained = ", ".join(str(commit.revision) for commit in fleet.retained)
        return Reason.RevisionNotRetained(revision=pin, retained=retained or "none")
    if broken := next((each for each in replicas if each.HasField("failure")), None):
        return failed(_who(broken), broken.failure)
    if target is None:
        return Reason.Suspended() if job.policy.suspend else Reason.NoTarget()

    if behind := [each for each in replicas if each.serving.revision != target]:
        if cut_off := next((each for each in behind if each.trigger_problem), None):
            return Reason.JobUnreadable(who=_who(cut_off), cause=cut_off.trigger_problem)
        if job.policy.manual_install and all(_has_staged(each, target) for each in behind):
            return Reason.AwaitingInstall(version=version)
        if waited.total_seconds() > job.policy.timeout_seconds:
            return Reason.Stalled(
                seconds=job.policy.timeout_seconds,
                who=_who(behind[0]),
                waiting=f"waiting for {behind[0].waiting_for or 'its next step'}",
            )
        return Reason.Refitting(version=version)

    registered = {name for replica in replicas for name in replica.pods}
    registered |= {pod.name for pod in pods if pod.is_rendezvous}
    idle = [p.name for p in pods if job.role(p.labels) == "inference" and p.name not in registered]
    if idle or not replicas:
        return Reason.WaitingForEngine(pods=some_pods(idle) if idle else "any pod")
    if pin:
        return Reason.Pinned(revision=pin)
    return Reason.Suspended() if job.policy.suspend else Reason.UpToDate(version=version)


def ready(fleet: Fleet, connected: Finding, published: Finding, synced: Finding) -> Finding:
    """Return the first fault, or else how the replicas are getting on."""
    if fault := next((each for each in (connected, published, synced) if each.fault), None):
        return fault
    summary = published if synced.reason == Reason.NoTarget.name else synced
    unready = [pod for replica in fleet.replicas if not replica.ready for pod in replica.pods]
    if unready and summary.holds:
        return Reason.ReplicaNotReady(pods=some_pods(unready))
    return replace(summary, holds=bool(fleet.replicas) and not unready)


def ready_on_checkpoints(pods: Sequence[Pod], fleet: Fleet, summary: Finding) -> Finding:
    """Judge a job that has no version yet, and whose engines may serve what they started on."""
    engines = {pod for replica in fleet.replicas for pod in replica.pods}
    serving = engines <= {pod.name for pod in pods if pod.ready}
    return replace(summary, holds=bool(engines) and serving and not summary.fault)


def ready_by_other_sets(others: Sequence[JobStatus]) -> Finding:
    """Judge a job that does not use its default set, by the first other set that is not ready."""
    conditions = [(each.name, ready) for each in others if (ready := each.condition("Ready"))]
    name, summary = min(conditions, key=lambda pair: pair[1].status == "True")
    return Finding(
        summary.status == "True", summary.reason, f"Weight set {name}: {summary.message}"
    )


def _has_staged(replica: Replica, revision: int) -> bool:
    return replica.state == REPLICA_STATE_STAGED and replica.target.revision == revision


def _who(replica: Replica) -> str:
    pods = [replica.failed_pod] if replica.failed_pod else replica.pods
    return f"Replica {replica.name}" + (f" in {some_pods(pods)}" if pods else "")
