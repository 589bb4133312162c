"""Block FP8 in NumPy: the definition of what the publish pass makes of a tile that has `Blocks`.

Each block of 128 x 128 bfloat16 numbers has one scale, a power of two, and each number becomes the
float8_e4m3fn nearest to its quotient by that scale. docs/quantized.md explains the rule.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kuberefit.kernels.tiles import Ints, Tiles

SIDE = 128
# These are bits. A block with a NaN or an Inf has NaN for its scale and for every code.
NAN_SCALE, NAN_CODE, MAX_CODE = 0x7FC00000, 0x7F, 0x7E
# The biased exponent of the least scale, 2^-22. The engines take no maximum to be under 1e-4.
MIN_EXPONENT = 105
# Added to a bfloat16, it carries into the exponent if the number is over 464 times a power of two.
# Up to there a quotient rounds to 448, the largest code.
CARRY = 0x17


class Blocks(NamedTuple):
    """Where each tile lies among the blocks of its shard, which is a matrix.

    Such a tile has a run for each row, and its pitch is the shard's even if it has one row. Rows
    and columns count from the corner of the first block that the shard touches.
    """

    # The address of the shard's float32 scales, row by row, one for each block that it touches.
    # The pass replaces each 0 that the tile needs with the scale of the shard's part of that block.
    scales: Ints
    # The shard.
    top: Ints
    bottom: Ints
    left: Ints
    right: Ints
    # The tile's first element.
    row: Ints
    column: Ints

    def take(self, rows: Ints | NDArray[np.bool_]) -> Blocks:
        return Blocks(*(column[rows] for column in self))

    def check(self, tiles: Tiles) -> None:
        """Refuse a table that would lead the pass outside a shard or its scales."""
        if any(column.shape != tiles.sizes.shape for column in self):
            raise ValueError("Each argument must be one-dimensional, with one entry for each tile.")
        valid = (tiles.item_sizes == 1) & (self.scales != 0) & (self.top >= 0) & (self.left >= 0)
        valid &= (self.top <= self.row) & (self.row + tiles.sizes // tiles.row_sizes <= self.bottom)
        valid &= (self.left <= self.column) & (self.column + tiles.row_sizes <= self.right)
        if not valid.all():
            raise ValueError(
                f"Tile {valid.argmin()} is sent as block FP8, so it needs scales and an item size "
                "of 1, and must lie within its shard."
            )


def scale_of(numbers: NDArray[Any]) -> int:
    """Return the bits of the scale of a block, given those of its bfloat16 numbers."""
    largest = int((numbers & 0x7FFF).max())
    return NAN_SCALE if largest >= 0x7F80 else max((largest + CARRY >> 7) - 8, MIN_EXPONENT) << 23


def codes_of(numbers: NDArray[Any], scales: NDArray[Any]) -> NDArray[np.uint8]:
    """Round each bfloat16 number over its scale to nearest, and ties to even. All are bits."""
    numbers, scale_exponents = numbers.astype(np.int32), (scales >> 23).astype(np.int32)
    exponents = (numbers >> 7 & 0xFF) - scale_exponents
    # Below 2^-6 the codes are subnormal, and keep the spacing that they have there.
    binades = np.maximum(exponents, -6)
    eighths = np.rint(np.ldexp((numbers & 0x7F | 0x80) / 16, exponents - binades)).astype(np.int32)
    codes = np.minimum(8 * (binades + 6) + eighths, MAX_CODE) | numbers >> 15 << 7
    return np.where(scale_exponents == 0xFF, NAN_CODE, codes).astype(np.uint8)
