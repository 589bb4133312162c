"""Arenas in host memory.

A shared one is a file with no name, handed over as a descriptor. So the two containers need no
common user, and nothing is left behind when they die.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import secrets
import shutil
import tempfile
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kuberefit import kernels
from kuberefit.errors import InvalidMessage, OutOfSharedMemory, RefitError
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles.arena import ABSENT, Arena, Mask, PatchPlaces, Places, Region, lie_within
from kuberefit.tiles.cores import usable_cores
from kuberefit.v1.sidecar_pb2 import ArenaHandle

CGROUP = Path("/sys/fs/cgroup")
# In cgroup v2 and v1: the limit's file, and what in memory.stat counts pages that are no cache.
_KINDS = {"memory.max": ("anon", "shmem"), "memory/memory.limit_in_bytes": ("rss", "shmem")}


def require_room(nbytes: int) -> None:
    for name, held in _KINDS.items():
        file = CGROUP / name
        try:
            limit = int(file.read_text())
            counts = dict(map(str.split, file.with_name("memory.stat").read_text().splitlines()))
        except (OSError, ValueError):  # It is not that kind, or its limit is "max".
            continue
        needed = nbytes + sum(int(counts.get(each, 0)) for each in held)
        if needed > limit:
            raise OutOfSharedMemory(
                f"A buffer of {-(-nbytes >> 20)} MiB does not fit under this container's memory "
                f"limit of {limit >> 20} MiB. Raise the limit to more than {-(-needed >> 20)}Mi. "
                "A sidecar's comes from the RefitJob's agent.resources, the chart or a LimitRange."
            )


# The first page holds the stamp.
HEADER = mmap.PAGESIZE
# A holder crashes if it unmaps memory under a TCP read, and cannot tell when the last one is over.
# So an arena that was open to peers gives its pages back when it is released, but keeps its
# addresses for this long.
BLANK_SECONDS = 600.0
MAP_FIXED, MAP_NORESERVE, MADV_POPULATE_WRITE = 0x10, 0x4000, 23
_MFD_CLOEXEC = 1
_STRETCH, _MAX_THREADS = 64 << 20, 16
# The number of the system call mbind, for which libc has no function.
_MBIND = {"x86_64": 237, "aarch64": 235}
_MPOL_INTERLEAVE = 3
PRIVATE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_blanks: deque[tuple[float, int, int]] = deque()


def memory_file(name: str) -> int:
    """Return the descriptor of a new file in memory. conda's Python has no `os.memfd_create`."""
    descriptor: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor


class Addressable(Arena):
    """Memory that this process's CPU can reach, so that the host's kernels work on it."""

    # Of offset 0.
    address: int

    def addresses(self, offsets: Ints) -> Ints:
        return np.where(offsets == ABSENT, 0, offsets + self.address)

    def digest(self, places: Places, threads: int = 1) -> Ints:
        return kernels.digest(self._tiles(places), threads)

    def patch(self, places: Places, patches: PatchPlaces, threads: int = 1) -> Ints:
        return kernels.apply(self._tiles(places), patches.for_kernels(), threads)

    def inspect(self, places: Places, formats: Ints, threads: int = 1) -> tuple[Ints, Mask]:
        """Return each tile's digest, and whether it has a NaN or an Inf in its one of `formats`."""
        zeros = 0 * formats
        nothing, tiles = kernels.Patches(zeros, zeros), self._tiles(places)
        seen = kernels.publish(tiles, zeros != 0, formats, zeros, zeros, nothing, zeros, 0, threads)
        return seen.digests, seen.not_finite

    def _tiles(self, places: Places) -> kernels.Tiles:
        return kernels.Tiles.dense(self.address + places.offsets, places.sizes, places.item_sizes)


class BorrowedArena(Addressable):
    """Memory that others own, such as a trainer's tensors. Its offsets are addresses."""

    address = 0

    def __init__(self, regions: frozenset[Region]) -> None:
        self.id = secrets.token_hex(8)
        self._regions = regions

    @property
    def regions(self) -> frozenset[Region]:
        return self._regions

    def contains(self, offsets: Ints, sizes: Ints) -> bool:
        """Accept any span. It never leaves its process, and transports check each read."""
        return True


