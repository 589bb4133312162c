"""Switching in waves: no more than `maxUnavailable` replicas pause at once."""

import re
from collections.abc import Callable, Iterator

from kuberefit.errors import InvalidMessage
from kuberefit.rendezvous.directory.replica import Replica
from kuberefit.v1.fleet_pb2 import Policy


class Turns:
    """Which replicas are pausing, and which wait for one of those to finish."""

    def __init__(self) -> None:
        self._pausing: set[Replica] = set()
        self.waiting: dict[Replica, None] = {}

    @staticmethod
    def limit(policy: Policy, replicas: int) -> int:
        match = re.fullmatch(r"(\d{1,9})(%?)", policy.max_unavailable or "100%")
        if match is None:
            raise InvalidMessage("maxUnavailable must be a count or a percentage.")
        return max(int(match[1]) * replicas // 100 if match[2] else int(match[1]), 1)

    def take(self, replica: Replica, policy: Policy, replicas: int) -> bool:
        # A replica that takes no traffic costs nothing to pause.
        others = len(self._pausing) - (replica in self._pausing)
        if replica.ready and others >= self.limit(policy, replicas):
            self.waiting[replica] = None
            return False
        self.waiting.pop(replica, None)
        return True

    def note(self, replica: Replica) -> None:
        """How a replica stands now. One that has failed or is overdue does not hold up the rest."""
        if not replica.due:
            self.waiting.pop(replica, None)
        if replica.busy and replica.ready and not replica.install_failure():
            self._pausing.add(replica)
        else:
            self._pausing.discard(replica)

    def next_in_line(self, limit: Callable[[], int]) -> Iterator[Replica]:
        """For as long as there is room. The caller gives each its chance before it asks again."""
        while self.waiting and len(self._pausing) < limit():
            first = next(iter(self.waiting))
            del self.waiting[first]
            yield first
