"""A recipe captured on a model's twin, installed between the engine's own reload steps."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from kuberefit.capture import capture
from kuberefit.capture.recipes.recipe import Fetch
from kuberefit.engines.model import EngineModel, Load, LoadAgain
from kuberefit.engines.twin import TensorForm, make_twin
from kuberefit.errors import IncompleteRefit, InstallFailed, UnsupportedReshard
from kuberefit.geometry.box import Box
from kuberefit.geometry.catalog import Catalog


@dataclass
class _SwappableLoad:
    to: Load

    def __call__(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self.to(weights)


class EngineRecipe:
    """Uses the cached copies only if the model, once ready to load, lies exactly as the twin does.

    Otherwise the engine's loader does all the work, which is slower and always right.
    """

    def __init__(self, engine: EngineModel, catalog: Catalog, on_write: Callable[[], None]) -> None:
        self._engine, self._on_write = engine, on_write
        self._placement = engine.placement()
        twin = make_twin(
            engine.model, engine.blueprint, in_place=engine.in_place, substitute=engine.substitute
        )
        load = _SwappableLoad(engine.loader(twin))
        frozen = [*engine.frozen, *engine.optional(twin)]
        recipe = capture(twin, load, catalog, frozen=frozen, bookkeeping=engine.bookkeeping)
        self._recipe = recipe
        self.needs, self.unused = recipe.needs, recipe.unused
        self.needed_bytes = recipe.needed_bytes
        self._places = _places(twin)
        on_the_model = not any(parameter.is_meta for parameter in twin.parameters())
        self._copies = on_the_model and not recipe.replayed.issuperset(recipe.read)
        if self._copies:
            # What is more than a copy goes through the model's own loader, not the twin's.
            load.to = engine.loader(engine.model)

    def stale(self) -> bool:
        # A twin that the model has moved away from holds on to memory for nothing.
        abandoned = self._copies and not self._engine.in_place
        return abandoned or self._engine.placement() != self._placement

    def stale_at_a_glance(self) -> bool:
        return self.stale()

    def prove(self, fetch: Fetch) -> None:
        self._recipe.prove(fetch)

    def copies(self, name: str, box: Box, data: Tensor) -> list[tuple[Tensor, Tensor]]:
        return self._recipe.copies(name, box, data) if self._copies else []

    def install(self, copy: Callable[[], None], fetch: Fetch) -> None:
        self._on_write()
        try:
            try:
                self._reload(copy, fetch)
            except LoadAgain:
                self._reload(copy, fetch)
        except (IncompleteRefit, UnsupportedReshard) as refusal:
            # A refusal would mean an untouched model, but the engine has begun to unpack it.
            raise InstallFailed(str(refusal)) from refusal

    def _reload(self, copy: Callable[[], None], fetch: Fetch) -> None:
        engine = self._engine
        with torch.no_grad(), engine.reloading():
            if self._copies and self._places.items() <= _places(engine.model).items():
                self._recipe.install(copy, fetch)
            else:
                engine.in_place = False
                self._recipe.replay(fetch, engine.loader(engine.model))


def _places(model: nn.Module) -> dict[tuple[str, str], tuple[int, TensorForm]]:
    return {
        (prefix, name): (tensor.data_ptr(), TensorForm.of(tensor))
        for prefix, module in model.named_modules()
        for name, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and name not in module._non_persistent_buffers_set
    }
