"""Follows a store that another job writes, and offers its revisions to this job.

What a store lists becomes the job's target. So a follower lists a new revision only once it has
downloaded and checked it, and replicas never wait for one that it cannot bring. A job that is
pinned or suspended is shown all revisions, and nothing is downloaded until it asks for one.
"""

from __future__ import annotations

import logging
import math
import time
from contextlib import suppress

from kuberefit.agent.machines.pod import AgentSettings
from kuberefit.errors import RefitError
from kuberefit.net.documents import decode_edges, encode_edges
from kuberefit.net.protocol import DEFAULT_SET, Key, copy, is_held, key, timeout_of
from kuberefit.rendezvous.steering import by_set
from kuberefit.store import head
from kuberefit.store.history import REREAD_BACKOFF, History
from kuberefit.store.holder import Holder, RestOfStore, Retries
from kuberefit.store.objects import BadStore, Objects, Tagged
from kuberefit.store.readers import Reporter
from kuberefit.store.record import Record, folder_of
from kuberefit.store.service import TICK_SECONDS, Store
from kuberefit.store.storage import FORMAT
from kuberefit.tiles.layout import Edges
from kuberefit.v1 import documents_pb2
from kuberefit.v1.fleet_pb2 import REPLICA_STATE_FORMING, Fleet, Policy, Replica
from kuberefit.v1.rendezvous_pb2 import RemoveRequest, StoreState
from kuberefit.v1.store_pb2 import KeptRevisions, ReaderReport

log = logging.getLogger(__name__)

# The next revision waits so long for replicas that have yet to read this one.
REPLICAS_FIRST_SECONDS = 5.0
# Once a download has lasted this long, the writer is asked to delete no files.
LONG_READ_SECONDS = 5.0
# A replica that wants an older revision for this long is not just late in hearing of the new one.
LATE_SECONDS = 2.0


def _excuse_after(failing_since: float | None) -> str:
    lasts = failing_since is not None and time.monotonic() > failing_since + head.LEASE_SECONDS
    return "its job's store, which cannot read the newest revision" if lasts else ""


