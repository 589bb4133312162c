"""Writes a host snapshot of tiles that lie on a GPU, so that the trainer waits only for PCIe.

The GPU's pass casts, digests and checks one batch of tiles, while the batch before it crosses into
the pinned slot. A thread follows behind, and compares what has arrived with the last version.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial

import numpy as np

from kuberefit import kernels
from kuberefit.errors import RefitError
from kuberefit.kernels import WHOLE, Published
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles import pinning
from kuberefit.tiles.arena import THREADS, PatchPlaces, Places
from kuberefit.tiles.buffers import BufferPool
from kuberefit.tiles.device import DeviceArena
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.tensors import pinned_arena
from kuberefit.tiles.tiling import ALIGNMENT
from kuberefit.tiles.uploader import SCRATCH_BYTES, Batches
from kuberefit.trainer.publish_pass import PublishedTiles, Sources
from kuberefit.trainer.sources.source import Piece


class Comparison:
    """Makes one version's patches, batch by batch, from its tiles in host memory.

    `base` has the last version, if there is one. If it is the slot itself, a batch has to be
    compared before the slot is written, and so it is done within add().
    """

    def __init__(
        self,
        places: Places,
        slot: HostArena,
        base: HostArena | None,
        limits: Ints,
        patches: HostArena,
    ) -> None:
        self.slot, self.in_place = slot, base is slot
        self._places, self._base, self._limits, self._patches = places, base, limits, patches
        self._offsets, self._sizes = 0 * limits, np.full(len(limits), WHOLE)
        self._used = 0
        self._thread = ThreadPoolExecutor(1, "kuberefit-compare")
        self._batches: list[Future[None]] = []

    def add(self, rows: Ints, addresses: Ints, digests: Ints) -> None:
        """Take tiles that have arrived, with the digests that the GPU has found."""
        if self.in_place:
            self._compare(rows, addresses, digests)
        elif self._base:
            self._batches.append(self._thread.submit(self._compare, rows, addresses, digests))

    def finish(self, published: Published) -> Published:
        """Wait for the patches, and return the GPU's results with them."""
        self._thread.shutdown()
        for batch in self._batches:
            batch.result()
        return published._replace(
            patch_offsets=self._offsets, patch_sizes=self._sizes, patch_bytes=self._used
        )

    def cancel(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _compare(self, rows: Ints, addresses: Ints, digests: Ints) -> None:
        assert self._base is not None
        offsets, sizes, item_sizes = self._places.take(rows)
        bases, zeros = self._base.addresses(offsets), 0 * rows
        done = kernels.publish(
            kernels.Tiles.dense(addresses, sizes, item_sizes),
            zeros != 0,
            zeros,
            bases if self.in_place else zeros,
            bases,
            PatchPlaces.none(len(rows)).for_kernels(),
            self._limits[rows],
            self._patches.address + self._used,
            THREADS,
        )
        if (done.digests != digests).any():
            raise RefitError("Some weights have changed on their way from the GPU to the host.")
        self._offsets[rows], self._sizes[rows] = done.patch_offsets + self._used, done.patch_sizes
        self._used += done.patch_bytes


class Download:
    """Brings these tiles to their `places` in a slot. Making one may raise NoRoom."""

    def __init__(self, tiles: PublishedTiles, places: Places) -> None:
        self._tiles, self._places = tiles, places
        self._pool = BufferPool.on(tiles.device)
        # The batches take turns in the two halves of a buffer.
        self._half = min(SCRATCH_BYTES, int((places.sizes + -places.sizes % ALIGNMENT).sum()))
        self._pool.give_back(self._pool.take(2 * self._half))

    def run(self, pieces: Callable[[], Sequence[Piece]], comparison: Comparison) -> Published:
        """Fill the comparison's slot. No tile of the result has a patch yet."""
        gpu, (offsets, sizes, _) = self._pool.gpu, self._places
        zeros = 0 * sizes
        found = Published(zeros.copy(), zeros, zeros + WHOLE, zeros != 0, 0)
        if not comparison.in_place:
            pinning.pin(comparison.slot, offsets, sizes, gpu, paced=False)
        with self._pool.lend(2 * self._half) as room:
            for sources in self._tiles.sources(pieces):
                gpu.catch_up()
                in_order = sources.take(np.argsort(offsets[sources.rows]))
                self._bring(in_order, room, found, comparison)
        return found

    def _bring(
        self, sources: Sources, room: DeviceArena, found: Published, comparison: Comparison
    ) -> None:
        def pack(batch: Ints | None, half: int) -> None:
            if batch is not None:
                rows, tiles, narrow, formats, blocks = sources.take(batch)
                packed, whole = room.addresses(half + batches.offsets[batch]), 0 * batch + WHOLE
                done = room.passes.compare(tiles, narrow, formats, packed, whole, 0 * batch, blocks)
                found.digests[rows], found.not_finite[rows] = done.digests, done.not_finite

        batches = Batches.of(sources.tiles.sizes)
        coming, half = iter(batches.split()), 0
        pack(batch := next(coming, None), half)
        while batch is not None:
            rows, within = sources.rows[batch], batches.offsets[batch]
            offsets, sizes, _ = self._places.take(rows)
            host, at = (
                (self._landing, within) if comparison.in_place else (comparison.slot, offsets)
            )
            batch, packed, half = next(coming, None), half + within, self._half - half
            pinning.download(host, at, sizes, room, packed, meanwhile=partial(pack, batch, half))
            comparison.add(rows, host.addresses(at), found.digests[rows])

    @cached_property
    def _landing(self) -> HostArena:
        return pinned_arena(self._half, [self._tiles.device])
