"""The agent's side of a Publisher."""

import logging
import math
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from kuberefit.agent import jobs
from kuberefit.agent.machines import effects as do
from kuberefit.agent.machines.effects import AgentInputs
from kuberefit.agent.metrics import Measure
from kuberefit.agent.pipe import Arenas
from kuberefit.net.protocol import MAX_RETAIN, copy, require
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Failure, TrainerWarning
from kuberefit.v1.rendezvous_pb2 import Proof, PublisherState, PublisherView

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.25


class SlotState(Enum):
    """A slot that is empty or being overwritten has no record at all."""

    # The mover is making it readable.
    OFFERED = auto()
    READABLE = auto()


@dataclass
class SlotRecord:
    """A snapshot that the rank has offered."""

    offer: pb.SnapshotOffer
    state: SlotState = SlotState.OFFERED


class TrainerMachine:
    """Serves one rank's snapshots. It outlives the rank, so that its last one can be pulled."""

    def __init__(self, connection: int, attach: pb.Attach, effects: list[do.Effect]) -> None:
        self.identity = copy(attach.publisher)
        self._connection, self._transport, self._effects = connection, attach.transport, effects
        self._name = self.identity.instance
        self._slots: dict[int, SlotRecord] = {}
        self._serving = ""
        self._edges: list[str] = []
        self._proving = self._comparing = False
        # The last version whose copies were compared.
        self._compared = -1
        self._told: pb.TrainerRankView | None = None
        # When advance() has to run again even if nothing happens.
        self.alarm = math.inf

    @property
    def registering(self) -> bool:
        """Whether it has been offered a snapshot that state() does not list yet."""
        return any(slot.state is SlotState.OFFERED for slot in self._slots.values())

    def state(self) -> PublisherState:
        state = copy(self.identity)
        readable = (slot for slot in self._slots.values() if slot.state is SlotState.READABLE)
        state.snapshots.extend(slot.offer.snapshot for slot in readable)
        return state

    def hear(self, message: pb.ToAgent, arenas: Arenas, inputs: AgentInputs) -> None:
        if message.HasField("offer"):
            offer, transport = message.offer, inputs.transport(self._transport)
            require(offer.slot < MAX_RETAIN, "a slot's number is too high")
            slot = self._slots[offer.slot] = SlotRecord(offer)
            if offer.HasField("mover"):
                self.identity.mover.CopyFrom(offer.mover)
            job = jobs.ServeSnapshot(self._name, self.identity.rank, offer, arenas, transport)
            self._effects.append(do.Start(job, partial(self._served, slot)))
            if offer.seconds:
                self._effects.append(Measure("stage_seconds", "digest", offer.seconds))
        elif message.HasField("refusal"):
            self.identity.ClearField("refusal")
            if message.refusal.failure.reason:
                self.identity.refusal.CopyFrom(message.refusal)
                self._effects.append(Measure("failures", message.refusal.failure.reason))
        else:
            require(message.HasField("withdraw"), "a trainer rank cannot send that")
            if self._slots.pop(message.withdraw, None):
                self._effects.append(do.Start(jobs.WithdrawSnapshot(self._name, message.withdraw)))

    def detach(self) -> None:
        """Note that the rank has gone, and with it what only the rank could serve."""
        self.identity.detached = True
        self.identity.ClearField("mover")
        self._slots = {n: slot for n, slot in self._slots.items() if slot.offer.arena}

    def close(self) -> None:
        self._effects.append(do.Start(jobs.LetGo(self._name)))

    def advance(self, inputs: AgentInputs, now: float) -> None:
        view = inputs.view.publishers.get(self._name)
        self.identity.run_id = self.identity.run_id or (view.run_id if view else "")
        if inputs.has_view and self._serving != inputs.transport(self._transport):
            self._serving = inputs.transport(self._transport)
            job = jobs.ServeTransport(self._name, self._serving)
            self._effects.append(do.Start(job, self._fail))
        if view and view.edges != self._edges:
            # If they are not to be had, tiles ignore them, which costs bytes and nothing else.
            self._edges = list(view.edges)
            self._effects.append(
                do.Start(jobs.FetchEdges(self._name, self._edges), self._got_edges)
            )
        self._prove(view or PublisherView(), now)
        self._compare_copies(inputs)
        told = pb.TrainerRankView(publisher=view, offline=inputs.offline)
        if view and self.identity.warning.reason:
            told.publisher.warning.CopyFrom(self.identity.warning)
        told.timeout_seconds = inputs.policy.timeout_seconds
        told.transport = inputs.transport(self._transport)
        if view and inputs.offline:
            del told.publisher.leased[:]  # Nobody could tell us when they end.
        if told != self._told:
            self._told = told
            self._tell(pb.ToRank(trainer=told))

    def _got_edges(self, edges: pb.ReaderEdges | Failure, now: float) -> None:
        if isinstance(edges, pb.ReaderEdges):
            self._tell(pb.ToRank(edges=edges))

    def _served(self, slot: SlotRecord, failure: Failure | None, now: float) -> None:
        if self._slots.get(slot.offer.slot) is not slot:
            return
        if failure:
            del self._slots[slot.offer.slot]
            self._fail(failure, now)
        else:
            slot.state = SlotState.READABLE
            self.identity.ClearField("failure")

    def _prove(self, view: PublisherView, now: float) -> None:
        proof, manifest = self.identity.proof, view.unproved.manifest
        if now >= self.alarm:
            self.alarm = math.inf
        answered = proof.manifest == manifest and not proof.failure.transient
        if manifest and not (answered or self._proving) and self.alarm == math.inf:
            self._proving, self._compared = True, view.unproved.version
            job = jobs.CheckShards(self._name, copy(view.unproved))
            self._effects.append(do.Start(job, partial(self._proved, manifest)))

    def _proved(self, manifest: str, outcome: TrainerWarning | Failure, now: float) -> None:
        self._proving = False
        self.identity.proof.CopyFrom(Proof(manifest=manifest))
        if isinstance(outcome, TrainerWarning):
            self.identity.warning.CopyFrom(outcome)
            return
        self.identity.proof.failure.CopyFrom(outcome)
        if outcome.transient:
            self.alarm = now + RETRY_SECONDS

    def _compare_copies(self, inputs: AgentInputs) -> None:
        identity = self.identity
        if identity.rank or identity.world_size == 1 or self._comparing:
            return
        ours = [c for c in inputs.view.commits if c.run_id == identity.run_id]
        if ours and ours[-1].version > self._compared:
            self._comparing, self._compared = True, ours[-1].version
            job = jobs.CheckShards(self._name, copy(ours[-1]))
            self._effects.append(do.Start(job, self._copies_compared))

    def _copies_compared(self, outcome: TrainerWarning | Failure, now: float) -> None:
        self._comparing = False
        if isinstance(outcome, TrainerWarning):
            self.identity.warning.CopyFrom(outcome)

    def _fail(self, failure: Failure | None, now: float) -> None:
        if failure is None:
            return
        log.error("%s", failure.message)
        self.identity.failure.CopyFrom(failure)
        self._effects.append(Measure("failures", failure.reason))

    def _tell(self, message: pb.ToRank) -> None:
        if not self.identity.detached:
            self._effects.append(do.Tell(self._connection, message))
