"""Rectangular parts of tensors, one at a time and in tables of millions."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kuberefit.errors import UnsupportedReshard
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles.catalog import Catalog

_FEW = 8
# One sorted int64 axis holds every tensor's coordinates, each tensor in a span of this length.
SPAN = 1 << 40
# Bounds the memory of a join. A 1T model on 4,096 ranks makes a few million pairs.
MAX_PAIRS = 1 << 26


class Box(NamedTuple):
    """A box is a rectangular part of a tensor, counted in elements."""

    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Box:
        return cls((0,) * len(shape), tuple(shape))

    @classmethod
    def between(cls, low: Sequence[int], high: Sequence[int]) -> Box:
        return cls(tuple(low), tuple(b - a for a, b in zip(low, high, strict=True)))

    @property
    def end(self) -> tuple[int, ...]:
        return tuple(a + n for a, n in zip(self.offset, self.shape, strict=True))

    @property
    def volume(self) -> int:
        return math.prod(self.shape)

    def intersect(self, other: Box) -> Box | None:
        """Return the elements in both boxes, or None if there are none."""
        common = Box.between(
            tuple(map(max, self.offset, other.offset)), tuple(map(min, self.end, other.end))
        )
        return common if all(n > 0 for n in common.shape) else None

    def minus(self, other: Box) -> list[Box]:
        """Return disjoint boxes that make up what `other` leaves of this one."""
        common = self.intersect(other)
        if common is None:
            return [self]
        rest = []
        low, high = list(self.offset), list(self.end)
        for dim, (start, stop) in enumerate(zip(common.offset, common.end, strict=True)):
            if low[dim] < start:
                rest.append(Box.between(low, [*high[:dim], start, *high[dim + 1 :]]))
            if stop < high[dim]:
                rest.append(Box.between([*low[:dim], stop, *low[dim + 1 :]], high))
            low[dim], high[dim] = start, stop
        return rest

    def within(self, outer: Box) -> tuple[slice, ...]:
        """Return the index that picks this box from a tensor which holds `outer`."""
        return tuple(
            slice(a - origin, a - origin + n)
            for a, n, origin in zip(self.offset, self.shape, outer.offset, strict=True)
        )

    def __str__(self) -> str:
        return f"[{', '.join(f'{a}:{b}' for a, b in zip(self.offset, self.end, strict=True))}]"


def subtract(boxes: list[Box], others: Iterable[Box]) -> list[Box]:
    """Return disjoint boxes that make up what `others` leave of `boxes`."""
    ordered = sorted(others)
    return [rest for box in boxes for rest in _without(box, ordered)]


def _without(box: Box, ordered: list[Box]) -> list[Box]:
    """Subtract sorted boxes, the middle one first, which halves the rest if they are adjacent."""
    if not (near := [other for other in ordered if box.intersect(other)]):
        return [box]
    middle = near.pop(len(near) // 2)
    return [rest for part in box.minus(middle) for rest in _without(part, near)]


def disjoint(boxes: Sequence[Box]) -> list[list[Box]]:
    """Return, for each box, the parts of it that no earlier one has."""
    index = BoxIndex(boxes)
    return [
        subtract([box], (boxes[other] for other in index.meeting(box) if other < number))
        for number, box in enumerate(boxes)
    ]


class BoxIndex:
    """Finds those of one tensor's boxes that meet a given box, without looking at them all."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        self._boxes, self._order = boxes, list(range(len(boxes)))
        # The dim that they are sorted along. A few boxes are not worth sorting.
        self._dim: int | None = None
        if len(boxes) > _FEW and boxes[0].shape:
            self._dim = dim = min(range(len(boxes[0].shape)), key=self._depth)
            self._order.sort(key=lambda number: boxes[number].offset[dim])
            self._starts = [boxes[number].offset[dim] for number in self._order]
            self._reach = list(accumulate((boxes[n].end[dim] for n in self._order), max))

    def meeting(self, box: Box) -> list[int]:
        """Return the numbers of the boxes that meet `box`, in ascending order."""
        near = self._order
        if (dim := self._dim) is not None:
            first = bisect_right(self._reach, box.offset[dim])
            near = sorted(near[first : bisect_left(self._starts, box.end[dim])])
        return [number for number in near if box.intersect(self._boxes[number])]

    def _depth(self, dim: int) -> float:
        """Measure how many boxes lie over one another, on average, along this dim."""
        total = sum(box.shape[dim] for box in self._boxes)
        return total / max(1, *(box.end[dim] for box in self._boxes))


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
        """Make one box for each tensor that has any elements."""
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
        """Return the same boxes in another catalog, where tensor i has become `numbers[i]`."""
        low, high = self.low[:, :dims], self.high[:, :dims]
        if (extra := dims - low.shape[1]) > 0:
            low = np.pad(low, ((0, 0), (0, extra)))
            high = np.pad(high, ((0, 0), (0, extra)), constant_values=1)
        return BoxTable(numbers[self.tensor], low, high)

    def twins(self) -> tuple[Ints, Ints]:
        """Return a stable order that puts equal boxes side by side, and where each run starts."""
        columns = np.column_stack([self.tensor, self.low, self.high])
        order = np.lexsort(columns.T[::-1])
        columns = columns[order]
        new = np.ones(len(order), bool)
        new[1:] = (columns[1:] != columns[:-1]).any(axis=1)
        return order, np.flatnonzero(new)

    def overlaps(self, other: BoxTable) -> tuple[Ints, Ints]:
        """Return the rows of every pair of boxes, one from each table, that share an element."""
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
        """Find, for each tensor, the dim along which its boxes pile up least."""
        reach = np.ones((tensors, self.low.shape[1]), np.int64)
        np.maximum.at(reach, self.tensor, self.high)
        total = [np.bincount(self.tensor, size, tensors) for size in (self.high - self.low).T]
        dims: Ints = (np.column_stack(total) / reach).argmin(axis=1)
        return dims

    def _along(self, dim: Ints) -> tuple[Ints, Ints]:
        at = np.arange(len(self)), dim[self.tensor]
        return self.tensor * SPAN + self.low[at], self.tensor * SPAN + self.high[at]


def expand(counts: Ints) -> tuple[Ints, Ints]:
    """Repeat each i `counts[i]` times, and number the repeats of each from 0."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
