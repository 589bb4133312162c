"""Finds where strided views of flat memory fall in a tensor, and whether they overlap.

A view can wrap round a tensor's rows, so it is split into lattices, each of which steps evenly
along every dim. Where that takes over MAX_PIECES, a function says so or covers more, never less.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice, pairwise, product
from operator import mul
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kuberefit.tiles.boxes import Box, subtract

# A view that breaks into more pieces than this is too ragged to be worth following exactly.
MAX_PIECES = 256


@lru_cache(maxsize=4096)
def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(n, 1) for n in shape[dim + 1 :]) for dim in range(len(shape)))


class View(NamedTuple):
    """Describes a strided view of flat memory, in elements, as torch does."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def dense(cls, shape: tuple[int, ...]) -> View:
        return cls(0, shape, dense_strides(shape))

    @property
    def empty(self) -> bool:
        return 0 in self.shape

    @property
    def end(self) -> int:
        """One past the last element of a view that is not empty."""
        return self.offset + _extent(self.shape, self.strides)

    def narrow(self, dim: int, start: int, length: int) -> View:
        offset, shape, strides = self
        return View(
            offset + start * strides[dim], (*shape[:dim], length, *shape[dim + 1 :]), strides
        )

    def permute(self, dims: Sequence[int]) -> View:
        offset, shape, strides = self
        return View(offset, tuple(shape[d] for d in dims), tuple(strides[d] for d in dims))

    def broadcast(self, shape: tuple[int, ...]) -> View | None:
        """Repeat this view to fill `shape`, or return None if it does not fit."""
        extra = len(shape) - len(self.shape)
        if extra < 0 or any(
            n not in (1, m) for n, m in zip(self.shape, shape[extra:], strict=True)
        ):
            return None
        kept = (0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True))
        return View(self.offset, shape, (0,) * extra + tuple(kept))

    def subdivide(self, parts: int) -> View:
        """View the same memory in units `parts` times smaller, which make a new last dimension."""
        strides = (*(stride * parts for stride in self.strides), 1)
        return View(self.offset * parts, (*self.shape, parts), strides)


@lru_cache(maxsize=4096)
def _extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


class Stride(NamedTuple):
    """`size` elements that lie `step` apart in a tensor's `dim`, and `to` apart in the target."""

    step: int
    size: int
    to: int
    dim: int = 0


