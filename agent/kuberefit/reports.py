"""What update(), wait() and Client.status() return, in plain dataclasses."""

from __future__ import annotations

from dataclasses import dataclass, field

from kuberefit.net.protocol import every_replica, install_path, state_name, store_problem
from kuberefit.v1 import fleet_pb2 as pb
from kuberefit.v1.rendezvous_pb2 import WaitResponse


@dataclass(frozen=True)
class Report:
    """How one install went.

    Attributes:
        version: The trainer's number for what was installed.
        run: The name of the trainer's run.
        revision: The job's number for that commit, which only grows.
        transport: What carried the bytes.
        needed_bytes: The distinct source bytes that this rank's loader reads.
        wire_bytes: What the agent pulled, once for all of this replica's ranks that it serves.
        seconds: The sum of the stages, without the time that a staged version waited for update().
        pause_seconds: How long the engine stood still, without a wait for the version to come.
        stages: The seconds of each stage, by name.
        install_path: How the parameters were written: "patch", "whole" or "mixed".
        install_reason: The main reason why tiles were written whole, if any were.
    """

    version: int
    run: str
    revision: int
    transport: str
    needed_bytes: int
    wire_bytes: int
    seconds: float
    pause_seconds: float
    stages: dict[str, float]
    install_path: str = ""
    install_reason: str = ""

    @classmethod
    def _of(cls, refit: pb.Refit) -> Report:
        path, reason = install_path([refit])
        return cls(
            version=refit.commit.version,
            run=refit.commit.run,
            revision=refit.commit.revision,
            transport=refit.transport,
            needed_bytes=refit.needed_bytes,
            wire_bytes=refit.wire_bytes,
            seconds=refit.seconds,
            pause_seconds=refit.pause_seconds,
            stages=dict(sorted(refit.stages.items())),
            install_path=path,
            install_reason=reason,
        )


@dataclass(frozen=True)
class Outcome:
    """How a wait ended.

    Attributes:
        version: The version waited for, or a later one if that was skipped.
        run: The name of the trainer's run.
        revision: The job's number for that commit, which only grows.
        serving: The replicas that serve it or a later version.
        dropped: The replicas that have died or fallen silent since the commit before it.
        changed_share: The share of the elements that changed, from 0 to 1. A tile that has no
            patch counts as all changed. None for a version from before the rendezvous started.
        publish_seconds: How long `publish` kept the slowest trainer rank, or None likewise.
        reports: The last install of each replica that serves it, by name. Of a trainer's ranks,
            only the first gets them.
    """

    version: int
    run: str
    revision: int
    serving: tuple[str, ...]
    dropped: tuple[str, ...]
    changed_share: float | None = None
    publish_seconds: float | None = None
    reports: dict[str, Report] = field(default_factory=dict, hash=False)

    @classmethod
    def _of(cls, response: WaitResponse) -> Outcome:
        known = response.HasField("changed_share")
        return cls(
            version=response.commit.version,
            run=response.commit.run,
            revision=response.commit.revision,
            serving=tuple(response.serving),
            dropped=tuple(response.dropped),
            changed_share=response.changed_share if known else None,
            publish_seconds=response.publish_seconds if known else None,
            reports={name: Report._of(refit) for name, refit in sorted(response.reports.items())},
        )


@dataclass(frozen=True)
class TrainerStatus:
    """One trainer rank. `version` is its newest snapshot, and `error` its last failure."""

    rank: int
    world_size: int
    pod: str
    version: int | None
    # False once the rank has gone and only its sidecar holds its snapshots.
    attached: bool
    error: str | None


@dataclass(frozen=True)
class LinkStatus:
    """Where one pod of a replica pulls from."""

    pod: str
    # Topology keys and their values, widest first.
    location: dict[str, str] = field(hash=False)
    # The replica that it follows, and that one's pod. None means the trainers.
    parent: str | None
    parent_pod: str | None
    # The key of the widest domain that the link enters.
    crosses: str | None
    bytes_per_second: float


