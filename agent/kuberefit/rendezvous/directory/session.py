"""The rendezvous's record of one connected agent."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kuberefit.v1.rendezvous_pb2 import AgentState
from kuberefit.wire import protocol
from kuberefit.wire.documents import Document
from kuberefit.wire.protocol import require, require_names, require_rank


@dataclass(eq=False)
class Session:
    agent: str
    pod: str
    heard: float
    # Called when its view may have changed, or it has ended.
    wake: Callable[[], None]
    state: AgentState = field(default_factory=AgentState)
    documents: dict[str, Document] = field(default_factory=dict)
    ended: bool = False

    def label(self, what: str) -> str:
        return f"{what} (pod {self.pod})" if self.pod else what


def check(state: AgentState) -> None:
    ranks = len(state.publishers) + sum(len(stage.ranks) or 1 for stage in state.stages)
    limit = protocol.MAX_RANKS_PER_AGENT
    require(ranks <= limit, f"an agent has over {limit} ranks")
    require(len({s.group for s in state.stages}) == len(state.stages), "a group is named twice")
    for publisher in state.publishers:
        require_rank(publisher.rank, publisher.world_size)
        require_names(publisher.instance, publisher.run, publisher.run_id)
        require(len(publisher.snapshots) <= protocol.MAX_RETAIN, "a rank has too many snapshots")
    for stage in state.stages:
        require_names(stage.group, stage.commit.run, stage.commit.run_id)
        require(stage.ranks, "a stage has no rank")
        for rank in stage.ranks:
            require_rank(rank.rank, rank.world_size)
            require_names(rank.instance, rank.holds.run, rank.holds.run_id)
