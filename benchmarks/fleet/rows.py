"""What the rendezvous spends on a job, and how that grows."""

import asyncio
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass, replace
from multiprocessing import get_context
from statistics import median

from benchmarks.figures import Figure, Findings
from benchmarks.fleet.job import Job, Shape
from benchmarks.fleet.model import Model
from benchmarks.fleet.server import Server, serving
from tests.simulation.ranks import RECUT_VERSIONS

LARGE = {
    "256 ranks of whole experts": Shape(256, 128),
    "64 ranks of rows": Shape(64, 128, Model(rows=True)),
}
SMALL = Shape(16, 8, Model(layers=6))
TEN_TIMES = {
    "ranks": (replace(SMALL, trainers=100), replace(SMALL, trainers=1000)),
    "replicas": (replace(SMALL, replicas=25), replace(SMALL, replicas=250)),
    "replicas, one at a time": tuple(
        replace(SMALL, replicas=count, max_unavailable="1") for count in (8, 80)
    ),
    "tensors": (SMALL, replace(SMALL, model=Model(layers=60))),
}
PATIENCE_SECONDS = 600
IDLE_SECONDS = 3.0
# What follows the end of a wait, such as the trainers' leases, counts towards that version.
AFTERMATH_SECONDS = 0.5


@dataclass(frozen=True)
class Step:
    """The joining of all agents, or one version."""

    seconds: float
    cpu_seconds: float
    # By call.
    sent: dict[str, int]

    def own_cpu_seconds(self, idle_cores: float) -> float:
        return self.cpu_seconds - idle_cores * (self.seconds + AFTERMATH_SECONDS)


@dataclass(frozen=True)
class Run:
    """The trainers cut their tiles anew for the second version, so the third is the first warm."""

    joining: Step
    versions: list[Step]
    # What the heartbeats take between versions.
    idle_cores: float
    peak_mib: float
    longest_stall: float

    @property
    def cpu_seconds(self) -> float:
        return sum(step.cpu_seconds for step in (self.joining, *self.versions))


def measure(shape: Shape, warm_versions: int) -> Run:
    """Raises if an agent is dropped."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # gRPC does not cope with a second event loop in one process.
    with serving() as server, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_run_pods, server, shape, warm_versions).result()


def _run_pods(server: Server, shape: Shape, warm_versions: int) -> Run:
    return asyncio.run(_measure(server, shape, warm_versions))


async def _measure(server: Server, shape: Shape, warm_versions: int) -> Run:
    steps = []
    patience = asyncio.timeout(PATIENCE_SECONDS)
    async with patience, AsyncExitStack() as exits, asyncio.TaskGroup() as tasks:
        job = Job(shape, server.address, tasks, exits)
        for version in [None, *range(RECUT_VERSIONS - 1, RECUT_VERSIONS + 1 + warm_versions)]:
            job.received.clear()
            began, cpu = time.monotonic(), server.cpu_seconds
            await (job.join() if version is None else job.refit(version))
            seconds = time.monotonic() - began
            await asyncio.sleep(AFTERMATH_SECONDS)
            steps.append(Step(seconds, server.cpu_seconds - cpu, dict(job.received)))
        cpu = server.cpu_seconds
        await asyncio.sleep(IDLE_SECONDS)
        idle = (server.cpu_seconds - cpu) / IDLE_SECONDS
        run = Run(steps[0], steps[1:], idle, server.peak_mib, server.longest_stall)
        job.stop()
    return run


def trillion(rounds: int, progress: Callable[[str], None]) -> Findings:
    figures, measured = [], {}
    for name, shape in LARGE.items():
        progress(name)
        run = measure(shape, rounds)
        warm = run.versions[2:]
        cpu = median(step.cpu_seconds for step in warm)
        own = median(step.own_cpu_seconds(run.idle_cores) for step in warm)
        sent = median(sum(step.sent.values()) for step in warm)
        figures += [
            Figure(f"{name}, the rendezvous's peak memory", run.peak_mib, "MiB", 300),
            Figure(f"{name}, its CPU for the first version", run.versions[0].cpu_seconds, "s"),
            Figure(f"{name}, its CPU during a warm version", cpu, "s", 1),
            Figure(f"{name}, that without the heartbeats' share", own, "s"),
            Figure(f"{name}, its CPU between versions", run.idle_cores, "cores"),
            Figure(f"{name}, its longest stall", run.longest_stall * 1e3, "ms", 250),
            Figure(f"{name}, what it sends for a warm version", sent / 1e6, "MB", 5),
        ]
        measured[name] = asdict(run)
    return Findings(figures, measured)


def ten_times(_: int, progress: Callable[[str], None]) -> Findings:
    figures, measured = [], {}
    for name, shapes in TEN_TIMES.items():
        progress(name)
        small, large = (measure(shape, warm_versions=1) for shape in shapes)
        ratio = large.cpu_seconds / small.cpu_seconds
        figures.append(Figure(f"the rendezvous's CPU for ten times the {name}", ratio, "x", 13))
        measured[name] = [asdict(small), asdict(large)]
    return Findings(figures, measured)
