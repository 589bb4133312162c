"""Views tiles as torch tensors, and tells where tensors lie and whether kernels can walk them."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter, eq
from typing import Any, NamedTuple

import numpy as np
import torch

from kuberefit.kernels.tiles import Ints
from kuberefit.tiles import accelerators
from kuberefit.tiles.arena import Mask
from kuberefit.tiles.boxes import Box, BoxTable
from kuberefit.tiles.catalog import Catalog
from kuberefit.tiles.device import DeviceArena
from kuberefit.tiles.host import HostArena

# With shorter runs, as in a transpose, torch's copy is faster than the kernels.
MIN_RUN_BYTES = 16
_PROPERTIES: tuple[Callable[[Any], object], ...] = (
    torch.Tensor.data_ptr,
    attrgetter("shape"),
    torch.Tensor.stride,
    attrgetter("dtype"),
    torch.Tensor.is_conj,
    torch.Tensor.is_neg,
)


class TensorFingerprint:
    """Where some tensors lay, and in what form. It holds none of their memory.

    `columns` has the tensors' values for each of _PROPERTIES, or for only the first few. Each is
    read from all tensors with map(): a Python loop would take longer than copying small tensors.
    """

    def __init__(self, columns: Iterable[Sequence[object]]) -> None:
        self._columns = list(zip(_PROPERTIES, columns, strict=False))

    @classmethod
    def of(cls, tensors: Sequence[torch.Tensor]) -> "TensorFingerprint":
        return cls(list(map(read, tensors)) for read in _PROPERTIES)

    def matches(self, tensors: Sequence[torch.Tensor]) -> bool:
        return all(all(map(eq, map(read, tensors), values)) for read, values in self._columns)


class EvenSpacing(NamedTuple):
    """Which strided views are evenly spaced runs, as the kernels need, and those runs' sizes."""

    walkable: Mask
    # In elements.
    lengths: Ints
    pitches: Ints

    @classmethod
    def of(cls, shapes: Ints, strides: Ints, item_sizes: Ints) -> "EvenSpacing":
        """Find the runs of some views. `shapes` and `strides` have a row for each view."""
        walkable = np.ones(len(shapes), bool)
        lengths, counts = np.ones((2, len(shapes)), np.int64)
        pitches = np.zeros(len(shapes), np.int64)
        for size, stride in zip(shapes.T[::-1], strides.T[::-1], strict=True):
            lengthens = (counts == 1) & ((stride == lengths) | (size == 1))
            pitches = np.where(~lengthens & (counts == 1), stride, pitches)
            walkable &= lengthens | (size == 1) | (stride == pitches * counts)
            lengths, counts = np.where(
                lengthens, [lengths * size, counts], [lengths, counts * size]
            )
        walkable &= (counts == 1) | ((pitches >= lengths) & (lengths * item_sizes >= MIN_RUN_BYTES))
        return cls(walkable, lengths, pitches)


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are just the bytes at its address."""
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return ordinary and not (tensor.is_meta or tensor.is_conj() or tensor.is_neg())


def padded(rows: list[tuple[int, ...]], width: int, fill: int) -> Ints:
    """Pad shapes or strides of different lengths into one table."""
    table = [(*row, *(fill,) * (width - len(row))) for row in rows]
    return np.array(table, np.int64).reshape(-1, width)


def as_tensor(arena: HostArena | DeviceArena) -> torch.Tensor:
    if isinstance(arena, DeviceArena):
        return arena.tensor
    with torch.inference_mode(False):
        return torch.from_numpy(arena.array())


def new_scratch(
    nbytes: int, device: torch.device, others: Iterable[torch.device]
) -> HostArena | DeviceArena:
    """Allocate a scratch arena. On the host it is pinned for `others`."""
    return pinned_arena(nbytes, others) if device.type == "cpu" else DeviceArena(nbytes, device)


def pinned_arena(nbytes: int, devices: Iterable[torch.device]) -> HostArena:
    """Allocate host memory, pinned in a single piece if any of the devices is a GPU."""
    arena = HostArena(nbytes)
    for gpu in accelerators.gpus(devices)[:1]:
        arena.before_release += filter(None, [gpu.pin(arena.address, nbytes)])
    return arena


def blocks_in(
    memory: torch.Tensor, catalog: Catalog, boxes: BoxTable, offsets: Ints
) -> list[tuple[str, Box, torch.Tensor]]:
    blocks = []
    for (name, box), at in zip(boxes.boxes(catalog), offsets.tolist(), strict=True):
        dtype = getattr(torch, catalog.tensors[name].dtype)
        data = memory[at : at + box.volume * dtype.itemsize]
        blocks.append((name, box, data.view(dtype).view(box.shape)))
    return blocks
