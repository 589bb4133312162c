"""Registered memory as byte tensors, and spans packed into one message."""

import ctypes
from collections.abc import Iterator
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import torch

from kuberefit.geometry.catalog import Ints
from kuberefit.transport.regions import HOST, Spans

# One array type for all sizes, since ctypes keeps every type that it has made.
_ALL_MEMORY = ctypes.c_char * (1 << 48)


def torch_device(device: int) -> torch.device:
    return torch.device("cpu") if device == HOST else torch.device("cuda", device)


def view(address: int, nbytes: int, device: int) -> torch.Tensor:
    if device == HOST:
        memory = memoryview(_ALL_MEMORY.from_address(address))[:nbytes]
        return torch.frombuffer(memory, dtype=torch.uint8)
    layout = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout))


def pack(spans: Spans, sizes: Ints, packed: torch.Tensor) -> None:
    for rows, place in _runs(spans, sizes, packed):
        place.copy_(rows)


def unpack(spans: Spans, sizes: Ints, packed: torch.Tensor) -> None:
    for rows, place in _runs(spans, sizes, packed):
        rows.copy_(place)


def _runs(
    spans: Spans, sizes: Ints, packed: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Evenly spaced spans of one size, such as the rows of a column slice, make a single copy."""
    steps = np.diff(spans.addresses)
    breaks = (np.diff(sizes) != 0) | (np.diff(spans.keys) != 0) | (steps < sizes[1:])
    breaks[1:] |= (np.diff(steps) != 0) & ~breaks[:-1]
    offset = 0
    for first, end in pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(sizes)]):
        count, size = end - first, int(sizes[first])
        step = int(steps[first]) if count > 1 else size
        extent = step * (count - 1) + size
        memory = view(int(spans.addresses[first]), extent, int(spans.devices[first]))
        place = packed.as_strided((count, size), (size, 1), offset)
        yield memory.as_strided((count, size), (step, 1)), place
        offset += count * size
