"""Keeps a rank connected to its agent, and connects again whenever the connection breaks.

What is sent while there is no connection is dropped, and the next agent may know nothing of the
rank. So the owner sends its whole state on each new connection. Only the process that made a
connection may use it or close it.
"""

from __future__ import annotations

import atexit
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from kuberefit.agent.idling import Task
from kuberefit.agent.pipe import Arenas, RankEnd, SocketPipe, may_park
from kuberefit.errors import RefitError, Unreachable
from kuberefit.net import DEFAULT_SOCKET, VARIABLE
from kuberefit.net.address import Address, redacted
from kuberefit.net.forks import ForkGuard
from kuberefit.net.protocol import PROTOCOL, release, to_error, to_failure
from kuberefit.tiles.arena import Arena
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Failure

log = logging.getLogger(__name__)

# How long a constructor waits for a peer that may be starting.
CONNECT_SECONDS = 5.0
# A pod's containers start as soon as its sidecar's has, which may be long before that listens.
SIDECAR_START_SECONDS = 180.0
RETRY_SECONDS = 0.1
_THREAD = "kuberefit-connection"


def locate(rendezvous: str | None) -> Address | Path:
    """Find the job: return a rendezvous's address, maybe from its file, or a sidecar's socket."""
    if not isinstance(rendezvous, str | None):
        raise TypeError("rendezvous must be an address, such as Rendezvous().address.")
    text = rendezvous or os.environ.get(VARIABLE, "")
    if text.startswith("unix://"):
        return Path(text.removeprefix("unix://"))
    if names_a_file(text) and os.path.exists(text):
        return Address.read(Path(text))
    if names_a_file(text):
        # The text is not repeated, since it may be a token.
        raise RefitError(
            f"{'What was given' if rendezvous else VARIABLE} is not a rendezvous address, which "
            "has the form kuberefit://TOKEN@HOST:PORT, nor a file that exists. `kuberefit "
            "rendezvous` writes that file as it starts."
        )
    if text:
        return Address.parse(text)
    if DEFAULT_SOCKET.parent.is_dir():
        _await_the_pods_sidecar()
        return DEFAULT_SOCKET
    raise Unreachable(
        "There is no rendezvous to connect to. Pass rendezvous= (to a command, --rendezvous), "
        "set KUBEREFIT_RENDEZVOUS, or label the pod with kuberefit.dev/job to get a sidecar."
    )


def _await_the_pods_sidecar() -> None:
    deadline = time.monotonic() + SIDECAR_START_SECONDS
    in_a_pod = "KUBERNETES_SERVICE_HOST" in os.environ
    while in_a_pod and not DEFAULT_SOCKET.exists() and time.monotonic() < deadline:
        time.sleep(RETRY_SECONDS)


def names_a_file(text: str) -> bool:
    """Tell the path of an address file from an address, also from one that is mistyped."""
    return bool(text) and "://" not in text and not text.lstrip().startswith("kuberefit:")


def current_address(rendezvous: str | None = None) -> Address:
    """Return the rendezvous's address, for which a sidecar has to be asked."""
    if isinstance(where := locate(rendezvous), Address):
        return where
    with closing(AgentConnection()) as sidecar:
        sidecar.open(lambda: dial_sidecar(where))
        return sidecar.address


def dial_sidecar(path: Path) -> RankEnd:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(str(path))
    except OSError as error:
        connection.close()
        problem = redacted(f"The sidecar at {path} is unreachable: {error}.")
        if isinstance(error, PermissionError):
            problem += " Run as the agent's user, or give the agent --share-socket."
        raise Unreachable(problem) from None
    return SocketPipe(connection, pb.ToRank.FromString)


def is_refusal(offline: Failure | None) -> bool:
    """Whether the other end has answered and said no, so that waiting does not help."""
    return offline is not None and offline.reason not in ("", "Unreachable")


