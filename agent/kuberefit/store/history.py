"""Knows the files of one weight set, and which revisions can be read from them.

Others can remove or change those files at any time, and any read can fail for a while. So it notes
each file's stamp, and what has turned out damaged. Damage only ever takes a revision off the list.
It comes back when the file is restored, or when the writer has made new whole copies in its place.
"""

from __future__ import annotations

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import xxhash

from kuberefit.errors import RefitError
from kuberefit.net.protocol import copy
from kuberefit.net.timing import Backoff
from kuberefit.store.files import PARTIAL
from kuberefit.store.format_1 import OldRecord
from kuberefit.store.objects import (
    CHECKSUM_BYTES,
    PIECE_BYTES,
    Damaged,
    Missing,
    Stamp,
    Unreadable,
)
from kuberefit.store.record import (
    EPOCH_SHIFT,
    Cut,
    FileKind,
    Numbered,
    Record,
    folder_of,
    tiling_name,
)
from kuberefit.store.storage import Storage
from kuberefit.tiles.arena import Mask
from kuberefit.v1.store_pb2 import KeptRevisions, StoredRecord, StoredTiling

# Files that could not be read are tried again ever more slowly.
REREAD_BACKOFF = Backoff(0.5, 600.0)
_RECORDS = FileKind.RECORD, FileKind.DROPPED


class Route(NamedTuple):
    """How to come by one stretch of a revision."""

    # The record whose whole copy to begin with. With None, it begins with what the reader holds.
    start: Record | None
    # Those whose changes to add in turn, or with `backwards` to take away.
    records: list[Record]
    backwards: bool = False


