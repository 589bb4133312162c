"""How a rank gets an agent: it uses its pod's sidecar, or embeds one in its own process.

A rank that has a sidecar may run in an image that has neither gRPC nor cryptography. So the agent,
the mover and the rendezvous's client are imported only when they are wanted.
"""

from __future__ import annotations

import atexit
import secrets
import threading
from collections.abc import Callable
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


class Attachment:
    """Owns a rank's connection, and the agent at its other end if that is embedded."""

    def __init__(self, rendezvous: str | None, transport: str) -> None:
        if transport not in CHOICES:
            raise ValueError(f"transport must be auto, nixl or sendrecv, not {transport!r}.")
        self._where, self._transport = locate(rendezvous), transport
        self.connection = AgentConnection()
        self.agent: Agent | None = None
        # Where to make arenas that the agent must map. None if it shares this process's memory.
        self.folder = self._where.parent if isinstance(self._where, Path) else None
        # Guards the two that are made when they are first wanted.
        self._making = threading.Lock()
        self._mover: Mover | None = None
        self._client: RendezvousClient | None = None

    def open(
        self, greet: Callable[[pb.Attach], None], hear: Callable[[pb.ToRank, Arenas], None]
    ) -> None:
        """Start the agent if it is embedded, and connect as `AgentConnection.open` does."""
        if isinstance(self._where, Address):
            from kuberefit.agent.drivers import make
            from kuberefit.agent.loop import Agent
            from kuberefit.agent.machines.pod import AgentSettings

            self.agent = Agent(AgentSettings(self._where), make_driver=make)
        atexit.register(self.close)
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
        """Return this process's mover, for memory that a sidecar cannot map."""
        from kuberefit.net.mover import Mover

        with self._making:
            self.connection.check_open()
            if agent := self.agent:
                return agent.mover
            if self._mover is None:
                assert self.connection.welcome is not None
                interface, host = self.connection.welcome.interface, facing(self.connection.address)
                self._mover = Mover(
                    secrets.token_hex(6), interface=interface, host=host, folder=None
                )
            return self._mover

    def client(self) -> RendezvousClient:
        """Return a client for single calls. The session with the rendezvous is the agent's."""
        from kuberefit.rendezvous.client import RendezvousClient

        with self._making:
            self.connection.check_open()
            self._client = self._client or RendezvousClient(lambda: self.connection.address)
            return self._client

    def close(self) -> None:
        if not self.connection.fork_guard.here:
            return
        atexit.unregister(self.close)
        self.connection.close()
        with self._making:
            parts = self.agent, self._mover, self._client
            self.agent = self._mover = self._client = None
        for part in parts:
            if part:
                part.close()

    def _dial(self) -> RankEnd:
        if isinstance(self._where, Path):
            return dial_sidecar(self._where)
        ours, theirs = local_pair()
        if agent := self.agent:
            agent.attend(theirs)
        return ours