class Lattice(NamedTuple):
    """Evenly spaced elements of a tensor, each paired with a place in some target memory."""

    origin: tuple[int, ...]
    target: int
    runs: tuple[Stride, ...]

    @property
    def bounds(self) -> Box:
        shape = [1] * len(self.origin)
        for run in self.runs:
            if run.step:
                shape[run.dim] += (run.size - 1) * run.step
        return Box(self.origin, tuple(shape))

    @property
    def count(self) -> int:  # type: ignore[override]
        """The number of distinct elements."""
        return min(self.bounds.volume, math.prod(run.size for run in self.runs if run.step))

    def boxes(self) -> list[Box]:
        """Return boxes around the elements. They leave out the gaps where that takes few boxes."""
        spans, budget = [], MAX_PIECES // 2
        for dim, (start, whole) in enumerate(zip(*self.bounds, strict=True)):
            starts, length = [start], 1
            for run in sorted(run for run in self.runs if run.dim == dim):
                if run.step <= length:
                    length += (run.size - 1) * run.step
                elif len(starts) * run.size <= budget:
                    starts = [a + i * run.step for i in range(run.size) for a in starts]
                else:
                    starts, length = [start], whole
                    break
            if length == 1 and dim == len(self.origin) - 1:  # single columns are never worth it
                starts, length = [start], whole
            budget //= len(starts)
            spans.append([(a, length) for a in starts])
        return [Box(tuple(a for a, _ in c), tuple(n for _, n in c)) for c in product(*spans)]

    def clip(self, box: Box) -> list[Lattice]:
        """Return the elements that lie inside `box`."""
        if all(run.step == 1 for run in self.runs):
            by_dim = {run.dim: run for run in self.runs}
            if len(by_dim) == len(self.runs):
                return self._clip_box(box, by_dim)
        parts = [Lattice((), self.target, tuple(run for run in self.runs if not run.step))]
        for dim, (start, low, size) in enumerate(zip(self.origin, *box, strict=True)):
            runs = sorted((r for r in self.runs if r.dim == dim and r.step), reverse=True)
            parts = [
                Lattice((*part.origin, first), part.target + moved, (*part.runs, *kept))
                for first, moved, kept in _clip(start, 0, runs, low, low + size)
                for part in parts
            ]
        return parts

    def _clip_box(self, box: Box, by_dim: dict[int, Stride]) -> list[Lattice]:
        """Clip a lattice that is itself a box, which is the usual case and a few times faster."""
        origin, target, runs = [], self.target, []
        for dim, (start, low, size) in enumerate(zip(self.origin, *box, strict=True)):
            _, length, to, _ = by_dim.get(dim, (1, 1, 0, dim))
            first, past = max(start, low), min(start + length, low + size)
            if first >= past:
                return []
            origin.append(first)
            target += (first - start) * to
            runs.append(Stride(1, past - first, to, dim))
        return [Lattice(tuple(origin), target, tuple(runs))]

    def views(self, holder: View, corner: Sequence[int]) -> tuple[View, View]:
        """View the elements in `holder`, which has the tensor from `corner`, and in the target."""
        offset = holder.offset
        for at, low, stride in zip(self.origin, corner, holder.strides, strict=True):
            offset += (at - low) * stride
        shape = tuple([run.size for run in self.runs])
        strides = tuple([run.step and run.step * holder.strides[run.dim] for run in self.runs])
        return View(offset, shape, strides), View(
            self.target, shape, tuple([r.to for r in self.runs])
        )


def place(view: View, shape: tuple[int, ...], target: View) -> list[Lattice] | None:
    """Find where `view` falls in a dense tensor of `shape`, element by element with `target`.

    Returns None if the view is too ragged.
    """
    found = _placed(view, shape, target.strides)
    if found is None:
        return None
    return [Lattice(origin, at + target.offset, runs) for origin, at, runs in found]


@lru_cache(maxsize=4096)
def footprint(view: View, shape: tuple[int, ...]) -> tuple[tuple[Box, ...], int]:
    """Return boxes that cover `view` in a dense tensor of `shape`, and its distinct elements."""
    lattices = _placed(view, shape, (0,) * len(view.shape))
    if lattices is not None:
        boxes = tuple(box for lattice in lattices for box in lattice.boxes())
        return boxes, sum(lattice.count for lattice in lattices)
    row = math.prod(shape[1:])
    low, high = view.offset // row, (view.end - 1) // row + 1
    rows = Box((low, *(0 for _ in shape[1:])), (high - low, *shape[1:]))
    return (rows,), min(rows.volume, math.prod(view.shape))


@lru_cache(maxsize=4096)
def _placed(view: View, shape: tuple[int, ...], to: tuple[int, ...]) -> list[Lattice] | None:
    if view.empty:
        return []
    runs = [Stride(*run) for run in zip(view.strides, view.shape, to, strict=True) if run[1] > 1]
    found = list(islice(_place(view.offset, 0, runs, shape), MAX_PIECES + 1))
    return found if len(found) <= MAX_PIECES else None