class HostArena(Addressable):
    """Maps memory, shared if it has a descriptor. Arrays made from it count as references."""

    def __init__(self, nbytes: int, descriptor: int | None = None, name: str = "") -> None:
        self.id = name or secrets.token_hex(8)
        self.nbytes = self._mapped = nbytes
        self.descriptor = descriptor
        size = HEADER + nbytes
        if descriptor is None:
            start = _map(None, size, PRIVATE, -1)
            _libc.madvise(start, size, mmap.MADV_HUGEPAGE)
        else:
            start = _map(None, size, mmap.MAP_SHARED, descriptor)
        # A fork, such as a data loader's, would otherwise make every later write copy its page.
        _libc.madvise(start, size, mmap.MADV_DONTFORK)
        self.address = start + HEADER
        self._stamp = ctypes.c_int64.from_address(start)
        self.before_release: list[Callable[[], None]] = []
        self._mapping = _Mapping(start, size, descriptor, self.before_release)
        self._release = weakref.finalize(self, self._mapping.release)
        self._release.atexit = False

    @classmethod
    def allocate(cls, nbytes: int, folder: Path | None) -> HostArena:
        """Make one, shared if there is a folder. It takes its pages now, so no write can SIGBUS."""
        if folder is None:
            arena = cls(nbytes)
            arena._take_pages()
            return arena
        size = HEADER + nbytes
        if size > _free_bytes(folder):
            raise _no_room(folder, size, os.strerror(errno.ENOSPC))
        require_room(size)
        descriptor = _new_file(folder, size)
        arena = cls._owning(nbytes, descriptor)
        arena._take_pages()
        try:
            os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            arena._release()
            raise _no_room(folder, size, error.strerror) from None
        return arena

    @classmethod
    def for_patches(cls, nbytes: int, shared: bool) -> HostArena:
        """Make one outside the pod's volume, which the user has sized for whole tiles."""
        descriptor = None
        if shared:
            require_room(HEADER + nbytes)
            try:
                descriptor = memory_file("kuberefit-patches")
                os.posix_fallocate(descriptor, 0, HEADER + nbytes)
            except OSError as error:
                if descriptor is not None:
                    os.close(descriptor)
                raise OutOfSharedMemory(f"No room for patches: {error.strerror}.") from None
        arena = cls._owning(nbytes, descriptor)
        arena.populate()
        return arena

    @classmethod
    def _owning(cls, nbytes: int, descriptor: int | None) -> HostArena:
        """Map a descriptor that nobody else has, and close it if that fails."""
        try:
            return cls(nbytes, descriptor)
        except RefitError:
            if descriptor is not None:
                os.close(descriptor)
            raise

    @classmethod
    def on_disk(cls, nbytes: int) -> HostArena:
        """Map a temporary file, whose pages the kernel can take back. It may raise OSError."""
        with tempfile.TemporaryFile(prefix="kuberefit-") as file:
            os.posix_fallocate(file.fileno(), 0, HEADER + nbytes)
            arena = cls(nbytes, file.fileno())
        arena.descriptor = arena._mapping.descriptor = None
        return arena

    @classmethod
    def adopt(cls, handle: ArenaHandle, descriptor: int) -> HostArena:
        """Map another process's arena. The caller keeps its own descriptor."""
        if not 0 <= handle.nbytes <= os.fstat(descriptor).st_size - HEADER:
            raise InvalidMessage("Refused a message: its descriptor is not an arena.")
        own = os.dup(descriptor)
        try:
            return cls(handle.nbytes, own, handle.id)
        except RefitError:
            os.close(own)
            raise

    @property
    def handle(self) -> ArenaHandle:
        return ArenaHandle(id=self.id, nbytes=self.nbytes)

    @property
    def regions(self) -> tuple[Region]:
        self._mapping.open_to_peers = True
        return (Region(self.address, self._mapped, owner=self),)

    def contains(self, offsets: Ints, sizes: Ints) -> bool:
        return lie_within(offsets, sizes, self.nbytes)

    def shrink(self, nbytes: int) -> None:
        """Give back the pages past `nbytes`, in every process that maps it."""
        kept = nbytes + -nbytes % mmap.PAGESIZE
        advice = mmap.MADV_DONTNEED if self.descriptor is None else mmap.MADV_REMOVE
        if kept < self.nbytes:
            _libc.madvise(self.address + kept, self.nbytes - kept, advice)
        self.nbytes = nbytes

    def abandon(self) -> None:
        """Give its pages back, but never its addresses: a read may land there at any time."""
        if self._release.detach():
            self._mapping.blank()

    def populate(self, offset: int = 0, nbytes: int | None = None) -> None:
        """Take the page faults now, not in a copy that is waited for. `offset` starts a page."""
        size = self.nbytes - offset if nbytes is None else nbytes
        _libc.madvise(self.address + offset, size, MADV_POPULATE_WRITE)

    def _take_pages(self) -> None:
        """Clear the pages on several threads, since that is slow. Failures show in fallocate."""
        _interleave(self.address - HEADER, HEADER + self.nbytes)
        starts = range(0, self.nbytes, _STRETCH)
        with ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS)) as pool:
            for start in starts[1:]:
                pool.submit(self.populate, start, min(_STRETCH, self.nbytes - start))
            self.populate(0, min(_STRETCH, self.nbytes))

    @property
    def stamp(self) -> int:
        """The writer clears it before it writes, so a reader can tell that it was overtaken."""
        return self._stamp.value

    @stamp.setter
    def stamp(self, value: int) -> None:
        self._stamp.value = value

    @property
    def __array_interface__(self) -> dict[str, object]:
        return {
            "version": 3,
            "typestr": "|u1",
            "shape": (self.nbytes,),
            "data": (self.address, False),
        }

    def array(self) -> NDArray[np.uint8]:
        return np.asarray(self)


