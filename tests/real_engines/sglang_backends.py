"""Has SGLang 1.0, on a CPU, choose the kernels and the layouts of an H100 or a B200.

SGLang's own rules choose the back ends, and its own post-load steps run. These stand in for the
GPU kernels that those steps call:

- Marlin's repack: `marlin_weights`, against which SGLang tests that kernel.
- DeepGEMM's packing of scales: SGLang's torch version, which it asserts to be equal.
- FlashInfer's `block_scale_interleave`: SGLang's `swizzle_blockscale`, the same layout in torch.
- Online FP8's quantisers: SGLang's Triton kernel, and plain torch for whole tensors. They may round
  otherwise than the CUDA ones do.

FlashInfer's orders of rows and blocks are plain Python. They are read from vLLM's environment,
since importing the package takes a GPU's libraries.
"""

import __future__

import ast
import sys
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import torch

from tests.real_engines.ranks import NEWEST, ROOT

CAPABILITIES = {"H100": (9, 0), "B200": (10, 0)}
_QUANTIZATION = "layers.quantization"
_COMPRESSED = f"{_QUANTIZATION}.compressed_tensors"
# The modules that note at their import whether they run on a CPU or with CUDA.
_ON_CUDA = [
    "layers.linear",
    "layers.parameter",
    "layers.moe.fused_moe_triton.layer",
    "models.deepseek_common.deepseek_weight_loader",
    f"{_COMPRESSED}.compressed_tensors",
    *(f"{_QUANTIZATION}.{name}" for name in ("fp8", "mxfp4", "unquant")),
]
_FLASHINFER = {
    "utils.py": ("srcToDstBlk", "get_shuffle_"),
    "quantization/fp4_quantization.py": ("shuffle_matrix_",),
    "fused_moe/core.py": (
        "_maybe_get_cached_w3_w1_permute_indices",
        "get_w2_permute_indices_with_cache",
        "get_reorder_rows_for_gated_act_gemm_row_indices",
        "reorder_rows_for_gated_act_gemm",
        "convert_to_block_layout",
    ),
}


@contextmanager
def forced(gpu):
    """Server arguments must be made within it, and with no `moe_runner_backend`."""
    capability, blackwell = CAPABILITIES[gpu], gpu == "B200"
    with ExitStack() as stack:
        for name, values in _replacements(capability, blackwell).items():
            stack.enter_context(patch.multiple(_sglang(name), create=True, **values))
        for module in map(_sglang, _ON_CUDA):
            stack.enter_context(patch.multiple(module, create=True, _is_cpu=False, _is_cuda=True))
        for name, values in _libraries().items():
            sys.modules[name] = _module(name, values)
            stack.callback(sys.modules.pop, name)
        cuda = {
            "current_device": lambda: 0,
            "get_device_capability": lambda device=None: capability,
            "get_device_properties": lambda device: SimpleNamespace(multi_processor_count=132),
        }
        stack.enter_context(patch.multiple(torch.cuda, **cuda))
        stack.enter_context(patch.object(torch.Tensor, "cuda", lambda self: self))
        stack.enter_context(
            _sglang("runtime_context").override_platform(
                is_sm90=not blackwell,
                is_sm100=blackwell,
                is_sm100_or_sm110=blackwell,
                is_blackwell=blackwell,
                has_amx=False,
                device_sm=10 * capability[0],
                device_capability=capability,
            )
        )
        yield


def choose_kernels():
    """Do what a scheduler does with its arguments before it builds the model."""
    _sglang("layers.moe").initialize_moe_config()
    _sglang(f"{_QUANTIZATION}.fp8_utils").initialize_fp8_gemm_config()
    _sglang(f"{_QUANTIZATION}.fp4_utils").initialize_fp4_gemm_config()


