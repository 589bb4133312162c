"""Sees an engine's live parameters as tiles, and runs the install pass over them.

The pass writes to raw addresses, which were read when the recipe was bound. So each install first
checks that no parameter has moved since.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kuberefit import kernels
from kuberefit.errors import InstallFailed
from kuberefit.kernels import WHOLE, Installed, Patches, Tiles
from kuberefit.kernels.device import passes_on
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles.accelerators import NoRoom, address_of
from kuberefit.tiles.arena import Arena, Mask, PatchPlaces, Places, Region, Rows
from kuberefit.tiles.boxes import expand
from kuberefit.tiles.device import DeviceArena, region_of
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.tensors import EvenSpacing, is_plain_memory, padded
from kuberefit.tiles.uploader import GpuUploader, joined_sizes

log = logging.getLogger(__name__)

# The most device memory for patches that wait there for the pause: as a share of the tiles, and
# in bytes. The KV cache has the rest, so further patches cross during the pause.
AHEAD_SHARE, MAX_AHEAD_BYTES = 1 / 16, 512 << 20
MIN_AHEAD_BYTES = 1 << 20


class TileWrites(NamedTuple):
    """What is to become of each of some live tiles."""

    # The patches that lead from what it should hold now, oldest first. They are in host memory.
    steps: Sequence[PatchPlaces]
    # If not, it is copied whole at once.
    to_patch: Mask
    digests: Ints
    # Where it lies whole. With no arena, a tile that needs a whole copy is left wrong.
    staging: Arena | None
    offsets: Ints

    def take(self, rows: Rows) -> TileWrites:
        steps = [step.take(rows) for step in self.steps]
        return TileWrites(
            steps, self.to_patch[rows], self.digests[rows], self.staging, self.offsets[rows]
        )

    @property
    def staged(self) -> Ints:
        return self.staging.addresses(self.offsets) if self.staging else 0 * self.offsets


class OnHost:
    """Runs the pass on the host. A method's `rows` are those of `tiles` that it is about."""

    def __init__(self, tiles: Tiles) -> None:
        self._tiles = tiles

    def send_ahead(self, order: TileWrites, name: object, threads: int) -> None:
        """Do nothing, since the patches are in reach already."""

    def digest(self, rows: Ints) -> Ints:
        return kernels.digest(self._tiles.take(rows))

    def install(self, rows: Ints, order: TileWrites, name: object, threads: int) -> Ints:
        tiles = self._tiles.take(rows)
        *earlier, last = order.steps or [PatchPlaces.none(len(rows))]
        for step in earlier:
            patches = step.take(order.to_patch).for_kernels()
            kernels.apply(tiles.take(order.to_patch), patches, threads)
        last = last._replace(sizes=np.where(order.to_patch, last.sizes, WHOLE))
        return kernels.install(tiles, last.for_kernels(), order.staged, order.digests, threads)


