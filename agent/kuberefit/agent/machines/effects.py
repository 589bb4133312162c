"""What the machines ask the loop to do, and what comes back from the slow things."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from kuberefit.agent.pipe import Arenas
from kuberefit.net.documents import Document
from kuberefit.net.protocol import DEFAULT_SET
from kuberefit.tiles.arena import Arena
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit, Failure, Policy, Refit, TrainerWarning
from kuberefit.v1.rendezvous_pb2 import Route, View


@dataclass(frozen=True)
class AgentInputs:
    """The last view stays while the rendezvous is away."""

    # Why the rendezvous cannot be reached, while it cannot.
    offline: Failure | None
    view: View = field(default_factory=View)
    has_view: bool = False
    # The RefitJob's target revision for each weight set. Empty outside a cluster.
    triggers: dict[str, int] = field(default_factory=dict)

    @property
    def policy(self) -> Policy:
        return self.view.policy

    def transport(self, asked: str) -> str:
        """A rank's own choice goes before the RefitJob's."""
        return (self.policy.transport or "auto") if asked == "auto" else asked


@dataclass(frozen=True)
class Tell:
    """Send a message on a rank's connection."""

    connection: int
    message: pb.ToRank
    arenas: Sequence[Arena] = ()


@dataclass(frozen=True)
class Measure:
    """Record a value in one of the agent's metrics."""

    metric: Literal["stage_seconds", "pause_seconds", "failures", "version_lag"]
    label: str
    value: float = 1
    weight_set: str = DEFAULT_SET


@dataclass(frozen=True, eq=False)
class Job:
    """Slow work. The jobs of one owner run one after another, and each is known by its identity."""

    # The name of a trainer rank's or a local replica's store.
    owner: str


@dataclass(frozen=True)
class Cancel:
    """Stop a job soon. Its machine no longer cares how it ends."""

    job: Job


@dataclass(frozen=True, eq=False)
class ServeTransport(Job):
    """Start a transport now, while nobody waits for it."""

    transport: str


@dataclass(frozen=True, eq=False)
class LetGo(Job):
    """Let go of all that the owner has in the mover."""


# A trainer rank's


@dataclass(frozen=True, eq=False)
class ServeSnapshot(Job):
    """Make a snapshot readable."""

    rank: int
    offer: pb.SnapshotOffer
    arenas: Arenas
    transport: str


@dataclass(frozen=True, eq=False)
class WithdrawSnapshot(Job):
    """Offer a slot's tiles no more."""

    slot: int


@dataclass(frozen=True, eq=False)
class FetchEdges(Job):
    """Ends with ReaderEdges."""

    names: Sequence[str]


@dataclass(frozen=True, eq=False)
class Prove(Job):
    """Fails unless the shards of all ranks cover every tensor. It goes on as CompareCopies does."""

    commit: Commit


@dataclass(frozen=True, eq=False)
class CompareCopies(Job):
    """Ends with a TrainerWarning, which is empty if the ranks' copies of each shard agree."""

    commit: Commit


# A local replica's


@dataclass(frozen=True, eq=False)
class OpenVersion(Job):
    """Ends with the Capture that asks a rank what it needs of that version."""

    commit: Commit


@dataclass(frozen=True, eq=False)
class MakePlan(Job):
    """Ends with a PlanSummary."""

    commit: Commit
    needs: Sequence[pb.Needs]
    # The ranks pull whole tiles themselves.
    patches_only: bool


@dataclass(frozen=True)
class PlanSummary:
    """What a machine needs to know of a plan."""

    id: str
    edges: Document
    total_bytes: int
    # In the order of the needs.
    ranks: Sequence[pb.RankTiles]


@dataclass(frozen=True, eq=False)
class FetchTiles(Job):
    """Ends with a Pulled, also if the pull fails."""

    commit: Commit
    transport: str
    route: Route
    suspects: frozenset[str]
    best_rate: float
    # For each rank: its tiles, and what its model holds.
    ranks: Sequence[tuple[pb.RankTiles, Commit]]


@dataclass(frozen=True)
class Reroute:
    """Give a running pull another place in the relay tree."""

    job: FetchTiles
    route: Route


@dataclass(frozen=True, eq=False)
class RepairTiles(Job):
    """Ends with a Pulled, for the rank on that connection."""

    connection: int
    damage: pb.Damage
    transport: str


@dataclass(frozen=True)
class Pulled:
    """How a pull went."""

    figures: Refit
    failure: Failure | None = None
    # The agents that it could not read from.
    suspects: frozenset[str] = frozenset()
    # For each rank, unless it failed.
    handovers: Sequence[tuple[pb.Handover, Sequence[Arena]]] = field(default_factory=list)


# A driver's


@dataclass(frozen=True, eq=False)
class EngineJob(Job):
    """A call to the engine of that kind at that URL."""

    engine: tuple[str, str]


@dataclass(frozen=True, eq=False)
class ProbeEngine(EngineJob):
    """Ends with whether the engine is awake."""


@dataclass(frozen=True, eq=False)
class DriveInstall(EngineJob):
    """Pause the engine, have it install, and resume it."""

    commit: Commit
    policy: Policy


@dataclass(frozen=True)
class Resumed:
    """How a DriveInstall ends that failed before any write, and left the engine serving."""

    failure: Failure


Effect = Tell | Measure | Job | Cancel | Reroute
# How a job ended. Any job can end with a Failure.
JobResult = (
    Failure
    | pb.ReaderEdges
    | TrainerWarning
    | pb.Capture
    | PlanSummary
    | Pulled
    | Resumed
    | bool
    | None
)
