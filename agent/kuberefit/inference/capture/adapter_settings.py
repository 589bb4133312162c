"""Compares the settings of two PEFT adapters: all of them, but those known not to matter."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields
from typing import Any

from kuberefit.inference.capture.configs import Difference, refuse
from kuberefit.tiles.samples import changes_the_base

_INERT = re.compile(
    # Where it came from, and how it was started and is trained.
    r"_.*|auto_mapping|base_model_name_or_path|revision|peft_version|task_type|inference_mode"
    r"|.*dropout.*|(loftq|eva|corda|lora_ga|velora|runtime|megatron)_config|megatron_core"
    r"|tinit|tfinal|deltaT|beta[12]|total_step|orth_reg_weight|target_r"
    # Which tensors it has, which their names show. PEFT sets fan_in_fan_out by the layer's class.
    r"|(target|exclude)_modules|target_parameters|layers_(to_transform|pattern)|modules_to_save"
    r"|bias|fan_in_fan_out|(target_)?modules_to_tie|ensure_weight_tying"
)
START = "init_lora_weights"


def configuration(settings: Any) -> str:
    """Serialise a PeftConfig or a mapping. Equal settings give equal text in every process."""
    given = settings.to_dict() if hasattr(settings, "to_dict") else settings
    return json.dumps(dict(given), sort_keys=True, default=_plain)


def _plain(value: object) -> object:
    return sorted(value) if isinstance(value, set | frozenset) else str(value)


def decisive(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the settings that are in use, and that may change what the adapter computes."""
    found = {key: value for key, value in settings.items() if value and not _INERT.fullmatch(key)}
    if not changes_the_base(found.get(START)):
        found.pop(START, None)
    # Some methods choose a variant by a name there.
    if found.get("init_weights") is True:
        del found["init_weights"]
    if not found.get("use_qalora"):
        found.pop("qalora_group_size", None)
    return found


def check_settings(
    config: Any, published: Mapping[str, Any], ignore: Sequence[str], *, base_is_compared: bool
) -> None:
    """Raise unless an adapter of the PeftConfig `config` computes what the published one does."""
    defaults = {each.name: each.default for each in fields(config) if each.default is not MISSING}
    defaults["peft_type"] = config.peft_type
    theirs = decisive({**json.loads(configuration(defaults)), **published})
    own = decisive(json.loads(configuration(config)))
    keys = (theirs.keys() | own.keys()) - ({START} if base_is_compared else set())
    found = [
        Difference(key, theirs.get(key), own.get(key))
        for key in sorted(keys, key=lambda key: (key != "peft_type", key))
        if theirs.get(key) != own.get(key)
    ]
    refuse("adapter_config", found, ignore)
