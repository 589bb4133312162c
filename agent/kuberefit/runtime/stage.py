"""One agent's share of one replica: its ranks, and what it tells them and the rendezvous."""

import logging
from collections.abc import Callable

from kuberefit.runtime.driver import Driver, DriverLoop
from kuberefit.runtime.hub import Hub
from kuberefit.runtime.seat import Seat
from kuberefit.runtime.stager import Stager
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.rendezvous_pb2 import RankState, StageState, StageView
from kuberefit.wire.protocol import copy, key, require

log = logging.getLogger(__name__)

MakeDriver = Callable[[str, str], Driver]


class Stage:
    """It outlives its ranks, so that a restarted engine finds its weights here.

    All methods but join() are called with the hub's lock held.
    """

    def __init__(
        self, hub: Hub, group: str, transport: str, make_driver: MakeDriver | None
    ) -> None:
        self._hub, self.group, self._make_driver = hub, group, make_driver
        self.seats: list[Seat] = []
        self._ready = False
        self._stager = Stager(hub, group, self.seats, transport)
        self.driver: DriverLoop | None = None

    def hear(self, seat: Seat, message: pb.ToAgent) -> None:
        if message.HasField("needs"):
            seat.needs, seat.capturing = message.needs, ""
            return
        if message.HasField("corrupt"):
            log.warning("Staged bytes have changed, and are pulled again")
            self._hub.metrics.failures.labels("CorruptTransfer").inc()
            seat.repairing = True
            self._stager.repair()
            return
        state, was = message.rank, seat.state
        same = (state.instance, state.rank, state.world_size) == (
            was.instance,
            was.rank,
            was.world_size,
        )
        require(same, "an engine rank has changed its number")
        seat.state = state
        if was.installing and not state.installing:
            seat.repairing = False
            self._count(state)

    def state(self) -> StageState:
        state = copy(self._stager.state)
        state.ranks.extend(seat.report(state.commit) for seat in self.seats)
        if self.driver:
            state.driver.CopyFrom(self.driver.state)
            state.driver.SetInParent()
        return state

    def react(self) -> None:
        hub = self._hub
        view = next((view for view in hub.view.stages if view.group == self.group), StageView())
        # A view that counts on other ranks than ours says nothing about what to stage.
        current = set(view.ranks) == {seat.state.instance for seat in self.seats}
        self._stager.view = view if current else StageView()
        if not hub.view.settling or view.ready:
            self._ready = view.ready and current
        self._appoint_driver()
        if self.driver:
            self.driver.view = self._stager.view
        hub.metrics.version_lag.labels(self.group).set(view.lag)
        for seat in self.seats:
            self._tell(seat, view)

    def problem(self, trigger: int | None) -> str:
        """Why the pod should take no traffic, if so."""
        policy = self._hub.policy
        if not self.seats:
            return f"the engine of {self.group} has gone"
        for state in (seat.state for seat in self.seats):
            if state.failure.reason:
                return state.failure.message
            if not key(state.holds):
                return f"rank {state.rank} of {self.group} holds no version"
            # The rendezvous judges this too, but it may be away.
            lag = (trigger or 0) - state.holds.revision
            if (
                self._hub.uplink.offline
                and policy.HasField("max_version_lag")
                and lag > policy.max_version_lag
            ):
                return f"{self.group} is {lag} revisions behind"
        if self.driver and self.driver.state.failure.reason:
            return self.driver.state.failure.message
        view = self._stager.view
        return (
            "" if self._ready else f"{self.group} waits for {view.waiting_for or 'the rendezvous'}"
        )

    def close(self) -> None:
        self._stager.closed = True
        if self.driver:
            self.driver.closed = True

    def join(self) -> None:
        self._stager.join()

    def _tell(self, seat: Seat, view: StageView) -> None:
        staged, state = self._stager.state, seat.state
        answer = view.answers.get(state.instance)
        if answer is not None and answer.serial > seat.answer.serial:
            seat.answer = answer
        owes = view.pending and state.taken.turn < view.decision.turn
        failed = staged.failure.reason and key(staged.commit) == key(view.target)
        seat.tell(
            pb.RankView(
                target=view.target,
                answer=seat.answer,
                waiting_for=view.waiting_for,
                offline=self._hub.uplink.offline,
                due=view.due or owes,
                registered=state.instance in view.ranks,
                failure=staged.failure if failed else None,
                timeout_seconds=self._hub.policy.timeout_seconds,
            )
        )

    def _appoint_driver(self) -> None:
        policy = self._hub.policy
        control = next((seat.control for seat in self.seats if seat.control), "")
        automatic = policy.engine not in ("", "custom") and not policy.manual_install
        wanted = (policy.engine, control) if control and automatic else None
        if self.driver and self.driver.identity != wanted:
            self.driver.closed, self.driver = True, None
            self._hub.changed()
        if wanted and self._make_driver and not self.driver:
            self.driver = DriverLoop(self._hub, wanted, self._make_driver, self.seats)
            self._hub.changed()

    def _count(self, state: RankState) -> None:
        metrics, refit = self._hub.metrics, state.last_refit
        extra = {"replica": self.group, "rank": state.rank, "version": state.taken.commit.version}
        if state.failure.reason:
            metrics.failures.labels(state.failure.reason).inc()
            log.error("%s", state.failure.message, extra=extra)
            return
        metrics.stage_seconds.labels("install").observe(refit.pause_seconds)
        if not self.driver:
            metrics.pause_seconds.observe(refit.pause_seconds)
        log.info("Installed in %.3f s", refit.pause_seconds, extra=extra)
