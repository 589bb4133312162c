"""Frameworks train in float32 and serve in less, and a trainer that casts sends half the bytes."""

from collections.abc import Callable

import torch

# Parts of the names of tensors that engines hold in float32, whatever the model's dtype.
_WIDE = ("e_score_correction_bias", "expert_bias", "A_log")


def narrowed(
    model: torch.nn.Module, engine: torch.dtype | None
) -> Callable[[str], torch.dtype | None]:
    """Publisher's `dtype=`. What is left uncast is still exact, since the engine's loader casts."""
    declared = (
        getattr(type(module), field, None) or ()
        for module in model.modules()
        for field in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
    )
    wide = set(_WIDE).union(*declared)
    return lambda name: None if any(part in name for part in wide) else engine
