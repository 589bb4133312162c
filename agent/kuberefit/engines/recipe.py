"""A recipe captured on a model's twin, installed between the engine's own reload steps."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from kuberefit.engines.twin import Layout
from kuberefit.geometry.box import Box

if TYPE_CHECKING:
    from kuberefit.capture import Recipe
    from kuberefit.engines.base import Engine
    from kuberefit.geometry.catalog import Catalog

Blocks = Mapping[str, Sequence[tuple[Box, Tensor]]]


class EngineRecipe:
    """Uses the cached copies only if the model, once ready to load, lies exactly as the twin does.

    Otherwise the engine's loader does all the work, which is slower and always right.
    """

    def __init__(
        self, engine: Engine, catalog: Catalog, twin: nn.Module, recipe: Recipe, placement: Hashable
    ) -> None:
        self.needs = recipe.needs
        self.needed_bytes = recipe.needed_bytes
        self.unused = recipe.unused
        self._engine = engine
        self._catalog = catalog
        self._recipe = recipe
        self._places = _places(twin)
        self._in_place = engine.in_place and not any(p.is_meta for p in twin.parameters())
        self._placement = placement

    def stale(self) -> bool:
        # A twin that the model has moved away from holds on to memory for nothing.
        abandoned = self._in_place and not self._engine.in_place
        return abandoned or self._engine.placement() != self._placement

    def bind(self, blocks: Blocks) -> Callable[[], None]:
        engine = self._engine
        copies = self._recipe.bind(blocks) if self._in_place else None

        def install() -> None:
            engine.installs += 1
            with torch.no_grad(), engine.reloading():
                if copies is not None and self._lies_as_captured():
                    copies()
                else:
                    engine.in_place = False
                    engine.loader(engine.model)(self._sources(blocks))

        return install

    def _lies_as_captured(self) -> bool:
        return self._places.items() <= _places(self._engine.model).items()

    def _sources(self, blocks: Blocks) -> Iterator[tuple[str, Tensor]]:
        """Full-shaped tensors, of which only the parts that the loader reads take up memory."""
        tensors, aliases = self._catalog.tensors, self._catalog.aliases
        for name in [*tensors, *aliases]:
            source = aliases.get(name, name)
            dtype, shape = tensors[source]
            full = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
            for box, data in blocks.get(source, ()) if source in self.needs else ():
                full[box.within(Box.whole(shape))] = data
            yield name, full


def _places(model: nn.Module) -> dict[tuple[str, str], tuple[int, Layout]]:
    return {
        (prefix, name): (tensor.data_ptr(), Layout.of(tensor))
        for prefix, module in model.named_modules()
        for name, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and name not in module._non_persistent_buffers_set
    }
