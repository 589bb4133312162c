"""Measures each of the project's targets, and writes results.json, results.md and the plots.

On one host, sparse changes 0.5% of the elements, medium 3%, and dense all of them; peers has the
baselines and sendrecv; and refit stands for those four. The rows fan-out, fan-out-sparse, zones,
adamw, store-refit and bucket make network namespaces, which needs root.
"""

import argparse
import json
import os
import platform
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path

from benchmarks import (
    bucket,
    control_plane,
    footprint,
    gaps,
    growth,
    megatron,
    network,
    overlap,
    plan,
    plot,
    quantize,
    refit,
    released,
    simulated,
    store,
    sweep,
    tenants,
    tensors,
    zones,
)
from benchmarks.bookkeeping import rows as bookkeeping
from benchmarks.figures import Findings
from benchmarks.fleet import rows as fleet
from benchmarks.rows import Row, exit_on_sigterm, measure, show
from benchmarks.setups import rows as setups
from kuberefit.cli.bench import suite
from kuberefit.cli.bench.rounds import Sample
from kuberefit.cli.bench.workload import Workload

REFIT_ROWS = ("sparse", "medium", "dense", "peers")
VERDICTS = {True: "yes", False: "**no**", None: ""}


def rows_for(workload: Workload) -> dict[str, Row]:
    return {
        "sparse": partial(refit.sparse, workload),
        "medium": partial(refit.medium, workload),
        "dense": partial(refit.dense, workload),
        "peers": partial(refit.peers, workload),
        "optimizer": partial(refit.beside, workload),
        "whole-step": partial(overlap.whole_step, workload),
        "released": partial(released.refits, round(workload.nbytes / 1e6)),
        "sweep": partial(sweep.shares, workload),
        "publish-fp8": partial(quantize.publish, workload),
        "sealing": partial(network.sealing, workload),
        "fan-out": partial(network.fan_out, workload),
        "fan-out-sparse": partial(network.fan_out_sparse, workload),
        "zones": zones.topology,
        "simulated": simulated.thousand,
        "adamw": network.adamw,
        "store": partial(store.disk, workload),
        "store-refit": partial(store.slowdown, workload),
        "bucket": bucket.beside_deltas,
        "bucket-memory": bucket.memory,
        "push": store.push_memory,
        "memory": partial(footprint.memory, workload),
        "growth": growth.memory,
        "growth-cost": growth.cost,
        "tenants": tenants.come_and_go,
        "scale": refit.ten_times,
        "planning": plan.large_models,
        "control-plane": control_plane.latency,
        "agents": fleet.trillion,
        "agents-scale": fleet.ten_times,
        "tensors": tensors.small,
        "tensors-scale": tensors.ten_times,
        "bookkeeping": bookkeeping.ceiling,
        "setups": setups.ten,
        "many-names": setups.many_names,
        "megatron": megatron.beside_export,
        "megatron-families": megatron.families,
        "token-gaps": gaps.tokens,
        "idle": footprint.idle,
    }


def main() -> None:
    known = ["refit", *rows_for(Workload())]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(known)}; by default, all")
    parser.add_argument("--rounds", type=int, default=7, help="refits to take each median of")
    parser.add_argument(
        "--megabytes",
        type=int,
        default=618,
        help="the model, in the rows that have no size of their own",
    )
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="a folder")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(known):
        parser.error(f"there is no row {unknown.pop()}; choose from {', '.join(known)}")
    if min(arguments.rounds, arguments.megabytes) < 1:
        parser.error("--rounds and --megabytes must be at least 1")

    exit_on_sigterm()
    rows = rows_for(Workload.of(arguments.megabytes))
    groups = (REFIT_ROWS if name == "refit" else (name,) for name in arguments.rows or rows)
    names = list(dict.fromkeys(name for group in groups for name in group))
    outcomes, began, report = {}, time.monotonic(), ""
    for name in names:
        progress = partial(show, began, name)
        progress("Starting")
        if findings := measure(rows[name], arguments.rounds, progress):
            outcomes[name] = findings
        report = write(outcomes, arguments.out)  # A run that is cut short keeps its rows.
    print(report)
    if failed := [name for name in names if name not in outcomes]:
        sys.exit(f"These rows did not finish: {', '.join(failed)}")


def write(outcomes: dict[str, Findings], folder: Path) -> str:
    """Write the results' files, and return the text of results.md."""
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
    for row in (row for row in REFIT_ROWS if row in outcomes):
        measured = outcomes[row].measured
        samples = {name: Sample(**fields) for name, fields in measured["methods"].items()}
        text += f"\n## {row}: {measured['changed_percent']:g}% changed\n"
        text += "".join("\n" + table(first, rest) for first, *rest in suite.tables(samples))
    rows = {name: asdict(outcome) for name, outcome in outcomes.items()}
    (folder / "results.json").write_text(json.dumps({"machine": machine, "rows": rows}, indent=2))
    (folder / "results.md").write_text(text)
    plot.write(rows, folder)
    return text


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


if __name__ == "__main__":
    main()
