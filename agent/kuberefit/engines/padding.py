"""Works out the unpadded shapes of a layer of experts, whose parameters both engines name alike."""

from typing import NamedTuple

from torch import nn


class Size(NamedTuple):
    """A dimension of one rank's experts, counted in weights."""

    real: int
    padded: int

    def within(self, length: int) -> int:
        """Count the real indices of an axis that has this dimension packed, or in blocks."""
        return min(length, -(-length * self.real // self.padded))


def slice_length(total: int, rank: int, ranks: int, block: int = 1) -> int:
    """Return a rank's part of a dimension that is dealt out in blocks. The last may be short."""
    each = -(-total // (block * ranks)) * block
    return max(0, min(each, total - rank * each))


def unpadded_experts(
    experts: nn.Module,
    hidden: Size,
    intermediate: Size,
    *,
    gated: bool = True,
    transposed: bool = False,
) -> dict[str, tuple[int, ...]]:
    """Return the unpadded shapes of the weights, scales and biases of `w13` and `w2`.

    Args:
        gated: Whether `w13` holds two projections, one after the other or interleaved.
        transposed: Whether inputs come before outputs, also where no `is_transposed` says so.
    """
    found = {}
    for name, parameter in experts.named_parameters(recurse=False):
        first, shape = name.startswith("w13_"), list(parameter.shape)
        one_for_each_projection = len(shape) == 2 and shape[1] <= 2
        if not (first or name.startswith("w2_")) or len(shape) < 2 or one_for_each_projection:
            continue
        outputs, inputs = (intermediate, hidden) if first else (hidden, intermediate)
        swapped = len(shape) > 2 and (transposed or getattr(parameter, "is_transposed", False))
        rows, columns = (2, 1) if swapped else (1, 2)
        projections = 2 if first and gated and shape[rows] % 2 == 0 else 1
        shape[rows] = projections * outputs.within(shape[rows] // projections)
        if len(shape) > 2:
            shape[columns] = inputs.within(shape[columns])
        found[name] = tuple(shape)
    return found
