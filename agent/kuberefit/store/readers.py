"""How those who read a store tell its writer of themselves, where they may write.

Each has one small file, which it rewrites when it has news and every few seconds otherwise. The
writer believes a report for as long as it keeps changing. A report can make the writer's job wait,
and keep files from being deleted. It tells the trainer how to cut its tiles, as any replica does.
"""

from __future__ import annotations

import logging
import math
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from kuberefit.net.protocol import DEFAULT_SET, MAX_NAME_LENGTH, copy
from kuberefit.net.timing import Backoff
from kuberefit.store import head
from kuberefit.store.files import PARTIAL
from kuberefit.store.objects import BadStore, Damaged, Objects, Stamp
from kuberefit.v1.documents_pb2 import Edges
from kuberefit.v1.fleet_pb2 import (
    REPLICA_STATE_FORMING,
    REPLICA_STATE_WAITING,
    Replica,
    ReplicaState,
)
from kuberefit.v1.store_pb2 import ReaderReport

log = logging.getLogger(__name__)

READERS = "readers"
MAX_READERS, MAX_REPORT_BYTES = 256, 8 << 20
# The file of a reader that has gone stays so long, and with it the revisions that it has pinned.
GONE_SECONDS = 3600.0
# The writer looks this often for news: just after a commit, and otherwise.
SOON_SECONDS, LATER_SECONDS = 0.1, 1.0
_WRITE_BACKOFF = Backoff(1.0, 60.0)


class Reporter:
    """Keeps a reader's file up to date on a thread of its own. `make` gives what it should say."""

    def __init__(self, objects: Objects, make: Callable[[], ReaderReport]) -> None:
        self._objects, self._make = objects, make
        self._name, self._serial = f"{READERS}/{secrets.token_hex(8)}", 0
        self.news, self._stopped = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="kuberefit-report", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Say that the reader has gone. Its pins stay, since it may only be restarting."""
        self._stopped.set()
        self.news.set()
        self._thread.join(head.BEAT_SECONDS)

    def _run(self) -> None:
        written, due, failures = None, 0.0, 0
        while not self._stopped.is_set():
            self.news.clear()
            report, now = self._make(), time.monotonic()
            if now >= due or (report != written and not failures):
                try:
                    self._write(report)
                    written, due, failures = report, now + head.BEAT_SECONDS, 0
                except BadStore as error:
                    if not failures:
                        log.info("The writer will not hear of this reader. %s", error)
                    failures += 1
                    due = now + _WRITE_BACKOFF.delay(failures)
            self.news.wait(LATER_SECONDS)
        with suppress(BadStore):
            if written and written.pinned:
                self._write(ReaderReport(pinned=written.pinned))
            elif written:
                self._objects.delete([self._name])

    def _write(self, report: ReaderReport) -> None:
        self._serial += 1
        (report := copy(report)).serial = self._serial
        self._objects.write_message(self._name, report)


@dataclass
class _Heard:
    stamp: Stamp
    report: ReaderReport
    at: float


class Readers:
    """Collects the reports for the writer. One thread calls `look`, and any may ask."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._heard: dict[str, _Heard] = {}
        self._fresh: list[ReaderReport] = []
        self._checked: set[str] = set()
        self._soon_until, self._committed = -math.inf, threading.Event()

    def has_news(self) -> bool:
        """Go by the reports that have been read and have not expired. Tell whether they are new."""
        before, since = self._fresh, time.monotonic() - head.LEASE_SECONDS
        self._fresh = [each.report for each in self._heard.values() if each.at > since]
        return self._fresh != before

    def expect_news(self) -> None:
        self._soon_until = time.monotonic() + head.LEASE_SECONDS
        self._committed.set()

    def wait(self, late: bool) -> None:
        """Wait until the next look is due. With `late`, some remote replica is behind."""
        soon = late and time.monotonic() < self._soon_until
        self._committed.wait(SOON_SECONDS if soon else LATER_SECONDS)
        self._committed.clear()

    @property
    def reading(self) -> bool:
        return any(report.reading for report in self._fresh)

    def pinned(self, folder: str) -> set[int]:
        return {each.report.pinned.get(folder, 0) for each in self._heard.values()} - {0}

    def new_damage(self, folder: str) -> list[str]:
        """List the files there that readers call damaged, each once for as long as they do."""
        named = {name for report in self._fresh for name in report.damaged}
        new = {name for name in named - self._checked if name.rpartition("/")[0] == folder}
        self._checked = self._checked & named | new
        return sorted(new)

    def replicas(self, weight_set: str) -> list[Replica]:
        """List a set's replicas in all the following jobs, each under its job's name."""
        found: list[Replica] = []
        jobs: Counter[str] = Counter()
        for report in self._fresh:
            job = report.job[:MAX_NAME_LENGTH] or "follower"
            jobs[job] += bool(report.replicas)
            job += f"-{jobs[job]}" if jobs[job] > 1 else ""
            own = [copy(each) for each in report.replicas if each.weight_set == weight_set]
            hosts = (each for each in report.replicas if each.weight_set == DEFAULT_SET)
            if weight_set not in report.sets and any(not each.excused for each in hosts):
                waits_for = "its job to hear of the weight set"
                own = [Replica(name="*", state=REPLICA_STATE_FORMING, waiting_for=waits_for)]
            for replica in own:
                replica.name, replica.weight_set = f"{job}/{replica.name}", weight_set
                if replica.state not in ReplicaState.values():  # It runs a later release.
                    replica.state = REPLICA_STATE_WAITING
            found += own
        return found

    def edges(self, weight_set: str) -> list[Edges]:
        return [each.edges[weight_set] for each in self._fresh if weight_set in each.edges]

    def look(self) -> None:
        listed = self._objects.files_in(READERS)
        heard, now, gone = {}, time.monotonic(), []
        for name, stamp in sorted(listed.items())[:MAX_READERS]:
            known = self._heard.get(name)
            if known is None or known.stamp != stamp:
                known = _Heard(stamp, known.report if known else ReaderReport(), now)
                with suppress(Damaged):
                    if not name.endswith(PARTIAL) and (
                        found := self._objects.read_tagged(name, MAX_REPORT_BYTES)
                    ):
                        known.report = self._objects.unsealed(name, found.data, ReaderReport)
                        known.report.ClearField("serial")
            heard[name] = known
            if now > known.at + (GONE_SECONDS if known.report.pinned else 4 * head.LEASE_SECONDS):
                gone.append(name)
        self._heard = heard
        if gone:
            self._objects.delete(gone)
