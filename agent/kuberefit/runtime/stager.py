"""The thread that brings one stage to its replica's target: capture, plan, pull, hand over."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from kuberefit.errors import (
    OutOfSharedMemory,
    RefitError,
    RefitTimeout,
    TransferFailed,
    Unreachable,
    VersionGone,
)
from kuberefit.geometry.catalog import Catalog
from kuberefit.planning.plan import Plan
from kuberefit.runtime.hub import Hub
from kuberefit.runtime.planned import Planned
from kuberefit.runtime.pull import Abandoned, Pull
from kuberefit.runtime.seat import Seat
from kuberefit.runtime.staging import Fill, Staging
from kuberefit.runtime.version import Version, open_version
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit, Refit
from kuberefit.v1.rendezvous_pb2 import Route, StageState, StageView
from kuberefit.wire import codec
from kuberefit.wire.documents import Document
from kuberefit.wire.protocol import Key, key, timeout_of, to_error, to_failure

log = logging.getLogger(__name__)

PASSING = (TransferFailed, VersionGone, Unreachable, RefitTimeout, OutOfSharedMemory)
# Holders come and go, so only this many failures in a row are reported.
PATIENCE = 3
MAX_RETRY_SECONDS = 2.0
ROUTE_SECONDS = 1.0
# A shorter pull measures the latency, not the link.
MIN_RATE_BYTES = 16 << 20


class Superseded(Exception):
    """The target or the ranks have changed under a job."""


class Job(NamedTuple):
    target: Key | None
    # Each with the number of its capture.
    seats: list[tuple[Seat, int]]


@dataclass(frozen=True)
class Order:
    """What a rank in direct mode is handed in place of a buffer."""

    hub: Hub
    version: Version
    plan: Plan
    transport: str


class Stager:
    def __init__(self, hub: Hub, group: str, seats: list[Seat], transport: str) -> None:
        self._hub, self._seats, self._transport = hub, seats, transport
        # Under the hub's lock.
        self.state = StageState(group=group)
        self.view = StageView()
        self.closed = False
        # The thread's own.
        self._version: Version | None = None
        self._planned: Planned | None = None
        self._staging: Staging | None = None
        self._documents: list[Document] = []
        self._finished: Job | None = None
        self._again_at = math.inf
        self._failures = self._stamp = 0
        self._suspects: dict[str, TransferFailed] = {}
        self._figures = Refit()
        self._thread = threading.Thread(target=self._run, name="kuberefit-stager", daemon=True)
        self._thread.start()

    def join(self) -> None:
        self._thread.join(10)

    def repair(self) -> None:
        """Check what is staged again, and pull what has changed. Call with the hub's lock held."""
        self._again_at = 0

    def _run(self) -> None:
        try:
            self._hub.serve(self._transport)  # Now, while nobody waits for it.
        except RefitError as error:
            log.warning("%s", error)
        while (commit := self._next_job()) is not None:
            try:
                self._stage(commit)
            except Superseded:
                self._finished = None
            except Exception as error:
                self._fail(commit, error)
        self._discard()

    def _job(self, commit: Commit) -> Job:
        return Job(key(commit), [(seat, seat.needs.serial) for seat in self._seats])

    def _next_job(self) -> Commit | None:
        lock = self._hub.lock
        with lock:
            while not self.closed:
                delay = self._again_at - time.monotonic()
                idle = not key(self.view.target) or any(seat.reading for seat in self._seats)
                if not idle and (delay <= 0 or self._job(self.view.target) != self._finished):
                    self._again_at = math.inf
                    return self.view.target
                lock.wait(None if idle or delay == math.inf else delay)
            return None

    def _stage(self, commit: Commit) -> None:
        hub, state = self._hub, self.state
        seats, deadline = list(self._seats), time.monotonic() + timeout_of(hub.policy)

        def check() -> None:
            if (
                self.closed
                or self._seats != seats
                or key(self.view.target) not in (key(commit), None)
            ):
                raise Superseded
            if time.monotonic() > deadline:
                raise RefitTimeout(
                    f"Version {commit.version} was not staged within the job's timeout."
                )

        again = key(state.commit) == key(commit)
        if not again:
            self._failures, self._suspects = 0, {}
        if not (again and self._failures):
            self._figures = Refit(transport=self._figures.transport)
        with self._timed("plan"):
            version = self._version
            if not (version and again and state.complete):
                version = self._version = open_version(hub, commit, version)
        with self._timed("capture"):
            needs = self._capture(commit, version.assembly.catalog, check)
        with self._timed("plan"):
            planned = Planned.of(version.assembly, needs, self._planned, hub.library)
            self._planned = planned
        if seats[0].state.direct:
            self._begin(commit, planned, None)
            attachment: object = Order(hub, version, planned.plan, hub.transport(self._transport))
        else:
            with self._timed("pull"):
                attachment = self._fill(version, planned, again, check).buffer
        self._hand_over(commit, planned, dict(zip(seats, needs, strict=True)), attachment)

    def _capture(
        self, commit: Commit, catalog: Catalog, check: Callable[[], None]
    ) -> list[pb.Needs]:
        with self._hub.lock:
            while waiting := [seat for seat in self._seats if seat.needs.catalog != catalog.key]:
                for seat in waiting:
                    if seat.capturing != catalog.key:
                        seat.capturing = catalog.key
                        capture = pb.Capture(key=catalog.key, catalog=codec.encode_catalog(catalog))
                        seat.pipe.send(pb.ToRank(capture=capture))
                self._hub.lock.wait(1)
                check()
            check()
            self._finished = self._job(commit)
            for seat in self._seats:
                if seat.needs.failure.reason:
                    raise to_error(seat.needs.failure)
            return [seat.needs for seat in self._seats]

    def _begin(self, commit: Commit, planned: Planned, staging: Staging | None) -> None:
        """From here on no rank reads the buffer, and nobody is told that it holds anything."""
        hub, state = self._hub, self.state
        with hub.lock:
            if any(seat.reading for seat in self._seats):
                raise Superseded
            if key(state.commit) != key(commit):
                state.ClearField("failure")
                if staging:
                    staging.buffer.stamp = 0
            self._documents = [planned.edges, planned.placement]
            state.commit.CopyFrom(commit)
            state.edges, state.total_bytes = planned.edges.id, planned.plan.wire_bytes
            state.placement = planned.placement.id if staging else ""
            state.base = staging.buffer.address if staging else 0
            state.complete, state.verified, state.pulled_bytes = False, 0, 0
            state.avoid[:] = self._suspects
            hub.changed()

    def _fill(
        self, version: Version, planned: Planned, again: bool, check: Callable[[], None]
    ) -> Staging:
        hub, commit = self._hub, version.commit
        if self._staging is None or self._staging.plan is not planned.plan:
            self._begin(commit, planned, None)
            self._discard()
            self._staging = Staging(hub, planned.plan)
        staging = self._staging
        hub.serve(self._transport)
        self._begin(commit, planned, staging)
        pull = Pull(hub, version, hub.transport(self._transport), check)
        # One that has just failed goes last, so that it cannot stall every attempt.
        if (version.locate(planned.plan.tiles, self._suspects)[0] >= 0).all():
            pull.failed.update(self._suspects)

        def route(verified: int, timeout: float) -> Route:
            def routed() -> bool:
                return (
                    key(self.view.target) == key(commit)
                    and self.view.route.placement == planned.placement.id
                )

            def ahead() -> bool:
                check()
                route = self.view.route
                return not route.HasField("parent") or route.parent.verified > verified

            with hub.lock:
                if not hub.lock.wait_for(routed, 0 if hub.uplink.offline else ROUTE_SECONDS):
                    return Route()
                hub.lock.wait_for(ahead, timeout)
                return self.view.route

        def report(verified: int, nbytes: int) -> None:
            self.state.verified, self.state.pulled_bytes = verified, nbytes
            if self.view.route.followed or time.monotonic() > reported[0] + 0.25:
                reported[0] = time.monotonic()
                hub.uplink.touch()

        began = time.monotonic()
        reported = [began]
        try:
            Fill(staging, pull, route, report).run(
                again or not any(h.no_delta for h in version.holdings)
            )
        except Abandoned:
            self._begin(commit, planned, None)
            self._discard()
            staging.buffer.abandon()
            raise
        finally:
            self._suspects = pull.failed
            self._figures.wire_bytes += pull.figures.wire_bytes
            self._figures.trainer_bytes += pull.figures.trainer_bytes
            self._figures.transport = pull.figures.transport or self._figures.transport
        if pull.figures.wire_bytes >= max(MIN_RATE_BYTES, planned.plan.wire_bytes // 2):
            self.state.rate = pull.figures.wire_bytes / (time.monotonic() - began)
            staging.best_rate = max(staging.best_rate, self.state.rate)
        return staging

    def _hand_over(
        self, commit: Commit, planned: Planned, needs: dict[Seat, pb.Needs], attachment: object
    ) -> None:
        hub, staging = self._hub, self._staging
        if staging and not staging.buffer.stamp:
            staging.buffer.stamp = self._stamp = self._stamp + 1
        messages = []
        for seat, wants in needs.items():
            staged = pb.Staged(
                commit=commit, serial=wants.serial, pull=self._figures, stamp=self._stamp
            )
            bound = staging and staging.buffer.id, wants.serial
            if staging and seat.bound != bound:
                share, seat.rows = planned.share(wants)
                staged.MergeFrom(share)
            if staging:
                staged.digests = codec.encode_ints(staging.held[seat.rows])
            messages.append((seat, staged, bound))
        with hub.lock:
            self.state.complete = True
            self.state.ClearField("failure")
            for seat, staged, bound in messages:
                known = staging is not None and seat.bound == bound
                seat.bound, seat.repairing = bound, False
                seat.pipe.send(pb.ToRank(staged=staged), None if known else attachment)
            hub.changed()
        self._failures = 0
        for stage, seconds in self._figures.stages.items():
            hub.metrics.stage_seconds.labels(stage).observe(seconds)
        log.info(
            "Staged: pulled %d bytes over %s in %.3f s",
            self._figures.wire_bytes,
            self._figures.transport or "no transport",
            self._figures.stages.get("pull", 0),
            extra={"replica": self.state.group, "version": commit.version},
        )

    def _take_back(self) -> None:
        for seat in self._seats:
            seat.bound = None
            seat.pipe.send(pb.ToRank(staged=pb.Staged()))

    def _discard(self) -> None:
        with self._hub.lock:
            # A rank that owes an install keeps the buffer that it has, which nobody writes to.
            if not self.view.pending:
                self._take_back()
        if self._staging:
            self._staging.close()
            self._staging = None

    def _fail(self, commit: Commit, error: Exception) -> None:
        hub, state = self._hub, self.state
        passing = isinstance(error, PASSING)
        self._failures += 1
        if passing:
            self._again_at = time.monotonic() + min(
                0.05 * 2 ** min(self._failures, 8), MAX_RETRY_SECONDS
            )
        with hub.lock:
            if self._finished is None or self._finished.target != key(commit):
                self._finished = self._job(commit)
            if key(state.commit) != key(commit):
                self._take_back()
                state.commit.CopyFrom(commit)
                state.ClearField("failure")
                state.placement = ""
                if self._staging:
                    self._staging.buffer.stamp = 0
            state.complete = False
            reported = not passing or self._failures >= PATIENCE or isinstance(error, RefitTimeout)
            failure = to_failure(TransferFailed(error) if isinstance(error, Abandoned) else error)
            if reported and not isinstance(error, Unreachable) and failure != state.failure:
                state.failure.CopyFrom(failure)
                hub.metrics.failures.labels(failure.reason).inc()
                extra = {"replica": state.group, "version": commit.version}
                log.error(
                    "%s", failure.message, exc_info=not isinstance(error, RefitError), extra=extra
                )
            hub.changed()

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self._figures.stages[stage] += time.perf_counter() - began
