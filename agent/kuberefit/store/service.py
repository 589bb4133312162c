"""The process of `kuberefit store`: one more holder, which the rendezvous tells what to do.

One thread does all work on weights, a task at a time. Another stays in touch with the store's other
side, so that a long upload neither lets the writer's lease lapse nor hides a follower's replicas.
"""

from __future__ import annotations

import logging
import math
import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar

from kuberefit.agent.machines.pod import AgentSettings
from kuberefit.errors import RefitError, TransferFailed
from kuberefit.net.address import facing
from kuberefit.net.mover import Mover
from kuberefit.net.protocol import DEFAULT_NAME, DEFAULT_SET, timeout_of
from kuberefit.rendezvous import location
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.rendezvous.steering import by_set
from kuberefit.store import head
from kuberefit.store.head import NotTheWriter, Writer
from kuberefit.store.history import History
from kuberefit.store.holder import Holder, Retries, describe_damage
from kuberefit.store.keeper import PULL_BACKOFF, QUIET_FAILURES, Keeper
from kuberefit.store.membership import Membership
from kuberefit.store.objects import BadStore, Objects
from kuberefit.store.readers import Readers
from kuberefit.store.record import SETS, folder_of
from kuberefit.store.storage import Storage
from kuberefit.v1.fleet_pb2 import Commit, Policy
from kuberefit.v1.rendezvous_pb2 import Hello, StoreState
from kuberefit.v1.store_pb2 import KeptRevisions

log = logging.getLogger(__name__)

H = TypeVar("H", bound=Holder)

TICK_SECONDS = 0.1
JOIN_SECONDS = 1.0
# This often, it looks whether others have touched the files of a folder, or of a bucket. It takes
# the sets in turn, and stops after the one with which it has seen this many files.
AUDIT_SECONDS, BUCKET_AUDIT_SECONDS, AUDIT_FILES = 1.0, 10.0, 250
# At most this share of the time goes to those looks.
AUDIT_SHARE = 0.05


