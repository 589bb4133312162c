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
from kuberefit.v1.fleet_pb2 import Commit, Failure, TrainerWarning
from kuberefit.v1.rendezvous_pb2 import Proof, PublisherState, PublisherView

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.25
# How long a rank that has hung up to begin a new run still counts as being there.
REDIAL_SECONDS = 5.0


class SlotState(Enum):
    """Says whether peers can read a slot. One that is empty or being written has no record."""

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
        self.name, self.weight_set = self.identity.instance, self.identity.weight_set
        self._slots: dict[int, SlotRecord] = {}
        self._serving = ""
        self._edges: list[str] = []
        self._proving = False
        # The rendezvous will commit nothing more of its run.
        self.dismissed = False
        self._told: pb.TrainerRankView | None = None
        self._prove_at = math.inf
        # Whether its rank is about to come back in another machine, and by when.
        self.redials, self._back_by = False, math.inf

    @property
    def alarm(self) -> float:
        """When advance() has to run again even if nothing happens."""
        return min(self._prove_at, self._back_by)

    @property
    def registering(self) -> bool:
        """Whether it has been offered a snapshot that report() does not list yet."""
        return any(slot.state is SlotState.OFFERED for slot in self._slots.values())

    @property
    def deserted(self) -> bool:
        return self.identity.detached

    @property
    def spent(self) -> bool:
        """Whether the rank has gone, and has left nothing to serve."""
        return self.identity.detached and not self._slots

    def follows(self, earlier: PublisherState) -> bool:
        """Tell whether it has taken that rank's place, and has snapshots of its own here."""
        in_place = self.identity.rank == earlier.rank and not self.dismissed
        return in_place and any(slot.offer.arena for slot in self._slots.values())

    def report(self) -> PublisherState:
        state = copy(self.identity)
        # A rank that has left without its last snapshot would not be waited for.
        state.detached &= not self.registering
        # A newcomer would take the weight set between a trainer's two runs.
        state.detached &= not self.redials
        readable = (slot for slot in self._slots.values() if slot.state is SlotState.READABLE)
        state.snapshots.extend(slot.offer.snapshot for slot in readable)
        return state

    def hear(self, message: pb.ToAgent, arenas: Arenas, inputs: AgentInputs) -> None:
        # Protobuf frees nothing within a message that lives on.
        self.identity = copy(self.identity)
        if message.HasField("offer"):
            offer, transport = message.offer, inputs.transport(self._transport)
            require(offer.slot < MAX_RETAIN, "a slot's number is too high")
            slot = self._slots[offer.slot] = SlotRecord(offer)
            if offer.HasField("mover"):
                self.identity.mover.CopyFrom(offer.mover)
            job = jobs.ServeSnapshot(self.name, self.identity.rank, offer, arenas, transport)
            self._effects.append(do.Start(job, partial(self._served, slot)))
            if offer.seconds:
                self._effects.append(Measure("stage_seconds", "digest", offer.seconds))
        elif message.HasField("refusal"):
            self.identity.ClearField("refusal")
            if message.refusal.failure.reason:
                self.identity.refusal.CopyFrom(message.refusal)
                self._effects.append(Measure("failures", message.refusal.failure.reason))
        elif message.HasField("redial"):
            self.redials = True
            self.detach()
        else:
            require(message.HasField("withdraw"), "a trainer rank cannot send that")
            if self._slots.pop(message.withdraw, None):
                self._effects.append(do.Start(jobs.WithdrawSnapshot(self.name, message.withdraw)))

    def detach(self) -> None:
        """Note that the rank has gone, and with it what only the rank could serve."""
        self.identity.detached = True
        self.identity.ClearField("mover")
        self._slots = {n: slot for n, slot in self._slots.items() if slot.offer.arena}

    def close(self) -> None:
        self._effects.append(do.Start(jobs.LetGo(self.name)))

    def advance(self, inputs: AgentInputs, now: float) -> None:
        self.redials &= now < self._back_by
        self._back_by = min(self._back_by, now + REDIAL_SECONDS) if self.redials else math.inf
        view = inputs.publishers.get(self.name)
        if view and view.run_id and not self.identity.run_id:
            self.identity.run_id = view.run_id
        self.dismissed = bool(view and view.dismissal.reason)
        if inputs.has_view and self._serving != inputs.transport(self._transport):
            self._serving = inputs.transport(self._transport)
            job = jobs.ServeTransport(self.name, self._serving)
            self._effects.append(do.Start(job, self._fail))
        if view and view.edges != self._edges:
            # If they are not to be had, tiles ignore them, which costs bytes and nothing else.
            self._edges = list(view.edges)
            self._effects.append(do.Start(jobs.FetchEdges(self.name, self._edges), self._got_edges))
        self._prove(view or PublisherView(), inputs, now)
        told = pb.TrainerRankView(publisher=view, offline=inputs.offline)
        if view and (refusal := self.identity.proof.failure).reason and not refusal.transient:
            # For the trainer's log, in case it never calls wait().
            warning = TrainerWarning(reason=refusal.reason, message=refusal.message)
            told.publisher.warning.CopyFrom(warning)
        told.timeout_seconds = inputs.policy.timeout_seconds
        told.transport = inputs.transport(self._transport)
        if view and inputs.offline:
            # Nobody could tell us when they end.
            del told.publisher.leased[:], told.publisher.awaited[:]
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

    def _prove(self, view: PublisherView, inputs: AgentInputs, now: float) -> None:
        proof, commit = self.identity.proof, view.unproved
        if now >= self._prove_at:
            self._prove_at = math.inf
        answered = proof.manifest == commit.manifest and proof.digests in ("", commit.digests)
        if not commit.manifest or self._proving or (answered and not proof.failure.transient):
            return
        if not answered or self._prove_at == math.inf:
            self._proving, transport = True, inputs.transport(self._transport)
            listing = [copy(view.unproved_digests)] if view.unproved_digests.id else []
            job = jobs.CheckShards(self.name, copy(commit), transport, listing)
            self._effects.append(do.Start(job, partial(self._proved, job.commit)))

    def _proved(self, commit: Commit, outcome: Proof | Failure, now: float) -> None:
        proof = outcome if isinstance(outcome, Proof) else Proof(failure=outcome)
        proof.manifest = commit.manifest
        self._proving, self.identity = False, copy(self.identity)
        self.identity.proof.CopyFrom(proof)
        if proof.failure.transient:
            self._prove_at = now + RETRY_SECONDS
        elif proof.failure.reason:
            self._effects.append(Measure("failures", proof.failure.reason))

    def _fail(self, failure: Failure | None, now: float) -> None:
        if failure is None:
            return
        log.error("%s", failure.message)
        self.identity.failure.CopyFrom(failure)
        self._effects.append(Measure("failures", failure.reason))

    def _tell(self, message: pb.ToRank) -> None:
        if not self.identity.detached:
            self._effects.append(do.Tell(self._connection, message))
