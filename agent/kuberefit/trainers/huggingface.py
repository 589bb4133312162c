"""What `save_pretrained` would write for a transformers model, beside its tensors' values.

transformers 5 holds some tensors, such as experts, under other names than its checkpoints.
"""

import json
import logging
from functools import partial
from typing import Any

from torch import nn

from kuberefit.trainers import wrappers
from kuberefit.trainers.tracing import Convert

log = logging.getLogger(__name__)


def converter(model: nn.Module) -> Convert | None:
    """From the model's names to those that `save_pretrained` writes."""
    if "PreTrainedModel" not in wrappers.lineage(model):
        return None
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:
        return None  # Before transformers 5, the names are the checkpoint's already.
    return partial(revert_weight_conversion, model)


def saved_config(wrapped: object) -> str:
    """Its config.json. Empty if it is no transformers model."""
    model: Any = wrappers.innermost(wrapped) if isinstance(wrapped, nn.Module) else None
    if "PreTrainedModel" not in wrappers.lineage(model):
        return ""
    try:
        settings = json.loads(model.config.to_json_string())
    except TypeError as error:  # Users put their own objects there, and a refit needs none of it.
        log.warning("An export of this model will have no config.json. %s", error)
        return ""
    # FSDP2 gives a sharded model a class of its own.
    settings["architectures"] = [type(model).__name__.removeprefix("FSDP")]
    # The config still has the dtype in which the model was loaded.
    settings["dtype"] = str(model.dtype).removeprefix("torch.")
    return json.dumps(settings, sort_keys=True)
