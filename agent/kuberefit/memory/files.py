"""Files as an arena. Their pages are the kernel's cache, and not the process's own memory."""

import mmap
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from kuberefit.memory.host import BorrowedArena
from kuberefit.transport.base import Region


class MappedFiles(BorrowedArena):
    """It can only be read. `starts` has the offset at which each file begins."""

    def __init__(self, paths: Iterable[Path]) -> None:
        regions = {path: _map(path) for path in paths}
        super().__init__(frozenset(regions.values()))
        self.starts = {path: region.address for path, region in regions.items()}


def _map(path: Path) -> Region:
    with path.open("rb") as file:
        memory = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    return Region(memory.ctypes.data, memory.nbytes, owner=memory)
