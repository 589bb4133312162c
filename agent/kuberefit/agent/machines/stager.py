"""Brings a local replica's staging to its target, and hands the version to the ranks.

Staging has room for one version, and ranks install straight from it. So a new pull must not begin
while a rank reads it, or has been promised to the rendezvous as ready to.
"""

import logging
import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any

from kuberefit.agent import jobs
from kuberefit.agent.jobs import R
from kuberefit.agent.machines import effects as do
from kuberefit.agent.machines.effects import AgentInputs
from kuberefit.agent.machines.engine_rank import EngineRankRecord, Handed
from kuberefit.agent.metrics import Measure
from kuberefit.errors import RefitTimeout, TransferFailed
from kuberefit.net.documents import Document
from kuberefit.net.protocol import copy, key, pulls_itself, replica_tiles, timeout_of, to_failure
from kuberefit.net.staging import Plan, RankUse
from kuberefit.net.timing import Backoff
from kuberefit.tiles.arena import Arena
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit, Failure, Refit
from kuberefit.v1.rendezvous_pb2 import LocalReplicaState, LocalReplicaView, RankState, Route

log = logging.getLogger(__name__)

# Holders come and go, so an attempt's failure is reported only when it is this many in a row.
QUIET_FAILURES = 3
BACKOFF = Backoff(0.1, 2.0)
# A shorter pull measures the latency, not the link.
MIN_RATE_BYTES = 16 << 20
# How long a trainer has to publish a version again, with the tensors that the engine holds wider.
WIDER_SECONDS = 10.0


class Phase(Enum):
    """Lists a version's phases in order. A warm refit passes the first four in no time."""

    IDLE = auto()
    # The trainers' layouts are being read.
    OPENING = auto()
    # It waits for each rank to say what its loader reads.
    CAPTURING = auto()
    PLANNING = auto()
    # It waits to be given a place in the relay tree.
    ROUTING = auto()
    FETCHING = auto()
    STAGED = auto()
    FAILED = auto()


# The phases in which it is at work, and the stage of a Report that each one's time counts towards.
TIMED_AS = {
    Phase.OPENING: "plan",
    Phase.CAPTURING: "capture",
    Phase.PLANNING: "plan",
    Phase.ROUTING: "pull",
    Phase.FETCHING: "pull",
}
# Each rank's connection, and the serial of its capture. A plan is good for one of these.
Captures = list[tuple[int, int]]


