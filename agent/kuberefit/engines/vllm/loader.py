"""Captures and reloads one rank's model in vLLM, and its draft model.

Unless vLLM reloads in place, it takes each layer's parameters off the device and gives them back
once that layer is loaded. So a reload that fails must put the unfinished layers back, and a
parameter that a loader writes without its `weight_loader` must be given memory first. A draft
borrows modules from its target, which a reload of the draft must leave alone.
"""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention.attention import set_default_quant_scales
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.model_loader.reload.layerwise import (
    _layerwise_process,
    _place_kernel_tensors,
    get_layerwise_info,
)
from vllm.model_executor.model_loader.reload.meta import SKIP_TENSORS
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from kuberefit.engines.configs import as_given
from kuberefit.engines.model import EngineModel, Load, LoadAgain
from kuberefit.engines.padding import Size, slice_length, unpadded_experts
from kuberefit.engines.twin import blank, own_parameters, parameters_of, stand_in, substituted
from kuberefit.engines.vllm import releases
from kuberefit.engines.vllm.balancer import ExpertSlots
from kuberefit.engines.vllm.settings import KernelSettings
from kuberefit.errors import UnsupportedReshard

_SCALES = "*.input_scale_ub", "*._[kvq]_scale", "*._prob_scale"
_EXPERT_MAPS = "*._expert_map", "*.expert_mask", "*.expert_*_to_*"


class VllmModel(EngineModel):
    """vLLM's target model or its draft. `options` go to the next base class."""

    bookkeeping: tuple[str, ...] = ("loaded_shard_ids", "_pending_indexer_wk_fp8")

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
        releases.pass_steps_on(model)
        self._direct_writes = _DirectWrites(model)
        # Where the worker keeps its balancer of experts, if it has one.
        self.balancer: Callable[[], Any] = lambda: None
        self._slots = ExpertSlots(model, lambda: self.balancer())
        self._settings = KernelSettings(model)
        self._steps: dict[nn.Module, Hashable] | None = None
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

    def unpadded(self, module: nn.Module) -> Mapping[str, tuple[int, ...]]:
        moe = getattr(module, "moe_config", None)
        if moe is None or not own_parameters(module):
            return {}
        total = moe.intermediate_size_per_partition_unpadded * moe.tp_size
        # MXFP4 is dealt out to the ranks in whole groups.
        grouped = "mxfp4" in str(getattr(_method(module), "weight_dtype", ""))
        own = slice_length(total, moe.tp_rank, moe.tp_size, 32 if grouped else 1)
        # The layer has the sizes of its parameters. A post-load step may raise the config's.
        layer: Any = module
        hidden = Size(moe.hidden_dim_unpadded, layer.hidden_size)
        intermediate = Size(own, layer.intermediate_size_per_partition)
        if hidden.real >= hidden.padded and intermediate.real >= intermediate.padded:
            return {}
        return unpadded_experts(module, hidden, intermediate, gated=moe.is_act_and_mul)

    def fill(self, module: nn.Module, name: str, data: Tensor) -> None:
        of_cache = isinstance(getattr(module, "quant_method", None), BaseKVCacheMethod)
        if not of_cache and name != "input_scale_ub":
            data.zero_()
        elif (live := own_parameters(module).get(name)) is not None and live.shape == data.shape:
            data.copy_(live)  # A checkpoint need not have these.
        else:
            data.copy_(_as_created(module)[name])

    def post_load_steps(self) -> Mapping[nn.Module, Hashable] | None:
        if releases.only_reloads_whole(self._config):
            return None
        if self._steps is None:
            self._steps = {m: _kind(m) for m in self.model.modules() if _has_step(m)}
        return self._steps

    @contextmanager
    def loadable(self) -> Iterator[None]:
        dtype = self._model_config.dtype
        with set_current_vllm_config(self._config), set_default_torch_dtype(dtype):
            yield

    def run_step(self, module: nn.Module) -> None:
        _rearm(module)
        layer: Any = module
        if (shared_experts := getattr(layer, "shared_expert_online_loader", None)) is not None:
            shared_experts.finalize(layer)
        layer.quant_method.process_weights_after_loading(layer)

    def after_steps(self) -> None:
        releases.run_model_hooks(self.model, self._model_config, self._device)
        self._check_kernels()

    def intact(self) -> bool:
        return not self._slots.moved

    def start_reload(self) -> None:
        releases.start_reload(self.model)

    @contextmanager
    def reloading(self) -> Iterator[None]:
        for module in self.model.modules():
            _rearm(module)
        with VllmModel.loadable(self), releases.buffers_kept(self.model):
            try:
                self.start_reload()
                self._direct_writes.give_memory()
                yield
                self._direct_writes.finish([*self.frozen, *self.optional(self.model)])
                releases.finish_reload(self.model, self._model_config, self._device)
            except BaseException:
                _drop_unfinished_layers(self.model)
                raise
        self._slots.reset()
        self._check_kernels()

    def _check_kernels(self) -> None:
        if not self._model_config.enforce_eager:
            self._settings.check()


