"""Lossless sparse changes to a tile: the new elements, then their 32-bit positions."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kuberefit.buffers.memory import view_at

POSITION = np.dtype("<u4")
# A patch that is a larger part of its tile than this saves too little for the work at both ends.
MAX_SHARE = 0.25


def elements(address: int, nbytes: int, item_size: int) -> NDArray[Any]:
    """As integers, so that NaNs and the two zeros compare by their bits."""
    return np.frombuffer(view_at(address, nbytes), f"<u{min(item_size, 8)}")


def make(old: NDArray[Any], new: NDArray[Any]) -> bytes:
    """Empty if the tiles are equal, or too different."""
    changed = old != new
    if np.count_nonzero(changed) * (new.itemsize + POSITION.itemsize) > MAX_SHARE * new.nbytes:
        return b""
    positions = np.flatnonzero(changed)
    return new[positions].tobytes() + positions.astype(POSITION).tobytes()


def apply(patch: memoryview, tile: NDArray[Any]) -> None:
    """A malformed patch changes nothing. The tile's digest then has it pulled whole."""
    count, spare = divmod(len(patch), tile.itemsize + POSITION.itemsize)
    positions = np.frombuffer(patch, POSITION, count, count * tile.itemsize).astype(np.intp)
    if not spare and (positions < len(tile)).all():
        tile[positions] = np.frombuffer(patch, tile.dtype, count)
