"""The recipe for a loader whose every step was seen.

Cached copies run first, and all else after them in the loader's own order. So a copy may be cached
only if nothing that the loader does before it touches the same bytes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from kuberefit.errors import InstallFailed, RefitError
from kuberefit.inference.capture import coverage, messages, refusals
from kuberefit.inference.capture.comparison import Contents
from kuberefit.inference.capture.drift import Drift
from kuberefit.inference.capture.dryrun import DryRun
from kuberefit.inference.capture.recipe import Fetch, Recipe
from kuberefit.inference.capture.trace import (
    Area,
    Effect,
    Flow,
    Memory,
    MemoryKind,
    Trace,
    TracedStep,
    Untraceable,
    boxes_of,
    collapses,
    flows,
    lossless,
    over,
    sources_under,
    strided,
    view_of,
)
from kuberefit.inference.capture.weights import TensorPool
from kuberefit.tiles import accelerators
from kuberefit.tiles.boxes import Box, BoxIndex, disjoint
from kuberefit.tiles.views import Lattice, View, meetings, place

# How many elements of a source are marked, to show a loader that reads more than was pulled. Each
# takes a page of memory at most.
_MARKS = 1024


class _Move(NamedTuple):
    """A copy from a source into the model."""

    source: Area
    target: Area

    @property
    def key(self) -> tuple[object, ...]:
        """Identifies this copy, also in another trace."""
        return self.source.memory.sources, *self.source[1:], *_key_of(self.target)

    def lattices(self) -> list[Lattice] | None:
        """Place the copy in its source, in units of the smaller of its own and its viewed dtype."""
        (memory, view, dtype), target = self.source, self.target.view
        own, seen = memory.dtype.itemsize, dtype.itemsize
        if seen > own:
            return place(view.subdivide(seen // own), memory.shape, target.subdivide(seen // own))
        return place(view, (*memory.shape, own // seen) if seen < own else memory.shape, target)


def _key_of(target: Area) -> tuple[int, View, torch.dtype]:
    assert target.memory.storage is not None
    return target.memory.storage._cdata, target.view, target.dtype


def _is_idle(step: TracedStep) -> bool:
    """Whether the step copies or fills no element of the model."""
    if step.effect is Effect.COMPUTE and (step.reads or len(step.writes) != 1):
        return False
    return step.writes[0].memory.kind is MemoryKind.MODEL and step.writes[0].view.empty


def _moves_of(step: TracedStep) -> list[_Move] | None:
    """Return the step's copies from sources into the model, or None if it does more."""
    if step.effect is not Effect.COPY or step.writes[0].memory.kind is not MemoryKind.MODEL:
        return None
    (source,), (target,) = step.reads, step.writes
    found = flows(source, target.view)
    if found is None or not all(_direct(flow, target.dtype) for flow in found):
        return None
    return [_Move(f.source, Area(target.memory, f.target, target.dtype)) for f in found]


def _direct(flow: Flow, dtype: torch.dtype) -> bool:
    memory, _, seen = flow.source
    if seen.itemsize > memory.dtype.itemsize and (seen != dtype or memory.dtype == torch.bool):
        return False
    return not flow.casts or collapses(seen, flow.casts, dtype)


class _Schedule:
    """Sorts a trace's sources into those that are only copied, and those that need the loader."""

    def __init__(self, run: DryRun) -> None:
        # The inner dictionaries are ordered sets, since tied names give the same move twice.
        self._moves: dict[str, dict[_Move, None]] = defaultdict(dict)
        self.zeroed: list[Area] = []
        self.replayed: set[str] = set()
        # Whether there is more to do than to move and to zero.
        self.rerun = run.changed or bool(run.kept)
        self._reads: dict[str, list[Area]] = defaultdict(list)
        self._touches: dict[Memory, list[tuple[Area, _Move | None]]] = defaultdict(list)
        for step in run.trace.steps:
            self._add(step)
        self._replay(run.kept)
        # The sources whose copies something later may write over.
        self.overwritten: set[str] = set()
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
        if _is_idle(step):
            return
        moves = _moves_of(step)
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
            if len(touches) > 1 and any(move for _, move in touches):
                for first, second in meetings([area.bytes for area, _ in touches]):
                    earlier, later = touches[first][1], touches[second][1]
                    if later != earlier:
                        self.replayed.update(later.source.memory.sources if later else ())
                        self.overwritten.update(earlier.source.memory.sources if earlier else ())

    def _keep_together(self, joined: list[tuple[str, ...]]) -> None:
        while mixed := [
            group
            for group in joined
            if not self.replayed.isdisjoint(group) and not self.replayed.issuperset(group)
        ]:
            self.replayed.update(name for group in mixed for name in group)


