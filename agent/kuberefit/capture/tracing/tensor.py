"""What the operators need of a placeholder. It stands apart so that imports point one way."""

from __future__ import annotations

import torch
from torch import Tensor

from kuberefit.capture.tracing.memory import Area
from kuberefit.capture.tracing.trace import Trace


class TracedTensor(Tensor):
    """A tensor that stands for an area of a trace's memory. `Placeholder` is the one subclass."""

    # Slots, because loaders copy one parameter's `__dict__` to another.
    __slots__ = ("_area", "_device", "_trace")
    _area: Area
    _trace: Trace
    _device: torch.device

    def _sibling(self, area: Area, device: torch.device) -> Tensor:
        """A placeholder for another area of the same trace."""
        raise NotImplementedError

    @staticmethod
    def _for_model(trace: Trace, live: Tensor) -> Tensor:
        """A placeholder, in `trace`, for a tensor of the live model."""
        raise NotImplementedError
