"""What the machines know of the world outside the pod, and what they ask the loop to do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

from kuberefit.agent.jobs import FetchTiles, Job, R
from kuberefit.agent.metrics import Measure
from kuberefit.tiles.arena import Arena
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Failure, Policy
from kuberefit.v1.rendezvous_pb2 import Route, View


@dataclass(frozen=True)
class AgentInputs:
    """What an agent has last heard from outside. The view stays while the rendezvous is away."""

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


Effect = Tell | Measure | Start[Any] | Cancel | Reroute
