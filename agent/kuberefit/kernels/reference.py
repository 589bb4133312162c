"""The passes in NumPy. This is their definition, and what runs where there was no compiler.

docs/kernels.md describes the digest and the patch format.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kuberefit.kernels.block_fp8 import SIDE, Blocks, codes_of, scale_of
from kuberefit.kernels.tiles import (
    FORMATS,
    MAX_TILE_BYTES,
    WHOLE,
    Installed,
    Ints,
    Patches,
    Published,
    Tiles,
)

# Unsigned integers as wide as a tile's items, or two for each item of 16 bytes.
Units = NDArray[Any]

COLUMNS = 1024  # 32-bit words in a row of the digest.
WINDOW = 1 << 16  # Units that the positions of one chunk can reach.
_HEADER = struct.Struct("<HH")  # A chunk's window, and its number of entries less one.

# Before a large tile is compared with its base, this many lines of 64 bytes are.
SAMPLES, MIN_SAMPLED_BYTES = 64, 256 << 10
# A line counts for no more, so that a few rewritten rows do not make a sparse tile look dense.
MAX_CHANGES_IN_SAMPLE = 4


def _keys(count: int) -> NDArray[np.uint64]:
    """Return the first outputs of SplitMix64 from seed 0, made odd."""
    keys = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    keys = (keys ^ (keys >> np.uint64(31))) | np.uint64(1)
    return np.asarray(keys, np.uint64)


KEYS = _keys(1 + COLUMNS + MAX_TILE_BYTES // (4 * COLUMNS))
_LENGTH_KEY, _COLUMN_KEYS, _ROW_KEYS = int(KEYS[0]), KEYS[1 : 1 + COLUMNS], KEYS[1 + COLUMNS :]


def digest(tiles: Tiles, threads: int) -> Ints:
    return np.array([_digest(_view(*tile)) for tile in _rows(*tiles)], np.int64)


def apply(tiles: Tiles, patches: Patches, threads: int) -> Ints:
    changes = [
        _apply(_view(*tile), address, size) if size > 0 else 0
        for *tile, address, size in _rows(*tiles, *patches)
    ]
    return np.array(changes, np.int64)


def merge(tiles: Tiles, patches: Patches, threads: int) -> Ints:
    sizes = patches.sizes.copy()
    for i, (size, item_size, address, length) in enumerate(_rows(*tiles[1:3], *patches)):
        if length > 0:
            unit = min(item_size, 8)
            last, written = np.zeros(size // unit, f"<u{unit}"), np.zeros(size // unit, bool)
            for positions, values in chunks_of(ctypes.string_at(address, length), last):
                last[positions], written[positions] = values, True
            patch = patch_of(last, np.flatnonzero(written), length) or b""
            ctypes.memmove(address, patch, len(patch))
            sizes[i] = len(patch)
    return sizes


def publish(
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
    count = len(limits)
    digests, offsets = np.zeros(count, np.int64), np.zeros(count, np.int64)
    sizes, not_finite = np.full(count, WHOLE, np.int64), np.zeros(count, np.bool_)
    written = 0
    for i, (address, size, item_size, row_size, pitch) in enumerate(_rows(*sources)):
        if blocks:
            place = [int(column[i]) for column in blocks]
            new = _quantized(address, size // row_size, row_size, pitch, narrow[i], place).ravel()
        elif narrow[i]:
            new = _to_bfloat16(_view(address, 2 * size, 4, 2 * row_size, pitch).ravel())
        else:
            new = _view(address, size, item_size, row_size, pitch).ravel()
        digests[i] = _digest(new)
        not_finite[i] = _any_not_finite(new, formats[i])
        snapshot = _memory(int(snapshots[i]), size).view(new.dtype) if snapshots[i] else new[:0]
        in_place = bases[i] and bases[i] == snapshots[i]
        if behind := in_place and catch_up.sizes[i] > 0:
            _apply(snapshot[None], int(catch_up.addresses[i]), int(catch_up.sizes[i]))
        patch = None
        if bases[i]:
            base = _memory(int(bases[i]), size).view(new.dtype)
            if behind or not _looks_dense(new, base, int(limits[i])):
                changed = np.flatnonzero(new != base)
                patch = patch_of(new, changed, int(limits[i]))
        if patch is not None and in_place:
            snapshot[changed] = new[changed]
        elif snapshots[i]:
            snapshot[:] = new
        if patch is not None:
            sizes[i] = len(patch)
        if patch:
            ctypes.memmove(out_address + written, patch, len(patch))
            offsets[i] = written
            written += len(patch)
    return Published(digests, offsets, sizes, not_finite, written)


def install(live: Tiles, patches: Patches, staged: Ints, digests: Ints, threads: int) -> Ints:
    outcomes = [
        _install(_view(*tile), address, size, copy, expected)
        for *tile, address, size, copy, expected in _rows(*live, *patches, staged, digests)
    ]
    return np.array(outcomes, np.int64)


def _install(tile: Units, patch: int, patch_size: int, staged: int, expected: int) -> Installed:
    if patch_size != WHOLE:
        _apply(tile, patch, patch_size)
        if _digest(tile) == expected:
            return Installed.PATCHED
    if not staged:
        return Installed.WRONG
    tile[:] = _memory(staged, tile.nbytes).view(tile.dtype).reshape(tile.shape)
    if _digest(tile) != expected:
        return Installed.WRONG
    return Installed.COPIED if patch_size == WHOLE else Installed.MENDED


def _rows(*columns: Ints) -> Iterator[tuple[int, ...]]:
    return zip(*(column.tolist() for column in columns), strict=True)


def _memory(address: int, size: int) -> NDArray[np.uint8]:
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), np.uint8)


def _view(address: int, size: int, item_size: int, row_size: int, pitch: int) -> Units:
    """View a tile in place, with one row for each run."""
    unit, runs = min(item_size, 8), size // row_size
    last = (runs - 1) * pitch
    memory = _memory(address + min(last, 0), abs(last) + row_size)
    strides = (pitch if runs > 1 else row_size, unit)
    return np.ndarray((runs, row_size // unit), f"<u{unit}", memory.data, -min(last, 0), strides)


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _digest(tile: Units) -> int:
    data = tile.ravel().view(np.uint8)
    if padding := -len(data) % (4 * COLUMNS):
        data = np.concatenate([data, np.zeros(padding, np.uint8)])
    sums = np.einsum("rc,c->r", data.view("<u4").reshape(-1, COLUMNS), _COLUMN_KEYS)
    return _signed(int(sums @ _ROW_KEYS[: len(sums)]) + tile.nbytes * _LENGTH_KEY)


def _terms(positions: Ints, values: Units) -> int:
    """Compute what these units contribute to the digest of their tile."""
    offsets = positions * values.itemsize
    if values.itemsize == 8:
        offsets, values = np.stack([offsets, offsets + 4], axis=1).ravel(), values.view("<u4")
    rows, columns = np.divmod(offsets // 4, COLUMNS)
    words = values.astype(np.uint64) << (offsets % 4 * 8).astype(np.uint64)
    return int(words @ (_ROW_KEYS[rows] * _COLUMN_KEYS[columns]))


def change_of(positions: Ints, old: Units, new: Units) -> int:
    """Return what it adds to a tile's digest to replace these units."""
    return _signed(_terms(positions, new) - _terms(positions, old))


