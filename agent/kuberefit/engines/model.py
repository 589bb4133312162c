"""Captures an engine's model, and installs into it between the engine's own reload steps.

CUDA graphs point to the tensors that the engine serves from, so those must stay where they are. And
once a reload has begun the model is no longer whole, so no error may pass for a refusal.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from kuberefit.engines.frozen import FrozenSamples, cannot_keep, matching
from kuberefit.engines.twin import Blueprint, TensorForm, make_twin, own_parameters, stand_in
from kuberefit.errors import IncompleteRefit, InstallFailed, UnsupportedReshard
from kuberefit.inference.capture import capture, frozen_by_environment, ignored_by_environment
from kuberefit.inference.capture.addresses import Places, addresses_kept
from kuberefit.inference.capture.recipe import Fetch
from kuberefit.inference.capture.weights import TensorPool
from kuberefit.net.protocol import some
from kuberefit.tiles.boxes import Box
from kuberefit.tiles.catalog import Catalog

Load = Callable[[Iterable[tuple[str, Tensor]]], object]

# For each model, the host memory of its last `replace_repacked`, which the next one uses again.
_POOLS: WeakKeyDictionary[nn.Module, TensorPool] = WeakKeyDictionary()


class LoadAgain(Exception):
    """Raised by `reloading`, at most once: the load was not whole, and the next one will be."""


class EngineModel(ABC):
    """One rank's model, and the engine's own steps for building and loading it."""

    # Attributes in which the loader only notes its own progress.
    bookkeeping: tuple[str, ...] = ()

    def __init__(self, model: nn.Module) -> None:
        self.model, self.places = model, Places(model)
        # Whether the engine's loader writes into the memory from which it serves.
        self.in_place = True
        self.frozen: Sequence[str] = frozen_by_environment()
        # Those of the frozen parameters that the last install has left out.
        self.unloaded: Sequence[str] = ()
        self.sample_frozen()
        # Why a capture's cached copies have proved wrong, if they have. The loader then does all.
        self.distrust = ""
        # Globs of published tensors, and of config fields, that this engine leaves out.
        self.ignore = ignored_by_environment()
        # The transformers config from which the engine has built the model, if it has one.
        self.hf_config: object = None

    @contextmanager
    def keeping_tensors(self) -> Iterator[None]:
        """Put back each tensor that a reload moves, with its new values, or raise InstallFailed."""
        with addresses_kept(self.places):
            yield
        self.check_unloaded()

    def check_unloaded(self) -> None:
        """Raise if a reload has changed a frozen parameter that it has not loaded."""
        if changed := self._samples.changed(self.unloaded):
            raise InstallFailed(cannot_keep(some(changed)))

    def sample_frozen(self) -> None:
        self._samples = FrozenSamples(self.model, self.frozen)

    def keeps(self, module: nn.Module, unloaded: Collection[str]) -> bool:
        """Whether a reload can leave those parameters of a module as they are."""
        live, wanted = own_parameters(module), self.blueprint(module)
        return all(
            name in live and TensorForm.of(live[name]) == TensorForm.of(wanted[name])
            for name in unloaded
        )

    @abstractmethod
    def blueprint(self, module: nn.Module) -> Mapping[str, Tensor]:
        """Return the parameters that `module` had before it was loaded."""

    @abstractmethod
    def reloading(self) -> AbstractContextManager[None]:
        """Run the engine's own steps before and after a load."""

    def substitute(self, module: nn.Module) -> nn.Module:
        """Return what the loader must find in place of a module that came after loading."""
        return module

    def loader(self, model: Any) -> Load:
        """Return the engine's loader, for the model or for its twin."""
        return lambda weights: model.load_weights(weights)

    def optional(self, twin: nn.Module) -> Sequence[str]:
        """List patterns of the parameters and buffers that a checkpoint need not have."""
        return ()

    def placement(self) -> Hashable:
        """Return a value that changes when the loader would put the same tensors elsewhere."""
        return None

    def fill(self, module: nn.Module, name: str, data: Tensor) -> None:
        """Give a fresh parameter the values that it has before a cold load, as padding keeps."""
        data.zero_()

    # The parts of a reload, for an install that leaves most modules out of it

    def post_load_steps(self) -> Mapping[nn.Module, Hashable] | None:
        """Return the modules that have a post-load step, in the engine's order, with their kinds.

        Modules of one kind, whose tensors and attributes are alike, are taken to be repacked
        alike. With None, the engine cannot run a step alone, and every install is a whole reload.
        """
        return None

    def loadable(self) -> AbstractContextManager[None]:
        """Set up the model and its context as at the first load. The methods below run in it."""
        return nullcontext()

    def run_step(self, module: nn.Module) -> None:
        """Run one module's post-load step, as if for the first time. It has fresh parameters."""
        raise NotImplementedError

    def before_steps(self) -> None:  # noqa: B027
        """Run the model's own hooks that come between its loader and its modules' steps."""

    def feeds_derived(self, module: nn.Module) -> bool:
        """Whether `before_steps` reads that module's parameters, in the loader's form."""
        return False

    def after_steps(self) -> None:  # noqa: B027
        """Run the model's own hooks that come after its modules' steps."""

    def intact(self) -> bool:
        """Whether the model lies as a finished load leaves it, as far as the engine knows."""
        return True


