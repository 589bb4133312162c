"""The passes over tiles in a GPU's memory. Only ranks import this, since it needs torch.

Every address is one of that GPU's, and the results are those of the reference. A call returns when
its work is done, but does not wait for what the caller has queued before it.
"""

from __future__ import annotations

import logging
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import product
from typing import Any, NamedTuple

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
    FloatFormat,
    Installed,
    Ints,
    Patches,
    Published,
    Tiles,
)
from kuberefit.tiles import accelerators
from kuberefit.tiles.accelerators import Gpu, NoRoom

log = logging.getLogger(__name__)

# So each thread takes 16 bytes of a digest's row.
THREADS = 256
_ROW_BYTES = 4 * reference.COLUMNS
# The least that torch's allocator takes from a GPU, which is enough to try the kernels out.
_LOADING_BYTES = 2 << 20
# Triton compiles at a kernel's first launch, which two threads must not do at once.
_launching = threading.Lock()


class _Table(NamedTuple):
    """The programs' arguments, with the tiles of each form next to each other."""

    rows: Ints
    # Each tile's row.
    places: Ints
    # For each form: its first row, its number of rows, and its constants.
    launches: list[tuple[int, int, dict[str, int]]]


class DevicePasses:
    """Runs the passes on one GPU, from any thread. `kuberefit.kernels` has the arguments."""

    def __init__(self, gpu: Gpu) -> None:
        from kuberefit.kernels.device import block_fp8, programs, publish_programs

        self.gpu = gpu
        self._programs: Any = programs
        self._publishing: Any = publish_programs
        self._find_scales: Any = block_fp8.find_scales
        with gpu.working():
            self._keys = torch.from_numpy(reference.KEYS.view(np.int64)).to(gpu.device)

    def digest(self, tiles: Tiles) -> Ints:
        return self._run([self._programs.digest], tiles, {})[Column.RESULT]

    def apply(self, tiles: Tiles, patches: Patches) -> Ints:
        columns = {Column.PATCH: patches.addresses, Column.PATCH_SIZE: patches.sizes}
        return self._run([self._programs.apply], tiles, columns)[Column.RESULT]

    def install(self, live: Tiles, patches: Patches, staged: Ints, digests: Ints) -> Ints:
        columns = _install_columns(patches, staged, digests)
        return self._run([self._programs.install], live, columns)[Column.RESULT]

    def prepare_install(
        self, live: Tiles, patches: Patches, digests: Ints, room: torch.Tensor, pinned: torch.Tensor
    ) -> Callable[[], Ints]:
        """Return a call that does `install` with no staged tiles, and has only to launch and wait.

        Its table stays in `room`, and comes back through `pinned`. Both have `table_bytes`.
        """
        programs = [self._programs.install]
        columns = _install_columns(patches, 0 * digests, digests)
        kernels.check(live, *columns.values())
        table = self._table(programs, live, columns)
        there, here = (
            each[: table.rows.nbytes].view(torch.int64).view(-1, WIDTH) for each in (room, pinned)
        )
        with self.gpu.working():
            there.copy_(torch.from_numpy(table.rows))

        def install() -> Ints:
            with self.gpu.working():
                self._launch_all(programs, table, there)
                here.copy_(there, non_blocking=True)
            outcomes: Ints = here.numpy()[table.places, Column.RESULT]
            return outcomes

        return install

    def compare(
        self,
        sources: Tiles,
        narrow: NDArray[np.bool_],
        formats: Ints,
        snapshots: Ints,
        limits: Ints,
        marks: Ints,
        blocks: Blocks | None = None,
    ) -> Published:
        """Do all of the publish pass but the writing of the patches, which lie in the tiles' order.

        A tile's base is its snapshot. With none, it goes whole. At `marks`, each tile that has a
        limit needs its `marks_sizes`, from a multiple of 16 bytes.
        """
        limits = np.where(snapshots == 0, WHOLE, limits)
        columns = {Column.DENSE: snapshots, Column.PATCH_SIZE: limits, Column.MARKS: marks}
        columns |= zip((Column.MASK, Column.PATTERN, Column.ONES), _TESTS[formats].T, strict=True)
        sampled = ((limits != WHOLE) & (sources.sizes >= reference.MIN_SAMPLED_BYTES)).any()
        programs = [self._find_scales] if blocks else []
        programs += [self._publishing.sample] if sampled else []
        done = self._run([*programs, self._publishing.compare], sources, columns, narrow, blocks)
        sizes = done[Column.PATCH_SIZE]
        ends = np.cumsum(np.maximum(sizes, 0))
        offsets, not_finite = np.where(sizes > 0, ends - sizes, 0), done[Column.RESULT] != 0
        return Published(done[Column.DIGEST], offsets, sizes, not_finite, int(ends.max(initial=0)))

    def write_patches(self, snapshots: Tiles, marks: Ints, addresses: Ints) -> None:
        """Write the patches of tiles for which compare() has found a size over 0."""
        columns = {Column.MARKS: marks, Column.PATCH: addresses}
        self._run([self._publishing.write_patch], snapshots, columns)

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
        programs: Sequence[Any],
        tiles: Tiles,
        columns: dict[Column, Ints],
        narrow: NDArray[np.bool_] | None = None,
        blocks: Blocks | None = None,
    ) -> list[Ints]:
        """Run the programs on these tiles, and return the table's columns."""
        kernels.check(tiles, *columns.values())
        if not len(tiles.sizes):
            return list(np.zeros((WIDTH, 0), np.int64))
        with ExitStack() as stack:
            if blocks:
                blocks.check(tiles)
                places = np.column_stack(blocks)
                address = stack.enter_context(self.uploaded(torch.from_numpy(places)))
                columns[Column.BLOCKS] = address + np.arange(len(places)) * places[0].nbytes
            table = self._table(programs, tiles, columns, narrow, blocks)
            with self.gpu.working():
                there = torch.from_numpy(table.rows).to(self.gpu.device)
                self._launch_all(programs, table, there)
                return list(there.cpu().numpy()[table.places].T.copy())

    def _table(
        self,
        programs: Sequence[Any],
        tiles: Tiles,
        columns: dict[Column, Ints],
        narrow: NDArray[np.bool_] | None = None,
        blocks: Blocks | None = None,
    ) -> _Table:
        rows = np.zeros((len(tiles.sizes), WIDTH), np.int64)
        pitches = np.where((tiles.row_sizes == tiles.sizes) & (not blocks), 0, tiles.pitches)
        rows[:, :4] = np.column_stack([tiles.addresses, tiles.sizes, tiles.row_sizes, pitches])
        for column, values in columns.items():
            rows[:, column] = values
        narrowed = np.zeros(len(rows), np.int64) if narrow is None else narrow.astype(np.int64)
        bits = tiles.addresses | tiles.row_sizes | (pitches >> narrowed) | rows[:, Column.DENSE]
        if blocks:
            bits |= blocks.column | pitches >> (narrowed + 1)
        aligned = (bits % 16 == 0) & ("ALIGNED" in programs[-1].arg_names)
        forms = np.minimum(tiles.item_sizes, 8) * 4 + aligned * 2 + narrowed
        order, launches = np.argsort(forms, kind="stable"), []
        found = np.unique(forms[order], return_index=True, return_counts=True)
        for form, first, count in zip(*(each.tolist() for each in found), strict=True):
            constants = {"BYTES": form // 4, "ALIGNED": bool(form & 2), "NARROW": bool(form & 1)}
            launches.append((first, count, constants | {"FP8": bool(blocks)}))
        return _Table(rows[order], np.argsort(order, kind="stable"), launches)

    def _launch_all(self, programs: Sequence[Any], table: _Table, there: torch.Tensor) -> None:
        for (first, count, constants), program in product(table.launches, programs):
            own = {name: constants[name] for name in program.arg_names[2:]}
            self.launch(program, count, there[first:], **own)

    def launch(self, program: Any, count: int, table: torch.Tensor, **constants: Any) -> None:
        """Queue a program for each of the table's first rows. Call it inside `gpu.working()`."""
        options = launch_options(program, self.gpu.backend, self.gpu.warp_size)
        with _launching:
            self.gpu.launch(program, count, table, self._keys, **options, **constants)


def launch_options(program: Any, backend: str, warp_size: int) -> dict[str, int]:
    options = {"num_warps": THREADS // warp_size}
    if backend == "cuda" and program.fn.__name__ == "compare":
        # Four programs then share a multiprocessor. The forms for FP8 would take a few more.
        options["maxnreg"] = 64
    return options


def _install_columns(patches: Patches, staged: Ints, digests: Ints) -> dict[Column, Ints]:
    return {
        Column.PATCH: patches.addresses,
        Column.PATCH_SIZE: patches.sizes,
        Column.DENSE: staged,
        Column.DIGEST: digests,
    }


def table_bytes(tiles: int) -> int:
    return 8 * WIDTH * tiles


def marks_sizes(tiles: Tiles) -> Ints:
    """Return the bytes that each tile's marks take: one or two for each 16 of its whole rows."""
    sizes: Ints = -(-tiles.sizes // _ROW_BYTES) * THREADS * np.where(tiles.item_sizes == 1, 2, 1)
    return sizes


def _test_of(form: FloatFormat) -> tuple[int, int, int]:
    """Return the columns MASK, PATTERN and ONES for a format."""
    if form.size == 8:
        return form.mask, form.pattern | 1, 1  # So that the lower word never matches.
    ones = sum(1 << 8 * start for start in range(0, 8, form.size))
    return form.mask * ones, form.pattern * ones, ones % 2**32


_TESTS = np.array(list(map(_test_of, FORMATS)), np.uint64).view(np.int64)


@cache
def passes_on(device: torch.device) -> DevicePasses | None:
    """Return a GPU's passes. None on the CPU, and where Triton fails or gives wrong results."""
    if device.type == "cpu":
        return None
    gpu = accelerators.gpu_at(device)
    try:
        _find_a_cache()
        passes = DevicePasses(gpu)
        _self_test(passes)
    except Exception as error:  # Triton's errors have no common base.
        raise_if_out_of_memory(device, error)
        log.warning(
            "kuberefit's kernels do not run on %s, so every refit moves whole tensors between it "
            "and the host. They need Triton, a C compiler and Python's headers. %s: %s",
            device,
            type(error).__name__,
            error,
        )
        return None
    return passes


def raise_if_out_of_memory(device: torch.device, error: Exception) -> None:
    """Keep a lack of memory, which passes, from ruling the kernels out for good."""
    if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
        raise NoRoom(device, _LOADING_BYTES) from error


def _find_a_cache() -> None:
    """Give Triton a folder for its kernels if it cannot write its own, as in a read-only image."""
    from triton import knobs

    with suppress(OSError):
        os.makedirs(knobs.cache.dir, exist_ok=True)
    if not os.access(knobs.cache.dir, os.W_OK):
        knobs.cache.dir = tempfile.mkdtemp(prefix="kuberefit-triton-")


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
    marks, out = addresses[4:]

    made = passes.compare(source, one == 0, one, snapshot.addresses, one * size, marks)
    passes.write_patches(snapshot, marks, out)
    patch = Patches(out, made.patch_sizes)
    patched = passes.digest(staged) + passes.apply(staged, patch)
    outcome = passes.install(live, patch, 0 * one, expected)
    if not (made.digests == expected == patched and outcome == Installed.PATCHED):
        raise ArithmeticError("a digest differs from the host's")
