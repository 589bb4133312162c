"""Arenas in a GPU's memory. Only the process that made one can use it or serve it."""

from __future__ import annotations

import secrets
import threading

import numpy as np
import torch

from kuberefit import kernels
from kuberefit.kernels.device import DevicePasses, passes_on
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles import accelerators
from kuberefit.tiles.arena import ABSENT, Arena, PatchPlaces, Places, Region, lie_within

# Longer than a reader waits for a holder that has fallen silent.
LINGER_SECONDS = 10.0


class DeviceArena(Arena):
    """An arena on a GPU. Views of `tensor` keep it alive. Raises NoRoom if it does not fit."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.id, self.nbytes = secrets.token_hex(8), nbytes
        self.gpu = accelerators.gpu_at(device)
        self.tensor = self.gpu.allocate(nbytes)
        self.address = accelerators.address_of(self.tensor)
        # As a HostArena's.
        self.stamp = 0

    @property
    def regions(self) -> tuple[Region]:
        return (Region(self.address, self.nbytes, str(self.gpu.device), self.tensor),)

    def addresses(self, offsets: Ints) -> Ints:
        return np.where(offsets == ABSENT, 0, offsets + self.address)

    def contains(self, offsets: Ints, sizes: Ints) -> bool:
        return lie_within(offsets, sizes, self.nbytes)

    def digest(self, places: Places, threads: int = 1) -> Ints:
        return self.passes.digest(self._tiles(places))

    def patch(self, places: Places, patches: PatchPlaces, threads: int = 1) -> Ints:
        """Apply patches, which must be on the same device."""
        assert isinstance(patches.arena, DeviceArena)
        return self.passes.apply(self._tiles(places), patches.for_kernels())

    def linger(self) -> None:
        """Keep it for a while. A peer may still be reading it, and NIXL crashes if it is freed."""
        timer = threading.Timer(LINGER_SECONDS, id, [self.tensor])
        timer.daemon = True
        timer.start()

    @property
    def passes(self) -> DevicePasses:
        passes = passes_on(self.gpu.device)
        assert passes is not None
        return passes

    def _tiles(self, places: Places) -> kernels.Tiles:
        return kernels.Tiles.dense(self.address + places.offsets, places.sizes, places.item_sizes)


def can_hold_tiles(device: torch.device) -> bool:
    """Whether tiles can land on it, and be checked and served there."""
    if device.type == "cpu" or not accelerators.gpu_at(device).reachable:
        return False
    return passes_on(device) is not None


def region_of(storage: torch.UntypedStorage) -> Region | None:
    """Describe a storage for the transports, or return None if none of them can take it."""
    device, address = storage.device, accelerators.address_of(storage)
    if device.type != "cpu" and not accelerators.gpu_at(device).can_register(address):
        return None
    return Region(address, storage.nbytes(), str(device), storage)
