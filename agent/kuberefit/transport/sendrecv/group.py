"""A torch.distributed group of one holder and one reader, made with no default group.

The NCCL branches have not been run: they need two GPUs.
"""

from __future__ import annotations

import hmac
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed

from kuberefit.errors import InvalidMessage
from kuberefit.transport.regions import HOST
from kuberefit.transport.sendrecv import channel as wire
from kuberefit.transport.sendrecv.views import torch_device
from kuberefit.v1.sendrecv_pb2 import Frame

# torch's stubs leave out the constructors of its groups.
dist: Any = torch.distributed

HOLDER, READER = 0, 1

_MAX_KEYS = 16
_NEVER_SENT = 2**31 - 1
_NCCL_NAP = 50e-6

# Each gloo device has a thread that wakes 100 times a second, so all groups share one.
_devices: WeakValueDictionary[str, Any] = WeakValueDictionary()
_devices_lock = threading.Lock()


class Group:
    """Messages are matched in the order in which they are posted."""

    def __init__(self, channel: wire.Channel, rank: int, device: int, proof: bytes) -> None:
        self.device = torch_device(device)
        self._peer = 1 - rank
        self._posted = 0
        self._store = _ChannelStore(channel)
        self._aborted = False
        self._proof = proof
        if device == HOST:
            self._listener = _gloo_device(channel.local_host)
            options = dist.ProcessGroupGloo._Options()
            options._devices, options._threads = [self._listener], 1
            options._timeout = timedelta(seconds=wire.PATIENCE)
            self._group: Any = dist.ProcessGroupGloo(self._store, rank, 2, options)
        else:
            self._group = dist.ProcessGroupNCCL(self._store, rank, 2)

    def greet(self) -> None:
        """The group's own port takes anyone's call, so the reader proves itself there too."""
        message = torch.tensor(list(self._proof), dtype=torch.uint8, device=self.device)
        if self._peer == HOLDER:
            self.finish([self.send(message)])
            return
        self.finish([self.receive(message.zero_())])
        if not hmac.compare_digest(bytes(message.tolist()), self._proof):
            raise InvalidMessage("another process has joined the group")

    def buffer(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def send(self, message: torch.Tensor) -> Any:
        return self._group.send([message.to(self.device)], self._peer, self._next_tag())

    def receive(self, message: torch.Tensor) -> Any:
        return self._group.recv([message], self._peer, self._next_tag())

    def finish(self, works: Iterable[Any]) -> None:
        deadline = time.monotonic() + wire.PATIENCE
        for work in works:
            # NCCL's own wait only orders streams, or else spins.
            while self.device.type != "cpu" and not work.is_completed():
                if self._aborted or time.monotonic() > deadline:
                    raise TimeoutError("the NCCL transfer did not finish")
                time.sleep(_NCCL_NAP)
            work.wait(timedelta(seconds=wire.PATIENCE))

    def flush(self) -> None:
        """Wait for this thread's copies on the device."""
        if self.device.type != "cpu":
            torch.cuda.current_stream(self.device).synchronize()

    def abort(self) -> None:
        """Fail all messages in flight. Once this returns, none of them touches memory."""
        self._aborted = True
        with suppress(RuntimeError):
            if self.device.type == "cpu":
                # Gloo's abort does nothing, but any wait that times out closes the connection.
                work = self._group.recv([self.buffer(1)], self._peer, _NEVER_SENT)
                work.wait(timedelta(milliseconds=1))
            else:
                self._group.abort()

    def _next_tag(self) -> int:
        self._posted = (self._posted + 1) % _NEVER_SENT
        return self._posted


def _gloo_device(host: str) -> Any:
    with _devices_lock:
        device = _devices.get(host) or dist.ProcessGroupGloo.create_device(hostname=host)
        _devices[host] = device
        return device


class _ChannelStore(dist.Store):  # type: ignore[misc]
    """Carries the members' addresses over the control socket, so that no store has to listen."""

    def __init__(self, channel: wire.Channel) -> None:
        super().__init__()
        self._channel = channel
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._values[key] = value
        self._channel.send(Frame(entry=Frame.Entry(key=key, value=value)))

    def get(self, key: str) -> bytes:
        for _ in range(_MAX_KEYS):
            if key in self._values:
                return self._values[key]
            entry = self._channel.receive("entry", wire.PATIENCE).entry
            self._values[entry.key] = entry.value
        raise InvalidMessage("the peer sets keys that the group has no use for")

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)
