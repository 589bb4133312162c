"""Finds a large parameter's layout map from marks on its axes, and proves it on random values.

Each mark has a number, and successive probes show the digits of that number as one of 15 symbols.
The step may recode those. So a first probe shows each symbol a different number of times, which
also tells whose marks a live tensor holds.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kuberefit.inference.layouts.maps import LayoutMap
from kuberefit.inference.layouts.probes import Source
from kuberefit.inference.layouts.spans import BITS, span_bytes
from kuberefit.kernels.tiles import Ints

SYMBOLS = 15
# As a float's last byte, a symbol above this is an ordinary positive number.
_FIRST_BYTE = 0x31
# A proof looks up this many nibbles at a time, which bounds the memory of its indices.
_CHUNK = 1 << 21
_TABLE_SAMPLE = 1 << 16


def digits_for(count: int) -> int:
    return next(digits for digits in range(1, 17) if SYMBOLS**digits >= count)


class Marks:
    """The marks of one parameter, in single nibbles or else in the last bytes of elements.

    `number` differs between the parameters of a module.
    """

    def __init__(self, source: Source, number: int, *, nibbles: bool) -> None:
        self.source, self.nibbles = source, nibbles
        width = 2 * source.dtype.itemsize
        self._grid = [*source.written, np.arange(width) if nibbles else np.array([width - 2])]
        self._shape = (*source.shape, width)
        self._counts = np.arange(1, SYMBOLS + 1)
        self._counts[-1] += number
        # The first mark is the grid's origin. Each other one differs from it along one axis.
        self._count = 1 + sum(len(own) - 1 for own in self._grid)
        self.digits = digits_for(self._count)

    def legend(self) -> Tensor:
        """Make the value that shows each symbol a different number of times."""
        symbols = np.repeat(np.arange(SYMBOLS), self._counts)
        sizes = [len(own) for own in self._grid]
        return self._marked(list(np.unravel_index(np.arange(len(symbols)), sizes)), symbols)

    def read_legend(self, live: Tensor, background: Tensor) -> Ints | None:
        """Return the symbol for each live value, or None if `live` has not just these marks."""
        _, values = self.found(live, background)
        counts = np.bincount(values, minlength=256)
        by_count = np.argsort(counts, kind="stable")[-SYMBOLS:]
        if len(values) != self._counts.sum() or (counts[by_count] != self._counts).any():
            return None
        symbols = np.full(256, -1)
        symbols[by_count] = np.arange(SYMBOLS)
        return symbols

    def digit(self, nth: int) -> Tensor:
        """Make the value that shows that digit of each mark's number."""
        points = [np.zeros(self._count, np.int64) for _ in self._grid]
        for along, numbers in zip(points, self._numbers(), strict=True):
            along[numbers] = np.arange(len(numbers))
        return self._marked(points, np.arange(self._count) // SYMBOLS**nth % SYMBOLS)

    def found(self, live: Tensor, background: Tensor) -> tuple[Ints, Ints]:
        """Return the nibbles' places where `live` differs from its background, and its values."""
        differs = live != background
        if int(differs.count_nonzero()) > max(self._count, self._counts.sum()):
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        at = differs.nonzero().view(-1)
        places, values, others = (
            t.cpu().long().numpy() for t in (2 * at, live[at], background[at])
        )
        if not self.nibbles:
            return places, values
        values, others = (np.stack([each & 15, each >> 4], 1) for each in (values, others))
        return np.stack([places, places + 1], 1)[values != others], values[values != others]

    def to_map(
        self, legend: Ints, rounds: list[tuple[Ints, Ints]], nbytes: int
    ) -> LayoutMap | None:
        """Make the map from what was found in each round, in a live tensor of that size."""
        places = rounds[0][0]
        if len(places) != self._count or any(not np.array_equal(at, places) for at, _ in rounds):
            return None
        numbers = sum(legend[values] * SYMBOLS**nth for nth, (_, values) in enumerate(rounds))
        if not np.array_equal(np.sort(numbers), np.arange(self._count)):
            return None
        places = places[np.argsort(numbers)]
        offsets = [places[numbers] - places[0] for numbers in self._numbers()]
        grid = self._grid
        if not self.nibbles:
            grid = [*grid[:-1], np.arange(self._shape[-1])]
            offsets[-1] = grid[-1] - self._grid[-1]
        first = places[0] + sum(own.min() for own in offsets)
        if first < 0 or places[0] + sum(own.max() for own in offsets) >= 2 * nbytes:
            return None
        axes = tuple(np.zeros(length, np.int64) for length in self._shape)
        for table, indices, own in zip(axes, grid, offsets, strict=True):
            table[indices] = own - own.min()
        axes[0][:] += first
        return LayoutMap(axes)

    def _numbers(self) -> Iterator[Ints]:
        """Yield, for each axis, the numbers of the marks along it."""
        start = 1
        for own in self._grid:
            yield np.r_[0, start : start + len(own) - 1]
            start += len(own) - 1

    def _marked(self, points: list[Ints], symbols: Ints) -> Tensor:
        indices = tuple(own[at] for own, at in zip(self._grid, points, strict=True))
        places, source = np.ravel_multi_index(indices, self._shape), self.source
        at, which = np.unique(places // 2, return_inverse=True)
        shown = (symbols + 1) << places % 2 * 4 if self.nibbles else symbols + _FIRST_BYTE
        data = source.background()
        data[source.index(at)] = source.index(np.bincount(which, shown).astype(np.int64)).byte()
        return source.padded(data)


class Proof:
    """Holds a map to random values. The first of them show how the step recodes bytes."""

    def __init__(self, source: Source, layout: LayoutMap) -> None:
        self._source, self.map = source, layout
        # How often each nibble occurs where the map leads nowhere. That must never change.
        self._elsewhere: Tensor | None = None

    def holds(self, values: Tensor, live: Tensor) -> bool:
        counts = live.bincount(minlength=256)
        for number, (given, found) in enumerate(self._pairs(values, live)):
            if self._elsewhere is None and not number and not torch.equal(given, found):
                self.map = replace(self.map, values=self._recoding(given, found))
            if self.map.values:
                table = torch.tensor(list(self.map.values), dtype=torch.uint8, device=live.device)
                given = table[given.int()]
            if not torch.equal(given, found):
                return False
            counts -= found.bincount(minlength=256)
        elsewhere = counts.view(16, 16).sum(0) + counts.view(16, 16).sum(1)
        self._elsewhere = elsewhere if self._elsewhere is None else self._elsewhere
        return torch.equal(elsewhere, self._elsewhere)

    def _recoding(self, given: Tensor, found: Tensor) -> bytes | None:
        table = np.full(256, -1)
        table[given[:_TABLE_SAMPLE].cpu().numpy()] = found[:_TABLE_SAMPLE].cpu().numpy()
        unseen = np.flatnonzero(table < 0)
        if len(unseen) and self._source.dtype.itemsize == 1:
            codes = torch.from_numpy(unseen).byte().view(self._source.dtype)
            if not codes.float().isfinite().any():
                table[unseen] = np.setdiff1d(np.arange(256), table)[: len(unseen)]
        return None if (table < 0).any() else bytes(table.tolist())

    def _pairs(self, values: Tensor, live: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the written bytes of the parameter, and those at their places, a part at a time."""
        source, (*outer, last, nibbles) = self._source, self.map.axes
        *rows, columns = source.written
        size, width = source.dtype.itemsize, len(nibbles)
        offsets = np.zeros((), np.int64)
        for axis, indices in zip(outer, rows, strict=True):
            offsets = np.add.outer(offsets, axis[indices])
        numbers = np.arange(source.shape[:-1].numel()).reshape(source.shape[:-1])[np.ix_(*rows)]
        starts, inner = source.index(np.ravel(offsets)), source.index(last[columns])
        aligned = not (len(live) % size or (starts % width).any() or (inner % width).any())
        whole = aligned and (nibbles == np.arange(width)).all()
        grid = span_bytes(values).view(BITS[size]).view(-1, source.shape[-1])
        step = max(1, _CHUNK // (len(inner) * width))
        parts = source.index(np.ravel(numbers)).split(step), starts.split(step)
        for own, start in zip(*parts, strict=True):
            given = grid[own] if len(columns) == grid.shape[1] else grid[own][:, columns]
            if whole:
                at = (start // width)[:, None] + inner // width
                found = live.view(BITS[size]).index_select(0, at.view(-1))
            else:
                at = (start[:, None] + (inner[:, None] + source.index(nibbles)).view(-1)).view(-1)
                halves = live.index_select(0, at >> 1) >> (at.byte() & 1) * 4 & 15
                found = halves[::2] | halves[1::2] << 4
            yield given.reshape(-1).view(torch.uint8), found.view(torch.uint8)
