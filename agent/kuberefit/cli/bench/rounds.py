"""Runs methods on the same ranks, in turns, so that a noisy moment hits them all alike."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from operator import attrgetter, methodcaller
from statistics import median, median_low
from typing import Any

from kuberefit.cli.bench.pool import Objects, Pool, Prepare, gather
from kuberefit.cli.bench.ranks import ShardedEngine, ShardedTrainer
from kuberefit.cli.bench.workload import Workload
from kuberefit.errors import RefitError

# Lets every rank get its order before the clock starts.
_LEAD_SECONDS = 0.03
# Lets the last method's background work end before the next one is timed.
_REST_SECONDS = 0.1


@dataclass(frozen=True)
class Sample:
    """One refit, in seconds from the moment at which the trainer's new weights exist."""

    seconds: float = 0.0
    # How long the trainer could not train, and the engine could not serve.
    trainer_wait: float = 0.0
    pause: float = 0.0
    wire_bytes: int = 0
    transport: str = ""
    stages: dict[str, float] = field(default_factory=dict)


class Side:
    """A method's part in one rank."""

    def __init__(self, rank: Any) -> None:
        """Set up on a rank of the trainer or of the engine."""

    def contact(self) -> Any:
        """Return what the ranks of the other side need to know of this one."""

    def connect(self, contacts: list[Any]) -> None:
        """Connect to the other side's ranks, given their contacts. Both sides do this at once."""

    def refit(self, version: int, start: float) -> Sample:
        """Move one version, from `start`: a moment on the monotonic clock, which all share."""
        return Sample()

    def close(self) -> None:
        """Release what it holds."""


@dataclass(frozen=True)
class Sides:
    """How to make each side: a subclass of Side, and its arguments after the rank."""

    trainer: tuple[Any, ...]
    engine: tuple[Any, ...]


@dataclass(frozen=True)
class Method:
    """A way to move weights: its name, and the code for each side."""

    name: str
    sides: tuple[type[Side], type[Side]] = (Side, Side)
    # A floor moves as many bytes as a refit, but does not put them in their places.
    floor: bool = False
    # It counts on finding the engine's model as it left it, so it cannot share one.
    own_model: bool = False

    def warm_ups(self, sparse: bool) -> int:
        """Count the refits that it takes to reach its steady speed."""
        return 1

    @contextmanager
    def open(self) -> Iterator[Sides]:
        """Open whatever the two sides share, such as a folder or a rendezvous."""
        yield Sides((self.sides[0],), (self.sides[1],))


def sleep_until(moment: float) -> None:
    time.sleep(max(moment - time.monotonic(), 0))


def since(moment: float) -> float:
    return time.monotonic() - moment


@dataclass(frozen=True)
class Ranks:
    """An object in each of the trainer's processes, and one in each of the engines'."""

    trainers: Objects
    engines: Objects

    def everywhere(self, function: Callable[[Any], object]) -> list[list[Any]]:
        return gather(self.trainers.start(function), self.engines.start(function))

    def step(self) -> None:
        self.trainers.call(methodcaller("step"))

    def with_new_models(self) -> Ranks:
        """Return the same trainer, with engines in the same processes that have loaded nothing."""
        engines = self.engines.start_making(methodcaller("with_new_model"))
        gather(engines.pool)
        return Ranks(self.trainers, engines)

    def exchange(self, ask: str, tell: str) -> list[list[Any]]:
        """Call `tell` on each side with what `ask` gives on the other."""
        of_trainers, of_engines = self.everywhere(methodcaller(ask))
        return gather(
            self.trainers.start(methodcaller(tell, of_engines)),
            self.engines.start(methodcaller(tell, of_trainers)),
        )


@contextmanager
def local_ranks(workload: Workload, prepare: Prepare | None = None) -> Iterator[Ranks]:
    """Start two trainer ranks that shard by rows, and one engine of two tensor-parallel ranks."""
    with Pool([prepare] * 2) as trainers, Pool([prepare] * 2) as engines:
        yield Ranks(
            trainers.make(ShardedTrainer, workload), engines.make(ShardedEngine, workload, 2)
        )


class Runner:
    """Runs the refits of one method that has been set up on the ranks."""

    def __init__(self, method: Method, ranks: Ranks, sides: Ranks) -> None:
        self._method, self._ranks, self._sides = method, ranks, sides
        self._versions = itertools.count(1)

    def refit(self) -> Sample:
        """Move the trainer's weights as they are now."""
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

    def wipe(self) -> None:
        """Empty a shared model, so that the next refit cannot pass by what another method left."""
        if not (self._method.floor or self._method.own_model):
            self._ranks.engines.call(methodcaller("wipe"))

    def check(self) -> None:
        if self._method.floor:
            return
        sent, held = self._ranks.exchange("boxes", "digests")
        if [list(column) for column in zip(*sent, strict=True)] != held:
            raise RefitError(f"After {self._method.name}, the engine's weights are wrong.")


@contextmanager
def _running(method: Method, ranks: Ranks) -> Iterator[Runner]:
    with method.open() as made:
        sides = Ranks(
            ranks.trainers.start_making(*made.trainer), ranks.engines.start_making(*made.engine)
        )
        try:
            gather(ranks.trainers.pool, ranks.engines.pool)
            sides.exchange("contact", "connect")
            yield Runner(method, ranks, sides)
            sides.everywhere(methodcaller("close"))
        except BaseException:
            # First, or their complaints about a lost rendezvous would bury the cause.
            ranks.trainers.pool.kill()
            ranks.engines.pool.kill()
            raise


@contextmanager
def warmed(
    methods: Sequence[Method], ranks: Ranks, progress: Callable[[str], None]
) -> Iterator[dict[str, Runner]]:
    """Warm the methods up to their steady speed, and give their runners by name.

    From here on, take one step and then refit once with each, so that every method sees the changes
    of exactly one step between its versions. That is also why a short warm-up starts late.
    """
    sparse = ranks.trainers.call(attrgetter("sparse"))[0]
    with ExitStack() as stack:
        runners = {}
        for method in methods:
            progress(f"Starting: {method.name}")
            its_ranks = ranks.with_new_models() if method.own_model and len(methods) > 1 else ranks
            runners[method.name] = stack.enter_context(_running(method, its_ranks))
        progress("Warming up")
        for left in range(max(method.warm_ups(sparse) for method in methods), 0, -1):
            ranks.step()
            for method in methods:
                if left <= method.warm_ups(sparse):
                    runners[method.name].refit()
        yield runners


def take_turns(
    methods: Sequence[Method], ranks: Ranks, rounds: int, progress: Callable[[str], None]
) -> dict[str, Sample]:
    """Time the methods in turns, check the engine's weights, and return each one's medians."""
    samples: dict[str, list[Sample]] = {method.name: [] for method in methods}
    with warmed(methods, ranks, progress) as runners:
        for number in range(1, rounds + 1):
            progress(f"Round {number} of {rounds}")
            ranks.step()
            for name, runner in runners.items():
                if number == rounds:
                    runner.wipe()
                time.sleep(_REST_SECONDS)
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
