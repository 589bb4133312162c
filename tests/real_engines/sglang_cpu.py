"""Lets SGLang's build for CUDA run on a CPU. As a program, it is SGLang's server."""

import os
import runpy
import sys

import torch
from sglang.srt.distributed import parallel_state
from sglang.srt.layers import logits_processor
from sglang.srt.layers.quantization import fp8, fp8_utils
from sglang.srt.lora import layers
from sglang.srt.lora.backend import torch_backend

from tests.real_engines.sglang_backends import forced

# FP8 weights are then processed as for a GPU, which takes no compiled kernel.
fp8._is_cpu = False


def _multiply(self, layer, x, bias=None):
    """Multiplies by FP8 weights in plain torch, also where DeepGEMM has packed their scales."""
    if not self.block_quant:
        return (x.float() @ (layer.weight.float() * layer.weight_scale.flatten())).to(x.dtype)
    scales = layer.weight_scale_inv
    if scales.dtype == torch.int32:
        scales = fp8_utils._inverse_transform_scale_ue8m0_impl(scales)[:, : x.shape[-1] // 128]
    return x @ fp8_utils.block_quant_dequant(layer.weight, scales, [128, 128], x.dtype).T


fp8.Fp8LinearMethod.apply = _multiply

torch.cuda.synchronize = lambda device=None: None

_make_group = parallel_state.init_model_parallel_group
parallel_state.init_model_parallel_group = lambda *args, **kwargs: _make_group(
    *args, **kwargs | {"use_pynccl": False, "use_custom_allreduce": False}
)


class _Unpinned:
    """torch, for modules that ask for pinned memory, which takes a GPU's driver."""

    def __getattr__(self, name):
        found = getattr(torch, name)
        if name not in ("tensor", "zeros"):
            return found
        return lambda *args, pin_memory=False, **kwargs: found(*args, **kwargs)


layers.torch = logits_processor.torch = torch_backend.torch = _Unpinned()
torch.Tensor.pin_memory = lambda self: self

if _flag := os.environ.get("KUBEREFIT_TEST_BREAK_LAST_RANK_WHILE"):
    from kuberefit.engines.sglang.model import SglangModel

    def _breakable(method):
        def call(model):
            last = torch.distributed.get_rank() + 1 == torch.distributed.get_world_size()
            if last and os.path.exists(_flag):
                raise MemoryError("The test broke this install.")
            method(model)

        return call

    # A whole reload calls the first, and a warm install the second.
    SglangModel.rebuild = _breakable(SglangModel.rebuild)
    SglangModel.after_steps = _breakable(SglangModel.after_steps)

# A server must run the CPU's kernels, so only its FP8 layers are laid out as on that GPU.
if _gpu := os.environ.get("KUBEREFIT_TEST_FP8_AS_ON"):
    for _name in ("__init__", "process_weights_after_loading"):
        setattr(fp8.Fp8LinearMethod, _name, forced(_gpu)(getattr(fp8.Fp8LinearMethod, _name)))

if __name__ == "__main__":
    sys.argv[0] = "launch_server.py"  # The plugin switches itself on only in SGLang's own command.
    runpy.run_module("sglang.launch_server", run_name="__main__")