class Stager:
    """Takes each version through the phases. The list `ranks` changes as ranks come and go."""

    def __init__(
        self,
        weight_set: str,
        group: str,
        transport: str,
        ranks: list[EngineRankRecord],
        effects: list[do.Effect],
    ) -> None:
        self._name, self._transport = replica_tiles(weight_set, group), transport
        self._ranks, self._effects = ranks, effects
        self.phase, self._entered = Phase.IDLE, 0.0
        # The deadline while it is at work, and the time of the next attempt once it has failed.
        self._deadline = math.inf
        # Until when it waits for wider tensors, once it has asked for them.
        self._wider_until = math.inf
        self._job: jobs.Job[Any] | None = None
        self._route = Route()
        # What the rendezvous is told of it.
        self._state = LocalReplicaState(weight_set=weight_set, group=group)
        self._captures: Captures = []
        # Kept from one version to the next, each with the manifest that it is for.
        self._request: tuple[str, pb.Capture] | None = None
        self._plan: tuple[str, Captures, Plan] | None = None
        self._last_plan = ""
        # This keeps the edges, which the state names, in the cache.
        self._edges: Document | None = None
        self._best_rate = 0.0
        # Of the attempts at this commit.
        self._failures = 0
        self._figures = Refit()

    @property
    def alarm(self) -> float:
        return min(self._deadline, self._wider_until)

    @property
    def has_refused(self) -> bool:
        return bool(self.failure.reason) and not self.failure.transient

    @property
    def commit(self) -> Commit:
        return self._state.commit

    @property
    def failure(self) -> Failure:
        return self._state.failure

    def state(self) -> LocalReplicaState:
        state = copy(self._state)
        if self._plan and self._plan[1] == self._current_captures():
            state.manifest, state.plan = self._plan[0], self._plan[2].id
        return state

    def advance(
        self, view: LocalReplicaView, inputs: AgentInputs, paused: bool, now: float
    ) -> None:
        """Take the next step. With `paused`, a driver has stopped the engine for what is staged."""
        if self.phase in (Phase.OPENING, Phase.CAPTURING):
            self._captures = self._current_captures()
        moved = key(view.target) not in (None, key(self.commit))
        outdated = moved or self._captures != self._current_captures()
        if self.phase in TIMED_AS and outdated:
            self._stop(Phase.IDLE, now)
        elif self.phase in TIMED_AS and now >= self._deadline:
            late = f"Version {self.commit.version} was not staged within the job's timeout."
            self._fail(to_failure(RefitTimeout(late)), now, report=True)
        due = outdated or self.phase is Phase.IDLE
        if self.phase is Phase.FAILED and now >= self._deadline:
            self._stop(Phase.IDLE, now)
            due = True
        in_use = self._in_use(view) or (paused and moved and self._awaited())
        if due and key(view.target) and self._ranks and not in_use:
            self._begin(view.target, inputs, now)
        if self.phase is Phase.CAPTURING:
            self._capture(inputs, now)
        if self.phase is Phase.ROUTING or self.phase is Phase.FETCHING:
            self._follow_route(view, inputs, now)

    def repair(self, rank: EngineRankRecord, damage: pb.Damage, inputs: AgentInputs) -> None:
        log.warning("Staged bytes have changed, and are pulled again")
        self._effects.append(Measure("failures", "CorruptTransfer"))
        if rank.handed is Handed.VALID and key(damage.commit) == key(self.commit):
            transport = inputs.transport(self._transport)
            job = jobs.RepairTiles(self._name, damage, transport)
            self._effects.append(do.Start(job, partial(self._repaired, rank.connection)))
        else:
            failure = to_failure(TransferFailed("The agent no longer has that version."))
            self._effects.append(
                do.Tell(rank.connection, pb.ToRank(repair=pb.Repair(failure=failure)))
            )

    def note_install(self, rank: EngineRankRecord, patch_only: pb.PatchOnly) -> None:
        """Have staging catch up after the last rank's install, so that it takes no core from it."""
        rank.patch_only, was_delaying, rank.delays_staging = patch_only, rank.delays_staging, False
        if was_delaying and not any(each.delays_staging for each in self._ranks):
            self._effects.append(do.Start(jobs.CatchUp(self._name)))

    def forget_failure(self) -> None:
        """Start afresh, since a rank's model has changed or it wants to be asked again."""
        self._failures = 0
        self._state.ClearField("failure")

    def give_up(self, now: float) -> None:
        """Stop any work, since the weight set has been removed."""
        self._stop(Phase.IDLE, now)

    def close(self) -> None:
        if self._job:
            self._effects.append(do.Cancel(self._job))
        self._job = None

    def _current_captures(self) -> Captures:
        return [(rank.connection, rank.needs.serial) for rank in self._ranks]

    def _in_use(self, view: LocalReplicaView) -> bool:
        """Tell whether a rank installs from staging, or is bound to. Nothing is written then."""
        return any(
            rank.reading or (rank.handed is Handed.VALID and rank.state.instance in view.owing)
            for rank in self._ranks
        )

    def _awaited(self) -> bool:
        return any(
            rank.handed is Handed.VALID
            and rank.state.taken.turn < rank.owes.turn
            and key(rank.owes.commit) == key(self.commit)
            for rank in self._ranks
        )

    def _begin(self, target: Commit, inputs: AgentInputs, now: float) -> None:
        # Protobuf frees nothing within a message that lives on.
        state = self._state = copy(self._state)
        if key(target) != key(state.commit):
            self._failures, state.complete, state.pulled_bytes = 0, False, 0
            state.ClearField("failure")
            state.ClearField("avoid")
        if not self._failures or state.complete:
            stages = dict.fromkeys(TIMED_AS.values(), 0.0)
            self._figures = Refit(transport=self._figures.transport, stages=stages)
        state.commit.CopyFrom(target)
        self._void_handovers()
        self._captures, self._deadline = self._current_captures(), now + timeout_of(inputs.policy)
        if self._request and self._request[0] == target.manifest:
            self._enter(Phase.CAPTURING, now)
        else:
            self._run(Phase.OPENING, jobs.OpenVersion(self._name, copy(target)), self._opened, now)

    def _opened(self, request: pb.Capture, now: float) -> None:
        self._request = self.commit.manifest, request
        self._enter(Phase.CAPTURING, now)

    def _capture(self, inputs: AgentInputs, now: float) -> None:
        assert self._request is not None
        request, commit = self._request[1], copy(self.commit)
        waiting = [rank for rank in self._ranks if rank.must_capture(request.key, commit)]
        for rank in waiting:
            if rank.capturing != request.key:
                rank.capturing, message = request.key, pb.ToRank(capture=request)
                message.capture.commit.CopyFrom(commit)
                message.capture.mode = inputs.policy.mode
                self._effects.append(do.Tell(rank.connection, message))
        if waiting or not self._ranks:
            self._wider_until = math.inf
            return
        if refusing := [rank for rank in self._ranks if rank.needs.failure.reason]:
            if self._awaits_wider(refusing, now):
                return
            for rank in refusing:
                rank.failure_reported = True
            self._fail(refusing[0].needs.failure, now, report=True)
        elif self._plan and self._plan[:2] == (commit.manifest, self._captures):
            self._enter(Phase.ROUTING, now)
        else:
            self._plan, needs = None, [rank.needs for rank in self._ranks]
            patches_only = all(pulls_itself(rank.state) for rank in self._ranks)
            job = jobs.MakePlan(self._name, commit, needs, patches_only)
            self._run(Phase.PLANNING, job, self._planned, now)

    def _awaits_wider(self, refusing: list[EngineRankRecord], now: float) -> bool:
        """Ask the trainer for tensors that its cast has rounded, and give it a while."""
        if not all(rank.needs.wider for rank in refusing):
            return False
        if self._wider_until == math.inf:
            self._wider_until = now + WIDER_SECONDS
            job = jobs.AskForWider(self._name, [rank.needs for rank in refusing])
            self._effects.append(do.Start(job, self._set_edges))
        return now < self._wider_until

    def _set_edges(self, edges: Document | Failure, now: float) -> None:
        if isinstance(edges, Document):
            self._edges, self._state.edges = edges, edges.id

    def _planned(self, plan: Plan, now: float) -> None:
        self._plan = self.commit.manifest, self._captures, plan
        self._state.complete &= self._last_plan == plan.id
        self._last_plan, self._state.total_bytes = plan.id, plan.total_bytes
        self._set_edges(plan.edges, now)
        self._enter(Phase.ROUTING, now)

    def _follow_route(self, view: LocalReplicaView, inputs: AgentInputs, now: float) -> None:
        assert self._plan is not None
        plan = self._plan[2]
        routed = view.route.plan == plan.id
        route = copy(view.route) if routed else Route()
        if isinstance(self._job, jobs.FetchTiles):
            if routed and route != self._route:
                self._route = route
                self._effects.append(do.Reroute(self._job, route))
        elif routed or inputs.offline:
            ranks = [
                RankUse(tiles, copy(self._oldest_held(rank.state)), rank.patch_only)
                for tiles, rank in zip(plan.ranks, self._ranks, strict=True)
            ]
            job = jobs.FetchTiles(
                self._name,
                copy(self.commit),
                inputs.transport(self._transport),
                route,
                frozenset(self._state.avoid),
                self._best_rate,
                ranks,
            )
            self._route = route
            self._run(Phase.FETCHING, job, partial(self._pulled, job.transport), now)

    def _oldest_held(self, rank: RankState) -> Commit:
        """Say where its patches start. After a sleep, only its staging on the GPU has a version."""
        return self._state.base if rank.HasField("mover") and not key(rank.holds) else rank.holds

    def _pulled(self, transport: str, pulled: jobs.Pulled, now: float) -> None:
        state, figures = self._state, self._figures
        figures.wire_bytes += pulled.figures.wire_bytes
        figures.trainer_bytes += pulled.figures.trainer_bytes
        figures.transport = pulled.figures.transport or figures.transport
        state.avoid[:] = sorted(pulled.suspects)
        if pulled.failure:
            self._fail(pulled.failure, now)
            return
        if pulled.figures.wire_bytes >= max(MIN_RATE_BYTES, state.total_bytes // 2):
            state.rate = pulled.figures.wire_bytes / max(now - self._entered, 1e-6)
            self._best_rate = max(self._best_rate, state.rate)
        self._enter(Phase.STAGED, now)
        state.complete, state.pulled_bytes, self._deadline = True, state.total_bytes, math.inf
        state.base.CopyFrom(state.commit)
        state.ClearField("failure")
        # If the ranks have changed meanwhile, the next advance() begins again for them.
        if self._captures == self._current_captures():
            self._hand_over(pulled.handovers, transport)
        self._effects += (Measure("stage_seconds", *each) for each in figures.stages.items())
        log.info(
            "Staged: pulled %d bytes over %s in %.3f s",
            figures.wire_bytes,
            figures.transport or "no transport",
            figures.stages["pull"],
            extra={
                "replica": state.group,
                "version": state.commit.version,
                "weight_set": state.weight_set,
            },
        )

    def _hand_over(
        self, handovers: Sequence[tuple[pb.Handover, Sequence[Arena]]], transport: str
    ) -> None:
        assert self._plan is not None
        for rank, tiles, (handover, arenas) in zip(
            self._ranks, self._plan[2].ranks, handovers, strict=True
        ):
            handover.serial, handover.transport = rank.needs.serial, transport
            if rank.state.rank in self._route.ranks and rank.state.HasField("mover"):
                handover.parent.CopyFrom(self._route.ranks[rank.state.rank])
            handover.pull.CopyFrom(self._figures)
            if rank.tiles != (tiles.id, rank.needs.serial):
                handover.tiles.CopyFrom(tiles)
            rank.handed, rank.tiles = Handed.VALID, (tiles.id, rank.needs.serial)
            rank.delays_staging = bool(handover.behind)
            self._effects.append(do.Tell(rank.connection, pb.ToRank(handover=handover), arenas))

    def _repaired(self, connection: int, outcome: jobs.Pulled | Failure, now: float) -> None:
        pulled = jobs.Pulled(Refit(), outcome) if isinstance(outcome, Failure) else outcome
        repair = pb.Repair(failure=pulled.failure, wire_bytes=pulled.figures.wire_bytes)
        self._effects.append(do.Tell(connection, pb.ToRank(repair=repair)))
        if (failure := pulled.failure) and self.phase is Phase.STAGED:
            self._fail(failure, now)

    def _fail(self, failure: Failure, now: float, report: bool = False) -> None:
        self._stop(Phase.FAILED, now)
        self._void_handovers()
        self._failures += 1
        self._state.complete = False
        if failure.transient:
            self._deadline = now + BACKOFF.delay(self._failures)
        report |= not failure.transient or self._failures >= QUIET_FAILURES
        if report and failure.reason != "Unreachable" and failure != self._state.failure:
            self._state.failure.CopyFrom(failure)
            self._effects.append(Measure("failures", failure.reason))
            extra = {"replica": self._state.group, "version": self.commit.version}
            log.error("%s", failure.message, extra=extra)

    def _void_handovers(self) -> None:
        for rank in self._ranks:
            if rank.handed is Handed.VALID:
                rank.handed = Handed.VOID

    def _stop(self, phase: Phase, now: float) -> None:
        self.close()
        self._enter(phase, now)
        self._deadline = math.inf

    def _run(
        self, phase: Phase, job: jobs.Job[R], then: Callable[[R, float], None], now: float
    ) -> None:
        """Spend a phase on a job. Its end counts only if no other phase has begun since."""

        def ended(outcome: R | Failure, now: float) -> None:
            if job is not self._job:
                return
            if isinstance(outcome, Failure):
                self._fail(outcome, now)
            else:
                then(outcome, now)

        def progressed(nbytes: int) -> None:
            if job is self._job:
                self._state.pulled_bytes = nbytes

        self._enter(phase, now)
        self._job = job
        self._effects.append(do.Start(job, ended, progressed))

    def _enter(self, phase: Phase, now: float) -> None:
        if self.phase in TIMED_AS:
            self._figures.stages[TIMED_AS[self.phase]] += now - self._entered
        self.phase, self._entered, self._job = phase, now, None
        self._wider_until = math.inf
