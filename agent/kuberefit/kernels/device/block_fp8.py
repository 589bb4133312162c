"""Block FP8 in Triton, with the results of ../block_fp8.py.

`find_scales` runs before the publish programs, which then read their source through `codes`.
Programs whose tiles share a block may both find its scale, and then store the same number.
"""

import triton
import triton.language as tl

from kuberefit.kernels import block_fp8
from kuberefit.kernels.tiles import WIDTH, Column

ADDRESS = tl.constexpr(Column.ADDRESS.value)
SIZE = tl.constexpr(Column.SIZE.value)
RUN = tl.constexpr(Column.RUN.value)
PITCH = tl.constexpr(Column.PITCH.value)
BLOCKS = tl.constexpr(Column.BLOCKS.value)
TABLE_WIDTH = tl.constexpr(WIDTH)
# The columns of a tile's row of `Blocks`.
SCALES, TOP, BOTTOM, LEFT, RIGHT, ROW, COLUMN = map(tl.constexpr, range(7))

SIDE = tl.constexpr(block_fp8.SIDE)
NAN_SCALE = tl.constexpr(block_fp8.NAN_SCALE)
NAN_CODE = tl.constexpr(block_fp8.NAN_CODE)
MIN_EXPONENT = tl.constexpr(block_fp8.MIN_EXPONENT)
CARRY = tl.constexpr(block_fp8.CARRY)


@triton.jit
def to_bfloat16(bits):
    """Round float32 to nearest, and ties to even."""
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FC0, rounded).to(tl.uint16)


@triton.jit
def _blocks(row):
    """Load a tile's row of `Blocks`, its shard's scales, and how many of those are in a row."""
    blocks = tl.load(row + BLOCKS).to(tl.pointer_type(tl.int64))
    scales = tl.load(blocks + SCALES).to(tl.pointer_type(tl.int32))
    return blocks, scales, (tl.load(blocks + RIGHT).to(tl.int32) + SIDE - 1) // SIDE


@triton.jit
def find_scales(table, keys, NARROW: tl.constexpr):
    """Replace each scale of 0 that one tile needs."""
    row = table + tl.program_id(0) * TABLE_WIDTH
    blocks, scales, across = _blocks(row)
    HELD: tl.constexpr = tl.uint32 if NARROW else tl.uint16
    source = tl.load(row + ADDRESS).to(tl.pointer_type(HELD))
    pitch, width = tl.load(row + PITCH) // (4 if NARROW else 2), tl.load(row + RUN)
    first_row, first_column = tl.load(blocks + ROW), tl.load(blocks + COLUMN)
    top, bottom = tl.load(blocks + TOP), tl.load(blocks + BOTTOM)
    left, right = tl.load(blocks + LEFT), tl.load(blocks + RIGHT)
    band = first_row // SIDE
    while band * SIDE < first_row + tl.load(row + SIZE) // width:
        rows = band * SIDE + tl.arange(0, SIDE)
        block = first_column // SIDE
        while block * SIDE < first_column + width:
            entry = scales + band * across + block
            # All threads must take one branch, though another program may store here meanwhile.
            if tl.atomic_max(entry, 0) == 0:
                columns = block * SIDE + tl.arange(0, SIDE)
                inside = ((rows >= top) & (rows < bottom))[:, None]
                inside &= ((columns >= left) & (columns < right))[None, :]
                offsets = (rows - first_row)[:, None] * pitch + (columns - first_column)[None, :]
                numbers = tl.load(source + offsets, inside, 0)
                if NARROW:
                    numbers = to_bfloat16(numbers)
                largest = tl.max(numbers.to(tl.int32) & 0x7FFF)
                scale = tl.maximum(((largest + CARRY) >> 7) - 8, MIN_EXPONENT) << 23
                tl.atomic_max(entry, tl.where(largest >= 0x7F80, NAN_SCALE, scale))
            block += 1
        band += 1


@triton.jit
def exponents_at(row, runs, within, inside):
    """Load the exponents of the scales for these runs of a tile, and these places within them."""
    blocks, scales, across = _blocks(row)
    bands = (tl.load(blocks + ROW).to(tl.int32) + runs) // SIDE
    columns = tl.load(blocks + COLUMN).to(tl.int32) + within
    return tl.load(scales + (bands * across + columns // SIDE), inside, 0) >> 23


@triton.jit
def codes(numbers, exponents):
    """Cast bfloat16 numbers, and give each code in an int32. ../c/block_fp8.c explains how."""
    bits = numbers.to(tl.int32)
    code = tl.minimum(tl.maximum((bits & 0x7FFF) - ((exponents - 11) << 7), 0), 0x9E0)
    bends = tl.minimum(tl.maximum((code >> 7) - 1, 0), 4)
    code = (code - (bends << 7)) << bends
    code = ((code + 127 + ((code >> 8) & 1)) >> 8) | ((bits >> 15) << 7)
    return tl.where(exponents == 0xFF, NAN_CODE, code)
