"""Runs a loader once on the shadow of a model, and records what it does."""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kuberefit.errors import RefitError, UnsupportedReshard
from kuberefit.inference.capture import operators, placeholder
from kuberefit.inference.capture.consulted import Consulted
from kuberefit.inference.capture.isolation import isolated
from kuberefit.inference.capture.messages import loader_failed
from kuberefit.inference.capture.shadow import Shadow
from kuberefit.inference.capture.slots import TensorSlot, fits, layout_of, slots
from kuberefit.inference.capture.trace import (
    MARK,
    Area,
    Effect,
    Trace,
    TracedStep,
    plain_parts,
)
from kuberefit.inference.capture.weights import Load, Weights
from kuberefit.tiles.accelerators import CPU
from kuberefit.tiles.catalog import ORIGINAL, Catalog


@dataclass(frozen=True)
class Loading:
    """A loader, and how it takes the published tensors."""

    model: nn.Module
    load: Load
    catalog: Catalog
    frozen: tuple[str, ...]
    bookkeeping: tuple[str, ...]
    # Raises if the model cannot take a version at the moment.
    check: Callable[[], None]
    # Published names that the engine is meant to leave out.
    ignored: frozenset[str]
    # Whether `load` is kuberefit's own, which drops what it has no place for.
    default: bool
    # Whether the user has written `load`, and so has chosen what it leaves out.
    users_own: bool
    # Whether no other rank holds a part of the model that this one lacks.
    whole: bool
    # Whether to find the state that the loader names, so that a change of it is noticed.
    watch: bool
    # The shapes that the parameters with declared padding would have without it.
    unpadded: Mapping[str, tuple[int, ...]]
    # Whether iterating over the weights gives pairs, and not names.
    paired: bool = True
    # Whether the loader is also handed a tied tensor's further names.
    aliased: bool = True
    # Published names that it is not handed.
    hidden: frozenset[str] = frozenset()
    # Tensors that the engine ties to another, with that one. Each version must prove them equal.
    equal: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def names(self) -> list[str]:
        names = [*self.catalog.tensors, *(self.catalog.aliases if self.aliased else ())]
        return [name for name in names if name not in self.hidden]

    def variants(self) -> list[Loading]:
        """List what to try, in order: pairs or a true mapping, with a tie's aliases or without."""
        aliasing = (True, False) if self.catalog.aliases else (True,)
        return [
            replace(self, hidden=hidden | self.ignored, paired=paired, aliased=aliased)
            for hidden, paired, aliased in product(self._hidings(), (True, False), aliasing)
        ]

    def _hidings(self) -> list[frozenset[str]]:
        """List the sets of published names that the loader may need to be kept from.

        A parametrized weight is published beside its originals, and a loader takes either.
        Megatron's layers for multi-token prediction are no part of the model that most serve.
        """
        names = {*self.catalog.tensors, *self.catalog.aliases}
        matches = (ORIGINAL.fullmatch(name) for name in names if "parametrizations." in name)
        weights = {m.string: m["owner"] + m["weight"] for m in matches if m}
        originals = frozenset(name for name, weight in weights.items() if weight in names)
        computed = frozenset(weights[name] for name in originals)
        hidings = [computed, originals, frozenset()] if computed else [frozenset[str]()]
        drafting = frozenset(name for name in names if name.startswith("mtp."))
        if not drafting or any("mtp" in path.split(".") for path, _ in self.model.named_modules()):
            return hidings
        return hidings + [hidden | drafting for hidden in hidings]

    def resolve(self, name: str) -> str:
        name = self.catalog.aliases.get(name, name)
        return self.equal.get(name, name)

    def names_of(self, groups: Sequence[Collection[str]]) -> list[list[str]]:
        """List the published names of each group of sources, in the loader's order."""
        numbers = defaultdict(list)
        for number, name in enumerate(self.names):
            numbers[self.resolve(name)].append(number)
        picked = (sorted(number for name in group for number in numbers[name]) for group in groups)
        return [[self.names[number] for number in own] for own in picked]

    def source(self, trace: Trace, name: str) -> Area:
        """Return the area of a whole published tensor, which all its names share."""
        dtype, shape = self.catalog.tensors[name := self.resolve(name)]
        return trace.source(name, shape, getattr(torch, dtype))

    def placeholder(self, trace: Trace, name: str) -> Tensor:
        return placeholder.make(trace, self.source(trace, name), CPU)


class ModelTensor(NamedTuple):
    """A tensor of the model, under one of its names."""

    name: str
    area: Area
    parameter: bool


