"""How long to wait for a peer that is silent, and before trying again after a failure."""

import time
from collections.abc import Callable
from typing import NamedTuple

from kuberefit.errors import TransferFailed

# More time than this between two looks means that the process was stopped, or that one of its
# threads kept the GIL.
STALL_SECONDS = 2.0
# A wait that lasts says so often what it waits for.
REMINDER_SECONDS = 30.0


class Silent(TransferFailed):
    """A holder has not answered in time. It may only be busy."""


class SilenceTimer:
    """Measures how long a peer has been silent, leaving out this process's own stalls."""

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        self._waited, self._looked = 0.0, time.monotonic()

    def waited(self) -> float:
        """Return the seconds so far. Call it more often than every STALL_SECONDS."""
        now = time.monotonic()
        self._waited += min(now - self._looked, STALL_SECONDS)
        self._looked = now
        return self._waited


class Backoff(NamedTuple):
    """Doubles the seconds between tries from `first` up to `longest`. It has no clock."""

    first: float
    longest: float

    def delay(self, failures: int) -> float:
        """Return the seconds to wait after that many failures in a row, counted from 1."""
        return min(self.first * (1 << min(failures - 1, 32)), self.longest)


class Limits(NamedTuple):
    """How long some pulls may wait for their holders."""

    # Raises once the caller's deadline has passed.
    in_time: Callable[[], None]
    # Whether to go on waiting for a holder that has fallen silent.
    patient: Callable[[], bool]
