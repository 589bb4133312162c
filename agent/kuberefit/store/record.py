"""One stored revision, and the names of its files. docs/store-format.md describes them.

A model is kept in *stretches* of whole tensors. Each stretch of a revision is either a whole copy,
or changes from the record's parent. The changes are cut into *frames* of a few tiles.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xxhash

from kuberefit.kernels.tiles import Ints
from kuberefit.net.documents import (
    Document,
    DocumentCache,
    decode_flags,
    decode_ints,
    encode_ints,
    in_range,
)
from kuberefit.net.protocol import DEFAULT_NAME, Key, require
from kuberefit.net.sources import Manifest
from kuberefit.store.objects import CHECKSUM_BYTES
from kuberefit.tiles.catalog import Catalog
from kuberefit.tiles.tileset import NO_DIGEST
from kuberefit.tiles.tiling import Tiling
from kuberefit.v1.documents_pb2 import Sealed
from kuberefit.v1.store_pb2 import StoredRecord, StoredTiling

SETS = "sets"
# A record's number has its writer's epoch above these bits. Format 1 has the epoch 0.
EPOCH_SHIFT = 30
# A frame has the tiles that begin within so many bytes.
FRAME_BYTES = 8 << 20
_NUMBERED = re.compile(r"(?:(\d{1,10})-)?(\d{8,9})(?:\.(\d{1,9}))?\.(record|dropped|changes|whole)")


class Cut:
    """All of a model's tiles as one manifest cuts them, in the order of their tensors."""

    def __init__(self, manifest: Manifest, tiling: Tiling, stretch_bytes: int) -> None:
        self.manifest, self.tiling, self.catalog = manifest, tiling, tiling.catalog
        # For each stretch: its tensors' numbers, its tiles' rows, and its bytes.
        self.stretches = stretches(self.catalog, stretch_bytes)
        firsts = [*(each.start for each in self.stretches), len(self.catalog.sizes)]
        bounds = tiling.boxes.tensor.searchsorted(firsts).tolist()
        self.rows = list(map(slice, bounds, bounds[1:]))
        self.sizes: Ints = np.diff(np.concatenate([[0], np.cumsum(self.catalog.sizes)])[firsts])

    @cached_property
    def uncut(self) -> Tiling:
        return Tiling.uncut(self.catalog)

    @cached_property
    def stretch_of(self) -> Ints:
        """For each tile, the number of its stretch."""
        return np.repeat(np.arange(len(self.rows)), [each.stop - each.start for each in self.rows])

    @cached_property
    def tensors_key(self) -> bytes:
        """Equal for cuts of the same tensors, between which there can be changes."""
        return xxhash.xxh3_128_digest(repr(list(self.catalog.tensors.items())).encode())

    def frames_of(self, stretch: int) -> list[slice]:
        rows = self.rows[stretch]
        sizes = self.tiling.sizes[rows]
        starts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // FRAME_BYTES, prepend=-1))
        bounds = [*(rows.start + starts).tolist(), rows.stop]
        return list(map(slice, bounds, bounds[1:]))

    @classmethod
    def decode(cls, name: str, message: StoredTiling, cache: DocumentCache, nbytes: int) -> Cut:
        found = {document.id: document for document in cache.admit(message.documents)}
        manifest = Manifest.of(found[name], [found[n] for n in found[name].body.manifest.layouts])
        assembly, numbers = manifest.assembly, decode_ints(message.tiles)
        boxes = assembly.tiles[assembly.rows(numbers)]
        return cls(manifest, Tiling.packed(assembly.catalog, boxes, numbers), nbytes)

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