class OnGpu:
    """Runs the pass on one GPU. The methods are those of OnHost."""

    def __init__(self, tiles: Tiles, device: torch.device) -> None:
        self._tiles, self._uploader = tiles, GpuUploader.to(device)
        self._passes = self._uploader.scratch.passes
        self._passes.compile_install(tiles.item_sizes)
        share = int(tiles.sizes.sum() * AHEAD_SHARE)
        self._most_ahead = min(max(share, MIN_AHEAD_BYTES), MAX_AHEAD_BYTES)
        self._room: DeviceArena | None = None
        # The name of the steps whose patches are in that room, and where each tile's is.
        self._ahead: tuple[object, Patches] | None = None

    def send_ahead(self, order: TileWrites, name: object, threads: int) -> None:
        """Upload all tiles' patches. An install that gives the same `name` finds them there."""
        self._ahead = None
        if not order.steps:
            return
        ends = np.cumsum(joined_sizes(order.steps) * order.to_patch)
        if room := self._room_for(int(ends[-1])):
            sent = order.to_patch & (ends <= room.nbytes)
            patches = _no_patches(len(sent), WHOLE)
            there = self._uploader.join(order.take(sent).steps, room, threads)
            patches.addresses[sent], patches.sizes[sent] = there.for_kernels()
            self._ahead = name, patches

    def digest(self, rows: Ints) -> Ints:
        return self._passes.digest(self._tiles.take(rows))

    def install(self, rows: Ints, order: TileWrites, name: object, threads: int) -> Ints:
        tiles, outcomes = self._tiles.take(rows), np.full(len(rows), Installed.WRONG.value)
        # Staging on the device is within the pass's own reach.
        staged = order.staged * isinstance(order.staging, DeviceArena)

        def run(which: Ints, patches: Patches, staged: Ints) -> None:
            own = tiles.take(which)
            outcomes[which] = self._passes.install(own, patches, staged, order.digests[which])

        self._passes.gpu.catch_up()
        patches = _no_patches(len(rows), WHOLE if order.steps else 0)
        if self._ahead and self._ahead[0] == name:
            patches = Patches(*(column[rows] for column in self._ahead[1]))
        late = order.to_patch & (patches.sizes == WHOLE)
        now = np.flatnonzero(~late & (order.to_patch | (staged != 0)))
        sizes = np.where(order.to_patch, patches.sizes, WHOLE)
        run(now, Patches(patches.addresses[now], sizes[now]), staged[now])

        if len(waiting := np.flatnonzero(late)):
            self._uploader.carry_patches(
                order.take(waiting).steps,
                lambda batch, there: run(
                    waiting[batch], there.for_kernels(), staged[waiting[batch]]
                ),
                threads,
            )
        if isinstance(order.staging, HostArena):
            wrong, scratch = np.flatnonzero(outcomes == Installed.WRONG), self._uploader.scratch
            self._uploader.carry_tiles(
                order.staging,
                Places(order.offsets, tiles.sizes, tiles.item_sizes).take(wrong),
                lambda batch, there: run(
                    wrong[batch], _no_patches(len(batch), WHOLE), scratch.addresses(there.offsets)
                ),
            )
        mended = order.to_patch & (outcomes == Installed.COPIED)
        return np.where(mended, Installed.MENDED.value, outcomes)

    def _room_for(self, nbytes: int) -> DeviceArena | None:
        """Return room for patches. It grows by a margin, so a warm refit allocates nothing."""
        if self._room is None or self._room.nbytes < min(nbytes, self._most_ahead):
            self._room, size = None, min(max(nbytes * 5 // 4, MIN_AHEAD_BYTES), self._most_ahead)
            try:
                self._room = DeviceArena(size, self._passes.gpu.device) if size else None
            except NoRoom as error:
                log.warning("Patches will cross during the pause, which makes it longer. %s", error)
                self._most_ahead = size // 2 if size > MIN_AHEAD_BYTES else 0
        return self._room


def _no_patches(count: int, size: int) -> Patches:
    return PatchPlaces.none(count, size).for_kernels()


# A cached copy, as (destination, source).
Copy = tuple[Tensor, Tensor]


class LiveTiles:
    """The tiles that cached copies put into parameters byte for byte, and where they go.

    A copy counts if its source is a row of whole tiles, and the kernels can walk its destination.
    A tile that two copies read has an entry for each.
    """

    def __init__(self, copies: Sequence[Copy], starts: Ints, places: Places) -> None:
        """Match copies to tiles. Each copy's source begins at its one of `starts` in the arena."""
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
        """Return the entries on that device that a transport can write, and their memory."""
        regions = [
            region_of(destination.untyped_storage()) if destination.device == device else None
            for destination in self._destinations
        ]
        reached = np.array([region is not None for region in regions], bool)[self._owners]
        return reached & (self._tiles.row_sizes == self._tiles.sizes), set(filter(None, regions))

    def addresses(self, entries: Ints) -> Ints:
        """Return where a transport finds these contiguous entries."""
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
        """Yield which of the entries lie on each device, and their rows among that device's."""
        for own, on in self._devices:
            rows = own.searchsorted(entries) % len(own)
            if len(which := np.flatnonzero(own[rows] == entries)):
                yield which, rows[which], on

    def _where_now(self) -> list[int]:
        return list(map(address_of, self._destinations))


def _is_plain(destination: Tensor, source: Tensor) -> bool:
    """Tell whether it is a copy of bytes, to a device whose kernels can be given the source."""
    device = destination.device
    return (
        is_plain_memory(destination)
        and destination.dtype == source.dtype
        and (source.is_cpu or source.device == device)
        and (destination.is_cpu or passes_on(device) is not None)
    )
