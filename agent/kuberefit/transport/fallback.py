"""`auto`'s way to a holder that NIXL should reach, but may not."""

from __future__ import annotations

import logging
import threading
import time
from contextlib import suppress

from kuberefit.errors import TransferFailed
from kuberefit.geometry.catalog import Ints
from kuberefit.transport.base import Link, Transfer

log = logging.getLogger(__name__)

# How long the trial read may take. Over a fabric that drops its packets, it fails only much later.
TRIAL_SECONDS = 4.0
RETRY_SECONDS = 300.0


class FallbackLink:
    """Reads by NIXL, and turns to sendrecv if that fails before it has brought a byte.

    Nothing cancels a NIXL read, so one that hangs would cost its destination. Real reads therefore
    wait for `trial`, a read of a few bytes into memory that has no other use.
    """

    def __init__(self, holder: str, sendrecv: Link) -> None:
        self._holder, self._sendrecv = holder, sendrecv
        self._link = sendrecv
        self._lock = threading.Lock()
        self._trial: Transfer | None = None
        self._trial_ends = 0.0
        self._proven = False
        self._turned_at: float | None = None

    @property
    def name(self) -> str:
        return self._link.name

    @property
    def rdma(self) -> bool:
        return self._link.rdma

    def offloaded(self, local: int) -> bool:
        return self._link.offloaded(local)

    @property
    def turned(self) -> bool:
        return self._turned_at is not None

    @property
    def due(self) -> bool:
        """Whether to try NIXL again: some minutes have passed, or the trial was only slow."""
        if self._turned_at is None:
            return False
        with suppress(TransferFailed):
            if (trial := self._trial) and trial.wait(0):
                return True
        return time.monotonic() - self._turned_at >= RETRY_SECONDS

    def begin(self, nixl: Link, trial: Transfer) -> None:
        self._link, self._trial, self._trial_ends = nixl, trial, time.monotonic() + TRIAL_SECONDS

    def turn(self, error: TransferFailed | None = None) -> None:
        """Reads take sendrecv from now on. Given the cause, it warns."""
        with self._lock:
            if self._turned_at is not None:
                return
            self._link, self._turned_at = self._sendrecv, time.monotonic()
        if error:
            log.warning(
                "Reads from %s take sendrecv for the next %.0f minutes. %s Check that the two "
                "agents are on one RDMA network, and run `kuberefit doctor` beside each.",
                self._holder,
                RETRY_SECONDS / 60,
                error,
            )

    def read(self, remote: Ints, local: Ints, sizes: Ints) -> Transfer:
        if not (self._proven or self.turned):
            try:
                self._await_trial()
                first = self._link.read(remote, local, sizes)
            except TransferFailed as error:
                self.turn(error)
            else:
                return _EarlyTransfer(self, first, (remote, local, sizes))
        return self._link.read(remote, local, sizes)

    def prove(self) -> None:
        self._proven = True

    def read_again(self, error: TransferFailed, spans: tuple[Ints, Ints, Ints]) -> Transfer:
        """For a NIXL read that has failed. Once NIXL has worked, the fault is the holder's."""
        if self._proven and not self.turned:
            raise error
        self.turn(error)
        return self._sendrecv.read(*spans)

    def _await_trial(self) -> None:
        if trial := self._trial:
            if not trial.wait(max(self._trial_ends - time.monotonic(), 0)):
                raise TransferFailed(f"NIXL has brought nothing in {TRIAL_SECONDS:g} s.")
            self._trial = None


class _EarlyTransfer:
    """A read that began before NIXL had brought a byte. If it fails, sendrecv repeats it."""

    def __init__(self, link: FallbackLink, first: Transfer, spans: tuple[Ints, Ints, Ints]) -> None:
        self._link, self._spans = link, spans
        self._first = self._current = first

    @property
    def settled(self) -> bool:
        return self._current.settled

    @property
    def connecting(self) -> bool:
        return self._current.connecting

    @property
    def landed_bytes(self) -> int:
        return max(self._first.landed_bytes, self._current.landed_bytes)

    def wait(self, timeout: float) -> bool:
        if self._current is self._first:
            try:
                if landed := self._first.wait(timeout):
                    self._link.prove()
                return landed
            except TransferFailed as error:
                if not self._first.settled:
                    raise
                self._current = self._link.read_again(error, self._spans)
        return self._current.wait(timeout)
