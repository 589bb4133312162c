"""A store's own copy of one revision, and the update that leads from it to another.

Steps are made from a copy's old values, and followers serve from it while they download. So all of
an update is collected and checked beside the copy, which then takes it in one go. Only a stretch of
which the copy holds nothing worth keeping is written in place.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

import numpy as np

from kuberefit import kernels
from kuberefit.kernels import WHOLE, Patches, Tiles
from kuberefit.kernels.tiles import Ints
from kuberefit.net.documents import Document
from kuberefit.store.frames import Changes
from kuberefit.store.record import Cut, Record
from kuberefit.store.storage import Storage
from kuberefit.tiles.arena import THREADS, Mask, PatchPlaces, Rows
from kuberefit.tiles.host import BorrowedArena, HostArena
from kuberefit.tiles.patch_log import MAX_SHARE, PatchWriter, checksums_of
from kuberefit.tiles.tileset import NO_DIGEST, Target, TileSet
from kuberefit.tiles.tiling import repack

# An update's room comes in arenas that grow to this size.
_ROOM_BYTES = 32 << 20
# For patches that are known by their addresses.
ANYWHERE = BorrowedArena(frozenset())


class Copy:
    """Holds a weight set's tiles, and knows of which record each stretch is."""

    def __init__(self, storage: Storage, cut: Cut) -> None:
        self.storage, self.cut = storage, cut
        self.arena = storage.allocate(cut.tiling.nbytes)
        self.tiles = TileSet(
            cut.tiling, self.arena, PatchWriter(cut.tiling.sizes, storage.allocate)
        )
        # For each stretch, the number of the record that it is of, or 0.
        self.held = np.zeros(len(cut.stretches), np.int64)
        # Set while all of them are of that one. Peers ask for its documents.
        self.record: Record | None = None
        self.documents: list[Document] = []
        # The run that the tiles' versions count in.
        self.run_id = ""
        self._next_scrub = 0

    def places(self, rows: Rows) -> Tiles:
        offsets, sizes, item_sizes = self.cut.tiling.places.take(rows)
        return Tiles.dense(self.arena.addresses(offsets), sizes, item_sizes)

    def recut(self, cut: Cut) -> Copy:
        """Return a copy in that cut, which holds what this one does if the tensors are the same."""
        return (
            self if cut.manifest.document.id == self.cut.manifest.document.id else self.clone(cut)
        )

    def clone(self, cut: Cut) -> Copy:
        new = Copy(self.storage, cut)
        if cut.tensors_key == self.cut.tensors_key and self.held.any():
            for stretch in range(len(self.held)):
                self.verify(stretch)
            repack(self.arena, self.cut.tiling, new.arena, cut.tiling)
            new.tiles.verify(threads=THREADS)
            new.held[:], new.run_id = self.held, self.run_id
            if self.record:
                new.tiles.aim_at(Target(new.tiles.digests.copy(), *self.record.key))
        return new

    def verify(self, stretch: int) -> bool:
        """Digest a stretch again. If its bytes have changed, it is no longer of any record."""
        rows = self.cut.rows[stretch]
        before = self.tiles.digests[rows].copy()
        self.tiles.verify(rows)
        if not (same := bool((before == self.tiles.digests[rows]).all())):
            self.lose(stretch)
        return same

    def lose(self, stretch: int) -> None:
        self.held[stretch], self.record = 0, None
        self.tiles.forget(self.cut.rows[stretch])

    def scrub(self) -> None:
        """Verify the next stretch, since patches alone would never notice a flipped bit."""
        if self.record and len(self.held):
            self._next_scrub = (self._next_scrub + 1) % len(self.held)
            self.verify(self._next_scrub)

    def advance(self, update: Update, record: Record) -> None:
        """Take a whole update. Its patches are logged now, and written by `tiles.catch_up`."""
        tiles, (addresses, sizes) = self.tiles, update.changes
        before = tiles.digests.copy()
        tiles.aim_at(Target(update.digests, *record.key), may_wait=True)
        rows = np.flatnonzero(sizes == WHOLE)
        tiles.forget(rows)
        places = self.places(rows)
        kernels.copy(addresses[rows], places.addresses, places.sizes, THREADS)
        tiles.record(np.flatnonzero((sizes == WHOLE) | update.in_place), WHOLE)
        if len(rows := np.flatnonzero((sizes > 0) & (before != NO_DIGEST))):
            patches = PatchPlaces(ANYWHERE, addresses[rows], sizes[rows])
            if logged := tiles.reserve_patches(sizes[rows]):
                kernels.copy(addresses[rows], logged.for_kernels().addresses, sizes[rows], THREADS)
            # They have been checked against the trainer's digests, so it can vouch for them.
            checksums = checksums_of(patches, before[rows], update.digests[rows], THREADS)
            tiles.take_patches(rows, logged or patches, checksums)
        self.held[:], self.record, self.run_id = record.number, record, record.commit.run_id
        self.documents = self.storage.cache.admit(record.message.documents)
        for stretch in np.unique(self.cut.stretch_of[tiles.missing()]).tolist():
            self.lose(stretch)


