"""Device memory goes by paired send and receive, in a torch.distributed group of two members.

The group needs no default group. The NCCL branches have not been run: they need two GPUs.
"""

from __future__ import annotations

import hmac
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed

from kuberefit.errors import InvalidMessage
from kuberefit.geometry.catalog import Ints
from kuberefit.transport.regions import HOST, Spans
from kuberefit.transport.sendrecv import wire
from kuberefit.transport.sendrecv.views import pack, torch_device, unpack
from kuberefit.v1.sendrecv_pb2 import Frame

# torch's stubs leave out the constructors of its groups.
dist: Any = torch.distributed

HOLDER, READER = 0, 1

_MAX_KEYS = 16
_MESSAGE_TAG, _UNSENT_TAG = 0, 1
_NCCL_NAP = 50e-6

# Each gloo device has a thread that wakes 100 times a second, so all groups share one.
_devices: WeakValueDictionary[str, Any] = WeakValueDictionary()
_devices_lock = threading.Lock()


class DeviceCarrier:
    """Packs each request into one message of a group: NCCL between two GPUs, and otherwise gloo.

    The stream carries only frames: those that make the group, and the requests.
    """

    def __init__(self, stream: wire.FramedSocket, rank: int, device: int) -> None:
        self._stream = stream
        self._device = torch_device(device)
        self._peer = 1 - rank
        self._store = _StreamStore(stream)
        self._aborted = False
        self._packed = torch.empty(wire.MAX_BYTES, dtype=torch.uint8, device=self._device)
        if device == HOST:
            self._listener = _gloo_device(stream.local_host)
            options = dist.ProcessGroupGloo._Options()
            options._devices, options._threads = [self._listener], 1
            options._timeout = timedelta(seconds=wire.PATIENCE)
            self._group: Any = dist.ProcessGroupGloo(self._store, rank, 2, options)
        else:
            self._group = dist.ProcessGroupNCCL(self._store, rank, 2)

    def greet(self, proof: bytes) -> None:
        """The group's own port takes anyone's call, so the reader proves itself there too."""
        message = torch.tensor(list(proof), dtype=torch.uint8, device=self._device)
        if self._peer == HOLDER:
            self._exchange(self._group.send, message)
            return
        self._exchange(self._group.recv, message.zero_())
        if not hmac.compare_digest(bytes(message.tolist()), proof):
            raise InvalidMessage("another process has joined the group")

    def send(self, spans: Spans, sizes: Ints) -> None:
        self._stream.accept()
        pack(spans, sizes, self._packed)
        self._exchange(self._group.send, self._packed[: int(sizes.sum())])

    def receive(self, spans: Spans, sizes: Ints, landed: Callable[[int], None]) -> None:
        nbytes = int(sizes.sum())
        self._exchange(self._group.recv, self._packed[:nbytes])
        try:
            unpack(spans, sizes, self._packed)
        finally:
            if self._device.type != "cpu":
                torch.cuda.current_stream(self._device).synchronize()
        landed(nbytes)

    def abort(self) -> None:
        self._aborted = True
        with suppress(RuntimeError):
            if self._device.type == "cpu":
                # Gloo's abort does nothing, but any wait that times out closes the connection.
                work = self._group.recv([torch.empty(1)], self._peer, _UNSENT_TAG)
                work.wait(timedelta(milliseconds=1))
            else:
                self._group.abort()

    def _exchange(self, post: Any, message: torch.Tensor) -> None:
        deadline = time.monotonic() + wire.PATIENCE
        work = post([message], self._peer, _MESSAGE_TAG)
        # NCCL's own wait only orders CUDA streams, or else spins.
        while self._device.type != "cpu" and not work.is_completed():
            if self._aborted or time.monotonic() > deadline:
                raise TimeoutError("the NCCL transfer did not finish")
            time.sleep(_NCCL_NAP)
        work.wait(timedelta(seconds=wire.PATIENCE))


def _gloo_device(host: str) -> Any:
    with _devices_lock:
        device = _devices.get(host) or dist.ProcessGroupGloo.create_device(hostname=host)
        _devices[host] = device
        return device


class _StreamStore(dist.Store):  # type: ignore[misc]
    """Carries the members' addresses over the stream, so that no store has to listen."""

    def __init__(self, stream: wire.FramedSocket) -> None:
        super().__init__()
        self._stream = stream
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._values[key] = value
        self._stream.send(Frame(entry=Frame.Entry(key=key, value=value)))

    def get(self, key: str) -> bytes:
        for _ in range(_MAX_KEYS):
            if key in self._values:
                return self._values[key]
            entry = self._stream.receive("entry", wire.PATIENCE).entry
            self._values[entry.key] = entry.value
        raise InvalidMessage("the peer sets keys that the group has no use for")

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)
