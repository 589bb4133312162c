"""Calls the passes of the C extension. Importing this fails where it was not built."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kuberefit.kernels import _passes
from kuberefit.kernels.block_fp8 import Blocks
from kuberefit.kernels.mapped import Changes, MappedTiles
from kuberefit.kernels.steps import Steps
from kuberefit.kernels.tiles import Ints, Patches, Published, Tiles


class Native:
    """The passes, with one choice of inner loops. It holds no state, so any thread may call it.

    The extension takes the arguments as one array, and c/module.c reads them in the order in
    which they are listed here.
    """

    def __init__(self, loops: int) -> None:
        self._loops = loops
        self.name = _passes.loops()[loops]

    def digest(self, tiles: Tiles, threads: int) -> Ints:
        return self._run(_passes.DIGEST, [*tiles], threads)

    def apply(self, tiles: Tiles, patches: Patches, threads: int) -> Ints:
        return self._run(_passes.APPLY, [*tiles, *patches], threads)

    def merge(self, tiles: Tiles, patches: Patches, threads: int) -> Ints:
        return self._run(_passes.MERGE, [*tiles, *patches], threads)

    def install(
        self, live: Tiles, patches: Patches, staged: Ints, digests: Ints, threads: int
    ) -> Ints:
        return self._run(_passes.INSTALL, [*live, *patches, staged, digests], threads)

    def publish(
        self,
        sources: Tiles,
        narrow: NDArray[np.bool_],
        formats: Ints,
        snapshots: Ints,
        bases: Ints,
        catch_up: Patches,
        limits: Ints,
        out_address: int,
        threads: int,
        blocks: Blocks | None = None,
    ) -> Published:
        arguments = [*sources, *catch_up, narrow, formats, snapshots, bases, limits]
        kind = _passes.PUBLISH_FP8 if blocks else _passes.PUBLISH
        results = self._run(kind, [*arguments, *(blocks or ())], threads, 4, out_address)
        digests, offsets, sizes, not_finite = results.reshape(4, len(limits))
        return Published(digests, offsets, sizes, not_finite != 0, int(sizes[sizes > 0].sum()))

    def to_steps(self, tiles: Tiles, patches: Patches) -> tuple[Steps, Ints]:
        # An entry takes 3 bytes of a patch or more, and its extras under twice its own size.
        nbytes = int(np.maximum(patches.sizes, 0).sum())
        streams = [np.empty(size, np.uint8) for size in (nbytes // 3, nbytes // 3, 2 * nbytes)]
        starts = np.array([*(each.ctypes.data for each in streams), 0, 0], np.int64)
        cursors = starts.copy()
        results = self._run(_passes.TO_STEPS, [*tiles, *patches], 1, 2, cursors.ctypes.data)
        counts, changes = results.reshape(2, len(tiles.sizes))
        used = (each[:size] for each, size in zip(streams, cursors - starts, strict=False))
        return Steps(counts, *used), changes

    def from_steps(
        self, tiles: Tiles, steps: Steps, backwards: bool, out: int
    ) -> tuple[Ints, Ints] | None:
        lows, codes, extras = (each.ctypes.data for each in steps[1:])
        cursors = np.array([lows, codes, extras, extras + len(steps.extras), out], np.int64)
        arguments = [*tiles, np.full(len(tiles.sizes), backwards), steps.counts]
        results = self._run(_passes.FROM_STEPS, arguments, 1, 2, cursors.ctypes.data)
        sizes, changes = results.reshape(2, len(tiles.sizes))
        return (sizes, changes) if cursors[2] == cursors[3] and (sizes >= 0).all() else None

    def digest_mapped(self, tiles: MappedTiles, threads: int) -> Ints:
        return self._run(_passes.DIGEST_MAPPED, [*tiles], threads)

    def apply_mapped(self, tiles: MappedTiles, patches: Patches, threads: int) -> Changes:
        results = self._run(_passes.APPLY_MAPPED, [*tiles, *patches], threads, 2)
        return Changes(*results.reshape(2, len(tiles.sizes)))

    def write_mapped(self, tiles: MappedTiles, staged: Ints, threads: int) -> Ints:
        return self._run(_passes.WRITE_MAPPED, [*tiles, staged], threads)

    def _run(
        self, kind: int, arguments: list[NDArray[Any]], threads: int, rows: int = 1, out: int = 0
    ) -> Ints:
        count = len(arguments[0])
        table = np.concatenate(arguments, dtype=np.int64)
        results = np.empty(rows * count, np.int64)
        _passes.run(kind, self._loops, count, table.data, results.data, int(out), threads)
        return results


def variants() -> list[Native]:
    """List each variant that this processor can run, with the fastest last."""
    return [Native(loops) for loops in range(len(_passes.loops()))]
