"""One local replica's side of the data path: plan, fetch, hand over."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from kuberefit.kernels.tiles import Ints
from kuberefit.net.documents import (
    Document,
    decode_boxes,
    decode_ints,
    encode_boxes,
    encode_edges,
    encode_ints,
    in_range,
)
from kuberefit.net.fetch import Abandoned, PatchSink, Sink, StagingSink, fetch
from kuberefit.net.holders import Holders, Lookup, VersionIndex
from kuberefit.net.mover import THREADS, Mover
from kuberefit.net.patch_log import PatchWriter
from kuberefit.net.protocol import require
from kuberefit.net.sources import Attempt, Sources
from kuberefit.net.tileset import UNKNOWN, TileStore
from kuberefit.tiles.arena import Places
from kuberefit.tiles.boxes import BoxTable
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.layout import Edges
from kuberefit.tiles.tiling import Plan, plan, repack
from kuberefit.v1 import documents_pb2
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit


@dataclass(frozen=True, eq=False)
class Planned:
    """A plan, and where it puts the tiles of each rank that it was made for."""

    index: VersionIndex
    plan: Plan
    direct: bool
    # Equal for agents that pull the same tiles in the same way.
    id: str
    edges: Document
    ranks: list[pb.RankTiles]


class Staging:
    """One thread calls it, except that a rank in direct mode calls fetch_into() in its install."""

    def __init__(self, mover: Mover, lookup: Lookup, name: str) -> None:
        self._mover, self._name = mover, name
        self._holders = Holders(mover, lookup)
        self._index: VersionIndex | None = None
        self._planned: Planned | None = None
        self._arena: HostArena | None = None
        self._store: TileStore | None = None
        self._stamps = itertools.count(1)

    @property
    def store(self) -> TileStore:
        """Once it has a plan."""
        assert self._store is not None
        return self._store

    def open(self, commit: Commit) -> VersionIndex:
        known = filter(None, [self._index, self._planned.index if self._planned else None])
        index = next((each for each in known if each.manifest.id == commit.manifest), None)
        self._index = index or self._holders.index(commit)
        return self._index

    def plan(self, commit: Commit, needs: Sequence[pb.Needs], direct: bool) -> Planned:
        """Also makes room for the plan. What is staged stays, as far as the new plan needs it."""
        index = self.open(commit)
        catalog = index.assembly.catalog
        boxes = [decode_boxes(each.boxes, catalog) for each in needs]
        chosen = plan(index.assembly, BoxTable.concat(boxes))
        name = xxhash.xxh3_128_hexdigest(f"{commit.manifest}{direct}".encode() + chosen.tiles.data)
        edges = encode_edges(Edges.of(catalog, BoxTable.concat(boxes)))
        sealed = self._mover.library.seal(documents_pb2.Document(edges=edges))
        ranks = [self._rank_tiles(index, chosen, each) for each in boxes]
        planned = Planned(index, chosen, direct, name, sealed, ranks)
        if self._planned is None or self._planned.id != name:
            self._make_store(planned)
        self._planned = planned
        return planned

    def fetch(self, attempt: Attempt, on_progress: Callable[[int], None]) -> None:
        """Bring the store to the attempt's commit, whose manifest must be that of the plan."""
        assert self._planned is not None
        store, commit = self._store or self._make_store(self._planned), attempt.commit
        stale = store.run_id != commit.run_id or (store.versions != commit.version).any()
        if self._arena and stale:
            self._arena.stamp = 0
        self._fill(store, attempt, on_progress)
        store.assumed = UNKNOWN
        if self._arena and not self._arena.stamp:
            self._arena.stamp = next(self._stamps)

    def repair(self, attempt: Attempt, rows: Ints) -> None:
        """Pull again those of these tiles that no longer match. Ranks go on reading the others."""
        store = self._store
        require(store and in_range(rows, len(store.tiles)), "it names no staged tile")
        assert store and store.arena
        store.forget(rows[store.arena.digest(store.places.take(rows)) != store.digests[rows]])
        self._fill(store, attempt, lambda nbytes: None)

    def fetch_into(self, sink: Sink, attempt: Attempt) -> None:
        assert self._planned is not None
        fetch(Sources(self._mover, self._holders, self._planned.index, attempt), sink)

    def handover(
        self, commit: Commit, tiles: pb.RankTiles, holds: Commit
    ) -> tuple[pb.Handover, list[HostArena]]:
        """For the rank with these tiles, whose model has `holds`. The arenas go along with it."""
        store, rows = self.store, decode_ints(tiles.rows)
        handover = pb.Handover(commit=commit, no_delta=store.no_delta)
        handover.no_encrypt = not self._mover.encrypt
        handover.digests = encode_ints(store.digests[rows])
        if holds.run_id == commit.run_id:
            steps = store.log.between(holds.version, commit.version) or ()
            handover.changes.extend(step.encode(rows) for step in steps)
        if self._arena:
            handover.arena, handover.stamp = self._arena.id, self._arena.stamp
        # All of the log's arenas, so that the rank keeps them mapped until they are used again.
        return handover, [*filter(None, [self._arena]), *store.log.arenas]

    def close(self) -> None:
        self._mover.expose(self._name, [])
        self._arena = self._store = None

    def _fill(self, store: TileStore, attempt: Attempt, on_progress: Callable[[int], None]) -> None:
        self._mover.serve(attempt.transport)
        self._mover.drop_departed_peers()
        kind = StagingSink if store.arena else PatchSink
        try:
            self.fetch_into(
                kind(self._mover, self._name, store, attempt.commit, on_progress), attempt
            )
        except Abandoned:
            arenas = [*filter(None, [self._arena]), *store.log.arenas]
            self.close()
            for arena in arenas:
                arena.abandon()
            raise

    def _make_store(self, planned: Planned) -> TileStore:
        index, packing = planned.index, planned.plan.packing
        catalog = index.assembly.catalog
        items = catalog.item_sizes[index.assembly.tiles.tensor[planned.plan.tiles]]
        places = Places(packing.offsets, packing.sizes, items)
        old, was = self._store, self._planned
        self._store = None
        run_id, version = _held_throughout(old)
        if old:
            old.forget(slice(None))
        if self._arena:
            self._arena.stamp = 0
        if self._arena and (planned.direct or self._arena.nbytes < packing.nbytes):
            self._arena.shrink(0)  # Ranks still map it, and its successor may need its room.
            self.close()
        if was and self._arena and old:
            staged = was.plan.packing.carried_over(was.index.assembly.catalog, catalog)
            repack(catalog, self._arena, staged, self._arena, packing)
        if was is None or was.index.assembly.catalog.key != catalog.key:
            version = UNKNOWN
        if not (planned.direct or self._arena):
            self._arena, version, old = self._mover.allocate(packing.nbytes), UNKNOWN, None
        log = PatchWriter(packing.sizes, self._mover.allocate_for_patches)
        store = TileStore(index.numbers(planned.plan.tiles), places, self._arena, log)
        store.run_id, store.versions[:], store.assumed = run_id, version, version
        if self._arena and self._arena.nbytes > packing.nbytes * 9 // 8:
            self._arena.shrink(packing.nbytes)  # A first plan also pulls bytes that it never needs.
        if self._arena and old:
            # A tile that has its new digest already is not pulled, whichever version left it here.
            store.digests = self._arena.digest(places, THREADS)
        self._mover.expose(self._name, [store])
        self._store = store
        return store

    def _rank_tiles(self, index: VersionIndex, chosen: Plan, needs: BoxTable) -> pb.RankTiles:
        packing, tiles = chosen.packing, index.assembly.tiles[chosen.tiles]
        rows = np.unique(needs.overlaps(tiles)[1])
        blocks = np.unique(needs.overlaps(packing.blocks)[1])
        message = pb.RankTiles(
            store=self._name,
            tiles=encode_boxes(tiles[rows]),
            rows=encode_ints(rows),
            numbers=encode_ints(index.numbers(chosen.tiles[rows])),
            offsets=encode_ints(packing.offsets[rows]),
            blocks=encode_boxes(packing.blocks[blocks]),
            block_offsets=encode_ints(packing.block_offsets[blocks]),
        )
        message.id = xxhash.xxh3_128_hexdigest(message.SerializeToString())
        return message


def _held_throughout(store: TileStore | None) -> tuple[str, int]:
    """The run and the version of all of a store's tiles. UNKNOWN if they differ."""
    versions = np.unique(store.versions).tolist() if store else []
    return (store and store.run_id) or "", versions[0] if len(versions) == 1 else UNKNOWN
