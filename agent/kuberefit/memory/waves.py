"""How any number of tiles pass through a scratch arena of a fixed size."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kuberefit.geometry.catalog import Ints
from kuberefit.kernels import MAX_TILE_BYTES
from kuberefit.memory.arena import Rows
from kuberefit.planning.packing import ALIGNMENT

# A wave is the tiles that start within this many bytes, so its last one may reach past them.
WAVE_BYTES = 3 * MAX_TILE_BYTES
SCRATCH_BYTES = WAVE_BYTES + MAX_TILE_BYTES


class Waves(NamedTuple):
    """For each tile, the number of its wave and its offset in the scratch arena."""

    numbers: Ints
    offsets: Ints

    @classmethod
    def of(cls, sizes: Ints) -> Waves:
        sizes = sizes + -sizes % ALIGNMENT
        return cls(*np.divmod(np.cumsum(sizes) - sizes, WAVE_BYTES))

    def take(self, rows: Rows) -> Waves:
        return Waves(self.numbers[rows], self.offsets[rows])

    def split(self) -> list[Ints]:
        """The tiles of each wave."""
        return split_at_changes(self.numbers)


def split_at_changes(numbers: Ints) -> list[Ints]:
    """The places of each run of equal numbers."""
    runs = np.split(np.arange(len(numbers)), np.flatnonzero(np.diff(numbers)) + 1)
    return runs if len(numbers) else []
