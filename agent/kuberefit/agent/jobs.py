"""The agent's slow work, which its machines ask for and its loop does not wait for.

A job says what to do, and its run() does it on another thread. The jobs of one owner and queue run
one after another, so each Staging and ServedSnapshots has one caller at a time.
"""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from kuberefit.agent.copies import Copies
from kuberefit.agent.drivers import Installed, StillServing
from kuberefit.agent.metrics import Metrics
from kuberefit.agent.pipe import Arenas
from kuberefit.agent.snapshots import ServedSnapshots
from kuberefit.errors import RefitError
from kuberefit.net.documents import Document, decode_ints, encode_catalog, encode_edges
from kuberefit.net.mover import Mover
from kuberefit.net.protocol import timeout_of, to_failure
from kuberefit.net.sources import Attempt, Holders, Lookup, Manifest, Sources
from kuberefit.net.staging import Plan, RankUse, Staging
from kuberefit.tiles.arena import Arena
from kuberefit.tiles.layout import Edges
from kuberefit.v1 import documents_pb2
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit, Failure, Policy, Refit
from kuberefit.v1.rendezvous_pb2 import Proof, Route

log = logging.getLogger(__name__)

R = TypeVar("R")

PROGRESS_SECONDS = 1.0
CLOSE_SECONDS = 10.0


class Driver(Protocol):
    """Has one engine install versions and remove weight sets."""

    def install(self, commits: Sequence[Commit], policy: Policy, timeout: float) -> Installed:
        """Pause, have every rank call update() for each commit, drop the caches, and resume.

        An error that it raises is that of all the commits.
        """

    def remove(self, names: Sequence[str], timeout: float) -> None:
        """Have every rank take those weight sets out."""

    def awake(self) -> bool:
        """Tell whether the engine answers and has its weights' memory."""


# From the spec's engine and a rank's `control`.
MakeDriver = Callable[[str, str], Driver]


class _SharedDriver:
    """One engine's driver, which all its weight sets share. An engine at work counts as awake."""

    def __init__(self, driver: Driver) -> None:
        self.driver, self.working = driver, threading.Lock()

    def awake(self) -> bool:
        return self.working.locked() or self.driver.awake()


class Resources:
    """Holds what jobs work on. The entries of one owner are used by its jobs alone."""

    def __init__(
        self, mover: Mover, lookup: Lookup, metrics: Metrics, make_driver: MakeDriver | None
    ) -> None:
        self.mover, self.lookup, self.metrics = mover, lookup, metrics
        self._make_driver = make_driver
        self.snapshots: dict[str, ServedSnapshots] = {}
        self.copies: dict[str, Copies] = {}
        self.stagings: dict[str, Staging] = {}
        # By the engine's kind and its `control`.
        self.drivers: dict[tuple[str, str], _SharedDriver] = {}

    def staging(self, owner: str) -> Staging:
        if owner not in self.stagings:
            self.stagings[owner] = Staging(self.mover, self.lookup, owner)
        return self.stagings[owner]

    def driver(self, engine: tuple[str, str]) -> _SharedDriver:
        assert self._make_driver is not None
        known = self.drivers.get(engine)
        return known or self.drivers.setdefault(engine, _SharedDriver(self._make_driver(*engine)))


@dataclass
class JobControl:
    """Lets the loop steer a job that has begun, and hear of its progress."""

    on_progress: Callable[[int], None] = lambda nbytes: None
    # A new place in the relay tree.
    route: Route | None = None
    cancelled: bool = False

    def check(self) -> None:
        if self.cancelled:
            raise RefitError("The job is no longer wanted.")


class Queue(Enum):
    """Names an owner's queues. A job that waits for peers or an engine holds up no tiles."""

    TILES = auto()
    PEERS = auto()
    ENGINE = auto()


@dataclass(frozen=True, eq=False)
class Job(Generic[R]):
    """Slow work, known by its identity, that ends with an R or with a Failure."""

    queue: ClassVar[Queue] = Queue.TILES
    # The name under which a trainer rank's or a local replica's tiles are served.
    owner: str

    def run(self, using: Resources, control: JobControl) -> R:
        raise NotImplementedError

    def outcome(self, using: Resources, control: JobControl) -> R | Failure:
        try:
            control.check()
            return self.run(using, control)
        except Exception as error:
            if not isinstance(error, RefitError):
                log.exception("%s failed", type(self).__name__)
            return to_failure(error)


@dataclass(frozen=True, eq=False)
class ServeTransport(Job[None]):
    """Starts a transport now, while nobody waits for it."""

    transport: str

    def run(self, using: Resources, control: JobControl) -> None:
        using.mover.serve(self.transport)


class LetGo(Job[None]):
    """Lets go of all that the owner has in the mover."""

    def run(self, using: Resources, control: JobControl) -> None:
        for part in using.snapshots.pop(self.owner, None), using.stagings.pop(self.owner, None):
            if part:
                part.close()
        using.copies.pop(self.owner, None)


# Jobs for a trainer rank


