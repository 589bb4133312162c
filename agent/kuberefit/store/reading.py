"""Brings a stored revision back, a stretch of tensors at a time, and checks it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kuberefit.kernels import WHOLE
from kuberefit.kernels.tiles import Ints
from kuberefit.net.mover import THREADS
from kuberefit.store.files import Damaged, checksum_of, opened
from kuberefit.store.record import Record, rows_of
from kuberefit.tiles.arena import PatchPlaces
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.tiling import Tiling, repack

# A record that a whole copy holds, and then each that follows it, up to the one that is meant.
Chain = Sequence[Record]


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

    def apply_changes(self, record: Record) -> None:
        rows, places = self.rows, self.part.places
        sizes, (patches, tiles) = record.patch_sizes[rows], record.starts
        first, nbytes = int(patches[rows.start]), int(patches[rows.stop] - patches[rows.start])
        self._patches = _at_least(self._patches, nbytes)
        memory, whole = self.arena.array(), sizes == WHOLE
        spans = zip(tiles[rows][whole], places.offsets[whole], places.sizes[whole], strict=True)
        _read(
            record.changes_file,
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

    def read(self, tensors: range) -> Window:
        """Read them as of the last revision. Raise Damaged unless each tile has its digest."""
        *_, last = self.replay(tensors)
        if not self.window.matches(last.digests):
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
                window.apply_changes(record)
            yield record

    def blame(self, wrong: Record) -> Damaged:
        """Name the damaged file. The whole copy has no checksum, so it is if no other is."""
        for record in self._chain[1 : self._chain.index(wrong) + 1]:
            if checksum_of(record.changes_file) != record.message.changes.checksum:
                return Damaged(record.changes_file, "it does not match its checksum")
        return Damaged(wrong.whole_file, "its tiles do not match their digests")


def _at_least(arena: HostArena, nbytes: int) -> HostArena:
    return arena if arena.nbytes >= nbytes else HostArena(nbytes)


def _read(path: Path, spans: Sequence[tuple[int, NDArray[np.uint8]]]) -> None:
    """Read with no mapping, in which a truncated file or a bad block would kill the process."""
    with opened(path) as file:
        for offset, memory in spans:
            file.seek(offset)
            if file.readinto(memory.data) < len(memory):
                raise Damaged(path, "it is cut short")
