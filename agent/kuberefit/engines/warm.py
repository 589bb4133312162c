"""The warm route: an install that leaves the engine's reload out, but for the modules that need it.

Cached copies go straight into the live tensors, through maps where the engine has rearranged them,
and into shadows. What is gathered or derived from a shadow is made again when the shadow has
changed, or when it has changed itself. So nothing here rests on what the model is thought to hold.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import ExitStack
from functools import cache
from operator import getitem

import numpy as np
import torch
from torch import Tensor, nn

from kuberefit.engines.captured import Captured, Written
from kuberefit.engines.model import EngineModel
from kuberefit.engines.modules import LoadedModule, dense
from kuberefit.engines.state import Link
from kuberefit.inference.capture.addresses import addresses_kept
from kuberefit.inference.capture.recipe import Copy, Fetch
from kuberefit.inference.capture.slots import TensorSlot
from kuberefit.inference.layouts.maps import LayoutMap, Mapped
from kuberefit.inference.layouts.probes import Unmappable
from kuberefit.inference.layouts.spans import Digests, span_bytes
from kuberefit.tiles.boxes import Box
from kuberefit.tiles.tensors import TensorFingerprint


@cache
def _identity(shape: tuple[int, ...], itemsize: int) -> LayoutMap:
    shape = (*shape, 2 * itemsize)
    steps = np.cumprod((1, *shape[:0:-1]))[::-1]
    return LayoutMap(tuple(np.arange(n) * step for n, step in zip(shape, steps, strict=True)))


class Destinations:
    """The cached copies into some modules. To verify them, each is Mapped and none is a shadow."""

    def __init__(
        self,
        captured: Captured,
        modules: Iterable[LoadedModule],
        buffers: Iterable[Written] = (),
        *,
        to_verify: bool = False,
    ) -> None:
        self._captured = captured
        # For each of the twin's tensors. A tied one has each place once, by its address.
        self._places: dict[Written, dict[int, tuple[Tensor, LayoutMap | None, Hashable]]]
        self._places = defaultdict(dict)
        places = self._places
        for module in modules:
            assert module.layout
            for source, name, layout in module.layout.targets:
                written, live = module.written[source], span_bytes(module.live[name])
                if to_verify and layout is None:
                    form = dense(written.tensor)
                    shape = form.shape if form.is_contiguous() else (len(live) // form.itemsize,)
                    layout = _identity(tuple(shape) or (1,), form.itemsize)
                key = id(live) if to_verify else live.data_ptr()
                places[written][key] = live, layout, module
            for name, shadow in () if to_verify else module.shadows.items():
                places[module.written[name]][shadow.data_ptr()] = shadow, None, module
        for written in buffers:
            places[written][0] = written.tensor, None, None
        needs = captured.recipe.needs
        self.needs = {n: needs[n] for w in places for n in w.sources} if to_verify else needs

    def copies(self, name: str, box: Box, data: Tensor) -> list[Copy]:
        copies: list[Copy] = []
        for view, source in self._captured.recipe.copies(name, box, data):
            assert isinstance(view, Tensor)
            for written in self._captured.under(view):
                for live, layout, owner in self._places.get(written, {}).values():
                    if layout is None:
                        copies.append((written.relocated(view, live), source))
                    else:
                        within = written.relocated(view, torch.empty(0, device="meta"))
                        copies.append((Mapped(within, layout, live, owner), source))
        return copies


class WarmModel:
    """A model's loaded modules, once their layouts are known. They are in the engine's order."""

    def __init__(
        self,
        engine: EngineModel,
        captured: Captured,
        modules: Sequence[LoadedModule],
        buffers: Sequence[tuple[TensorSlot, Written]],
    ) -> None:
        self.engine, self.captured, self.modules, self.buffers = engine, captured, modules, buffers
        self._order = {module: number for number, module in enumerate(modules)}
        self._tree = _links_to(engine.model, (each.module for each in modules))
        self._reruns = [
            (part, [m for m in modules if not touched.isdisjoint(m.written.values())])
            for part in captured.recipe.reruns
            for touched in [{captured.tensors.get(n) for n in (*part.reads, *part.writes)}]
        ]
        # Mapped modules that take their own path at the next install, and why.
        self.pending: dict[LoadedModule, str] = {}
        # Mapped modules that the engine's steps have written since they were last verified.
        self.unverified: set[LoadedModule] = set()
        self.why_fetched = ""
        self._digests, self._held = Digests([]), np.zeros(0, np.int64)
        self._followed: list[tuple[LoadedModule, str, str]] = []
        self.note_changes()

    def note_changes(self) -> None:
        """Take in which modules are mapped. It comes before the first install after a change."""
        held = dict(zip(self._followed, self._held.tolist(), strict=True))
        self._unmapped = {module: module.reason for module in self.modules if not module.layout}
        self.mapped = [module for module in self.modules if module.layout]
        self._shown = [module for module in self.mapped if module.feeds_derived]
        # Each with the shadow from which it is made again, or "" if only the step makes it.
        followed: dict[tuple[LoadedModule, str, str], Tensor] = {}
        gathers = set()
        for module in self.mapped:
            assert module.layout
            gathers.update(module.layout.gathers)
            followed |= {(module, name, ""): shadow for name, shadow in module.shadows.items()}
            made = [(gather.source, gather.live) for gather in module.layout.gathers]
            made += [("", name) for name in module.layout.derived]
            followed |= {(module, source, name): module.live[name] for source, name in made}
        self._followed, self._digests = list(followed), Digests(list(followed.values()))
        now = zip(followed, self._digests().tolist(), strict=True)
        self._held = np.array([held.get(key, digest) for key, digest in now], np.int64)
        shadows = [shadow for module in self.mapped for shadow in module.shadows.values()]
        self.engine.shadow_bytes = sum(s.nbytes for s in shadows) + sum(g.nbytes for g in gathers)
        self.engine.unmapped = {module.path: why for module, why in self._unmapped.items()}
        self._note_places()

    def _note_places(self) -> None:
        slots = [slot for module in self.mapped for slot in module.slots]
        self._links = [*self._tree, *(link for module in self.mapped for link in module.links)]
        # A tuple's tensors cannot be replaced.
        slots = [slot for slot in (*slots, *(slot for slot, _ in self.buffers)) if len(slot.holder)]
        self._holders, self._keys = [slot.holder for slot in slots], [slot.key for slot in slots]
        with torch._C.DisableTorchFunction():
            self._fingerprint = TensorFingerprint.of([slot.tensor for slot in slots])

    def in_place(self) -> bool:
        """Whether the model still serves from the memory that the cached copies write."""
        if not all(map(Link.holds, self._links)):
            return False
        try:
            with torch._C.DisableTorchFunction():
                return self._fingerprint.matches(list(map(getitem, self._holders, self._keys)))
        except (LookupError, TypeError):
            return False

    def note_reload(self) -> None:
        """Take in a whole reload, which leaves the shadows behind. Raises Unmappable if it must."""
        for module in self.mapped:
            assert module.layout
            module.find_live()
            if any(target.map for target in module.layout.targets):
                self.unverified.add(module)
            if module.layout.derives_numbers:
                self.pending[module] = "the engine has reloaded it"
        if any(slot.now() is not slot.tensor for slot, _ in self.buffers):
            raise Unmappable("has replaced a buffer")
        if not all(map(Link.holds, self._tree)):
            raise Unmappable("has replaced a module")
        self._note_places()

    def install(self, copy: Callable[[], None], fetch: Fetch) -> bool:
        """Install a version, and return whether a module has turned out not to be mapped."""
        engine = self.engine
        with torch.no_grad(), addresses_kept(engine.places), engine.loadable():
            copy()
            for _, written in self.buffers:
                written.write_constants(written.tensor)
            changed = np.flatnonzero(self._digests() != self._held).tolist()
            for module, source in dict.fromkeys(self._followed[number][:2] for number in changed):
                if module not in self.pending and not (source and module.follow_shadow(source)):
                    self.pending[module] = f"its post-load step reads {source or 'its scales'}"
            own = self.pending | self._unmapped
            self.why_fetched = _explain(own)
            self._run_steps(own, fetch)
            if changed or self.pending:
                self._held = self._digests()
            engine.after_steps()
        engine.check_unloaded()
        rewritten, self.pending = [module for module in self.pending if module.layout], {}
        for module in rewritten:
            try:
                module.find_live()
                module.check_gathers()
                self.unverified.add(module)
            except Unmappable as error:
                module.unmap(f"its post-load step {error}")
        if rewritten:
            self._note_places()
        return not all(module.layout for module in rewritten)

    def _run_steps(self, own: Collection[LoadedModule], fetch: Fetch) -> None:
        """Go through a cold load's order, with as few modules in the loader's form as it allows."""
        engine, waiting = self.engine, sorted(own, key=self._order.__getitem__)
        last_part = {m: part for part, modules in self._reruns for m in modules}
        with ExitStack() as on_error:
            opened: dict[LoadedModule, ExitStack] = {}

            def begin(module: LoadedModule) -> ExitStack:
                if module not in opened:
                    opened[module] = on_error.enter_context(ExitStack())
                    opened[module].enter_context(module.own_path(fetch))
                return opened[module]

            for part, modules in self._reruns:
                for module in modules:
                    begin(module)
                self.captured.recipe.rerun(part, fetch, engine.loader(engine.model))
                for module in modules:
                    if last_part[module] is part and not module.feeds_derived:
                        begin(module).close()
            for module in waiting:
                if module.feeds_derived:
                    begin(module)
            with ExitStack() as showing:
                for module in self._shown:
                    if module not in opened:
                        showing.enter_context(module.shown())
                engine.before_steps()
            for module in waiting:
                begin(module).close()


def _links_to(model: nn.Module, modules: Iterable[nn.Module]) -> list[Link]:
    """Return the references that lead from the model to those modules."""
    above = {
        child: (parent, name)
        for parent in model.modules()
        for name, child in parent._modules.items()
    }
    links = []
    for module in modules:
        while module in above:
            parent, name = above.pop(module)
            links.append(Link(parent._modules, name, module))
            module = parent
    return links


def _explain(own: dict[LoadedModule, str]) -> str:
    """Name the largest of the modules that take their own path, with the reason."""
    if not own:
        return ""
    first = max(own, key=lambda module: sum(w.tensor.nbytes for w in module.written.values()))
    others = f", as do {len(own) - 1} other modules," if len(own) > 1 else ""
    return f"{first.path} takes the engine's own path{others} because {own[first]}"
