"""The methods that `kuberefit bench` compares, on the host or a GPU, and their tables."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from shutil import disk_usage

import numpy as np
import torch

from kuberefit.cli.bench import baselines
from kuberefit.cli.bench.ranks import ShardedEngine, ShardedTrainer
from kuberefit.cli.bench.refit import Refit
from kuberefit.cli.bench.rounds import Method, Ranks, Sample, Side, since, sleep_until, take_turns
from kuberefit.cli.bench.workload import Workload
from kuberefit.errors import OutOfSharedMemory, RefitError
from kuberefit.tiles import accelerators, pinning
from kuberefit.tiles.device import DeviceArena
from kuberefit.tiles.host import HostArena

# In models: every method keeps its buffers while the others take their turns.
_MEMORY, _SHARED_MEMORY = 17, 5
# What is allowed, in both, for the patches that kuberefit keeps when changes are sparse.
_PATCHES = 4
# On a GPU, where one method runs at a time: two snapshots and staging.
_MEMORY_BESIDE_GPU = 4


def methods(transport: str) -> list[Method]:
    return [
        Refit("kuberefit, direct", mode="direct", transport=transport),
        Refit("kuberefit, staged", transport=transport),
        Refit("kuberefit, sidecars", transport=transport, sidecars=True),
        baselines.BROADCAST,
        baselines.SAFETENSORS,
        baselines.bare(transport),
        baselines.BARE_GLOO,
        baselines.TRAINER_COPY,
        baselines.ENGINE_COPY,
    ]


def require_room(workload: Workload) -> None:
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    patches = _PATCHES if workload.sparse else 0
    memory, shared = _MEMORY + patches, _SHARED_MEMORY + patches
    if workload.device != "cpu":
        memory, shared = _MEMORY_BESIDE_GPU, 0
    for error, what, models, free in [
        (RefitError, "memory", memory, 1024 * int(fields["MemAvailable:"])),
        (OutOfSharedMemory, "/dev/shm", shared, disk_usage("/dev/shm").free),
    ]:
        if models * workload.nbytes > free:
            raise error(
                f"The benchmark needs {models * workload.nbytes / 1e6:,.0f} MB of {what}, and "
                f"{free / 1e6:,.0f} MB are free. Try --megabytes {free // models // 1_100_000}."
            )


def tables(results: Mapping[str, Sample]) -> list[list[list[str]]]:
    """Make a table of the methods, and one of kuberefit's stages. Each begins with its headings."""
    stages = list(dict.fromkeys(stage for sample in results.values() for stage in sample.stages))
    methods = [["Method", "Over", "Total ms", "Trainer ms", "Pause ms", "Moved MB"]]
    by_stage = [["Stages, ms", *stages]]
    for name, sample in results.items():
        times = sample.seconds, sample.trainer_wait, sample.pause
        numbers = [*(1e3 * seconds for seconds in times), sample.wire_bytes / 1e6]
        methods.append([name, sample.transport, *map(_shown, numbers)])
        if sample.stages:
            by_stage.append([name, *(_shown(1e3 * sample.stages.get(s, 0)) for s in stages)])
    return [methods, by_stage]


def _shown(number: float) -> str:
    return f"{number:,.1f}" if number else ""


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


def _gpu_methods(transport: str) -> list[Method]:
    return [
        Refit("host snapshot, staged", transport=transport),
        Refit("device snapshot, staged", on_device=True, transport=transport),
        Refit("device snapshot, device", mode="device", on_device=True, transport=transport),
        Refit("no snapshot, direct", mode="direct", transport=transport),
        TRAINER_COPY,
        ENGINE_COPY,
    ]


def check_device(name: str) -> None:
    """Raise unless that GPU exists. Only the workers may make a context on it."""
    accelerators.gpu_at(torch.device(name))


def measure_on_gpu(
    transport: str, ranks: Ranks, rounds: int, progress: Callable[[str], None]
) -> dict[str, Sample]:
    """Time one method after another, since a GPU has no room for all their buffers at once."""
    results: dict[str, Sample] = {}
    for method in _gpu_methods(transport):
        results |= take_turns([method], ranks, rounds, progress)
        # At once, in case a later method does not end.
        headings, row = tables({method.name: results[method.name]})[0]
        shown = (f"{heading} {cell}" for heading, cell in zip(headings, row, strict=True) if cell)
        print(", ".join(shown), file=sys.stderr, flush=True)
    return results


def ratios(results: Mapping[str, Sample]) -> list[list[str]]:
    """Make a table of each refit's two waits, in pinned copies of the same rank."""
    down, up = results[TRAINER_COPY.name].trainer_wait, results[ENGINE_COPY.name].pause
    return [["In pinned copies", "Trainer", "Pause"]] + [
        [name, f"{sample.trainer_wait / down:.3f}", f"{sample.pause / up:.3f}"]
        for name, sample in results.items()
        if sample.stages
    ]
