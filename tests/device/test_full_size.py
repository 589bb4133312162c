"""What an install asks of a GPU, for one of Llama-70B's eight ranks. The GPU does nothing."""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kuberefit.inference import live
from kuberefit.kernels import Installed, Tiles
from kuberefit.kernels.device import DevicePasses
from kuberefit.tiles import accelerators, device, pinning
from kuberefit.tiles.arena import PatchPlaces
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.layout import TILE_BYTES

pytestmark = pytest.mark.simulated

HIDDEN, FFN, KV, VOCABULARY, LAYERS = 8192, 28672, 1024, 128256, 80
BY_ROWS = [(size, HIDDEN) for size in (HIDDEN, KV, KV, FFN, FFN)] * LAYERS + [
    (VOCABULARY, HIDDEN)
] * 2
BY_COLUMNS = [(HIDDEN, HIDDEN), (HIDDEN, FFN)] * LAYERS


class Idle(accelerators.Cuda):
    """Counts what it is asked for. An unprepared launch also waits for two table copies."""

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
        self.counts.update(launches=1, table_copies=2)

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


def rank_of(monkeypatch, trainers):
    gpu, weights = Idle(), list(tile_sizes(trainers))
    passes = DevicePasses(gpu)
    monkeypatch.setattr(accelerators, "gpu_at", lambda _: gpu)
    monkeypatch.setattr(accelerators, "_library", lambda: gpu)
    for module in (live, device):
        monkeypatch.setattr(module, "passes_on", lambda _: passes)
    monkeypatch.setattr(HostArena, "populate", lambda *_: None)
    sizes, storages = (
        np.concatenate(weights),
        np.repeat(range(len(weights)), list(map(len, weights))),
    )
    offsets, zeros = np.cumsum(sizes) - sizes, 0 * sizes
    walk = live.FusedPass(Tiles.dense((1 << 40) + offsets, sizes, zeros + 2), gpu.device)
    on_gpu, staging = live.OnGpu(walk, gpu.device, sizes.sum(), storages), HostArena(sizes.sum())
    pinning.pin(staging, offsets, sizes, gpu, paced=False)
    gpu.counts.clear()
    return gpu.counts, on_gpu, live.TileWrites([], zeros != 0, zeros, staging, offsets)


@pytest.mark.parametrize("trainers", [8, 64])
def test_a_whole_install_is_one_launch_and_a_few_waits(monkeypatch, trainers):
    counts, on_gpu, order = rank_of(monkeypatch, trainers)
    outcomes = on_gpu.install(np.arange(len(order.digests)), order, None, 1)
    assert (outcomes == Installed.COPIED).all()
    assert counts["bytes"] > 17.6e9 and counts["launches"] == 1
    assert counts["waits"] + counts["table_copies"] <= 4


@pytest.mark.parametrize("trainers", [8, 64])
def test_a_sparse_install_is_one_launch_and_one_wait(monkeypatch, trainers):
    counts, on_gpu, order = rank_of(monkeypatch, trainers)
    # With 0.5% of the elements changed.
    sizes = on_gpu.walk.tiles.sizes // 100
    patches = PatchPlaces(HostArena(sizes.sum()), np.cumsum(sizes) - sizes, sizes)
    order = order._replace(steps=[patches], to_patch=sizes > 0)
    on_gpu.send_ahead(order, "step", 1)
    counts.clear()
    monkeypatch.delattr(DevicePasses, "_run")
    monkeypatch.delattr(pinning, "upload")

    outcomes = on_gpu.install(np.arange(len(sizes)), order, "step", 1)

    assert (outcomes == Installed.PATCHED).all()
    assert (counts["launches"], counts["waits"]) == (1, 1)
