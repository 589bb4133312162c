"""What an agent has last heard of the world outside its pod."""

from dataclasses import dataclass, field

from kuberefit.v1.fleet_pb2 import Failure, Policy
from kuberefit.v1.rendezvous_pb2 import View


@dataclass(frozen=True)
class News:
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
