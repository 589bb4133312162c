"""What a store costs in disk and in the replicas' time, and `kuberefit push` in memory."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from operator import attrgetter, methodcaller
from pathlib import Path
from statistics import median

import numpy as np

import kuberefit
from benchmarks.figures import Figure, Findings
from benchmarks.network import start_rendezvous
from kuberefit.cli.bench.pool import TIMEOUT_SECONDS, Objects, Pool
from kuberefit.cli.bench.ranks import ShardedEngine, ShardedTrainer
from kuberefit.cli.bench.refit import Refit
from kuberefit.cli.bench.rounds import Ranks, local_ranks, warmed
from kuberefit.cli.bench.workload import Workload
from kuberefit.store.headers import make_header
from kuberefit.store.writing import RENEWAL_RECORDS
from kuberefit.tiles.catalog import TensorSpec
from tests.support.control_plane import eventually
from tests.support.netns import Network

Progress = Callable[[str], None]
KUBEREFIT = [sys.executable, "-m", "kuberefit"]
# The usual model would take five seconds for each refit at 1 Gbit/s.
LINK_MEGABYTES = 124
# Two medians of the same refit differ by this much.
NOISE = 1.05
MIB = 1 << 20
# More than a round of renewals.
VERSIONS = RENEWAL_RECORDS + 20


@contextmanager
def _store(address: str, launch: Sequence[str] = ()) -> Iterator[Path]:
    Path("build").mkdir(exist_ok=True)  # /tmp may be in memory.
    with tempfile.TemporaryDirectory(dir="build") as folder:
        environment = os.environ | {"KUBEREFIT_RENDEZVOUS": address}
        command = [*launch, *KUBEREFIT, "store", folder]
        with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as store:
            try:
                yield Path(folder)
            finally:
                store.terminate()


def _await_stored(rendezvous: kuberefit.Rendezvous) -> None:
    with kuberefit.Client(rendezvous.address) as client:
        revision = client.status().revision
        eventually(
            lambda: revision in client.status().stored_revisions, "the store", TIMEOUT_SECONDS
        )


def _bytes_at_rest(folder: Path) -> int:
    """Once the store has dropped and renewed what it will."""
    sizes = [-1]
    while len(sizes) < 4 or len(set(sizes[-4:])) > 1:
        time.sleep(0.5)
        usage = subprocess.check_output(["du", "--summarize", "--block-size=1", folder])
        sizes.append(int(usage.split()[0]))
    return sizes[-1]


def disk(workload: Workload, _: int, progress: Progress) -> Findings:
    """From the job's first version on, so the tiles are cut anew on the way."""
    workload, copies = replace(workload, changed_percent=0.5), []
    with (
        kuberefit.Rendezvous() as rendezvous,
        _store(rendezvous.address) as folder,
        local_ranks(workload) as ranks,
        warmed([_Cold("store", rendezvous=rendezvous.address)], ranks, progress) as runners,
    ):
        for version in range(1, VERSIONS + 1):
            ranks.step()
            runners["store"].refit()
            _await_stored(rendezvous)
            copies.append(_bytes_at_rest(folder) / workload.nbytes if version >= 10 else 0)
    name = "0.5% changed, on disk"
    figures = [
        Figure(f"{name}, the first ten versions", copies[9], "x the model", 1.15),
        Figure(
            f"{name}, the last ten of up to {VERSIONS}, at most", max(copies), "x the model", 1.15
        ),
    ]
    return Findings(figures, {"model_bytes": workload.nbytes, "copies": copies[9:]})


class _Cold(Refit):
    def warm_ups(self, sparse: bool) -> int:
        return 0


def slowdown(workload: Workload, rounds: int, progress: Progress) -> Findings:
    figures, measured = [], {}
    sparse, small = replace(workload, changed_percent=0.5), Workload.of(LINK_MEGABYTES)
    settings = {
        "0.5% changed, a core of its own": partial(_with_own_core, sparse),
        "100% changed, a core of its own": partial(_with_own_core, workload),
        # On a faster link, the passes over the weights would be the limit for so small a patch.
        "0.5% changed, 100 Mbit/s": partial(
            _over_links, replace(small, changed_percent=0.5), "100mbit"
        ),
        "100% changed, 1 Gbit/s": partial(_over_links, small, "1gbit"),
    }
    for name, measure in settings.items():
        progress(name)
        with_store, without = measured[name] = measure(rounds, progress)
        figures.append(Figure(f"{name}, a refit", with_store / without, "x no store", NOISE))
    return Findings(figures, measured)


