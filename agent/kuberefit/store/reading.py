"""Reads a revision: a stretch at a time, or as an update to a copy of another revision.

Whatever is read is checked against the trainer's digests before anybody else can see it.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import xxhash
from numpy.typing import NDArray

from kuberefit import kernels
from kuberefit.kernels import WHOLE, Tiles
from kuberefit.kernels.tiles import Ints
from kuberefit.store import frames
from kuberefit.store.copies import Copy, Update, write_changes
from kuberefit.store.format_1 import OldRecord
from kuberefit.store.history import History, Route
from kuberefit.store.objects import PIECE_BYTES, BadStore, Damaged
from kuberefit.store.record import Cut, Record
from kuberefit.store.storage import READS, Storage
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.patch_log import UNKNOWN
from kuberefit.tiles.tiling import Tiling, repack

# A window up to this size is private memory. Only a very large tensor needs a larger one.
PRIVATE_WINDOW_BYTES = 40 << 20
# Frames are read together until they have about this many bytes, or PIECE_BYTES of a large change.
MIN_READ_BYTES = 256 << 10
# How many reads one stretch has under way.
_READS_OF_A_STRETCH = 3


class CopyDamaged(BadStore):
    """A copy's bytes were not what its digests said. It has lost that stretch, so try again."""

    def __init__(self) -> None:
        super().__init__("The store's own copy of the weights has changed under it.")


class Window:
    """Holds one stretch in memory, in one tiling at a time."""

    def __init__(self, storage: Storage, cut: Cut, stretch: int, tiling: Tiling) -> None:
        self._storage, self._tensors = storage, cut.stretches[stretch]
        self._move_to(tiling)

    @classmethod
    def of_copy(cls, copy: Copy, stretch: int) -> Window:
        window = cls(copy.storage, copy.cut, stretch, copy.cut.tiling)
        window.bytes[:] = window.of(copy.arena)
        return window

    @property
    def bytes(self) -> NDArray[np.uint8]:
        return self.arena.array()

    def of(self, model: HostArena) -> NDArray[np.uint8]:
        """Return where its bytes lie in an arena of the whole tiling."""
        return model.array()[self.start :][: self.part.nbytes]

    def tiles(self, rows: Ints | slice) -> Tiles:
        """Return where some rows of the whole tiling lie."""
        offsets, sizes, item_sizes = self.tiling.places.take(rows)
        return Tiles.dense(self.arena.address - self.start + offsets, sizes, item_sizes)

    def recut(self, tiling: Tiling) -> None:
        if tiling is not self.tiling:
            source, part = self.arena, self.part
            self._move_to(tiling)
            repack(source, part, self.arena, self.part)

    def matches(self, digests: Ints) -> bool:
        """Compare its tiles with their part of the whole tiling's digests."""
        return bool((self.arena.digest(self.part.places) == digests[self.rows]).all())

    def _move_to(self, tiling: Tiling) -> None:
        bounds = [self._tensors.start, self._tensors.stop]
        self.tiling, self.rows = tiling, slice(*tiling.boxes.tensor.searchsorted(bounds))
        part = tiling.subset(self.rows)
        # Where the part begins in the whole tiling. Its own offsets count from there.
        self.start = int(part.offsets.min())
        self.part = replace(part, offsets=part.offsets - self.start)
        small = self.part.nbytes <= PRIVATE_WINDOW_BYTES
        self.arena = (HostArena if small else self._storage.allocate)(self.part.nbytes)


def read_stretch(
    history: History, record: Record, digests: Ints, stretch: int, copy: Copy | None = None
) -> Window:
    """Read and check a stretch, in the record's tiling. It begins with the copy's if that pays."""
    route = history.route(record, stretch, int(copy.held[stretch]) if copy else 0)
    if route.start:
        window = _read_whole(history, route.start, stretch)
    else:
        assert copy is not None
        window = Window.of_copy(copy, stretch)
    batches = ((each, batch) for each in route.records for batch in _batches_of(each, stretch))
    downloads = history.storage.prefetch(
        lambda job: (job[0], _download(history, *job)), batches, _READS_OF_A_STRETCH
    )
    for each, found in downloads:
        window.recut(each.cut.tiling)
        if isinstance(each, OldRecord):
            each.apply(history.objects, stretch, window.arena, window.part.places)
        for frame, data in found:
            _replay(history, each, data, window.tiles(each.frames.rows(frame)), route.backwards)
    window.recut(record.cut.tiling)
    if not window.matches(digests):
        raise _blame(history, record, route, stretch, copy)
    return window


def fill(update: Update, history: History, record: Record) -> None:
    """Download what an update to that record still lacks. After a failure it can go on."""
    copy, cut = update.copy, update.copy.cut
    lacking = np.unique(cut.stretch_of[~update.done])
    next_step = record.covered[lacking] & (copy.held[lacking] == record.parent)
    next_step &= record.reversible and history.has_sound_changes(record)
    storage = history.storage
    with storage.showing(
        f"reading revision {record.commit.revision}", int(cut.sizes[lacking].sum())
    ):
        _take_step(update, history, record, lacking[next_step])
        rest = lacking[~next_step].tolist()
        for nbytes in storage.work(lambda each: _take_stretch(update, history, record, each), rest):
            storage.advance(nbytes)


