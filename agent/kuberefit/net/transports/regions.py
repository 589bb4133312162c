"""Keeps an agent's registered memory, and finds the region that each span of a read lies in.

Transports read and write raw addresses, so these checks are all that keeps them within bounds.
"""

from __future__ import annotations

import itertools
import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from operator import add

import numpy as np

from kuberefit.errors import InvalidMessage, TransferFailed
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles.arena import Region

HOST = -1
# The key of the few bytes that a NIXL agent registers for trial reads, its own and its peers'.
TRIAL_KEY = 0
# Between two large copies the caches are cold, and a NumPy operation then costs as much as
# Python's builtins do on this many spans.
FEW_SPANS = 256


def device_number(device: str) -> int:
    kind, _, index = device.partition(":")
    return HOST if kind == "cpu" else int(index or 0)


def total(sizes: Ints) -> int:
    return int(sum(sizes.tolist()) if len(sizes) <= FEW_SPANS else sizes.sum())


def _repeated(column: Ints, row: int, count: int) -> Ints:
    """Give what np.broadcast_to would, in a tenth of its time."""
    return np.ndarray(count, column.dtype, column, row * column.itemsize, (0,))


def _once(column: Ints) -> Ints:
    """Give the column, or just its one number if it is a repeated one."""
    return column if column.strides[0] else column[:1]


class RegionTable:
    """An unchanging list of regions, which may overlap. A key names one registration for ever."""

    def __init__(self, whose: str, rows: Ints) -> None:
        self._whose = whose
        self._rows = rows[np.argsort(rows[:, 1], kind="stable")]
        self.keys, self._starts, sizes, self.devices = np.ascontiguousarray(self._rows.T)
        self.has_devices = bool((self.devices != HOST).any())
        ends = self._starts + sizes
        # Of the regions that start at or before an address, the one that ends last is the one to
        # try. The first entry of each array stands for an address before all of them.
        reach = np.maximum.accumulate(ends)
        self._reach = np.append(0, reach)
        self._best = np.append(0, np.searchsorted(reach, reach))
        self._listed = self._starts.tolist(), self._reach.tolist()

    @classmethod
    def decode(cls, whose: str, data: bytes) -> RegionTable:
        if len(data) % 32:
            raise InvalidMessage(f"The list of regions of {whose} is cut short.")
        rows = np.frombuffer(data, "<i8").reshape(-1, 4)
        if (rows < [0, 0, 0, HOST]).any() or (rows >= 1 << 62).any():
            raise InvalidMessage(f"The list of regions of {whose} has a number out of range.")
        return cls(whose, rows)

    def encode(self) -> bytes:
        return self._rows.astype("<i8").tobytes()

    def address_of(self, key: int) -> int:
        if not len(rows := np.flatnonzero(self.keys == key)):
            raise TransferFailed(f"{self._whose} has no region with the key {key}.")
        return int(self._starts[rows[0]])

    def locate(self, addresses: Ints, sizes: Ints) -> Ints:
        """Find the row of a region that holds each span whole."""
        if (row := self.holding_all(addresses, sizes)) is not None:
            return np.full(len(sizes), row)
        after = self._starts.searchsorted(addresses, "right")
        inside = (sizes <= self._reach[after] - addresses) & (sizes > 0) & (after > 0)
        if not inside.all():
            first = inside.argmin()
            raise TransferFailed(
                f"{sizes[first]} bytes at {addresses[first]:#x} lie outside the memory that "
                f"{self._whose} has registered."
            )
        rows: Ints = self._best[after]
        return rows

    def holding_all(self, addresses: Ints, sizes: Ints) -> int | None:
        """Find the row of one region in which all of the spans lie, as those of most reads do."""
        if not len(sizes):
            return None
        if len(sizes) <= FEW_SPANS:
            lows, lengths = addresses.tolist(), sizes.tolist()
            low, high, least = min(lows), max(map(add, lows, lengths)), min(lengths)
        else:
            # With both positive, the sums fit in 64 bits only without a sign.
            ends = addresses.view(np.uint64) + sizes.view(np.uint64)
            low, high, least = int(addresses.min()), int(ends.max()), int(sizes.min())
        starts, reach = self._listed
        after = bisect_right(starts, low)
        return int(self._best[after]) if after and least > 0 and high <= reach[after] else None


class Registered(RegionTable):
    """An agent's own regions at one moment. Whoever holds it keeps them mapped."""

    def __init__(self, whose: str, regions: Mapping[int, Region]) -> None:
        rows = [(key, r.address, r.nbytes, device_number(r.device)) for key, r in regions.items()]
        super().__init__(whose, np.array(rows, np.int64).reshape(-1, 4))
        self.regions = regions

    def touched(self, spans: Spans) -> dict[int, Region]:
        return {key: self.regions[key] for key in set(_once(spans.keys).tolist())}


