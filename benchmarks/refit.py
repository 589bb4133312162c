"""Refits on one host: beside the peer and the baselines, and at ten times the size."""

from collections.abc import Callable
from dataclasses import asdict

from benchmarks import peer
from benchmarks.figures import Figure, Findings
from kuberefit.tools.bench import baselines, suite
from kuberefit.tools.bench.refit import Refit
from kuberefit.tools.bench.rounds import local_ranks, take_turns
from kuberefit.tools.bench.workload import Workload


def against_peers(rounds: int, progress: Callable[[str], None]) -> Findings:
    peer.install()
    over_sendrecv = Refit("kuberefit, staged, sendrecv", transport="sendrecv")
    bare_sendrecv = baselines.bare("sendrecv", "bare sendrecv")
    methods = [*suite.methods("auto"), over_sendrecv, bare_sendrecv, *peer.SETTINGS]
    with local_ranks(Workload()) as ranks:
        results = take_turns(methods, ranks, rounds, progress)

    theirs = min(results[setting.name].seconds for setting in peer.SETTINGS)
    direct, floor = results["kuberefit, direct"].seconds, results["bare transport"].seconds
    figures = [
        Figure("direct, publish to installed", direct / theirs, "x modelexpress", 0.9),
        Figure("direct, publish to installed", direct / floor, "x the bare transport", 3),
    ]
    engine_copy = results[baselines.ENGINE_COPY.name].seconds
    trainer_copy = results[baselines.TRAINER_COPY.name].seconds
    for name in ("staged", "sidecars"):
        ours = results[f"kuberefit, {name}"]
        pause, wait = f"{name}, the engine's pause", f"{name}, the trainer's wait"
        figures += [
            Figure(pause, ours.pause / theirs, "x modelexpress", 0.35),
            Figure(pause, ours.pause / engine_copy, "x a plain copy", 1.3),
            Figure(f"{name}, publish to installed", ours.seconds / theirs, "x modelexpress", 1.5),
            Figure(wait, ours.trainer_wait / trainer_copy, "x a plain copy", 1.5),
        ]
    gloo, rate = results[baselines.BARE_GLOO.name].seconds, "x bare gloo's rate"
    pull, alone = results[over_sendrecv.name].stages["pull"], results[bare_sendrecv.name].seconds
    figures += [
        Figure("sendrecv, the verified pull", gloo / pull, rate, at_least=0.8),
        Figure("sendrecv, the transport alone", gloo / alone, rate),
    ]
    return Findings(figures, {name: asdict(sample) for name, sample in results.items()})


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
