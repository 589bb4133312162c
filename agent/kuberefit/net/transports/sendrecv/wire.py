"""What a reader and a holder say to each other, and how host memory crosses their stream.

Python's `sendmsg` wants an object for each span. libc's takes them all as one array, and
ctypes lets go of the GIL while it runs.
"""

import ctypes
import errno
import hmac
import ipaddress
import os
import select
import socket
import struct
import threading
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Protocol

from google.protobuf.message import DecodeError

from kuberefit.errors import InvalidMessage, TransferFailed
from kuberefit.kernels.tiles import Ints
from kuberefit.net import peers
from kuberefit.net.transports.regions import Spans, total
from kuberefit.v1.transport_pb2 import Frame


class Carrier(Protocol):
    """Moves the bytes of one request at a time, on its stream's thread.

    A call in progress fails soon after the stream has been interrupted.
    """

    def send(self, spans: Spans, sizes: Ints) -> None:
        """The holder's part: accept the request, and send these spans of its memory."""

    def receive(self, spans: Spans, sizes: Ints, landed: Callable[[int], None]) -> None:
        """The reader's part, once accepted. Nothing lands after it has returned or raised."""


# What one request may ask for. A reader cuts a larger read into several.
MAX_SPANS = 1 << 16
MAX_BYTES = 8 << 20
READ_FRAME = 16 * MAX_SPANS + 64
SMALL_FRAME = 4096

# A peer that makes no progress for this long is dropped.
PATIENCE = 120.0
# How often a thread that expects bytes returns from the kernel, to count them and see the time.
_TICK = 0.5
_SAME_HOST_BUFFER = 256 << 10


def proof(secret: bytes, challenge: bytes) -> bytes:
    return hmac.digest(secret, challenge, "sha256")


class FramedSocket:
    """One end of a TCP stream. One thread uses it, and any other may interrupt it.

    The socket blocks and the kernel keeps its timeouts, so that one call can move megabytes.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._closing = threading.Lock()
        self._ticking = False
        connection.setblocking(True)
        self._set_timeout(socket.SO_SNDTIMEO, PATIENCE)
        peers.tune(connection)

    @property
    def within_host(self) -> bool:
        peer = self._socket.getpeername()[0]
        return peer == self._socket.getsockname()[0] or ipaddress.ip_address(peer).is_loopback

    @property
    def hung_up(self) -> bool:
        """Whether either end has closed or interrupted it."""
        events = select.poll()
        events.register(self._socket, select.POLLRDHUP)
        return bool(events.poll(0))

    def fileno(self) -> int:
        return self._socket.fileno()

    def tune_for_sending(self) -> None:
        """Within one host, keep so little in flight that the reader copies it from the cache.

        Nothing is congested there either, so BBR's pacing would only cost timers. A real link
        keeps the kernel's settings, whose buffers grow to fit its rate and delay.
        """
        if self.within_host:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SAME_HOST_BUFFER)
            with suppress(OSError):
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")

    def send(self, frame: Frame, flags: int = 0) -> None:
        data = frame.SerializeToString()
        try:
            self._socket.sendall(len(data).to_bytes(4) + data, flags | socket.MSG_NOSIGNAL)
        except BlockingIOError:
            raise TimeoutError("the peer has stopped reading") from None

    def accept(self, *, bytes_follow: bool = False) -> None:
        """Say yes to a hello or a read. If bytes follow, the answer shares their first packet."""
        self.send(Frame(), socket.MSG_MORE if bytes_follow else 0)

    def await_acceptance(self) -> None:
        self.receive(None, PATIENCE)

    def receive(self, kind: str | None, timeout: float | None, limit: int = SMALL_FRAME) -> Frame:
        """The next frame, whose body must be of that kind. A refusal raises TransferFailed."""
        deadline = None if timeout is None else time.monotonic() + timeout
        if self._ticking != (timeout is not None):
            self._ticking = timeout is not None
            self._set_timeout(socket.SO_RCVTIMEO, _TICK if self._ticking else 0)
        size = int.from_bytes(self._exactly(4, deadline))
        if size > limit:
            raise InvalidMessage(f"a frame of {size} bytes is past the limit of {limit}")
        try:
            frame = Frame.FromString(self._exactly(size, deadline))
        except DecodeError:
            raise InvalidMessage("a frame is malformed") from None
        if frame.HasField("refusal"):
            raise TransferFailed(frame.refusal)
        if frame.WhichOneof("body") != kind:
            raise InvalidMessage(f"a frame came that is not the expected {kind or 'acceptance'}")
        return frame

    def interrupt(self) -> None:
        """Wake any thread that waits on the socket, and make all later calls fail."""
        with self._closing, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._closing:
            self._socket.close()

    def _set_timeout(self, option: int, seconds: float) -> None:
        timeval = struct.pack("ll", *divmod(int(seconds * 1e6), 1_000_000))
        self._socket.setsockopt(socket.SOL_SOCKET, option, timeval)

    def _exactly(self, size: int, deadline: float | None) -> bytes:
        data = b""
        while len(data) < size:
            with suppress(BlockingIOError):
                if not (more := self._socket.recv(size - len(data), socket.MSG_WAITALL)):
                    raise ConnectionResetError("the connection was closed")
                data += more
            if len(data) < size and deadline is not None and time.monotonic() > deadline:
                raise TimeoutError("the peer does not answer")
        return data


# Linux's limit on the spans of one call.
_IOV_MAX = 1024
# C's `struct iovec` is an address and a size.
_IOVEC_BYTES = 16


class _MessageHeader(ctypes.Structure):
    """C's `struct msghdr`."""

    _fields_ = (
        ("name", ctypes.c_void_p),
        ("name_size", ctypes.c_uint32),
        ("spans", ctypes.c_void_p),
        ("span_count", ctypes.c_size_t),
        ("control", ctypes.c_void_p),
        ("control_size", ctypes.c_size_t),
        ("flags", ctypes.c_int),
    )


