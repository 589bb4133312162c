"""Tells a diverged version from one that has Inf on purpose, as an attention mask does.

The publish pass flags each tile that has a NaN or an Inf. Only those tiles are read again here.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from kuberefit.kernels.tiles import FORMATS, Ints, float_format
from kuberefit.tiles.arena import Mask
from kuberefit.tiles.catalog import Catalog
from kuberefit.tiles.layout import Layout

# Returns the bytes, as they are sent, of the tile in that row of the layout.
ReadTile = Callable[[int], NDArray[np.uint8]]


class FiniteCheck:
    """Judges the versions of one trainer rank in turn, or a single checkpoint.

    NaN never passes. Inf passes in a tensor that has had it in an earlier version. Where there is
    no earlier version of a tensor, it passes in a buffer, in a scalar and in a mask.
    """

    def __init__(self) -> None:
        # That of the last version that passed.
        self._catalog = Catalog({})
        self._with_inf: set[str] = set()
        # The name and digest of its flagged tiles. A mask that stays as it is gets read only once.
        self._passed: set[tuple[str, int]] = set()

    def diverged(self, layout: Layout, flagged: Mask, digests: Ints, read: ReadTile) -> list[str]:
        """Name the tensors that do not pass. If there is none, remember the version."""
        catalog, rows = layout.catalog, np.flatnonzero(flagged)
        names = [catalog.names[number] for number in layout.tiles.tensor[rows].tolist()]
        tiles = list(zip(names, digests[rows].tolist(), strict=True))
        diverged: dict[str, None] = {}
        for row, (name, digest) in zip(rows.tolist(), tiles, strict=True):
            if name in diverged or (name, digest) in self._passed:
                continue
            finite_before = name in self._catalog.tensors and name not in self._with_inf
            if finite_before or not self._passes(catalog, name, read(row)):
                diverged[name] = None
        if not diverged:
            self._catalog, self._passed = catalog, set(tiles)
            self._with_inf.update(names)
        return list(diverged)

    def _passes(self, catalog: Catalog, name: str, tile: NDArray[np.uint8]) -> bool:
        spec = catalog.tensors[name]
        size, mask, pattern = FORMATS[float_format(spec.dtype)]
        bits, sign = tile.view(f"<u{size}"), 1 << (8 * size - 1)
        unusual = (bits & mask) == pattern
        # The other 8-bit formats have only NaN.
        has_inf = size > 1 or spec.dtype == "float8_e5m2"
        if not has_inf or ((bits[unusual] & (sign - 1)) != pattern).any():
            return False
        if name in self._with_inf or name in catalog.buffers or not spec.shape:
            return True
        # Overflow has either sign, and strikes here and there among values that differ. A mask is
        # -inf in several places, or has one other value.
        others = bits[~unusual]
        deliberate = unusual.sum() > 1 or (others == others[:1]).all()
        return bool(deliberate and (bits[unusual] >= sign).all())
