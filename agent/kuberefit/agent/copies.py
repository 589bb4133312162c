"""Checks, before a version is committed, that ranks which hold the same elements agree on them.

Tiles with the same box are compared by their digests. Tiles that only overlap are read, and
compared byte for byte whenever one of them has changed.
"""

import numpy as np

from kuberefit.errors import IncompleteRefit
from kuberefit.kernels.tiles import Ints
from kuberefit.net.protocol import some
from kuberefit.net.sources import Attempt, Holders, Sources
from kuberefit.net.staging import fill
from kuberefit.tiles.layout import trainer_ranks
from kuberefit.tiles.patch_log import PatchWriter
from kuberefit.tiles.tileset import NO_DIGEST, Target, TileSet
from kuberefit.tiles.tiling import Tiling

# Overlapping tiles are read this much at a time.
BATCH_BYTES = 32 << 20


class Copies:
    """Knows which tiles of one manifest share elements. `name` is for the memory that it reads to.

    Making one raises IncompleteRefit unless the manifest's shards cover every tensor.
    """

    def __init__(self, holders: Holders, attempt: Attempt, name: str) -> None:
        self._holders, self._name, self.manifest = holders, name, attempt.commit.manifest
        manifest = Sources(holders, attempt).manifest()
        assembly, self._layouts = manifest.assembly, [each.id for each in manifest.layouts]
        self._catalog, tiles = assembly.catalog, assembly.tiles[assembly.compared]
        # The shards leave no gap, so only a tensor with more elements than its own has copies.
        held = np.zeros(len(self._catalog.names), np.int64)
        np.add.at(held, tiles.tensor, tiles.volumes())
        rows = assembly.compared[(held > self._catalog.shapes.prod(axis=1))[tiles.tensor]]
        order, starts = assembly.tiles[rows].twins()
        # Tiles with the same box lie side by side, the lowest rank's first.
        self._numbers = assembly.numbers(rows[order])
        self._box_of = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(order)))
        self._boxes, self._firsts = assembly.tiles[rows[order[starts]]], self._numbers[starts]
        # The boxes that overlap, and the digests with which each pair last agreed.
        pairs = np.column_stack(self._boxes.overlaps(self._boxes))
        self._pairs = pairs[pairs[:, 0] < pairs[:, 1]]
        self._agreed = np.full_like(self._pairs, NO_DIGEST)
        self._chosen: tuple[list[int], Ints] = [], rows[:0]

    def __bool__(self) -> bool:
        return bool(len(self._numbers))

    def compare(self, attempt: Attempt) -> None:
        """Raise IncompleteRefit if the copies of the attempt's version differ."""
        self._holders.mover.drop_departed_peers()
        sources = Sources(self._holders, attempt)
        listing = sources.target(self._numbers[:0])[1][0]
        chosen = self._choose(listing.listed_digests)
        target, boxes = sources.target(self._numbers[chosen])[0], self._box_of[chosen]
        digests = np.full(len(self._boxes), NO_DIGEST)
        first = np.diff(boxes, prepend=-1) > 0
        digests[boxes[first]] = target.digests[first]
        differing = boxes[target.digests != digests[boxes]]
        if not len(differing):
            differing = self._compare_bytes(sources, target._replace(digests=digests))
        if len(differing):
            names = (self._catalog.names[n] for n in np.unique(self._boxes.tensor[differing]))
            raise IncompleteRefit(
                f"In version {attempt.commit.version}, trainer ranks publish different values for "
                f"the same elements of {some(names)}. A plain tensor means the whole, so publish a "
                "part as a Shard. Publish after all ranks have taken the same step, and publish "
                "what may differ between them from one rank only."
            )

    def _choose(self, digests: list[str]) -> Ints:
        """Leave out the ranks that publish the same documents as a lower one, and lone tiles."""
        documents = list(enumerate(zip(self._layouts, digests, strict=True)))
        ranks = sorted({pair: rank for rank, pair in reversed(documents)}.values())
        if ranks != self._chosen[0]:
            kept = np.flatnonzero(np.isin(trainer_ranks(self._numbers), ranks))
            shared = np.bincount(self._box_of[kept], minlength=len(self._boxes)) > 1
            shared[self._pairs] = True
            self._chosen = ranks, kept[shared[self._box_of[kept]]]
        return self._chosen[1]

    def _compare_bytes(self, sources: Sources, target: Target) -> Ints:
        """Return some boxes that differ from one that they overlap, if any do."""
        now = target.digests[self._pairs]
        changed = np.flatnonzero((now != self._agreed).any(axis=1))
        sizes = self._boxes.nbytes(self._catalog)[self._pairs[changed]].sum(axis=1)
        ends = np.flatnonzero(np.diff(sizes.cumsum() // BATCH_BYTES)) + 1
        for batch in np.split(changed, ends) if len(changed) else ():
            if len(differing := self._compare_batch(sources, target, self._pairs[batch])):
                return differing
            self._agreed[batch] = now[batch]
        return changed[:0]

    def _compare_batch(self, sources: Sources, target: Target, pairs: Ints) -> Ints:
        mover, rows = self._holders.mover, np.unique(pairs)
        tiling = Tiling.packed(self._catalog, self._boxes[rows], self._firsts[rows])
        arena = mover.allocate(tiling.nbytes)
        tiles = TileSet(tiling, arena, PatchWriter(tiling.sizes, mover.allocate_for_patches))
        tiles.aim_at(target._replace(digests=target.digests[rows]))
        try:
            fill(mover, self._name, tiles, sources)
        finally:
            mover.expose(self._name, [])

        def shared(row: int, other: int) -> bytes:
            box, beside = tiling.boxes[row : row + 1], tiling.boxes[other : other + 1]
            shape = *(box.high - box.low)[0], tiling.places.item_sizes[row]
            tile = np.ndarray(shape, np.uint8, arena.array(), int(tiling.offsets[row]))
            low, high = np.maximum(beside.low - box.low, 0), beside.high - box.low
            return tile[tuple(map(slice, low[0], high[0]))].tobytes()

        return pairs[[shared(a, b) != shared(b, a) for a, b in rows.searchsorted(pairs)], 0]
