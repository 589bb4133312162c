"""Captures and reloads one rank's model in vLLM, and its draft model."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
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
from vllm.model_executor.model_loader.reload.layerwise import (
    _layerwise_process,
    _place_kernel_tensors,
    get_layerwise_info,
)
from vllm.model_executor.model_loader.reload.meta import SKIP_TENSORS
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs
from vllm.utils.torch_utils import set_default_torch_dtype

from kuberefit.engines.base import parameters_of
from kuberefit.engines.configs import as_given
from kuberefit.engines.model import EngineModel, Load, LoadAgain
from kuberefit.engines.twin import blank, own_parameters, stand_in, substituted
from kuberefit.engines.vllm import releases
from kuberefit.errors import UnsupportedReshard

_SCALES = "*.input_scale_ub", "*._[kvq]_scale", "*._prob_scale"
_EXPERT_MAPS = "*._expert_map", "*.expert_mask", "*.expert_*_to_*"


class VllmModel(EngineModel):
    """vLLM's target model or its draft. `options` go to the next base class."""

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
        self.hf_config = as_given(model_config.hf_config)
        if model_config.disable_sliding_window:
            self.ignore += ("config.*sliding_window",)
        self._direct_writes = _DirectWrites(model)
        # Where the worker keeps its balancer of experts, if it has one.
        self.balancer: Callable[[], Any] = lambda: None
        self._dummy = load_config.load_format == "dummy"
        if self._dummy:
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
        preserved = () if self._dummy else releases.preserved_parameters(self._model_config)
        return [*parameters_of(twin, BaseKVCacheMethod), *preserved, *_SCALES, *_EXPERT_MAPS]

    def keeps(self, module: nn.Module, unloaded: Collection[str]) -> bool:
        if releases.reloads_in_place(self.model):
            return super().keeps(module, unloaded)
        # Layer by layer, vLLM leaves alone only a layer of which nothing is loaded.
        return self.blueprint(module).keys() <= set(unloaded)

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
        ):
            try:
                self.start_reload()
                self._direct_writes.give_memory()
                yield
                self._direct_writes.finish([*self.frozen, *self.optional(self.model)])
                releases.finish_reload(self.model, self._model_config, self._device)
            except BaseException:
                _drop_unfinished_layers(self.model)
                raise
        if (balancer := self.balancer()) is not None:
            route_to_initial_slots(balancer, self.model)


@torch.no_grad()
def _unset_cache_scales(model: nn.Module) -> None:
    """Reset the KV cache's scales: a dummy start makes them random, and few trainers have any."""
    for module in model.modules():
        if isinstance(getattr(module, "quant_method", None), BaseKVCacheMethod):
            for parameter in own_parameters(module).values():
                if isinstance(parameter, KVCacheScaleParameter):
                    parameter.copy_(KVCacheScaleParameter())
            set_default_quant_scales(module)


def route_to_initial_slots(balancer: Any, model: nn.Module) -> None:
    """Point the balancer at the experts' first slots, where vLLM's loader always puts them."""
    for state in balancer.model_states.values():
        if any(module is state.model for module in model.modules()):
            slots = balancer.build_initial_global_physical_to_logical_map(
                state.model.num_routed_experts, state.model.num_redundant_experts
            )
            layers = state.model.num_moe_layers
            releases.commit_expert_slots(state, torch.tensor(slots).repeat(layers, 1))


