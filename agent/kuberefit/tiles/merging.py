"""Makes one patch of several steps, for a replica that is far behind.

Training changes the same elements again and again, so a merged patch is much smaller than the chain
that it stands for. Only a trainer's agent merges. A replica relays the patch as it came.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

import numpy as np

from kuberefit import kernels
from kuberefit.errors import OutOfSharedMemory
from kuberefit.kernels import WHOLE
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles.arena import THREADS, Arena, Places
from kuberefit.tiles.host import HostArena, require_room
from kuberefit.tiles.patch_log import MAX_SHARE, UNKNOWN, Chains, PatchLog, Step
from kuberefit.tiles.tileset import TileSet
from kuberefit.tiles.tiling import Tiling

# A replica that has skipped just one version gains too little to wait for a merge.
MIN_STEPS = 3
# A reader waits for the merge, which takes a thread about a second for this many bytes.
MAX_BYTES = THREADS * (512 << 20) if kernels.NATIVE else 16 << 20
# A snapshot keeps the merged patches from this many older versions.
KEPT_MERGES = 2
_BATCH_BYTES = 32 << 20


class MergingTileSet(TileSet):
    """A snapshot that merges long chains. It calls `on_merge` when its `arenas` have changed."""

    on_merge: Callable[[], None]

    def __init__(self, tiling: Tiling, arena: Arena | None, log: PatchLog | None = None) -> None:
        super().__init__(tiling, arena, log)
        self._merging = threading.Lock()
        # By the version from which they lead, oldest merge first.
        self._merged: dict[int, Step] = {}

    @property
    def arenas(self) -> list[Arena]:
        return [*super().arenas, *PatchLog(self._merged.values()).arenas]

    def patches_from(self, rows: Ints, versions: Ints) -> Chains:
        version = int(self.versions.max(initial=UNKNOWN))
        since = int(versions.min(initial=version, where=versions != UNKNOWN))
        steps = self.log.between(since, version) or []
        if len(steps) < MIN_STEPS or (step := self._merge_once(steps)) is None:
            return super().patches_from(rows, versions)
        return PatchLog([step]).chains(rows, versions, self.versions[rows], self.tiling.sizes[rows])

    def _merge_once(self, steps: list[Step]) -> Step | None:
        with self._merging:
            since = steps[0].since
            if since not in self._merged and (step := merge(steps, self.tiling.places)):
                self._merged = dict([*self._merged.items(), (since, step)][-KEPT_MERGES:])
                self.on_merge()
            return self._merged.get(since)


def merge(steps: Sequence[Step], places: Places) -> Step | None:
    """Return one step that does what these do, or None if it takes too much time or memory."""
    sizes = np.column_stack([step.sizes for step in steps])
    whole = (sizes == WHOLE).any(axis=1)
    sizes[whole] = 0
    totals = sizes.sum(axis=1)
    if not 0 < totals.sum() <= MAX_BYTES:
        return None
    sources = np.column_stack([step.patches.for_kernels().addresses for step in steps])
    rows = np.flatnonzero(totals)
    breaks = np.flatnonzero(np.diff(totals[rows].cumsum() // _BATCH_BYTES)) + 1
    try:
        # Only the pages that are written take up memory.
        merged, used = HostArena(int(totals.sum())), 0
        for batch in np.split(rows, breaks):
            require_room(2 * int(totals[batch].sum()))
            joined = HostArena(int(totals[batch].sum()))
            _gather(sources[batch].ravel(), sizes[batch].ravel(), joined.address)
            starts = joined.address + totals[batch].cumsum() - totals[batch]
            patches = kernels.Patches(starts, totals[batch])
            totals[batch] = kernels.merge(*places.take(batch)[1:], patches, THREADS)
            too_large = batch[totals[batch] > MAX_SHARE * places.sizes[batch]]
            whole[too_large], totals[too_large] = True, 0
            _gather(starts, totals[batch], merged.address + used)
            used += int(totals[batch].sum())
        # A transport would pin all the pages of that one.
        require_room(used)
        arena = HostArena(max(used, 1))
    except OutOfSharedMemory:
        return None
    arena.array()[:used] = merged.array()[:used]
    offsets, sizes = totals.cumsum() - totals, np.where(whole, WHOLE, totals)
    return Step(steps[0].since, steps[-1].version, offsets, sizes, arena, used)


def _gather(addresses: Ints, sizes: Ints, to: int) -> None:
    """Copy patches so that they lie end to end."""
    used = sizes > 0
    kernels.copy(addresses[used], (to + sizes.cumsum() - sizes)[used], sizes[used], THREADS)
