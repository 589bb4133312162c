"""Finds what `save_pretrained` would write for a transformers model, or for one PEFT adapter.

transformers 5 holds some tensors, such as experts, under other names than its checkpoints.
"""

import json
import logging
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from kuberefit.inference.capture.adapter_settings import configuration
from kuberefit.inference.capture.adapters import peft_root, saved_names
from kuberefit.inference.capture.names import PREFIX, WRAPPER
from kuberefit.net.protocol import some
from kuberefit.store.checkpoints import CONFIG, BadModel, side_files
from kuberefit.trainer.sources import wrappers
from kuberefit.trainer.sources.tracing import Convert
from kuberefit.trainer.sources.wrappers import ModuleState

log = logging.getLogger(__name__)


def converter(model: nn.Module) -> Convert | None:
    """Return the conversion from the model's names to those that `save_pretrained` writes."""
    if "PreTrainedModel" not in wrappers.lineage(model):
        return None
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:
        return None  # Before transformers 5, the names are the checkpoint's already.
    return partial(revert_weight_conversion, model)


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


def saved_files(wrapped: object) -> dict[str, bytes]:
    """Return the model's generation config, and the tokenizer that lay beside its checkpoint."""
    if (model := transformers_model(wrapped)) is None:
        return {}
    try:
        files = side_files(folder) if (folder := source_folder(model)) else {}
    except BadModel as error:  # No engine needs them, so they must not stop a training run.
        log.warning("An export of this model will have no tokenizer, and will say so. %s", error)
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
    """Find the folder from which the model was loaded, also in the hub's cache, with no request."""
    from huggingface_hub import try_to_load_from_cache

    name = str(model.config.name_or_path or "")
    if os.path.isdir(name):
        return Path(name)
    try:
        revision = getattr(model.config, "_commit_hash", None)
        path = try_to_load_from_cache(name, CONFIG, revision=revision)
    except ValueError:  # It is no hub name either.
        return None
    return Path(path).parent if isinstance(path, str) else None


class ModelAdapter:
    """Reads the adapter of that name from a model, however the model is wrapped and sharded."""

    def __init__(self, model: object, name: str) -> None:
        root: Any = peft_root(model) if isinstance(model, nn.Module) else None
        if root is None or not isinstance(model, nn.Module):
            raise TypeError(
                f"adapter={name!r:.80} names an adapter of a PEFT model, and weights is none. For "
                "an adapter's tensors, pass its configuration as adapter=."
            )
        self._model, self._name = model, name
        self._root: Any = root
        if name not in self._root.peft_config:
            known = ", ".join(self._root.peft_config)
            raise ValueError(f"The model has no adapter {name!r:.80}, only {known}.")
        # All the model's names at the last reading, and the saved names of the adapter's.
        self._names: list[str] = []
        self._saved: dict[str, str] = {}

    @property
    def configuration(self) -> str:
        return configuration(self._root.peft_config[self._name])

    def tensors(self) -> dict[str, Any]:
        state = ModuleState(self._model)
        prefix = "" if state.model is self._root else PREFIX
        tensors = {prefix + WRAPPER.sub("", name): value for name, value in state.unedited()}
        if list(tensors) != self._names:
            self._saved = saved_names(self._root, self._name, tensors)
            self._names = list(tensors)
            self._warn_of_others(tensors)
        return {saved: tensors[name] for name, saved in self._saved.items()}

    def _warn_of_others(self, tensors: Mapping[str, Any]) -> None:
        adapters = set(self._root.peft_config)
        trained = [
            name
            for name, value in tensors.items()
            if getattr(value, "requires_grad", False) and name not in self._saved
            if adapters.isdisjoint(name.split("."))
        ]
        if trained:
            log.warning(
                "%s are trained, but are no part of the adapter %s, so engines will not get them.",
                some(trained),
                self._name,
            )


def given_configuration(adapter: object) -> str:
    """Check and serialise the configuration that comes with an adapter's bare tensors."""
    if not (isinstance(adapter, Mapping) or hasattr(adapter, "peft_type")):
        raise TypeError(
            f"adapter must be an adapter's name or its configuration, not {adapter!r:.80}."
        )
    return configuration(adapter)
