"""Installs for engines whose code does not call update() by itself."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Protocol

from kuberefit.errors import RefitError
from kuberefit.runtime.hub import Hub
from kuberefit.runtime.seat import Seat
from kuberefit.v1.fleet_pb2 import Policy
from kuberefit.v1.rendezvous_pb2 import DriverState, StageView
from kuberefit.wire.protocol import timeout_of, to_failure

log = logging.getLogger(__name__)

RETRY_SECONDS = 1.0


class Driver(Protocol):
    def install(self, version: int, policy: Policy, timeout: float) -> None:
        """Pause, have every rank call update(version), drop the caches, and resume."""

    def awake(self) -> bool:
        """Whether the engine answers and has its weights' memory."""


class DriverLoop:
    def __init__(
        self,
        hub: Hub,
        identity: tuple[str, str],
        make: Callable[[str, str], Driver],
        seats: list[Seat],
    ) -> None:
        self._hub, self.identity, self._make, self._seats = hub, identity, make, seats
        self.state = DriverState()
        self.view = StageView()
        self.closed = False
        self._driver: Driver | None = None
        threading.Thread(target=self._run, name="kuberefit-driver", daemon=True).start()

    def awake(self) -> bool:
        return self._driver is not None and self._driver.awake()

    def _run(self) -> None:
        lock = self._hub.lock
        while not self.closed:
            try:
                self._driver = self._driver or self._make(*self.identity)
                if self._step(self._driver):
                    continue
            except Exception as error:
                log.error("%s", error, exc_info=not isinstance(error, RefitError))
                with lock:
                    self.state.failure.CopyFrom(to_failure(error))
                    self._hub.metrics.failures.labels(self.state.failure.reason).inc()
                    self._hub.changed()
            with lock:
                lock.wait_for(lambda: self.closed, RETRY_SECONDS)

    def _owed(self) -> bool:
        return self.view.pending and self.view.decision.turn > self.state.finished_turn

    def _step(self, driver: Driver) -> bool:
        """Returns False if the engine cannot take a version yet."""
        hub, state = self._hub, self.state
        with hub.lock:
            hub.lock.wait_for(lambda: self.closed or self.view.due or self._owed())
        if self.closed or not driver.awake():
            return False
        with hub.lock:
            state.asking = True
            hub.changed()
            hub.lock.wait_for(lambda: self.closed or self._owed() or not self.view.due)
            state.asking, owed = False, self._owed() and not self.closed
            state.busy = owed
            hub.changed()
            decision, policy = self.view.decision, hub.policy
        if not owed:
            return True
        began = time.monotonic()
        try:
            driver.install(decision.commit.version, policy, timeout_of(policy))
            with hub.lock:
                state.finished_turn = max(
                    decision.turn, *(s.state.taken.turn for s in self._seats), 0
                )
                state.pause_seconds = time.monotonic() - began
                state.ClearField("failure")
                hub.metrics.pause_seconds.observe(state.pause_seconds)
        finally:
            with hub.lock:
                state.busy = False
                hub.changed()
        return True
