"""The calls that we make of one NIXL agent, and the queue in which its reads go out."""

from __future__ import annotations

import ctypes
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from kuberefit.errors import TransferFailed
from kuberefit.kernels.tiles import Ints
from kuberefit.net.transports.nixl import library
from kuberefit.net.transports.regions import HOST, TRIAL_KEY, Read, Spans, device_number, total
from kuberefit.tiles.arena import Region


def _visiting(devices: frozenset[str]) -> AbstractContextManager[object]:
    """Make these GPUs current. A process with none, such as a sidecar, imports no torch."""
    if not devices:
        return nullcontext()
    import torch

    from kuberefit.tiles.accelerators import visiting

    return visiting([torch.device(name) for name in sorted(devices)])


@cache
def _anchor(device: str) -> Region:
    """Allocate a few bytes on a GPU, for the life of the process.

    A reader's UCX tries CUDA IPC out on the region with the lowest key, and leaves that mapped. If
    that were a trainer's weights, they would keep their memory after an offload.
    """
    import torch

    from kuberefit.tiles.device import DeviceArena

    return DeviceArena(1, torch.device(device)).regions[0]


class NixlAgent:
    """This process's agent in NIXL, which registers memory and posts reads.

    A registration's key goes where NIXL expects a device number, which UCX does not use.

    NIXL finds regions by device and address, and fails to when they overlap. That includes the
    regions that a peer once had, which it remembers.

    Once a device's memory is registered, any call may reach the CUDA driver, since each one also
    moves the other reads of its UCX worker on. So all calls then visit that device. Before that,
    UCX may still try an allocation out on a GPU, as NIXL 1.6's does when host memory is registered.
    """

    def __init__(self, name: str, interface: str, *, rails: int = 0, tcp: bool = True) -> None:
        self.name = name
        # Replaced and never changed, since other threads read it.
        self._devices: frozenset[str] = frozenset()
        without = () if tcp else ("tcp",)
        self._has_cuda = library.has_cuda()
        self._api, self._agent = library.start(name, interface, rails=rails, without=without)

    def register(self, key: int, region: Region) -> None:
        devices = self._devices | ({region.device} - {"cpu"})
        aim = f"register {region.nbytes} bytes of {region.device} memory"
        with self._calling(aim, devices) as agent:
            for device in devices - self._devices:
                agent.registerMem(self._registration(TRIAL_KEY, _anchor(device)), [])
                self._devices = devices
            agent.registerMem(self._registration(key, region), [])

    def deregister(self, key: int, region: Region) -> None:
        with self._calling("release memory") as agent:
            agent.deregisterMem(self._registration(key, region), [])

    def metadata(self) -> bytes:
        with self._calling("describe itself") as agent:
            return bytes(agent.getLocalMD())

    def connect(self, holder: str, metadata: bytes) -> None:
        if holder != self.name:
            with self._calling(f"connect to {holder}") as agent:
                if agent.loadRemoteMD(metadata) != holder.encode():
                    raise ValueError("its metadata is that of another agent")

    def disconnect(self, holder: str) -> None:
        """Forget a holder. NIXL has done so itself if it saw the holder die."""
        nothing = self._api.nixlXferDList(self._api.DRAM_SEG)
        with self._calling(f"disconnect from {holder}") as agent:
            known = agent.checkRemoteMD(holder, nothing) == self._api.NIXL_SUCCESS
            if known and holder != self.name:
                agent.invalidateRemoteMD(holder)

    def post(self, holder: str, read: Read) -> int | None:
        """Start a read between one pair of devices. Gives a handle unless it has landed already."""
        local, remote = (self._spans(side, read.sizes) for side in (read.local, read.remote))
        with self._calling(f"read from {holder}") as agent:
            handle: int = agent.createXferReq(self._api.NIXL_READ, local, remote, holder, "", [])
            return None if self._ended(agent, agent.postXferReq, handle) else handle

    def landed(self, holder: str, handle: int) -> bool:
        with self._calling(f"read from {holder}") as agent:
            return self._ended(agent, agent.getXferStatus, handle)

    def close(self) -> None:
        with library.beside_graphs(self._has_cuda):
            self._agent = None

    def abandon(self, *memory: object) -> None:
        """Keep the agent and this memory until the process is gone, past the interpreter's exit.

        Nothing cancels a read, and one that lands in freed memory crashes the process.
        """
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._agent, memory)))

    def _ended(self, agent: Any, ask: Any, handle: int) -> bool:
        ended = True
        try:
            ended = bool(ask(handle) == self._api.NIXL_SUCCESS)
        finally:
            if ended:
                agent.releaseXferReq(handle)
        return ended

    def _segment(self, device: int) -> Any:
        return self._api.DRAM_SEG if device == HOST else self._api.VRAM_SEG

    def _registration(self, key: int, region: Region) -> Any:
        segment = self._segment(device_number(region.device))
        return self._api.nixlRegDList(segment, [(region.address, region.nbytes, key, "")])

    def _spans(self, spans: Spans, sizes: Ints) -> Any:
        rows = np.empty((len(sizes), 3), np.int64)
        rows[:, 0], rows[:, 1], rows[:, 2] = spans.addresses, sizes, spans.keys
        return self._api.nixlXferDList(self._segment(spans.devices[0]), rows)

    @contextmanager
    def _calling(self, aim: str, devices: frozenset[str] = frozenset()) -> Iterator[Any]:
        if (agent := self._agent) is None:
            raise TransferFailed(f"NIXL could not {aim}: the transport is closed.")
        try:
            with library.beside_graphs(self._has_cuda), _visiting(devices or self._devices):
                yield agent
        except Exception as error:  # NIXL's errors have no common base.
            raise TransferFailed(f"NIXL could not {aim}: {error}.") from None


# A sleep is a fraction of the step's age, so no wait is much late and a long one is nearly free.
_SLEEP_FRACTION = 1 / 8
_SHORTEST_SLEEP = 20e-6
_LONGEST_SLEEP = 0.02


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
            seconds = max((now - self._queue.posted_at) * _SLEEP_FRACTION, _SHORTEST_SLEEP)
            time.sleep(min(seconds, _LONGEST_SLEEP, deadline - now))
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
