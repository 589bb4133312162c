"""One replica's staging on the host: it plans, pulls a commit's tiles, and hands them to ranks.

Ranks read the arena from other processes, with no lock. So the arena's stamp is cleared before any
byte is overwritten with another version's, and set again when all tiles have the commit's digests.
A new plan moves old bytes to new places. They are then digested again, so none counts as held
that is not. A read that was given up may land at any time, and its arena is never used again.

Where all ranks need only a tile's patch, the arena gets it after their install. A handover names
those tiles, and a rank that turns out to need one of them whole writes the patch itself.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from kuberefit.kernels.tiles import Ints
from kuberefit.net.documents import (
    Document,
    decode_boxes,
    decode_flags,
    encode_edges,
    encode_flags,
    encode_ints,
    encode_step,
    encode_tiling,
)
from kuberefit.net.fetch import Abandoned, TileSetSink, fetch
from kuberefit.net.mover import Mover
from kuberefit.net.protocol import require
from kuberefit.net.sources import Attempt, Holders, Lookup, Manifest, Sources
from kuberefit.tiles.arena import THREADS, Arena, Mask
from kuberefit.tiles.boxes import BoxTable
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.layout import Edges
from kuberefit.tiles.patch_log import PatchWriter
from kuberefit.tiles.tileset import TileSet
from kuberefit.tiles.tiling import Tiling, plan
from kuberefit.v1 import documents_pb2
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit


class Plan(NamedTuple):
    """What the agent's machines need to know of a plan."""

    # Equal for agents that pull the same tiles in the same way.
    id: str
    edges: Document
    total_bytes: int
    # In the order of the needs.
    ranks: Sequence[pb.RankTiles]


class RankUse(NamedTuple):
    """What staging knows of a rank when it begins a version."""

    tiles: pb.RankTiles
    # What its model holds.
    holds: Commit
    patch_only: pb.PatchOnly


def fill(
    mover: Mover,
    name: str,
    tiles: TileSet,
    sources: Sources,
    on_progress: Callable[[int], None] = lambda nbytes: None,
) -> None:
    """Bring tiles to their target, and serve them as `name`. Abandoned ends their use."""
    mover.expose(name, [tiles])
    mover.serve(sources.attempt.transport)
    try:
        fetch(sources, tiles.tiling, TileSetSink(mover, name, tiles, on_progress))
    except Abandoned:
        mover.expose(name, [])
        for arena in tiles.arenas:
            if isinstance(arena, HostArena):
                arena.abandon()
        raise


