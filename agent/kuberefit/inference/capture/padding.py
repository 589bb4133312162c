"""Tells the padding that an engine has declared from real elements that a loader leaves out.

An engine declares only how many indices of each axis are real, and its loader decides where they
lie. What is written must then be a full grid of at least that shape. A missing expert or half
makes a hole in the grid or shortens an axis, and so does a source that is too small.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import numpy as np
from torch import nn

from kuberefit.inference.capture import shapes
from kuberefit.inference.capture.trace import Area
from kuberefit.tiles.views import View, place, unfilled

# Gives the shape that each of a module's own parameters would have without its padding.
Unpadded = Callable[[nn.Module], Mapping[str, Sequence[int]]]


def declared(model: nn.Module, unpadded: Unpadded) -> dict[str, tuple[int, ...]]:
    """Return the unpadded shapes of the parameters that have padding, by their full names."""
    found = {}
    for path, module in model.named_modules():
        for key, real in unpadded(module).items():
            name, shape = f"{path}.{key}" if path else key, module.get_parameter(key).shape
            if len(real) != len(shape) or not all(map(int.__le__, real, shape)):
                raise ValueError(f"{name} is {list(shape)}, so it cannot hold {list(real)}.")
            if tuple(real) != shape:
                found[name] = tuple(real)
    return found


def fills_all_but_padding(area: Area, real: Sequence[int], parts: Sequence[View]) -> bool:
    """Whether `parts`, which come from `in_bytes`, write all the real elements of a parameter."""
    whole, dims, size = area.bytes, shapes.order(area.view), area.dtype.itemsize
    if 0 in real:
        return True
    if len(whole.shape) > 1:
        return False
    inside = (part for part in parts if whole.offset <= part.offset and part.end <= whole.end)
    moved = frozenset(View(offset - whole.offset, *form) for offset, *form in inside)
    grid = _grid(moved, (*(area.view.shape[dim] for dim in dims), size))
    wanted = (*(real[dim] for dim in dims), size)
    return grid is not None and all(map(int.__ge__, grid, wanted))


@lru_cache(maxsize=32)  # A model's layers are alike.
def _grid(parts: frozenset[View], shape: tuple[int, ...]) -> list[int] | None:
    """Count the indices that are written on each axis. None if they make no full grid."""
    axes = [np.zeros(length, np.bool_) for length in shape]
    for part in parts:
        if (lattices := place(part, shape, part)) is None:
            return None
        for lattice in lattices:
            indices = [np.array(start) for start in lattice.origin]
            for run in lattice.runs:
                indices[run.dim] = np.add.outer(indices[run.dim], np.arange(run.size) * run.step)
            for axis, own in zip(axes, indices, strict=True):
                axis[own] = True
    counts, total = [int(axis.sum()) for axis in axes], math.prod(shape)
    written = total - unfilled(View.dense((total,)), list(parts))
    return counts if written == math.prod(counts) else None
