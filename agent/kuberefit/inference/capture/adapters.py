"""Names a PEFT adapter's tensors as PEFT's files do, and loads them into a PEFT model.

PEFT is imported only for a model that it has made.
"""

import glob
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kuberefit.errors import UnsupportedReshard
from kuberefit.inference.capture.adapter_settings import check_settings
from kuberefit.inference.capture.bases import is_quantised
from kuberefit.inference.capture.default import copy_into
from kuberefit.inference.capture.names import PREFIX, WRAPPER, plain_name
from kuberefit.inference.capture.slots import slots
from kuberefit.inference.capture.weights import Load
from kuberefit.tiles.catalog import Catalog

# The frozen weights that PEFT puts into the file of an adapter that targets them.
_SAVED_EMBEDDING = re.compile(r".*\.(embed_tokens|lm_head)\.base_layer\.\w+")


def peft_root(model: nn.Module) -> nn.Module | None:
    """Find the outermost module that PEFT has given adapters."""
    tuned = (m for m in model.modules() if "peft_config" in vars(m) or _is_peft_model(m))
    return next(tuned, None)


def _is_peft_model(module: nn.Module) -> bool:
    return hasattr(type(module), "peft_config")


def file_prefix(root: nn.Module) -> str:
    """Return what an adapter's file has before the root's own name for a tensor."""
    if _is_peft_model(root):
        return ""
    return "base_model." if hasattr(type(root), "inject_adapter") else PREFIX


def modules_of(model: nn.Module, adapter: str) -> list[nn.Module]:
    """Return modules that run whenever that adapter is used, and if possible only then."""
    configs = getattr(peft_root(model), "peft_config", {})
    config = configs.get(adapter)
    # An adapter on bare parameters is added to them, and none of its modules is called.
    if len(configs) < 2 or config is None or getattr(config, "target_parameters", None):
        return [model]
    factors = (getattr(module, "lora_A", None) for module in model.modules())
    own = [each[adapter] for each in factors if isinstance(each, nn.ModuleDict) and adapter in each]
    return own or [model]


def saved_names(root: Any, adapter: str, names: Iterable[str]) -> dict[str, str]:
    """Map those of the root's tensors that PEFT saves with the adapter to their saved names."""
    from peft import get_peft_model_state_dict

    # PEFT would gather the tensors themselves, so it is given markers to sort.
    markers = {name: torch.empty(0, device="meta") for name in names}
    owners = {id(marker): name for name, marker in markers.items()}
    method = root.peft_config[adapter].peft_type
    if root.peft_config[adapter].is_prompt_learning:
        raise UnsupportedReshard(
            f"The adapter {adapter} is a learned prompt, which is no part of the model's weights. "
            "Train an adapter that changes its layers, such as LoRA."
        )
    refusal = UnsupportedReshard(
        f"PEFT saves an adapter of the kind {getattr(method, 'value', method)} in another form "
        "than it trains it, so it cannot be sent alone. Leave out adapter= to have it merged, or "
        "push what merge_and_unload() gives."
    )
    try:
        saved = get_peft_model_state_dict(root, markers, adapter, save_embedding_layers=False)
    except (IndexError, KeyError, RuntimeError, ValueError) as error:
        raise refusal from error
    if not all(id(marker) in owners for marker in saved.values()):
        raise refusal
    return {owners[id(marker)]: file_prefix(root) + name for name, marker in saved.items()}


