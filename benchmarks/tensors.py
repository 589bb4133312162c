"""What each tensor and each cut costs, where the bytes are too few to matter. One process."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median

import torch

from benchmarks.figures import Figure, Findings
from kuberefit import Client, Publisher, Receiver, Rendezvous, Shard

TENSORS = 50_000
CUTS = 1_500
IDLE_CALLS = 1_000
CHANGED_SHARE = 0.005


def _seconds(call: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    began = clock()
    call()
    return clock() - began


def _model(tensors: int) -> torch.nn.Module:
    layers = torch.nn.ModuleList(torch.nn.Linear(32, 16, bias=False) for _ in range(tensors))
    return layers.requires_grad_(False)


@contextmanager
def _connected(source: object, engine: torch.nn.Module, **how: object) -> Iterator[tuple]:
    with (
        Rendezvous() as rendezvous,
        Publisher(source, rendezvous=rendezvous.address) as publisher,
        Receiver(engine, rendezvous=rendezvous.address, **how) as receiver,
        Client(rendezvous.address) as client,
    ):
        yield publisher, receiver, client


def _first_refit(source: object, engine: torch.nn.Module, **how: object) -> float:
    """The CPU time of all threads."""
    with _connected(source, engine, **how) as (publisher, receiver, _):
        return _seconds(lambda: (publisher.publish(1), receiver.update(1)), time.process_time)


def _many_tensors(tensors: int) -> float:
    trainer, engine = _model(tensors), _model(tensors)
    seconds = _first_refit(trainer, engine)
    assert all(map(torch.equal, trainer.parameters(), engine.parameters()))
    return seconds


def _cut_by_trainer(cuts: int) -> float:
    engine, whole = torch.nn.Linear(4 * cuts, 256, bias=False), torch.randn(256, 4 * cuts)
    shards = [Shard(part, (0, 4 * n), whole.shape) for n, part in enumerate(whole.split(4, 1))]
    seconds = _first_refit({"weight": shards}, engine)
    assert torch.equal(engine.weight, whole)
    return seconds


def _cut_by_loader(cuts: int) -> float:
    engine, whole = torch.nn.Linear(4 * cuts, 256, bias=False), torch.randn(256, 4 * cuts)

    def load_reversed(weights: Iterator[tuple[str, torch.Tensor]]) -> None:
        for _, weight in weights:
            for to, part in zip(
                engine.weight.data.split(4, 1)[::-1], weight.split(4, 1), strict=True
            ):
                to.copy_(part)

    seconds = _first_refit({"weight": whole}, engine, load=load_reversed)
    assert torch.equal(engine.weight, torch.cat(whole.split(4, 1)[::-1], 1))
    return seconds


def ten_times(_: int, progress: Callable[[str], None]) -> Findings:
    _cut_by_loader(4)  # The first capture imports much of torch.
    figures, measured = [], {}
    for name, cost, count in (
        ("tensors", _many_tensors, TENSORS),
        ("column cuts of a trainer", _cut_by_trainer, CUTS),
        ("column cuts of a loader", _cut_by_loader, CUTS),
    ):
        progress(name)
        small, large = measured[name] = cost(count // 10), cost(count)
        figures.append(
            Figure(f"a first refit's CPU for ten times the {name}", large / small, "x", 13)
        )
    return Findings(figures, measured)


def small(rounds: int, progress: Callable[[str], None]) -> Findings:
    """update() is timed once the version is staged, so it is the engine's pause."""
    trainer, engine = _model(TENSORS), _model(TENSORS)
    weights, copies = list(trainer.parameters()), list(_model(TENSORS).parameters())
    seconds: dict[str, list[float]] = {"copy": [], "publish": [], "update": []}
    with _connected(trainer, engine) as (publisher, receiver, client):
        for version in range(rounds + 3):
            progress(f"Version {version}")
            changed = torch.rand(TENSORS, *weights[0].shape) < CHANGED_SHARE
            torch._foreach_add_(weights, changed.float().unbind())
            seconds["copy"].append(_seconds(lambda: list(map(torch.Tensor.copy_, copies, weights))))
            seconds["publish"].append(_seconds(partial(publisher.publish, version)))
            client.wait(version, state="staged")
            seconds["update"].append(_seconds(partial(receiver.update, version)))
        assert all(map(torch.equal, weights, engine.parameters()))
        idle = median(_seconds(receiver.update) for _ in range(IDLE_CALLS))
    copy, publish, update = (median(each[-rounds:]) for each in seconds.values())
    figures = [
        Figure(f"{TENSORS:,} small tensors, a warm publish", publish / copy, "x a plain copy", 3),
        Figure(f"{TENSORS:,} small tensors, a warm update", update / copy, "x a plain copy", 3),
        Figure(f"{TENSORS:,} small tensors, update() with nothing new", idle * 1e3, "ms", 1),
    ]
    return Findings(figures, seconds)
