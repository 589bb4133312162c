"""What an engine and an idle agent cost in memory and CPU."""

import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.figures import Figure, Findings
from kuberefit.cli.bench.refit import Refit
from kuberefit.cli.bench.rounds import Ranks, local_ranks, warmed
from kuberefit.cli.bench.workload import Workload

MIB = 1 << 20
REFITS = 200
# An allocator's arenas move by this much with no leak.
NOISE_MIB = 4
IDLE_SECONDS = 5


def _resident(_: object) -> tuple[float, float]:
    """This process's private and shared memory, in MiB. Mapped files are left out."""
    lines = Path("/proc/self/status").read_text().splitlines()
    fields = dict(line.split(":", 1) for line in lines)
    private, shared = (int(fields[name].split()[0]) / 1024 for name in ("RssAnon", "RssShmem"))
    return private, shared


def _gain(ranks: Ranks, before: list[tuple[float, float]], kinds: slice) -> float:
    now = ranks.engines.call(_resident)
    return max(sum(b[kinds]) - sum(a[kinds]) for a, b in zip(before, now, strict=True))


def memory(workload: Workload, _: int, progress: Callable[[str], None]) -> Findings:
    """Staged mode runs with sidecars, as in a pod. Each mode has new processes."""
    private, shared, both = slice(0, 1), slice(1, 2), slice(0, 2)
    figures = []
    for method in (Refit("staged", sidecars=True), Refit("direct", mode="direct")):
        progress(f"{REFITS} refits, {method.name}")
        with local_ranks(workload) as ranks:
            bare = ranks.engines.call(_resident)
            with warmed([method], ranks, progress) as runners:
                warm = ranks.engines.call(_resident)
                for _ in range(REFITS):
                    ranks.step()
                    runners[method.name].refit()
                gains = f"{method.name}, an engine rank gains"
                if method.mode == "direct":
                    figures.append(Figure(gains, _gain(ranks, bare, both), "MiB", 256))
                else:
                    staging = _gain(ranks, bare, shared) * MIB / workload.nbytes
                    figures.append(Figure(gains, staging, "x its pod's weights, shared"))
                    figures.append(Figure(gains, _gain(ranks, bare, private), "MiB of its own"))
                growth = f"{method.name}, growth over {REFITS} refits"
                figures.append(Figure(growth, _gain(ranks, warm, both), "MiB", NOISE_MIB))
                runners[method.name].check()
    return Findings(figures)


def _idle_percent(_: object) -> float:
    time.sleep(1)
    spent = time.process_time()
    time.sleep(IDLE_SECONDS)
    return 100 * (time.process_time() - spent) / IDLE_SECONDS


def idle(_: int, progress: Callable[[str], None]) -> Findings:
    """The busiest of four processes that each have an agent, with their links still open."""
    figures = []
    with local_ranks(Workload.of(20)) as ranks:
        for transport in ("nixl", "sendrecv"):
            progress(f"Idle, {transport}")
            with warmed([Refit(transport, transport=transport)], ranks, progress):
                busiest = max(map(max, ranks.everywhere(_idle_percent)))
            figures.append(Figure(f"an idle agent, {transport}", busiest, "% of a core", 1))
    return Findings(figures)
