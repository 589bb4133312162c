"""The rendezvous's record of one connected agent, and the limits on what it may say."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from kuberefit.errors import Unauthorized
from kuberefit.net import protocol
from kuberefit.net.credentials import Access
from kuberefit.net.documents import Document
from kuberefit.net.protocol import require, require_names, require_rank
from kuberefit.rendezvous.location import Location
from kuberefit.rendezvous.parts import GENERAL, Kind, Part
from kuberefit.v1.fleet_pb2 import Commit, Failure
from kuberefit.v1.rendezvous_pb2 import AgentState, LocalReplicaState, StoreState
from kuberefit.v1.transport_pb2 import Contact

# A RefitJob's status may go on naming weight sets that the rendezvous has forgotten.
MAX_PARTS = 64 * protocol.MAX_WEIGHT_SETS


@dataclass(eq=False)
class Session:
    """Records one agent, until its stream ends or it has been silent for a whole lease."""

    agent: str
    pod: str
    contact: Contact
    heard: float
    # Called when its view may have changed, or it has ended.
    notify: Callable[[], None]
    # What its token allows.
    access: Access = Access.READ
    # Where the agent says that it is, and where it counts as being.
    stated_location: Location = ()
    location: Location = ()
    # Its pod is being deleted.
    terminating: bool = False
    # Its state, and the documents that each part of it names.
    parts: dict[Part, AgentState] = field(default_factory=dict)
    documents: dict[Part, dict[str, Document]] = field(default_factory=dict)
    # The RefitJob's target for each weight set. Empty if the agent watches no RefitJob.
    triggers: dict[str, int] = field(default_factory=dict)
    # The parts that belong to no weight set, because the job has no room for another.
    refused: dict[Part, Failure] = field(default_factory=dict)
    # The parts of its view that may have changed since it was last told.
    stale: dict[Part, None] = field(default_factory=dict)
    ended: bool = False
    # It ended by its silence, so the agent may only be busy.
    silent: bool = False
    # What its parts add up to.
    _ranks: int = 0
    _bytes: int = 0

    @property
    def general(self) -> AgentState:
        return self.parts.get(GENERAL) or AgentState()

    def store_state(self, weight_set: str) -> StoreState:
        """Return what it has of that set as a store. That is empty for any other agent."""
        return self.parts.get(Part(Kind.SET, weight_set), AgentState()).store

    def label(self, what: str) -> str:
        return f"{what} (pod {self.pod})" if self.pod else what

    def wake(self, part: Part) -> None:
        self.stale[part] = None
        self.notify()

    def check(self, changes: Mapping[Part, AgentState | None]) -> None:
        """Raise unless the state stays within the limits, and the agent's token allows it."""
        ranks, nbytes, count = self._ranks, self._bytes, len(self.parts)
        for part, state in changes.items():
            for each, sign in ((state, 1), (self.parts.get(part), -1)):
                if each is not None:
                    ranks += sign * _ranks_in(each)
                    nbytes += sign * each.ByteSize()
                    count += sign
            if state is not None:
                require_names(part.weight_set, part.name)
                _check(state, self.access)
        most = protocol.MAX_RANKS_PER_AGENT
        require(ranks <= most, f"an agent has over {most} ranks")
        require(count <= MAX_PARTS, f"an agent's state has over {MAX_PARTS} parts")
        require(nbytes <= protocol.MAX_MESSAGE_BYTES, "an agent's state has over 256 MiB")
        self._ranks, self._bytes = ranks, nbytes

    def record(self, part: Part, state: AgentState | None) -> None:
        if state is None:
            del self.parts[part]
        else:
            self.parts[part] = state
        if part.kind is Kind.TRIGGER:
            self.triggers.pop(part.weight_set, None)
            self.triggers.update(state.triggers if state else {})


def held_in(local: LocalReplicaState) -> list[Commit]:
    """List the commits that an agent's share of a replica has staged or installed."""
    return [local.commit, *(rank.holds for rank in local.ranks)]


def check_commit(commit: Commit) -> None:
    require_names(commit.weight_set, commit.run, commit.run_id, commit.manifest, commit.digests)
    # A later commit must be able to have a greater one.
    require(0 <= commit.revision <= protocol.MAX_VERSION // 2, "a revision is not valid")


def _ranks_in(state: AgentState) -> int:
    return len(state.publishers) + sum(len(local.ranks) for local in state.replicas)


def _check(state: AgentState, access: Access) -> None:
    # A store brings commits from its disk that no rendezvous of this job has made.
    if access < Access.PUBLISH and (state.publishers or state.HasField("store")):
        raise Unauthorized("A token to read cannot publish weights, or run the job's store.")
    require_names(state.trigger_problem, state.store.damage)
    # Beside those, it keeps the target.
    most = protocol.MAX_STORED_REVISIONS + 1
    listed = max(len(state.store.stored), len(state.store.loaded))
    require(listed <= most, "a store has too many revisions")
    for revision in state.store.last_revisions.values():
        check_commit(Commit(revision=revision))
    for commit in (*state.store.stored, *(c for local in state.replicas for c in held_in(local))):
        check_commit(commit)
    for publisher in state.publishers:
        require_rank(publisher.rank, publisher.world_size)
        require_names(publisher.weight_set, publisher.run, publisher.run_id, publisher.launch)
        require(len(publisher.snapshots) <= protocol.MAX_RETAIN, "a rank has too many snapshots")
    for local in state.replicas:
        require(local.ranks, "a replica has no rank")
        for rank in local.ranks:
            require_rank(rank.rank, rank.world_size)
            require_names(rank.instance)
            require(len(rank.unplaced) <= protocol.MAX_TENSORS, "a rank names too many tensors")
