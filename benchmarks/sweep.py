"""Refits as the changed share grows, to show where patches pay and that they never cost much."""

from collections.abc import Callable
from dataclasses import asdict, replace

from benchmarks import peer
from benchmarks.figures import Figure, Findings
from kuberefit.cli.bench.refit import Refit
from kuberefit.cli.bench.rounds import local_ranks, take_turns
from kuberefit.cli.bench.workload import Workload

PERCENTS = (0.1, 0.5, 1, 3, 6, 10, 15, 30, 100)
DEFAULTS, WHOLE = Refit("kuberefit"), Refit("kuberefit, delta=False", delta=False)


def shares(workload: Workload, rounds: int, progress: Callable[[str], None]) -> Findings:
    """Each share has new processes, so that none inherits the buffers of another."""
    peer.install()
    points, ratios = [], {}
    for percent in PERCENTS:
        progress(f"{percent:g}% changed")
        with local_ranks(replace(workload, changed_percent=percent)) as ranks:
            results = take_turns([DEFAULTS, WHOLE, *peer.SETTINGS], ranks, rounds, progress)
        ours = {method.name: results[method.name] for method in (DEFAULTS, WHOLE)}
        samples = {**ours, "modelexpress": peer.faster(results)}
        methods = {name: asdict(sample) for name, sample in samples.items()}
        points.append({"changed_percent": percent, "methods": methods})
        ratios[percent] = results[DEFAULTS.name].seconds / results[WHOLE.name].seconds
    worst = max(ratios, key=ratios.__getitem__)
    measure = f"the defaults at their worst share, {worst:g}% changed"
    figure = Figure(measure, ratios[worst], "x delta=False", 1.1)
    return Findings([figure], {"model_bytes": workload.nbytes, "points": points})
