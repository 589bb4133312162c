"""Sorts a trace's steps into cached copies, constant fills, and the work that needs the loader.

Cached copies run first, then the fills, and then the loader's work in its own order. So a copy may
be cached only if nothing that comes before it touches the same bytes.

A lean schedule also removes such earlier steps where it can: a copy that a later one overwrites is
dropped, and a fill is cut back to what no later copy covers. The loader would do those steps
again, so a lean schedule holds only if the loader is not run, or not run for them.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from kuberefit.inference.capture.dryrun import DryRun
from kuberefit.inference.capture.simplify import is_zero, simplified
from kuberefit.inference.capture.tables import Offsets
from kuberefit.inference.capture.trace import (
    Area,
    Effect,
    Flow,
    Memory,
    MemoryKind,
    TracedStep,
    boxes_of,
    collapses,
    flows,
    sources_under,
)
from kuberefit.tiles.boxes import Box, disjoint
from kuberefit.tiles.views import Lattice, View, meetings, place, stacked, uncovered, unfilled


class Move(NamedTuple):
    """A copy from a source into the model. With `offsets`, its target is in what they map."""

    source: Area
    target: Area
    offsets: Offsets | None = None

    @property
    def name(self) -> str:
        return self.source.memory.sources[0]

    @property
    def key(self) -> tuple[object, ...]:
        """Identifies this copy, also in another trace."""
        return self.name, *self.source[1:], *key_of(self.target), self.offsets

    def lattices(self) -> list[Lattice] | None:
        """Place the copy in its source, in units of the smaller of its own and its viewed dtype."""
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
    if step.effect in (Effect.COMPUTE, Effect.ASK) and (step.reads or len(step.writes) != 1):
        return False
    return step.writes[0].memory.kind is MemoryKind.MODEL and step.writes[0].view.empty


def is_fill(step: TracedStep) -> bool:
    return step.effect is Effect.FILL and step.writes[0].memory.kind is MemoryKind.MODEL


def moves_of(step: TracedStep) -> list[Move] | None:
    """Return the step's copies from sources into the model, or None if it does more."""
    if step.effect is not Effect.COPY or step.writes[0].memory.kind is not MemoryKind.MODEL:
        return None
    (source,), (target,) = step.reads, step.writes
    found = flows(source, target.view)
    if found is None or not all(_direct(flow, target.dtype) for flow in found):
        return None
    moves = [Move(f.source, Area(target.memory, f.target, target.dtype), f.offsets) for f in found]
    return moves if all(move.lattices() is not None for move in moves) else None


def _direct(flow: Flow, dtype: torch.dtype) -> bool:
    memory, _, seen = flow.source
    widened = seen.itemsize > memory.dtype.itemsize
    if widened and (seen != dtype or memory.dtype == torch.bool or flow.offsets):
        return False
    return not flow.casts or collapses(seen, flow.casts, dtype)


@dataclass(eq=False, slots=True)
class _Touch:
    """What one step does to an area of the model: some moves, a fill, or anything else."""

    area: Area
    # The step's number.
    at: int
    moves: tuple[Move, ...] = ()
    # The value, for as long as it counts as a fill that can be done without the loader.
    fill: complex | None = None
    # The number of the first later step that may read the area.
    read_at: float = math.inf
    dropped: bool = False


@dataclass
class Steering:
    """The small sources that the loader's questions depend on. All of each is needed."""

    sources: frozenset[str] = frozenset()
    # The sources that go through the loader, since what it does with them depends on the answers.
    replayed: set[str] = field(default_factory=set)


