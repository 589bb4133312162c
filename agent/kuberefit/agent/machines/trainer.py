"""The agent's side of a Publisher."""

import logging
import math
from dataclasses import dataclass
from enum import Enum, auto

from kuberefit.agent.machines import effects as do
from kuberefit.agent.machines.effects import AgentInputs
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

    job: do.ServeSnapshot
    state: SlotState = SlotState.OFFERED


class TrainerMachine:
    """It outlives its rank, so that a finished or crashed trainer's last version can be pulled."""

    def __init__(self, connection: int, attach: pb.Attach, effects: list[do.Effect]) -> None:
        self.identity = copy(attach.publisher)
        self._connection, self._transport, self._effects = connection, attach.transport, effects
        self._name = self.identity.instance
        self._slots: dict[int, SlotRecord] = {}
        self._serving = ""
        self._edges: list[str] = []
        self._proving: do.Prove | None = None
        self._comparing: do.CompareCopies | None = None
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
        state.snapshots.extend(slot.job.offer.snapshot for slot in readable)
        return state

    def hear(self, message: pb.ToAgent, arenas: Arenas, news: AgentInputs) -> None:
        if message.HasField("offer"):
            offer, transport = message.offer, news.transport(self._transport)
            require(offer.slot < MAX_RETAIN, "a slot's number is too high")
            job = do.ServeSnapshot(self._name, self.identity.rank, offer, arenas, transport)
            self._slots[offer.slot] = SlotRecord(job)
            if offer.HasField("mover"):
                self.identity.mover.CopyFrom(offer.mover)
            self._effects.append(job)
            if offer.seconds:
                self._effects.append(do.Measure("stage_seconds", "digest", offer.seconds))
        elif message.HasField("refusal"):
            self.identity.ClearField("refusal")
            if message.refusal.failure.reason:
                self.identity.refusal.CopyFrom(message.refusal)
                self._effects.append(do.Measure("failures", message.refusal.failure.reason))
        else:
            require(message.HasField("withdraw"), "a trainer rank cannot send that")
            if self._slots.pop(message.withdraw, None):
                self._effects.append(do.WithdrawSnapshot(self._name, message.withdraw))

    def detach(self) -> None:
        """What only the rank could serve goes with it."""
        self.identity.detached = True
        self.identity.ClearField("mover")
        self._slots = {n: slot for n, slot in self._slots.items() if slot.job.offer.arena}

    def close(self) -> None:
        self._effects.append(do.LetGo(self._name))

    def finished(self, job: do.Job, result: do.JobResult, now: float) -> None:
        failure = result if isinstance(result, Failure) else None
        if isinstance(result, TrainerWarning):
            self.identity.warning.CopyFrom(result)
        if isinstance(job, do.ServeSnapshot):
            self._served(job, failure)
        elif job is self._proving:
            self.identity.proof.CopyFrom(Proof(manifest=job.commit.manifest, failure=failure))
            self._proving = None
            if failure and failure.transient:
                self.alarm = now + RETRY_SECONDS
        elif job is self._comparing:
            self._comparing = None
        elif isinstance(result, pb.ReaderEdges):
            self._tell(pb.ToRank(edges=result))
        elif isinstance(job, do.ServeTransport) and failure:
            self._fail(failure)

    def advance(self, news: AgentInputs, now: float) -> None:
        view = news.view.publishers.get(self._name)
        self.identity.run_id = self.identity.run_id or (view.run_id if view else "")
        if news.has_view and self._serving != news.transport(self._transport):
            self._serving = news.transport(self._transport)
            self._effects.append(do.ServeTransport(self._name, self._serving))
        if view and view.edges != self._edges:
            # If they are not to be had, tiles ignore them, which costs bytes and nothing else.
            self._edges = list(view.edges)
            self._effects.append(do.FetchEdges(self._name, self._edges))
        self._prove(view or PublisherView(), now)
        self._compare_copies(news)
        told = pb.TrainerRankView(publisher=view, offline=news.offline)
        if view and self.identity.warning.reason:
            told.publisher.warning.CopyFrom(self.identity.warning)
        told.timeout_seconds = news.policy.timeout_seconds
        told.transport = news.transport(self._transport)
        if view and news.offline:
            del told.publisher.leased[:]  # Nobody could tell us when they end.
        if told != self._told:
            self._told = told
            self._tell(pb.ToRank(trainer=told))

    def _served(self, job: do.ServeSnapshot, failure: Failure | None) -> None:
        slot = self._slots.get(job.offer.slot)
        if slot is None or slot.job is not job:
            return
        if failure:
            del self._slots[job.offer.slot]
            self._fail(failure)
        else:
            slot.state = SlotState.READABLE
            self.identity.ClearField("failure")

    def _prove(self, view: PublisherView, now: float) -> None:
        proof, manifest = self.identity.proof, view.unproved.manifest
        if now >= self.alarm:
            self.alarm = math.inf
        answered = proof.manifest == manifest and not proof.failure.transient
        if manifest and not (answered or self._proving) and self.alarm == math.inf:
            self._proving = do.Prove(self._name, copy(view.unproved))
            self._effects.append(self._proving)
            self._compared = view.unproved.version

    def _compare_copies(self, news: AgentInputs) -> None:
        identity = self.identity
        if identity.rank or identity.world_size == 1 or self._comparing:
            return
        ours = [c for c in news.view.commits if c.run_id == identity.run_id]
        if ours and ours[-1].version > self._compared:
            self._compared = ours[-1].version
            self._comparing = do.CompareCopies(self._name, copy(ours[-1]))
            self._effects.append(self._comparing)

    def _fail(self, failure: Failure) -> None:
        log.error("%s", failure.message)
        self.identity.failure.CopyFrom(failure)
        self._effects.append(do.Measure("failures", failure.reason))

    def _tell(self, message: pb.ToRank) -> None:
        if not self.identity.detached:
            self._effects.append(do.Tell(self._connection, message))
