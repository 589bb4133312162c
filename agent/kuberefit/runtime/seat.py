"""The agent's record of one engine rank."""

from dataclasses import dataclass, field

import numpy as np

from kuberefit.geometry.catalog import Ints
from kuberefit.runtime.pipes import AgentEnd
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit
from kuberefit.v1.rendezvous_pb2 import Answer, RankState
from kuberefit.wire.protocol import copy, key


@dataclass(eq=False)
class Seat:
    pipe: AgentEnd
    state: RankState
    control: str
    needs: pb.Needs = field(default_factory=pb.Needs)
    # The catalog that it has been asked to capture.
    capturing: str = ""
    # The buffer and the capture for which it has been sent blocks.
    bound: tuple[object, int] | None = None
    # Its tiles among the plan's.
    rows: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    # It has found a changed tile, and waits to be handed the version again.
    repairing: bool = False
    answer: Answer = field(default_factory=Answer)
    told: pb.RankView | None = None

    @property
    def answered(self) -> bool:
        """It has been sent a decision, and may act on it at any moment."""
        return self.answer.HasField("decision") and self.answer.serial == self.state.ask.serial

    @property
    def reading(self) -> bool:
        return (self.answered or self.state.installing) and not self.repairing

    def report(self, staged: Commit) -> RankState:
        """Its state, with what the agent knows and the rank has yet to say."""
        state = copy(self.state)
        if self.answered:
            state.taken.CopyFrom(self.answer.decision)
            state.installing = True
            state.ClearField("ask")
        if self.answered or (self.bound and key(state.ready) != key(staged)):
            state.ClearField("ready")
        return state

    def tell(self, view: pb.RankView) -> None:
        if view != self.told:
            self.told = view
            self.pipe.send(pb.ToRank(rank=view))
