"""A rank's end of the line to its agent. It embeds one, or stays connected to the sidecar."""

from __future__ import annotations

import atexit
import logging
import math
import os
import socket
import threading
from collections.abc import Callable
from pathlib import Path

from kuberefit.errors import RefitError, Unreachable
from kuberefit.runtime.agent import Agent, Place
from kuberefit.runtime.pipes import RankEnd, SocketPipe, local_pair
from kuberefit.transport.switch import CHOICES
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Failure
from kuberefit.wire.address import Address
from kuberefit.wire.protocol import DEFAULT_TIMEOUT, PROTOCOL, to_error, to_failure

log = logging.getLogger(__name__)

DEFAULT_SOCKET = Path("/run/kuberefit/agent.sock")
# How long a constructor waits for a peer that may be starting.
CONNECT_SECONDS = 5.0
RETRY_SECONDS = 0.1


def locate(rendezvous: str | None) -> Address | Path:
    """A rendezvous's address, or a sidecar's socket."""
    if not isinstance(rendezvous, str | None):
        raise TypeError("rendezvous must be an address, such as Rendezvous().address.")
    text = rendezvous or os.environ.get("KUBEREFIT_RENDEZVOUS")
    if text:
        return (
            Path(text.removeprefix("unix://"))
            if text.startswith("unix://")
            else Address.parse(text)
        )
    if DEFAULT_SOCKET.parent.is_dir():
        return DEFAULT_SOCKET
    raise Unreachable(
        "There is no rendezvous to connect to. Pass rendezvous=, set KUBEREFIT_RENDEZVOUS, or "
        "label the pod with kuberefit.dev/job so that it gets a sidecar."
    )


def seconds(timeout: float | None, default: float = 0) -> float:
    if timeout is not None and not 0 <= timeout < math.inf:
        raise ValueError(f"timeout must be a finite number of seconds, not {timeout}.")
    return (default or DEFAULT_TIMEOUT) if timeout is None else timeout