class AgentConnection:
    """Keeps a rank connected to its agent, on one thread at a time.

    `lock` also guards the owner's state, and is notified when the connection opens or breaks.
    """

    def __init__(self) -> None:
        self.lock = threading.Condition()
        self.welcome: pb.Welcome | None = None
        # Set while there is no connection to the agent.
        self.offline: Failure | None = None
        self.closed, self.fork_guard = False, ForkGuard()
        self._pipe: RankEnd | None = None
        # Clear from `open` until the connection's work has ended.
        self._ended = threading.Event()
        self._ended.set()
        self._why_closed = "It has been closed."

    @property
    def address(self) -> Address:
        """The rendezvous's address, as the agent has last handed it on."""
        assert self.welcome is not None
        return Address.parse(self.welcome.rendezvous)

    @property
    def where(self) -> str:
        """A sentence to follow an error's, which names the rendezvous once that is known."""
        known = self.welcome is not None and self.welcome.rendezvous
        return f" The rendezvous is {self.address}." if known else ""

    def open(
        self,
        dial: Callable[[], RankEnd],
        transport: str = "auto",
        greet: Callable[[pb.Attach], None] | None = None,
        hear: Callable[[pb.ToRank, Arenas], None] = lambda message, arenas: None,
    ) -> None:
        """Connect, and return once the agent has answered.

        On each new connection, `greet` sends the Attach and the owner's whole state, with `lock`
        held. `hear` is called without it. Both run on the connection's thread.
        """
        self._dial, self._transport, self._hear = dial, transport, hear
        self._greet = greet or (lambda attach: self.send(pb.ToAgent(attach=attach)))
        atexit.register(self.close)
        self._ended.clear()
        Task(_THREAD, self._run).start()
        with self.lock:
            self.lock.wait_for(lambda: self.welcome or is_refusal(self.offline), CONNECT_SECONDS)
            if self.welcome is None:
                raise (
                    to_error(self.offline)
                    if self.offline
                    else Unreachable("The agent does not answer.")
                )

    def send(self, message: pb.ToAgent, arenas: Sequence[Arena] = ()) -> None:
        """Send with the lock held. While offline it is dropped, and `greet` makes up for that."""
        if self._pipe:
            self._pipe.parks |= may_park(message.attach)
            self._pipe.send(message, arenas)

    def redial(self) -> None:
        """Hang up and connect again, so that `greet` is called anew. Any thread may call it."""
        with self.lock:
            pipe, self._pipe = self._pipe, None
        if pipe:
            pipe.close()

    def check_open(self) -> None:
        self.fork_guard.check()
        if self.closed:
            raise RefitError(self._why_closed)

    def close(self, why: str = "") -> None:
        """Hang up for good. `why` is then the error of every call that needs the connection."""
        if not self.fork_guard.here:
            return
        with self.lock:
            self._why_closed = why or self._why_closed
            self.closed, pipe, self._pipe = True, self._pipe, None
            self.lock.notify_all()
        atexit.unregister(self.close)
        if pipe:
            pipe.close()
        self._ended.wait(CONNECT_SECONDS)

    def _run(self, parked: RankEnd | None = None) -> None:
        while not self.closed:
            try:
                pipe, greets, parked = parked or self._dial(), parked is None, None
                if self._run_pipe(pipe, greets):
                    return
            except Exception as error:
                # One that is no RefitError is our own fault. Callers who wait are given it.
                with self.lock:
                    if self.offline is None and self.welcome and not self.closed:
                        unexpected = not isinstance(error, RefitError)
                        log.warning("%s Trying again.", error, exc_info=unexpected)
                    self.offline = to_failure(error)
                    self.lock.notify_all()
                    self.lock.wait_for(lambda: self.closed, RETRY_SECONDS)
        self._ended.set()

    def _run_pipe(self, pipe: RankEnd, greets: bool) -> bool:
        """Take the agent's messages until the line ends, or with True until it has been parked."""
        parked = False
        try:
            with self.lock:
                if self.closed:
                    return False
                if greets:
                    self._pipe = pipe
                    self._greet(
                        pb.Attach(protocol=PROTOCOL, release=release(), transport=self._transport)
                    )
            while not parked and self._take_one(pipe):
                parked = pipe.park(Task(_THREAD, partial(self._run, pipe)))
            if not parked and (self._pipe is pipe or self.closed):  # Else redial() has hung up.
                raise Unreachable("The agent has hung up.")
            return parked
        finally:
            if not parked:
                with self.lock:
                    self._pipe = None
                pipe.close()

    def _take_one(self, pipe: RankEnd) -> bool:
        """Receive a message, in a call of its own so that no variable keeps its arenas alive."""
        if (item := pipe.receive()) is None:
            return False
        message, arenas = item
        if message.HasField("refusal"):
            raise to_error(message.refusal)
        if message.HasField("welcome"):
            with self.lock:
                self.welcome, self.offline = message.welcome, None
                self.lock.notify_all()
        self._hear(message, arenas)
        return True
