"""What a sink has yet to take, for a fetch loop that may take it in thousands of small rounds."""

from collections.abc import Callable

import numpy as np

from kuberefit.memory.arena import Rows
from kuberefit.transfer.offers import Lacking

# A reader that follows another asks it for this many tiles at a time.
HEAD_TILES = 4096
# It asks for as many again for each HEAD_RATE bytes a second at which it pulls, up to a limit.
HEAD_RATE = 10e9
MAX_HEADS = 32


class Backlog:
    """A round that only takes from `head` costs the same however many tiles follow it.

    `lacking` gives those of some of the sink's rows that it still lacks, in rising order.
    """

    def __init__(self, lacking: Callable[[Rows], Lacking]) -> None:
        self._lacking = lacking
        self._stale = True
        # All that is lacking, if this round began by looking at every tile.
        self._scanned: Lacking | None = None

    def _scan(self) -> Lacking:
        self.head = found = self._lacking(slice(None))
        self._rows, self._ends = found.rows, np.cumsum(found.sizes)
        # Of the rows, all before `_start` have been taken, and none from `_stop` on.
        self._start = self._stop = 0
        self._stale = False
        return found

    def next_round(self, rate: float = 0) -> bool:
        """Returns whether anything is lacking. `rate` is that of the last round's reads."""
        count = HEAD_TILES * min(1 + int(rate / HEAD_RATE), MAX_HEADS)
        self._scanned = self._scan() if self._stale else None
        while self._start < len(self._rows):
            self._stop = min(max(self._stop, self._start + count), len(self._rows))
            self.head = self._lacking(self._rows[self._start : self._stop])
            if len(self.head.rows):
                self._start += int(self._rows[self._start :].searchsorted(self.head.rows[0]))
                return True
            self._start = self._stop
        return False

    @property
    def nbytes(self) -> int:
        return int(self.head.sizes.sum() + self._ends[-1] - self._ends[self._stop - 1])

    def whole(self) -> Lacking:
        """For a round that may take any of the tiles."""
        self._stale = True
        return self._scanned or self._lacking(self._rows[self._start :])
