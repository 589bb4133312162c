"""Computes weights that no state dict has: a base merged with adapters, and parametrized ones.

PEFT's own merge runs on a stand-in for the layer, so the result is that of `merge_and_unload()`
bit for bit, for every method that has one. The stand-in has the adapters whole. Of the base
weights it has this rank's parts, and NaN elsewhere: a method that needs the other ranks' parts
gives NaN in ours.
"""

import copy
import logging
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from kuberefit.errors import UnsupportedReshard
from kuberefit.tiles.boxes import Box
from kuberefit.trainer.sources import sharding
from kuberefit.trainer.sources.layout import Values
from kuberefit.trainer.sources.reading import Reading, host_copy
from kuberefit.trainer.sources.shard import Shard
from kuberefit.trainer.sources.sharding import FlatShard
from kuberefit.trainer.sources.tracing import trace

log = logging.getLogger(__name__)

# The parameters that FSDP1 has taken from each module, by name.
Flattened = Mapping[nn.Module, Mapping[str, Tensor | FlatShard]]


def merged(path: str, layer: Any, flattened: Flattened) -> dict[str, list[Shard]]:
    """Merge a layer's adapters, and return the base's parameters by name, in host memory.

    Where the adapters are sharded, all their ranks must call this.
    """
    stand_in = _StandIn(path, layer, flattened)
    try:
        base = _merge(stand_in.layer)
    except (NotImplementedError, AttributeError, ValueError, TypeError) as error:
        raise UnsupportedReshard(
            f"PEFT cannot merge the adapter of {path} into its weights: {error!r}. Send it alone "
            "to a PEFT model, with adapter=."
        ) from error
    results = {}
    for name, boxes in stand_in.boxes.items():
        full = _attribute(base, name).detach()
        mine = [host_copy(full[box.within(Box.whole(full.shape))]) for box in boxes]
        if stand_in.has_gaps and any(map(_has_nan, mine)) and stand_in.inputs_are_finite():
            raise UnsupportedReshard(
                f"Merging the adapter of {path} needs parts of its {name} that other ranks hold. "
                "Shard it by whole rows, as fully_shard does, or publish a gathered copy."
            )
        shards = [Shard(t, box.offset, full.shape) for t, box in zip(mine, boxes, strict=True)]
        nothing = Shard(torch.empty(0, dtype=full.dtype), (0,) * full.ndim, full.shape)
        results[name] = shards or [nothing]
    return results


def _merge(layer: Any) -> Any:
    """Merge one layer as `merge_and_unload()` does, and return its base."""
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(True, False, None)
    layer.merge()
    return layer.get_base_layer()


class _StandIn:
    """A copy of a layer's modules, with parameters of its own."""

    def __init__(self, path: str, layer: nn.Module, flattened: Flattened) -> None:
        self._path, self._flattened = path, flattened
        # The parts that this rank holds of each of the base layer's parameters.
        self.boxes: dict[str, list[Box]] = {}
        self.has_gaps = False
        self._inputs: list[Tensor] = []
        self.layer = self._copy(layer, "")

    def inputs_are_finite(self) -> bool:
        return all(bool(tensor.isfinite().all()) for tensor in self._inputs)

    def _copy(self, module: nn.Module, prefix: str | None) -> nn.Module:
        """Copy a module. `prefix` is its place in the base layer, or None within an adapter."""
        module = module._modules.get("_fsdp_wrapped_module") or module
        parameters = {**module._parameters, **self._flattened.get(module, {})}
        parameters.pop("_flat_param", None)
        copied = _shallow_copy(module, without=parameters)
        wraps = "base_layer" in module._modules
        own = None if wraps else prefix
        if own is not None and _computes_a_weight(module, parameters):
            raise UnsupportedReshard(
                f"{self._path} computes its weight from other parameters, as weight_norm does, so "
                "there is nothing that its adapter could be merged into."
            )
        vars(copied)["_parameters"] = {
            key: None if value is None else self._parameter(own, key, value)
            for key, value in parameters.items()
        }
        for key, child in module._modules.items():
            if child is not None and wraps:
                copied._modules[key] = self._copy(child, prefix if key == "base_layer" else None)
            elif child is not None:
                copied._modules[key] = self._copy(child, None if own is None else f"{own}{key}.")
        return copied

    def _parameter(self, prefix: str | None, key: str, value: Any) -> nn.Parameter:
        if prefix is None:
            self._inputs.append(whole := _gathered(self._path, value))
            return nn.Parameter(whole.clone(), requires_grad=False)
        return nn.Parameter(self._with_gaps(prefix + key, value), requires_grad=False)

    def _with_gaps(self, name: str, value: Any) -> Tensor:
        full_name = f"{self._path}.{name}"
        reading = Reading([(full_name, value)])
        layout, values = reading.layouts()[full_name], Values(reading.locals)
        if not layout.dtype.is_floating_point or layout.dtype.itemsize < 2:
            raise UnsupportedReshard(
                f"{full_name} is quantised, so its adapter cannot be merged into it exactly. "
                "Send it alone, with adapter=."
            )
        full = torch.empty(layout.shape, dtype=layout.dtype, device=reading.locals[0].device)
        self.boxes[name] = [part.box for part in layout.parts]
        if sum(part.box.volume for part in layout.parts) < full.numel():
            self.has_gaps = True
            full.fill_(torch.nan)
        for part in layout.parts:
            self._inputs.append(values[part])
            full[part.box.within(Box.whole(layout.shape))] = values[part]
        return full


