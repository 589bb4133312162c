"""What `kuberefit plan` prints."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from kuberefit.tools.plan.estimate import Estimate, InferencePod, TrainerPod


@dataclass(frozen=True)
class LinkRate:
    pod: str
    bytes: int


@dataclass(frozen=True)
class PlanReport:
    """Its fields are the JSON's. Bytes and reads are those of one replica."""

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
    """Neighbours with the same figures share a row."""
    for pod, run in itertools.groupby(enumerate(pods), lambda numbered: numbered[1]):
        numbers = [number for number, _ in run]
        yield f"{side} {numbers[0]}" + (f"-{numbers[-1]} (each)" if numbers[1:] else ""), pod
