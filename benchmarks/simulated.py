"""The time of a refit for 1,000 replicas against one, in the simulation of their links."""

from collections.abc import Callable

from benchmarks.figures import Figure, Findings
from tests.simulation.links import PULL_SECONDS, times


def thousand(_: int, progress: Callable[[str], None]) -> Findings:
    seconds = dict(zip(PULL_SECONDS, zip(times(1), times(1000), strict=True), strict=True))
    figures = [
        Figure(f"1,000 simulated replicas take {what}", many / one, "x the time of one")
        for what, (one, many) in seconds.items()
    ]
    return Findings(figures, seconds)
