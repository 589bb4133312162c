"""The passes through a map, over tiles in a GPU's memory. `kernels.mapped` has the arguments."""

from __future__ import annotations

import logging
from functools import cache
from typing import Any

import numpy as np
import torch

from kuberefit.kernels.device import DevicePasses, passes_on, raise_if_out_of_memory
from kuberefit.kernels.mapped import Changes, MappedPasses, MappedTiles, Reference
from kuberefit.kernels.tiles import Ints, Patches

log = logging.getLogger(__name__)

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
        """Like the plain install on a GPU, this digests what has arrived and not what was sent."""
        self._run(self._programs.write, tiles, staged)
        return self.digest_mapped(tiles, threads)

    def compile(self, tiles: MappedTiles) -> None:
        """Compile the kernels for these tiles now, which would add seconds to a pause."""
        self._passes.compile_install(np.array([1, 4]))  # The item sizes of `Sections`.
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


@cache
def mapped_passes_on(device: torch.device) -> MappedOnGpu | None:
    """Return a GPU's passes through maps, or None as `passes_on` does."""
    if (plain := passes_on(device)) is None:
        return None
    try:
        passes, here = MappedOnGpu(plain), _sample()
        with plain.uploaded(here) as address:
            if _results(passes, address) != _results(Reference(), here.data_ptr()):
                raise ArithmeticError("a digest differs from the host's")
    except Exception as error:  # Triton's errors have no common base.
        raise_if_out_of_memory(device, error)
        log.warning(
            "kuberefit's kernels for layout maps do not run on %s, so weights that are transposed "
            "or shuffled there are written whole. %s: %s",
            device,
            type(error).__name__,
            error,
        )
        return None
    return passes


def _sample() -> torch.Tensor:
    """Return 256 bytes each of: two tables that transpose nibbles, live, staged and a patch."""
    steps = torch.arange(32)
    # The patch is one chunk, which sets bytes 3 and 200.
    patch = torch.tensor([0, 1, 3, 200, 0x1234] + [0] * 123, dtype=torch.int16).view(torch.int64)
    return torch.cat([steps, 16 * steps, -steps, steps * 0x123456789ABCDEF, patch])


def _results(body: MappedPasses, sample: int) -> list[list[int]]:
    rows, columns, live, staged, patch = (sample + 256 * np.arange(5)).tolist()
    tiles = MappedTiles(*np.array([[live, 256, 1, 16, 0, 0, 16, 0, rows, columns, 0, 0, 1]]).T)
    written = body.write_mapped(tiles, np.array([staged]), 1)
    changes = body.apply_mapped(tiles, Patches(np.array([patch]), np.array([10])), 1)
    return [each.tolist() for each in (written, *changes, body.digest_mapped(tiles, 1))]


def _forms(tiles: MappedTiles) -> Ints:
    """Return each tile's bytes in a unit times 64, plus its bits in a part of that."""
    units = np.minimum(tiles.item_sizes, 8)
    forms: Ints = units * 64 + np.minimum(4 << np.minimum(tiles.shifts, 3), 8 * units)
    return forms
