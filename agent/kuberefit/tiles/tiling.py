"""Says which tiles a holder has and where they lie in its arena, and moves them to new places.

Tiles that continue each other along dim 0 are packed back to back, and so form a block: one
contiguous box. Copies work on blocks, which are far fewer than tiles.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kuberefit.kernels.tiles import Ints
from kuberefit.tiles.arena import ABSENT, Mask, Places, Rows
from kuberefit.tiles.boxes import BoxTable
from kuberefit.tiles.catalog import Catalog
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.layout import Assembly, layout_rows, trainer_ranks

ALIGNMENT = 64


class Slots(NamedTuple):
    """Where some tiles are in a table that has the rows of each trainer rank's layout in turn."""

    # For each rank, its rows up to the last of those tiles.
    lengths: Ints
    # For each tile.
    places: Ints

    @classmethod
    def of(cls, numbers: Ints) -> Slots:
        ranks, rows = trainer_ranks(numbers), layout_rows(numbers)
        lengths = np.zeros(ranks.max(initial=-1) + 1, np.int64)
        np.maximum.at(lengths, ranks, rows + 1)
        return cls(lengths, (np.cumsum(lengths) - lengths)[ranks] + rows)


@dataclass(frozen=True, eq=False)
class Tiling:
    """A table with a row for each tile: its box, the number that peers know it by, its offset."""

    catalog: Catalog
    boxes: BoxTable
    numbers: Ints
    offsets: Ints

    @classmethod
    def packed(cls, catalog: Catalog, boxes: BoxTable, numbers: Ints) -> Tiling:
        """Give the tiles places in a new arena, tensor by tensor. The rows keep their order."""
        return cls(catalog, boxes, numbers, pack(catalog, boxes, boxes.tensor))

    @classmethod
    def uncut(cls, catalog: Catalog) -> Tiling:
        """Take each tensor as one tile, back to back, as a store's whole copy has them."""
        boxes = BoxTable.whole(catalog)
        sizes = boxes.nbytes(catalog)
        return cls(catalog, boxes, np.arange(len(boxes)), np.cumsum(sizes) - sizes)

    def __len__(self) -> int:
        return len(self.numbers)

    def subset(self, rows: Rows) -> Tiling:
        return Tiling(self.catalog, self.boxes[rows], self.numbers[rows], self.offsets[rows])

    @cached_property
    def sizes(self) -> Ints:
        return self.boxes.nbytes(self.catalog)

    @cached_property
    def places(self) -> Places:
        return Places(self.offsets, self.sizes, self.catalog.item_sizes[self.boxes.tensor])

    @cached_property
    def nbytes(self) -> int:
        """The size of an arena that has room for the tiles."""
        return int((self.offsets + self.sizes).max(initial=0, where=self.offsets != ABSENT))

    @cached_property
    def blocks(self) -> tuple[BoxTable, Ints]:
        """The blocks that the tiles form, and their offsets in rising order."""
        order = np.argsort(self.offsets)
        tiles, offsets, sizes = self.boxes[order], self.offsets[order], self.sizes[order]
        across = np.column_stack([tiles.tensor, tiles.low[:, 1:], tiles.high[:, 1:]])
        opens = np.ones(len(tiles), bool)
        opens[1:] = (across[1:] != across[:-1]).any(axis=1)
        opens[1:] |= (tiles.low[1:, 0] != tiles.high[:-1, 0]) | (np.diff(offsets) != sizes[:-1])
        first = np.flatnonzero(opens)
        last = first + np.diff(first, append=len(tiles)) - 1
        return BoxTable(tiles.tensor[first], tiles.low[first], tiles.high[last]), offsets[first]

    def find(self, numbers: Ints) -> tuple[Ints, Mask]:
        """Return a row for each number, and whether that row really has it. It takes no search."""
        if not len(self):
            return 0 * numbers, np.zeros(len(numbers), bool)
        starts, table = self._by_number
        slots = starts.take(trainer_ranks(numbers), mode="clip") + layout_rows(numbers)
        rows = table.take(slots, mode="clip")
        return rows, self.numbers[rows] == numbers

    def rows_of(self, name: str) -> Ints:
        order, tensors = self._by_tensor
        number = self.catalog.index[name]
        return order[slice(*tensors.searchsorted([number, number + 1]))]

    def name_of(self, number: int) -> str:
        name, box = next(self.boxes[self.numbers == number].boxes(self.catalog))
        return f"{name}{box}"

    @cached_property
    def _by_number(self) -> tuple[Ints, Ints]:
        """A table with a slot for each row of each layout, and where each rank's slots begin."""
        lengths, slots = Slots.of(self.numbers)
        table = np.zeros(lengths.sum(), np.int64)
        table[slots] = np.arange(len(self))
        return np.cumsum(lengths) - lengths, table

    @cached_property
    def _by_tensor(self) -> tuple[Ints, Ints]:
        order = np.argsort(self.boxes.tensor, kind="stable")
        return order, self.boxes.tensor[order]


