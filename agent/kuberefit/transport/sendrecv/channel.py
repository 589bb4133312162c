"""The control socket between a reader and a holder: bounded frames, each within a deadline."""

import hmac
import socket
import time
from contextlib import suppress

from google.protobuf.message import DecodeError

from kuberefit.errors import InvalidMessage, TransferFailed
from kuberefit.v1.sendrecv_pb2 import Frame

# What one request may ask for. A reader cuts a larger read into several.
MAX_SPANS = 1 << 16
MAX_BYTES = 16 << 20
MAX_WHOLE = 128
READ_FRAME = 16 * MAX_SPANS + 64
SMALL_FRAME = 4096

# A peer that makes no progress for this long is dropped. It may be importing torch meanwhile.
PATIENCE = 120.0


def proof(secret: bytes, challenge: bytes) -> bytes:
    return hmac.digest(secret, challenge, "sha256")


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self.local_host: str = connection.getsockname()[0]
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # An idle connection to a machine that is gone ends within two minutes.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)

    def send(self, frame: Frame, timeout: float = PATIENCE) -> None:
        data = frame.SerializeToString()
        self._socket.settimeout(timeout)
        self._socket.sendall(len(data).to_bytes(4) + data)

    def receive(self, kind: str, timeout: float | None, limit: int = SMALL_FRAME) -> Frame:
        deadline = None if timeout is None else time.monotonic() + timeout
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
            raise InvalidMessage(f"a frame came that is not the expected {kind}")
        return frame

    def interrupt(self) -> None:
        """Wake any thread that waits on the socket."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _exactly(self, size: int, deadline: float | None) -> bytes:
        data = b""
        while len(data) < size:
            left = None if deadline is None else max(deadline - time.monotonic(), 1e-3)
            self._socket.settimeout(left)
            if not (more := self._socket.recv(size - len(data))):
                raise ConnectionResetError("the connection was closed")
            data += more
        return data
