"""What a plugin says about its engine's model, so that it can be captured and reloaded."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

Load = Callable[[Iterable[tuple[str, Tensor]]], object]


class LoadAgain(Exception):
    """From `reloading`, once: the load was not whole, and the next one will be."""


class EngineModel(ABC):
    """One rank's model, and the engine's own ways of building and loading it."""

    # Attributes in which the loader only notes its own progress.
    bookkeeping: tuple[str, ...] = ()

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        # Whether the engine's loader writes into the memory from which it serves.
        self.in_place = True
        patterns = os.environ.get("KUBEREFIT_FROZEN", "").split(",")
        self.frozen = [pattern.strip() for pattern in patterns if pattern.strip()]

    @abstractmethod
    def blueprint(self, module: nn.Module) -> Mapping[str, Tensor]:
        """The parameters that `module` had before it was loaded."""

    @abstractmethod
    def reloading(self) -> AbstractContextManager[None]:
        """The engine's own steps before and after a load."""

    def substitute(self, module: nn.Module) -> nn.Module:
        """What the loader must find in the place of a module that was put there after loading."""
        return module

    def loader(self, model: Any) -> Load:
        """The engine's loader, for the model or for its twin."""
        return lambda weights: model.load_weights(weights)

    def optional(self, twin: nn.Module) -> Sequence[str]:
        """Patterns of the parameters and buffers that a checkpoint need not have."""
        return ()

    def placement(self) -> Hashable:
        """Changes when the loader would put the same tensors elsewhere."""
        return None