def _method(module: nn.Module) -> Any:
    """Return a module's quantisation method, out of the wrapper that LoRA gives to experts'."""
    method = getattr(module, "quant_method", None)
    return getattr(method, "old_quant_method", method)


def _has_step(module: nn.Module) -> bool:
    method = _method(module)
    nothing = QuantizeMethodBase.process_weights_after_loading
    return (
        isinstance(method, QuantizeMethodBase)
        and type(method).process_weights_after_loading is not nothing
    )


def _kind(layer: Any) -> Hashable:
    method = _method(layer)
    widths = tuple(getattr(layer, "logical_widths", None) or ())
    kind: type = type(method)
    return kind, getattr(method, "experts_cls", None), widths


def _rearm(module: nn.Module) -> None:
    """Undo what would keep a module's post-load step from running a second time."""
    method = _method(module)
    if isinstance(method, QuantizeMethodBase):
        vars(module).pop("_already_called_process_weights_after_loading", None)
    if current_platform.is_cpu() and isinstance(method, UnquantizedFusedMoEMethod):
        method.moe_kernel = None  # vLLM packs a CPU's experts only when it makes this.


@torch.no_grad()
def _unset_cache_scales(model: nn.Module) -> None:
    """Reset the KV cache's scales: a dummy start makes them random, and few trainers have any."""
    for module in model.modules():
        if isinstance(getattr(module, "quant_method", None), BaseKVCacheMethod):
            live = own_parameters(module)
            for name, created in _as_created(module).items():
                if name in live:
                    live[name].copy_(created)
            set_default_quant_scales(module)


def _as_created(attention: Any) -> dict[str, Tensor]:
    """Return the scales of an attention layer's cache as they are before any is loaded."""
    scratch = copy(attention)
    scratch._parameters = {}
    attention.quant_method.create_weights(scratch)
    return own_parameters(scratch)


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

        self._sinks: dict[nn.Module, nn.Module] = {
            m: _Borrowed(m, device) for m in model.modules() if borrowed(m)
        }

    def substitute(self, module: nn.Module) -> nn.Module:
        return self._sinks.get(module, module)

    def optional(self, twin: nn.Module) -> Sequence[str]:
        # EAGLE-3 has this only with a vocabulary of its own.
        return [*super().optional(twin), "draft_id_to_target_id"]

    @contextmanager
    def loadable(self) -> Iterator[None]:
        with super().loadable(), substituted(self.model, self.substitute):
            yield

    def after_steps(self) -> None:
        # The hooks may derive tensors from the borrowed ones.
        borrowed = {sink: module for module, sink in self._sinks.items()}
        with substituted(self.model, lambda module: borrowed.get(module, module)):
            super().after_steps()

    def start_reload(self) -> None:
        # A reload would take the sinks' parameters away, and the target's apart.
        with substituted(self.model, lambda m: nn.Module() if m in self._sinks else m):
            super().start_reload()

    @contextmanager
    def reloading(self) -> Iterator[None]:
        # The steps after a load may derive tensors from the borrowed ones.
        with super().reloading(), substituted(self.model, self.substitute):
            yield
