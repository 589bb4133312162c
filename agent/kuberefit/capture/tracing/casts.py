"""Which casts keep every value."""

from collections.abc import Sequence
from functools import cache

import torch


@cache
def lossless(source: torch.dtype, target: torch.dtype) -> bool:
    if source in (target, torch.bool):
        return True
    if target == torch.bool or source.is_complex or "float4" in f"{source}{target}":
        return False
    if not (target.is_floating_point or target.is_complex):
        if source.is_floating_point:
            return False
        have, room = torch.iinfo(source), torch.iinfo(target)
        return room.min <= have.min and have.max <= room.max
    to = torch.finfo(target)
    if not source.is_floating_point:
        return torch.iinfo(source).max <= 2 / to.eps
    of = torch.finfo(source)
    return to.eps <= of.eps and of.max <= to.max and to.tiny * to.eps <= of.tiny * of.eps


def collapses(source: torch.dtype, casts: Sequence[torch.dtype], target: torch.dtype) -> bool:
    """Whether one cast from `source` to `target` gives what `casts` and then `target` give."""
    steps = list(casts)
    while steps and steps[-1] == target:
        steps.pop()
    # A float that is out of an integer's range, or an integer made a float, casts by its type.
    floats = source.is_floating_point and target.is_floating_point
    return not steps or (floats and all(lossless(source, step) for step in steps))
