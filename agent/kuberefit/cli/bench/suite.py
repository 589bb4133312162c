"""The methods that `kuberefit bench` compares, and how it shows them."""

from collections.abc import Mapping
from pathlib import Path
from shutil import disk_usage

from kuberefit.cli.bench import baselines
from kuberefit.cli.bench.refit import Refit
from kuberefit.cli.bench.rounds import Method, Sample
from kuberefit.cli.bench.workload import Workload
from kuberefit.errors import OutOfSharedMemory, RefitError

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
    """The methods, and kuberefit's stages. The first row of each has the headings."""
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
