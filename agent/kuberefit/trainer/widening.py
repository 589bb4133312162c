"""Sends a tensor uncast once an engine holds it wider than `dtype=` would send it.

An engine can only ask when it has seen a version, and by then the trainer's weights may have moved
on. So until an engine has been heard from, a rank keeps exact copies of the tensors that are likely
to be asked for. With those and its snapshot it can make that version again.
"""

import math
import re
from collections.abc import Set
from dataclasses import replace

import numpy as np

from kuberefit.kernels.tiles import Ints
from kuberefit.tiles.arena import THREADS
from kuberefit.tiles.catalog import ITEM_SIZES, Catalog
from kuberefit.tiles.tensors import as_tensor, blocks_in
from kuberefit.trainer.snapshots import Contents
from kuberefit.trainer.sources.reading import host_copy
from kuberefit.trainer.sources.source import LocalShards, Piece

# Engines hold small tensors wider, such as norms and routers. A rank copies this much of those.
COPIED_BYTES = 64 << 20
# The one large tensor that they may hold wider is the output layer. Only a first version copies it.
_OUTPUT_LAYER = re.compile(r"((^|\.)(lm_head|output_layer|embed_out)|^output)\.weight$")


class Widening:
    """Knows which tensors go uncast. One thread at a time calls it."""

    def __init__(self) -> None:
        self.names: frozenset[str] = frozenset()
        # The last catalog as `dtype=` makes it, and as it is sent.
        self._catalogs: tuple[Catalog, Catalog] | None = None
        # By name, the uncast pieces of the last version. If it is lent, all its shards instead.
        self._exact: dict[str, list[Piece]] = {}
        self._lent: LocalShards | None = None

    @property
    def has_copies(self) -> bool:
        return bool(self._exact or self._lent)

    def applied(self, shards: LocalShards) -> LocalShards:
        """Return the shards with the catalog in which they are sent."""
        if not self.names:
            return shards
        if not (self._catalogs and self._catalogs[0] is shards.catalog):
            self._catalogs = shards.catalog, _uncast(shards.catalog, self.names)
        return LocalShards(self._catalogs[1], shards.place, lambda: shards.pieces)

    def keep_lent(self, shards: LocalShards) -> None:
        self._lent = shards if shards.catalog.cast_from else None

    def keep_copies(self, shards: LocalShards, first: bool) -> None:
        """Copy the tensors that an engine is likely to ask for."""
        catalog, room = shards.catalog, COPIED_BYTES
        narrowed: dict[str, list[Piece]] = {
            name: []
            for name, own in catalog.cast_from.items()
            if ITEM_SIZES[own] >= ITEM_SIZES[catalog.tensors[name].dtype]
        }
        for piece in shards.pieces if narrowed else ():
            if piece.name in narrowed:
                narrowed[piece.name].append(piece)
        for name in sorted(narrowed, key=lambda name: math.prod(catalog.tensors[name].shape)):
            nbytes = sum(piece.tensor.nbytes for piece in narrowed[name])
            if nbytes <= room:
                room -= nbytes
            elif not (first and any(map(_OUTPUT_LAYER.search, catalog.every_name[name]))):
                continue
            self._exact[name] = [p._replace(tensor=host_copy(p.tensor)) for p in narrowed[name]]

    def forget(self) -> None:
        self._exact, self._lent = {}, None

    def widen(self, names: Set[str], last: Contents | None) -> LocalShards | None:
        """Send these uncast from now on. Return `last` in that form, if it differs and can be."""
        self.names, self._catalogs = frozenset(names), None
        if last is None:
            return None
        catalog = last.plan.layout.catalog
        wanted = self.names & catalog.cast_from.keys()
        if not wanted or not (self._lent or wanted <= self._exact.keys()):
            return None
        # It will get new digests, which must not vouch for bytes that have changed.
        if not np.array_equal(self._digests_now(last), last.tiles.digests):
            return None
        if self._lent:
            pieces = self._lent.pieces
        else:
            blocks = blocks_in(as_tensor(last.arena), catalog, *last.plan.tiling.blocks)
            pieces = [Piece(*block) for block in blocks if block[0] not in wanted]
            pieces += (piece for name in sorted(wanted) for piece in self._exact[name])
            pieces.sort(key=lambda piece: catalog.index[piece.name])
        return LocalShards(_uncast(catalog, wanted), object(), lambda: pieces)

    def _digests_now(self, last: Contents) -> Ints:
        if self._lent:
            return last.plan.digests_of(self._lent)
        return last.arena.digest(last.plan.tiling.places, THREADS)


def _uncast(catalog: Catalog, names: Set[str]) -> Catalog:
    tensors, cast_from = dict(catalog.tensors), dict(catalog.cast_from)
    for name in names & catalog.cast_from.keys():
        tensors[name] = tensors[name]._replace(dtype=cast_from.pop(name))
    return replace(catalog, tensors=tensors, cast_from=cast_from)
