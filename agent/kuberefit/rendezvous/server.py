"""The rendezvous as an object: a gRPC server on a thread of its own."""

import asyncio
import atexit
import ipaddress
import socket
import threading
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any, Self, TypeVar

import grpc

from kuberefit import arguments
from kuberefit.errors import RefitError
from kuberefit.net import certificates, connection, credentials, protocol
from kuberefit.net.address import Address, redacted
from kuberefit.net.credentials import Access
from kuberefit.net.forks import ForkGuard
from kuberefit.rendezvous import forks
from kuberefit.rendezvous.directory import observe
from kuberefit.rendezvous.directory.directory import Directory
from kuberefit.rendezvous.identity import Identity
from kuberefit.rendezvous.service import Service
from kuberefit.v1.fleet_pb2 import Fleet

T = TypeVar("T")

OPTIONS = [
    *protocol.GRPC_OPTIONS,
    # Or a second rendezvous could share the port, and agents would be split between the two.
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
    # After a restart every agent calls at once.
    ("grpc.server.max_pending_requests", protocol.MAX_WORLD_SIZE),
    ("grpc.server.max_pending_requests_hard_limit", protocol.MAX_WORLD_SIZE),
]


# A shorter token may be found by trying words, even at the cost that stretching puts on each.
MIN_REMOTE_TOKEN_LENGTH = 16


class RendezvousServer:
    """Runs a rendezvous, for `Rendezvous` and for the command of that name.

    With `managed`, it commits nothing until it is given a policy. `earlier` is the closed server
    that it replaces after a rotation.
    """

    def __init__(
        self,
        host: str,
        port: int,
        identity: Identity,
        managed: bool = False,
        earlier: "RendezvousServer | None" = None,
    ) -> None:
        forks.start_for_server()
        # gRPC's own error does not say why an address cannot be bound.
        try:
            family = connection.family(host)
            socket.create_server((host, port), family=family).close()
        except (OSError, OverflowError, UnicodeError) as error:
            problem = f"The rendezvous cannot listen on {host}:{port}: {error}"
            raise RefitError(redacted(problem)) from None
        self._closed, self._fork_guard = False, ForkGuard()
        self._service: Service = Service(identity.token, managed=managed)
        if earlier:
            self._service.directory.inherit(earlier._service.directory)
        port = self._call(self._start(Address(host, port, identity.token), identity))
        reachable = socket.getfqdn() if host in ("0.0.0.0", "::") else host
        self.address = Address(reachable, port, identity.token, identity.certificate)
        atexit.register(self.close)

    def fleet(self) -> Fleet:
        async def read() -> Fleet:
            return observe.fleet(self._service.directory)

        return self._call(read())

    def change(self, step: Callable[[Directory], None]) -> None:
        """Run `step` on the directory's thread."""

        async def run() -> None:
            step(self._service.directory)
            self._service.note_change()

        self._call(run())

    @property
    def healthy(self) -> bool:
        return not self._timers.done()

    def close(self) -> None:
        if self._fork_guard.here and not self._closed:
            self._closed = True
            atexit.unregister(self.close)
            self._call(self._stop())

    async def _start(self, at: Address, identity: Identity) -> int:
        self._server = grpc.aio.server(handlers=[self._service.handler()], options=OPTIONS)
        tls = grpc.ssl_server_credentials([(identity.key, identity.certificate)])
        port = self._server.add_secure_port(at.target, tls)
        await self._server.start()
        self._timers = asyncio.create_task(self._service.run_timers())
        return port

    async def _stop(self) -> None:
        self._timers.cancel()
        await self._server.stop(None)

    @staticmethod
    def _call(work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, _loop()).result(60)


_loop_lock = threading.Lock()
_loops: list[asyncio.AbstractEventLoop] = []


def _loop() -> asyncio.AbstractEventLoop:
    """Return the one loop of this process's servers. gRPC's poller copes badly with several."""
    with _loop_lock:
        if not _loops:
            _loops.append(asyncio.new_event_loop())
            threading.Thread(target=_loops[0].run_forever, name="rendezvous", daemon=True).start()
        return _loops[0]


class Rendezvous:
    """Runs a job's rendezvous in this process, with TLS, for use with no cluster.

    Args:
        host: The address to listen on. For other machines, give one that they can reach.
        port: The port to listen on. With 0, any free one is taken.
        token: The job's secret. By default a random one is made. Give the same token and port
            again to restart it under its running clients. Unless `host` is a loopback address,
            the token needs at least 16 characters, and they should be random.
    """

    def __init__(self, *, host: str = "127.0.0.1", port: int = 0, token: str | None = None) -> None:
        host, port = arguments.text("host", host), arguments.integer("port", port, 0, 65535)
        token = credentials.new_token() if token is None else _checked_token(token, host)
        identity = Identity(token, *certificates.issued_by(token, protocol.SERVER_NAME))
        self._server = RendezvousServer(host, port, identity)
        # Clients derive the certificate's authority from the token.
        self._address = replace(self._server.address, certificate=b"")

    @property
    def address(self) -> str:
        """What to pass as `rendezvous=`. It includes the token, so keep it out of logs."""
        return self._address.reveal()

    def close(self) -> None:
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Rendezvous({self._address})"


def _checked_token(token: object, host: str) -> str:
    """Refuse a token that cannot guard a rendezvous on `host`. No error repeats it."""
    if not isinstance(token, str | bytes):
        raise TypeError(f"token must be a string, not {type(token).__name__}.")
    if not (text := arguments.text("token", token)):
        raise ValueError("The token is empty. Leave it out to have one made.")
    if (access := credentials.access_of(text)) < Access.STEER:
        raise ValueError(f"That token is only one to {access}. Give the job's own.")
    if len(text) < MIN_REMOTE_TOKEN_LENGTH and not _is_loopback(host):
        raise ValueError(
            f"Other machines could guess a token of under {MIN_REMOTE_TOKEN_LENGTH} characters. "
            "Give a longer one, such as secrets.token_urlsafe(), or leave it out to have one made."
        )
    return text


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
