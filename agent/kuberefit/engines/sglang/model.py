"""Captures and reloads the models of an SGLang scheduler, which are its target and its draft.

After the first load, SGLang repacks parameters, wraps layers for LoRA, and lends the target's
embeddings to the draft. A loader must find each module as it was before that, and the draft's
loader must never write into what the draft has borrowed.
"""

import copy
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.layers.quantization.kv_cache import BaseKVCacheMethod
from sglang.srt.model_loader.loader import device_loading_context
from sglang.srt.model_loader.utils import set_default_torch_dtype
from torch import Tensor, nn

from kuberefit.engines.configs import as_given
from kuberefit.engines.model import EngineModel, Load, loads_like, replace_repacked
from kuberefit.engines.padding import Size, slice_length, unpadded_experts
from kuberefit.engines.sglang import blueprints, derived, releases
from kuberefit.engines.twin import TensorForm, own_parameters, parameters_of, substituted
from kuberefit.inference.capture.trace import is_plain

_UNSET_SCALE = -1.0
_MXFP4_BLOCK = 32
# EAGLE3's maps between the two vocabularies, which SGLang's worker reads only at the start.
TOKEN_MAPS = ("d2t", "t2d")


def has_dummy_weights(runner: Any) -> bool:
    return bool(runner.load_config.load_format == "dummy")


class SglangModel(EngineModel):
    """The model of one of SGLang's runners."""

    bookkeeping = (
        "_pending_weight_halves",
        "loaded_intermediate_size",
        # Views of the experts for rebalancing, which a patch in place leaves valid.
        "routed_experts_weights_of_layer",
    )

    def __init__(self, runner: Any, **options: Any) -> None:
        super().__init__(runner.model, **options)
        self.runner = runner
        self.hf_config = config = as_given(runner.model_config.hf_config)
        # SGLang sets this for some models, to choose among all the groups of experts.
        if getattr(config, "topk_group", 0) == getattr(config, "n_group", None):
            self.ignore += ("config.topk_group",)
        blueprints.wrap_steps(self.model, _process_in_place)
        self._hook = derived.Hook(self.model)
        self._has_substitutes = getattr(runner, "lora_manager", None) is not None
        if has_dummy_weights(runner):
            # Most trainers publish no cache scales, so these must not stay random.
            for name in parameters_of(self.model, BaseKVCacheMethod):
                self.model.get_parameter(name).data.fill_(_UNSET_SCALE)

    def blueprint(self, module: nn.Module) -> Mapping[str, Tensor]:
        recorded = blueprints.of(module)
        return (recorded.parameters if recorded else None) or own_parameters(module)

    def fill(self, module: nn.Module, name: str, data: Tensor) -> None:
        blueprints.fill(module, name, data)

    def substitute(self, module: nn.Module) -> nn.Module:
        """Unwrap a layer that --enable-lora wrapped after the load, unknown to the loader."""
        wrapper = type(module).__module__.startswith("sglang.srt.lora")
        return getattr(module, "base_layer", module) if wrapper else module

    def loader(self, model: Any) -> Load:
        # SGLang renames MXFP8's scales before it hands them to the model's loader.
        config = getattr(model, "quant_config", None)
        renames = config is not None and config.get_name() == "mxfp8"

        def load(weights: Iterable[tuple[str, Tensor]]) -> None:
            if renames:
                weights = (
                    (f"{n}_inv" if n.endswith(".weight_scale") else n, w) for n, w in weights
                )
            with derived.left_out(model):
                model.load_weights(weights)

        return load

    def optional(self, twin: nn.Module) -> Sequence[str]:
        return [*parameters_of(twin, BaseKVCacheMethod), *_unused_orders(twin), *_own_scales(twin)]

    def unpadded(self, module: nn.Module) -> Mapping[str, tuple[int, ...]]:
        """Only MXFP4 experts have padding that their loader leaves. The others' loaders zero it."""
        if type(getattr(module, "quant_method", None)).__name__ != "Mxfp4MoEMethod":
            return {}
        experts: Any = module
        config = self.runner.model_config.hf_text_config
        names = "moe_intermediate_size", "original_intermediate_size", "intermediate_size"
        total = next(size for name in names if (size := getattr(config, name, None)))
        own = slice_length(total, experts.moe_tp_rank, experts.moe_tp_size, _MXFP4_BLOCK)
        _, hidden, pairs = experts.w2_weight.shape
        return unpadded_experts(
            module,
            Size(getattr(experts, "hidden_size_unpadded", config.hidden_size), hidden),
            Size(own, 2 * pairs),
            gated=experts.moe_runner_config.is_gated,
        )

    def keeps(self, module: nn.Module, unloaded: Collection[str]) -> bool:
        live, wanted = own_parameters(module), self.blueprint(module)
        return all(loads_like(live.get(name), wanted[name]) for name in unloaded)

    def placement(self) -> Hashable:
        experts = get_global_expert_location_metadata()
        return None if experts is None else bytes(experts.physical_to_logical_map_cpu.numpy())

    @contextmanager
    def reloading(self) -> Iterator[None]:
        with self.loadable(), ExitStack() as flags, releases.reloading(self.runner):
            for module in self.post_load_steps() or ():
                flags.enter_context(blueprints.unprocessed(module))
            self.rebuild()
            yield

    def rebuild(self) -> None:
        if not releases.quantises_in_its_loader(self.model):
            replace_repacked(self.model, self.blueprint, self.fill)

    @contextmanager
    def loadable(self) -> Iterator[None]:
        """Set up the model and its context as at the first load. It cannot serve meanwhile."""
        with (
            substituted(self.model, self.substitute) if self._has_substitutes else nullcontext(),
            self._hook.watched(),
            releases.weight_scope(self.runner),
            set_default_torch_dtype(self.runner.model_config.dtype),
        ):
            yield

    def post_load_steps(self) -> Mapping[nn.Module, Hashable] | None:
        if releases.quantises_in_its_loader(self.model):
            return None
        return {
            module: _kind(module)
            for module in self.model.modules()
            if getattr(module, "quant_method", None) is not None
        }

    def run_step(self, module: nn.Module) -> None:
        method: Any = module.quant_method
        device = torch.device(self.runner.device)
        with blueprints.unprocessed(module), device_loading_context(module, device):
            method.process_weights_after_loading(module)

    def before_steps(self) -> None:
        self._hook.run()

    def feeds_derived(self, module: nn.Module) -> bool:
        return self._hook.reads(module)

    def after_steps(self) -> None:
        releases.finish_steps(self.model)

    def intact(self) -> bool:
        return not vars(self.model).get("_weights_invalid_error")


