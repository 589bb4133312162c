"""Sees through what training wraps around a model: DDP, FSDP1, compile, checkpointing, PEFT.

Wrappers are known by their class names, so that no framework is imported to look for it.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, nn

from kuberefit.errors import UnsupportedReshard
from kuberefit.inference.capture.names import LORA, WRAPPER
from kuberefit.tiles.catalog import ORIGINAL
from kuberefit.trainer.sources import merging, sharding
from kuberefit.trainer.sources.layout import LocalParts, Values
from kuberefit.trainer.sources.merging import computed
from kuberefit.trainer.sources.reading import Reading
from kuberefit.trainer.sources.shard import Shard

# The attribute that holds what each class wraps.
_INSIDE = {
    **dict.fromkeys(["DistributedDataParallel", "DataParallel", "DeepSpeedEngine"], "module"),
    **dict.fromkeys(["Float16Module", "_BaseDataParallel"], "module"),
    "OptimizedModule": "_orig_mod",
    **dict.fromkeys(["PeftModel", "PeftMixedModel"], "base_model"),
    "BaseTuner": "model",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}
_EDITED = {
    "BaseTunerLayer",
    "DistributedDataParallel",
    "ModulesToSaveWrapper",
    "TrainableTokensWrapper",
}
_NEVER_MERGED = {"AdaptionPromptModel", "XLoraModel"}
_SENT_ALONE: WeakKeyDictionary[nn.Module, WeakSet[Any]] = WeakKeyDictionary()


def lineage(module: object) -> frozenset[str]:
    kind: type = type(module)
    return _lineage(kind)


@functools.cache
def _lineage(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__)


def innermost(model: nn.Module) -> nn.Module:
    while wrapper := lineage(model) & _INSIDE.keys():
        refuse_prompts(model)
        model = getattr(model, _INSIDE[min(wrapper)])
    return model


def refuse_prompts(model: nn.Module) -> None:
    if (prompt := model._modules.get("prompt_encoder")) is not None:
        name = next((name for name, _ in prompt.named_parameters()), "")
        raise UnsupportedReshard(
            f"prompt_encoder.{name} holds a learned prompt, which is no part of the model's "
            "weights, so engines would serve the untrained model. Train an adapter that "
            "can be merged, such as LoRA."
        )


def sent_alone(model: nn.Module) -> WeakSet[Any]:
    """Return the readers that now send one of the model's adapters alone. Each has its `name`."""
    return _SENT_ALONE.setdefault(innermost(model), WeakSet())


