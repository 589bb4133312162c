"""The install pass over those of a rank's live tiles that lie on one device."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from kuberefit import kernels
from kuberefit.accelerators import NoRoom
from kuberefit.geometry.catalog import Ints
from kuberefit.kernels import WHOLE, Installed, Patches, Tiles
from kuberefit.memory.arena import Arena, Mask, PatchPlaces, Places, Rows
from kuberefit.memory.conveyor import Conveyor, joined_sizes
from kuberefit.memory.device import DeviceArena
from kuberefit.memory.host import HostArena

log = logging.getLogger(__name__)

# The most device memory for patches that wait there for the pause: as a share of the tiles, and
# in bytes. The KV cache has the rest, so further patches cross during the pause.
AHEAD_SHARE, MAX_AHEAD_BYTES = 1 / 16, 512 << 20
MIN_AHEAD_BYTES = 1 << 20


class TileWrites(NamedTuple):
    """What is to become of each of some live tiles."""

    # The patches that lead from what it should hold now, oldest first. They are in host memory.
    steps: Sequence[PatchPlaces]
    # If not, it is copied whole at once.
    to_patch: Mask
    digests: Ints
    # Where it lies whole. With no arena, a tile that needs a whole copy is left wrong.
    staging: Arena | None
    offsets: Ints

    def take(self, rows: Rows) -> TileWrites:
        steps = [step.take(rows) for step in self.steps]
        return TileWrites(
            steps, self.to_patch[rows], self.digests[rows], self.staging, self.offsets[rows]
        )

    @property
    def staged(self) -> Ints:
        return self.staging.addresses(self.offsets) if self.staging else 0 * self.offsets


class OnHost:
    """Tiles in host memory. A method's `rows` are those of `tiles` that it is about."""

    def __init__(self, tiles: Tiles) -> None:
        self._tiles = tiles

    def send_ahead(self, order: TileWrites, name: object, threads: int) -> None:
        """The patches are in reach already."""

    def digest(self, rows: Ints) -> Ints:
        return kernels.digest(self._tiles.take(rows))

    def install(self, rows: Ints, order: TileWrites, name: object, threads: int) -> Ints:
        tiles = self._tiles.take(rows)
        *earlier, last = order.steps or [PatchPlaces.none(len(rows))]
        for step in earlier:
            patches = step.take(order.to_patch).for_kernels()
            kernels.apply(tiles.take(order.to_patch), patches, threads)
        last = last._replace(sizes=np.where(order.to_patch, last.sizes, WHOLE))
        return kernels.install(tiles, last.for_kernels(), order.staged, order.digests, threads)


class OnGpu:
    """Tiles on one GPU. The methods are those of OnHost."""

    def __init__(self, tiles: Tiles, device: torch.device) -> None:
        self._tiles, self._conveyor = tiles, Conveyor.to(device)
        self._passes = self._conveyor.scratch.passes
        self._passes.compile_install(tiles.item_sizes)
        share = int(tiles.sizes.sum() * AHEAD_SHARE)
        self._most_ahead = min(max(share, MIN_AHEAD_BYTES), MAX_AHEAD_BYTES)
        self._room: DeviceArena | None = None
        # The name of the steps whose patches are in that room, and where each tile's is.
        self._ahead: tuple[object, Patches] | None = None

    def send_ahead(self, order: TileWrites, name: object, threads: int) -> None:
        """For all of its tiles. An install that gives the same `name` finds the patches there."""
        self._ahead = None
        if not order.steps:
            return
        ends = np.cumsum(joined_sizes(order.steps) * order.to_patch)
        if room := self._room_for(int(ends[-1])):
            sent = order.to_patch & (ends <= room.nbytes)
            patches = _no_patches(len(sent), WHOLE)
            there = self._conveyor.join(order.take(sent).steps, room, threads)
            patches.addresses[sent], patches.sizes[sent] = there.for_kernels()
            self._ahead = name, patches

    def digest(self, rows: Ints) -> Ints:
        return self._passes.digest(self._tiles.take(rows))

    def install(self, rows: Ints, order: TileWrites, name: object, threads: int) -> Ints:
        tiles, outcomes = self._tiles.take(rows), np.full(len(rows), Installed.WRONG.value)
        # Staging on the device is within the pass's own reach.
        staged = order.staged * isinstance(order.staging, DeviceArena)

        def run(which: Ints, patches: Patches, staged: Ints) -> None:
            own = tiles.take(which)
            outcomes[which] = self._passes.install(own, patches, staged, order.digests[which])

        self._passes.gpu.catch_up()
        patches = _no_patches(len(rows), WHOLE if order.steps else 0)
        if self._ahead and self._ahead[0] == name:
            patches = Patches(*(column[rows] for column in self._ahead[1]))
        late = order.to_patch & (patches.sizes == WHOLE)
        now = np.flatnonzero(~late & (order.to_patch | (staged != 0)))
        sizes = np.where(order.to_patch, patches.sizes, WHOLE)
        run(now, Patches(patches.addresses[now], sizes[now]), staged[now])

        if len(waiting := np.flatnonzero(late)):
            self._conveyor.carry_patches(
                order.take(waiting).steps,
                lambda wave, there: run(waiting[wave], there.for_kernels(), staged[waiting[wave]]),
                threads,
            )
        if isinstance(order.staging, HostArena):
            wrong, scratch = np.flatnonzero(outcomes == Installed.WRONG), self._conveyor.scratch
            self._conveyor.carry_tiles(
                order.staging,
                Places(order.offsets, tiles.sizes, tiles.item_sizes).take(wrong),
                lambda wave, there: run(
                    wrong[wave], _no_patches(len(wave), WHOLE), scratch.addresses(there.offsets)
                ),
            )
        mended = order.to_patch & (outcomes == Installed.COPIED)
        return np.where(mended, Installed.MENDED.value, outcomes)

    def _room_for(self, nbytes: int) -> DeviceArena | None:
        """It only grows, and by a margin, so that a warm refit allocates nothing."""
        if self._room is None or self._room.nbytes < min(nbytes, self._most_ahead):
            self._room, size = None, min(max(nbytes * 5 // 4, MIN_AHEAD_BYTES), self._most_ahead)
            try:
                self._room = DeviceArena(size, self._passes.gpu.device) if size else None
            except NoRoom as error:
                log.warning("Patches will cross during the pause, which makes it longer. %s", error)
                self._most_ahead = size // 2 if size > MIN_AHEAD_BYTES else 0
        return self._room


def _no_patches(count: int, size: int) -> Patches:
    return PatchPlaces.none(count, size).for_kernels()
