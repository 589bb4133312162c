"""Commits versions, and gives them their revisions.

A commit names the ranks' layouts and digests by hash, so it fixes every byte of its version
although the rendezvous sees no tile. Nothing here is on disk: after a restart, commits come back
from agents and stores in any order, and a revision may have to be raised.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from kuberefit.net.documents import Document, DocumentCache
from kuberefit.net.protocol import Key, copy, key
from kuberefit.rendezvous.directory.runs import Run
from kuberefit.v1 import documents_pb2
from kuberefit.v1.fleet_pb2 import Commit, Failure
from kuberefit.v1.rendezvous_pb2 import Proof

log = logging.getLogger(__name__)

# Beyond these, only commits that somebody still holds are remembered.
HISTORY = 32


@dataclass(eq=False)
class Entry:
    """A commit. There is one object for each, so they are compared by identity."""

    commit: Commit
    # None for a commit of an earlier rendezvous, until a holder brings it.
    manifest: Document | None = None
    # Likewise, until its trainers are back. Readers then get this one from any holder.
    digests: Document | None = None

    @property
    def key(self) -> Key:
        return self.commit.run_id, self.commit.version


class Ledger:
    """One weight set's commits. A version is committed once its manifest is known to leave no gap.

    The layouts never come here, so the agent of the run's rank 0 is asked for that proof.
    """

    def __init__(self, weight_set: str, cache: DocumentCache) -> None:
        self._weight_set, self._cache = weight_set, cache
        # The last manifest that was proved.
        self._proved = ""
        # For each run, the version that waits for a proof.
        self.unproved: WeakKeyDictionary[Run, Entry] = WeakKeyDictionary()
        # Oldest first.
        self.entries: dict[Key, Entry] = {}
        self.refusals: dict[Key, Failure] = {}
        # No new revision is at or below this.
        self.floor = 0
        # By the revision that each had before. Triggers that name it still mean that commit.
        self.renumbered: dict[int, Entry] = {}

    @property
    def latest(self) -> Entry | None:
        return next(reversed(self.entries.values()), None)

    @property
    def latest_run(self) -> str:
        return self.latest.commit.run_id if self.latest else ""

    def find(self, commit: Commit) -> Entry | None:
        return self.entries.get((commit.run_id, commit.version))

    def at(self, revision: int) -> Entry | None:
        numbered = (e for e in reversed(self.entries.values()) if e.commit.revision == revision)
        return self.renumbered.get(revision) or next(numbered, None)

    def adopt(self, commits: Iterable[Commit]) -> bool:
        """Take in commits that an agent remembers or a store has. Returns whether that was news.

        One that comes late may bring numbers that replicas already follow.
        """
        former: dict[Entry, int] = {}
        changed = [self._adopt(commit, former) for commit in commits if key(commit)]
        for entry, number in former.items():
            self.renumbered.setdefault(number, entry)
        return any(changed)

    def commit(self, run: Run) -> bool:
        """Commit what all of a run's ranks hold. Returns whether anything changed."""
        changed, was_unproved = False, self.unproved.pop(run, None)
        for version in run.versions():
            at = run.id, version
            entry, latest = self.entries.get(at), self.latest
            known = entry.digests is not None if entry else latest and at < latest.key
            if known or at in self.refusals:
                continue
            manifest, digests = self._documents(run, version)
            commit = Commit(run_id=run.id, run=run.name or run.id, weight_set=self._weight_set)
            commit.version, commit.manifest, commit.digests = version, manifest.id, digests.id
            commit.adapter, proof = run.members[0].state.adapter, run.members[0].state.proof
            if entry is not None:
                entry.manifest, entry.digests = manifest, digests
            elif manifest.id == self._proved or proof == Proof(manifest=manifest.id):
                self._proved = manifest.id
                commit.revision = max(self.floor, latest.commit.revision if latest else 0) + 1
                self.entries[at] = Entry(commit, manifest, digests)
                log.info("Committed version %d as revision %d", version, commit.revision)
            elif proof.manifest == manifest.id and not proof.failure.transient:
                log.warning("Version %d cannot be committed: %s", version, proof.failure.message)
                self.refusals = dict([*self.refusals.items(), (at, copy(proof.failure))][-HISTORY:])
            else:
                self.unproved[run] = Entry(commit, manifest, digests)
                break
            changed = True
        if 0 in run.members and (was_unproved or run in self.unproved):
            run.members[0].session.wake()
        return changed

    def prune(self, keep: set[Key]) -> None:
        for old in list(self.entries)[:-HISTORY]:
            if old not in keep:
                del self.entries[old]
        self.renumbered = {n: e for n, e in self.renumbered.items() if e.key in self.entries}

    def _documents(self, run: Run, version: int) -> tuple[Document, Document]:
        """Seal the manifest and the digest list, which name each rank's own documents."""
        ranks = (run.members[rank].snapshot(version) for rank in range(run.world_size))
        snapshots = [each for each in ranks if each]
        manifest = documents_pb2.Manifest(layouts=[each.layout for each in snapshots])
        digests = self._cache.seal_digest_list(each.digests for each in snapshots)
        return self._cache.seal(documents_pb2.Document(manifest=manifest)), digests

    def _adopt(self, commit: Commit, former: dict[Entry, int]) -> bool:
        entry = self.find(commit)
        changed = entry is None or entry.commit.revision < commit.revision
        if entry is None:
            entry = Entry(copy(commit))
            self.entries = dict(sorted([*self.entries.items(), (entry.key, entry)]))
        if changed:
            entry.commit.revision = commit.revision
            self._renumber(former)
        if entry.manifest is None and (manifest := self._cache.get(commit.manifest)):
            entry.manifest, changed = manifest, True
        return changed

    def _renumber(self, former: dict[Entry, int]) -> None:
        """Move later commits up, past those that we have only now heard of.

        `former` is given the first number of each that moves.
        """
        last = 0
        for entry in self.entries.values():
            if entry.commit.revision <= last:
                former.setdefault(entry, entry.commit.revision)
                entry.commit.revision = last + 1
            last = entry.commit.revision