class ModuleState:
    """Reads a wrapped module's tensors, under the names that the bare module has for them.

    With `within`, they are those of that module instead, which may be one of the wrappers.
    """

    def __init__(self, wrapped: nn.Module, within: nn.Module | None = None) -> None:
        self.model = innermost(wrapped) if within is None else within
        # The flat parameter that FSDP1 has made of each module's own.
        self._flat: dict[nn.Module, Tensor] = {}
        self._flattened: dict[nn.Module, dict[str, Tensor | sharding.FlatShard]] = {}
        self._wrappers: dict[str, Any] = {}
        self._parametrized = False
        for path, module in wrapped.named_modules():
            if "FullyShardedDataParallel" in (kinds := lineage(module)):
                for owner, name, run in sharding.of_fsdp1(WRAPPER.sub("", path), module):
                    self._flattened.setdefault(owner, {})[name] = run
                    self._flat[owner] = module._handle.flat_param
            elif within is None and not kinds.isdisjoint(_NEVER_MERGED):
                raise UnsupportedReshard(
                    f"What {type(module).__name__} adds depends on the input, so it cannot be "
                    "merged into the weights. Send it alone to a PEFT model, with adapter=."
                )
            elif "ParametrizationList" in kinds:
                self._parametrized = True
            elif not kinds.isdisjoint(_EDITED):
                self._wrappers = self._wrappers or self._find_wrappers()
        self._unmerged = {
            prefix: module for prefix, module in self._wrappers.items() if _is_unmerged(module)
        }

    @property
    def has_adapters(self) -> bool:
        """Whether the forward pass uses adapters that are not merged into the weights."""
        return bool(self._unmerged)

    @property
    def is_bare(self) -> bool:
        """Whether what it publishes is the state dict of `model`, whatever state that is in."""
        edited = any("DistributedDataParallel" not in lineage(m) for m in self._wrappers.values())
        return not (edited or self._flattened or self._parametrized)

    @property
    def is_flattened(self) -> bool:
        return bool(self._flattened)

    def trained(self, tensors: Mapping[str, Any]) -> dict[str, int]:
        """Find which of the `unedited` tensors take gradients. Tied names get the same number."""
        if not self._flattened and _keeps_variables(self.model):
            return {n: id(t) for n, t in tensors.items() if getattr(t, "requires_grad", False)}
        found = {}
        for path, module in self.model.named_modules(remove_duplicate=False):
            for key, value in {**module._parameters, **self._flattened.get(module, {})}.items():
                flag = module._parameters.get(key, self._flat.get(module))
                if flag is not None and flag.requires_grad and key != "_flat_param":
                    found[WRAPPER.sub("", f"{path}.{key}" if path else key)] = id(value)
        return found

    def base_names(self, names: Iterable[str]) -> list[str]:
        """Pick the names from `unedited` that lie in none of the adapters of PEFT's layers."""
        edits = _edits(self._wrappers, adapted=False)
        return [name for name in names if _edited(name, edits) is not None]

    def merged_prefixes(self) -> tuple[str, ...]:
        """List the beginnings of the names in the layers whose weights hold an adapter now."""
        return tuple(p for p, layer in self._wrappers.items() if vars(layer).get("merged_adapters"))

    def adapter_names(self, names: Iterable[str]) -> list[str]:
        """Pick the names from `as_it_is` that belong to unmerged adapters."""
        edits = _edits(self._unmerged)
        return [name for name in names if _edited(name, edits) is None]

    def as_it_is(self) -> dict[str, Any]:
        """Return the tensors with no merge. Layers keep unmerged adapters, and PEFT's names."""
        return self._renamed({p: m for p, m in self._wrappers.items() if p not in self._unmerged})

    def merged(self) -> dict[str, Any]:
        tensors, edits = self._renamed(self._wrappers), _edits(self._wrappers)
        outer, refusals = None, []
        alone = {reader.name for reader in _SENT_ALONE.get(self.model, ())}
        for prefix, layer in self._wrappers.items() if alone else ():
            if twice := alone.intersection(vars(layer).get("merged_adapters", ())):
                raise _counted_twice(min(twice), prefix)
        for prefix, layer in self._unmerged.items():
            # A layer merges those inside it too, and they follow it in the order of modules.
            if outer is not None and prefix.startswith(outer):
                continue
            outer = prefix
            if (plain := _edited(f"{prefix}base_layer.", edits)) is not None:
                try:
                    results = merging.merged(plain.removesuffix("."), layer, self._flattened)
                    # An adapter that is still zero adds nothing, so this is the base itself.
                    twice = alone.intersection(layer.active_adapters)
                    if twice and any(_differs(tensors, plain, *each) for each in results.items()):
                        raise _counted_twice(min(twice), prefix)
                except UnsupportedReshard as refusal:
                    refusals.append(refusal)  # The other ranks go on gathering, and would hang.
                else:
                    tensors.update((plain + name, shards) for name, shards in results.items())
        if refusals:
            raise refusals[0]
        return tensors

    def _find_wrappers(self) -> dict[str, Any]:
        """Find the inner wrappers, each by the prefix of the names under it."""
        return {
            WRAPPER.sub("", path and f"{path}."): module
            for path, module in self.model.named_modules(remove_duplicate=False)
            if not lineage(module).isdisjoint(_EDITED)
        }

    def _renamed(self, wrappers: Mapping[str, Any]) -> dict[str, Any]:
        edits = _edits(wrappers)
        return {
            new: value
            for name, value in self._with_computed(self.unedited())
            # Transformer Engine saves its FP8 history there, as a tensor. No engine loads that.
            if name.rpartition(".")[2] != "_extra_state"
            if (new := _edited(WRAPPER.sub("", name), edits) if edits else name)
        }

    def _with_computed(self, tensors: Iterable[tuple[str, Any]]) -> Iterable[tuple[str, Any]]:
        """Add each parametrized weight, for engines that cannot compute it from its originals."""
        if not self._parametrized:
            return tensors
        state = {WRAPPER.sub("", name): value for name, value in tensors}
        inputs: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, value in state.items():
            if match := ORIGINAL.fullmatch(name):
                inputs[match["owner"] + match["weight"]][match["key"]] = value
        for path, module in self.model.named_modules(remove_duplicate=False):
            name = re.sub(r"parametrizations\.(?=\w+$)", "", WRAPPER.sub("", path))
            if "ParametrizationList" in lineage(module) and name in inputs:
                state[name] = computed(module, inputs[name])
        state = {name: value for name, value in state.items() if value is not None}
        return state.items()

    def unedited(self) -> Iterable[tuple[str, Any]]:
        """Return the tensors under the names that `model` has for them.

        `named_parameters` would miss buffers, and FSDP2's resharding.
        """
        model = self.model
        if self._flattened:
            return self._walk()
        # Detaching a DTensor costs more than all the rest, but an override may take no arguments.
        if _keeps_variables(model):
            return model.state_dict(keep_vars=True).items()
        partitioned = {
            name: parameter
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if hasattr(parameter, "ds_tensor")
        }
        return ((name, partitioned.get(name, value)) for name, value in model.state_dict().items())

    def _walk(self) -> Iterator[tuple[str, Any]]:
        """Yield the tensors without calling FSDP1's `state_dict`, which gathers."""
        for path, module in self.model.named_modules(remove_duplicate=False):
            own = {**module._parameters, **self._flattened.get(module, {}), **module._buffers}
            for name, value in own.items():
                saved = name != "_flat_param" and name not in module._non_persistent_buffers_set
                if saved and value is not None:
                    yield f"{path}.{name}" if path else name, value


