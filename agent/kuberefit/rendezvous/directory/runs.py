"""Which trainer ranks belong together.

A run exists once all its ranks have registered, and its members never change. A rank that
registers later is part of the next run, so ranks of two runs are never combined.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import xxhash

from kuberefit.rendezvous.directory.session import Session
from kuberefit.v1.rendezvous_pb2 import PublisherState, Snapshot
from kuberefit.wire.protocol import require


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

    def add(self, member: Member) -> None:
        if member.state.rank in self.members:
            self.remove(self.members[member.state.rank])
        self.members[member.state.rank] = member
        self.held.update({snapshot.version for snapshot in member.state.snapshots})
        member.run = self

    def remove(self, member: Member) -> None:
        del self.members[member.state.rank]
        self.held -= Counter({snapshot.version for snapshot in member.state.snapshots})
        member.run = None

    def holds(self, version: int) -> bool:
        return self.held[version] == self.world_size

    def versions(self) -> list[int]:
        return sorted(filter(self.holds, self.held))


class Runs:
    """One weight set's runs, those that are still forming too."""

    def __init__(self) -> None:
        self.by_id: dict[str, Run] = {}
        self.members: dict[str, Member] = {}
        self._forming: dict[tuple[str, int], Run] = {}
        # The greatest id ever seen, also of runs that have gone.
        self._last_id = ""
        self._last_begun: Run | None = None

    @property
    def newest(self) -> Run | None:
        if self._last_begun in self._forming.values():
            return self._last_begun
        return self.by_id.get(self._last_id)

    @property
    def newest_id(self) -> str:
        """The run that version numbers refer to. Empty while that run is still forming."""
        newest = self.newest
        return newest.id if newest else self._last_id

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
            run.add(member)
        else:
            run = self._last_begun = self._forming.setdefault(shape, Run(*shape))
            # With no name to go by, or a rank that comes twice, those who left were another run.
            if not run.name or state.rank in run.members:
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
            everyone = {**forming.members, **run.members}
            if len(everyone) == run.world_size and run.id.endswith(_roll(everyone.values())):
                for rank in everyone.keys() - run.members.keys():
                    forming.remove(everyone[rank])
                    run.add(everyone[rank])
        if len(forming.members) == forming.world_size:
            stamp = max(time.time_ns() // 1_000_000, _stamp(self._last_id) + 1)
            forming.id = self._last_id = f"{stamp:011x}-{_roll(forming.members.values())}"
            self.by_id[forming.id] = forming
        if forming.id or not forming.members:
            del self._forming[shape]


def _roll(members: Iterable[Member]) -> str:
    return xxhash.xxh32_hexdigest(" ".join(sorted(m.state.instance for m in members)).encode())


def _stamp(run_id: str) -> int:
    try:
        return int(run_id.partition("-")[0], 16)
    except ValueError:
        return 0
