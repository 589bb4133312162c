"""Notices when a post-load step configures another kernel for new values than for the first ones.

A step may choose a format by the values that it finds, as for INT4 codes among which is no -8. The
tensors then equal a cold load's, but a CUDA graph goes on launching the kernel for the old format.
"""

from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

import torch
from torch import nn

from kuberefit.errors import InstallFailed


class KernelSettings:
    """Remembers the configurations, as dataclasses, that quantised layers hold."""

    def __init__(self, model: nn.Module) -> None:
        self._first = [
            (path, module, key, value)
            for path, module in model.named_modules()
            if hasattr(module, "quant_method")
            for key, value in vars(module).items()
            if any(map(is_dataclass, value.values() if type(value) is dict else [value]))
        ]

    def check(self) -> None:
        """Raise InstallFailed if a step has replaced one of them with one that differs."""
        for path, module, key, first in self._first:
            now = getattr(module, key, None)
            if now is not first and _choices(now) != _choices(first):
                raise InstallFailed(
                    f"For these values vLLM gives {path} another kernel ({key}) than its CUDA "
                    "graphs have recorded. Start it from a checkpoint of this model, without "
                    "--load-format dummy, or choose a kernel with --moe-backend or "
                    "--linear-backend."
                )


def _choices(value: Any) -> object:
    """Reduce a configuration to its plain values, which leaves out its tensors."""
    if is_dataclass(value):
        return type(value), [_choices(getattr(value, field.name, None)) for field in fields(value)]
    if isinstance(value, dict):
        return {key: _choices(item) for key, item in value.items()}
    return value if isinstance(value, int | str | Enum | torch.dtype) else None
