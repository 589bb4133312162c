"""A rectangular part of a tensor."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

_FEW = 8


class Box(NamedTuple):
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
        """The elements in both boxes, or None if there are none."""
        common = Box.between(
            tuple(map(max, self.offset, other.offset)), tuple(map(min, self.end, other.end))
        )
        return common if all(n > 0 for n in common.shape) else None

    def contains(self, other: Box) -> bool:
        return self.intersect(other) == other

    def minus(self, other: Box) -> list[Box]:
        """Disjoint boxes that make up what `other` leaves of this one."""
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
        """The index that picks this box from a tensor which holds `outer`."""
        return tuple(
            slice(a - origin, a - origin + n)
            for a, n, origin in zip(self.offset, self.shape, outer.offset, strict=True)
        )

    def __str__(self) -> str:
        return f"[{', '.join(f'{a}:{b}' for a, b in zip(self.offset, self.end, strict=True))}]"


def subtract(boxes: list[Box], others: Iterable[Box]) -> list[Box]:
    """Disjoint boxes that make up what `others` leave of `boxes`."""
    ordered = sorted(others)
    return [rest for box in boxes for rest in _without(box, ordered)]


def _without(box: Box, ordered: list[Box]) -> list[Box]:
    """Taking the middle one out first halves the rest, where they lie side by side."""
    if not (near := [other for other in ordered if box.intersect(other)]):
        return [box]
    middle = near.pop(len(near) // 2)
    return [rest for part in box.minus(middle) for rest in _without(part, near)]


def disjoint(boxes: Sequence[Box]) -> list[list[Box]]:
    """For each box, the parts of it that no earlier one has."""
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
        """Their numbers, in ascending order."""
        near = self._order
        if (dim := self._dim) is not None:
            first = bisect_right(self._reach, box.offset[dim])
            near = sorted(near[first : bisect_left(self._starts, box.end[dim])])
        return [number for number in near if box.intersect(self._boxes[number])]

    def _depth(self, dim: int) -> float:
        """How many boxes lie over one another, on average, along this dim."""
        total = sum(box.shape[dim] for box in self._boxes)
        return total / max(1, *(box.end[dim] for box in self._boxes))
