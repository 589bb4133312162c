"""Pins the parts of a host arena that a GPU copies from or to, and makes those copies.

Pinning holds a lock of the driver's that stalls the engine's own calls, for about 0.1 s a GB. So
it is done in small pieces with pauses between, and a piece stays pinned for as long as it is used.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch

from kuberefit.kernels.tiles import Ints
from kuberefit.tiles.accelerators import Gpu
from kuberefit.tiles.arena import Mask
from kuberefit.tiles.boxes import expand
from kuberefit.tiles.device import DeviceArena
from kuberefit.tiles.host import HostArena

# Pieces are made of whole grains.
GRAIN = 256 << 10
PIECE_GRAINS = 32

# For each arena, by a piece's first grain: the grain past it, and how to unpin it.
_Pieces = dict[int, tuple[int, Callable[[], None] | None]]
_pieces: WeakKeyDictionary[HostArena, _Pieces] = WeakKeyDictionary()
_edges: WeakKeyDictionary[HostArena, Ints] = WeakKeyDictionary()


def pin(arena: HostArena, offsets: Ints, sizes: Ints, gpu: Gpu | None, paced: bool) -> None:
    """Fault these spans in, and pin them if there is a GPU. With `paced` it pauses in between."""
    if arena not in _pieces:
        _pieces[arena] = {}
        arena.before_release.append(partial(_unpin_all, _pieces[arena]))
    pieces, wanted = _pieces[arena], _grains(arena, offsets, sizes)
    for first, (past, _) in pieces.items():
        wanted[first:past] = False
    for first, past in _cut(wanted):
        offset, nbytes = first * GRAIN, min(past * GRAIN, arena.nbytes) - first * GRAIN
        arena.populate(offset, nbytes)
        if gpu:
            began = time.monotonic()
            pieces[first] = past, gpu.pin(arena.address + offset, nbytes)
            _edges.pop(arena, None)
            if paced:
                time.sleep(time.monotonic() - began)


def unpin_all_but(arena: HostArena, offsets: Ints, sizes: Ints) -> None:
    """Unpin the other pieces, which would take up memory even after their pages are released."""
    pieces, wanted = _pieces.get(arena, {}), _grains(arena, offsets, sizes)
    unused = [first for first, (past, _) in pieces.items() if not wanted[first:past].any()]
    _unpin_all({first: pieces.pop(first) for first in unused})
    _edges.pop(arena, None)


def upload(host: HostArena, offsets: Ints, sizes: Ints, to: DeviceArena, at: Ints) -> None:
    with to.gpu.working():
        for here, there in _contiguous_pairs(host, offsets, sizes, to, at):
            there.copy_(here, non_blocking=True)


def download(
    host: HostArena,
    offsets: Ints,
    sizes: Ints,
    source: DeviceArena,
    at: Ints,
    meanwhile: Callable[[], None] = lambda: None,
) -> None:
    """Copy spans to the host, and call `meanwhile` while they cross."""
    with source.gpu.working():
        for here, there in _contiguous_pairs(host, offsets, sizes, source, at):
            here.copy_(there, non_blocking=True)
        meanwhile()


def _contiguous_pairs(
    host: HostArena, offsets: Ints, sizes: Ints, device: DeviceArena, at: Ints
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    memory, found = torch.from_numpy(host.array()), copies(host, offsets, sizes, at, 0 * at)
    for here, size, there in zip(*(column.tolist() for column in found), strict=True):
        yield memory[here : here + size], device.tensor[there : there + size]


def copies(
    host: HostArena, offsets: Ints, sizes: Ints, at: Ints, allocations: Ints
) -> tuple[Ints, Ints, Ints]:
    """Join the spans that are neighbours on both sides, and return the same three columns.

    CUDA refuses a copy that crosses the edge of a pinned piece, or that of an allocation.
    """
    if not len(sizes):
        return offsets, sizes, at
    apart = (np.diff(offsets) != sizes[:-1]) | (np.diff(at) != sizes[:-1])
    firsts = np.append(0, np.flatnonzero(apart | (np.diff(allocations) != 0)) + 1)
    starts, shifts = offsets[firsts], (at - offsets)[firsts]
    ends, edges = starts + np.add.reduceat(sizes, firsts), _edges_of(host)
    before = edges.searchsorted(starts, "right") - 1
    span, nth = expand(edges.searchsorted(ends) - before)
    lows = np.maximum(starts[span], edges[before[span] + nth])
    highs = np.minimum(ends[span], edges[before[span] + nth + 1])
    return lows, highs - lows, lows + shifts[span]


def _edges_of(host: HostArena) -> Ints:
    """Return the offsets at which the arena and its pieces begin and end."""
    if (edges := _edges.get(host)) is None:
        pieces = _pieces.get(host, {})
        grains = np.unique([0, *pieces, *(past for past, _ in pieces.values())])
        edges = _edges[host] = np.append(GRAIN * grains, np.iinfo(np.int64).max)
    return edges


def _grains(arena: HostArena, offsets: Ints, sizes: Ints) -> Mask:
    """Flag the grains that the spans touch."""
    count, used = -(-arena.nbytes // GRAIN) + 1, sizes > 0
    begun = np.bincount(offsets[used] // GRAIN, minlength=count)
    ended = np.bincount(-(-(offsets + sizes)[used] // GRAIN), minlength=count)
    touched: Mask = np.cumsum(begun - ended) > 0
    return touched


def _cut(grains: Mask) -> Iterator[tuple[int, int]]:
    for start, end in np.flatnonzero(np.diff(grains, prepend=False)).reshape(-1, 2).tolist():
        for first in range(start, end, PIECE_GRAINS):
            yield first, min(first + PIECE_GRAINS, end)


def _unpin_all(pieces: _Pieces) -> None:
    for _, unpin in pieces.values():
        if unpin:
            unpin()
