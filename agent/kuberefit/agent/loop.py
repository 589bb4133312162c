"""The agent's event loop, which is the same in a sidecar and inside a rank's process.

The pod's machines are not thread-safe. Other threads reach them only through `_post` and `_ask`,
and nothing on the loop may block, since every rank and probe of the pod waits behind it.
"""

from __future__ import annotations

import itertools
import logging
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TypeVar

from kuberefit.agent.idling import Task
from kuberefit.agent.jobs import JobRunner, MakeDriver, Resources
from kuberefit.agent.machines import effects as do
from kuberefit.agent.machines.driver import DriverPhase
from kuberefit.agent.machines.pod import AgentSettings, PodMachine
from kuberefit.agent.machines.readiness import why_not_ready
from kuberefit.agent.metrics import DropGauge, Measure, Metrics
from kuberefit.agent.pipe import AgentEnd, Arenas, may_park
from kuberefit.errors import RefitError
from kuberefit.net.address import Address, facing
from kuberefit.net.mover import Mover
from kuberefit.net.protocol import DEFAULT_SET, to_failure
from kuberefit.net.timing import SilenceTimer
from kuberefit.rendezvous import location
from kuberefit.rendezvous.client import RendezvousClient, RendezvousSession
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Failure
from kuberefit.v1.rendezvous_pb2 import AgentState, Hello, View

log = logging.getLogger(__name__)

T = TypeVar("T")

# The loop does nothing slow, so one that takes this long to answer is stuck.
ANSWER_SECONDS = 10.0


