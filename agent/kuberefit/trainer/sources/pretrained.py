"""Finds what `save_pretrained` would write for a transformers model.

transformers 5 holds some tensors, such as experts, under other names than its checkpoints.
"""

import json
import logging
from pathlib import Path
from typing import Any

from torch import nn

from kuberefit.inference.capture.configs import computing_fields
from kuberefit.inference.capture.conversions import as_loaded
from kuberefit.store.checkpoints import BadModel, side_files
from kuberefit.store.origin import local_folder
from kuberefit.trainer.sources import wrappers
from kuberefit.trainer.sources.tracing import Convert

log = logging.getLogger(__name__)


def converter(model: nn.Module) -> Convert | None:
    """Return the conversion from the model's names to those that `save_pretrained` writes."""
    if "PreTrainedModel" not in wrappers.lineage(model):
        return None
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:
        return None  # Before transformers 5, the names are the checkpoint's already.
    return lambda tensors: revert_weight_conversion(as_loaded(model), tensors)


def saved_config(wrapped: object) -> str:
    """Return the model's config.json, or "" if it is no transformers model."""
    if (model := transformers_model(wrapped)) is None:
        return ""
    try:
        settings = json.loads(model.config.to_json_string())
    except TypeError:  # Users put their own objects there, which no config.json can hold.
        settings = json.loads(json.dumps(model.config.to_diff_dict(), default=lambda _: None))
    # FSDP2 gives a sharded model a class of its own.
    settings["architectures"] = [type(model).__name__.removeprefix("FSDP")]
    # The config still has the dtype in which the model was loaded.
    settings["dtype"] = str(model.dtype).removeprefix("torch.")
    return json.dumps(settings, sort_keys=True)


def settings(wrapped: object) -> str:
    """Return what changes when the model's config is made to compute otherwise."""
    model = transformers_model(wrapped)
    return "" if model is None else computing_fields(model.config)


def saved_files(wrapped: object) -> dict[str, bytes]:
    """Return the model's generation config, and the tokenizer that lay beside its checkpoint."""
    if (model := transformers_model(wrapped)) is None:
        return {}
    try:
        files = side_files(folder) if (folder := source_folder(model)) else {}
    except BadModel as error:  # No engine needs them, so they must not stop a training run.
        log.warning("An export of this model will have no tokenizer. %s", error)
        files = {}
    # That describes the checkpoint's tensors, and not the trainer's.
    files.pop("hf_quant_config.json", None)
    if model.can_generate() and model.generation_config is not None:
        # transformers leaves this field out too, as it cannot read it back.
        settings = json.loads(model.generation_config.to_json_string())
        settings.pop("compile_config", None)
        files["generation_config.json"] = json.dumps(settings, indent=2).encode()
    return files


def transformers_model(wrapped: object) -> Any:
    """Return the transformers model within the wrappers, or None if there is none."""
    model = wrappers.innermost(wrapped) if isinstance(wrapped, nn.Module) else None
    return model if "PreTrainedModel" in wrappers.lineage(model) else None


def source_folder(model: Any) -> Path | None:
    commit = getattr(model.config, "_commit_hash", None)
    return local_folder(str(model.config.name_or_path or ""), commit)
