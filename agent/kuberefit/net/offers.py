"""What a reader lacks, and what a holder can give it of that."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kuberefit.kernels import WHOLE
from kuberefit.kernels.tiles import Ints
from kuberefit.net.documents import decode_ints, encode_ints
from kuberefit.net.protocol import require
from kuberefit.net.tileset import TileStore
from kuberefit.tiles.arena import Mask, Rows
from kuberefit.v1.fleet_pb2 import Commit
from kuberefit.v1.peer_pb2 import TileOffer, TileQuery
from kuberefit.v1.rendezvous_pb2 import Holding

MAX_WAIT_SECONDS = 1.0
_NONE = slice(0)


class Lacking(NamedTuple):
    """Some of the tiles that a sink has yet to take."""

    # The sink's own numbers for them.
    rows: Ints
    tiles: Ints
    sizes: Ints
    # The version that the sink has of each, or UNKNOWN.
    versions: Ints

    def take(self, which: Rows) -> Lacking:
        return Lacking(*(column[which] for column in self))

    def query(self, holding: Holding, commit: Commit, wait: float) -> TileQuery:
        query = TileQuery(store=holding.store, commit=commit, wait_seconds=wait)
        query.tiles, query.versions = encode_ints(self.tiles), encode_ints(self.versions)
        return query


@dataclass(frozen=True)
class Offer:
    """A TileOffer, checked. peer.proto describes the columns."""

    holding: Holding
    lacking: Lacking
    digests: Ints
    addresses: Ints
    patch_counts: Ints
    patch_addresses: Ints
    patch_sizes: Ints
    no_delta: bool

    @classmethod
    def decode(cls, holding: Holding, asked: Lacking, message: TileOffer) -> Offer:
        which = decode_ints(message.rows)
        inside = not len(which) or (which[0] >= 0 and which[-1] < len(asked.rows))
        in_order = inside and (which[1:] > which[:-1]).all()
        require(in_order, "it offers tiles that were not asked for")
        columns = message.digests, message.addresses, message.patch_counts
        digests, addresses, counts = (decode_ints(each, len(which)) for each in columns)
        sizes = decode_ints(message.patch_sizes)
        counted = ((counts >= WHOLE) & (counts <= len(sizes))).all()
        require(counted and counts[counts > 0].sum() == len(sizes), "its patches do not add up")
        starts = decode_ints(message.patch_addresses, len(sizes))
        lacking = asked if len(which) == len(asked.rows) else asked.take(which)
        offer = cls(holding, lacking, digests, addresses, counts, starts, sizes, message.no_delta)
        if len(sizes):
            small = ((sizes > 0) & (sizes <= lacking.sizes[offer._owners])).all()
            require(small and (offer.patch_bytes <= lacking.sizes).all(), "a patch is too large")
        return offer

    @property
    def rows(self) -> Ints:
        return self.lacking.rows

    @property
    def patch_bytes(self) -> Ints:
        """For each tile, of all its patches together."""
        return np.bincount(self._owners, self.patch_sizes, len(self.rows)).astype(np.int64)

    def only(self, chosen: Mask) -> Offer:
        """Most offers are taken whole or not at all, which copies nothing."""
        if chosen.all():
            return self
        which, patches = (chosen, chosen[self._owners]) if chosen.any() else (_NONE, _NONE)
        return replace(
            self,
            lacking=self.lacking.take(which),
            digests=self.digests[which],
            addresses=self.addresses[which],
            patch_counts=self.patch_counts[which],
            patch_addresses=self.patch_addresses[patches],
            patch_sizes=self.patch_sizes[patches],
        )

    @property
    def _owners(self) -> Ints:
        """For each patch, its tile's place in this offer."""
        return np.repeat(np.arange(len(self.rows)), np.maximum(self.patch_counts, 0))


# A reader that follows another asks it for this many tiles at a time.
HEAD_TILES = 4096
# It asks for as many again for each HEAD_RATE bytes a second at which it pulls, up to a limit.
HEAD_RATE = 10e9
MAX_HEADS = 32


class Backlog:
    """A round that only takes from `head` costs the same however many tiles follow it.

    `lacking` gives those of some of the sink's rows that it still lacks, in rising order.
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
        """Returns whether anything is lacking. `rate` is that of the last round's reads."""
        count = HEAD_TILES * min(1 + int(rate / HEAD_RATE), MAX_HEADS)
        self._scanned = self._scan() if self._stale else None
        while self._start < len(self._rows):
            self._stop = min(max(self._stop, self._start + count), len(self._rows))
            self.head = self._lacking(self._rows[self._start : self._stop])
            if len(self.head.rows):
                self._start += int(self._rows[self._start :].searchsorted(self.head.rows[0]))
                return True
            self._start = self._stop
        return False

    @property
    def nbytes(self) -> int:
        return int(self.head.sizes.sum() + self._ends[-1] - self._ends[self._stop - 1])

    def whole(self) -> Lacking:
        """For a round that may take any of the tiles."""
        self._stale = True
        return self._scanned or self._lacking(self._rows[self._start :])


class TileServer:
    """Answers readers' queries from this process's tile stores. Any thread may call it."""

    def __init__(self) -> None:
        # Guards `_stores`, and is notified whenever one of them has gained tiles.
        self._gained = threading.Condition()
        self._stores: dict[str, Sequence[TileStore]] = {}

    def put(self, name: str, stores: Sequence[TileStore]) -> None:
        with self._gained:
            self._stores[name] = stores
            if not stores:
                del self._stores[name]
            self._gained.notify_all()

    def announce(self) -> None:
        with self._gained:
            self._gained.notify_all()

    def offer(self, query: TileQuery) -> TileOffer | None:
        tiles = decode_ints(query.tiles)
        versions = decode_ints(query.versions, len(tiles))
        require(query.commit.version >= 0 and query.wait_seconds >= 0, "a number is negative")
        deadline = time.monotonic() + min(query.wait_seconds, MAX_WAIT_SECONDS)
        with self._gained:
            while True:
                for store in self._stores.get(query.store, ()):
                    if offer := store.offer(query.commit, tiles, versions):
                        return offer
                if (left := deadline - time.monotonic()) <= 0:
                    return None
                self._gained.wait(left)
