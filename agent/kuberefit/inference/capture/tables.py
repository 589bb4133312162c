"""Follows elements through an index by a fixed table, such as `weight[order]` or a flip.

Such a copy has no strides. It is cut into pieces of the source, in each of which an element's
destination is a sum of one offset for each axis. A row that the table repeats is in several pieces,
and one that it skips is in none.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from kuberefit.inference.layouts.maps import LayoutMap
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles.views import MAX_PIECES, Lattice, View

# The most entries in all the axes of one copy. Beyond that, the tables would rival the weights.
MAX_ENTRIES = 1 << 19


class Offsets(NamedTuple):
    """Says where each element of a dense tensor goes: to `base` plus its entry on each axis."""

    base: int
    # Arrays of int64 that start from 0, as bytes so that copies can be compared and hashed.
    packed: tuple[bytes, ...]

    @classmethod
    def of(cls, base: int, axes: Sequence[Ints]) -> "Offsets":
        lows = [int(axis.min()) for axis in axes]
        packed = (_shared((axis - low).tobytes()) for axis, low in zip(axes, lows, strict=True))
        return cls(base + sum(lows), tuple(packed))

    @property
    def axes(self) -> list[Ints]:
        return [np.frombuffer(axis, np.int64) for axis in self.packed]

    @property
    def end(self) -> int:
        return self.base + 1 + sum(int(axis.max()) for axis in self.axes)

    def after(self, inner: "Offsets") -> "Offsets | None":
        """Follow `inner`, which leads into this tensor. None if two of its axes meet in one."""
        axes, moved, found = self.axes, set[int](), []
        shape, first = [len(axis) for axis in axes], inner.base + sum(a[0] for a in inner.axes)
        for axis in inner.axes:
            indices = np.unravel_index(first + axis - axis[0], shape)
            varying = {dim for dim, own in enumerate(indices) if (own != own[0]).any()}
            if moved & varying:
                return None
            moved |= varying
            found.append(np.sum([own[at] for own, at in zip(axes, indices, strict=True)], axis=0))
        return Offsets.of(self.base + int(found[0][0]), [axis - axis[0] for axis in found])


@lru_cache(maxsize=256)
def _shared(packed: bytes) -> bytes:
    """Return one object for equal tables, since a model's layers are alike."""
    return packed


@lru_cache(maxsize=256)
def layout_map(packed: tuple[bytes, ...], item_size: int) -> LayoutMap:
    nibbles = 2 * item_size
    axes = (np.frombuffer(axis, np.int64) * nibbles for axis in packed)
    return LayoutMap((*axes, np.arange(nibbles)))


def spans(indices: Ints) -> list[range]:
    """Cut indices, which are distinct and ascending, into evenly spaced parts."""
    steps = np.diff(indices)
    if len(steps) and (steps == steps[0]).all():
        return [range(indices[0], indices[-1] + 1, steps[0])]
    breaks = np.flatnonzero(steps > 1)
    firsts, lasts = indices[np.append(0, breaks + 1)], indices[np.append(breaks, -1)]
    return list(map(range, firsts.tolist(), (lasts + 1).tolist()))


def within(view: View, dim: int, span: range) -> View:
    offset, shape, strides = view.narrow(dim, span.start, len(span))
    return View(offset, shape, (*strides[:dim], strides[dim] * span.step, *strides[dim + 1 :]))


def pieces(
    lattice: Lattice, tables: Sequence[Ints | None], parent: View
) -> list[tuple[View, View, Offsets | None]] | None:
    """Cut a lattice in `parent[tables]` into parts of `parent`, each with its destination.

    With offsets, the destination is in the tensor that they map. Returns None for too many parts.
    """
    choices = [_axis(lattice, dim, table) for dim, table in enumerate(tables)]
    if not 0 < math.prod(map(len, choices)) <= MAX_PIECES:
        return None
    found: list[tuple[View, View, Offsets | None]] = []
    for chosen in product(*choices):
        view, axes = parent, [offsets for _, offsets in chosen]
        for dim, (span, _) in enumerate(chosen):
            view = within(view, dim, span)
        steps = [np.unique(np.diff(axis)) for axis in axes]
        if all(len(own) < 2 and (own > 0).all() for own in steps):
            start = lattice.target + sum(int(axis[0]) for axis in axes)
            strides = tuple(int(own.sum()) for own in steps)
            found.append((view, View(start, view.shape, strides), None))
        else:
            found.append((view, View.dense(view.shape), Offsets.of(lattice.target, axes)))
    return found


def _axis(lattice: Lattice, dim: int, table: Ints | None) -> list[tuple[range, Ints]]:
    """List the spans of the parent that one axis reads, with their offsets. Empty if too many."""
    indices, offsets = np.array([lattice.origin[dim]]), np.array([0])
    for run in (run for run in lattice.runs if run.dim == dim):
        if len(indices) * run.size > MAX_ENTRIES:
            return []
        indices = np.add.outer(indices, np.arange(run.size) * run.step).ravel()
        offsets = np.add.outer(offsets, np.arange(run.size) * run.to).ravel()
    indices, found = indices if table is None else table[indices], list[tuple[range, Ints]]()
    while len(indices):  # Each round takes one of every repeated index.
        distinct, firsts = np.unique(indices, return_index=True)
        if len(found) + len(own := spans(distinct)) > MAX_PIECES:
            return []
        found += zip(own, np.split(offsets[firsts], np.cumsum([*map(len, own)])), strict=False)
        indices, offsets = np.delete(indices, firsts), np.delete(offsets, firsts)
    return found
