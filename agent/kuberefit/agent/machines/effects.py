"""What the machines know of the world outside the pod, and what they ask the loop to do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

from kuberefit.agent.jobs import FetchTiles, Job, R
from kuberefit.agent.metrics import DropGauge, Measure
from kuberefit.tiles.arena import Arena
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit, Failure, Policy
from kuberefit.v1.rendezvous_pb2 import LocalReplicaView, PublisherView, Route, View


@dataclass
class AgentInputs:
    """What an agent has last heard from outside. The views stay while the rendezvous is away."""

    # Why the rendezvous cannot be reached, while it cannot.
    offline: Failure | None
    # The RefitJob says that the operator cannot reach it either.
    rendezvous_down: bool = False
    # Since it was last reached, it has shown other credentials than the agent's.
    rotating: bool = False
    has_view: bool = False
    policy: Policy = field(default_factory=Policy)
    # As in View.
    settling: bool = False
    life: float = 0
    # By weight set. The last is the newest.
    commits: dict[str, list[Commit]] = field(default_factory=dict)
    # Both by the name of the machine that they are about.
    publishers: dict[str, PublisherView] = field(default_factory=dict)
    replicas: dict[str, LocalReplicaView] = field(default_factory=dict)
    # The RefitJob's target revision for each weight set. Empty outside a cluster.
    triggers: dict[str, int] = field(default_factory=dict)

    @property
    def view(self) -> View:
        """All that the rendezvous has said, as one message."""
        return View(
            policy=self.policy,
            settling=self.settling,
            life=self.life,
            commits=[commit for each in self.commits.values() for commit in each],
            publishers=self.publishers,
            replicas=self.replicas.values(),
        )

    def transport(self, asked: str) -> str:
        """Choose the transport. A rank's own choice goes before the RefitJob's."""
        return (self.policy.transport or "auto") if asked == "auto" else asked


@dataclass(frozen=True)
class Tell:
    """Send a message on a rank's connection."""

    connection: int
    message: pb.ToRank
    arenas: Sequence[Arena] = ()


@dataclass(frozen=True)
class Start(Generic[R]):
    """Run a job. The loop then calls `on_end` with its outcome and the time."""

    job: Job[R]
    on_end: Callable[[R | Failure, float], None] = lambda outcome, now: None
    on_progress: Callable[[int], None] = lambda nbytes: None


@dataclass(frozen=True)
class Cancel:
    """Stop a job soon. Its machine no longer cares how it ends."""

    job: Job[Any]


@dataclass(frozen=True)
class Reroute:
    """Give a running pull another place in the relay tree."""

    job: FetchTiles
    route: Route


Effect = Tell | Measure | DropGauge | Start[Any] | Cancel | Reroute
