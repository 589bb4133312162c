"""How one rank's model is captured and reloaded in vLLM."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention.attention import set_default_quant_scales
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization.kv_cache import (
    BaseKVCacheMethod,
    KVCacheScaleParameter,
)
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import SKIP_TENSORS
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs
from vllm.utils.torch_utils import set_default_torch_dtype

from kuberefit.engines.base import parameters_of
from kuberefit.engines.model import EngineModel, Load
from kuberefit.engines.twin import blank, own_parameters
from kuberefit.engines.vllm import releases
from kuberefit.engines.vllm.layerwise import DirectWrites, drop_unfinished_layers

_SCALES = "*.input_scale_ub", "*._[kvq]_scale", "*._prob_scale"
_EXPERT_MAPS = "*._expert_map", "*.expert_mask", "*.expert_*_to_*"


class VllmModel(EngineModel):
    """The target or the draft. `options` are for the next class in line."""

    bookkeeping: tuple[str, ...] = ("loaded_shard_ids",)

    def __init__(
        self,
        model: nn.Module,
        config: Any,
        model_config: Any,
        load_config: Any,
        device: torch.device,
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        self.in_place = releases.reloads_in_place(model)
        self._config, self._model_config, self._device = config, model_config, device
        self._direct_writes = DirectWrites(model)
        # Where the worker keeps its balancer of experts, if it has one.
        self.balancer: Callable[[], Any] = lambda: None
        if load_config.load_format == "dummy":
            _unset_cache_scales(model)

    def blueprint(self, module: nn.Module) -> Mapping[str, Tensor]:
        live = own_parameters(module)
        recorded, buffers = get_layerwise_info(module).restore_metadata
        # Attention has only buffers at first. Some releases then derive parameters for it.
        unknown = not recorded and not buffers
        made = {name: live[name] for name in live if name in SKIP_TENSORS or unknown}
        blanks = {name: blank(like) for name, like in (made | recorded).items()}
        for parameter in blanks.values():
            restore_layer_refs(parameter, module)
            # This wrapper would hand the twin's tensors to the live layer.
            for key, value in vars(parameter).items():
                if getattr(value, "__name__", "") == "online_process_loader":
                    vars(parameter)[key] = value.__wrapped__
        return blanks

    def loader(self, model: Any) -> Load:
        unused = releases.unused_weights(model)
        return lambda weights: model.load_weights(pair for pair in weights if not unused(pair[0]))

    def optional(self, twin: nn.Module) -> Sequence[str]:
        preserved = releases.preserved_parameters(self._model_config)
        return [*parameters_of(twin, BaseKVCacheMethod), *preserved, *_SCALES, *_EXPERT_MAPS]

    def start_reload(self) -> None:
        releases.start_reload(self.model)

    @contextmanager
    def reloading(self) -> Iterator[None]:
        for module in self.model.modules():
            method = getattr(module, "quant_method", None)
            if self._device.type == "cpu" and isinstance(method, UnquantizedFusedMoEMethod):
                method.moe_kernel = None  # vLLM packs a CPU's experts only when it makes this.
        with (
            set_current_vllm_config(self._config),
            set_default_torch_dtype(self._model_config.dtype),
            releases.buffers_kept(self.model),
            releases.derived_tensors_kept(self.model),
        ):
            try:
                self.start_reload()
                self._direct_writes.give_memory()
                yield
                self._direct_writes.finish([*self.frozen, *self.optional(self.model)])
                releases.finish_reload(self.model, self._model_config, self._device)
            except BaseException:
                drop_unfinished_layers(self.model)
                raise
        if (balancer := self.balancer()) is not None:
            route_to_initial_slots(balancer, self.model)


@torch.no_grad()
def _unset_cache_scales(model: nn.Module) -> None:
    """A dummy start makes them random, and most trainers publish none to put in their place."""
    for module in model.modules():
        if isinstance(getattr(module, "quant_method", None), BaseKVCacheMethod):
            for parameter in own_parameters(module).values():
                if isinstance(parameter, KVCacheScaleParameter):
                    parameter.copy_(KVCacheScaleParameter())
            set_default_quant_scales(module)


def route_to_initial_slots(balancer: Any, model: nn.Module) -> None:
    """vLLM's loader puts experts where they are at a start, wherever the balancer moved them."""
    for state in balancer.model_states.values():
        if any(module is state.model for module in model.modules()):
            slots = balancer.build_initial_global_physical_to_logical_map(
                state.model.num_routed_experts, state.model.num_redundant_experts
            )
            layers = state.model.num_moe_layers
            releases.commit_expert_slots(state, torch.tensor(slots).repeat(layers, 1))