_libc = ctypes.CDLL(None, use_errno=True)
for _call in (_libc.sendmsg, _libc.recvmsg):
    _call.argtypes = ctypes.c_int, ctypes.POINTER(_MessageHeader), ctypes.c_int
    _call.restype = ctypes.c_ssize_t


class HostCarrier:
    """Carries host memory on the stream itself, with one system call for up to 1,024 spans."""

    def __init__(self, stream: FramedSocket) -> None:
        self._stream = stream

    def send(self, spans: Spans, sizes: Ints) -> None:
        if not spans.on_host:
            raise InvalidMessage("this stream reads only host memory")
        self._stream.accept(bytes_follow=True)
        for _ in self._move(_libc.sendmsg, socket.MSG_NOSIGNAL, spans.addresses, sizes):
            pass

    def receive(self, spans: Spans, sizes: Ints, landed: Callable[[int], None]) -> None:
        for nbytes in self._move(_libc.recvmsg, socket.MSG_WAITALL, spans.addresses, sizes):
            landed(nbytes)

    def _move(
        self, call: Callable[..., int], flags: int, addresses: Ints, sizes: Ints
    ) -> Iterator[int]:
        """Repeat the call until all spans have moved, and give the bytes that each one moves."""
        iovecs = array("q", bytes(_IOVEC_BYTES * len(sizes)))
        iovecs[0::2], iovecs[1::2] = array("q", addresses.tobytes()), array("q", sizes.tobytes())
        header, ends = _MessageHeader(), None
        first, done, nbytes = 0, 0, total(sizes)
        while True:
            header.spans = iovecs.buffer_info()[0] + first * _IOVEC_BYTES
            header.span_count = min(len(sizes) - first, _IOV_MAX)
            yield (moved := self._some(call, header, flags))
            if (done := done + moved) == nbytes:
                return
            ends = sizes.cumsum() if ends is None else ends
            first = int(ends.searchsorted(done, "right"))
            left = ends[first] - done
            iovecs[2 * first] = addresses[first] + sizes[first] - left
            iovecs[2 * first + 1] = left

    def _some(self, call: Callable[..., int], header: _MessageHeader, flags: int) -> int:
        """A timeout or a signal cuts a call short, so it may move less than it was given."""
        deadline = time.monotonic() + PATIENCE
        while (moved := call(self._stream.fileno(), header, flags)) < 0:
            if (code := ctypes.get_errno()) not in (errno.EAGAIN, errno.EINTR):
                raise OSError(code, os.strerror(code))
            if code == errno.EAGAIN and time.monotonic() >= deadline:
                raise TimeoutError(f"no byte has moved for {PATIENCE:g} seconds")
        if not moved:
            raise ConnectionResetError("the connection was closed")
        return moved
