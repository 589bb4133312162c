"""An engine's live parameters as tiles, and the install pass over them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from kuberefit import kernels
from kuberefit.accelerators import address_of
from kuberefit.errors import InstallFailed
from kuberefit.geometry.catalog import Ints
from kuberefit.geometry.table import expand
from kuberefit.kernels.device import passes_on
from kuberefit.memory.arena import Mask, Places
from kuberefit.memory.device import region_of
from kuberefit.memory.installs import OnGpu, OnHost, TileWrites
from kuberefit.memory.strides import EvenSpacing, is_plain_memory, padded
from kuberefit.transport.base import Region

# A cached copy, as (destination, source).
Copy = tuple[Tensor, Tensor]


class LiveTiles:
    """The tiles that cached copies put into parameters byte for byte, and where they go.

    A copy counts if its source is a row of whole tiles, and the kernels can walk its destination.
    A tile that two copies read has an entry for each.
    """

    def __init__(self, copies: Sequence[Copy], starts: Ints, places: Places) -> None:
        """Each copy's source begins at its one of `starts`, counted as `places` are."""
        width = max((source.ndim for _, source in copies), default=1) or 1
        shapes = padded([tuple(source.shape) for _, source in copies], width, 1)
        read = padded([source.stride() for _, source in copies], width, 0)
        written = padded([destination.stride() for destination, _ in copies], width, 0)
        # Walk both sides in the order in which the source's elements lie.
        order = np.argsort(-read, axis=1, kind="stable")
        shapes, read, written = (np.take_along_axis(t, order, 1) for t in (shapes, read, written))
        items = np.array([source.element_size() for _, source in copies], np.int64)
        volumes, runs = shapes.prod(axis=1), EvenSpacing.of(shapes, written, items)
        plain = np.array([_is_plain(*copy) for copy in copies], bool)
        plain &= runs.walkable & (EvenSpacing.of(shapes, read, items).lengths == volumes)

        by_offset = np.argsort(places.offsets)
        ends = starts + volumes * items
        first = np.searchsorted(places.offsets[by_offset], starts)
        past = np.searchsorted((places.offsets + places.sizes)[by_offset], ends, "right")
        copy, nth = expand(np.where(plain, np.maximum(past - first, 0), 0))
        rows = by_offset[first[copy] + nth]
        within, sizes = places.offsets[rows] - starts[copy], places.sizes[rows]
        run_sizes, pitches = (runs.lengths * items)[copy], (runs.pitches * items)[copy]
        in_one_run = within % run_sizes + sizes <= run_sizes
        fits = in_one_run | ((within % run_sizes == 0) & (sizes % run_sizes == 0))
        fits &= run_sizes % places.item_sizes[rows] == 0

        covered = np.bincount(copy[fits], sizes[fits], len(copies))
        # The copies that the install pass does.
        self.taken: Mask = plain & (covered == volumes * items)
        self._destinations = [copies[n][0] for n in np.flatnonzero(self.taken).tolist()]
        self._starts = self._where_now()
        addresses = np.zeros(len(copies), np.int64)
        addresses[self.taken] = self._starts
        addresses = addresses[copy] + within // run_sizes * pitches + within % run_sizes
        run_sizes = np.where(in_one_run, sizes, run_sizes)
        tiles = kernels.Tiles(addresses, sizes, places.item_sizes[rows], run_sizes, pitches)
        self._tiles = tiles.take(self.taken[copy])
        # For each entry, its tile's row in `places`.
        self.rows: Ints = rows[self.taken[copy]]
        # For each entry, the number of its destination.
        self._owners: Ints = (np.cumsum(self.taken) - 1)[copy[self.taken[copy]]]
        # Each device's entries, in ascending order, with the pass over them.
        self._devices: list[tuple[Ints, OnHost | OnGpu]] = []
        devices = [destination.device for destination in self._destinations]
        for device in dict.fromkeys(devices):
            entries = np.flatnonzero(np.array([d == device for d in devices])[self._owners])
            own = self._tiles.take(entries)
            if len(entries):
                on = OnHost(own) if device.type == "cpu" else OnGpu(own, device)
                self._devices.append((entries, on))

    def open_to_transports(self, device: torch.device) -> tuple[Mask, set[Region]]:
        """The entries on that device that a transport can write in place, and their memory."""
        regions = [
            region_of(destination.untyped_storage()) if destination.device == device else None
            for destination in self._destinations
        ]
        reached = np.array([region is not None for region in regions], bool)[self._owners]
        return reached & (self._tiles.row_sizes == self._tiles.sizes), set(filter(None, regions))

    def addresses(self, entries: Ints) -> Ints:
        """What a transport calls these contiguous entries."""
        return self._tiles.addresses[entries]

    def check_unmoved(self) -> None:
        if self._where_now() != self._starts:
            raise InstallFailed("A parameter's memory was freed or moved during the install.")

    def digest(self, entries: Ints) -> Ints:
        digests = np.zeros(len(entries), np.int64)
        for which, rows, on in self._by_device(entries):
            digests[which] = on.digest(rows)
        return digests

    def send_ahead(self, order: TileWrites, name: object, threads: int) -> None:
        """Bring all entries' patches to their GPUs, for an install that gives the same `name`."""
        for entries, on in self._devices:
            on.send_ahead(order.take(entries), name, threads)

    def install(self, entries: Ints, order: TileWrites, name: object, threads: int) -> Ints:
        """Patch and digest each entry, and copy it from staging if it then differs.

        Returns a `kernels.Installed` for each.
        """
        outcomes = np.zeros(len(entries), np.int64)
        for which, rows, on in self._by_device(entries):
            outcomes[which] = on.install(rows, order.take(which), name, threads)
        return outcomes

    def _by_device(self, entries: Ints) -> Iterator[tuple[Ints, Ints, OnHost | OnGpu]]:
        """Which of the entries lie on each device, and their rows among that device's."""
        for own, on in self._devices:
            rows = own.searchsorted(entries) % len(own)
            if len(which := np.flatnonzero(own[rows] == entries)):
                yield which, rows[which], on

    def _where_now(self) -> list[int]:
        return list(map(address_of, self._destinations))


def _is_plain(destination: Tensor, source: Tensor) -> bool:
    """Whether it is a copy of bytes, to a device whose kernels can be given the source."""
    device = destination.device
    return (
        is_plain_memory(destination)
        and destination.dtype == source.dtype
        and (source.is_cpu or source.device == device)
        and (destination.is_cpu or passes_on(device) is not None)
    )