def _free_bytes(folder: Path) -> int:
    try:
        return shutil.disk_usage(folder).free
    except OSError as error:
        raise RefitError(f"Cannot make a buffer in {folder}: {error.strerror}.") from None


def _new_file(folder: Path, size: int) -> int:
    try:
        descriptor = os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600)
    except OSError as error:
        raise RefitError(f"Cannot make a buffer in {folder}: {error.strerror}.") from None
    try:
        os.ftruncate(descriptor, size)
    except OSError as error:
        os.close(descriptor)
        raise _no_room(folder, size, error.strerror) from None
    return descriptor


def _no_room(folder: Path, size: int, cause: str | None) -> OutOfSharedMemory:
    usage = shutil.disk_usage(folder)
    return OutOfSharedMemory(
        f"A buffer of {_mib(size)} MiB does not fit in {folder} ({cause}), where "
        f"{usage.free >> 20} of {usage.total >> 20} MiB are free. Raise the RefitJob's "
        f"agent.sharedMemory to at least {_mib(usage.used + size)}Mi."
    )


def _interleave(start: int, size: int) -> None:
    """Spread the pages over the NUMA nodes, so that no socket's memory feeds all of the GPUs.

    A container's seccomp profile may refuse it. Pages then lie where the threads run.
    """
    if call := _MBIND.get(os.uname().machine):
        # The kernel leaves out the nodes that the process does not have.
        nodes = ctypes.c_ulong(-1)
        numbers = map(ctypes.c_ulong, (call, start, size, _MPOL_INTERLEAVE))
        _libc.syscall(*numbers, ctypes.byref(nodes), ctypes.c_ulong(64), ctypes.c_ulong(0))


def _mib(nbytes: int) -> int:
    return -(-nbytes >> 20)


def _map(address: int | None, size: int, flags: int, descriptor: int) -> int:
    start: int = _libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
    if start == -1:
        cause = os.strerror(ctypes.get_errno())
        raise OutOfSharedMemory(f"Cannot map a buffer of {_mib(size)} MiB: {cause}.")
    return start


@dataclass
class _Mapping:
    """What outlives a HostArena, to give its memory back."""

    start: int
    size: int
    descriptor: int | None
    before_release: list[Callable[[], None]]
    open_to_peers: bool = False

    def blank(self) -> None:
        """Give back the pages, and keep the addresses."""
        for undo in self.before_release:
            undo()
        _map(self.start, self.size, PRIVATE | MAP_FIXED | MAP_NORESERVE, -1)
        if self.descriptor is not None:
            os.close(self.descriptor)

    def release(self) -> None:
        self.blank()
        if not self.open_to_peers:
            _libc.munmap(self.start, self.size)
            return
        now = time.monotonic()
        _blanks.append((now, self.start, self.size))
        while _blanks[0][0] < now - BLANK_SECONDS:
            _libc.munmap(*_blanks.popleft()[1:])


class MappedFiles(BorrowedArena):
    """Maps files for reading only. `starts` has the offset at which each file begins."""

    def __init__(self, paths: Iterable[Path]) -> None:
        regions = {path: _map_file(path) for path in paths}
        super().__init__(frozenset(regions.values()))
        self.starts = {path: region.address for path, region in regions.items()}


def _map_file(path: Path) -> Region:
    with path.open("rb") as file:
        memory = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    return Region(memory.ctypes.data, memory.nbytes, owner=memory)
