"""Places tiles among the blocks of block FP8 for the publish pass, and has the same rule in torch.

torch serves the blocks that a shard cuts, and the views that the pass cannot walk. Blocks span the
last two dimensions, and `offset` is where a tensor's first element lies in the full tensor. A table
of scales has an entry for each block that the tensor touches.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kuberefit.kernels.block_fp8 import CARRY, MIN_EXPONENT, NAN_CODE, NAN_SCALE, SIDE, Blocks
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles.boxes import Box
from kuberefit.tiles.layout import Layout
from kuberefit.tiles.tensors import EvenSpacing
from kuberefit.trainer.sources.source import Piece

# `scales_of` reads about this many elements at a time, which bounds its memory.
ELEMENTS = 8 << 20


def scales_of(tensor: Tensor, offset: Sequence[int]) -> Tensor:
    """Return the float32 scale of the tensor's part of each block."""
    *lead, height, width = tensor.shape
    top, left = offset[-2] % SIDE, offset[-1] % SIDE
    shape = *lead, -(-(top + height) // SIDE), -(-(left + width) // SIDE)
    largest = torch.empty(shape, dtype=torch.int32, device=tensor.device)
    step = max(ELEMENTS // (SIDE * SIDE * shape[-1]), 1)
    for matrix in np.ndindex(*lead):
        for band in range(0, shape[-2], step):
            first = band * SIDE - top
            rows = tensor.detach()[matrix][max(first, 0) : first + step * SIDE]
            above = max(-first, 0)
            margins = left, -(left + width) % SIDE, above, -(above + len(rows)) % SIDE
            bits = pad(rows.bfloat16().view(torch.int16) & 0x7FFF, margins)
            in_bands = bits.unflatten(0, (-1, SIDE)).amax(1)
            largest[matrix][band : band + step] = in_bands.unflatten(1, (-1, SIDE)).amax(2)
    scales = (((largest + CARRY) >> 7) - 8).clamp(min=MIN_EXPONENT) << 23
    return scales.masked_fill(largest >= 0x7F80, NAN_SCALE).view(torch.float32)


def codes_of(tensor: Tensor, offset: Sequence[int], scales: Tensor) -> Tensor:
    """Return the tensor as float8_e4m3fn. It takes about 12 bytes for each element meanwhile."""
    for dim in (-1, -2):
        start, size = offset[dim] % SIDE, tensor.shape[dim]
        touched = scales.narrow(dim, 0, -(-(start + size) // SIDE))
        scales = touched.repeat_interleave(SIDE, dim).narrow(dim, start, size)
    codes = (tensor.detach().bfloat16() / scales).clamp_(-448, 448).to(torch.float8_e4m3fn)
    codes.view(torch.uint8).masked_fill_(scales.isnan(), NAN_CODE)
    return codes


def find_scales(piece: Piece) -> None:
    """Replace each of the piece's scales that is 0, as the pass would."""
    assert piece.scales is not None
    found = scales_of(piece.tensor, piece.box.offset)
    piece.scales.copy_(piece.scales.where(piece.scales != 0, found))


def codes_in(piece: Piece, box: Box) -> Tensor:
    """Return the codes of a box within a piece whose scales have been found."""
    assert piece.scales is not None
    index = box.within(piece.box)
    band, block = (box.offset[dim] // SIDE - piece.box.offset[dim] // SIDE for dim in (-2, -1))
    return codes_of(piece.tensor[index], box.offset, piece.scales[*index[:-2], band:, block:])


def place_tiles(layout: Layout, rows: Ints, strides: Ints) -> tuple[EvenSpacing, Blocks]:
    """Return these tiles' runs, one for each row, and their places among their shards' blocks.

    A tile is walkable if it lies within one matrix and its rows are contiguous. The addresses of
    the scales count from the start of each piece's table.
    """
    tiles, shards = layout.tiles[rows], layout.shards[layout.parents[rows]]
    dims = np.array([len(spec.shape) for spec in layout.catalog.tensors.values()], np.int64)
    last_dims = np.asarray(dims[tiles.tensor, None] - [2, 1], np.int64)

    def last_two(table: Ints) -> Ints:
        return np.take_along_axis(table, last_dims, axis=1).T

    (heights, widths), (pitches, steps) = last_two(tiles.high - tiles.low), last_two(strides)
    runs = EvenSpacing((steps == 1) & (heights * widths == tiles.volumes()), widths, pitches)

    corners = last_two(shards.low) // SIDE * SIDE
    (top, left), (bottom, right) = last_two(shards.low) - corners, last_two(shards.high) - corners
    first_elements = np.zeros(len(rows), np.int64)
    for at, size in zip((tiles.low - shards.low).T, (shards.high - shards.low).T, strict=True):
        first_elements = first_elements * size + at
    matrices = first_elements // ((bottom - top) * (right - left))
    scales = 4 * matrices * -(-bottom // SIDE) * -(-right // SIDE)
    return runs, Blocks(scales, top, bottom, left, right, *(last_two(tiles.low) - corners))
