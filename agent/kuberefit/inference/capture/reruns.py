"""Finds how few names a loader needs for the work that is more than copies and fills.

A loader may count its tensors, wait for all of them, or work on one when another arrives. So a
choice of names holds only once a dry run with just those has done the same work, with the same
constants, and has left the same attributes.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from kuberefit.inference.capture.dryrun import DryRun, Loading, ModelTensor
from kuberefit.inference.capture.schedule import (
    Schedule,
    in_model,
    is_fill,
    is_idle,
    key_of,
    moves_of,
)
from kuberefit.inference.capture.simplify import memories, simplified
from kuberefit.inference.capture.trace import Area, Memory, MemoryKind, Trace, TracedStep


class Rerun(NamedTuple):
    """Work that takes the real loader, and that it can do by itself."""

    # The model's tensors that it writes and reads, by name.
    writes: frozenset[str]
    reads: frozenset[str]
    # The published names that the loader must be given, in its order.
    names: Sequence[str]


class Sources(NamedTuple):
    """What one of the model's tensors is made from."""

    # The sources of its cached copies.
    cached: tuple[str, ...]
    # Whether a fill lies over one of those.
    masked: bool


class TensorNames:
    """Names the model's tensors that an area is part of."""

    def __init__(self, tensors: Iterable[ModelTensor]) -> None:
        self._spans: dict[int, list[tuple[str, int, int]]] = defaultdict(list)
        for name, area, _ in tensors:
            if in_model([area]):
                self._spans[key_of(area)[0]].append((name, area.bytes.offset, area.bytes.end))

    def at(self, areas: Iterable[Area]) -> frozenset[str]:
        return frozenset(
            name
            for area in in_model(areas)
            for name, start, end in self._spans.get(key_of(area)[0], ())
            if area.bytes.offset < end and start < area.bytes.end
        )


def behaviour(steps: Iterable[TracedStep], changes: Mapping[Any, object]) -> Counter[bytes]:
    """Digest each step and each changed attribute, in a way that is equal for another trace."""
    made: dict[Memory, bytes] = {}

    def describe(value: Any) -> object:
        if isinstance(value, Area):
            memory = value.memory
            own = key_of(value)[0] if memory.storage is not None else made.get(memory)
            origin = describe((memory.sources, memory.parts, memory.tables, memory.constant))
            return own, origin, value.view, value.dtype
        if isinstance(value, list | tuple | dict):
            return [*map(describe, value.items() if isinstance(value, dict) else value)]
        if isinstance(value, Tensor):
            dense = value.reshape(-1).view(torch.uint8)
            return value.dtype, value.shape, None if value.is_meta else describe(dense.numpy())
        return xxhash.xxh3_128_digest(value.tobytes()) if hasattr(value, "tobytes") else value

    def digest(value: object) -> bytes:
        return xxhash.xxh3_128_digest(repr(describe(value)).encode())

    found: Counter[bytes] = Counter()
    for step in steps:
        found[own := digest(step)] += 1
        for number, area in enumerate((*step.writes, *step.results)):
            made[area.memory] = own + number.to_bytes(4)
    return found + Counter(map(digest, changes.items()))


def companions(schedule: Schedule, work: Iterable[TracedStep]) -> set[str]:
    """Return the cached sources of what the work touches, since their arrival may set it off."""
    touched = {area.memory for step in work for area in in_model((*step.reads, *step.writes))}
    return {n for memory in touched for n in schedule.writers.get(memory, ())} - schedule.entangled


def confirms(
    loading: Loading,
    trace: Trace,
    schedule: Schedule,
    calls: Sequence[tuple[Collection[str], Sequence[TracedStep]]],
) -> bool:
    """Whether the loader, called with each set of sources in turn, does just the work beside it."""
    run = DryRun(loading, trace, calls=loading.names_of([sources for sources, _ in calls]))
    if run.error or trace.doubt or not schedule.replayed.issuperset(_names_in(run.kept)):
        return False
    for (sources, work), (start, stop) in zip(calls, pairwise(run.marks), strict=True):
        done, cached = [], set[object]()
        for step in simplified(trace.steps[start:stop], run.kept, schedule.asks):
            moves = moves_of(step)
            if moves is not None and schedule.replayed.isdisjoint(move.name for move in moves):
                cached.update(move.key for move in moves)
            elif is_fill(step) and (*key_of(step.writes[0]), step.value) in schedule.whole_fills:
                continue
            elif not is_idle(step):
                done.append(step)
        same = behaviour(done, run.changes) == behaviour(work, schedule.changes)
        if not same or cached != schedule.keys(sources):
            return False
    return True


def _names_in(areas: Iterable[Area]) -> set[str]:
    return {name for area in areas for name in area.memory.sources}


def sources_of(work: Iterable[TracedStep]) -> set[str]:
    return _names_in(area for step in work for area in (*step.reads, *step.writes))


def by_module(work: Sequence[TracedStep], tensors: TensorNames) -> list[list[TracedStep]]:
    """Divide the work into parts that share no module, no source and no scratch."""
    leaders: dict[Hashable, Hashable] = {}

    def leader(node: Hashable) -> Hashable:
        while (above := leaders.setdefault(node, node)) != node:
            leaders[node] = leaders[above]
            node = above
        return node

    for number, step in enumerate(work):
        areas = (*step.reads, *step.writes, *step.results)
        modules = {name.rpartition(".")[0] for name in tensors.at(areas)}
        own = (memory for memory in memories(areas) if memory.kind is not MemoryKind.MODEL)
        for node in (*modules, *own):
            leaders[leader(number)] = leader(node)
    parts: dict[Hashable, list[TracedStep]] = defaultdict(list)
    for number, step in enumerate(work):
        parts[leader(number)].append(step)
    return list(parts.values())
