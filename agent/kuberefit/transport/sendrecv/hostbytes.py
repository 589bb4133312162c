"""Host memory goes straight between the registered spans and the TCP stream.

Python's `sendmsg` wants an object for each span. libc's takes them all as one array, and
ctypes lets go of the GIL while it runs.
"""

import ctypes
import errno
import os
import socket
import time
from array import array
from collections.abc import Callable, Iterator

from kuberefit.errors import InvalidMessage
from kuberefit.geometry.catalog import Ints
from kuberefit.transport.regions import Spans, total
from kuberefit.transport.sendrecv import wire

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

    def __init__(self, stream: wire.FramedSocket) -> None:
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
        deadline = time.monotonic() + wire.PATIENCE
        while (moved := call(self._stream.fileno(), header, flags)) < 0:
            if (code := ctypes.get_errno()) not in (errno.EAGAIN, errno.EINTR):
                raise OSError(code, os.strerror(code))
            if code == errno.EAGAIN and time.monotonic() >= deadline:
                raise TimeoutError(f"no byte has moved for {wire.PATIENCE:g} seconds")
        if not moved:
            raise ConnectionResetError("the connection was closed")
        return moved
