"""The process of `kuberefit store`: one more holder, which the rendezvous tells what to do."""

from __future__ import annotations

import logging
import math
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from kuberefit.agent.machines.pod import AgentSettings
from kuberefit.errors import RefitError, TransferFailed
from kuberefit.net.address import facing
from kuberefit.net.mover import Mover
from kuberefit.net.protocol import DEFAULT_NAME, some, timeout_of
from kuberefit.rendezvous import location
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.rendezvous.steering import by_set
from kuberefit.store.files import OwnedFolder
from kuberefit.store.history import History
from kuberefit.store.keeper import PULL_BACKOFF, QUIET_FAILURES, Keeper
from kuberefit.store.membership import Membership
from kuberefit.v1.fleet_pb2 import Commit, Policy
from kuberefit.v1.rendezvous_pb2 import Hello, StoreState

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
JOIN_SECONDS = 1.0
# This often, it looks whether others have touched its files. It takes the sets in turn, and stops
# after the one with which it has seen this many files.
AUDIT_SECONDS, AUDIT_FILES = 1.0, 250


class Store:
    """Pulls, writes and loads on one thread, a task at a time. Readers need no help from it."""

    def __init__(self, folder: OwnedFolder, revisions: int, settings: AgentSettings) -> None:
        self.folder, self.revisions, self.address = folder, revisions, settings.address
        agent, host = secrets.token_hex(6), facing(settings.address)
        self.mover = Mover(agent, interface=settings.interface, host=host, folder=None)
        self.client = RendezvousClient(lambda: self.address, agent)
        hello = Hello(agent=agent, pod=settings.pod, contact=self.mover.contact)
        hello.location.CopyFrom(location.encode(settings.location))
        self._news = threading.Event()
        self.membership = Membership(folder, self.client, hello, self.mover.cache, self._news.set)
        self._histories: dict[Path, History] = {}
        # The history that is next to be audited comes first.
        self._audits: deque[History] = deque()
        self._keepers: dict[str, Keeper] = {}
        # The names of those that have something to do, now or later, and of those that have news.
        self._busy: dict[str, None] = {}
        self._fresh: dict[str, None] = {}
        # What is wrong in each folder in which something is.
        self._problems: dict[Path, str] = {}
        # When it has to have stopped.
        self._deadline = math.inf
        # Once it has stopped: which of the newest versions it lacks, and why.
        self.missed = ""
        self._thread = threading.Thread(target=self._run, name="kuberefit-store", daemon=True)
        self._thread.start()

    @property
    def running(self) -> bool:
        session = self.membership.session.thread
        joined = session.ident is None or session.is_alive()
        return self._thread.is_alive() and joined and self.mover.listening

    def close(self, interrupted: Callable[[], bool] = lambda: False) -> None:
        """Store the newest version of each set, within the job's timeout, and stop."""
        seconds = timeout_of(self.membership.policy or Policy())
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        self._news.set()
        while self._thread.is_alive():
            if interrupted() or time.monotonic() > self._deadline:
                self._deadline, self.missed = -math.inf, "It was stopped before it had finished."
                return
            self._thread.join(TICK_SECONDS)

    def go_on(self) -> None:
        if time.monotonic() > self._deadline:
            raise TransferFailed("The store is stopping.")

    def report(self, history: History, keeper: Keeper | None, error: str = "") -> None:
        problem = _describe_damage(history) or (keeper.problem if keeper else "") or error
        self._note_problem(history.folder, problem)
        name, state = (keeper.name, keeper.state()) if keeper else (None, StoreState())
        self.membership.tell(name, state, next(iter(self._problems.values()), ""))

    def _note_problem(self, folder: Path, problem: str) -> None:
        if not problem:
            self._problems.pop(folder, None)
        elif problem != self._problems.get(folder):
            self._problems[folder] = problem
            log.error("%s", problem)

    def _run(self) -> None:
        try:
            for path in self.folder.of_every_set():
                history = self._history(path)
                self.report(history, self._keeper_of(history))
            self.membership.join()
            tick_at = audit_at = 0.0
            while self._deadline == math.inf:
                self._news.clear()
                if ticks := (now := time.monotonic()) >= tick_at:
                    tick_at = now + TICK_SECONDS
                self._work(every=ticks)
                if now >= audit_at and self.membership.admitted:
                    self._audit()
                    audit_at = time.monotonic() + AUDIT_SECONDS
                self._news.wait(TICK_SECONDS)
            if self._await_admission():
                self._take_the_newest()
            self.membership.session.close()
            self.mover.close()
        except Exception:
            log.exception("The store has crashed")
            self.missed = "It has crashed."

    def _work(self, every: bool) -> None:
        """Attend to the sets that have news, or to `every` one that has something to do."""
        self._settle_owner()
        if not self.membership.admitted:
            return
        for name in self._read_views() | (self._busy if every else {}):
            # A task may take minutes, in which the policy and the targets can change.
            self._read_views()
            if self._deadline < math.inf or not self.membership.admitted:
                return
            self._fresh.pop(name, None)
            self._keepers[name].attend(time.monotonic())
            if self._keepers[name].idle:
                self._busy.pop(name, None)

    def _read_views(self) -> dict[str, None]:
        """Give the keepers their new views, and return those that have yet to act on theirs."""
        for name, view in self.membership.collect_views().items():
            if name in self._keepers or view.HasField("oldest"):
                self._keeper(name).view = view
                self._fresh[name] = self._busy[name] = None
        return self._fresh

    def _settle_owner(self) -> None:
        try:
            self.membership.settle_owner()
        except (OSError, RefitError) as error:
            self._note_problem(self.folder.path, f"Cannot name the folder's job: {error}")
        else:
            self._note_problem(self.folder.path, "")

    def _audit(self) -> None:
        seen = 0
        for _ in range(len(self._audits)):
            history, problem = self._audits[0], ""
            self._audits.rotate(-1)
            try:
                history.audit()
            except (OSError, RefitError) as error:
                problem = f"Cannot check the files in {history.folder}: {error}"
            self.report(history, self._keeper_of(history), problem)
            if (seen := seen + history.file_count + 1) >= AUDIT_FILES:
                return

    def _await_admission(self) -> bool:
        """Give a store that is stopped just as it joins the time to hear of the job."""
        deadline = time.monotonic() + JOIN_SECONDS
        while not self.membership.admitted and time.monotonic() < deadline:
            time.sleep(TICK_SECONDS)
        return self.membership.admitted

    def _take_the_newest(self) -> None:
        """Ask afresh, since the last view may be older than the trainer's last step."""
        lacking: dict[str, str] = {}
        for attempt in range(1, QUIET_FAILURES + 1):
            due = self._newest_commits()
            if attempt > 1:
                due = [commit for commit in due if commit.weight_set in lacking]
            again = False
            for commit in due:
                keeper, name = self._keeper(commit.weight_set), commit.weight_set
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
        """Return each set's newest commit that somebody holds."""
        try:
            fleets = by_set(self.client.fleet()).values()
        except RefitError:
            return [self._keepers[name].view.newest for name in self._busy]
        return [fleet.retained[-1] for fleet in fleets if fleet.retained]

    def _history(self, path: Path) -> History:
        if path not in self._histories:
            history = self._histories[path] = History(path, self.mover.cache)
            history.check()
            self._audits.append(history)
        return self._histories[path]

    def _keeper(self, name: str) -> Keeper:
        if name not in self._keepers:
            self._keepers[name] = Keeper(name, self._history(self.folder.of_set(name)), self)
        return self._keepers[name]

    def _keeper_of(self, history: History) -> Keeper | None:
        """Return None if no record says which set's history that is."""
        name = history.last.weight_set if history.last else None
        if name is not None and self.folder.of_set(name) == history.folder:
            return self._keeper(name)
        return None


def _describe_damage(history: History) -> str:
    if not (lost := history.lost):
        return ""
    revisions = [record.commit.revision for record in filter(None, map(history.record, lost))]
    cost = f"Revision {some(revisions)}" if revisions else "What it held"
    return f"{lost[min(lost)]} {cost} will not be served."
