"""Calls of the publish pass with block FP8, for any body."""

from __future__ import annotations

import ctypes
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from kuberefit.kernels import Blocks, Patches, Tiles, float_format, reference
from tests.kernels.cases import Memory, columns

EVERY_NUMBER = np.arange(1 << 16, dtype="<u2").reshape(256, 256)


class Call(NamedTuple):
    sources: Tiles
    narrow: np.ndarray
    formats: np.ndarray
    snapshots: np.ndarray
    limits: np.ndarray
    blocks: Blocks

    def on(self, body, threads: int = 1) -> tuple[list, list, list]:
        """The digests, the patches and the flags, with each snapshot as its own base."""
        out, nothing = np.zeros(self.limits.sum() + 1, np.uint8), Patches(*[0 * self.limits] * 2)
        given = *self[:4], self.snapshots, nothing, self.limits, out.ctypes.data
        done = body.publish(*given, threads, self.blocks)
        places = zip(done.patch_offsets, done.patch_sizes, strict=True)
        patches = [None if size < 0 else bytes(out[at : at + size]) for at, size in places]
        return done.digests.tolist(), patches, done.not_finite.tolist()


def array_at(address: int, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(int(address)), dtype).reshape(shape)


def call_for(memory: Memory, numbers, corner=(0, 0), cuts=((), ()), gap=0, scale=0) -> Call:
    """A shard that begins at `corner` of a block, with tiles between the cuts of each dimension."""
    (height, width), (top, left), held = numbers.shape, corner, numbers.itemsize
    spaced = np.full((height, width + gap), -1).astype(numbers.dtype)  # The gaps hold NaN.
    spaced[:, :width] = numbers
    start, pitch = memory.place(spaced.tobytes(), 16), spaced.strides[0]
    count = -(-(top + height) // 128) * -(-(left + width) // 128)
    shard = memory.place(np.full(count, scale, "<u4").tobytes(), 4), top, top + height
    rows = []
    edges = (sorted({0, *at, size}) for at, size in zip(cuts, numbers.shape, strict=True))
    for (row, bottom), (column, right) in product(*map(pairwise, edges)):
        size = (bottom - row) * (right - column)
        tile = start + row * pitch + column * held, size, 1, right - column, pitch
        publish = held == 4, float_format("float8_e4m3fn"), memory.place(bytes(size), 16), size // 4
        rows.append((*tile, *publish, *shard, left, left + width, top + row, left + column))
    table = columns(rows)
    return Call(Tiles(*table[:5]), table[5] != 0, *table[6:9], Blocks(*table[9:]))


def every_number(memory: Memory, exponent: int) -> Call:
    return call_for(memory, EVERY_NUMBER, scale=exponent << 23)


def random_numbers(random: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    """The bits of float32 weights whose size varies, with a few outliers, zeros and NaNs."""
    values = random.standard_normal(shape) * 2.0 ** random.integers(-20, 4)
    values *= 2.0 ** random.integers(-8, 1, (shape[0], 1))
    for value in random.choice([0, -0.0, 30, -500, 464, 466, np.inf, np.nan], random.integers(4)):
        values.flat[random.integers(values.size)] = value
    return values.astype("<f4").view("<u4")


def random_call(memory: Memory, large: bool = False) -> Call:
    """The snapshots hold the codes of the step before, in which a few numbers were others."""
    random = memory.random
    unit = random.choice([1, 1, 16, 64])
    shape = (
        (530, 512) if large else (random.integers(1, 200), random.integers(1, 320 // unit) * unit)
    )
    numbers = random_numbers(random, shape)
    numbers = numbers if random.random() < 0.5 else (numbers >> 16).astype("<u2")
    corner = random.integers(128), random.integers(128 // unit) * unit
    cuts = [random.integers(size, size=0 if large else random.integers(3)) for size in shape]
    gap = random.choice([0, 0, 3 * unit])
    call = call_for(memory, numbers, corner, (cuts[0], cuts[1] // unit * unit), gap)
    call.on(reference)

    shard = array_at(call.sources.addresses[0], (shape[0], shape[1] + gap), numbers.dtype.str)
    changed = random.random(shape) < random.choice([0, 0.005, 0.05, 0.5])
    shard[:, : shape[1]][changed] ^= 1 << (8 * numbers.itemsize - 12)
    scales = scales_in(call)
    # Some are left, as if other ranks had given them.
    scales[random.random(scales.shape) < 0.8] = 0
    return call


def scales_in(call: Call) -> np.ndarray:
    shape = -(-call.blocks.bottom[0] // 128), -(-call.blocks.right[0] // 128)
    return array_at(call.blocks.scales[0], shape, "<u4")
