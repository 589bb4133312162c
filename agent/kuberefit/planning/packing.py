"""Where tiles lie in an arena.

Tiles that continue each other along dim 0 lie back to back, and so form a block: one contiguous
box. Copies work on blocks, which are far fewer than tiles.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from kuberefit.geometry.catalog import Catalog, Ints
from kuberefit.geometry.table import BoxTable

ALIGNMENT = 64


@dataclass(frozen=True, eq=False)
class Packing:
    """The places of some tiles, and of the blocks that they form, in one arena."""

    # The given tiles' row numbers in buffer order, and their offsets and sizes in that order.
    order: Ints
    offsets: Ints
    sizes: Ints
    blocks: BoxTable
    block_offsets: Ints
    nbytes: int

    def carried_over(self, old: Catalog, new: Catalog) -> Packing:
        """Only its blocks of the tensors that both catalogs have alike, as `new` numbers them."""
        if old.key == new.key:
            return self
        alike = (new.index[n] if new.tensors.get(n) == s else -1 for n, s in old.tensors.items())
        numbers = np.fromiter(alike, np.int64)
        kept = numbers[self.blocks.tensor] >= 0
        blocks = self.blocks[kept].renumber(numbers, new.dims)
        return replace(self, blocks=blocks, block_offsets=self.block_offsets[kept])


def pack(catalog: Catalog, tiles: BoxTable, families: Ints) -> Packing:
    """Only tiles of one family join in a block. A family must not span tensors."""
    column = np.column_stack([families, tiles.low[:, 1:], tiles.high[:, 1:]])
    order = np.lexsort([tiles.low[:, 0], *column.T[::-1]])
    tiles, column = tiles[order], column[order]
    opens = np.ones(len(tiles), bool)
    opens[1:] = (column[1:] != column[:-1]).any(axis=1) | (tiles.low[1:, 0] != tiles.high[:-1, 0])
    first = np.flatnonzero(opens)
    last = first + np.diff(first, append=len(tiles)) - 1
    blocks = BoxTable(tiles.tensor[first], tiles.low[first], tiles.high[last])

    sizes = tiles.nbytes(catalog)
    padded = sizes.copy()
    # Only families are aligned, so that each keeps its place however it is cut.
    ends = np.flatnonzero(np.diff(column[:, 0], append=-1))
    padded[ends] += -np.diff(np.cumsum(sizes)[ends], prepend=0) % ALIGNMENT
    offsets = np.cumsum(padded) - padded
    return Packing(order, offsets, sizes, blocks, offsets[first], int(padded.sum()))
