"""transformers 5 holds some tensors, such as experts, under other names than its checkpoints."""

from functools import partial

from torch import nn

from kuberefit.trainers import wrappers
from kuberefit.trainers.tracing import Convert


def converter(model: nn.Module) -> Convert | None:
    """From the model's names to those that `save_pretrained` writes."""
    if "PreTrainedModel" not in wrappers.lineage(model):
        return None
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:
        return None  # Before transformers 5, the names are the checkpoint's already.
    return partial(revert_weight_conversion, model)