def stretches(catalog: Catalog, nbytes: int) -> list[range]:
    """Group the tensors' numbers by the multiple of `nbytes` after which each begins."""
    filled = np.flatnonzero(catalog.sizes)
    starts = (np.cumsum(catalog.sizes) - catalog.sizes)[filled]
    firsts = filled[np.flatnonzero(np.diff(starts // nbytes, prepend=-1))].tolist()
    return list(map(range, firsts, [*firsts[1:], len(catalog.sizes)]))


class FileKind(StrEnum):
    """What a numbered file holds."""

    RECORD = "record"
    # In format 1, the record of a revision that is no longer kept.
    DROPPED = "dropped"
    WHOLE = "whole"
    CHANGES = "changes"


class Numbered(NamedTuple):
    """The parts of a numbered file's name. Only a whole copy of format 2 has a stretch."""

    number: int
    kind: FileKind
    stretch: int | None = None

    @classmethod
    def parse(cls, name: str) -> Numbered | None:
        if match := _NUMBERED.fullmatch(name.rpartition("/")[2]):
            epoch, count, stretch, kind = match.groups()
            number = int(epoch or 0) << EPOCH_SHIFT | int(count)
            return cls(number, FileKind(kind), None if stretch is None else int(stretch))
        return None

    def name_in(self, folder: str) -> str:
        epoch, count = divmod(self.number, 1 << EPOCH_SHIFT)
        stretch = "" if self.stretch is None else f".{self.stretch}"
        return f"{folder}/{f'{epoch}-' if epoch else ''}{count:08d}{stretch}.{self.kind}"


def folder_of(weight_set: str) -> str:
    """Return a set's folder. Its name is a user's text, so only the hash goes into a path."""
    name = xxhash.xxh3_128_hexdigest(weight_set.encode()) if weight_set else DEFAULT_NAME
    return f"{SETS}/{name}"


def is_a_sets_folder(folder: str) -> bool:
    return bool(re.fullmatch(rf"{SETS}/({DEFAULT_NAME}|[0-9a-f]{{32}})", folder))


def tiling_name(folder: str, manifest: str) -> str:
    return f"{folder}/{manifest}.tiling"


class Frames(NamedTuple):
    """A table of the frames in a file of changes, in their order there."""

    stretches: Ints
    firsts: Ints
    counts: Ints
    sizes: Ints
    checksums: Ints

    def rows(self, frame: int) -> slice:
        return slice(int(self.firsts[frame]), int(self.firsts[frame] + self.counts[frame]))


class Span(NamedTuple):
    """Where a stretch's whole copy lies, in a file of `file_bytes`."""

    name: str
    offset: int
    file_bytes: int


class Record:
    """Describes one revision. Raises InvalidMessage if the message does not fit the cut."""

    # Whether its changes can also be undone.
    reversible = True

    def __init__(self, folder: str, number: int, message: StoredRecord, cut: Cut) -> None:
        self.folder, self.number, self.message, self.cut = folder, number, message, cut
        self.name = Numbered(number, FileKind.RECORD).name_in(folder)
        self.changes_name = Numbered(number, FileKind.CHANGES).name_in(folder)
        self.commit = message.commit
        self.key: Key = self.commit.run_id, self.commit.version
        self.parent, self.wear = message.parent, message.wear
        # For each stretch, whether the changes cover it.
        self.covered = decode_flags(message.covered, len(cut.stretches))
        require(len(message.frames) % 40 == 0 and 0 <= self.parent < number, "it is no record")
        self.frames = frames = Frames(*decode_ints(message.frames).reshape(5, -1))
        ends = frames.firsts + frames.counts - 1
        inside = in_range(frames.firsts, len(cut.tiling)) and in_range(ends, len(cut.tiling))
        require(
            inside and (frames.counts > 0).all() and (frames.sizes > 0).all(), "it is no record"
        )
        own = cut.stretch_of[frames.firsts], cut.stretch_of[ends]
        rising = (frames.firsts[1:] > ends[:-1]).all()
        require(rising and all((each == frames.stretches).all() for each in own), "it is no record")
        self.frame_offsets: Ints = np.concatenate([[0], np.cumsum(frames.sizes)])
        self.changes_bytes = int(self.frame_offsets[-1])
        named = [each.id for each in message.documents[:1]]
        require(named in ([], [self.commit.digests]), "its digests are not its commit's")

    def frames_in(self, stretch: int) -> range:
        return range(*self.frames.stretches.searchsorted([stretch, stretch + 1]))

    def cost_of(self, stretch: int) -> int:
        """Return the bytes of a stretch's changes."""
        frames = self.frames_in(stretch)
        return int(self.frame_offsets[frames.stop] - self.frame_offsets[frames.start])

    def whole(self, stretch: int) -> Span:
        name = Numbered(self.number, FileKind.WHOLE, stretch).name_in(self.folder)
        return Span(name, 0, int(self.cut.sizes[stretch]) + CHECKSUM_BYTES)

    @property
    def has_digests(self) -> bool:
        return bool(self.message.documents)

    def read_digests(self) -> Ints:
        return self.cut.digests_in(self.message.documents)

    def forget_digests(self) -> None:
        """Save memory, once the revision is only a link in a chain."""
        if self.has_digests:
            self.message.ClearField("documents")
            # A message gives no memory back, so it is made anew.
            self.message = StoredRecord.FromString(self.message.SerializeToString())
            self.commit = self.message.commit
