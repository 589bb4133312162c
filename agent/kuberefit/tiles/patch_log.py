"""Keeps the recent patches of a TileSet, and finds those that lead from one version to another.

Nothing rests on the log being right: a patched tile is checked against the commit's digest before
it is served to users, and is taken whole if that fails.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kuberefit import kernels
from kuberefit.errors import OutOfSharedMemory
from kuberefit.kernels import WHOLE
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles.arena import PatchPlaces
from kuberefit.tiles.host import HostArena

# As a version: nothing is known.
UNKNOWN = -1
# How many versions' patches are kept, beside those of the version that is being written.
KEPT_VERSIONS = 8
# Past this share of a tile, patches save too little. For the same reason, all patches together
# take no more than this share of the tiles' size.
MAX_SHARE = 0.5
MIN_ARENA_BYTES = 64 << 10
NO_CHECKSUM = 0


def checksums_of(patches: PatchPlaces, before: Ints, after: Ints, threads: int = 1) -> Ints:
    """Tie the bytes of patches in host memory to their tiles' digests before and after them.

    A reader that finds the trainer's checksum knows that it has the patch which the trainer made
    for its very bytes. That takes a read of the patch, where applying it takes scattered writes.
    """
    checksums, rows = np.full(len(after), NO_CHECKSUM), np.flatnonzero(patches.sizes > 0)
    addresses, sizes = patches.take(rows).for_kernels()
    own = kernels.digest(kernels.Tiles.dense(addresses, sizes, np.ones_like(sizes)), threads)
    checksums[rows] = own + after[rows] - before[rows]
    return checksums


@dataclass(eq=False)
class Step:
    """Says how each tile changed after version `since`, up to `version`.

    A patch holds new values, not differences, so it also applies to any version in between.
    """

    since: int
    version: int
    offsets: Ints
    # 0 where the tile did not change, and WHOLE where it has no patch.
    sizes: Ints
    arena: HostArena | None = None
    # The bytes of the arena that are taken.
    used: int = 0
    checksums: Ints = field(init=False)

    def __post_init__(self) -> None:
        self.checksums = np.zeros(len(self.sizes), np.int64)

    @property
    def patches(self) -> PatchPlaces:
        return PatchPlaces(self.arena, self.offsets, self.sizes)


class Chains(NamedTuple):
    """The patches that bring each of some tiles to a version."""

    # For each tile. WHOLE if patches do not reach back far enough, or do not pay.
    counts: Ints
    # Tile by tile, oldest first.
    addresses: Ints
    sizes: Ints
    checksums: Ints


class PatchLog:
    """Holds steps, oldest first, each of which starts where the last one ended."""

    def __init__(self, steps: Iterable[Step] = ()) -> None:
        self.steps = list(steps)

    @property
    def arenas(self) -> list[HostArena]:
        return [step.arena for step in self.steps if step.arena]

    def between(self, since: int, version: int) -> list[Step] | None:
        """Return the steps from one version to another, or None if some are missing."""
        steps = [step for step in self.steps if since < step.version <= version]
        whole = steps and steps[0].since <= since and steps[-1].version == version
        return steps if whole or since == version else None

    def chains(self, rows: Ints, since: Ints, until: Ints, tile_sizes: Ints) -> Chains:
        """Find the patches that bring each of these tiles from its `since` to its `until`."""
        known, newest = since != UNKNOWN, until.max()
        oldest = since.min(initial=newest, where=known)
        steps = [step for step in self.steps if oldest < step.version <= newest]
        nothing = np.zeros((3, 0), np.int64)
        if not steps:
            return Chains(np.where(known & (since == until), 0, WHOLE), *nothing)
        # A row for each step, and a column for each tile.
        sizes = np.stack(
            [s.sizes[rows] * ((since < s.version) & (s.version <= until)) for s in steps]
        )
        whole = (since < steps[0].since) | (since > until) | (until > steps[-1].version)
        whole |= (sizes == WHOLE).any(axis=0)
        if whole.all():
            return Chains(np.full(len(rows), WHOLE), *nothing)
        whole |= sizes.sum(axis=0) > MAX_SHARE * tile_sizes
        addresses = np.stack([s.patches.take(rows).for_kernels().addresses for s in steps])
        taken = (sizes > 0) & ~whole
        counts = np.where(whole, WHOLE, taken.sum(axis=0))
        checksums = np.stack([step.checksums[rows] for step in steps])
        return Chains(counts, *(each.T[taken.T] for each in (addresses, sizes, checksums)))


class PatchWriter(PatchLog):
    """Adds the patches that this process makes or pulls. Once warm, it allocates nothing."""

    def __init__(self, tile_sizes: Ints, allocate: Callable[[int], HostArena]) -> None:
        super().__init__()
        self._count, self._allocate = len(tile_sizes), allocate
        self._budget = max(int(MAX_SHARE * tile_sizes.sum()), MIN_ARENA_BYTES)
        # The arena of the last step that was dropped, for the next step to use.
        self._spare: HostArena | None = None

    @property
    def arenas(self) -> list[HostArena]:
        return [*super().arenas, *filter(None, [self._spare])]

    def begin(self, held: int, version: int) -> Step:
        """Return the step to `version`. A log that does not lead there starts anew from `held`."""
        newest = self.steps[-1].version if self.steps else None
        if newest == version:
            return self.steps[-1]
        if newest is None or newest > version:
            self.clear()
            newest = held if 0 <= held < version else version
        elif len(self.steps) > KEPT_VERSIONS:
            self._drop_oldest()
        self.steps.append(Step(newest, version, *np.zeros((2, self._count), np.int64)))
        return self.steps[-1]

    def clear(self) -> None:
        while self.steps:
            self._drop_oldest()

    def reserve(self, nbytes: int) -> int | None:
        """Return an offset in the newest step's arena, which may be replaced, or None if full."""
        step = self.steps[-1]
        start, needed = step.used, step.used + nbytes
        if step.arena is None or step.arena.nbytes < needed:
            if (arena := self._larger_arena(needed)) is None:
                return None
            if step.arena:
                arena.array()[:start] = step.arena.array()[:start]
            step.arena = arena
        step.used = needed
        return start

    def _larger_arena(self, needed: int) -> HostArena | None:
        if needed > self._budget:
            return None
        # A relayed step comes in pieces, and is likely to end as large as the one before it.
        expected = max(needed, 2 * self.steps[-1].used, *(s.used for s in self.steps[-2:-1]))
        size = min(max(expected + expected // 4, MIN_ARENA_BYTES), self._budget)
        while True:
            spare, self._spare = self._spare, None
            if spare and needed <= spare.nbytes <= 4 * size:
                return spare
            earlier = sum(step.arena.nbytes for step in self.steps[:-1] if step.arena)
            if earlier + size <= self._budget:
                break
            self._drop_oldest()
        try:
            return self._allocate(size)
        except OutOfSharedMemory:
            return None

    def _drop_oldest(self) -> None:
        self._spare = self.steps.pop(0).arena or self._spare