class Tether:
    """`greet` sends the rank's whole state on each new connection, with `lock` held. `hear` is
    called on the tether's thread, without it."""

    def __init__(
        self,
        rendezvous: str | None,
        transport: str = "auto",
        *,
        embed: bool = False,
        role: str = "",
    ) -> None:
        if transport not in CHOICES:
            raise ValueError(f"transport must be auto, nixl or sendrecv, not {transport!r}.")
        self._where, self._transport, self._embed, self._role = (
            locate(rendezvous),
            transport,
            embed,
            role,
        )
        self.lock = threading.Condition()
        self.welcome: pb.Welcome | None = None
        # Set while there is no connection to the agent.
        self.offline: Failure | None = None
        self.closed = False
        self._pipe: RankEnd | None = None
        self._agent: Agent | None = None
        self._host: Tether | None = None
        self._thread: threading.Thread | None = None

    @property
    def folder(self) -> Path | None:
        """Where to make buffers that the agent must map."""
        return self._where.parent if isinstance(self._where, Path) and not self._embed else None

    @property
    def address(self) -> Address:
        assert self.welcome is not None
        return Address.parse(self.welcome.rendezvous)

    def start(
        self,
        greet: Callable[[pb.Attach], None] | None = None,
        hear: Callable[[pb.ToRank, object], None] = lambda message, attachment: None,
    ) -> None:
        self._greet = greet or (lambda attach: self.send(pb.ToAgent(attach=attach)))
        self._hear = hear
        atexit.register(self.close)
        if isinstance(self._where, Address):
            self._agent = Agent(Place(self._where))
        elif self._embed:
            self._agent = self._embed_in_pod(self._where)
        self._thread = threading.Thread(target=self._run, name="kuberefit-tether", daemon=True)
        self._thread.start()
        with self.lock:
            self.lock.wait_for(lambda: self.welcome or self._refused, CONNECT_SECONDS)
            if self.welcome is None:
                raise to_error(
                    self.offline or to_failure(Unreachable("The agent does not answer."))
                )

    def await_registration(self, view: Callable[[], pb.RankView | pb.PublisherView]) -> None:
        """So that a wrong address fails here, and a wait that follows counts this rank."""

        def refused() -> bool:
            return view().offline.reason not in ("", "Unreachable")

        with self.lock:
            self.lock.wait_for(lambda: view().registered or refused(), CONNECT_SECONDS)
            # A pod may start before its job's rendezvous does, and its sidecar keeps trying.
            if refused() or (view().offline.reason and isinstance(self._where, Address)):
                raise to_error(view().offline)

    def send(self, message: pb.ToAgent, attachment: object = None) -> None:
        """Call with the lock held. With no connection it is dropped: `greet` makes up for that."""
        if self._pipe:
            self._pipe.send(message, attachment)

    def check_open(self) -> None:
        if self.closed:
            raise RefitError("It has been closed.")

    def close(self) -> None:
        with self.lock:
            if self.closed:
                return
            self.closed, pipe = True, self._pipe
            self.lock.notify_all()
        atexit.unregister(self.close)
        for part in filter(None, [pipe, self._agent, self._host]):
            part.close()
        if self._thread:
            self._thread.join(CONNECT_SECONDS)
        self._agent = None

    @property
    def _refused(self) -> bool:
        return self.offline is not None and self.offline.reason != "Unreachable"

    def _embed_in_pod(self, path: Path) -> Agent:
        """The sidecar gives an embedded agent its credentials and targets, and is told in return
        whether the pod is ready."""
        host = self._host = Tether(f"unix://{path}")
        agents: list[Agent] = []
        told: list[pb.Readiness] = []

        def greet(attach: pb.Attach) -> None:
            host.send(pb.ToAgent(attach=attach))
            for readiness in told:
                host.send(pb.ToAgent(readiness=readiness))

        def hear(message: pb.ToRank, attachment: object) -> None:
            if agents and message.welcome.HasField("trigger"):
                agents[0].set_trigger(message.welcome.trigger)

        def report() -> None:
            readiness = pb.Readiness(
                trainer=self._role == "trainer", problem=agents[0].problem(self._role)
            )
            with host.lock:
                if told != [readiness]:
                    told[:] = [readiness]
                    host.send(pb.ToAgent(readiness=readiness))

        host.start(greet, hear)
        with host.lock:
            welcome = host.welcome
            assert welcome is not None
            place = Place(host.address, welcome.pod, welcome.replica, welcome.interface)
            agents.append(
                Agent(place, trigger=welcome.trigger if welcome.HasField("trigger") else None)
            )
        agents[0].on_change = report
        return agents[0]

    def _run(self) -> None:
        while not self.closed:
            try:
                self._converse(self._connect())
                raise Unreachable("The agent has hung up.")
            except RefitError as error:
                with self.lock:
                    if self.offline is None and self.welcome and not self.closed:
                        log.warning("%s Trying again.", error)
                    self.offline = to_failure(error)
                    self.lock.notify_all()
                    self.lock.wait_for(lambda: self.closed, RETRY_SECONDS)

    def _connect(self) -> RankEnd:
        if self._agent:
            ours, theirs = local_pair()
            self._agent.attend(theirs)
            return ours
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(str(self._where))
        except OSError as error:
            connection.close()
            raise Unreachable(f"The sidecar at {self._where} is unreachable: {error}.") from None
        return SocketPipe(connection, pb.ToRank.FromString)

    def _converse(self, pipe: RankEnd) -> None:
        try:
            with self.lock:
                if self.closed:
                    return
                self._pipe = pipe
                self._greet(pb.Attach(protocol=PROTOCOL, transport=self._transport))
            while (item := pipe.receive()) is not None:
                if item[0].HasField("refusal"):
                    raise to_error(item[0].refusal)
                if item[0].HasField("welcome"):
                    with self.lock:
                        self.welcome, self.offline = item[0].welcome, None
                        self.lock.notify_all()
                self._hear(*item)
                del item
        finally:
            with self.lock:
                self._pipe = None
            pipe.close()
