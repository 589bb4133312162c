"""One interface over CUDA, ROCm and XPU, chosen from a tensor's device. The CPU needs none.

Our threads share a GPU with an engine, which may be recording a CUDA graph, so they use streams of
their own. They call CUDA's driver and not its runtime, whose failures would surface in the engine's
next kernel launch.
"""

from __future__ import annotations

import ctypes
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache, cached_property
from typing import Any

import torch

from kuberefit.errors import RefitError

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
# From cuda.h.
_HOST_REGISTER_PORTABLE = 1
_STREAM_NON_BLOCKING = 1
_CAPTURE_MODE_RELAXED = 2
_IS_LEGACY_IPC_CAPABLE = 10
_OUT_OF_MEMORY, _ALREADY_REGISTERED = 2, 712


class NoRoom(RefitError):
    """A device cannot spare the memory for a buffer."""

    def __init__(self, device: torch.device, nbytes: int) -> None:
        super().__init__(
            f"{device} cannot spare {nbytes:,} bytes for a refit. Leave that much of it free, or "
            "keep snapshots and staging in host memory."
        )


class Gpu:
    """One device. Any thread may use it."""

    # Whether transports can read and write its memory.
    reachable = False
    # Triton's name for it, and the threads in a warp.
    backend, warp_size = "xpu", 32

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._torch: Any = torch.get_device_module(device)
        self._idle_streams: list[Any] = []

    @contextmanager
    def visiting(self) -> Iterator[None]:
        """Make this the thread's device. A new thread would otherwise start on device 0."""
        with self._torch.device(self.device):
            yield

    @contextmanager
    def working(self) -> Iterator[None]:
        """Queue the work inside on a stream that no other thread has, and wait for it on leaving.

        It does not wait for what the caller has queued before: catch_up() does.
        """
        # Unlike no_grad, this may also write to parameters that an engine made in inference mode.
        with self.visiting(), torch.inference_mode():
            try:
                stream = self._idle_streams.pop()
            except IndexError:
                stream = self._new_stream()
            try:
                with self._torch.stream(stream):
                    yield
            finally:
                # Also after a failure, since the caller may then free or reuse the memory.
                stream.synchronize()
                self._idle_streams.append(stream)

    def catch_up(self) -> None:
        """Wait for the work on this thread's current stream."""
        if self.is_busy():
            with self.visiting():
                self._torch.current_stream(self.device).synchronize()

    def is_busy(self) -> bool:
        """Whether this thread's current stream has work left."""
        with self.visiting():
            return not self._torch.current_stream(self.device).query()

    def mark(self) -> Callable[[], None]:
        """Return a wait, for any thread, for what this thread's stream has queued so far."""
        with self.visiting():
            wait: Callable[[], None] = self._torch.current_stream().record_event().synchronize
        return wait

    def synchronize(self) -> None:
        """Wait for the work on all of the device's streams."""
        with self.visiting():
            self._torch.synchronize(self.device)

    def launch(self, kernel: Any, programs: int, *tensors: torch.Tensor, **constants: Any) -> None:
        """Queue a Triton kernel. Call it inside working()."""
        kernel[(programs,)](*tensors, **constants)

    def pin(self, address: int, nbytes: int) -> Callable[[], None] | None:
        """Let every GPU reach this host memory directly. Returns the undo, if it was pinned."""
        return None

    def allocate(self, nbytes: int) -> torch.Tensor:
        """Allocate a uint8 buffer, which is freed with its last view."""
        try:
            with self.working():
                return torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        except torch.OutOfMemoryError as error:
            raise NoRoom(self.device, nbytes) from error

    def can_register(self, address: int) -> bool:
        """Whether a transport can take the allocation that has this address."""
        return False

    def _new_stream(self) -> Any:
        return self._torch.Stream(self.device)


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


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Keep this thread's allocations and waits from failing another's recording of a CUDA graph."""
    mode = c_int(_CAPTURE_MODE_RELAXED)
    _call("cuInit", 0)
    _call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))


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

    reachable, backend = True, "cuda"
    _warned_of_pinning = False

    @cached_property
    def uuid(self) -> str:
        """Identifies this GPU in every process, whatever its number there."""
        return str(self._torch.get_device_properties(self.device).uuid)

    @contextmanager
    def visiting(self) -> Iterator[None]:
        with super().visiting():
            # torch leaves a new thread with no context if the device's number is 0.
            _call("cuCtxPushCurrent_v2", self._context)
            try:
                with relaxed_capture():
                    yield
            finally:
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
        """Allocate outside torch's allocator, so that a transport can always register it."""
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

    def upload(self, targets: Iterable[int], sources: Iterable[int], sizes: Iterable[int]) -> None:
        """Copy from host memory to raw addresses, for a tenth of what torch takes for each copy."""
        copy = _library().cuMemcpyHtoDAsync_v2
        with self.working():
            stream = c_void_p(self._torch.current_stream().cuda_stream)
            for target, source, size in zip(targets, sources, sizes, strict=True):
                if code := copy(c_uint64(target), c_void_p(source), c_size_t(size), stream):
                    raise DriverError("cuMemcpyHtoDAsync_v2", code)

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
        """The device's primary context, which is the one that torch uses."""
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


class Rocm(Gpu):
    """An AMD GPU. Only torch drives it, so nothing is pinned, and no transport reaches it."""

    backend = "hip"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.warp_size = self._torch.get_device_properties(device).warp_size


# By torch's name for the kind of device. Its builds for ROCm call AMD's GPUs "cuda" too.
KINDS: dict[str, type[Gpu]] = {"cuda": Rocm if torch.version.hip else Cuda, "xpu": Gpu}


@contextmanager
def working(devices: Iterable[torch.device]) -> Iterator[None]:
    """Run the block on streams of our own, after the work that the caller has queued."""
    with torch.inference_mode(), ExitStack() as streams:
        for gpu in gpus(devices):
            gpu.catch_up()
            streams.enter_context(gpu.working())
        yield


def copy_all(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Do `destination.copy_(source)` for each pair, after the work that the caller has queued."""
    with working({tensor.device for pair in pairs for tensor in pair}):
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
    """Have a thread of ours use one of these devices, without failing a graph's recording."""
    with ExitStack() as visits:
        for gpu in gpus(devices):
            visits.enter_context(gpu.visiting())
        yield


def address_of(memory: torch.Tensor | torch.UntypedStorage) -> int:
    """Return an address as an int64. An XPU's addresses have their top bit set."""
    return (memory.data_ptr() + 2**63) % 2**64 - 2**63


def gpus(devices: Iterable[torch.device]) -> list[Gpu]:
    found = {gpu_at(device) for device in set(devices) if device.type != "cpu"}
    return sorted(found, key=lambda gpu: str(gpu.device))


def gpu_at(device: torch.device) -> Gpu:
    if device.index is None and device.type in KINDS and _count(device.type):
        device = torch.device(device.type, torch.get_device_module(device.type).current_device())
    return _gpu(device)


def numbered(number: int) -> Cuda:
    """Find a GPU by its number, which is all that a transport knows of it."""
    gpu = gpu_at(torch.device(next(iter(reachable_kinds()), "cuda"), number))
    assert isinstance(gpu, Cuda)
    return gpu


def reachable_kinds() -> list[str]:
    """List the kinds of GPU that this process has, and whose memory a transport can reach."""
    return [name for name, kind in KINDS.items() if kind.reachable and _count(name)]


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
