"""The weights that torch's parametrizations compute, which are in no state dict."""

import copy
import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from kuberefit.errors import UnsupportedReshard
from kuberefit.trainers.layout import Values
from kuberefit.trainers.reading import Reading
from kuberefit.trainers.shard import Shard
from kuberefit.trainers.tracing import trace

log = logging.getLogger(__name__)


def computed(chain: nn.Module, inputs: Mapping[str, Any]) -> Tensor | list[Shard] | None:
    """What a ParametrizationList gives for its state dict `inputs`, or this rank's parts of that.

    None if that would take other ranks' parts. An engine that needs the weight then names it.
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
    twin = object.__new__(type(module))
    vars(twin).update(
        (key, copy.copy(value) if isinstance(value, dict) else value)
        for key, value in vars(module).items()
    )
    twin._modules.update(
        (key, _copy_for_evaluation(child))
        for key, child in module._modules.items()
        if child is not None
    )
    twin.training = False
    return twin
