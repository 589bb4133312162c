"""Finds what `save_pretrained` would write for a transformers model, or for one PEFT adapter.

transformers 5 holds some tensors, such as experts, under other names than its checkpoints.
"""

import json
import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from kuberefit.inference.capture.adapters import (
    PREFIX,
    WRAPPER,
    configuration,
    peft_root,
    saved_names,
)
from kuberefit.net.protocol import some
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
