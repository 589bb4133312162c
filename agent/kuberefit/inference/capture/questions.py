"""Follows a loader that asks yes or no of small tensors, as when it compares two scales.

A capture has no values, so it tries both answers at each place in the code that asks. That shows
which sources the answers can affect, but not what a mixture of answers does. So the real answers
are tried too, before each version in which those small tensors have changed.
"""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from kuberefit.inference.capture.dryrun import DryRun
from kuberefit.inference.capture.shapes import each_tensor
from kuberefit.inference.capture.simplify import memories
from kuberefit.inference.capture.trace import (
    TABLE_BYTES,
    Area,
    Effect,
    Memory,
    Trace,
    TracedStep,
    bytes_of,
    over,
)
from kuberefit.tiles.boxes import Box

# An instruction in a loader's code.
Site = tuple[CodeType, int]
# Each site costs a dry run.
_MAX_SITES = 8
# A loader that asks more often than this, for each of its tensors, is taken to be looping.
_MAX_QUESTIONS = 64
_SMALL_ELEMENTS = 4096


class Unsettled(Exception):
    """Values steer more of the loader than its work on small tensors."""


def is_small(shape: tuple[int, ...]) -> bool:
    """Whether the tensor has a number or two for each projection or expert, and is no matrix."""
    return math.prod(shape) <= _SMALL_ELEMENTS and sum(length > 2 for length in shape) <= 1


class Answers:
    """Answers from `values` where they decide. Else it says yes, but for the sites in `denied`."""

    def __init__(
        self, denied: frozenset[Site] = frozenset(), values: Mapping[str, Tensor] | None = None
    ) -> None:
        self.denied, self._values = denied, None if values is None else _Values(values)
        # The sites that have asked, with the latest last.
        self.sites: dict[Site, None] = {}
        self._asked, self._lock = 0, threading.Lock()

    def __call__(self, trace: Trace, question: TracedStep) -> bool:
        site = _site(sys._getframe())
        with self._lock:
            self._asked += 1
            if self._asked > _MAX_QUESTIONS * len(trace.sources) + _MAX_QUESTIONS:
                raise trace.refuse("keeps asking about values")
            self.sites[site] = self.sites.pop(site, None)
            real = self._values.answer(trace, question) if self._values else None
        return site not in self.denied if real is None else real


def _site(frame: FrameType) -> Site:
    def is_library() -> bool:
        return str(frame.f_globals.get("__name__")).partition(".")[0] in ("torch", "kuberefit")

    while frame.f_back and is_library():
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def answers_of(run: DryRun) -> Answers:
    return run.trace.answers if isinstance(run.trace.answers, Answers) else Answers()


def explore(first: DryRun) -> list[DryRun]:
    """Try both answers at each site, and return the runs in which the loader does not raise."""
    runs, run = list[DryRun](), first
    tried, pending = set[Site](), list[frozenset[Site]]()
    while True:
        sites, denied = list(answers_of(run).sites), answers_of(run).denied
        if run.trace.guesses or (run.trace.doubt and not run.error) or len(tried) > _MAX_SITES:
            raise Unsettled
        if sites:
            steering_sources(run)  # This gives up early on a question about a large tensor.
        runs += [] if run.error else [run]
        fresh = [site for site in (sites[-1:] if run.error else sites) if site not in tried]
        tried.update(fresh)
        pending += [denied | {site} for site in fresh]
        if not pending and not runs:
            raise Unsettled
        if not pending:
            return runs
        trace = Trace(answers=Answers(pending.pop()))
        run = DryRun(first.loading, trace, calls=[first.loading.names] if runs else None)


def steering_sources(run: DryRun) -> set[str]:
    """Return the sources on which the run's questions depend. Raises if one is not small."""
    wanted = set[Memory]()
    for step in reversed(run.trace.steps) if answers_of(run).sites else ():
        made = (area.memory for area in (*step.writes, *step.results))
        if step.effect is Effect.ASK or not wanted.isdisjoint(made):
            wanted.update(memories(area for area in step.reads if not area.view.empty))
    names = {name for memory in wanted for name in memory.sources}
    if not all(is_small(run.loading.catalog.tensors[name].shape) for name in names):
        raise Unsettled
    return names


