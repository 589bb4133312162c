"""A rectangular part of a tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple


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
    for other in others:
        boxes = [rest for box in boxes for rest in box.minus(other)]
    return boxes
