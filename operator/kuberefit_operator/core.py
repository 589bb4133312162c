"""Decides, in pure functions, what a job's status is, when to write it, and which Events follow."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from kuberefit.net.kube import API_VERSION, Json
from kuberefit.net.protocol import DEFAULT_SET, DRAFT_SET, install_path
from kuberefit.v1.fleet_pb2 import Commit, Fleet
from kuberefit_operator import conditions
from kuberefit_operator.conditions import Finding, Reason
from kuberefit_operator.job import Condition, JobStatus, LastRefit, RefitJob, timestamp
from kuberefit_operator.pod import Pod

# Every agent of a job hears each write, so a refit gets this many, and one more for its end.
WRITES_DURING_A_REFIT = 3
# The least time after a write before one that changes a reason, or only counts and messages.
REASON_SECONDS = 1.0
DETAIL_SECONDS = 3.0
# A refit that is stuck past its allowance still reports what changes, at this pace.
STUCK_SECONDS = 30.0


@dataclass(frozen=True)
class Observations:
    """Holds what the operator has found in the cluster, beside the job's pods."""

    # What keeps it from making the job's children. Refits go on if they can.
    problem: Finding | None = None
    # Why some of the job's pods cannot be created.
    refusal: Finding | None = None
    located: Finding | None = None
    release: str | None = None
    # When the job last got new credentials.
    renewed: datetime | None = None
    # Why the operator does not run the store that the spec asks for.
    store_refusal: str = ""


def next_status(
    job: RefitJob,
    pods: Sequence[Pod],
    fleet: Fleet | Finding,
    now: datetime,
    observed: Observations,
) -> JobStatus:
    """Compute the job's status. A Finding in place of the fleet says why that is unknown."""
    store_pods, pods = [p for p in pods if p.is_store], [p for p in pods if not p.is_store]
    if isinstance(fleet, Fleet) and fleet.settling:
        fleet = Reason.Starting()
    if isinstance(fleet, Finding):
        exists = any(pod.is_rendezvous and pod.alive for pod in pods)
        cause = observed.problem or (None if exists else observed.refusal) or fleet
        unknown = replace(cause, holds=None)
        found = {"Published": unknown, "Synced": unknown, "Ready": cause}
        others = [_with_conditions(job, each, now, found) for each in job.status.weight_sets or ()]
        status = _with_conditions(job, job.status, now, {"Connected": cause, **found})
    else:
        finished = conditions.trainer_finished(job, pods, fleet)
        pods = [pod for pod in pods if pod.alive]
        refusal = observed.refusal if conditions.lacks_ranks(fleet) else None
        connected = (
            observed.problem
            or refusal
            or conditions.connected(job, pods, fleet, now, observed.renewed)
        )
        # A set that the rendezvous has forgotten keeps its target, above which its revisions go on.
        job = _without_removed_sets(job, fleet)
        targeted = {name for name, target in job.status.targets.items() if target}
        others = [
            _of_set(job, name, [], fleet.weight_sets.get(name, Fleet()), connected, finished, now)
            for name in sorted({*fleet.weight_sets, *targeted} - {DEFAULT_SET})
        ]
        status = _of_set(job, DEFAULT_SET, pods, fleet, connected, finished, now, others)
    further = {"Located": observed.located} if observed.located else {}
    if job.store and observed.store_refusal:
        further["Stored"] = Reason.StoreUnavailable(cause=observed.store_refusal)
    elif job.store and isinstance(fleet, Fleet):
        further["Stored"] = conditions.stored(job.store, store_pods, fleet)
    elif job.store:
        further["Stored"] = unknown
    added = _with_conditions(job, job.status, now, further).conditions
    status = replace(status, conditions=status.conditions + added)
    status = replace(status, release=observed.release or status.release)
    return replace(status, observed_generation=job.generation, weight_sets=tuple(others) or None)


