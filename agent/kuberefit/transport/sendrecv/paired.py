"""Between two GPUs, memory goes by paired send and receive, in an NCCL group of two members.

It has run on gloo alone: NCCL needs two GPUs.
"""

from __future__ import annotations

import hmac
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from kuberefit import accelerators
from kuberefit.errors import InvalidMessage
from kuberefit.geometry.catalog import Ints
from kuberefit.transport.regions import Spans
from kuberefit.transport.sendrecv import wire
from kuberefit.transport.sendrecv.views import pack, unpack
from kuberefit.v1.sendrecv_pb2 import Frame

# torch's stubs leave out its store.
dist: Any = torch.distributed

HOLDER, READER = 0, 1

_MAX_KEYS = 16
_NAP_SECONDS = 50e-6


class PairedCarrier:
    """Packs each request into one message of the group.

    The stream carries only frames: those that make the group, and the requests.
    """

    def __init__(self, stream: wire.FramedSocket, rank: int, device: int) -> None:
        self._stream, self._gpu = stream, accelerators.numbered(device)
        self._peer = 1 - rank
        self._store = _StreamStore(stream)
        self._aborted = False
        self._packed = self._gpu.allocate(wire.MAX_BYTES)
        with self._gpu.visiting():
            self._group = self._gpu.pair(self._store, rank)

    def greet(self, proof: bytes) -> None:
        """The group's own port takes anyone's call, so the reader proves itself there too."""
        message = self._packed[: len(proof)]
        if self._peer == HOLDER:
            with self._gpu.working():
                message.copy_(torch.tensor(list(proof), dtype=torch.uint8))
        self._exchange(self._group.send if self._peer == HOLDER else self._group.recv, message)
        self._store.sealed = True
        with self._gpu.working():
            if not hmac.compare_digest(bytes(message.cpu().tolist()), proof):
                raise InvalidMessage("another process has joined the group")

    def send(self, spans: Spans, sizes: Ints) -> None:
        pack(self._gpu, spans, sizes, self._packed)
        self._stream.accept()
        self._exchange(self._group.send, self._packed[: int(sizes.sum())])

    def receive(self, spans: Spans, sizes: Ints, landed: Callable[[int], None]) -> None:
        nbytes = int(sizes.sum())
        self._exchange(self._group.recv, self._packed[:nbytes])
        unpack(self._gpu, spans, sizes, self._packed)
        landed(nbytes)

    def abort(self) -> None:
        self._aborted = True
        with suppress(RuntimeError), self._gpu.visiting():
            self._group.abort()

    def _exchange(self, post: Any, message: torch.Tensor) -> None:
        deadline = time.monotonic() + wire.PATIENCE
        with self._gpu.working():
            work = post([message], self._peer, 0)
            # NCCL's own wait only orders CUDA streams, and would hang on a peer that has died.
            while not work.is_completed():
                if self._aborted or time.monotonic() > deadline:
                    raise TimeoutError("the NCCL transfer did not finish")
                time.sleep(_NAP_SECONDS)
            work.wait()


class _StreamStore(dist.Store):  # type: ignore[misc]
    """Carries the members' addresses over the stream, so that no store has to listen."""

    def __init__(self, stream: wire.FramedSocket) -> None:
        super().__init__()
        self._stream = stream
        self._values: dict[str, bytes] = {}
        # The group is made. What NCCL's own threads set from now on must not enter the stream.
        self.sealed = False

    def set(self, key: str, value: Any) -> None:
        self._values[key] = value
        if not self.sealed:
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

    def check(self, keys: list[str]) -> bool:
        """NCCL's monitor asks whether a peer has signalled a failure. The stream tells us that."""
        return all(key in self._values for key in keys)

    def add(self, key: str, value: int) -> int:
        count = int(self._values.get(key, b"0")) + value
        self._values[key] = b"%d" % count
        return count
