"""Names a PEFT adapter's tensors as PEFT's files do, and loads them into a PEFT model.

PEFT is imported only for a model that it has made.
"""

import glob
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from kuberefit.errors import UnsupportedReshard
from kuberefit.inference.capture.default import copy_into
from kuberefit.inference.capture.slots import slots
from kuberefit.inference.capture.weights import Load

# What begins each name in an adapter's file, before the bare model's own.
PREFIX = "base_model.model."
WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
# Settings that, beside its tensors, decide what an adapter computes.
_DECISIVE = re.compile(
    r"peft_type|r|rank_pattern|.*alpha.*|.*scaling.*|use_.*|alora_.*|.*_indices|layer_replication"
)


def configuration(settings: Any) -> str:
    """Serialise a PeftConfig or a mapping. Equal settings give equal text in every process."""
    fields = settings.to_dict() if hasattr(settings, "to_dict") else settings
    return json.dumps(dict(fields), sort_keys=True, default=_plain)


def _plain(value: object) -> object:
    return sorted(value) if isinstance(value, set | frozenset) else str(value)


def peft_root(model: nn.Module) -> nn.Module | None:
    """Find the outermost module that PEFT has given adapters."""
    tuned = (m for m in model.modules() if "peft_config" in vars(m) or _is_peft_model(m))
    return next(tuned, None)


def _is_peft_model(module: nn.Module) -> bool:
    return hasattr(type(module), "peft_config")


def saved_names(root: Any, adapter: str, names: Iterable[str]) -> dict[str, str]:
    """Map those of the root's tensors that PEFT saves with the adapter to their saved names."""
    from peft import get_peft_model_state_dict

    # PEFT would gather the tensors themselves, so it is given markers to sort.
    markers = {name: torch.empty(0, device="meta") for name in names}
    owners = {id(marker): name for name, marker in markers.items()}
    method = root.peft_config[adapter].peft_type
    refusal = UnsupportedReshard(
        f"PEFT saves an adapter of the kind {getattr(method, 'value', method)} in another form "
        "than it trains it, so it cannot be sent alone. Leave out adapter= to have it merged."
    )
    try:
        saved = get_peft_model_state_dict(root, markers, adapter, save_embedding_layers=False)
    except (IndexError, KeyError, RuntimeError) as error:
        raise refusal from error
    if not all(id(marker) in owners for marker in saved.values()):
        raise refusal
    prefix = "" if _is_peft_model(root) else PREFIX
    return {owners[id(marker)]: prefix + name for name, marker in saved.items()}


def adapter_loader(model: nn.Module, name: str, published: str) -> tuple[Load, tuple[str, ...]]:
    """Return a loader of the set `name` into a PEFT model, and globs of the other tensors."""
    root: Any = peft_root(model)
    if root is None:
        raise UnsupportedReshard(
            f"The weight set {name} is a PEFT adapter, and this model has none. Give Receiver a "
            "PEFT model or a load=, or have Publisher merge the adapter by leaving out adapter=."
        )
    adapter = _adapter_for(name, list(root.peft_config))
    _check_settings(adapter, json.loads(configuration(root.peft_config[adapter])), published)
    if any(adapter in vars(module).get("merged_adapters", ()) for module in root.modules()):
        raise UnsupportedReshard(
            f"The adapter {adapter} is merged into the model's weights, which would keep its old "
            "values. Call unmerge_adapter()."
        )
    path = next(path for path, module in model.named_modules() if module is root)
    inside = f"{path}." if path else ""
    present = [slot.name for slot in slots(model)]
    plain = {WRAPPER.sub("", n.removeprefix(inside)): n for n in present if n.startswith(inside)}
    own = {saved: plain[n] for n, saved in saved_names(root, adapter, plain).items()}

    def load(weights: Iterable[tuple[str, Tensor]]) -> None:
        copy_into(model, _renamed(weights, own, adapter))

    return load, tuple(map(glob.escape, set(present) - set(own.values())))


def _renamed(
    weights: Iterable[tuple[str, Tensor]], own: Mapping[str, str], adapter: str
) -> Iterable[tuple[str, Tensor]]:
    for name, weight in weights:
        if name not in own:
            raise UnsupportedReshard(
                f"The model's adapter {adapter} has no place for {name}. Make it with the "
                "trainer's target_modules and modules_to_save."
            )
        yield own[name], weight


def _adapter_for(name: str, adapters: list[str]) -> str:
    if name not in adapters and len(adapters) != 1:
        raise UnsupportedReshard(
            f"The model has the adapters {', '.join(adapters)}, and none with the name of the "
            f"weight set, {name}. Add one with that name."
        )
    return name if name in adapters else adapters[0]


def _check_settings(adapter: str, own: Mapping[str, Any], published: str) -> None:
    theirs = json.loads(published)
    for key in sorted(theirs.keys() | own.keys()):
        value = theirs.get(key)
        if _DECISIVE.fullmatch(key) and (own.get(key) or None) != (value or None):
            raise UnsupportedReshard(
                f"The trainer's adapter has {key}={value!r:.80}, and the model's adapter {adapter} "
                f"has {own.get(key)!r:.80}. Make both with the same configuration."
            )
