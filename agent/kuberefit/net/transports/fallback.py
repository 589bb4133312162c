"""Reads by NIXL where that turns out to work, and else by sendrecv. That is what `auto` does.

A good read of host memory says nothing of a GPU's, which needs GPUDirect or CUDA IPC. So each kind
of read proves itself, or falls back, alone.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from kuberefit.errors import TransferFailed
from kuberefit.kernels.tiles import Ints
from kuberefit.net.transports.base import Link, Transfer
from kuberefit.net.transports.regions import HOST

log = logging.getLogger(__name__)

# How long the trial read may take. Over a fabric that drops its packets, it fails only much later.
TRIAL_SECONDS = 4.0
RETRY_SECONDS = 300.0

# The pairs of a remote device and a local one that a read has.
Devices = frozenset[tuple[int, int]]
ON_HOST: Devices = frozenset({(HOST, HOST)})

_FOR_HOSTS = (
    "Check that the two agents are on one RDMA network, and run `kuberefit doctor` beside each."
)
_FOR_GPUS = (
    "That holds only for this GPU memory. NIXL reads it with GPUDirect, or within a host from "
    "another process's GPU that this one can reach."
)


class FallbackLink:
    """Reads by NIXL, and falls back to sendrecv if that fails before it has brought a byte.

    Nothing cancels a NIXL read, so one that hangs would cost its destination. Real reads therefore
    wait for `trial`, a read of a few bytes into memory that has no other use.
    """

    def __init__(self, holder: str, sendrecv: Link, advice: str = _FOR_HOSTS) -> None:
        self._holder, self._sendrecv, self._advice = holder, sendrecv, advice
        self._link = sendrecv
        self._lock = threading.Lock()
        self._trial: Transfer | None = None
        self._trial_ends = 0.0
        self._proven = False
        self._fell_back_at: float | None = None

    @property
    def name(self) -> str:
        return self._link.name

    @property
    def rdma(self) -> bool:
        return self._link.rdma

    def offloaded(self, local: int) -> bool:
        return self._link.offloaded(local)

    @property
    def fell_back(self) -> bool:
        return self._fell_back_at is not None

    @property
    def due(self) -> bool:
        """Whether to try NIXL again: some minutes have passed, or the trial was only slow."""
        if self._fell_back_at is None:
            return False
        with suppress(TransferFailed):
            if (trial := self._trial) and trial.wait(0):
                return True
        return time.monotonic() - self._fell_back_at >= RETRY_SECONDS

    def begin(self, nixl: Link, trial: Transfer) -> None:
        self._link, self._trial, self._trial_ends = nixl, trial, time.monotonic() + TRIAL_SECONDS

    def for_gpus(self) -> FallbackLink:
        """Make a link over the same connections, which has yet to prove itself."""
        link = FallbackLink(self._holder, self._sendrecv, _FOR_GPUS)
        try:
            self._await_trial()
            link._link = self._link
        except TransferFailed as error:
            self.fall_back(error)
            link.fall_back()
        return link

    def fall_back(self, error: TransferFailed | None = None) -> None:
        """Take sendrecv from now on, with a warning if there is a cause."""
        with self._lock:
            if self._fell_back_at is not None:
                return
            self._link, self._fell_back_at = self._sendrecv, time.monotonic()
        if error:
            log.warning(
                "Reads from %s take sendrecv for the next %.0f minutes. %s %s",
                self._holder,
                RETRY_SECONDS / 60,
                error,
                self._advice,
            )

    def read(self, remote: Ints, local: Ints, sizes: Ints) -> Transfer:
        if not (self._proven or self.fell_back):
            try:
                self._await_trial()
                first = self._link.read(remote, local, sizes)
            except TransferFailed as error:
                self.fall_back(error)
            else:
                return _EarlyTransfer(self, first, (remote, local, sizes))
        return self._link.read(remote, local, sizes)

    def prove(self) -> None:
        self._proven = True

    def read_again(self, error: TransferFailed, spans: tuple[Ints, Ints, Ints]) -> Transfer:
        """Repeat a failed read by sendrecv. Once NIXL has worked, the fault is the holder's."""
        if self._proven and not self.fell_back:
            raise error
        self.fall_back(error)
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


class AutoLink:
    """Gives each kind of read from one holder its own FallbackLink.

    `devices_of` finds a read's kind, and `has_path` tells whether NIXL could carry that at all.
    """

    def __init__(
        self,
        on_host: FallbackLink,
        devices_of: Callable[[Ints, Ints, Ints], Devices],
        has_path: Callable[[int, int], bool],
    ) -> None:
        self.on_host, self._devices_of, self._has_path = on_host, devices_of, has_path
        self._on_gpus: dict[Devices, FallbackLink] = {}
        self._last = on_host

    @property
    def name(self) -> str:
        return self._last.name

    @property
    def rdma(self) -> bool:
        return self._last.rdma

    def offloaded(self, local: int) -> bool:
        return self._last.offloaded(local)

    def read(self, remote: Ints, local: Ints, sizes: Ints) -> Transfer:
        devices, link = self._devices_of(remote, local, sizes), self.on_host
        if devices != ON_HOST and not link.fell_back:
            if (known := self._on_gpus.get(devices)) is None or known.due:
                known = self._on_gpus[devices] = link.for_gpus()
                if not all(self._has_path(*pair) for pair in devices):
                    known.fall_back()
            link = known
        self._last = link
        return link.read(remote, local, sizes)
