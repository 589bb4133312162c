"""One stored revision, and the names of its files."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kuberefit.kernels import WHOLE
from kuberefit.kernels.tiles import Ints
from kuberefit.net.documents import DocumentCache, decode_ints, encode_ints
from kuberefit.net.holders import VersionIndex
from kuberefit.net.protocol import Key
from kuberefit.tiles.arena import Places
from kuberefit.tiles.boxes import BoxTable
from kuberefit.tiles.catalog import Catalog
from kuberefit.tiles.layout import assemble
from kuberefit.tiles.tiling import Packing, pack
from kuberefit.v1.fleet_pb2 import Commit
from kuberefit.v1.store_pb2 import StoredRecord, StoredTiling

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
    def decode(cls, manifest: str, message: StoredTiling, library: DocumentCache) -> Cut:
        found = {document.id: document for document in library.admit(message.documents)}
        layouts = [found[name] for name in found[manifest].body.manifest.layouts]
        index = VersionIndex(found[manifest], layouts, assemble([each.layout for each in layouts]))
        return cls(index, decode_ints(message.tiles))

    def encode(self) -> StoredTiling:
        layouts = self.index.layouts
        documents = self.index.manifest, *layouts, *(each.catalog_document for each in layouts)
        sealed = [document.sealed for document in dict.fromkeys(documents)]
        return StoredTiling(documents=sealed, tiles=encode_ints(self.numbers))


def stretches(catalog: Catalog) -> list[range]:
    """The tensors' numbers in runs, each of at least one tensor that has elements."""
    filled = np.flatnonzero(catalog.sizes)
    starts = (np.cumsum(catalog.sizes) - catalog.sizes)[filled]
    firsts = filled[np.flatnonzero(np.diff(starts // STRETCH_BYTES, prepend=-1))].tolist()
    return list(map(range, firsts, [*firsts[1:], len(catalog.sizes)]))


class FileKind(StrEnum):
    """What a numbered file holds."""

    RECORD = "record"
    # The record of a revision that is no longer kept, but whose changes later ones build on.
    DROPPED = "dropped"
    WHOLE = "whole"
    CHANGES = "changes"


def numbered(folder: Path, number: int, kind: FileKind) -> Path:
    return folder / f"{number:08d}.{kind}"


def tiling_file(folder: Path, manifest: str) -> Path:
    return folder / f"{manifest}.tiling"


@dataclass(eq=False)
class Record:
    """Records are numbered as they are written. Those of one chain have consecutive numbers."""

    folder: Path
    number: int
    message: StoredRecord
    cut: Cut
    kind: FileKind = FileKind.RECORD

    @property
    def commit(self) -> Commit:
        return self.message.commit

    @property
    def key(self) -> Key:
        return self.commit.run_id, self.commit.version

    @property
    def path(self) -> Path:
        return numbered(self.folder, self.number, self.kind)

    @property
    def begins_chain(self) -> bool:
        return not self.message.HasField("changes")

    @property
    def whole_file(self) -> Path:
        return numbered(self.folder, self.message.whole, FileKind.WHOLE)

    @property
    def changes_file(self) -> Path:
        return numbered(self.folder, self.number, FileKind.CHANGES)

    @cached_property
    def digests(self) -> Ints:
        return decode_ints(self.message.digests, len(self.cut.numbers))

    @cached_property
    def patch_sizes(self) -> Ints:
        return decode_ints(self.message.changes.sizes, len(self.cut.numbers))

    @cached_property
    def starts(self) -> Ints:
        """Where things lie in the changes' file, which has all patches and then all whole tiles.

        The first row is for patches, and the second for whole tiles. Each has a column for each
        tile, and one more for where the last ends.
        """
        sizes, tile_sizes = self.patch_sizes, self.cut.tiling.places.sizes
        lengths = np.stack([np.maximum(sizes, 0), np.where(sizes == WHOLE, tile_sizes, 0)])
        return np.cumsum(np.pad(lengths, ((0, 0), (1, 0)))).reshape(2, -1)

    @property
    def changes_bytes(self) -> int:
        return 0 if self.begins_chain else int(self.starts[-1, -1])
