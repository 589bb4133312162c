"""All of one agent's machines, which connection belongs to which, and whether the pod is ready."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import count

from kuberefit.agent.machines import effects as do
from kuberefit.agent.machines.effects import AgentInputs
from kuberefit.agent.machines.engine_rank import EngineRankRecord
from kuberefit.agent.machines.replica import LocalReplica
from kuberefit.agent.machines.trainer import TrainerMachine
from kuberefit.agent.pipe import Arenas
from kuberefit.errors import Unauthorized, Unreachable
from kuberefit.net import protocol
from kuberefit.net.address import Address
from kuberefit.net.credentials import Access
from kuberefit.net.protocol import (
    DEFAULT_SET,
    key,
    replica_tiles,
    require,
    require_names,
    require_rank,
    to_failure,
)
from kuberefit.net.transports.selector import CHOICES
from kuberefit.rendezvous.location import Location
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Failure
from kuberefit.v1.rendezvous_pb2 import AgentState, View


@dataclass(frozen=True)
class AgentSettings:
    """Says where an agent runs, and which job it joins."""

    address: Address
    pod: str = ""
    # What group names are scoped to. Pods that make up one replica share it.
    replica: str = ""
    interface: str = ""
    location: Location = ()


class PodMachine:
    """Routes events to an agent's machines. advance() gives what to do, state() what to report.

    `unnamed` is the group of a replica that names none. With `drives`, it may pause engines.
    """

    def __init__(self, settings: AgentSettings, unnamed: str, drives: bool) -> None:
        self._settings, self._unnamed, self._drives = settings, unnamed, drives
        silent = Unreachable(f"The rendezvous at {settings.address.target} has not answered yet.")
        self.inputs = AgentInputs(to_failure(silent))
        # Both by the name of their TileSet.
        self.trainers: dict[str, TrainerMachine] = {}
        self.replicas: dict[str, LocalReplica] = {}
        # A connection with no machine is that of a Client.
        self._connections: dict[int, TrainerMachine | LocalReplica | None] = {}
        self._effects: list[do.Effect] = []
        # Why the RefitJob cannot be read.
        self._trigger_problem = ""

    @property
    def alarm(self) -> float:
        """When advance() has to run again even if nothing happens."""
        return min((machine.alarm for machine in self._machines()), default=math.inf)

    def state(self) -> AgentState:
        return AgentState(
            triggers=self.inputs.triggers,
            trigger_problem=self._trigger_problem,
            publishers=[trainer.state() for trainer in self.trainers.values()],
            replicas=[replica.state for replica in self.replicas.values() if replica.ranks],
        )

    def advance(self, now: float) -> list[do.Effect]:
        for machine in self._machines():
            machine.advance(self.inputs, now)
        effects = self._effects.copy()
        self._effects.clear()
        return effects

    # Events

    def see(self, view: View) -> None:
        if not view.HasField("policy"):
            view.policy.CopyFrom(self.inputs.policy)
        self.inputs = replace(self.inputs, view=view, has_view=True, offline=None)

    def lose_rendezvous(self, cause: Failure) -> None:
        self.inputs = replace(self.inputs, offline=cause)

    def set_triggers(self, triggers: dict[str, int]) -> None:
        self.inputs = replace(self.inputs, triggers=triggers)

    def set_trigger_problem(self, problem: str) -> None:
        self._trigger_problem = problem[: protocol.MAX_NAME_LENGTH]

    def set_address(self, address: Address) -> None:
        """Take a new address, and tell the ranks, which call the rendezvous too."""
        self._settings = replace(self._settings, address=address)
        self._effects += (do.Tell(each, self._welcome()) for each in self._connections)

    def hear(self, connection: int, message: pb.ToAgent, arenas: Arenas) -> None:
        """Take a rank's message. Raise a RefitError if the rank is to be refused."""
        if connection not in self._connections:
            self._admit(connection, message.attach)
        elif isinstance(machine := self._connections[connection], TrainerMachine):
            machine.hear(message, arenas, self.inputs)
        elif machine:
            rank = next(rank for rank in machine.ranks if rank.connection == connection)
            machine.hear(rank, message, self.inputs)

    def leave(self, connection: int) -> None:
        if isinstance(machine := self._connections.pop(connection, None), TrainerMachine):
            machine.detach()
        elif machine:
            machine.ranks[:] = [rank for rank in machine.ranks if rank.connection != connection]

    def _machines(self) -> list[TrainerMachine | LocalReplica]:
        return [*self.trainers.values(), *self.replicas.values()]

    def _admit(self, connection: int, attach: pb.Attach) -> None:
        if attach.protocol != protocol.PROTOCOL:
            raise Unauthorized(
                protocol.mismatch("the sidecar", "the workload", attach.release, attach.protocol)
            )
        limit = protocol.MAX_RANKS_PER_AGENT
        require(len(self._connections) < limit, f"an agent has over {limit} ranks")
        require(attach.transport in CHOICES, "its transport is unknown")
        machine: TrainerMachine | LocalReplica | None = None
        if attach.HasField("publisher"):
            machine = self._admit_publisher(connection, attach)
        elif attach.HasField("receiver"):
            machine = self._admit_receiver(connection, attach)
        self._connections[connection] = machine
        self._effects.append(do.Tell(connection, self._welcome()))

    def _admit_publisher(self, connection: int, attach: pb.Attach) -> TrainerMachine:
        if self._settings.address.access < Access.PUBLISH:
            raise Unauthorized(
                "This pod or address may only read weights, and cannot publish. In a RefitJob, "
                "give the pod labels that spec.trainer.selector matches. Elsewhere, use the "
                "address to publish, and an agent whose --role is not inference."
            )
        new = attach.publisher
        require_rank(new.rank, new.world_size)
        require_names(new.instance, new.run, new.run_id, new.weight_set)
        require(new.instance.isalnum(), "its instance is not a plain word")
        # A new run's snapshots need the room that those of the last one take.
        for name, trainer in list(self.trainers.items()):
            old = trainer.identity
            replaced = old.rank == new.rank or (old.run_id and old.run_id != new.run_id)
            gone = old.detached and old.weight_set == new.weight_set and replaced
            if gone or name == new.instance:
                self.trainers.pop(name).close()
        self.trainers[new.instance] = TrainerMachine(connection, attach, self._effects)
        return self.trainers[new.instance]

    def _admit_receiver(self, connection: int, attach: pb.Attach) -> LocalReplica:
        receiver, weight_set = attach.receiver, attach.receiver.weight_set
        require_rank(receiver.state.rank, receiver.state.world_size)
        group = self._group(weight_set, receiver.group)
        require_names(receiver.state.instance, group, receiver.control, weight_set)
        name = replica_tiles(weight_set, group)
        if name not in self.replicas:
            # A new replica needs the room of one whose engine has gone.
            for old in list(self.replicas.values()):
                if not old.ranks and old.weight_set == weight_set:
                    self.replicas.pop(old.name).close()
            self.replicas[name] = LocalReplica(
                weight_set, group, attach.transport, self._drives, self._effects
            )
        replica = self.replicas[name]
        replica.ranks.append(EngineRankRecord(connection, receiver.state, receiver.control))
        return replica

    def _group(self, weight_set: str, name: str) -> str:
        if name:
            scope = self._settings.replica or self._settings.pod
            return f"{scope}/{name}" if scope else name
        # The first free number, so that an engine that restarts finds its own staging again.
        taken = {r.group for r in self.replicas.values() if r.ranks and r.weight_set == weight_set}
        names = (f"{self._unnamed}#{number}" if number else self._unnamed for number in count())
        return next(name for name in names if name not in taken)

    def _welcome(self) -> pb.ToRank:
        address, interface = self._settings.address, self._settings.interface
        return pb.ToRank(welcome=pb.Welcome(rendezvous=address.reveal(), interface=interface))