def _need(reads: list[Area]) -> tuple[list[Box], int]:
    """Return disjoint boxes around what is read of one source, and the distinct bytes read."""
    if len(reads) == 1 and len((found := boxes_of(reads[0]))[0]) == 1:
        return [*found[0]], found[1]
    memory, distinct = reads[0].memory, [boxes_of(read) for read in dict.fromkeys(reads)]
    wanted = sorted({box for own, _ in distinct for box in own}, key=lambda box: -box.volume)
    boxes = [box for fresh in disjoint(wanted) for box in fresh]
    volume = sum(box.volume for box in boxes)
    nbytes = min(volume * memory.dtype.itemsize, sum(nbytes for _, nbytes in distinct))
    whole = Box.whole(memory.shape)
    return [whole] if volume == whole.volume else boxes, nbytes


class Traced(Recipe):
    def __init__(self, run: DryRun, self_check: bool) -> None:
        super().__init__(run)
        self._schedule = schedule = _Schedule(run)
        self.unused = refusals.check(run, schedule.needs.keys() | schedule.replayed)
        self.unwritten = coverage.unwritten(run)
        self.unplaced = tuple(coverage.unplaced(run, self.unused))
        equal = run.loading.equal.items()
        self.needs = schedule.needs | {
            name: schedule.needs[to] for name, to in equal if to in schedule.needs
        }
        self.needed_bytes = schedule.needed_bytes
        self.replayed = frozenset(schedule.replayed)
        self._mutated = schedule.mutated
        self._drift = Drift(run)
        self._stale = False
        # For a source with several moves: the boxes that they read, and each one's move.
        self._reads: dict[str, tuple[list[int], BoxIndex]] = {}
        consulted, self._self_check = run.consulted, self_check
        # kuberefit's own loader treats placeholders as it does tensors.
        trusted = run.loading.default and consulted.only_libraries and not self_check
        self._checked = {} if trusted else _checkable(run)
        # A loader that runs at each install finds out for itself whether a file is there.
        self._volatile = consulted.reads_files or (consulted.looks_for_files and not schedule.rerun)
        self._whole: Callable[[Memory, torch.dtype], Tensor] = cache(_whole)

    def stale(self) -> bool:
        self._stale = self._stale or self._drift.moved()
        if not self._stale and (self._drift.changed() or self._volatile):
            self._stale = not self._still_holds()
        return self._stale

    def spot_check_stale(self) -> bool:
        drift = self._drift
        doubt = self._stale or drift.spot_check_moved() or drift.spot_check_changed()
        return doubt and self.stale()

    def copies(self, name: str, box: Box, data: Tensor) -> list[tuple[Tensor, Tensor]]:
        pairs = []
        for move in self._moves_from(name, box):
            holder, within, values = view_of(data), box, data
            seen, dtype = move.source.dtype, move.target.dtype
            if seen.itemsize > data.dtype.itemsize:
                dtype = data.dtype
            elif seen != data.dtype:
                values = over(data.untyped_storage(), View(0, (0,), (1,)), seen)
                if (parts := data.dtype.itemsize // seen.itemsize) > 1:
                    holder = holder.subdivide(parts)
                    within = Box((*box.offset, 0), (*box.shape, parts))
            target = self._whole(move.target.memory, dtype)
            for lattice in move.lattices() or ():
                for part in lattice.clip(within):
                    source, to = part.views(holder, within.offset)
                    pairs.append((strided(target, to), strided(values, source)))
        return pairs

    def _moves_from(self, name: str, box: Box) -> list[_Move]:
        """Return at least the moves that read from that box of a source."""
        moves = self._schedule.moves.get(name, [])
        if len(moves) < 2:
            return moves
        if name not in self._reads:
            read = [(n, own) for n, move in enumerate(moves) for own in boxes_of(move.source)[0]]
            self._reads[name] = [n for n, _ in read], BoxIndex([own for _, own in read])
        readers, index = self._reads[name]
        return [moves[n] for n in dict.fromkeys(readers[found] for found in index.meeting(box))]

    def _finish(self, fetch: Fetch) -> None:
        schedule = self._schedule
        if schedule.rerun:
            self._rerun(fetch)
        elif schedule.zeroed:
            with torch.inference_mode():
                for area in schedule.zeroed:
                    area.live().zero_()
        if schedule.rerun or schedule.zeroed:
            accelerators.synchronize(self._drift.devices)
        if self._checked:
            self._compare(fetch)
            self._checked = self._checked if self._self_check else {}

    def _rerun(self, fetch: Fetch) -> None:
        """Run the real loader with every name. What is copied already comes as a placeholder."""
        loading, trace = self._loading, Trace()
        for tensor in self._drift.tensors:
            trace.own(tensor)

        def make(name: str) -> Tensor:
            if loading.resolve(name) in self.replayed:
                return self._assemble(name, fetch)
            return loading.placeholder(trace, name)

        try:
            self._load(make)
        except Untraceable as error:
            trace.doubt = str(error)
        finally:
            trace.finished = True
        done = [_moves_of(step) for step in trace.steps if not _is_idle(step)]
        if trace.doubt or None in done or _keys(done) != _keys(self._schedule.moves.values()):
            self._stale = True
            raise InstallFailed(
                "The loader did not do what it did when it was captured, so the model may hold "
                "a part of the version. It will be captured again."
            )

    def _still_holds(self) -> bool:
        """Whether the loader does as before, now that state which it can see has changed."""
        run = DryRun(self._loading, Trace())
        if run.error or run.trace.doubt:
            return False
        schedule, before = _Schedule(run), self._schedule
        try:
            refusals.check(run, schedule.needs.keys() | schedule.replayed, warn=False)
        except RefitError:
            return False
        if _outline(schedule) != _outline(before):
            return False
        before.rerun |= schedule.rerun
        self._drift = Drift(run, after=self._drift)
        return True

    def _compare(self, fetch: Fetch) -> None:
        """Run the real loader on real tensors, and raise if it changes what was installed."""
        installed = Contents(self._checked)
        try:
            self._load(self._source_for_comparison(fetch))
        except (RefitError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            self._disprove(f"fails on parts of tensors with {error!r}")
            raise
        if wrong := installed.changed():
            self._disprove("acts differently on placeholders and on tensors")
            raise InstallFailed(
                f"The self-check failed: the loader gives other values than the install did for "
                f"{messages.counted(wrong, 'tensor')}: {messages.listing(wrong)}. It acts "
                "differently on placeholders and on real tensors, or from one call to the next. "
                "The next update() gives it whole tensors, and leaves all the work to it."
            )

    def _disprove(self, reason: str) -> None:
        self._stale, self.disproved = True, reason
        self.on_disproved(reason)

    def _source_for_comparison(self, fetch: Fetch) -> Callable[[str], Tensor]:
        """Return a maker of real sources that pulls little again, and whose memory is soon free."""
        if self._self_check:
            return lambda name: self._assemble_in(None, name, fetch, marks=None)
        pool, marked = TensorPool(), set()

        def make(name: str) -> Tensor:
            source = self._loading.resolve(name)
            if source not in self.replayed:
                held = self._can_read_back(source)
                return self._assemble_in(pool, name, self._read_back if held else fetch)
            # Both loads would find zeros outside what was pulled, so one of each kind gets marks.
            kind = self._loading.catalog.tensors[source], tuple(self.needs.get(source, ()))
            marks = 0 if kind in marked else _MARKS
            marked.add(kind)
            return self._assemble_in(self._pool, name, fetch, marks)

        return make

    def _can_read_back(self, source: str) -> bool:
        """Whether the model holds enough of a source for the same copies to come of it again."""
        casts = {(m.source.dtype, m.target.dtype) for m in self._schedule.moves.get(source, ())}
        if len(casts) != 1 or source in self._schedule.overwritten:
            return False
        ((read, written),) = casts
        return lossless(read, written) or lossless(written, read)

    def _read_back(self, name: str, box: Box, into: Tensor) -> None:
        for installed, source in self.copies(name, box, into):
            once = tuple(slice(None if stride else 1) for stride in source.stride())  # if expanded
            source[once].copy_(installed[once])


def _whole(memory: Memory, dtype: torch.dtype) -> Tensor:
    assert memory.storage is not None
    return over(memory.storage, View(0, (0,), (1,)), dtype)


def _keys(groups: Iterable[list[_Move] | None]) -> set[object]:
    return {move.key for moves in groups for move in moves or ()}


def _outline(schedule: _Schedule) -> object:
    zeroed = set(map(_key_of, schedule.zeroed))
    return (
        schedule.needs,
        schedule.replayed,
        schedule.mutated,
        _keys(schedule.moves.values()),
        zeroed,
    )


def _checkable(run: DryRun) -> dict[str, Area]:
    """Find the model's tensors that a second load must leave as they are, unlike a counter."""
    first: dict[Memory, bool] = {}
    for step in run.trace.steps:
        for area in step.writes:
            first.setdefault(area.memory, step.replaces)
    return {
        name: area
        for name, area, parameter in run.model_tensors
        if first.get(area.memory, parameter) and area.in_memory
    }
