"""The Agent: the same class whether it is a sidecar or lives in a rank's process."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from kuberefit.errors import RefitError, Unauthorized
from kuberefit.runtime.holder import Holder
from kuberefit.runtime.hub import Hub
from kuberefit.runtime.pipes import AgentEnd
from kuberefit.runtime.seat import Seat
from kuberefit.runtime.stage import MakeDriver, Stage
from kuberefit.transport.switch import CHOICES
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.rendezvous_pb2 import AgentState
from kuberefit.wire import protocol
from kuberefit.wire.address import Address
from kuberefit.wire.protocol import require, require_names, require_rank, to_failure

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Place:
    """Where an agent runs."""

    address: Address
    pod: str = ""
    # What group names are scoped to. Pods that make up one replica share it.
    replica: str = ""
    interface: str = ""


@dataclass(frozen=True)
class Visit:
    hear: Callable[[pb.ToAgent, object], None]
    leave: Callable[[], None]


class Agent:
    def __init__(
        self,
        place: Place,
        *,
        trigger: int | None = None,
        folder: Path | None = None,
        make_driver: MakeDriver | None = None,
    ) -> None:
        self._place, self._trigger, self._make_driver = place, trigger, make_driver
        self.hub = Hub(place.address, place.pod, place.interface, folder, self._state, self._react)
        self._holders: dict[str, Holder] = {}
        self._stages: dict[str, Stage] = {}
        self._pipes: set[AgentEnd] = set()
        # Agents that are embedded in this sidecar's pod.
        self._guests: dict[AgentEnd, pb.Readiness] = {}
        self.on_change: Callable[[], None] = lambda: None
        self.hub.metrics.connected.set_function(lambda: self.hub.uplink.offline is None)
        self.hub.uplink.start()

    def set_trigger(self, revision: int) -> None:
        with self.hub.lock:
            self._trigger = revision
            for pipe in self._pipes:
                pipe.send(self._welcome())
            self.hub.changed()

    def attend(self, pipe: AgentEnd) -> None:
        """Serve one rank, on a thread of its own."""
        threading.Thread(
            target=self._attend, args=(pipe,), name="kuberefit-rank", daemon=True
        ).start()

    def problem(self, role: str) -> str:
        """Why the pod should take no traffic, or "" if it should."""
        with self.hub.lock:
            policy = self.hub.policy
            if role == "trainer" or policy.no_readiness_gate:
                return ""
            if self.hub.uplink.view is None:
                return "the rendezvous has not answered yet"
            if policy.serve_initial_weights and not (self._trigger or self.hub.view.commits):
                return ""
            problems = [stage.problem(self._trigger) for stage in self._stages.values()]
            problems += [guest.problem for guest in self._guests.values() if not guest.trainer]
            trainer = self._holders or any(guest.trainer for guest in self._guests.values())
            if not problems and not (trainer and role == "auto"):
                return "no engine has registered"
            return next(filter(None, problems), "")

    def asleep(self) -> str:
        """Asks the engines, so it is slow."""
        with self.hub.lock:
            drivers = {name: stage.driver for name, stage in self._stages.items() if stage.driver}
        idle = [name for name, d in drivers.items() if not d.state.busy and not d.awake()]
        return f"the engine of {idle[0]} is asleep or does not answer" if idle else ""

    def close(self) -> None:
        with self.hub.lock:
            parts: list[Holder | Stage] = [*self._holders.values(), *self._stages.values()]
            pipes = list(self._pipes)
            for part in parts:
                part.close()
            self.hub.changed()
        self.hub.uplink.close()
        for pipe in pipes:
            pipe.close()
        for part in parts:
            part.join()
        self.hub.switch.close()
        with self.hub.lock:
            self._holders.clear()
            self._stages.clear()

    def _attend(self, pipe: AgentEnd) -> None:
        hub, visit = self.hub, None
        try:
            while (item := pipe.receive()) is not None:
                with hub.lock:
                    if visit is None:
                        visit = self._admit(pipe, item[0].attach)
                    else:
                        visit.hear(*item)
                    self._react()
                del item
        except RefitError as error:
            log.warning("Refused a rank: %s", error)
            pipe.send(pb.ToRank(refusal=to_failure(error)))
        finally:
            with hub.lock:
                self._pipes.discard(pipe)
                if visit:
                    visit.leave()
                self._react()
            pipe.close()

    def _admit(self, pipe: AgentEnd, attach: pb.Attach) -> Visit:
        if attach.protocol not in protocol.ACCEPTED_PROTOCOLS:
            raise Unauthorized(
                f"The agent speaks protocol {protocol.PROTOCOL} and the rank {attach.protocol}. "
                "Use neighbouring releases of kuberefit in the sidecar and the workload."
            )
        limit = protocol.MAX_RANKS_PER_AGENT
        require(len(self._pipes) < limit, f"an agent has over {limit} ranks")
        require(attach.transport in CHOICES, "its transport is unknown")
        if attach.HasField("publisher"):
            visit = self._admit_publisher(pipe, attach)
        elif attach.HasField("receiver"):
            visit = self._admit_receiver(pipe, attach)
        else:
            visit = self._admit_guest(pipe)
        self._pipes.add(pipe)
        pipe.send(self._welcome())
        return visit

    def _admit_publisher(self, pipe: AgentEnd, attach: pb.Attach) -> Visit:
        new = attach.publisher.identity
        require_rank(new.rank, new.world_size)
        require_names(new.instance, new.run, new.run_id)
        # A new run's snapshots need the room that those of the last one take.
        for name, holder in list(self._holders.items()):
            old = holder.identity
            replaced = old.rank == new.rank or (old.run_id and old.run_id != new.run_id)
            if name == new.instance or (old.detached and replaced):
                self._holders.pop(name).close()
        holder = self._holders[new.instance] = Holder(self.hub, pipe, attach)
        return Visit(holder.hear, holder.detach)

    def _admit_receiver(self, pipe: AgentEnd, attach: pb.Attach) -> Visit:
        receiver = attach.receiver
        require_rank(receiver.state.rank, receiver.state.world_size)
        group = self._group(receiver.group)
        require_names(receiver.state.instance, group, receiver.control)
        if group not in self._stages:
            for name in [name for name, stage in self._stages.items() if not stage.seats]:
                self._stages.pop(name).close()
            self._stages[group] = Stage(self.hub, group, attach.transport, self._make_driver)
        stage, seat = self._stages[group], Seat(pipe, receiver.state, receiver.control)
        stage.seats.append(seat)
        return Visit(lambda message, _: stage.hear(seat, message), lambda: stage.seats.remove(seat))

    def _admit_guest(self, pipe: AgentEnd) -> Visit:
        def hear(message: pb.ToAgent, attachment: object) -> None:
            self._guests[pipe] = message.readiness

        def leave() -> None:
            self._guests.pop(pipe, None)

        return Visit(hear, leave)

    def _group(self, name: str) -> str:
        place = self._place
        if name:
            scope = place.replica or place.pod
            return f"{scope}/{name}" if scope else name
        # The first free number, so that an engine that restarts finds its own stage again.
        embedded = self.hub.folder is None
        scope = "/".join(
            filter(None, [place.pod, self.hub.id if embedded or not place.pod else ""])
        )
        names = (f"{scope}#{number}" if number else scope for number in count())
        return next(n for n in names if n not in self._stages or not self._stages[n].seats)

    def _welcome(self) -> pb.ToRank:
        place = self._place
        welcome = pb.Welcome(rendezvous=place.address.reveal(), trigger=self._trigger)
        welcome.pod, welcome.replica, welcome.interface = place.pod, place.replica, place.interface
        return pb.ToRank(welcome=welcome)

    def _state(self) -> AgentState:
        return AgentState(
            trigger=self._trigger,
            endpoint=self.hub.endpoint.id if self.hub.endpoint else "",
            publishers=[holder.state() for holder in self._holders.values()],
            stages=[stage.state() for stage in self._stages.values() if stage.seats],
        )

    def _react(self) -> None:
        for holder in self._holders.values():
            holder.react()
        for stage in self._stages.values():
            stage.react()
        self.on_change()
        self.hub.changed()