def _apply(tile: Units, address: int, size: int) -> int:
    if size <= 0:
        return 0
    change = 0
    for positions, values in chunks_of(ctypes.string_at(address, size), tile):
        where = np.divmod(positions, tile.shape[1])
        change += change_of(positions, tile[where], values)
        tile[where] = values
    return _signed(change)


def chunks_of(patch: bytes, tile: Units) -> Iterator[tuple[Ints, Units]]:
    """Yield the positions and values of each chunk, up to the first fault."""
    start = 0
    while start + _HEADER.size <= len(patch):
        window, last = _HEADER.unpack_from(patch, start)
        count, body = last + 1, start + _HEADER.size
        start = body + count * (2 + tile.itemsize)
        if start > len(patch):
            return
        positions = np.frombuffer(patch, "<u2", count, body).astype(np.int64) + window * WINDOW
        values = np.frombuffer(patch, tile.dtype, count, body + 2 * count)
        faults = positions >= tile.size
        faults[1:] |= positions[1:] <= positions[:-1]
        if faults.any():
            yield positions[: faults.argmax()], values[: faults.argmax()]
            return
        yield positions, values


def _looks_dense(new: Units, base: Units, limit: int) -> bool:
    """Whether a sample foretells a patch of over 1.25 times the limit. The margin is for chance."""
    if new.nbytes < MIN_SAMPLED_BYTES:
        return False
    stride, width = new.nbytes // 64 // SAMPLES, 64 // new.itemsize
    jitter = (_ROW_KEYS[:SAMPLES] >> np.uint64(32)).astype(int) % stride
    lines = np.arange(SAMPLES) * stride + jitter
    units = lines[:, None] * width + np.arange(width)
    changes = np.minimum((new[units] != base[units]).sum(axis=1), MAX_CHANGES_IN_SAMPLE).sum()
    return int(changes) * stride * (2 + new.itemsize) * 4 // 5 > limit