def _with_own_core(workload: Workload, rounds: int, progress: Progress) -> list[float]:
    *others, own = sorted(os.sched_getaffinity(0))
    prepare = partial(os.sched_setaffinity, 0, others)
    with (
        Pool([prepare]) as meeting,
        local_ranks(workload, prepare) as ranks,
    ):
        rendezvous = [meeting.make(start_rendezvous, "127.0.0.1") for _ in range(2)]
        launch = ["taskset", "--cpu-list", str(own)]
        return _take_turns(ranks, rendezvous, launch, "auto", rounds, progress)


def _over_links(workload: Workload, rate: str, rounds: int, progress: Progress) -> list[float]:
    with Network(rate) as network, ExitStack() as stack:
        host, trainer = network.host(), network.host()
        meeting = stack.enter_context(Pool([host.enter]))
        trainers = stack.enter_context(Pool([trainer.enter] * 2)).make(ShardedTrainer, workload)
        engines = stack.enter_context(Pool([network.host().enter for _ in range(2)]))
        ranks = Ranks(trainers, engines.make(ShardedEngine, workload, 1))
        rendezvous = [meeting.make(start_rendezvous, host.address) for _ in range(2)]
        launch = network.host().command()
        return _take_turns(ranks, rendezvous, launch, "sendrecv", rounds, progress)


def _take_turns(
    ranks: Ranks,
    rendezvous: Sequence[Objects],
    launch: Sequence[str],
    transport: str,
    rounds: int,
    progress: Progress,
) -> list[float]:
    """The median refit with a store, and with none. It takes each version before the next."""
    addresses = [each.call(attrgetter("address"))[0] for each in rendezvous]
    methods = [
        Refit(name, transport=transport, rendezvous=address)
        for name, address in zip(("a store", "no store"), addresses, strict=True)
    ]
    seconds: dict[str, list[float]] = {method.name: [] for method in methods}
    with _store(addresses[0], launch), warmed(methods, ranks, progress) as runners:
        for _ in range(2 * rounds):
            ranks.step()
            for name, runner in runners.items():
                rendezvous[0].call(_await_stored)
                time.sleep(1)  # For its chores, as generation would give it.
                seconds[name].append(runner.refit().seconds)
            # Whichever follows the step finds other things in the cache.
            runners = dict(reversed(runners.items()))
        for runner in runners.values():
            runner.check()
    for each in rendezvous:
        each.call(methodcaller("close"))
    return [median(each) for each in seconds.values()]


def push_memory(_: int, progress: Progress) -> Findings:
    """Into one rank of a tensor-parallel engine, which takes some tensors by columns."""
    workload, figures = Workload.of(10 * Workload().nbytes // 10**6), []
    Path("build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="build") as folder, kuberefit.Rendezvous() as rendezvous:
        progress(f"Writing a checkpoint of {workload.nbytes / 1e9:.1f} GB")
        write_checkpoint(Path(folder, "model.safetensors"), workload)
        engine = ShardedEngine(0, 2, workload, 2)
        environment = os.environ | {"KUBEREFIT_RENDEZVOUS": rendezvous.address}
        with kuberefit.Receiver(engine.model, rendezvous=rendezvous.address) as receiver:
            for name in ("a first push", "a second, with the readers' edges"):
                progress(name)
                peak = 0.0
                with subprocess.Popen([*KUBEREFIT, "push", folder], env=environment) as push:
                    while push.poll() is None:
                        peak = max(peak, private_mib(push.pid))
                        receiver.update()
                        time.sleep(0.01)
                if push.returncode:
                    raise kuberefit.RefitError(f"The push ended with {push.returncode}.")
                size = f"{workload.nbytes / 1e9:.1f} GB"
                figures.append(Figure(f"{size}, {name}, private memory", peak, "MiB", 512))
    return Findings(figures, {"model_bytes": workload.nbytes})


def write_checkpoint(path: Path, workload: Workload) -> None:
    tensors = {name: TensorSpec("bfloat16", w.shape) for name, w in workload.weights.items()}
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        file.write(make_header(path, tensors)[0])
        for spec in tensors.values():
            file.write(random.integers(0x3F80, size=spec.nbytes // 2, dtype=np.uint16).data)


def private_mib(pid: int) -> float:
    """Anonymous and shared memory. The pages of mapped files are the kernel's cache."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    kinds = "RssAnon", "RssShmem"
    return sum(int(line.split()[1]) for line in lines if line.startswith(kinds)) * 1024 / MIB
