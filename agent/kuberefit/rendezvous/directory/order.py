"""Puts a weight set's commits in order, with no clock.

The commits of a run stay together, in the order of their versions, and revisions grow from the
first to the last. What a rendezvous commits itself goes last. The rest comes back from agents and
stores in any order, and perhaps from another life of the job that gave out the same revisions.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum, auto

from kuberefit.net.documents import Document
from kuberefit.net.protocol import Key
from kuberefit.v1.fleet_pb2 import Commit


class Source(IntEnum):
    """How the rendezvous knows of a commit, from the weakest word to the strongest."""

    # A store or a replica has it, which says nothing about what the job has committed since.
    FOUND = auto()
    # An earlier rendezvous has told an agent of it.
    TOLD = auto()
    MADE = auto()


@dataclass(eq=False)
class Entry:
    """A commit. There is one object for each, so they are compared by identity."""

    commit: Commit
    source: Source
    # None for a commit of an earlier rendezvous, until a holder brings it.
    manifest: Document | None = None
    # Likewise, until its trainers are back. Readers then get this one from any holder.
    digests: Document | None = None
    # What the trainer's ranks have said of it, if this rendezvous has made it.
    changed_share: float | None = None
    publish_seconds: float | None = None

    @property
    def key(self) -> Key:
        return self.commit.run_id, self.commit.version

    @property
    def revision(self) -> int:
        return self.commit.revision


def _by_run(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """Group commits by run, in the order in which the runs first occur."""
    runs: dict[str, list[Entry]] = {}
    for entry in entries:
        runs.setdefault(entry.commit.run_id, []).append(entry)
    return {run: sorted(each, key=lambda entry: entry.key) for run, each in runs.items()}


def arrange(entries: Iterable[Entry], news: Iterable[Entry], source: Source) -> list[Entry]:
    """Order the commits. `news` are those of them that are new, or have a greater revision now.

    New runs must come first in `entries`. A run moves only towards the end, past those that its
    newest commit follows.
    """
    runs = _by_run(entries)
    order = list(runs)
    claims = {entry.commit.run_id: entry.revision for entry in sorted(news, key=_revision)}
    for run, revision in sorted(claims.items(), key=lambda claim: claim[1]):
        later = range(len(order) - 1, order.index(run), -1)
        place = next((n for n in later if _follows(revision, source, runs[order[n]])), None)
        if place is not None:
            order.remove(run)
            order.insert(place, run)
    return [entry for run in order for entry in runs[run]]


def renumber(entries: Iterable[Entry], last: int = 0) -> dict[int, Entry]:
    """Raise revisions until they grow from `last`. Return those moved, by their old numbers."""
    moved = {}
    for entry in entries:
        if entry.revision <= last:
            moved[entry.revision] = entry
            entry.commit.revision = last + 1
        last = entry.revision
    return moved


def _revision(entry: Entry) -> int:
    return entry.revision


def _follows(revision: int, source: Source, run: list[Entry]) -> bool:
    """Tell whether a commit that comes back with that revision is later than a run."""
    inherited = [entry for entry in run if entry.source is not Source.MADE]
    # A run that has committed here gives way only to one that had replaced it before a restart.
    if len(inherited) < len(run) and (source is Source.FOUND or not inherited):
        return False
    return (revision, source) > max((entry.revision, entry.source) for entry in inherited)
