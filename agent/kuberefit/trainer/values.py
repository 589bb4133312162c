"""Refuses a version that has diverged, or whose values its dtype on the wire cannot hold."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kuberefit.errors import NotFinite
from kuberefit.kernels import Published
from kuberefit.kernels.block_fp8 import NAN_CODE
from kuberefit.net.protocol import some
from kuberefit.tiles.finite import FiniteCheck
from kuberefit.tiles.layout import Layout
from kuberefit.trainer.sources.source import Piece

# Masks are also written with a number like this, or with a dtype's least. Those may become -inf.
MASKING_VALUE = -1e9


class ValueCheck:
    """Looks again at the tiles that the publish pass has flagged. One thread at a time calls it."""

    def __init__(self) -> None:
        self._finite = FiniteCheck()
        self._layout: Layout | None = None
        self._saturating: list[int] = []

    def check(
        self,
        version: int,
        layout: Layout,
        pieces: Callable[[], Sequence[Piece]],
        published: Published,
    ) -> None:
        """Raise NotFinite unless the version passes. `pieces` has one for each shard."""
        catalog = layout.catalog
        if layout is not self._layout:
            self._layout, self._saturating = layout, _saturating(layout)
        for number in self._saturating:
            name = catalog.names[layout.shards.tensor[number]]
            _refuse_overflow(version, name, pieces()[number].tensor, _wire(layout, name))
        read = partial(_as_sent, version, layout, pieces)
        if names := self._finite.diverged(layout, published.not_finite, published.digests, read):
            raise NotFinite(
                f"Version {version} has NaN or Inf in {some(names)}, and was not published. The "
                "trainer may have diverged. To send such values, pass require_finite=False."
            )


def _saturating(layout: Layout) -> list[int]:
    """List the shards that go in 8 bits. A cast to those may clamp, which the pass cannot see."""
    narrow = np.flatnonzero(layout.catalog.item_sizes[layout.shards.tensor] == 1).tolist()
    catalog, tensors = layout.catalog, layout.shards.tensor
    return [number for number in narrow if catalog.names[tensors[number]] in catalog.cast_from]


def _as_sent(
    version: int, layout: Layout, pieces: Callable[[], Sequence[Piece]], row: int
) -> NDArray[np.uint8]:
    """Return a tile's bytes. Raise if it is the cast that makes one of its values infinite."""
    piece = pieces()[int(layout.parents[row])]
    if piece.scales is not None:  # Block FP8 is flagged only for a block whose codes are all NaN.
        return np.array([NAN_CODE], np.uint8)
    ((name, tile),) = layout.tiles[row : row + 1].boxes(layout.catalog)
    values, wire = piece.tensor.detach()[tile.within(piece.box)], _wire(layout, name)
    _refuse_overflow(version, name, values, wire)
    sent = torch.empty(values.numel(), dtype=wire, device="cpu")
    sent.view(values.shape).copy_(values)
    return sent.view(torch.uint8).numpy()


def _wire(layout: Layout, name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, layout.catalog.tensors[name].dtype)
    return dtype


def _refuse_overflow(version: int, name: str, values: Tensor, wire: torch.dtype) -> None:
    if values.dtype == wire:
        return
    limits = torch.finfo(wire)
    low, high = (float(each) for each in torch.aminmax(values.detach().float()))
    if -limits.max <= low and high <= limits.max:
        return
    exact = values.detach().cpu().double()
    # Up to half a step past the largest value, a number is only rounded to it.
    beyond = exact.abs() >= limits.max + limits.eps / 2 * 2 ** np.floor(np.log2(limits.max))
    if len(lost := exact[beyond & exact.isfinite() & (exact > MASKING_VALUE)]):
        raise NotFinite(
            f"Version {version} was not published: {name} has the value {float(lost[0]):g}, which "
            f"overflows {str(wire).removeprefix('torch.')}. Give dtype= a function that returns "
            "None for this name."
        )