@dataclass(frozen=True, eq=False)
class ServeSnapshot(Job[None]):
    """Makes a snapshot readable."""

    rank: int
    offer: pb.SnapshotOffer
    arenas: Arenas
    transport: str

    def run(self, using: Resources, control: JobControl) -> None:
        if self.owner not in using.snapshots:
            using.snapshots[self.owner] = ServedSnapshots(using.mover, self.owner, self.rank)
        using.snapshots[self.owner].serve(self.offer, self.arenas, self.transport)


@dataclass(frozen=True, eq=False)
class WithdrawSnapshot(Job[None]):
    """Stops offering a slot's tiles."""

    slot: int

    def run(self, using: Resources, control: JobControl) -> None:
        if snapshots := using.snapshots.get(self.owner):
            snapshots.withdraw(self.slot)


@dataclass(frozen=True, eq=False)
class FetchEdges(Job[pb.ReaderEdges]):
    """Gets the readers' edges from the rendezvous."""

    queue = Queue.PEERS
    names: Sequence[str]

    def run(self, using: Resources, control: JobControl) -> pb.ReaderEdges:
        documents = using.mover.cache.admit(using.lookup.fetch(self.names))
        return pb.ReaderEdges(edges=[document.body.edges for document in documents])


@dataclass(frozen=True, eq=False)
class CheckShards(Job[Proof]):
    """Proves that the shards of all ranks cover every tensor, and that their copies agree."""

    queue = Queue.PEERS
    commit: Commit
    transport: str
    # The commit's list of digests, if it came with the request.
    documents: Sequence[documents_pb2.Sealed]

    def run(self, using: Resources, control: JobControl) -> Proof:
        route = Route(documents=self.documents)
        attempt = Attempt(self.commit, self.transport, control.check, lambda: route)
        copies = using.copies.get(self.owner)
        if copies is None or copies.manifest != self.commit.manifest:
            copies = Copies(Holders(using.mover, using.lookup), attempt, f"{self.owner}.copies")
            if self.owner in using.snapshots:
                using.copies[self.owner] = copies
        if not copies:
            return Proof()
        proof = Proof(has_copies=True, digests=self.commit.digests)
        try:
            copies.compare(attempt)
        except RefitError as error:
            proof.failure.CopyFrom(to_failure(error))
        return proof


# Jobs for a local replica


@dataclass(frozen=True, eq=False)
class OpenVersion(Job[pb.Capture]):
    """Reads a version's layouts, and makes the request that asks a rank what it needs of it."""

    commit: Commit

    def run(self, using: Resources, control: JobControl) -> pb.Capture:
        return _capture_of(using.staging(self.owner).open(Attempt(self.commit)))


@dataclass(frozen=True, eq=False)
class OpenTrial(Job[pb.Capture]):
    """Does as OpenVersion for a version that is on trial, and leaves staging alone."""

    queue = Queue.PEERS
    commit: Commit

    def run(self, using: Resources, control: JobControl) -> pb.Capture:
        holders = Holders(using.mover, using.lookup)
        return _capture_of(Sources(holders, Attempt(self.commit)).manifest())


def _capture_of(manifest: Manifest) -> pb.Capture:
    catalog = manifest.assembly.catalog
    return pb.Capture(key=catalog.key, catalog=encode_catalog(replace(catalog, files={})))


@dataclass(frozen=True, eq=False)
class AskForWider(Job[Document]):
    """Makes the edges that tell the trainer which tensors these ranks hold in a wider dtype."""

    needs: Sequence[pb.Needs]

    def run(self, using: Resources, control: JobControl) -> Document:
        edges = Edges.union(Edges(wider=each.wider) for each in self.needs)
        return using.mover.cache.seal(documents_pb2.Document(edges=encode_edges(edges)))


@dataclass(frozen=True, eq=False)
class MakePlan(Job[Plan]):
    """Chooses the tiles that the ranks need, and makes room for them."""

    commit: Commit
    needs: Sequence[pb.Needs]
    # The ranks pull whole tiles themselves.
    patches_only: bool

    def run(self, using: Resources, control: JobControl) -> Plan:
        return using.staging(self.owner).plan(Attempt(self.commit), self.needs, self.patches_only)


@dataclass(frozen=True)
class Pulled:
    """How a pull went. One that failed still has its figures and its suspects."""

    figures: Refit
    failure: Failure | None = None
    # The agents that it could not read from.
    suspects: frozenset[str] = frozenset()
    # For each rank, unless it failed.
    handovers: Sequence[tuple[pb.Handover, Sequence[Arena]]] = field(default_factory=list)

    @classmethod
    def by(cls, pull: Callable[[], object], attempt: Attempt, metrics: Metrics) -> Pulled:
        failure = None
        try:
            pull()
        except RefitError as error:
            failure = to_failure(error)
        metrics.count_pull(attempt.stats)
        return cls(attempt.stats.figures(), failure, frozenset(attempt.stats.failed))


