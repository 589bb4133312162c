"""Refuses a module whose extra state is trained, since a module's is never published."""

from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from kuberefit.errors import UnsupportedReshard


class ExtraStates:
    """Watches what a model's modules return from `get_extra_state`.

    Constant settings pass. So does all of Transformer Engine's, which is its history of FP8 scales.
    """

    def __init__(self) -> None:
        self._modules: dict[str, nn.Module] = {}
        self._first: dict[str, list[object]] = {}

    def find(self, model: nn.Module) -> None:
        self._modules = {
            f"{path}._extra_state".lstrip("."): module
            for path, module in model.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
            if not any(c.__module__.startswith("transformer_engine.") for c in type(module).__mro__)
        }

    def check(self) -> None:
        for name, module in self._modules.items():
            leaves = tree_leaves(module.get_extra_state())
            weights = any(isinstance(x, Tensor) and x.is_floating_point() for x in leaves)
            values = [] if weights else list(map(_value, leaves))
            if weights or self._first.setdefault(name, values) != values:
                raise UnsupportedReshard(
                    f"{name} {'has floating tensors' if weights else 'has changed'}, and engines "
                    "would not get it. Register it as a buffer. If they do not need it, pass "
                    "Publisher a function that returns the state dict without it."
                )


def _value(leaf: Any) -> object:
    if isinstance(leaf, Tensor | np.ndarray):
        return repr(leaf.tolist())
    return repr(leaf) if isinstance(leaf, bool | int | float | str | bytes) else type(leaf)
