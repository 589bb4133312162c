"""Messages on a stream socket, each after its length."""

import socket
import struct
from collections.abc import Sequence

from kuberefit.wire.protocol import MAX_MESSAGE_BYTES, require

LENGTH = struct.Struct("<I")


def send_frame(connected: socket.socket, data: bytes, descriptors: Sequence[int] = ()) -> None:
    frame = LENGTH.pack(len(data)) + data
    if descriptors:
        socket.send_fds(connected, [frame[:1]], descriptors)
        frame = frame[1:]
    connected.sendall(frame, socket.MSG_NOSIGNAL)


def receive_frame(connected: socket.socket, limit: int | None = None, head: bytes = b"") -> bytes:
    """`head` is what has been read of it already. Raises EOFError if the peer has hung up."""
    limit = limit or MAX_MESSAGE_BYTES
    (length,) = LENGTH.unpack(head + _exactly(connected, LENGTH.size - len(head)))
    require(length <= limit, f"it is over {limit:,} bytes")
    return _exactly(connected, length)


def _exactly(connected: socket.socket, count: int) -> bytes:
    chunks = []
    while count:
        chunks.append(connected.recv(min(count, 1 << 20)))
        if not chunks[-1]:
            raise EOFError("the connection was closed")
        count -= len(chunks[-1])
    return b"".join(chunks)
