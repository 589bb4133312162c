"""Brings tiles and patches from the host to a GPU, through a scratch arena of a fixed size."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch

from kuberefit import kernels
from kuberefit.kernels import MAX_TILE_BYTES
from kuberefit.kernels.device import passes_on
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles import pinning
from kuberefit.tiles.arena import THREADS, PatchPlaces, Places, Rows
from kuberefit.tiles.buffers import BufferPool
from kuberefit.tiles.device import DeviceArena
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.tiling import ALIGNMENT

# A batch is the tiles that start within this many bytes, so its last one may reach past them.
BATCH_BYTES = 3 * MAX_TILE_BYTES
SCRATCH_BYTES = BATCH_BYTES + MAX_TILE_BYTES


class Batches(NamedTuple):
    """Gives each tile the number of its batch, and its offset in the scratch arena."""

    numbers: Ints
    offsets: Ints

    @classmethod
    def of(cls, sizes: Ints) -> Batches:
        sizes = sizes + -sizes % ALIGNMENT
        return cls(*np.divmod(np.cumsum(sizes) - sizes, BATCH_BYTES))

    def take(self, rows: Rows) -> Batches:
        return Batches(self.numbers[rows], self.offsets[rows])

    def split(self) -> list[Ints]:
        """Return the tiles of each batch."""
        return split_at_changes(self.numbers)


def split_at_changes(numbers: Ints) -> list[Ints]:
    """Return the places of each run of equal numbers."""
    runs = np.split(np.arange(len(numbers)), np.flatnonzero(np.diff(numbers)) + 1)
    return runs if len(numbers) else []


_uploaders: WeakValueDictionary[torch.device, GpuUploader] = WeakValueDictionary()
_making = threading.Lock()


class GpuUploader:
    """Uploads through one GPU's scratch arena, with which a process's threads take turns."""

    def __init__(self, device: torch.device) -> None:
        self.pool = BufferPool.on(device)
        # It is never given back, since installs keep views of it.
        self.scratch = DeviceArena(SCRATCH_BYTES, device)
        # Patches are many and small, so they are gathered here and cross in one copy.
        self._gathered = HostArena(SCRATCH_BYTES)
        self._lock = threading.RLock()

    @staticmethod
    def to(device: torch.device) -> GpuUploader:
        with _making:
            uploader = _uploaders[device] = _uploaders.get(device) or GpuUploader(device)
            return uploader

    def upload_tiles(
        self, arena: HostArena, places: Places, use: Callable[[Ints, Places], None]
    ) -> None:
        """Upload tiles in batches. `use` is told which are in the scratch arena, and where."""
        batches = Batches.of(places.sizes)
        with self._lock:
            for batch in batches.split():
                offsets, sizes, items = places.take(batch)
                pinning.upload(arena, offsets, sizes, self.scratch, batches.offsets[batch])
                use(batch, Places(batches.offsets[batch], sizes, items))

    def upload_checked(self, arena: HostArena, places: Places, use: Callable[[Ints], None]) -> Ints:
        """Do as upload_tiles(), and return the digests of the tiles as `use` has found them."""
        digests, has_kernels = (
            np.zeros(len(places.sizes), np.int64),
            passes_on(self.pool.gpu.device),
        )

        def check_and_use(batch: Ints, there: Places) -> None:
            if has_kernels:
                digests[batch] = self.scratch.digest(there)
            else:
                digests[batch] = arena.digest(places.take(batch), THREADS)
            use(batch)

        self.upload_tiles(arena, places, check_and_use)
        return digests

    def upload_patches(
        self, steps: Sequence[PatchPlaces], use: Callable[[Ints, PatchPlaces], None], threads: int
    ) -> None:
        """Upload joined patches in batches. `use` is told whose are in scratch, and where."""
        with self._lock:
            for batch in Batches.of(joined_sizes(steps)).split():
                use(batch, self.join([step.take(batch) for step in steps], self.scratch, threads))

    def join(
        self, steps: Sequence[PatchPlaces], into: DeviceArena, threads: int, start: int = 0
    ) -> PatchPlaces:
        """Put each tile's patches end to end, which makes them one. They must fit from `start`."""
        totals = joined_sizes(steps)
        offsets, batches = start + np.cumsum(totals) - totals, Batches.of(totals)
        sources = np.column_stack([step.for_kernels().addresses for step in steps])
        sizes = np.column_stack([step.sizes for step in steps])
        with self._lock:
            for batch in batches.split():
                taken = (sizes[batch] > 0) & (totals[batch, None] > 0)
                own, gathered = sizes[batch][taken], self._gathered
                span = np.array([0]), own.sum(keepdims=True)
                pinning.pin(gathered, *span, into.gpu, paced=False)
                targets = gathered.addresses(np.cumsum(own) - own)
                kernels.copy(sources[batch][taken], targets, own, threads)
                pinning.upload(gathered, *span, into, offsets[batch[:1]])
        return PatchPlaces(into, offsets, totals)


def joined_sizes(steps: Sequence[PatchPlaces]) -> Ints:
    """Return the size of each tile's patches, laid end to end.

    Patches that outgrow the largest tile count as 0, so that tile then fails its digest.
    """
    totals = np.sum([np.maximum(step.sizes, 0) for step in steps], axis=0)
    return np.where(totals > kernels.MAX_TILE_BYTES, 0, totals)
