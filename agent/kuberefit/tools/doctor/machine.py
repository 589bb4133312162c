"""The limits and settings of this process that a refit runs into."""

import os
import shutil
import timeit
from pathlib import Path

import numpy as np

from kuberefit import kernels
from kuberefit.errors import RefitError
from kuberefit.memory.host import HostArena
from kuberefit.planning.tiling import TILE_BYTES
from kuberefit.tools.doctor.diagnosis import Diagnosis, Level
from kuberefit.transport.nixl import rdma

# Less holds hardly any model. It also catches the 64 MiB that a container has by default.
_LITTLE_ROOM = 1 << 30
# Enough that they do not stay in a cache.
_TILES = 32


def locked_memory(root: Path = Path("/")) -> Diagnosis:
    if (limit := rdma.lock_limit(root)) is None:
        return Diagnosis(Level.OK, "No limit applies.")
    if not rdma.survey(root).devices:
        return Diagnosis(Level.OK, f"The limit of {_size(limit)} matters only with RDMA.")
    return Diagnosis(
        Level.WARNING,
        f"The limit is {_size(limit)}, and RDMA locks every snapshot and staging buffer.",
        rdma.LOCK_REMEDY,
    )


def shared_memory(folder: Path) -> Diagnosis:
    """A sidecar's buffers are in its socket's folder. An embedded agent needs no such room."""
    try:
        HostArena.allocate(1, folder)
    except RefitError as error:
        remedy = "Mount a Memory emptyDir there, and let this user write to it."
        return Diagnosis(Level.FAILED, str(error), remedy)
    usage = shutil.disk_usage(folder)
    room = f"{folder} has {_size(usage.free)} free of {_size(usage.total)}."
    if not _in_memory(folder):
        remedy = "Put the socket on a Memory emptyDir, or under /dev/shm."
        return Diagnosis(Level.WARNING, f"{room} It is not a memory file system.", remedy)
    if usage.total < _LITTLE_ROOM:
        return Diagnosis(
            Level.WARNING,
            f"{room} A sidecar needs room for its pod's share of the model, twice in a trainer.",
            "Raise the RefitJob's agent.sharedMemory, or the size of that file system.",
        )
    return Diagnosis(Level.OK, room)


def passes() -> Diagnosis:
    """Which body of the kernels runs, and how it compares with a plain copy of the same bytes."""
    source, target = np.ones((2, _TILES, TILE_BYTES), np.uint8)
    sizes = np.full(_TILES, TILE_BYTES)
    addresses = source.ctypes.data + np.cumsum(sizes) - sizes
    tiles = kernels.Tiles.dense(addresses, sizes, np.full(_TILES, 2))
    digest = min(timeit.repeat(lambda: kernels.digest(tiles), number=1, repeat=3))
    copy = min(timeit.repeat(lambda: np.copyto(target, source), number=1, repeat=3))
    speed = (
        f"One core digests {source.nbytes / digest / 1e9:.1f} GB/s, which takes "
        f"{digest / copy:.1f} times as long as a plain copy."
    )
    if kernels.NATIVE:
        return Diagnosis(Level.OK, f"{kernels.describe()}. {speed}")
    return Diagnosis(
        Level.WARNING,
        f"The C extension was not built, so NumPy does its work, on one core. {speed} Every "
        "publish and every pause of the engine digests all its weights.",
        "Install a C compiler and Python's headers, then install kuberefit again.",
    )


def allocator() -> Diagnosis:
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        if "expandable_segments:True" in os.environ.get(name, "").replace(" ", ""):
            return Diagnosis(
                Level.OK,
                f"{name} turns on expandable_segments, whose memory NIXL reads slowly or not at "
                "all. So kuberefit does not register torch's memory, and copies through buffers of "
                "its own.",
            )
    return Diagnosis(Level.OK, "expandable_segments is off.")


def _in_memory(folder: Path) -> bool:
    device = folder.stat().st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    return any(mount.split()[2] == number and " - tmpfs " in mount for mount in mounts)


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.4g} MiB"
