"""Keeps one GPU's working buffers, which all of a process's publishers and receivers share.

Allocating on a GPU stalls it, so a buffer that is given back waits here for the next refit. The
pool and its buffers are freed with the last of those that hold it.
"""

from __future__ import annotations

import threading
from bisect import bisect_left, insort
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from weakref import WeakValueDictionary

import torch

from kuberefit.tiles import accelerators
from kuberefit.tiles.device import DeviceArena

_pools: WeakValueDictionary[torch.device, BufferPool] = WeakValueDictionary()
_lock = threading.Lock()
_size = attrgetter("nbytes")


class BufferPool:
    """Lends arenas on one device. Any thread may call it."""

    def __init__(self, device: torch.device) -> None:
        self.gpu = accelerators.gpu_at(device)
        # The smallest first.
        self._idle: list[DeviceArena] = []

    @staticmethod
    def on(device: torch.device) -> BufferPool:
        with _lock:
            pool = _pools[device] = _pools.get(device) or BufferPool(device)
            return pool

    def take(self, nbytes: int, ample: int = 0) -> DeviceArena:
        """Return an arena of at least `nbytes`, or raise NoRoom. A new one has `ample`, if more."""
        with _lock:
            place = bisect_left(self._idle, nbytes, key=_size)
            if place < len(self._idle):
                return self._idle.pop(place)
            # The new one will also do for whoever has used the largest.
            del self._idle[-1:]
        return DeviceArena(max(nbytes, ample), self.gpu.device)

    def give_back(self, arena: DeviceArena) -> None:
        with _lock:
            insort(self._idle, arena, key=_size)

    @contextmanager
    def lend(self, nbytes: int) -> Iterator[DeviceArena]:
        arena = self.take(nbytes)
        try:
            yield arena
        finally:
            self.give_back(arena)
