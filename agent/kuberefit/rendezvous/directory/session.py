"""The rendezvous's record of one connected agent."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kuberefit.errors import Unauthorized
from kuberefit.net import protocol
from kuberefit.net.credentials import Access
from kuberefit.net.documents import Document
from kuberefit.net.protocol import require, require_names, require_rank
from kuberefit.rendezvous.location import Location
from kuberefit.v1.fleet_pb2 import Commit
from kuberefit.v1.rendezvous_pb2 import AgentState
from kuberefit.v1.transport_pb2 import Contact


@dataclass(eq=False)
class Session:
    """Records one agent, until its stream ends or it has been silent for a whole lease."""

    agent: str
    pod: str
    contact: Contact
    heard: float
    # Called when its view may have changed, or it has ended.
    wake: Callable[[], None]
    # What its token allows.
    access: Access = Access.READ
    # Where the agent says that it is, and where it counts as being.
    stated_location: Location = ()
    location: Location = ()
    state: AgentState = field(default_factory=AgentState)
    documents: dict[str, Document] = field(default_factory=dict)
    ended: bool = False
    # It ended by its silence, so the agent may only be busy.
    silent: bool = False

    def label(self, what: str) -> str:
        return f"{what} (pod {self.pod})" if self.pod else what


def sets_in(state: AgentState) -> set[str]:
    named = {p.weight_set for p in state.publishers} | {r.weight_set for r in state.replicas}
    return named | {each.weight_set for each in state.store.stored} | {*state.store.last_revisions}


def held_in(state: AgentState) -> list[Commit]:
    """List the commits that an agent's replicas have staged or installed."""
    staged = [local.commit for local in state.replicas]
    return staged + [rank.holds for local in state.replicas for rank in local.ranks]


def check(state: AgentState, access: Access) -> None:
    """Raise unless the state is within the limits, and the agent's token allows it."""
    # A store brings commits from its disk that no rendezvous of this job has made.
    if access < Access.PUBLISH and (state.publishers or state.HasField("store")):
        raise Unauthorized("A token to read cannot publish weights, or run the job's store.")
    ranks = len(state.publishers) + sum(len(local.ranks) or 1 for local in state.replicas)
    limit = protocol.MAX_RANKS_PER_AGENT
    require(ranks <= limit, f"an agent has over {limit} ranks")
    require_names(state.trigger_problem, state.store.damage)
    # Beside those, it keeps the target.
    most = (protocol.MAX_STORED_REVISIONS + 1) * len(sets_in(state))
    require(len(state.store.stored) <= most, "a store has too many revisions")
    groups = {(local.weight_set, local.group) for local in state.replicas}
    require(len(groups) == len(state.replicas), "a group is named twice")
    for publisher in state.publishers:
        require_rank(publisher.rank, publisher.world_size)
        require_names(publisher.instance, publisher.run, publisher.run_id)
        require(len(publisher.snapshots) <= protocol.MAX_RETAIN, "a rank has too many snapshots")
    for local in state.replicas:
        require_names(local.group, local.commit.run, local.commit.run_id)
        require(local.ranks, "a replica has no rank")
        for rank in local.ranks:
            require_rank(rank.rank, rank.world_size)
            require_names(rank.instance, rank.holds.run, rank.holds.run_id)
