"""What a reader and a holder say to each other: bounded frames, each within a deadline."""

import hmac
import ipaddress
import select
import socket
import struct
import threading
import time
from contextlib import suppress

from google.protobuf.message import DecodeError

from kuberefit.errors import InvalidMessage, TransferFailed
from kuberefit.transport import tcp
from kuberefit.v1.sendrecv_pb2 import Frame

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
        tcp.tune(connection)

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
