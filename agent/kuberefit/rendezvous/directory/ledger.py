"""The committed versions, and their revisions."""

import logging
from dataclasses import dataclass

from kuberefit.errors import RefitError
from kuberefit.planning.assembly import assemble
from kuberefit.rendezvous.directory.runs import Run
from kuberefit.v1 import documents_pb2
from kuberefit.v1.fleet_pb2 import Commit, Failure
from kuberefit.wire import codec
from kuberefit.wire.documents import Document, Library
from kuberefit.wire.protocol import Key, copy, key, to_failure

log = logging.getLogger(__name__)

# Beyond these, only commits that somebody still holds are remembered.
HISTORY = 32


@dataclass(eq=False)
class Entry:
    commit: Commit
    # None for a commit of an earlier rendezvous, until a holder brings it.
    manifest: Document | None = None

    @property
    def key(self) -> Key:
        return self.commit.run_id, self.commit.version


class Ledger:
    def __init__(self, library: Library) -> None:
        self._library = library
        self._proved: list[str] = []
        # Oldest first.
        self.entries: dict[Key, Entry] = {}
        self.refusals: dict[Key, Failure] = {}
        # No new revision is at or below this.
        self.floor = 0

    @property
    def latest(self) -> Entry | None:
        return next(reversed(self.entries.values()), None)

    def find(self, commit: Commit) -> Entry | None:
        return self.entries.get((commit.run_id, commit.version))

    def at(self, revision: int) -> Entry | None:
        return next(
            (e for e in reversed(self.entries.values()) if e.commit.revision == revision), None
        )

    def adopt(self, commit: Commit) -> bool:
        """Take in a commit that an agent remembers. Returns whether that was news."""
        if key(commit) is None:
            return False
        entry = self.find(commit)
        news = entry is None or entry.commit.revision < commit.revision
        if entry is None:
            entry = Entry(copy(commit))
            self.entries = dict(sorted([*self.entries.items(), (entry.key, entry)]))
        if news:
            entry.commit.revision = commit.revision
            self._renumber()
        if entry.manifest is None and (manifest := self._library.get(commit.manifest)):
            manifest.closure()
            entry.manifest, news = manifest, True
        return news

    def commit(self, run: Run) -> bool:
        """Commit what all of a run's ranks hold. Returns whether anything changed."""
        changed = False
        for version in run.versions():
            at = run.id, version
            entry, latest = self.entries.get(at), self.latest
            known = entry.manifest is not None if entry else latest and at < latest.key
            if known or at in self.refusals:
                continue
            changed = True
            try:
                manifest = self._manifest(run, version)
            except RefitError as error:
                log.warning("Version %d cannot be committed: %s", version, error)
                self.refusals = dict([*self.refusals.items(), (at, to_failure(error))][-HISTORY:])
                continue
            if entry is None:
                revision = max(self.floor, latest.commit.revision if latest else 0) + 1
                commit = Commit(revision=revision, run_id=run.id, run=run.name or run.id)
                commit.version, commit.manifest = version, manifest.id
                entry = self.entries[at] = Entry(commit)
                log.info("Committed version %d as revision %d", version, revision)
            entry.manifest = manifest
        return changed

    def prune(self, keep: set[Key]) -> None:
        for old in list(self.entries)[:-HISTORY]:
            if old not in keep:
                del self.entries[old]

    def _manifest(self, run: Run, version: int) -> Document:
        manifest = documents_pb2.Manifest()
        layouts = []
        for rank in range(run.world_size):
            snapshot = run.members[rank].snapshot(version)
            assert snapshot is not None
            layouts.append(self._library[snapshot.layout].layout)
            digests = self._library[snapshot.digests].body.digests.values
            codec.decode_ints(digests, len(layouts[-1].tiles))
            manifest.parts.add(layout=snapshot.layout, digests=snapshot.digests)
        names = [part.layout for part in manifest.parts]
        if names != self._proved:
            assemble(layouts)
            self._proved = names
        document = self._library.seal(documents_pb2.Document(manifest=manifest))
        document.closure()
        return document

    def _renumber(self) -> None:
        """Commits made before we heard of an earlier rendezvous's move up past them."""
        last = 0
        for entry in self.entries.values():
            last = entry.commit.revision = max(entry.commit.revision, last + 1)
