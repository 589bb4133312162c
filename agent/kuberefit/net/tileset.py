"""The one type of which snapshots and staging are made."""

from __future__ import annotations

import threading

import numpy as np

from kuberefit.kernels import WHOLE
from kuberefit.kernels.tiles import Ints
from kuberefit.net.documents import encode_ints
from kuberefit.net.patch_log import PatchLog
from kuberefit.tiles.arena import Arena, Places
from kuberefit.v1.fleet_pb2 import Commit
from kuberefit.v1.peer_pb2 import TileOffer

# As a tile's version: it holds nothing that can be relied on.
UNKNOWN = -1
_ROW_BITS = (1 << 32) - 1


def tile_numbers(ranks: Ints | int, rows: Ints) -> Ints:
    """What peers call the tiles at these rows of these trainer ranks' layouts."""
    return ranks * (1 << 32) + rows


def trainer_ranks(tiles: Ints) -> Ints:
    return tiles >> 32


class _Index:
    """Finds tiles by their numbers with no search: it has a slot for each row of each layout."""

    def __init__(self, tiles: Ints) -> None:
        lengths = np.zeros(trainer_ranks(tiles).max(initial=0) + 1, np.int64)
        np.maximum.at(lengths, trainer_ranks(tiles), (tiles & _ROW_BITS) + 1)
        self._starts = np.cumsum(lengths) - lengths
        self._rows = np.zeros(lengths.sum(), np.int64)
        self._rows[self._slots(tiles)] = np.arange(len(tiles))

    def rows(self, tiles: Ints) -> Ints:
        """A tile that is not there gets the row of another."""
        return self._rows.take(self._slots(tiles), mode="clip")

    def _slots(self, tiles: Ints) -> Ints:
        starts: Ints = self._starts.take(trainer_ranks(tiles), mode="clip")
        return starts + (tiles & _ROW_BITS)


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
        # A version that `versions` names only so that patches can lead on from it. Those tiles may
        # hold other bytes, so none counts as held for that version, here or for a peer.
        self.assumed = UNKNOWN
        # Readers are to pull even the tiles that have not changed.
        self.no_delta = False
        self._index = _Index(tiles)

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
        rows = self._index.rows(tiles)
        known = self.tiles[rows] == tiles
        with self.lock:
            if self.run_id not in (None, commit.run_id) or self.assumed == commit.version:
                return None
            held = known & (self.versions[rows] == commit.version)
            if not held.any():
                return None
            if not held.all():
                rows, versions = rows[held], versions[held]
            digests = self.digests[rows]
            chains = self.log.chains(rows, versions, commit.version, self.places.sizes[rows])
        counts = np.where(self.no_delta & (chains.counts == 0), WHOLE, chains.counts)
        addresses = self.arena.addresses(self.places.offsets[rows]) if self.arena else 0 * rows
        return TileOffer(
            rows=encode_ints(np.flatnonzero(held)),
            digests=encode_ints(digests),
            addresses=encode_ints(addresses),
            patch_counts=encode_ints(counts),
            patch_addresses=encode_ints(chains.addresses),
            patch_sizes=encode_ints(chains.sizes),
            no_delta=self.no_delta,
        )
