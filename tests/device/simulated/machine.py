"""The simulated GPU's memory, streams and rules."""

import ctypes
import math
import threading
import time
from collections import Counter, deque
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

from tests.device.simulated import libcuda

# Addresses are never used twice. Each one's bytes really lie this far on.
SPACE = 1 << 38
# The driver and the first address. A run on a real GPU imports this too, and must not load that.
cuda, START = None, 0

lock = threading.RLock()
faults = []
# Bytes "to host", "to device", "device to device" over a network, and "pinned". And "waits".
counts = Counter()
# Sizes by address.
allocations = {}
pinned = {}
# The addresses of the allocations that the driver made, and not torch.
own = set()


class Settings:
    """What a test may change."""

    # Bytes that the driver can give out.
    room = SPACE
    expandable_segments = False
    # Whether the two ends of a stream have the same GPU.
    shared_gpu = True
    # How long a group takes to form.
    nccl_seconds = 0

    def __init__(self):
        self.recording_graph = self.refuses_handles = False

    def __setattr__(self, name, value):
        if cuda and name in ("recording_graph", "refuses_handles"):
            ctypes.c_int.in_dll(cuda, name).value = value
        super().__setattr__(name, value)


class _Thread(threading.local):
    stream = None
    device_set = 0


settings, thread = Settings(), _Thread()


def install():
    global cuda, START
    cuda = libcuda.load()
    START = ctypes.c_uint64.in_dll(cuda, "start").value


def fault(what):
    faults.append(f"{threading.current_thread().name}: {what}")


def allocate(nbytes):
    address = cuda.allocate(ctypes.c_size_t(nbytes))
    ctypes.memset(address + SPACE, 0xA5, min(nbytes, 1 << 16))
    allocations[address] = nbytes
    return address


def free(address):
    del allocations[address]
    own.discard(address)
    cuda.release(ctypes.c_uint64(address))


def counter(name):
    """One of the driver's counts, which `value` reads and sets."""
    return ctypes.c_long.in_dll(cuda, name)


def is_device(addresses):
    return (addresses >= START) & (addresses < START + SPACE)


def allocation_of(address):
    return max(start for start in list(allocations) if start <= address)


def real_bytes(address, nbytes):
    memory = (ctypes.c_uint8 * nbytes).from_address(address + SPACE)
    return np.frombuffer(memory, np.uint8)


def is_pinned(address, nbytes):
    """CUDA refuses a copy whose host memory is only in part within one pinned range."""
    for start, size in list(pinned.items()):
        if start < address + nbytes and address < start + size:
            if not (start <= address and address + nbytes <= start + size):
                fault("a copy crosses the edge of a pinned range")
            return True
    return False


def check_device_set():
    if threading.current_thread().name.startswith("kuberefit") and not thread.device_set:
        fault("it uses the GPU without having set its device")


class Stream:
    def __init__(self):
        self._queue, self._done = deque(), 0
        streams.append(self)
        self.cuda_stream = streams.index(self)
        # Whether NCCL's last kernel on it has ended.
        self.nccl_done = lambda: True

    def add(self, work):
        check_device_set()
        self._queue.append(work)

    def query(self):
        return self.nccl_done() and not self._queue

    def synchronize(self, counted=True):
        counts["waits"] += counted
        check_device_set()
        cuda.disturb_recording()
        deadline = time.monotonic() + 10
        while not self.nccl_done() and time.monotonic() < deadline:
            time.sleep(0.001)
        if not self.nccl_done():
            fault("it waits for an NCCL kernel that never ends")
        self._run_up_to(math.inf)

    def record_event(self):
        with lock:
            count = self._done + len(self._queue)
        return SimpleNamespace(synchronize=lambda: self._run_up_to(count))

    def _run_up_to(self, count):
        with lock:
            while self._queue and self._done < count:
                self._done += 1
                self._queue.popleft()()


streams = []
_default_stream = Stream()


def current_stream(device=None):
    return thread.stream or _default_stream


def synchronize(device=None):
    counts["waits"] += 1
    for stream in list(streams):
        stream.synchronize(counted=False)


@contextmanager
def on_stream(stream):
    before, thread.stream = thread.stream, stream
    try:
        yield
    finally:
        thread.stream = before


@contextmanager
def on_device(device):
    thread.device_set += 1
    try:
        yield
    finally:
        thread.device_set -= 1
