"""The mode "device": a rank's own tiles wait in its GPU's memory, and it serves them from there."""

from __future__ import annotations

import itertools
import threading
from typing import TYPE_CHECKING

import numpy as np
import torch

from kuberefit.inference.in_place import StagedVersion
from kuberefit.kernels import WHOLE
from kuberefit.kernels.tiles import Ints
from kuberefit.net.timing import Limits
from kuberefit.tiles.accelerators import NoRoom
from kuberefit.tiles.arena import THREADS, Mask, PatchPlaces
from kuberefit.tiles.device import DeviceArena
from kuberefit.tiles.patch_log import UNKNOWN, PatchLog, PatchWriter
from kuberefit.tiles.tileset import Target, TileSet
from kuberefit.tiles.tiling import Tiling
from kuberefit.tiles.uploader import GpuUploader
from kuberefit.v1.fleet_pb2 import Refit
from kuberefit.v1.sidecar_pb2 import Handover

if TYPE_CHECKING:
    from kuberefit.inference.reader import TileReader


class DeviceStaging:
    """Keeps a TileSet on the GPU. Any thread may call it.

    The agent brings the patches, and the rank pulls the whole tiles. The arena's stamp works as on
    the host: it is cleared before another version's bytes are written.
    """

    def __init__(self, device: torch.device, reader: TileReader, name: str) -> None:
        self.device, self._reader, self._name = device, reader, name
        self._uploader = GpuUploader.to(device)
        self._lock = threading.Lock()
        self._stamps = itertools.count(1)
        self.arena: DeviceArena | None = None
        self._tiles: TileSet | None = None

    def arrange(self, handed: Tiling) -> Tiling:
        """Make room for these tiles, and return them with their places in its own arena."""
        tiling = Tiling.packed(handed.catalog, handed.boxes, handed.numbers)
        # Peers get their patches from the agent, so this log stays empty.
        log = PatchWriter(tiling.sizes, self._reader.mover.allocate_for_patches)
        with self._lock:
            self._reader.check_quiet()
            old, arena = self._tiles, self._make_room(tiling.nbytes)
            if old and old.arena is arena:
                self._tiles = old.retile(tiling, log)
            else:
                self._tiles = TileSet(tiling, arena, log)
            self._reader.mover.expose(self._name, [self._tiles])
        return tiling

    def fill(self, staged: StagedVersion, limits: Limits) -> None:
        """Bring it to that version, and add what it pulls to the handover's figures."""
        with self._lock:
            tiles, arena, handover = self._tiles, self.arena, staged.handover
            if tiles is None or arena is None:
                return
            commit = handover.commit
            tiles.aim_at(Target(staged.digests, commit.run_id, commit.version, handover.no_delta))
            if tiles.missing().any():
                arena.stamp = 0
                self._reader.check_quiet()
                for since in set(tiles.versions.tolist()) - {UNKNOWN, commit.version}:
                    self._patch(tiles, since, staged.log)
                self._pull(tiles, handover, handover.pull, limits)
            arena.stamp = handover.stamp = arena.stamp or next(self._stamps)

    def repair(self, numbers: Ints, staged: StagedVersion, refit: Refit, limits: Limits) -> None:
        with self._lock:
            if self._tiles and self.arena and self.arena.stamp == staged.handover.stamp:
                self._reader.check_quiet()
                self._tiles.forget(self._tiles.tiling.find(numbers)[0])
                self._pull(self._tiles, staged.handover, refit, limits)

    def close(self) -> None:
        with self._lock:
            self._let_go()

    def _make_room(self, nbytes: int) -> DeviceArena:
        """Keep the arena unless it is too small, or much too large, as a first plan's often is."""
        old = self.arena
        if not (old and nbytes <= old.nbytes <= nbytes * 9 // 8):
            try:
                self.arena = DeviceArena(nbytes, self.device)
            except NoRoom:
                if not (old and nbytes <= old.nbytes):
                    self._let_go()
                    raise
        if old and old is not self.arena:
            old.linger()
        assert self.arena is not None
        return self.arena

    def _let_go(self) -> None:
        self._reader.mover.expose(self._name, [])
        if self.arena and self._reader.mover.listening:
            self.arena.linger()
        self._tiles = self.arena = None

    def _patch(self, tiles: TileSet, since: int, log: PatchLog) -> None:
        """Patch the tiles that are at version `since`, as far as patches lead on from there."""
        if not (steps := log.between(since, tiles.target.version)):
            return
        whole = np.any([step.sizes == WHOLE for step in steps], axis=0)
        rows = np.flatnonzero((tiles.versions == since) & ~whole)

        def apply(batch: Ints, patches: PatchPlaces) -> None:
            tiles.take_patches(rows[batch], patches)
            self._reader.mover.tiles.announce([self._name])

        self._uploader.upload_patches([step.patches.take(rows) for step in steps], apply, THREADS)

    def _pull(self, tiles: TileSet, handover: Handover, refit: Refit, limits: Limits) -> None:
        assert self.arena is not None
        self._reader.begin(handover, refit, limits)
        rows = np.flatnonzero(tiles.missing())
        tiles.forget(rows)

        def take(landed: Ints) -> Mask:
            right = tiles.take_tiles(rows[landed])
            self._reader.mover.tiles.announce([self._name])
            return right

        addresses = self.arena.addresses(tiles.tiling.offsets[rows])
        self._reader.pull(tiles.tiling, rows, addresses, take)
