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
from kuberefit.net.documents import Document, DocumentCache, decode_ints, encode_ints
from kuberefit.net.protocol import Key
from kuberefit.net.sources import Manifest
from kuberefit.tiles.catalog import Catalog
from kuberefit.tiles.tileset import NO_DIGEST
from kuberefit.tiles.tiling import Tiling
from kuberefit.v1.fleet_pb2 import Commit
from kuberefit.v1.store_pb2 import StoredRecord, StoredTiling

# A store reads and writes about this much of a model at a time.
STRETCH_BYTES = 64 << 20


class Cut(NamedTuple):
    """All of a model's tiles as one manifest cuts them, in the order of their tensors."""

    manifest: Manifest
    tiling: Tiling

    @classmethod
    def decode(cls, name: str, message: StoredTiling, cache: DocumentCache) -> Cut:
        found = {document.id: document for document in cache.admit(message.documents)}
        manifest = Manifest.of(found[name], [found[n] for n in found[name].body.manifest.layouts])
        assembly, numbers = manifest.assembly, decode_ints(message.tiles)
        boxes = assembly.tiles[assembly.rows(numbers)]
        return cls(manifest, Tiling.packed(assembly.catalog, boxes, numbers))

    def encode(self) -> StoredTiling:
        layouts = self.manifest.layouts
        documents = self.manifest.document, *layouts, *(each.catalog_document for each in layouts)
        sealed = [document.sealed for document in dict.fromkeys(documents)]
        return StoredTiling(documents=sealed, tiles=encode_ints(self.tiling.numbers))

    def seal_digests(self, digests: Ints, cache: DocumentCache) -> list[Document]:
        """Make a digest list and its documents, for a revision that was stored without them.

        The copies of a shard that were not stored get no digest. No reader asks for those.
        """
        assembly = self.manifest.assembly
        every = np.full(len(assembly.tiles), NO_DIGEST)
        every[assembly.rows(self.tiling.numbers)] = digests
        documents = [cache.seal_digests(each) for each in np.split(every, assembly.starts[1:-1])]
        return [cache.seal_digest_list(each.raw_id for each in documents), *documents]


def rows_of(tiling: Tiling, tensors: range) -> slice:
    return slice(*tiling.boxes.tensor.searchsorted([tensors.start, tensors.stop]))


def stretches(catalog: Catalog) -> list[range]:
    """Group the tensors' numbers into the stretches that the store reads or writes at once."""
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
    """Describes one revision. Records are numbered as they are written, a chain's in a row."""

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
        return decode_ints(self.message.digests, len(self.cut.tiling))

    @cached_property
    def patch_sizes(self) -> Ints:
        return decode_ints(self.message.changes.sizes, len(self.cut.tiling))

    @cached_property
    def starts(self) -> Ints:
        """Where things lie in the changes' file, which has all patches and then all whole tiles.

        The first row is for patches, and the second for whole tiles. Each has a column for each
        tile, and one more for where the last ends.
        """
        sizes, tile_sizes = self.patch_sizes, self.cut.tiling.sizes
        lengths = np.stack([np.maximum(sizes, 0), np.where(sizes == WHOLE, tile_sizes, 0)])
        return np.cumsum(np.pad(lengths, ((0, 0), (1, 0)))).reshape(2, -1)

    @property
    def changes_bytes(self) -> int:
        return 0 if self.begins_chain else int(self.starts[-1, -1])
