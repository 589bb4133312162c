"""The passes over tiles in host memory: digest, apply a patch, publish and install.

Each call takes all tiles at once, as one-dimensional arrays of one length. The caller vouches for
the addresses, and tiles that are written must not overlap. The bytes of a patch are not trusted.
The C extension releases the GIL and uses up to `threads` threads. Where it was not built, the
NumPy reference gives the same results. docs/kernels.md has the definitions.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kuberefit.kernels import reference, steps
from kuberefit.kernels.block_fp8 import Blocks
from kuberefit.kernels.mapped import MappedPasses, Reference
from kuberefit.kernels.tiles import (
    FORMATS,
    MAX_TILE_BYTES,
    WHOLE,
    Installed,
    Ints,
    Patches,
    Published,
    Tiles,
    float_format,
)

__all__ = [
    "MAX_TILE_BYTES",
    "NATIVE",
    "WHOLE",
    "Blocks",
    "Installed",
    "Patches",
    "Published",
    "Tiles",
    "apply",
    "check",
    "copy",
    "describe",
    "digest",
    "float_format",
    "from_steps",
    "install",
    "merge",
    "publish",
    "to_steps",
]

try:
    from kuberefit.kernels.native import variants
except ImportError:
    _native = None
else:
    _native = variants()[-1]

NATIVE = _native is not None
# The passes through a layout map. Their caller checks the tiles, once.
through_maps: MappedPasses = _native or Reference()


def describe() -> str:
    """Name what runs the passes: "C with AVX-512", "C with AVX2", "C" or "NumPy"."""
    return _native.name if _native else "NumPy"


def digest(tiles: Tiles, threads: int = 1) -> Ints:
    """Digest each tile. The result depends on its bytes as sent, and not on how they lie."""
    check(tiles)
    return (_native or reference).digest(tiles, threads)


def apply(tiles: Tiles, patches: Patches, threads: int = 1) -> Ints:
    """Write each patch into its tile, and return what that adds to the tile's digest.

    A malformed patch is written up to its first fault, and the result is still the true change.
    """
    check(tiles, *patches)
    return (_native or reference).apply(tiles, patches, threads)


def merge(sizes: Ints, item_sizes: Ints, patches: Patches, threads: int = 1) -> Ints:
    """Rewrite each patch, made of several, so that it has each position once. Return the new sizes.

    A merged patch does to a tile of that size what the patch did, and is never larger.
    """
    check(tiles := Tiles.dense(0 * sizes, sizes, item_sizes), *patches)
    return (_native or reference).merge(tiles, patches, threads)


def publish(
    sources: Tiles,
    narrow: NDArray[np.bool_],
    formats: Ints,
    snapshots: Ints,
    bases: Ints,
    catch_up: Patches,
    limits: Ints,
    out_address: int,
    threads: int = 1,
    blocks: Blocks | None = None,
) -> Published:
    """Cast, digest and check each source, copy it to its snapshot and make its patch.

    narrow: The source holds float32 and is sent as bfloat16. Only its pitch counts real bytes.
    formats: From `float_format`, for the dtype that is sent.
    snapshots: Dense tiles that hold the sources afterwards. With 0, nothing is written.
    bases: Dense tiles with the last version. With 0 the tile goes whole. Where the base is the
        snapshot, only the cache lines that differ are written.
    catch_up: Where the base is the snapshot, a patch that first brings it to the last version.
    limits: The largest patch worth making. A tile that needs a larger one goes whole. So does
        a large tile with no catch-up, if a sample of it foretells a much larger one.
    out_address: Room for `limits.sum()` bytes. The patches go there back to back, in any order.
    blocks: All sources hold bfloat16, or float32 where they are narrowed, and go as block FP8.
    """
    check(sources, narrow, formats, snapshots, bases, *catch_up, limits)
    if ((formats < 0) | (formats >= len(FORMATS))).any():
        raise ValueError("A format is not one that float_format returns.")
    if blocks:
        blocks.check(sources)
    elif ((narrow != 0) & (sources.item_sizes != 2)).any():
        raise ValueError("A tile that is narrowed to bfloat16 must have an item size of 2.")
    return (_native or reference).publish(
        sources, narrow, formats, snapshots, bases, catch_up, limits, out_address, threads, blocks
    )


def install(live: Tiles, patches: Patches, staged: Ints, digests: Ints, threads: int = 1) -> Ints:
    """Patch and digest each live tile in one walk, and return an `Installed` for each.

    A tile that has no patch, or that differs from `digests` after it, is copied from the dense tile
    at `staged` and checked again. A `staged` of 0 means that there is no such copy.
    """
    check(live, *patches, staged, digests)
    return (_native or reference).install(live, patches, staged, digests, threads)


def _check_dense(tiles: Tiles, *columns: Ints) -> None:
    check(tiles, *columns)
    if (tiles.row_sizes != tiles.sizes).any():
        raise ValueError("Steps are only for tiles that are contiguous.")


def to_steps(tiles: Tiles, patches: Patches) -> tuple[steps.Steps, Ints]:
    """Recode dense tiles' patches as steps. Also return what each would add to its digest."""
    _check_dense(tiles, *patches)
    return (_native or steps).to_steps(tiles, patches)


def from_steps(
    tiles: Tiles, found: steps.Steps, backwards: bool, out_address: int
) -> tuple[Ints, Ints] | None:
    """Make patches of steps, back to back, in as much room as `steps.room_for_patches` says.

    Return their sizes and what each would add to its digest, or None if the steps are malformed.
    """
    _check_dense(tiles, found.counts)
    fit = ((found.counts >= 0) & (found.counts <= tiles.sizes)).all()
    if not (fit and found.counts.sum() == len(found.lows) == len(found.codes)):
        return None
    return (_native or steps).from_steps(tiles, found, backwards, out_address)


def copy(sources: Ints, targets: Ints, sizes: Ints, threads: int = 1) -> None:
    """Make many small copies in one call. It is the publish pass with nothing to compare."""
    zeros = np.zeros_like(sizes)
    tiles, nothing = Tiles.dense(sources, sizes, zeros + 1), Patches(zeros, zeros)
    publish(tiles, zeros != 0, zeros, targets, zeros, nothing, zeros, 0, threads)


def check(tiles: Tiles, *others: NDArray[Any]) -> None:
    """Refuse tables that would lead a pass outside the memory that they describe."""
    _, sizes, items, rows, _ = tiles
    if any(column.shape != (len(sizes),) for column in (*tiles, *others)):
        raise ValueError("Each argument must be one-dimensional, with one entry for each tile.")
    valid = (items > 0) & (items <= 16) & (items & (items - 1) == 0) & (rows & (items - 1) == 0)
    valid &= (rows > 0) & (rows <= sizes) & (sizes <= MAX_TILE_BYTES)
    valid &= sizes % np.maximum(rows, 1) == 0
    if not valid.all():
        bad = valid.argmin()
        raise ValueError(
            f"Tile {bad} has {sizes[bad]} bytes, in runs of {rows[bad]} and items of {items[bad]}. "
            f"A tile has 1 to {MAX_TILE_BYTES} bytes in whole runs, and a run has whole items of "
            "1, 2, 4, 8 or 16 bytes."
        )
