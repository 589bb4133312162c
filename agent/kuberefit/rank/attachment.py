"""How a rank gets an agent: it uses its pod's sidecar, or embeds one in its own process."""

from __future__ import annotations

import atexit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

from kuberefit.agent.loop import Agent
from kuberefit.agent.machines.pod import AgentSettings, PodMachine
from kuberefit.agent.machines.readiness import why_not_ready
from kuberefit.rank.connection import (
    CONNECT_SECONDS,
    AgentConnection,
    dial_sidecar,
    is_refusal,
    locate,
)
from kuberefit.transport.switch import CHOICES
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Failure
from kuberefit.wire.address import Address
from kuberefit.wire.failures import to_error
from kuberefit.wire.pipe import Arenas, RankEnd, local_pair

Role = Literal["trainer", "inference"]


class Attachment:
    """A rank's connection, and the agent at its other end if that is embedded.

    `embed` asks for an embedded agent even beside a sidecar, for memory that cannot be shared.
    """

    def __init__(self, rendezvous: str | None, transport: str, role: Role, *, embed: bool) -> None:
        if transport not in CHOICES:
            raise ValueError(f"transport must be auto, nixl or sendrecv, not {transport!r}.")
        self._where, self._transport, self._role = locate(rendezvous), transport, role
        self.connection = AgentConnection()
        self.agent: Agent | None = None
        self._guest: _SidecarsGuest | None = None
        # Where to make arenas that the agent must map. None if it shares this process's memory.
        self.folder = self._where.parent if isinstance(self._where, Path) and not embed else None

    def open(
        self, greet: Callable[[pb.Attach], None], hear: Callable[[pb.ToRank, Arenas], None]
    ) -> None:
        """The arguments are those of `AgentConnection.open`."""
        if isinstance(self._where, Address):
            self.agent = Agent(AgentSettings(self._where))
        elif self.folder is None:
            self._guest = _SidecarsGuest(self._role)
            self.agent = self._guest.start_agent(self._where)
        atexit.register(self.close)
        self.connection.open(self._dial, self._transport, greet, hear)

    def await_registration(
        self, registered: Callable[[], bool], offline: Callable[[], Failure]
    ) -> None:
        """So that a wrong address fails here, and a wait that follows counts this rank."""
        lock = self.connection.lock
        with lock:
            lock.wait_for(lambda: registered() or is_refusal(offline()), CONNECT_SECONDS)
            # A pod may start before its job's rendezvous does, and its sidecar keeps trying.
            if is_refusal(offline()) or (offline().reason and isinstance(self._where, Address)):
                raise to_error(offline())

    def close(self) -> None:
        if not self.connection.birthplace.here:
            return
        atexit.unregister(self.close)
        self.connection.close()
        agent, self.agent = self.agent, None
        if agent:
            agent.close()
        if self._guest:
            self._guest.close()

    def _dial(self) -> RankEnd:
        if self.folder and isinstance(self._where, Path):
            return dial_sidecar(self._where)
        ours, theirs = local_pair()
        if agent := self.agent:
            agent.attend(theirs)
        return ours


class _SidecarsGuest:
    """Gives an embedded agent the sidecar's credentials and targets, and reports its readiness."""

    def __init__(self, role: Role) -> None:
        self._role = role
        self._connection = AgentConnection()
        self._agent: Agent | None = None
        self._told: pb.Readiness | None = None

    def start_agent(self, path: Path) -> Agent:
        connection = self._connection
        connection.open(partial(dial_sidecar, path), greet=self._greet, hear=self._hear)
        with connection.lock:
            welcome = connection.welcome
            assert welcome is not None
            settings = AgentSettings(
                connection.address, welcome.pod, welcome.replica, welcome.interface
            )
            self._agent = Agent(settings, triggers=dict(welcome.triggers), on_step=self._report)
            return self._agent

    def close(self) -> None:
        self._connection.close()

    def _greet(self, attach: pb.Attach) -> None:
        self._connection.send(pb.ToAgent(attach=attach))
        if self._told is not None:
            self._connection.send(pb.ToAgent(readiness=self._told))

    def _hear(self, message: pb.ToRank, arenas: Arenas) -> None:
        if self._agent and message.HasField("welcome"):
            self._agent.set_triggers(dict(message.welcome.triggers))

    def _report(self, pod: PodMachine) -> None:
        problem = why_not_ready(pod, self._role)
        readiness = pb.Readiness(trainer=self._role == "trainer", problem=problem)
        with self._connection.lock:
            if readiness != self._told:
                self._told = readiness
                self._connection.send(pb.ToAgent(readiness=readiness))