class Follower(Holder):
    """Follows one weight set. Its one copy moves to the newest revision, or to the one wanted."""

    def __init__(self, name: str, history: History, store: RestOfStore) -> None:
        super().__init__(name, history, store)
        # The number of the newest record that it has shown to the job.
        self._shown = 0
        self._wanted: tuple[Key | None, float] = None, 0.0
        # Since when it has been failing to load the newest revision.
        self._failing_since: float | None = None
        self._reading_since = math.inf
        self._pinned, self._rechecks = 0, Retries()
        # What the replicas here ask of the trainer, and the ids of the documents that say so.
        self.edges: documents_pb2.Edges | None = None
        self._edges_ids: list[str] = []

    @property
    def idle(self) -> bool:
        asked = self.view.HasField("wanted") or self._has_new_edges
        return not (asked or self._next() or self._is_behind)

    @property
    def excuse(self) -> str:
        """Why the writer's job is not to wait for the replicas here, if it is not."""
        if is_held(self._policy, self.name):
            return "its own job, which is pinned or suspended"
        return _excuse_after(self._failing_since)

    @property
    def pinned(self) -> int:
        """The number of the record that the job is held at, or 0."""
        membership = self._store.membership
        policy, at = membership.policy, key(self.view.target)
        # While the rendezvous is away or new, the job is still held where it was.
        if policy and is_held(policy, self.name):
            records = list(self.history.records.values())
            self._pinned = next((each.number for each in records if each.key == at), self._pinned)
        elif policy and not membership.settling:
            self._pinned = 0
        return self._pinned

    @property
    def reads_long(self) -> bool:
        """Whether a download has lasted so long that the writer should keep its files for it."""
        return time.monotonic() > self._reading_since + LONG_READ_SECONDS

    def note_news(self) -> None:
        """Note that the head has changed, so that a download which has failed may now succeed."""
        self._loads.at = 0

    def attend(self, now: float) -> None:
        if self._has_new_edges:
            self._fetch_edges()
        if is_held(self._policy, self.name) and (newest := self._next()):
            self._shown, self._failing_since = newest.number, None
            self.report()
        if now >= self._loads.at and (record := self._goal(now)):
            self._reading_since = now
            try:
                done = self._try(lambda: self._move_to(record), self._loads)
            finally:
                self._reading_since = math.inf
            if record.number >= self._shown:
                self._failing_since = None if done else self._failing_since or now
            self.report()
        self._catch_up(now)

    def audit(self) -> None:
        if not (faulty := self.history.faulty):
            self._rechecks = Retries()
        elif time.monotonic() >= self._rechecks.at:
            # It may have been the download that was damaged, and not the file.
            self._rechecks.fail(REREAD_BACKOFF)
            self.history.doubt(faulty)
        self.history.audit()
        self.history.touched.clear()
        self.history.forget(())
        if self.copy:
            self.copy.scrub()
        if (lost := self.history.lost) and max(lost) > self._shown:
            self._failing_since = self._failing_since or time.monotonic()

    @property
    def _has_new_edges(self) -> bool:
        return bool(self.view.edges) and self.view.edges != self._edges_ids

    def _fetch_edges(self) -> None:
        """Collect the replicas' edges, without which some of their tiles would install whole."""
        names = list(self.view.edges)
        with suppress(RefitError):  # The next view will name others, or the rendezvous return.
            documents = self.history.storage.cache.admit(self._store.client.fetch(names))
            edges = Edges.union(decode_edges(each.body.edges) for each in documents)
            edges.ranks_pull = False  # They pull from this store, and never from a trainer.
            self.edges, self._edges_ids = encode_edges(edges), names

    def _listed(self) -> list[Record]:
        # What it has loaded it can serve, also once the writer has dropped it.
        loaded = [self.copy.record] if self.copy and self.copy.record else []
        sound = (record for record in self.history.sound if record.number <= self._shown)
        return sorted(
            {each.number: each for each in (*sound, *loaded)}.values(), key=lambda each: each.number
        )

    def _add_to(self, state: StoreState) -> None:
        for commit in (*state.stored, *state.loaded):
            commit.followed = True

    def _next(self) -> Record | None:
        """Return the newest revision that the job has not been shown, and that may be readable."""
        history, held = self.history, self.copy.held.tolist() if self.copy else []
        for number in reversed(history.kept):
            if number <= self._shown:
                return None
            record = history.records.get(number)
            if record and record.has_digests and history.can_reach(record, held):
                return record
        return None

    def _goal(self, now: float) -> Record | None:
        view, loaded = self.view, self.copy.record if self.copy else None
        waited = now - self._changed_at
        if loaded and view.in_use and waited < timeout_of(self._policy):
            return None
        if newest := self._next():
            # A view that names another commit was made before the job heard of the loaded one.
            unread = loaded and (view.replicas_first or key(view.newest) != loaded.key)
            return None if unread and waited < REPLICAS_FIRST_SECONDS else newest
        wanted = key(view.wanted)
        if wanted != self._wanted[0]:
            self._wanted = wanted, now
        if wanted is None or (loaded and loaded.key == wanted):
            return None
        may_be_late = loaded and not is_held(self._policy, self.name) and wanted != key(view.newest)
        if may_be_late and now < self._wanted[1] + LATE_SECONDS:
            return None
        return next((record for record in self.history.sound if record.key == wanted), None)

    def _move_to(self, record: Record) -> None:
        loaded = self.copy.record if self.copy else None
        if loaded is None or loaded.number != record.parent:
            self.history.audit()  # Only a listing tells of the whole copies that have been renewed.
        self.copy = self._load(record, self.copy)
        self._shown = max(self._shown, record.number)
        log.info("Took it from the store", extra={"revision": record.commit.revision})