def plan(assembly: Assembly, needs: BoxTable) -> Tiling:
    """Choose every tile that overlaps a need, in the order in which they will lie in staging.

    The tiles cover the needs, since an assembly covers every tensor.
    """
    _, hits = needs.overlaps(assembly.tiles[assembly.elected])
    rows = assembly.elected[np.unique(hits)]
    tiling = Tiling.packed(assembly.catalog, assembly.tiles[rows], assembly.numbers(rows))
    return tiling.subset(np.argsort(tiling.offsets))


def pack(catalog: Catalog, tiles: BoxTable, families: Ints) -> Ints:
    """Return an offset for each tile. Those of a family, all of one tensor, lie side by side."""
    across = np.column_stack([families, tiles.low[:, 1:], tiles.high[:, 1:]])
    order = np.lexsort([tiles.low[:, 0], *across.T[::-1]])
    sizes = tiles.nbytes(catalog)[order]
    # Only families are aligned, so that each keeps its place however it is cut.
    ends = np.flatnonzero(np.diff(families[order], append=-1))
    sizes[ends] += -np.diff(np.cumsum(sizes)[ends], prepend=0) % ALIGNMENT
    offsets = np.empty_like(sizes)
    offsets[order] = np.cumsum(sizes) - sizes
    return offsets


def repack(source: HostArena, old: Tiling, target: HostArena, new: Tiling) -> None:
    """Copy the elements that both tilings have from their old places to their new ones.

    Within one arena this briefly takes private memory for one tensor. What `old` lacks, and what
    a tensor that has grown overwrites, is left for the digests to find.
    """
    (before, were_at), (after, are_at) = _blocks_in(new.catalog, old), new.blocks
    into, out_of = after.overlaps(before)
    if source is target:
        stays = are_at[into] == were_at[out_of]
        stays &= (after.low[into] == before.low[out_of]).all(axis=1)
        stays &= (after.high[into] == before.high[out_of]).all(axis=1)
        into, out_of = into[~stays], out_of[~stays]

    pairs = zip(into.tolist(), out_of.tolist(), strict=True)
    for tensor, of_one_tensor in groupby(pairs, lambda pair: after.tensor[pair[0]]):
        item, moves = np.dtype((np.void, int(new.catalog.item_sizes[tensor]))), []
        for there, here in of_one_tensor:
            low = np.maximum(after.low[there], before.low[here])
            high = np.minimum(after.high[there], before.high[here])
            values = _part(source, item, before[here], were_at[here], low, high)
            place = _part(target, item, after[there], are_at[there], low, high)
            moves.append((place, values.copy() if source is target else values))
        for place, values in moves:
            place[...] = values


def _part(
    arena: HostArena, item: np.dtype[Any], block: BoxTable, offset: int, low: Ints, high: Ints
) -> NDArray[Any]:
    """Return a block's elements from `low` to `high`, in its tensor's coordinates."""
    whole: NDArray[Any] = np.ndarray(block.high - block.low, item, arena.array(), int(offset))
    return whole[tuple(map(slice, low - block.low, high - block.low))]


def _blocks_in(catalog: Catalog, tiling: Tiling) -> tuple[BoxTable, Ints]:
    """Return the blocks of those tensors that `catalog` has alike, as it numbers them."""
    boxes, offsets = tiling.blocks
    if tiling.catalog.key == catalog.key:
        return boxes, offsets
    specs = tiling.catalog.tensors.items()
    alike = (catalog.index[n] if catalog.tensors.get(n) == spec else -1 for n, spec in specs)
    numbers = np.fromiter(alike, np.int64)
    kept = numbers[boxes.tensor] >= 0
    return boxes[kept].renumber(numbers, catalog.dims), offsets[kept]
