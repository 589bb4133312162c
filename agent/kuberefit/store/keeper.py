"""Keeps one weight set in a store: it pulls and writes versions, and reads them for replicas."""

from __future__ import annotations

import errno
import logging
import math
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from kuberefit.errors import RefitError
from kuberefit.net.documents import Document, encode_boxes
from kuberefit.net.mover import Mover
from kuberefit.net.protocol import (
    MAX_STORED_REVISIONS,
    Key,
    is_held,
    key,
    loaded_tiles,
    pin_of,
    replica_tiles,
    target_of,
    timeout_of,
    to_failure,
)
from kuberefit.net.sources import Attempt
from kuberefit.net.staging import Staging
from kuberefit.net.timing import Backoff
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.store.chains import TakenVersion
from kuberefit.store.files import BadStore, Damaged, OwnedFolder, Unreadable
from kuberefit.store.history import History
from kuberefit.store.membership import Membership
from kuberefit.store.record import Cut
from kuberefit.tiles.boxes import BoxTable
from kuberefit.tiles.tileset import TileSet
from kuberefit.v1.fleet_pb2 import Commit, Failure, Policy
from kuberefit.v1.rendezvous_pb2 import StoreFailure, StoreState, StoreView
from kuberefit.v1.sidecar_pb2 import Needs

log = logging.getLogger(__name__)

# A failed pull is tried again ever more slowly. A failure of the disk may have cost a whole
# model's I/O.
PULL_BACKOFF, DISK_BACKOFF = Backoff(0.1, 2.0), Backoff(0.1, 30.0)
# Holders come and go, so a pull's failure is reported only when it is this many in a row.
QUIET_FAILURES = 5
# A revision that was read from the disk stays in memory for this long after its last reader.
LOADED_SECONDS = 60.0


class RestOfStore(Protocol):
    """The rest of the store, as the keeper of one set sees it."""

    folder: OwnedFolder
    revisions: int
    mover: Mover
    client: RendezvousClient
    membership: Membership

    def go_on(self) -> None:
        """Raise if the pull in hand is to stop."""

    def report(self, history: History, keeper: Keeper | None) -> None: ...


class _Recalled(NamedTuple):
    """A revision in memory, with the documents that readers ask for."""

    commit: Commit
    tiles: TileSet
    documents: list[Document]


class _Retries:
    """Counts failures in a row, and says when to try again."""

    def __init__(self) -> None:
        self.count, self.at = 0, -math.inf

    def fail(self, backoff: Backoff) -> None:
        self.count += 1
        self.at = time.monotonic() + backoff.delay(self.count)


