"""Refits from one job to another through a real S3 server, and the memory of their two stores."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from operator import attrgetter, methodcaller
from pathlib import Path
from statistics import mean, median

import numpy as np
import torch

import kuberefit
from benchmarks import peer_deltas, training
from benchmarks.figures import Figure, Findings
from benchmarks.network import start_rendezvous
from benchmarks.store import KUBEREFIT, Progress, private_mib, write_checkpoint
from kuberefit.cli.bench.pool import TIMEOUT_SECONDS, Pool
from kuberefit.cli.bench.refit import Publishing, Receiving, Refit
from kuberefit.cli.bench.rounds import Ranks, Sample, Sides, medians, since, warmed
from kuberefit.cli.bench.workload import Workload
from kuberefit.store.record import FileKind, Numbered
from tests.support.buckets import Seaweed
from tests.support.netns import Network
from tests.support.programs import program

# A step at this rate changes about as many elements as one of RL does.
RATE = 1e-5
# Between refits, as generation would give it. The stores do their chores then.
REST_SECONDS = 2.5
# A store keeps its copy in memory rather than fill 85% of a disk, which would make a kubelet evict
# it. Here that is off, so that a figure does not depend on what else this machine's disk holds.
STORE = """
from kuberefit.cli import main
from kuberefit.store import storage
storage.FULLEST_DISK = 1.0
main()
"""


@dataclass(frozen=True)
class Across(Refit):
    """A refit whose engine is in a job of its own."""

    abroad: str = ""

    @contextmanager
    def open(self) -> Iterator[Sides]:
        yield Sides((Publishing, self, self.rendezvous), (Receiving, self, self.abroad))


@contextmanager
def _store(
    launch: Sequence[str], environment: dict[str, str], address: str, *arguments: str
) -> Iterator[int]:
    """Run a store, and give its process's id."""
    environment = os.environ | environment | {"KUBEREFIT_RENDEZVOUS": address}
    command = [*launch, sys.executable, "-c", STORE, "store", *arguments]
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as store:
        try:
            yield store.pid
        finally:
            store.kill()


def _start_server(_worker: int, _workers: int, host: str) -> Seaweed:
    return Seaweed(host).start()


def _files(server: Seaweed, url: str) -> list[tuple[Numbered, int]]:
    listed = server.bucket(url).files_in("sets/default")
    return [
        (parts, each.nbytes) for name, each in listed.items() if (parts := Numbered.parse(name))
    ]


def _seconds_to_read(engine: training.Whole) -> float:
    """Time one plain read of the engine's weights, which is the least that checks them."""
    time.sleep(REST_SECONDS)
    start = time.monotonic()
    for _, tensor in engine.held.values():
        tensor.view(torch.int64).sum()
    return since(start)


