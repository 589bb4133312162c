"""The revisions of one weight set that a store has on disk."""

from __future__ import annotations

import re
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from kuberefit.net.documents import DocumentCache, encode_ints
from kuberefit.net.protocol import Key, copy
from kuberefit.store import chains
from kuberefit.store.chains import Chain, DoesNotPay, Reader, TakenVersion
from kuberefit.store.files import (
    PARTIAL,
    Damaged,
    flush_folder,
    is_intact,
    read_message,
    require_size,
    write_message,
)
from kuberefit.store.record import Cut, FileKind, Record, numbered, stretches, tiling_file
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.tileset import TileSet
from kuberefit.v1.fleet_pb2 import Commit
from kuberefit.v1.store_pb2 import StoredChanges, StoredRecord, StoredTiling

# The changes of dropped revisions are folded into the whole copy when they take this share of it,
# or are this many. Folding rewrites all of the copy, so it is not done for each one.
FOLD_SHARE, FOLD_COUNT = 0.04, 64
_NUMBERED = re.compile(rf"(\d+)\.({'|'.join(FileKind)})")


class History:
    """Keeps each revision as a whole copy and a chain of changes. Only one thread may call it."""

    def __init__(self, folder: Path, cache: DocumentCache) -> None:
        self._folder, self._cache = folder, cache
        self._records: dict[int, Record] = {}
        # By the number of the record that cannot be read because of it.
        self.damage: dict[int, Damaged] = {}
        # By the manifest's id.
        self.cuts: dict[str, Cut] = {}
        # The newest commit that was written, whether or not it can be served.
        self.last: Commit | None = None
        for number, kind in sorted(self._numbered_files().values()):
            if kind in (FileKind.RECORD, FileKind.DROPPED):
                try:
                    self._records[number] = record = self._read_record(number, kind)
                    if not record.begins_chain:
                        self._require_link(record)
                except Damaged as error:
                    self.damage[number] = error

    @property
    def sound(self) -> list[Record]:
        """The revisions that are kept and not known to be damaged, oldest first."""
        kept = (each for each in self._records.values() if each.kind is FileKind.RECORD)
        return [record for record in kept if record.number not in self.damage]

    @property
    def lost(self) -> dict[int, Damaged]:
        """The damage that costs a revision which would be kept."""
        dropped = {n for n, record in self._records.items() if record.kind is FileKind.DROPPED}
        return {number: error for number, error in self.damage.items() if number not in dropped}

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
        return TileSet.holding(tiling, model, record.digests, record.commit.version)

    def check(self) -> None:
        """Read every revision, and note those that are damaged."""
        for last in {record.message.whole: record for record in self.sound}.values():
            chain = self.chain(last)
            for tensors in stretches(last.cut.tiling.catalog):
                chain = chain and self._check_stretch(chain, tensors)

    def add(self, version: TakenVersion) -> None:
        """Store a version. Its record is written last, so until then nothing names its files."""
        chains.require_one_value(version)
        self._mend()
        number = max([0, *self._records, *self.damage]) + 1
        if not self._folder.exists():
            self._folder.mkdir(parents=True)
            flush_folder(self._folder.parent)
            flush_folder(self._folder.parent.parent)
        manifest = version.commit.manifest
        if manifest not in self.cuts:
            write_message(tiling_file(self._folder, manifest), version.cut.encode())
        message = StoredRecord(commit=version.commit, digests=encode_ints(version.digests))
        message.documents.extend(document.sealed for document in version.documents)
        record = Record(self._folder, number, message, version.cut)
        if changes := self._write_changes(record, version):
            message.whole = self._records[number - 1].message.whole
            message.changes.CopyFrom(changes)
        else:
            message.whole = number
            chains.write_whole(record.whole_file, version)
        write_message(record.path, message)
        self._records[number], self.cuts[manifest], self.last = record, version.cut, version.commit

    def prune(
        self, count: int, spared: Container[Key | None] = (), thoroughly: bool = False
    ) -> None:
        """Keep the last `count` sound revisions and the spared. Damaged ones age out like them."""
        sound = self.sound
        oldest = sound[-count].number if len(sound) >= count else 0
        for record in self._records.values():
            stays = record.key in spared and record.number not in self.damage
            if record.number < oldest and record.kind is FileKind.RECORD and not stays:
                record.path.rename(numbered(self._folder, record.number, FileKind.DROPPED))
                record.kind = FileKind.DROPPED
        flush_folder(self._folder)
        self.damage = {number: error for number, error in self.damage.items() if number >= oldest}
        self._delete_unneeded()
        for first in {record.message.whole: record for record in reversed(self.sound)}.values():
            chain = self.chain(first)
            worth = thoroughly or self._is_heavy(chain[1:], FOLD_SHARE, FOLD_COUNT)
            if len(chain) > 1 and worth and not any(r.number in self.damage for r in chain):
                self._fold(chain)

    def _numbered_files(self) -> dict[Path, tuple[int, FileKind]]:
        matches = ((path, _NUMBERED.fullmatch(path.name)) for path in self._folder.glob("*.*"))
        return {path: (int(match[1]), FileKind(match[2])) for path, match in matches if match}

    def _read_record(self, number: int, kind: FileKind) -> Record:
        if self.last:
            self.last.revision += 1  # At least, if this one cannot be read.
        message = StoredRecord.FromString(read_message(numbered(self._folder, number, kind)))
        self.last = copy(message.commit)
        if (manifest := message.commit.manifest) not in self.cuts:
            stored = StoredTiling.FromString(read_message(tiling_file(self._folder, manifest)))
            self.cuts[manifest] = Cut.decode(manifest, stored, self._cache)
        record = Record(self._folder, number, message, self.cuts[manifest], kind)
        if not message.documents:
            documents = record.cut.seal_digests(record.digests, self._cache)
            message.commit.digests = documents[0].id
            message.documents.extend(document.sealed for document in documents)
        return record

    def _require_link(self, record: Record) -> None:
        if error := self.damage.get(record.number - 1):
            raise error
        if record.number - 1 not in self._records:
            raise Damaged(
                numbered(self._folder, record.number - 1, FileKind.RECORD), "it is missing"
            )

    def _mend(self) -> None:
        """Write again, from memory, any record or tiling whose file has gone bad."""
        for manifest, cut in self.cuts.items():
            if not is_intact(path := tiling_file(self._folder, manifest)):
                write_message(path, cut.encode())
        for record in self._records.values():
            if not is_intact(record.path):
                write_message(record.path, record.message)

    def _check_stretch(self, chain: Chain, tensors: range) -> Chain:
        """Return the part of the chain whose files can be read."""
        reader, reached = Reader(chain), 0
        try:
            for record in reader.replay(tensors):
                judged = record.kind is FileKind.RECORD and record.number not in self.damage
                if judged and not reader.window.matches(record.digests):
                    self.damage[record.number] = reader.blame(record)
                reached += 1
        except Damaged as error:
            self.damage.update({record.number: error for record in chain[reached:]})
        return chain[:reached]

    def _write_changes(self, record: Record, version: TakenVersion) -> StoredChanges | None:
        """Write the changes since the last revision, or return None to begin a new chain."""
        last = self._records.get(record.number - 1)
        if last is None or last not in self.sound[-1:]:
            return None
        chain, catalog = self.chain(last), version.cut.tiling.catalog
        same = list(last.cut.tiling.catalog.tensors.items()) == list(catalog.tensors.items())
        # Behind a pinned revision nothing can be folded, so dropped ones pile up.
        dropped = [each for each in chain if each.kind is FileKind.DROPPED]
        if same and not self._is_heavy(dropped, 1, 4 * FOLD_COUNT):
            # Patches that came over the network are stored with no look at what they build on.
            require_size(last.whole_file, chain[0].cut.tiling.catalog.sizes.sum())
            for each in chain[1:]:
                require_size(each.changes_file, each.changes_bytes)
            with suppress(DoesNotPay):
                return chains.write_changes(record.changes_file, version, chain)
        return None

    @staticmethod
    def _is_heavy(records: Chain, share: float, count: int) -> bool:
        if not records:
            return False
        model_bytes = records[0].cut.tiling.catalog.sizes.sum()
        return len(records) >= count or sum(r.changes_bytes for r in records) > share * model_bytes

    def _fold(self, chain: Chain) -> None:
        chains.fold(chain)
        old = chain[-1]
        message = copy(old.message)
        message.ClearField("changes")
        write_message(old.path, message)
        self._records[old.number] = Record(self._folder, old.number, message, old.cut)
        self._delete_unneeded()

    def _delete_unneeded(self) -> None:
        """Delete unused files, but none that a damaged revision needs if a backup mends it."""
        records = {each.number: each for last in self.sound for each in self.chain(last)}
        needed = {record.path for record in records.values()}
        needed |= {r.whole_file if r.begins_chain else r.changes_file for r in records.values()}
        # Records go before what they name, and the newest first. So a kill leaves no broken chain.
        files = sorted(self._numbered_files().items(), key=lambda each: each[1][0], reverse=True)
        copies = [number for _, (number, kind) in files if kind is FileKind.WHOLE]
        doubtful: set[int] = set()
        for damaged in self.damage:
            start = next((number for number in copies if number <= damaged), 0)
            doubtful.update(range(start, damaged + 1))
        for path, (number, _) in sorted(files, key=lambda each: each[1][1] is not FileKind.DROPPED):
            if path not in needed and number not in doubtful:
                path.unlink()
        self._records = {n: r for n, r in self._records.items() if n in records or n in doubtful}
        self.cuts = {record.commit.manifest: record.cut for record in self._records.values()}
        unused = (path for path in self._folder.glob("*.tiling") if path.stem not in self.cuts)
        for path in [*self._folder.glob(f"*{PARTIAL}"), *([] if self.damage else unused)]:
            path.unlink()
