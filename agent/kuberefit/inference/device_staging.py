"""The mode "device": a rank's own tiles wait in its GPU's memory, and it serves them from there."""

from __future__ import annotations

import itertools
import threading

import numpy as np
import torch

from kuberefit.inference.in_place import StagedVersion
from kuberefit.inference.reader import Limits, OwnTiles, TileReader
from kuberefit.kernels import WHOLE
from kuberefit.kernels.tiles import Ints
from kuberefit.net.mover import THREADS
from kuberefit.net.patch_log import PatchLog
from kuberefit.net.tileset import UNKNOWN, TileStore
from kuberefit.tiles.accelerators import NoRoom
from kuberefit.tiles.arena import Mask, PatchPlaces
from kuberefit.tiles.device import DeviceArena
from kuberefit.tiles.tiling import pack
from kuberefit.tiles.uploader import GpuUploader
from kuberefit.v1.fleet_pb2 import Refit


class DeviceStaging:
    """The agent brings the patches, and the rank the whole tiles. Any thread may call it."""

    def __init__(self, device: torch.device, reader: TileReader, name: str) -> None:
        self.device, self._reader, self._name = device, reader, name
        self._uploader = GpuUploader.to(device)
        self._lock = threading.Lock()
        self._stamps = itertools.count(1)
        self.arena: DeviceArena | None = None
        self._store: TileStore | None = None

    def arrange(self, tiles: OwnTiles) -> OwnTiles:
        """Makes room for these tiles, and returns them with their places in its own arena."""
        packing = pack(tiles.catalog, tiles.boxes, tiles.boxes.tensor)
        offsets = packing.offsets[np.argsort(packing.order)]
        places = tiles.places._replace(offsets=offsets)
        with self._lock:
            self._reader.check_quiet()
            old = self._store
            if not (
                old
                and np.array_equal(old.tiles, tiles.numbers)
                and all(map(np.array_equal, old.places, places))
            ):
                self._make_room(packing.nbytes)
                self._store = TileStore(tiles.numbers, places, self.arena, PatchLog())
                self._reader.mover.expose(self._name, [self._store])
        return tiles._replace(
            store_rows=np.arange(len(offsets)),
            places=places,
            blocks=packing.blocks,
            block_offsets=packing.block_offsets,
        )

    def fill(self, tiles: OwnTiles, delivery: StagedVersion, limits: Limits) -> None:
        """Brings it to the delivery's version. What it pulls is added to the handover's figures."""
        with self._lock:
            store, arena, handover = self._store, self.arena, delivery.handover
            if store is None or arena is None:
                return
            commit = handover.commit
            if (
                arena.stamp
                and store.run_id == commit.run_id
                and (store.versions == commit.version).all()
            ):
                handover.stamp = arena.stamp  # An earlier handover of this version stays good.
                return
            arena.stamp = 0
            self._reader.check_quiet()
            with store.lock:
                if store.run_id != commit.run_id:
                    store.run_id, store.versions[:] = commit.run_id, UNKNOWN
            if not handover.no_delta:
                same = np.flatnonzero((store.digests == delivery.digests) & (store.digests != 0))
                self._note(same, delivery)
                for since in set(store.versions.tolist()) - {UNKNOWN, commit.version}:
                    self._patch(since, delivery)
            self._pull(tiles, delivery, handover.pull, limits)
            arena.stamp = handover.stamp = next(self._stamps)

    def repair(
        self, rows: Ints, tiles: OwnTiles, delivery: StagedVersion, refit: Refit, limits: Limits
    ) -> None:
        with self._lock:
            if self._store and self.arena and self.arena.stamp == delivery.handover.stamp:
                self._reader.check_quiet()
                self._store.forget(rows)
                self._pull(tiles, delivery, refit, limits)

    def close(self) -> None:
        with self._lock:
            self._let_go()

    def _make_room(self, nbytes: int) -> None:
        """A first plan also has bytes that it never needs, so the next is often smaller."""
        if self._store:
            self._store.forget(slice(None))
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
        self.arena.stamp = 0

    def _let_go(self) -> None:
        self._reader.mover.expose(self._name, [])
        if self.arena and self._reader.mover.listening:
            self.arena.linger()
        self._store = self.arena = None

    def _patch(self, since: int, delivery: StagedVersion) -> None:
        """The tiles that are at version `since`, as far as patches lead on from there."""
        store, arena = self._store, self.arena
        assert store and arena
        if not (steps := delivery.log.between(since, delivery.handover.commit.version)):
            return
        whole = np.any([step.sizes == WHOLE for step in steps], axis=0)
        rows = np.flatnonzero((store.versions == since) & ~whole)
        digests = store.digests[rows]
        store.forget(rows)

        def apply(wave: Ints, patches: PatchPlaces) -> None:
            own = rows[wave]
            after = digests[wave] + arena.patch(store.places.take(own), patches)
            self._note(own[after == delivery.digests[own]], delivery)

        self._uploader.carry_patches([step.patches.take(rows) for step in steps], apply, THREADS)

    def _pull(self, tiles: OwnTiles, delivery: StagedVersion, refit: Refit, limits: Limits) -> None:
        store, arena = self._store, self.arena
        assert store and arena
        self._reader.begin(delivery.handover, refit, limits)
        rows = np.flatnonzero(store.versions != delivery.handover.commit.version)
        store.forget(rows)

        def take(landed: Ints) -> Mask:
            own = rows[landed]
            good: Mask = arena.digest(store.places.take(own)) == delivery.digests[own]
            self._note(own[good], delivery)
            return good

        self._reader.pull(tiles, rows, arena.addresses(store.places.offsets[rows]), take)

    def _note(self, rows: Ints, delivery: StagedVersion) -> None:
        """These tiles have the delivery's version, and may be passed on."""
        store = self._store
        assert store is not None
        with store.lock:
            store.digests[rows] = delivery.digests[rows]
            store.versions[rows] = delivery.handover.commit.version
        self._reader.mover.tiles.announce()
