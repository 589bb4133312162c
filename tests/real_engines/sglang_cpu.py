"""Lets SGLang's build for CUDA run on a CPU. As a program, it is SGLang's server."""

import os
import runpy

import torch
from sglang.srt.distributed import parallel_state
from sglang.srt.layers import logits_processor
from sglang.srt.layers.quantization import fp8
from sglang.srt.lora import layers
from sglang.srt.lora.backend import torch_backend

# FP8 weights are then processed as for a GPU, which takes no compiled kernel.
fp8._is_cpu = False
# Only a comparison with an adapter's base multiplies with them, and only where they have no blocks.
fp8.Fp8LinearMethod.apply = lambda self, layer, x, bias=None: (
    x.float() @ (layer.weight.float() * layer.weight_scale.flatten())
).to(x.dtype)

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

    def _rebuild(model, rebuild=SglangModel.rebuild):
        last = torch.distributed.get_rank() + 1 == torch.distributed.get_world_size()
        if last and os.path.exists(_flag):
            raise MemoryError("The test broke this install.")
        rebuild(model)

    SglangModel.rebuild = _rebuild

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
