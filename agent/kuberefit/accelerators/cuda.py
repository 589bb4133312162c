"""CUDA, through the driver's own library, which every GPU container has: no compiler is needed."""

import ctypes
import logging
import weakref
from collections.abc import Callable
from functools import cache

import torch

from kuberefit.accelerators.base import Streamed
from kuberefit.errors import RefitError

log = logging.getLogger(__name__)

_PORTABLE = 1  # CU_MEMHOSTREGISTER_PORTABLE: pinned for every device of the process
_ALREADY_REGISTERED = 712


class DriverError(RefitError):
    def __init__(self, function: str, code: int) -> None:
        super().__init__(f"{function} failed with CUDA driver error {code}.")
        self.code = code


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


class _Block:
    """One allocation. The tensor made from it keeps it alive."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


class Cuda(Streamed):
    def pin(self, address: int, nbytes: int) -> Callable[[], None]:
        # A failure in the runtime's cudaHostRegister would surface in the engine's next kernel
        # launch. The driver's calls leave no such state.
        pointer = ctypes.c_void_p(address)
        try:
            self._call("cuMemHostRegister_v2", pointer, ctypes.c_size_t(nbytes), _PORTABLE)
        except DriverError as error:
            if error.code != _ALREADY_REGISTERED:
                log.warning("%d bytes stay unpinned, so copies are slower: %s", nbytes, error)
            return lambda: None
        return lambda: self._call("cuMemHostUnregister", pointer)

    def allocate(self, nbytes: int) -> torch.Tensor:
        # Under expandable_segments torch maps many handles into one range, which UCX either
        # cannot register or reads hundreds of times slower.
        if nbytes == 0:
            return super().allocate(0)
        pointer = ctypes.c_uint64()
        torch.cuda.empty_cache()
        try:
            self._call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(nbytes))
        except DriverError as error:
            raise RefitError(
                f"{self.device} cannot spare {nbytes:,} bytes for a refit. Leave that much free "
                f"beside the engine's cache, or stage in host memory. {error}"
            ) from error
        block = _Block(pointer.value, nbytes)
        weakref.finalize(block, self._call, "cuMemFree_v2", pointer).atexit = False
        return torch.as_tensor(block, device=self.device)

    def _call(self, function: str, *arguments: object) -> None:
        with torch.cuda.device(self.device):
            # A runtime call makes the device's context current, also on a thread that is new to it.
            self._stream.synchronize()
            if code := getattr(_library(), function)(*arguments):
                raise DriverError(function, code)
