"""The rendezvous as an object: a gRPC server on a thread of its own."""

import asyncio
import atexit
import secrets
import socket
import threading
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Self, TypeVar

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from kuberefit import arguments
from kuberefit.errors import RefitError
from kuberefit.net import connection, protocol
from kuberefit.net.address import Address
from kuberefit.rendezvous import forks
from kuberefit.rendezvous.directory import observe
from kuberefit.rendezvous.directory.directory import Directory
from kuberefit.rendezvous.forks import ForkGuard
from kuberefit.rendezvous.service import Service
from kuberefit.v1.fleet_pb2 import Fleet

if TYPE_CHECKING:
    from kuberefit.rendezvous.identity import Identity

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


class RendezvousServer:
    """A running rendezvous, for `Rendezvous` and for the command of that name."""

    def __init__(
        self, host: str, port: int, token: str, tls: "Identity | None" = None, managed: bool = False
    ) -> None:
        forks.start_for_server()
        # gRPC's own error does not say why an address cannot be bound.
        try:
            family = connection.family(host)
            socket.create_server((host, port), family=family).close()
        except (OSError, OverflowError) as error:
            raise RefitError(f"The rendezvous cannot listen on {host}:{port}: {error}") from None
        self._closed, self._fork_guard = False, ForkGuard()
        port = self._call(self._start(Address(host, port, token), tls, managed))
        reachable = socket.getfqdn() if host in ("0.0.0.0", "::") else host
        self.address = Address(reachable, port, token, tls.certificate if tls else b"")
        atexit.register(self.close)

    def fleet(self) -> Fleet:
        async def read() -> Fleet:
            return observe.fleet(self._service.directory)

        return self._call(read())

    def change(self, step: Callable[[Directory], None]) -> None:
        """Runs `step` on the directory's thread."""

        async def run() -> None:
            step(self._service.directory)
            self._service.stir()

        self._call(run())

    @property
    def healthy(self) -> bool:
        return not self._timekeeper.done()

    def close(self) -> None:
        if self._fork_guard.here and not self._closed:
            self._closed = True
            atexit.unregister(self.close)
            self._call(self._stop())

    async def _start(self, at: Address, tls: "Identity | None", managed: bool) -> int:
        self._service = Service(at.token, managed=managed)
        self._server = grpc.aio.server(handlers=[self._service.handler()], options=OPTIONS)
        health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), self._server)
        if tls:
            credentials = grpc.ssl_server_credentials([(tls.key, tls.certificate)])
            port = self._server.add_secure_port(at.target, credentials)
        else:
            port = self._server.add_insecure_port(at.target)
        await self._server.start()
        self._timekeeper = asyncio.create_task(self._service.keep_time())
        return port

    async def _stop(self) -> None:
        self._timekeeper.cancel()
        await self._server.stop(None)

    @staticmethod
    def _call(work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, _loop()).result(60)


_loop_lock = threading.Lock()
_loops: list[asyncio.AbstractEventLoop] = []


def _loop() -> asyncio.AbstractEventLoop:
    """One loop for all the process's servers: gRPC's poller does not cope well with several."""
    with _loop_lock:
        if not _loops:
            _loops.append(asyncio.new_event_loop())
            threading.Thread(target=_loops[0].run_forever, name="rendezvous", daemon=True).start()
        return _loops[0]


class Rendezvous:
    """A rendezvous inside this process, for use with no cluster.

    It has no TLS. Across an untrusted network, run `kuberefit rendezvous` instead.
    """

    def __init__(self, *, host: str = "127.0.0.1", port: int = 0, token: str | None = None) -> None:
        if token == "":
            raise ValueError("The token is empty. Leave it out to have one made.")
        token = arguments.text("token", token) or secrets.token_urlsafe(24)
        host, port = arguments.text("host", host), arguments.integer("port", port, 0, 65535)
        self._server = RendezvousServer(host, port, token)

    @property
    def address(self) -> str:
        """What to pass as `rendezvous=`. It includes the token, so keep it out of logs."""
        return self._server.address.reveal()

    def close(self) -> None:
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Rendezvous({self._server.address})"