def _replacements(capability, blackwell):
    """Return new values for the globals of SGLang's modules."""
    flashinfer = _flashinfer()
    device = {"is_cuda": lambda: True, "get_device_capability": lambda *_: capability}
    deepgemm = {
        "ENABLE_JIT_DEEPGEMM": True,
        "DEEPGEMM_BLACKWELL": blackwell,
        "DEEPGEMM_SCALE_UE8M0": blackwell,
    }
    marlin = {"gptq_marlin_repack": _marlin_repack}
    kernels = import_module("sglang.kernels.ops.quantization.fp8_kernel")
    return {
        "layers.deep_gemm_wrapper": deepgemm,
        "layers.deep_gemm_wrapper.configurer": deepgemm,
        "hardware_backend.gpu.quantization.gptq_kernels": marlin,
        f"{_QUANTIZATION}.marlin_utils_fp4": marlin,
        f"{_QUANTIZATION}.fp4_utils": device,
        f"{_QUANTIZATION}.fp8_utils": {
            "is_flashinfer_available": lambda: True,
            # Both of the kernels between which this decides have the same layout.
            "_raw_flashinfer_mm_mxfp8": SimpleNamespace(is_backend_supported=lambda *_: True),
        },
        f"{_QUANTIZATION}.fp8": {
            "cutlass_fp8_supported": lambda: True,
            "can_auto_enable_marlin_fp8": lambda: False,
            "per_token_group_quant_fp8": kernels._per_token_group_quant_8bit_raw,
            "scaled_fp8_quant": _quantise_whole,
        },
        f"{_QUANTIZATION}.modelopt_quant": {
            **device,
            **flashinfer,
            "get_cuda_version": lambda: (13, 0),
        },
        f"{_QUANTIZATION}.mxfp4": flashinfer,
        f"{_COMPRESSED}.schemes.compressed_tensors_w4a4_mxint4_moe": flashinfer,
        # That is scratch for the kernel, and no part of the model.
        "layers.moe.moe_runner.flashinfer_trtllm": {
            "reserve_trtllm_mxfp4_moe_workspace": lambda **_: None
        },
    }


def _libraries():
    pack = _sglang(f"{_QUANTIZATION}.fp8_utils")
    layout = {
        "get_mn_major_tma_aligned_packed_ue8m0_tensor": (
            pack._get_mn_major_tma_aligned_packed_ue8m0_tensor_torch_impl
        )
    }
    # TMA wants rows of a multiple of 16 bytes.
    utils = {"align": _align, "get_tma_aligned_size": lambda n, size: _align(n, 16 // size)}
    utils["layout"] = _module("layout", layout)
    parts = "", ".utils", ".fused_moe", ".fused_moe.core"
    return {
        "deep_gemm": {"utils": _module("utils", utils)},
        "deep_gemm.utils": utils,
        "deep_gemm.utils.layout": layout,
        **{f"flashinfer{name}": _flashinfer() for name in parts},
    }


@cache
def _flashinfer():
    environment = ROOT / ".tools" / f"vllm-{NEWEST['vllm']}"
    (package,) = environment.glob("lib/*/site-packages/flashinfer")
    found = {
        "block_scale_interleave": _interleave_scales,
        "nvfp4_block_scale_interleave": _interleave_scales,
    }
    for file, prefixes in _FLASHINFER.items():
        _define(package / file, prefixes, found)
    return {name: value for name, value in found.items() if not name.startswith("__")}


@cache
def _marlin_reference():
    """Its module imports a compiled type, which these functions do not use."""
    found = vars(_sglang(f"{_QUANTIZATION}.marlin_utils")) | vars(_sglang(f"{_QUANTIZATION}.utils"))
    file = Path(import_module("sglang").__file__).parent / "test" / "test_marlin_utils.py"
    _define(file, ("marlin_permute_weights", "marlin_weights", "get_weight_perm"), found)
    return partial(found["marlin_weights"], num_bits=4, perm=found["get_weight_perm"](4))


def _define(file, prefixes, namespace):
    """Run only those of a file's functions and constants whose names begin so, undecorated."""
    namespace.update(torch=torch, np=import_module("numpy"))
    for node in ast.parse(file.read_text()).body:
        name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else ""
        if getattr(node, "name", name).startswith(prefixes):
            node.decorator_list = []
            flags = __future__.annotations.compiler_flag
            exec(compile(ast.Module([node], []), file, "exec", flags), namespace)


def _marlin_repack(b_q_weight, perm, size_k, size_n, num_bits):
    assert (num_bits, perm.numel()) == (4, 0)
    shifts = torch.arange(0, 32, 4, dtype=torch.int32)[:, None]
    codes = (b_q_weight[:, None] >> shifts & 15).to(torch.uint8)
    return _marlin_reference()(codes.reshape(size_k, size_n), size_k, size_n)


def _interleave_scales(scales):
    swizzle = _sglang(f"{_QUANTIZATION}.utils").swizzle_blockscale
    planes = scales.unsqueeze(-1).view(torch.uint8).unbind(-1)
    return torch.stack([swizzle(plane) for plane in planes], -1).view(scales.dtype).flatten()


def _quantise_whole(weight):
    scale = weight.abs().max().float().clamp(min=1e-12) / 448
    return (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def _align(n, unit):
    return -(-n // unit) * unit


def _module(name, values):
    module = ModuleType(name)
    vars(module).update(values, __path__=[], __spec__=ModuleSpec(name, None))
    return module


def _sglang(name):
    return import_module(f"sglang.srt.{name}")
