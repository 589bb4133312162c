"""Keeps one weight set in a store: it pulls and writes versions, and drops the old ones.

A version's files are written first, then the head names its record, and only then does the copy
take it. Deleting cannot be undone. So the limit on revisions is not applied while the job's policy
is unknown, and no file is deleted during an upload, while a reader is known to be reading, or once
files of a later writer have appeared.
"""

from __future__ import annotations

import logging
import math
import time
from typing import Protocol

from kuberefit.errors import RefitError
from kuberefit.net.fetch import Abandoned
from kuberefit.net.protocol import (
    Key,
    is_held,
    key,
    pin_of,
    removed_up_to,
    target_of,
    timeout_of,
    to_failure,
)
from kuberefit.net.sources import Attempt, Holders, Sources
from kuberefit.net.timing import Backoff
from kuberefit.store import writing
from kuberefit.store.copies import Copy, Update
from kuberefit.store.head import NotTheWriter, Writer
from kuberefit.store.history import History
from kuberefit.store.holder import QUIET_SECONDS, STORE_BACKOFF, Holder, RestOfStore, Retries
from kuberefit.store.objects import Away, BadStore, Damaged, NoRoom
from kuberefit.store.pulling import pull
from kuberefit.store.readers import Readers
from kuberefit.store.reading import CopyDamaged
from kuberefit.store.record import EPOCH_SHIFT, Cut, Numbered, Record
from kuberefit.store.storage import WORKERS
from kuberefit.tiles.boxes import BoxTable
from kuberefit.tiles.tiling import plan
from kuberefit.v1.fleet_pb2 import Commit, Failure
from kuberefit.v1.rendezvous_pb2 import StoreFailure, StoreState

log = logging.getLogger(__name__)

# A failed pull is tried again ever more slowly.
PULL_BACKOFF = Backoff(0.1, 2.0)
# Holders come and go, so a pull's failure is reported only when it is this many in a row.
QUIET_FAILURES = 5
# An older revision that was read for a replica stays for this long after its last reader.
LOADED_SECONDS = 60.0
# A bucket has no locks, and a reader may have no right to say that it is there. So a file stays
# for this long after the head has stopped needing it.
GRACE_SECONDS = 600.0


class RestOfWritingStore(RestOfStore, Protocol):
    revisions: int
    writer: Writer
    readers: Readers


