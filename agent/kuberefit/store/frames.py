"""Packs the changes of a few tiles into a frame, and unpacks them.

A tile that has a patch is kept as its steps, which kuberefit.kernels.steps describes. One that has
changed too much for a patch is *dense*: it has a step for every unit, and those lie in planes of
bytes. Either kind can be added to the old tile or taken from the new one.

A frame has five sections, each a 32-bit length and a zstd frame: a 32-bit count of steps for each
tile or -1 if it is dense, then the lows, the codes, the extras, and the dense tiles.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import zstandard
from numpy.typing import NDArray

from kuberefit import kernels
from kuberefit.kernels import WHOLE, Patches, Tiles
from kuberefit.kernels.steps import Steps, room_for_patches, units_of
from kuberefit.kernels.tiles import Ints

# Steps do not repeat, so a search for matches would only cost time and bits.
_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)
_SECTIONS = 5


class Malformed(Exception):
    """The bytes are no frame of these tiles."""


class Changes(NamedTuple):
    """For each of some tiles, a patch or else all of its new bytes."""

    addresses: Ints
    # Of the patch: 0 if the tile does not change, and WHOLE if the address is that of its bytes.
    sizes: Ints

    def take(self, rows: Ints | slice) -> Changes:
        return Changes(self.addresses[rows], self.sizes[rows])

    @property
    def patches(self) -> Patches:
        return Patches(self.addresses, np.maximum(self.sizes, 0))


def pack(old: Tiles, changes: Changes) -> tuple[bytes, Ints]:
    """Make a frame, and return it with what each patch would add to its tile's digest."""
    steps, added = kernels.to_steps(old, changes.patches)
    if (steps.counts == WHOLE).any():
        raise Malformed
    planes, new = [], old._replace(addresses=changes.addresses)
    for row in np.flatnonzero(changes.sizes == WHOLE).tolist():
        step = units_of(new, row) - units_of(old, row)
        folded = (step << 1) ^ -(step >> 8 * step.itemsize - 1)
        planes.append(folded.view(np.uint8).reshape(-1, step.itemsize).T.tobytes())
    counts = np.where(changes.sizes == WHOLE, WHOLE, steps.counts).astype("<i4")
    compress = zstandard.ZstdCompressor(compression_params=_PARAMETERS).compress
    sections = [*(compress(each.data) for each in (counts, *steps[1:])), compress(b"".join(planes))]
    return b"".join(len(each).to_bytes(4, "little") + each for each in sections), added


def unpack(
    frame: memoryview, old: Tiles, backwards: bool, room: Callable[[int], int]
) -> tuple[Changes, Ints]:
    """Return what a frame changes, and what each patch would add to its tile's digest.

    `room` gives the address of so many bytes for them. The tiles stay as they are.
    """
    counts, lows, codes, extras, planes = _sections(frame, 4 * int(old.sizes.sum()) + 16)
    if len(counts) != 4 * len(old.sizes):
        raise Malformed
    dense = counts.view("<i4") == WHOLE
    steps = Steps(np.where(dense, 0, counts.view("<i4")).astype(np.int64), lows, codes, extras)
    if (
        len(planes) != old.sizes[dense].sum()
        or steps.counts.min() < 0
        or steps.counts.sum() != len(lows)
    ):
        raise Malformed
    start = room(room_for_patches(steps.counts, old.item_sizes, old.sizes))
    if (made := kernels.from_steps(old, steps, backwards, start)) is None:
        raise Malformed
    sizes, added = made
    addresses = start + np.cumsum(sizes) - sizes
    for row in np.flatnonzero(dense).tolist():
        before = units_of(old, row)
        own, planes = planes[: before.nbytes], planes[before.nbytes :]
        folded = np.frombuffer(own.reshape(before.itemsize, -1).T.tobytes(), before.dtype)
        step = (folded >> 1) ^ -(folded & 1)
        addresses[row], sizes[row] = room(before.nbytes), WHOLE
        new = units_of(old._replace(addresses=addresses), row)
        new[:] = before - step if backwards else before + step
    return Changes(addresses, sizes), added


def _sections(frame: memoryview, limit: int) -> Iterator[NDArray[np.uint8]]:
    decompressor = zstandard.ZstdDecompressor()
    for _ in range(_SECTIONS):
        end = 4 + int.from_bytes(frame[:4], "little")
        section, frame = frame[4:end], frame[end:]
        try:
            if not 0 <= zstandard.frame_content_size(section) <= limit:
                raise Malformed
            yield np.frombuffer(decompressor.decompress(section), np.uint8)
        except zstandard.ZstdError:
            raise Malformed from None
