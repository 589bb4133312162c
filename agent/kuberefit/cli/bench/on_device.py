"""What `kuberefit bench --device` compares: each way to refit on a GPU, and a copy over PCIe."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import torch

from kuberefit.cli.bench.ranks import ShardedEngine, ShardedTrainer
from kuberefit.cli.bench.refit import Refit
from kuberefit.cli.bench.rounds import Method, Ranks, Sample, Side, since, sleep_until, take_turns
from kuberefit.tiles import accelerators, pinning
from kuberefit.tiles.device import DeviceArena
from kuberefit.tiles.host import HostArena


class _PinnedCopier(Side):
    """A rank that copies as many bytes as it has between its GPU and pinned host memory."""

    def __init__(self, rank: ShardedTrainer | ShardedEngine) -> None:
        nbytes = sum(tensor.nbytes for _, tensor in rank.held.values())
        self._trains = isinstance(rank, ShardedTrainer)
        self._span = np.array([0]), np.array([nbytes])
        self._there = DeviceArena(nbytes, torch.device(rank.workload.device))
        self._here = HostArena(nbytes)
        pinning.pin(self._here, *self._span, self._there.gpu, paced=False)

    def refit(self, version: int, start: float) -> Sample:
        copy = pinning.download if self._trains else pinning.upload
        sleep_until(start)
        copy(self._here, *self._span, self._there, self._span[0])
        seconds = since(start)
        return Sample(seconds, seconds * self._trains, seconds * (not self._trains))

    def close(self) -> None:
        del self._here, self._there


TRAINER_COPY = Method("pinned copy, trainer", (_PinnedCopier, Side), floor=True)
ENGINE_COPY = Method("pinned copy, engine", (Side, _PinnedCopier), floor=True)


def methods(transport: str) -> list[Method]:
    return [
        Refit("host snapshot, staged", transport=transport),
        Refit("device snapshot, staged", on_device=True, transport=transport),
        Refit("device snapshot, device", mode="device", on_device=True, transport=transport),
        Refit("no snapshot, direct", mode="direct", transport=transport),
        TRAINER_COPY,
        ENGINE_COPY,
    ]


def check_device(name: str) -> None:
    """It makes no context on the GPU, which is the workers' to do."""
    accelerators.gpu_at(torch.device(name))


def measure(
    transport: str, ranks: Ranks, rounds: int, progress: Callable[[str], None]
) -> dict[str, Sample]:
    """One method after another, since a GPU has no room for all their buffers at once."""
    results: dict[str, Sample] = {}
    for method in methods(transport):
        results |= take_turns([method], ranks, rounds, progress)
    return results


def ratios(results: Mapping[str, Sample]) -> list[list[str]]:
    """A table of each refit's two waits, in pinned copies of the same rank."""
    down, up = results[TRAINER_COPY.name].trainer_wait, results[ENGINE_COPY.name].pause
    return [["In pinned copies", "Trainer", "Pause"]] + [
        [name, f"{sample.trainer_wait / down:.3f}", f"{sample.pause / up:.3f}"]
        for name, sample in results.items()
        if sample.stages
    ]
