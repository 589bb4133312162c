"""Installs as a loader does whose every step was seen. `plan` and `schedule` say what it does.

Cached copies stand in for the loader, which can go wrong in two ways. The model, or state that the
loader reads, may change after the capture, and `drift` watches for that. The loader may also treat
real tensors otherwise than placeholders. So unless it is kuberefit's own, the first install runs it
on real tensors too, and compares the results.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial

import torch
from torch import Tensor

from kuberefit.errors import InstallFailed, RefitError
from kuberefit.inference.capture import coverage, messages, shapes, tables
from kuberefit.inference.capture.comparison import Contents
from kuberefit.inference.capture.drift import Drift
from kuberefit.inference.capture.dryrun import DryRun
from kuberefit.inference.capture.plan import Plan
from kuberefit.inference.capture.questions import Answers, Unsettled, answers_of
from kuberefit.inference.capture.recipe import Copy, Fetch, ProofFetch, Recipe
from kuberefit.inference.capture.reruns import Rerun, Sources
from kuberefit.inference.capture.schedule import Move, is_fill, is_idle, moves_of
from kuberefit.inference.capture.simplify import simplified
from kuberefit.inference.capture.trace import (
    Area,
    Memory,
    Trace,
    Untraceable,
    boxes_of,
    bytes_of,
    lossless,
    over,
    strided,
    view_of,
)
from kuberefit.inference.capture.weights import Load, TensorPool
from kuberefit.inference.layouts.maps import Mapped
from kuberefit.inference.layouts.spans import BITS
from kuberefit.tiles import accelerators
from kuberefit.tiles.boxes import Box, BoxIndex
from kuberefit.tiles.views import View

# How many elements of a source are marked, to show a loader that reads more than was pulled. Each
# takes a page of memory at most.
_MARKS = 1024


class Traced(Recipe):
    """Does a loader's copies and fills, and runs it for the rest. Raises as `Plan` does."""

    def __init__(self, run: DryRun, self_check: bool) -> None:
        self._plan = plan = Plan(run, warn=True)
        super().__init__(run := plan.take_run())
        self._schedule = schedule = plan.schedule
        self._rerun_as(plan)
        # The bytes of the sources that the loader asks about, when its answers were last checked.
        self._answered: list[bytes] = []
        self.unused = plan.unused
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
        self._volatile = consulted.reads_files or (consulted.looks_for_files and not plan.rerun)
        self._volatile |= run.trace.indexed and consulted.reaches_unwatched_values(run.trace.model)
        self._whole: Callable[[Memory, torch.dtype], Tensor] = cache(_whole)

    @property
    def sources(self) -> dict[str, Sources]:
        """What the model's tensors are made from, by their names."""
        return self._plan.sources

    @property
    def reruns(self) -> list[Rerun]:
        """The work that takes the real loader. The first call may take a dry run."""
        return self._plan.parts

    def rerun(self, part: Rerun, fetch: Fetch, load: Load) -> None:
        """Do that work through `load`, on a model whose cached copies and fills are done."""
        self._call(load, lambda name: self._assemble(name, fetch), part.names)

    def fills(self) -> list[tuple[Tensor, complex]]:
        """Return the views of the model that the loader fills, each with its number."""
        return [(area.live(), value) for area, value in self._schedule.fills]

    def prove(self, fetch: Fetch) -> None:
        super().prove(fetch)
        sources, values = self._plan.steering.sources, {}
        if self._answered and isinstance(fetch, ProofFetch) and fetch.unchanged(sources):
            return
        for name in sources:
            dtype, shape = self._loading.catalog.tensors[name]
            values[name] = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
            fetch(name, Box.whole(shape), values[name])
        now = [bytes_of(own.untyped_storage()).numpy().tobytes() for own in values.values()]
        try:
            if now != self._answered:
                self._plan.check_answers(values)
        except Unsettled:
            self._disprove("lets small tensors steer more than its capture showed")
            raise InstallFailed(
                "The values of this version make the loader do what its capture did not show. The "
                "model is intact, and the next update() leaves all the work to the loader."
            ) from None
        self._answered = now

    def stale(self) -> bool:
        self._stale = self._stale or self._drift.moved()
        if not self._stale and (self._drift.changed() or self._volatile):
            with accelerators.visiting(self._drift.devices):
                self._stale = not self._still_holds()
        return self._stale

    def spot_check_stale(self) -> bool:
        drift = self._drift
        doubt = self._stale or drift.spot_check_moved() or drift.spot_check_changed()
        return doubt and self.stale()

    def copies(self, name: str, box: Box, data: Tensor) -> list[Copy]:
        pairs: list[Copy] = []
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
            target = partial(strided, self._whole(move.target.memory, dtype))
            for lattice in move.lattices() or ():
                for part in lattice.clip(within):
                    source, to = part.views(holder, within.offset)
                    pairs.append(
                        (_mapped(move, to) if move.offsets else target(to), strided(values, source))
                    )
        return pairs

    def _moves_from(self, name: str, box: Box) -> list[Move]:
        """Return at least the moves that read from that box of a source."""
        moves = self._schedule.moves.get(name, [])
        if len(moves) < 2:
            return moves
        if name not in self._reads:
            read = [(n, own) for n, move in enumerate(moves) for own in boxes_of(move.source)[0]]
            self._reads[name] = [n for n, _ in read], BoxIndex([own for _, own in read])
        readers, index = self._reads[name]
        return [moves[n] for n in dict.fromkeys(readers[found] for found in index.meeting(box))]

    @cached_property
    def _fills(self) -> tuple[list[Tensor], list[tuple[Tensor, complex]]]:
        """The views to zero, which is one call, and the other fills."""
        fills = self.fills()
        # As integers, since that call has no GPU kernel for 8-bit floats.
        zeros = [view.view(BITS.get(view.itemsize, view.dtype)) for view, to in fills if not to]
        return zeros, [(view, value) for view, value in fills if value]

    def _finish(self, fetch: Fetch) -> None:
        zeros, others = self._fills
        with torch.inference_mode():
            if zeros:
                torch._foreach_zero_(zeros)
            for view, value in others:
                view.fill_(value)
        if self._runs_loader:
            self._rerun(fetch)
        if self._runs_loader or self._schedule.fills:
            accelerators.synchronize(self._drift.devices)
        if self._checked:
            self._compare(fetch)
            self._checked = self._checked if self._self_check else {}

    def _rerun_as(self, plan: Plan) -> None:
        self._runs_loader, self._given = plan.rerun, plan.given
        self._names: Sequence[str] = self._loading.names
        if plan.given is not None:
            self._names = self._loading.names_of([plan.given])[0] if plan.given else ()

    def _rerun(self, fetch: Fetch) -> None:
        """Run the real loader. A source that is copied already is a placeholder, or left out."""
        loading, trace, schedule = self._loading, Trace(), self._schedule
        trace.follows_tables = loading.watch
        for tensor in self._drift.tensors:
            trace.own(tensor)

        def make(name: str) -> Tensor:
            if loading.resolve(name) in self.replayed:
                return self._assemble(name, fetch)
            return loading.placeholder(trace, name)

        try:
            self._load(make, self._names)
        except Untraceable as error:
            trace.doubt = str(error)
        finally:
            trace.finished = True
        steps = simplified(trace.steps, (), asks=True)
        done = [moves_of(step) for step in steps if not (is_idle(step) or is_fill(step))]
        expected = schedule.keys(schedule.moves if self._given is None else self._given)
        if trace.doubt or None in done or {m.key for own in done for m in own or ()} != expected:
            self._stale = True
            raise InstallFailed(
                "The loader did not do what it did when it was captured, so the model may hold "
                "a part of the version. It will be captured again."
            )

    def _still_holds(self) -> bool:
        """Whether the loader does as before, now that state which it can see has changed."""
        run = DryRun(self._loading, Trace(answers=Answers()))
        if (run.error or run.trace.doubt) and not answers_of(run).sites:
            return False
        try:
            plan = Plan(run, warn=False)
        except (RefitError, Unsettled):
            return False
        same = plan.steering == self._plan.steering
        if not same or plan.schedule.outline() != self._schedule.outline():
            return False
        # What the loader once had to do, such as dropping a cache, it may have to do again.
        before, now = self._given, plan.given
        if plan.rerun and before is not None:
            if now is None or now >= before:
                self._rerun_as(plan)
            elif not now <= before:
                return False
        self._drift, self._answered = Drift(plan.take_run(), after=self._drift), []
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
        moves = self._schedule.moves.get(source, ())
        casts = {(move.source.dtype, move.target.dtype) for move in moves}
        if len(casts) != 1 or source in self._schedule.overwritten:
            return False
        if source in self._plan.steering.sources or any(move.offsets for move in moves):
            return False
        ((read, written),) = casts
        return lossless(read, written) or lossless(written, read)

    def _read_back(self, name: str, box: Box, into: Tensor) -> None:
        for installed, source in self.copies(name, box, into):
            assert isinstance(installed, Tensor)
            once = tuple(slice(None if stride else 1) for stride in source.stride())  # if expanded
            source[once].copy_(installed[once])


def _whole(memory: Memory, dtype: torch.dtype) -> Tensor:
    assert memory.storage is not None
    return over(memory.storage, View(0, (0,), (1,)), dtype)


def _mapped(move: Move, to: View) -> Mapped:
    (memory, _, dtype), offsets = move.target, move.offsets
    assert memory.storage is not None and offsets is not None
    live = bytes_of(memory.storage)[offsets.base * dtype.itemsize : offsets.end * dtype.itemsize]
    layout = tables.layout_map(offsets.packed, dtype.itemsize)
    return Mapped(shapes.meta_at(to, dtype), layout, live, owner=(memory, offsets.base))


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
