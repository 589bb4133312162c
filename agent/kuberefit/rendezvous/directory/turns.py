"""Limits how many replicas pause at once.

Replicas of one name in several weight sets are one engine, whose pause stops them all.
"""

import re
from collections.abc import Callable, Iterator

from kuberefit.errors import InvalidMessage
from kuberefit.rendezvous.directory.replica import Replica
from kuberefit.v1.fleet_pb2 import Policy


def limit(policy: Policy, replicas: int) -> int:
    match = re.fullmatch(r"(\d{1,9})(%?)", policy.max_unavailable or "100%")
    if match is None:
        raise InvalidMessage("maxUnavailable must be a count or a percentage.")
    return max(int(match[1]) * replicas // 100 if match[2] else int(match[1]), 1)


class Engines:
    """What the turns of all a job's weight sets share."""

    def __init__(self) -> None:
        # By an engine's name, those of its replicas that pause, and those that take traffic.
        self.pausing: dict[str, set[Replica]] = {}
        self.ready: dict[str, set[Replica]] = {}
        # For each set in which a replica waits for its turn, what lets the next go on.
        self.queues: dict[Callable[[], None], None] = {}
        self.pause_ended = False

    def offer_turns(self) -> None:
        """Let waiting replicas go on, if a pause has ended, which may have been for any set."""
        while self.pause_ended:
            self.pause_ended = False
            for go_on in list(self.queues):
                go_on()


class Turns:
    """Which of one weight set's replicas wait for a pause to end. `go_on` advances them."""

    def __init__(
        self, replicas: dict[str, Replica], engines: Engines, go_on: Callable[[], None]
    ) -> None:
        self._replicas, self._engines, self._go_on = replicas, engines, go_on
        self.waiting: dict[Replica, None] = {}

    def take(self, replica: Replica, policy: Policy) -> bool:
        # A replica that takes no traffic costs nothing to pause.
        takes_traffic = replica.ready or replica.name in self._engines.ready
        if takes_traffic and self._is_full(policy, but_for=replica.name):
            self.waiting[replica] = self._engines.queues[self._go_on] = None
            return False
        self.waiting.pop(replica, None)
        return True

    def note(self, replica: Replica) -> None:
        """Record whether a replica pauses. One that has failed or is overdue holds nobody up."""
        engines, name = self._engines, replica.name
        if not replica.due:
            self.waiting.pop(replica, None)
        was_pausing = name in engines.pausing
        _mark(engines.ready, replica, replica.ready)
        _mark(engines.pausing, replica, replica.installing_in_time and name in engines.ready)
        engines.pause_ended |= was_pausing and name not in engines.pausing

    def next_in_line(self, policy: Policy) -> Iterator[Replica]:
        """Yield waiting replicas while there is room. The caller advances each before the next."""
        while self.waiting and not self._is_full(policy):
            first = next(iter(self.waiting))
            del self.waiting[first]
            yield first
        if not self.waiting:
            self._engines.queues.pop(self._go_on, None)

    def _is_full(self, policy: Policy, but_for: str | None = None) -> bool:
        most, pausing = limit(policy, len(self._replicas)), self._engines.pausing
        if len(pausing) < most:
            return False
        return len(pausing.keys() & self._replicas.keys()) - (but_for in pausing) >= most


def _mark(table: dict[str, set[Replica]], replica: Replica, included: bool) -> None:
    if included:
        table.setdefault(replica.name, set()).add(replica)
    elif replicas := table.get(replica.name):
        replicas.discard(replica)
        if not replicas:
            del table[replica.name]