class Staging:
    """Holds the TileSet that peers know as `name`. One thread at a time calls it."""

    def __init__(self, mover: Mover, lookup: Lookup, name: str) -> None:
        self._mover, self._name = mover, name
        self._holders = Holders(mover, lookup)
        # The last manifest that was opened, and the one that the plan is for.
        self._opened: Manifest | None = None
        self._planned: Manifest | None = None
        self._plan_id, self._patches_only = "", False
        self._tiling: Tiling | None = None
        # By the id of each rank's tiles, their rows in the tiling.
        self._rows: dict[str, Ints] = {}
        self.tiles: TileSet | None = None
        # Those with the target's digests, which peers may ask for.
        self.documents: list[Document] = []
        self._stamps = itertools.count(1)

    @property
    def arena(self) -> HostArena | None:
        arena = self.tiles.arena if self.tiles else None
        return arena if isinstance(arena, HostArena) else None

    def open(self, attempt: Attempt) -> Manifest:
        known = filter(None, [self._opened, self._planned])
        same = (each for each in known if each.document.id == attempt.commit.manifest)
        self._opened = next(same, None) or Sources(self._holders, attempt).manifest()
        return self._opened

    def plan(self, attempt: Attempt, needs: Sequence[pb.Needs], patches_only: bool) -> Plan:
        """Choose the tiles for these ranks, and make room. What is staged is kept where it fits."""
        manifest = self.open(attempt)
        catalog = manifest.assembly.catalog
        boxes = [decode_boxes(each.boxes, catalog) for each in needs]
        tiling = plan(manifest.assembly, needed := BoxTable.concat(boxes))
        way = f"{manifest.document.id}{patches_only}".encode()
        plan_id = xxhash.xxh3_128_hexdigest(way + tiling.numbers.data)
        if plan_id != self._plan_id:
            self._plan_id = ""
            self._retile(tiling, patches_only)
        self._planned, self._plan_id = manifest, plan_id
        rows = [np.unique(each.overlaps(tiling.boxes)[1]) for each in boxes]
        ranks = [encode_tiling(tiling.subset(each)) for each in rows]
        self._rows = {rank.id: own for rank, own in zip(ranks, rows, strict=True)}
        on_gpu = any(each.on_gpu for each in needs)
        edges = encode_edges(Edges.of(catalog, needed, patches_only, on_gpu))
        sealed = self._mover.cache.seal(documents_pb2.Document(edges=edges))
        return Plan(plan_id, sealed, int(tiling.sizes.sum()), ranks)

    def fetch(
        self,
        attempt: Attempt,
        on_progress: Callable[[int], None] = lambda nbytes: None,
        ranks: Sequence[RankUse] = (),
    ) -> TileSet:
        """Bring the tiles to the attempt's commit, whose manifest must be that of the plan."""
        assert self._tiling is not None
        tiles = self.tiles or self._retile(self._tiling, self._patches_only)
        self._mover.drop_departed_peers()
        sources = Sources(self._holders, attempt)
        target, self.documents = sources.target(tiles.tiling.numbers)
        tiles.aim_at(target, self._patch_only(tiles, ranks, attempt.commit))
        if self.arena and tiles.missing().any():
            self.arena.stamp = 0
        self._fill(tiles, sources, on_progress)
        if self.arena and not self.arena.stamp:
            self.arena.stamp = next(self._stamps)
        return tiles

    def repair(self, attempt: Attempt, numbers: Ints) -> None:
        """Pull again those of these tiles that no longer match. Ranks go on reading the others."""
        require(self.arena, "nothing is staged")
        assert self.tiles is not None
        rows, known = self.tiles.tiling.find(numbers)
        require(known.all(), "it names no staged tile")
        self.tiles.verify(rows, THREADS)
        self._fill(self.tiles, Sources(self._holders, attempt), lambda nbytes: None)

    def handover(
        self, commit: Commit, own: pb.RankTiles, holds: Commit
    ) -> tuple[pb.Handover, list[Arena]]:
        """Describe the staged commit to a rank whose model has `holds`, with the arenas to send."""
        assert self.tiles is not None
        tiles, rows = self.tiles, self._rows[own.id]
        handover = pb.Handover(commit=commit, digests=encode_ints(tiles.target.digests[rows]))
        handover.no_delta, handover.no_encrypt = tiles.target.no_delta, not self._mover.encrypt
        if holds.run_id == commit.run_id:
            steps = tiles.log.between(holds.version, commit.version) or ()
            handover.changes.extend(encode_step(step, rows) for step in steps)
        if self.arena:
            if not handover.changes:
                tiles.catch_up(rows)
            handover.arena, handover.stamp = self.arena.id, self.arena.stamp
            handover.behind = encode_flags(tiles.behind[rows])
        # All of the log's arenas, so that the rank keeps them mapped until they are used again.
        return handover, tiles.arenas

    def close(self) -> None:
        self._mover.expose(self._name, [])
        self.tiles = None

    def _patch_only(self, tiles: TileSet, ranks: Sequence[RankUse], commit: Commit) -> Mask:
        """Flag the tiles of which no rank is going to read more than the patch."""
        flags = np.full(len(tiles.tiling), bool(ranks))
        for own, holds, said in ranks:
            rows = self._rows[own.id]
            if said.tiles == own.id and holds.run_id == commit.run_id:
                in_step = tiles.versions[rows] == holds.version
                flags[rows] &= decode_flags(said.flags, len(rows)) & in_step
            else:
                flags[rows] = False
        return flags

    def _fill(self, tiles: TileSet, sources: Sources, on_progress: Callable[[int], None]) -> None:
        try:
            fill(self._mover, self._name, tiles, sources, on_progress)
        except Abandoned:
            self.close()
            raise

    def _retile(self, tiling: Tiling, patches_only: bool) -> TileSet:
        self._tiling, self._patches_only = tiling, patches_only
        if self.tiles and self.arena:
            self.arena.stamp = 0
            if patches_only or self.arena.nbytes < tiling.nbytes:
                self.tiles.forget()
                self.arena.shrink(0)  # Ranks still map it, and its successor may need its room.
                self.close()
        log = PatchWriter(tiling.sizes, self._mover.allocate_for_patches)
        if self.tiles and (self.arena or patches_only):
            self.tiles = self.tiles.retile(tiling, log, THREADS)
        else:
            self.close()
            arena = None if patches_only else self._mover.allocate(tiling.nbytes)
            self.tiles = TileSet(tiling, arena, log)
        if self.arena and self.arena.nbytes > tiling.nbytes * 9 // 8:
            self.arena.shrink(tiling.nbytes)  # A first plan also pulls bytes that it never needs.
        self._mover.expose(self._name, [self.tiles])
        return self.tiles
