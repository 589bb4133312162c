"""Lets a reader ask for the tiles that it lacks, and a holder offer those that it has.

An offer reserves nothing, so the holder may overwrite a tile before it is read. `Offer.decode`
checks only an offer's form. The link checks its addresses, and the sink checks the bytes.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from kuberefit.kernels import WHOLE
from kuberefit.kernels.tiles import Ints
from kuberefit.net.documents import decode_ints, encode_ints, in_range
from kuberefit.net.protocol import require
from kuberefit.tiles.arena import Mask, Rows, as_slice
from kuberefit.tiles.patch_log import NO_CHECKSUM
from kuberefit.tiles.tileset import TileSet
from kuberefit.v1.peer_pb2 import TileOffer, TileQuery
from kuberefit.v1.rendezvous_pb2 import Holding

T = TypeVar("T")

MAX_WAIT_SECONDS = 1.0
# A reader that follows another asks it for this many tiles at a time.
HEAD_TILES = 4096
# It asks for as many again for each HEAD_RATE bytes a second at which it pulls, up to a limit.
HEAD_RATE = 10e9
MAX_HEADS = 32
_NONE = slice(0)


class Lacking(NamedTuple):
    """Some of the tiles that a sink has yet to take."""

    # The sink's own numbers for them.
    rows: Ints
    tiles: Ints
    sizes: Ints
    # The commit's.
    digests: Ints
    # The version that the sink takes each to be at, or UNKNOWN.
    versions: Ints

    def take(self, which: Rows) -> Lacking:
        return Lacking(*(column[which] for column in self))

    def query(self, tile_set: str, version: int) -> TileQuery:
        query = TileQuery(tile_set=tile_set, version=version, versions=_encode_alike(self.versions))
        query.tiles, query.digests = encode_ints(self.tiles), encode_ints(self.digests)
        return query


@dataclass(frozen=True)
class Offer:
    """A TileOffer whose form has been checked. peer.proto describes the columns."""

    holding: Holding
    lacking: Lacking
    addresses: Ints
    patch_counts: Ints
    patch_addresses: Ints
    patch_sizes: Ints
    patch_checksums: Ints

    @classmethod
    def decode(cls, holding: Holding, asked: Lacking, message: TileOffer) -> Offer:
        addresses, absent = decode_ints(message.addresses), decode_ints(message.absent)
        require(in_range(absent, len(asked.rows)), "it names tiles that were not asked for")
        offered = np.full(len(asked.rows), bool(len(addresses)))
        offered[absent] = False
        require(offered.sum() == len(addresses), "it offers tiles that were not asked for")
        counts = _decode_alike(message.patch_counts, len(addresses))
        sizes = decode_ints(message.patch_sizes)
        counted = ((counts >= WHOLE) & (counts <= len(sizes))).all()
        require(counted and counts[counts > 0].sum() == len(sizes), "its patches do not add up")
        starts = decode_ints(message.patch_addresses, len(sizes))
        lacking = asked if len(addresses) == len(asked.rows) else asked.take(offered)
        checksums = decode_ints(message.patch_checksums, len(sizes))
        offer = cls(holding, lacking, addresses, counts, starts, sizes, checksums)
        if len(sizes):
            small = ((sizes > 0) & (sizes <= lacking.sizes[offer._owners])).all()
            require(small and (offer.patch_bytes <= lacking.sizes).all(), "a patch is too large")
        return offer

    @property
    def rows(self) -> Ints:
        return self.lacking.rows

    @property
    def patch_bytes(self) -> Ints:
        """For each tile, the size of all its patches together."""
        return np.bincount(self._owners, self.patch_sizes, len(self.rows)).astype(np.int64)

    @property
    def checksums(self) -> Ints:
        """For each tile, the checksum of its patch. Several patches together have none."""
        checksums = np.zeros(len(self.rows), np.int64)
        checksums[self._owners] = self.patch_checksums
        return np.where(self.patch_counts == 1, checksums, NO_CHECKSUM)

    def only(self, chosen: Mask) -> Offer:
        """Keep the chosen tiles. Keeping all or none, as most callers do, copies nothing."""
        if chosen.all():
            return self
        which, patches = (chosen, chosen[self._owners]) if chosen.any() else (_NONE, _NONE)
        return replace(
            self,
            lacking=self.lacking.take(which),
            addresses=self.addresses[which],
            patch_counts=self.patch_counts[which],
            patch_addresses=self.patch_addresses[patches],
            patch_sizes=self.patch_sizes[patches],
            patch_checksums=self.patch_checksums[patches],
        )

    @property
    def _owners(self) -> Ints:
        """For each patch, its tile's place in this offer."""
        return np.repeat(np.arange(len(self.rows)), np.maximum(self.patch_counts, 0))


