"""Fan-out and deltas, between network namespaces whose links carry 1 Gbit/s each way.

Bytes are those that the kernel counts on the trainer's interface, with headers and control traffic.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from operator import attrgetter, methodcaller
from statistics import median

import torch

import kuberefit
from benchmarks import training
from benchmarks.figures import Figure, Findings
from kuberefit.tools.bench.pool import Pool
from kuberefit.tools.bench.ranks import ShardedEngine, ShardedTrainer
from kuberefit.tools.bench.refit import Refit
from kuberefit.tools.bench.rounds import Ranks, running
from kuberefit.tools.bench.workload import Workload
from tests.support.netns import Host, Network

# A refit here takes seconds, and varies little.
MAX_ROUNDS = 3


@dataclass(frozen=True)
class Site:
    """The trainer's ranks on one host, a host for each engine, and one for the rendezvous."""

    trainer_host: Host
    trainers: Pool
    engines: Pool
    meeting_host: Host
    meeting: Pool

    def measure(self, ranks: Ranks, rounds: int, delta: bool | None = None) -> tuple[float, float]:
        """The median seconds of a refit, and the median bytes that the trainer sends."""
        rendezvous = self.meeting.make(_rendezvous, self.meeting_host.address)
        [address] = rendezvous.call(attrgetter("address"))
        method = Refit("sendrecv", transport="sendrecv", delta=delta, rendezvous=address)
        seconds, sent = [], []
        with running(replace(method, warm_up=2 if delta is False else 3), ranks) as runner:
            runner.warm_up()
            for _ in range(min(rounds, MAX_ROUNDS)):
                before = self.trainer_host.sent_bytes()
                seconds.append(runner.refit().seconds)
                sent.append(self.trainer_host.sent_bytes() - before)
            runner.check()
        rendezvous.call(methodcaller("close"))
        return median(seconds), median(sent)


def _rendezvous(_worker: int, _workers: int, host: str) -> kuberefit.Rendezvous:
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


def fan_out(rounds: int, progress: Callable[[str], None]) -> Findings:
    workload, seconds, sent = Workload(), {}, {}
    for replicas in (1, 8):
        progress(f"Replicas: {replicas}")
        with _site(2, replicas) as site:
            ranks = Ranks(
                site.trainers.make(ShardedTrainer, workload),
                site.engines.make(ShardedEngine, workload, 1),
            )
            seconds[replicas], sent[replicas] = site.measure(ranks, rounds)
    figures = [
        Figure("8 replicas at 1 Gbit/s", seconds[8] / seconds[1], "x the time for 1", 1.5),
        Figure("8 replicas, the trainer sends", sent[8] / workload.nbytes, "copies", 1.25),
    ]
    return Findings(
        figures, {"model_bytes": workload.nbytes, "seconds": seconds, "sent_bytes": sent}
    )


def delta_random(rounds: int, progress: Callable[[str], None]) -> Findings:
    workload = Workload()
    with _site(2, 1) as site:
        trainers = site.trainers.make(ShardedTrainer, workload, 0.005)
        ranks = Ranks(trainers, site.engines.make(ShardedEngine, workload, 1))
        return _delta("0.5% changed at random", site, ranks, workload.nbytes, rounds, progress)


def delta_adamw(rounds: int, progress: Callable[[str], None]) -> Findings:
    folder = training.download()
    with _site(1, 1) as site:
        trainer = site.trainers.make(training.AdamW, folder)
        engine = site.engines.make(training.Whole, folder, torch.bfloat16)
        [boxes] = engine.call(methodcaller("boxes"))
        nbytes = 2 * sum(box.volume for box in boxes.values())
        outcome = _delta("AdamW at 1e-6", site, Ranks(trainer, engine), nbytes, rounds, progress)
        [changed] = trainer.call(attrgetter("changed"))
    share = Figure("AdamW at 1e-6, a step changes", 100 * median(changed), "% of the elements")
    return Findings([*outcome.figures, share], outcome.measured)


def _delta(
    name: str, site: Site, ranks: Ranks, nbytes: int, rounds: int, progress: Callable[[str], None]
) -> Findings:
    progress(f"Whole versions, {name}")
    whole, _ = site.measure(ranks, 1, delta=False)
    progress(f"Deltas, {name}")
    seconds, sent = site.measure(ranks, rounds)
    figures = [
        Figure(f"delta, {name}", 100 * sent / nbytes, "% of the bytes", 3),
        Figure(f"delta, {name}", whole / seconds, "x as fast as a full refit", at_least=10),
    ]
    measured = {"model_bytes": nbytes, "sent_bytes": sent, "seconds": seconds, "full": whole}
    return Findings(figures, measured)
