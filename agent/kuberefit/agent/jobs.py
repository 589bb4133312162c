"""Carries out the machines' jobs, with the mover and the engines' drivers."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from kuberefit.agent.copies import Copies
from kuberefit.agent.machines import effects as do
from kuberefit.agent.metrics import Metrics
from kuberefit.errors import InstallFailed, RefitError
from kuberefit.net.documents import decode_ints, encode_catalog
from kuberefit.net.holders import Holders, Lookup
from kuberefit.net.mover import Mover
from kuberefit.net.protocol import timeout_of, to_failure
from kuberefit.net.snapshots import ServedSnapshots
from kuberefit.net.sources import Attempt
from kuberefit.net.staging import Staging
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit, Policy, Refit, TrainerWarning
from kuberefit.v1.rendezvous_pb2 import Route

log = logging.getLogger(__name__)


class WorkQueues:
    """Work under one key runs in order, on a thread that ends when there is none left."""

    def __init__(self) -> None:
        self._idle = threading.Condition()
        self._queues: dict[Hashable, deque[Callable[[], None]]] = {}

    def add(self, key: Hashable, work: Callable[[], None]) -> None:
        """`work` must not raise."""
        with self._idle:
            running = key in self._queues
            self._queues.setdefault(key, deque()).append(work)
        if not running:
            threading.Thread(
                target=self._run, args=(key,), name="kuberefit-job", daemon=True
            ).start()

    def wait(self, keys: Callable[[Hashable], bool], timeout: float) -> None:
        """Until the work under those keys is done."""
        with self._idle:
            self._idle.wait_for(lambda: not any(map(keys, self._queues)), timeout)

    def _run(self, key: Hashable) -> None:
        while True:
            with self._idle:
                if not self._queues[key]:
                    del self._queues[key]
                    self._idle.notify_all()
                    return
                work = self._queues[key].popleft()
            work()


PROGRESS_SECONDS = 1.0
CLOSE_SECONDS = 10.0


class StillServing(InstallFailed):
    """The engine has refused an install before any write, and has been resumed."""


class Driver(Protocol):
    """The way to pause one engine."""

    def install(self, commit: Commit, policy: Policy, timeout: float) -> None:
        """Pause, have every rank call update() for that commit, drop the caches, and resume."""

    def awake(self) -> bool:
        """Whether the engine answers and has its weights' memory."""


# From an engine's kind and its URL.
MakeDriver = Callable[[str, str], Driver]


