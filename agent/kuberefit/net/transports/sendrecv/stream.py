"""Both ends of one bulk stream: the reader asks for spans, and the holder checks and sends them.

transport.proto gives the order of the frames. Only an end that has device memory imports torch.
"""

from __future__ import annotations

import logging
import os
import select
import socket
import time
from collections.abc import Callable
from typing import Protocol

import numpy as np

from kuberefit.errors import InvalidMessage
from kuberefit.kernels.tiles import Ints
from kuberefit.net import listener
from kuberefit.net.connection import Connection, family
from kuberefit.net.transports.nixl import rdma
from kuberefit.net.transports.regions import HOST, Read, Registry, Spans
from kuberefit.v1.transport_pb2 import Contact, Frame

log = logging.getLogger(__name__)

# What one request may ask for. A reader cuts a larger read into several.
MAX_SPANS = 1 << 16
MAX_BYTES = 8 << 20
MAX_READ_FRAME = 16 * MAX_SPANS + 64
# How long a reader does without NCCL for a holder with which it made no group.
NCCL_RETRY_SECONDS = 600.0


class DataPath(Protocol):
    """Moves the bytes of one request at a time, on its stream's thread.

    A call in progress fails soon after the connection has been interrupted.
    """

    def send(self, spans: Spans, sizes: Ints) -> None:
        """Accept the request, and send these spans of the holder's memory."""

    def receive(self, spans: Spans, sizes: Ints, landed: Callable[[int], None]) -> None:
        """Await the acceptance and fill these spans. Nothing lands once the call has ended."""


class HostPath:
    """Moves host memory on the connection itself."""

    def __init__(self, connection: Connection, sealed: bool) -> None:
        self._connection, self._sealed = connection, sealed

    def send(self, spans: Spans, sizes: Ints) -> None:
        if not spans.on_host:
            raise InvalidMessage("this stream reads only host memory")
        self._connection.send_spans(spans.addresses, sizes, self._sealed)

    def receive(self, spans: Spans, sizes: Ints, landed: Callable[[int], None]) -> None:
        self._connection.receive_spans(spans.addresses, sizes, self._sealed, landed)


def serve(connection: Connection, stream: Frame.Stream, registry: Registry) -> None:
    """Answer a reader's requests for registered memory, until the connection ends."""
    connection.tune_for_sending()
    path = _holder_path(connection, stream, registry)
    while True:
        _answer(path, connection.receive_frame("read", MAX_READ_FRAME).read, registry)


def _holder_path(connection: Connection, stream: Frame.Stream, registry: Registry) -> DataPath:
    host_path = HostPath(connection, sealed=not stream.no_encrypt)
    if not stream.HasField("device"):
        connection.send_frame(Frame(paired=False))
        return host_path
    if stream.device not in registry.table().devices:
        raise InvalidMessage(f"no memory is registered on device {stream.device}")

    # A process that has registered device memory has torch.
    from kuberefit.net.transports.sendrecv.gpu import HOLDER, NcclPath, PinnedPath, take_permit
    from kuberefit.tiles import accelerators

    # NCCL makes no group within one GPU.
    two_gpus = stream.gpu not in ("", accelerators.numbered(stream.device).uuid)
    # Between hosts with no RDMA, NCCL would send the weights over TCP in the clear.
    avoids_tcp = connection.within_host or (stream.rdma and bool(rdma.survey().devices))
    permit = take_permit() if two_gpus and (avoids_tcp or stream.no_encrypt) else None
    connection.send_frame(Frame(paired=bool(permit)))
    if permit:
        return NcclPath(connection, HOLDER, stream.device, permit)
    return PinnedPath(host_path, stream.device)


def _answer(path: DataPath, request: Frame.Read, registry: Registry) -> None:
    addresses, sizes = _columns(request)
    registered = registry.table()
    spans = Spans.within(registered, addresses, sizes)
    # These regions stay mapped during the send even if they are deregistered, and no others.
    _sending = registered.touched(spans)
    del registered
    path.send(spans, sizes)


