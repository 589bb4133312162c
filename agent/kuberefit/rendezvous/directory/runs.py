"""Groups trainer ranks into runs.

A run exists once all its ranks have registered, and its members never change. A rank that
registers later is part of the next run, so ranks of two runs are never combined.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import xxhash

from kuberefit.net.protocol import require
from kuberefit.rendezvous.directory.session import Session
from kuberefit.v1.rendezvous_pb2 import PublisherState, Refusal, Snapshot


@dataclass(eq=False)
class Member:
    """One trainer rank, and the session of the agent that reports it."""

    session: Session
    state: PublisherState
    run: Run | None = None

    def snapshot(self, version: int) -> Snapshot | None:
        return next((s for s in self.state.snapshots if s.version == version), None)


@dataclass(eq=False)
class Run:
    """One life of a trainer: the ranks that registered together."""

    name: str
    world_size: int
    # Empty while it is forming.
    id: str = ""
    members: dict[int, Member] = field(default_factory=dict)
    # How many ranks hold each version.
    held: Counter[int] = field(default_factory=Counter)
    # How many ranks have each version as their newest.
    fronts: Counter[int] = field(default_factory=Counter)
    # By rank.
    refusals: dict[int, Refusal] = field(default_factory=dict)
    # How many of its ranks' processes are still there.
    attached: int = 0
    # The sum of its members' hashes. An id ends with that of all the run's ranks.
    hash_sum: int = 0
    # The last version that some rank overwrote before another had published it.
    lost: int | None = None

    def add(self, member: Member) -> None:
        state = member.state
        if state.rank in self.members:
            self.remove(self.members[state.rank])
        self.members[state.rank], member.run = member, self
        if state.HasField("refusal"):
            self.refusals[state.rank] = state.refusal
        self._count(state, 1)
        if self.fronts.total() == self.world_size and not self.holds(slowest := min(self.fronts)):
            self.lost = max(slowest, self.lost or 0)

    def remove(self, member: Member) -> None:
        del self.members[member.state.rank]
        self.refusals.pop(member.state.rank, None)
        self._count(member.state, -1)
        member.run = None

    def _count(self, state: PublisherState, sign: int) -> None:
        versions = sorted({snapshot.version for snapshot in state.snapshots})
        self.held += Counter(dict.fromkeys(versions, sign))
        self.fronts += Counter(dict.fromkeys(versions[-1:], sign))
        self.attached += sign * (not state.detached)
        self.hash_sum += sign * xxhash.xxh32_intdigest(state.instance.encode())

    @property
    def aborted(self) -> bool:
        """Whether its processes have gone, and have left no whole version behind."""
        return not self.attached and not (self.id and self.versions())

    def holds(self, version: int) -> bool:
        return self.held[version] == self.world_size

    def versions(self) -> list[int]:
        return sorted(filter(self.holds, self.held))


class Runs:
    """One weight set's runs, those that are still forming too."""

    def __init__(self, calendar: Callable[[], float]) -> None:
        self._calendar = calendar
        self.by_id: dict[str, Run] = {}
        self.members: dict[str, Member] = {}
        self._forming: dict[tuple[str, int], Run] = {}
        # The greatest id ever seen, also of runs that have gone.
        self._last_id = ""
        self._last_begun: Run | None = None
        # The ranks whose agents fell silent, and so may be back: by run, their instances.
        self.silent: dict[str, set[str]] = {}

    def newest(self, committed: str) -> Run | None:
        """Find the run that version numbers refer to, unless it is `committed` and has gone.

        `committed` is the id of the last run that has committed a version.
        """
        begun = self._last_begun
        forming = [begun] if begun and begun in self._forming.values() else []
        later = sorted((id for id in self.by_id if id >= committed), reverse=True)
        runs = [*forming, *(self.by_id[id] for id in later)]
        going = (run for run in runs if not run.aborted or (committed and run.id == committed))
        return next(going, None if committed else next(iter(runs), None))

    def named(self, name: str) -> Run | None:
        """Find the last run of that name, or of that id if it has none."""
        forming = (run for run in self._forming.values() if run.name == name and run.attached)
        known = (self.by_id[id] for id in sorted(self.by_id, reverse=True))
        return next(forming, None) or next((r for r in known if (r.name or r.id) == name), None)

    def note(self, run_id: str) -> None:
        self._last_id = max(self._last_id, run_id)

    def update(self, session: Session, state: PublisherState) -> Run | None:
        member = self.members.get(state.instance)
        if member is None:
            member = self.members[state.instance] = Member(session, state)
            self._register(member)
            return member.run
        same = (state.rank, state.world_size) == (member.state.rank, member.state.world_size)
        require(same, "a trainer rank has changed its number")
        run = member.run
        if run:
            run.remove(member)
        member.session, member.state = session, state
        if run:
            run.add(member)
        return run

    def drop(self, session: Session, instance: str) -> None:
        member = self.members.get(instance)
        if member is None or member.session is not session:
            return
        del self.members[instance]
        if run := member.run:
            if session.silent and run.id:
                self.silent.setdefault(run.id, set()).add(instance)
            run.remove(member)
            if not run.members and run.id:
                del self.by_id[run.id]
            elif not run.members:
                del self._forming[run.name, run.world_size]

    def _register(self, member: Member) -> None:
        state = member.state
        shape = state.run, state.world_size
        if state.run_id:
            run = self.by_id.setdefault(state.run_id, Run(*shape, state.run_id))
            require(run.world_size == state.world_size, "a run has changed its size")
            self.note(run.id)
            self.silent.get(run.id, set()).discard(state.instance)
            run.add(member)
        else:
            run = self._last_begun = self._forming.setdefault(shape, Run(*shape))
            # With no name to go by, or a rank that comes twice, those who left were another run.
            if run.attached < len(run.members) and (not run.name or state.rank in run.members):
                for gone in [m for m in run.members.values() if m.state.detached]:
                    run.remove(gone)
            run.add(member)
        if shape in self._forming:
            self._complete(self._forming[shape])

    def _complete(self, forming: Run) -> None:
        # A rendezvous can die when it has told only some ranks their run's id. The id carries a
        # hash of all members, by which its successor recognises the others.
        shape = forming.name, forming.world_size
        for run in self.by_id.values():
            fits = len(forming.members) + len(run.members) == run.world_size
            if fits and run.id.endswith(_hex(forming.hash_sum + run.hash_sum)):
                for member in list(forming.members.values()):
                    forming.remove(member)
                    run.add(member)
        if len(forming.members) == forming.world_size:
            stamp = max(int(self._calendar() * 1000), _stamp(self._last_id) + 1)
            forming.id = self._last_id = f"{stamp:011x}-{_hex(forming.hash_sum)}"
            self.by_id[forming.id], self.silent = forming, {}
        if forming.id or not forming.members:
            del self._forming[shape]


def _hex(hash_sum: int) -> str:
    return f"{hash_sum % (1 << 32):08x}"


def _stamp(run_id: str) -> int:
    try:
        return int(run_id.partition("-")[0], 16)
    except ValueError:
        return 0
