"""The agent's data path for a trainer rank: it serves the snapshots."""

import threading
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from kuberefit.net.documents import Document, decode_ints, decode_step
from kuberefit.net.mover import Mover
from kuberefit.net.protocol import require
from kuberefit.tiles.arena import Arena
from kuberefit.tiles.layout import tile_numbers
from kuberefit.tiles.merging import MergingTileSet
from kuberefit.tiles.patch_log import PatchLog
from kuberefit.tiles.tileset import TileSet
from kuberefit.tiles.tiling import Tiling
from kuberefit.v1.sidecar_pb2 import SnapshotOffer


class _Served(NamedTuple):
    """A slot's tiles, with the documents that readers ask for."""

    tiles: TileSet | None
    layout: Document
    digests: Document


class ServedSnapshots:
    """Lets peers read the tiles and patches that a rank writes. One thread at a time calls it."""

    def __init__(self, mover: Mover, name: str, rank: int) -> None:
        self._mover, self._name, self._rank = mover, name, rank
        self._slots: dict[int, _Served] = {}
        # A reader's query that merges patches exposes them, on its own thread.
        self._exposing = threading.Lock()

    def serve(self, offer: SnapshotOffer, arenas: Mapping[str, Arena], transport: str) -> None:
        """Take a slot's new version. Where the rank serves the tiles, keep only the documents."""
        cache = self._mover.cache
        brought = cache.admit(offer.documents)
        layout, digests = cache[offer.snapshot.layout], cache[offer.snapshot.digests.hex()]
        count = len(layout.layout.tiles)
        del brought  # The cache holds documents weakly. The layout now holds its catalog.
        require(len(digests.digests) == count, "a snapshot's digests do not fit its layout")
        if not offer.arena:
            self._slots[offer.slot] = _Served(None, layout, digests)
            return
        alike = (each.tiles for each in self._slots.values() if each.layout is layout)
        known = next(filter(None, alike), None)
        offsets, arena = decode_ints(offer.offsets, count), arenas.get(offer.arena)
        if known and np.array_equal(known.tiling.offsets, offsets):
            tiling = known.tiling
        else:
            numbers = tile_numbers(self._rank, np.arange(count))
            tiling = Tiling(layout.layout.catalog, layout.layout.tiles, numbers, offsets)
        require(arena and arena.contains(offsets, tiling.sizes), "a tile lies outside its arena")
        log = known.log if known else PatchLog()
        new = [decode_step(changes, count, arenas) for changes in offer.changes]
        first = min((step.version for step in new), default=np.inf)
        log.steps = [s for s in log.steps if s.since >= offer.oldest and s.version < first] + new
        tiles = MergingTileSet.holding(tiling, arena, digests.digests, offer.snapshot.version, log)
        tiles.on_merge = self._expose
        self._slots[offer.slot] = _Served(tiles, layout, digests)
        self._expose()
        self._mover.serve(transport)

    def withdraw(self, slot: int) -> None:
        """Stop offering a slot. Its arena stays registered, since the next version goes there."""
        if (served := self._slots.get(slot)) and served.tiles:
            served.tiles.forget()

    def close(self) -> None:
        self._slots.clear()
        self._expose()

    def _expose(self) -> None:
        with self._exposing:
            served = list(self._slots.values())
            self._mover.expose(self._name, [each.tiles for each in served if each.tiles])
