"""What publishing adds to a whole training step, with `optimizer=` and without."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from statistics import median

import torch

from benchmarks.figures import Figure, Findings
from kuberefit import Publisher, Rendezvous
from kuberefit.cli.bench.ranks import ShardedTrainer
from kuberefit.cli.bench.workload import Workload

TOKENS, WARM_UPS = 4, 12
NONE, PLAIN, BESIDE = "no publish", "publish", "publish with optimizer="


class _Training:
    """One rank with all the weights. Each matrix has a real forward and backward pass."""

    def __init__(self, workload: Workload) -> None:
        self._rank = ShardedTrainer(0, 1, replace(workload, changed_percent=0.5))
        self.weights = {n: torch.nn.Parameter(t) for n, (_, t) in self._rank.held.items()}
        self.optimizer = torch.optim.SGD(self.weights.values(), lr=0)
        self.optimizer.register_step_post_hook(lambda *_: self._rank.step())

    def step(self) -> None:
        for weight in self.weights.values():
            (torch.ones(TOKENS, weight.shape[-1], dtype=weight.dtype) @ weight.t()).sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)


def whole_step(workload: Workload, rounds: int, progress: Callable[[str], None]) -> Findings:
    """Time a publish and the step that follows it. A pass beside that step ends within it."""
    training, versions = _Training(workload), count(1)
    samples: dict[str, list[float]] = {name: [] for name in (NONE, PLAIN, BESIDE)}
    with ExitStack() as stack:
        publish: dict[str, Callable[[int], object]] = {NONE: bool}
        for name, optimizer in ((PLAIN, None), (BESIDE, training.optimizer)):
            address = stack.enter_context(Rendezvous()).address
            publisher = Publisher(training.weights, rendezvous=address, optimizer=optimizer)
            publish[name] = stack.enter_context(publisher).publish
        for _ in range(WARM_UPS):
            training.optimizer.step()
            for call in publish.values():
                call(next(versions))
        for number in range(rounds):
            progress(f"Round {number + 1} of {rounds}")
            for name, call in publish.items():
                # So that the timed version, and the one before it, have one step's changes.
                for _ in range(2):
                    call(next(versions))
                    training.optimizer.step()
                began = time.perf_counter()
                call(next(versions))
                training.step()
                samples[name].append(time.perf_counter() - began)
    bare = median(samples[NONE])
    figures = [
        Figure(f"a training step and its {name}", median(samples[name]) / bare, "x the step alone")
        for name in (PLAIN, BESIDE)
    ]
    return Findings(figures, samples)
