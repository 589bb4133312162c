"""Switching in waves: no more than `maxUnavailable` replicas pause at once."""

import re
from collections.abc import Iterator

from kuberefit.errors import InvalidMessage
from kuberefit.rendezvous.directory.replica import Replica
from kuberefit.v1.fleet_pb2 import Policy


class Turns:
    """Which of one weight set's replicas are pausing, and which wait for one of those to finish.

    Replicas of one name in several sets are one engine, whose pause stops them all. So `every`
    has the turns of all the job's sets, these among them.
    """

    def __init__(self, replicas: dict[str, Replica], every: list["Turns"]) -> None:
        self._replicas, self._every = replicas, every
        every.append(self)
        self._pausing: set[str] = set()
        self.waiting: dict[Replica, None] = {}

    @staticmethod
    def limit(policy: Policy, replicas: int) -> int:
        match = re.fullmatch(r"(\d{1,9})(%?)", policy.max_unavailable or "100%")
        if match is None:
            raise InvalidMessage("maxUnavailable must be a count or a percentage.")
        return max(int(match[1]) * replicas // 100 if match[2] else int(match[1]), 1)

    def take(self, replica: Replica, policy: Policy) -> bool:
        stopped = self._stopped()
        full = len(stopped) - (replica.name in stopped) >= self.limit(policy, len(self._replicas))
        # A replica that takes no traffic costs nothing to pause.
        if full and self._takes_traffic(replica.name):
            self.waiting[replica] = None
            return False
        self.waiting.pop(replica, None)
        return True

    def note(self, replica: Replica) -> None:
        """How a replica stands now. One that has failed or is overdue does not hold up the rest."""
        if not replica.due:
            self.waiting.pop(replica, None)
        if replica.installing_in_time and self._takes_traffic(replica.name):
            self._pausing.add(replica.name)
        else:
            self._pausing.discard(replica.name)

    def next_in_line(self, policy: Policy) -> Iterator[Replica]:
        """For as long as there is room. The caller gives each its chance before it asks again."""
        while self.waiting and len(self._stopped()) < self.limit(policy, len(self._replicas)):
            first = next(iter(self.waiting))
            del self.waiting[first]
            yield first

    def _stopped(self) -> set[str]:
        """Those of this set's replicas whose engines pause, for whichever set."""
        others = (turns._pausing for turns in self._every if turns is not self)
        elsewhere = {name for pausing in others for name in pausing if name in self._replicas}
        return self._pausing | elsewhere if elsewhere else self._pausing

    def _takes_traffic(self, name: str) -> bool:
        replicas = (turns._replicas.get(name) for turns in self._every)
        return any(replica.ready for replica in replicas if replica)
