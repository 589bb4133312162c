"""The publish pass on a GPU, with its patches brought to the host."""

from __future__ import annotations

import numpy as np
import torch

from kuberefit import kernels
from kuberefit.geometry.catalog import Ints
from kuberefit.memory import pinning
from kuberefit.memory.arena import Mask
from kuberefit.memory.device import DeviceArena
from kuberefit.memory.host import HostArena
from kuberefit.memory.waves import split_at_changes

# One launch takes the tiles whose limits start within this many bytes. The device needs twice as
# much, and a launch of far fewer tiles would leave much of it idle.
LAUNCH_BYTES = 128 << 20


class DevicePublish:
    """Has the device memory in which patches are made. One thread at a time calls it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._room = DeviceArena(0, device)

    def run(
        self,
        sources: kernels.Tiles,
        narrow: Mask,
        formats: Ints,
        snapshots: Ints,
        limits: Ints,
        patches: HostArena,
        start: int,
    ) -> kernels.Published:
        """As `DevicePasses.publish`. The patches go to `patches`, from `start` on."""
        wanted = np.maximum(limits, 0)
        half = min(int(wanted.sum()), LAUNCH_BYTES + int(wanted.max(initial=0)))
        if self._room.nbytes < 2 * half:
            self._room = DeviceArena(2 * half, self._device)
        room = self._room
        room.gpu.catch_up()
        digests, offsets, sizes = np.zeros((3, len(limits)), np.int64)
        not_finite, used = np.zeros(len(limits), bool), 0
        for rows in split_at_changes((np.cumsum(wanted) - wanted) // LAUNCH_BYTES):
            arguments = narrow[rows], formats[rows], snapshots[rows], limits[rows]
            done = room.passes.publish(
                sources.take(rows), *arguments, room.address + half, room.address
            )
            digests[rows], not_finite[rows] = done.digests, done.not_finite
            offsets[rows], sizes[rows] = done.patch_offsets + used, done.patch_sizes
            if done.patch_bytes:
                span = np.array([start + used]), np.array([done.patch_bytes])
                pinning.pin(patches, *span, room.gpu, paced=False)
                pinning.download(patches, *span, room, np.array([0]))
            used += done.patch_bytes
        return kernels.Published(digests, offsets, sizes, not_finite, used)
