"""One agent's share of one replica: its ranks, and what it tells them and the rendezvous."""

import logging
import math

from kuberefit.agent import jobs
from kuberefit.agent.machines import effects as do
from kuberefit.agent.machines.driver import DriverMachine, DriverPhase
from kuberefit.agent.machines.effects import AgentInputs
from kuberefit.agent.machines.engine_rank import EngineRankRecord
from kuberefit.agent.machines.pauses import Pauses
from kuberefit.agent.machines.stager import Stager
from kuberefit.agent.machines.trial import Trial
from kuberefit.agent.metrics import DropGauge, Measure
from kuberefit.net.protocol import (
    DEFAULT_SET,
    Key,
    agents_install,
    follows_the_job,
    is_held,
    key,
    removed_up_to,
    replica_tiles,
    require,
    target_of,
)
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Policy
from kuberefit.v1.rendezvous_pb2 import LocalReplicaState, LocalReplicaView, RankState

log = logging.getLogger(__name__)

# Ranks take each step one after another. The rendezvous is told once, when the last has taken it,
# or after this long. Its work for a version would otherwise grow with the ranks, not the pods.
HOLD_SECONDS = 0.25
# Enough to rejoin after a restart, or for the operator to report an outage.
CUT_OFF_SECONDS = 4.0
# New credentials lock all pods out at once, and a kubelet can take two minutes to bring them.
ROTATION_SECONDS = 180.0


