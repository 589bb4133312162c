"""Loads one live module alone: on probes, to learn its layout, or on a version, by its own path.

Either way the module gets fresh parameters in the loader's form, and the engine's real post-load
step runs on them. After a probe it refers to its old tensors again, but a step may have written
into some of those. So a module that has been probed must then take its own path once.
"""

from collections.abc import Hashable, Iterator, Mapping, Set
from contextlib import contextmanager
from enum import Enum
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from kuberefit.engines.captured import Written
from kuberefit.engines.model import EngineModel
from kuberefit.engines.state import Bounds, Link, ModuleState
from kuberefit.engines.twin import TensorForm, own_parameters, stand_in
from kuberefit.inference.capture.recipe import Fetch
from kuberefit.inference.capture.slots import TensorSlot
from kuberefit.inference.layouts.learner import ModuleLayout, Target, Values, learn
from kuberefit.inference.layouts.probes import Source, Unmappable, is_small
from kuberefit.inference.layouts.spans import BITS, Span, arrangement, laid_over, span_bytes
from kuberefit.inference.layouts.watch import Collective, StepWatch


class OnlyWhole(Exception):
    """The model can be brought to a version only by a whole reload. The message says why."""


def dense(tensor: Tensor) -> Tensor:
    """Return a tensor with its axes in the order in which they lie in memory."""
    return tensor.permute(sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis]))


