"""Groups trainer ranks into runs.

A run exists once all its ranks have registered, and its members never change. A rank that
registers later is part of the next run, so ranks of two runs are never combined.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

from kuberefit.net.protocol import Key
from kuberefit.rendezvous.directory.session import Session
from kuberefit.rendezvous.parts import publisher_part
from kuberefit.v1.fleet_pb2 import Failure
from kuberefit.v1.rendezvous_pb2 import PublisherState, Refusal, Snapshot


@dataclass(eq=False)
class Member:
    """One trainer rank, and the session of the agent that reports it."""

    session: Session
    state: PublisherState
    run: Run | None = None

    def snapshot(self, version: int) -> Snapshot | None:
        return next((s for s in self.state.snapshots if s.version == version), None)

    def wake(self) -> None:
        self.session.wake(publisher_part(self.state.instance))


class Terms(NamedTuple):
    """What ranks must have in common to form a run."""

    name: str
    launch: str
    world_size: int

    @property
    def has_token(self) -> bool:
        """Whether they tell one launch of that name from another."""
        return bool(self.launch.partition("/")[0])


@dataclass(eq=False)
class Run:
    """One life of a trainer: the ranks that registered together."""

    terms: Terms
    # Empty while it is forming.
    id: str = ""
    # An earlier rendezvous gave it that id, or its ranks have all been away.
    returned: bool = False
    members: dict[int, Member] = field(default_factory=dict)
    # How many ranks hold each version.
    held: Counter[int] = field(default_factory=Counter)
    # How many ranks have each version as their newest.
    fronts: Counter[int] = field(default_factory=Counter)
    # By rank.
    refusals: dict[int, Refusal] = field(default_factory=dict)
    # How many of its ranks' processes are still there.
    attached: int = 0
    # The sum of its members' hashes. That of all its ranks is its id.
    hash_sum: int = 0
    # The last version that some rank overwrote before another had published it.
    lost: int | None = None
    # Since when it has waited to hear whether another trainer is alive.
    contested_since: float | None = None
    # Why it commits nothing more.
    dismissal: Failure | None = None

    @property
    def name(self) -> str:
        return self.terms.name

    @property
    def label(self) -> str:
        return self.name or self.id

    @property
    def world_size(self) -> int:
        return self.terms.world_size

    @property
    def asked(self) -> PublisherState:
        """The state of one of its ranks, for the options that they all share."""
        return next(iter(self.members.values())).state

    @property
    def first_id(self) -> str:
        """The id of its trainer's first run, which is this one unless it sends tensors uncast."""
        return next(iter(self.asked.earlier_runs), self.id)

    @property
    def contested(self) -> bool:
        return self.contested_since is not None

    @property
    def live(self) -> bool:
        """Whether it is a trainer that can commit another version. A push is none."""
        return self.attached == self.world_size and not (self.dismissal or self.asked.trial)

    @property
    def terminating(self) -> bool:
        """Whether it is about to lose a rank, whose pod is being deleted."""
        return any(member.session.terminating for member in self.members.values())

    @property
    def aborted(self) -> bool:
        """Whether its processes have gone, and have left no whole version behind."""
        return not self.attached and not (self.id and self.versions())

    def continues(self, other: Run) -> bool:
        """Tell whether it is that run, or another of the same trainer."""
        return other.first_id == self.first_id or other.id in self.asked.earlier_runs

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

    def holds(self, version: int) -> bool:
        return self.held[version] == self.world_size

    def versions(self) -> list[int]:
        return sorted(filter(self.holds, self.held))

    def wake(self) -> None:
        for member in self.members.values():
            member.wake()

    def _count(self, state: PublisherState, sign: int) -> None:
        versions = sorted({snapshot.version for snapshot in state.snapshots})
        self.held += Counter(dict.fromkeys(versions, sign))
        self.fronts += Counter(dict.fromkeys(versions[-1:], sign))
        self.attached += sign * (not state.detached)
        self.hash_sum += sign * xxhash.xxh64_intdigest(state.instance.encode())


class Runs:
    """One weight set's runs, those that are still forming too."""

    def __init__(self) -> None:
        # In the order in which they were formed, or came back.
        self.by_id: dict[str, Run] = {}
        self.members: dict[str, Member] = {}
        # In the order in which each last gained a rank.
        self.forming: dict[Terms, Run] = {}
        # The ranks whose agents fell silent, and so may be back: by run, their instances.
        self.silent: dict[str, set[str]] = {}

    def update(self, session: Session, state: PublisherState) -> None:
        member = self.members.get(state.instance)
        if member is None:
            self._register(Member(session, state))
            return
        if (state.rank, state.world_size) != (member.state.rank, member.state.world_size):
            self.drop(member.session, state.instance)
            self._register(Member(session, state))
            return
        run = member.run
        if run:
            run.remove(member)
        member.session, member.state = session, state
        if run:
            run.add(member)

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
                self._stop_forming(run)

    def mention(self, at: Key) -> bool:
        """Tell whether some rank still offers or refuses that version."""
        if (run := self.by_id.get(at[0])) is None:
            return False
        return at[1] in run.held or any(each.version == at[1] for each in run.refusals.values())

    def dismiss(self, run: Run, why: Failure) -> None:
        run.dismissal, run.contested_since = why, None
        self._stop_forming(run)
        run.wake()

    def _stop_forming(self, run: Run) -> None:
        if self.forming.get(run.terms) is run:
            del self.forming[run.terms]

    def _register(self, member: Member) -> None:
        state = member.state
        terms = Terms(state.run, state.launch, state.world_size)
        self.members[state.instance] = member
        if state.run_id:
            run = self.by_id.get(state.run_id) or Run(terms, state.run_id, returned=True)
            if run.world_size != state.world_size:
                return  # It cannot be of the run that it names, and is left in none.
            self.by_id[run.id] = run
            self.silent.get(run.id, set()).discard(state.instance)
        else:
            run = self.forming[terms] = self.forming.pop(terms, Run(terms))
            # With no token to go by, those who have left may have been of an earlier one.
            if run.attached < len(run.members) and not terms.has_token:
                for gone in [m for m in run.members.values() if m.state.detached]:
                    run.remove(gone)
        run.add(member)
        if terms in self.forming:
            self._complete(self.forming[terms])

    def _complete(self, forming: Run) -> None:
        # A rendezvous can die when it has told only some ranks their run's id. The id is a hash of
        # all members, by which its successor recognises the others.
        for run in self.by_id.values():
            if run.id == _hex(forming.hash_sum + run.hash_sum):
                for member in list(forming.members.values()):
                    forming.remove(member)
                    run.add(member)
                    member.wake()
        # One that has left and comes back from its sidecar may be of an earlier launch too.
        certain = forming.terms.has_token or forming.attached == forming.world_size
        if len(forming.members) == forming.world_size and (certain or forming.world_size == 1):
            forming.id = _hex(forming.hash_sum)
            self.by_id[forming.id], self.silent = forming, {}
            forming.wake()
        if forming.id or not forming.members:
            self._stop_forming(forming)


def _hex(hash_sum: int) -> str:
    return f"{hash_sum % (1 << 64):016x}"
