"""A process's one listening port, and its connections to the ports of others.

The listener makes a certificate and a secret when it starts, and its Contact carries them to the
job's readers. Queries and bulk streams both come in here, each connection on a thread of its own.

Hazard: anyone can call. Until a caller has shown the secret it is a *stranger*, which gets one
short message, a deadline and one of a limited number of places, and learns only the certificate.
"""

from __future__ import annotations

import hmac
import logging
import os
import secrets
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from kuberefit.errors import RefitError, TransferFailed
from kuberefit.net.certificates import self_signed
from kuberefit.net.connection import Connection, family, fingerprint
from kuberefit.net.forks import close_on_fork
from kuberefit.v1.transport_pb2 import Contact, Frame

log = logging.getLogger(__name__)

# Enough for 4,096 readers, each with a connection for queries and four streams.
MAX_CONNECTIONS = 5 * 4096
MAX_STRANGERS = 256
# A stranger has this long to show the secret, but only the shorter time while others wait for its
# place. A crowd of true readers thus queues in the kernel, and they do not push each other out.
HELLO_SECONDS, CROWDED_HELLO_SECONDS = 20.0, 1.0
# A peer that owes bytes of a stream is given up after this much silence.
STREAM_SECONDS = 120.0

# Serves a caller that has shown the secret. A RefitError that it raises is sent as a refusal.
Handler = Callable[[Connection, Frame.Hello], None]


class Listener:
    """Accepts and authenticates connections, and gives each to the handler of its purpose."""

    def __init__(self, agent: str, host: str) -> None:
        # By the name of a purpose in Frame.Hello.
        self.handlers: dict[str, Handler] = {}
        self._tls, pinned = _server_context()
        try:
            tcp = socket.create_server((host, 0), family=family(host), backlog=MAX_CONNECTIONS)
        except OSError as error:
            raise TransferFailed(f"The agent cannot listen on {host}: {error}") from None
        tcp.setblocking(False)
        self._socket = close_on_fork(tcp)
        port, secret = tcp.getsockname()[1], secrets.token_bytes(16)
        self.contact = Contact(agent=agent, host=host, port=port, secret=secret, fingerprint=pinned)
        self._closed = False
        # Guards the two below, and is notified when a stranger's place is free.
        self._changed = threading.Condition()
        self._connections: set[Connection] = set()
        # When each came, oldest first.
        self._strangers: dict[Connection, float] = {}
        self._thread = threading.Thread(target=self._accept, name="kuberefit-listen", daemon=True)
        self._thread.start()

    @property
    def listening(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._socket.close()
        with self._changed:
            for connection in self._connections:
                connection.interrupt()

    def _accept(self) -> None:
        callers = select.poll()
        callers.register(self._socket, select.POLLIN)
        while not self._closed:
            try:
                if callers.poll(1000 if self._strangers else None):
                    self._make_room()
                    self._admit(self._socket.accept()[0])
                self._drop_strangers(HELLO_SECONDS)
            except (OSError, RuntimeError) as error:  # Out of descriptors, or of threads.
                if not (self._closed or isinstance(error, BlockingIOError)):
                    log.warning("A reader could not be accepted: %s", error)
                    self._drop_strangers(CROWDED_HELLO_SECONDS)
                    time.sleep(0.1)

    def _make_room(self) -> None:
        with self._changed:
            while len(self._strangers) >= MAX_STRANGERS and not self._closed:
                if not self._drop_strangers(CROWDED_HELLO_SECONDS):
                    self._changed.wait(0.1)

    def _drop_strangers(self, age: float) -> bool:
        """End the connections of those that came so long ago, and say whether there were any."""
        with self._changed:
            limit = time.monotonic() - age
            late = [stranger for stranger, came in self._strangers.items() if came < limit]
            for stranger in late:
                del self._strangers[stranger]
                stranger.interrupt()
        return bool(late)

    def _admit(self, tcp: socket.socket) -> None:
        with self._changed:
            if len(self._connections) >= MAX_CONNECTIONS:
                tcp.close()
                return
            connection = Connection(tcp, STREAM_SECONDS)
            self._connections.add(connection)
            self._strangers[connection] = time.monotonic()
        try:
            threading.Thread(
                target=self._serve, args=(connection,), name="kuberefit-peer", daemon=True
            ).start()
        except RuntimeError:
            self._release(connection)
            raise

    def _serve(self, connection: Connection) -> None:
        try:
            connection.wait_without_limit()
            connection.handshake(self._tls)
            hello = connection.receive_frame("hello").hello
            if not hmac.compare_digest(hello.secret, self.contact.secret):
                raise TransferFailed("the secret is wrong")
            with self._changed:
                self._strangers.pop(connection, None)
                self._changed.notify()
            if not (handler := self.handlers.get(hello.WhichOneof("purpose") or "")):
                raise TransferFailed("it does not serve that kind of connection")
            connection.send_frame(Frame())
            handler(connection, hello)
        except RefitError as error:
            with suppress(OSError):
                connection.send_frame(Frame(refusal=str(error)), socket.MSG_DONTWAIT)
        except (OSError, RuntimeError) as error:
            log.debug("A reader has left: %s", error)
        finally:
            self._release(connection)

    def _release(self, connection: Connection) -> None:
        with self._changed:
            self._connections.discard(connection)
            self._strangers.pop(connection, None)
            self._changed.notify()
        connection.close()


def _server_context() -> tuple[ssl.SSLContext, bytes]:
    """Make a TLS context with a new certificate, and give that certificate's fingerprint."""
    # Readers look at neither its name nor its dates.
    certificate, key = self_signed("kuberefit", timedelta(days=3650))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0
    with _as_path(certificate) as certificate_path, _as_path(key) as key_path:
        context.load_cert_chain(certificate_path, key_path)
    return context, fingerprint(ssl.PEM_cert_to_DER_cert(certificate.decode()))


@contextmanager
def _as_path(data: bytes) -> Iterator[str]:
    """Put a few bytes in a pipe. `ssl` loads keys only by path, and ours must touch no disk."""
    reading, writing = os.pipe()
    try:
        with open(writing, "wb") as pipe:
            pipe.write(data)
        yield f"/proc/self/fd/{reading}"
    finally:
        os.close(reading)
