"""Where fetched tiles go: into a tile store while the engine serves, or straight into it."""

from __future__ import annotations

import os
from collections.abc import Callable

import numpy as np

from kuberefit.geometry.catalog import Ints
from kuberefit.kernels import WHOLE
from kuberefit.memory.arena import Arena, Mask, PatchPlaces, Rows
from kuberefit.transfer.mover import Mover
from kuberefit.transfer.offers import Lacking, Offer
from kuberefit.transfer.patch_log import PatchWriter
from kuberefit.transfer.store import UNKNOWN, TileStore
from kuberefit.transport.regions import total
from kuberefit.v1.fleet_pb2 import Commit

# RDMA brings bytes faster than a few cores digest them. Other links' batches get one thread.
BYTES_PER_DIGEST_THREAD = 8 << 20
MAX_DIGEST_THREADS = min(32, len(os.sched_getaffinity(0)))


class PatchSink:
    """Direct mode's sink before the pause. It takes each tile's digest, and its patch if any.

    Nothing is checked yet, since the tiles are only in the live parameters.
    """

    spreads = False

    def __init__(
        self,
        mover: Mover,
        name: str,
        store: TileStore,
        commit: Commit,
        on_progress: Callable[[int], None],
    ) -> None:
        """`on_progress` is told the bytes of the tiles that are done, from any thread."""
        assert isinstance(store.log, PatchWriter)
        self._mover, self._name, self._store, self._log = mover, name, store, store.log
        self._version, self._on_progress = commit.version, on_progress
        with store.lock:
            if store.run_id != commit.run_id or store.assumed == commit.version:
                store.run_id, store.versions[:], store.assumed = commit.run_id, UNKNOWN, UNKNOWN
                self._log.clear()
            self._step = self._log.begin(int(store.versions.max(initial=UNKNOWN)), commit.version)
        self._wanted, self._offsets, self._sizes = np.zeros((3, len(store.tiles)), np.int64)
        self._rows = np.arange(len(store.tiles))
        self._done_bytes = int(store.places.sizes[store.versions == commit.version].sum())

    def lacking(self, among: Rows) -> Lacking:
        store = self._store
        versions = np.array(store.versions[among])
        if not (lacks := versions != self._version).all():
            among, versions = self._rows[among][lacks], versions[lacks]
        return Lacking(self._rows[among], store.tiles[among], store.places.sizes[among], versions)

    def settle(self, offer: Offer) -> Mask:
        unchanged = self._note(offer) | (offer.patch_counts == 0)
        whole = ~unchanged & (offer.patch_counts == WHOLE)
        self._finish(offer.rows[unchanged], 0)
        self._finish(offer.rows[whole], WHOLE)
        settled: Mask = unchanged | whole
        return settled

    def room_for_patches(self, rows: Ints, sizes: Ints) -> Ints | None:
        with self._store.lock:
            start = self._log.reserve(int(sizes.sum()))
        if start is None or self._step.arena is None:
            self._store.forget(rows)
            return None
        self._mover.expose(self._name, [self._store])
        self._offsets[rows], self._sizes[rows] = start + np.cumsum(sizes) - sizes, sizes
        return self._step.arena.addresses(self._offsets[rows])

    def take_patches(self, rows: Ints) -> None:
        self._finish(rows, self._sizes[rows])

    def room_for_tiles(self, rows: Ints) -> Ints:
        raise AssertionError("It settles every tile that has no patch.")

    def take_tiles(self, rows: Ints) -> Mask:
        raise AssertionError("It settles every tile that has no patch.")

    def _note(self, offer: Offer) -> Mask:
        """Returns the tiles whose digests have not changed."""
        if len(offer.rows):
            self._store.no_delta = offer.no_delta
        self._wanted[offer.rows] = offer.digests
        same: Mask = self._store.digests[offer.rows] == offer.digests
        return same & (not offer.no_delta)

    def _finish(self, rows: Ints, patch_sizes: Ints | int) -> None:
        if not len(rows):
            return
        store = self._store
        with store.lock:
            self._step.sizes[rows] = patch_sizes
            if not isinstance(patch_sizes, int):
                self._step.offsets[rows] = self._offsets[rows]
            store.digests[rows], store.versions[rows] = self._wanted[rows], self._version
            self._done_bytes += int(store.places.sizes[rows].sum())
        self._mover.announce()
        self._on_progress(self._done_bytes)


class StagingSink(PatchSink):
    """Brings every tile into the store's arena. A patched one is checked at its patch's cost."""

    spreads = True

    @property
    def _arena(self) -> Arena:
        assert self._store.arena is not None
        return self._store.arena

    def settle(self, offer: Offer) -> Mask:
        unchanged = self._note(offer)
        self._finish(offer.rows[unchanged], 0)
        return unchanged

    def take_patches(self, rows: Ints) -> None:
        store = self._store
        before = store.digests[rows]
        store.forget(rows)
        patches = PatchPlaces(self._step.arena, self._offsets[rows], self._sizes[rows])
        after = before + self._arena.patch(store.places.take(rows), patches)
        super().take_patches(rows[after == self._wanted[rows]])

    def room_for_tiles(self, rows: Ints) -> Ints:
        self._store.forget(rows)
        return self._arena.addresses(self._store.places.offsets[rows])

    def take_tiles(self, rows: Ints) -> Mask:
        places = self._store.places.take(rows)
        threads = min(MAX_DIGEST_THREADS, total(places.sizes) // BYTES_PER_DIGEST_THREAD) or 1
        good: Mask = self._arena.digest(places, threads) == self._wanted[rows]
        self._finish(rows[good], WHOLE)
        return good


class LiveSink:
    """Direct mode's sink during the pause. Its tiles land whole at `addresses`.

    `take` is told which of them have landed, from any thread, and returns those that are right.
    """

    spreads = False

    def __init__(
        self, tiles: Ints, sizes: Ints, addresses: Ints, take: Callable[[Ints], Mask]
    ) -> None:
        self._tiles = Lacking(np.arange(len(tiles)), tiles, sizes, np.full(len(tiles), UNKNOWN))
        self._addresses, self._take = addresses, take
        self._taken = np.zeros(len(tiles), bool)

    @property
    def complete(self) -> bool:
        return bool(self._taken.all())

    def lacking(self, among: Rows) -> Lacking:
        return self._tiles.take(among).take(~self._taken[among])

    def settle(self, offer: Offer) -> Mask:
        return np.zeros(len(offer.rows), bool)

    def room_for_patches(self, rows: Ints, sizes: Ints) -> Ints | None:
        raise AssertionError("No patch leads from an unknown version.")

    def take_patches(self, rows: Ints) -> None:
        raise AssertionError("No patch leads from an unknown version.")

    def room_for_tiles(self, rows: Ints) -> Ints:
        return self._addresses[rows]

    def take_tiles(self, rows: Ints) -> Mask:
        self._taken[rows] = good = self._take(rows)
        return good


class RollCall(LiveSink):
    """Takes no bytes. A fetch into it ends once some holder has offered each of the tiles."""

    def __init__(self, tiles: Ints, sizes: Ints) -> None:
        super().__init__(tiles, sizes, np.zeros_like(tiles), lambda rows: np.zeros(len(rows), bool))

    def settle(self, offer: Offer) -> Mask:
        self._taken[offer.rows] = True
        return np.ones(len(offer.rows), bool)
