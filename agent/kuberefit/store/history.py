"""The revisions of one weight set that a store has on disk.

Others can remove or change its files at any time, and any read can fail for a while. So it notes
each file's stamp, and looks again before it builds on them. Damage only ever takes a revision off
the list. Its files go when it would have been dropped anyway, and never while it is spared.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Container, Iterable
from contextlib import suppress
from pathlib import Path

from google.protobuf.message import DecodeError, Message

from kuberefit.errors import RefitError
from kuberefit.net.documents import DocumentCache, decode_ints
from kuberefit.net.protocol import Key, copy
from kuberefit.net.timing import Backoff
from kuberefit.store import chains
from kuberefit.store.chains import Chain, DoesNotPay, Reader, TakenVersion
from kuberefit.store.files import (
    PARTIAL,
    Damaged,
    Stamp,
    Unreadable,
    flush_folder,
    read_message,
    remove,
    stamps_in,
    write_message,
)
from kuberefit.store.record import Cut, FileKind, Record, numbered, stretches, tiling_name
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.tileset import TileSet
from kuberefit.v1.fleet_pb2 import Commit
from kuberefit.v1.store_pb2 import StoredChanges, StoredRecord, StoredTiling

# The changes of dropped revisions are folded into the whole copy when they take this share of it,
# or are this many. Folding rewrites all of the copy, so it is not done for each one.
FOLD_SHARE, FOLD_COUNT = 0.04, 64
# Files that could not be read are tried again ever more slowly, since that reads the whole set.
REREAD_BACKOFF = Backoff(0.5, 3600.0)
# In place of a record's number, for the damage of a folder that cannot be listed.
_FOLDER = 0
_NUMBERED = re.compile(rf"(\d+)\.({'|'.join(FileKind)})")
_RECORDS, _WEIGHTS = (FileKind.RECORD, FileKind.DROPPED), (FileKind.WHOLE, FileKind.CHANGES)


class History:
    """Keeps each revision as a whole copy and a chain of changes. Only one thread may call it."""

    def __init__(self, folder: Path, cache: DocumentCache) -> None:
        self.folder, self._cache = folder, cache
        # The newest commit that was written, whether or not it can be served.
        self.last: Commit | None = None
        # The files as they were when this last wrote or judged them.
        self._stamps: dict[str, Stamp] = {}
        self._rereads, self._reread_at = 0, 0.0
        self._open()

    @property
    def sound(self) -> list[Record]:
        """The revisions that are kept and not known to be damaged, oldest first."""
        kept = (each for each in self._records.values() if each.kind is FileKind.RECORD)
        return [record for record in kept if record.number not in self.damage]

    @property
    def lost(self) -> dict[int, Damaged]:
        """The damage that costs a revision which would be kept."""
        return {
            number: error
            for number, error in self.damage.items()
            if number not in self._records or self._records[number].kind is FileKind.RECORD
        }

    @property
    def records(self) -> Iterable[Record]:
        """All that could be read, also the dropped and the damaged."""
        return self._records.values()

    @property
    def file_count(self) -> int:
        return len(self._stamps)

    def record(self, number: int) -> Record | None:
        return self._records.get(number)

    def chain(self, record: Record) -> Chain:
        chain = [record]
        while not chain[-1].begins_chain:
            chain.append(self._records[chain[-1].number - 1])
        return chain[::-1]

    def load(self, record: Record) -> TileSet:
        """Read and check all its tiles."""
        reader, tiling = Reader(self.chain(record)), record.cut.tiling
        model = HostArena.allocate(tiling.nbytes, None)
        for tensors in stretches(tiling.catalog):
            window = reader.read(tensors)
            window.of(model)[:] = window.bytes
        return TileSet.holding(tiling, model, record.read_digests(), record.commit.version)

    def check(self) -> None:
        """Read every revision, and note those that are damaged."""
        for chain in self._chains():
            for tensors in stretches(chain[0].cut.tiling.catalog):
                chain = chain and self._check_stretch(chain, tensors)

    def audit(self) -> None:
        """Find out what others have done to the files, and try again those that were unreadable.

        While nothing has happened, this reads no file.
        """
        found = stamps_in(self.folder)
        changed = {name for name, _ in found.items() ^ self._stamps.items()}
        if any(name.endswith(_WEIGHTS) for name in changed):
            self.check()
        mended = self._mend(changed) if changed else {}
        unknown = any(name.endswith(_RECORDS) for name in found.keys() - self._stamps.keys())
        self._stamps = found | mended
        maybe_restored = unknown or (self.damage and changed & found.keys())
        unreadable = any(isinstance(error, Unreadable) for error in self.damage.values())
        if maybe_restored or (unreadable and time.monotonic() > self._reread_at):
            self._open()
            self.check()
            self._rereads += 1
            self._reread_at = time.monotonic() + REREAD_BACKOFF.delay(self._rereads)
        elif not unreadable:
            self._rereads = 0

    def add(self, version: TakenVersion) -> None:
        """Store a version. Its record is written last, so until then nothing names its files."""
        self.audit()
        if _FOLDER in self.damage:
            raise self.damage[_FOLDER]  # Any number might be one that is in use.
        number = max([0, *self._records, *self.damage]) + 1
        if not self.folder.exists():
            self.folder.mkdir(parents=True)
            flush_folder(self.folder.parent)
            flush_folder(self.folder.parent.parent)
        manifest = version.commit.manifest
        if manifest not in self.cuts or tiling_name(manifest) not in self._stamps:
            self._write(tiling_name(manifest), version.cut.encode())
        message = StoredRecord(commit=version.commit, whole=number)
        message.documents.extend(document.sealed for document in version.documents)
        if changes := self._write_changes(number, version):
            message.whole = self._records[number - 1].whole
            message.changes.CopyFrom(changes)
        else:
            chains.write_whole(self._path(numbered(number, FileKind.WHOLE)), version)
        record = Record(self.folder, number, message, version.cut)
        self._note(record.weights_name)
        self._write(record.name, record.encode())
        self._records[number], self.cuts[manifest], self.last = record, version.cut, record.commit

    def prune(
        self,
        count: int,
        spared: Container[Key | None] = (),
        thoroughly: bool = False,
        spare_unread: bool = False,
    ) -> None:
        """Keep the last `count` sound revisions, and the spared whether they are sound or not.

        With `spare_unread`, so are those whose records cannot be read, one of which may be meant.
        """
        sound, lost = self.sound, self.lost
        oldest = sound[-count].number if len(sound) >= count else 0
        # Or a disk that damages all that it is given would be filled.
        kept = sorted([*(record.number for record in sound), *lost])
        oldest_damaged = max(oldest, kept[-2 * count] if len(kept) >= 2 * count else 0)
        for record in self._records.values():
            aged = record.number < (oldest_damaged if record.number in lost else oldest)
            if aged and record.kind is FileKind.RECORD and record.key not in spared:
                self._drop(record)
        if self._stamps:
            flush_folder(self.folder)
        for number in [number for number in self.damage if number < oldest_damaged]:
            known = self._records.get(number)
            if not (known.kind is FileKind.RECORD if known else spare_unread):
                del self.damage[number]
        self._delete_unneeded()
        for first in {record.whole: record for record in reversed(self.sound)}.values():
            chain = self.chain(first)
            worth = thoroughly or self._is_heavy(chain[1:], FOLD_SHARE, FOLD_COUNT)
            if len(chain) > 1 and worth and not any(r.number in self.damage for r in chain):
                self._fold(chain)

    # Reading

    def _path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def _open(self) -> None:
        """Read the records and the tilings."""
        self._records: dict[int, Record] = {}
        # By the number of the record that cannot be read because of it.
        self.damage: dict[int, Damaged] = {}
        # By the manifest's id.
        self.cuts: dict[str, Cut] = {}
        self._stamps = {}
        try:
            self._stamps = stamps_in(self.folder)
        except Unreadable as error:
            self.damage[_FOLDER] = error
        before, self.last = self.last, None
        for number, kind in sorted(_parse(self._stamps).values()):
            if kind in _RECORDS:
                try:
                    self._records[number] = record = self._read_record(number, kind)
                    if not record.begins_chain:
                        self._require_link(record)
                except Damaged as error:
                    self.damage[number] = error
        self.last = max(filter(None, [self.last, before]), key=lambda c: c.revision, default=None)

    def _read_record(self, number: int, kind: FileKind) -> Record:
        if self.last:
            self.last.revision += 1  # At least, if this one cannot be read.
        path = self._path(numbered(number, kind))
        try:
            message = StoredRecord.FromString(read_message(path))
            if not re.fullmatch(r"[0-9a-f]{32}", manifest := message.commit.manifest):
                raise DecodeError
        except DecodeError:
            raise Damaged(path, "it is not a record") from None
        self.last = copy(message.commit)
        cut = self.cuts[manifest] = self.cuts.get(manifest) or self._read_cut(manifest)
        if not message.documents:
            documents = cut.seal_digests(decode_ints(message.digests), self._cache)
            message.commit.digests = documents[0].id
            message.documents.extend(document.sealed for document in documents)
        return Record(self.folder, number, message, cut, kind)

    def _read_cut(self, manifest: str) -> Cut:
        data = read_message(path := self._path(tiling_name(manifest)))
        try:
            return Cut.decode(manifest, StoredTiling.FromString(data), self._cache)
        except (DecodeError, KeyError, RefitError):
            raise Damaged(path, "it is not the tiling that its name says") from None

    def _require_link(self, record: Record) -> None:
        if error := self.damage.get(record.number - 1):
            raise error
        if record.number - 1 not in self._records:
            missing = self._path(numbered(record.number - 1, FileKind.RECORD))
            raise Damaged(missing, "it is missing")

    def _chains(self) -> list[Chain]:
        """List the chains that have a sound revision, each up to the last of those."""
        return [self.chain(last) for last in {each.whole: each for each in self.sound}.values()]

    def _check_stretch(self, chain: Chain, tensors: range) -> Chain:
        """Return the part of the chain whose files can be read."""
        reader, reached = Reader(chain), 0
        try:
            for record in reader.replay(tensors):
                judged = record.kind is FileKind.RECORD and record.number not in self.damage
                if judged and not reader.has(record):
                    self.damage[record.number] = reader.blame(record)
                reached += 1
        except Damaged as error:
            self.damage.update({record.number: error for record in chain[reached:]})
        return chain[:reached]

    # Writing

    def _write(self, name: str, message: Message) -> None:
        write_message(self._path(name), message)
        self._note(name)

    def _note(self, name: str) -> None:
        self._stamps[name] = Stamp.of(self._path(name))

    def _mend(self, changed: set[str]) -> dict[str, Stamp]:
        """Write again, from memory, any of these records and tilings that a revision needs."""
        needed: dict[str, Record | Cut] = {}
        for record in (record for chain in self._chains() for record in chain):
            needed |= {record.name: record, tiling_name(record.commit.manifest): record.cut}
        mended = {}
        for name in changed & needed.keys():
            try:
                read_message(self._path(name))
            except Damaged:
                self._write(name, needed[name].encode())
                mended[name] = self._stamps[name]
        return mended

    def _write_changes(self, number: int, version: TakenVersion) -> StoredChanges | None:
        """Write the changes since the last revision, or return None to begin a new chain."""
        last = self._records.get(number - 1)
        if last is None or last not in self.sound[-1:]:
            return None
        chain, catalog = self.chain(last), version.cut.tiling.catalog
        same = list(last.cut.tiling.catalog.tensors.items()) == list(catalog.tensors.items())
        # Behind a pinned revision nothing can be folded, so dropped ones pile up.
        dropped = [each for each in chain if each.kind is FileKind.DROPPED]
        if same and not self._is_heavy(dropped, 1, 4 * FOLD_COUNT):
            path = self._path(numbered(number, FileKind.CHANGES))
            try:
                return chains.write_changes(path, version, chain)
            except DoesNotPay:
                pass
            except Damaged:
                self.check()
        return None

    @staticmethod
    def _is_heavy(records: Chain, share: float, count: int) -> bool:
        if not records:
            return False
        model_bytes = records[0].cut.tiling.catalog.sizes.sum()
        return len(records) >= count or sum(r.changes_bytes for r in records) > share * model_bytes

    def _drop(self, record: Record) -> None:
        dropped = numbered(record.number, FileKind.DROPPED)
        if record.name in self._stamps:
            os.rename(self._path(record.name), self._path(dropped))
            self._stamps[dropped] = self._stamps.pop(record.name)
        record.kind = FileKind.DROPPED

    def _fold(self, chain: Chain) -> None:
        old = chain[-1]
        try:
            chains.fold(chain)
        finally:
            with suppress(OSError):
                self._note(numbered(old.whole, FileKind.WHOLE))
        message = old.encode()
        message.ClearField("changes")
        self._write(old.name, message)
        self._records[old.number] = Record(self.folder, old.number, message, old.cut)
        self._delete_unneeded()

    def _delete_unneeded(self) -> None:
        """Delete unused files, but none that a damaged revision needs if a backup mends it."""
        records = {each.number: each for chain in self._chains() for each in chain}
        needed = {name for each in records.values() for name in (each.name, each.weights_name)}
        doubtful = self._doubtful()
        files = _parse(self._stamps.keys() - needed).items()
        # Records go before what they name, and the newest first. So a kill leaves no broken chain.
        for name, (number, _) in sorted(files, key=lambda f: (f[1][1] in _WEIGHTS, -f[1][0])):
            if number not in doubtful:
                self._delete(name)
        self._records = {n: r for n, r in self._records.items() if n in records or n in doubtful}
        self.cuts = {record.commit.manifest: record.cut for record in self._records.values()}
        tilings = set(map(tiling_name, self.cuts))
        for name in self._stamps.keys() - needed - tilings:
            # A record that cannot be read does not say which tiling is its own.
            if name.endswith(PARTIAL) or (name.endswith(".tiling") and not self.damage):
                self._delete(name)

    def _doubtful(self) -> set[int]:
        """Return the numbers from each damaged record back to the whole copy that it may need."""
        files = _parse(self._stamps).values() if self.damage else ()
        copies = [number for number, kind in files if kind is FileKind.WHOLE]
        numbers = {*self._records, *(number for number, _ in files)}
        doubtful: set[int] = set()
        for damaged in sorted(self.damage, reverse=True):
            if damaged not in doubtful:
                known = self._records.get(damaged)
                last_copy = max((number for number in copies if number <= damaged), default=0)
                start = known.whole if known else last_copy
                doubtful.update(number for number in numbers if start <= number <= damaged)
        return doubtful

    def _delete(self, name: str) -> None:
        remove(self._path(name))
        del self._stamps[name]


def _parse(names: Iterable[str]) -> dict[str, tuple[int, FileKind]]:
    """Return the number and the kind of each numbered file, by its name."""
    matches = filter(None, map(_NUMBERED.fullmatch, names))
    return {match[0]: (int(match[1]), FileKind(match[2])) for match in matches}
