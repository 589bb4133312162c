"""This tree beside the last release, whose source comes from the git history.

Each has processes of its own, and they take their rounds in turns, so that a noisy moment hits
both alike. Run as a program, this file is one of the two sides.
"""

import importlib
import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from benchmarks.figures import Findings

RELEASE, COMMIT = "0.2.0", "9c0c79b"
ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / ".tools" / f"kuberefit-{RELEASE}"
# Each side's PYTHONPATH, and its package of the benchmark's methods.
SIDES = {
    "ours": ([ROOT / "agent", ROOT], "kuberefit.cli.bench"),
    "released": ([FOLDER / "site", FOLDER], "kuberefit.tools.bench"),
}
# A difference of a twentieth shows only in many rounds.
MORE_ROUNDS = 3


def refits(megabytes: int, rounds: int, progress: Callable[[str], None]) -> "Findings":
    from benchmarks.figures import Figure, Findings

    figures, measured = [], {}
    for percent in (0.5, 100):
        progress(f"{percent:g}% changed")
        measured[f"{percent:g}%"] = seconds = _in_turns(
            "refits", megabytes, percent, MORE_ROUNDS * rounds
        )
        for method, ours in seconds["ours"].items():
            name = f"{percent:g}% changed, {method}, publish to installed"
            ratio = ours["total"] / seconds["released"][method]["total"]
            figures.append(Figure(name, ratio, f"x {RELEASE}", 1.05))
    progress("Bookkeeping")
    measured["bookkeeping"] = rates = _in_turns("bookkeeping", rounds)
    for name, ours in rates["ours"].items():
        ratio = ours / rates["released"][name]
        figures.append(Figure(f"Bookkeeping, {name}", ratio, f"x {RELEASE}'s rate", at_least=1))
    return Findings(figures, measured)


def _install() -> None:
    if not (FOLDER / "site/kuberefit").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        source = subprocess.check_output(["git", "archive", COMMIT], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", FOLDER], input=source, check=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        # It has one dependency that this tree lacks, given here at the oldest release it allows.
        health = "grpcio-health-checking==1.71.0"
        subprocess.run([*pip, "--target", FOLDER / "site", FOLDER, health], check=True)


def _in_turns(*arguments: object) -> dict[str, dict[str, Any]]:
    """Run both sides. Each writes an empty line after a turn, and at last its result."""
    _install()
    results: dict[str, dict[str, Any]] = {}
    with ExitStack() as stack:
        sides = {}
        for name, (path, package) in SIDES.items():
            command = [sys.executable, "-P", __file__, package, json.dumps(arguments)]
            variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
            pipe = subprocess.PIPE
            side = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=variables, cwd=path[1])
            sides[name] = stack.enter_context(side)
        while waiting := [name for name in sides if name not in results]:
            for name in waiting:
                pipes: Any = sides[name]
                os.write(pipes.stdin.fileno(), b"\n")
                if (line := pipes.stdout.readline()) != b"\n":
                    results[name] = json.loads(line)
    return results


def _next_turn(_: str = "") -> None:
    print(flush=True)
    input()


def _time_refits(package: str, megabytes: int, percent: float, rounds: int) -> dict[str, Any]:
    """Give each method's seconds, in all and by stage."""
    refit, turns, workload = (
        importlib.import_module(f"{package}.{name}") for name in ("refit", "rounds", "workload")
    )
    methods = [refit.Refit("staged"), refit.Refit("sidecars", sidecars=True)]
    methods += [refit.Refit("direct", mode="direct")] if percent == 100 else []
    with turns.local_ranks(
        replace(workload.Workload.of(megabytes), changed_percent=percent)
    ) as ranks:
        samples = turns.take_turns(methods, ranks, rounds, _next_turn)
        _next_turn()  # So that the other side's last round does not run beside the clean-up.
    return {
        name: {"total": sample.seconds, "trainer": sample.trainer_wait, **sample.stages}
        for name, sample in samples.items()
    }


def _rate_bookkeeping(package: str, rounds: int) -> dict[str, float]:
    rows, rates = importlib.import_module("benchmarks.bookkeeping.rows"), {}
    for name, model in rows.MODELS.items():
        firsts, followers = [], []
        for _ in range(MORE_ROUNDS):
            first, follower = rows.pulls(model, rounds)
            firsts += first
            followers += follower
            _next_turn()
        for who, pulls in ("first replica", firsts), ("follower", followers):
            rates[f"{name}, {who}"] = median(each.nbytes / each.cpu_seconds / 1e9 for each in pulls)
    return rates


if __name__ == "__main__":
    what, *rest = json.loads(sys.argv[2])
    input()
    side = {"refits": _time_refits, "bookkeeping": _rate_bookkeeping}[what]
    print(json.dumps(side(sys.argv[1], *rest)), flush=True)
