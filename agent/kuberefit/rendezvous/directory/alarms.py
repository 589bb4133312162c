"""Keeps the times at which things have to be looked at again."""

import math
from collections.abc import Callable, Hashable


class Alarms:
    """Holds one alarm for each owner. Setting one costs the same however many there are."""

    def __init__(self) -> None:
        self._alarms: dict[Hashable, tuple[float, Callable[[], None]]] = {}
        # No alarm is earlier, though the one that was this early may have been put off since.
        self.earliest = math.inf

    def set(self, owner: Hashable, time: float, task: Callable[[], None]) -> None:
        """Replace the owner's alarm. With an infinite time, it has none."""
        if time < math.inf:
            self._alarms[owner], self.earliest = (time, task), min(self.earliest, time)
        else:
            self._alarms.pop(owner, None)

    def ring(self, now: float) -> None:
        if now < self.earliest:
            return
        due = [owner for owner, (time, _) in self._alarms.items() if time <= now]
        tasks = [self._alarms.pop(owner)[1] for owner in due]
        self.earliest = min((time for time, _ in self._alarms.values()), default=math.inf)
        for task in tasks:
            task()
