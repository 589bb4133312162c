"""CUDA, through the driver's own library, which every GPU container has.

A failure of the runtime's calls would surface in the engine's next kernel launch. The driver's
calls leave no such state.
"""

from __future__ import annotations

import ctypes
import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache, cached_property
from typing import Any

import torch

from kuberefit.accelerators.gpu import Gpu, NoRoom
from kuberefit.errors import RefitError

log = logging.getLogger(__name__)

# From cuda.h.
_HOST_REGISTER_PORTABLE = 1
_STREAM_NON_BLOCKING = 1
_CAPTURE_MODE_RELAXED = 2
_IS_LEGACY_IPC_CAPABLE = 10
_OUT_OF_MEMORY, _ALREADY_REGISTERED = 2, 712


class DriverError(RefitError):
    """A call of the CUDA driver has failed."""

    def __init__(self, function: str, code: int) -> None:
        super().__init__(f"{function} failed with CUDA driver error {code}.")
        self.code = code


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if code := getattr(_library(), function)(*arguments):
        raise DriverError(function, code)


class Block:
    """Device memory, as torch takes it. A tensor made from it keeps it alive."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


class Cuda(Gpu):
    """An NVIDIA GPU."""

    reachable = True
    _warned_of_pinning = False

    @cached_property
    def uuid(self) -> str:
        """The same in every process that has this GPU, whatever its number there."""
        return str(self._torch.get_device_properties(self.device).uuid)

    @contextmanager
    def visiting(self) -> Iterator[None]:
        with super().visiting():
            # torch leaves a new thread with no context if the device's number is 0.
            _call("cuCtxPushCurrent_v2", self._context)
            # In the default mode, an allocation or a wait here fails another thread's recording
            # of a CUDA graph.
            mode = c_int(_CAPTURE_MODE_RELAXED)
            _call("cuThreadExchangeStreamCaptureMode", byref(mode))
            try:
                yield
            finally:
                _call("cuThreadExchangeStreamCaptureMode", byref(mode))
                _call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def pin(self, address: int, nbytes: int) -> Callable[[], None] | None:
        pointer = c_void_p(address)
        try:
            self._visit("cuMemHostRegister_v2", pointer, c_size_t(nbytes), _HOST_REGISTER_PORTABLE)
        except DriverError as error:
            if error.code != _ALREADY_REGISTERED and not self._warned_of_pinning:
                self._warned_of_pinning = True
                log.warning("Host memory stays unpinned, so copies are slower. %s", error)
            return None
        return lambda: self._visit("cuMemHostUnregister", pointer)

    def allocate(self, nbytes: int) -> torch.Tensor:
        """It bypasses torch's allocator, so that a transport can always register it."""
        pointer, size = c_uint64(), c_size_t(max(nbytes, 1))
        for last_try in (False, True):
            try:
                self._visit("cuMemAlloc_v2", byref(pointer), size)
                break
            except DriverError as error:
                if error.code != _OUT_OF_MEMORY:
                    raise
                if last_try:
                    raise NoRoom(self.device, nbytes) from None
                with self.visiting():
                    self._torch.empty_cache()
        block = Block(pointer.value, size.value)
        weakref.finalize(block, self._visit, "cuMemFree_v2", pointer).atexit = False
        return self.view(block)[:nbytes]

    def view(self, block: Block) -> torch.Tensor:
        with self.visiting(), torch.inference_mode(False):
            return torch.as_tensor(block, device=self.device)

    def can_register(self, address: int) -> bool:
        # Under expandable_segments, and in an engine that can sleep, many handles are mapped into
        # one range. UCX cannot register that, or reads it hundreds of times slower.
        plain = c_int()
        try:
            self._visit(
                "cuPointerGetAttribute", byref(plain), _IS_LEGACY_IPC_CAPABLE, c_uint64(address)
            )
        except DriverError:
            return False
        return bool(plain.value)

    @cached_property
    def _context(self) -> c_void_p:
        """The one that torch uses."""
        device, context = c_int(), c_void_p()
        _call("cuInit", 0)
        _call("cuDeviceGet", byref(device), self.device.index)
        _call("cuDevicePrimaryCtxRetain", byref(context), device)
        return context

    def _new_stream(self) -> Any:
        # torch deals out the same few streams to everyone, so one of those may be the very
        # stream on which the engine records a graph.
        stream = c_void_p()
        _call("cuStreamCreate", byref(stream), _STREAM_NON_BLOCKING)
        return self._torch.ExternalStream(stream.value, self.device)

    def _visit(self, function: str, *arguments: object) -> None:
        with self.visiting():
            _call(function, *arguments)
