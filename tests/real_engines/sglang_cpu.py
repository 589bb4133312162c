"""Lets SGLang's build for CUDA run on a CPU. As a program, it is SGLang's server."""

import runpy

import torch
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.quantization import fp8

# FP8 weights are then processed as for a GPU, which takes no compiled kernel.
fp8._is_cpu = False

torch.cuda.synchronize = lambda device=None: None

_make_group = parallel_state.init_model_parallel_group
parallel_state.init_model_parallel_group = lambda *args, **kwargs: _make_group(
    *args, **kwargs | {"use_pynccl": False, "use_custom_allreduce": False}
)

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
