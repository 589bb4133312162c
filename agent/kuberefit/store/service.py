"""The process of `kuberefit store`: one more holder, which the rendezvous tells what to do."""

from __future__ import annotations

import errno
import logging
import math
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from kuberefit.agent.machines.pod import AgentSettings
from kuberefit.errors import RefitError, TransferFailed
from kuberefit.net.address import facing
from kuberefit.net.documents import Document, encode_boxes
from kuberefit.net.mover import Mover
from kuberefit.net.protocol import (
    MAX_NAME_LENGTH,
    MAX_STORED_REVISIONS,
    Key,
    key,
    loaded_tiles,
    pin_of,
    replica_tiles,
    some,
    timeout_of,
    to_failure,
)
from kuberefit.net.sources import Attempt
from kuberefit.net.staging import Staging
from kuberefit.net.timing import Backoff
from kuberefit.rendezvous import location
from kuberefit.rendezvous.client import RendezvousClient, RendezvousSession
from kuberefit.store.chains import TakenVersion
from kuberefit.store.files import BadStore, Damaged, Folder
from kuberefit.store.history import History
from kuberefit.store.record import Cut
from kuberefit.tiles.arena import PatchPlaces
from kuberefit.tiles.boxes import BoxTable
from kuberefit.tiles.patch_log import Step
from kuberefit.tiles.tileset import TileSet
from kuberefit.v1.fleet_pb2 import Commit, Failure
from kuberefit.v1.rendezvous_pb2 import AgentState, Hello, StoreFailure, StoreView, View
from kuberefit.v1.sidecar_pb2 import Needs

log = logging.getLogger(__name__)


TICK_SECONDS = 0.1
# A failed pull is tried again ever more slowly. A failed write may have cost a whole model's I/O.
PULL_BACKOFF, WRITE_BACKOFF = Backoff(0.1, 2.0), Backoff(0.1, 30.0)
# Holders come and go, so a pull's failure is reported only when it is this many in a row.
QUIET_FAILURES = 5
# A revision that was read from the disk stays in memory for this long after its last reader.
LOADED_SECONDS = 60.0
# How long it may go on with the version in hand once it has been told to stop.
CLOSE_SECONDS = 20.0


class _Recalled(NamedTuple):
    """A revision in memory, with the documents that readers ask for."""

    commit: Commit
    tiles: TileSet
    documents: list[Document]


@dataclass
class _Kept:
    """One weight set in the store."""

    name: str
    history: History
    staging: Staging
    # What the staging is planned for, and what all its tiles hold while they hold one version.
    cut: Cut | None = None
    staged: Commit | None = None
    # The revision that was read from the disk for a replica, and when it was last wanted.
    recalled: _Recalled | None = None
    wanted_at: float = 0
    # The version that it lets the replicas pull first, and since when. It does so for only one
    # between two that it stores, or replicas that are always busy would starve it.
    yielding: tuple[Key, float] | None = None
    # Of the attempts since it last stored a version.
    failures: int = 0
    failure: StoreFailure | None = None
    suspects: frozenset[str] = field(default_factory=frozenset)
    retry_at: float = -math.inf

    @property
    def loaded(self) -> list[tuple[Commit, TileSet]]:
        taken = [(self.staged, self.staging.tiles)] if self.staged and self.staging.tiles else []
        return [*taken, *([self.recalled[:2]] if self.recalled else [])]