def adapter_loader(
    model: nn.Module, name: str, catalog: Catalog, ignore: Sequence[str] = ()
) -> tuple[Load, tuple[str, ...]]:
    """Return a loader of the set `name` into a PEFT model, and globs of the other tensors."""
    root: Any = peft_root(model)
    if root is None:
        raise UnsupportedReshard(
            f"The weight set {name} is a PEFT adapter, and this model has none. Give Receiver a "
            "PEFT model or a load=, or have Publisher merge the adapter by leaving out adapter=."
        )
    adapter, settings = _adapter_for(name, list(root.peft_config)), json.loads(catalog.adapter)
    exact = bool(catalog.base) and not any(sample.error for sample in catalog.base.values())
    exact = exact and not any(map(is_quantised, root.modules()))
    check_settings(root.peft_config[adapter], settings, ignore, base_is_compared=exact)
    if any(adapter in vars(module).get("merged_adapters", ()) for module in root.modules()):
        raise UnsupportedReshard(
            f"The adapter {adapter} is merged into the model's weights, which would keep its old "
            "values. Call unmerge_adapter()."
        )
    path = next(path for path, module in model.named_modules() if module is root)
    inside = f"{path}." if path else ""
    present = {slot.name: id(slot.tensor) for slot in slots(model)}
    plain = {WRAPPER.sub("", n.removeprefix(inside)): n for n in present if n.startswith(inside)}
    own = {saved: plain[n] for n, saved in saved_names(root, adapter, plain).items()}
    own |= {old: own[new] for old, new in _respelled(root, adapter, catalog, own).items()}
    base = {plain_name(file_prefix(root) + n): full for n, full in plain.items()}
    beside = {
        name: base[plain_name(name)]
        for name in (*catalog.tensors, *catalog.aliases)
        if name not in own and plain_name(name) in base and not _is_a_copy(name, settings)
    }
    shared = {name for name in beside if not _SAVED_EMBEDDING.fullmatch(name)}
    targets, shared = own | beside, shared if len(root.peft_config) > 1 else set()

    def load(weights: Iterable[tuple[str, Tensor]]) -> None:
        copy_into(model, _renamed(weights, targets, shared, adapter))

    # A method may hold one tensor under many names, of which PEFT saves one.
    written = {present[target] for target in targets.values()}
    return load, tuple(glob.escape(n) for n, tensor in present.items() if tensor not in written)


def _respelled(root: Any, adapter: str, catalog: Catalog, own: Mapping[str, str]) -> dict[str, str]:
    """Find today's names for the tensors of a file that was saved under transformers 4."""
    markers = {
        name: torch.empty(spec.shape, device="meta")
        for name, spec in catalog.tensors.items()
        if name not in own and ".lora_" in name
    }
    try:
        from peft.utils.transformers_weight_conversion import (
            convert_peft_adapter_state_dict_for_transformers as convert,
        )

        found = convert(root, root.peft_config[adapter], dict(markers), adapter) if markers else {}
    except Exception:  # This release has no conversions, or these tensors fit none.
        return {}
    old = {id(marker): name for name, marker in markers.items()}
    return {old[id(each)]: new for new, each in found.items() if id(each) in old and new in own}


def _is_a_copy(name: str, settings: Mapping[str, Any]) -> bool:
    """Whether it is in a module of which the trainer's adapter has a copy, with no ties."""
    return any(f"{module}." in name for module in settings.get("modules_to_save") or ())


def _renamed(
    weights: Iterable[tuple[str, Tensor]], own: Mapping[str, str], shared: set[str], adapter: str
) -> Iterable[tuple[str, Tensor]]:
    for name, weight in weights:
        if name not in own:
            raise UnsupportedReshard(
                f"The model's adapter {adapter} has no place for {name}. Make it with the "
                "trainer's target_modules and modules_to_save, or send the adapter merged."
            )
        if name in shared:
            raise UnsupportedReshard(
                f"{name} is trained beside the adapter {adapter}, and would change the base of "
                "the model's other adapters. List its module in modules_to_save on both sides."
            )
        yield own[name], weight


def _adapter_for(name: str, adapters: list[str]) -> str:
    if name not in adapters and len(adapters) != 1:
        raise UnsupportedReshard(
            f"The model has the adapters {', '.join(adapters)}, and none with the name of the "
            f"weight set, {name}. Add one with that name."
        )
    return name if name in adapters else adapters[0]
