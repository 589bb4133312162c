"""torch's operators for the simulated GPU. Each queues the CPU's operator on the real bytes."""

import itertools
import weakref
from functools import partial
from numbers import Number
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.device.simulated import machine

_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# They only change how a tensor lies in its storage.
_VIEWS = ["as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"]
_libraries = []


class _Module:
    """Stands where torch.cuda does."""

    device = staticmethod(machine.on_device)
    stream = staticmethod(machine.on_stream)
    current_stream = staticmethod(machine.current_stream)
    synchronize = staticmethod(machine.synchronize)
    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    manual_seed_all = staticmethod(lambda seed: None)
    empty_cache = staticmethod(lambda: None)
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 1)
    Stream = staticmethod(lambda device: machine.Stream())
    ExternalStream = staticmethod(lambda number, device: machine.streams[number])
    _uuids = itertools.count()

    def get_device_properties(self, device):
        uuid = "shared" if machine.settings.shared_gpu else next(self._uuids)
        return SimpleNamespace(uuid=uuid, warp_size=32)


def install():
    _setup_privateuseone_for_python_backend("sim", _Module())
    aten, everything = (
        torch.library.Library("aten", "IMPL"),
        torch.library.Library("_", "IMPL"),
    )
    _libraries.extend([aten, everything])
    for name in _VIEWS:
        aten.impl(name, _as_on_cpu(getattr(torch.ops.aten, name).default), "PrivateUse1")
    for name, kernel in {
        "empty.memory_format": _empty,
        "empty_strided": _empty_strided,
        "set_.source_Storage": _set_whole,
        "set_.source_Storage_storage_offset": _set,
        "copy_": _copy,
        # torch's own would resize an empty result.
        "abs": partial(_any_other, torch.ops.aten.abs.default),
    }.items():
        aten.impl(name, kernel, "PrivateUse1")
    everything.fallback(_any_other, "PrivateUse1")


def over(address, nbytes, dtype=torch.uint8):
    """A tensor on device memory that it does not own."""
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("sim:0"), nbytes)
    return _set_whole(torch._C._acc.create_empty_tensor((0,), dtype), storage)


def real(tensor):
    """The CPU tensor on a device tensor's real bytes."""
    if tensor.is_cpu:
        return tensor
    storage = tensor.untyped_storage()
    there = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr() + machine.SPACE, torch.device("cpu"), storage.nbytes()
    )
    with torch.inference_mode(False):
        empty = torch.empty(0, dtype=tensor.dtype)
        return empty.set_(there, tensor.storage_offset(), tensor.shape, tensor.stride())


def _as_on_cpu(operator):
    return lambda *args, **kwargs: operator.redispatch(_CPU_KEY, *args, **kwargs)


_set = _as_on_cpu(torch.ops.aten.set_.source_Storage_storage_offset)


def _set_whole(tensor, storage):
    return _set(tensor, storage, 0, [storage.nbytes() // tensor.itemsize], [1])


def _empty(size, dtype=None, memory_format=None, **_):
    like = torch.empty(size, device="meta", memory_format=memory_format)
    return _empty_strided(size, like.stride(), dtype)


def _empty_strided(size, stride, dtype=None, **_):
    machine.check_device_set()
    like = torch.empty_strided(size, stride, dtype=dtype, device="meta")
    nbytes = like.untyped_storage().nbytes()
    address = machine.allocate(nbytes)
    tensor = over(address, nbytes, like.dtype)
    weakref.finalize(tensor.untyped_storage(), machine.free, address).atexit = False
    return _set(tensor, tensor.untyped_storage(), 0, size, stride)


def _copy(destination, source, non_blocking=False):
    """As in CUDA, only a copy with pinned memory can leave the host before it is done."""
    stream, waits = machine.current_stream(), False
    if host := [tensor for tensor in (destination, source) if tensor.is_cpu]:
        machine.counts["to host" if destination.is_cpu else "to device"] += destination.nbytes
        direct = host[0].is_contiguous() and machine.is_pinned(host[0].data_ptr(), host[0].nbytes)
        waits = not non_blocking or (destination.is_cpu and not direct)
        if source.is_cpu and not direct:
            source = source.clone()
    _queue(torch.Tensor.copy_, (destination, source), {})
    if waits:
        stream.synchronize()
    return destination


def _queue(operator, args, kwargs):
    def work():
        with torch.inference_mode():
            on_cpu = tree_map_only(torch.Tensor, real, (args, kwargs))
            operator(*on_cpu[0], **on_cpu[1])

    machine.current_stream().add(work)


def _any_other(operator, *args, **kwargs):
    returns = operator._schema.returns
    # torch hands on as a plain number what it had wrapped in a tensor.
    args = [
        torch.tensor(arg) if str(wanted.type) == "Tensor" and isinstance(arg, Number) else arg
        for arg, wanted in zip(args, operator._schema.arguments, strict=False)
    ]
    if len(returns) == 1 and returns[0].alias_info and returns[0].alias_info.is_write:
        _queue(operator, args, kwargs)
        return kwargs.get("out", args[0])
    # The result's size or value is not known before the work is done.
    machine.current_stream().synchronize()
    on_cpu = tree_map_only(torch.Tensor, real, (args, kwargs))
    return tree_map_only(torch.Tensor, _on_device, operator(*on_cpu[0], **on_cpu[1]))


def _on_device(result):
    tensor = _empty(result.shape, result.dtype)
    real(tensor).copy_(result)
    return tensor
