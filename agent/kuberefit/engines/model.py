"""Says what a plugin must tell of its engine's model, and of the steps that load it.

CUDA graphs point to the tensors that the engine serves from, so those must stay where they are.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from kuberefit.engines.frozen import FrozenSamples, cannot_keep
from kuberefit.engines.state import Bounds, states_kept
from kuberefit.engines.twin import Blueprint, TensorForm, own_parameters, stand_in
from kuberefit.errors import InstallFailed
from kuberefit.inference.capture import frozen_by_environment, ignored_by_environment
from kuberefit.inference.capture.addresses import Places, addresses_kept
from kuberefit.inference.capture.weights import TensorPool
from kuberefit.net.protocol import some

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
        # Why its post-load steps cannot run alone, once a probe has found that.
        self.only_whole = ""
        # Globs of published tensors, and of config fields, that this engine leaves out.
        self.ignore = ignored_by_environment()
        # The transformers config from which the engine has built the model, if it has one.
        self.hf_config: object = None
        # Why each module that a warm install leaves to the engine is not mapped, by its path.
        self.unmapped: Mapping[str, str] = {}
        # The memory of the warm route's shadows and gathers.
        self.shadow_bytes = 0

    @contextmanager
    def keeping_tensors(self) -> Iterator[None]:
        """Put back each tensor that a reload moves, with its new values, or raise InstallFailed."""
        with self.loadable():
            steps = self.post_load_steps() or {}
            bounds = Bounds(self.model, steps)
        with addresses_kept(self.places), states_kept(steps, bounds):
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

    def module_at(self, path: str) -> nn.Module:
        """Return the module that the loader finds at a dotted path, through any substitutes."""
        module = self.substitute(self.model)
        for child in filter(None, path.split(".")):
            module = self.substitute(module.get_submodule(child))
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

    def unpadded(self, module: nn.Module) -> Mapping[str, Sequence[int]]:
        """Return the shapes that the module's padded parameters would have without padding."""
        return {}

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
