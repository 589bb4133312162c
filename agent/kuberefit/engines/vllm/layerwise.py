"""Makes vLLM's reload layer by layer whole, also after a failure and for any model's loader."""

from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch
from torch import nn
from vllm.model_executor.model_loader.reload.layerwise import (
    _layerwise_process,
    _place_kernel_tensors,
    get_layerwise_info,
)

from kuberefit.engines.model import LoadAgain
from kuberefit.engines.twin import own_parameters, stand_in


class DirectWrites:
    """The parameters that a loader writes by itself, as that of gpt-oss does with its experts.

    In such a reload a parameter has no memory, and vLLM keeps only what its `weight_loader` is
    given. So these are loaded in host memory. The first reload shows which they are.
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
        """Raises LoadAgain if it finds more of them."""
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
        """The capture has shown that the loader writes each parameter, under one of its names."""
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


def drop_unfinished_layers(model: nn.Module) -> None:
    """The next reload would count what they have buffered, and finish them before they are full."""
    for module in model.modules():
        info = get_layerwise_info(module)
        if info.kernel_tensors is not None:
            _place_kernel_tensors(module, info)
        info.reset()