class _SharedDriver:
    """One engine's driver. The jobs of all its weight sets share it, and install one at a time."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._installing = driver, threading.Lock()

    def install(self, commit: Commit, policy: Policy) -> None:
        timeout = timeout_of(policy)
        if not self._installing.acquire(timeout=timeout):
            raise StillServing("The install of another weight set has not ended in time.")
        try:
            self._driver.install(commit, policy, timeout)
        finally:
            self._installing.release()

    def awake(self) -> bool:
        return self._installing.locked() or self._driver.awake()


class Cancelled(RefitError):
    """The job is no longer wanted."""


class Queue(Enum):
    """Each owner has these, so that a job that waits for others does not hold up its store."""

    STORE = auto()
    PEERS = auto()
    ENGINE = auto()


@dataclass
class _RunningJob:
    """What the loop can change about a job that has begun."""

    route: Route = field(default_factory=Route)
    cancelled: bool = False

    def check(self) -> None:
        if self.cancelled:
            raise Cancelled("The job is no longer wanted.")


class JobRunner:
    """The loop starts and steers jobs. The two functions are called from the jobs' threads."""

    def __init__(
        self,
        mover: Mover,
        lookup: Lookup,
        metrics: Metrics,
        make_driver: MakeDriver | None,
        on_end: Callable[[do.Job, do.JobResult], None],
        on_progress: Callable[[do.Job, int], None],
    ) -> None:
        self._mover, self._lookup, self._metrics = mover, lookup, metrics
        self._make_driver, self._on_end, self._on_progress = make_driver, on_end, on_progress
        self._queues = WorkQueues()
        self._running: dict[do.Job, _RunningJob] = {}
        # By owner. Each entry is used by its owner's jobs alone.
        self._snapshots: dict[str, ServedSnapshots] = {}
        self._copies: dict[str, Copies] = {}
        self._stagings: dict[str, Staging] = {}
        # By the engine's kind and URL.
        self._engines: dict[tuple[str, str], _SharedDriver] = {}

    def start(self, job: do.Job) -> None:
        self._running[job] = _RunningJob(job.route if isinstance(job, do.FetchTiles) else Route())
        asks_peers = isinstance(job, do.Prove | do.CompareCopies | do.FetchEdges)
        queue = Queue.PEERS if asks_peers else Queue.STORE
        queue = Queue.ENGINE if isinstance(job, do.EngineJob) else queue
        self._queues.add((job.owner, queue), lambda: self._run(job))

    def cancel(self, job: do.Job) -> None:
        self._running.get(job, _RunningJob()).cancelled = True

    def reroute(self, job: do.Job, route: Route) -> None:
        self._running.get(job, _RunningJob()).route = route

    def awake(self, engine: tuple[str, str]) -> bool:
        """It asks the engine, so it is slow."""
        return engine not in self._engines or self._engines[engine].awake()

    def close(self) -> None:
        for job in list(self._running):
            self.cancel(job)
        self._queues.wait(lambda key: isinstance(key, tuple) and Queue.STORE in key, CLOSE_SECONDS)
        self._snapshots, self._stagings = {}, {}

    def _run(self, job: do.Job) -> None:
        try:
            self._running[job].check()
            result = self._result_of(job)
        except Exception as error:
            if not isinstance(error, RefitError):
                log.exception("%s failed", type(job).__name__)
            result = to_failure(error)
        del self._running[job]
        self._on_end(job, result)

    def _result_of(self, job: do.Job) -> do.JobResult:
        match job:
            case do.ServeTransport():
                self._mover.serve(job.transport)
            case do.LetGo():
                self._release(job.owner)
            case do.ServeSnapshot():
                if job.owner not in self._snapshots:
                    self._snapshots[job.owner] = ServedSnapshots(self._mover, job.owner, job.rank)
                self._snapshots[job.owner].serve(job.offer, job.arenas, job.transport)
            case do.WithdrawSnapshot() if job.owner in self._snapshots:
                self._snapshots[job.owner].withdraw(job.slot)
            case do.FetchEdges():
                documents = self._mover.library.admit(self._lookup.fetch(job.names))
                return pb.ReaderEdges(edges=[document.body.edges for document in documents])
            case do.Prove() | do.CompareCopies():
                return self._compare_copies(job.owner, job.commit)
            case do.OpenVersion():
                catalog = self._staging(job).open(job.commit).assembly.catalog
                return pb.Capture(key=catalog.key, catalog=encode_catalog(catalog))
            case do.MakePlan():
                return self._plan(job)
            case do.FetchTiles():
                return self._fetch(job)
            case do.RepairTiles():
                attempt = Attempt(job.damage.commit, job.transport, self._running[job].check)
                rows = decode_ints(job.damage.rows)
                return self._pull(attempt, lambda: self._staging(job).repair(attempt, rows))
            case do.ProbeEngine():
                return self._engine(job).awake()
            case do.DriveInstall():
                try:
                    self._engine(job).install(job.commit, job.policy)
                except StillServing as error:
                    return do.Resumed(to_failure(error))
        return None

    def _compare_copies(self, owner: str, commit: Commit) -> TrainerWarning:
        """A new manifest is indexed first, which raises unless its shards leave no gap."""
        copies = self._copies.get(owner)
        if copies is None or copies.manifest != commit.manifest:
            holders = Holders(self._mover, self._lookup)
            copies = Copies(self._mover, holders, holders.index(commit))
            if owner in self._snapshots:
                self._copies[owner] = copies
        return copies.compare(commit)

    def _release(self, owner: str) -> None:
        for part in filter(
            None, [self._snapshots.pop(owner, None), self._stagings.pop(owner, None)]
        ):
            part.close()
        self._copies.pop(owner, None)

    def _staging(self, job: do.Job) -> Staging:
        if job.owner not in self._stagings:
            self._stagings[job.owner] = Staging(self._mover, self._lookup, job.owner)
        return self._stagings[job.owner]

    def _engine(self, job: do.EngineJob) -> _SharedDriver:
        assert self._make_driver is not None
        known = self._engines.get(job.engine)
        return known or self._engines.setdefault(
            job.engine, _SharedDriver(self._make_driver(*job.engine))
        )

    def _plan(self, job: do.MakePlan) -> do.PlanSummary:
        planned = self._staging(job).plan(job.commit, job.needs, job.patches_only)
        return do.PlanSummary(planned.id, planned.edges, planned.plan.wire_bytes, planned.ranks)

    def _fetch(self, job: do.FetchTiles) -> do.Pulled:
        staging, steering = self._staging(job), self._running[job]
        next_report = time.monotonic() + PROGRESS_SECONDS

        def report(nbytes: int) -> None:
            nonlocal next_report
            if time.monotonic() >= next_report:
                next_report = time.monotonic() + PROGRESS_SECONDS
                self._on_progress(job, nbytes)

        attempt = Attempt(
            job.commit,
            job.transport,
            steering.check,
            lambda: steering.route,
            job.suspects,
            job.best_rate,
        )
        pulled = self._pull(attempt, lambda: staging.fetch(attempt, report))
        if pulled.failure:
            return pulled
        handovers = [staging.handover(job.commit, tiles, holds) for tiles, holds in job.ranks]
        return do.Pulled(pulled.figures, None, pulled.suspects, handovers)

    def _pull(self, attempt: Attempt, run: Callable[[], None]) -> do.Pulled:
        failure = None
        try:
            run()
        except RefitError as error:
            failure = to_failure(error)
        return do.Pulled(self._count(attempt), failure, frozenset(attempt.tally.failed))

    def _count(self, attempt: Attempt) -> Refit:
        for labels, nbytes in attempt.tally.pulled.items():
            self._metrics.pulled_bytes.labels(*labels).inc(nbytes)
        for level, nbytes in attempt.tally.crossed.items():
            self._metrics.crossed_bytes.labels(level).inc(nbytes)
        if attempt.tally.corrupt:
            self._metrics.failures.labels("CorruptTransfer").inc(attempt.tally.corrupt)
        return attempt.tally.figures()
