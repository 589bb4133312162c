"""Chooses which elements of an adapter's base are sent with it."""

import math
from collections.abc import Sequence
from itertools import product

# These initialisations of LoRA take what the adapter holds out of the base's weights.
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
# A sample is a grid of this many rows and columns.
_SIDE = 4
# The most weights to sample, both of those that have an adapter and of the others.
_WEIGHTS = 128


def changes_the_base(init_lora_weights: object) -> bool:
    return str(init_lora_weights).lower().startswith(_CHANGE_THE_BASE)


def choose(adapted: Sequence[str], others: Sequence[str]) -> list[str]:
    """Choose the weights to sample, evenly from all layers."""
    kinds = ((names, min(len(names), _WEIGHTS)) for names in (adapted, others))
    return [names[n * len(names) // count] for names, count in kinds for n in range(count)]


def positions(shape: Sequence[int]) -> tuple[int, ...]:
    """Choose a grid of elements. It has the last row, where a vocabulary's new tokens are."""
    width = shape[-1] if shape else 1
    rows, columns = (
        sorted({(n - 1) * step // _SIDE for step in range(1, _SIDE + 1)})
        for n in (math.prod(shape) // width, width)
    )
    return tuple(row * width + column for row, column in product(rows, columns))