class Store(ABC, Generic[H]):
    """Joins the job, and attends to a holder for each weight set. Readers need no help from it."""

    def __init__(
        self,
        objects: Objects,
        settings: AgentSettings,
        readers: Readers | None,
    ) -> None:
        self.objects, self.address = objects, settings.address
        agent, host = secrets.token_hex(6), facing(settings.address)
        self.mover = Mover(agent, interface=settings.interface, host=host, folder=None)
        self.client = RendezvousClient(lambda: self.address, agent)
        hello = Hello(agent=agent, pod=settings.pod, contact=self.mover.contact)
        hello.location.CopyFrom(location.encode(settings.location))
        self._news, self._stopped = threading.Event(), threading.Event()
        session = self.client, hello, self.mover.cache
        self.membership = Membership(objects, session, self._news.set, readers)
        self.storage = Storage(objects, self.mover.cache, self._check_stop, self.membership.show)
        # By their folders. The one that is next to be audited comes first in `_audits`.
        self._histories: dict[str, History] = {}
        self._audits: deque[History] = deque()
        self.holders: dict[str, H] = {}
        # A follower may miss a removal, so a later set of that name repeats no record's number.
        self._last_dropped_number = 0
        # The names of those that have something to do, now or later, and of those that have news.
        self._busy: dict[str, None] = {}
        self._fresh: dict[str, None] = {}
        self._looks = Retries()
        # When it has to have stopped.
        self._deadline = math.inf
        # Once it has stopped: why it had to, or which of the newest versions it lacks.
        self.missed = ""
        self._thread = threading.Thread(target=self._run, name="kuberefit-store", daemon=True)
        self._side = threading.Thread(target=self._beside, name="kuberefit-store-side", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def running(self) -> bool:
        threads = self._thread, self._side, self.membership.session.thread
        return (
            all(each.ident is None or each.is_alive() for each in threads) and self.mover.listening
        )

    @property
    def stopped(self) -> bool:
        return not self._thread.is_alive()

    def close(self, interrupted: Callable[[], bool] = lambda: False) -> None:
        """Finish what has to be finished, within the job's timeout, and stop."""
        self._deadline = min(self._deadline, time.monotonic() + self._closing_seconds())
        self._news.set()
        limit = time.monotonic() + timeout_of(self.membership.policy or Policy())
        while self._thread.is_alive():
            if interrupted() or time.monotonic() > limit:
                self._deadline, self.missed = -math.inf, "It was stopped before it had finished."
                return
            self._thread.join(TICK_SECONDS)

    @abstractmethod
    def _look(self) -> None:
        """Find out what is in the store. Raises BadStore for as long as that fails."""

    @abstractmethod
    def _keep_in_touch(self) -> float:
        """Do the second thread's work once, and return the seconds until the next time."""

    @abstractmethod
    def _make_holder(self, name: str, history: History) -> H: ...

    @abstractmethod
    def _closing_seconds(self) -> float: ...

    @abstractmethod
    def _finish(self) -> None: ...

    @property
    def _ready(self) -> bool:
        return self.membership.admitted

    def _check_stop(self) -> None:
        if time.monotonic() > self._deadline:
            raise TransferFailed("The store is stopping.")

    def _run(self) -> None:
        try:
            self._look_if_due()
            self.membership.join()
            self._side.start()
            with suppress(TransferFailed):  # Only `_check_stop` lets one come this far.
                self._serve()
            self._finish()
        except NotTheWriter as error:
            self.missed = str(error)
        except Exception:
            log.exception("The store has crashed")
            self.missed = "It has crashed."
        finally:
            self._stopped.set()
            self.membership.session.close()
            self.storage.close()
            self.mover.close()

    def _serve(self) -> None:
        tick_at = audit_at = 0.0
        while self._deadline == math.inf:
            self._news.clear()
            if ticks := (now := time.monotonic()) >= tick_at:
                tick_at = now + TICK_SECONDS
            if ticks or not self._ready:
                self._look_if_due()
            self._work(every=ticks)
            if now >= audit_at and self._ready:
                began = time.monotonic()
                self._audit()
                usual = AUDIT_SECONDS if self.objects.is_local else BUCKET_AUDIT_SECONDS
                audit_at = time.monotonic() + max(
                    usual, min(time.monotonic() - began, 3) / AUDIT_SHARE
                )
            self._news.wait(max(tick_at - time.monotonic(), 0))

    def _look_if_due(self) -> None:
        if time.monotonic() >= self._looks.at:
            with self._noting_outage("look"):
                try:
                    self._look()
                except BadStore:
                    self._looks.fail(PULL_BACKOFF)
                    raise
                self._looks.count = 0

    def _beside(self) -> None:
        pause = 0.0
        while not self._stopped.wait(pause):
            pause = 1.0
            with suppress(NotTheWriter), self._noting_outage("side"):
                pause = self._keep_in_touch()

    @contextmanager
    def _noting_outage(self, where: str) -> Iterator[None]:
        try:
            yield
        except NotTheWriter:
            raise
        except BadStore as error:
            self.membership.note_outage(where, str(error))
        else:
            self.membership.note_outage(where, "")

    def _work(self, every: bool) -> None:
        """Attend to the sets that have news, or to `every` one that has something to do."""
        if not self._ready:
            return
        # An adapter may have been trained on the base that comes with it, so the base goes first.
        for name in sorted(self._read_views() | (self._busy if every else {}), key=bool):
            # A task may take minutes, in which the policy and the targets can change.
            self._read_views()
            if self._deadline < math.inf or not self._ready:
                return
            self._fresh.pop(name, None)
            self.holders[name].attend(time.monotonic())
            if self.holders[name].gone:
                self._drop(name)
            elif self.holders[name].idle:
                self._busy.pop(name, None)

    def _read_views(self) -> dict[str, None]:
        """Give the holders their new views, and return those that have yet to act on theirs."""
        for name, view in self.membership.collect_views().items():
            if name in self.holders or view.HasField("oldest") or view.removed:
                self._holder(name).view = view
                self._wake(name)
        return self._fresh

    def _wake(self, name: str) -> None:
        self._fresh[name] = self._busy[name] = None

    def _audit(self) -> None:
        seen = 0
        for _ in range(len(self._audits)):
            history = self._audits[0]
            self._audits.rotate(-1)
            holder = self._holder_of(history)
            with self._noting_outage(f"audit of {history.folder}"):
                (holder or history).audit()
            self._report(history)
            # A bucket's listing takes as long for one file as for many.
            seen += len(history.stamps) + (1 if self.objects.is_local else AUDIT_FILES // 10)
            if seen >= AUDIT_FILES:
                return

    def _open(self, folder: str, kept: KeptRevisions) -> None:
        history = History(self.storage, folder)
        history.open(kept)
        self._add(history)
        self._report(history)

    def _add(self, history: History) -> History:
        self._histories[history.folder] = history
        self._audits.append(history)
        return history

    def _drop(self, name: str) -> None:
        """Forget a set that has been removed."""
        (holder := self.holders.pop(name)).close()
        history = self._histories.pop(holder.history.folder)
        self._audits.remove(history)
        self._busy.pop(name, None)
        self._fresh.pop(name, None)
        self._last_dropped_number = max(self._last_dropped_number, history.last_number)

    def _report(self, history: History) -> None:
        if holder := self._holder_of(history):
            holder.report()
            self._busy[holder.name] = None
        else:
            known = history.folder == folder_of(DEFAULT_SET) and bool(history.kept)
            state = StoreState(last_revisions={DEFAULT_SET: max(history.kept.values(), default=0)})
            self.membership.tell(
                DEFAULT_SET if known else None, state, history.folder, describe_damage(history)
            )

    def _holder(self, name: str) -> H:
        if name not in self.holders:
            folder = folder_of(name)
            history = self._histories.get(folder) or self._add(
                History(self.storage, folder, self._last_dropped_number)
            )
            self.holders[name] = self._make_holder(name, history)
        return self.holders[name]

    def _holder_of(self, history: History) -> H | None:
        """Find or make a history's holder. Return None if nothing says which set it is of."""
        name = history.weight_set
        if name is None:
            return next((h for h in self.holders.values() if h.history is history), None)
        return self._holder(name)


class WritingStore(Store[Keeper]):
    """Keeps the job's versions. A folder must have been locked for it."""

    def __init__(self, objects: Objects, revisions: int, settings: AgentSettings) -> None:
        self.revisions, self.readers = revisions, Readers(objects)
        super().__init__(objects, settings, self.readers)
        self.writer = Writer(self.storage)
        self._owner_read = self._claimed = self._opened = False
        # The job for which it has last made sure whose store this is.
        self._settled_for: str | None = None

    @property
    def _ready(self) -> bool:
        return self._opened and self.membership.admitted

    def _look(self) -> None:
        membership, policy = self.membership, self.membership.policy
        if self._claimed and not self.writer.head.writer:
            raise self.writer.refusal()
        if (policy is None and self._owner_read) or (
            policy and self._ready and policy.job == self._settled_for
        ):
            return
        self.storage.read_marker()
        membership.set_owner(head.read_owner(self.storage))
        self._owner_read = True
        if policy is None:
            return
        if not membership.admitted:
            self._looks.at = time.monotonic() + (0 if self.objects.is_local else AUDIT_SECONDS)
            return
        if not self._claimed:
            self.writer.claim(self._pause)
            self._claimed = True
        self.writer.adopt(policy.job)
        membership.set_owner(policy.job)
        self._settled_for = policy.job
        for folder, kept in sorted(self.writer.head.sets.items()):
            if folder not in self._histories:
                self._open(folder, kept)
        self._open_removed()
        self._opened = True
        membership.note_opened()

    def _open_removed(self) -> None:
        """Take up the removed sets whose files an earlier writer had yet to delete."""
        removed = {folder_of(name): name for name in self.writer.head.removed}
        for each in self.objects.folders_in(SETS) if removed else ():
            if (folder := f"{SETS}/{each}") in removed and folder not in self._histories:
                self._open(folder, KeptRevisions())
                self._holder(removed[folder]).removed = True
                self._wake(removed[folder])

    def _drop(self, name: str) -> None:
        super()._drop(name)
        self.objects.delete_folder(folder_of(name))

    def _pause(self, seconds: float) -> None:
        self._check_stop()
        time.sleep(seconds)

    def _keep_in_touch(self) -> float:
        if not self._claimed:
            return TICK_SECONDS
        try:
            self.writer.beat()
            self.readers.look()
        finally:
            if self.readers.has_news():
                self.membership.tell_remote()
        self.readers.wait(self.membership.has_late_replicas)
        return 0

    def _make_holder(self, name: str, history: History) -> Keeper:
        return Keeper(name, history, self)

    def _closing_seconds(self) -> float:
        return timeout_of(self.membership.policy or Policy())

    def _finish(self) -> None:
        # A store that is stopped just as it joins gets the time to hear of the job.
        deadline = time.monotonic() + JOIN_SECONDS
        while not self._ready and time.monotonic() < deadline:
            time.sleep(TICK_SECONDS)
            with suppress(TransferFailed):
                self._look_if_due()
        if self._ready:
            self._take_the_newest()
        self._claimed = False
        self.writer.release()

    def _take_the_newest(self) -> None:
        """Store each set's newest commit. The last view may be stale, so it asks afresh."""
        lacking: dict[str, str] = {}
        for attempt in range(1, QUIET_FAILURES + 1):
            due = self._newest_commits()
            if attempt > 1:
                due = [commit for commit in due if commit.weight_set in lacking]
            again = False
            for commit in due:
                keeper, name = self._holder(commit.weight_set), commit.weight_set
                lacking.pop(name, None)
                if keeper.lacks(commit) and (failure := keeper.take(commit)):
                    again |= failure.transient
                    lacking[name] = (
                        f"It lacks version {commit.version} of the weight set "
                        f"{name or DEFAULT_NAME}. {failure.message}"
                    )
            if not again or time.monotonic() > self._deadline:
                break
            time.sleep(PULL_BACKOFF.delay(attempt))
        self.missed = next(iter(lacking.values()), self.missed)

    def _newest_commits(self) -> list[Commit]:
        """Return each set's newest commit that somebody holds, or that it has pulled already."""
        pulled = {name: each.pulled for name, each in self.holders.items() if each.pulled}
        try:
            fleets = by_set(self.client.fleet())
            found = {name: each.retained[-1] for name, each in fleets.items() if each.retained}
        except RefitError:
            found = {name: self.holders[name].view.newest for name in self._busy}
        both = [*pulled.values(), *found.values()]
        return list(
            {each.weight_set: each for each in sorted(both, key=lambda c: c.revision)}.values()
        )
