"""Pods that are real but for three things: NIXL posts no read, no byte is digested, and RDMA is
taken to work. Their arenas have addresses and no pages.
"""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, cast
from unittest.mock import patch

import numpy as np

from kuberefit import kernels
from kuberefit.kernels.tiles import Ints
from kuberefit.net.fetch import StagingSink, fetch
from kuberefit.net.holders import Holders, VersionIndex
from kuberefit.net.mover import Mover
from kuberefit.net.patch_log import PatchLog, PatchWriter
from kuberefit.net.sources import Attempt, Sources
from kuberefit.net.tileset import TileStore, tile_numbers
from kuberefit.net.transports.nixl import rdma
from kuberefit.net.transports.nixl.agent import NixlAgent
from kuberefit.tiles.arena import Places
from kuberefit.tiles.host import HEADER, HostArena
from kuberefit.v1.documents_pb2 import Sealed
from kuberefit.v1.fleet_pb2 import Commit
from kuberefit.v1.rendezvous_pb2 import Holding, Route

STORE = "weights"
# How many neighbouring tiles of a replica come from one trainer, as under row shards.
RUN = 4


@dataclass(frozen=True)
class Tiling:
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
        return np.zeros(len(tiles.sizes), np.int64)

    # Stands in for RDMA when the agents connect, which they do without TCP.
    os.environ["UCX_MM_ERROR_HANDLING"] = "y"
    patch.object(rdma, "probe", lambda: rdma.Verdict(("none",))).start()
    patch.object(NixlAgent, "_ended", released).start()
    patch.object(kernels, "_native", SimpleNamespace(digest=digest)).start()


def _serving(name: str, tiles: Ints, size: int, log: PatchLog) -> tuple[Mover, TileStore]:
    mover, nbytes = Mover(name, interface="", host="127.0.0.1", folder=None), len(tiles) * size
    descriptor = os.memfd_create(name)
    os.ftruncate(descriptor, HEADER + nbytes)
    sizes = np.full(len(tiles), size)
    places = Places(np.cumsum(sizes) - sizes, sizes, np.ones_like(sizes))
    store = TileStore(tiles, places, HostArena(nbytes, descriptor), log)
    # Every digest is 0, so only this makes readers pull.
    store.no_delta = True
    mover.expose(STORE, [store])
    mover.serve("auto")
    return mover, store


class Trainers:
    """Every trainer rank, each with an agent of its own."""

    def __init__(self, tiling: Tiling) -> None:
        numbers = tiling.numbers()
        self._ranks = [
            _serving(
                f"trainer-{rank}", numbers[numbers >> 32 == rank], tiling.tile_bytes, PatchLog()
            )
            for rank in range(tiling.trainers)
        ]

    def holdings(self) -> list[bytes]:
        return [
            Holding(contact=mover.contact, store=STORE, trainer_rank=rank).SerializeToString()
            for rank, (mover, _) in enumerate(self._ranks)
        ]

    def publish(self, version: int) -> None:
        for _, store in self._ranks:
            store.versions[:] = version


class Replica:
    """An inference pod that needs every tile. It is also its own rendezvous."""

    def __init__(self, name: str, tiling: Tiling, trainers: list[bytes], parent: bytes) -> None:
        sizes = np.full(tiling.tiles, tiling.tile_bytes)
        log = PatchWriter(sizes, lambda nbytes: HostArena.for_patches(nbytes, shared=False))
        self._mover, self._store = _serving(name, tiling.numbers(), tiling.tile_bytes, log)
        self._trainers = list(map(Holding.FromString, trainers))
        self._route = Route(parent=Holding.FromString(parent) if parent else None, same_base=True)
        self._holders, self._best_rate = Holders(self._mover, self), 0.0

    def holding(self) -> bytes:
        return Holding(contact=self._mover.contact, store=STORE).SerializeToString()

    def find_holders(self, commit: Commit) -> list[Holding]:
        return self._trainers

    def fetch(self, names: Iterable[str]) -> list[Sealed]:
        return []

    def pull(self, version: int) -> Pull:
        spent, began = time.process_time(), time.perf_counter()
        commit = Commit(run_id="run", version=version)
        attempt = Attempt(
            commit, "auto", lambda: None, lambda: self._route, best_rate=self._best_rate
        )
        # An index only names the tiles in errors.
        sources = Sources(self._mover, self._holders, cast(VersionIndex, None), attempt)
        fetch(sources, StagingSink(self._mover, STORE, self._store, commit, lambda nbytes: None))
        figures, seconds = attempt.tally.figures(), time.perf_counter() - began
        assert figures.transport == "nixl" and (self._store.versions == version).all()
        self._best_rate = max(self._best_rate, figures.wire_bytes / seconds)
        return Pull(time.process_time() - spent, seconds, figures.wire_bytes, figures.trainer_bytes)
