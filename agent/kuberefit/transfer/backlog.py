"""What a sink has yet to take, for a fetch loop that may take it in thousands of small rounds."""

from collections.abc import Callable

import numpy as np

from kuberefit.memory.arena import Rows
from kuberefit.transfer.offers import Lacking

# A reader that follows another asks it for this many tiles at a time.
HEAD_TILES = 4096


class Backlog:
    """A round that only takes from `head` costs the same however many tiles follow it.

    `lacking` gives those of some of the sink's rows that it still lacks.
    """

    def __init__(self, lacking: Callable[[Rows], Lacking]) -> None:
        self._lacking = lacking
        self._scan()

    def _scan(self) -> None:
        self.head = found = self._lacking(slice(None))
        self._rows, self._ends, self._start = found.rows, np.cumsum(found.sizes), 0
        self._whole_was_taken = False

    def next_round(self) -> bool:
        """Returns whether anything is lacking."""
        if self._whole_was_taken:
            self._scan()
        while self._start < len(self._rows):
            self.head = self._lacking(self._rows[self._start : self._start + HEAD_TILES])
            if len(self.head.rows):
                return True
            self._start += HEAD_TILES
        return False

    @property
    def nbytes(self) -> int:
        behind = min(self._start + HEAD_TILES, len(self._rows))
        return int(self.head.sizes.sum() + self._ends[-1] - self._ends[behind - 1])

    def whole(self) -> Lacking:
        """For a round that may take any of the tiles."""
        self._whole_was_taken = True
        return self._lacking(self._rows[self._start :])
