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

import kuberefit
from kuberefit import kernels
from kuberefit.cli.demo.processes import Processes
from kuberefit.tiles.cores import usable_cores

QUESTION = "What is kuberefit?"
ANSWER = "It moves new weights from a trainer into running engines."
TRAINER = "kuberefit.cli.demo.workers:DemoTrainer"
ENGINE = "kuberefit.cli.demo.workers:DemoEngine"
TRAINERS = ["trainer-0", "trainer-1"]
# Each engine has the name of its format, and so has the weight set that it takes.
BF16, FP8 = "bf16", "fp8"
# For each version, its optimizer steps and their learning rate.
TRAINING = [(0, 0.0), *[(1, 3e-6)] * 5, (6, 2e-4)]
# The trainer's snapshots and the engines' staging, in copies of the model.
SHARED_COPIES = 8

_HEADINGS = "Version", "Engine", "Install", "Changed", "Moved", "Publish", "Pause", "Loss"
_ROW = "{:<8} {:<7} {:<7} {:>8} {:>9} {:>9} {:>9} {:>6}"
_console = Console(markup=False, highlight=False, emoji=False)


def run(model: str) -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with contextlib.ExitStack() as stack:
        processes, engines = _start(model, stack)
        _say(f"The model learns to answer {QUESTION!a} with {ANSWER!a}")
        _say("Version 1 is the model as it is. Versions 2 to 6 are steps as small as RL's.")
        _say("The last version takes large steps, which change nearly every weight.")
        _say("\n" + _ROW.format(*_HEADINGS))
        answers, transports = [], set()
        for version, (steps, rate) in enumerate(TRAINING, 1):
            with _console.status("Training"):
                processes.call(TRAINERS, "train", steps, rate)
            transports |= {_refit(processes, engine, version) for engine in engines}
            if version in (1, len(TRAINING)):
                with _console.status("Generating"):
                    said = zip(engines, processes.call(engines, "generate"), strict=True)
                answers += [f"  {name}, version {version}: {answer!a}" for name, answer in said]
    _say("\nPublish is how long the trainer stood still, and Pause how long the engine did.")
    _say("Loss is the engine's own, on the answer. The engines said:")
    _say("\n".join(answers))
    transport = " and ".join(transports)
    _say(f"The weights went by {transport}, and the passes ran in {kernels.describe()}.")
    _say(f"Each engine matched the trainer, bit for bit, at all {len(TRAINING)} versions.")


def _start(model: str, stack: contextlib.ExitStack) -> tuple[Processes, list[str]]:
    """Start all processes, and return them with the engines' names."""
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
    with _step(f"Loading {model} into 2 FSDP2 ranks, and starting engines with no weights"):
        for rank, name in enumerate(TRAINERS):
            ranked = {"RANK": str(rank), "WORLD_SIZE": str(len(TRAINERS))}
            processes.start_worker(name, TRAINER, env | ranked)
        for name in (BF16, FP8):
            processes.start_worker(name, ENGINE, env)
        nbytes, has_fp8 = processes.call(TRAINERS, "load", model, str(scratch / "store"))[0]
        engines = [BF16, FP8] if has_fp8 else [BF16]
        for name in engines:
            processes.call([name], "load", model, name)
    if not has_fp8:
        _say("It has no projections to serve in FP8, so there is only the bf16 engine.")

    with _step("Starting a sidecar agent for the trainer and for each engine"):
        # A container's /dev/shm is often tiny. Mapped files on disk are slower, but work.
        roomy = shutil.disk_usage("/dev/shm").free > SHARED_COPIES * nbytes
        volume = tempfile.TemporaryDirectory(prefix="kuberefit-", dir="/dev/shm" if roomy else None)
        shared = Path(folders.enter_context(volume))
        sockets = {pod: shared / pod / "agent.sock" for pod in ("trainer", *engines)}
        for pod, socket in sockets.items():
            socket.parent.mkdir()
            agent = ["agent", "--socket", str(socket), "--pod", pod]
            address = {"KUBEREFIT_RENDEZVOUS": rendezvous.address}
            processes.start(f"{pod}-sidecar", agent, env | address)
        processes.wait(lambda: all(map(Path.exists, sockets.values())), "the sidecars")
        processes.call(TRAINERS, "connect", f"unix://{sockets['trainer']}", engines)
        for name in engines:
            processes.call([name], "connect", f"unix://{sockets[name]}")
    return processes, engines


def _refit(processes: Processes, engine: str, version: int) -> str:
    """Take a version into one engine, check it and show it. Return the transport."""
    with _console.status(f"Refitting {engine} to version {version}"):
        processes.call(TRAINERS, "publish", engine, version)
        (report,) = processes.call([engine], "update", version)
        outcome = processes.call(TRAINERS, "wait", engine, version)[0]
    with _console.status("Comparing the weights"):
        _compare(processes, engine, version)
        (loss,) = processes.call([engine], "loss")
    changed, moved = f"{outcome.changed_share:.2%}", decimal(report.wire_bytes)
    waits = (f"{each * 1000:,.0f} ms" for each in (outcome.publish_seconds, report.pause_seconds))
    _say(_ROW.format(version, engine, report.install_path, changed, moved, *waits, f"{loss:.2f}"))
    return str(report.transport)


def _compare(processes: Processes, engine: str, version: int) -> None:
    shares = processes.call(TRAINERS, "digests", *processes.call([engine], "dtypes"))
    expected = {item for share in shares for item in share.items()}
    (held,) = processes.call([engine], "digests")
    if wrong := {tensor for tensor, _ in expected ^ held.items()}:
        raise kuberefit.RefitError(
            f"At version {version}, the {engine} engine differs from the trainer in {len(wrong)} "
            f"of {len(expected)} tensors, such as {min(wrong)}."
        )


def _step(text: str) -> contextlib.AbstractContextManager[Any]:
    _say(text)
    return _console.status("Working")


def _say(text: str) -> None:
    _console.print(text, soft_wrap=True)