class FollowingStore(Store[Follower]):
    """Takes its job's versions from a store that another job writes. It needs no right to write."""

    def __init__(self, objects: Objects, settings: AgentSettings) -> None:
        super().__init__(objects, settings, None)
        self._found: Tagged | None = None
        self._followed: dict[str, KeptRevisions] = {}
        # The sets that the writer has removed.
        self._removed: set[str] = set()
        self._fleet = Fleet()
        self._reporter: Reporter | None = None
        # Since when it has been failing to read the head, or the records that the head names.
        self._blind_since: float | None = None

    def _look(self) -> None:
        try:
            self._read_head()
        except BadStore:
            self._blind_since = self._blind_since or time.monotonic()
            raise
        self._blind_since = None
        self._remove_from_the_job()

    def _remove_from_the_job(self) -> None:
        """Remove the sets that the writer has removed, but no set of the job's own of that name.

        A removal that is refused for now comes up again at the next look.
        """
        sets = self._fleet.weight_sets
        for name in self._removed.intersection(sets) if self._removed else ():
            if sets[name].latest.followed and not sets[name].trainers:
                with suppress(RefitError):
                    self.client.remove(RemoveRequest(weight_set=name))

    def _read_head(self) -> None:
        objects, storage = self.objects, self.storage
        if storage.format != FORMAT and not (storage.read_marker() and storage.format == FORMAT):
            has = "a store of release 0.2.0" if storage.format else "no store yet"
            raise BadStore(
                f"{objects.url} has {has}. Waiting for a job of this release to write there."
            )
        self._reporter = self._reporter or Reporter(objects, self._describe)
        found = objects.read_tagged(head.HEAD, head.MAX_HEAD_BYTES, self._found)
        if found is None or found != self._found:
            newest = head.parse_head(storage, found)
            self._removed = set(newest.removed)
            for name in self._removed & self.holders.keys():
                self._drop(name)
                self._followed.pop(folder_of(name), None)
            for folder, kept in sorted(newest.sets.items()):
                if kept != self._followed.get(folder):
                    self._follow(folder, kept)
            self._found = found

    def _follow(self, folder: str, kept: KeptRevisions) -> None:
        if (history := self._histories.get(folder)) is None:
            self._open(folder, kept)
        elif kept.revisions:
            history.keep(dict(zip(kept.numbers, kept.revisions, strict=False)))
        else:  # The writer has made this head from a listing.
            history.open(kept)
        self._followed[folder] = copy(kept)
        if holder := self._holder_of(self._histories[folder]):
            holder.note_news()
            self._wake(holder.name)

    def _keep_in_touch(self) -> float:
        with suppress(RefitError):
            for fleet in self.client.watch():
                self._fleet = fleet
                if self._reporter:
                    self._reporter.news.set()
        self._fleet = Fleet()
        return TICK_SECONDS

    def _describe(self) -> ReaderReport:
        policy, holders = self.membership.policy or Policy(), list(self.holders.values())
        report = ReaderReport(job=policy.job, reading=any(each.reads_long for each in holders))
        for each in holders:
            report.damaged.extend(list(each.history.damage)[:100])
            if each.edges:
                report.edges[each.name].CopyFrom(each.edges)
            if number := each.pinned:
                report.pinned[each.history.folder] = number
        blind, excuses = _excuse_after(self._blind_since), {h.name: h.excuse for h in holders}
        for name, fleet in (dict.fromkeys(excuses, Fleet()) | by_set(self._fleet)).items():
            excuse = excuses.get(name) or blind
            if name == DEFAULT_SET or fleet.latest.revision or excuse:
                report.sets.append(name)
            waits_for = "its engine to register for the weight set"
            expected = (
                Replica(name=each, state=REPLICA_STATE_FORMING, waiting_for=waits_for)
                for each in fleet.expected
            )
            whole = (each for each in fleet.replicas if each.state != REPLICA_STATE_FORMING)
            for replica in (*whole, *expected):
                report.replicas.append(replica)
                told = report.replicas[-1]
                told.weight_set, told.excused = name, excuse
                # These change all the time, and each change would be a write.
                for field in ("links", "pulled_bytes", "total_bytes"):
                    told.ClearField(field)
        return report

    def _make_holder(self, name: str, history: History) -> Follower:
        return Follower(name, history, self)

    def _closing_seconds(self) -> float:
        return 0

    def _finish(self) -> None:
        if self._reporter:
            self._reporter.close()