def _place(
    offset: int, target: int, runs: list[Stride], shape: tuple[int, ...]
) -> Iterator[Lattice]:
    if len(shape) <= 1:
        yield Lattice((offset,) if shape else (), target, tuple(runs))
        return
    row, dim = shape[-1], len(shape) - 1
    for start, moved, part in _within_rows(offset, target, runs, row):
        inner = [run._replace(dim=dim) for run in part if run.step % row]
        outer = [run._replace(step=run.step // row) for run in part if not run.step % row]
        for origin, at, placed in _place(start // row, moved, outer, shape[:-1]):
            yield Lattice((*origin, start % row), at, (*placed, *inner))


_Part = tuple[int, int, list[Stride]]


def _within_rows(offset: int, target: int, runs: list[Stride], row: int) -> Iterator[_Part]:
    """Split until every run either steps by whole rows or stays inside one."""
    runs = [run for run in runs if run.size > 1]
    inner = [run for run in runs if run.step % row]
    reach = sum((run.size - 1) * run.step for run in inner)
    if offset % row + reach < row:
        yield offset, target, runs
        return
    step, size, to, _ = widest = max(inner)
    runs.remove(widest)
    reach -= (size - 1) * step
    period = row // math.gcd(step, row)
    done = 0
    while done < size:
        if size - done > period:
            periods = (size - done) // period
            count, part = periods * period, [Stride(step * period, periods, to * period)]
            part.append(Stride(step, period, to))
        else:
            room = row - 1 - (offset + done * step) % row - reach
            count = min(size - done, max(room, 0) // step + 1)
            part = [Stride(step, count, to)]
        yield from _within_rows(offset + done * step, target + done * to, runs + part, row)
        done += count


def _clip(start: int, target: int, runs: list[Stride], low: int, high: int) -> Iterator[_Part]:
    """Yield the parts of `runs`, which are widest first, that lie from `low` up to `high`."""
    reach = sum((run.size - 1) * run.step for run in runs)
    if low <= start and start + reach < high:
        yield start, target, runs
    elif start < high and low <= start + reach:
        (step, size, to, dim), *rest = runs
        reach -= (size - 1) * step

        def first_at(bound: int) -> int:
            return min(size, max(0, -((start - bound) // step)))

        inside, past = first_at(low), first_at(high - reach)
        if inside < past:
            run = Stride(step, past - inside, to, dim)
            yield start + inside * step, target + inside * to, [run, *rest]
        else:
            inside = past = first_at(high)
        for i in chain(range(first_at(low - reach), inside), range(past, first_at(high))):
            yield from _clip(start + i * step, target + i * to, rest, low, high)


def in_bytes(view: View, item_size: int) -> View:
    """View the bytes of a view that is not empty, in as few dimensions as they take."""
    return View(view.offset * item_size, *_merged(view.shape, view.strides, item_size))


@lru_cache(maxsize=4096)
def _merged(
    shape: tuple[int, ...], strides: tuple[int, ...], item_size: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    sizes, steps = [item_size], [1]
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if stride * item_size == sizes[-1] * steps[-1]:
            sizes[-1] *= size
        elif stride and size > 1:
            sizes.append(size)
            steps.append(stride * item_size)
    return tuple(sizes), tuple(steps)


def meetings(views: Sequence[View]) -> Iterator[tuple[int, int]]:
    """Yield the positions, lower first, of each two views from `in_bytes` that share a byte."""
    for group in _neighbours(views):
        members = [views[i] for i in group]
        boxes = _boxes(members)
        if boxes is None:
            for a, first in enumerate(members):
                mask = _Mask(members)
                mask[first][...] = True
                later = range(a + 1, len(group))
                yield from ((group[a], group[b]) for b in later if mask[members[b]].any())
            continue
        owner = np.array([i for i, own in zip(group, boxes, strict=True) for _ in own])
        low = np.array([box.offset for own in boxes for box in own])
        high = np.array([box.end for own in boxes for box in own])
        for row, i in enumerate(owner.tolist()):
            met = ((low < high[row]) & (low[row] < high)).all(axis=1) & (owner > i)
            yield from ((i, j) for j in owner[met].tolist())


def unfilled(whole: View, parts: Sequence[View]) -> int:
    """Count the bytes of `whole` that are in none of `parts`. All come from `in_bytes`."""
    end = whole.end
    parts = sorted(part for part in parts if part.offset < end and part.end > whole.offset)
    if len(whole.shape) == 1 and all(len(part.shape) == 1 for part in parts):
        missing, reached = 0, whole.offset
        for offset, (size,), _ in parts:
            missing += max(0, offset - reached)
            reached = max(reached, offset + size)
        return missing + max(0, end - reached)
    boxes = _boxes([whole, *parts])
    if boxes is None:
        mask = _Mask([whole, *parts])
        for part in parts:
            mask[part][...] = True
        return int(np.count_nonzero(~mask[whole]))
    return sum(box.volume for box in subtract(boxes[0], [box for own in boxes[1:] for box in own]))


def uncovered(whole: View, parts: Sequence[View]) -> list[View] | None:
    """Return the bytes of `whole` that are in none of `parts`, or None if they are too ragged.

    All come from `in_bytes`, and the first stride of each result is 1.
    """
    base = min(view.offset for view in (whole, *parts))
    left = _uncovered(tuple(view._replace(offset=view.offset - base) for view in (whole, *parts)))
    return None if left is None else [view._replace(offset=view.offset + base) for view in left]


@lru_cache(maxsize=256)
def _uncovered(views: tuple[View, ...]) -> list[View] | None:
    if (boxes := _boxes(views)) is None:
        return None
    strides = tuple(sorted({stride for view in views for stride in view.strides}))
    return [
        View(sum(map(mul, box.offset[::-1], strides)), box.shape[::-1], strides)
        for box in subtract(boxes[0], [box for own in boxes[1:] for box in own])
    ]


def stacked(views: Iterable[View]) -> list[View]:
    """Join the views that are alike and evenly spaced into views with one more dimension."""
    rows: list[tuple[View, int, int]] = []
    for view in sorted(set(views), key=lambda view: (view[1:], view.offset)):
        if rows and rows[-1][0][1:] == view[1:]:
            first, count, step = rows[-1]
            step = step or view.offset - first.offset
            if view.offset == first.offset + count * step:
                rows[-1] = first, count + 1, step
                continue
        rows.append((view, 1, 0))
    return [View(own.offset, (n, *own.shape), (step, *own.strides)) for own, n, step in rows]


def _neighbours(views: Sequence[View]) -> list[list[int]]:
    """Find groups of two or more views whose spans run into each other."""
    groups: list[list[int]] = []
    reached = 0
    for i in sorted(range(len(views)), key=views.__getitem__):
        if views[i].offset >= reached:
            groups.append([])
        groups[-1].append(i)
        reached = max(reached, views[i].end)
    return [sorted(group) for group in groups if len(group) > 1]


def _boxes(views: Sequence[View]) -> list[list[Box]] | None:
    """Turn each view into boxes of one imagined tensor with all their strides, if one exists."""
    strides = sorted({stride for view in views for stride in view.strides}, reverse=True)
    if any(outer % inner for outer, inner in pairwise(strides)):
        return None
    base = min(view.offset for view in views)
    shape = (1, *(outer // inner for outer, inner in pairwise(strides)))  # the first is unbounded
    boxes = []
    for view in views:
        lattices = place(view._replace(offset=view.offset - base), shape, view)
        if lattices is None or any(part.count != part.bounds.volume for part in lattices):
            return None
        boxes.append([part.bounds for part in lattices])
    return boxes


class _Mask:
    """A flag for each byte. It is slow, and only for strides that do not nest."""

    def __init__(self, views: Sequence[View]) -> None:
        self._base = min(view.offset for view in views)
        self._flags = np.zeros(max(view.end for view in views) - self._base, np.bool_)

    def __getitem__(self, view: View) -> NDArray[np.bool_]:
        return np.ndarray(view.shape, np.bool_, self._flags, view.offset - self._base, view.strides)