class LocalReplica:
    """Joins a pod's ranks of one replica to their staging and their driver.

    It outlives its ranks, so that a restarted engine finds its weights here. With `pauses`, it
    pauses and resumes the engine itself wherever the policy says so.
    """

    def __init__(
        self,
        weight_set: str,
        group: str,
        transport: str,
        pauses: Pauses | None,
        effects: list[do.Effect],
    ) -> None:
        self.weight_set, self.group, self.name = weight_set, group, replica_tiles(weight_set, group)
        self._transport, self._pauses, self._effects = transport, pauses, effects
        self.ranks: list[EngineRankRecord] = []
        self.stager = Stager(weight_set, group, transport, self.ranks, effects)
        self.driver: DriverMachine | None = None
        self._trial: Trial | None = None
        # The job has no place for it.
        self.dismissed = False
        # Its last ranks were closed on purpose.
        self.said_goodbye = False
        # Its weight set has been removed. It goes with its last rank.
        self.removed = False
        # The rendezvous's view of it, if that counts on the ranks that it has now.
        self.view = LocalReplicaView()
        # The rendezvous's last verdict on whether the whole replica should take traffic.
        self.judged_ready = False
        # An engine's plugin has registered for it by itself, beside the default set.
        self.companion = False
        # Whether its present ranks have held a version.
        self.has_held = False
        # The companion sets that the job had when its ranks came. None until that is known.
        self.first_companions: list[str] | None = None
        # The job has gone on to another target, and only this agent cannot reach the rendezvous.
        self.cut_off, self._cut_off_at, self._behind_since = False, math.inf, math.inf
        self._aim = 0
        # This agent or another pauses the engine for its installs.
        self._driven = False
        self._lag: int | None = None
        self._serving = ""
        # What the rendezvous is told, and until when newer facts may be held back.
        self.state = LocalReplicaState()
        self._hold_until = math.inf

    @property
    def alarm(self) -> float:
        machines = self.stager, self.driver, self._trial
        cut_off_at = math.inf if self.cut_off else self._cut_off_at
        return min(
            self._hold_until, cut_off_at, *(machine.alarm for machine in machines if machine)
        )

    @property
    def deserted(self) -> bool:
        return not self.ranks

    @property
    def leaving(self) -> bool:
        """Whether its ranks have begun to leave for good. New ones must wait until it has gone."""
        return self.said_goodbye and (self.removed or self.companion)

    def report(self) -> LocalReplicaState | None:
        return self.state if self.ranks else None

    def hear(self, rank: EngineRankRecord, message: pb.ToAgent, inputs: AgentInputs) -> None:
        if message.HasField("needs"):
            rank.needs, rank.failure_reported = message.needs, False
            rank.patch_only = pb.PatchOnly()
            if rank.needs.serial:  # Else it is a new rank's greeting, which answers no request.
                rank.capturing = ""
            if not rank.needs.catalog:
                self.stager.forget_failure()
        elif message.HasField("verdict"):
            if self._trial:
                self._trial.hear(rank, message.verdict)
        elif message.HasField("goodbye"):
            self.said_goodbye = True
        elif message.HasField("patch_only"):
            self.stager.note_install(rank, message.patch_only)
        elif message.HasField("damage"):
            self.stager.repair(rank, message.damage, inputs)
        else:
            state, was = message.rank, rank.state
            require(_identity(state) == _identity(was), "an engine rank has changed its number")
            rank.state = state
            if was.installing and not state.installing:
                self._count_install(state)

    def advance(self, inputs: AgentInputs, now: float) -> None:
        view = inputs.replicas.get(self.name) or LocalReplicaView()
        self._notice_removal(view, inputs.policy)
        ended = self.dismissed or self.removed or self.leaving
        self.dismissed = bool(view.dismissal.reason) or (ended and not self.ranks)
        # A view that counts on other ranks than ours says nothing about what to stage.
        current = set(view.ranks) == {rank.state.instance for rank in self.ranks}
        self.view = view if current else LocalReplicaView()
        self._aim = 0 if inputs.offline else self.view.aim
        self._remember(inputs)
        self._notice_cut_off(inputs, now)
        if not inputs.settling or view.ready:
            self.judged_ready = view.ready and current
        if self._lag != view.lag:
            self._lag = view.lag
            self._effects.append(Measure("version_lag", self.group, view.lag, self.weight_set))
        if inputs.has_view and self._serving != inputs.transport(self._transport):
            self._serving = inputs.transport(self._transport)
            self._effects.append(do.Start(jobs.ServeTransport(self.name, self._serving)))
        self._driven |= self.driver is not None or view.driven_elsewhere
        for rank in self.ranks:
            rank.take_answer(view, self._driven)
        paused = self.driver is not None and self.driver.phase is DriverPhase.INSTALLING
        if self.removed:
            self.stager.give_up(now)
        else:
            self.stager.advance(self.view, inputs, paused, now)
        self._appoint_driver(inputs.policy)
        if self.driver and self._pauses:
            self.driver.advance(self.view, self.removed, now)
            self._pauses.note(self.driver, self._on_its_way(inputs), len(view.companions), now)
        self._follow_trial(view, inputs, now)
        for rank in self.ranks:
            self._tell(rank, view, inputs)
        self._report(now)

    def close(self) -> None:
        self._dismiss_driver()
        self.stager.close()
        self._effects += do.Start(jobs.LetGo(self.name)), DropGauge(self.weight_set, self.group)

    def _notice_removal(self, view: LocalReplicaView, policy: Policy) -> None:
        """Take the rendezvous's word. It knows nothing of staging whose engine has gone."""
        if self.ranks:
            self.removed |= view.removed and any(r.state.instance in view.ranks for r in self.ranks)
        elif last := removed_up_to(policy, self.weight_set):
            self.removed |= self.stager.commit.revision <= last

    def _on_its_way(self, inputs: AgentInputs) -> Key | None:
        """Return the version that its ranks are to install next, unless something has failed."""
        newest = inputs.commits.get(self.weight_set, [])[-1:]
        held = is_held(inputs.policy, self.weight_set)
        wanted = key(self.view.target if held or not newest else newest[0])
        failed = self.stager.failure.reason and key(self.stager.commit) == wanted
        has_it = all(key(rank.state.holds) == wanted for rank in self.ranks)
        return None if failed or has_it or self.removed else wanted

    def _follow_trial(self, view: LocalReplicaView, inputs: AgentInputs, now: float) -> None:
        if not (view.trial.manifest and self.ranks):
            self._trial = None
            return
        if self._trial is None or self._trial.commit != view.trial:
            self._trial = Trial(self.name, view.trial, self.ranks, self._effects)
        self._trial.advance(inputs.policy.mode, now)

    def _remember(self, inputs: AgentInputs) -> None:
        """Note what readiness needs to know of the past."""
        if not self.ranks:
            self.has_held, self.first_companions = False, None
            return
        self.companion = self.weight_set != DEFAULT_SET and self.ranks[0].state.plugin
        self.has_held |= all(key(rank.state.holds) for rank in self.ranks)
        if self.first_companions is None and self.view.ranks and not inputs.settling:
            policy, names = inputs.policy, self.view.companions
            self.first_companions = [
                n for n in names if target_of(policy, n) or not is_held(policy, n)
            ]

    def _notice_cut_off(self, inputs: AgentInputs, now: float) -> None:
        alone = inputs.offline and not inputs.rendezvous_down
        target = inputs.triggers.get(self.weight_set) if alone else None
        behind = target and any(rank.state.holds.revision != target for rank in self.ranks)
        self._behind_since = min(self._behind_since, now) if behind else math.inf
        allowed = ROTATION_SECONDS if inputs.rotating else CUT_OFF_SECONDS
        self._cut_off_at = self._behind_since + allowed
        self.cut_off = now >= self._cut_off_at

    def _report(self, now: float) -> None:
        state = self.stager.state()
        state.aim = self._aim
        state.heard_turn = self.view.decision.turn if self.view.driven_elsewhere else 0
        state.ranks.extend(rank.report(state.commit) for rank in self.ranks)
        if self._trial and (verdict := self._trial.verdict):
            state.verdict.CopyFrom(verdict)
        if self.driver:
            state.driver.CopyFrom(self.driver.state())
            state.driver.SetInParent()
        self._hold_until = min(self._hold_until, now + HOLD_SECONDS)
        if now >= self._hold_until or state == self.state or not _can_wait(state, self.state):
            self.state, self._hold_until = state, math.inf

    def _tell(self, rank: EngineRankRecord, view: LocalReplicaView, inputs: AgentInputs) -> None:
        stager, state = self.stager, rank.state
        owes = view.pending and state.taken.turn < view.decision.turn
        failed = stager.failure.reason and key(stager.commit) == key(view.target)
        commits = inputs.commits.get(self.weight_set, [])
        held = (c for c in commits if key(c) == key(state.holds))
        superseded = any(key(commit) != key(state.taken.commit) for commit in commits[-1:])
        told = pb.EngineRankView(
            target=view.target,
            answer=rank.answer,
            waiting_for=view.waiting_for,
            offline=view.dismissal if view.dismissal.reason else inputs.offline,
            due=view.due or owes,
            registered=state.instance in view.ranks,
            failure=stager.failure if failed else None,
            timeout_seconds=inputs.policy.timeout_seconds,
            finished_turn=self.driver.finished_turn if self.driver else 0,
            companions=view.companions,
            removed=self.removed,
            holds=next((c for c in held if c.revision != state.holds.revision), None),
            superseded=state.installing and superseded,
        )
        if told != rank.told:
            rank.told = told
            self._effects.append(do.Tell(rank.connection, pb.ToRank(engine=told)))

    def _appoint_driver(self, policy: Policy) -> None:
        control = next((rank.control for rank in self.ranks if rank.control), "")
        called_for = self.removed or agents_install(policy, follows_the_job(control))
        wanted = (policy.engine, control) if control and self._pauses and called_for else None
        if self.driver and self.driver.engine != wanted:
            self._dismiss_driver()
        if wanted and not self.driver:
            finished = max(rank.state.finished_turn for rank in self.ranks)
            self.driver = DriverMachine(
                self.name, self.weight_set, wanted, finished, self.ranks, self._effects
            )

    def _dismiss_driver(self) -> None:
        if self.driver and self._pauses:
            self._pauses.forget(self.driver)
        self.driver = None

    def _count_install(self, state: RankState) -> None:
        seconds = state.last_refit.pause_seconds
        extra = {"replica": self.group, "rank": state.rank, "version": state.taken.commit.version}
        extra["weight_set"] = state.taken.commit.weight_set
        if state.failure.reason:
            self._effects.append(Measure("failures", state.failure.reason))
            log.error("%s", state.failure.message, extra=extra)
            return
        writing = state.last_refit.stages.get("install", 0)
        self._effects.append(Measure("stage_seconds", "install", writing))
        if not self.driver:
            self._effects.append(Measure("pause_seconds", "", seconds))
        log.info("Installed in %.3f s", seconds, extra=extra)


def _identity(state: RankState) -> tuple[str, int, int]:
    return state.instance, state.rank, state.world_size


def _can_wait(state: LocalReplicaState, told: LocalReplicaState) -> bool:
    """Tell whether its ranks are part of the way through a step, and all is well."""
    if _pressing(state) != _pressing(told) or any(rank.HasField("ask") for rank in state.ranks):
        return False
    steps = {(key(rank.ready), rank.installing, key(rank.holds)) for rank in state.ranks}
    return state.driver.busy or len(steps) > 1


def _pressing(state: LocalReplicaState) -> object:
    """Pick out what others wait for, or must know at once."""
    ranks = [(rank.instance, rank.HasField("holds"), rank.failure) for rank in state.ranks]
    staging = state.edges, state.complete, state.failure
    return ranks, state.aim, state.heard_turn, staging, state.verdict