def _without_removed_sets(job: RefitJob, fleet: Fleet) -> RefitJob:
    """Drop what the status says of sets that were removed. A new one of that name begins afresh."""
    kept = tuple(
        each
        for each in job.status.weight_sets or ()
        if (each.target_revision or 0) > fleet.removed.get(each.name or DEFAULT_SET, -1)
    )
    return replace(job, status=replace(job.status, weight_sets=kept or None))


def _of_set(
    job: RefitJob,
    name: str,
    pods: Sequence[Pod],
    fleet: Fleet,
    connected: Finding,
    trainer_finished: bool,
    now: datetime,
    others: Sequence[JobStatus] = (),
) -> JobStatus:
    """Compute one weight set's status. `pods` are those that must have a replica of it."""
    status = job.status.by_set.get(name) or JobStatus(name=name)
    if commit := job.steering.new_target(name, status.target_revision or 0, fleet):
        status = replace(
            status, run=commit.run, target_revision=commit.revision, target_version=commit.version
        )
    status = _with_progress(status, fleet, now)
    published = conditions.published(status, fleet, trainer_finished)
    synced = conditions.synced(job, status, pods, fleet, _waited(status, now))
    ready = conditions.ready(fleet, connected, published, synced)
    if others and not (status.target_revision or connected.fault) and _is_unused(fleet):
        ready = conditions.ready_by_other_sets(others)
    elif job.policy.serve_initial_weights and not (name or status.target_revision):
        ready = conditions.ready_on_checkpoints(pods, fleet, ready)
    found = {"Published": published, "Synced": synced, "Ready": ready}
    return _with_conditions(job, status, now, found if name else {"Connected": connected, **found})


def _is_unused(default: Fleet) -> bool:
    """Whether no trainer has come for it, and its only engines serve adapters or a draft."""
    companions = (f for n, f in default.weight_sets.items() if f.latest.adapter or n == DRAFT_SET)
    adapted = {replica.name for fleet in companions for replica in fleet.replicas}
    return not default.trainers and all(replica.name in adapted for replica in default.replicas)


def is_due(old: JobStatus, new: JobStatus, writes: int, seconds: float) -> bool:
    """Whether to write `new`, after `writes` for this target, the last of them `seconds` ago."""
    if new == old:
        return False
    if _milestones(new) != _milestones(old):
        return True
    refitting = any(each.current_revision != each.target_revision for each in new.by_set.values())
    if _reasons(new) != _reasons(old):
        spent = refitting and writes >= WRITES_DURING_A_REFIT
        return seconds >= (STUCK_SECONDS if spent else REASON_SECONDS)
    if not refitting:
        return seconds >= DETAIL_SECONDS
    orderly = {Reason.Refitting.name, Reason.AwaitingInstall.name} & set(_reasons(new))
    return not orderly and seconds >= STUCK_SECONDS


def _milestones(status: JobStatus) -> object:
    sets = status.by_set.items()
    revisions = [(name, each.target_revision, each.current_revision) for name, each in sets]
    return status.observed_generation, revisions


def _reasons(status: JobStatus) -> list[str]:
    every = (each for of_set in status.by_set.values() for each in of_set.conditions)
    return [word for each in every for word in (each.status, each.reason)]


def _with_progress(status: JobStatus, fleet: Fleet, now: datetime) -> JobStatus:
    target = status.target_revision or 0
    served = [replica.serving for replica in fleet.replicas if replica.serving.revision]
    status = replace(
        status,
        trainer_ranks=sum(trainer.attached for trainer in fleet.trainers),
        replicas=len(fleet.replicas),
        ready_replicas=sum(replica.ready for replica in fleet.replicas),
        updated_replicas=sum(commit.revision == target for commit in served),
    )
    if not served or len(served) < len(fleet.replicas):
        return status
    # In a rollback the replica that is farthest from the target has the newest revision.
    current = max(served, key=lambda commit: abs(commit.revision - target))
    if current.revision == status.current_revision:
        return status
    return replace(
        status,
        current_revision=current.revision,
        current_version=current.version,
        last_refit=_last_refit(current, fleet, now),
    )


