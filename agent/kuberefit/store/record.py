"""One stored revision, and the names of its files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kuberefit.kernels import WHOLE
from kuberefit.kernels.tiles import Ints
from kuberefit.net.documents import Document, DocumentCache, decode_ints, encode_ints
from kuberefit.net.protocol import Key, copy
from kuberefit.net.sources import Manifest
from kuberefit.tiles.catalog import Catalog
from kuberefit.tiles.tileset import NO_DIGEST
from kuberefit.tiles.tiling import Tiling
from kuberefit.v1.documents_pb2 import Sealed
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

    def digests_in(self, sealed: Sequence[Sealed]) -> Ints:
        """Pick its tiles' digests out of a digest list and the documents that the list names."""
        assembly, cache = self.manifest.assembly, DocumentCache()
        listing, *documents = cache.admit(sealed)
        by_id, starts = {each.id: each for each in documents}, assembly.starts
        every = np.full(len(assembly.tiles), NO_DIGEST)
        for rank, name in enumerate(listing.listed_digests):
            if name in by_id:
                every[starts[rank] : starts[rank + 1]] = by_id[name].digests
        return every[assembly.rows(self.tiling.numbers)]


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


def numbered(number: int, kind: FileKind) -> str:
    return f"{number:08d}.{kind}"


def tiling_name(manifest: str) -> str:
    return f"{manifest}.tiling"


class Changes(NamedTuple):
    """Says where each tile's change lies in a file that has all patches, then all whole tiles."""

    # 0 where the tile did not change, and WHOLE where it has no patch.
    patch_sizes: Ints
    # Each has an offset for each tile, and one more for where the last ends.
    patches: Ints
    tiles: Ints


class Record:
    """Describes one revision. Records are numbered as they are written, a chain's in a row.

    A store holds up to a thousand for each set. So it has the digests only as the documents that
    readers ask for, and makes its tables when they are wanted.
    """

    def __init__(
        self,
        folder: Path,
        number: int,
        message: StoredRecord,
        cut: Cut,
        kind: FileKind = FileKind.RECORD,
    ) -> None:
        self.folder, self.number, self.cut, self.kind = folder, number, cut, kind
        self.commit, self.whole = copy(message.commit), message.whole
        self.key: Key = self.commit.run_id, self.commit.version
        self.documents = [copy(each) for each in message.documents]
        self.changes = copy(message.changes) if message.HasField("changes") else None
        self.changes_bytes = int(self.read_changes().tiles[-1]) if self.changes else 0

    def encode(self) -> StoredRecord:
        return StoredRecord(
            commit=self.commit,
            whole=self.whole,
            digests=encode_ints(self.read_digests()),
            changes=self.changes,
            documents=self.documents,
        )

    @property
    def name(self) -> str:
        return numbered(self.number, self.kind)

    @property
    def begins_chain(self) -> bool:
        return self.changes is None

    @property
    def weights_name(self) -> str:
        """The name of the file that it adds to its chain."""
        if self.begins_chain:
            return numbered(self.whole, FileKind.WHOLE)
        return numbered(self.number, FileKind.CHANGES)

    @property
    def whole_file(self) -> str:
        return os.path.join(self.folder, numbered(self.whole, FileKind.WHOLE))

    @property
    def changes_file(self) -> str:
        return os.path.join(self.folder, numbered(self.number, FileKind.CHANGES))

    def read_digests(self) -> Ints:
        return self.cut.digests_in(self.documents)

    def read_changes(self) -> Changes:
        assert self.changes is not None
        sizes = decode_ints(self.changes.sizes, len(self.cut.tiling))
        lengths = np.zeros((2, len(sizes) + 1), np.int64)
        lengths[:, 1:] = np.maximum(sizes, 0), np.where(sizes == WHOLE, self.cut.tiling.sizes, 0)
        return Changes(sizes, *np.cumsum(lengths).reshape(2, -1))