class Agent:
    """Feeds events to the pod's machines on one thread, and carries out their effects.

    All other threads only put events in its inbox. `folder` is where a sidecar makes the arenas
    that ranks map, and None for an embedded agent.
    """

    def __init__(
        self,
        settings: AgentSettings,
        *,
        triggers: dict[str, int] | None = None,
        folder: Path | None = None,
        make_driver: MakeDriver | None = None,
    ) -> None:
        self.id = secrets.token_hex(6)
        unnamed = (
            settings.pod if folder and settings.pod else f"{settings.pod}/{self.id}".lstrip("/")
        )
        self._pod = pod = PodMachine(settings, unnamed, make_driver is not None, folder is None)
        pod.set_triggers(triggers or {})
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._pipes: dict[int, AgentEnd] = {}
        self._connections = itertools.count(1)
        # Why the loop has ended, once it has.
        self._ended = ""

        self.metrics = Metrics()
        self.metrics.connected.set_function(lambda: self.joined)
        host = facing(settings.address)
        self.mover = Mover(self.id, interface=settings.interface, host=host, folder=folder)
        self.address = settings.address
        self.client = client = RendezvousClient(lambda: self.address, self.id)
        hello = Hello(agent=self.id, pod=settings.pod, contact=self.mover.contact)
        hello.location.CopyFrom(location.encode(settings.location))
        self.jobs = JobRunner(Resources(self.mover, client, self.metrics, make_driver))
        self._session = RendezvousSession(
            client,
            hello,
            lambda view: self._post(partial(self._see, view)),
            self._lose_rendezvous,
        )
        self._thread = threading.Thread(target=self._run, name="kuberefit-agent", daemon=True)
        self._thread.start()
        self._session.thread.start()

    def set_triggers(self, triggers: dict[str, int]) -> None:
        self._post(partial(self._pod.set_triggers, triggers))

    def set_trigger_problem(self, problem: str) -> None:
        self._post(partial(self._pod.set_trigger_problem, problem))

    def set_rendezvous_down(self, down: bool) -> None:
        self._post(partial(self._pod.set_rendezvous_down, down))

    def set_address(self, address: Address) -> None:
        """Switch to the rendezvous's new credentials."""
        self.address = address
        self._post(partial(self._pod.set_address, address))

    def state(self) -> AgentState:
        """Return what it tells the rendezvous."""
        return self._ask(self._pod.state)

    def registering(self) -> bool:
        """Whether a trainer has offered a snapshot that state() does not list yet."""
        return self._ask(lambda: any(each.registering for each in self._pod.trainers.values()))

    def view(self) -> View:
        """Return what the rendezvous has last told it."""
        return self._ask(lambda: self._pod.inputs.view)

    @property
    def joined(self) -> bool:
        """Whether its session with the rendezvous is open."""
        return self._pod.inputs.offline is None

    @property
    def expected_triggers(self) -> dict[str, int]:
        """The targets that the operator has told the rendezvous, or 0."""
        policy = self._pod.inputs.policy
        return {DEFAULT_SET: policy.target_revision, **policy.target_revisions}

    def attend(self, pipe: AgentEnd) -> None:
        """Serve the rank at the other end."""
        self._listener(next(self._connections), pipe).start()

    def why_unhealthy(self) -> str:
        """Say which of its threads has died, if any has. Only a restart mends that."""
        if self._ended:
            return self._ended
        if not self._session.thread.is_alive():
            return "The agent's session with the rendezvous has crashed."
        return "" if self.mover.listening else "The agent no longer listens for its peers."

    def why_not_ready(self, role: str) -> str:
        """Say why the pod should take no traffic, if so. It asks the engines, so it is slow."""

        def driven() -> dict[tuple[str, str], str]:
            return {
                replica.driver.engine: replica.group
                for replica in self._pod.replicas.values()
                if replica.driver and replica.driver.phase is not DriverPhase.INSTALLING
                if not self._pod.inputs.policy.no_readiness_gate
            }

        try:
            engines = self._ask(driven).items()
            asleep = [group for engine, group in engines if not self.jobs.awake(engine)]
            return self._ask(lambda: why_not_ready(self._pod, role, asleep))
        except Exception as error:  # An engine can answer with anything.
            return to_failure(error).message

    def close(self) -> None:
        self._end("The agent has been closed.")
        self._thread.join(ANSWER_SECONDS)
        self._session.close()
        for pipe in list(self._pipes.values()):
            pipe.close()
        self.jobs.close()
        self.mover.close()
        # The machines and the events that nobody will take keep arenas alive.
        self._pod.close()
        self._inbox = SimpleQueue()

    # On any thread

    def _post(self, event: Callable[[], object]) -> None:
        if not self._ended:
            self._inbox.put(event)

    def _ask(self, question: Callable[[], T]) -> T:
        if problem := self.why_unhealthy():
            raise RefitError(problem)
        answer: Future[T] = Future()
        self._post(lambda: answer.set_result(question()))
        silence = SilenceTimer()
        while not wait([answer], 1).done:
            if problem := self.why_unhealthy():
                raise RefitError(problem)
            if silence.waited() > ANSWER_SECONDS:
                raise RefitError("The agent's loop does not answer.")
        return answer.result()

    def _lose_rendezvous(self, cause: Failure) -> None:
        self._post(partial(self._pod.lose_rendezvous, cause, self._session.has_other_credentials))

    def _end(self, cause: str) -> None:
        self._ended = self._ended or cause
        self._inbox.put(lambda: None)

    def _listener(self, connection: int, pipe: AgentEnd) -> Task:
        return Task("kuberefit-rank", partial(self._listen, connection, pipe))

    def _listen(self, connection: int, pipe: AgentEnd) -> None:
        self._pipes[connection], parked = pipe, False
        try:
            while not parked and self._pass_on(connection, pipe):
                parked = pipe.park(self._listener(connection, pipe))
        except RefitError as error:
            if not self._ended:
                log.warning("Refused a rank: %s", error)
            pipe.send(pb.ToRank(refusal=to_failure(error)))
        finally:
            if not parked:
                del self._pipes[connection]
                self._post(partial(self._pod.leave, connection))
                pipe.close()

    def _pass_on(self, connection: int, pipe: AgentEnd) -> bool:
        """Pass on one message and wait for the loop, so that a refused rank is heard no further."""
        if (item := pipe.receive()) is None:
            return False
        pipe.parks |= may_park(item[0].attach)
        if refusal := self._ask(partial(self._hear, connection, *item)):
            raise refusal
        return True

    # On the loop's thread

    def _see(self, view: View) -> None:
        self._pod.see(view)
        self.mover.encrypt = not self._pod.inputs.policy.no_encrypt

    def _hear(self, connection: int, message: pb.ToAgent, arenas: Arenas) -> RefitError | None:
        try:
            self._pod.hear(connection, message, arenas)
        except RefitError as error:
            return error
        return None

    def _run(self) -> None:
        try:
            while not self._ended:
                self._take_events()
                self._step()
        except BaseException as error:
            log.exception("The agent has crashed")
            self._end(f"The agent has crashed. {type(error).__name__}: {error}")
            for pipe in list(self._pipes.values()):
                pipe.send(pb.ToRank(refusal=to_failure(RefitError(self._ended))))

    def _take_events(self) -> None:
        """Wait for an event, or for a machine's alarm, and take all that have come."""
        delay = min(max(self._pod.alarm - time.monotonic(), 0), threading.TIMEOUT_MAX)
        with suppress(Empty):
            self._inbox.get(timeout=delay)()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _step(self) -> None:
        for effect in self._pod.advance(time.monotonic()):
            self._carry_out(effect)
        if change := self._pod.changes():
            self._session.update(change, self.mover.cache.named_by(change))

    def _carry_out(self, effect: do.Effect) -> None:
        match effect:
            case do.Tell():
                if pipe := self._pipes.get(effect.connection):
                    pipe.send(effect.message, effect.arenas)
            case Measure():
                self.metrics.record(effect)
            case DropGauge():
                self.metrics.drop(effect)
            case do.Start(job, on_end, on_progress):
                self.jobs.start(
                    job,
                    lambda outcome: self._post(lambda: on_end(outcome, time.monotonic())),
                    lambda nbytes: self._post(partial(on_progress, nbytes)),
                )
            case do.Cancel():
                self.jobs.cancel(effect.job)
            case do.Reroute():
                self.jobs.reroute(effect.job, effect.route)
