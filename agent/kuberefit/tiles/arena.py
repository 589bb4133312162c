"""What every kind of memory for tiles can do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kuberefit import kernels
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles.cores import usable_cores

Mask = NDArray[np.bool_]
Rows = Ints | Mask | slice

# As an offset: the tile is not in this arena.
ABSENT = -1
# How many threads work on tiles at once. More would only wait for memory.
THREADS = min(8, usable_cores())


def as_slice(rows: Ints) -> Rows:
    """Return rising rows as a slice if they have no gaps, since tables are then not gathered."""
    if len(rows) and rows[-1] - rows[0] == len(rows) - 1:
        return slice(int(rows[0]), int(rows[-1]) + 1)
    return rows


@dataclass(frozen=True)
class Region:
    """Local memory that peers may read and that reads may land in."""

    address: int
    nbytes: int
    device: str = "cpu"
    # Whatever keeps the memory mapped.
    owner: object = field(default=None, compare=False, repr=False)


class Places(NamedTuple):
    """Where some tiles lie in an arena, each contiguous, with the size of its elements."""

    offsets: Ints
    sizes: Ints
    item_sizes: Ints

    def take(self, rows: Rows) -> Places:
        return Places(self.offsets[rows], self.sizes[rows], self.item_sizes[rows])


class PatchPlaces(NamedTuple):
    """A patch for each of some tiles. A size of 0 means no change, and WHOLE means no patch."""

    arena: Arena | None
    offsets: Ints
    sizes: Ints

    @classmethod
    def none(cls, count: int, size: int = 0) -> PatchPlaces:
        return cls(None, np.zeros(count, np.int64), np.full(count, size))

    def take(self, rows: Rows) -> PatchPlaces:
        return PatchPlaces(self.arena, self.offsets[rows], self.sizes[rows])

    def for_kernels(self) -> kernels.Patches:
        addresses = self.arena.addresses(self.offsets) if self.arena else self.offsets
        return kernels.Patches(addresses, self.sizes)


class Arena(ABC):
    """Memory that holds tiles or patches. It is released with its last reference."""

    # The same in every process that has it.
    id: str

    @property
    @abstractmethod
    def regions(self) -> Iterable[Region]:
        """What a transport must register to read from it or into it."""

    @abstractmethod
    def addresses(self, offsets: Ints) -> Ints:
        """Return where a transport finds these offsets, with 0 for ABSENT."""

    @abstractmethod
    def contains(self, offsets: Ints, sizes: Ints) -> bool: ...

    @abstractmethod
    def digest(self, places: Places, threads: int = 1) -> Ints: ...

    @abstractmethod
    def patch(self, places: Places, patches: PatchPlaces, threads: int = 1) -> Ints:
        """Write the patches, which may be malformed. Returns what each adds to its digest."""


def lie_within(offsets: Ints, sizes: Ints, nbytes: int) -> bool:
    return bool(((offsets >= 0) & (sizes >= 0) & (offsets <= nbytes - sizes)).all())