@dataclass(frozen=True)
class Spans:
    """One side of a read. `keys` and `devices` are those of the region that each span lies in."""

    addresses: Ints
    keys: Ints
    devices: Ints

    @classmethod
    def within(cls, table: RegionTable, addresses: Ints, sizes: Ints) -> Spans:
        if len(sizes) > FEW_SPANS and (row := table.holding_all(addresses, sizes)) is not None:
            count = len(sizes)
            return cls(
                addresses, _repeated(table.keys, row, count), _repeated(table.devices, row, count)
            )
        rows = table.locate(addresses, sizes)
        return cls(addresses, table.keys[rows], table.devices[rows])

    @property
    def on_host(self) -> bool:
        # HOST is the one number with all of its bits set.
        devices = _once(self.devices)
        return devices.tobytes() == b"\xff" * devices.nbytes

    def __getitem__(self, which: Ints | slice) -> Spans:
        return Spans(self.addresses[which], self.keys[which], self.devices[which])


@dataclass(frozen=True)
class Read:
    """A read whose spans are all known to lie in registered memory, at both ends."""

    remote: Spans
    local: Spans
    sizes: Ints
    # The local regions that it lands in, by key. They stay mapped for as long as it is held.
    landing: Mapping[int, Region]

    @classmethod
    def checked(
        cls, theirs: RegionTable, ours: Registered, remote: Ints, local: Ints, sizes: Ints
    ) -> Read:
        if np.count_nonzero(sizes) < len(sizes):
            remote, local, sizes = (column[sizes != 0] for column in (remote, local, sizes))
        into = Spans.within(ours, local, sizes)
        return cls(Spans.within(theirs, remote, sizes), into, sizes, ours.touched(into))

    def __getitem__(self, which: Ints | slice) -> Read:
        return Read(self.remote[which], self.local[which], self.sizes[which], self.landing)

    def by_devices(self) -> Iterator[tuple[int, int, Read]]:
        """Split it into parts that each go from one remote device to one local device."""
        if self.remote.on_host and self.local.on_host:
            if len(self.sizes):
                yield HOST, HOST, self
            return
        pairs = (_once(self.remote.devices) << 16) + _once(self.local.devices)
        for pair in (distinct := set(pairs.tolist())):
            part = self if len(distinct) == 1 else self[np.flatnonzero(pairs == pair)]
            yield int(part.remote.devices[0]), int(part.local.devices[0]), part

    def windows(self, limit: int) -> Iterator[Read]:
        """Split it into consecutive reads of at most `limit` bytes."""
        if total(self.sizes) <= limit:
            yield self
            return
        ends = self.sizes.cumsum()
        starts = ends - self.sizes
        for low in range(0, int(ends[-1]), limit):
            which = slice(ends.searchsorted(low, "right"), starts.searchsorted(low + limit))
            skipped = np.maximum(low - starts[which], 0)
            sizes = np.minimum(ends[which], low + limit) - starts[which] - skipped
            remote, local = (
                Spans(side.addresses + skipped, side.keys, side.devices)
                for side in (self.remote[which], self.local[which])
            )
            yield Read(remote, local, sizes, self.landing)


class Registry:
    """Counts the uses of each of an agent's regions, and gives it a key.

    Its table is built when it is next wanted, so thousands of registrations stay cheap.
    """

    def __init__(self, agent: str) -> None:
        self._agent = agent
        self._lock = threading.Lock()
        self._keys: dict[Region, int] = {}
        self._uses: Counter[int] = Counter()
        self._counter = itertools.count(1)
        self._table: Registered | None = None

    def add(self, region: Region, key: int | None = None) -> int | None:
        """Count a use of the region, and give its key if it is new."""
        with self._lock:
            key = self._keys.setdefault(region, next(self._counter) if key is None else key)
            self._uses[key] += 1
            self._table = None
            return key if self._uses[key] == 1 else None

    def remove(self, region: Region) -> int | None:
        """End a use of the region, and give its key if that was the last."""
        with self._lock:
            if (key := self._keys.get(region)) is None:
                return None
            self._uses[key] -= 1
            if self._uses[key]:
                return None
            del self._keys[region], self._uses[key]
            self._table = None
            return key

    def clear(self) -> None:
        with self._lock:
            self._keys, self._uses, self._table = {}, Counter(), None

    def table(self) -> Registered:
        with self._lock:
            if self._table is None:
                regions = {key: region for region, key in self._keys.items()}
                self._table = Registered(self._agent, regions)
            return self._table