class LoadedModule:
    """A module that the loader writes, and how a warm install reaches its live tensors."""

    def __init__(
        self, engine: EngineModel, path: str, module: nn.Module, bounds: Bounds, *, has_step: bool
    ) -> None:
        self._engine, self._bounds = engine, bounds
        self.path, self.module, self.has_step = path or "The model", module, has_step
        self.written: dict[str, Written] = {}
        # It has a layout, or else the reason why it takes its own path at every install.
        self.layout: ModuleLayout | None = None
        self.reason = ""
        # The tensors of the layout's arrangement, and where the module has them.
        self.live: Values = {}
        self.slots: list[TensorSlot] = []
        # The way from the module to the objects that have those slots.
        self.links: list[Link] = []
        # Copies of the small parameters from which live tensors are made, in the loader's form.
        self.shadows: Values = {}
        self.feeds_derived = has_step and engine.feeds_derived(module)
        self._prefix = f"{path}." if path else ""

    @cached_property
    def blueprint(self) -> Mapping[str, Tensor]:
        return self._engine.blueprint(self.module)

    @cached_property
    def device(self) -> torch.device:
        """Where its largest tensor lies, or else the model."""
        own = sorted(self.readable(self.state()).values(), key=lambda tensor: -tensor.nbytes)
        tensors = chain(own, self._engine.model.parameters())
        return next(each.device for each in tensors if each.numel() and not each.is_meta)

    def state(self) -> ModuleState:
        return ModuleState(self.module, self._bounds)

    def kind(self) -> Hashable:
        """Return what modules share if the engine repacks them alike, as far as that shows."""
        state = self.state()
        flags = {n: v for n, v in state.numbers.items() if isinstance(v, bool | Enum | None)}
        forms = {name: (TensorForm.of(t), t.device) for name, t in state.tensors.items()}
        wanted = {name: TensorForm.of(like) for name, like in self.blueprint.items()}
        outlines = {name: written.outline for name, written in self.written.items()}
        parts = state.types, flags, forms, wanted, outlines
        return tuple(frozenset(part.items()) for part in parts)

    def readable(self, state: ModuleState) -> Values:
        """Leave out what may be a KV cache, which can be asleep while the weights are not."""
        most = max((like.nbytes for like in self.blueprint.values()), default=0)
        tensors = state.tensors.items()
        return {n: t for n, t in tensors if state.slots[n].parameter or t.nbytes <= most}

    def made_storages(self) -> set[int]:
        """Return the storages of its tensors, among which are those that its step has made."""
        return {Span.of(each).storage for each in self.readable(self.state()).values()}

    # Learning

    def as_loaded(self) -> ModuleLayout:
        """Return the layout of a module with no step, which has its parameters as they are."""
        names = [name for name, written in self.written.items() if written.sources]
        placed = {n: arrangement({n: self.blueprint[n]})[n] for n in names}
        return ModuleLayout([Target(name, name) for name in names], placed)

    def repeats(self, layout: ModuleLayout) -> bool:
        """Whether a large tensor begins with equal slices, as zeros or copies of one expert do.

        Such a version would agree with a wrong map too, so it cannot verify another module's.
        """
        tensors, likes = self.state().tensors, self.blueprint.values()
        large = (t.live for t in layout.targets if not is_small(self.blueprint[t.source], likes))
        return any(
            torch.equal(bits.select(axis, 0), bits.select(axis, 1))
            for bits in (tensors[n].view(BITS[tensors[n].itemsize]) for n in large if n in tensors)
            for axis, length in enumerate(bits.shape)
            if length > 1
        )

    def learn(self, fetch: Fetch, weights: Set[int], *, stable_scales: bool) -> ModuleLayout:
        """Probe the step. `weights` has the storages of all the model's loaded tensors."""
        loaded = {name: written for name, written in self.written.items() if written.sources}
        likes, sources = [self.blueprint[name] for name in loaded], {}
        for name, written in loaded.items():
            if not dense(blank := self._blank(name)).is_contiguous():
                raise Unmappable(f"is given a {name} with gaps")
            real = dense(self._loaded(name, fetch)) if is_small(blank, likes) else None
            sources[name] = Source(dense(blank), written.indices(dense(blank)), real)
            del blank
        before = self.state()
        # A first probe decides which of the module's tensors count.
        names: list[str] = []

        def step(values: Values) -> tuple[Values, Mapping[str, object]]:
            try:
                if names:
                    self._put_copies(values)
                    self._engine.run_step(self.module)
                else:
                    names.extend(self._watch_step(values, before, weights))
                after = self.state()
            finally:
                before.restore()
            tensors = after.tensors
            new = tensors.keys() - before.slots.keys()
            return {n: tensors[n] for n in new.union(names) & tensors.keys()}, after.numbers

        return learn(step, sources, stable_scales=stable_scales)

    def _watch_step(self, values: Values, before: ModuleState, weights: Set[int]) -> set[str]:
        """Run the step under a watch, and name the tensors that it may have written."""
        self._put_copies(values)
        watch = StepWatch()
        watch.follow(self.module._parameters[name] for name in values)
        try:
            with watch:
                self._engine.run_step(self.module)
        except Collective as call:
            # Every rank must then run it, whichever of them has a change for it.
            raise OnlyWhole(f"the post-load step of {self.path} calls {call}") from None
        after = self.state()
        old = {noted.layout[0] for noted in before.noted.values() if noted.slot.parameter}
        if old & weights & watch.read - watch.written:
            raise OnlyWhole(f"the post-load step of {self.path} reads what its last run has left")
        if weights & (watch.read | watch.written) - old:
            raise Unmappable("uses another module's weights")
        if watch.keeps_more_than(after.tensors.values()):
            raise Unmappable("keeps a copy of the weights outside the module's tensors")
        return {*self.readable(after)} | {
            name
            for name, noted in after.noted.items()
            if noted.layout[0] in watch.written
            or name not in before.noted
            or noted.layout != before.noted[name].layout
        }

    def adopt(self, layout: ModuleLayout, fetch: Fetch) -> None:
        """Take a layout, just after the engine's reload. Raises Unmappable if it does not fit."""
        self.layout = layout
        self.find_live()
        if self.feeds_derived:
            same = {target.source for target in layout.targets if target.map is None}
            mapped = {target.source for target in layout.targets} - same
            if mapped:
                raise Unmappable(f"rearranges {min(mapped)}, which the model's hooks read first")
        self.shadows = {name: self._loaded(name, fetch) for name in layout.shadowed}
        self.check_gathers()

    def find_live(self) -> None:
        """Find the layout's tensors, which a step may have handed to new objects."""
        assert self.layout
        wanted = self.layout.arrangement
        if self.has_step:
            state = self.state()
            slots, tensors = state.slots, state.tensors
            self.links = state.links_to(wanted)
            found = arrangement({name: tensors[name] for name in wanted.keys() & tensors.keys()})
        else:
            holder, own = self.module._parameters, own_parameters(self.module)
            slots = {name: TensorSlot(name, holder, name, own[name], True) for name in own}
            tensors = {name: own[name].data for name in own if not own[name].is_meta}
            found = {n: p for n in tensors for p in arrangement({n: tensors[n]}).values()}
        if odd := [name for name, place in wanted.items() if found.get(name) != place]:
            raise Unmappable(f"leaves {odd[0]} in another form than the engine's reload does")
        if any(Span.of(tensors[name]) != Span.of(old) for name, old in self.live.items()):
            raise Unmappable("has moved its tensors")
        self.live = self.live or {name: tensors[name] for name in wanted}
        self.slots = [slots[name] for name in wanted]

    def check_gathers(self) -> None:
        for gather in self.layout.gathers if self.layout else ():
            if not gather.holds(dense(self.shadows[gather.source]), self.live[gather.live]):
                raise Unmappable(f"does more to {gather.source} than probes have shown")

    def unmap(self, reason: str) -> None:
        self.layout, self.reason = None, reason
        self.live, self.slots, self.links, self.shadows = {}, [], [], {}

    # Installing

    def follow_shadow(self, name: str) -> bool:
        """Rewrite what is gathered from a shadow. Return False if the step must run instead."""
        assert self.layout
        if not self.layout.gathers_hold(name, values := dense(self.shadows[name])):
            return False
        for gather in self.layout.gathers:
            if gather.source == name:
                with torch.inference_mode():
                    gather.write(values, self.live[gather.live])
        return True

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Have a mapped module's parameters in the loader's form for a while, to be read."""
        assert self.layout
        holder: dict[str, Any] = self.module._parameters
        before = dict(holder)
        same = {t.source: self.live[t.live] for t in self.layout.targets if t.map is None}
        for name, memory in (same | self.shadows).items():
            holder[name] = stand_in(like := self.blueprint[name], laid_over(memory, like))
        try:
            yield
        finally:
            holder.clear()
            holder.update(before)

    @contextmanager
    def own_path(self, fetch: Fetch) -> Iterator[None]:
        """Give the module fresh parameters with the version's cached copies. Then run its step."""
        state, holder = self.state(), self.module._parameters
        before = dict(holder)
        try:
            self._put({name: self._loaded(name, fetch) for name in self.blueprint})
            yield
            if self.has_step:
                self._engine.run_step(self.module)
            # What the step has not made again is the work of the model's hooks.
            made = {*self.blueprint, *vars(self.module), *self.module._buffers} - holder.keys()
            after = {name: old for name, old in before.items() if name not in made} | holder
            holder.clear()
            holder.update(after)
            state.take_values_of(self.state())
        except BaseException:
            state.restore()
            raise

    def _blank(self, name: str) -> Tensor:
        """Make a parameter's data as it is before its cached copies."""
        like, live = self.blueprint[name], self.module._parameters.get(name)
        data = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=self.device)
        written = self.written.get(name)
        # A single number that no source has is a mark for the step, unless it is frozen.
        unloaded = self._prefix + name in self._engine.unloaded
        stays = unloaded or (written is None and (like.numel() > 1 or not self.has_step))
        if stays and live is not None and TensorForm.of(live) == TensorForm.of(like):
            data.copy_(live.data)
        else:
            self._engine.fill(self.module, name, data)
        if written:
            written.write_constants(data)
        return data

    def _loaded(self, name: str, fetch: Fetch) -> Tensor:
        data = self._blank(name)
        if written := self.written.get(name):
            written.load(data, fetch)
        return data

    def _put_copies(self, values: Values) -> None:
        copies = {n: laid_over(span_bytes(v).clone(), self.blueprint[n]) for n, v in values.items()}
        self._put({n: copies[n] if n in copies else self._blank(n) for n in self.blueprint})

    def _put(self, values: Values) -> None:
        """Give the module just these parameters, as before a cold load."""
        holder: dict[str, Any] = self.module._parameters
        for name in [name for name, parameter in holder.items() if parameter is not None]:
            del holder[name]
        for name, data in values.items():
            vars(self.module).pop(name, None)
            self.module._buffers.pop(name, None)
            holder[name] = stand_in(self.blueprint[name], data)
