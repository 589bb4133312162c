"""The benchmark's method for kuberefit itself, which uses only the public classes."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

import kuberefit
from kuberefit.cli.bench.pool import TIMEOUT_SECONDS
from kuberefit.cli.bench.ranks import ShardedEngine, ShardedTrainer
from kuberefit.cli.bench.rounds import Method, Sample, Side, Sides, since, sleep_until
from kuberefit.errors import RefitError


@dataclass(frozen=True)
class Refit(Method):
    """Refits through kuberefit. In direct mode the trainer takes no snapshot either."""

    mode: str = "staged"
    # Where a trainer that takes snapshots keeps the last one as well.
    on_device: bool = False
    # Whether the pass runs beside the trainer, as `optimizer=` has it.
    beside: bool = False
    transport: str = "auto"
    delta: bool | None = None
    # A sidecar for the trainer and one for the engine, in place of an agent in each rank.
    sidecars: bool = False
    # Empty to start one in this process.
    rendezvous: str = ""
    own_model: bool = True

    def warm_ups(self, sparse: bool) -> int:
        # Tiles follow the readers' edges from the second version on, and each slot is written
        # once. So is each of the buffers for the patches of the last nine versions.
        return 12 if sparse and self.delta is not False else 4

    @contextmanager
    def open(self) -> Iterator[Sides]:
        with ExitStack() as stack:
            address = self.rendezvous or stack.enter_context(kuberefit.Rendezvous()).address
            sender, receiver = (
                stack.enter_context(sidecar(address, pod)) if self.sidecars else address
                for pod in ("trainer", "engine")
            )
            yield Sides((Publishing, self, sender), (Receiving, self, receiver))


@contextmanager
def sidecar(rendezvous: str, pod: str, *options: str, prefix: Sequence[str] = ()) -> Iterator[str]:
    """Run `kuberefit agent`, under the command `prefix`, and give its address."""
    with tempfile.TemporaryDirectory(prefix="kuberefit-bench-", dir="/dev/shm") as folder:
        socket = Path(folder) / "agent.sock"
        command = [*prefix, sys.executable, "-m", "kuberefit", "agent", *options]
        command += [f"--socket={socket}", f"--pod={pod}"]
        environment = {**os.environ, "KUBEREFIT_RENDEZVOUS": rendezvous}
        with (
            tempfile.TemporaryFile("w+") as log,
            subprocess.Popen(command, env=environment, stdout=log, stderr=log) as agent,
        ):
            try:
                deadline = time.monotonic() + TIMEOUT_SECONDS
                while not socket.exists():
                    if agent.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        raise RefitError(f"The {pod}'s sidecar did not start: {log.read()}")
                    time.sleep(0.05)
                yield f"unix://{socket}"
            finally:
                agent.terminate()


class Publishing(Side):
    """A trainer rank with a Publisher."""

    def __init__(self, trainer: ShardedTrainer, method: Refit, rendezvous: str) -> None:
        self._snapshot = method.mode != "direct"
        parameters = [tensor for _, tensor in trainer.held.values()]
        self._publisher = kuberefit.Publisher(
            trainer.weights(),
            rendezvous=rendezvous,
            rank=trainer.rank,
            world_size=trainer.size,
            run="bench",
            dtype=torch.bfloat16,
            optimizer=torch.optim.SGD(parameters) if method.beside else None,
            snapshot="device" if method.on_device else self._snapshot,
            delta=method.delta,
            transport=method.transport,
        )

    def refit(self, version: int, start: float) -> Sample:
        sleep_until(start)
        self._publisher.publish(version)
        if not self._snapshot:
            self._publisher.wait(version, TIMEOUT_SECONDS)
        return Sample(trainer_wait=since(start))

    def close(self) -> None:
        self._publisher.close()


class Receiving(Side):
    """An engine rank with a Receiver."""

    def __init__(self, engine: ShardedEngine, method: Refit, rendezvous: str) -> None:
        # Each rank of a sidecar reports all that the sidecar has pulled.
        self._sharing = engine.size if method.sidecars else 1
        self._receiver = kuberefit.Receiver(
            engine.model,
            rendezvous=rendezvous,
            mode=method.mode,
            group=f"replica-{engine.replica}",
            rank=engine.rank,
            world_size=engine.size,
            transport=method.transport,
        )

    def refit(self, version: int, start: float) -> Sample:
        report = self._receiver.update(version, TIMEOUT_SECONDS)
        seconds = since(start)
        assert report
        nbytes, stages = report.wire_bytes // self._sharing, dict(report.stages)
        return Sample(seconds, 0, report.pause_seconds, nbytes, report.transport, stages)

    def close(self) -> None:
        self._receiver.close()
