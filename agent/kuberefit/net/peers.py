"""Requests from one agent to another, over TCP and encrypted under the holder's secret.

They carry digests, and NIXL's metadata, with which anyone could write to the holder's memory.
"""

from __future__ import annotations

import logging
import os
import secrets
import select
import socket
import struct
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from google.protobuf.message import DecodeError

from kuberefit.errors import InvalidMessage, RefitError, TransferFailed
from kuberefit.net.protocol import MAX_MESSAGE_BYTES, require, to_failure
from kuberefit.net.timing import Silent
from kuberefit.v1.peer_pb2 import PeerRequest, PeerResponse
from kuberefit.v1.transport_pb2 import Contact

log = logging.getLogger(__name__)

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


def family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def tune(connection: socket.socket) -> None:
    """Small messages go at once, and an idle line to a machine that is gone ends in two minutes."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)


# A peer that sends nothing for this long, when it owes something, is given up.
PATIENCE = 5.0
MAX_READERS = 4096
# Callers that have not yet shown the secret. A new one pushes out the oldest.
MAX_STRANGERS = 256
NONCE_BYTES = 12
GREETING_BYTES = 64


class _Line:
    """One connection. A response is bound to its request, so an old one cannot be played again."""

    def __init__(self, connected: socket.socket, secret: bytes) -> None:
        self.socket, self._cipher = connected, AESGCM(secret)
        connected.settimeout(PATIENCE)
        tune(connected)

    def send(self, data: bytes, answering: bytes = b"") -> bytes:
        """Returns the nonce, which an answer must name."""
        nonce = os.urandom(NONCE_BYTES)
        send_frame(self.socket, nonce + self._cipher.encrypt(nonce, data, answering))
        return nonce

    def receive(self, answering: bytes = b"", limit: int | None = None) -> tuple[bytes, bytes]:
        frame = receive_frame(self.socket, limit)
        nonce = frame[:NONCE_BYTES]
        try:
            return self._cipher.decrypt(nonce, memoryview(frame)[NONCE_BYTES:], answering), nonce
        except (InvalidTag, ValueError):
            raise InvalidMessage("Refused a message: it was not made with the secret.") from None

    @property
    def readable(self) -> bool:
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(0))

    def interrupt(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


class PeerServer:
    """Answers each reader on a thread of its own."""

    def __init__(
        self, agent: str, host: str, answer: Callable[[PeerRequest], PeerResponse]
    ) -> None:
        kind = family(host)
        try:
            self._listener = socket.create_server((host, 0), family=kind, backlog=MAX_READERS)
        except OSError as error:
            raise TransferFailed(f"The agent cannot listen on {host}: {error}") from None
        port = self._listener.getsockname()[1]
        self.contact = Contact(agent=agent, host=host, port=port, secret=secrets.token_bytes(32))
        self._answer = answer
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._lines: set[_Line] = set()
        # Oldest first.
        self._strangers: dict[_Line, None] = {}
        self._thread = threading.Thread(target=self._accept, name="kuberefit-peers", daemon=True)
        self._thread.start()

    @property
    def listening(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        self._closed.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()
        with self._lock:
            for line in self._lines:
                line.interrupt()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                self._admit(_Line(self._listener.accept()[0], self.contact.secret))
            except (OSError, RuntimeError) as error:
                if not self._closed.wait(0.1):
                    log.warning("A reader could not be accepted: %s", error)

    def _admit(self, line: _Line) -> None:
        with self._lock:
            if len(self._lines) >= MAX_READERS:
                line.socket.close()
                return
            for stranger in list(self._strangers)[: 1 - MAX_STRANGERS]:
                stranger.interrupt()
            self._lines.add(line)
            self._strangers[line] = None
        threading.Thread(
            target=self._serve, args=(line,), name="kuberefit-peer", daemon=True
        ).start()

    def _serve(self, line: _Line) -> None:
        try:
            line.receive(limit=GREETING_BYTES)
            with self._lock:
                del self._strangers[line]
            line.socket.settimeout(None)
            while True:
                data, nonce = line.receive()
                try:
                    response = self._answer(PeerRequest.FromString(data))
                except (RefitError, DecodeError) as error:
                    response = PeerResponse(refusal=to_failure(error))
                line.send(response.SerializeToString(), nonce)
        except (OSError, EOFError, InvalidMessage) as error:
            log.debug("A reader has left: %s", error)
        finally:
            with self._lock:
                self._lines.discard(line)
                self._strangers.pop(line, None)
                line.socket.close()


class PeerClient:
    """An agent's connections to holders. Each call has one to itself, so any thread may call."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: dict[str, list[_Line]] = {}
        self._busy: set[_Line] = set()
        self._closed = False

    def call(self, contact: Contact, request: PeerRequest) -> PeerResponse:
        line = None
        try:
            line = self._take(contact)
            nonce = line.send(request.SerializeToString())
            response = PeerResponse.FromString(line.receive(nonce)[0])
        except BaseException as error:
            if line:
                self._give_back(contact, line, reusable=False)
            if isinstance(error, OSError | EOFError | ValueError | DecodeError | InvalidMessage):
                where = f"{contact.host} port {contact.port}"
                kind = Silent if isinstance(error, TimeoutError) else TransferFailed
                raise kind(f"Its agent at {where} gave no answer: {error}") from None
            raise
        self._give_back(contact, line, reusable=True)
        if response.HasField("refusal"):
            raise TransferFailed(response.refusal.message)
        return response

    def departed(self) -> list[str]:
        """The agents that have hung up since the last look. Their connections are closed."""
        with self._lock:
            gone = [name for name, lines in self._idle.items() if any(a.readable for a in lines)]
            for name in gone:
                for line in self._idle.pop(name):
                    line.socket.close()
        return gone

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for line in self._busy:
                line.interrupt()
            while self._idle:
                for line in self._idle.popitem()[1]:
                    line.socket.close()

    def _take(self, contact: Contact) -> _Line:
        with self._lock:
            idle = self._idle.get(contact.agent)
            line = idle.pop() if idle else None
        if line is None:
            line = _Line(
                socket.create_connection((contact.host, contact.port), PATIENCE), contact.secret
            )
            line.send(b"")
        with self._lock:
            self._busy.add(line)
            if self._closed:
                line.interrupt()
        return line

    def _give_back(self, contact: Contact, line: _Line, reusable: bool) -> None:
        with self._lock:
            self._busy.discard(line)
            if reusable and not self._closed:
                self._idle.setdefault(contact.agent, []).append(line)
            else:
                line.socket.close()
