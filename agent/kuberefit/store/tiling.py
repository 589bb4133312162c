"""All of a model's tiles, cut as one manifest cuts them, or one for each tensor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kuberefit.geometry.catalog import Catalog, Ints
from kuberefit.geometry.table import BoxTable
from kuberefit.memory.arena import Places
from kuberefit.planning.assembly import assemble
from kuberefit.planning.packing import Packing, pack
from kuberefit.transfer.holders import VersionIndex
from kuberefit.v1.store_pb2 import StoredTiling
from kuberefit.wire import codec
from kuberefit.wire.documents import Library

# A store reads and writes about this much of a model at a time.
STRETCH_BYTES = 64 << 20


class Stretch(NamedTuple):
    """What a tiling has of some consecutive tensors. Its offsets count from `start`."""

    rows: slice
    start: int
    places: Places
    packing: Packing


@dataclass(frozen=True, eq=False)
class Tiling:
    """`tiles` are in the order of their tensors. `places` and `packing` put them in one arena."""

    catalog: Catalog
    tiles: BoxTable
    places: Places
    packing: Packing

    @classmethod
    def of(cls, catalog: Catalog, tiles: BoxTable, packing: Packing) -> Tiling:
        offsets = np.empty_like(packing.offsets)
        offsets[packing.order] = packing.offsets
        places = Places(offsets, tiles.nbytes(catalog), catalog.item_sizes[tiles.tensor])
        return cls(catalog, tiles, places, packing)

    @classmethod
    def uncut(cls, catalog: Catalog) -> Tiling:
        """The tensors back to back, as a whole copy on disk has them."""
        boxes = BoxTable.whole(catalog)
        sizes = boxes.nbytes(catalog)
        offsets, order = np.cumsum(sizes) - sizes, np.arange(len(boxes))
        packing = Packing(order, offsets, sizes, boxes, offsets, int(sizes.sum()))
        return cls.of(catalog, boxes, packing)

    def part(self, tensors: range) -> Stretch:
        ends, packing = [tensors.start, tensors.stop], self.packing
        rows = slice(*self.tiles.tensor.searchsorted(ends))
        blocks = slice(*packing.blocks.tensor.searchsorted(ends))
        offsets, sizes, item_sizes = self.places.take(rows)
        start = int(offsets.min())
        offsets = offsets - start
        own = packing.blocks[blocks], packing.block_offsets[blocks] - start
        packed = Packing(np.arange(len(sizes)), offsets, sizes, *own, int((offsets + sizes).max()))
        return Stretch(rows, start, Places(offsets, sizes, item_sizes), packed)


class Cut:
    """The tiling of one manifest, with the documents by which readers know it."""

    def __init__(self, index: VersionIndex, numbers: Ints) -> None:
        self.index, self.numbers = index, numbers
        catalog, tiles = index.assembly.catalog, index.assembly.tiles[index.rows(numbers)]
        self.tiling = Tiling.of(catalog, tiles, pack(catalog, tiles, tiles.tensor))

    @classmethod
    def decode(cls, manifest: str, message: StoredTiling, library: Library) -> Cut:
        found = {document.id: document for document in library.admit(message.documents)}
        layouts = [found[name] for name in found[manifest].body.manifest.layouts]
        index = VersionIndex(found[manifest], layouts, assemble([each.layout for each in layouts]))
        return cls(index, codec.decode_ints(message.tiles))

    def encode(self) -> StoredTiling:
        layouts = self.index.layouts
        documents = self.index.manifest, *layouts, *(each.catalog_document for each in layouts)
        sealed = [document.sealed for document in dict.fromkeys(documents)]
        return StoredTiling(documents=sealed, tiles=codec.encode_ints(self.numbers))


def stretches(catalog: Catalog) -> list[range]:
    """The tensors' numbers in runs, each of at least one tensor that has elements."""
    filled = np.flatnonzero(catalog.sizes)
    starts = (np.cumsum(catalog.sizes) - catalog.sizes)[filled]
    firsts = filled[np.flatnonzero(np.diff(starts // STRETCH_BYTES, prepend=-1))].tolist()
    return list(map(range, firsts, [*firsts[1:], len(catalog.sizes)]))
