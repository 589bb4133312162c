"""Whether a job's processes grow as it goes on, and whether their work grows faster than the job.

Each job has a rendezvous, a store and two sidecars as real commands, and its ranks in one more
process. The weights are tiny, so that all but the bookkeeping is left out.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

import kuberefit
from benchmarks.figures import Figure, Findings
from benchmarks.footprint import NOISE_MIB
from kuberefit.cli.bench.pool import TIMEOUT_SECONDS
from kuberefit.store.writing import RENEWAL_RECORDS
from tests.support.control_plane import eventually

Progress = Callable[[str], None]
# By process.
Measures = dict[str, float]

SIDE = 64
# What the store logs for each version.
STORED = "Stored, with"
# Two medians of the same step's CPU time differ by this much.
NOISE = 1.1


class Size(NamedTuple):
    sets: int = 1
    replicas: int = 1
    # The revisions that the store keeps of each set.
    revisions: int = 10


class Job:
    """Lives in the ranks' process."""

    def __init__(self, size: Size, stack: ExitStack) -> None:
        self._stack, self._pids = stack, {"the ranks": os.getpid()}
        self._folder = folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        address = folder / "job.address"
        self._start("the rendezvous", address, "rendezvous", "--address-file", address)
        job = "--rendezvous-file", address
        store = "store", folder / "store", "--revisions", size.revisions
        self._start("the store", folder / "store", *store, *job)
        self._log = stack.enter_context((folder / "the store.log").open())
        for pod in ("trainer", "engine"):
            socket = folder / pod / "agent.sock"
            self._start(f"the {pod}'s sidecar", socket, "agent", "--socket", socket, *job)
        self._client = stack.enter_context(kuberefit.Client(address.read_text().strip()))
        names = ["default", *(f"set-{number}" for number in range(1, size.sets))]
        self._sets = [WeightSet(name, size.replicas, folder, stack) for name in names[: size.sets]]

    def step(self, sets: int | None = None) -> None:
        """Take a new version of the first sets, or of all, into their replicas."""
        for each in self._sets[:sets]:
            each.publish()
        for each in self._sets[:sets]:
            each.install()

    def await_store(self, sets: int | None = None) -> None:
        """Wait by the store's log, since asking the rendezvous would add to its work."""
        wanted, deadline = len(self._sets[:sets]), time.monotonic() + TIMEOUT_SECONDS
        while wanted:
            assert time.monotonic() < deadline, "The store lacks a version."
            time.sleep(0.01)
            wanted -= self._log.read().count(STORED)

    def await_newest_stored(self) -> None:
        """Wait for a store that may have skipped versions."""

        def stored() -> bool:
            status = self._client.status()
            each_set = status, *status.weight_sets.values()
            return all(each.revision in (None, *each.stored_revisions) for each in each_set)

        eventually(stored, "the store", TIMEOUT_SECONDS)

    def cpu_seconds(self) -> Measures:
        """Give each process's. Linux makes the id of a process's CPU clock from its pid."""
        return {name: time.clock_gettime(~pid << 3 | 2) for name, pid in self._pids.items()}

    def resident_mib(self) -> Measures:
        """Give each process's private memory, and its share of what it shares, but for files.

        UCX's keep-alives go round the peers' buffers. So a process maps more and more pages that
        were in use all along, which counted in full would look like growth.
        """
        sizes = {}
        for name, pid in self._pids.items():
            lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
            kinds = (line for line in lines if line.startswith(("Anonymous", "Pss_Shmem")))
            sizes[name] = sum(int(line.split()[1]) for line in kinds) / 1024
        return sizes

    def _start(self, name: str, makes: Path, *arguments: object) -> None:
        command = [sys.executable, "-m", "kuberefit", *map(str, arguments)]
        with (file := self._folder / f"{name}.log").open("w") as log:
            process = self._stack.enter_context(subprocess.Popen(command, stderr=log))
        self._stack.callback(_end, process, file)
        self._pids[name] = process.pid
        eventually(makes.exists, name, TIMEOUT_SECONDS)


def _end(process: subprocess.Popen, log: Path) -> None:
    """End a process. If it has ended by itself, show why, since its log is about to be deleted."""
    if process.poll() is not None:
        last = log.read_text()[-8000:]
        print(f"Exit code {process.returncode} of {log.stem}, after:\n{last}", file=sys.stderr)
    process.terminate()


