"""The models of an SGLang scheduler, the target and the draft, as their loaders must see them."""

import copy
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.layers.quantization.kv_cache import BaseKVCacheMethod
from sglang.srt.model_loader.utils import set_default_torch_dtype
from torch import Tensor, nn

from kuberefit.engines.base import parameters_of
from kuberefit.engines.configs import as_given
from kuberefit.engines.model import EngineModel, Load, loads_like, replace_repacked
from kuberefit.engines.sglang import releases
from kuberefit.engines.twin import TensorForm, blank, own_parameters, substituted
from kuberefit.inference.capture.trace import is_plain

_BLUEPRINT = "_kuberefit_blueprint"
_UNSET_SCALE = -1.0
# EAGLE3's maps between the two vocabularies, which SGLang's worker reads only at the start.
TOKEN_MAPS = ("d2t", "t2d")


def record_blueprint(model: nn.Module) -> None:
    """Note each module's parameters as the loader expects them. Call it before the first load."""
    for module in model.modules():
        blanks = {name: blank(like) for name, like in own_parameters(module).items()}
        setattr(module, _BLUEPRINT, blanks)


def has_dummy_weights(runner: Any) -> bool:
    return bool(runner.load_config.load_format == "dummy")


class SglangModel(EngineModel):
    """The model of one of SGLang's runners."""

    def __init__(self, runner: Any, **options: Any) -> None:
        super().__init__(runner.model, **options)
        self.runner = runner
        self.hf_config = config = as_given(runner.model_config.hf_config)
        # SGLang sets this for some models, to choose among all the groups of experts.
        if getattr(config, "topk_group", 0) == getattr(config, "n_group", None):
            self.ignore += ("config.topk_group",)
        methods = (getattr(module, "quant_method", None) for module in self.model.modules())
        for method in {id(each): each for each in methods if each is not None}.values():
            step = method.process_weights_after_loading
            method.process_weights_after_loading = partial(_process_in_place, step)
        if has_dummy_weights(runner):
            # Most trainers publish no cache scales, so these must not stay random.
            for name in parameters_of(self.model, BaseKVCacheMethod):
                self.model.get_parameter(name).data.fill_(_UNSET_SCALE)

    def blueprint(self, module: nn.Module) -> Mapping[str, Tensor]:
        recorded: Mapping[str, Tensor] = getattr(module, _BLUEPRINT, None) or own_parameters(module)
        return recorded

    def substitute(self, module: nn.Module) -> nn.Module:
        """Unwrap a layer that --enable-lora wrapped after the load, unknown to the loader."""
        wrapper = type(module).__module__.startswith("sglang.srt.lora")
        return getattr(module, "base_layer", module) if wrapper else module

    def optional(self, twin: nn.Module) -> Sequence[str]:
        return parameters_of(twin, BaseKVCacheMethod)

    def keeps(self, module: nn.Module, unloaded: Collection[str]) -> bool:
        live, wanted = own_parameters(module), self.blueprint(module)
        return all(loads_like(live.get(name), wanted[name]) for name in unloaded)

    def placement(self) -> Hashable:
        experts = get_global_expert_location_metadata()
        return None if experts is None else bytes(experts.physical_to_logical_map_cpu.numpy())

    @contextmanager
    def reloading(self) -> Iterator[None]:
        with self.loadable(), releases.reloading(self.runner):
            self.rebuild()
            yield

    def rebuild(self) -> None:
        if not releases.quantises_in_its_loader(self.model):
            replace_repacked(self.model, self.blueprint)

    @contextmanager
    def loadable(self) -> Iterator[None]:
        """Set up the model and its context as at the first load. It cannot serve meanwhile."""
        with (
            substituted(self.model, self.substitute),
            releases.weight_scope(self.runner),
            set_default_torch_dtype(self.runner.model_config.dtype),
        ):
            yield


class SglangDraft(SglangModel):
    """A draft model. What it borrows from the target, such as the embeddings, is left alone."""

    def __init__(self, runner: Any, target: nn.Module) -> None:
        super().__init__(runner)
        self._lent = {_memory(parameter) for parameter in target.parameters() if parameter.numel()}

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
        vars(hollow).pop(_BLUEPRINT, None)
        return hollow


def _process_in_place(step: Callable[[nn.Module], None], module: nn.Module) -> None:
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
