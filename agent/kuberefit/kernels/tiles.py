"""What the passes take and return. Each type is a table with one row for each tile."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kuberefit.geometry.catalog import Ints

MAX_TILE_BYTES = 16 << 20

# As the size of a patch: there is no patch, and the tile goes whole.
WHOLE = -1


class Tiles(NamedTuple):
    """Where tiles lie in host memory. A tile is a number of equally spaced contiguous runs."""

    addresses: Ints
    sizes: Ints  # Bytes of the tile as it is sent.
    item_sizes: Ints  # 1, 2, 4, 8 or 16.
    row_sizes: Ints  # Bytes, as sent, in each run. It divides the size.
    pitches: Ints  # Bytes in memory from one run to the next. Ignored when there is one run.

    @classmethod
    def dense(cls, addresses: Ints, sizes: Ints, item_sizes: Ints) -> Tiles:
        return cls(addresses, sizes, item_sizes, sizes, sizes)

    def take(self, rows: Ints | NDArray[np.bool_]) -> Tiles:
        return Tiles(*(column[rows] for column in self))


class Patches(NamedTuple):
    """Where each tile's patch lies in host memory."""

    addresses: Ints
    sizes: Ints  # In bytes. 0 if there is nothing to write, or WHOLE.


class Published(NamedTuple):
    digests: Ints
    patch_offsets: Ints  # From the start of the output. 0 where there is no patch.
    patch_sizes: Ints  # 0 for a tile that did not change, or WHOLE.
    not_finite: NDArray[np.bool_]
    patch_bytes: int  # Of all patches together.


class Installed(IntEnum):
    """How a live tile came to match its digest."""

    PATCHED = 0  # It matched after the patch, which may be empty.
    COPIED = 1  # There was no patch, and it matched after a whole copy.
    MENDED = 2  # It did not match after the patch, but did after a whole copy.
    WRONG = 3  # It does not match.
