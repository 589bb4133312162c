"""A platform for verl that has no accelerator. Ray's GPUs are then only numbers to share out."""

import os
from types import SimpleNamespace

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry


def nothing(*_, **__):
    return 0


COUNTERS = ["max_memory_allocated", "max_memory_reserved", "memory_allocated", "memory_reserved"]
DEVICE = SimpleNamespace(
    **dict.fromkeys(["empty_cache", "set_device", "synchronize", *COUNTERS], nothing),
    is_available=lambda: False,
    get_device_name=lambda *_: "CPU",
    mem_get_info=lambda *_: (1, 1),
    manual_seed=torch.manual_seed,
)


@PlatformRegistry.register(platform="cpu")
class Cpu(PlatformCUDA):
    device_name, device_module = "cpu", DEVICE
    set_device = synchronize = empty_cache = set_allocator_settings = nothing

    def current_device(self):
        return torch.device("cpu")

    def communication_backend_name(self):
        return "gloo"

    def visible_devices_envvar(self):
        return "VERL_CPU_DEVICES"

    def is_ipc_supported(self):
        return False


def init_process_group(backend=None, *, start=torch.distributed.init_process_group, **options):
    """verl would name gloo twice, for the host and for the device."""
    start("gloo", **options)


torch.distributed.init_process_group = init_process_group
# Or vLLM would turn off Triton's interpreter. The process that starts Ray keeps its names.
if "RAY_RAYLET_PID" in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.setdefault("VERL_CPU_DEVICES", "0")  # verl reads it to start SGLang.