def _keeps_variables(model: nn.Module) -> bool:
    """Whether its `state_dict` is torch's, which can return the parameters themselves."""
    return type(model).state_dict is nn.Module.state_dict and "state_dict" not in vars(model)


def _differs(tensors: Mapping[str, Any], prefix: str, key: str, merged: list[Shard]) -> bool:
    """Whether a merge has changed this rank's parts of a weight."""
    reading = Reading([(key, tensors[prefix + key])])
    parts, values = reading.layouts()[key].parts, Values(reading.locals)
    pairs = zip(parts, merged, strict=False)
    return not all(values[part].cpu().equal(shard.tensor) for part, shard in pairs)


def _counted_twice(adapter: str, prefix: str) -> UnsupportedReshard:
    return UnsupportedReshard(
        f"The adapter {adapter} would count twice: this Publisher merges it into {prefix}weight, "
        "and another sends it alone. Publish the base within `with model.disable_adapter():`, or "
        "close the other Publisher."
    )


def _is_unmerged(module: Any) -> bool:
    if "BaseTunerLayer" not in lineage(module) or module.disable_adapters:
        return False
    present = {name for layer in module.adapter_layer_names for name in getattr(module, layer)}
    return bool(present.intersection(module.active_adapters) - set(module.merged_adapters))


def _edits(wrappers: Mapping[str, Any], adapted: bool = True) -> dict[str, str | None]:
    """Map prefixes of names to what replaces each. None drops the tensors under a prefix.

    With `adapted`, a module that an active adapter has a copy of is replaced by that copy.
    """
    edits: dict[str, str | None] = {}
    for prefix, module in wrappers.items():
        kinds = lineage(module)
        if "DistributedDataParallel" in kinds:
            kept = ["module"]
        elif "TrainableTokensWrapper" in kinds:
            kept = ["token_adapter"]
        elif "ModulesToSaveWrapper" in kinds:
            active = module.active_adapters if adapted and not module.disable_adapters else []
            kept = [f"modules_to_save.{name}" for name in active if name in module.modules_to_save]
            kept = kept or ["original_module"]
        else:
            kept = ["base_layer"]
        edits.update(dict.fromkeys(f"{prefix}{child}." for child in module._modules))
        edits.update((f"{prefix}{child}.", prefix) for child in kept)
    return edits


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
            raise UnsupportedReshard(
                f"{name} is one of FSDP1's flat parameters, which do not say where each tensor "
                "lies. Pass Publisher the module itself."
            )
        if plain.setdefault(WRAPPER.sub("", name), layout) != layout:
            raise UnsupportedReshard(f"{name} is published twice, with and without its wrapper.")
    return plain


def lora_names(names: Iterable[str]) -> list[str]:
    return [name for name in names if LORA.search(name)]
