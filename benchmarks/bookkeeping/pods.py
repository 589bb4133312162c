"""Pods that are real but for three things: NIXL posts no read, no byte is digested, and RDMA is
taken to work. Their arenas have addresses and no pages.
"""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from kuberefit import kernels
from kuberefit.kernels.tiles import Ints
from kuberefit.net.documents import DocumentCache
from kuberefit.net.fetch import TileSetSink, fetch
from kuberefit.net.mover import Mover
from kuberefit.net.sources import Attempt, Holders, Sources
from kuberefit.net.transports.nixl import rdma
from kuberefit.net.transports.nixl.agent import NixlAgent
from kuberefit.tiles.boxes import BoxTable
from kuberefit.tiles.catalog import Catalog, TensorSpec
from kuberefit.tiles.host import HEADER, HostArena, memory_file
from kuberefit.tiles.layout import tile_numbers
from kuberefit.tiles.patch_log import PatchLog, PatchWriter
from kuberefit.tiles.tileset import TileSet
from kuberefit.tiles.tiling import Tiling
from kuberefit.v1.documents_pb2 import Sealed
from kuberefit.v1.fleet_pb2 import Commit
from kuberefit.v1.rendezvous_pb2 import Holding, Route

STORE = "weights"
# How many neighbouring tiles of a replica come from one trainer, as under row shards.
RUN = 4
# Every tile has this digest, so only `no_delta` makes readers pull.
DIGEST = 1


@dataclass(frozen=True)
class Model:
    """A model as tiles of one size, which the trainers hold in turn."""

    tiles: int
    nbytes: int
    trainers: int = 64

    @property
    def tile_bytes(self) -> int:
        return self.nbytes // self.tiles

    def numbers(self) -> Ints:
        """In a replica's order."""
        run, place = np.divmod(np.arange(self.tiles), RUN)
        turn, rank = np.divmod(run, self.trainers)
        return tile_numbers(rank, turn * RUN + place)


class Pull(NamedTuple):
    # Of all of the process's threads, those that answer a follower among them.
    cpu_seconds: float
    seconds: float
    nbytes: int
    trainer_bytes: int


def leave_out_the_bytes() -> None:
    """For the rest of this process's life."""

    def released(self: NixlAgent, agent: Any, ask: Any, handle: int) -> bool:
        agent.releaseXferReq(handle)
        return True

    def digest(tiles: kernels.Tiles, threads: int) -> Ints:
        return np.full(len(tiles.sizes), DIGEST)

    # Stands in for RDMA when the agents connect, which they do without TCP.
    os.environ["UCX_MM_ERROR_HANDLING"] = "y"
    patch.object(rdma, "probe", lambda: rdma.Verdict(("none",))).start()
    patch.object(NixlAgent, "_ended", released).start()
    patch.object(kernels, "_native", SimpleNamespace(digest=digest)).start()


def tiling_of(numbers: Ints, size: int) -> Tiling:
    """Tiles of one size, which are the rows of one tensor."""
    catalog, rows = (
        Catalog({"weight": TensorSpec("uint8", (len(numbers), size))}),
        np.arange(len(numbers)),
    )
    low = np.column_stack([rows, 0 * rows])
    return Tiling(catalog, BoxTable(0 * rows, low, low + np.array([1, size])), numbers, rows * size)


def _serving(name: str, tiling: Tiling, log: PatchLog) -> tuple[Mover, TileSet]:
    mover = Mover(name, interface="", host="127.0.0.1", folder=None)
    descriptor = memory_file(name)
    os.ftruncate(descriptor, HEADER + tiling.nbytes)
    tiles = TileSet(tiling, HostArena(tiling.nbytes, descriptor), log)
    mover.expose(STORE, [tiles])
    mover.serve("auto")
    return mover, tiles


class Trainers:
    """Every trainer rank, each with an agent of its own."""

    def __init__(self, model: Model) -> None:
        numbers = model.numbers()
        tilings = (
            tiling_of(numbers[numbers >> 32 == r], model.tile_bytes) for r in range(model.trainers)
        )
        self._ranks = [_serving(f"trainer-{r}", t, PatchLog()) for r, t in enumerate(tilings)]

    def holdings(self) -> list[bytes]:
        return [
            Holding(contact=mover.contact, tile_set=STORE, trainer_rank=rank).SerializeToString()
            for rank, (mover, _) in enumerate(self._ranks)
        ]

    def publish(self, version: int) -> bytes:
        """Return the version's sealed digest list, as the rendezvous would make it."""
        self._documents = []
        for rank, (mover, tiles) in enumerate(self._ranks):
            tiles.digests[:], tiles.versions[:] = DIGEST, version
            # One more digest, of no tile, makes each document new and unlike the other ranks'.
            digests = np.append(tiles.digests, tile_numbers(rank, np.array(version)))
            self._documents.append(mover.cache.seal_digests(digests, no_delta=True))
        listing = DocumentCache().seal_digest_list(each.raw_id for each in self._documents)
        return listing.sealed.SerializeToString()


class Replica:
    """An inference pod that needs every tile. It is also its own rendezvous."""

    def __init__(self, name: str, model: Model, trainers: list[bytes], parent: bytes) -> None:
        tiling = tiling_of(model.numbers(), model.tile_bytes)
        log = PatchWriter(tiling.sizes, lambda nbytes: HostArena.for_patches(nbytes, shared=False))
        self._mover, self._tiles = _serving(name, tiling, log)
        self._trainers = list(map(Holding.FromString, trainers))
        self._route = Route(parent=Holding.FromString(parent) if parent else None, same_base=True)
        self._holders, self._best_rate = Holders(self._mover, self), 0.0

    def holding(self) -> bytes:
        return Holding(contact=self._mover.contact, tile_set=STORE).SerializeToString()

    def find_holders(self, commit: Commit) -> list[Holding]:
        return self._trainers

    def fetch(self, names: Iterable[str]) -> list[Sealed]:
        return [self._listing]

    def pull(self, version: int, listing: bytes) -> Pull:
        spent, began = time.process_time(), time.perf_counter()
        self._listing, tiles = Sealed.FromString(listing), self._tiles
        commit = Commit(run_id="run", version=version, digests=self._listing.id)
        attempt = Attempt(
            commit, "auto", lambda: None, lambda: self._route, best_rate=self._best_rate
        )
        sources = Sources(self._holders, attempt)
        target, self._documents = sources.target(tiles.tiling.numbers)
        tiles.aim_at(target)
        fetch(sources, tiles.tiling, TileSetSink(self._mover, STORE, tiles, lambda nbytes: None))
        figures, seconds = attempt.stats.figures(), time.perf_counter() - began
        assert figures.transport == "nixl" and not tiles.missing().any()
        self._best_rate = max(self._best_rate, figures.wire_bytes / seconds)
        return Pull(time.process_time() - spent, seconds, figures.wire_bytes, figures.trainer_bytes)