def _take_step(update: Update, history: History, record: Record, stretches: Ints) -> None:
    """Make patches straight from one record's frames. That reads only the units which change."""
    copy, storage, table = update.copy, history.storage, record.frames

    def take(found: list[tuple[int, memoryview]]) -> None:
        for frame, data in found:
            rows = table.rows(frame)
            old = copy.places(rows)
            try:
                changes, added = frames.unpack(data, old, False, update.room)
            except frames.Malformed:
                raise _no_changes(history, record) from None
            digests, dense = copy.tiles.digests[rows] + added, changes.sizes == WHOLE
            digests[dense] = kernels.digest(old._replace(addresses=changes.addresses).take(dense))
            if (digests == update.digests[rows]).all():
                update.take(rows, changes)
            storage.advance(int(old.sizes.sum()))

    theirs = np.flatnonzero(np.isin(table.stretches, stretches))
    wanted = [frame for frame in theirs.tolist() if not update.done[table.rows(frame)].all()]
    nbytes = min(max(record.changes_bytes // (2 * READS), MIN_READ_BYTES), PIECE_BYTES)
    batches = _batches(record, wanted, nbytes)
    downloads = storage.prefetch(lambda batch: _download(history, record, batch), batches)
    for _ in storage.work(take, downloads):
        pass
    for stretch in stretches.tolist():
        if not update.done[copy.cut.rows[stretch]].all():
            raise _blame(history, record, Route(None, [record]), stretch, copy)


def _take_stretch(update: Update, history: History, record: Record, stretch: int) -> int:
    """Read a stretch by any route. All the steps of that make one patch for each tile."""
    copy, window = update.copy, read_stretch(history, record, update.digests, stretch, update.copy)
    if copy.held[stretch] and copy.verify(stretch):
        for part in copy.cut.frames_of(stretch):
            rows = part.start + np.flatnonzero(~update.done[part])
            changes = update.as_patches(rows, (new := window.tiles(rows)).addresses)
            for row in np.flatnonzero(changes.sizes == WHOLE):
                changes.addresses[row] = update.room(int(new.sizes[row]))
                ctypes.memmove(*(int(each[row]) for each in (changes.addresses, *new[:2])))
            update.take(rows, changes)
    else:
        copy.lose(stretch)
        window.of(copy.arena)[:] = window.bytes
        update.take_in_place(window.rows, UNKNOWN)
        copy.held[stretch] = record.number
    return int(copy.cut.sizes[stretch])


def _read_whole(history: History, record: Record, stretch: int) -> Window:
    window = Window(history.storage, record.cut, stretch, record.cut.uncut)
    span, memory = record.whole(stretch), window.bytes.data

    def read(start: int) -> None:
        history.objects.read_into(span.name, span.offset + start, memory[start:][:PIECE_BYTES])

    starts = range(0, len(memory), PIECE_BYTES)
    for _ in history.storage.prefetch(read, starts, _READS_OF_A_STRETCH):
        pass
    return window


def _batches_of(record: Record, stretch: int) -> Iterable[range]:
    if isinstance(record, OldRecord):
        return [range(0)]
    return _batches(record, record.frames_in(stretch), PIECE_BYTES // 4)


def _batches(record: Record, wanted: Iterable[int], nbytes: int) -> Iterator[range]:
    """Group frames that lie side by side into reads of about that size."""
    batch, offsets = range(0), record.frame_offsets
    for frame in wanted:
        if batch and (frame != batch.stop or offsets[frame] - offsets[batch.start] >= nbytes):
            yield batch
            batch = range(0)
        batch = range(batch.start if batch else frame, frame + 1)
    if batch:
        yield batch


def _download(history: History, record: Record, batch: range) -> list[tuple[int, memoryview]]:
    if not batch:
        return []
    offsets = record.frame_offsets[batch.start : batch.stop + 1]
    memory = np.empty(offsets[-1] - offsets[0], np.uint8)
    history.objects.read_into(record.changes_name, int(offsets[0]), memory.data)
    parts = (each.data for each in np.split(memory, offsets[1:-1] - offsets[0]))
    found = list(zip(batch, parts, strict=True))
    if any(checksum_of(data) != record.frames.checksums[frame] for frame, data in found):
        raise Damaged(history.objects, record.changes_name, "it does not match its checksum")
    return found


def checksum_of(frame: bytes | memoryview) -> int:
    return int.from_bytes(xxhash.xxh3_64_digest(frame), "big", signed=True)


def _replay(
    history: History, record: Record, data: memoryview, tiles: Tiles, backwards: bool
) -> None:
    kept: list[NDArray[np.uint8]] = []

    def room(nbytes: int) -> int:
        kept.append(np.empty(nbytes, np.uint8))
        return int(kept[-1].ctypes.data)

    try:
        write_changes(tiles, frames.unpack(data, tiles, backwards, room)[0])
    except frames.Malformed:
        raise _no_changes(history, record) from None


def _blame(
    history: History, record: Record, route: Route, stretch: int, copy: Copy | None
) -> BadStore:
    """Find out why a route has not led to the record's digests, though its frames were sound."""
    if copy and not route.start and not copy.verify(stretch):
        return CopyDamaged()
    names = [each.changes_name for each in route.records if isinstance(each, OldRecord)]
    whole = route.start.whole(stretch).name if route.start else ""
    for name in filter(None, [*names, whole]):
        if error := history.fault_in(name):
            return error
    # The whole copy of format 1 has no checksum, so it is blamed if nothing else is.
    if whole and (isinstance(route.start, OldRecord) or not route.records):
        return Damaged(history.objects, whole, "its tiles do not match their digests")
    return _no_changes(history, route.records[-1] if route.records else record)


def _no_changes(history: History, record: Record) -> Damaged:
    return Damaged(
        history.objects, record.changes_name, "it does not lead to the trainer's digests"
    )
