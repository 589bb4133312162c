"""Measures each of the project's targets, and writes results.json, results.md and refit.svg.

The rows fan-out, delta and adamw make network namespaces, which needs root.
"""

import argparse
import json
import os
import platform
import signal
import sys
import time
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from benchmarks import agents, footprint, network, plot, refit
from benchmarks.figures import Findings
from kuberefit.tools.bench import suite
from kuberefit.tools.bench.method import Sample

ROWS = {
    "refit": refit.against_peers,
    "fan-out": network.fan_out,
    "delta": network.delta_random,
    "adamw": network.delta_adamw,
    "memory": footprint.memory,
    "scale": refit.ten_times,
    "agents": agents.thousand,
    "idle": footprint.idle,
}
VERDICTS = {True: "yes", False: "**no**", None: ""}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; by default, all")
    parser.add_argument("--rounds", type=int, default=7, help="refits to take each median of")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="a folder")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - ROWS.keys():
        parser.error(f"there is no row {unknown.pop()}; choose from {', '.join(ROWS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    names, outcomes, start = arguments.rows or list(ROWS), {}, time.monotonic()
    for name in names:

        def progress(step: str, name: str = name) -> None:
            print(f"{time.monotonic() - start:4.0f} s  {name}: {step}", file=sys.stderr)

        progress("Starting")
        try:
            outcomes[name] = ROWS[name](arguments.rounds, progress)
        except Exception:  # The other rows are still worth their minutes.
            traceback.print_exc()
    write(outcomes, arguments.out)
    if failed := [name for name in names if name not in outcomes]:
        sys.exit(f"These rows did not finish: {', '.join(failed)}")


def write(outcomes: dict[str, Findings], folder: Path) -> None:
    machine = {
        "cores": len(os.sched_getaffinity(0)),
        "architecture": platform.machine(),
        "python": platform.python_version(),
        **{package: version(package) for package in ("torch", "nixl")},
    }
    figures = [
        (each.measure, f"{each.value:.3g} {each.unit}", each.target, VERDICTS[each.met])
        for outcome in outcomes.values()
        for each in outcome.figures
    ]
    text = ", ".join(f"{name} {value}" for name, value in machine.items()) + "\n\n"
    text += table(("Measure", "Figure", "Target", "Met"), figures)
    folder.mkdir(parents=True, exist_ok=True)
    if "refit" in outcomes:
        methods = outcomes["refit"].measured
        samples = {name: Sample(**fields) for name, fields in methods.items()}
        text += "".join("\n" + table(first, rest) for first, *rest in suite.tables(samples))
        (folder / "refit.svg").write_text(plot.draw(methods))
    rows = {name: asdict(outcome) for name, outcome in outcomes.items()}
    (folder / "results.json").write_text(json.dumps({"machine": machine, "rows": rows}, indent=2))
    (folder / "results.md").write_text(text)
    print(text)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


if __name__ == "__main__":
    main()
