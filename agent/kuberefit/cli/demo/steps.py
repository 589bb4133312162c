"""Runs the demo from start to end."""

import contextlib
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

import kuberefit
from kuberefit import kernels
from kuberefit.cli.demo.processes import Processes
from kuberefit.tiles.cores import usable_cores

QUESTION = "What is kuberefit?"
ANSWER = "It moves new weights from a trainer into running engines."
TRAINER = "kuberefit.cli.demo.workers:DemoTrainer"
ENGINE = "kuberefit.cli.demo.workers:DemoEngine"
TRAINERS = ["trainer-0", "trainer-1"]
ENGINES = ["engine-0", "engine-1"]
# Both trainer ranks share a pod, and so a sidecar.
PODS = {**dict.fromkeys(TRAINERS, "trainer"), **{name: name for name in ENGINES}}
# For each version, its steps and their learning rate. The first three teach the answer and change
# most weights. The last ones are as small as RL's, which change few.
TRAINING = [(2, 2e-4)] * 3 + [(1, 1e-6)] * 2
# The trainer's snapshots and the engines' staging, in copies of the model.
SHARED_COPIES = 8

_console = Console(markup=False, highlight=False, emoji=False)


def run(model: str) -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with contextlib.ExitStack() as stack:
        processes = _start(model, stack)
        _say(f"Asking the engines: {QUESTION}")
        _ask(processes, "random weights")
        table = Table("Version", "Replica", "Transport", "Install", box=None, pad_edge=False)
        for heading in ("Moved", "Publish", "Refit", "Pause"):
            table.add_column(heading, justify="right")
        for version in range(1, len(TRAINING) + 1):
            _refit(processes, version, table)
    _console.print("", table, "", sep="\n")
    _say(f"The passes over the weights ran in {kernels.describe()}.")
    _say("Publish is how long the trainer stood still, and Pause how long the engine did.")
    _say(f"Both engines matched the trainer, bit for bit, at all {len(TRAINING)} versions.")


def _start(model: str, stack: contextlib.ExitStack) -> Processes:
    folders = stack.enter_context(contextlib.ExitStack())
    scratch = Path(folders.enter_context(tempfile.TemporaryDirectory(prefix="kuberefit-")))
    rendezvous = stack.enter_context(kuberefit.Rendezvous())
    processes = stack.enter_context(contextlib.closing(Processes(scratch)))
    env = {
        "GLOO_SOCKET_IFNAME": "lo",
        # Otherwise each step unmaps its large tensors, and spends half its time on page faults.
        "GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4294967295",
        "UCX_NET_DEVICES": "lo",
        "OMP_NUM_THREADS": str(max(usable_cores() // 2, 1)),
    }
    with _step(f"Loading {model} into 2 FSDP2 ranks, and 2 engines with random weights"):
        for rank, name in enumerate(TRAINERS):
            ranked = {"RANK": str(rank), "WORLD_SIZE": str(len(TRAINERS))}
            processes.start_worker(name, TRAINER, env | ranked)
        for name in ENGINES:
            processes.start_worker(name, ENGINE, env)
        nbytes = processes.call(TRAINERS, "load", model, str(scratch / "store"))[0]
        processes.call(ENGINES, "load", model)

    with _step("Starting a sidecar agent for the trainer and for each engine"):
        # A container's /dev/shm is often tiny. Mapped files on disk are slower, but work.
        roomy = shutil.disk_usage("/dev/shm").free > SHARED_COPIES * nbytes
        volume = tempfile.TemporaryDirectory(prefix="kuberefit-", dir="/dev/shm" if roomy else None)
        shared = Path(folders.enter_context(volume))
        sockets = {pod: shared / pod / "agent.sock" for pod in PODS.values()}
        for pod, socket in sockets.items():
            socket.parent.mkdir()
            agent = ["agent", "--socket", str(socket), "--pod", pod]
            address = {"KUBEREFIT_RENDEZVOUS": rendezvous.address}
            processes.start(f"{pod}-sidecar", agent, env | address)
        processes.wait(lambda: all(map(Path.exists, sockets.values())), "the sidecars")
        for name, pod in PODS.items():
            processes.call([name], "connect", f"unix://{sockets[pod]}")
    return processes


def _refit(processes: Processes, version: int, table: Table) -> None:
    steps, rate = TRAINING[version - 1]
    with _console.status("Training"):
        loss = processes.call(TRAINERS, "train", steps, rate)[0]
    with _console.status(f"Refitting to version {version}"):
        stall = max(processes.call(TRAINERS, "publish", version))
        reports = processes.call(ENGINES, "update", version)
    with _console.status("Comparing the weights"):
        expected = processes.call(TRAINERS, "digests", processes.call(ENGINES, "dtypes")[0])[0]
        for name, held in zip(ENGINES, processes.call(ENGINES, "digests"), strict=True):
            if wrong := {tensor for tensor, _ in expected.items() ^ held.items()}:
                raise kuberefit.RefitError(
                    f"At version {version}, {name} differs from the trainer in {len(wrong)} of "
                    f"{len(expected)} tensors, such as {min(wrong)}."
                )
    _say(
        f"Trained at a learning rate of {rate:.0e} to a loss of {loss:.2f}; "
        f"all {len(expected)} tensors arrived intact"
    )
    for name, report in zip(ENGINES, reports, strict=True):
        times = (f"{n * 1000:,.0f} ms" for n in (stall, report.seconds, report.pause_seconds))
        moved = decimal(report.wire_bytes)
        table.add_row(str(version), name, report.transport, report.install_path, moved, *times)
    _ask(processes, f"version {version}")


def _ask(processes: Processes, weights: str) -> None:
    with _console.status("Generating"):
        answers = processes.call(ENGINES, "generate")
    for name, answer in zip(ENGINES, answers, strict=True):
        _say(f"  {name}, {weights}: {answer!a}")


def _step(text: str) -> contextlib.AbstractContextManager[Any]:
    _say(text)
    return _console.status("Working")


def _say(text: str) -> None:
    _console.print(text, soft_wrap=True)
