"""A platform plugin, since the CUDA wheels of vLLM's older releases cannot be told to use a CPU."""

import os


def platform():
    on_cpu = os.environ.get("VLLM_TARGET_DEVICE") == "cpu"
    return "vllm.platforms.cpu.CpuPlatform" if on_cpu else None
