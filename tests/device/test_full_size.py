"""What a whole install asks of a GPU, for one of Llama-70B's eight ranks. The GPU does nothing."""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kuberefit.inference import live
from kuberefit.kernels import Installed, Tiles
from kuberefit.kernels.device import DevicePasses
from kuberefit.tiles import accelerators, pinning
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.layout import TILE_BYTES

pytestmark = pytest.mark.simulated

HIDDEN, FFN, KV, VOCABULARY, LAYERS = 8192, 28672, 1024, 128256, 80
BY_ROWS = [(size, HIDDEN) for size in (HIDDEN, KV, KV, FFN, FFN)] * LAYERS + [
    (VOCABULARY, HIDDEN)
] * 2
BY_COLUMNS = [(HIDDEN, HIDDEN), (HIDDEN, FFN)] * LAYERS


class Idle(accelerators.Cuda):
    """Counts what it is asked for. A copy of a table to or from the host is a wait too."""

    def __init__(self):
        self.device, self.counts = torch.device("cpu"), Counter()
        stream = SimpleNamespace(cuda_stream=0, query=lambda: True)
        self._torch = SimpleNamespace(current_stream=lambda *_: stream)

    @contextmanager
    def visiting(self):
        yield

    @contextmanager
    def working(self):
        yield
        self.counts["waits"] += 1

    def launch(self, *_, **__):
        self.counts.update(launches=1, waits=2)

    def allocate(self, nbytes):
        return torch.empty(nbytes, dtype=torch.uint8)

    def pin(self, address, nbytes):
        return None

    def cuMemcpyHtoDAsync_v2(self, target, source, nbytes, stream):
        self.counts["bytes"] += nbytes.value


def tile_sizes(trainers):
    """Yield those of each weight, whose rows the trainer's ranks share."""
    for shapes, shards, part in ((BY_ROWS, trainers // 8, 1), (BY_COLUMNS, trainers, 8)):
        for rows, columns in shapes:
            height, row = rows // trainers, 2 * columns // part
            step = TILE_BYTES // row
            yield [row * min(step, height - top) for top in range(0, height, step)] * shards


def whole_install(monkeypatch, trainers):
    gpu, weights = Idle(), list(tile_sizes(trainers))
    passes = DevicePasses(gpu)
    monkeypatch.setattr(accelerators, "gpu_at", lambda _: gpu)
    monkeypatch.setattr(accelerators, "_library", lambda: gpu)
    monkeypatch.setattr(live, "passes_on", lambda _: passes)
    monkeypatch.setattr(HostArena, "populate", lambda *_: None)
    sizes, storages = (
        np.concatenate(weights),
        np.repeat(range(len(weights)), list(map(len, weights))),
    )
    offsets, zeros = np.cumsum(sizes) - sizes, 0 * sizes
    walk = live.FusedPass(Tiles.dense((1 << 40) + offsets, sizes, zeros + 2), gpu.device)
    on_gpu, staging = live.OnGpu(walk, gpu.device, sizes.sum(), storages), HostArena(sizes.sum())
    pinning.pin(staging, offsets, sizes, gpu, paced=False)
    order = live.TileWrites([], zeros != 0, zeros, staging, offsets)
    gpu.counts.clear()
    return gpu.counts, lambda: on_gpu.install(np.arange(len(sizes)), order, None, 1)


@pytest.mark.parametrize("trainers", [8, 64])
def test_a_whole_install_is_one_launch_and_a_few_waits(monkeypatch, trainers):
    counts, install = whole_install(monkeypatch, trainers)
    assert (install() == Installed.COPIED).all()
    assert counts["bytes"] > 17.6e9 and counts["launches"] == 1 and counts["waits"] <= 4
