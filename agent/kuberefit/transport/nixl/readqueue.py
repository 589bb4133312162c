"""Reads that go out one after another. NIXL cannot be waited on, so whoever asks moves them on."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable

from kuberefit.errors import TransferFailed
from kuberefit.transport.nixl.agent import NixlAgent
from kuberefit.transport.regions import Read, total

# Naps are a fraction of the step's age, so a wait is never much late and a long one is nearly free.
_NAP_FRACTION = 1 / 8
_SHORTEST_NAP = 20e-6
_LONGEST_NAP = 0.02


class NixlTransfer:
    """A read over NIXL, as the steps that have yet to land."""

    connecting = False

    def __init__(self, queue: ReadQueue, steps: list[Read]) -> None:
        self._queue = queue
        self.steps = deque(steps)
        self.error = ""
        self.landed_bytes = 0

    @property
    def settled(self) -> bool:
        if self.steps:
            self._queue.advance()
        return not self.steps

    def wait(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while not self.settled and not self.error:
            now = time.monotonic()
            if now >= deadline:
                return False
            nap = max((now - self._queue.posted_at) * _NAP_FRACTION, _SHORTEST_NAP)
            time.sleep(min(nap, _LONGEST_NAP, deadline - now))
        if self.error:
            raise TransferFailed(self.error)
        return True


class ReadQueue:
    """Reads from one holder, with at most one step in flight: the first of its first transfer."""

    def __init__(self, agent: NixlAgent, holder: str, on_failure: Callable[[], None]) -> None:
        self._agent = agent
        self._holder = holder
        self._on_failure = on_failure
        self._lock = threading.Lock()
        self._handle: int | None = None
        self.posted_at = 0.0
        self.transfers: deque[NixlTransfer] = deque()

    def add(self, steps: list[Read]) -> NixlTransfer:
        transfer = NixlTransfer(self, steps)
        if steps:
            self.transfers.append(transfer)
        return transfer

    def advance(self) -> None:
        with self._lock:
            while self.transfers:
                transfer = self.transfers[0]
                try:
                    if not self._finish(transfer):
                        return
                except TransferFailed as error:
                    self._handle = None
                    self._on_failure()
                    transfer.error = transfer.error or str(error)
                    transfer.steps.clear()
                self.transfers.popleft()

    def cancel(self, reason: str) -> None:
        """Fail every transfer. The step in flight cannot be stopped, and settles when it ends."""
        self.advance()
        with self._lock:
            for number, transfer in enumerate(list(self.transfers)):
                transfer.error = reason
                while len(transfer.steps) > (number == 0 and self._handle is not None):
                    transfer.steps.pop()
        self.advance()

    def _finish(self, transfer: NixlTransfer) -> bool:
        while transfer.steps:
            if self._handle is None:
                self.posted_at = time.monotonic()
                self._handle = self._agent.post(self._holder, transfer.steps[0])
            elif self._agent.landed(self._holder, self._handle):
                self._handle = None
            if self._handle is not None:
                return False
            transfer.landed_bytes += total(transfer.steps.popleft().sizes)
        return True
