"""All trainer ranks' layouts as one table, with the proof that it leaves no gap."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kuberefit.errors import IncompleteRefit
from kuberefit.geometry.box import Box, subtract
from kuberefit.geometry.catalog import Catalog, Ints
from kuberefit.geometry.table import BoxTable
from kuberefit.planning.tiling import Layout


@dataclass(frozen=True, eq=False)
class Assembly:
    catalog: Catalog
    # Every rank's tiles. Rank r has those from `starts[r]` to `starts[r + 1]`.
    tiles: BoxTable
    starts: Ints
    # The tiles that readers take. Where ranks hold copies of a shard, all readers take the same
    # copy, so replicas agree even if the copies do not.
    elected: Ints

    def ranks(self, tiles: Ints) -> Ints:
        return np.searchsorted(self.starts, tiles, "right") - 1


def assemble(layouts: Sequence[Layout]) -> Assembly:
    """Raises IncompleteRefit unless the shards cover every element of every tensor."""
    catalog = Catalog.merge(layout.catalog for layout in layouts)
    numbers = {
        key: np.array([catalog.index[name] for name in part.names], np.int64)
        for key, part in {id(layout.catalog): layout.catalog for layout in layouts}.items()
    }
    shard_tables, tile_tables, parents = [], [], []
    count = 0
    for layout in layouts:
        renumbering = numbers[id(layout.catalog)], catalog.dims
        shard_tables.append(layout.shards.renumber(*renumbering))
        tile_tables.append(layout.tiles.renumber(*renumbering))
        parents.append(layout.parents + count)
        count += len(layout.shards)
    shards = BoxTable.concat(shard_tables)
    chosen = np.zeros(len(shards), bool)
    holders = np.repeat(np.arange(len(layouts)), [len(table) for table in shard_tables])
    chosen[_elect(shards, shards.nbytes(catalog), holders)] = True
    _prove_cover(catalog, shards[chosen])
    starts = np.cumsum([0, *map(len, tile_tables)])
    elected = np.flatnonzero(chosen[np.concatenate(parents)])
    return Assembly(catalog, BoxTable.concat(tile_tables), starts, elected)


def _elect(shards: BoxTable, nbytes: Ints, holders: Ints) -> Ints:
    """One copy of each shard. Shards with the same first holder are dealt out, largest first."""
    order, starts = shards.twins()
    copies = np.diff(starts, append=len(order))
    first = order[starts]
    turn = np.empty(len(starts), np.int64)
    turn[np.lexsort([-nbytes[first], holders[first]])] = np.arange(len(starts))
    elected: Ints = order[starts + turn % copies]
    return elected


def _prove_cover(catalog: Catalog, shards: BoxTable) -> None:
    held = np.zeros(len(catalog.tensors), np.int64)
    np.add.at(held, shards.tensor, shards.volumes())
    # Volumes prove nothing where shards overlap, so those tensors are taken apart box by box.
    mine, theirs = shards.overlaps(shards)
    doubtful = held != catalog.shapes.prod(axis=1)
    doubtful[shards.tensor[mine[mine != theirs]]] = True
    boxes: dict[str, list[Box]] = {catalog.names[n]: [] for n in np.flatnonzero(doubtful).tolist()}
    for name, box in shards[doubtful[shards.tensor]].boxes(catalog):
        boxes[name].append(box)
    for name, own in boxes.items():
        if gaps := subtract([Box.whole(catalog.tensors[name].shape)], own):
            raise IncompleteRefit(
                f"There is a gap between the shards of {name} ({catalog.tensors[name]}): no "
                f"trainer rank holds {gaps[0]}. Check each rank's offsets, and world_size."
            )
