"""An arena's blocks as torch tensors. Only ranks import this; an agent needs no torch."""

from collections.abc import Iterable

import torch

from kuberefit import accelerators
from kuberefit.geometry.box import Box
from kuberefit.geometry.catalog import Catalog, Ints
from kuberefit.geometry.table import BoxTable
from kuberefit.memory.device import DeviceArena
from kuberefit.memory.host import HostArena


def as_tensor(arena: HostArena | DeviceArena) -> torch.Tensor:
    if isinstance(arena, DeviceArena):
        return arena.tensor
    with torch.inference_mode(False):
        return torch.from_numpy(arena.array())


def new_scratch(
    nbytes: int, device: torch.device, others: Iterable[torch.device]
) -> HostArena | DeviceArena:
    """On the host it is pinned for the other devices, in one piece, so that any view is."""
    if device.type != "cpu":
        return DeviceArena(nbytes, device)
    arena = HostArena(nbytes)
    for gpu in accelerators.gpus(others)[:1]:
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
