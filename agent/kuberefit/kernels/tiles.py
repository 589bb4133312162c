"""What the passes take and return. Each type is a table with one row for each tile."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

MAX_TILE_BYTES = 16 << 20

# As the size of a patch: there is no patch, and the tile goes whole.
WHOLE = -1


class Tiles(NamedTuple):
    """Says where tiles lie in memory. A tile is a number of equally spaced contiguous runs."""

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
    """Says where each tile's patch lies in memory."""

    addresses: Ints
    sizes: Ints  # In bytes. 0 if there is nothing to write, or WHOLE.


class Published(NamedTuple):
    """Holds what the publish pass has found for each tile."""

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


class FloatFormat(NamedTuple):
    """A number of `size` bytes is not finite if `bits & mask == pattern`."""

    size: int
    mask: int
    pattern: int


# A format's code is its place in this list. c/passes.c has the same list.
FORMATS = [
    FloatFormat(1, 0, 1),  # Nothing matches.
    FloatFormat(2, 0x7F80, 0x7F80),
    FloatFormat(2, 0x7C00, 0x7C00),
    FloatFormat(4, 0x7F80 << 16, 0x7F80 << 16),
    FloatFormat(8, 0x7FF0 << 48, 0x7FF0 << 48),
    FloatFormat(1, 0x7C, 0x7C),
    FloatFormat(1, 0x7F, 0x7F),
    FloatFormat(1, 0xFF, 0x80),
    FloatFormat(1, 0xFF, 0xFF),
]

_CODES = {
    "bfloat16": 1,
    "float16": 2,
    "float32": 3,
    "complex64": 3,
    "float64": 4,
    "complex128": 4,
    "float8_e5m2": 5,
    "float8_e4m3fn": 6,
    "float8_e4m3fnuz": 7,
    "float8_e5m2fnuz": 7,
    "float8_e8m0fnu": 8,
}


def float_format(dtype_name: str) -> int:
    """Return the code with which `publish` finds NaN and Inf. 0 for a dtype with neither."""
    return _CODES.get(dtype_name, 0)


class Column(IntEnum):
    """The int64 columns of the table that holds a Triton program's arguments and results."""

    # The tile, as in `Tiles`.
    ADDRESS = 0
    SIZE = 1
    RUN = 2
    PITCH = 3
    # The address of a dense copy, or 0: the staged tile, or the snapshot.
    DENSE = 4
    PATCH = 5
    # For a publish, it is the limit at first.
    PATCH_SIZE = 6
    DIGEST = 7
    # A digest, the change of one, an `Installed`, or whether a value is not finite.
    RESULT = 8
    # A `FloatFormat` for each number in 8 bytes, and the lowest bit of each number in 4.
    MASK = 9
    PATTERN = 10
    ONES = 11
    # For block FP8, the address of the tile's row of `Blocks`.
    BLOCKS = 12
    # The address of the bits that say which units have changed.
    MARKS = 13


# Even, so that every row starts at a multiple of 16 bytes. Triton compiles anew for one that
# does not.
WIDTH = len(Column) + len(Column) % 2