def _shallow_copy(module: nn.Module, without: Collection[str] = ()) -> nn.Module:
    """Copy a module and its containers, but neither its children nor its tensors."""
    copied = object.__new__(type(module))
    vars(copied).update(
        (key, copy.copy(value) if isinstance(value, dict | list | set) else value)
        for key, value in vars(module).items()
        if key not in without
    )
    return copied


def _computes_a_weight(module: nn.Module, parameters: Collection[str]) -> bool:
    """Whether it is parametrized, or has a plain `weight` beside `weight_g` or `weight_orig`."""
    plain = {key for key, value in vars(module).items() if isinstance(value, Tensor)}
    stems = {key.rpartition("_")[0] for key in parameters}
    return "parametrizations" in module._modules or bool(plain.difference(parameters) & stems)


def _gathered(path: str, value: Any) -> Tensor:
    if hasattr(value, "ds_tensor"):
        value = sharding.of_zero3(path, value)
    if isinstance(value, FlatShard):
        return value.gathered()
    whole: Tensor = value.detach()
    if hasattr(value, "full_tensor"):
        # Offloaded shards are on the host, and their mesh's collectives on the device.
        whole = value.detach().to(value.device_mesh.device_type).full_tensor().to(value.device)
    return whole


def _attribute(module: nn.Module, name: str) -> Tensor:
    """Get a weight by its path, also where a merge has left it as a plain attribute."""
    owner, _, key = name.rpartition(".")
    tensor: Tensor = getattr(module.get_submodule(owner), key)
    return tensor


def _has_nan(tensor: Tensor) -> bool:
    return bool(tensor.isnan().any())


def computed(chain: nn.Module, inputs: Mapping[str, Any]) -> Tensor | list[Shard] | None:
    """Evaluate a ParametrizationList on its state dict `inputs`, or this rank's parts of it.

    Returns None if that takes other ranks' parts. An engine that needs the weight then names it.
    """
    # In training mode, spectral_norm changes its own buffers.
    stand_in = _copy_for_evaluation(chain)
    if all(type(x) in (Tensor, nn.Parameter) and not hasattr(x, "ds_id") for x in inputs.values()):
        whole: Tensor = functional_call(stand_in, dict(inputs), ())
        return whole
    reading = Reading(inputs.items())
    try:
        traced = trace(lambda given: {"": functional_call(stand_in, given, ())}, reading.layouts())
    except UnsupportedReshard as error:
        log.debug("A parametrization cannot be computed from shards: %s", error)
        return None
    layout, values = traced.layouts[""], Values(reading.locals)
    nothing = Shard(torch.empty(0, dtype=layout.dtype), (0,) * len(layout.shape), layout.shape)
    return [Shard(values[p], p.box.offset, layout.shape) for p in layout.parts] or [nothing]


def _copy_for_evaluation(module: nn.Module) -> nn.Module:
    copied = _shallow_copy(module)
    copied._modules.update(
        (key, _copy_for_evaluation(child))
        for key, child in module._modules.items()
        if child is not None
    )
    copied.training = False
    return copied
