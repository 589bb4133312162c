"""An arena's blocks as torch tensors. Only ranks import this; an agent needs no torch."""

from collections.abc import Iterable

import torch

from kuberefit import accelerators
from kuberefit.geometry.box import Box
from kuberefit.geometry.catalog import Catalog, Ints
from kuberefit.geometry.table import BoxTable
from kuberefit.memory.host import HostArena


def as_tensor(arena: HostArena, devices: Iterable[torch.device]) -> torch.Tensor:
    """The arena's bytes, pinned once for copies to and from these devices."""
    if not arena.before_release:
        arena.before_release.append(accelerators.pin(arena.address, arena.nbytes, devices))
    with torch.inference_mode(False):
        return torch.from_numpy(arena.array())


def blocks_in(
    memory: torch.Tensor, catalog: Catalog, boxes: BoxTable, offsets: Ints
) -> list[tuple[str, Box, torch.Tensor]]:
    blocks = []
    for (name, box), at in zip(boxes.boxes(catalog), offsets.tolist(), strict=True):
        dtype = getattr(torch, catalog.tensors[name].dtype)
        data = memory[at : at + box.volume * dtype.itemsize]
        blocks.append((name, box, data.view(dtype).view(box.shape)))
    return blocks
