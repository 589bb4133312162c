"""Remembers the weight sets that were removed last.

An agent, a trainer or a store that was away at the time still has such a set, and would bring it
back. The rendezvous has no disk, so every agent is told these with the policy, for its successor.
"""

from kuberefit.net.protocol import MAX_REMOVALS, copy
from kuberefit.v1.fleet_pb2 import Policy, Removal
from kuberefit.v1.rendezvous_pb2 import View

# Of the runs that a name has had, only the last few can still have ranks somewhere.
MAX_RUNS = 8


class Removals:
    """Keeps the last removals by name. Their revisions say which those are."""

    def __init__(self) -> None:
        self.by_name: dict[str, Removal] = {}
        # The last view that was made, with the policy that it was made from.
        self._view: tuple[Policy, View] | None = None

    def is_news(self, name: str, removal: Removal) -> bool:
        return removal.revision > self.by_name.get(name, Removal()).revision

    def add(self, name: str, removal: Removal) -> Removal:
        """Remember a removal, and return it as it is kept."""
        run_ids = list(dict.fromkeys(filter(None, removal.run_ids)))[-MAX_RUNS:]
        kept = self.by_name[name] = Removal(revision=removal.revision, run_ids=run_ids)
        if len(self.by_name) > MAX_REMOVALS:
            del self.by_name[min(self.by_name, key=lambda each: self.by_name[each].revision)]
        self._view = None
        return kept

    def of_targets(self, policy: Policy) -> dict[str, int]:
        """Return the revisions of the removals that cover one of a policy's targets."""
        targets = policy.target_revisions if self.by_name else {}
        named = ((name, self.by_name[name].revision) for name in targets if name in self.by_name)
        return {name: revision for name, revision in named if targets[name] <= revision}

    def view_with(self, policy: Policy) -> View:
        """Give the part of a view that has the policy. All sessions share it."""
        if self._view is None or self._view[0] is not policy:
            told = copy(policy)
            told.MergeFrom(Policy(removed=self.by_name))
            self._view = policy, View(policy=told)
        return self._view[1]
