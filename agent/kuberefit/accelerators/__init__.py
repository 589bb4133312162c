"""One interface over CUDA and XPU, chosen from a tensor's device. The CPU needs none of it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache

import torch

from kuberefit.accelerators.cuda import Cuda
from kuberefit.accelerators.gpu import Gpu, NoRoom
from kuberefit.errors import RefitError

__all__ = [
    "CPU",
    "Gpu",
    "NoRoom",
    "address_of",
    "copy_all",
    "gpu_at",
    "gpus",
    "numbered",
    "synchronize",
    "visiting",
]

CPU = torch.device("cpu")
# By torch's name for the kind of device.
KINDS: dict[str, type[Gpu]] = {"cuda": Cuda, "xpu": Gpu}


def copy_all(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Do `destination.copy_(source)` for each pair, after the work that the caller has queued."""
    with torch.inference_mode(), ExitStack() as streams:
        for gpu in gpus({tensor.device for pair in pairs for tensor in pair}):
            gpu.catch_up()
            streams.enter_context(gpu.working())
        for destination, source in pairs:
            # A queued copy to strided host memory goes through a temporary that is read at once.
            queued = not destination.is_cpu or destination.is_contiguous()
            destination.copy_(source, non_blocking=queued)


def synchronize(devices: Iterable[torch.device]) -> None:
    """Wait for all work on these devices, before something outside their streams touches it."""
    for gpu in gpus(devices):
        gpu.synchronize()


@contextmanager
def visiting(devices: Iterable[torch.device]) -> Iterator[None]:
    """For a thread of ours: it uses one of these devices, and fails no recording of a graph."""
    with ExitStack() as visits:
        for gpu in gpus(devices):
            visits.enter_context(gpu.visiting())
        yield


def address_of(memory: torch.Tensor | torch.UntypedStorage) -> int:
    """As an int64. An XPU's addresses have their top bit set."""
    return (memory.data_ptr() + 2**63) % 2**64 - 2**63


def gpus(devices: Iterable[torch.device]) -> list[Gpu]:
    found = {gpu_at(device) for device in set(devices) if device.type != "cpu"}
    return sorted(found, key=lambda gpu: str(gpu.device))


def gpu_at(device: torch.device) -> Gpu:
    if device.index is None and device.type in KINDS and _count(device.type):
        device = torch.device(device.type, torch.get_device_module(device.type).current_device())
    return _gpu(device)


def numbered(number: int) -> Cuda:
    """A transport knows a GPU by its number alone."""
    kinds = [name for name, kind in KINDS.items() if kind.reachable and _count(name)]
    gpu = gpu_at(torch.device(kinds[0] if kinds else "cuda", number))
    assert isinstance(gpu, Cuda)
    return gpu


def _count(kind: str) -> int:
    return int(torch.get_device_module(kind).device_count())


@cache
def _gpu(device: torch.device) -> Gpu:
    present = [torch.device(kind, i) for kind in KINDS for i in range(_count(kind))]
    if device not in present:
        raise RefitError(
            f"kuberefit cannot use the device {device}. It supports cpu, {' and '.join(KINDS)}, "
            f"and this process has: {', '.join(map(str, [CPU, *present]))}."
        )
    return KINDS[device.type](device)