class Store:
    """Pulls, writes and loads on one thread, a task at a time. Readers need no help from it."""

    def __init__(self, folder: Folder, revisions: int, settings: AgentSettings) -> None:
        self._folder, self._revisions, self.address = folder, revisions, settings.address
        agent, host = secrets.token_hex(6), facing(settings.address)
        self._mover = Mover(agent, interface=settings.interface, host=host, folder=None)
        self._client = RendezvousClient(lambda: self.address, agent)
        hello = Hello(agent=agent, pod=settings.pod, contact=self._mover.contact)
        hello.location.CopyFrom(location.encode(settings.location))
        self._session = RendezvousSession(self._client, hello, self._see, lambda cause: None)
        self._histories: dict[str, History] = {}
        self._sets: dict[str, _Kept] = {}
        self._view, self._told = View(), AgentState()
        self._news, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="kuberefit-store", daemon=True)
        self._thread.start()

    @property
    def running(self) -> bool:
        session = self._session.thread
        joined = session.ident is None or session.is_alive()
        return self._thread.is_alive() and joined and self._mover.listening

    def close(self) -> None:
        self._closing.set()
        self._thread.join(CLOSE_SECONDS)

    def _see(self, view: View) -> None:
        self._view = view
        self._mover.encrypt = not view.policy.no_encrypt
        self._news.set()

    def _run(self) -> None:
        try:
            for path in self._folder.of_every_set():
                self._histories[path.name] = history = History(path, self._mover.cache)
                self._check(history)
                if history.last:
                    self._kept(history.last.weight_set)
            self._report()
            self._session.thread.start()
            while not self._closing.is_set():
                self._news.clear()
                for name, view in self._view.store.items():
                    self._attend(self._kept(name), view, time.monotonic())
                self._news.wait(TICK_SECONDS)
            self._session.close()
            self._mover.close()
        except Exception:
            log.exception("The store has crashed")

    def _kept(self, name: str) -> _Kept:
        if name not in self._sets:
            path = self._folder.of_set(name)
            history = self._histories.get(path.name) or History(path, self._mover.cache)
            self._histories[path.name] = history
            staging = Staging(self._mover, self._client, replica_tiles(name, "taken"))
            self._sets[name] = _Kept(name, history, staging)
        return self._sets[name]

    def _attend(self, kept: _Kept, view: StoreView, now: float) -> None:
        wanted = key(view.wanted)
        if kept.recalled and wanted == key(kept.recalled.commit):
            kept.wanted_at = now
        elif kept.recalled and now > kept.wanted_at + LOADED_SECONDS:
            kept.recalled = None
            self._report()
        if wanted and wanted not in (key(commit) for commit, _ in kept.loaded):
            self._try(self._recall, kept, view.wanted)
        if commit := self._due(kept, view, now):
            self._try(self._take, kept, commit)

    def _due(self, kept: _Kept, view: StoreView, now: float) -> Commit | None:
        """Return the version to take now, if any. The view may be older than its last write."""
        # The oldest is the next to be overwritten, so a store that cannot keep up skips it.
        commit = view.newest if kept.failures else view.oldest
        if (at := key(commit)) is None or now < kept.retry_at:
            return None
        if (sound := kept.history.sound) and at <= sound[-1].key:
            return None  # It is stored already.
        yielded, since = kept.yielding = kept.yielding or (at, now)
        patient = at == yielded == key(view.newest) and now < since + timeout_of(self._view.policy)
        return None if view.replicas_first and patient else commit

    def _try(self, task: Callable[[_Kept, Commit], None], kept: _Kept, commit: Commit) -> None:
        try:
            task(kept, commit)
        except Damaged:
            self._check(kept.history)
        except OSError as error:
            cause = f"Cannot write to {self._folder.path}: {error.strerror}."
            self._fail(kept, commit, to_failure(BadStore(cause)))
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                with suppress(OSError, Damaged):
                    self._prune(kept, thoroughly=True)
        except RefitError as error:
            self._fail(kept, commit, to_failure(error))
        self._report()

    def _take(self, kept: _Kept, commit: Commit) -> None:
        attempt = Attempt(commit, self._transport, self._go_on, suspects=kept.suspects)
        try:
            version = self._pull(kept, attempt)
        finally:
            kept.suspects = frozenset(attempt.stats.failed)
        kept.history.add(version)
        kept.failures, kept.failure, kept.yielding = 0, None, None
        fields = {"version": commit.version, "revision": commit.revision}
        log.info("Stored, after pulling %d bytes", attempt.stats.nbytes, extra=fields)
        self._report()
        self._prune(kept)

    def _pull(self, kept: _Kept, attempt: Attempt) -> TakenVersion:
        """Stage the version as a replica would that needs everything."""
        commit, staging, before, kept.staged = attempt.commit, kept.staging, kept.staged, None
        self._report()  # Its staging is about to be overwritten.
        if kept.cut is None or kept.cut.manifest.document.id != commit.manifest:
            kept.cut, manifest = None, staging.open(attempt)
            everything = Needs(boxes=encode_boxes(BoxTable.whole(manifest.assembly.catalog)))
            staging.plan(attempt, [everything], patches_only=False)
            assert staging.tiles is not None
            kept.cut = Cut(manifest, staging.tiles.tiling)
        tiles = staging.fetch(attempt)
        # No install checks these bytes, and some have lain in memory since the first version.
        staging.repair(attempt, tiles.tiling.numbers)
        assert staging.arena is not None
        kept.staged, cut = commit, kept.history.cuts.get(commit.manifest, kept.cut)
        patches = _patches_since_stored(kept.history, before, commit, tiles.log.steps[-1])
        return TakenVersion(
            commit, cut, staging.arena, tiles.target.digests, staging.documents, patches
        )

    def _prune(self, kept: _Kept, thoroughly: bool = False) -> None:
        view = self._view
        with self._folder.pruning() as alone:
            # Without a policy, it cannot know which revision is pinned.
            if alone and view.HasField("policy") and not view.settling:
                target = key(view.store.get(kept.name, StoreView()).target)
                # A pin becomes the target only some time after this store has listed it.
                pin = pin_of(view.policy, kept.name)
                pinned = (each.key for each in kept.history.sound if each.commit.revision == pin)
                kept.history.prune(self._revisions, {target, *pinned}, thoroughly)

    def _recall(self, kept: _Kept, commit: Commit) -> None:
        record = next((each for each in kept.history.sound if each.key == key(commit)), None)
        if record is None:
            return
        kept.recalled = None
        self._report()
        self._mover.serve(self._transport)
        documents = self._mover.cache.admit(record.message.documents)
        kept.recalled = _Recalled(record.commit, kept.history.load(record), documents)
        kept.wanted_at = time.monotonic()
        log.info("Read from the disk", extra={"revision": commit.revision})

    @property
    def _transport(self) -> str:
        return self._view.policy.transport or "auto"

    def _go_on(self) -> None:
        if self._closing.is_set():
            raise TransferFailed("The store is stopping.")

    def _check(self, history: History) -> None:
        history.check()
        if damage := _describe_damage(history):
            log.error("%s", damage)

    def _fail(self, kept: _Kept, commit: Commit, failure: Failure) -> None:
        kept.failures += 1
        backoff = PULL_BACKOFF if failure.transient else WRITE_BACKOFF
        kept.retry_at = time.monotonic() + backoff.delay(kept.failures)
        lasting = not failure.transient or kept.failures >= QUIET_FAILURES
        if lasting:
            if not kept.failure or kept.failure.failure != failure:
                log.error("%s", failure.message)
            kept.failure = StoreFailure(commit=commit, failure=failure)

    def _report(self) -> None:
        """Serve what is in memory, and tell the rendezvous how things stand."""
        state = AgentState()
        damage = map(_describe_damage, self._histories.values())
        state.store.damage = next(filter(None, damage), "")[:MAX_NAME_LENGTH]
        state.store.SetInParent()
        for kept in self._sets.values():
            loaded = kept.loaded
            self._mover.expose(loaded_tiles(kept.name), [store for _, store in loaded])
            state.store.loaded.extend(commit for commit, _ in loaded)
            sound = kept.history.sound
            # While an export keeps it from pruning, it may have more than it may list.
            del sound[1:-MAX_STORED_REVISIONS]
            state.store.stored.extend(record.commit for record in sound)
            state.store.failures.extend(filter(None, [kept.failure]))
            if kept.history.last:
                state.store.last_revisions[kept.name] = kept.history.last.revision
        if state != self._told:
            self._told = state
            self._session.tell(state, self._mover.cache.named_by(state))


def _patches_since_stored(
    history: History, before: Commit | None, commit: Commit, step: Step
) -> PatchPlaces | None:
    """Return the pulled patches if they fit the disk, which they were not checked against."""
    if before is None or not history.sound or history.sound[-1].key != key(before):
        return None
    same_tiles = (before.manifest, before.run_id) == (commit.manifest, commit.run_id)
    return step.patches if same_tiles and step.since == before.version else None


def _describe_damage(history: History) -> str:
    if not (lost := history.lost):
        return ""
    revisions = [record.commit.revision for record in filter(None, map(history.record, lost))]
    cost = f"Revision {some(revisions)}" if revisions else "What it held"
    return f"{lost[min(lost)]} {cost} will not be served."
