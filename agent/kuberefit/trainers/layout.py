"""Where a rank's local tensors lie in a full tensor."""

from typing import NamedTuple

import torch

from kuberefit.geometry.box import Box


class Part(NamedTuple):
    """A box of the full tensor, as a strided view of one of the rank's local tensors."""

    box: Box
    local: int
    # In elements. `start` counts from the local tensor's own first element.
    start: int
    strides: tuple[int, ...]


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    parts: tuple[Part, ...]