class Backlog:
    """Tracks what a sink has yet to take, for a fetch that may have thousands of small rounds.

    A round that only takes from `head` costs the same however many tiles follow it. `lacking`
    gives those of some of the sink's rows that it still lacks, in rising order.
    """

    def __init__(self, lacking: Callable[[Rows], Lacking]) -> None:
        self._lacking = lacking
        self._stale = True
        # All that is lacking, if this round began by looking at every tile.
        self._scanned: Lacking | None = None

    def _scan(self) -> Lacking:
        self.head = found = self._lacking(slice(None))
        self._rows, self._ends = found.rows, np.cumsum(found.sizes)
        # Of the rows, all before `_start` have been taken, and none from `_stop` on.
        self._start = self._stop = 0
        self._stale = False
        return found

    def next_round(self, rate: float = 0) -> bool:
        """Return whether anything is lacking. `rate` is that of the last round's reads."""
        count = HEAD_TILES * min(1 + int(rate / HEAD_RATE), MAX_HEADS)
        self._scanned = self._scan() if self._stale else None
        while self._start < len(self._rows):
            self._stop = min(max(self._stop, self._start + count), len(self._rows))
            self.head = self._lacking(as_slice(self._rows[self._start : self._stop]))
            if len(self.head.rows):
                self._start += int(self._rows[self._start :].searchsorted(self.head.rows[0]))
                return True
            self._start = self._stop
        return False

    @property
    def nbytes(self) -> int:
        return int(self.head.sizes.sum() + self._ends[-1] - self._ends[self._stop - 1])

    def whole(self) -> Lacking:
        """Return all that is lacking, for a round that may take any of it."""
        self._stale = True
        return self._scanned or self._lacking(self._rows[self._start :])


class TileServer:
    """Answers readers' queries from this process's TileSets. Any thread may call it."""

    def __init__(self) -> None:
        self._sets: dict[str, Sequence[TileSet]] = {}
        self._lock = threading.Lock()
        # The readers that wait, by the name of a TileSet or the id of a document.
        self._waiting: dict[str, set[threading.Event]] = {}

    def put(self, name: str, sets: Sequence[TileSet]) -> None:
        self._sets[name] = sets
        if not sets:
            del self._sets[name]
        self.announce([name])

    def announce(self, names: Iterable[str]) -> None:
        """Wake the readers that wait for tiles of these TileSets, or for these documents."""
        with self._lock:
            for name in names:
                for arrived in self._waiting.get(name, ()):
                    arrived.set()

    def wait_for(self, names: Iterable[str], look: Callable[[], T], seconds: float) -> T:
        """Call `look` after each arrival under one of the names, until it finds something."""
        require(seconds >= 0, "its wait is negative")
        deadline = time.monotonic() + min(seconds, MAX_WAIT_SECONDS)
        with self._watching(set(names) if seconds else set()) as arrived:
            while not (found := look()) and arrived.wait(deadline - time.monotonic()):
                arrived.clear()
                if time.monotonic() >= deadline:
                    return look()
        return found

    @contextmanager
    def _watching(self, names: set[str]) -> Iterator[threading.Event]:
        arrived = threading.Event()
        with self._lock:
            for name in names:
                self._waiting.setdefault(name, set()).add(arrived)
        try:
            yield arrived
        finally:
            with self._lock:
                for name in names:
                    self._waiting[name].remove(arrived)
                    if not self._waiting[name]:
                        del self._waiting[name]

    def offer(self, query: TileQuery) -> TileOffer | None:
        numbers = decode_ints(query.tiles)
        digests = decode_ints(query.digests, len(numbers))
        best: tuple[int, TileSet, Ints, Mask] | None = None
        # The set that has the most of them answers. A tie goes to the one that is named for that
        # version, since an older snapshot is the next to be overwritten.
        sets = self._sets.get(query.tile_set, ())
        for tiles in sorted(sets, key=lambda each: query.version not in each.versions[:1]):
            rows, held = tiles.find(numbers, digests)
            if (count := int(np.count_nonzero(held))) > (best[0] if best else 0):
                best = count, tiles, rows, held
            if count == len(numbers):
                break
        if best is None:
            return None
        count, tiles, rows, held = best
        versions = _decode_alike(query.versions, len(numbers))
        if count < len(numbers):
            rows, versions = rows[held], versions[held]
        chains, offsets = tiles.patches_from(rows, versions), tiles.tiling.offsets[rows]
        tiles.catch_up(rows[chains.counts <= 0])
        return TileOffer(
            absent=encode_ints(np.flatnonzero(~held)),
            addresses=encode_ints(tiles.arena.addresses(offsets) if tiles.arena else 0 * offsets),
            patch_counts=_encode_alike(chains.counts),
            patch_addresses=encode_ints(chains.addresses),
            patch_sizes=encode_ints(chains.sizes),
            patch_checksums=encode_ints(chains.checksums),
        )


def _encode_alike(values: Ints) -> bytes:
    return encode_ints(values[:1] if (values == values[:1]).all() else values)


def _decode_alike(data: bytes, count: int) -> Ints:
    return np.repeat(decode_ints(data), count) if len(data) == 8 else decode_ints(data, count)