def why_not_ready(pod: PodMachine, role: str, asleep: Collection[str] = ()) -> str:
    """Say why the pod is not ready, if so. `asleep` has the groups whose engines do not serve."""
    inputs = pod.inputs
    if role == "trainer" or inputs.policy.no_readiness_gate:
        return ""
    if not inputs.has_view:
        return "the rendezvous has not answered yet"
    if not pod.replicas and not (pod.trainers and role == "auto"):
        early = inputs.policy.serve_initial_weights and not _published(DEFAULT_SET, inputs)
        return "" if early else "no engine has registered"
    problems = []
    for replica in pod.replicas.values():
        if _needs_a_version(replica, pod) and (problem := _of_replica(replica, inputs)):
            named = f" (weight set {replica.weight_set})" if replica.weight_set else ""
            problems.append(problem + named)
        problems += _missing_companions(replica, pod)
    problems += [f"the engine of {group} is asleep or does not answer" for group in asleep]
    return next(iter(problems), "")


def _published(weight_set: str, inputs: AgentInputs) -> bool:
    committed = any(commit.weight_set == weight_set for commit in inputs.view.commits)
    return committed or bool(inputs.triggers.get(weight_set))


def _needs_a_version(replica: LocalReplica, pod: PodMachine) -> bool:
    if replica.companion:
        # An adapter that comes later, or that the engine refuses, takes no pod out of service.
        failed = any(rank.state.failure.reason for rank in replica.ranks)
        return replica.has_held or failed or bool(replica.driver and replica.driver.stopped)
    if _published(replica.weight_set, pod.inputs):
        return True
    # In a job that trains only adapters, the base is the checkpoint that the engine started on.
    companions = (r for r in pod.replicas.values() if r.companion and r.group == replica.group)
    on_its_checkpoint = all(rank.state.initial_weights for rank in replica.ranks)
    adapted = on_its_checkpoint and any(companion.has_held for companion in companions)
    return not (adapted or pod.inputs.policy.serve_initial_weights)


def _missing_companions(replica: LocalReplica, pod: PodMachine) -> list[str]:
    """List the job's adapters and draft that a new engine lacks, unless it cannot take them."""
    missing = []
    for name in replica.first_companions or ():
        companion = pod.replicas.get(replica_tiles(name, replica.group))
        if not (companion and (companion.has_held or companion.stager.failure.reason)):
            missing.append(f"{replica.group} holds no version of the weight set {name}")
    return missing


def _of_replica(replica: LocalReplica, inputs: AgentInputs) -> str:
    policy, group = inputs.policy, replica.group
    if not replica.ranks:
        return f"the engine of {group} has gone"
    for state in (rank.state for rank in replica.ranks):
        if not key(state.holds):
            return state.failure.message or f"rank {state.rank} of {group} holds no version"
        # The rendezvous judges this too, but it may be away.
        lag = inputs.triggers.get(replica.weight_set, 0) - state.holds.revision
        if inputs.offline and policy.HasField("max_version_lag") and lag > policy.max_version_lag:
            return f"{group} is {lag} revisions behind"
    if replica.driver and replica.driver.failure and replica.driver.stopped:
        return replica.driver.failure.message
    if not replica.judged_ready:
        return f"{group} waits for {replica.view.waiting_for or 'the rendezvous'}"
    return ""
