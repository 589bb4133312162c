"""Turns patches into *steps* from the old values, which compress far better, and back.

Nine changes in ten move a weight to a neighbouring value. But a step cannot be applied twice, and
means nothing on another base. So steps are only stored, and whoever reads them makes a patch again.
Neither direction writes to a tile, and both tell what the patch would add to its digest.

Each changed unit has a *gap*, the unchanged units since the last change in its tile, and a step,
which is new less old as a signed integer, folded so that -1, 1, -2, 2 become 0, 1, 2, 3. Three
streams hold them. `lows` has the gap's low byte. `codes` has a byte with the rest of the gap in its
high four bits and the step in its low four. A number of 15 or more is 15 there, and `extras` has
what is left of it, in LEB128. The functions here are the reference for c/steps.c.
"""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kuberefit.kernels import reference
from kuberefit.kernels.tiles import MAX_TILE_BYTES, WHOLE, Ints, Patches, Tiles

Bytes = NDArray[np.uint8]

_ESCAPE = 15
_SEVENS = np.arange(0, 70, 7, dtype=np.uint64)


class Steps(NamedTuple):
    """The steps of some dense tiles, one tile after another."""

    # For each tile. From `to_steps`, WHOLE where the patch is malformed or does not rise.
    counts: Ints
    lows: Bytes
    codes: Bytes
    extras: Bytes


def room_for_patches(counts: Ints, item_sizes: Ints, sizes: Ints) -> int:
    """Return how many bytes the patches of so many steps can take."""
    chunks = np.minimum(counts, sizes // reference.WINDOW + 1)
    return int((4 * chunks + counts * (2 + np.minimum(item_sizes, 8))).sum())


def to_steps(tiles: Tiles, patches: Patches) -> tuple[Steps, Ints]:
    counts, changes = np.zeros((2, len(tiles.sizes)), np.int64)
    gaps, steps = [np.zeros(0, np.uint64)], [np.zeros(0, np.uint64)]
    for row in np.flatnonzero(patches.sizes > 0).tolist():
        tile, size = units_of(tiles, row), int(patches.sizes[row])
        chunks = list(
            reference.chunks_of(ctypes.string_at(int(patches.addresses[row]), size), tile)
        )
        positions = np.concatenate([counts[:0], *(each for each, _ in chunks)])
        new = np.concatenate([tile[:0], *(each for _, each in chunks)])
        read = 4 * len(chunks) + len(new) * (2 + tile.itemsize)
        if read != size or (np.diff(positions) <= 0).any():
            counts[row] = WHOLE
            continue
        differs = new != tile[positions]
        positions, new = positions[differs], new[differs]
        counts[row], changes[row] = len(new), reference.change_of(positions, tile[positions], new)
        signed = (new - tile[positions]).view(f"<i{tile.itemsize}").astype(np.int64)
        steps.append(((signed << 1) ^ (signed >> 63)).view(np.uint64) - np.uint64(1))
        gaps.append((np.diff(positions, prepend=-1) - 1).astype(np.uint64))
    every = np.concatenate(gaps)
    numbers = np.column_stack([every >> np.uint64(8), np.concatenate(steps)])
    short: NDArray[Any] = np.minimum(numbers, _ESCAPE).astype(np.uint8)
    extras = _to_leb128(numbers[short == _ESCAPE] - np.uint64(_ESCAPE))
    return Steps(counts, every.astype(np.uint8), short[:, 0] << 4 | short[:, 1], extras), changes


def from_steps(tiles: Tiles, steps: Steps, backwards: bool, out: int) -> tuple[Ints, Ints] | None:
    numbers = np.column_stack([steps.codes >> 4, steps.codes & 15]).astype(np.uint64)
    escaped = numbers == _ESCAPE
    if (rests := _from_leb128(steps.extras)) is None or len(rests) != escaped.sum():
        return None
    numbers[escaped] += rests
    if (numbers[:, 0] >= MAX_TILE_BYTES).any():
        return None
    gaps = numbers[:, 0].astype(np.int64) << 8 | steps.lows
    folded = numbers[:, 1] + np.uint64(1)
    signed: NDArray[Any] = (folded >> np.uint64(1)) ^ -(folded & np.uint64(1))
    sizes, changes = np.zeros((2, len(tiles.sizes)), np.int64)
    starts = np.cumsum(steps.counts) - steps.counts
    for row in np.flatnonzero(steps.counts).tolist():
        tile, own = units_of(tiles, row), slice(starts[row], starts[row] + steps.counts[row])
        positions = np.cumsum(gaps[own] + 1) - 1
        if positions[-1] >= len(tile):
            return None
        new = tile.copy()
        new[positions] += (-signed[own] if backwards else signed[own]).astype(tile.dtype)
        patch = reference.patch_of(new, positions, 1 << 62) or b""
        ctypes.memmove(out, patch, len(patch))
        out += len(patch)
        sizes[row] = len(patch)
        changes[row] = reference.change_of(positions, tile[positions], new[positions])
    return sizes, changes


def units_of(tiles: Tiles, row: int) -> reference.Units:
    """Return the memory of one dense tile."""
    memory = (ctypes.c_uint8 * int(tiles.sizes[row])).from_address(int(tiles.addresses[row]))
    return np.frombuffer(memoryview(memory), f"<u{min(tiles.item_sizes[row], 8)}")


def _to_leb128(numbers: NDArray[np.uint64]) -> Bytes:
    rests = numbers[:, None] >> _SEVENS
    needed = (rests > 0) | (_SEVENS == 0)
    digits = (rests.astype(np.uint8) & 127) | (rests > 127).astype(np.uint8) << 7
    return np.asarray(digits[needed], np.uint8)


def _from_leb128(data: Bytes) -> NDArray[np.uint64] | None:
    if not len(data):
        return np.zeros(0, np.uint64)
    ends = np.flatnonzero(data < 128) + 1
    lengths = np.diff(ends, prepend=0)
    if data[-1] >= 128 or lengths.max() > len(_SEVENS):
        return None
    places = np.arange(len(data)) - np.repeat(ends - lengths, lengths)
    return np.add.reduceat((data & 127).astype(np.uint64) << _SEVENS[places], ends - lengths)