@dataclass(frozen=True)
class ReplicaStatus:
    """One replica: the version that it serves, its pull of the target, and what it awaits."""

    name: str
    pods: tuple[str, ...]
    # forming, waiting, pulling, staged, installing, serving or failed.
    state: str
    ready: bool
    version: int | None
    revision: int | None
    target_version: int | None
    pulled_bytes: int
    total_bytes: int
    last_refit: Report | None
    waiting_for: str
    error: str | None
    links: tuple[LinkStatus, ...] = ()
    # Whether it belongs to a job that follows this one's store.
    remote: bool = False


@dataclass(frozen=True)
class Status:
    """The state of a job's default weight set.

    Attributes:
        run: The name of the newest run, or None before any trainer has registered.
        version: The version of the newest commit, or None if there is none.
        revision: The revision of that commit.
        retained_revisions: The revisions that can still be pulled.
        trainers: Each rank of the newest run.
        replicas: Each replica, with what it waits for and whom it reads from. Those of a job that
            follows this one's store come last, and are named JOB/REPLICA.
        waiting_for: What the next commit waits for, in words. Empty if nothing is under way.
        error: Why the newest version was refused, if it was.
        warning: What is wrong with the versions, the spec or the store, though refits may go on.
        weight_sets: A Status for each other weight set, by name.
        stored_revisions: Those of the retained revisions that a store has.
        pin_revision: The revision that the job is pinned to, if any.
        suspended: Whether the target stays where it is, with no pin.
    """

    run: str | None
    version: int | None
    revision: int | None
    retained_revisions: tuple[int, ...]
    trainers: tuple[TrainerStatus, ...]
    replicas: tuple[ReplicaStatus, ...]
    waiting_for: str
    error: str | None
    warning: str | None = None
    weight_sets: dict[str, Status] = field(default_factory=dict, hash=False)
    stored_revisions: tuple[int, ...] = ()
    pin_revision: int | None = None
    suspended: bool = False

    @classmethod
    def of(cls, fleet: pb.Fleet) -> Status:
        return cls(
            run=fleet.run or fleet.latest.run or None,
            version=_version(fleet.latest),
            revision=fleet.latest.revision or None,
            retained_revisions=tuple(commit.revision for commit in fleet.retained),
            trainers=tuple(map(_trainer, fleet.trainers)),
            replicas=tuple(
                _replica(each, remote=number >= len(fleet.replicas))
                for number, each in enumerate(every_replica(fleet))
            ),
            waiting_for=fleet.waiting_for,
            error=_error(fleet.refusal),
            warning=_error(fleet.warning) or fleet.spec_problem or store_problem(fleet) or None,
            weight_sets={name: cls.of(each) for name, each in sorted(fleet.weight_sets.items())},
            stored_revisions=tuple(sorted({n for each in fleet.stores for n in each.revisions})),
            pin_revision=fleet.pin_revision or None,
            suspended=fleet.suspended,
        )


def _trainer(trainer: pb.Trainer) -> TrainerStatus:
    return TrainerStatus(
        rank=trainer.rank,
        world_size=trainer.world_size,
        pod=trainer.pod,
        version=trainer.version if trainer.HasField("version") else None,
        attached=trainer.attached,
        error=_error(trainer.failure),
    )


def _replica(replica: pb.Replica, remote: bool) -> ReplicaStatus:
    return ReplicaStatus(
        name=replica.name,
        pods=tuple(replica.pods),
        state=state_name(replica.state),
        ready=replica.ready,
        version=_version(replica.serving),
        revision=replica.serving.revision or None,
        target_version=_version(replica.target),
        pulled_bytes=replica.pulled_bytes,
        total_bytes=replica.total_bytes,
        last_refit=Report._of(replica.last_refit) if replica.HasField("last_refit") else None,
        waiting_for=replica.excused or replica.waiting_for,
        error=_error(replica.failure),
        links=tuple(map(_link, replica.links)),
        remote=remote,
    )


def _link(link: pb.Link) -> LinkStatus:
    return LinkStatus(
        pod=link.pod,
        location={domain.key: domain.value for domain in link.location.domains},
        parent=link.parent or None,
        parent_pod=link.parent_pod or None,
        crosses=link.crosses or None,
        bytes_per_second=link.bytes_per_second,
    )


def _version(commit: pb.Commit) -> int | None:
    return commit.version if commit.revision else None


def _error(failure: pb.Failure | pb.TrainerWarning) -> str | None:
    return f"{failure.reason}: {failure.message}" if failure.reason else None
