"""Sees tensors as the bytes that they span, to compare them and to find which share memory."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kuberefit import kernels
from kuberefit.kernels.device import passes_on
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles import accelerators
from kuberefit.tiles.boxes import expand

_TILE_BYTES = 2 << 20
# For each size of element, a dtype in which torch can move and compare its bits.
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Span(NamedTuple):
    """The bytes of a storage from a tensor's first element to its last."""

    storage: int
    start: int
    stop: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Span":
        start = int(tensor.storage_offset()) * tensor.itemsize
        steps = ((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        length = (1 + sum(steps)) * tensor.itemsize if tensor.numel() else 0
        return cls(tensor.untyped_storage()._cdata, start, start + length)

    def holds(self, other: "Span") -> bool:
        within = self.start <= other.start and other.stop <= self.stop
        return within and self.storage == other.storage


def span_bytes(tensor: Tensor) -> Tensor:
    """Return the bytes that a tensor spans, in one dimension."""
    _, start, stop = Span.of(tensor)
    empty = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return empty.set_(tensor.untyped_storage(), start, (stop - start,), (1,))


def laid_over(memory: Tensor, like: Tensor, offset: int = 0) -> Tensor:
    """Return a tensor in the form of `like`, which begins `offset` bytes into `memory`."""
    start = (int(memory.storage_offset()) * memory.itemsize + offset) // like.itemsize
    empty = torch.empty(0, dtype=like.dtype, device=memory.device)
    return empty.set_(memory.untyped_storage(), start, like.shape, like.stride())


class Placed(NamedTuple):
    """A tensor's form, and where it lies within the largest of a module's tensors around it."""

    within: str
    offset: int
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


def arrangement(tensors: Mapping[str, Tensor]) -> dict[str, Placed]:
    """Say which of these tensors are views of others. Any other lies within itself."""
    spans = {name: Span.of(tensor) for name, tensor in tensors.items() if tensor.numel()}
    names = sorted(spans, key=lambda name: (spans[name].start - spans[name].stop, len(name), name))
    found = {}
    for name in names:
        within, tensor = next(n for n in names if spans[n].holds(spans[name])), tensors[name]
        offset = spans[name].start - spans[within].start
        # The stride of an axis of one element is arbitrary.
        stride = tuple(s * (n > 1) for n, s in zip(tensor.shape, tensor.stride(), strict=True))
        found[name] = Placed(within, offset, tensor.shape, stride, tensor.dtype)
    return found


class Digests:
    """Digests the spans of many tensors, as they are now, in one pass on each device."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._memory = [span_bytes(tensor) for tensor in tensors]
        numbers = defaultdict(list)
        for number, memory in enumerate(self._memory):
            numbers[memory.device].append(number)
        self._devices = {
            device: (np.array(own), *as_tiles([self._memory[number] for number in own]))
            for device, own in numbers.items()
        }

    def __call__(self) -> Ints:
        accelerators.synchronize(self._devices)
        digests = np.zeros(len(self._memory), np.int64)
        for device, (numbers, owners, nth, tiles) in self._devices.items():
            if device.type == "cpu":
                found = kernels.digest(tiles)
            elif passes := passes_on(device):
                found = passes.digest(tiles)
            else:
                digests[numbers] = [Digests([self._memory[n].cpu()])()[0] for n in numbers]
                continue
            # The odd factors tell apart tensors that have the same tiles in another order.
            np.add.at(digests, numbers[owners], found * (2 * nth + 1))
        return digests


def as_tiles(memory: Sequence[Tensor]) -> tuple[Ints, Ints, kernels.Tiles]:
    """Cut tensors into tiles. Return each tile's tensor, its number in that, and the tiles."""
    starts = np.array([accelerators.address_of(each) for each in memory], np.int64)
    sizes = np.array([each.nbytes for each in memory], np.int64)
    owners, nth = expand(-(-sizes // _TILE_BYTES))
    lengths = np.minimum(sizes[owners] - nth * _TILE_BYTES, _TILE_BYTES)
    addresses = starts[owners] + nth * _TILE_BYTES
    return owners, nth, kernels.Tiles.dense(addresses, lengths, np.ones_like(lengths))
