"""Captures an engine's model, and chooses between a whole reload and the warm route.

Once an install has begun the model is no longer whole, so no error may pass for a refusal.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from kuberefit.engines.captured import Captured
from kuberefit.engines.frozen import cannot_keep, matching
from kuberefit.engines.learning import learn_model, rehearse
from kuberefit.engines.model import EngineModel, Load, LoadAgain
from kuberefit.engines.modules import OnlyWhole
from kuberefit.engines.twin import TensorForm, make_twin
from kuberefit.engines.warm import Destinations, WarmModel
from kuberefit.errors import IncompleteRefit, InstallFailed, UnsupportedReshard
from kuberefit.inference.capture import capture
from kuberefit.inference.capture.recipe import Copy, Fetch, Route, Routed
from kuberefit.inference.capture.traced import Traced
from kuberefit.inference.layouts.probes import Unmappable
from kuberefit.net.protocol import some
from kuberefit.tiles.boxes import Box
from kuberefit.tiles.catalog import Catalog

log = logging.getLogger(__name__)


@dataclass
class _SwappableLoad:
    to: Load

    def __call__(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self.to(weights)

    @contextmanager
    def swapped(self, other: Load) -> Iterator[None]:
        own, self.to = self.to, other
        try:
            yield
        finally:
            self.to = own


@dataclass
class _WarmRoute:
    needs: dict[str, list[Box]]
    copies: Callable[[str, Box, Tensor], Sequence[Copy]]
    prove: Callable[[Fetch], None]
    install: Callable[[Callable[[], None], Fetch], None]


class EngineRecipe(Routed):
    """Wraps a recipe that was captured on the model's twin in the engine's reload steps.

    As a route it is the whole reload, after the first of which it learns the warm route. It uses
    the cached copies only if the model, once ready to load, lies exactly as the twin does.
    Otherwise the engine's loader does all the work, which is slower and always right.
    """

    def __init__(
        self, engine: EngineModel, catalog: Catalog, on_write: Callable[[], None], *, draft: bool
    ) -> None:
        self._engine, self._on_write = engine, on_write
        self._placement = engine.placement()
        twin = make_twin(
            engine.model, engine.blueprint, in_place=engine.in_place, substitute=engine.substitute
        )
        self._load = _SwappableLoad(engine.loader(twin))
        frozen = [*engine.frozen, *engine.optional(twin)]
        self._recipe = recipe = capture(
            twin,
            self._load,
            catalog,
            frozen=frozen,
            ignore=engine.ignore,
            unpadded=engine.unpadded,
            # A draft may be given its target's checkpoint, of which it takes one layer.
            is_models_own=not draft,
            bookkeeping=engine.bookkeeping,
            distrust=engine.distrust,
            watch=False,
        )
        recipe.on_disproved = partial(setattr, engine, "distrust")
        _check_kept(engine, self._unloaded)
        self.needs, self.unused, self.unplaced = recipe.needs, recipe.unused, recipe.unplaced
        self.needed_bytes = recipe.needed_bytes
        self._places = _places(twin)
        on_the_model = not any(parameter.is_meta for parameter in twin.parameters())
        self._copies = on_the_model and not recipe.replayed.issuperset(recipe.read)
        # None if the model has no warm route, whatever it holds.
        self._captured = Captured(recipe, twin, catalog) if isinstance(recipe, Traced) else None
        self._warm: WarmModel | None = None
        self._route: Route | None = None
        # Whether the last install has ended, and has left what a warm one can go on from.
        self._settled = False
        # Whether a module has been unmapped since the last rehearsal, and was never verified.
        self._unrehearsed = False
        self._verified: set[Hashable] = set()
        self._moved = False

    @property
    def _unloaded(self) -> list[str]:
        return matching(self._recipe.unwritten, self._engine.frozen) if self._engine.frozen else []

    def stale(self) -> bool:
        # A twin that the model has moved away from holds on to memory for nothing.
        abandoned = self._copies and not self._engine.in_place and self._warm is None
        disproved = bool(self._recipe.disproved)
        return abandoned or disproved or self._moved or self._engine.placement() != self._placement

    def spot_check_stale(self) -> bool:
        return self.stale()

    def prove(self, fetch: Fetch) -> None:
        self._recipe.prove(fetch)
        if doubt := self._recipe.unproved:
            raise IncompleteRefit(
                f"{doubt} To go without that proof, start the engine from its checkpoint, with "
                "KUBEREFIT_FROZEN='*'."
            )
        _check_kept(self._engine, self._unloaded)

    def check(self) -> None:
        self._recipe.check()

    def copies(self, name: str, box: Box, data: Tensor) -> Sequence[Copy]:
        return self._recipe.copies(name, box, data) if self._copies else []

    def route(self, intact: bool) -> Route:
        warm, route = self._warm, self._route
        if not (warm and route and intact and self._settled) or self._unrehearsed:
            return self
        ready = not warm.unverified and self._engine.intact() and warm.in_place()
        return route if ready else self

    def to_verify(self) -> Destinations | None:
        if not (warm := self._warm) or not warm.unverified:
            return None
        modules = [module for module in warm.mapped if module in warm.unverified]
        return Destinations(warm.captured, modules, to_verify=True)

    def verified(self, matched: set[Hashable], differing: set[Hashable]) -> None:
        assert self._warm
        wrong = [module for module in self._warm.mapped if module in differing]
        for module in wrong:
            module.unmap("its live bytes were not those of the version, as its probes had been")
        # The cached copies may be what is wrong, and its own path uses them too.
        self._unrehearsed |= not self._verified.issuperset(wrong)
        self._verified |= matched
        self._warm.unverified.clear()
        if wrong:
            self._renew_route()

    def damaged(self, owners: set[Hashable]) -> None:
        assert self._warm
        modules = (module for module in self._warm.mapped if module in owners)
        self._warm.pending |= dict.fromkeys(modules, "its padding has changed")

    def install(self, copy: Callable[[], None], fetch: Fetch) -> None:
        def reload() -> None:
            try:
                self._reload(copy, fetch)
            except LoadAgain:
                self._reload(copy, fetch)

        with self._writing():
            reload()
            with self._engine.loadable():
                has_steps = self._engine.post_load_steps() is not None
            if has_steps and self._captured:
                self._settle(self._captured, fetch, reload)
        self._settled = has_steps

    def _settle(self, captured: Captured, fetch: Fetch, reload: Callable[[], None]) -> None:
        """Make the warm route ready to go on from a whole reload."""
        try:
            if self._warm is None:
                self._warm = learn_model(self._engine, captured, fetch, reload)
                self._warm.unverified.update(self._warm.mapped)
                self._renew_route()
            else:
                self._warm.note_reload()
            if self._unrehearsed:
                rehearse(self._warm, (), fetch, reload)
                self._unrehearsed = False
                self._renew_route()
        except Unmappable:
            self._warm, self._route, self._moved = None, None, True
        except OnlyWhole as error:
            self._warm = self._route = self._captured = None
            self.why_fetched = f"the engine reloads the whole model, because {error}"
            log.warning("At each install %s.", self.why_fetched)

    def _install_warm(self, copy: Callable[[], None], fetch: Fetch) -> None:
        assert self._warm
        with self._writing():
            if self._warm.install(copy, fetch):
                self._renew_route()
        self._settled, self.why_fetched = True, self._warm.why_fetched

    def _renew_route(self) -> None:
        """Make a new route, since the copies of one must never change."""
        warm = self._warm
        assert warm
        warm.note_changes()
        places = Destinations(warm.captured, warm.mapped, (each for _, each in warm.buffers))
        self._route = _WarmRoute(self.needs, places.copies, self.prove, self._install_warm)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self._on_write()
        self._engine.unloaded, self._settled = self._unloaded, False
        if self._captured:
            self.why_fetched = ""
        try:
            yield
        except (IncompleteRefit, UnsupportedReshard) as refusal:
            # A refusal would mean an untouched model, but the engine has begun to unpack it.
            raise InstallFailed(str(refusal)) from refusal

    def _reload(self, copy: Callable[[], None], fetch: Fetch) -> None:
        engine = self._engine
        with torch.no_grad(), engine.keeping_tensors(), engine.reloading():
            as_captured = self._copies and self._places.items() <= _places(engine.model).items()
            if as_captured:
                # What is more than a copy goes through the model's own loader, not the twin's.
                with self._load.swapped(engine.loader(engine.model)):
                    self._recipe.install(copy, fetch)
            else:
                engine.in_place = False
                self._recipe.replay(fetch, engine.loader(engine.model))


def _check_kept(engine: EngineModel, unloaded: Sequence[str]) -> None:
    by_module = defaultdict(list)
    for name in unloaded:
        path, _, key = name.rpartition(".")
        by_module[path].append(key)
    for path, keys in by_module.items():
        if not engine.keeps(engine.module_at(path), keys):
            raise UnsupportedReshard(cannot_keep(some(f"{path}.{key}" for key in keys)))


def _places(model: nn.Module) -> dict[tuple[str, str], tuple[int, TensorForm]]:
    return {
        (prefix, name): (tensor.data_ptr(), TensorForm.of(tensor))
        for prefix, module in model.named_modules()
        for name, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and name not in module._non_persistent_buffers_set
    }