class SglangDraft(SglangModel):
    """A draft model. What it borrows from the target, such as the embeddings, is left alone."""

    def __init__(self, runner: Any, target: nn.Module) -> None:
        super().__init__(runner)
        self._lent = {_memory(parameter) for parameter in target.parameters() if parameter.numel()}
        self._has_substitutes = True

    def loader(self, model: Any) -> Load:
        load = super().loader(model)
        return lambda weights: load(pair for pair in weights if not pair[0].endswith(TOKEN_MAPS))

    def substitute(self, module: nn.Module) -> nn.Module:
        module = super().substitute(module)
        borrowed = [name for name, p in own_parameters(module).items() if _memory(p) in self._lent]
        if not borrowed:
            return module
        hollow = copy.copy(module)
        parameters = module._parameters | {name: _sink() for name in borrowed}
        vars(hollow).update(_parameters=parameters, _modules={}, quant_method=None)
        vars(hollow).pop(blueprints.ATTRIBUTE, None)
        return hollow


def _kind(layer: Any) -> Hashable:
    classes: list[type] = [type(layer.quant_method), type(getattr(layer, "scheme", None))]
    return tuple(classes), tuple(getattr(layer, "logical_widths", None) or ())


def _unused_orders(model: nn.Module) -> Iterator[str]:
    """Name the parameters for act-order that INT4 experts have, and their checkpoint has not."""
    for path, module in model.named_modules():
        if (scheme := getattr(module, "scheme", None)) is not None:
            ordered = getattr(scheme, "actorder", None) == "group"
            unused = ("_g_idx_sort_indices", *(() if ordered else ("_g_idx",)))
            yield from (f"{path}.{n}" for n in own_parameters(module) if n.endswith(unused))


def _own_scales(model: nn.Module) -> Iterator[str]:
    """Name the scales that experts have from the start, and that online FP8 works out itself."""
    for path, module in model.named_modules():
        config = getattr(getattr(module, "quant_method", None), "quant_config", None)
        if not getattr(config, "is_checkpoint_fp8_serialized", True):
            scales = "weight_scale", "weight_scale_inv"
            yield from (f"{path}.{n}" for n in own_parameters(module) if n.endswith(scales))


def _process_in_place(step: blueprints.Step, module: nn.Module) -> None:
    """Run one module's post-load step, and give its parameters their memory back at once.

    If that waited for the end of the install, a step that moves every weight, as DeepGEMM's
    requantisation does, would need room on the GPU for a second model.
    """
    before = [(parameter, parameter.data) for parameter in own_parameters(module).values()]
    step(module)
    owned = {_memory(old) for _, old in before if is_plain(old)}
    for parameter, old in before:
        new = parameter.data
        alike = TensorForm.of(new) == TensorForm.of(old) and new.device == old.device
        if alike and is_plain(new) and _memory(new) not in owned:
            parameter.data = old.copy_(new)


def _memory(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _sink() -> nn.Parameter:
    """Make a parameter that needs nothing, and whose loader drops what it is given."""
    sink = nn.Parameter(torch.empty(0), requires_grad=False)
    vars(sink)["weight_loader"] = lambda *args, **kwargs: None
    return sink
