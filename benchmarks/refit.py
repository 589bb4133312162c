"""Refits on one host: beside the peer and the baselines, and at ten times the size.

Each function is a run of its own with its own modelexpress, so no ratio spans two runs.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace

import torch

from benchmarks import peer
from benchmarks.figures import Figure, Findings
from kuberefit.cli.bench import baselines
from kuberefit.cli.bench.ranks import ShardedTrainer
from kuberefit.cli.bench.refit import Refit
from kuberefit.cli.bench.rounds import (
    Method,
    Sample,
    Side,
    local_ranks,
    since,
    sleep_until,
    take_turns,
)
from kuberefit.cli.bench.workload import Workload

DIRECT = Refit("kuberefit, direct", mode="direct")
STAGED = [Refit("kuberefit, staged"), Refit("kuberefit, sidecars", sidecars=True)]
BESIDE = [replace(each, name=f"{each.name}, optimizer=", beside=True) for each in STAGED]
COPIES = [baselines.TRAINER_COPY, baselines.ENGINE_COPY]


class _Reader(Side):
    """A trainer rank that reads its own bytes once, by the quickest sum that torch has."""

    def __init__(self, trainer: ShardedTrainer) -> None:
        self._words = [tensor.view(-1).view(torch.int64) for _, tensor in trainer.held.values()]

    def refit(self, version: int, start: float) -> Sample:
        sleep_until(start)
        for words in self._words:
            words.sum()
        return Sample(seconds=since(start))


BARE_READ = Method("bare read", (_Reader, Side), floor=True)


def sparse(workload: Workload, rounds: int, progress: Callable[[str], None]) -> Findings:
    workload = replace(workload, changed_percent=0.5)
    results = _beside_peer([*STAGED, *COPIES, BARE_READ], workload, rounds, progress)
    figures = _staged(workload, results, total=0.6, pause=0.18, pause_to_copy=0.7, wire_percent=1.1)
    # The weights and the snapshot are compared, and the live parameters digested.
    floor = 3 * results[BARE_READ.name].seconds
    figures += [
        Figure(
            f"{name}, publish to installed", results[name].seconds / floor, "x three reads", 1.35
        )
        for name in (method.name for method in STAGED)
    ]
    return _findings(figures, workload, results)


def beside(workload: Workload, rounds: int, progress: Callable[[str], None]) -> Findings:
    """A sparse step with `optimizer=`. The trainer is idle while the pass runs."""
    workload = replace(workload, changed_percent=0.5)
    results = _beside_peer([*BESIDE, baselines.TRAINER_COPY], workload, rounds, progress)
    copy, theirs = results[baselines.TRAINER_COPY.name].seconds, peer.faster(results).seconds
    figures = []
    for name in (method.name for method in BESIDE):
        wait, total = results[name].trainer_wait / copy, results[name].seconds / theirs
        figures += [
            Figure(f"{name}, the trainer's wait", wait, "x a plain copy", 0.1),
            Figure(f"{name}, publish to installed", total, "x modelexpress", 0.6),
        ]
    return _findings(figures, workload, results)


def medium(workload: Workload, rounds: int, progress: Callable[[str], None]) -> Findings:
    workload = replace(workload, changed_percent=3)
    results = _beside_peer([*STAGED, *COPIES], workload, rounds, progress)
    return _findings(_staged(workload, results, total=0.9), workload, results)


def dense(workload: Workload, rounds: int, progress: Callable[[str], None]) -> Findings:
    results = _beside_peer([DIRECT, *STAGED, *COPIES], workload, rounds, progress)
    direct = results[DIRECT.name].seconds / peer.faster(results).seconds
    figures = [
        *_staged(workload, results, total=1.2, pause=0.3),
        Figure("100% changed, direct, publish to installed", direct, "x modelexpress", 0.9),
    ]
    return _findings(figures, workload, results)


def peers(workload: Workload, rounds: int, progress: Callable[[str], None]) -> Findings:
    """The usual ways and the bare transports, and kuberefit over sendrecv."""
    ours = Refit("kuberefit, staged, sendrecv", transport="sendrecv")
    bare = baselines.bare("sendrecv", "bare sendrecv")
    floors = [baselines.bare("auto"), baselines.BARE_GLOO, bare]
    methods = [ours, *floors, baselines.BROADCAST, baselines.SAFETENSORS]
    results = _beside_peer(methods, workload, rounds, progress)
    gloo, rate = results[baselines.BARE_GLOO.name].seconds, "x bare gloo's rate"
    pull, alone = results[ours.name].stages["pull"], results[bare.name].seconds
    figures = [
        Figure("sendrecv, the verified pull", gloo / pull, rate, at_least=0.9),
        Figure("sendrecv, the transport alone", gloo / alone, rate),
    ]
    return _findings(figures, workload, results)


def _beside_peer(
    methods: Sequence[Method], workload: Workload, rounds: int, progress: Callable[[str], None]
) -> dict[str, Sample]:
    peer.install()
    with local_ranks(workload) as ranks:
        return take_turns([*methods, *peer.SETTINGS], ranks, rounds, progress)


def _staged(
    workload: Workload,
    results: Mapping[str, Sample],
    *,
    total: float,
    pause: float | None = None,
    pause_to_copy: float | None = None,
    wire_percent: float | None = None,
) -> list[Figure]:
    """Staged mode's figures, embedded and with sidecars. The keywords are their upper limits."""
    theirs = peer.faster(results).seconds
    trainer_copy, engine_copy = (results[copy.name].seconds for copy in COPIES)
    figures = []
    for method in STAGED:
        ours = results[method.name]
        name = f"{workload.changed_percent:g}% changed, {method.name.removeprefix('kuberefit, ')}"
        moved = 100 * ours.wire_bytes / workload.nbytes
        figures += [
            Figure(f"{name}, {measure}", value, unit, limit)
            for measure, value, unit, limit in [
                ("publish to installed", ours.seconds / theirs, "x modelexpress", total),
                ("the engine's pause", ours.pause / theirs, "x modelexpress", pause),
                ("the engine's pause", ours.pause / engine_copy, "x a plain copy", pause_to_copy),
                ("the trainer's wait", ours.trainer_wait / trainer_copy, "x a plain copy", None),
                ("bytes on the wire", moved, "% of the model", wire_percent),
            ]
        ]
    return figures


def _findings(figures: list[Figure], workload: Workload, results: Mapping[str, Sample]) -> Findings:
    measured = {
        "model_bytes": workload.nbytes,
        "changed_percent": workload.changed_percent,
        "methods": {name: asdict(sample) for name, sample in results.items()},
    }
    return Findings(figures, measured)


def ten_times(rounds: int, progress: Callable[[str], None]) -> Findings:
    """Ten times the layers and the vocabulary, so ten times the tensors as well as the bytes."""
    methods = [Refit("direct", mode="direct"), Refit("staged")]
    seconds = {}
    for times in (1, 10):
        with local_ranks(Workload(3 * times, 1024, 16_000 * times)) as ranks:
            results = take_turns(methods, ranks, rounds, progress)
        seconds[f"{times}x"] = {name: sample.seconds for name, sample in results.items()}
    figures = [
        Figure(f"{name}, 1,240 MB", seconds["10x"][name] / small, "x the time for 124 MB", 12)
        for name, small in seconds["1x"].items()
    ]
    return Findings(figures, seconds)
