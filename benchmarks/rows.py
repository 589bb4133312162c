"""Runs a row in a process of its own.

So a row inherits no memory and no threads from those before it, and one that is killed for lack of
memory ends no other.
"""

import multiprocessing
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.figures import Findings

# Takes the number of rounds, and a function that shows progress.
Row = Callable[[int, Callable[[str], None]], Findings]


def measure(row: Row, rounds: int, progress: Callable[[str], None]) -> Findings | None:
    """Run a row, and return None if it fails."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "findings")
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=_measure, args=(row, rounds, progress, file))
        process.start()
        try:
            process.join()
        except SystemExit:  # Ctrl-C reaches the row by itself, but a SIGTERM does not.
            process.terminate()
            raise
        if process.exitcode:
            progress(f"Failed, with exit code {process.exitcode}")
            return None
        return pickle.loads(file.read_bytes())


def _measure(row: Row, rounds: int, progress: Callable[[str], None], file: Path) -> None:
    exit_on_sigterm()
    file.write_bytes(pickle.dumps(row(rounds, progress)))


def exit_on_sigterm() -> None:
    """Unwind on SIGTERM, so that the processes and namespaces of a row are removed."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def show(began: float, name: str, step: str) -> None:
    print(f"{time.monotonic() - began:4.0f} s  {name}: {step}", file=sys.stderr)
