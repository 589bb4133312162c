"""Runs methods on the same ranks, in turns, so that a noisy moment hits them all alike."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from operator import methodcaller
from statistics import median, median_low
from typing import Any

from kuberefit.errors import RefitError
from kuberefit.tools.bench.method import Method, Sample
from kuberefit.tools.bench.pool import Objects, Pool, gather
from kuberefit.tools.bench.ranks import ShardedEngine, ShardedTrainer
from kuberefit.tools.bench.workload import Workload

# Lets the last method's background work end and every rank get its order.
_LEAD_SECONDS = 0.03


@dataclass(frozen=True)
class Ranks:
    """An object in each of the trainer's processes, and one in each of the engines'."""

    trainers: Objects
    engines: Objects

    def everywhere(self, function: Callable[[Any], object]) -> list[list[Any]]:
        return gather(self.trainers.start(function), self.engines.start(function))

    def exchange(self, ask: str, tell: str) -> list[list[Any]]:
        """Call `tell` on each side with what `ask` gives on the other."""
        of_trainers, of_engines = self.everywhere(methodcaller(ask))
        return gather(
            self.trainers.start(methodcaller(tell, of_engines)),
            self.engines.start(methodcaller(tell, of_trainers)),
        )


@contextmanager
def local_ranks(workload: Workload) -> Iterator[Ranks]:
    """Two trainer ranks that shard by rows, and one engine of two tensor-parallel ranks."""
    with Pool([None] * 2) as trainers, Pool([None] * 2) as engines:
        yield Ranks(
            trainers.make(ShardedTrainer, workload), engines.make(ShardedEngine, workload, 2)
        )


class Runner:
    def __init__(self, method: Method, ranks: Ranks, sides: Ranks) -> None:
        self._method, self._ranks, self._sides = method, ranks, sides
        self._versions = itertools.count(1)

    def refit(self) -> Sample:
        """A training step, which is not timed, and then a refit."""
        self._ranks.trainers.call(methodcaller("step"))
        start = time.monotonic() + _LEAD_SECONDS
        trainers, engines = self._sides.everywhere(
            methodcaller("refit", next(self._versions), start)
        )
        samples: list[Sample] = [*trainers, *engines]
        slowest = max(samples, key=lambda sample: sample.seconds)
        return Sample(
            slowest.seconds,
            max(sample.trainer_wait for sample in samples),
            max(sample.pause for sample in samples),
            sum(sample.wire_bytes for sample in samples),
            slowest.transport,
            slowest.stages,
        )

    def warm_up(self) -> None:
        for _ in range(self._method.warm_up):
            self.refit()

    def check(self) -> None:
        if self._method.floor:
            return
        sent, held = self._ranks.exchange("boxes", "digests")
        if [list(column) for column in zip(*sent, strict=True)] != held:
            raise RefitError(f"After {self._method.name}, the engine's weights are wrong.")


@contextmanager
def running(method: Method, ranks: Ranks) -> Iterator[Runner]:
    with method.open() as made:
        sides = Ranks(
            ranks.trainers.start_making(*made.trainer), ranks.engines.start_making(*made.engine)
        )
        try:
            gather(ranks.trainers.pool, ranks.engines.pool)
            sides.exchange("card", "meet")
            yield Runner(method, ranks, sides)
            sides.everywhere(methodcaller("close"))
        except BaseException:
            # First, or their complaints about a lost rendezvous would bury the cause.
            ranks.trainers.pool.kill()
            ranks.engines.pool.kill()
            raise


def take_turns(
    methods: Sequence[Method], ranks: Ranks, rounds: int, progress: Callable[[str], None]
) -> dict[str, Sample]:
    """Each method's medians. The engine's weights are checked after its last refit."""
    samples: dict[str, list[Sample]] = {method.name: [] for method in methods}
    with ExitStack() as stack:
        runners = {}
        for method in methods:
            progress(f"Warming up: {method.name}")
            runners[method.name] = stack.enter_context(running(method, ranks))
            runners[method.name].warm_up()
        for number in range(1, rounds + 1):
            progress(f"Round {number} of {rounds}")
            for name, runner in runners.items():
                samples[name].append(runner.refit())
                if number == rounds:
                    runner.check()
    return {name: medians(each) for name, each in samples.items()}


def medians(samples: Sequence[Sample]) -> Sample:
    stages = dict.fromkeys(name for sample in samples for name in sample.stages)
    return Sample(
        median(sample.seconds for sample in samples),
        median(sample.trainer_wait for sample in samples),
        median(sample.pause for sample in samples),
        median_low(sample.wire_bytes for sample in samples),
        samples[-1].transport,
        {name: median(sample.stages.get(name, 0) for sample in samples) for name in stages},
    )
