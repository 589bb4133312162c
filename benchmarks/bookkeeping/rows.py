"""The trainers, a first replica and one that follows it, each in a process of its own."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from statistics import median
from typing import Any

from benchmarks.bookkeeping.pods import Pull, Replica, Tiling, Trainers, leave_out_the_bytes
from benchmarks.figures import Figure, Findings

MODELS = {
    "Llama-70B": Tiling(223_000, 141 * 10**9),
    "DeepSeek-V3": Tiling(1_800_000, 671 * 10**9),
}
WARM_UPS = 2
_pod: Any = None


def _become(kind: Callable[..., object], *arguments: object) -> None:
    global _pod
    leave_out_the_bytes()
    _pod = kind(*arguments)


def _call(method: str, *arguments: object) -> Any:
    return getattr(_pod, method)(*arguments)


def pulls(tiling: Tiling, rounds: int) -> tuple[list[Pull], list[Pull]]:
    """Those of the first replica and of its follower, which start together."""
    with ExitStack() as stack:

        def start(*pod: Any) -> Callable[..., Future[Any]]:
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _become, pod)
            stack.enter_context(pool)
            return lambda *call: pool.submit(_call, *call)

        trainers = start(Trainers, tiling)
        holdings = trainers("holdings").result()
        first = start(Replica, "first", tiling, holdings, b"")
        follower = start(Replica, "follower", tiling, holdings, first("holding").result())
        follower("holding").result()
        pairs = []
        for version in range(WARM_UPS + rounds):
            trainers("publish", version).result()
            started = [replica("pull", version) for replica in (first, follower)]
            pairs.append([each.result() for each in started])
    return [pair[0] for pair in pairs[WARM_UPS:]], [pair[1] for pair in pairs[WARM_UPS:]]


def ceiling(rounds: int, progress: Callable[[str], None]) -> Findings:
    figures, measured = [], {}
    for model, tiling in MODELS.items():
        progress(model)
        for who, done in zip(("first replica", "follower"), pulls(tiling, rounds), strict=True):
            by_cpu = median(each.nbytes / each.cpu_seconds for each in done) / 1e9
            by_clock = median(each.nbytes / each.seconds for each in done) / 1e9
            figures += [
                Figure(f"{model}, {who}: by its CPU time", by_cpu, "GB/s", at_least=400),
                Figure(f"{model}, {who}: by the clock", by_clock, "GB/s"),
            ]
            measured[f"{model}, {who}"] = [each._asdict() for each in done]
    return Findings(figures, measured)
