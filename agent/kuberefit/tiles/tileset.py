"""The one type of which snapshots, stagings, a store's copy and a pushed checkpoint are made.

There is one rule: a tile is held when its digest is the commit's. So a new version, a rollback, a
new run, a new plan and a repair are the same operation, which is to take the tiles whose digests
differ. Version numbers are only hints for choosing patches, and a wrong one costs only time.

Peers' threads read a TileSet while it is being filled. A tile must therefore be forgotten before
its bytes are written, and the tables change only under `lock`.

A tile is also held while its bytes are *behind*: its patch has come with the right checksum, and is
written later, when nobody waits. Whoever is to read such a tile whole calls catch_up() first.
"""

from __future__ import annotations

import threading
from typing import NamedTuple, Self

import numpy as np

from kuberefit.kernels import WHOLE
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles.arena import THREADS, Arena, Mask, PatchPlaces, Rows, as_slice
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.patch_log import (
    NO_CHECKSUM,
    UNKNOWN,
    Chains,
    PatchLog,
    PatchWriter,
    checksums_of,
)
from kuberefit.tiles.tiling import Tiling, repack

# In place of a digest: the tile's bytes are not known, or are being written.
NO_DIGEST = 0
EVERY_ROW = slice(None)


class Target(NamedTuple):
    """What a commit says that some tiles must hold."""

    digests: Ints
    run_id: str
    version: int
    # The trainer has asked that even the tiles which have not changed be pulled.
    no_delta: bool = False


