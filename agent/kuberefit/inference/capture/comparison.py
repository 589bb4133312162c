"""Notes what a model's tensors hold, to tell afterwards which of them a second load has changed."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch
import xxhash
from torch import Tensor

from kuberefit.inference.capture.trace import Area, over
from kuberefit.inference.layouts.spans import as_tiles
from kuberefit.kernels.device import passes_on
from kuberefit.tiles import accelerators


class Contents:
    """Keeps digests, and no copy. A GPU digests its own tensors where the kernels run."""

    def __init__(self, areas: Mapping[str, Area]) -> None:
        self._bytes = {name: live_bytes(area) for name, area in areas.items()}
        self._digests = self._digest()

    def changed(self) -> list[str]:
        now = self._digest()
        return [name for name in self._bytes if now[name] != self._digests[name]]

    def _digest(self) -> dict[str, bytes]:
        accelerators.synchronize({data.device for data in self._bytes.values()})
        found: dict[str, bytes] = {}
        on_gpus: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)
        for name, data in self._bytes.items():
            if data.is_contiguous() and passes_on(data.device):
                on_gpus[data.device][name] = data
            else:
                found[name] = xxhash.xxh3_128_digest(data.cpu().contiguous().numpy().data)
        for device, own in on_gpus.items():
            found.update(zip(own, _digest_on(device, list(own.values())), strict=True))
        return found


def live_bytes(area: Area) -> Tensor:
    assert area.memory.storage is not None
    return over(area.memory.storage, area.bytes, torch.uint8)


def _digest_on(device: torch.device, tensors: list[Tensor]) -> list[bytes]:
    passes = passes_on(device)
    assert passes is not None
    owners, _, tiles = as_tiles(tensors)
    counts = np.bincount(owners, minlength=len(tensors))
    return [own.tobytes() for own in np.split(passes.digest(tiles), np.cumsum(counts)[:-1])]
