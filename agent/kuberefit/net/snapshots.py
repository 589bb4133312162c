"""A trainer rank's snapshots, as the mover that serves them knows them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from kuberefit.net.documents import Document, decode_ints
from kuberefit.net.mover import Mover
from kuberefit.net.patch_log import PatchLog, Step
from kuberefit.net.protocol import require
from kuberefit.net.tileset import TileStore, tile_numbers
from kuberefit.tiles.arena import Arena, Places
from kuberefit.v1.sidecar_pb2 import SnapshotOffer


class _Served(NamedTuple):
    """A slot's store, with the layout that readers ask for."""

    store: TileStore
    layout: Document


class ServedSnapshots:
    """The rank writes the tiles and the patches, and this only reads them. One thread calls it."""

    def __init__(self, mover: Mover, name: str, rank: int) -> None:
        self._mover, self._name, self._rank = mover, name, rank
        self._slots: dict[int, _Served] = {}
        # Of a snapshot that only the rank can serve. Readers still ask here for the layout.
        self._layout: Document | None = None

    def serve(self, offer: SnapshotOffer, arenas: Mapping[str, Arena], transport: str) -> None:
        brought = self._mover.library.admit(offer.documents)
        layout = self._mover.library[offer.snapshot.layout]
        layout.catalog_document  # noqa: B018
        del brought  # The library holds documents weakly. The layout now holds its catalog.
        if not offer.arena:
            self._layout = layout
            return
        digests = decode_ints(offer.digests)
        offsets, sizes = (decode_ints(c, len(digests)) for c in (offer.offsets, offer.sizes))
        arena = arenas.get(offer.arena)
        require(arena and arena.contains(offsets, sizes), "a tile lies outside its arena")

        known = [each.store.log for each in self._slots.values() if each.layout is layout]
        log = known[0] if known else PatchLog()
        new = [Step.decode(changes, len(digests), arenas) for changes in offer.changes]
        first = min((step.version for step in new), default=np.inf)
        log.steps = [s for s in log.steps if s.since >= offer.oldest and s.version < first] + new

        tiles = tile_numbers(self._rank, np.arange(len(digests)))
        store = TileStore(tiles, Places(offsets, sizes, np.ones_like(sizes)), arena, log)
        store.digests[:], store.versions[:] = digests, offer.snapshot.version
        store.no_delta = offer.no_delta
        self._slots[offer.slot] = _Served(store, layout)
        self._mover.expose(self._name, [each.store for each in self._slots.values()])
        self._mover.serve(transport)

    def withdraw(self, slot: int) -> None:
        """Its arena stays registered, since the next version is about to be written there."""
        if slot in self._slots:
            self._slots[slot].store.forget(slice(None))

    def close(self) -> None:
        self._slots.clear()
        self._mover.expose(self._name, [])
