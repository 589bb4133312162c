"""What stands in for libcuda under kuberefit's own CUDA class."""

import ctypes
import weakref

from kuberefit.tiles import accelerators
from kuberefit.tiles.accelerators import Cuda
from tests.device.simulated import machine, operators

_INVALID_VALUE, _OUT_OF_MEMORY, _INVALID_CONTEXT, _ALREADY_REGISTERED = 1, 2, 201, 712


def install():
    accelerators._library = Driver
    accelerators.KINDS["sim"] = Simulated


class Simulated(Cuda):
    """Only what goes through torch's own CUDA code differs."""

    @property
    def uuid(self):
        return Cuda.uuid.func(self)

    def view(self, block):
        layout = block.__cuda_array_interface__
        tensor = operators.over(layout["data"][0], layout["shape"][0])
        weakref.finalize(tensor.untyped_storage(), id, block).atexit = False
        return tensor


def _needs_context(function):
    def call(self, *arguments):
        machine.cuda.disturb_recording()
        if not machine.cuda.has_context():
            return _INVALID_CONTEXT
        return function(self, *(getattr(each, "value", each) for each in arguments))

    return call


class Driver:
    """Each returns an error's code, or None. `_obj` is what a pointer points to."""

    def __getattr__(self, name):
        """Contexts and capture modes are in libcuda.c, where UCX sees them too."""
        return getattr(machine.cuda, name)

    @_needs_context
    def cuStreamCreate(self, stream, flags):
        stream._obj.value = machine.Stream().cuda_stream

    @_needs_context
    def cuMemAlloc_v2(self, pointer, nbytes):
        if nbytes > machine.settings.room - taken():
            return _OUT_OF_MEMORY
        pointer._obj.value = machine.allocate(nbytes)
        machine.own.add(pointer._obj.value)
        machine.counts["allocated"] += nbytes
        return None

    @_needs_context
    def cuMemcpyHtoDAsync_v2(self, target, source, nbytes, stream):
        start = machine.allocation_of(target)
        if target + nbytes > start + machine.allocations[start]:
            return _INVALID_VALUE
        machine.counts["to device"] += nbytes
        source = source if machine.is_pinned(source, nbytes) else ctypes.string_at(source, nbytes)
        machine.streams[stream].add(lambda: ctypes.memmove(target + machine.SPACE, source, nbytes))
        return None

    @_needs_context
    def cuMemFree_v2(self, address):
        machine.free(address)

    @_needs_context
    def cuPointerGetAttribute(self, answer, attribute, address):
        if not machine.is_device(address):
            return _INVALID_VALUE
        is_own = machine.allocation_of(address) in machine.own
        answer._obj.value = is_own or not machine.settings.expandable_segments
        return None

    @_needs_context
    def cuMemHostRegister_v2(self, address, nbytes, flags):
        ranges = list(machine.pinned.items())
        if any(start < address + nbytes and address < start + size for start, size in ranges):
            return _ALREADY_REGISTERED
        machine.pinned[address] = nbytes
        machine.counts["pinned"] += nbytes
        return None

    @_needs_context
    def cuMemHostUnregister(self, address):
        return None if machine.pinned.pop(address, None) else _INVALID_VALUE


def taken():
    """The bytes of device memory that kuberefit has now."""
    return sum(machine.allocations.get(address, 0) for address in list(machine.own))
