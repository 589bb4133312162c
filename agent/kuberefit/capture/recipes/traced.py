"""The recipe for a loader whose every step was seen."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache

import torch
import xxhash
from torch import Tensor

from kuberefit import accelerators
from kuberefit.capture import messages
from kuberefit.capture.isolation.dryrun import DryRun
from kuberefit.capture.recipes import refusals
from kuberefit.capture.recipes.drift import Drift
from kuberefit.capture.recipes.recipe import Fetch, Recipe
from kuberefit.capture.recipes.tiers import Move, Tiers, is_idle, key_of, moves_of
from kuberefit.capture.tracing.memory import Area, Memory, boxes_of, over, strided, view_of
from kuberefit.capture.tracing.trace import Trace, Untraceable, bytes_of
from kuberefit.errors import InstallFailed, RefitError
from kuberefit.geometry.box import Box, BoxIndex
from kuberefit.geometry.view import View


class Traced(Recipe):
    def __init__(self, run: DryRun, self_check: bool) -> None:
        super().__init__(run)
        self._tiers = tiers = Tiers(run)
        self.unused = refusals.check(run, tiers.needs.keys() | tiers.replayed)
        equal = run.loading.equal.items()
        self.needs = tiers.needs | {
            name: tiers.needs[to] for name, to in equal if to in tiers.needs
        }
        self.needed_bytes = tiers.needed_bytes
        self.replayed = frozenset(tiers.replayed)
        self._mutated = tiers.mutated
        self._drift = Drift(run)
        self._strayed = False
        # For a source with several moves: the boxes that they read, and each one's move.
        self._reads: dict[str, tuple[list[int], BoxIndex]] = {}
        self._checked = _checkable(run) if self_check else {}
        self._whole: Callable[[Memory, torch.dtype], Tensor] = cache(_whole)

    def stale(self) -> bool:
        self._strayed = self._strayed or self._drift.moved()
        if not self._strayed and self._drift.changed():
            self._strayed = not self._still_holds()
        return self._strayed

    def stale_at_a_glance(self) -> bool:
        drift = self._drift
        doubt = self._strayed or drift.moved_at_a_glance() or drift.changed_at_a_glance()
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

    def _moves_from(self, name: str, box: Box) -> list[Move]:
        """At least those that read from that box of a source."""
        moves = self._tiers.moves.get(name, [])
        if len(moves) < 2:
            return moves
        if name not in self._reads:
            read = [(n, own) for n, move in enumerate(moves) for own in boxes_of(move.source)[0]]
            self._reads[name] = [n for n, _ in read], BoxIndex([own for _, own in read])
        readers, index = self._reads[name]
        return [moves[n] for n in dict.fromkeys(readers[found] for found in index.meeting(box))]

    def _finish(self, fetch: Fetch) -> None:
        tiers = self._tiers
        if tiers.rerun:
            self._rerun(fetch)
        elif tiers.zeroed:
            with torch.inference_mode():
                for area in tiers.zeroed:
                    area.live().zero_()
        if tiers.rerun or tiers.zeroed:
            accelerators.synchronize(self._drift.devices)
        if self._checked:
            self._self_check(fetch)

    def _rerun(self, fetch: Fetch) -> None:
        """The real loader, with every name. What is copied already arrives as a placeholder."""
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
        done = [moves_of(step) for step in trace.steps if not is_idle(step)]
        if trace.doubt or None in done or _keys(done) != _keys(self._tiers.moves.values()):
            self._strayed = True
            raise InstallFailed(
                "The loader did not do what it did when it was captured, so the model may hold "
                "a part of the version. It will be captured again."
            )

    def _still_holds(self) -> bool:
        """Whether the loader does as before, now that state which it can see has changed."""
        run = DryRun(self._loading, Trace())
        if run.error or run.trace.doubt:
            return False
        tiers, before = Tiers(run), self._tiers
        try:
            refusals.check(run, tiers.needs.keys() | tiers.replayed, warn=False)
        except RefitError:
            return False
        if _outline(tiers) != _outline(before):
            return False
        before.rerun |= tiers.rerun
        self._drift = Drift(run, after=self._drift)
        return True

    def _self_check(self, fetch: Fetch) -> None:
        installed = {name: _digest(area) for name, area in self._checked.items()}
        self._load(lambda name: self._assemble(name, fetch, fill=True))
        if wrong := [n for n, area in self._checked.items() if _digest(area) != installed[n]]:
            self._strayed = True
            raise InstallFailed(
                f"The self-check failed: the loader gives other values than the install did for "
                f"{messages.counted(wrong, 'tensor')}: {messages.listing(wrong)}. It acts "
                "differently on placeholders and on real tensors, or from one call to the next."
            )


def _whole(memory: Memory, dtype: torch.dtype) -> Tensor:
    assert memory.storage is not None
    return over(memory.storage, View(0, (0,), (1,)), dtype)


def _keys(groups: Iterable[list[Move] | None]) -> set[object]:
    return {move.key for moves in groups for move in moves or ()}


def _outline(tiers: Tiers) -> object:
    zeroed = set(map(key_of, tiers.zeroed))
    return tiers.needs, tiers.replayed, tiers.mutated, _keys(tiers.moves.values()), zeroed


def _checkable(run: DryRun) -> dict[str, Area]:
    """The model's tensors that a second load must leave as they are, which a counter is not."""
    first: dict[Memory, bool] = {}
    for step in run.trace.steps:
        for area in step.writes:
            first.setdefault(area.memory, step.replaces)
    return {
        name: area
        for name, area, parameter in run.held
        if first.get(area.memory, parameter) and not area.view.empty
    }


def _digest(area: Area) -> int:
    data = area.live().cpu().clone(memory_format=torch.contiguous_format)
    return xxhash.xxh3_128_intdigest(bytes_of(data.untyped_storage()).numpy().data)
