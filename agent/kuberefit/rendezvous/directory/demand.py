"""Adds up what a weight set's replicas need of trainers and stores.

Each replica's share is counted again at its step, so no question here has to go through them all.
"""

from collections import Counter
from typing import NamedTuple, TypeVar

from kuberefit.net.protocol import Key
from kuberefit.rendezvous.directory.order import Entry
from kuberefit.rendezvous.directory.replica import Replica

T = TypeVar("T")


class Reader(NamedTuple):
    """A version that a replica needs a holder for, and how things stand with it."""

    entry: Entry
    installing: bool
    failed: bool


class _Share(NamedTuple):
    """Holds one replica's demand. `follows` and `takes` each have its target, or nothing."""

    lease: list[Key]
    reads: list[Reader]
    follows: list[Entry | None]
    takes: list[Entry | None]


_NOTHING = _Share([], [], [], [])


class Demand:
    """Counts the leases, the readers and the takers of each version."""

    def __init__(self) -> None:
        self._shares: dict[Replica, _Share] = {}
        self.leased: Counter[Key] = Counter()
        self.readers: Counter[Reader] = Counter()
        # By their targets, the replicas that would move on to a newer one, and those at work on it.
        self._following: Counter[Entry | None] = Counter()
        self._taking: Counter[Entry | None] = Counter()

    @property
    def reading(self) -> list[Replica]:
        """The replicas that have a version yet to read, also those that have failed to."""
        return [replica for replica, share in self._shares.items() if share.reads]

    def is_being_taken(self, entry: Entry) -> bool:
        """Tell whether some replica is pulling or installing that commit, or is about to."""
        return entry in self._taking or any(each is not entry for each in self._following)

    def is_being_read(self, entry: Entry) -> bool:
        """Tell whether some replica that has not failed has yet to read that commit."""
        reading = any(each.entry is entry and not each.failed for each in self.readers)
        return reading or any(each is not entry for each in self._following)

    def note(self, replica: Replica) -> None:
        entry, lease = replica.to_read, replica.lease
        old, new = self._shares.pop(replica, _NOTHING), _NOTHING
        if replica.whole:
            new = self._shares[replica] = _Share(
                [lease] if lease else [],
                [Reader(entry, replica.busy, bool(replica.fetch_failure()))] if entry else [],
                [replica.target] if replica.follows else [],
                [replica.target] if replica.is_taking else [],
            )
        if old != new:
            _recount(self.leased, old.lease, new.lease)
            _recount(self.readers, old.reads, new.reads)
            _recount(self._following, old.follows, new.follows)
            _recount(self._taking, old.takes, new.takes)


def _recount(counter: Counter[T], old: list[T], new: list[T]) -> None:
    counter.update(new)
    counter -= Counter(old)