class Keeper(Holder):
    """Does what the rendezvous's `view` of one set asks. Its copy has the newest revision."""

    _store: RestOfWritingStore

    def __init__(self, name: str, history: History, store: RestOfWritingStore) -> None:
        super().__init__(name, history, store)
        self._holders = Holders(store.mover, store.client)
        # It lists nothing until it has read its newest revision, or has found that it cannot.
        self._verified = not history.kept
        # The older revision that was read for a replica, and when it was last wanted.
        self._recalled: Copy | None = None
        self._wanted_at = 0.0
        # The version that it lets the replicas pull first, and since when. It does so for only one
        # between two that it stores, or replicas that are always busy would starve it.
        self.yielding: tuple[Key, float] | None = None
        # The version that has been pulled, and is yet to be committed.
        self._upload: writing.Upload | None = None
        self._takes, self._maintenance_retries = Retries(), Retries()
        # When to see to whole copies and old files next, and since when each file is unneeded.
        self._maintenance_due = self._pruned_at = 0.0
        self._unneeded: dict[str, float] = {}
        self._suspects: frozenset[str] = frozenset()
        self.failure: StoreFailure | None = None
        # The set has been removed, and no version has come since.
        self.removed = False

    @property
    def idle(self) -> bool:
        asked = self.view.HasField("oldest") or self.view.HasField("wanted") or self.view.removed
        pending = self._recalled or self._upload or self._is_behind or not self._verified
        return not (asked or pending or self._maintenance_due < math.inf)

    @property
    def gone(self) -> bool:
        has_work = self._upload or self.view.HasField("oldest")
        removed = self.removed or bool(removed_up_to(self._policy, self.name))
        return removed and not (has_work or self.history.kept or self.history.unneeded())

    @property
    def pulled(self) -> Commit | None:
        """The version that it has, and is yet to commit."""
        return self._upload.commit if self._upload else None

    def attend(self, now: float) -> None:
        if self.view.removed:
            retries = self._maintenance_retries
            if now >= retries.at and self._try(self._drop_removed, retries):
                self.view.removed = 0
            self.report()
            return
        if not self._verified:
            if now >= self._loads.at:
                self._try(self._verify, self._loads)
                self.report()
            return
        self._serve_wanted(now)
        if commit := self._due(now):
            self.take(commit)
        if time.monotonic() >= max(self._maintenance_due, self._maintenance_retries.at):
            self._try(self._maintain, self._maintenance_retries)
            self.report()
        self._catch_up(now)

    def audit(self) -> None:
        self.history.doubt(self._store.readers.new_damage(self.history.folder))
        self.history.audit()
        if touched := bool(self.history.touched):
            self._store.writer.restore()
            writing.mend(self.history)
        if self.copy:
            self.copy.scrub()
        if touched or self.history.lost:
            self._maintenance_due = min(self._maintenance_due, time.monotonic())

    def lacks(self, commit: Commit) -> bool:
        """Tell whether it has yet to take that commit. A view may be older than its last write."""
        sound, at = self.history.sound, key(commit)
        newer = not sound or commit.revision > sound[-1].commit.revision
        if at is None or commit.revision <= removed_up_to(self._policy, self.name):
            return False
        return newer and all(record.key != at for record in sound)

    def take(self, commit: Commit) -> Failure | None:
        """Pull and write a version, after any that is half written. Return why it could not."""
        try:
            if not self._verified:
                self._verify()
            if self._upload and key(self._upload.commit) != key(commit):
                self._write()
            self._upload = self._upload or self._pull(commit)
            self._write()
        except NotTheWriter:
            raise
        except RefitError as error:
            if isinstance(error, CopyDamaged | NoRoom):
                self._upload, self._maintenance_due = None, 0.0
            return self._fail(commit, error)
        return None

    # Reading

    @property
    def _copies(self) -> list[Copy | None]:
        return [self.copy, self._recalled]

    def _listed(self) -> list[Record]:
        return self.history.sound if self._verified else []

    def _add_to(self, state: StoreState) -> None:
        state.failures.extend(filter(None, [self.failure]))

    def _verify(self) -> None:
        """Load the newest revision that is sound, which checks all that it builds on."""
        while sound := self.history.sound:
            try:
                self.copy = self._load(sound[-1], self.copy)
                break
            except Damaged:
                if self.history.sound == sound:
                    raise
        self._verified = True

    def _serve_wanted(self, now: float) -> None:
        wanted, recalled = key(self.view.wanted), self._recalled and self._recalled.record
        if recalled and wanted == recalled.key:
            self._wanted_at = now
        elif self._recalled and now > self._wanted_at + LOADED_SECONDS:
            self._recalled = None
            self.report()
        loaded = [each.record.key for each in self._copies if each and each.record]
        if wanted is None or wanted in loaded or now < self._loads.at:
            return
        if record := next((each for each in self.history.sound if each.key == wanted), None):
            self._try(lambda: self._recall(record), self._loads)
            self.report()

    def _recall(self, record: Record) -> None:
        if record is self.history.newest and not self._upload:
            self.copy = self._load(record, self.copy)
            return
        base = self._recalled or (self.copy.clone(record.cut) if self.copy else None)
        self._recalled, self._wanted_at = self._load(record, base), time.monotonic()
        log.info("Read an older revision", extra={"revision": record.commit.revision})

    # Writing

    def _due(self, now: float) -> Commit | None:
        """Return the version to take now, if any."""
        if now < self._takes.at:
            return None
        if self._upload:
            return self._upload.commit
        # The oldest is the next to be overwritten, so a store that cannot keep up skips it.
        commit = self.view.oldest
        if self._takes.count:
            commit = self.view.awaited if self.lacks(self.view.awaited) else self.view.newest
        if (at := key(commit)) is None or not self.lacks(commit):
            return None
        if self.copy and self.copy.record and self.copy.record.key == at:
            return None  # Its files are damaged, and new whole copies will mend that.
        yielded, since = self.yielding = self.yielding or (at, now)
        patient = at == yielded == key(self.view.newest) and now < since + timeout_of(self._policy)
        return None if self.view.replicas_first and patient else commit

    def _pull(self, commit: Commit) -> writing.Upload:
        history, storage, mover = self.history, self.history.storage, self._store.mover
        mover.encrypt = not self._policy.no_encrypt
        transport = self._policy.transport or "auto"
        attempt = Attempt(commit, transport, storage.check, suspects=self._suspects)
        sources = Sources(self._holders, attempt)
        try:
            cut = self._cut_of(commit, sources)
            target, documents = sources.target(cut.tiling.numbers)
            self.copy = self.copy.recut(cut) if self.copy else Copy(storage, cut)
            pull(update := Update(self.copy, target.digests), mover, sources)
        except Abandoned:
            self.copy = None
            raise
        finally:
            self._suspects = frozenset(attempt.stats.failed)
        log.info("Pulled %d bytes", attempt.stats.nbytes, extra={"version": commit.version})
        number = history.next_number(self._store.writer.head.epoch)
        return writing.Upload(history, update, commit, documents, number)

    def _cut_of(self, commit: Commit, sources: Sources) -> Cut:
        if self.copy and self.copy.cut.manifest.document.id == commit.manifest:
            return self.copy.cut
        if known := self.history.cuts.get(commit.manifest):
            return known
        manifest = sources.manifest()
        tiling = plan(manifest.assembly, BoxTable.whole(manifest.assembly.catalog))
        return Cut(manifest, tiling, self.history.storage.stretch_bytes)

    def _write(self) -> None:
        assert self._upload is not None
        history, update = self.history, self._upload.update
        if history.objects.is_local:  # In a bucket, that would delay every version.
            self._store.writer.restore()
            history.audit()
            writing.mend(history)
        record = self._upload.run()
        kept = self._to_keep(history.kept | {record.number: record.commit.revision})
        self._store.writer.commit(self.name, kept)
        history.keep(kept)
        self.removed = False
        update.copy.advance(update, record)
        self.copy, self._upload, self._unfinished = update.copy, None, None
        self._takes, self.failure, self.yielding = Retries(), None, None
        self._changed_at = now = time.monotonic()
        urgent = writing.due_for_renewal(history, record)[1]
        self._maintenance_due = now if urgent else now + QUIET_SECONDS
        fields = {"version": record.commit.version, "revision": record.commit.revision}
        log.info("Stored, with %d bytes of changes", record.changes_bytes, extra=fields)
        self.report()
        self._store.readers.expect_news()
        # A store that always has a version waiting would never get to its maintenance.
        if history.objects.is_local or now >= self._pruned_at + GRACE_SECONDS / 10:
            self._try(self._delete_unneeded, self._maintenance_retries)

    def _fail(self, commit: Commit, error: RefitError) -> Failure:
        in_the_store = isinstance(error, BadStore) and not isinstance(error, CopyDamaged)
        failure = to_failure(error, True if isinstance(error, Away | CopyDamaged) else None)
        self._takes.fail(PULL_BACKOFF if failure.transient and not in_the_store else STORE_BACKOFF)
        if in_the_store or not failure.transient or self._takes.count >= QUIET_FAILURES:
            if not self.failure or self.failure.failure != failure:
                log.error("%s", failure.message)
            self.failure = StoreFailure(commit=commit, failure=failure)
        self.report()
        return failure

    # Dropping

    def _drop_removed(self) -> None:
        """Take the revisions of a removed set out of the head. `_maintain` deletes their files."""
        history, last = self.history, self.view.removed
        kept = {number: revision for number, revision in history.kept.items() if revision > last}
        if kept != history.kept or not kept:
            self._store.writer.commit(self.name, kept)
            history.keep(kept)
        self.copy = self._recalled = self._upload = self._unfinished = self.failure = None
        self._verified, self.removed = not kept, not kept
        self._takes, self._maintenance_due = Retries(), 0.0

    def _to_keep(self, kept: dict[int, int]) -> dict[int, int]:
        """Keep the last sound revisions, and those that a job is held at, be they sound or not."""
        history, policy, count = self.history, self._store.membership.policy, self._store.revisions
        # Without a policy, it cannot know which revision is pinned.
        if policy is None or self._store.membership.settling:
            return kept
        # A pin becomes the target only some time after this store has listed it.
        held = {pin_of(policy, self.name), target_of(policy, self.name)}
        spared = {number for number, revision in kept.items() if revision in held}
        spared |= {n for n, each in history.records.items() if each.key == key(self.view.target)}
        spared |= self._store.readers.pinned(history.folder)
        if is_held(policy, self.name) and not spared:
            spared |= kept.keys() - history.records.keys()  # One of those may be meant.
        lost = history.lost
        sound = [number for number in kept if number not in lost]
        oldest = sound[-count:][0]
        # A damaged one may come back from a backup. But a disk that damages all must not be filled.
        oldest_lost = max(oldest if len(sound) >= count else 0, list(kept)[-2 * count :][0])
        return {
            number: revision
            for number, revision in kept.items()
            if number in spared or number >= (oldest_lost if number in lost else oldest)
        }

    @property
    def _grace_seconds(self) -> float:
        return 0 if self.history.objects.is_local else GRACE_SECONDS

    def _maintain(self) -> None:
        """Renew a few whole copies, or else delete what is no longer needed."""
        history, copy = self.history, self.copy
        if copy and copy.record and copy.record is history.newest and not self._upload:
            due, urgent = writing.due_for_renewal(history, copy.record)
            if due:
                # A disk that damages all that it is given must not be kept busy.
                again = any(copy.record.whole(each).name in history.stamps for each in due)
                self._store.writer.restore()
                writing.renew(history, copy, due[: WORKERS if urgent else 1])
                self._maintenance_due = 0.0
                pause = STORE_BACKOFF.longest if again else 0
                self._maintenance_retries.at = time.monotonic() + pause
                return
        self._delete_unneeded()
        soonest = min(self._unneeded.values(), default=math.inf) + self._grace_seconds
        self._maintenance_due = max(soonest, time.monotonic() + QUIET_SECONDS)

    def _delete_unneeded(self) -> None:
        history, now = self.history, time.monotonic()
        if self._upload:  # It has files that no record names yet.
            return
        names, self._pruned_at = history.unneeded(), now
        # So has a writer that has taken over, though this one may not know of it.
        newer = (self._store.writer.head.epoch + 1) << EPOCH_SHIFT
        if any(parts and parts.number >= newer for parts in map(Numbered.parse, names)):
            return
        self._unneeded = {name: self._unneeded.get(name, now) for name in names}
        due = [name for name, since in self._unneeded.items() if now >= since + self._grace_seconds]
        if due and not self._store.readers.reading:
            with history.objects.pruning() as alone:
                if alone:
                    history.objects.delete(due)
                    history.forget(due)
                    self._unneeded = {
                        n: at for n, at in self._unneeded.items() if n in history.stamps
                    }
