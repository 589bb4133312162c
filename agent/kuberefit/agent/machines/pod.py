"""All of one agent's machines, and which connection belongs to which.

An event schedules only the machines that it concerns, and only those whose state has changed are
reported. So a rank's step costs the same however many other sets and replicas the pod has.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, filterfalse
from typing import TypeVar

from kuberefit.agent.machines import effects as do
from kuberefit.agent.machines.effects import AgentInputs
from kuberefit.agent.machines.engine_rank import EngineRankRecord
from kuberefit.agent.machines.pauses import Pauses
from kuberefit.agent.machines.replica import LocalReplica
from kuberefit.agent.machines.trainer import TrainerMachine
from kuberefit.agent.pipe import Arenas
from kuberefit.errors import Unauthorized, Unreachable
from kuberefit.net import protocol
from kuberefit.net.address import Address
from kuberefit.net.credentials import Access
from kuberefit.net.protocol import (
    DEFAULT_SET,
    copy,
    removed_up_to,
    replica_tiles,
    require,
    require_names,
    require_rank,
    to_failure,
)
from kuberefit.net.transports import CHOICES
from kuberefit.rendezvous.location import Location
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit, Failure, Policy
from kuberefit.v1.rendezvous_pb2 import AgentState, LocalReplicaState, PublisherState, View

T = TypeVar("T")
Machine = TrainerMachine | LocalReplica


@dataclass(frozen=True)
class AgentSettings:
    """Says where an agent runs, and which job it joins."""

    address: Address
    pod: str = ""
    # What group names are scoped to. Pods that make up one replica share it.
    replica: str = ""
    interface: str = ""
    location: Location = ()
    # For a scheduler that starts the engines, or the trainer, only once this pod is Ready.
    ready_when_idle: bool = False
    ready_before_weights: bool = False


class PodMachine:
    """Routes events to an agent's machines. advance() gives what to do, changes() what to say.

    `unnamed` is the group of a replica that names none. With `drives`, it may pause engines. If it
    is `embedded`, a named set's weights go with their ranks, as they would with the whole agent.
    """

    def __init__(
        self, settings: AgentSettings, unnamed: str, drives: bool, embedded: bool = False
    ) -> None:
        self.settings, self._unnamed, self._drives = settings, unnamed, drives
        self._embedded = embedded
        silent = Unreachable(f"The rendezvous at {settings.address.target} has not answered yet.")
        self.inputs = AgentInputs(to_failure(silent))
        # Both by the name of their TileSet.
        self.trainers: dict[str, TrainerMachine] = {}
        self.replicas: dict[str, LocalReplica] = {}
        self._by_set: dict[str, dict[str, Machine]] = {}
        # A connection with no machine is that of a Client.
        self._connections: dict[int, Machine | None] = {}
        self._effects: list[do.Effect] = []
        self._pauses = Pauses(self._effects, lambda name: self._schedule([self.replicas.get(name)]))
        # Those that the next advance() runs, in a fixed order, and those that wait for a time.
        self._due: dict[Machine, None] = {}
        self._alarms: dict[Machine, float] = {}
        # What each machine last had to report, and what has changed since changes().
        self._states: dict[Machine, PublisherState | LocalReplicaState | None] = {}
        self._changed: dict[str, Machine] = {}
        self._told_triggers: dict[str, int] = {}
        self._job_has_changed = True
        # Why the RefitJob cannot be read.
        self._trigger_problem = ""

    @property
    def alarm(self) -> float:
        """When advance() has to run again even if nothing happens."""
        return min(self._pauses.alarm, min(self._alarms.values(), default=math.inf))

    def state(self) -> AgentState:
        return self._state_of(self._states, self.inputs.triggers)

    def changes(self) -> AgentState | None:
        """Return the parts of the state that have changed since the last call, if any have."""
        if not (self._changed or self._job_has_changed):
            return None
        changed, triggers = self._changed.values(), self.inputs.triggers
        moved = (
            dict(triggers.items() - self._told_triggers.items()) if self._job_has_changed else {}
        )
        change = self._state_of(changed, moved)
        for machine in (each for each in changed if self._states.get(each) is None):
            if isinstance(machine, TrainerMachine):
                change.gone_publishers.append(machine.name)
            else:
                change.gone_replicas.add(weight_set=machine.weight_set, group=machine.group)
        if self._job_has_changed:
            change.gone_triggers.extend(self._told_triggers.keys() - triggers.keys())
        self._changed, self._told_triggers, self._job_has_changed = {}, triggers, False
        return change

    def advance(self, now: float) -> list[do.Effect]:
        if now >= self.alarm:
            self._schedule(machine for machine, alarm in self._alarms.items() if now >= alarm)
        self._advance_due(now)
        self._pauses.advance(self.inputs.policy, now)
        self._advance_due(now)
        effects = [self._followed(each) for each in self._effects]
        self._effects.clear()
        return effects

    # Events

    def see(self, view: View) -> None:
        """Take in a view. Its parts are copied, since each would keep all of it in memory."""
        inputs = self.inputs
        policy = copy(view.policy) if view.HasField("policy") else inputs.policy
        new_policy = policy is not inputs.policy and _rules(policy) != _rules(inputs.policy)
        if inputs.offline or new_policy or view.settling != inputs.settling:
            self._schedule(self._states)
        if policy is not inputs.policy and policy.removed:
            self._note_removals(inputs.policy, policy)
        inputs.offline, inputs.has_view, inputs.policy = None, True, policy
        inputs.settling, inputs.life, inputs.rotating = view.settling, view.life, False
        commits: defaultdict[str, list[Commit]] = defaultdict(list)
        for commit in (*view.held, *view.commits):
            commits[commit.weight_set].append(copy(commit))
        for name in _merge(inputs.commits, commits, view.sets if view.partial else None):
            self._schedule(self._machines(name))
        gone = view.gone_publishers if view.partial else None
        publishers = {name: copy(each) for name, each in view.publishers.items()}
        self._schedule(map(self.trainers.get, _merge(inputs.publishers, publishers, gone)))
        replicas = {replica_tiles(r.weight_set, r.group): copy(r) for r in view.replicas}
        left = [replica_tiles(each.weight_set, each.group) for each in view.gone_replicas]
        changed = _merge(inputs.replicas, replicas, left if view.partial else None)
        self._schedule(map(self.replicas.get, changed))

    def lose_rendezvous(self, cause: Failure, rotated: bool = False) -> None:
        if cause != self.inputs.offline:
            self._schedule(self._states)
        self.inputs.rotating |= rotated
        self.inputs.offline = cause

    def set_triggers(self, triggers: dict[str, int]) -> None:
        self._job_has_changed |= triggers != self.inputs.triggers
        self.inputs.triggers = triggers
        self._schedule(self.replicas.values() if self.inputs.offline else ())

    def set_trigger_problem(self, problem: str) -> None:
        if self._trigger_problem != (problem := problem[: protocol.MAX_NAME_LENGTH]):
            self._trigger_problem, self._job_has_changed = problem, True

    def set_rendezvous_down(self, down: bool) -> None:
        """Take the RefitJob's word on whether the operator cannot reach the rendezvous either."""
        self.inputs.rendezvous_down = down
        self._schedule(self.replicas.values() if self.inputs.offline else ())

    def set_address(self, address: Address) -> None:
        """Take a new address, and tell the ranks, which call the rendezvous too."""
        self.settings = replace(self.settings, address=address)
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
        self._schedule([self._connections[connection]])

    def leave(self, connection: int) -> None:
        if isinstance(machine := self._connections.pop(connection, None), TrainerMachine):
            machine.detach()
        elif machine:
            machine.ranks[:] = [rank for rank in machine.ranks if rank.connection != connection]
        self._schedule([machine])
        if machine and self._embedded and machine.weight_set != DEFAULT_SET:
            self._drop_deserted(machine)

    def close(self) -> None:
        """Let go of every machine, since those keep arenas alive."""
        for machine in list(self._states):
            self._drop(machine)
        self._connections.clear()
        self._effects.clear()

    # Its machines

    def _advance_due(self, now: float) -> None:
        due, self._due = self._due, {}
        for machine in due:
            machine.advance(self.inputs, now)
            self._note(machine)

    def _note_removals(self, old: Policy, new: Policy) -> None:
        def is_new(name: str) -> bool:
            return removed_up_to(new, name) != removed_up_to(old, name)

        for name in filter(is_new, self._by_set):
            self._schedule(self._machines(name))
        for host in self._machines(DEFAULT_SET):
            if isinstance(host, LocalReplica) and host.first_companions:
                host.first_companions = list(filterfalse(is_new, host.first_companions))

    def _drop_deserted(self, left: Machine) -> None:
        """Let go of a set's machines that have no rank, unless that rank is about to come back."""
        if isinstance(left, TrainerMachine) and left.redials:
            return
        for machine in self._machines(left.weight_set):
            if machine.deserted:
                self._drop(machine)

    def _machines(self, weight_set: str) -> list[Machine]:
        return list(self._by_set.get(weight_set, {}).values())

    def _state_of(self, machines: Iterable[Machine], triggers: dict[str, int]) -> AgentState:
        states = list(map(self._states.get, machines))
        return AgentState(
            triggers=triggers,
            trigger_problem=self._trigger_problem,
            publishers=[each for each in states if isinstance(each, PublisherState)],
            replicas=[each for each in states if isinstance(each, LocalReplicaState)],
        )

    def _schedule(self, machines: Iterable[Machine | None]) -> None:
        self._due.update((each, None) for each in machines if each and each in self._states)

    def _note(self, machine: Machine) -> None:
        """Take down what a machine has to report after its step, and when its next is due."""
        self._alarms.pop(machine, None)
        if (alarm := machine.alarm) < math.inf:
            self._alarms[machine] = alarm
        if (state := machine.report()) != self._states[machine]:
            self._states[machine] = state
            self._changed[machine.name] = machine
        if machine.dismissed and not self._is_worth_keeping(machine):
            self._drop(machine)

    def _is_worth_keeping(self, machine: Machine) -> bool:
        """Tell whether a dismissed machine still has ranks, or versions to roll back to."""
        if isinstance(machine, LocalReplica):
            return bool(machine.ranks)
        own, commits = machine.identity, self.inputs.commits.get(machine.weight_set, ())
        others = (m for m in self._machines(own.weight_set) if m is not machine)
        followed = any(isinstance(m, TrainerMachine) and m.follows(own) for m in others)
        return not own.detached or (not followed and any(c.run_id == own.run_id for c in commits))

    def _followed(self, effect: do.Effect) -> do.Effect:
        """Have the news of a job schedule the machine that started it."""
        if not isinstance(effect, do.Start):
            return effect
        machine = self.trainers.get(effect.job.owner) or self.replicas.get(effect.job.owner)

        def pass_on(event: Callable[..., None], *arguments: object) -> None:
            event(*arguments)
            self._schedule([machine])

        calls = partial(pass_on, effect.on_end), partial(pass_on, effect.on_progress)
        return do.Start(effect.job, *calls)

    def _add(self, machine: Machine) -> None:
        self._by_set.setdefault(machine.weight_set, {})[machine.name] = machine
        self._states[machine] = None

    def _drop(self, machine: Machine) -> None:
        machine.close()
        del (self.trainers if isinstance(machine, TrainerMachine) else self.replicas)[machine.name]
        del self._by_set[machine.weight_set][machine.name]
        if not self._by_set[machine.weight_set]:
            del self._by_set[machine.weight_set]
        del self._states[machine]
        self._alarms.pop(machine, None)
        self._due.pop(machine, None)
        self._changed[machine.name] = machine

    # Admitting ranks

    def _admit(self, connection: int, attach: pb.Attach) -> None:
        if attach.protocol != protocol.PROTOCOL:
            raise Unauthorized(
                protocol.mismatch("the sidecar", "the workload", attach.release, attach.protocol)
            )
        limit = protocol.MAX_RANKS_PER_AGENT
        require(len(self._connections) < limit, f"an agent has over {limit} ranks")
        require(attach.transport in CHOICES, "its transport is unknown")
        machine: Machine | None = None
        if attach.HasField("publisher"):
            machine = self._admit_publisher(connection, attach)
        elif attach.HasField("receiver"):
            machine = self._admit_receiver(connection, attach)
        self._connections[connection] = machine
        self._effects.append(do.Tell(connection, self._welcome()))

    def _admit_publisher(self, connection: int, attach: pb.Attach) -> TrainerMachine:
        if self.settings.address.access < Access.PUBLISH:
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
        for machine in self._machines(new.weight_set):
            if isinstance(machine, TrainerMachine) and machine.identity.detached:
                old = machine.identity
                # A push reads its own files, and may yet be refused.
                if not new.trial and (old.rank == new.rank or old.run_id not in ("", new.run_id)):
                    self._drop(machine)
        if earlier := self.trainers.get(new.instance):
            self._drop(earlier)
        self._require_room()
        trainer = self.trainers[new.instance] = TrainerMachine(connection, attach, self._effects)
        self._add(trainer)
        return trainer

    def _admit_receiver(self, connection: int, attach: pb.Attach) -> LocalReplica:
        receiver, weight_set = attach.receiver, attach.receiver.weight_set
        require_rank(receiver.state.rank, receiver.state.world_size)
        group = self._group(weight_set, receiver.group)
        require_names(receiver.state.instance, group, receiver.control, weight_set)
        name = replica_tiles(weight_set, group)
        self._require_room()
        if name not in self.replicas:
            # A new replica needs the room of one whose engine has gone.
            for old in self._machines(weight_set):
                if isinstance(old, LocalReplica) and not old.ranks:
                    self._drop(old)
            pauses = self._pauses if self._drives else None
            self.replicas[name] = LocalReplica(
                weight_set, group, attach.transport, pauses, self._effects
            )
            self._add(self.replicas[name])
        replica = self.replicas[name]
        if replica.leaving or (replica.removed and not replica.ranks):
            raise Unreachable(f"The last ranks of the weight set {weight_set} are still leaving.")
        replica.said_goodbye = False
        replica.ranks.append(EngineRankRecord(connection, receiver.state, receiver.control))
        return replica

    def _require_room(self) -> None:
        """Count as the rendezvous does, for which a trainer rank that has left is still one."""
        limit = protocol.MAX_RANKS_PER_AGENT
        ranks = len(self.trainers) + sum(len(each.ranks) for each in self.replicas.values())
        if ranks >= limit:
            spent = next((each for each in self.trainers.values() if each.spent), None)
            require(spent, f"an agent has over {limit} ranks, with those whose snapshots it keeps")
            assert spent is not None
            self._drop(spent)

    def _group(self, weight_set: str, name: str) -> str:
        if name:
            scope = self.settings.replica or self.settings.pod
            return f"{scope}/{name}" if scope else name
        # The first free number, so that an engine that restarts finds its own staging again.
        taken = {r.group for r in self.replicas.values() if r.ranks and r.weight_set == weight_set}
        names = (f"{self._unnamed}#{number}" if number else self._unnamed for number in count())
        return next(name for name in names if name not in taken)

    def _welcome(self) -> pb.ToRank:
        address, interface = self.settings.address, self.settings.interface
        return pb.ToRank(welcome=pb.Welcome(rendezvous=address.reveal(), interface=interface))


def _merge(known: dict[str, T], news: Mapping[str, T], gone: Iterable[str] | None) -> list[str]:
    """Take in a view's parts, and name those that differ. With no `gone`, the view is whole."""
    dropped = [name for name in (known if gone is None else gone) if name not in news]
    changed = [name for name in sorted(news) if news[name] != known.get(name)]
    for name in dropped:
        known.pop(name, None)
    known.update(news)
    return changed + dropped


def _rules(policy: Policy) -> Policy:
    """Leave out the targets and the removals, which change often and concern single sets."""
    rules = copy(policy)
    rules.ClearField("target_revision")
    rules.ClearField("target_revisions")
    rules.ClearField("removed")
    return rules