class History:
    """Tracks one weight set's records, and finds routes to them.

    One thread changes it, and only while no other reads it.
    """

    def __init__(self, storage: Storage, folder: str, last_number: int = 0) -> None:
        self.storage, self.objects, self.folder = storage, storage.objects, folder
        # The revision of each kept record, by its number and oldest first.
        self.kept: dict[int, int] = {}
        self.records: dict[int, Record] = {}
        # By the manifest's id.
        self.cuts: dict[str, Cut] = {}
        self.stamps: dict[str, Stamp] = {}
        # By the name of the file.
        self.damage: dict[str, Damaged] = {}
        # By the number of the record that cannot be read, for its own sake or its tiling's.
        self._unread: dict[int, Damaged] = {}
        # For each record, the stretches that have a sound whole copy, and those that can be read.
        self._judged: dict[int, tuple[Mask, Mask]] | None = None
        self._rereads, self._reread_at, self._failed_at = 0, 0.0, 0.0
        # Any request can fail, so these stay until they have been seen to: the files that others
        # have changed or removed, those that are yet to be checked, and the records to be read.
        self.touched: set[str] = set()
        self._unchecked: set[str] = set()
        self._to_read: set[int] = set()
        self.last_number = last_number

    # What there is

    @property
    def weight_set(self) -> str | None:
        """The set's name, or None if no record gives it."""
        names = (record.commit.weight_set for record in self.records.values())
        return next((name for name in names if folder_of(name) == self.folder), None)

    @property
    def newest(self) -> Record | None:
        return self.records.get(next(reversed(self.kept), 0))

    @property
    def sound(self) -> list[Record]:
        """The kept revisions that are not known to be damaged, oldest first."""
        kept = filter(None, map(self.records.get, self.kept))
        return [each for each in kept if each.has_digests and self.readable(each).all()]

    @property
    def lost(self) -> dict[int, Damaged]:
        """The damage that costs a kept revision, by the number of its record."""
        sound = {record.number for record in self.sound}
        return {number: self.blame(number) for number in self.kept if number not in sound}

    def readable(self, record: Record) -> Mask:
        """Tell for each stretch whether a whole copy and changes lead to it."""
        return self._judge()[record.number][1]

    def whole(self, record: Record) -> Mask:
        return self._judge()[record.number][0]

    def parent_of(self, record: Record) -> Record | None:
        parent = self.records.get(record.parent)
        return parent if parent and parent.cut.tensors_key == record.cut.tensors_key else None

    def has_sound_changes(self, record: Record) -> bool:
        return not self._changes_fault(record)

    def can_reach(self, record: Record, held: Sequence[int]) -> bool:
        """Tell whether each stretch has a route, for a reader that has them of those records."""
        try:
            for stretch in np.flatnonzero(~self.readable(record)).tolist():
                self.route(
                    record, stretch, held[stretch] if len(held) == len(record.covered) else 0
                )
        except Damaged:
            return False
        return True

    def route(self, record: Record, stretch: int, held: int = 0) -> Route:
        """Find the cheapest way to a stretch, for a reader that has it as of the record `held`."""
        best: tuple[int, Route] | None = None
        chain: list[Record] = []
        cost = 0
        for each in self._ancestry(record, stretch):
            if best and cost >= best[0]:
                break
            if each.number == held:
                return Route(None, chain[::-1])
            if best is None and self.whole(each)[stretch]:
                best = cost + int(each.cut.sizes[stretch]), Route(each, chain[::-1])
            chain.append(each)
            if self._has_changes(each, stretch):
                cost += each.cost_of(stretch)
                if each.parent == held and (best is None or cost < best[0]):
                    return Route(None, chain[::-1])
        chain, cost = [], 0
        for each in self._ancestry(self.records.get(held), stretch) if held > record.number else ():
            if each is record:
                return Route(None, chain, backwards=True)
            cost += each.cost_of(stretch)
            if not each.reversible or (best and cost >= best[0]):
                break
            chain.append(each)
        if best is None:
            raise self.blame(record.number)
        return best[1]

    def blame(self, number: int) -> Damaged:
        """Name the file that keeps a record's revision from being read."""
        record = self.records.get(number)
        if record is None or self.readable(record).all():
            name = Numbered(number, FileKind.RECORD).name_in(self.folder)
            return self._unread.get(number) or Missing(self.objects, name)
        stretch = int(self.readable(record).argmin())
        *_, last = ancestry = list(self._ancestry(record, stretch))
        for span in (each.whole(stretch) for each in ancestry):
            if span.name in self.stamps and (fault := self._fault(span.name, span.file_bytes)):
                return fault
        if last.covered[stretch] and (fault := self._changes_fault(last)):
            return fault
        if last.covered[stretch] and last.parent in self._unread:
            return self._unread[last.parent]
        if last.covered[stretch]:
            return Missing(
                self.objects, Numbered(last.parent, FileKind.RECORD).name_in(self.folder)
            )
        return Missing(self.objects, last.whole(stretch).name)

    def unneeded(self) -> list[str]:
        """List the files that no kept revision needs, even if a backup should mend it."""
        needed: set[str] = set()
        wanted: dict[int, Mask | bool] = dict.fromkeys(self.kept, True)
        files = {name: parts for name in self.stamps if (parts := Numbered.parse(name))}
        doubtful: set[int] = set()
        older = sorted({*self.records, *wanted, *(p.number for p in files.values())})
        while older:
            if (number := older.pop()) not in wanted:
                continue
            if (record := self.records.get(number)) is None:
                # It does not say what it builds on, so the one before it is kept whole.
                doubtful.add(number)
                wanted.update(dict.fromkeys(older[-1:], True))
                continue
            stretches = np.ones(len(record.covered), bool) & wanted[number]
            present = stretches & self._present(record)
            needed.update(record.whole(each).name for each in np.flatnonzero(present).tolist())
            needed |= {record.name, tiling_name(self.folder, record.commit.manifest)}
            rest = stretches & record.covered & ~self.whole(record)
            # A follower takes a kept revision's changes, also where there is a whole copy.
            if rest.any() or number in self.kept:
                needed.add(record.changes_name)
            if rest.any():
                parent = record.parent
                known = self.parent_of(record) is not None
                wanted[parent] = rest | wanted.get(parent, False) if known else True
                older += [] if parent in older else [parent]
                older.sort()
        unused = [
            n for n, parts in files.items() if n not in needed and parts.number not in doubtful
        ]
        tilings = [] if doubtful else [name for name in self.stamps if name.endswith(".tiling")]
        partial = [name for name in self.stamps if name.endswith(PARTIAL)]
        # Records go before what they name, and the newest first. So a kill leaves no broken chain.
        unused.sort(key=lambda name: (files[name].kind not in _RECORDS, -files[name].number))
        return [*unused, *(name for name in tilings if name not in needed), *partial]

    def next_number(self, epoch: int) -> int:
        """Give out a number. None is given twice, since a failed write may have left files."""
        last = max([self.last_number, *self.kept])
        self.last_number = epoch << EPOCH_SHIFT | (last + 1) % (1 << EPOCH_SHIFT)
        return self.last_number

    # Following the files

    def open(self, kept: KeptRevisions) -> None:
        """List the folder, and read its records."""
        self.stamps = self.objects.files_in(self.folder)
        listed = {
            each.number
            for each in map(Numbered.parse, self.stamps)
            if each and each.kind in _RECORDS
        }
        self.kept = dict.fromkeys(kept.numbers, 0)
        self._read(listed | {*kept.numbers})
        revision = 0
        for number, given in zip(
            kept.numbers, kept.revisions or [0] * len(kept.numbers), strict=False
        ):
            record = self.records.get(number)
            self.kept[number] = revision = given or (
                record.commit.revision if record else revision + 1
            )
        if not kept.revisions and (sound := self.sound):
            # A list that was made from the files also has those that were only links in a chain.
            links = [n for n in self.kept if n >> EPOCH_SHIFT and n < sound[0].number]
            self.kept = {number: at for number, at in self.kept.items() if number not in links}

    def keep(self, kept: dict[int, int]) -> None:
        """Take a new list of kept revisions, and read the records of it that are new."""
        # A record that was listed before the head named it has been taken for a mere link.
        known = filter(None, map(self.records.get, kept))
        self._read([each.number for each in known if not each.has_digests], unlisted=True)
        self._to_read |= kept.keys()
        while new := self._to_read - self.records.keys() - self._unread.keys():
            self._read(new, unlisted=True)
        self._to_read.clear()
        self.kept = kept
        for record in self.records.values():
            if record.number not in kept and not isinstance(record, OldRecord):
                record.forget_digests()

    def add(self, record: Record) -> None:
        self.records[record.number] = record
        self.cuts[record.commit.manifest], self._judged = record.cut, None

    def note(self, name: str, stamp: Stamp) -> None:
        """Note a file that has just been written."""
        self.stamps[name], self._judged = stamp, None
        self.damage.pop(name, None)

    def condemn(self, error: Damaged) -> bool:
        """Note that a read has failed. Return whether that was news."""
        news = error.name not in self.damage
        # Its traceback would keep the reader's memory alive.
        self.damage[error.name], self._judged = error.with_traceback(None), None
        return news

    def forget(self, names: Iterable[str]) -> None:
        """Note that the files are gone, and let go of the records that nothing needs any more."""
        for name in names:
            self.stamps.pop(name, None)
            self.damage.pop(name, None)
        needed = set(self.kept)
        for number in sorted(self.records, reverse=True):
            record = self.records[number]
            if number in needed and (record.covered & ~self.whole(record)).any():
                needed.add(record.parent)
        self.records = {
            n: r for n, r in self.records.items() if n in needed or r.name in self.stamps
        }
        self.cuts = {record.commit.manifest: record.cut for record in self.records.values()}
        self._unread = {n: error for n, error in self._unread.items() if n in needed}
        self._judged = None

    def audit(self) -> None:
        """Find out what others have done to the files. If nothing, this reads none of them."""
        found, known = self.objects.files_in(self.folder), self.stamps
        changed = {n for n, stamp in known.items() if n in found and not stamp.matches(found[n])}
        gone, new = known.keys() - found.keys(), found.keys() - known.keys()
        self.stamps = found
        for name in changed | new:
            self.damage.pop(name, None)
        self.touched |= changed | gone
        self._unchecked |= changed
        if (retry := self._is_time_to_reread()) or self._unchecked or gone or new:
            self._judged = None
            self._read(self._unread.keys() if retry or self._unchecked or new else ())
            for name in sorted(self._unchecked):
                if error := self.fault_in(name):
                    self.condemn(error)
                elif self.damage.pop(name, None):
                    self._judged = None
                self._unchecked.remove(name)

    def doubt(self, names: Iterable[str]) -> None:
        """Have the next audit read those files, whatever is believed of them."""
        self._unchecked.update(names)

    @property
    def faulty(self) -> list[str]:
        return [*self.damage, *(error.name for error in self._unread.values())]

    def fault_in(self, name: str) -> Damaged | None:
        """Read a file of weights, and say what is wrong if it does not match its checksum."""
        parts = Numbered.parse(name)
        if parts is None or (record := self.records.get(parts.number)) is None:
            return None
        try:
            if parts.kind is FileKind.CHANGES and not self._changes_match(record):
                raise Damaged(self.objects, name, "it does not match its checksum")
            if parts.stretch is not None and parts.stretch < len(record.covered):
                nbytes = int(record.cut.sizes[parts.stretch])
                self.objects.read_into(
                    name, nbytes, checksum := memoryview(bytearray(CHECKSUM_BYTES))
                )
                if self._checksum(name, 0, nbytes, xxhash.xxh3_128()) != checksum:
                    raise Damaged(self.objects, name, "it does not match its checksum")
        except Damaged as error:
            return error
        return None

    # Reading records

    def _read(self, numbers: Iterable[int], unlisted: bool = False) -> None:
        """Read these records. With `unlisted`, the files that they name are taken to be there."""

        def fetch(number: int) -> tuple[int, str, StoredRecord | Damaged]:
            names = [Numbered(number, kind).name_in(self.folder) for kind in _RECORDS]
            name = names[1] if names[1] in self.stamps else names[0]
            try:
                return number, name, self.objects.read_message(name, StoredRecord)
            except Damaged as error:
                return number, name, error

        for number, name, message in self.storage.prefetch(fetch, sorted(numbers)):
            try:
                if isinstance(message, Damaged):
                    raise message
                self.add(record := self._record(number, name, message))
            except Damaged as error:
                self._unread[number] = error.with_traceback(None)
                continue
            self._unread.pop(number, None)
            if self.kept and number not in self.kept and not unlisted and number >> EPOCH_SHIFT:
                record.forget_digests()
            if unlisted:
                self._to_read |= {record.parent} - {0}
                spans = map(record.whole, np.flatnonzero(~record.covered).tolist())
                sizes = {span.name: span.file_bytes for span in spans}
                sizes |= {record.changes_name: record.changes_bytes} if record.changes_bytes else {}
                self.stamps = {name: Stamp(nbytes) for name, nbytes in sizes.items()} | self.stamps

    def _record(self, number: int, name: str, message: StoredRecord) -> Record:
        manifest = message.commit.manifest
        if not re.fullmatch(r"[0-9a-f]{32}", manifest):
            raise Damaged(self.objects, name, "it is not a record")
        cut = self.cuts[manifest] = self.cuts.get(manifest) or self._read_cut(manifest)
        try:
            if number >> EPOCH_SHIFT:
                return Record(self.folder, number, message, cut)
            return OldRecord(name, number, copy(message), cut, self.storage.cache)
        except RefitError:
            raise Damaged(self.objects, name, "it is not a record") from None

    def _read_cut(self, manifest: str) -> Cut:
        name = tiling_name(self.folder, manifest)
        message = self.objects.read_message(name, StoredTiling)
        try:
            return Cut.decode(manifest, message, self.storage.cache, self.storage.stretch_bytes)
        except (KeyError, RefitError):
            raise Damaged(self.objects, name, "it is not the tiling that its name says") from None

    def _is_time_to_reread(self) -> bool:
        """Forget the failures that may have passed, when it is time to try those files again."""
        errors = [*self.damage.values(), *self._unread.values()]
        passing = [each for each in errors if isinstance(each, Unreadable | Missing)]
        if passing:
            self._failed_at = time.monotonic()
        else:
            if time.monotonic() > self._failed_at + REREAD_BACKOFF.longest:
                self._rereads = 0
            self._reread_at = time.monotonic() + REREAD_BACKOFF.delay(self._rereads + 1)
        if not passing or time.monotonic() < self._reread_at:
            return False
        self._rereads += 1
        self._reread_at = time.monotonic() + REREAD_BACKOFF.delay(self._rereads)
        for error in passing:
            self.damage.pop(error.name, None)
        return True

    # Judging files

    def _judge(self) -> dict[int, tuple[Mask, Mask]]:
        if self._judged is not None:
            return self._judged
        listed: dict[int, list[int]] = defaultdict(list)
        for parts in map(Numbered.parse, self.stamps):
            if parts and parts.stretch is not None:
                listed[parts.number].append(parts.stretch)
        judged: dict[int, tuple[Mask, Mask]] = {}
        for number, record in sorted(self.records.items()):
            whole = np.zeros(len(record.covered), bool)
            for stretch in {*listed[number], *np.flatnonzero(~record.covered).tolist()}:
                with suppress(IndexError):
                    span = record.whole(stretch)
                    whole[stretch] = not self._fault(span.name, span.file_bytes)
            parent, readable = self.parent_of(record), whole
            if parent and not self._changes_fault(record):
                readable = whole | judged[parent.number][1] & record.covered
            judged[number] = whole, readable
        self._judged = judged
        return judged

    def _present(self, record: Record) -> Mask:
        """Tell for each stretch whether it may have a whole copy, though that be damaged."""
        present: Mask = self.whole(record) | ~record.covered
        for parts in map(Numbered.parse, self.damage):
            if parts and parts.number == record.number and parts.stretch is not None:
                present[parts.stretch : parts.stretch + 1] = True
        return present

    def _ancestry(self, record: Record | None, stretch: int) -> Iterator[Record]:
        """Yield a record and those before it, for as long as sound changes link them."""
        while record:
            yield record
            record = self.parent_of(record) if self._has_changes(record, stretch) else None

    def _has_changes(self, record: Record, stretch: int) -> bool:
        return bool(record.covered[stretch]) and not self._changes_fault(record)

    def _changes_fault(self, record: Record) -> Damaged | None:
        nbytes = record.changes_bytes
        return self._fault(record.changes_name, nbytes) if nbytes else None

    def _fault(self, name: str, nbytes: int) -> Damaged | None:
        if name not in self.stamps:
            return Missing(self.objects, name)
        if self.stamps[name].nbytes < nbytes:
            return Damaged(self.objects, name, "it is cut short")
        return self.damage.get(name)

    def _changes_match(self, record: Record) -> bool:
        name, frames = record.changes_name, record.frames
        if isinstance(record, OldRecord):
            found = self._checksum(name, 0, record.changes_bytes, xxhash.xxh3_128())
            return found == record.message.changes.checksum
        spans = zip(record.frame_offsets.tolist(), frames.sizes.tolist(), strict=False)
        sums = self.storage.prefetch(lambda at: self._checksum(name, *at, xxhash.xxh3_64()), spans)
        return b"".join(sums) == frames.checksums.astype(">i8").tobytes()

    def _checksum(
        self, name: str, offset: int, nbytes: int, checksum: xxhash.xxh3_64 | xxhash.xxh3_128
    ) -> bytes:
        memory = memoryview(bytearray(min(nbytes, PIECE_BYTES)))
        for start in range(0, nbytes, PIECE_BYTES):
            self.objects.read_into(name, offset + start, piece := memory[: nbytes - start])
            checksum.update(piece)
        return checksum.digest()
