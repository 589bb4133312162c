"""Loads adapters into SGLang, which keeps each in host memory and some in a pool on the device.

An error while SGLang fills that pool ends the scheduler, and SGLang drops a tensor for which it has
no place. So each adapter is first tried on a copy of the pool that has no memory. An adapter that
has been removed stays loaded until the requests that a pause has kept for it have ended.
"""

import copy
import re
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.lora.lora import LoRAAdapter
from sglang.srt.lora.lora_config import LoRAConfig
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.lora.utils import get_normalized_target_modules, get_target_module_name
from torch import Tensor

from kuberefit.engines.adapters import Adapter, AdapterSlots
from kuberefit.engines.bases import EngineBase, LinearPart
from kuberefit.engines.sglang import releases
from kuberefit.errors import InstallFailed, UnsupportedReshard
from kuberefit.net import NAME
from kuberefit.net.protocol import MAX_REMOVALS

_MATRIX = re.compile(r"(?P<module>.+)\.lora_(?:[AB]\.weight|embedding_[AB])")
_EXPERT = re.compile(r"experts\.\d+\.")
_LAYER = re.compile(r"layers\.(\d+)\.(.+)")
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_MERGE = "or leave out adapter= to have Publisher merge it."


class SglangAdapters(AdapterSlots):
    """SGLang's LoRA manager. An adapter keeps its id, since requests in flight carry that."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self.base = _Base(manager)
        # The ids of those that came from weight sets, by name.
        self.ids: dict[str, str] = {}
        # The last ids that were removed, each with its name. Requests for them may be on their way.
        self.removed: dict[str, str] = {}
        # Those of them that are still loaded, for the requests that a pause has kept.
        self._to_free: set[str] = set()
        # The removals so far, and the number of the last one of each name. All ranks count alike.
        self._removals = 0
        self._last_removals: dict[str, int] = {}

    def check(self, adapter: Adapter) -> None:
        _check_settings(adapter)
        config, pool = _config(adapter), self._manager.memory_pool
        if config["r"] > pool.max_lora_rank:
            raise UnsupportedReshard(
                f"The adapter {adapter.name} has rank {config['r']}, and SGLang has room for "
                f"{pool.max_lora_rank}. Start it with --max-lora-rank {config['r']}."
            )
        if outside := get_normalized_target_modules(config["target_modules"]) - pool.target_modules:
            raise UnsupportedReshard(
                f"The adapter {adapter.name} changes {', '.join(sorted(outside))}, where SGLang "
                f"has no LoRA. Add that to --lora-target-modules, {_MERGE}"
            )
        try:
            self._try_loading(adapter, LoRAConfig.from_dict(config))
        except Exception as error:
            raise UnsupportedReshard(
                f"SGLang cannot load the adapter {adapter.name}. {type(error).__name__}: "
                f"{error!s:.300}. It takes q_proj only with v_proj, k_proj only with both, and "
                f"up_proj only with gate_proj. Change the adapter's target_modules, {_MERGE}"
            ) from error

    def load(self, adapter: Adapter) -> None:
        manager, pool = self._manager, self._manager.memory_pool
        old = next((r for r in manager.lora_refs.values() if r.lora_name == adapter.name), None)
        known = self.ids.get(adapter.name)
        # A later adapter of a removed one's name gets another id.
        removal = self._last_removals.get(adapter.name, "")
        fresh = LoRARef.deterministic_id(adapter.name, f"{NAME}{removal}")
        lora_id = old.lora_id if old else known or fresh
        if lora_id not in self._to_free:
            self.removed.pop(lora_id, None)
        self.ids[adapter.name] = lora_id
        on_the_device = lora_id in pool.uid_to_buffer_id
        if old:
            _check_result(adapter, manager.unload_lora_adapter(old))
        releases.free_slot(pool, lora_id)
        new = reference(adapter.name, lora_id, pinned=bool(old and old.pinned))
        _check_result(
            adapter, manager.load_lora_adapter_from_tensors(new, adapter.tensors, _config(adapter))
        )
        if on_the_device:
            # With overlapped loading, requests that were paused in place do not fetch it again.
            manager.fetch_new_loras({lora_id})

    def unload(self, name: str) -> None:
        """Have its requests refused. Its memory goes with `free_removed`."""
        self._removals += 1
        self._last_removals.pop(name, None)
        self._last_removals[name] = self._removals
        if len(self._last_removals) > MAX_REMOVALS:
            del self._last_removals[next(iter(self._last_removals))]
        if (lora_id := self.ids.pop(name, None)) is not None:
            self.removed[lora_id] = name
            self._to_free.add(lora_id)
            if len(self.removed) > MAX_REMOVALS:
                del self.removed[next(iter(self.removed))]

    @property
    def has_any_to_free(self) -> bool:
        return bool(self._to_free)

    def free_removed(self) -> None:
        """Unload the adapters that have been removed, once no request has them."""
        manager = self._manager
        while self._to_free:
            if loaded := manager.lora_refs.get(lora_id := self._to_free.pop()):
                manager.unload_lora_adapter(loaded)
            releases.free_slot(manager.memory_pool, lora_id)

    def _try_loading(self, adapter: Adapter, config: Any) -> None:
        """Load zeros into a pool with no memory. An error in the real one ends the scheduler."""
        manager = self._manager
        manager.validate_new_adapter(config, LoRARef(lora_name="", lora_path="", pinned=False))
        trial = LoRAAdapter(
            "trial",
            config,
            manager.base_hf_config,
            manager.load_config,
            manager.lora_backend,
            base_model=manager.base_model,
        )
        zeros = {
            n: torch.zeros((), dtype=t.dtype).expand(t.shape) for n, t in adapter.tensors.items()
        }
        trial.initialize_weights_from_tensors(zeros)
        self._check_places(trial, zeros)
        pool = copy.copy(manager.memory_pool)
        vars(pool).update(_without_memory(vars(pool)), pin_memory_available=False)
        ends = manager.embed_tokens_module, manager.lm_head_module
        pool.load_lora_weight_to_buffer("trial", 0, trial, manager.lora_modules, *ends)

    def _check_places(self, trial: Any, tensors: dict[str, Tensor]) -> None:
        """Refuse tensors that SGLang would drop: outside its layers, or in another's place."""
        manager, targets = self._manager, self._manager.memory_pool.target_modules
        lost = [
            name for name in tensors if not re.search(r"layers\.\d+\.|embed_tokens|lm_head", name)
        ]
        for layer, modules in zip(trial.layers, manager.lora_modules, strict=False):
            wrapped = {target for target in targets if any(target in path for path in modules)}
            taken = set()
            # A layer with no modules is in another pipeline stage.
            for name in layer.weights if modules else ():
                if not _EXPERT.search(name) and layer.weights[name].dim() == 2:
                    place = get_target_module_name(name, targets), "lora_A" in name
                    if place in taken or place[0] not in wrapped:
                        lost.append(name)
                    taken.add(place)
        if lost:
            raise ValueError(f"it has no place for {lost[0]}")


