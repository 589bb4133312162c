"""Sorts a loader's sources into those that are only copied and those that need the real loader.

Cached copies run first, and all else after them in the loader's own order. So a copy may be cached
only if nothing that the loader does before it touches the same bytes.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch

from kuberefit.capture.isolation.dryrun import DryRun
from kuberefit.capture.tracing.casts import collapses
from kuberefit.capture.tracing.memory import (
    Area,
    Flow,
    Memory,
    MemoryKind,
    boxes_of,
    flows,
    sources_under,
)
from kuberefit.capture.tracing.overlap import meetings
from kuberefit.capture.tracing.trace import Effect, TracedStep
from kuberefit.geometry.box import Box, disjoint
from kuberefit.geometry.view import Lattice, View, place


class Move(NamedTuple):
    """A copy from a source into the model."""

    source: Area
    target: Area

    @property
    def key(self) -> tuple[object, ...]:
        """The same for the same copy in another trace."""
        return self.source.memory.sources, *self.source[1:], *key_of(self.target)

    def lattices(self) -> list[Lattice] | None:
        """In units of the source's dtype, or of the dtype it is viewed as if that is smaller."""
        (memory, view, dtype), target = self.source, self.target.view
        own, seen = memory.dtype.itemsize, dtype.itemsize
        if seen > own:
            return place(view.subdivide(seen // own), memory.shape, target.subdivide(seen // own))
        return place(view, (*memory.shape, own // seen) if seen < own else memory.shape, target)


def key_of(target: Area) -> tuple[int, View, torch.dtype]:
    assert target.memory.storage is not None
    return target.memory.storage._cdata, target.view, target.dtype


def is_idle(step: TracedStep) -> bool:
    """Whether the step copies or fills no element of the model."""
    if step.effect is Effect.COMPUTE and (step.reads or len(step.writes) != 1):
        return False
    return step.writes[0].memory.kind is MemoryKind.MODEL and step.writes[0].view.empty


def moves_of(step: TracedStep) -> list[Move] | None:
    """None if the step is more than a copy from sources into the model."""
    if step.effect is not Effect.COPY or step.writes[0].memory.kind is not MemoryKind.MODEL:
        return None
    (source,), (target,) = step.reads, step.writes
    found = flows(source, target.view)
    if found is None or not all(_direct(flow, target.dtype) for flow in found):
        return None
    return [Move(f.source, Area(target.memory, f.target, target.dtype)) for f in found]


def _direct(flow: Flow, dtype: torch.dtype) -> bool:
    memory, _, seen = flow.source
    if seen.itemsize > memory.dtype.itemsize and (seen != dtype or memory.dtype == torch.bool):
        return False
    return not flow.casts or collapses(seen, flow.casts, dtype)


class Tiers:
    def __init__(self, run: DryRun) -> None:
        # The inner dictionaries are ordered sets, since tied names give the same move twice.
        self._moves: dict[str, dict[Move, None]] = defaultdict(dict)
        self.zeroed: list[Area] = []
        self.replayed: set[str] = set()
        # Whether there is more to do than to move and to zero.
        self.rerun = run.changed or bool(run.kept)
        self._reads: dict[str, list[Area]] = defaultdict(list)
        self._touches: dict[Memory, list[tuple[Area, Move | None]]] = defaultdict(list)
        for step in run.trace.steps:
            self._add(step)
        self._replay(run.kept)
        self._keep_order()
        self._keep_together(run.trace.joined)
        self.rerun |= bool(self.replayed)
        self.moves = {n: list(own) for n, own in self._moves.items() if n not in self.replayed}
        self.mutated = {n for n, area in run.trace.sources.items() if area.memory.written}
        self.needs: dict[str, list[Box]] = {}
        self.needed_bytes = 0
        for name, reads in self._reads.items():
            self.needs[name], nbytes = _need(reads)
            self.needed_bytes += nbytes

    def _add(self, step: TracedStep) -> None:
        if is_idle(step):
            return
        moves = moves_of(step)
        if moves is not None and all(move.lattices() is not None for move in moves):
            for move in moves:
                name = move.source.memory.sources[0]
                self._reads[name].append(move.source)
                self._moves[name][move] = None
                self._touches[move.target.memory].append((move.target, move))
            return
        if step.effect is Effect.ZERO and step.writes[0].memory.kind is MemoryKind.MODEL:
            self.zeroed.append(step.writes[0])
        else:
            self.rerun = True
            self._replay(step.reads)
            self.replayed.update(name for write in step.writes for name in write.memory.sources)
        for area in (*step.reads, *step.writes):
            if area.memory.kind is MemoryKind.MODEL and not area.view.empty:
                self._touches[area.memory].append((area, None))

    def _replay(self, reads: Iterable[Area]) -> None:
        for read in reads:
            self.replayed.update(read.memory.sources)
            for area in sources_under(read):
                self._reads[area.memory.sources[0]].append(area)

    def _keep_order(self) -> None:
        for touches in self._touches.values():
            if len(touches) > 1 and any(move for _, move in touches[1:]):
                for first, second in meetings([area.bytes for area, _ in touches]):
                    if (move := touches[second][1]) and move != touches[first][1]:
                        self.replayed.update(move.source.memory.sources)

    def _keep_together(self, joined: list[tuple[str, ...]]) -> None:
        while mixed := [
            group
            for group in joined
            if not self.replayed.isdisjoint(group) and not self.replayed.issuperset(group)
        ]:
            self.replayed.update(name for group in mixed for name in group)


def _need(reads: list[Area]) -> tuple[list[Box], int]:
    """Disjoint boxes around what is read of one source, and the distinct bytes read."""
    if len(reads) == 1 and len((found := boxes_of(reads[0]))[0]) == 1:
        return [*found[0]], found[1]
    memory, distinct = reads[0].memory, [boxes_of(read) for read in dict.fromkeys(reads)]
    wanted = sorted({box for own, _ in distinct for box in own}, key=lambda box: -box.volume)
    boxes = [box for fresh in disjoint(wanted) for box in fresh]
    volume = sum(box.volume for box in boxes)
    nbytes = min(volume * memory.dtype.itemsize, sum(nbytes for _, nbytes in distinct))
    whole = Box.whole(memory.shape)
    return [whole] if volume == whole.volume else boxes, nbytes
