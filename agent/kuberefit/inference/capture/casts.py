"""Refuses the casts that destroy values, on the wire and in a loader."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set

import torch

from kuberefit.errors import UnsupportedReshard
from kuberefit.inference.capture import messages
from kuberefit.inference.capture.dryrun import DryRun
from kuberefit.inference.capture.questions import is_small
from kuberefit.inference.capture.trace import Effect, Flow, Memory, MemoryKind, flows, lossless

# What follows a quantised tensor's name in the names of its scales and offsets.
_QUANTISATION = ("_scale", "_zero", ".")


class SentTooNarrow(UnsupportedReshard):
    """The engine holds tensors wider than they were sent. `wider` has its dtype for each."""

    def __init__(self, message: str, wider: dict[str, str]) -> None:
        super().__init__(message)
        self.wider = wider


def is_quantised(dtype: torch.dtype) -> bool:
    """Whether weights of this dtype are codes, which mean nothing without their scales."""
    if dtype.is_floating_point:
        return dtype.itemsize == 1 and "e8m0" not in str(dtype)  # That one is for scales.
    return dtype != torch.bool and dtype.itemsize <= 4


def check_loader(run: DryRun, unused: Sequence[str], warn: bool) -> None:
    """Raise if a quantised tensor and its scales would not belong together."""
    casts = list(_casts(run))
    _check_quantised(run, casts)
    _check_scales(run, unused)
    if warn:
        _warn_of_rounding(casts)


def _casts(run: DryRun) -> Iterator[tuple[Flow, torch.dtype]]:
    """Yield each copy or assignment into the model that may cast, with the dtype it ends in."""
    for step in run.trace.steps:
        if len(step.reads) == len(step.writes) == 1:
            (source,), (target,) = step.reads, step.writes
            assigns = source.dtype == target.dtype and source.view.shape == target.view.shape
            copies = target.memory.kind is MemoryKind.MODEL and (
                step.effect is Effect.COPY or assigns
            )
            if copies and (source.memory.kind, source.dtype) != (MemoryKind.SOURCE, target.dtype):
                yield from ((flow, target.dtype) for flow in flows(source, target.view) or ())


def _check_quantised(run: DryRun, casts: Sequence[tuple[Flow, torch.dtype]]) -> None:
    """Refuse floats that become codes with no scaling, by the loader's cast or the Publisher's."""
    catalog = run.loading.catalog
    unscaled = {
        flow.name: target
        for flow, target in casts
        if is_quantised(target) and flow.source.dtype.is_floating_point
        if flow.source.dtype.itemsize > 1
    }
    if unscaled:
        raise UnsupportedReshard(
            f"The loader casts floats to {_short(next(iter(unscaled.values())))} with no scaling, "
            f"for {_named(list(unscaled))}. The Publisher's quantize= makes the codes and their "
            "scales."
        )
    rounded = [n for n in catalog.cast_from if is_quantised(_dtype(catalog.tensors[n].dtype))]
    written = {area.memory for step in run.trace.steps for area in step.writes} if rounded else ()
    scales = {
        name.rpartition("_scale")[0]
        for name, area, _ in (run.model_tensors if rounded else ())
        if area.memory not in written
    }
    if stale := [name for name in rounded if name in scales]:
        raise UnsupportedReshard(
            f"The Publisher's dtype= makes codes of {_named(stale)}, with no scaling, and the "
            "engine keeps scales for them. quantize= makes the codes and their scales."
        )


def _check_scales(run: DryRun, unused: Sequence[str]) -> None:
    """Refuse a loader that takes a quantised tensor, and ignores what gives it its meaning."""
    tensors, ignored = run.loading.catalog.tensors, set(unused)
    for name in unused:
        for owner in (name.rpartition(mark)[0] for mark in _QUANTISATION):
            taken = owner in tensors and owner not in ignored and owner not in run.loading.hidden
            if taken and is_quantised(_dtype(tensors[owner].dtype)):
                raise UnsupportedReshard(
                    f"{owner} is quantised, and the loader takes it without {name}. Publish it "
                    "unquantised to an unquantised engine, or give Receiver a load= that takes "
                    "both. If the engine needs only the codes, list the other in ignore= or "
                    "KUBEREFIT_IGNORE."
                )


def check_wire(run: DryRun) -> None:
    """Refuse where dtype= has lost bits that the engine could hold."""
    catalog = run.loading.catalog
    wires = {name: _dtype(catalog.tensors[name].dtype) for name in catalog.cast_from}
    wires = {n: w for n, w in wires.items() if not lossless(_dtype(catalog.cast_from[n]), w)}
    held: dict[str, set[torch.dtype]] = defaultdict(set)
    for name, dtype in _destinations(run, wires.keys()) if wires else ():
        held[name].add(dtype)
    wider = {}
    for name, dtypes in held.items():
        # A loader that quantises a weight keeps only its scales in a wide dtype.
        if not any(map(is_quantised, dtypes)):
            finer = [d for d in dtypes if d.is_floating_point and not lossless(d, wires[name])]
            if finer:
                wider[name] = _short(max(finer, key=lambda dtype: dtype.itemsize))
    if wider:
        first = next(iter(wider))
        raise SentTooNarrow(
            f"The engine holds {messages.listing(list(wider))} as {wider[first]}, but this version "
            f"has them rounded to {_short(wires[first])} by the Publisher's dtype=. A trainer that "
            "is running sends them uncast from its next version on. To round them on purpose, "
            "cast them in convert=.",
            wider,
        )


def _destinations(run: DryRun, sources: Set[str]) -> Iterator[tuple[str, torch.dtype]]:
    """Yield each of these sources with the dtypes of the model's tensors that it goes into."""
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


def _warn_of_rounding(casts: Sequence[tuple[Flow, torch.dtype]]) -> None:
    """Name the loader's own lossy casts. They are exact, since a cold load makes the same."""
    lossy: dict[str, dict[str, None]] = defaultdict(dict)
    for flow, target in casts:
        first = flow.source.dtype
        # A few integers are a shape or a count, which an engine may keep in any dtype.
        if not first.is_floating_point and is_small(flow.source.memory.shape):
            continue
        if worst := next((d for d in (*flow.casts, target) if not lossless(first, d)), None):
            lossy[f"{_short(first)} to {_short(worst)}"][flow.name] = None
    for cast, names in lossy.items():
        warning = f"The engine's loader makes a lossy cast from {cast} of {_named(list(names))}."
        warnings.warn(warning, stacklevel=1)


def _dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _named(names: list[str]) -> str:
    return f"{messages.counted(names, 'tensor')}: {messages.listing(names)}"