def _columns(request: Frame.Read) -> tuple[Ints, Ints]:
    addresses, sizes = request.addresses, request.sizes
    count, rest = divmod(len(sizes), 8)
    if rest or len(addresses) != len(sizes) or not 0 < count <= MAX_SPANS:
        raise InvalidMessage(f"a read needs 1 to {MAX_SPANS} spans, each with a size")
    lengths = np.frombuffer(sizes, "<i8")
    listed = lengths.tolist()
    if min(listed) < 1 or sum(listed) > MAX_BYTES:
        raise InvalidMessage(f"a read must be of 1 to {MAX_BYTES} bytes, with no empty span")
    return np.frombuffer(addresses, "<i8"), lengths


class ReaderStream:
    """Fetches one request at a time. One thread owns it, and others may wake it."""

    def __init__(self, holder: Contact) -> None:
        self._holder = holder
        # It has begun to make an NCCL group.
        self.pairing = False
        self._path: DataPath | None = None
        self.connection = Connection(socket.socket(family(holder.host)), listener.STREAM_SECONDS)
        try:
            self._wakeup = os.eventfd(0)
        except OSError:
            self.connection.close()
            raise
        self._events = select.poll()
        self._events.register(self._wakeup, select.POLLIN)
        self._events.register(self.connection, select.POLLIN)

    def open(self, remote: int, local: int, sealed: bool, nccl_retry: dict[str, float]) -> None:
        """Connect, for reads from that device of the holder's to that one of ours.

        `nccl_retry` says, by holder, when to try NCCL again after it has failed.
        """
        stream = Frame.Stream(device=None if remote == HOST else remote, no_encrypt=not sealed)
        self._path = host_path = HostPath(self.connection, sealed)
        if local == HOST:
            self._dial(stream)
            return

        # A process that reads into device memory has torch.
        from kuberefit.net.transports.sendrecv.gpu import READER, NcclPath, PinnedPath, take_permit
        from kuberefit.tiles import accelerators

        may_pair = remote != HOST and time.monotonic() >= nccl_retry.get(self._holder.agent, 0)
        if permit := take_permit() if may_pair else None:
            stream.gpu, stream.rdma = accelerators.numbered(local).uuid, bool(rdma.survey().devices)
        self.pairing = self._dial(stream)
        if not (self.pairing and permit):
            self._path = PinnedPath(host_path, local)
            return
        try:
            self._path = NcclPath(self.connection, READER, local, permit)
        except Exception as error:
            nccl_retry[self._holder.agent] = time.monotonic() + NCCL_RETRY_SECONDS
            log.warning(
                "NCCL made no group with %s, so reads from its GPU go through host memory: %s. "
                "NCCL_DEBUG=INFO may say more.",
                self._holder.host,
                error,
            )
            raise

    def fetch(self, read: Read, landed: Callable[[int], None]) -> None:
        assert self._path
        addresses, sizes = (c.astype("<i8").tobytes() for c in (read.remote.addresses, read.sizes))
        self.connection.send_frame(Frame(read=Frame.Read(addresses=addresses, sizes=sizes)))
        self._path.receive(read.local, read.sizes, landed)

    def sleep(self) -> None:
        """Wait to be woken. A holder says nothing unasked, so any sign from it is its leaving."""
        if any(descriptor != self._wakeup for descriptor, _ in self._events.poll()):
            raise ConnectionResetError("the connection was closed")
        os.eventfd_read(self._wakeup)

    def wake(self) -> None:
        os.eventfd_write(self._wakeup, 1)

    def close(self) -> None:
        self._path = None
        self.connection.close()
        os.close(self._wakeup)

    def _dial(self, stream: Frame.Stream) -> bool:
        """Open the stream, and say whether the holder makes an NCCL group for it."""
        self.connection.dial(self._holder, Frame.Hello(stream=stream))
        return self.connection.receive_frame("paired").paired
