"""Checks this machine, its transports, its engine and its way to the job's rendezvous."""

import os
import shutil
import time
import timeit
from contextlib import closing, suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from importlib import metadata
from pathlib import Path

import numpy as np

from kuberefit import kernels
from kuberefit.agent.connection import locate
from kuberefit.client import Client
from kuberefit.engines.releases import SUPPORTED, is_within
from kuberefit.errors import RefitError, TransferFailed, Unauthorized, Unreachable
from kuberefit.net import DEFAULT_SOCKET
from kuberefit.net.transports import host
from kuberefit.net.transports.nixl import library, rdma
from kuberefit.net.transports.selector import TransportSelector
from kuberefit.rendezvous.client import OtherCredentials
from kuberefit.tiles.arena import Region
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.layout import TILE_BYTES


class Level(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"


@dataclass(frozen=True)
class Diagnosis:
    level: Level
    text: str
    remedy: str = ""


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
    """Check the room for a sidecar's buffers. An embedded agent needs no such room."""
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
    """Say which body of the kernels runs, and time it against a plain copy of the same bytes."""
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


_BYTES = 32 << 20
_TRIAL_SECONDS = 60.0
_INSTALL = "Install kuberefit's agent extra wherever an agent runs."


@cache
def nixl() -> Diagnosis:
    if not library.is_installed():
        return Diagnosis(Level.WARNING, "Not installed, so every read takes sendrecv.", _INSTALL)
    settings = ", ".join(name for name in os.environ if name.startswith(("UCX_", "NIXL_")))
    remedy = f"Check these variables: {settings}." if settings else "Install nixl again."
    return _trial("nixl", Level.WARNING, f"Until then, reads take sendrecv. {remedy}")


def sendrecv() -> Diagnosis:
    level = Level.WARNING if nixl().level == Level.OK else Level.FAILED
    return _trial(
        "sendrecv", level, "Check that this process may listen on and connect to a TCP port."
    )


def on_this_host() -> Diagnosis:
    if nixl().level != Level.OK:
        return Diagnosis(Level.WARNING, "auto takes sendrecv, because NIXL does not work.")
    if obstacle := host.attach_obstacle() or _auto_obstacle():
        return Diagnosis(
            Level.WARNING,
            f"auto cannot read another agent's memory directly, because {obstacle}.",
            "Change that if agents on one host share a PID namespace and a user.",
        )
    return Diagnosis(Level.OK, "auto takes nixl between agents of one PID namespace and user.")


def _auto_obstacle() -> str:
    """Say why a read by `auto` within this process does not take NIXL, if it does not."""
    with suppress(RefitError):
        if _read_through("auto")[0] == "nixl":
            return ""
    return "UCX does not connect through shared memory, which UCX_TLS may leave out"


def between_hosts(root: Path = Path("/")) -> Diagnosis:
    present = rdma.survey(root).devices
    if present and nixl().level != Level.OK:
        problem, remedy = f"{', '.join(present)} would need NIXL", "Mend NIXL first."
    else:
        devices, problem, remedy = rdma.probe(root)
        if devices:
            works = f"UCX starts on {', '.join(devices)} without TCP."
            return Diagnosis(Level.OK, f"{works} auto takes nixl with peers that have RDMA too.")
        if not problem:
            return Diagnosis(Level.OK, "No device, so between hosts auto takes sendrecv, over TCP.")
    return Diagnosis(Level.WARNING, f"{problem}, so between hosts auto takes sendrecv.", remedy)


def _trial(transport: str, level: Level, remedy: str) -> Diagnosis:
    try:
        _, rate = _read_through(transport)
    except RefitError as error:
        return Diagnosis(level, str(error), remedy)
    return Diagnosis(Level.OK, f"A read within this process ran at {rate / 1e9:.1f} GB/s.")


def _read_through(transport: str) -> tuple[str, float]:
    """Read between two agents of this process. Give the transport taken, and bytes a second."""
    source, target = np.arange(_BYTES // 8), np.zeros(_BYTES // 8, np.int64)
    spans = np.array([[source.ctypes.data], [target.ctypes.data], [_BYTES]])
    with (
        closing(TransportSelector("doctor-holder")) as holder,
        closing(TransportSelector("doctor-reader")) as reader,
    ):
        holder.register(Region(source.ctypes.data, _BYTES, owner=source))
        reader.register(Region(target.ctypes.data, _BYTES, owner=target))
        holder.serve(transport)
        holder.expect_reader(reader.domains)
        link = reader.link(holder.endpoint(), transport)
        for _ in range(2):
            start = time.monotonic()
            if not link.read(*spans).wait(_TRIAL_SECONDS):
                raise TransferFailed(f"A read on loopback took over {_TRIAL_SECONDS:.0f} s.")
        taken, seconds = link.name, time.monotonic() - start
    if not np.array_equal(source, target):
        raise TransferFailed("A read on loopback brought the wrong bytes.")
    return taken, _BYTES / seconds


# TensorRT-LLM needs a GPU, so none of its releases has been run.
ENGINES = (*SUPPORTED, "tensorrt_llm")


def engines() -> Diagnosis:
    installed = {}
    for name in ENGINES:
        with suppress(metadata.PackageNotFoundError):
            installed[name] = metadata.version(name)
    if not installed:
        return Diagnosis(Level.OK, "No vLLM, SGLang or TensorRT-LLM here.")
    text = ", ".join(f"{name} {release}" for name, release in installed.items()) + "."
    doubts = [
        f"kuberefit is tested with {name} {' to '.join(SUPPORTED[name])}."
        if name in SUPPORTED
        else f"kuberefit has not been run with the real {name}."
        for name, release in installed.items()
        if not (name in SUPPORTED and is_within(release, *SUPPORTED[name]))
    ]
    if doubts:
        remedy = "Use a tested release, or compare a refit's outputs with a cold start's."
        return Diagnosis(Level.WARNING, " ".join([text, *doubts]), remedy)
    return Diagnosis(Level.OK, text)


def buffer_folder(rendezvous: str | None) -> Path:
    """Find the sidecar's folder, or else the usual place for one."""
    with suppress(RefitError):
        if isinstance(where := locate(rendezvous), Path):
            return where.parent
    # The sidecar's own container is told the rendezvous's address, and not the socket.
    return DEFAULT_SOCKET.parent if DEFAULT_SOCKET.parent.is_dir() else Path("/dev/shm")


def way_to(rendezvous: str | None) -> Diagnosis:
    try:
        where = locate(rendezvous)
    except Unreachable:
        remedy = "Pass --rendezvous or set KUBEREFIT_RENDEZVOUS. Label a pod kuberefit.dev/job."
        return Diagnosis(Level.WARNING, "None is named, and there is no sidecar.", remedy)
    except RefitError as error:
        return Diagnosis(Level.FAILED, str(error))
    try:
        with Client(rendezvous) as client:
            status = client.status()
    except (Unauthorized, OtherCredentials) as error:
        return Diagnosis(
            Level.FAILED, str(error), "Take the address from the job's rendezvous again."
        )
    except RefitError as error:
        remedy = "Check that it is running, and that no firewall or NetworkPolicy is in the way."
        return Diagnosis(Level.FAILED, str(error), remedy)
    way = f"through the sidecar at {where}" if isinstance(where, Path) else f"at {where.target}"
    counts = f"Trainer ranks: {len(status.trainers)}. Replicas: {len(status.replicas)}."
    return Diagnosis(Level.OK, f"It answers {way}. {counts}")
