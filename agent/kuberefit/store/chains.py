"""Reads, checks and writes the files of a chain, a stretch of tensors at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from kuberefit.kernels import WHOLE
from kuberefit.kernels.tiles import Ints
from kuberefit.net.documents import Document, encode_ints
from kuberefit.net.protocol import Key
from kuberefit.store.files import Damaged, checksum_of, flush, opened, replacing
from kuberefit.store.record import Changes, Cut, Record, rows_of, stretches
from kuberefit.tiles.arena import THREADS, Arena, Mask, PatchPlaces
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.patch_log import MAX_SHARE
from kuberefit.tiles.tiling import Tiling, repack
from kuberefit.v1.fleet_pb2 import Commit
from kuberefit.v1.store_pb2 import StoredChanges

# A record that a whole copy holds, and then each that follows it, up to the one that is meant.
Chain = Sequence[Record]

# Tiles that came with no patch are compared with the last revision, which has to be read for it.
# That does not pay where they are at most this share of a stretch.
UNCOMPARED_SHARE = 0.01


class Window:
    """Holds some consecutive tensors in memory, in one tiling at a time. It reuses its arenas."""

    def __init__(self) -> None:
        self.arena, self._spare, self._patches = HostArena(0), HostArena(0), HostArena(0)

    def move_to(self, tensors: range, tiling: Tiling) -> None:
        """Make room for these tensors. The bytes are then the caller's to fill."""
        self.tensors, self.tiling = tensors, tiling
        self.rows = rows_of(tiling, tensors)
        part = tiling.subset(self.rows)
        # Where the part begins in the whole tiling. Its own offsets count from there.
        self.start = int(part.offsets.min())
        self.part = replace(part, offsets=part.offsets - self.start)
        self.arena = _at_least(self.arena, self.part.nbytes)

    @property
    def bytes(self) -> NDArray[np.uint8]:
        return self.arena.array()[: self.part.nbytes]

    def of(self, model: HostArena) -> NDArray[np.uint8]:
        """Return where its bytes lie in an arena of the whole tiling."""
        return model.array()[self.start :][: self.part.nbytes]

    def recut(self, tiling: Tiling) -> None:
        if tiling is not self.tiling:
            source, part = self.arena, self.part
            self.arena, self._spare = self._spare, source
            self.move_to(self.tensors, tiling)
            repack(source, part, self.arena, self.part)

    def matches(self, digests: Ints) -> bool:
        """Compare its tiles with their part of the whole tiling's digests."""
        return bool((self.arena.digest(self.part.places, THREADS) == digests[self.rows]).all())

    def apply_changes(self, path: str, changes: Changes) -> None:
        rows, places = self.rows, self.part.places
        sizes, patches, tiles = changes.patch_sizes[rows], changes.patches, changes.tiles
        first, nbytes = int(patches[rows.start]), int(patches[rows.stop] - patches[rows.start])
        self._patches = _at_least(self._patches, nbytes)
        memory, whole = self.arena.array(), sizes == WHOLE
        spans = zip(tiles[rows][whole], places.offsets[whole], places.sizes[whole], strict=True)
        _read(
            path,
            [
                (first, self._patches.array()[:nbytes]),
                *((at, memory[offset : offset + size]) for at, offset, size in spans),
            ],
        )
        found = PatchPlaces(self._patches, patches[rows] - first, np.maximum(sizes, 0))
        self.arena.patch(places, found, THREADS)


class Reader:
    """Reads the revisions of one chain. After each call, `window` has what was read."""

    def __init__(self, chain: Chain) -> None:
        self._chain, self.window = chain, Window()
        self.uncut = Tiling.uncut(chain[0].cut.tiling.catalog)
        self._digests, self._changes = cache(Record.read_digests), cache(Record.read_changes)

    def has(self, record: Record) -> bool:
        """Tell whether each tile in the window has that record's digest."""
        return self.window.matches(self._digests(record))

    def read(self, tensors: range) -> Window:
        """Read them as of the last revision. Raise Damaged unless each tile has its digest."""
        *_, last = self.replay(tensors)
        if not self.has(last):
            raise self.blame(last)
        return self.window

    def replay(self, tensors: range) -> Iterator[Record]:
        """Yield each record while the window has its revision, unchecked."""
        window = self.window
        window.move_to(tensors, self.uncut)
        _read(self._chain[0].whole_file, [(window.start, window.bytes)])
        for record in self._chain:
            window.recut(record.cut.tiling)
            if not record.begins_chain:
                window.apply_changes(record.changes_file, self._changes(record))
            yield record

    def blame(self, wrong: Record) -> Damaged:
        """Name the damaged file. The whole copy has no checksum, so it is if no other is."""
        for record in self._chain[1 : self._chain.index(wrong) + 1]:
            if record.changes and checksum_of(record.changes_file) != record.changes.checksum:
                return Damaged(record.changes_file, "it does not match its checksum")
        return Damaged(wrong.whole_file, "its tiles do not match their digests")


