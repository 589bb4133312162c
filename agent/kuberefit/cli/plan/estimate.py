"""Runs the real capture and planner on the stand-ins, and prints what the plans would move."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from kuberefit.cli.plan.ranks import EngineShape, PlannedRanks
from kuberefit.inference.capture import capture
from kuberefit.tiles import layout
from kuberefit.tiles.boxes import Box, BoxTable, subtract
from kuberefit.tiles.catalog import Catalog
from kuberefit.tiles.layout import Assembly, Edges, assemble
from kuberefit.tiles.tiling import Tiling, plan

# Publisher's default `retain`.
SNAPSHOTS = 2

Needs = list[tuple[str, Box]]
T = TypeVar("T")


@dataclass(frozen=True)
class InferencePod:
    ranks: int
    needed_bytes: int
    wire_bytes: int
    reads: int
    host_bytes: int


@dataclass(frozen=True)
class TrainerPod:
    ranks: int
    sent_bytes: int
    reads: int
    host_bytes: int


@dataclass(frozen=True)
class Estimate:
    # For the slowest rank: its capture, the proof of coverage, and its pod's plan.
    plan_seconds: float
    # Before the trainer knows the readers' boxes, and so cuts its tiles without them.
    first_wire_bytes: int
    inference_pods: list[InferencePod]
    trainer_pods: list[TrainerPod]


def estimate(ranks: PlannedRanks, ranks_per_pod: int, progress: Callable[[str], None]) -> Estimate:
    captured = []
    for number, engine in enumerate(ranks.engines, 1):
        progress(f"Capturing the loader of rank {number} of {len(ranks.engines)}")
        captured.append(timed(needs_of, engine, ranks.catalog))
    progress("Planning")
    groups = [captured[at : at + ranks_per_pod] for at in range(0, len(captured), ranks_per_pod)]
    pods = [list(dict.fromkeys(need for needs, _ in group for need in needs)) for group in groups]
    first = assemble(cut_all(ranks, []))
    first_wire_bytes = sum(int(plan_for(first, pod).sizes.sum()) for pod in pods)
    del first

    layouts = cut_all(ranks, pods)
    assembly, proof_seconds = timed(assemble, layouts)
    inference, seconds, pulled = [], [], np.zeros(len(assembly.tiles), bool)
    for group, pod in zip(groups, pods, strict=True):
        made, plan_seconds = timed(plan_for, assembly, pod)
        seconds.append(max(spent for _, spent in group) + proof_seconds + plan_seconds)
        pulled[assembly.rows(made.numbers)] = True
        needed = distinct_bytes(ranks.catalog, pod)
        inference.append(
            InferencePod(len(group), needed, int(made.sizes.sum()), len(made), made.nbytes)
        )
    trainers = _trainer_pods(assembly, pulled, ranks_per_pod)
    return Estimate(max(seconds), first_wire_bytes, inference, trainers)


def needs_of(engine: EngineShape, catalog: Catalog) -> Needs:
    recipe = capture(engine.model(), engine.load, catalog)
    return [(name, box) for name, boxes in recipe.needs.items() for box in boxes]


def cut_all(ranks: PlannedRanks, pods: Sequence[Needs]) -> list[layout.Layout]:
    """Cut each trainer rank's tiles as it would once it knows what these pods need."""
    whole = ranks.catalog
    edges = Edges.union(Edges.of(whole, BoxTable.of(whole, pod)) for pod in pods)
    catalogs: dict[tuple[str, ...], Catalog] = {}
    layouts = []
    for shards in ranks.trainers:
        names = tuple(dict.fromkeys(name for name, _ in shards))
        if names not in catalogs:
            catalogs[names] = Catalog({name: whole.tensors[name] for name in names})
        layouts.append(layout.cut(catalogs[names], BoxTable.of(catalogs[names], shards), edges))
    return layouts


def plan_for(assembly: Assembly, needs: Needs) -> Tiling:
    return plan(assembly, BoxTable.of(assembly.catalog, needs))


def distinct_bytes(catalog: Catalog, needs: Needs) -> int:
    counted: dict[str, list[Box]] = {}
    for name, box in needs:
        earlier = counted.setdefault(name, [])
        earlier += subtract([box], earlier)
    disjoint = ((name, box) for name, boxes in counted.items() for box in boxes)
    return int(BoxTable.of(catalog, disjoint).nbytes(catalog).sum())


