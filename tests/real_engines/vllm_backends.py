"""Has vLLM, on a CPU, choose the kernels of an H100 or a B200 and run their post-load steps.

The platform only claims to be that GPU, so every choice is made by vLLM's own code. Attention keeps
the CPU's back end. The steps are plain torch, but for these, which a reference stands in for:

- Marlin's repack: `marlin_weights`, against which vLLM tests that kernel.
- TRT-LLM's interleaving of scales: FlashInfer's own version in torch.
- DeepGEMM's packing of scales on a B200: FlashInfer's port to Python. An H100's are left alone.
- Humming's repack: its CUDA source, compiled for the CPU.
- Online FP8's scaled cast, and the product by which MLA dequantises `kv_b_proj`: plain torch.
"""

import importlib
import os
import sys
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import torch
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability, PlatformEnum

from tests.real_engines import vllm_humming

CAPABILITIES = {"H100": DeviceCapability(9, 0), "B200": DeviceCapability(10, 0)}
_INTERLEAVE = "flashinfer.experimental.b12x.moe._shared.kernels.reference_flashinfer"


@contextmanager
def forced(gpu):
    capability = CAPABILITIES[gpu]
    with ExitStack() as stack:
        stack.callback(_forget_answers)
        # Without this, vLLM would ask NVIDIA's server whether FlashInfer's kernels can be had.
        os.environ["VLLM_HAS_FLASHINFER_CUBIN"] = "1"
        for name, value in _references(capability).items():
            stack.enter_context(patch(name, value, create=name.startswith("torch.ops")))
        for name, value in _platform(gpu).items():
            stack.enter_context(patch.object(type(current_platform), name, value))
        _forget_answers()
        yield


def _platform(gpu):
    return {
        "_enum": PlatformEnum.CUDA,
        "supported_quantization": [],
        "get_device_capability": _always(CAPABILITIES[gpu]),
        "get_device_name": _always(f"NVIDIA {gpu}"),
        "supports_fp8": _always(True),
        "support_deep_gemm": _always(True),
    }


def _always(value):
    return staticmethod(lambda *_, **__: value)


def _references(capability):
    interleave = importlib.import_module(_INTERLEAVE)._block_scale_interleave_128x4_torch
    deep_gemm = "vllm.utils.deep_gemm"
    linear = "vllm.model_executor.kernels.linear"
    fp8, block_fp8 = f"{linear}.fp8", "block_base.Fp8BlockLinearKernel"
    if not find_spec(fp8):  # Before 0.36.
        fp8 = f"{linear}.scaled_mm"
        block_fp8 = "BlockScaledMMLinearKernel.Fp8BlockScaledMMLinearKernel"
    target = SimpleNamespace(backend="cuda", arch=capability.to_int())
    return {
        "torch.accelerator.current_device_index": lambda: "cpu",
        "torch.accelerator.max_memory_allocated": lambda: 0,
        "triton.language.target_info.current_target": lambda: target,
        "torch.ops._C.gptq_marlin_repack": _marlin_repack,
        "torch.ops._C.static_scaled_fp8_quant": _scaled_cast,
        "torch.ops._C.cutlass_scaled_mm_supports_fp8": lambda capability: True,
        "torch.ops._C.cutlass_scaled_mm_supports_block_fp8": lambda capability: True,
        "torch.ops._C.cutlass_group_gemm_supported": lambda capability: True,
        f"{fp8}.cutlass.CUTLASS_BLOCK_FP8_SUPPORTED": True,
        "flashinfer.block_scale_interleave": interleave,
        "flashinfer.nvfp4_block_scale_interleave": interleave,
        "flashinfer.fp4_quantization.nvfp4_block_scale_interleave": interleave,
        "flashinfer.fp4_quantization.block_scale_interleave": interleave,
        "flashinfer.quantization.fp4_quantization.block_scale_interleave": interleave,
        "flashinfer.deep_gemm.get_device_arch": lambda: f"{capability.to_int()}a",
        f"{deep_gemm}.has_deep_gemm": lambda: True,
        f"{deep_gemm}._deep_gemm_nvcc_path": lambda: "nvcc",
        f"{deep_gemm}._nvcc_version": lambda nvcc: None,
        f"{deep_gemm}._fp8_gemm_nt_impl": NotImplemented,
        f"{deep_gemm}._transform_sf_into_required_layout_impl": partial(_pack_scales, capability),
        f"{fp8}.{block_fp8}.apply_weights": _block_fp8_product,
        **vllm_humming.references(capability),
    }


def _forget_answers():
    """Clear what vLLM has cached about the platform."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("vllm.utils.", "vllm.model_executor.layers.")):
            for key, function in vars(module).items():
                if key.startswith(("is_", "has_")) and hasattr(function, "cache_clear"):
                    function.cache_clear()


def _marlin_repack(packed, size_k, size_n, bits):
    from vllm.model_executor.layers.quantization.utils.marlin_utils_test import marlin_weights

    shifts = torch.arange(0, 32, bits, dtype=torch.int32)[:, None]
    codes = (packed[:, None] >> shifts & (1 << bits) - 1).reshape(size_k, size_n)
    return marlin_weights(codes, size_k, size_n, bits, _marlin_order(bits))


@cache
def _marlin_order(bits):
    from vllm.model_executor.layers.quantization.utils.marlin_utils_test import get_weight_perm

    return get_weight_perm(bits)


def _pack_scales(capability, sf, disable_ue8m0_cast, **arguments):
    from flashinfer.deep_gemm import transform_sf_into_required_layout

    return sf if capability.major == 9 else transform_sf_into_required_layout(sf, **arguments)


def _scaled_cast(output, values, scale, group_shape=None):
    output.copy_((values.float() / scale).clamp(-448, 448))


def _block_fp8_product(kernel, layer, x, bias=None):
    weight, scales = layer.weight, layer.weight_scale_inv
    if scales.dtype == torch.int32:  # Each row has its own exponents, four to a word.
        scales = (scales.flatten().view(torch.uint8).int() << 23).view(torch.float32)
        scales = scales.view(len(weight), -1)
    else:
        scales = scales.repeat_interleave(128, 0)[: len(weight)]
    scales = scales.repeat_interleave(128, 1)[:, : weight.shape[1]]
    return torch.nn.functional.linear(x.float(), weight.float() * scales, bias).to(x.dtype)
