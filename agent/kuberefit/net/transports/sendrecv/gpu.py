"""Moves a GPU's memory: by paired send and receive on NCCL, or through a pinned buffer.

The other end cannot tell a pinned buffer from host memory, so a sidecar with no torch can serve a
GPU and read from one. Those bytes are sealed as any others are. NCCL's are not, and only its set-up
goes through TLS.

NCCL's path has run only with gloo in NCCL's place, since NCCL needs two GPUs.
"""

from __future__ import annotations

import hmac
import mmap
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from weakref import WeakSet

import numpy as np
import torch

from kuberefit.errors import InvalidMessage
from kuberefit.kernels.tiles import Ints
from kuberefit.net.connection import Connection
from kuberefit.net.listener import STREAM_SECONDS
from kuberefit.net.transports.regions import HOST, Spans
from kuberefit.net.transports.sendrecv import nccl
from kuberefit.net.transports.sendrecv.stream import MAX_BYTES, HostPath
from kuberefit.tiles import accelerators
from kuberefit.tiles.accelerators import Block, Cuda
from kuberefit.v1.transport_pb2 import Frame


def pack(gpu: Cuda, spans: Spans, sizes: Ints, packed: torch.Tensor) -> None:
    if (spans.devices != gpu.device.index).any():
        raise InvalidMessage(f"this stream reads only from device {gpu.device.index}")
    with gpu.working():
        for rows, place in _runs(gpu, spans, sizes, packed):
            place.copy_(rows, non_blocking=True)


def unpack(gpu: Cuda, spans: Spans, sizes: Ints, packed: torch.Tensor) -> None:
    with gpu.working():
        for rows, place in _runs(gpu, spans, sizes, packed):
            rows.copy_(place, non_blocking=True)


def _runs(
    gpu: Cuda, spans: Spans, sizes: Ints, packed: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Join evenly spaced spans of one size, such as a column slice's rows, into one copy."""
    steps = np.diff(spans.addresses)
    breaks = (np.diff(sizes) != 0) | (np.diff(spans.keys) != 0) | (steps < sizes[1:])
    breaks[1:] |= (np.diff(steps) != 0) & ~breaks[:-1]
    offset = 0
    for first, end in pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(sizes)]):
        count, size = end - first, int(sizes[first])
        step = int(steps[first]) if count > 1 else size
        extent = step * (count - 1) + size
        memory = gpu.view(Block(int(spans.addresses[first]), extent))
        place = packed.as_strided((count, size), (size, 1), offset)
        yield memory.as_strided((count, size), (step, 1)), place
        offset += count * size


# The buffers that no stream is using. They stay pinned for the life of the process.
_idle: list[torch.Tensor] = []


class PinnedPath:
    """Moves spans of one GPU through a pinned buffer, which crosses as host memory."""

    def __init__(self, host: HostPath, device: int) -> None:
        self._host, self._gpu = host, accelerators.numbered(device)

    def send(self, spans: Spans, sizes: Ints) -> None:
        with self._buffer(sizes) as (buffer, span, size):
            pack(self._gpu, spans, sizes, buffer)
            self._host.send(span, size)

    def receive(self, spans: Spans, sizes: Ints, landed: Callable[[int], None]) -> None:
        with self._buffer(sizes) as (buffer, span, size):
            self._host.receive(span, size, landed)
            unpack(self._gpu, spans, sizes, buffer)

    @contextmanager
    def _buffer(self, sizes: Ints) -> Iterator[tuple[torch.Tensor, Spans, Ints]]:
        try:
            buffer = _idle.pop()
        except IndexError:
            buffer = torch.frombuffer(mmap.mmap(-1, MAX_BYTES), dtype=torch.uint8)
            self._gpu.pin(buffer.data_ptr(), buffer.nbytes)
        try:
            span = Spans(*np.array([[buffer.data_ptr()], [0], [HOST]]))
            yield buffer, span, sizes.sum(keepdims=True)
        finally:
            _idle.append(buffer)


HOLDER, READER = 0, 1
# A process's first group takes seconds, in which NCCL looks at every network card.
FORMING_SECONDS = 30.0
_PROOF_BYTES = 32
# Each group takes tens of MiB beside the KV cache, and a rank may read from every trainer rank.
MAX_GROUPS = 8


class GroupPermit:
    """Lets whoever holds it be in an NCCL group. It is given back when it is freed."""


_permits: WeakSet[GroupPermit] = WeakSet()
_permits_lock = threading.Lock()


def take_permit() -> GroupPermit | None:
    with _permits_lock:
        if len(_permits) >= MAX_GROUPS:
            return None
        _permits.add(permit := GroupPermit())
        return permit


class NcclPath:
    """Packs each request into one message of an NCCL group. The connection carries only frames."""

    def __init__(self, connection: Connection, rank: int, device: int, permit: GroupPermit) -> None:
        self._connection, self._gpu = connection, accelerators.numbered(device)
        self._permit = permit  # Held for as long as the group exists.
        self._packed = self._gpu.allocate(MAX_BYTES)
        check = self._until(FORMING_SECONDS)
        if rank == HOLDER:
            group = Frame.Group(id=nccl.new_id(self._gpu), proof=secrets.token_bytes(_PROOF_BYTES))
            connection.send_frame(Frame(group=group))
        else:
            group = connection.receive_frame("group").group
        proof = group.proof
        if len(group.id) != nccl.ID_BYTES or len(proof) != _PROOF_BYTES:
            raise InvalidMessage("the group's id or proof has the wrong size")
        self._pair = nccl.Pair(self._gpu, group.id, rank, check)

        # The group's own port takes anyone's call, so the reader proves itself there too.
        message = self._packed[:_PROOF_BYTES]
        if rank == READER:
            with self._gpu.working():
                message.copy_(torch.tensor(list(proof), dtype=torch.uint8))
            self._pair.send(message, check)
            return
        self._pair.receive(message, check)
        with self._gpu.working():
            if not hmac.compare_digest(bytes(message.cpu().tolist()), proof):
                raise InvalidMessage("another process has joined the group")

    def send(self, spans: Spans, sizes: Ints) -> None:
        pack(self._gpu, spans, sizes, self._packed)
        self._connection.send_frame(Frame())
        self._pair.send(self._packed[: int(sizes.sum())], self._until(STREAM_SECONDS))

    def receive(self, spans: Spans, sizes: Ints, landed: Callable[[int], None]) -> None:
        self._connection.receive_frame(None)
        nbytes = int(sizes.sum())
        self._pair.receive(self._packed[:nbytes], self._until(STREAM_SECONDS))
        unpack(self._gpu, spans, sizes, self._packed)
        landed(nbytes)

    def _until(self, seconds: float) -> Callable[[], None]:
        return partial(_check_peer, self._connection, time.monotonic() + seconds)


def _check_peer(connection: Connection, deadline: float) -> None:
    """Raise if the peer has gone, which NCCL does not notice, or if the time is up."""
    if connection.hung_up:
        raise ConnectionResetError("the connection was closed")
    if time.monotonic() > deadline:
        raise TimeoutError("NCCL did not finish in time")