class _Values:
    """Works out a trace's steps as far as they follow from some sources.

    What the model held before the load counts as unknown, since it is not what a cold start holds.
    """

    def __init__(self, sources: Mapping[str, Tensor]) -> None:
        self._sources, self._done = sources, 0
        # The bytes of each memory, and a flag for each that says whether it is known.
        self._held: dict[Memory, tuple[Tensor, Tensor]] = {}

    def answer(self, trace: Trace, question: TracedStep) -> bool | None:
        with torch._C.DisableTorchFunction():
            for step in trace.steps[self._done :]:
                self._done += 1
                if step.effect is not Effect.ASK:
                    self._do(step)
            found = self._call(question)
        return None if found is None else bool(found)

    def _do(self, step: TracedStep) -> None:
        if step.effect is Effect.COPY:
            self._write(step.writes[0], self._read(step.reads[0]))
        elif step.effect is Effect.FILL:
            self._write(step.writes[0], torch.tensor(step.value, dtype=torch.float64))
        elif (found := self._call(step)) is None:
            for area in step.writes:
                self._write(area, None)
        else:  # What it has changed in place is done.
            tensors = list(each_tensor(found)) or [torch.tensor(found, dtype=torch.float64)]
            for area, values in zip(step.results, tensors, strict=False):
                self._write(area, values)

    def _call(self, step: TracedStep) -> Any:
        unknown = step.call is None

        def real(value: Any) -> Any:
            nonlocal unknown
            if isinstance(value, Area):
                value = self._read(value)
                unknown |= value is None
            unknown |= isinstance(value, Tensor) and value.is_meta
            return type(value)(map(real, value)) if type(value) in (list, tuple) else value

        func, args, kwargs = step.call or (None, (), {})
        args, kwargs = real(args), {k: real(v) for k, v in kwargs.items() if k != "device"}
        return None if unknown or func is None else func(*args, **kwargs)

    def _read(self, area: Area) -> Tensor | None:
        self._fetch(area.memory)
        if area.view.empty or (held := self._held.get(area.memory)) is None:
            return None
        data, known = (own.untyped_storage() for own in held)
        if area.bytes.end > len(known) or not over(known, area.bytes, torch.bool).all():
            return None
        return over(data, area.view, area.dtype)

    def _fetch(self, memory: Memory) -> None:
        """Begin to hold a source, a lazy copy or a constant."""
        if memory in self._held:
            return
        values = memory.constant
        if memory.parts:
            values = self._copy_of(memory)
        elif memory.sources:
            values = self._sources.get(memory.sources[0])
        if values is not None and not values.is_meta:
            data = bytes_of(values.untyped_storage()).clone()
            self._held[memory] = data, torch.ones_like(data, dtype=torch.bool)

    def _copy_of(self, memory: Memory) -> Tensor | None:
        parts = [None if area.memory.written else self._read(area) for _, area in memory.parts]
        if any(part is None for part in parts):
            return None
        values = torch.empty(memory.shape, dtype=memory.dtype, device="cpu")
        for (box, _), part in zip(memory.parts, parts, strict=True):
            assert part is not None
            for dim, table in enumerate(memory.tables):
                part = part if table is None else part.index_select(dim, torch.from_numpy(table))
            values[box.within(Box.whole(memory.shape))] = part
        return values

    def _write(self, area: Area, values: Tensor | None) -> None:
        memory = area.memory
        self._fetch(memory)
        if area.view.empty or (values is None and memory not in self._held):
            return
        if memory not in self._held:
            nbytes = area.bytes.end if memory.storage is None else memory.storage.nbytes()
            if nbytes > TABLE_BYTES:
                return
            data = torch.zeros(nbytes, dtype=torch.uint8, device="cpu")
            self._held[memory] = data, data.bool()
        data, known = self._held[memory]
        if area.bytes.end > len(data):
            known.fill_(False)
            return
        if values is not None:
            over(data.untyped_storage(), area.view, area.dtype).copy_(values.clone())
        over(known.untyped_storage(), area.bytes, torch.bool).fill_(values is not None)
