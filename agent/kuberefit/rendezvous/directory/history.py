"""Remembers a weight set's last refits, each summed over the replicas that have installed it."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from kuberefit.net.protocol import copy, time_taken
from kuberefit.rendezvous.directory.order import Entry
from kuberefit.v1.fleet_pb2 import PastRefit, Refit

KEPT = 50


@dataclass
class _Row:
    number: int
    entry: Entry
    began: float
    total: PastRefit


class _Install(NamedTuple):
    entry: Entry
    row: int
    ended: float


class History:
    """A row is one commit's way through the fleet. Going back to a commit makes another row."""

    def __init__(self) -> None:
        self._rows: deque[_Row] = deque(maxlen=KEPT)
        # By replica: its last install, and the commit that it has last staged, with the moment.
        self._installs: dict[str, _Install] = {}
        self._staged: dict[str, tuple[Entry, float]] = {}

    def knows(self, replica: str, entry: Entry) -> bool:
        return replica in self._installs and self._installs[replica].entry is entry

    def note_staged(self, replica: str, entry: Entry, now: float) -> None:
        if replica not in self._staged or self._staged[replica][0] is not entry:
            self._staged[replica] = entry, now

    def note_install(self, replica: str, entry: Entry, refit: Refit, now: float) -> None:
        after = self._installs[replica].row if replica in self._installs else 0
        later = (row for row in reversed(self._rows) if row.number > after)
        if (row := next((each for each in later if each.entry is entry), None)) is None:
            row = _Row(self._rows[-1].number + 1 if self._rows else 1, entry, now, PastRefit())
            self._rows.append(row)
        self._installs[replica] = _Install(entry, row.number, now)
        total, (seconds, stage) = row.total, time_taken(refit)
        total.replicas += 1
        total.wire_bytes += refit.wire_bytes
        total.patched_bytes += refit.patched_bytes
        total.rewritten_bytes += refit.rewritten_bytes
        total.pause_seconds = max(total.pause_seconds, refit.pause_seconds)
        if seconds >= total.seconds:
            total.seconds, total.slowest, total.slowest_stage = seconds, replica, stage

    def forget(self, replica: str) -> None:
        self._installs.pop(replica, None)
        self._staged.pop(replica, None)

    def moments(self, replica: str, entry: Entry) -> tuple[float | None, float | None]:
        """Return when a replica had staged that commit and when it served it, where known."""
        staged, at = self._staged.get(replica, (None, None))
        served = self._installs[replica].ended if self.knows(replica, entry) else None
        return at if staged is entry else None, served

    def refits(self, now: float) -> list[PastRefit]:
        """List them, oldest first."""
        refits = []
        for row in self._rows:
            refits.append(refit := copy(row.total))
            refit.commit.CopyFrom(row.entry.commit)
            refit.age_seconds = now - row.began
            if row.entry.changed_share is not None:
                refit.changed_share = row.entry.changed_share
                refit.publish_seconds = row.entry.publish_seconds or 0
        return refits
