"""Refits over TCP: what sealing costs on loopback, and fan-out and real training at 1 Gbit/s.

The latter two run between network namespaces. Their bytes are those that the kernel counts on the
trainer's interface, with headers and control traffic.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from operator import attrgetter, methodcaller
from statistics import median

import torch

import kuberefit
from benchmarks import training
from benchmarks.figures import Figure, Findings
from kuberefit.cli.bench.pool import Pool
from kuberefit.cli.bench.ranks import ShardedEngine, ShardedTrainer
from kuberefit.cli.bench.refit import Refit
from kuberefit.cli.bench.rounds import Ranks, Sample, Sides, local_ranks, take_turns, warmed
from kuberefit.cli.bench.workload import Workload
from kuberefit.net.address import Address
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.v1.fleet_pb2 import Policy
from tests.support.netns import Host, Network

# A refit here takes seconds, and varies little.
MAX_ROUNDS = 3
DEFAULTS = Refit("the defaults", transport="sendrecv")
WHOLE = Refit("delta=False", transport="sendrecv", delta=False)


@dataclass(frozen=True)
class Unsealed(Refit):
    """A refit in a job whose spec has `encrypt: false`."""

    @contextmanager
    def open(self) -> Iterator[Sides]:
        with kuberefit.Rendezvous() as meeting:
            with RendezvousClient(Address.parse(meeting.address)) as client:
                client.set_policy(Policy(no_encrypt=True))
            with Refit.open(replace(self, rendezvous=meeting.address)) as sides:
                yield sides


def sealing(workload: Workload, rounds: int, progress: Callable[[str], None]) -> Findings:
    """Set sealed refits beside open ones, on loopback, where no link hides the cipher's cost."""
    methods = [Refit("sealed", transport="sendrecv"), Unsealed("open", transport="sendrecv")]

    def in_turns(changed_percent: float) -> dict[str, Sample]:
        with local_ranks(replace(workload, changed_percent=changed_percent)) as ranks:
            return take_turns(methods, ranks, rounds, progress)

    sparse, dense = in_turns(0.5), in_turns(100)
    step = sparse["sealed"].seconds / sparse["open"].seconds
    rate = dense["open"].stages["pull"] / dense["sealed"].stages["pull"]
    figures = [
        Figure("0.5% changed, sealed, publish to installed", step, "x open", 1.05),
        Figure("100% changed, sealed, the verified pull", rate, "x the open rate", at_least=0.4),
    ]
    measured = {
        kind: {name: asdict(sample) for name, sample in samples.items()}
        for kind, samples in (("sparse", sparse), ("dense", dense))
    }
    return Findings(figures, {"model_bytes": workload.nbytes, **measured})


@dataclass(frozen=True)
class Traffic:
    """The time and the bytes of one method's refit across the network, as medians."""

    seconds: float
    # By the kernel's count, from all the trainer's ranks.
    sent_bytes: float
    # By their own reports, summed over the replicas.
    pulled_bytes: float


@dataclass(frozen=True)
class Site:
    """The trainer's ranks on one host, a host for each engine, and one for the rendezvous."""

    trainer_host: Host
    trainers: Pool
    engines: Pool
    meeting_host: Host
    meeting: Pool

    def measure(
        self, methods: Sequence[Refit], ranks: Ranks, rounds: int, progress: Callable[[str], None]
    ) -> list[Traffic]:
        """The methods take turns, each with a rendezvous of its own."""
        meetings = [self.meeting.make(start_rendezvous, self.meeting_host.address) for _ in methods]
        methods = [
            replace(method, rendezvous=meeting.call(attrgetter("address"))[0])
            for method, meeting in zip(methods, meetings, strict=True)
        ]
        refits: dict[str, list[tuple[float, int, int]]] = {method.name: [] for method in methods}
        with warmed(methods, ranks, progress) as runners:
            for _ in range(min(rounds, MAX_ROUNDS)):
                ranks.step()
                for name, runner in runners.items():
                    before = self.trainer_host.sent_bytes()
                    sample = runner.refit()
                    sent = self.trainer_host.sent_bytes() - before
                    refits[name].append((sample.seconds, sent, sample.wire_bytes))
            for runner in runners.values():
                runner.check()
        for meeting in meetings:
            meeting.call(methodcaller("close"))
        return [Traffic(*map(median, zip(*each, strict=True))) for each in refits.values()]


