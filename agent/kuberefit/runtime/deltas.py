"""The holder's half of deltas: whether patches pay, and writing them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kuberefit.buffers import patches
from kuberefit.buffers.memory import Buffer, view_at
from kuberefit.geometry.catalog import Ints

# Finding the changes and applying them runs at about twice this, and delays the commit.
BREAK_EVEN_BYTES_PER_SECOND = 1e9
# If none of this many tiles from all over the model has a patch, the rest are not tried.
SAMPLE = 8


class Tiles(NamedTuple):
    addresses: Ints
    sizes: Ints
    item_sizes: Ints

    def elements(self, tile: int) -> NDArray[Any]:
        return patches.elements(*(int(column[tile]) for column in self))


def pays(slowest_rate: float) -> bool:
    return 0 < slowest_rate < BREAK_EVEN_BYTES_PER_SECOND


def room_for(tiles: Tiles) -> int:
    return int(tiles.sizes.sum() * patches.MAX_SHARE) + 1


def write(old: Tiles, new: Tiles, changed: Ints, out: Buffer) -> tuple[Ints, Ints]:
    """Returns each tile's patch's offset in `out`, and its size, or 0 if it has none."""
    offsets, sizes = np.zeros((2, len(new.sizes)), np.int64)
    large = changed[new.sizes[changed] * 2 >= new.sizes[changed].max(initial=0)]
    sample = large[:: max(len(large) // SAMPLE, 1)].tolist()
    if len(large) > SAMPLE and not any(
        patches.make(old.elements(t), new.elements(t)) for t in sample
    ):
        return offsets, sizes
    end = 0
    for tile in changed.tolist():
        patch = patches.make(old.elements(tile), new.elements(tile))
        view_at(out.address + end, len(patch))[:] = patch
        offsets[tile], sizes[tile] = end, len(patch)
        end += len(patch)
    return offsets, sizes