class DryRun:
    """Runs the loader on a shadow, with real sources from `make`, or else with placeholders.

    With `calls` it is a trial, in which the loader is called with each list of names in turn. A
    trial may go wrong half way, so it runs on copies of the loader's own state too.
    """

    def __init__(
        self,
        loading: Loading,
        trace: Trace,
        make: Callable[[str], Tensor] | None = None,
        calls: Sequence[Sequence[str]] | None = None,
    ) -> None:
        self.loading, self.trace, trial = loading, trace, calls is not None
        # How many steps there were before each call, and after the last.
        self.marks: list[int] = []
        # Only a recipe that watches the loader's state would notice that a table has changed.
        trace.follows_tables = loading.watch
        with torch.inference_mode(False), torch.no_grad():
            self.layouts = [(slot, layout_of(slot.tensor)) for slot in slots(loading.model)]
            live = (slot.tensor for slot, _ in self.layouts)
            shadow = Shadow(loading.model, loading.load, live, trace, trial)
            area_of = partial(operators.area_of, trace)
            before = [(slot, area_of(slot.tensor)) for slot in slots(shadow.model)]
            self.model_tensors = [
                ModelTensor(slot.name, area, slot.parameter)
                for slot, own in before
                for area in ([own] if own else map(area_of, plain_parts(slot.tensor)))
                if area
            ]
            self.tensors = shadow.tensors
            trace.executed = {} if loading.watch and make is None and not trial else None
            try:
                self.error = self._run(shadow, make, calls or [loading.names])
                self.changes = shadow.changes(loading.bookkeeping)
                self.changed = bool(self.changes)
                self._record_assignments(shadow, before)
                self._record_lent()
                self.marks.append(len(trace.steps))
            finally:
                trace.finished = True
        self.notes = shadow.notes()
        ran = list((trace.executed or {}).items())
        executed = {code: shadow.live_globals(scope) for code, scope in ran}
        roots = (loading.load, loading.model) if executed else ()
        self.consulted = Consulted(executed, roots, shadow.watched if roots else ())
        trace.executed = None  # It would keep the shadow alive.
        self.watches = shadow.owned, shadow.outside, self.consulted.watches
        self.kept = [] if self.error or trace.doubt else self._kept()

    def parameters(self) -> dict[Area, list[str]]:
        """Return each parameter that has elements, with all its names."""
        names = defaultdict(list)
        for name, area, parameter in self.model_tensors:
            if parameter and not area.view.empty:
                names[area].append(name)
        return names

    def name_of(self, area: Area) -> str:
        """Name the tensor of the model that `area` is part of."""
        start = area.view.offset * area.dtype.itemsize
        for name, own, _ in self.model_tensors:
            shared = own.memory is area.memory and not own.view.empty
            if shared and own.bytes.offset <= start < own.bytes.end:
                return name
        return "a tensor of the engine"

    def _run(
        self, shadow: Shadow, make: Callable[[str], Tensor] | None, calls: Sequence[Sequence[str]]
    ) -> RefitError | None:
        loading, trace = self.loading, self.trace

        def source(name: str) -> Tensor:
            if make is None:
                return loading.placeholder(trace, name)
            with torch._C.DisableTorchFunction():
                tensor = make(name)
                trace.real[tensor.untyped_storage()] = loading.resolve(name)
            return tensor

        for names in calls:
            self.marks.append(len(trace.steps))
            weights = Weights(names, source, loading.paired, set(names) if make else ())
            try:
                with isolated(trace):
                    shadow.load(weights)
            except Exception as error:
                if trace.numbers or _blames_placeholders(error, real_sources=make is not None):
                    trace.doubt = trace.doubt or f"fails on placeholders with {error!r}"
                return self._explain(error, weights.last)
        return None

    def _explain(self, error: Exception, last: str | None) -> RefitError:
        if isinstance(error, RefitError):
            return error
        target = None
        if self.trace.misfit and "does not fit" in str(error):
            source, area = self.trace.misfit
            last = next(iter(source.memory.sources), last)
            target = self.name_of(area) if area.memory.storage is not None else None
        explained = loader_failed(
            error, self.loading.catalog, [h.name for h in self.model_tensors], last, target
        )
        explained.__cause__ = error
        return explained

    def _record_assignments(
        self, shadow: Shadow, before: list[tuple[TensorSlot, Area | None]]
    ) -> None:
        """Record each assignment as a write to the tensor that was there, as an install does it."""
        for given in shadow.rebound():
            self.changed = True
            self.trace.record(TracedStep(Effect.COMPUTE, (given,), ()))
        for slot, own in before:
            new = slot.now()
            put = operators.area_of(self.trace, new) if isinstance(new, Tensor) else None
            if own is None or put == own:
                continue
            if fits(new, own.live()):
                reads = (put,) if put else ()
                self.trace.record(
                    TracedStep(Effect.COMPUTE, reads, (own,), replaces=slot.parameter)
                )
            elif not self.error and (
                slot.parameter or (isinstance(new, Tensor) and not own.view.empty)
            ):
                self.error = UnsupportedReshard(
                    f"The loader replaces {slot.name}, which is {_describe(own.live())}, with "
                    f"{_describe(new)}. A refit keeps every tensor where it is, so the loader "
                    "must copy into it, or assign the same shape and dtype."
                )

    def _record_lent(self) -> None:
        for _, area, _ in self.model_tensors:
            lent = self.trace.lent.get(area.memory)
            if lent is None or area.view.empty:
                continue
            span = slice(area.bytes.offset, area.bytes.end)
            table = self.trace.tables.get(area.memory)
            if (lent[span] != (MARK if table is None else table[span])).any():
                self.trace.record(TracedStep(Effect.COMPUTE, (), (area,)))

    def _kept(self) -> list[Area]:
        """Find what the loader still holds of the sources, which it may read at any time."""

        def survivors() -> Iterator[Area]:
            tensors = (reference() for reference in self.trace.made)
            return (t._area for t in tensors if t is not None)  # type: ignore[attr-defined]

        if any(survivors()):
            gc.collect()
        kept = list(survivors())
        self.trace.made.clear()
        return kept


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"


def _blames_placeholders(error: Exception, real_sources: bool) -> bool:
    if not real_sources and isinstance(error, TypeError | AttributeError | NotImplementedError):
        return True
    signs = ("subclass", "Placeholder", "meta tensor", "Meta", "data pointer", "not allocated yet")
    return any(sign in str(error) for sign in signs)