def _at_least(arena: HostArena, nbytes: int) -> HostArena:
    return arena if arena.nbytes >= nbytes else HostArena(nbytes)


def _read(path: str, spans: Sequence[tuple[int, NDArray[np.uint8]]]) -> None:
    """Read with no mapping, in which a truncated file or a bad block would kill the process."""
    with opened(path) as file:
        for offset, memory in spans:
            file.seek(offset)
            if file.readinto(memory.data) < len(memory):
                raise Damaged(path, "it is cut short")


class TakenVersion(NamedTuple):
    """All tiles of a commit, verified, where `cut` puts them in `arena`."""

    commit: Commit
    cut: Cut
    arena: HostArena
    digests: Ints
    # Those through which the commit names the digests.
    documents: Sequence[Document]
    # The trainer's patches, and the version that they are known to lead here from.
    patches: PatchPlaces | None = None
    since: Key | None = None


class DoesNotPay(Exception):
    """So much has changed that a new whole copy is better."""


def write_whole(path: str, version: TakenVersion) -> None:
    with replacing(path) as file:
        # So that a full disk shows at once.
        os.posix_fallocate(file.fileno(), 0, max(int(version.cut.tiling.catalog.sizes.sum()), 1))
        for window in _uncut(version):
            file.write(window.bytes.data)


def write_changes(path: str, version: TakenVersion, previous: Chain) -> StoredChanges:
    tiling, reader, checksum = version.cut.tiling, Reader(previous), xxhash.xxh3_128()
    places = tiling.places
    # Patches are stored with no look at what they build on.
    fitting = version.patches if version.since == previous[-1].key else None
    known = fitting or PatchPlaces.none(len(places.sizes), WHOLE)
    offsets, sizes = known.offsets.copy(), known.sizes.copy()
    if previous[-1].cut is version.cut:
        sizes[previous[-1].read_digests() == version.digests] = 0
    with replacing(path) as file:

        def write(arena: Arena | None, offset: int, size: int) -> None:
            assert isinstance(arena, HostArena)
            data = arena.array()[offset : offset + size].data
            checksum.update(data)
            file.write(data)

        for tensors in stretches(tiling.catalog):
            rows = rows_of(tiling, tensors)
            lacking = sizes[rows] == WHOLE
            made = _compare(version, reader, tensors, lacking)
            offsets[rows][lacking], sizes[rows][lacking] = made.offsets, made.sizes
            for row in np.flatnonzero(sizes[rows] > 0):
                arena = made.arena if lacking[row] else known.arena
                write(arena, offsets[rows][row], sizes[rows][row])
        whole = places.take(sizes == WHOLE)
        if file.tell() + whole.sizes.sum() > MAX_SHARE * places.sizes.sum():
            raise DoesNotPay
        for offset, size in zip(whole.offsets, whole.sizes, strict=True):
            write(version.arena, offset, size)
    return StoredChanges(sizes=encode_ints(sizes), checksum=checksum.digest())


def fold(chain: Chain) -> None:
    """Overwrite the chain's whole copy with its last revision.

    Changes hold new values and not differences. So wherever this is cut off, they still lead from
    the whole copy to that revision and to all later ones.
    """
    reader = Reader(chain)
    with open(chain[0].whole_file, "r+b") as file:
        for tensors in stretches(reader.uncut.catalog):
            window = reader.read(tensors)
            window.recut(reader.uncut)
            file.seek(window.start)
            file.write(window.bytes.data)
        flush(file)


def _compare(version: TakenVersion, previous: Reader, tensors: range, chosen: Mask) -> PatchPlaces:
    """Make patches for the chosen tiles of a stretch."""
    tiling = version.cut.tiling
    every = tiling.places.take(rows_of(tiling, tensors))
    places = every.take(chosen)
    if places.sizes.sum() <= UNCOMPARED_SHARE * every.sizes.sum():
        return PatchPlaces.none(len(places.sizes), WHOLE)
    older = previous.read(tensors)
    older.recut(tiling)
    limits = (places.sizes * MAX_SHARE).astype(np.int64)
    return version.arena.differences(places, older.arena, older.part.places.take(chosen), limits)


def _uncut(version: TakenVersion) -> Iterator[Window]:
    window, tiling = Window(), version.cut.tiling
    uncut = Tiling.uncut(tiling.catalog)
    for tensors in stretches(tiling.catalog):
        window.move_to(tensors, tiling)
        window.bytes[:] = window.of(version.arena)
        window.recut(uncut)
        yield window
