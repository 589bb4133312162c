"""The passes through a map, over tiles in a GPU's memory. `kernels.mapped` has the arguments."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from kuberefit.kernels.device import DevicePasses
from kuberefit.kernels.mapped import Changes, MappedTiles
from kuberefit.kernels.tiles import Ints, Patches

# A program's row of the table has the fields of MappedTiles, and then these. The width is even for
# the reason that `tiles.WIDTH` gives.
SOURCE, SOURCE_SIZE, RESULT, LIVE_CHANGE, _, WIDTH = len(MappedTiles._fields) + np.arange(6)


class MappedOnGpu:
    """Runs the passes on one GPU, from any thread.

    A part of an item must lie at an address that is a multiple of its size, up to 4 bytes. A nibble
    is changed within its aligned word, all of which must be in the live tensor.
    """

    def __init__(self, passes: DevicePasses) -> None:
        from kuberefit.kernels.device import mapped_programs

        self._passes = passes
        self._programs: Any = mapped_programs

    def digest_mapped(self, tiles: MappedTiles, threads: int) -> Ints:
        return self._run(self._programs.digest, tiles).tiles

    def apply_mapped(self, tiles: MappedTiles, patches: Patches, threads: int) -> Changes:
        return self._run(self._programs.apply, tiles, *patches)

    def write_mapped(self, tiles: MappedTiles, staged: Ints, threads: int) -> Ints:
        self._run(self._programs.write, tiles, staged)
        return self._passes.digest(tiles.dense(staged))

    def compile(self, tiles: MappedTiles) -> None:
        """Compile the kernels for these tiles now, which would add seconds to a pause."""
        self._passes.compile_install(np.append(tiles.item_sizes, [1, 4]))
        empty = np.zeros((1, WIDTH), np.int64)
        empty[0, [MappedTiles._fields.index(name) for name in ("row_sizes", "heights")]] = 1
        for form in np.unique(_forms(tiles)):
            for program in (self._programs.digest, self._programs.apply, self._programs.write):
                self._launch(program, empty, form[None])

    def _run(self, program: Any, tiles: MappedTiles, *sources: Ints) -> Changes:
        table = np.zeros((len(tiles.sizes), WIDTH), np.int64)
        table[:, : SOURCE + len(sources)] = np.column_stack([*tiles, *sources])
        if len(table):
            self._launch(program, table, _forms(tiles))
        return Changes(table[:, RESULT], table[:, LIVE_CHANGE])

    def _launch(self, program: Any, table: Ints, forms: Ints) -> None:
        """Launch the program once for each form of tile, and bring its results into `table`."""
        gpu, order = self._passes.gpu, np.argsort(forms, kind="stable")
        found = np.unique(forms[order], return_index=True, return_counts=True)
        with gpu.working():
            there = torch.from_numpy(table[order]).to(gpu.device)
            for form, first, count in zip(*(each.tolist() for each in found), strict=True):
                unit, bits = divmod(form, 64)
                self._passes.launch(program, count, there[first:], BYTES=unit, BITS=bits)
            table[order] = there.cpu().numpy()


def _forms(tiles: MappedTiles) -> Ints:
    """Return each tile's bytes in a unit times 64, plus its bits in a part of that."""
    units = np.minimum(tiles.item_sizes, 8)
    forms: Ints = units * 64 + np.minimum(4 << np.minimum(tiles.shifts, 3), 8 * units)
    return forms