def start_rendezvous(_worker: int, _workers: int, host: str) -> kuberefit.Rendezvous:
    return kuberefit.Rendezvous(host=host)


@contextmanager
def _site(trainer_ranks: int, replicas: int) -> Iterator[Site]:
    with Network("1gbit") as network:
        trainer, meeting = network.host(), network.host()
        with (
            Pool([meeting.enter]) as rendezvous,
            Pool([trainer.enter] * trainer_ranks) as trainers,
            Pool([network.host().enter for _ in range(replicas)]) as engines,
        ):
            yield Site(trainer, trainers, engines, meeting, rendezvous)


def fan_out(workload: Workload, rounds: int, progress: Callable[[str], None]) -> Findings:
    one, eight = (_to_replicas(replicas, workload, rounds, progress) for replicas in (1, 8))
    name = "100% changed, 8 replicas at 1 Gbit/s"
    figures = [
        Figure(name, eight.seconds / one.seconds, "x the time for 1", 1.5),
        Figure(f"{name}, the trainer sends", eight.sent_bytes / workload.nbytes, "copies", 1.25),
    ]
    return Findings(figures, {"model_bytes": workload.nbytes, "1": asdict(one), "8": asdict(eight)})


def fan_out_sparse(workload: Workload, rounds: int, progress: Callable[[str], None]) -> Findings:
    eight = _to_replicas(8, replace(workload, changed_percent=0.5), rounds, progress)
    name, patch = "0.5% changed, 8 replicas at 1 Gbit/s", eight.pulled_bytes / 8
    figures = [
        Figure(f"{name}, the trainer sends", eight.sent_bytes / patch, "copies of the patch", 1.25),
        Figure(f"{name}, the patch", 100 * patch / workload.nbytes, "% of the model"),
    ]
    return Findings(figures, {"model_bytes": workload.nbytes, "8": asdict(eight)})


def _to_replicas(
    replicas: int, workload: Workload, rounds: int, progress: Callable[[str], None]
) -> Traffic:
    progress(f"Replicas: {replicas}")
    with _site(2, replicas) as site:
        trainers = site.trainers.make(ShardedTrainer, workload)
        ranks = Ranks(trainers, site.engines.make(ShardedEngine, workload, 1))
        return site.measure([DEFAULTS], ranks, rounds, progress)[0]


def adamw(rounds: int, progress: Callable[[str], None]) -> Findings:
    folder = training.download()
    runs = {rate: _at_rate(rate, folder, rounds, progress) for rate in ("1e-6", "1e-5")}
    figures = [figure for run in runs.values() for figure in run.figures]
    return Findings(figures, {rate: run.measured for rate, run in runs.items()})


def _at_rate(rate: str, folder: str, rounds: int, progress: Callable[[str], None]) -> Findings:
    name = f"AdamW at {rate}"
    with _site(1, 1) as site:
        trainer = site.trainers.make(training.AdamW, folder, float(rate))
        training.warm_up(trainer, lambda step: progress(f"{name}: {step}"))
        engine = site.engines.make(training.Whole, folder, torch.bfloat16)
        ours, whole = site.measure([DEFAULTS, WHOLE], Ranks(trainer, engine), rounds, progress)
        [boxes] = engine.call(methodcaller("boxes"))
        [shares] = trainer.call(attrgetter("changed"))
    nbytes = 2 * sum(box.volume for box in boxes.values())
    changed = 100 * median(shares[-min(rounds, MAX_ROUNDS) :])
    figures = [
        Figure(f"{name}, a step changes", changed, "% of the elements"),
        Figure(f"{name}, bytes on the wire", 100 * ours.sent_bytes / nbytes, "% of the model"),
        Figure(f"{name}, time at 1 Gbit/s", ours.seconds / whole.seconds, "x delta=False"),
    ]
    traffic = {DEFAULTS.name: asdict(ours), WHOLE.name: asdict(whole)}
    return Findings(figures, {"model_bytes": nbytes, "changed_percent": changed, **traffic})