class _Base(EngineBase):
    """The layers that SGLang's LoRA manager has wrapped. It knows them by number and last names."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def linear(self, path: str) -> LinearPart | None:
        match, layers = _LAYER.search(path), self._manager.lora_modules
        if match is None or int(match[1]) >= len(layers):
            return None
        for own, module in layers[int(match[1])].items():
            owner, _, last = own.rpartition(".")
            names = [own, *(f"{owner}.{part}" for part in _FUSED.get(last, ()))]
            found = [n for n, name in enumerate(names) if name.endswith(f".{match[2]}")]
            if found and isinstance(layer := getattr(module, "base_layer", None), LinearBase):
                return LinearPart(layer, found[0] - 1 if found[0] else None, *_place(layer))
        return None

    def parameters(self) -> dict[str, Tensor]:
        return dict(self._manager.base_model.named_parameters())


def _place(layer: Any) -> tuple[int, int]:
    """Return this rank's number among those that split a layer, and how many they are."""
    if (group := getattr(layer, "tp_group", None)) is not None:
        return group.rank_in_group, group.world_size
    return getattr(layer, "tp_rank", 0), getattr(layer, "tp_size", 1)


def reference(name: str, lora_id: str, *, pinned: bool = False) -> Any:
    return LoRARef(lora_id=lora_id, lora_name=name, lora_path=f"{NAME}:{name}", pinned=pinned)


def _check_settings(adapter: Adapter) -> None:
    for key in ("bias", "modules_to_save"):
        if (value := adapter.config.get(key)) and value != "none":
            raise UnsupportedReshard(
                f"The adapter {adapter.name} has {key}={value!r:.100}, which SGLang does not "
                f"compute as PEFT does. Train without it, {_MERGE}"
            )
    for name in adapter.tensors:
        if not _MATRIX.fullmatch(name):
            raise UnsupportedReshard(
                f"The adapter {adapter.name} holds {name}, and SGLang takes only LoRA's two "
                f"matrices. Freeze it, {_MERGE}"
            )


def _config(adapter: Adapter) -> dict[str, Any]:
    """List the target modules from the tensors, since SGLang cannot read PEFT's patterns."""
    modules = {match["module"] for name in adapter.tensors if (match := _MATRIX.fullmatch(name))}
    targets = {".".join(module.split(".")[-2:]) for module in modules}
    return {"peft_type": "LORA", **adapter.config, "target_modules": sorted(targets)}


def _without_memory(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_like(value, device="meta")
    if type(value) is dict:
        return {key: _without_memory(item) for key, item in value.copy().items()}
    return [_without_memory(item) for item in value] if type(value) is list else value


def _check_result(adapter: Adapter, result: Any) -> None:
    if not result.success:
        raise InstallFailed(
            f"SGLang did not take the adapter {adapter.name}. {result.error_message}"
        )
