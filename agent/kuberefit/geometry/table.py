"""Many boxes at once. A large model has millions, so nothing here loops over them in Python."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kuberefit.errors import UnsupportedReshard
from kuberefit.geometry.box import Box
from kuberefit.geometry.catalog import Catalog, Ints

# One sorted int64 axis holds every tensor's coordinates, each tensor in a span of this length.
SPAN = 1 << 40
# Bounds the memory of a join. A 1T model on 4,096 ranks makes a few million pairs.
MAX_PAIRS = 1 << 26


@dataclass(frozen=True, eq=False)
class BoxTable:
    """Row i is the box from `low[i]` to `high[i]` of a catalog's tensor number `tensor[i]`.

    Tensors with fewer dims than the table are padded at the end with the range 0 to 1.
    """

    tensor: Ints
    low: Ints
    high: Ints

    @classmethod
    def of(cls, catalog: Catalog, boxes: Iterable[tuple[str, Box]]) -> BoxTable:
        dims, index = catalog.dims, catalog.index
        zeros, ones = (0,) * dims, (1,) * dims
        rows = [
            (index[name], *offset, *zeros[len(offset) :], *shape, *ones[len(shape) :])
            for name, (offset, shape) in boxes
        ]
        table = np.array(rows, np.int64).reshape(-1, 1 + 2 * dims)
        low = table[:, 1 : 1 + dims]
        return cls(table[:, 0], low, low + table[:, 1 + dims :])

    @classmethod
    def whole(cls, catalog: Catalog) -> BoxTable:
        """One box for each tensor that has any elements."""
        tensors = np.flatnonzero(catalog.sizes)
        return cls(tensors, 0 * catalog.shapes[tensors], catalog.shapes[tensors])

    @classmethod
    def concat(cls, tables: Sequence[BoxTable]) -> BoxTable:
        return cls(
            np.concatenate([table.tensor for table in tables]),
            np.concatenate([table.low for table in tables]),
            np.concatenate([table.high for table in tables]),
        )

    def __len__(self) -> int:
        return len(self.tensor)

    def __getitem__(self, rows: NDArray[Any] | slice) -> BoxTable:
        return BoxTable(self.tensor[rows], self.low[rows], self.high[rows])

    def boxes(self, catalog: Catalog) -> Iterator[tuple[str, Box]]:
        columns = self.tensor.tolist(), self.low.tolist(), (self.high - self.low).tolist()
        for tensor, offset, shape in zip(*columns, strict=True):
            name = catalog.names[tensor]
            dims = len(catalog.tensors[name].shape)
            yield name, Box(tuple(offset[:dims]), tuple(shape[:dims]))

    def volumes(self) -> Ints:
        volumes: Ints = (self.high - self.low).prod(axis=1)
        return volumes

    def nbytes(self, catalog: Catalog) -> Ints:
        return self.volumes() * catalog.item_sizes[self.tensor]

    def renumber(self, numbers: Ints, dims: int) -> BoxTable:
        """The same boxes in another catalog, where tensor i has become `numbers[i]`."""
        low, high = self.low[:, :dims], self.high[:, :dims]
        if (extra := dims - low.shape[1]) > 0:
            low = np.pad(low, ((0, 0), (0, extra)))
            high = np.pad(high, ((0, 0), (0, extra)), constant_values=1)
        return BoxTable(numbers[self.tensor], low, high)

    def twins(self) -> tuple[Ints, Ints]:
        """A stable order that puts equal boxes side by side, and where each run of them starts."""
        columns = np.column_stack([self.tensor, self.low, self.high])
        order = np.lexsort(columns.T[::-1])
        columns = columns[order]
        new = np.ones(len(order), bool)
        new[1:] = (columns[1:] != columns[:-1]).any(axis=1)
        return order, np.flatnonzero(new)

    def overlaps(self, other: BoxTable) -> tuple[Ints, Ints]:
        """The row numbers of every pair of boxes, one from each table, that share an element."""
        if not len(self) or not len(other):
            return np.empty(0, np.int64), np.empty(0, np.int64)
        dim = other._sparsest_dims(int(max(self.tensor.max(), other.tensor.max())) + 1)
        start, stop = other._along(dim)
        order = np.argsort(start, kind="stable")
        my_start, my_stop = self._along(dim)
        first = np.searchsorted(np.maximum.accumulate(stop[order]), my_start, "right")
        counts = np.maximum(np.searchsorted(start[order], my_stop) - first, 0)
        if counts.sum() > MAX_PAIRS:
            raise UnsupportedReshard(f"Boxes overlap in more than {MAX_PAIRS} places.")
        mine, nth = expand(counts)
        theirs = order[first[mine] + nth]
        meet = (self.low[mine] < other.high[theirs]) & (other.low[theirs] < self.high[mine])
        keep = meet.all(axis=1)
        return mine[keep], theirs[keep]

    def _sparsest_dims(self, tensors: int) -> Ints:
        """For each tensor, the dim along which its boxes pile up least."""
        reach = np.ones((tensors, self.low.shape[1]), np.int64)
        np.maximum.at(reach, self.tensor, self.high)
        total = [np.bincount(self.tensor, size, tensors) for size in (self.high - self.low).T]
        dims: Ints = (np.column_stack(total) / reach).argmin(axis=1)
        return dims

    def _along(self, dim: Ints) -> tuple[Ints, Ints]:
        at = np.arange(len(self)), dim[self.tensor]
        return self.tensor * SPAN + self.low[at], self.tensor * SPAN + self.high[at]


def expand(counts: Ints) -> tuple[Ints, Ints]:
    """Each i, `counts[i]` times over, and beside it 0, 1, 2 and so on."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