def patch_of(new: Units, changed: Ints, limit: int) -> bytes | None:
    """Make the patch that writes the changed units, or None if it is larger than the limit."""
    if not len(changed):
        return b""
    groups = np.split(changed, np.searchsorted(changed, np.arange(WINDOW, len(new), WINDOW)))
    chunks = [(window, positions) for window, positions in enumerate(groups) if len(positions)]
    if len(chunks) * _HEADER.size + len(changed) * (2 + new.itemsize) > limit:
        return None
    return b"".join(
        _HEADER.pack(window, len(positions) - 1)
        + positions.astype("<u2").tobytes()
        + new[positions].tobytes()
        for window, positions in chunks
    )


def _to_bfloat16(bits: Units) -> Units:
    """Round float32 to nearest, and ties to even."""
    rounded: Units = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype("<u2")
    rounded[np.isnan(bits.view("<f4"))] = 0x7FC0
    return rounded


def _quantized(
    address: int, height: int, width: int, pitch: int, narrow: bool, place: list[int]
) -> Units:
    """Return a tile's codes, and fill in the scales that they need. `place` is from `Blocks`."""
    table, top, bottom, left, right, row, column = place
    shape, held = (-(-bottom // SIDE), -(-right // SIDE)), 4 if narrow else 2
    scales = _memory(table, 4 * shape[0] * shape[1]).view("<u4").reshape(shape)

    def read(rows: range, columns: range) -> Units:
        start = address + (rows[0] - row) * pitch + (columns[0] - column) * held
        bits = _view(start, len(rows) * len(columns) * held, held, len(columns) * held, pitch)
        return _to_bfloat16(bits) if narrow else bits

    rows, columns = range(row, row + height), range(column, column + width)
    bands, blocks = np.array(rows) // SIDE, np.array(columns) // SIDE
    for band, block in product(np.unique(bands).tolist(), np.unique(blocks).tolist()):
        if not scales[band, block]:
            down = range(max(top, band * SIDE), min(bottom, (band + 1) * SIDE))
            across = range(max(left, block * SIDE), min(right, (block + 1) * SIDE))
            scales[band, block] = scale_of(read(down, across))
    return codes_of(read(rows, columns), scales[np.ix_(bands, blocks)])


def _any_not_finite(tile: Units, code: int) -> bool:
    size, mask, pattern = FORMATS[code]
    number = np.dtype(f"<u{size}").type
    return bool(code and ((tile.view(number) & number(mask)) == number(pattern)).any())
