"""Commits versions, and gives them their revisions.

A commit names the ranks' layouts and digests by hash, so it fixes every byte of its version
although the rendezvous sees no tile. Nothing here is on disk: after a restart, commits come back
from agents and stores, and a revision may have to be raised.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import islice, takewhile

from kuberefit.net.documents import DocumentCache
from kuberefit.net.protocol import Key, copy, key
from kuberefit.rendezvous.directory import order
from kuberefit.rendezvous.directory.order import Entry, Source
from kuberefit.rendezvous.directory.runs import Run
from kuberefit.v1 import documents_pb2
from kuberefit.v1.fleet_pb2 import Commit, Failure, Removal

log = logging.getLogger(__name__)

# Beyond these, only the commits and the refusals of versions that somebody holds are remembered.
HISTORY = 32


class Ledger:
    """One weight set's commits, oldest first."""

    def __init__(self, weight_set: str, cache: DocumentCache) -> None:
        self._weight_set, self._cache = weight_set, cache
        self.entries: dict[Key, Entry] = {}
        # How many of those each run has.
        self._runs: Counter[str] = Counter()
        self.refusals: dict[Key, Failure] = {}
        # No new revision is at or below this.
        self.floor = 0
        # By the revision that each had before. Triggers that name it still mean that commit.
        self.renumbered: dict[int, Entry] = {}
        # Of an earlier set of this name.
        self.removal = Removal()

    @property
    def latest(self) -> Entry | None:
        return next(reversed(self.entries.values()), None)

    @property
    def latest_run(self) -> str:
        return self.latest.commit.run_id if self.latest else ""

    @property
    def latest_committed(self) -> Entry | None:
        """The newest commit that a rendezvous is known to have made for this job."""
        return next((e for e in reversed(self.entries.values()) if e.source > Source.FOUND), None)

    def find(self, commit: Commit) -> Entry | None:
        return self.entries.get((commit.run_id, commit.version))

    def at(self, revision: int) -> Entry | None:
        if not revision or revision in self.renumbered:
            return self.renumbered.get(revision)
        since = takewhile(lambda e: e.revision >= revision, reversed(self.entries.values()))
        return next((entry for entry in since if entry.revision == revision), None)

    def knows(self, run_id: str) -> bool:
        return run_id in self._runs

    def has_replaced(self, run_id: str) -> bool:
        """Tell whether that run has committed, and another has since."""
        return self.knows(run_id) and run_id != self.latest_run

    def has_passed(self, at: Key) -> bool:
        """Tell whether it is too late for that version to be committed."""
        latest = self.latest
        skipped = latest is not None and latest.key[0] == at[0] and latest.key[1] > at[1]
        return skipped or self.has_replaced(at[0])

    def was_removed(self, commit: Commit) -> bool:
        """Tell whether it is a commit of an earlier set of this name."""
        if not (self.removal.revision and key(commit)) or self.find(commit):
            return False
        return commit.revision <= self.removal.revision or commit.run_id in self.removal.run_ids

    def remove(self, removal: Removal, spare_own: bool) -> None:
        """Drop the commits that a removal covers, with `spare_own` not those that were made here.

        That is for an earlier rendezvous's removal, of which this one has heard too late.
        """

        def stays(entry: Entry) -> bool:
            is_later = spare_own and entry.source is Source.MADE
            above = entry.revision > removal.revision
            return (is_later or above) and entry.commit.run_id not in removal.run_ids

        self.removal, self.floor = removal, max(self.floor, removal.revision)
        self.refusals, self.renumbered = {}, {}
        self._arrange(list(filter(stays, self.entries.values())))

    def adopt(self, commits: Iterable[Commit], source: Source) -> bool:
        """Take in commits that an agent remembers or a store has. Return whether that was news."""
        news, new, changed = [], [], False
        for commit in filter(key, commits):
            if (entry := self.find(commit)) is None:
                entry = Entry(copy(commit), source)
                self.entries[entry.key] = entry
                new.append(entry)
            elif commit.revision > entry.revision or source > entry.source:
                entry.commit.revision = max(commit.revision, entry.revision)
                entry.source = max(source, entry.source)
                news.append(entry)
            if entry.manifest is None and (manifest := self._cache.get(commit.manifest)):
                entry.manifest, changed = manifest, True
        if news or new:
            strangers = [entry for entry in new if not self.knows(entry.commit.run_id)]
            known = [entry for entry in self.entries.values() if self.knows(entry.commit.run_id)]
            self._arrange(order.arrange(strangers + known, new + news, source))
        return changed or bool(news or new)

    def put_last(self, run_id: str, past: Source = Source.FOUND) -> bool:
        """Move a run behind those known no better than `past`. Return whether it is the newest."""
        entries = list(self.entries.values())
        later = takewhile(lambda entry: entry.commit.run_id != run_id, reversed(entries))
        if any(entry.source > past for entry in later):
            return False
        self._arrange(sorted(entries, key=lambda entry: entry.commit.run_id == run_id))
        return True

    def draft(self, run: Run, version: int) -> Entry:
        """Make the commit of a version that all of a run's ranks hold, with no revision yet."""
        ranks = (run.members[rank].snapshot(version) for rank in range(run.world_size))
        snapshots = [each for each in ranks if each]
        layouts = documents_pb2.Manifest(layouts=[each.layout for each in snapshots])
        manifest = self._cache.seal(documents_pb2.Document(manifest=layouts))
        digests = self._cache.seal_digest_list(each.digests for each in snapshots)
        commit = Commit(
            run_id=run.id,
            run=run.label,
            version=version,
            manifest=manifest.id,
            weight_set=self._weight_set,
            adapter=run.members[0].state.adapter,
            digests=digests.id,
        )
        elements = max(sum(each.elements for each in snapshots), 1)
        share = sum(each.changed for each in snapshots) / elements
        seconds = max(each.publish_seconds for each in snapshots)
        return Entry(commit, Source.MADE, manifest, digests, share, seconds)

    def commit(self, draft: Entry) -> None:
        latest = self.latest
        draft.commit.revision = max(self.floor, latest.revision if latest else 0) + 1
        self.entries[draft.key] = draft
        self._runs[draft.commit.run_id] += 1
        log.info("Committed version %d as revision %d", draft.commit.version, draft.revision)

    def refuse(self, at: Key, failure: Failure) -> None:
        log.warning("Version %d cannot be committed: %s", at[1], failure.message)
        self.refusals[at] = copy(failure)

    def prune_refusals(self, needed: Callable[[Key], bool]) -> None:
        for at in list(self.refusals)[:-HISTORY]:
            if not needed(at):
                del self.refusals[at]

    def prune(self, needed: Callable[[Entry], bool]) -> None:
        for entry in list(islice(self.entries.values(), max(len(self.entries) - HISTORY, 0))):
            if not needed(entry):
                del self.entries[entry.key]
                self._runs -= Counter([entry.commit.run_id])
        self.renumbered = {n: e for n, e in self.renumbered.items() if e.key in self.entries}

    def _arrange(self, entries: list[Entry]) -> None:
        self.entries = {entry.key: entry for entry in entries}
        self._runs = Counter(run_id for run_id, _ in self.entries)
        self.renumbered = order.renumber(entries, self.removal.revision) | self.renumbered
