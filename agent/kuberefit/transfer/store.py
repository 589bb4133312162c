"""The one type of which snapshots and staging are made."""

from __future__ import annotations

import threading

import numpy as np

from kuberefit.geometry.catalog import Ints
from kuberefit.kernels import WHOLE
from kuberefit.memory.arena import Arena, Places
from kuberefit.transfer.patch_log import PatchLog
from kuberefit.v1.fleet_pb2 import Commit
from kuberefit.v1.peer_pb2 import TileOffer
from kuberefit.wire import codec

# As a tile's version: it holds nothing that can be relied on.
UNKNOWN = -1


def tile_numbers(ranks: Ints | int, rows: Ints) -> Ints:
    """What peers call the tiles at these rows of these trainer ranks' layouts."""
    return ranks * (1 << 32) + rows


def trainer_ranks(tiles: Ints) -> Ints:
    return tiles >> 32


class TileStore:
    """An arena, the version and the digest of each tile in it, and the recent patches.

    With no arena it keeps only the patches, and the digests that tiles should have. Peers' threads
    call offer() while it is being filled, so its tables change only under `lock`.
    """

    def __init__(self, tiles: Ints, places: Places, arena: Arena | None, log: PatchLog) -> None:
        self.tiles, self.places, self.arena, self.log = tiles, places, arena, log
        self.lock = threading.Lock()
        # The run that `versions` are of. A trainer's store is only ever asked for its own.
        self.run_id: str | None = None
        self.versions = np.full(len(tiles), UNKNOWN)
        self.digests = np.zeros(len(tiles), np.int64)
        # Readers are to pull even the tiles that have not changed.
        self.no_delta = False
        self._by_number = np.argsort(tiles, kind="stable")
        self._numbers = tiles[self._by_number]

    @property
    def arenas(self) -> list[Arena]:
        return [*filter(None, [self.arena]), *self.log.arenas]

    def forget(self, rows: Ints | slice) -> None:
        """Call this before the tiles are written."""
        with self.lock:
            self.versions[rows], self.digests[rows] = UNKNOWN, 0

    def offer(self, commit: Commit, tiles: Ints, versions: Ints) -> TileOffer | None:
        """Those of the tiles that it holds of `commit`, for a reader with them at `versions`."""
        if not len(self.tiles):
            return None
        rows = self._by_number[self._numbers.searchsorted(tiles) % len(self.tiles)]
        with self.lock:
            if self.run_id not in (None, commit.run_id):
                return None
            held = (self.tiles[rows] == tiles) & (self.versions[rows] == commit.version)
            if not held.any():
                return None
            rows = rows[held]
            digests = self.digests[rows]
            chains = self.log.chains(rows, versions[held], commit.version, self.places.sizes[rows])
        counts = np.where(self.no_delta & (chains.counts == 0), WHOLE, chains.counts)
        addresses = self.arena.addresses(self.places.offsets[rows]) if self.arena else 0 * rows
        return TileOffer(
            rows=codec.encode_ints(np.flatnonzero(held)),
            digests=codec.encode_ints(digests),
            addresses=codec.encode_ints(addresses),
            patch_counts=codec.encode_ints(counts),
            patch_addresses=codec.encode_ints(chains.addresses),
            patch_sizes=codec.encode_ints(chains.sizes),
            no_delta=self.no_delta,
        )
