"""Pulls a commit from the job's holders, as an update to the store's copy.

Replicas may be reading the copy meanwhile. So bytes land beside it, except in stretches of which it
holds nothing. A read that was given up may still land, and its memory is then never used again.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from kuberefit import kernels
from kuberefit.kernels import WHOLE, Patches
from kuberefit.kernels.tiles import Ints
from kuberefit.net.fetch import Abandoned, fetch
from kuberefit.net.mover import Mover
from kuberefit.net.offers import Lacking, Offer
from kuberefit.net.sources import Sources
from kuberefit.store.copies import ANYWHERE, Update
from kuberefit.store.frames import Changes
from kuberefit.tiles.arena import THREADS, Mask, PatchPlaces, Rows
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.patch_log import UNKNOWN, checksums_of


def pull(update: Update, mover: Mover, sources: Sources) -> None:
    """Fill the update. After Abandoned, neither it nor its copy may be used again."""
    registered: list[HostArena] = []

    def register(arena: HostArena) -> None:
        mover.register(arena.regions)
        registered.append(arena)

    mover.serve(sources.attempt.transport)
    mover.drop_departed_peers()
    update.on_arena = register
    try:
        fetch(sources, update.copy.cut.tiling, _Sink(update, sources, register))
    except Abandoned:
        for arena in registered:
            arena.abandon()
        raise
    finally:
        update.on_arena = lambda arena: None
        for arena in registered:
            mover.deregister(arena.regions)


class _Sink:
    """Has patches and tiles land beside the copy, and checks them against the commit's digests."""

    spreads = True

    def __init__(
        self, update: Update, sources: Sources, register: Callable[[HostArena], None]
    ) -> None:
        self._update, self._copy, self._register = update, update.copy, register
        copy, commit = update.copy, sources.attempt.commit
        self._tiling, self._rows = copy.cut.tiling, np.arange(len(copy.cut.tiling))
        copy.run_id = copy.run_id or commit.run_id
        same_run = copy.run_id == commit.run_id
        # Version numbers are hints within one run.
        self._versions = (
            copy.tiles.versions.copy() if same_run else np.full(len(self._rows), UNKNOWN)
        )
        self._version = commit.version if same_run else UNKNOWN
        self._in_place: Mask = copy.held[copy.cut.stretch_of] == 0
        self._landed = Changes(*np.zeros((2, len(self._rows)), np.int64))
        if self._in_place.any():
            register(copy.arena)

    def lacking(self, among: Rows) -> Lacking:
        rows = self._rows[among][~self._update.done[among]]
        columns = self._tiling.numbers, self._tiling.sizes, self._update.digests, self._versions
        return Lacking(rows, *(column[rows] for column in columns))

    def settle(self, offer: Offer) -> Mask:
        return np.zeros(len(offer.rows), bool)

    def room_for_patches(self, rows: Ints, sizes: Ints) -> Ints:
        addresses = self._update.room(int(sizes.sum())) + np.cumsum(sizes) - sizes
        self._landed.addresses[rows], self._landed.sizes[rows] = addresses, sizes
        return addresses

    def take_patches(self, rows: Ints, checksums: Ints) -> None:
        patches, digests = self._landed.take(rows), self._update.digests[rows]
        before = self._copy.tiles.digests[rows]
        right = checksums == checksums_of(PatchPlaces(ANYWHERE, *patches), before, digests)
        if not right.all():
            # Such as several steps' patches in a row, for which no trainer has vouched.
            rest, old = ~right, self._copy.places(rows[~right])
            joined = Patches(patches.addresses[rest], patches.sizes[rest])
            patches.sizes[rest] = kernels.merge(old.sizes, old.item_sizes, joined)
            steps, added = kernels.to_steps(old, joined._replace(sizes=patches.sizes[rest]))
            right[rest] = (steps.counts != WHOLE) & (before[rest] + added == digests[rest])
        self._update.take(rows[right], patches.take(np.flatnonzero(right)))
        self._versions[rows[~right]] = UNKNOWN

    def room_for_tiles(self, rows: Ints) -> Ints:
        places, in_place = self._copy.places(rows), self._in_place[rows]
        self._copy.tiles.forget(rows[in_place])
        self._versions[rows] = UNKNOWN
        sizes = np.where(in_place, 0, places.sizes + -places.sizes % 16)
        beside = self._update.room(int(sizes.sum())) + np.cumsum(sizes) - sizes
        self._landed.addresses[rows] = addresses = np.where(in_place, places.addresses, beside)
        self._landed.sizes[rows] = WHOLE
        return addresses

    def take_tiles(self, rows: Ints) -> Mask:
        landed = self._copy.places(rows)._replace(addresses=self._landed.addresses[rows])
        right: Mask = kernels.digest(landed, THREADS) == self._update.digests[rows]
        beside = rows[right & ~self._in_place[rows]]
        self._update.take(beside, self._landed.take(beside))
        self._update.take_in_place(rows[right & self._in_place[rows]], self._version)
        return right