class Keeper:
    """Does what the rendezvous's `view` of one set asks. Only the store's thread calls it."""

    def __init__(self, name: str, history: History, store: RestOfStore) -> None:
        self.name, self.history, self._store = name, history, store
        self.view = StoreView()
        self.staging = Staging(store.mover, store.client, replica_tiles(name, "taken"))
        # What the staging is planned for, and what all its tiles hold while they hold one version.
        self._cut: Cut | None = None
        self._staged: Commit | None = None
        # The revision that was read from the disk for a replica, and when it was last wanted.
        self._recalled: _Recalled | None = None
        self._wanted_at = 0.0
        # The version that it lets the replicas pull first, and since when. It does so for only one
        # between two that it stores, or replicas that are always busy would starve it.
        self.yielding: tuple[Key, float] | None = None
        self._takes, self._recalls = _Retries(), _Retries()
        # Counts the versions that it has had to write again, since one stayed sound.
        self._rewrites, self._written = _Retries(), ("", 0)
        self._suspects: frozenset[str] = frozenset()
        self.failure: StoreFailure | None = None
        # Why it could not read a revision, or drop the old ones, when it last tried.
        self._unread = self._unpruned = ""

    @property
    def idle(self) -> bool:
        return not (self._recalled or self.view.HasField("oldest") or self.view.HasField("wanted"))

    @property
    def problem(self) -> str:
        return self._unread or self._unpruned

    def attend(self, now: float) -> None:
        wanted = key(self.view.wanted)
        if self._recalled and wanted == key(self._recalled.commit):
            self._wanted_at = now
        elif self._recalled and now > self._wanted_at + LOADED_SECONDS:
            self._recalled = None
            self._report()
        loaded = [key(commit) for commit, _ in self._loaded]
        if wanted and wanted not in loaded and now >= self._recalls.at:
            self._recall(wanted)
        elif not wanted and self._unread:
            self._unread = ""
            self._report()
        if commit := self._due(now):
            self.take(commit)

    def lacks(self, commit: Commit) -> bool:
        """Tell whether it has yet to take that commit. A view may be older than its last write."""
        sound, at = self.history.sound, key(commit)
        newer = not sound or commit.revision > sound[-1].commit.revision
        return at is not None and newer and all(record.key != at for record in sound)

    def take(self, commit: Commit) -> Failure | None:
        """Pull and write a version, and drop the old ones. Return why it could not, if so."""
        attempt = Attempt(commit, self._transport, self._store.go_on, suspects=self._suspects)
        try:
            version = self._pull(attempt)
            self._store.membership.restore_folder()
            self.history.add(version)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._prune(thoroughly=True)
            return self._fail(commit, BadStore(self._cannot_write(error)))
        except RefitError as error:
            return self._fail(commit, error)
        finally:
            self._suspects = frozenset(attempt.stats.failed)
        self._takes, self.failure, self.yielding = _Retries(), None, None
        if self._written == (commit.run_id, commit.version):
            self._rewrites.fail(DISK_BACKOFF)
        else:
            self._rewrites, self._written = _Retries(), (commit.run_id, commit.version)
        fields = {"version": commit.version, "revision": commit.revision}
        log.info("Stored, after pulling %d bytes", attempt.stats.nbytes, extra=fields)
        self._report()
        self._unpruned = self._prune()
        self._report()
        return None

    def state(self) -> StoreState:
        """Serve what is in memory, and say how things stand."""
        loaded, sound = self._loaded, self.history.sound
        self._store.mover.expose(loaded_tiles(self.name), [tiles for _, tiles in loaded])
        # While an export keeps it from pruning, it may have more than it may list.
        del sound[1:-MAX_STORED_REVISIONS]
        return StoreState(
            stored=[record.commit for record in sound],
            loaded=[commit for commit, _ in loaded],
            failures=filter(None, [self.failure]),
            last_revisions={self.name: last.revision} if (last := self.history.last) else {},
        )

    @property
    def _loaded(self) -> list[tuple[Commit, TileSet]]:
        tiles = self.staging.tiles
        taken = [(self._staged, tiles)] if self._staged and tiles else []
        return [*taken, *([self._recalled[:2]] if self._recalled else [])]

    @property
    def _policy(self) -> Policy:
        return self._store.membership.policy or Policy()

    @property
    def _transport(self) -> str:
        return self._policy.transport or "auto"

    def _report(self) -> None:
        self._store.report(self.history, self)

    def _due(self, now: float) -> Commit | None:
        """Return the version to take now, if any."""
        # The oldest is the next to be overwritten, so a store that cannot keep up skips it.
        commit = self.view.newest if self._takes.count else self.view.oldest
        at = key(commit)
        if at is None or now < max(self._takes.at, self._rewrites.at) or not self.lacks(commit):
            return None
        yielded, since = self.yielding = self.yielding or (at, now)
        patient = at == yielded == key(self.view.newest) and now < since + timeout_of(self._policy)
        return None if self.view.replicas_first and patient else commit

    def _pull(self, attempt: Attempt) -> TakenVersion:
        """Stage the version as a replica would that needs everything."""
        commit, staging, before, self._staged = attempt.commit, self.staging, self._staged, None
        self._report()  # Its staging is about to be overwritten.
        self._store.mover.encrypt = not self._policy.no_encrypt
        if self._cut is None or self._cut.manifest.document.id != commit.manifest:
            self._cut, manifest = None, staging.open(attempt)
            everything = Needs(boxes=encode_boxes(BoxTable.whole(manifest.assembly.catalog)))
            staging.plan(attempt, [everything], patches_only=False)
            assert staging.tiles is not None
            self._cut = Cut(manifest, staging.tiles.tiling)
        tiles = staging.fetch(attempt)
        # No install checks these bytes, and some have lain in memory since the first version.
        staging.repair(attempt, tiles.tiling.numbers)
        assert staging.arena is not None
        self._staged, cut = commit, self.history.cuts.get(commit.manifest, self._cut)
        version = TakenVersion(commit, cut, staging.arena, tiles.target.digests, staging.documents)
        step = tiles.log.steps[-1]
        if (
            before
            and before.manifest == commit.manifest
            and key(before) == (commit.run_id, step.since)
        ):
            return version._replace(patches=step.patches, since=key(before))
        return version

    def _fail(self, commit: Commit, error: RefitError) -> Failure:
        failure = to_failure(error)
        self._takes.fail(PULL_BACKOFF if failure.transient else DISK_BACKOFF)
        if not failure.transient or self._takes.count >= QUIET_FAILURES:
            if not self.failure or self.failure.failure != failure:
                log.error("%s", failure.message)
            self.failure = StoreFailure(commit=commit, failure=failure)
        self._report()
        return failure

    def _prune(self, thoroughly: bool = False) -> str:
        """Drop the old revisions. Return why it could not, if so."""
        policy = self._store.membership.policy
        # Without a policy, it cannot know which revision is pinned.
        if policy is None or self._store.membership.settling:
            return ""
        # A pin becomes the target only some time after this store has listed it.
        numbers = {pin_of(policy, self.name) or 0, target_of(policy, self.name)} - {0}
        meant = [each for each in self.history.records if each.commit.revision in numbers]
        unfound = is_held(policy, self.name) and numbers != {e.commit.revision for e in meant}
        spared = {key(self.view.target), *(each.key for each in meant)}

        def prune() -> None:
            with self._store.folder.pruning() as alone:
                if alone:
                    self.history.prune(self._store.revisions, spared, thoroughly, unfound)

        return self._on_disk(prune)

    def _recall(self, at: Key) -> None:
        record = next((each for each in self.history.sound if each.key == at), None)
        if record is None:
            return
        self._recalled = None
        self._report()

        def recall() -> None:
            self._store.mover.serve(self._transport)
            documents = self._store.mover.cache.admit(record.documents)
            self._recalled = _Recalled(record.commit, self.history.load(record), documents)
            self._recalls, self._wanted_at = _Retries(), time.monotonic()
            log.info("Read from the disk", extra={"revision": record.commit.revision})

        self._recalls.fail(DISK_BACKOFF)
        self._unread = self._on_disk(recall)
        self._report()

    def _on_disk(self, task: Callable[[], None]) -> str:
        """Run a task on what is stored. Return why it failed, unless the history will say that."""
        try:
            task()
        except Unreadable as error:
            return str(error)
        except Damaged:
            self.history.check()
        except OSError as error:
            return self._cannot_write(error)
        except RefitError as error:
            return str(error)
        return ""

    def _cannot_write(self, error: OSError) -> str:
        return f"Cannot write to {self._store.folder.path}: {error.strerror}."
