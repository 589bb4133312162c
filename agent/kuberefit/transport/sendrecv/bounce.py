"""Device memory that cannot go by NCCL crosses the TCP stream, through a pinned buffer.

The other end need not know, so a sidecar with no torch can serve a GPU, and read from one.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from kuberefit import accelerators
from kuberefit.geometry.catalog import Ints
from kuberefit.transport.regions import HOST, Spans
from kuberefit.transport.sendrecv import wire
from kuberefit.transport.sendrecv.hostbytes import HostCarrier
from kuberefit.transport.sendrecv.views import pack, unpack

# The buffers that no stream is using. They stay pinned for the life of the process.
_idle: list[torch.Tensor] = []


class BounceCarrier:
    """This end's spans are all on one GPU."""

    def __init__(self, stream: wire.FramedSocket, device: int) -> None:
        self._host, self._gpu = HostCarrier(stream), accelerators.numbered(device)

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
            buffer = torch.frombuffer(mmap.mmap(-1, wire.MAX_BYTES), dtype=torch.uint8)
            self._gpu.pin(buffer.data_ptr(), buffer.nbytes)
        try:
            span = Spans(*np.array([[buffer.data_ptr()], [0], [HOST]]))
            yield buffer, span, sizes.sum(keepdims=True)
        finally:
            _idle.append(buffer)
