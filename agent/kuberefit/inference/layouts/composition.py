"""Composes a layout map with a copy's view, into one table for rows and one for columns.

The copy is walked in the order in which its source lies, and cut into rows. A map is a sum over the
parameter's axes, so a row's offset and a column's add up only if no axis changes with both. Copies
that differ only in an outer index, such as the expert, share their tables.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from kuberefit.errors import InstallFailed
from kuberefit.inference.layouts.maps import LayoutMap, Mapped
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles.views import dense_strides

# The most rows, and nibbles in a row, for which tables are worked out.
MAX_ROWS, MAX_COLUMNS = 1 << 22, 1 << 20
# A longer piece, in nibbles, would be no quicker to copy.
MAX_PIECE = 1 << 13


class _Dim(NamedTuple):
    size: int
    # In nibbles of the parameter.
    stride: int


@dataclass(frozen=True, eq=False)
class Tables:
    """Places a copy's nibbles. `MappedTiles` describes the fields that it has too."""

    rows: Ints
    pitch: int
    columns: Ints
    shift: int
    # The lowest and the highest offset of a nibble.
    reach: tuple[int, int]

    @property
    def row_size(self) -> int:
        return (len(self.columns) << self.shift) // 2

    @cached_property
    def splits_bytes(self) -> bool:
        """Whether some live byte has only one of its nibbles from a row with an even offset."""
        if self.shift:
            return False
        odd = self.pitch % 2 or (self.rows % 2).any()
        return bool(odd or 2 * len(np.unique(self.columns // 2)) != len(self.columns))

    def row_offsets(self, count: int) -> Ints:
        planes, rows = np.divmod(np.arange(count), len(self.rows))
        offsets: Ints = planes * self.pitch + self.rows[rows]
        return offsets


class Composition(NamedTuple):
    """Where one copy goes: tables, and the offset from which theirs count."""

    tables: Tables
    start: int


def walking_order(source: Tensor) -> list[int]:
    """Return the source's dimensions in the order in which they lie, outermost first."""
    return sorted(range(source.ndim), key=source.stride().__getitem__, reverse=True)


def compose(to: Mapped, source: Tensor) -> Composition | None:
    """Place a copy that is not empty, or return None if its tables would be too large."""
    if (composer := _composers.get(to.map)) is None:
        composer = _composers[to.map] = _Composer(to.map.axes)
    if found := composer.compose(to.view, walking_order(source)):
        low, high = found.tables.reach
        if found.start + low < 0 or found.start + high >= 2 * to.live.numel():
            raise InstallFailed(f"The layout map of {to.owner} leads outside its live tensor.")
    return found


class StrideMaps:
    """Makes maps for strided destinations that the fused pass cannot walk, such as transposes."""

    def __init__(self) -> None:
        self._maps: dict[object, tuple[Tensor, LayoutMap, int]] = {}

    def mapped(self, destination: Tensor) -> Mapped:
        """Describe a destination that is not empty. It has no owner, and so no module to trust."""
        shape, strides, size = destination.shape, destination.stride(), destination.itemsize
        if (key := (shape, strides, destination.dtype)) not in self._maps:
            axes = [
                np.arange(n) * (2 * size * step) for n, step in zip(shape, strides, strict=True)
            ]
            view = torch.empty(shape, dtype=destination.dtype, device="meta")
            nbytes = sum(int(axis[-1]) for axis in axes) // 2 + size
            self._maps[key] = view, LayoutMap((*axes, np.arange(2 * size))), nbytes
        view, layout, nbytes = self._maps[key]
        live = torch.empty(0, dtype=torch.uint8, device=destination.device)
        offset = int(destination.storage_offset()) * size
        live.set_(destination.untyped_storage(), offset, (nbytes,), (1,))
        return Mapped(view, layout, live, None)


class _Composer:
    """Composes one map with views, and keeps the tables for as long as the map lives."""

    def __init__(self, axes: Sequence[Ints]) -> None:
        self._axes = axes
        self._shape = tuple(map(len, axes))
        self._strides = dense_strides(self._shape)
        # Their starts leave out the outer axes.
        self._found: dict[object, Composition | None] = {}
        self._arrays: dict[bytes, Ints] = {}

    def compose(self, view: Tensor, order: list[int]) -> Composition | None:
        item, shape, strides = 2 * view.itemsize, view.shape, view.stride()
        dims = (*((shape[d], strides[d] * item) for d in order), (item, 1))
        offset, extent = int(view.storage_offset()) * item, sum((n - 1) * s for n, s in dims)
        # The outer axes, along which the view stays at one index, only move its start.
        start = outer = 0
        while offset % (stride := self._strides[outer]) + extent < stride:
            index, offset = divmod(offset, stride)
            start += int(self._axes[outer][index])
            outer += 1
        if (key := (dims, offset, outer)) not in self._found:
            self._found[key] = self._tabulate(self._split(dims), offset, outer, item)
        found = self._found[key]
        return found and Composition(found.tables, found.start + start)

    def _split(self, dims: Sequence[tuple[int, int]]) -> list[_Dim]:
        """Join the dimensions that continue each other, and cut them where the axes end."""
        joined: list[_Dim] = []
        for size, stride in dims:
            if joined and joined[-1].stride == size * stride:
                joined[-1] = _Dim(joined[-1].size * size, stride)
            elif size > 1:
                joined.append(_Dim(size, stride))
        split = []
        for size, stride in joined:
            for edge in self._strides:
                if 0 < stride < edge < size * stride and edge % stride == size * stride % edge == 0:
                    split.append(_Dim(size * stride // edge, edge))
                    size = edge // stride
            split.append(_Dim(size, stride))
        return split

    def _tabulate(self, dims: list[_Dim], offset: int, outer: int, item: int) -> Composition | None:
        """Try each cut into rows and columns, beginning with that which has the smallest tables."""
        sizes = [dim.size for dim in dims]
        cuts = [(math.prod(sizes[:n]), math.prod(sizes[n:]), n) for n in range(len(dims))]
        for height, width, cut in sorted(cuts, key=lambda each: each[0] + each[1]):
            if height <= MAX_ROWS and width <= MAX_COLUMNS and width % item == 0:
                rows, down = self._follow(dims[:cut], offset, outer)
                columns, across = self._follow(dims[cut:], offset, outer)
                if down.isdisjoint(across):
                    return self._compress(rows, columns, sizes[:cut], outer)
        return None

    def _follow(self, dims: list[_Dim], offset: int, outer: int) -> tuple[Ints, set[int]]:
        """Return the live offsets along these dimensions, and the axes whose indices change."""
        flat = np.array([offset])
        for size, stride in dims:
            flat = (flat[:, None] + np.arange(size) * stride).ravel()
        offsets, changing = np.zeros_like(flat), set()
        for axis, indices in enumerate(np.unravel_index(flat, self._shape[outer:]), outer):
            offsets += self._axes[axis][indices]
            if (indices != indices[0]).any():
                changing.add(axis)
        return offsets, changing

    def _compress(self, rows: Ints, columns: Ints, row_dims: list[int], outer: int) -> Composition:
        """Keep one column for each piece, and one period of the rows."""
        rows = rows - rows[0]
        breaks = np.flatnonzero(np.diff(columns, prepend=columns[0]) != 1)
        edges = [rows, breaks, columns[breaks], *self._axes[:outer], [len(columns), MAX_PIECE]]
        bits = int(np.bitwise_or.reduce(np.concatenate(edges)))
        piece = bits & -bits
        # So copies that begin in different rows share a table. Its entries keep their parity.
        start = int(columns[0]) // 2 * 2
        columns = columns - start
        reach = int(rows.min() + columns.min()), int(rows.max() + columns.max())
        for dim in range(len(row_dims), -1, -1):
            period = math.prod(row_dims[dim:])
            steps = rows[period:] - rows[:-period]
            if (steps == steps[:1]).all():
                break
        rows, columns = self._shared(rows[:period]), self._shared(columns[::piece])
        pitch, shift = int(steps[:1].sum()), piece.bit_length() - 1
        return Composition(Tables(rows, pitch, columns, shift, reach), start)

    def _shared(self, table: Ints) -> Ints:
        data = table.astype(np.int64).tobytes()
        return self._arrays.setdefault(data, np.frombuffer(data, np.int64))


_composers: WeakKeyDictionary[LayoutMap, _Composer] = WeakKeyDictionary()
