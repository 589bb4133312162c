"""Switching in waves: no more than `maxUnavailable` replicas pause at once."""

import re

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

    def release(self, replica: Replica) -> list[Replica]:
        """Note how a replica stands now. Returns those that may have a turn as a result.

        One that has failed or is overdue is not ready, and so does not hold up the rest.
        """
        if not replica.due:
            self.waiting.pop(replica, None)
        if replica.busy and replica.ready:
            self._pausing.add(replica)
        elif replica in self._pausing:
            self._pausing.remove(replica)
            waiting, self.waiting = list(self.waiting), {}
            return waiting
        return []