def _last_refit(commit: Commit, fleet: Fleet, now: datetime) -> LastRefit:
    refits = [r.last_refit for r in fleet.replicas if r.last_refit.commit == commit]
    rates = [each.wire_bytes / each.seconds for each in refits if each.wire_bytes and each.seconds]
    path, reason = install_path(refits)
    return LastRefit(
        revision=commit.revision,
        version=commit.version,
        transport=",".join(sorted({each.transport for each in refits} - {""})),
        seconds=round(max((each.seconds for each in refits), default=0), 3),
        pause_seconds=round(max((each.pause_seconds for each in refits), default=0), 3),
        wire_bytes=sum(each.wire_bytes for each in refits),
        bytes_per_second=int(min(rates, default=0)),
        install_path=path,
        install_reason=reason,
        completion_time=now,
    )


def _waited(status: JobStatus, now: datetime) -> timedelta:
    """Return how long replicas have had a target to take, and made no progress."""
    synced = status.condition("Synced")
    if synced is None or synced.status != "False" or synced.reason in _NOT_REFITTING:
        return timedelta()
    ended = status.last_refit and status.last_refit.completion_time
    return now - max(synced.last_transition_time, ended or synced.last_transition_time)


_NOT_REFITTING = (
    Reason.NoTarget.name,
    Reason.WaitingForEngine.name,
    Reason.AwaitingInstall.name,
    Reason.RevisionNotRetained.name,
)


def _with_conditions(
    job: RefitJob, status: JobStatus, now: datetime, found: Mapping[str, Finding]
) -> JobStatus:
    updated = []
    for name, finding in found.items():
        word = "Unknown" if finding.holds is None else str(finding.holds)
        old = status.condition(name)
        since = now
        # The time of Synced is the clock for Stalled, so it also starts again when a wait ends.
        if old and old.status == word:
            ended = old.reason in _NOT_REFITTING and old.reason != finding.reason
            since = now if ended and name == "Synced" else old.last_transition_time
        updated.append(
            Condition(name, word, finding.reason, finding.message, since, job.generation)
        )
    return replace(status, conditions=tuple(updated))


REFITTED = "Refitted"
# An ordinary refit has one Event, at its end.
_QUIET = {reason.name for reason in Reason if not reason.value.fault}
_WARNINGS = {reason.name for reason in Reason if reason.value.warning}
_QUIET -= {Reason.Suspended.name, Reason.Pinned.name, Reason.TrainerFinished.name, *_WARNINGS}


def events(job: RefitJob, new: JobStatus, now: datetime) -> list[Json]:
    """List the Events for the change from the job's stored status to `new`."""
    found = [
        (kind, reason, f"Weight set {name}: {message}" if name else message)
        for name, status in new.by_set.items()
        for kind, reason, message in _changes_of(job.status.by_set.get(name, JobStatus()), status)
    ]
    about = {"namespace": job.namespace, "name": job.name, "uid": job.uid}
    return [
        {
            "metadata": {"generateName": f"{job.name}-"},
            "involvedObject": {"apiVersion": API_VERSION, "kind": "RefitJob", **about},
            "source": {"component": "kuberefit"},
            "type": kind,
            "reason": reason,
            "message": message,
            "firstTimestamp": timestamp(now),
            "lastTimestamp": timestamp(now),
            "count": 1,
        }
        for kind, reason, message in found
    ]


def _changes_of(old: JobStatus, new: JobStatus) -> Iterator[tuple[str, str, str]]:
    """Yield one weight set's Events. Ready has none, since it repeats another condition."""
    if (refit := new.last_refit) and refit != old.last_refit:
        message = (
            f"Every replica has reached version {refit.version} (revision {refit.revision}), "
            f"in {refit.seconds} s with a pause of {refit.pause_seconds} s."
        )
        yield "Normal", REFITTED, message
    known = _QUIET | {each.reason for each in old.conditions}
    for each in new.conditions:
        if each.reason not in known and each.type != "Ready" and each.status != "Unknown":
            known.add(each.reason)
            kind = "Normal" if each.status == "True" and each.reason not in _WARNINGS else "Warning"
            yield kind, each.reason, each.message