def timed(function: Callable[..., T], *arguments: object) -> tuple[T, float]:
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def _trainer_pods(assembly: Assembly, pulled: NDArray[np.bool_], size: int) -> list[TrainerPod]:
    """Add up what trainers send. Each tile goes once, and other pods read it from the first."""
    nbytes = assembly.tiles.nbytes(assembly.catalog)
    count = len(assembly.starts) - 1
    pods = []
    for low, high in itertools.pairwise([*range(0, count, size), count]):
        own = slice(assembly.starts[low], assembly.starts[high])
        sent, held = int(nbytes[own][pulled[own]].sum()), int(nbytes[own].sum())
        pods.append(TrainerPod(high - low, sent, int(pulled[own].sum()), SNAPSHOTS * held))
    return pods


def notes(
    settings: Mapping[str, Any], index: Sequence[str], catalog: Catalog, prefix: str
) -> Iterator[str]:
    if settings.get("quantization_config"):
        yield "The checkpoint is quantised. The plan is for the unquantised weights of a trainer."
    planned = {name.removeprefix(f"{prefix}.") for name in [*catalog.tensors, *catalog.aliases]}
    if extra := [name for name in index if name.removeprefix(f"{prefix}.") not in planned]:
        yield (
            f"The model has no place for {len(extra):,} of the tensors in the index, such as "
            f"{min(extra)}, so the plan leaves them out."
        )


@dataclass(frozen=True)
class LinkRate:
    pod: str
    bytes: int


@dataclass(frozen=True)
class PlanReport:
    """Holds the fields of the JSON. Bytes and reads are those of one replica."""

    model: str
    tensors: int
    model_bytes: int
    replicas: int
    link_gbps: float
    plan_seconds: float
    needed_bytes: int
    wire_bytes: int
    first_wire_bytes: int
    reads: int
    busiest_link: LinkRate
    least_seconds: float
    inference_pods: list[InferencePod]
    trainer_pods: list[TrainerPod]
    notes: list[str]

    @classmethod
    def of(cls, estimate: Estimate, link_gbps: float, **given: Any) -> "PlanReport":
        engines, trainers = estimate.inference_pods, estimate.trainer_pods
        links = [
            *(LinkRate(f"inference pod {n}", pod.wire_bytes) for n, pod in enumerate(engines)),
            *(LinkRate(f"trainer pod {n}", pod.sent_bytes) for n, pod in enumerate(trainers)),
        ]
        busiest = max(links, key=lambda link: link.bytes)
        return cls(
            **vars(estimate),
            **given,
            link_gbps=link_gbps,
            needed_bytes=sum(pod.needed_bytes for pod in engines),
            wire_bytes=sum(pod.wire_bytes for pod in engines),
            reads=sum(pod.reads for pod in engines),
            busiest_link=busiest,
            least_seconds=busiest.bytes * 8 / (link_gbps * 1e9),
        )


def show(report: PlanReport) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(f"{report.model}: {report.tensors:,} tensors, {decimal(report.model_bytes)}\n")
    table = Table("Pod", box=None, pad_edge=False)
    for heading in ("Ranks", "Needs", "On the wire", "Reads", "Host memory"):
        table.add_column(heading, justify="right")
    for label, trainer in _alike("trainer", report.trainer_pods):
        table.add_row(label, *_cells(trainer, "", f"{decimal(trainer.sent_bytes)} out"))
    for label, pod in _alike("inference", report.inference_pods):
        table.add_row(
            label, *_cells(pod, decimal(pod.needed_bytes), f"{decimal(pod.wire_bytes)} in")
        )
    console.print(table)
    wire, link = report.wire_bytes, report.busiest_link
    lines = [
        "",
        f"One replica   {decimal(wire)} in {report.reads:,} reads, "
        f"{wire / max(report.needed_bytes, 1):.2f} times what it needs "
        f"(first refit: {decimal(report.first_wire_bytes)})",
        f"All replicas  {report.replicas} x {decimal(wire)} = {decimal(wire * report.replicas)}",
        f"Busiest link  {link.pod}, {decimal(link.bytes)}",
        f"Least time    {report.least_seconds:.3g} s at {report.link_gbps:g} Gbit/s for each pod",
        f"Planned in    {report.plan_seconds:.2f} s for the slowest rank",
        *(f"Note: {note}" for note in report.notes),
    ]
    console.print("\n".join(lines), soft_wrap=True)


def _cells(pod: InferencePod | TrainerPod, needs: str, wire: str) -> list[str]:
    return [str(pod.ranks), needs, wire, f"{pod.reads:,}", decimal(pod.host_bytes)]


def _alike(side: str, pods: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Group neighbours with the same figures, which share a row."""
    for pod, run in itertools.groupby(enumerate(pods), lambda numbered: numbered[1]):
        numbers = [number for number, _ in run]
        yield f"{side} {numbers[0]}" + (f"-{numbers[-1]} (each)" if numbers[1:] else ""), pod
