"""A holder's shards, cut into tiles."""

from dataclasses import dataclass

import numpy as np

from kuberefit.geometry.catalog import Catalog, Ints
from kuberefit.geometry.table import SPAN, BoxTable, expand
from kuberefit.planning.edges import Edges

# Large enough for a link's full rate, and small enough to be digested while it is still in cache.
TILE_BYTES = 2 << 20


@dataclass(frozen=True, eq=False)
class Layout:
    """One trainer rank's shards and tiles. Tile i is cut from shard `parents[i]`."""

    catalog: Catalog
    shards: BoxTable
    tiles: BoxTable
    parents: Ints


def cut(catalog: Catalog, shards: BoxTable, edges: Edges) -> Layout:
    tiles, parents = shards, np.arange(len(shards))
    for dim, axis in enumerate(edges.axes(catalog)):
        if len(axis):
            tiles, owner = _at_edges(tiles, dim, axis)
            parents = parents[owner]
    for dim in range(catalog.dims):
        tiles, owner = _to_size(tiles, dim, tiles.nbytes(catalog))
        parents = parents[owner]
    return Layout(catalog, shards, tiles, parents)


def _at_edges(boxes: BoxTable, dim: int, axis: Ints) -> tuple[BoxTable, Ints]:
    origin = boxes.tensor * SPAN
    first = np.searchsorted(axis, origin + boxes.low[:, dim], "right")
    inside = np.searchsorted(axis, origin + boxes.high[:, dim]) - first
    owner, nth = expand(inside + 1)
    parts = boxes[owner]
    edge = first[owner] + nth
    later, earlier = nth > 0, nth < inside[owner]
    parts.low[later, dim] = axis[edge[later] - 1] % SPAN
    parts.high[earlier, dim] = axis[edge[earlier]] % SPAN
    return parts, owner


def _to_size(boxes: BoxTable, dim: int, nbytes: Ints) -> tuple[BoxTable, Ints]:
    extent = boxes.high[:, dim] - boxes.low[:, dim]
    step = np.maximum(TILE_BYTES // (nbytes // extent), 1)
    owner, nth = expand(-(-extent // step))
    parts = boxes[owner]
    parts.low[:, dim] += nth * step[owner]
    parts.high[:, dim] = np.minimum(parts.low[:, dim] + step[owner], parts.high[:, dim])
    return parts, owner
