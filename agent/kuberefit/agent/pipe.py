"""The line between a rank and its agent: a pair of queues, or the sidecar's Unix socket.

Sending never blocks, so a peer that has stopped holds nobody up. A line that `parks` has no thread
while it is silent.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, Protocol, TypeVar
from weakref import WeakValueDictionary

from google.protobuf.message import DecodeError

from kuberefit.agent import idling
from kuberefit.agent.idling import Mailbox, Task
from kuberefit.errors import InvalidMessage
from kuberefit.net.forks import close_on_fork
from kuberefit.net.protocol import MAX_MESSAGE_BYTES, require
from kuberefit.tiles.arena import Arena
from kuberefit.tiles.host import HostArena
from kuberefit.v1.sidecar_pb2 import Attach, ToAgent, ToRank

Out = TypeVar("Out", ToAgent, ToRank, contravariant=True)
In = TypeVar("In", ToAgent, ToRank, covariant=True)
# The arenas that came with a message, by id.
Arenas = Mapping[str, Arena]

FLUSH_SECONDS = 2.0
# A peer that is this many messages behind has stopped. It is cut off, and gets the whole state
# again when it reconnects.
MAX_BACKLOG = 4096
MAX_ARENAS = 64
LENGTH = struct.Struct("<I")
_WRITER = "kuberefit-pipe"


class Pipe(Protocol[Out, In]):
    """One end of the line."""

    parks: bool

    def send(self, message: Out, arenas: Sequence[Arena] = ()) -> None:
        """Queue a message, which the pipe then owns. Only shared arenas can cross a socket."""

    def receive(self) -> tuple[In, Arenas] | None:
        """Wait for a message, or return None once either end has closed."""

    def park(self, reader: Task) -> bool:
        """Return True if the line is silent and parks. `reader` is started when that ends."""

    def close(self) -> None: ...


RankEnd = Pipe[ToAgent, ToRank]
AgentEnd = Pipe[ToRank, ToAgent]


class LocalPipe(Generic[Out, In]):
    """Carries messages between a rank and an agent in the same process."""

    def __init__(
        self,
        outbox: Mailbox[tuple[Out, Arenas] | None],
        inbox: Mailbox[tuple[In, Arenas] | None],
    ) -> None:
        self._outbox: Mailbox[tuple[Out, Arenas] | None] = outbox
        self._inbox: Mailbox[tuple[In, Arenas] | None] = inbox
        self.parks = False

    def send(self, message: Out, arenas: Sequence[Arena] = ()) -> None:
        self._outbox.put((message, {arena.id: arena for arena in arenas}))

    def receive(self) -> tuple[In, Arenas] | None:
        return self._inbox.get()

    def park(self, reader: Task) -> bool:
        return self.parks and self._inbox.park(reader)

    def close(self) -> None:
        self._outbox.put(None)
        self._inbox.put(None)


def may_park(attach: Attach) -> bool:
    """Tell whether a line that begins so is for a named set. The default set keeps its threads."""
    return bool(attach.publisher.weight_set or attach.receiver.weight_set)


def local_pair() -> tuple[RankEnd, AgentEnd]:
    up: Mailbox[tuple[ToAgent, Arenas] | None] = Mailbox()
    down: Mailbox[tuple[ToRank, Arenas] | None] = Mailbox()
    return LocalPipe(up, down), LocalPipe(down, up)


class SocketPipe(Generic[Out, In]):
    """Carries messages over a Unix socket, each with its arenas' descriptors.

    An arena is mapped only once at a time.
    """

    def __init__(self, connected: socket.socket, parse: Callable[[bytes], In]) -> None:
        self._socket = close_on_fork(connected)
        self._parse: Callable[[bytes], In] = parse
        self._mapped: WeakValueDictionary[str, HostArena] = WeakValueDictionary()
        self._outbox: Mailbox[tuple[Out, Sequence[Arena]] | None] = Mailbox()
        self.parks, self._written = False, threading.Event()
        Task(_WRITER, self._write).start()

    def send(self, message: Out, arenas: Sequence[Arena] = ()) -> None:
        if len(self._outbox) > MAX_BACKLOG:
            self._hang_up()
        else:
            self._outbox.put((message, arenas))

    def receive(self) -> tuple[In, Arenas] | None:
        descriptors: list[int] = []
        try:
            head, descriptors, _, _ = socket.recv_fds(self._socket, LENGTH.size, MAX_ARENAS)
            message = self._parse(_receive_frame(self._socket, head))
            require(len(descriptors) == len(message.arenas), "an arena came with no descriptor")
            arenas = {
                handle.id: self._mapped.get(handle.id) or HostArena.adopt(handle, descriptor)
                for handle, descriptor in zip(message.arenas, descriptors, strict=True)
            }
            self._mapped.update(arenas)
            return message, arenas
        except DecodeError as error:
            raise InvalidMessage(f"Refused a message: {error}.") from None
        except (OSError, EOFError):
            return None
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def park(self, reader: Task) -> bool:
        return self.parks and idling.sockets.park(self._socket, reader)

    def close(self) -> None:
        self._outbox.put(None)
        self._written.wait(FLUSH_SECONDS)
        self._hang_up()
        idling.sockets.resume(self._socket)
        self._socket.close()

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while self._write_one(self._outbox.get()):
                if self.parks and self._outbox.park(Task(_WRITER, self._write)):
                    return
        self._hang_up()
        self._written.set()

    def _write_one(self, item: tuple[Out, Sequence[Arena]] | None) -> bool:
        """Write a message. It is a method so that no variable keeps the last arenas alive."""
        if item is None:
            return False
        message, descriptors = item[0], []
        for arena in item[1]:
            assert isinstance(arena, HostArena) and arena.descriptor is not None
            message.arenas.append(arena.handle)
            descriptors.append(arena.descriptor)
        _send_frame(self._socket, message.SerializeToString(), descriptors)
        return True

    def _hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


def _send_frame(connected: socket.socket, data: bytes, descriptors: Sequence[int]) -> None:
    frame = LENGTH.pack(len(data)) + data
    if descriptors:
        socket.send_fds(connected, [frame[:1]], descriptors)
        frame = frame[1:]
    connected.sendall(frame, socket.MSG_NOSIGNAL)


def _receive_frame(connected: socket.socket, head: bytes) -> bytes:
    """Read the rest of a frame that begins with `head`. Raises EOFError if the peer hung up."""
    (length,) = LENGTH.unpack(head + _exactly(connected, LENGTH.size - len(head)))
    require(length <= MAX_MESSAGE_BYTES, f"it is over {MAX_MESSAGE_BYTES:,} bytes")
    return _exactly(connected, length)


def _exactly(connected: socket.socket, count: int) -> bytes:
    chunks = []
    while count:
        chunks.append(connected.recv(min(count, 1 << 20)))
        if not chunks[-1]:
            raise EOFError("the connection was closed")
        count -= len(chunks[-1])
    return b"".join(chunks)
