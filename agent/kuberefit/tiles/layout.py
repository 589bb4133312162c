"""Cuts each trainer rank's shards into tiles, and proves that all ranks together leave no gap.

Shards are cut where readers' boxes begin and end, so that a reader pulls little that it does not
need. Where several ranks hold a shard, one copy is elected, and all readers take that one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kuberefit.errors import IncompleteRefit
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles.boxes import SPAN, Box, BoxTable, expand, subtract
from kuberefit.tiles.catalog import Catalog, TensorSpec

# Below this a tile costs more to post than its spare bytes would to read.
MIN_TILE_BYTES = 4096
# However small a tensor is, it may be cut into this many tiles.
FREE_TILES = 64


class Edges:
    """What readers ask of trainers, by tensor name, so that it outlives a change of catalog.

    `cuts` has the points at which their boxes begin and end, by name and dim. `wider` has the dtype
    of each tensor that an engine holds wider than `dtype=` would send it. With `ranks_pull`, some
    engine ranks pull whole tiles themselves. With `on_gpu`, some have their weights on a GPU.
    """

    def __init__(
        self,
        cuts: Mapping[tuple[str, int], Iterable[int]] | None = None,
        wider: Mapping[str, str] | None = None,
        ranks_pull: bool = False,
        on_gpu: bool = False,
    ) -> None:
        self.wider, self.ranks_pull, self.on_gpu = dict(wider or {}), ranks_pull, on_gpu
        self.cuts = {key: sorted(set(at)) for key, at in (cuts or {}).items()}
        # For the catalog with this key, which was the last that was cut.
        self._key = ""
        self._axes: list[Ints] = []

    @classmethod
    def of(
        cls, catalog: Catalog, needs: BoxTable, ranks_pull: bool = False, on_gpu: bool = False
    ) -> Edges:
        cuts = defaultdict(list)
        tensor = np.tile(needs.tensor, 2)
        for dim in range(catalog.dims):
            at = np.concatenate([needs.low[:, dim], needs.high[:, dim]])
            inner = (at > 0) & (at < catalog.shapes[tensor, dim])
            for key in np.unique(tensor[inner] * SPAN + at[inner]).tolist():
                cuts[catalog.names[key // SPAN], dim].append(key % SPAN)
        return cls(cuts, None, ranks_pull, on_gpu)

    @classmethod
    def union(cls, parts: Iterable[Edges]) -> Edges:
        cuts: dict[tuple[str, int], list[int]] = defaultdict(list)
        wider: dict[str, str] = {}
        ranks_pull = on_gpu = False
        for part in parts:
            wider |= part.wider
            ranks_pull |= part.ranks_pull
            on_gpu |= part.on_gpu
            for key, at in part.cuts.items():
                cuts[key] += at
        return cls(cuts, wider, ranks_pull, on_gpu)

    def includes(self, other: Edges) -> bool:
        return other is self or all(
            set(at).issubset(self.cuts.get(key, ())) for key, at in other.cuts.items()
        )

    def axes(self, catalog: Catalog) -> list[Ints]:
        """Return for each dim the cuts that are worth making, as sorted `tensor * SPAN + at`."""
        if catalog.key != self._key:
            keys: list[list[int]] = [[] for _ in range(catalog.dims)]
            for name in {name for name, _ in self.cuts} & catalog.tensors.keys():
                for dim, at in self._affordable(name, catalog.tensors[name]):
                    keys[dim] += [catalog.index[name] * SPAN + point for point in at]
            self._axes = [np.sort(np.array(axis, np.int64)) for axis in keys]
            self._key = catalog.key
        return self._axes

    def _affordable(self, name: str, spec: TensorSpec) -> Iterable[tuple[int, list[int]]]:
        nbytes = spec.nbytes
        budget = max(FREE_TILES, nbytes // MIN_TILE_BYTES)
        for dim, size in enumerate(spec.shape):
            at = [point for point in self.cuts.get((name, dim), ()) if 0 < point < size]
            if len(at) < budget:
                budget //= len(at) + 1
                yield dim, at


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


@dataclass(frozen=True, eq=False)
class Assembly:
    """Holds the layouts of all a version's ranks, joined under one catalog."""

    catalog: Catalog
    # Every rank's tiles. Rank r has those from `starts[r]` to `starts[r + 1]`.
    tiles: BoxTable
    starts: Ints
    # The tiles that readers take. Where ranks hold copies of a shard, all readers take the same.
    elected: Ints
    # The tiles that must agree wherever they overlap: all but the buffers' that nobody takes.
    compared: Ints

    def numbers(self, rows: Ints) -> Ints:
        """Return the numbers by which peers know the tiles at these rows."""
        ranks = np.searchsorted(self.starts, rows, "right") - 1
        return tile_numbers(ranks, rows - self.starts[ranks])

    def rows(self, numbers: Ints) -> Ints:
        rows: Ints = self.starts[trainer_ranks(numbers)] + layout_rows(numbers)
        return rows


def tile_numbers(ranks: Ints | int, rows: Ints) -> Ints:
    """Return the numbers of the tiles at these rows of these trainer ranks' layouts."""
    return ranks * (1 << 32) + rows


def trainer_ranks(numbers: Ints) -> Ints:
    return numbers >> 32


def layout_rows(numbers: Ints) -> Ints:
    return numbers & ((1 << 32) - 1)


def assemble(layouts: Sequence[Layout]) -> Assembly:
    """Join the ranks' layouts. Raise IncompleteRefit unless they cover every tensor."""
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
    is_buffer = np.array([name in catalog.buffers for name in catalog.names], bool)[shards.tensor]
    chosen[_elect(shards, shards.nbytes(catalog), holders, is_buffer)] = True
    chosen[_covered(catalog, shards, np.flatnonzero(chosen & is_buffer))] = False
    _prove_cover(catalog, shards[chosen])
    starts = np.cumsum([0, *map(len, tile_tables)])
    parent = np.concatenate(parents)
    elected, compared = (np.flatnonzero(each[parent]) for each in (chosen, chosen | ~is_buffer))
    return Assembly(catalog, BoxTable.concat(tile_tables), starts, elected, compared)


def _elect(shards: BoxTable, nbytes: Ints, holders: Ints, is_buffer: NDArray[np.bool_]) -> Ints:
    """Choose one copy of each shard. Those with the same first holder go round, largest first.

    A buffer's copies may differ, so they all come from the lowest rank, as in DDP's checkpoints.
    """
    order, starts = shards.twins()
    copies = np.diff(starts, append=len(order))
    first = order[starts]
    turn = np.empty(len(starts), np.int64)
    turn[np.lexsort([-nbytes[first], holders[first]])] = np.arange(len(starts))
    elected: Ints = order[starts + np.where(is_buffer[first], 0, turn % copies)]
    return elected


def _covered(catalog: Catalog, shards: BoxTable, rows: Ints) -> list[int]:
    """Find those of these shards that the ones before them, which are lower ranks', cover."""
    some = shards[rows]
    earlier = defaultdict(list)
    for mine, theirs in zip(*(each.tolist() for each in some.overlaps(some)), strict=True):
        if theirs < mine:
            earlier[mine].append(theirs)
    boxes = [box for _, box in some.boxes(catalog)] if earlier else []
    return [
        int(rows[mine])
        for mine, others in earlier.items()
        if not subtract([boxes[mine]], (boxes[other] for other in others))
    ]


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
