"""Between two GPUs, memory goes by paired send and receive, in an NCCL group of two members.

It has run only with gloo in NCCL's place, since NCCL needs two GPUs.
"""

from __future__ import annotations

import hmac
import time
from collections.abc import Callable
from functools import partial

import torch

from kuberefit import accelerators
from kuberefit.accelerators import nccl
from kuberefit.errors import InvalidMessage
from kuberefit.geometry.catalog import Ints
from kuberefit.transport.regions import Spans
from kuberefit.transport.sendrecv import wire
from kuberefit.transport.sendrecv.views import pack, unpack
from kuberefit.v1.sendrecv_pb2 import Frame

HOLDER, READER = 0, 1
# A process's first group takes seconds, in which NCCL looks at every network card.
FORMING_SECONDS = 30.0


class PairedCarrier:
    """Packs each request into one message of the group. The stream carries only frames."""

    def __init__(self, stream: wire.FramedSocket, rank: int, device: int, proof: bytes) -> None:
        self._stream, self._gpu = stream, accelerators.numbered(device)
        self._packed = self._gpu.allocate(wire.MAX_BYTES)
        check = self._until(FORMING_SECONDS)
        if rank == HOLDER:
            name = nccl.new_id(self._gpu)
            stream.send(Frame(group=name))
        elif len(name := stream.receive("group", FORMING_SECONDS).group) != nccl.ID_BYTES:
            raise InvalidMessage("the group's id has the wrong size")
        self._pair = nccl.Pair(self._gpu, name, rank, check)

        # The group's own port takes anyone's call, so the reader proves itself there too.
        message = self._packed[: len(proof)]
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
        self._stream.accept()
        self._pair.send(self._packed[: int(sizes.sum())], self._until(wire.PATIENCE))

    def receive(self, spans: Spans, sizes: Ints, landed: Callable[[int], None]) -> None:
        nbytes = int(sizes.sum())
        self._pair.receive(self._packed[:nbytes], self._until(wire.PATIENCE))
        unpack(self._gpu, spans, sizes, self._packed)
        landed(nbytes)

    def _until(self, seconds: float) -> Callable[[], None]:
        return partial(_check_peer, self._stream, time.monotonic() + seconds)


def _check_peer(stream: wire.FramedSocket, deadline: float) -> None:
    """NCCL does not notice that a peer has gone, but the stream does."""
    if stream.hung_up:
        raise ConnectionResetError("the connection was closed")
    if time.monotonic() > deadline:
        raise TimeoutError("NCCL did not finish in time")
