"""Where a rank's local tensors lie in a full tensor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kuberefit.geometry.box import Box
from kuberefit.geometry.view import dense_strides


class Part(NamedTuple):
    """A box of the full tensor, as a strided view of something that the rank has."""

    box: Box
    # The number of a local tensor, or a computation on local tensors.
    local: int | Callable[[Values], Tensor]
    # In elements. `start` counts from the local tensor's own first element.
    start: int
    strides: tuple[int, ...]
    casts: tuple[torch.dtype, ...] = ()

    @classmethod
    def computed(cls, box: Box, compute: Callable[[Values], Tensor]) -> Part:
        return cls(box, compute, 0, dense_strides(box.shape))


@dataclass(frozen=True, slots=True)
class LocalParts:
    dtype: torch.dtype
    shape: tuple[int, ...]
    parts: tuple[Part, ...]


class Values:
    """The parts' contents at one moment. Each computation runs once."""

    def __init__(self, tensors: Mapping[int, Tensor]) -> None:
        self._tensors = tensors
        self._computed: dict[Callable[[Values], Tensor], Tensor] = {}

    def __getitem__(self, part: Part) -> Tensor:
        box, local, start, strides, casts = part
        if isinstance(local, int):
            tensor = self._tensors[local]
        elif local in self._computed:
            tensor = self._computed[local]
        else:
            tensor = self._computed[local] = local(self).contiguous()
        if start or tensor.shape != box.shape or tensor.stride() != strides:
            tensor = tensor.as_strided(box.shape, strides, int(tensor.storage_offset()) + start)
        for dtype in casts:
            tensor = tensor.to(dtype)
        return tensor
