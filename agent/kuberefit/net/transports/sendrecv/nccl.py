"""Makes groups of two GPUs, through the NCCL library that torch has loaded.

torch's own groups would not do: when a peer dies, their watchdog ends the whole process. These
calls never block, so each wait can be given up.
"""

from __future__ import annotations

import ctypes
import time
import weakref
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache

import torch

from kuberefit.tiles.accelerators import Cuda

# From nccl.h.
_IN_PROGRESS, _UINT8, _MAGIC = 7, 1, 0xCAFEBEEF
_UNSET, ID_BYTES = -(2**31), 128
# Each channel takes up to 10 MiB of the GPU, and NCCL would make dozens.
_CHANNELS = 2
_POLL_SECONDS = 50e-6


class _Id(ctypes.Structure):
    """`ncclUniqueId`."""

    _fields_ = (("data", ctypes.c_ubyte * ID_BYTES),)


class _Config(ctypes.Structure):
    """`ncclConfig_t` of release 2.17. Later ones give the fields that they added their defaults."""

    _fields_ = (
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        ("blocking", c_int),
        ("cgaClusterSize", c_int),
        ("minCTAs", c_int),
        ("maxCTAs", c_int),
        ("netName", c_char_p),
    )


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libnccl.so.2")
    library.ncclGetErrorString.restype = c_char_p
    return library


def _check(code: int) -> None:
    if code not in (0, _IN_PROGRESS):
        raise ConnectionError(f"NCCL: {_library().ncclGetErrorString(code).decode()}")


def new_id(gpu: Cuda) -> bytes:
    """Make the id of a new group. One member does, and gives it to the other."""
    made = _Id()
    with gpu.visiting():
        _check(_library().ncclGetUniqueId(byref(made)))
    return bytes(made)


class Pair:
    """One member of a group, for one thread. If `check` raises in a wait, the group ends."""

    def __init__(self, gpu: Cuda, name: bytes, rank: int, check: Callable[[], None]) -> None:
        self._gpu, self._peer = gpu, 1 - rank
        self._group, config = c_void_p(), _Config(ctypes.sizeof(_Config), _MAGIC, 21700, 0)
        config.cgaClusterSize, config.minCTAs, config.maxCTAs = _UNSET, _UNSET, _CHANNELS
        self.close = weakref.finalize(self, _abort, gpu, self._group)
        self.close.atexit = False
        with gpu.visiting():
            arguments = byref(self._group), 2, _Id.from_buffer_copy(name), rank, byref(config)
            self._await(_library().ncclCommInitRankConfig(*arguments), lambda: True, check)

    def send(self, message: torch.Tensor, check: Callable[[], None]) -> None:
        self._exchange("ncclSend", message, check)

    def receive(self, message: torch.Tensor, check: Callable[[], None]) -> None:
        self._exchange("ncclRecv", message, check)

    def _exchange(self, function: str, message: torch.Tensor, check: Callable[[], None]) -> None:
        with self._gpu.working():
            stream = torch.get_device_module(self._gpu.device).current_stream()
            span = c_void_p(message.data_ptr()), c_size_t(message.nbytes), _UINT8
            call = getattr(_library(), function)
            code = call(*span, self._peer, self._group, c_void_p(stream.cuda_stream))
            self._await(code, stream.query, check)

    def _await(self, code: int, done: Callable[[], bool], check: Callable[[], None]) -> None:
        """Wait for a call. Its work is on the stream only once the group is not "in progress"."""
        state = c_int()
        try:
            _check(code)
            while True:
                _check(_library().ncclCommGetAsyncError(self._group, byref(state)))
                _check(state.value)
                if state.value != _IN_PROGRESS and done():
                    return
                check()
                time.sleep(_POLL_SECONDS)
        except BaseException:
            # Its kernel would spin for ever, and hold up whoever waits for the device.
            self.close()
            raise


def _abort(gpu: Cuda, group: c_void_p) -> None:
    if group.value:
        with gpu.visiting():
            _library().ncclCommAbort(group)
