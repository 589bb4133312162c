"""Random tiles, patches and calls, and the means to run one call on each body of the passes."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kuberefit.kernels import Patches, Tiles, float_format, native, reference
from kuberefit.tiles.catalog import ITEM_SIZES

NATIVE_BODIES = {variant.name: variant for variant in native.variants()}
BODIES = {"NumPy": reference, **NATIVE_BODIES}
WINDOW = 1 << 16
GUARD = 96


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def tile_of(array: np.ndarray) -> Tiles:
    """An array of one dimension, or of two with contiguous rows. The caller keeps it alive."""
    rows = np.atleast_2d(array)
    row = (array.ctypes.data, array.nbytes, array.itemsize, rows[0].nbytes, rows.strides[0])
    return Tiles(*map(ints, row))


def patch_of(array: np.ndarray) -> Patches:
    return Patches(ints(array.ctypes.data), ints(array.nbytes))


def chunk(window: int, positions: Any, values: np.ndarray) -> bytes:
    header = struct.pack("<HH", window, len(positions) - 1)
    return header + np.asarray(positions).astype("<u2").tobytes() + values.tobytes()


def encode(old: np.ndarray, new: np.ndarray) -> bytes:
    """Written from the description of the format, and not with the reference's encoder."""
    changed = np.flatnonzero(old != new)
    windows = changed // WINDOW
    return b"".join(
        chunk(window, changed[windows == window] % WINDOW, new[changed[windows == window]])
        for window in np.unique(windows)
    )


class Shape(NamedTuple):
    dtype: str
    runs: int
    run_items: int
    gap_items: int  # Between runs.

    @property
    def item_size(self) -> int:
        return ITEM_SIZES[self.dtype]

    @property
    def size(self) -> int:
        return self.runs * self.run_items * self.item_size


class Memory:
    """Arrays between guard bytes. Each has an allocation of its own, so that a sanitizer sees a
    stray access, and all can be put back as they were for the next body."""

    def __init__(self, random: np.random.Generator) -> None:
        self.random = random
        self._blocks: list[np.ndarray] = []

    def noise(self, size: int) -> np.ndarray:
        return np.frombuffer(self.random.bytes(size), np.uint8).copy()

    def place(self, data: np.ndarray | bytes, align: int = 1) -> int:
        raw = np.frombuffer(bytes(data), np.uint8)
        start = GUARD + align * int(self.random.choice([0, 0, 1, 3]))
        block = np.concatenate([self.noise(start), raw, self.noise(GUARD)])
        self._blocks.append(block)
        return block.ctypes.data + start

    def place_tile(self, shape: Shape, data: np.ndarray) -> tuple[int, int, int, int, int]:
        """A row of Tiles. The data is twice the shape's size if it is to be narrowed."""
        runs = data.view(np.uint8).reshape(shape.runs, -1)
        item_size = runs.shape[1] // shape.run_items
        gaps = self.noise(shape.runs * shape.gap_items * item_size).reshape(shape.runs, -1)
        spaced = np.concatenate([runs, gaps], axis=1)
        address, pitch = self.place(spaced.tobytes(), item_size), spaced.shape[1]
        if shape.runs == 1:
            pitch = int(self.random.integers(-9, 9))
        return address, shape.size, shape.item_size, shape.size // shape.runs, pitch

    def units(self, shape: Shape) -> np.ndarray:
        """Mostly finite in every format, so that one value that is not makes the difference."""
        data = self.noise(shape.size)
        if self.random.random() < 0.8:
            data = data & 0xBF | 1
            for _ in range(self.random.integers(3)):
                at = self.random.integers(len(data))
                data[at : at + 2] = self.random.choice([0xFF, 0x80, 0x7F, 0x7C])
        return data.view(f"<u{min(shape.item_size, 8)}")

    def step(self, units: np.ndarray) -> np.ndarray:
        """A copy in which none, a few, many or all units have one bit flipped."""
        rate = self.random.choice([0, 1 / len(units), 0.005, 0.03, 0.4, 1])
        where = np.flatnonzero(self.random.random(len(units)) < rate)
        bits = self.random.integers(8 * units.itemsize, size=len(where)).astype(units.dtype)
        changed = units.copy()
        changed[where] ^= np.ones_like(bits) << bits
        return changed

    def history(self, units: np.ndarray) -> tuple[bytes, np.ndarray]:
        """One patch or several joined, and what they make of the units."""
        patch = b""
        for _ in range(self.random.choice([1, 1, 2, 3])):
            old, units = units, self.step(units)
            patch += encode(old, units)
        return patch, units

    def damage(self, patch: bytes) -> bytes:
        """The patch cut short, extended, or with a few bytes changed."""
        data = bytearray(patch)
        kind = self.random.integers(4)
        if kind == 0 or not data:
            return patch + self.random.bytes(self.random.integers(1, 20))
        if kind == 1:
            return patch[: self.random.integers(len(patch))]
        reach = min(len(data), 12) if kind == 2 else len(data)
        for at in self.random.integers(reach, size=self.random.integers(1, 4)):
            data[at] = self.random.choice([0, 1, 255, data[at] ^ 1, self.random.integers(256)])
        return bytes(data)

    def image(self) -> bytes:
        """All the blocks in one, for another process."""
        return b"".join(block.tobytes() + bytes(-len(block) % 16) for block in self._blocks)

    def in_image(self, addresses: np.ndarray) -> np.ndarray:
        offsets, start = np.array(addresses), 0
        for block in self._blocks:
            within = addresses - block.ctypes.data
            offsets = np.where((within >= 0) & (within < len(block)), start + within, offsets)
            start += len(block) + -len(block) % 16
        return offsets

    def on_each_body(self, call: Callable[[Any], Any]) -> Any:
        """Checks that each body returns the same and leaves the same bytes as the reference."""
        before = [block.copy() for block in self._blocks]
        expected = call(reference)
        after = [block.tobytes() for block in self._blocks]
        for name, body in NATIVE_BODIES.items():
            for block, content in zip(self._blocks, before, strict=True):
                block[:] = content
            assert call(body) == expected, name
            same = [
                bytes(block) == bytes_ for block, bytes_ in zip(self._blocks, after, strict=True)
            ]
            assert all(same), name
        return expected


def columns(rows: list[tuple[int, ...]]) -> np.ndarray:
    """Read-only and not contiguous, which callers are allowed."""
    table = np.array(rows, np.int64)
    table.flags.writeable = False
    return table.T


def formats_of(shapes: list[Shape]) -> np.ndarray:
    return ints(*(float_format(shape.dtype) for shape in shapes))
