"""The control plane's latency: from the last rank's publish to the agents starting their pulls.

A real API server, the chart's operator, a rendezvous and sidecars run as processes. The clock
starts as the last rank calls publish(), on weights so small that the copy takes no time. An
observer of the rendezvous reads it twice: when the last replica is told to pull, which needs every
agent to have seen status.targetRevision, and when the last one has staged the version.
"""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import torch

import kuberefit
from benchmarks.figures import Figure, Findings
from kuberefit.v1.fleet_pb2 import REPLICA_STATE_PULLING, REPLICA_STATE_STAGED, Fleet
from tests.operator.platform import installed
from tests.support.control_plane import ControlPlane

REPLICAS, VERSIONS, WARM_UP = 2, 30, 3
MOMENTS = {
    "pulls start": {REPLICA_STATE_PULLING, REPLICA_STATE_STAGED},
    "all staged": {REPLICA_STATE_STAGED},
}


def measure(replicas: int, versions: int, stack: ExitStack) -> Iterator[list[float]]:
    plane = stack.enter_context(
        ControlPlane(Path(stack.enter_context(tempfile.TemporaryDirectory())))
    )
    job = stack.enter_context(installed(plane)).create_job("default", "benchmark")
    trainer, *engines = job.add_pods(trainer={}, **{f"engine-{n}": {} for n in range(replicas)})
    rows = [torch.zeros(4, 8) for _ in range(2)]
    publishers = [
        kuberefit.Publisher(
            {"weight": kuberefit.Shard(rows[rank], (4 * rank, 0), (8, 8))},
            rendezvous=trainer.socket,
            rank=rank,
            world_size=2,
            run="benchmark",
        )
        for rank in range(2)
    ]
    receivers = [
        kuberefit.Receiver(torch.nn.Linear(8, 8, bias=False), rendezvous=pod.socket)
        for pod in engines
    ]
    for each in (*publishers, *receivers):
        stack.enter_context(each)
    connection = stack.enter_context(job.rendezvous())

    for version in range(1, WARM_UP + versions + 1):
        for tensor in rows:
            tensor.add_(1)
        publishers[0].publish(version)
        time.sleep(0.3)
        fleets = connection.watch(60)
        next(fleets)
        start = time.perf_counter()
        publishers[1].publish(version)
        fleet, seconds = Fleet(), []
        for states in MOMENTS.values():
            while count(fleet, version, states) < replicas:
                fleet = next(fleets)
            seconds.append(time.perf_counter() - start)
        fleets.close()
        for receiver in receivers:
            receiver.update(version)
        job.await_status(currentVersion=version)
        if version > WARM_UP:
            yield seconds


def count(fleet: Fleet, version: int, states: set[int]) -> int:
    return sum(each.target.version == version and each.state in states for each in fleet.replicas)


def latency(_: int, progress: Callable[[str], None]) -> Findings:
    with ExitStack() as stack:
        samples = list(measure(REPLICAS, VERSIONS, stack))
    seconds = dict(zip(MOMENTS, zip(*samples, strict=True), strict=True))
    figures = [
        Figure(f"From the last publish, {moment}", 1000 * statistics.median(each), "ms")
        for moment, each in seconds.items()
    ]
    return Findings(figures, seconds)