class _DirectWrites:
    """Gives memory to the parameters that a loader writes by itself, as gpt-oss's does.

    When vLLM reloads layer by layer, a parameter has no memory, and only what its `weight_loader`
    is given is kept. So these are loaded in host memory. The first reload shows which they are.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._names: dict[nn.Module, list[str]] = {}

    def give_memory(self) -> None:
        for module, names in self._names.items():
            for name in names:
                blank = getattr(module, name)
                setattr(module, name, stand_in(blank, torch.zeros_like(blank.data, device="cpu")))

    def finish(self, not_published: Sequence[str]) -> None:
        """Hand the loaded parameters to vLLM. Raises LoadAgain if it finds more such parameters."""
        if missed := self._missed(not_published):
            for module, name in missed:
                self._names.setdefault(module, []).append(name)
            raise LoadAgain
        for module, names in self._names.items():
            info = get_layerwise_info(module)
            for name in names:
                loaded = getattr(module, name)
                setattr(module, name, stand_in(loaded, loaded.data.to(info.restore_device)))
            _layerwise_process(module, info)

    def _missed(self, not_published: Sequence[str]) -> list[tuple[nn.Module, str]]:
        """Find the parameters that the loader wrote without `weight_loader`."""
        # The capture has shown that the loader writes each parameter, under one of its names.
        layers = [(p, m, get_layerwise_info(m)) for p, m in self._model.named_modules()]
        serving = {
            module: info.kernel_tensors[0] if info.kernel_tensors else own_parameters(module)
            for _, module, info in layers
        }
        uses = Counter(id(tensor) for tensors in serving.values() for tensor in tensors.values())
        missed = []
        for path, module, info in layers:
            handed = {name for name, _ in info.loaded_weights}
            for name, parameter in own_parameters(module).items():
                if not info.can_load() or not parameter.is_meta or name in handed:
                    continue
                whole_name = f"{path}.{name}".lstrip(".")
                optional = any(fnmatchcase(whole_name, glob) for glob in not_published)
                tied = uses[id(serving[module].get(name))] > 1
                if parameter.numel() and not optional and not tied:
                    missed.append((module, name))
        return missed


def _drop_unfinished_layers(model: nn.Module) -> None:
    """Drop what a failed reload has buffered, or the next would finish those layers too soon."""
    for module in model.modules():
        info = get_layerwise_info(module)
        if info.kernel_tensors is not None:
            _place_kernel_tensors(module, info)
        info.reset()


class _Borrowed(nn.Module):
    """Stands for a module that the draft borrows. It has its names, and drops what it is given."""

    def __init__(self, like: nn.Module, device: torch.device) -> None:
        super().__init__()
        like = getattr(like, "base_layer", like)
        for name in own_parameters(like):
            parameter = nn.Parameter(torch.empty(0, device=device), requires_grad=False)
            rows = getattr(like, "org_vocab_size", None) if name == "weight" else None
            vars(parameter)["weight_loader"] = _dropper(rows)
            self.register_parameter(name, parameter)
        for name, child in like.named_children():
            self.add_module(name, _Borrowed(child, device))


def _dropper(rows: int | None) -> Any:
    def drop(param: Tensor, loaded_weight: Tensor, *_: Any, **__: Any) -> None:
        if rows is not None and len(loaded_weight) < rows:
            raise UnsupportedReshard(
                f"The draft has a vocabulary of its own, of {len(loaded_weight)} tokens, and vLLM "
                f"has given it the target's, of {rows}. It does so on dummy weights, so start it "
                "from the draft's checkpoint."
            )

    return drop


class OnAnotherStage(nn.Module):
    """The draft of a rank that is not in a pipeline's last stage, and so holds none of it."""

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for _ in weights:
            pass


class VllmDraft(VllmModel):
    """vLLM's draft model. Make it outside a reload, which swaps the target's parameters."""

    bookkeeping = (*VllmModel.bookkeeping, "has_own_embed_tokens", "has_own_lm_head")

    def __init__(
        self, model: nn.Module, target: nn.Module, config: Any, device: torch.device
    ) -> None:
        speculation = config.speculative_config
        load_config = speculation.draft_load_config or config.load_config
        super().__init__(model, config, speculation.draft_model_config, load_config, device)
        theirs = {*map(id, target.modules()), *map(id, target.parameters())}

        def borrowed(module: nn.Module) -> bool:
            own = {id(parameter) for parameter in module.parameters()}
            return id(module) in theirs or (bool(own) and own <= theirs)

        self._sinks = {m: _Borrowed(m, device) for m in model.modules() if borrowed(m)}

    def substitute(self, module: nn.Module) -> nn.Module:
        return self._sinks.get(module, module)

    def optional(self, twin: nn.Module) -> Sequence[str]:
        # EAGLE-3 has this only with a vocabulary of its own.
        return [*super().optional(twin), "draft_id_to_target_id"]

    def start_reload(self) -> None:
        # A reload would take the sinks' parameters away, and the target's apart.
        with substituted(self.model, lambda m: nn.Module() if m in self._sinks else m):
            super().start_reload()

    @contextmanager
    def reloading(self) -> Iterator[None]:
        # The steps after a load may derive tensors from the borrowed ones.
        with super().reloading(), substituted(self.model, self.substitute):
            yield
