"""Exact answers to whether views of one memory meet, and whether they fill another."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from kuberefit.geometry.box import Box, subtract
from kuberefit.geometry.view import View, place


def in_bytes(view: View, item_size: int) -> View:
    """The bytes of a view that is not empty, in as few dimensions as they take."""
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
    """Each pair of positions, the lower first, of views from `in_bytes` that share a byte."""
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
    """How many bytes of `whole` are in none of `parts`. All come from `in_bytes`."""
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


def _neighbours(views: Sequence[View]) -> list[list[int]]:
    """Groups of two or more views whose spans run into each other."""
    groups: list[list[int]] = []
    reached = 0
    for i in sorted(range(len(views)), key=views.__getitem__):
        if views[i].offset >= reached:
            groups.append([])
        groups[-1].append(i)
        reached = max(reached, views[i].end)
    return [sorted(group) for group in groups if len(group) > 1]


def _boxes(views: Sequence[View]) -> list[list[Box]] | None:
    """Each view as boxes of one imagined tensor that has all their strides, if there is one."""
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
    """A flag for each byte: the slow way, for strides that do not nest."""

    def __init__(self, views: Sequence[View]) -> None:
        self._base = min(view.offset for view in views)
        self._flags = np.zeros(max(view.end for view in views) - self._base, np.bool_)

    def __getitem__(self, view: View) -> NDArray[np.bool_]:
        return np.ndarray(view.shape, np.bool_, self._flags, view.offset - self._base, view.strides)