class WeightSet:
    """A trainer of one rank, and the replicas that take its versions."""

    def __init__(self, name: str, replicas: int, folder: Path, stack: ExitStack) -> None:
        trainer, engine = (f"unix://{folder / pod}/agent.sock" for pod in ("trainer", "engine"))
        self._trained, *self._served = (torch.nn.Linear(SIDE, SIDE) for _ in range(1 + replicas))
        self._publisher = kuberefit.Publisher(self._trained, name=name, rendezvous=trainer)
        stack.enter_context(self._publisher)
        self._receivers = [
            stack.enter_context(kuberefit.Receiver(m, name=name, rendezvous=engine, group=f"r{n}"))
            for n, m in enumerate(self._served)
        ]
        self._version = 0

    def publish(self) -> None:
        self._version += 1
        self._trained.weight.data.view(-1)[self._version % SIDE**2] += 1
        self._publisher.publish(self._version)

    def install(self) -> None:
        for receiver, model in zip(self._receivers, self._served, strict=True):
            receiver.update(self._version, TIMEOUT_SECONDS)
            assert torch.equal(model.weight, self._trained.weight)


_job: Job
_stack = ExitStack()


def _open(size: Size) -> None:
    global _job
    _job = Job(size, _stack)


def _close() -> None:
    _stack.close()


def _run(steps: int) -> Measures:
    """Take steps with no pause, and give the memory afterwards."""
    for _ in range(steps):
        _job.step()
    _job.await_newest_stored()
    return _job.resident_mib()


def _time(steps: int, sets: int | None) -> Measures:
    """Give the CPU seconds of one step, each of which the store takes too."""
    before = _job.cpu_seconds()
    for _ in range(steps):
        _job.step(sets)
        _job.await_store(sets)
    time.sleep(0.3)  # For the reports that nobody waits for.
    return {name: (now - before[name]) / steps for name, now in _job.cpu_seconds().items()}


@contextmanager
def _running(size: Size) -> Iterator[Callable[..., Any]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            pool.submit(_open, size).result()
            yield lambda *call: pool.submit(*call).result()
        finally:
            pool.submit(_close).result()


def memory(_: int, progress: Progress) -> Findings:
    """Growth is counted from the end of a warm-up, in which the logs and the store fill."""
    figures, measured = [], {}
    # A store holds the records of the revisions that it drops, for a round of renewals.
    filled = Size().revisions + RENEWAL_RECORDS + 6
    jobs = {
        "20,000 versions of one set": (Size(), 1000, 20_000),
        "200 steps of 127 sets": (Size(sets=127), filled, 200),
    }
    for name, (size, warm_up, steps) in jobs.items():
        progress(name)
        with _running(size) as call:
            marks = [call(_run, warm_up), *(call(_run, steps // 4) for _ in range(4))]
        measured[name] = marks
        figures += [
            Figure(f"{name}, {process} grows by", marks[-1][process] - first, "MiB", NOISE_MIB)
            for process, first in marks[0].items()
        ]
    return Findings(figures, measured)


def cost(rounds: int, progress: Progress) -> Findings:
    """A small job and one of ten times its size take their rounds in turns."""
    figures, measured = [], {}
    pairs = {
        "sets": (Size(sets=12), Size(sets=120)),
        "stored revisions": (Size(revisions=50), Size(revisions=500)),
        "replicas on a sidecar": (Size(replicas=4), Size(replicas=40)),
    }
    for kind, sizes in pairs.items():
        progress(kind)
        # For each measure: the steps of a round, how many sets take them, and the target.
        measures: dict[str, tuple[int, int | None, float]] = {
            f"Ten times the {kind}, a step of them all": (2, None, 13.0)
        }
        if kind == "sets":
            measures["One set's version among 120 sets, against 12"] = 20, 1, NOISE
        with _running(sizes[0]) as small, _running(sizes[1]) as large:
            for call, size in zip((small, large), sizes, strict=True):
                call(_time, size.revisions + 2, None)
            for name, (steps, sets, target) in measures.items():
                turns = [[job(_time, steps, sets) for job in (small, large)] for _ in range(rounds)]
                measured[name] = turns
                for process in turns[0][0]:
                    ratio = median(more[process] / fewer[process] for fewer, more in turns)
                    figures.append(Figure(f"{name}: {process}", ratio, "x the CPU", target))
    return Findings(figures, measured)
