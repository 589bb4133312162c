"""Runs the real capture and planner on the stand-ins, and adds up what the plans would move."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from kuberefit.capture import capture
from kuberefit.geometry.box import Box, subtract
from kuberefit.geometry.catalog import Catalog
from kuberefit.geometry.table import BoxTable
from kuberefit.planning import tiling
from kuberefit.planning.assembly import Assembly, assemble
from kuberefit.planning.edges import Edges
from kuberefit.planning.plan import Plan, plan
from kuberefit.tools.plan.ranks import EngineShape, PlannedRanks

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
    first_wire_bytes = sum(plan_for(first, pod).wire_bytes for pod in pods)
    del first

    layouts = cut_all(ranks, pods)
    assembly, proof_seconds = timed(assemble, layouts)
    inference, seconds, pulled = [], [], np.zeros(len(assembly.tiles), bool)
    for group, pod in zip(groups, pods, strict=True):
        made, plan_seconds = timed(plan_for, assembly, pod)
        seconds.append(max(spent for _, spent in group) + proof_seconds + plan_seconds)
        pulled[made.tiles] = True
        needed = distinct_bytes(ranks.catalog, pod)
        inference.append(
            InferencePod(len(group), needed, made.wire_bytes, len(made.tiles), made.packing.nbytes)
        )
    trainers = _trainer_pods(assembly, pulled, ranks_per_pod)
    return Estimate(max(seconds), first_wire_bytes, inference, trainers)


def needs_of(engine: EngineShape, catalog: Catalog) -> Needs:
    recipe = capture(engine.model(), engine.load, catalog)
    return [(name, box) for name, boxes in recipe.needs.items() for box in boxes]


def cut_all(ranks: PlannedRanks, pods: Sequence[Needs]) -> list[tiling.Layout]:
    """Each trainer rank's tiles, once it knows what these pods need."""
    whole = ranks.catalog
    edges = Edges.union(Edges.of(whole, BoxTable.of(whole, pod)) for pod in pods)
    catalogs: dict[tuple[str, ...], Catalog] = {}
    layouts = []
    for shards in ranks.trainers:
        names = tuple(dict.fromkeys(name for name, _ in shards))
        if names not in catalogs:
            catalogs[names] = Catalog({name: whole.tensors[name] for name in names})
        layouts.append(tiling.cut(catalogs[names], BoxTable.of(catalogs[names], shards), edges))
    return layouts


def plan_for(assembly: Assembly, needs: Needs) -> Plan:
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
    """A trainer sends each tile once. Other pods that want it can read it from the first."""
    nbytes = assembly.tiles.nbytes(assembly.catalog)
    count = len(assembly.starts) - 1
    pods = []
    for low, high in itertools.pairwise([*range(0, count, size), count]):
        own = slice(assembly.starts[low], assembly.starts[high])
        sent, held = int(nbytes[own][pulled[own]].sum()), int(nbytes[own].sum())
        pods.append(TrainerPod(high - low, sent, int(pulled[own].sum()), SNAPSHOTS * held))
    return pods
