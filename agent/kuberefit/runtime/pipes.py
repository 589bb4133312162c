"""The line between a rank and its agent: a pair of queues, or the sidecar's Unix socket.

Sending never blocks, so a peer that has stopped holds nobody up.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Generic, Protocol, TypeVar
from weakref import WeakSet

from google.protobuf.message import DecodeError, Message

from kuberefit.buffers.memory import Buffer
from kuberefit.errors import InvalidMessage
from kuberefit.v1.sidecar_pb2 import ToAgent, ToRank
from kuberefit.wire.protocol import MAX_MESSAGE_BYTES, require

Out = TypeVar("Out", bound=Message, contravariant=True)
In = TypeVar("In", bound=Message, covariant=True)

LENGTH = struct.Struct("<I")
FLUSH_SECONDS = 2.0
# A peer that is this many messages behind has stopped. It is cut off, and gets the whole state
# again when it reconnects.
MAX_BACKLOG = 4096


class Pipe(Protocol[Out, In]):
    def send(self, message: Out, attachment: object = None) -> None:
        """The message must not change afterwards. Over a socket only a Buffer can be attached."""

    def receive(self) -> tuple[In, object] | None:
        """None once either end has closed."""

    def close(self) -> None: ...


RankEnd = Pipe[ToAgent, ToRank]
AgentEnd = Pipe[ToRank, ToAgent]


class LocalPipe(Generic[Out, In]):
    def __init__(
        self,
        outbox: SimpleQueue[tuple[Out, object] | None],
        inbox: SimpleQueue[tuple[In, object] | None],
    ) -> None:
        self._outbox, self._inbox = outbox, inbox

    def send(self, message: Out, attachment: object = None) -> None:
        self._outbox.put((message, attachment))

    def receive(self) -> tuple[In, object] | None:
        return self._inbox.get()

    def close(self) -> None:
        self._outbox.put(None)
        self._inbox.put(None)


def local_pair() -> tuple[RankEnd, AgentEnd]:
    up: SimpleQueue[tuple[ToAgent, object] | None] = SimpleQueue()
    down: SimpleQueue[tuple[ToRank, object] | None] = SimpleQueue()
    return LocalPipe(up, down), LocalPipe(down, up)


class SocketPipe(Generic[Out, In]):
    def __init__(self, connected: socket.socket, parse: Callable[[bytes], In]) -> None:
        self._socket, self._parse = connected, parse
        _sockets.add(connected)
        self._outbox: SimpleQueue[tuple[Out, object] | None] = SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="kuberefit-pipe", daemon=True)
        self._writer.start()

    def send(self, message: Out, attachment: object = None) -> None:
        if self._outbox.qsize() > MAX_BACKLOG:
            self._hang_up()
        else:
            self._outbox.put((message, attachment))

    def receive(self) -> tuple[In, object] | None:
        try:
            head, descriptors, _, _ = socket.recv_fds(self._socket, LENGTH.size, 1)
            buffer = Buffer.adopt(descriptors[0]) if descriptors else None
            if buffer:
                os.set_inheritable(descriptors[0], False)
            (length,) = LENGTH.unpack(head + self._read(LENGTH.size - len(head)))
            require(length <= MAX_MESSAGE_BYTES, f"it is over {MAX_MESSAGE_BYTES >> 20} MiB")
            return self._parse(self._read(length)), buffer
        except DecodeError as error:
            raise InvalidMessage(f"Refused a message: {error}.") from None
        except (OSError, EOFError):
            return None

    def close(self) -> None:
        self._outbox.put(None)
        self._writer.join(FLUSH_SECONDS)
        self._hang_up()
        self._socket.close()

    def _read(self, count: int) -> bytes:
        chunks = []
        while count:
            chunks.append(self._socket.recv(min(count, 1 << 20)))
            if not chunks[-1]:
                raise EOFError
            count -= len(chunks[-1])
        return b"".join(chunks)

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while self._write_one(self._outbox.get()):
                pass
        self._hang_up()

    def _write_one(self, item: tuple[Out, object] | None) -> bool:
        if item is None:
            return False
        data, buffer = item[0].SerializeToString(), item[1]
        frame = LENGTH.pack(len(data)) + data
        if isinstance(buffer, Buffer) and buffer.descriptor is not None:
            socket.send_fds(self._socket, [frame[:1]], [buffer.descriptor])
            frame = frame[1:]
        self._socket.sendall(frame, socket.MSG_NOSIGNAL)
        return True

    def _hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


_sockets: WeakSet[socket.socket] = WeakSet()


def _close_in_child() -> None:
    """A forked child that kept the socket open would hide its parent's death from the agent."""
    for inherited in list(_sockets):
        inherited.close()


os.register_at_fork(after_in_child=_close_in_child)
