"""Warnings of what a refit loses although it is allowed: bits in a cast, or a stale buffer."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Set
from fnmatch import fnmatchcase

import torch

from kuberefit.capture import messages
from kuberefit.capture.isolation.dryrun import DryRun
from kuberefit.capture.isolation.slots import saved_buffers
from kuberefit.capture.tracing.casts import lossless
from kuberefit.capture.tracing.memory import Flow, Memory, MemoryKind, flows
from kuberefit.capture.tracing.trace import Effect


def give(run: DryRun) -> None:
    for caution in (*_of_the_loaders_casts(run), *_of_the_wires_casts(run), *_of_buffers(run)):
        warnings.warn(caution, stacklevel=1)


def casts(run: DryRun) -> Iterator[tuple[Flow, torch.dtype]]:
    """What the loader copies into the model and may cast on the way, with the dtype it ends in."""
    for step in run.trace.steps:
        if step.effect is Effect.COPY and step.writes[0].memory.kind is MemoryKind.MODEL:
            (source,), (target,) = step.reads, step.writes
            if source.memory.kind is not MemoryKind.SOURCE or source.dtype != target.dtype:
                yield from ((flow, target.dtype) for flow in flows(source, target.view) or ())


def short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _of_the_loaders_casts(run: DryRun) -> Iterator[str]:
    lossy: dict[str, dict[str, None]] = defaultdict(dict)
    for flow, target in casts(run):
        first = flow.source.dtype
        if worst := next((d for d in (*flow.casts, target) if not lossless(first, d)), None):
            lossy[f"{short(first)} to {short(worst)}"][flow.name] = None
    for cast, names in lossy.items():
        yield f"The engine's loader makes a lossy cast from {cast} of {_named(list(names))}."


def _of_the_wires_casts(run: DryRun) -> Iterator[str]:
    """A cast to the dtype that the engine holds is none of ours: its loader would make the same."""
    catalog = run.loading.catalog
    wires = {name: getattr(torch, catalog.tensors[name].dtype) for name in catalog.cast_from}
    wires = {
        n: w for n, w in wires.items() if not lossless(getattr(torch, catalog.cast_from[n]), w)
    }
    lossy: dict[str, dict[str, None]] = defaultdict(dict)
    for name, held in _destinations(run, wires.keys()) if wires else ():
        if held.is_floating_point and not lossless(held, wires[name]):
            cast = f"{catalog.cast_from[name]} to {short(wires[name])}"
            lossy[f"from {cast}, which the engine holds as {short(held)}"][name] = None
    for cast, names in lossy.items():
        yield (
            f"The Publisher's dtype= makes a lossy cast {cast}, of {_named(list(names))}. Give it "
            "a function that returns None for them."
        )


def _destinations(run: DryRun, sources: Set[str]) -> Iterator[tuple[str, torch.dtype]]:
    """Each of these sources with the dtypes of the model's tensors that it goes into."""
    origins: dict[Memory, set[str]] = {}

    def origins_of(memory: Memory) -> set[str]:
        if memory not in origins:
            inputs = (origins_of(operand.memory) for operand in memory.operands)
            origins[memory] = set(filter(sources.__contains__, memory.sources)).union(*inputs)
        return origins[memory]

    for step in run.trace.steps:
        names = set[str]().union(*(origins_of(area.memory) for area in step.reads))
        for area in step.writes:
            if area.memory.kind is MemoryKind.MODEL:
                yield from ((name, area.dtype) for name in sorted(names))
            else:
                origins_of(area.memory).update(names)


def _of_buffers(run: DryRun) -> Iterator[str]:
    saved, frozen = saved_buffers(run.loading.model), run.loading.frozen
    written = {area.memory for step in run.trace.steps for area in step.writes}
    if stale := [
        name
        for name, area, _ in run.held
        if name in saved and area.memory not in written and not area.view.empty
        if not any(fnmatchcase(name, glob) for glob in frozen)
    ]:
        yield (
            f"Refits leave {messages.counted(stale, 'persistent buffer')} stale: "
            f"{messages.listing(stale)}. Publish those that training changes, as state_dict() "
            "does, and list the others in frozen=."
        )


def _named(names: list[str]) -> str:
    return f"{messages.counted(names, 'tensor')}: {messages.listing(names)}"
