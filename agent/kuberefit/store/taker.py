"""Pulls one weight set's versions into a store's memory, as a replica that needs everything."""

from kuberefit.geometry.table import BoxTable
from kuberefit.memory.arena import PatchPlaces
from kuberefit.memory.host import HostArena
from kuberefit.store.history import History
from kuberefit.store.tiling import Cut
from kuberefit.store.writing import TakenVersion
from kuberefit.transfer.holders import Lookup
from kuberefit.transfer.mover import Mover
from kuberefit.transfer.sources import Attempt
from kuberefit.transfer.staging import Staging
from kuberefit.v1.fleet_pb2 import Commit
from kuberefit.v1.sidecar_pb2 import Needs
from kuberefit.wire import codec
from kuberefit.wire.protocol import key, replica_store


class Taker:
    """Only the store's working thread calls it."""

    def __init__(self, weight_set: str, mover: Mover, lookup: Lookup, history: History) -> None:
        self.staging = Staging(mover, lookup, replica_store(weight_set, "taken"))
        self._history = history
        self._cut: Cut | None = None
        # What all its tiles hold, while they hold one version.
        self.holds: Commit | None = None

    def take(self, attempt: Attempt) -> TakenVersion:
        commit, held, self.holds = attempt.commit, self.holds, None
        if self._cut is None or self._cut.index.manifest.id != commit.manifest:
            self._cut = None
            index = self.staging.open(commit)
            everything = Needs(boxes=codec.encode_boxes(BoxTable.whole(index.assembly.catalog)))
            self.staging.plan(commit, [everything], direct=False)
            self._cut = Cut(index, self.staging.store.tiles)
        self.staging.fetch(attempt, lambda nbytes: None)
        self.holds, store = commit, self.staging.store
        assert isinstance(store.arena, HostArena)
        cut = self._history.cuts.get(commit.manifest, self._cut)
        return TakenVersion(commit, cut, store.arena, store.digests, self._patches(held, commit))

    def _patches(self, held: Commit | None, commit: Commit) -> PatchPlaces | None:
        """A patch was checked on the staged tile, so it counts only if the disk has the same."""
        stored = [record.key for record in self._history.sound[-1:]]
        if held is None or [key(held)] != stored or held.manifest != commit.manifest:
            return None
        step = self.staging.store.log.steps[-1]
        leads = (held.run_id, held.version) == (commit.run_id, step.since)
        return step.patches if leads and step.version == commit.version else None
