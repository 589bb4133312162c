"""Turns a transformers model into a small FP8 engine, which holds codes and scales as vLLM does."""

import functools
import re
from typing import Any

import torch
from torch import Tensor, nn

BLOCK = 128
CONFIG = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}


def layers_of(model: nn.Module) -> dict[str, nn.Linear]:
    """Return the layers that are served in FP8, which are the projections of each block."""
    return {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear) and path.endswith("_proj")
    }


def config_of(model: nn.Module) -> dict[str, Any]:
    """Return the `quantization_config` that a checkpoint of such an engine would have."""
    paths = "|".join(map(re.escape, layers_of(model)))
    return {**CONFIG, "modules_to_not_convert": [f"re:(?!(?:{paths})$)"]}


def convert(model: nn.Module) -> None:
    """Replace those layers. They hold zeros until their first refit."""
    for path, layer in layers_of(model).items():
        model.set_submodule(path, Fp8Linear(layer))


class Fp8Linear(nn.Module):
    def __init__(self, like: nn.Linear) -> None:
        super().__init__()
        codes = torch.zeros(like.weight.shape, dtype=torch.float8_e4m3fn)
        scales = torch.ones([-(-side // BLOCK) for side in codes.shape])
        self.weight = nn.Parameter(codes, requires_grad=False)
        self.weight_scale_inv = nn.Parameter(scales, requires_grad=False)
        self.bias = like.bias

    def forward(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs, decoded(self, inputs.dtype), self.bias)


@functools.cache
def decoded(layer: Fp8Linear, dtype: torch.dtype) -> Tensor:
    """Return a layer's values, since a CPU has no FP8 product. Clear the cache after a refit."""
    rows, columns = layer.weight.shape
    scales = layer.weight_scale_inv.to(dtype).repeat_interleave(BLOCK, 0)
    return layer.weight.to(dtype) * scales.repeat_interleave(BLOCK, 1)[:rows, :columns]
