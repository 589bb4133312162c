"""Writes a revision's files, and renews the whole copies that its chain begins with.

No file is written twice, and none is in use until the head names its record. A whole copy is
renewed a stretch at a time, at whichever revision is then the newest. So that takes little extra
room, and a new version never waits for more than one stretch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import xxhash

from kuberefit.kernels import WHOLE
from kuberefit.kernels.tiles import Ints
from kuberefit.net.documents import Document, encode_flags, encode_ints
from kuberefit.store import frames
from kuberefit.store.copies import Copy, Update, write_changes
from kuberefit.store.format_1 import OldRecord
from kuberefit.store.history import History
from kuberefit.store.objects import Damaged, Stamp
from kuberefit.store.reading import CopyDamaged, Window, checksum_of
from kuberefit.store.record import FileKind, Numbered, Record, tiling_name
from kuberefit.tiles.arena import Mask
from kuberefit.tiles.patch_log import MAX_SHARE
from kuberefit.v1.fleet_pb2 import Commit
from kuberefit.v1.store_pb2 import StoredRecord, StoredTiling

# Each stretch gets a new whole copy while the changes add up to this share of the model, or are
# this many. A larger share means fewer uploads, and more to keep and to read at a cold start.
RENEWAL_SHARE, RENEWAL_RECORDS = 0.5, 128


class Upload:
    """Writes the files of one version that has been pulled. After a failure it goes on."""

    def __init__(
        self,
        history: History,
        update: Update,
        commit: Commit,
        documents: Sequence[Document],
        number: int,
    ) -> None:
        self._history, self._storage, self.update = history, history.storage, update
        self.commit, self._documents, self.number = commit, documents, number
        self._copy, self._cut = update.copy, update.copy.cut
        self._record: Record | None = None

    def run(self) -> Record:
        history, activity = self._history, f"writing version {self.commit.version}"
        with self._storage.showing(activity, int(self._cut.sizes.sum())):
            record = self._record = self._record or self._write_changes()
            parent = history.parent_of(record)
            chained = record.covered & history.readable(parent) if parent else 0 * record.covered
            names = {s: record.whole(s).name for s in np.flatnonzero(chained == 0).tolist()}
            unwritten = [stretch for stretch, name in names.items() if name not in history.stamps]
            _write_wholes(history, record, self._copy, unwritten, self.update)
        name = tiling_name(history.folder, self.commit.manifest)
        if name not in history.stamps or self.commit.manifest not in history.cuts:
            history.note(name, history.objects.write_message(name, self._cut.encode()))
        if record.name not in history.stamps:
            history.note(record.name, history.objects.write_message(record.name, record.message))
        history.add(record)
        return record

    def _write_changes(self) -> Record:
        history, cut, parent = self._history, self._cut, self._history.newest
        covered: Mask = self._copy.held == (parent.number if parent else -1)
        dense = np.unique(cut.stretch_of[self.update.changes.sizes == WHOLE])
        compared = dense[covered[dense]].tolist()
        covered[compared] = list(self._storage.work(self._make_patches, compared))
        changed = np.unique(cut.stretch_of[self.update.changes.sizes != 0])
        self._storage.advance(
            int(cut.sizes[covered].sum() - cut.sizes[changed[covered[changed]]].sum())
        )
        jobs = [(s, rows) for s in changed[covered[changed]].tolist() for rows in cut.frames_of(s)]
        table: list[tuple[int, ...]] = []

        def packed() -> Iterator[bytes]:
            for (stretch, rows), data in zip(
                jobs, self._storage.work(self._pack, jobs), strict=True
            ):
                table.append(
                    (stretch, rows.start, rows.stop - rows.start, len(data), checksum_of(data))
                )
                self._storage.advance(int(cut.tiling.sizes[rows].sum()))
                yield data

        name, stamp = Numbered(self.number, FileKind.CHANGES).name_in(history.folder), Stamp(0)
        if jobs:
            history.note(name, stamp := history.objects.write(name, packed(), self._at_most()))
        message = StoredRecord(commit=self.commit, covered=encode_flags(covered))
        message.documents.extend(document.sealed for document in self._documents)
        message.frames = encode_ints(np.array(table, np.int64).T)
        if parent and covered.any():
            share = stamp.nbytes / int(cut.sizes.sum()) / RENEWAL_SHARE
            message.parent = parent.number
            message.wear = parent.wear + max(share, 1 / RENEWAL_RECORDS)
        return Record(history.folder, self.number, message, cut)

    def _at_most(self) -> int:
        sizes = self.update.changes.sizes
        return 2 * int(np.where(sizes == WHOLE, self._cut.tiling.sizes, sizes).sum())

    def _make_patches(self, stretch: int) -> bool:
        """Make patches of the tiles that came whole. Return whether changes beat a whole copy."""
        update, (addresses, sizes) = self.update, self.update.changes
        if not self._copy.verify(stretch):
            raise CopyDamaged
        for part in self._cut.frames_of(stretch):
            rows = part.start + np.flatnonzero(sizes[part] == WHOLE)
            update.take(rows, update.as_patches(rows, addresses[rows]))
        own = self._cut.rows[stretch]
        dense_bytes = self._cut.tiling.sizes[own].sum(where=sizes[own] == WHOLE)
        return bool(dense_bytes <= MAX_SHARE * self._cut.sizes[stretch])

    def _pack(self, job: tuple[int, slice]) -> bytes:
        stretch, rows = job
        changes = self.update.changes.take(rows)
        try:
            data, added = frames.pack(self._copy.places(rows), changes)
            right = self._copy.tiles.digests[rows] + added == self.update.digests[rows]
            if (right | (changes.sizes == WHOLE)).all():
                return data
        except frames.Malformed:
            pass
        self._copy.lose(stretch)
        raise CopyDamaged


def due_for_renewal(history: History, record: Record) -> tuple[list[int], bool]:
    """List the stretches that are to get a whole copy, and tell whether that is urgent.

    It is for those that cannot be read, and if renewals have fallen a whole round behind.
    """
    count = len(record.covered)
    # The wear at which each stretch last got one. Their turns are spread evenly over a round.
    since, turns = np.full(count, -math.inf), (np.arange(count) + 1) / max(count, 1)
    open_, each = history.readable(record).copy(), history.records.get(record.number)
    while each and open_.any():
        since[open_ & history.whole(each)] = each.wear
        open_ &= ~history.whole(each)
        each = history.parent_of(each)
    due = np.flatnonzero(np.floor(record.wear - turns) > np.floor(since - turns))
    urgent = bool((record.wear - since > 2).any())
    return due[np.argsort(since[due], kind="stable")].tolist(), urgent


def renew(history: History, copy: Copy, stretches: Sequence[int]) -> None:
    assert copy.record is not None
    copy.tiles.catch_up()
    if isinstance(copy.record, OldRecord) and not copy.record.parent:
        # In format 1, one file has all the stretches.
        name, digests = copy.record.whole(0).name, copy.tiles.digests.copy()
        every = (_uncut(copy, each, digests, None) for each in range(len(copy.held)))
        history.note(name, history.objects.write(name, every, int(copy.cut.sizes.sum())))
    else:
        _write_wholes(history, copy.record, copy, stretches, None)


def mend(history: History) -> None:
    """Write again, from memory, the records and tilings that others have damaged."""
    known: dict[str, Record] = {}
    for record in history.records.values():
        known |= {record.name: record, tiling_name(history.folder, record.commit.manifest): record}
    for name in known.keys() & history.touched:
        record = known[name]
        is_record = name == record.name
        try:
            history.objects.read_message(name, StoredRecord if is_record else StoredTiling)
        except Damaged:
            message = record.message if is_record else record.cut.encode()
            history.note(name, history.objects.write_message(name, message))
    history.touched.clear()


def _write_wholes(
    history: History, record: Record, copy: Copy, stretches: Sequence[int], update: Update | None
) -> None:
    digests = update.digests if update else copy.tiles.digests.copy()

    def write(stretch: int) -> tuple[str, Stamp]:
        name, data = record.whole(stretch).name, _uncut(copy, stretch, digests, update)
        stamp = history.objects.write(name, [data, xxhash.xxh3_128_digest(data)], len(data))
        history.storage.advance(len(data))
        return name, stamp

    for name, stamp in history.storage.work(write, stretches):
        history.note(name, stamp)


def _uncut(copy: Copy, stretch: int, digests: Ints, update: Update | None) -> memoryview:
    """Return a stretch's tensors as a whole copy has them, once their tiles have been checked."""
    window = Window.of_copy(copy, stretch)
    if update:
        write_changes(window.tiles(window.rows), update.changes.take(window.rows))
    if not window.matches(digests):
        copy.lose(stretch)
        raise CopyDamaged
    window.recut(copy.cut.uncut)
    return window.bytes.data
