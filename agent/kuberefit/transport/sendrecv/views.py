"""Spans of a GPU's memory, packed into one message and out of it."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch

from kuberefit.accelerators.cuda import Block, Cuda
from kuberefit.errors import InvalidMessage
from kuberefit.geometry.catalog import Ints
from kuberefit.transport.regions import Spans


def pack(gpu: Cuda, spans: Spans, sizes: Ints, packed: torch.Tensor) -> None:
    if (spans.devices != gpu.device.index).any():
        raise InvalidMessage(f"this stream reads only from device {gpu.device.index}")
    with gpu.working():
        for rows, place in _runs(gpu, spans, sizes, packed):
            place.copy_(rows, non_blocking=True)


def unpack(gpu: Cuda, spans: Spans, sizes: Ints, packed: torch.Tensor) -> None:
    with gpu.working():
        for rows, place in _runs(gpu, spans, sizes, packed):
            rows.copy_(place, non_blocking=True)


def _runs(
    gpu: Cuda, spans: Spans, sizes: Ints, packed: torch.Tensor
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
        memory = gpu.view(Block(int(spans.addresses[first]), extent))
        place = packed.as_strided((count, size), (size, 1), offset)
        yield memory.as_strided((count, size), (step, 1)), place
        offset += count * size
