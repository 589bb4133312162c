"""The trainers, a first replica and one that follows it, each in a process of its own."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from statistics import median
from typing import Any

from benchmarks.bookkeeping.pods import Model, Pull, Replica, Trainers, leave_out_the_bytes
from benchmarks.figures import Figure, Findings

MODELS = {
    "Llama-70B": Model(223_000, 141 * 10**9),
    "DeepSeek-V3": Model(1_800_000, 671 * 10**9),
}
WARM_UPS = 2
_pod: Any = None


def _become(kind: Callable[..., object], *arguments: object) -> None:
    global _pod
    leave_out_the_bytes()
    _pod = kind(*arguments)


def _call(method: str, *arguments: object) -> Any:
    return getattr(_pod, method)(*arguments)


def pulls(model: Model, rounds: int) -> tuple[list[Pull], list[Pull]]:
    """Those of the first replica and of its follower, which start together."""
    with ExitStack() as stack:

        def start(*pod: Any) -> Callable[..., Future[Any]]:
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _become, pod)
            stack.enter_context(pool)
            return lambda *call: pool.submit(_call, *call)

        trainers = start(Trainers, model)
        holdings = trainers("holdings").result()
        first = start(Replica, "first", model, holdings, b"")
        follower = start(Replica, "follower", model, holdings, first("holding").result())
        follower("holding").result()
        pairs = []
        for version in range(WARM_UPS + rounds):
            listing = trainers("publish", version).result()
            started = [replica("pull", version, listing) for replica in (first, follower)]
            pairs.append([each.result() for each in started])
    return [pair[0] for pair in pairs[WARM_UPS:]], [pair[1] for pair in pairs[WARM_UPS:]]


def ceiling(rounds: int, progress: Callable[[str], None]) -> Findings:
    figures, measured = [], {}
    for name, model in MODELS.items():
        progress(name)
        for who, done in zip(("first replica", "follower"), pulls(model, rounds), strict=True):
            by_cpu = median(each.nbytes / each.cpu_seconds for each in done) / 1e9
            by_clock = median(each.nbytes / each.seconds for each in done) / 1e9
            figures += [
                Figure(f"{name}, {who}: by its CPU time", by_cpu, "GB/s", at_least=400),
                Figure(f"{name}, {who}: by the clock", by_clock, "GB/s"),
            ]
            measured[f"{name}, {who}"] = [each._asdict() for each in done]
    return Findings(figures, measured)
