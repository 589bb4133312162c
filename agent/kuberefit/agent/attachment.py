"""How a rank gets an agent: it uses its pod's sidecar, or embeds one in its own process.

A rank that has a sidecar may run in an image that has neither gRPC nor cryptography. So the agent,
the mover and the rendezvous's client are imported only when they are wanted.

Each of those three has threads. So ranks of one process that are for different weight sets can
share them, and a set then costs none of its own.
"""

from __future__ import annotations

import atexit
import os
import secrets
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from kuberefit.agent.connection import (
    CONNECT_SECONDS,
    AgentConnection,
    dial_sidecar,
    is_refusal,
    locate,
)
from kuberefit.agent.pipe import Arenas, RankEnd, local_pair
from kuberefit.net.address import Address, facing
from kuberefit.net.protocol import to_error
from kuberefit.net.transports import CHOICES
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Failure

if TYPE_CHECKING:
    from kuberefit.agent.loop import Agent
    from kuberefit.net.mover import Mover
    from kuberefit.rendezvous.client import RendezvousClient


@dataclass(eq=False)
class _Parts:
    """What one rank has, or several share. Each part is made when it is first wanted."""

    # The connection of the rank that uses them for each weight set.
    users: dict[str, AgentConnection] = field(default_factory=dict)
    making: threading.Lock = field(default_factory=threading.Lock)
    agent: Agent | None = None
    mover: Mover | None = None
    client: RendezvousClient | None = None
    # The rendezvous's address as a rank has last had it, which rotates behind a sidecar.
    address: Address | None = None

    def current_address(self) -> Address:
        online = (each for each in list(self.users.values()) if each.welcome and not each.offline)
        if connection := next(online, None):
            self.address = connection.address
        assert self.address is not None
        return self.address


class _Pool:
    """Gives out parts. Ranks with one key share them, unless they are for the same weight set."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._parts: dict[Hashable, list[_Parts]] = {}

    def take(self, key: Hashable, weight_set: str, connection: AgentConnection) -> _Parts:
        with self._lock:
            known = self._parts.setdefault(key, [])
            sound = (each for each in known if not (each.agent and each.agent.why_unhealthy()))
            if (parts := next((p for p in sound if weight_set not in p.users), None)) is None:
                known.append(parts := _Parts())
            parts.users[weight_set] = connection
            return parts

    def give_back(self, key: Hashable, weight_set: str, parts: _Parts) -> bool:
        """Return whether that was their last user."""
        with self._lock:
            del parts.users[weight_set]
            if not parts.users:
                self._parts[key].remove(parts)
                if not self._parts[key]:
                    del self._parts[key]
            return not parts.users

    def forget(self) -> None:
        """Begin afresh in a forked child, which has none of its parent's threads."""
        self._lock, self._parts = threading.Lock(), {}


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.forget)


class Attachment:
    """Owns a rank's connection, and the agent at its other end if that is embedded.

    Ranks that give the same `peers`, each with another `weight_set`, share an agent and a mover.
    """

    def __init__(
        self, rendezvous: str | None, transport: str, weight_set: str = "", peers: Hashable = None
    ) -> None:
        if transport not in CHOICES:
            raise ValueError(f"transport must be auto, nixl or sendrecv, not {transport!r}.")
        self._where, self._transport = locate(rendezvous), transport
        self._weight_set, self._key = weight_set, (self._where, transport, peers or object())
        self.connection = AgentConnection()
        # Where to make arenas that the agent must map. None if it shares this process's memory.
        self.folder = self._where.parent if isinstance(self._where, Path) else None
        # Set from `open` until `close`, under the connection's lock.
        self._parts: _Parts | None = None

    @property
    def agent(self) -> Agent | None:
        return parts.agent if (parts := self._parts) else None

    def open(
        self, greet: Callable[[pb.Attach], None], hear: Callable[[pb.ToRank, Arenas], None]
    ) -> None:
        """Start the agent if it is embedded, and connect as `AgentConnection.open` does."""
        parts = self._parts = _pool.take(self._key, self._weight_set, self.connection)
        atexit.register(self.close)
        if isinstance(self._where, Address):
            from kuberefit.agent.drivers import make
            from kuberefit.agent.loop import Agent
            from kuberefit.agent.machines.pod import AgentSettings

            with parts.making:
                parts.agent = parts.agent or Agent(AgentSettings(self._where), make_driver=make)
        self.connection.open(self._dial, self._transport, greet, hear)

    def await_registration(
        self, registered: Callable[[], bool], offline: Callable[[], Failure]
    ) -> None:
        """Wait for the rendezvous, so that a wrong address fails and later waits count the rank."""
        lock = self.connection.lock
        with lock:
            lock.wait_for(lambda: registered() or is_refusal(offline()), CONNECT_SECONDS)
            # A pod may start before its job's rendezvous does, and its sidecar keeps trying.
            if is_refusal(offline()) or (offline().reason and isinstance(self._where, Address)):
                raise to_error(offline())

    def mover(self) -> Mover:
        """Return this process's mover, for memory that a sidecar cannot map.

        It may outlive the rank, which must therefore withdraw what it has exposed or registered.
        """
        from kuberefit.net.mover import Mover

        with self._using() as parts:
            if parts.agent:
                return parts.agent.mover
            if parts.mover is None:
                assert self.connection.welcome is not None
                interface, host = self.connection.welcome.interface, facing(self.connection.address)
                parts.mover = Mover(
                    secrets.token_hex(6), interface=interface, host=host, folder=None
                )
            return parts.mover

    def client(self) -> RendezvousClient:
        """Return a client for single calls. The session with the rendezvous is the agent's."""
        from kuberefit.rendezvous.client import RendezvousClient

        with self._using() as parts:
            parts.address = parts.address or self.connection.address
            parts.client = parts.client or RendezvousClient(parts.current_address)
            return parts.client

    def close(self) -> None:
        if not self.connection.fork_guard.here:
            return
        atexit.unregister(self.close)
        self.connection.close()
        with self.connection.lock:
            parts, self._parts = self._parts, None
        if parts and _pool.give_back(self._key, self._weight_set, parts):
            with parts.making:
                made = parts.agent, parts.mover, parts.client
                parts.agent = parts.mover = parts.client = None
            for part in made:
                if part:
                    part.close()

    @contextmanager
    def _using(self) -> Iterator[_Parts]:
        parts = self._parts
        self.connection.check_open()
        assert parts is not None
        with parts.making:
            self.connection.check_open()
            yield parts

    def _dial(self) -> RankEnd:
        if isinstance(self._where, Path):
            return dial_sidecar(self._where)
        ours, theirs = local_pair()
        if agent := self.agent:
            agent.attend(theirs)
        return ours
