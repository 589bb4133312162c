"""Which tiles a holder has, and where they lie in its arena.

Tiles that continue each other along dim 0 lie back to back, and so form a block: one contiguous
box. Copies work on blocks, which are far fewer than tiles.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kuberefit.kernels.tiles import Ints
from kuberefit.tiles.boxes import BoxTable
from kuberefit.tiles.catalog import Catalog
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.layout import Assembly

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


@dataclass(frozen=True, eq=False)
class Plan:
    # Numbers of the assembly's tiles, in buffer order. Each is one read.
    tiles: Ints
    packing: Packing

    @property
    def wire_bytes(self) -> int:
        return int(self.packing.sizes.sum())


def plan(assembly: Assembly, needs: BoxTable) -> Plan:
    """Every tile that overlaps a need. They cover it, since an assembly covers every tensor."""
    _, hits = needs.overlaps(assembly.tiles[assembly.elected])
    numbers = assembly.elected[np.unique(hits)]
    tiles = assembly.tiles[numbers]
    packing = pack(assembly.catalog, tiles, tiles.tensor)
    return Plan(numbers[packing.order], packing)


def repack(
    catalog: Catalog, source: HostArena, old: Packing, target: HostArena, new: Packing
) -> None:
    """Within one arena it briefly takes private memory for one tensor.

    What `old` lacks, and what a tensor that has grown overwrites, is left for the digests to find.
    """
    into, out_of = new.blocks.overlaps(old.blocks)
    if source is target:
        stays = new.block_offsets[into] == old.block_offsets[out_of]
        stays &= (new.blocks.low[into] == old.blocks.low[out_of]).all(axis=1)
        stays &= (new.blocks.high[into] == old.blocks.high[out_of]).all(axis=1)
        into, out_of = into[~stays], out_of[~stays]
    pairs = zip(into.tolist(), out_of.tolist(), strict=True)
    for _, of_one_tensor in groupby(pairs, lambda pair: new.blocks.tensor[pair[0]]):
        moves = []
        for there, here in of_one_tensor:
            low = np.maximum(new.blocks.low[there], old.blocks.low[here])
            high = np.minimum(new.blocks.high[there], old.blocks.high[here])
            values = _part(catalog, source, old, here, low, high)
            place = _part(catalog, target, new, there, low, high)
            moves.append((place, values.copy() if source is target else values))
        for place, values in moves:
            place[...] = values


def _part(
    catalog: Catalog, arena: HostArena, packing: Packing, block: int, low: Any, high: Any
) -> NDArray[Any]:
    """The elements of a block from `low` to `high`, in the tensor's coordinates."""
    corner, shape = (
        packing.blocks.low[block],
        packing.blocks.high[block] - packing.blocks.low[block],
    )
    item = np.dtype((np.void, int(catalog.item_sizes[packing.blocks.tensor[block]])))
    whole: NDArray[Any] = np.ndarray(shape, item, arena.array(), int(packing.block_offsets[block]))
    return whole[tuple(map(slice, low - corner, high - corner))]
