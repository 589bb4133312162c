"""Refits adapters. Each rank keeps one whole, and hands it to the engine as if from disk."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kuberefit.engines.bases import EngineBase
from kuberefit.errors import IncompleteRefit, InstallFailed, UnsupportedReshard
from kuberefit.inference.capture import capture
from kuberefit.inference.capture.adapter_settings import START, decisive
from kuberefit.inference.capture.bases import BaseCheck
from kuberefit.inference.capture.names import is_allowed, matches
from kuberefit.inference.capture.recipe import Copy, Fetch
from kuberefit.tiles.boxes import Box
from kuberefit.tiles.catalog import Catalog

MERGE = "Leave out adapter= to have Publisher merge it."


class Adapter(NamedTuple):
    """What PEFT would have saved, and the name under which it is served."""

    name: str
    config: dict[str, Any]
    tensors: dict[str, Tensor]


class AdapterSlots(ABC):
    """Where one rank of an engine keeps the adapters that it serves."""

    # The layers to which it applies them, if the engine has any to read.
    base: EngineBase | None = None
    # The settings, beside the rank and alpha, with which the engine computes as PEFT does.
    settings: tuple[str, ...] = ()

    @abstractmethod
    def check(self, adapter: Adapter) -> None:
        """Raise UnsupportedReshard unless the engine would compute what PEFT does.

        The tensors are on the meta device, and the engine may be serving on another thread.
        """

    @abstractmethod
    def load(self, adapter: Adapter) -> None:
        """Replace any adapter of that name. The engine may keep and change the tensors."""

    @abstractmethod
    def unload(self, name: str) -> None:
        """Free the adapter that `load` has put under that name, if there is one."""


class AdapterRecipe:
    """Refits a copy of the adapter in host memory, where it is patched and checked as any model.

    `check_base` raises if the engine has no base to serve it on.
    """

    def __init__(
        self,
        slots: AdapterSlots,
        name: str,
        catalog: Catalog,
        check_base: Callable[[], None],
        on_write: Callable[[], None],
        ignore: Sequence[str] = (),
    ) -> None:
        self._check_base = check_base
        check_base()
        self._slots, self._name, self._catalog, self._on_write = slots, name, catalog, on_write
        self._tensors = {
            name: nn.Parameter(torch.zeros(shape, dtype=getattr(torch, dtype), device="cpu"), False)
            for name, (dtype, shape) in catalog.tensors.items()
            if not matches(name, ignore)
        }
        blank = self._adapter(lambda tensor: tensor.to("meta"))
        check_settings(blank, slots.settings, ignore)
        slots.check(blank)
        read = slots.base.reader(catalog) if slots.base else lambda _: None
        self._compare_base = BaseCheck(catalog, read, ignore)
        self._recipe = recipe = capture(
            nn.ParameterList(self._tensors.values()), self._load, catalog, ignore=ignore
        )
        self.needs, self.unused, self.unplaced = recipe.needs, recipe.unused, recipe.unplaced
        self.needed_bytes = recipe.needed_bytes

    def stale(self) -> bool:
        try:
            self._check_base()
        except UnsupportedReshard:
            return True
        return False

    def spot_check_stale(self) -> bool:
        return self.stale()

    def prove(self, fetch: Fetch) -> None:
        self._recipe.prove(fetch)

    def check(self) -> None:
        self._compare_base()

    def copies(self, name: str, box: Box, data: Tensor) -> Sequence[Copy]:
        return self._recipe.copies(name, box, data)

    def install(self, copy: Callable[[], None], fetch: Fetch) -> None:
        self._recipe.install(copy, fetch)
        self._on_write()
        try:
            self._slots.load(self._adapter(Tensor.clone))
        except (IncompleteRefit, UnsupportedReshard) as refusal:
            # A refusal would mean an untouched engine.
            raise InstallFailed(str(refusal)) from refusal

    def _load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, weight in weights:
            if name in self._tensors:
                self._tensors[name].data.copy_(weight)

    def _adapter(self, form: Callable[[Tensor], Tensor]) -> Adapter:
        sources = {name: name for name in self._tensors}
        sources |= {a: name for a, name in self._catalog.aliases.items() if name in self._tensors}
        tensors = {name: form(self._tensors[source].data) for name, source in sources.items()}
        return Adapter(self._name, json.loads(self._catalog.adapter), tensors)


def check_settings(adapter: Adapter, known: Sequence[str], ignore: Sequence[str]) -> None:
    """Refuse each setting that may change the result, unless the engine is known to follow it."""
    settings = decisive(adapter.config)
    if (kind := settings.pop("peft_type", "LORA")) != "LORA":
        raise UnsupportedReshard(f"The adapter {adapter.name} is {kind}, and not LoRA. {MERGE}")
    for key in sorted(settings.keys() - {"r", "lora_alpha", *known}):
        if is_allowed("adapter_config", key, ignore):
            continue
        fault, harmless = "this engine does not compute as PEFT does", "it changes nothing"
        if key == START:
            fault, harmless = "has changed the trainer's base", "the engine has that changed base"
        raise UnsupportedReshard(
            f"The adapter {adapter.name} has {key}={settings[key]!r:.100}, which {fault}. {MERGE} "
            f"If {harmless}, list 'adapter_config.{key}' in KUBEREFIT_IGNORE."
        )