class TileSet:
    """Holds a tiling, an arena, the digests of what is really there, and the recent patches.

    With no arena, the tiles are in an engine's live parameters. It then keeps only their patches,
    and the digests that those lead to, and the install is what checks them.
    """

    # What it is being filled with, from the first call of aim_at() on.
    target: Target

    def __init__(self, tiling: Tiling, arena: Arena | None, log: PatchLog | None = None) -> None:
        self.tiling, self.arena, self.log = tiling, arena, log or PatchLog()
        self.lock = threading.RLock()
        self.digests = np.full(len(tiling), NO_DIGEST)
        # The hints: a version for each tile, and the run that they and the log count in.
        self.versions, self._run_id = np.full(len(tiling), UNKNOWN), ""
        # The tiles that may fall behind in this version, and those that have.
        self._may_wait, self.behind = np.zeros((2, len(tiling)), bool)
        self._catching_up = threading.Lock()
        # Where this version's patches lay before they last moved. A peer may yet read them there.
        self._outgrown: HostArena | None = None

    @classmethod
    def holding(
        cls,
        tiling: Tiling,
        arena: Arena | None,
        digests: Ints,
        version: int,
        log: PatchLog | None = None,
    ) -> Self:
        """Wrap tiles that have just been digested where they lie."""
        tiles = cls(tiling, arena, log)
        tiles.digests[:], tiles.versions[:] = digests, version
        return tiles

    @property
    def arenas(self) -> list[Arena]:
        return [*filter(None, [self.arena, self._outgrown]), *self.log.arenas]

    # Serving

    def find(self, numbers: Ints, digests: Ints) -> tuple[Ints, Mask]:
        """Return a row for each number, and whether the tile there has that digest."""
        rows, known = self.tiling.find(numbers)
        return rows, known & (self.digests[rows] == digests) if len(self.tiling) else known

    def patches_from(self, rows: Ints, versions: Ints) -> Chains:
        """Find the patches that should lead from those versions to what these tiles hold."""
        with self.lock:
            return self.log.chains(rows, versions, self.versions[rows], self.tiling.sizes[rows])

    def catch_up(self, rows: Rows = EVERY_ROW) -> None:
        """Write the patches that these tiles are still owed. Any thread may call it."""
        if not self.behind[rows].any():
            return
        with self._catching_up:
            assert self.arena is not None
            owed = np.unique(np.arange(len(self.behind))[rows][self.behind[rows]])
            self.arena.patch(self.tiling.places.take(owed), self._step.patches.take(owed), THREADS)
            self.behind[owed] = False

    # Filling

    def aim_at(self, target: Target, may_wait: Mask | bool = False) -> None:
        """Begin to take a version, or go on with it. Tiles that have its digests are done.

        The tiles of `may_wait` may fall behind.
        """
        assert isinstance(self.log, PatchWriter)
        self.catch_up()
        self._may_wait[:] = may_wait
        if self._run_id != target.run_id:
            # Another run's version numbers would only lead to the wrong patches.
            with self.lock:
                self._run_id = target.run_id
                self.versions[:] = UNKNOWN
                self.log.clear()
        if target.no_delta:
            self.forget(self.versions != target.version)
        with self.lock:
            self.target, self._outgrown = target, None
            self._step = self.log.begin(int(self.versions.max(initial=UNKNOWN)), target.version)
            self.versions[~self.missing()] = target.version

    def missing(self, rows: Rows = EVERY_ROW) -> Mask:
        differs: Mask = self.digests[rows] != self.target.digests[rows]
        return differs

    def forget(self, rows: Rows = EVERY_ROW) -> None:
        """Stop holding these tiles. Call it before their bytes are written."""
        with self.lock:
            self.digests[rows], self.versions[rows] = NO_DIGEST, UNKNOWN

    def reserve_patches(self, sizes: Ints) -> PatchPlaces | None:
        """Make room in the log for patches that are about to arrive, or return None if full."""
        assert isinstance(self.log, PatchWriter)
        with self.lock:
            before, start = self._step.arena, self.log.reserve(int(sizes.sum()))
            if self._step.arena is not before:
                self._outgrown = before
        if start is None:
            return None
        return PatchPlaces(self._step.arena, start + np.cumsum(sizes) - sizes, sizes)

    def take_patches(
        self, rows: Ints, patches: PatchPlaces, checksums: Ints | int = NO_CHECKSUM
    ) -> None:
        """Check patches, at their own cost. A tile whose patch is wrong is forgotten."""
        if logged := patches.arena is self._step.arena:
            self._step.offsets[rows], self._step.checksums[rows] = patches.offsets, checksums
        if self.arena:
            right = self._may_wait[rows] & logged & (checksums != NO_CHECKSUM)
            if right.any():
                right &= checksums == checksums_of(
                    patches, self.digests[rows], self.target.digests[rows]
                )
                self.behind[rows[right]] = True
            if len(now := np.flatnonzero(~right)):
                right[now] = self._apply(rows[now], patches.take(now))
            rows, patches = rows[right], patches.take(right)
        self.record(rows, patches.sizes if logged else WHOLE)

    def _apply(self, rows: Ints, patches: PatchPlaces) -> Mask:
        """Write patches, and return which of them have led to the commit's digests."""
        assert self.arena is not None
        digests = self.digests[rows]
        self.forget(rows)
        digests += self.arena.patch(self.tiling.places.take(rows), patches)
        return self._matches(rows, digests)

    def take_tiles(self, rows: Ints, threads: int = 1) -> Mask:
        """Check tiles that have landed whole, and return which are right. `rows` must rise."""
        assert self.arena is not None
        landed = as_slice(rows)
        right = self._matches(landed, self.arena.digest(self.tiling.places.take(landed), threads))
        self.record(landed if right.all() else rows[right], WHOLE)
        return right

    def record(self, rows: Rows, patch_sizes: Ints | int) -> None:
        """Count these tiles as held. With an arena, they must have been checked."""
        with self.lock:
            self._step.sizes[rows] = patch_sizes
            self.digests[rows], self.versions[rows] = self.target.digests[rows], self.target.version

    def verify(self, rows: Rows = EVERY_ROW, threads: int = 1) -> None:
        """Digest these tiles again, so that one whose bytes have changed counts as missing."""
        assert self.arena is not None
        self.catch_up(rows)
        digests = self.arena.digest(self.tiling.places.take(rows), threads)
        with self.lock:
            self.digests[rows] = digests

    def retile(self, tiling: Tiling, log: PatchWriter, threads: int = 1) -> TileSet:
        """Hand the arena, which must have room, to a set with another tiling.

        Whatever the two have in common need not be pulled again. On a GPU nothing is moved, so
        that goes only for the tiles that keep their places.
        """
        new = TileSet(tiling, self.arena, log)
        new._run_id = self._run_id
        new.versions[:] = self.versions.max(initial=UNKNOWN)
        self.forget()
        self.catch_up()
        if isinstance(self.arena, HostArena):
            repack(self.arena, self.tiling, self.arena, tiling)
        if self.arena:
            new.verify(threads=threads)
        return new

    def _matches(self, rows: Rows, digests: Ints) -> Mask:
        """Compare digests of bytes that have arrived with the commit's."""
        right: Mask = digests == self.target.digests[rows]
        return right
