"""Host memory goes straight between the registered spans and the TCP stream.

Python's `sendmsg` wants an object for each span. libc's takes them all as one NumPy array, and
ctypes lets go of the GIL while it runs.
"""

import ctypes
import errno
import os
import socket
import time
from collections.abc import Callable, Iterator

import numpy as np

from kuberefit.errors import InvalidMessage
from kuberefit.geometry.catalog import Ints
from kuberefit.transport.regions import HOST, Spans
from kuberefit.transport.sendrecv import wire

# Linux's limit on the spans of one call.
_IOV_MAX = 1024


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
        if spans.devices.max() != HOST:
            raise InvalidMessage("device memory can be read only over a paired stream")
        self._stream.accept(bytes_follow=True)
        for _ in self._move(_libc.sendmsg, socket.MSG_NOSIGNAL, spans.addresses, sizes):
            pass

    def receive(self, spans: Spans, sizes: Ints, landed: Callable[[int], None]) -> None:
        for nbytes in self._move(_libc.recvmsg, socket.MSG_WAITALL, spans.addresses, sizes):
            landed(nbytes)

    def abort(self) -> None:
        self._stream.interrupt()

    def _move(
        self, call: Callable[..., int], flags: int, addresses: Ints, sizes: Ints
    ) -> Iterator[int]:
        """Repeat the call until all spans have moved, and give the bytes that each one moves."""
        iovecs = np.empty((len(sizes), 2), np.uintp)
        iovecs[:, 0], iovecs[:, 1] = addresses, sizes
        ends = sizes.cumsum()
        header, base = _MessageHeader(), iovecs.ctypes.data
        first, done, total = 0, 0, int(ends[-1])
        while True:
            header.spans = base + first * iovecs.strides[0]
            header.span_count = min(len(sizes) - first, _IOV_MAX)
            yield (moved := self._some(call, header, flags))
            if (done := done + moved) == total:
                return
            first = int(ends.searchsorted(done, "right"))
            left = ends[first] - done
            iovecs[first] = addresses[first] + sizes[first] - left, left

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
