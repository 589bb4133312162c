"""One interface over CPU, CUDA and XPU, chosen from a tensor's device."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import cache

import torch

from kuberefit.accelerators.base import Accelerator, Streamed
from kuberefit.accelerators.cuda import Cuda
from kuberefit.errors import RefitError

__all__ = ["allocate", "copy_all", "pin", "synchronize"]

_CPU = torch.device("cpu")
_GPUS: dict[str, type[Accelerator]] = {"cuda": Cuda, "xpu": Streamed}


def copy_all(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Do `destination.copy_(source)` for each pair, and return when all are done."""
    gpus = _gpus({tensor.device for pair in pairs for tensor in pair})
    # Unlike no_grad, this may also write to parameters that an engine made in inference mode.
    with torch.inference_mode(), ExitStack() as streams:
        for gpu in gpus:
            streams.enter_context(gpu.copying())
        for destination, source in pairs:
            # A queued copy to strided host memory goes through a temporary that is read at once.
            queued = not destination.is_cpu or destination.is_contiguous()
            destination.copy_(source, non_blocking=queued)


def pin(address: int, nbytes: int, devices: Iterable[torch.device]) -> Callable[[], None]:
    """Pin host memory once for all these devices. Call the result before unmapping it."""
    gpus = _gpus(devices)
    return gpus[0].pin(address, nbytes) if gpus and nbytes else lambda: None


def allocate(nbytes: int, device: torch.device) -> torch.Tensor:
    """A uint8 buffer that a transport can register. It is freed with its last view."""
    return _accelerator(_resolve(device)).allocate(nbytes)


def synchronize(devices: Iterable[torch.device]) -> None:
    """Wait for all work on these devices, before something outside their streams touches it."""
    for gpu in _gpus(devices):
        gpu.synchronize()


def _gpus(devices: Iterable[torch.device]) -> list[Accelerator]:
    return [_accelerator(device) for device in {*map(_resolve, devices)} - {_CPU}]


def _resolve(device: torch.device) -> torch.device:
    if device.type == "cpu":
        return _CPU
    present = _present()
    if device.index is None and any(device.type == other.type for other in present):
        return torch.device(device.type, torch.accelerator.current_device_index())
    if device not in present:
        raise RefitError(
            f"kuberefit cannot use the device {device}. It supports cpu, {' and '.join(_GPUS)}, "
            f"and this process has: {', '.join(map(str, present))}."
        )
    return device


def _present() -> list[torch.device]:
    counts = {kind: torch.get_device_module(kind).device_count() for kind in _GPUS}
    return [_CPU, *(torch.device(kind, i) for kind, n in counts.items() for i in range(n))]


@cache
def _accelerator(device: torch.device) -> Accelerator:
    return _GPUS.get(device.type, Accelerator)(device)
