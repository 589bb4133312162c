"""The public way to say which part of a tensor a rank holds."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kuberefit.errors import UnsupportedReshard

if TYPE_CHECKING:
    from torch import Tensor


class InvalidShard(UnsupportedReshard, ValueError):
    """A Shard does not describe a box of its full tensor."""


@dataclass(frozen=True, eq=False)
class Shard:
    """A rectangular part of a tensor, for a trainer whose sharding kuberefit cannot see.

    Attributes:
        tensor: The values that this rank holds. It may be empty or strided.
        offset: Where its first element lies in the full tensor, for each dimension.
        shape: The shape of the full tensor.
    """

    tensor: Tensor
    offset: Sequence[int]
    shape: Sequence[int]

    def __post_init__(self) -> None:
        import torch

        if not isinstance(self.tensor, torch.Tensor) or hasattr(self.tensor, "placements"):
            raise InvalidShard(
                f"A Shard takes a plain tensor, not a {type(self.tensor).__name__}. "
                "A DTensor is published as it is."
            )
        offset, shape = _integers("offset", self.offset), _integers("shape", self.shape)
        object.__setattr__(self, "offset", offset)
        object.__setattr__(self, "shape", shape)
        size = self.tensor.shape
        if len(offset) != len(shape) or (self.tensor.numel() and len(size) != len(shape)):
            raise InvalidShard(f"{self} needs an offset and a size for each of its dimensions.")
        if self.tensor.numel() and any(map(operator.gt, map(operator.add, offset, size), shape)):
            raise InvalidShard(f"{self} ends outside the full tensor, whose shape comes last.")

    def __repr__(self) -> str:
        return f"Shard(tensor{list(self.tensor.shape)}, offset={self.offset}, shape={self.shape})"


def part_of(whole: Tensor, index: int, count: int) -> Tensor | Shard:
    """Return one of `count` equal parts, as a view, or the whole if it cannot be cut."""
    if not whole.ndim or not whole.numel():
        return whole
    # The first dim that has something for every rank, so that parts are long runs of memory.
    dim = max(range(whole.ndim), key=lambda dim: min(whole.shape[dim], count))
    start, stop = (whole.shape[dim] * number // count for number in (index, index + 1))
    offset = [start if each == dim else 0 for each in range(whole.ndim)]
    return Shard(whole.detach().narrow(dim, start, stop - start), offset, whole.shape)


def _integers(what: str, values: Sequence[int]) -> tuple[int, ...]:
    try:
        numbers = tuple(map(operator.index, values))
    except TypeError:
        raise InvalidShard(
            f"A Shard's {what} is an integer for each dimension, not {values!r}."
        ) from None
    if min(numbers, default=0) < 0:
        raise InvalidShard(f"A Shard's {what} cannot be negative: {numbers}.")
    return numbers