class Update:
    """Collects what leads from a copy to the tiles with those digests. Any thread may fill it."""

    def __init__(self, copy: Copy, digests: Ints) -> None:
        copy.tiles.catch_up()
        self.copy, self.digests = copy, digests
        self.changes = Changes(*np.zeros((2, len(digests)), np.int64))
        # The tiles that it has, and those of them that have been written to the copy already.
        self.done: Mask = copy.tiles.digests == digests
        self.in_place = np.zeros(len(digests), bool)
        self.arenas: list[HostArena] = []
        # Told of each new arena, before anything is written to it.
        self.on_arena: Callable[[HostArena], None] = lambda arena: None
        self._used, self._lock = 0, threading.Lock()

    def room(self, nbytes: int) -> int:
        """Return the address of so many bytes, which last as long as the update."""
        nbytes += -nbytes % 64
        with self._lock:
            if not self.arenas or self._used + nbytes > self.arenas[-1].nbytes:
                usual = min(_ROOM_BYTES, self.copy.arena.nbytes // 16)
                self.arenas.append(self.copy.storage.allocate(max(nbytes, usual)))
                self._used = 0
                self.on_arena(self.arenas[-1])
            self._used += nbytes
            return self.arenas[-1].address + self._used - nbytes

    def take(self, rows: Rows, changes: Changes) -> None:
        self.changes.addresses[rows], self.changes.sizes[rows] = changes
        self.done[rows] = True

    def take_in_place(self, rows: Rows, version: int) -> None:
        """Note tiles that have been written to the copy, and checked there."""
        tiles = self.copy.tiles
        with tiles.lock:
            tiles.digests[rows], tiles.versions[rows] = self.digests[rows], version
        self.take(rows, Changes(*np.zeros((2, 1), np.int64)))
        self.in_place[rows] = True

    def as_patches(self, rows: Ints, addresses: Ints) -> Changes:
        """Compare whole tiles with the copy's, and make a patch of each for which that pays."""
        old, zeros = self.copy.places(rows), 0 * rows
        limits = (old.sizes * MAX_SHARE).astype(np.int64)
        out, new = HostArena(int(limits.sum())), old._replace(addresses=addresses)
        nothing = Patches(zeros, zeros)
        made = kernels.publish(
            new, zeros != 0, zeros, zeros, old.addresses, nothing, limits, out.address
        )
        start = self.room(made.patch_bytes)
        patched = made.patch_sizes > 0
        offsets = made.patch_offsets[patched]
        kernels.copy(out.address + offsets, start + offsets, made.patch_sizes[patched])
        dense = made.patch_sizes == WHOLE
        return Changes(np.where(dense, addresses, start + made.patch_offsets), made.patch_sizes)


def write_changes(tiles: Tiles, changes: Changes) -> None:
    """Apply changes to tiles in memory that nobody else reads."""
    dense = changes.sizes == WHOLE
    kernels.copy(changes.addresses[dense], tiles.addresses[dense], tiles.sizes[dense])
    kernels.apply(tiles, changes.patches)