class Schedule:
    """Holds one dry run's cached copies, fills and work, and the boxes that they need."""

    def __init__(self, run: DryRun, steering: Steering, lean: bool) -> None:
        steps, self.lean, self.asks = run.trace.steps, lean, bool(steering.replayed)
        # The sources that the loader takes, also if nothing of them ends up in the model.
        self.used = {n for s in steps for a in (*s.reads, *s.writes) for n in a.memory.sources}
        steps = simplified(steps, run.kept, self.asks) if lean else steps
        self.replayed = set(steering.replayed)
        # The sources whose destinations the loader also touches in another step.
        self.overwritten: set[str] = set()
        # The sources that share bytes with a fill, or that have lost a copy.
        self.entangled: set[str] = set()
        # The fills that lie over a cached copy, and so are needed again after each.
        self.masks: list[Area] = []
        self._reads: dict[str, list[Area]] = defaultdict(list)
        self._touches: list[_Touch] = []
        # The numbers of the steps that need the loader.
        self._work: set[int] = set()
        for at, step in enumerate(steps):
            self._add(at, step)
        self._replay(run.kept)
        remains = self._keep_order(run.trace.joined)
        # Each source's cached copies.
        self.moves: dict[str, list[Move]] = {}
        # The sources that have a cached copy into each of the model's memories.
        self.writers: dict[Memory, list[str]] = defaultdict(list)
        self._collect()
        self.fills = _merged((area, t.fill) for t, own in remains.items() for area in own)
        # The keys of the fills that the loader may do again without harm.
        self.whole_fills = {
            (*key_of(touch.area), touch.fill)
            for touch, own in remains.items()
            if own == [touch.area]
        }
        self.work = [steps[at] for at in sorted(self._work)]
        self.changes = run.changes
        # Whether there is more to do than to move and to fill.
        self.rerun = run.changed or bool(run.kept or self.work or self.replayed)
        self.mutated = {n for n, area in run.trace.sources.items() if area.memory.written}
        for name in steering.sources | steering.replayed:
            self._reads[name] = [run.loading.source(run.trace, name)]
        self.needs: dict[str, list[Box]] = {}
        self.needed_bytes = 0
        for name, reads in self._reads.items():
            self.needs[name], nbytes = _need(reads)
            self.needed_bytes += nbytes
        self.used.update(self.needs, self.replayed)
        del self._reads, self._touches

    def keys(self, names: Iterable[str]) -> set[object]:
        """Identify the cached copies of these sources."""
        return {move.key for name in names for move in self.moves.get(name, ())}

    def outline(self) -> object:
        """Return what must be equal for one schedule to do another's copies and fills."""
        fills = {(*key_of(area), value) for area, value in self.fills}
        return self.needs, self.replayed, self.mutated, self.keys(self.moves), fills

    def _add(self, at: int, step: TracedStep) -> None:
        if is_idle(step):
            return
        if (moves := moves_of(step)) is not None:
            if any(move.offsets for move in moves):
                self._touches.append(_Touch(step.writes[0], at, tuple(moves)))
            else:
                self._touches += [_Touch(move.target, at, (move,)) for move in moves]
        elif self.lean and is_fill(step):
            self._touches.append(_Touch(step.writes[0], at, fill=step.value))
        else:
            self._work.add(at)
            self._replay(step.reads)
            self.replayed.update(name for write in step.writes for name in write.memory.sources)
            self._touches += [_Touch(area, at) for area in in_model((*step.reads, *step.writes))]

    def _replay(self, reads: Iterable[Area]) -> None:
        for read in reads:
            self.replayed.update(read.memory.sources)
            for area in sources_under(read):
                self._reads[area.memory.sources[0]].append(area)

    def _overlaps(self) -> list[tuple[_Touch, _Touch]]:
        """Pair the touches that share a byte, the earlier one first."""
        by_memory: dict[Memory, list[_Touch]] = defaultdict(list)
        for touch in self._touches:
            by_memory[touch.area.memory].append(touch)
        # A model's layers are alike.
        known: dict[tuple[View, ...], list[tuple[int, int]]] = {}
        pairs = []
        for own in by_memory.values():
            if len(own) > 1 and any(touch.at not in self._work for touch in own):
                if (views := tuple(touch.area.bytes for touch in own)) not in known:
                    known[views] = list(dict.fromkeys(meetings(views)))
                pairs += [(own[first], own[second]) for first, second in known[views]]
        # Tied names give the same move twice.
        return [(one, other) for one, other in pairs if not one.moves or one.moves != other.moves]

    def _keep_order(self, joined: list[tuple[str, ...]]) -> dict[_Touch, list[Area]]:
        """Replay each copy that cannot come first. Returns what remains of each fill."""
        pairs = self._overlaps()
        covers: dict[_Touch, list[View]] = defaultdict(list)
        for earlier, later in pairs:
            self.overwritten.update(move.name for move in (*earlier.moves, *later.moves))
            if later.at in self._work:
                earlier.read_at = min(earlier.read_at, later.at)
            elif later.moves and earlier.fill is not None:
                covers[earlier].append(later.area.bytes)
        remains = {}
        for touch in self._touches:
            if touch.fill is None:
                continue
            # Another number may differ at the next load, unless it only fills what copies leave.
            constant = touch in covers if touch.fill else is_zero(touch.fill)
            if constant and (left := _remains(touch.area, covers.get(touch, []))) is not None:
                remains[touch] = left
            else:
                self._leave_to_loader(touch)
        known = None
        while known != (known := (len(self.replayed), len(self._work))):
            for earlier, later in pairs:
                self._settle(earlier, later)
            for group in joined:
                self.replayed.update(() if self.replayed.isdisjoint(group) else group)
        self.masks = [later.area for copy, later in pairs if copy.moves and later.fill is not None]
        return {touch: left for touch, left in remains.items() if touch.fill is not None}

    def _settle(self, earlier: _Touch, later: _Touch) -> None:
        for touch, other in ((earlier, later), (later, earlier)):
            if touch.fill is not None:
                self.entangled.update(move.name for move in other.moves)
                if self._needs_loader(other) or other.fill not in (None, touch.fill):
                    self._leave_to_loader(touch)
        if not later.moves or earlier.fill is not None:
            return
        unread = self.lean and not self._needs_loader(earlier) and later.at < earlier.read_at
        if unread and _covers(later.area, earlier.area):
            earlier.dropped = True
        else:
            self.replayed.update(move.name for move in later.moves)

    def _needs_loader(self, touch: _Touch) -> bool:
        return touch.at in self._work or any(move.name in self.replayed for move in touch.moves)

    def _leave_to_loader(self, touch: _Touch) -> None:
        touch.fill = None
        self._work.add(touch.at)

    def _collect(self) -> None:
        for touch in self._touches:
            for move in touch.moves:
                if (name := move.name) in self.replayed:
                    self._work.add(touch.at)
                elif touch.dropped:
                    # It is still pulled: a loader's threads may do the two writes in either order.
                    self.entangled.add(name)
                else:
                    self.moves.setdefault(name, []).append(move)
                    self.writers[touch.area.memory].append(name)
                self._reads[name].append(move.source)
        self.moves |= {n: list(dict.fromkeys(own)) for n, own in self.moves.items() if len(own) > 1}


