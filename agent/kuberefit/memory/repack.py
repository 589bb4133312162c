"""Moves the contents of an arena to the places of another cut, so that they need no new pull."""

from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kuberefit.geometry.catalog import Catalog
from kuberefit.memory.host import HostArena
from kuberefit.planning.packing import Packing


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
