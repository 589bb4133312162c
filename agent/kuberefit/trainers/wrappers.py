"""Sees through what training wraps around a model: DDP, compile, checkpointing, PEFT.

Wrappers are known by their class names, so that no framework is imported to look for it.
"""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from kuberefit.errors import UnsupportedReshard
from kuberefit.trainers.layout import LocalParts

# The attribute that holds what each class wraps.
_INSIDE = {
    **dict.fromkeys(["DistributedDataParallel", "DataParallel", "DeepSpeedEngine"], "module"),
    **dict.fromkeys(["Float16Module", "_BaseDataParallel"], "module"),
    "OptimizedModule": "_orig_mod",
    "PeftModel": "base_model",
    "BaseTuner": "model",
}
_EDITED = {"BaseTunerLayer", "ModulesToSaveWrapper", "DistributedDataParallel"}
_INFIX = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")
_ADAPTER = re.compile(r"(^|\.)(lora_(embedding_)?[AaBb]|lora_magnitude_vector)(\.|$)")
_FSDP1 = (
    "{} is one of FSDP1's flat parameters, which do not say where each tensor lies. Use "
    "fully_shard (FSDP2), or pass Publisher a function that returns a state dict of DTensors."
)


def lineage(module: object) -> frozenset[str]:
    kind: type = type(module)
    return _lineage(kind)


@functools.cache
def _lineage(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__)


def innermost(model: nn.Module) -> nn.Module:
    while wrapper := lineage(model) & _INSIDE.keys():
        model = getattr(model, _INSIDE[min(wrapper)])
    return model


def state(model: nn.Module) -> Mapping[str, Any]:
    """The module's tensors. `named_parameters` would miss buffers, and FSDP's resharding."""
    edits: dict[str, str | None] = {}
    for path, module in model.named_modules():
        kinds = lineage(module)
        if "FullyShardedDataParallel" in kinds:
            # Refused here, because its state_dict() would run a collective.
            raise UnsupportedReshard(_FSDP1.format(f"{path}._flat_param".lstrip(".")))
        if not kinds.isdisjoint(_EDITED):
            edits.update(_edits(_INFIX.sub("", path and f"{path}."), module, kinds))
    # Detaching a DTensor costs more than all the rest, but an override may take no arguments.
    standard = type(model).state_dict is nn.Module.state_dict and "state_dict" not in vars(model)
    tensors = model.state_dict(keep_vars=True) if standard else model.state_dict()
    return {
        new: value
        for name, value in tensors.items()
        if isinstance(value, Tensor) or not name.endswith("_extra_state")
        if (new := _edited(_INFIX.sub("", name), edits) if edits else name)
    }


def _edits(path: str, module: Any, kinds: frozenset[str]) -> dict[str, str | None]:
    """Prefixes of names, with what replaces each. None drops the tensors under it."""
    if "DistributedDataParallel" in kinds:
        return {f"{path}module.": path}
    if "ModulesToSaveWrapper" in kinds:
        active = {f"{path}modules_to_save.{name}.": path for name in module.active_adapters}
        return {f"{path}original_module.": None, f"{path}modules_to_save.": None, **active}
    layers = module.adapter_layer_names
    present = {name for layer in layers for name in getattr(module, layer)}
    if present.intersection(module.active_adapters) - set(module.merged_adapters):
        return {}
    return {f"{path}{layer}.": None for layer in layers} | {f"{path}base_layer.": path}


def _edited(name: str, edits: Mapping[str, str | None]) -> str | None:
    end = len(name)
    while (end := name.rfind(".", 0, end)) >= 0:
        if (prefix := name[: end + 1]) in edits:
            if (new := edits[prefix]) is None:
                return None
            name, end = new + name[end + 1 :], len(new)
    return name


def plain_names(layouts: Mapping[str, LocalParts]) -> dict[str, LocalParts]:
    plain: dict[str, LocalParts] = {}
    for name, layout in layouts.items():
        if name.endswith("_flat_param"):
            raise UnsupportedReshard(_FSDP1.format(name))
        if plain.setdefault(_INFIX.sub("", name), layout) != layout:
            raise UnsupportedReshard(f"{name} is published twice, with and without its wrapper.")
    return plain


def refuse_adapters(names: Iterable[str]) -> None:
    if adapters := [name for name in names if _ADAPTER.search(name)]:
        raise UnsupportedReshard(
            f"{min(adapters)} belongs to an unmerged LoRA adapter, which engines would ignore. "
            "Call merge_adapter() before publish() and unmerge_adapter() after it, or add the "
            "adapter to its weight in convert=."
        )
