"""Finds the blocks and the packed words of which a box has only a part.

The answers depend on shapes alone, so all layers and experts of one shape share them.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kuberefit.kernels.tiles import Ints
from kuberefit.tiles.boxes import Box
from kuberefit.trainer.formats.blocks import block_of, touched
from kuberefit.trainer.formats.exchange import Cells
from kuberefit.trainer.formats.rules import Rule


class Blocks(NamedTuple):
    """How a box lies among the blocks of its tensor."""

    touched: Box
    # The blocks whose first element it has, and whose scales it therefore publishes.
    owned: Box
    # Its parts that lie in cut blocks.
    margins: list[Box]
    # The cut blocks: their places in the table of touched blocks, and in the tensor's.
    places: Ints
    cells: Cells


@lru_cache(1024)
def blocks_of(rule: Rule, shape: tuple[int, ...], box: Box) -> Blocks:
    sides, table = block_of(rule, len(shape)), touched(rule, box)
    owned = Box.between([-(-at // n) for at, n in zip(box.offset, sides, strict=True)], table.end)
    low = [at * side for at, side in zip(owned.offset, sides, strict=True)]
    high = [
        at if at == n else at - at % side for at, n, side in zip(box.end, shape, sides, strict=True)
    ]
    margins = box.minus(Box.between(low, high))
    grid = touched(rule, Box.whole(shape)).shape
    at = np.concatenate(
        [np.empty((len(shape), 0), np.int64), *(_points(touched(rule, each)) for each in margins)],
        1,
    )
    side, start, stop, size = (
        np.array(dims)[:, None] for dims in (sides, box.offset, box.end, shape)
    )
    held = (np.minimum(at * side + side, stop) - np.maximum(at * side, start)).prod(axis=0)
    full = (np.minimum(at * side + side, size) - at * side).prod(axis=0)
    indices = np.ravel_multi_index(tuple(at), grid)
    places = np.ravel_multi_index(tuple(at - start // side), table.shape)
    return Blocks(table, owned, margins, places, Cells(indices, indices, held, full))


@lru_cache(1024)
def words_of(word: int, shape: tuple[int, ...], box: Box) -> tuple[Box, Cells]:
    """Widen a box that lies within one word along its last dim. Give a cell for each element."""
    start = box.offset[-1]
    whole = Box((*box.offset[:-1], start - start % word), (*box.shape[:-1], word))
    at = _points(whole)
    indices = np.ravel_multi_index(tuple(at), shape)
    held = ((start <= at[-1]) & (at[-1] < box.end[-1])).astype(np.int64)
    return whole, Cells(indices, indices // word, held, np.full(len(held), word))


def columns(box: Box, start: int, stop: int) -> Box:
    """Return the same box with another range of its last dim."""
    return Box((*box.offset[:-1], start), (*box.shape[:-1], stop - start))


def _points(box: Box) -> Ints:
    """List a box's elements in order, with a row for each dim."""
    points: Ints = np.indices(box.shape).reshape(len(box.shape), -1) + np.array(box.offset)[:, None]
    return points