def replace_repacked(
    model: nn.Module,
    blueprint: Blueprint,
    fill: Callable[[nn.Module, str, Tensor], object] = lambda module, name, data: data.zero_(),
) -> None:
    """Give repacked modules fresh parameters in host memory, for the engine to load and process.

    Call it within `keeping_tensors`, which copies what comes of them into the old tensors.
    """
    pool = _POOLS.setdefault(model, TensorPool())
    for path, module in model.named_modules():
        live = own_parameters(module)
        for name, like in blueprint(module).items():
            if not loads_like(live.get(name), like):
                data = pool.empty((path, name), like.shape, like.dtype, stride=like.stride())
                # What the loader leaves out, such as padding, must not hold the last install's.
                fill(module, name, data)
                setattr(module, name, stand_in(like, data))


def loads_like(live: Tensor | None, wanted: Tensor) -> bool:
    return (
        live is not None
        and TensorForm.of(live) == TensorForm.of(wanted)
        and isinstance(live, type(wanted))
        and hasattr(live, "weight_loader") >= hasattr(wanted, "weight_loader")
    )


@dataclass
class _SwappableLoad:
    to: Load

    def __call__(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self.to(weights)


class EngineRecipe:
    """Wraps a recipe that was captured on the model's twin in the engine's reload steps.

    It uses the cached copies only if the model, once ready to load, lies exactly as the twin does.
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
        load = _SwappableLoad(engine.loader(twin))
        frozen = [*engine.frozen, *engine.optional(twin)]
        self._recipe = recipe = capture(
            twin,
            load,
            catalog,
            frozen=frozen,
            ignore=engine.ignore,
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
        if self._copies:
            # What is more than a copy goes through the model's own loader, not the twin's.
            load.to = engine.loader(engine.model)

    @property
    def _unloaded(self) -> list[str]:
        return matching(self._recipe.unwritten, self._engine.frozen) if self._engine.frozen else []

    def stale(self) -> bool:
        # A twin that the model has moved away from holds on to memory for nothing.
        abandoned = self._copies and not self._engine.in_place
        disproved = bool(self._recipe.disproved)
        return abandoned or disproved or self._engine.placement() != self._placement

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

    def copies(self, name: str, box: Box, data: Tensor) -> list[tuple[Tensor, Tensor]]:
        return self._recipe.copies(name, box, data) if self._copies else []

    def install(self, copy: Callable[[], None], fetch: Fetch) -> None:
        self._on_write()
        self._engine.unloaded = self._unloaded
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
        with torch.no_grad(), engine.keeping_tensors(), engine.reloading():
            as_captured = self._copies and self._places.items() <= _places(engine.model).items()
            if as_captured:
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
        module = engine.substitute(engine.model)
        for child in filter(None, path.split(".")):
            module = engine.substitute(module.get_submodule(child))
        if not engine.keeps(module, keys):
            raise UnsupportedReshard(cannot_keep(some(f"{path}.{key}" for key in keys)))


def _places(model: nn.Module) -> dict[tuple[str, str], tuple[int, TensorForm]]:
    return {
        (prefix, name): (tensor.data_ptr(), TensorForm.of(tensor))
        for prefix, module in model.named_modules()
        for name, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and name not in module._non_persistent_buffers_set
    }