@dataclass(frozen=True, eq=False)
class FetchTiles(Job[Pulled]):
    """Stages a commit, and makes each rank's handover."""

    commit: Commit
    transport: str
    route: Route
    suspects: frozenset[str]
    best_rate: float
    ranks: Sequence[RankUse]

    def run(self, using: Resources, control: JobControl) -> Pulled:
        staging, next_report = using.staging(self.owner), time.monotonic() + PROGRESS_SECONDS

        def report(nbytes: int) -> None:
            nonlocal next_report
            if time.monotonic() >= next_report:
                next_report = time.monotonic() + PROGRESS_SECONDS
                control.on_progress(nbytes)

        def route() -> Route:
            return self.route if control.route is None else control.route

        attempt = Attempt(
            self.commit, self.transport, control.check, route, self.suspects, self.best_rate
        )
        pulled = Pulled.by(
            lambda: staging.fetch(attempt, report, self.ranks), attempt, using.metrics
        )
        if pulled.failure:
            return pulled
        handovers = [staging.handover(self.commit, each.tiles, each.holds) for each in self.ranks]
        return replace(pulled, handovers=handovers)


class CatchUp(Job[None]):
    """Writes into staging the patches that the ranks have installed."""

    def run(self, using: Resources, control: JobControl) -> None:
        if tiles := using.staging(self.owner).tiles:
            tiles.catch_up()


@dataclass(frozen=True, eq=False)
class RepairTiles(Job[Pulled]):
    """Pulls again the staged tiles that a rank has found damaged."""

    damage: pb.Damage
    transport: str

    def run(self, using: Resources, control: JobControl) -> Pulled:
        staging, numbers = using.staging(self.owner), decode_ints(self.damage.tiles)
        attempt = Attempt(self.damage.commit, self.transport, control.check)
        return Pulled.by(lambda: staging.repair(attempt, numbers), attempt, using.metrics)


# Jobs for a driver


@dataclass(frozen=True, eq=False)
class ProbeEngine(Job[bool]):
    """Asks an engine whether it is awake. `engine` is its kind and its `control`."""

    queue = Queue.ENGINE
    engine: tuple[str, str]

    def run(self, using: Resources, control: JobControl) -> bool:
        return using.driver(self.engine).awake()


@dataclass(frozen=True, eq=False)
class DriveInstall(Job[Installed]):
    """Pauses the engine, has it install versions in their order, and resumes it."""

    queue = Queue.ENGINE
    engine: tuple[str, str]
    commits: Sequence[Commit]
    policy: Policy

    def run(self, using: Resources, control: JobControl) -> Installed:
        with (shared := using.driver(self.engine)).working:
            try:
                return shared.driver.install(self.commits, self.policy, timeout_of(self.policy))
            except StillServing as error:
                return Installed(errors={commit.weight_set: error for commit in self.commits})


@dataclass(frozen=True, eq=False)
class DriveRemoval(Job[Installed]):
    """Has the engine unload weight sets, whose ranks then leave."""

    queue = Queue.ENGINE
    engine: tuple[str, str]
    names: Sequence[str]
    policy: Policy

    def run(self, using: Resources, control: JobControl) -> Installed:
        with (shared := using.driver(self.engine)).working:
            shared.driver.remove(self.names, timeout_of(self.policy))
        return Installed()


class JobRunner:
    """Runs each queue's jobs in order, on a thread that ends when there are none left."""

    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self._controls: dict[Job[Any], JobControl] = {}
        # Guards the queues, and is notified when one has emptied.
        self._idle = threading.Condition()
        self._queues: dict[tuple[str, Queue], deque[Callable[[], None]]] = {}

    def start(
        self, job: Job[R], on_end: Callable[[R | Failure], None], on_progress: Callable[[int], None]
    ) -> None:
        """Queue a job. Its thread calls the two functions, which must not raise."""
        control = self._controls[job] = JobControl(on_progress)

        def work() -> None:
            outcome = job.outcome(self.resources, control)
            del self._controls[job]
            on_end(outcome)

        with self._idle:
            running = (key := (job.owner, job.queue)) in self._queues
            self._queues.setdefault(key, deque()).append(work)
        if not running:
            threading.Thread(
                target=self._run, args=(key,), name="kuberefit-job", daemon=True
            ).start()

    def cancel(self, job: Job[Any]) -> None:
        self._controls.get(job, JobControl()).cancelled = True

    def reroute(self, job: Job[Any], route: Route) -> None:
        self._controls.get(job, JobControl()).route = route

    def awake(self, engine: tuple[str, str]) -> bool:
        """Ask the engine, which is slow, whether it is awake."""
        return engine not in self.resources.drivers or self.resources.drivers[engine].awake()

    def close(self) -> None:
        for job in list(self._controls):
            self.cancel(job)
        with self._idle:
            self._idle.wait_for(
                lambda: all(queue is not Queue.TILES for _, queue in self._queues), CLOSE_SECONDS
            )
        for snapshots in list(self.resources.snapshots.values()):
            snapshots.close()
        self.resources.snapshots, self.resources.stagings = {}, {}

    def _run(self, key: tuple[str, Queue]) -> None:
        while True:
            with self._idle:
                if not self._queues[key]:
                    del self._queues[key]
                    self._idle.notify_all()
                    return
                work = self._queues[key].popleft()
            work()
