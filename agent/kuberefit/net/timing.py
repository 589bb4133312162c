"""Timers that do not count this process's own stalls against its peers."""

import time

from kuberefit.errors import TransferFailed

# More time than this between two looks means that the process was stopped, or that one of its
# threads kept the GIL.
STALL_SECONDS = 2.0


class Silent(TransferFailed):
    """A holder has not answered in time. It may only be busy."""


class SilenceTimer:
    """How long a peer has been silent while this process could have heard it."""

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        self._waited, self._looked = 0.0, time.monotonic()

    def waited(self) -> float:
        """Call it more often than every STALL_SECONDS."""
        now = time.monotonic()
        self._waited += min(now - self._looked, STALL_SECONDS)
        self._looked = now
        return self._waited
