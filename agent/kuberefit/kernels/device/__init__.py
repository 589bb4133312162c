"""The passes over tiles in a GPU's memory. Only ranks import this, since it needs torch.

Every address is one of that GPU's, and the results are those of the reference. A call returns when
its work is done, but does not wait for what the caller has queued before it.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kuberefit import kernels
from kuberefit.kernels import reference
from kuberefit.kernels.block_fp8 import Blocks
from kuberefit.kernels.tiles import (
    FORMATS,
    WHOLE,
    WIDTH,
    Column,
    Installed,
    Ints,
    Patches,
    Published,
    Tiles,
)
from kuberefit.tiles import accelerators
from kuberefit.tiles.accelerators import Gpu

log = logging.getLogger(__name__)

# So each thread takes 16 bytes of a digest's row.
WARPS = 8
_FORMATS = np.array(FORMATS, np.int64)
# Triton compiles at a kernel's first launch, which two threads must not do at once.
_launching = threading.Lock()


class DevicePasses:
    """Runs the passes on one GPU, from any thread. `kuberefit.kernels` has the arguments."""

    def __init__(self, gpu: Gpu) -> None:
        from kuberefit.kernels.device import block_fp8, programs

        self.gpu = gpu
        self._programs: Any = programs
        self._find_scales: Any = block_fp8.find_scales
        with gpu.working():
            self._keys = torch.from_numpy(reference.KEYS.view(np.int64)).to(gpu.device)

    def digest(self, tiles: Tiles) -> Ints:
        return self._run(self._programs.digest, tiles, {})[Column.RESULT]

    def apply(self, tiles: Tiles, patches: Patches) -> Ints:
        columns = {Column.PATCH: patches.addresses, Column.PATCH_SIZE: patches.sizes}
        return self._run(self._programs.apply, tiles, columns)[Column.RESULT]

    def install(self, live: Tiles, patches: Patches, staged: Ints, digests: Ints) -> Ints:
        columns = {
            Column.PATCH: patches.addresses,
            Column.PATCH_SIZE: patches.sizes,
            Column.DENSE: staged,
            Column.DIGEST: digests,
        }
        return self._run(self._programs.install, live, columns)[Column.RESULT]

    def publish(
        self,
        sources: Tiles,
        narrow: NDArray[np.bool_],
        formats: Ints,
        snapshots: Ints,
        limits: Ints,
        drafts_address: int,
        out_address: int,
        blocks: Blocks | None = None,
    ) -> Published:
        """Run the publish pass. A tile's base is its snapshot. With none, it goes whole.

        `drafts_address` is as much room again as `out_address`, for use during the call.
        """
        limits = np.where(snapshots == 0, WHOLE, limits)
        room, (widths, masks, patterns) = np.maximum(limits, 0), _FORMATS[formats].T
        columns = {
            Column.DENSE: snapshots,
            Column.PATCH: drafts_address + np.cumsum(room) - room,
            Column.PATCH_SIZE: limits,
            Column.MASK: masks,
            Column.PATTERN: patterns,
            Column.HALVES: (widths == 4).astype(np.int64),
        }
        done = self._run(self._programs.publish, sources, columns, narrow, out_address, blocks)
        sizes = done[Column.PATCH_SIZE]
        offsets = np.where(sizes > 0, done[Column.PATCH] - out_address, 0)
        not_finite = done[Column.RESULT] != 0
        return Published(
            done[Column.DIGEST], offsets, sizes, not_finite, int(sizes[sizes > 0].sum())
        )

    def compile_install(self, item_sizes: Ints) -> None:
        """Compile the install's kernels now, which would add seconds to the first pause."""
        for unit in np.unique(np.minimum(item_sizes, 8)).tolist():
            for program in (self._programs.digest, self._programs.install):
                for aligned in (False, True):
                    with self.gpu.working():
                        empty = torch.zeros(WIDTH, dtype=torch.int64)
                        empty[Column.RUN] = 16
                        table = empty.to(self.gpu.device)
                        self.launch(program, 1, table, BYTES=unit, ALIGNED=aligned)

    @contextmanager
    def uploaded(self, tensor: torch.Tensor) -> Iterator[int]:
        """Yield the address of a copy on the GPU."""
        with self.gpu.working():
            there = tensor.to(self.gpu.device)
        yield accelerators.address_of(there)

    def _run(
        self,
        program: Any,
        tiles: Tiles,
        columns: dict[Column, Ints],
        narrow: NDArray[np.bool_] | None = None,
        out_address: int = 0,
        blocks: Blocks | None = None,
    ) -> list[Ints]:
        """Launch the program once for each form of tile, and return the table's columns."""
        kernels.check(tiles, *columns.values())
        table = np.zeros((len(tiles.sizes), WIDTH), np.int64)
        if not len(table):
            return list(table.T)
        pitches = np.where((tiles.row_sizes == tiles.sizes) & (not blocks), 0, tiles.pitches)
        table[:, :4] = np.column_stack([tiles.addresses, tiles.sizes, tiles.row_sizes, pitches])
        for column, values in columns.items():
            table[:, column] = values
        narrowed = np.zeros(len(table), np.int64) if narrow is None else narrow.astype(np.int64)
        bits = tiles.addresses | tiles.row_sizes | (pitches >> narrowed) | table[:, Column.DENSE]
        if blocks:
            blocks.check(tiles)
            bits |= blocks.column | pitches >> (narrowed + 1)
            with self.gpu.working():
                places = torch.from_numpy(np.column_stack(blocks)).to(self.gpu.device)
            rows = np.arange(len(table)) * places[0].nbytes
            table[:, Column.BLOCKS] = accelerators.address_of(places) + rows
        aligned = (bits % 16 == 0) & (program is not self._programs.apply)
        forms = np.minimum(tiles.item_sizes, 8) * 4 + aligned * 2 + narrowed
        order = np.argsort(forms, kind="stable")
        found = np.unique(forms[order], return_index=True, return_counts=True)
        with self.gpu.working():
            there = torch.from_numpy(table[order]).to(self.gpu.device)
            cursor = [] if narrow is None else [torch.tensor([out_address]).to(self.gpu.device)]
            for form, first, count in zip(*(each.tolist() for each in found), strict=True):
                constants = {"BYTES": form // 4, "ALIGNED": bool(form & 2)}
                constants |= {"NARROW": bool(form & 1)} if cursor else {}
                if blocks:
                    self.launch(self._find_scales, count, there[first:], **constants)
                constants |= {"FP8": bool(blocks)} if cursor else {}
                self.launch(program, count, there[first:], *cursor, **constants)
            table[order] = there.cpu().numpy()
        return list(np.ascontiguousarray(table.T))

    def launch(
        self, program: Any, count: int, table: torch.Tensor, *more: torch.Tensor, **constants: Any
    ) -> None:
        """Queue a program for each of the table's first rows. Call it inside `gpu.working()`."""
        with _launching:
            self.gpu.launch(program, count, table, self._keys, *more, num_warps=WARPS, **constants)


@cache
def passes_on(device: torch.device) -> DevicePasses | None:
    """Return a GPU's passes. None on the CPU, and where Triton fails or gives wrong results."""
    if device.type == "cpu":
        return None
    gpu = accelerators.gpu_at(device)
    try:
        passes = DevicePasses(gpu)
        _self_test(passes)
    except Exception as error:  # Triton's errors have no common base.
        log.warning(
            "kuberefit's kernels do not run on %s, so every refit moves whole tensors between it "
            "and the host. They need Triton and a C compiler. %s: %s",
            device,
            type(error).__name__,
            error,
        )
        return None
    return passes


def _self_test(passes: DevicePasses) -> None:
    """Refit one small tile through each of the passes, and raise if a digest is wrong."""
    size, one = 1 << 13, np.ones(1, np.int64)
    here = torch.from_numpy(reference.KEYS.view(np.int16))[: size // 2].repeat(6, 1)
    here[0, ::97] += 1
    expected = kernels.digest(Tiles.dense(one * here.data_ptr(), one * size, one * 2))
    with passes.gpu.working():
        there = here.to(passes.gpu.device)
    addresses = accelerators.address_of(there) + size * np.arange(6)[:, None]
    source, snapshot, staged, live = (Tiles.dense(at, one * size, one * 2) for at in addresses[:4])
    drafts, out = addresses[4:, 0].tolist()

    made = passes.publish(source, one == 0, one, snapshot.addresses, one * size, drafts, out)
    patch = Patches(one * out, made.patch_sizes)
    patched = passes.digest(staged) + passes.apply(staged, patch)
    outcome = passes.install(live, patch, 0 * one, expected)
    if not (made.digests == expected == patched and outcome == Installed.PATCHED):
        raise ArithmeticError("a digest differs from the host's")
