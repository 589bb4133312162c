"""Starts and calls the processes that stand in for pods. None outlives the demo."""

from __future__ import annotations

import ctypes
import importlib
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from kuberefit.errors import RefitError, RefitTimeout

# Long enough to download a model.
TIMEOUT_SECONDS = 1800
_PR_SET_PDEATHSIG = 1


class Processes:
    """Keeps the demo's processes by name. Each writes to a file of that name in `logs`."""

    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        self._pipes: dict[str, Connection] = {}

    def start(
        self, name: str, arguments: Sequence[str], env: Mapping[str, str], fds: Sequence[int] = ()
    ) -> None:
        """Start `kuberefit ARGUMENTS`."""
        with (self._logs / name).open("wb") as log:
            # In a session of its own it gets no Ctrl-C, so we end them all in order.
            self._running[name] = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **env},
                pass_fds=fds,
                start_new_session=True,
            )

    def start_worker(self, name: str, kind: str, env: Mapping[str, str]) -> None:
        """Start a process that runs the methods of one object of the class `module:Name`."""
        self._pipes[name], theirs = multiprocessing.Pipe()
        with theirs:
            self.start(name, ["worker", kind, str(theirs.fileno())], env, [theirs.fileno()])

    def call(self, names: Sequence[str], method: str, *arguments: object) -> list[Any]:
        """Run the method in all these workers at once."""
        results = {}

        def answered() -> bool:
            for name in names:
                if name not in results and self._pipes[name].poll():
                    failure, results[name] = self._pipes[name].recv()
                    if failure:
                        raise RefitError(f"{name} failed: {failure}")
            return len(results) == len(names)

        try:
            for name in names:
                self._pipes[name].send((method, arguments))
            self.wait(answered, f"{method} in {', '.join(names)}")
        except (EOFError, ConnectionError):
            self.wait(lambda: False, "a worker that hung up to end")
        return [results[name] for name in names]

    def wait(self, done: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not done():
            for name, process in self._running.items():
                if process.poll() is not None:
                    log = (self._logs / name).read_text(errors="replace").strip()
                    last = log.rpartition("\n")[2]
                    raise RefitError(f"{name} ended with status {process.returncode}. {last}")
            if time.monotonic() > deadline:
                raise RefitTimeout(f"Waited {TIMEOUT_SECONDS} s for {what}.")
            time.sleep(0.01)

    def close(self) -> None:
        for process in self._running.values():
            process.kill()
        for process in self._running.values():
            process.wait()
        for pipe in self._pipes.values():
            pipe.close()


def _serve(kind: str, pipe: Connection) -> None:
    module, _, name = kind.partition(":")
    worker = getattr(importlib.import_module(module), name)()
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send(("", getattr(worker, method)(*arguments)))
        except Exception as error:
            pipe.send((traceback.format_exception_only(error)[0].strip().partition("\n")[0], None))


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if sys.argv[1] == "worker":
        _serve(sys.argv[2], Connection(int(sys.argv[3])))
    else:
        runpy.run_module("kuberefit", run_name="__main__")