def beside_deltas(rounds: int, progress: Progress) -> Findings:
    """Each job is one host, whose link to the bucket's host is held to 1 Gbit/s."""
    folder = training.download()
    peer_deltas.install()
    program("weed")  # Its host has no way out, so it cannot be installed from there.
    Path("build").mkdir(exist_ok=True)
    with Network("1gbit") as network, ExitStack() as stack:
        home, middle, abroad = (network.host() for _ in range(3))

        def on(host, *what):
            return stack.enter_context(Pool([host.enter])).make(*what)

        trainer = on(home, training.AdamW, folder, RATE)
        training.warm_up(trainer, progress)
        server = on(middle, _start_server, middle.address)
        stack.callback(server.call, methodcaller("close"))
        [keys], [url], [theirs] = (
            server.call(methodcaller(name)) for name in ("environment", "url", "url")
        )
        addresses = []
        for host, options in ((home, ()), (abroad, ["--follow"])):
            addresses += on(host, start_rendezvous, host.address).call(attrgetter("address"))
            stack.enter_context(_store(host.command(), keys, addresses[-1], url, *options))
        methods = [
            Across("kuberefit", rendezvous=addresses[0], abroad=addresses[1]),
            peer_deltas.Deltas("modelexpress", url=theirs, seed=folder, environment=keys),
        ]
        ranks = Ranks(trainer, on(abroad, training.Whole, folder, torch.bfloat16))
        samples: dict[str, list[Sample]] = {method.name: [] for method in methods}
        with warmed(methods, ranks, progress) as runners:
            for number in range(rounds):
                progress(f"Round {number + 1} of {rounds}")
                ranks.step()
                for name, runner in runners.items():
                    time.sleep(REST_SECONDS)
                    before = middle.sent_bytes()
                    sample = runner.refit()
                    samples[name].append(replace(sample, wire_bytes=middle.sent_bytes() - before))
                runners = dict(reversed(runners.items()))
            for runner in runners.values():
                runner.check()
        [files], [shares] = server.call(_files, url), trainer.call(attrgetter("changed"))
        read = median(ranks.engines.call(_seconds_to_read)[0] for _ in range(5))
        [boxes] = trainer.call(methodcaller("boxes"))

    ours, peer = (medians(samples[method.name]) for method in methods)
    elements, share = sum(box.volume for box in boxes.values()), mean(shares[-rounds:])
    changes = [nbytes for parts, nbytes in sorted(files) if parts.kind is FileKind.CHANGES]
    # The first version is written whole, and the later copies are renewals.
    renewed = sum(nbytes for parts, nbytes in files if parts.kind is FileKind.WHOLE) - 2 * elements
    name, unit = "Through a bucket at 1 Gbit/s", "x modelexpress"
    figures = [
        Figure(f"{name}, a step changes", 100 * share, "% of the elements"),
        Figure(f"{name}, publish to installed", ours.seconds / peer.seconds, unit, 0.333),
        Figure(f"{name}, downloaded", ours.wire_bytes / peer.wire_bytes, unit, 0.6),
        Figure(f"{name}, the pause", ours.pause / peer.pause, unit, 0.2),
        Figure(f"{name}, reading the weights once", read / peer.pause, f"{unit}'s pause"),
        Figure(f"{name}, the trainer waits", ours.trainer_wait / peer.trainer_wait, unit),
        Figure(f"{name}, a change takes", mean(changes[-rounds:]) / share / elements, "bytes", 1.7),
        Figure(f"{name}, renewals between refits upload", renewed / sum(changes), "x the changes"),
    ]
    measured = {"model_bytes": 2 * elements, "ours": asdict(ours), "modelexpress": asdict(peer)}
    return Findings(figures, measured)


def memory(_: int, progress: Progress) -> Findings:
    """A push sends changed tiles whole, which asks more of a store than a trainer's patches do."""
    workload = Workload.of(10 * Workload().nbytes // 10**6)
    Path("build").mkdir(exist_ok=True)
    with ExitStack() as stack:
        file = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="build")), "m.safetensors")
        progress(f"Writing a checkpoint of {workload.nbytes / 1e9:.1f} GB")
        write_checkpoint(file, workload)
        server = stack.enter_context(Seaweed()).start()
        url, keys = server.url(), server.environment()
        home, abroad = (stack.enter_context(kuberefit.Rendezvous()).address for _ in range(2))
        pids = {
            "the writer": stack.enter_context(_store((), keys, home, url)),
            "the follower": stack.enter_context(_store((), keys, abroad, url, "--follow")),
        }
        peaks, there = dict.fromkeys(pids, 0.0), stack.enter_context(kuberefit.Client(abroad))
        for version in (1, 2, 3):
            progress(f"Version {version}")
            if version > 1:
                tail = np.memmap(file, np.uint16, offset=file.stat().st_size - workload.nbytes)
                tail[version::101] ^= 1
            # It waits for a replica in vain, and holds the version meanwhile.
            command = [
                *KUBEREFIT,
                "push",
                file,
                f"--rendezvous={home}",
                f"--timeout={4 * TIMEOUT_SECONDS}",
            ]
            with subprocess.Popen(command, stderr=subprocess.DEVNULL) as push:
                stack.callback(push.kill)
                while version not in there.status().stored_revisions:
                    if push.poll() is not None:
                        raise kuberefit.RefitError(f"The follower lacks version {version}.")
                    peaks = {name: max(peaks[name], private_mib(pid)) for name, pid in pids.items()}
                    time.sleep(0.02)
                push.terminate()
    size = f"{workload.nbytes / 1e9:.1f} GB through a bucket"
    figures = [Figure(f"{size}, {n}'s private memory", at, "MiB", 1024) for n, at in peaks.items()]
    return Findings(figures, {"model_bytes": workload.nbytes})