def in_model(areas: Iterable[Area]) -> list[Area]:
    return [a for a in areas if a.memory.kind is MemoryKind.MODEL and not a.view.empty]


def _covers(outer: Area, inner: Area) -> bool:
    return outer == inner or not unfilled(inner.bytes, [outer.bytes])


def _remains(fill: Area, covers: Collection[View]) -> list[Area] | None:
    """Return the elements of `fill` that are in none of `covers`, or None if that is ragged."""
    if not covers:
        return [fill]
    if (left := uncovered(fill.bytes, list(covers))) is None:
        return None
    size, found = fill.dtype.itemsize, []
    for offset, (length, *shape), (_, *strides) in left:
        if any(number % size for number in (offset, length, *strides)):
            return None
        steps = (1, *(stride // size for stride in strides))
        found.append(fill._replace(view=View(offset // size, (length // size, *shape), steps)))
    return found


def _merged(fills: Iterable[tuple[Area, complex | None]]) -> list[tuple[Area, complex]]:
    """Join the fills that repeat for each expert, so that an install does a few for a parameter."""
    alike: dict[tuple[Memory, torch.dtype, complex], list[View]] = defaultdict(list)
    for (memory, view, dtype), value in fills:
        alike[memory, dtype, value or 0].append(view)
    return [
        (Area(memory, view, dtype), value)
        for (memory, dtype, value), views in alike.items()
        for view in stacked(views)
    ]


def _need(reads: list[Area]) -> tuple[list[Box], int]:
    """Return disjoint boxes around what is read of one source, and the distinct bytes read."""
    if len(reads) == 1 and len((found := boxes_of(reads[0]))[0]) == 1:
        return [*found[0]], found[1]
    memory, distinct = reads[0].memory, [boxes_of(read) for read in dict.fromkeys(reads)]
    wanted = sorted({box for own, _ in distinct for box in own}, key=lambda b: (-b.volume, b))
    boxes = [box for fresh in disjoint(wanted) for box in fresh]
    volume = sum(box.volume for box in boxes)
    nbytes = min(volume * memory.dtype.itemsize, sum(nbytes for _, nbytes in distinct))
    whole = Box.whole(memory.shape)
    return [whole] if volume == whole.volume else boxes, nbytes
