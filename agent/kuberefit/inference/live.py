"""Sees an engine's live parameters as tiles, and runs the install pass over them.

The pass writes to raw addresses, which were read when the recipe was bound. So each install first
checks that no parameter has moved since.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kuberefit import kernels
from kuberefit.errors import InstallFailed
from kuberefit.inference.capture.recipe import Copy
from kuberefit.inference.layouts.composition import Composition, StrideMaps
from kuberefit.inference.layouts.maps import Mapped, memory_of
from kuberefit.inference.mapped_pass import LiveDigests, MappedPass, for_kernels
from kuberefit.kernels import WHOLE, Installed, Patches, Tiles
from kuberefit.kernels.device import passes_on, table_bytes
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles import pinning
from kuberefit.tiles.accelerators import Cuda, NoRoom, address_of
from kuberefit.tiles.arena import Arena, Mask, PatchPlaces, Places, Region, Rows
from kuberefit.tiles.boxes import expand
from kuberefit.tiles.device import DeviceArena, region_of
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.tensors import EvenSpacing, as_tensor, is_plain_memory, padded, pinned_arena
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


class FusedPass:
    """Patches and digests tiles in one walk, where they lie in a device's memory as they are sent.

    A method's `rows` are those of `tiles` that it is about.
    """

    def __init__(self, tiles: Tiles, device: torch.device) -> None:
        self.tiles, self._gpu = tiles, passes_on(device)
        if self._gpu:
            self._gpu.compile_install(tiles.item_sizes)

    def digest(self, rows: Ints) -> Ints:
        return (self._gpu or kernels).digest(self.tiles.take(rows))

    def apply(self, rows: Ints, patches: Patches, threads: int) -> None:
        """Write patches on the host. A GPU gets each tile's joined, and needs no such step."""
        kernels.apply(self.tiles.take(rows), patches, threads)

    def install(
        self, rows: Ints, patches: Patches, staged: Ints, digests: Ints, threads: int
    ) -> Ints:
        if self._gpu:
            return self._gpu.install(self.tiles.take(rows), patches, staged, digests)
        return kernels.install(self.tiles.take(rows), patches, staged, digests, threads)


class OnHost:
    """Gives a pass on the host its patches and whole tiles."""

    def __init__(self, walk: FusedPass | MappedPass) -> None:
        self.walk = walk

    def send_ahead(self, order: TileWrites, name: object, threads: int) -> None:
        """Do nothing, since the patches are in reach already."""

    def release(self) -> None:
        """Do nothing, since it holds no buffer."""

    def install(self, rows: Ints, order: TileWrites, name: object, threads: int) -> Ints:
        *earlier, last = order.steps or [PatchPlaces.none(len(rows))]
        for step in earlier:
            patches = step.take(order.to_patch).for_kernels()
            self.walk.apply(rows[order.to_patch], patches, threads)
        last = last._replace(sizes=np.where(order.to_patch, last.sizes, WHOLE))
        return self.walk.install(rows, last.for_kernels(), order.staged, order.digests, threads)


class _Ahead(NamedTuple):
    """Patches that wait on the GPU for the pause."""

    # Of the steps that they are made of.
    name: object
    # For all tiles. One whose patch is not there has WHOLE.
    patches: Patches
    digests: Ints
    # For a fused pass, it installs all those patches.
    install: Callable[[], Ints] | None


class OnGpu:
    """Gives a pass on one GPU its patches and whole tiles.

    `total` is the bytes of all the tiles of the rank. `storages` has a number for each tile, which
    says in what allocation it lies.
    """

    def __init__(
        self, walk: FusedPass | MappedPass, device: torch.device, total: int, storages: Ints
    ) -> None:
        self.walk, self._uploader, self._storages = walk, GpuUploader.to(device), storages
        self._gpu = self._uploader.scratch.gpu
        share = min(AHEAD_SHARE, MAX_AHEAD_BYTES / max(total, 1))
        self._most_ahead = max(int(walk.tiles.sizes.sum() * share), MIN_AHEAD_BYTES)
        self._room: DeviceArena | None = None
        self._ahead: _Ahead | None = None
        # The pass's table for those patches takes the start of the room.
        self._table_bytes = table_bytes(len(storages))

    @cached_property
    def _returned(self) -> HostArena:
        """The pinned memory to which that table comes back."""
        return pinned_arena(self._table_bytes, [self._gpu.device])

    def send_ahead(self, order: TileWrites, name: object, threads: int) -> None:
        """Upload all tiles' patches. An install that gives the same `name` finds them there."""
        self.release()
        if not (order.steps and order.to_patch.any()):
            return
        ends = self._table_bytes + np.cumsum(joined_sizes(order.steps) * order.to_patch)
        if not (room := self._room_for(int(ends[-1]))):
            return
        sent, install = order.to_patch & (ends <= room.nbytes), None
        patches = _no_patches(len(sent), WHOLE)
        there = self._uploader.join(order.take(sent).steps, room, threads, self._table_bytes)
        patches.addresses[sent], patches.sizes[sent] = there.for_kernels()
        if isinstance(self.walk, FusedPass) and sent.any():
            tables = room.tensor, as_tensor(self._returned)
            install = room.passes.prepare_install(self.walk.tiles, patches, order.digests, *tables)
        self._ahead = _Ahead(name, patches, order.digests, install)

    def release(self) -> None:
        """Give the room of the patches that were sent ahead back to the pool."""
        room, self._room, self._ahead = self._room, None, None
        if room:
            self._uploader.pool.give_back(room)

    def install(self, rows: Ints, order: TileWrites, name: object, threads: int) -> Ints:
        self._gpu.catch_up()
        outcomes = self._patch(rows, order, name, threads)
        if order.staging and len(wrong := np.flatnonzero(outcomes == Installed.WRONG)):
            copied = self._copy(rows[wrong], order.take(wrong), threads)
            mended = np.where(order.to_patch[wrong], Installed.MENDED, Installed.COPIED)
            outcomes[wrong] = np.where(copied, mended, Installed.WRONG)
        return outcomes

    def _patch(self, rows: Ints, order: TileWrites, name: object, threads: int) -> Ints:
        outcomes = np.full(len(rows), Installed.WRONG.value)

        def run(which: Ints, patches: Patches) -> None:
            digests = order.digests[which]
            outcomes[which] = self.walk.install(rows[which], patches, 0 * which, digests, threads)

        ahead = self._ahead if self._ahead and self._ahead.name == name else None
        patches = _no_patches(len(rows), WHOLE if order.steps else 0)
        if ahead:
            patches = Patches(*(column[rows] for column in ahead.patches))
        now = order.to_patch & (patches.sizes != WHOLE)
        as_prepared = ahead and np.array_equal(now, ahead.patches.sizes != WHOLE)
        if ahead and ahead.install and as_prepared and np.array_equal(order.digests, ahead.digests):
            outcomes = ahead.install()
        elif now.any():
            run(np.flatnonzero(now), Patches(patches.addresses[now], patches.sizes[now]))
        if len(late := np.flatnonzero(order.to_patch & ~now)):
            self._uploader.upload_patches(
                order.take(late).steps,
                lambda batch, there: run(late[batch], there.for_kernels()),
                threads,
            )
        return outcomes

    def _copy(self, rows: Ints, order: TileWrites, threads: int) -> Mask:
        """Copy tiles whole from staging, and return which of them are right afterwards."""
        tiles, right = self.walk.tiles.take(rows), np.zeros(len(rows), bool)

        def run(which: Ints, staged: Ints) -> None:
            patches, digests = _no_patches(len(which), WHOLE), order.digests[which]
            outcomes = self.walk.install(rows[which], patches, staged, digests, threads)
            right[which] = outcomes != Installed.WRONG

        staging, gpu, scratch = order.staging, self._gpu, self._uploader.scratch
        if not isinstance(staging, HostArena):
            run(np.arange(len(rows)), order.staged)
            return right
        # A tile that is contiguous in its parameter crosses straight to its place.
        straight = (tiles.row_sizes == tiles.sizes) & isinstance(self.walk, FusedPass)
        if isinstance(gpu, Cuda) and straight.any():
            spans = order.offsets, tiles.sizes, tiles.addresses, self._storages[rows]
            offsets, sizes, targets = pinning.copies(staging, *(each[straight] for each in spans))
            gpu.upload(targets.tolist(), staging.addresses(offsets).tolist(), sizes.tolist())
            right[straight] = self.walk.digest(rows[straight]) == order.digests[straight]
        others = np.flatnonzero(~(straight & isinstance(gpu, Cuda)))
        self._uploader.upload_tiles(
            staging,
            Places(order.offsets, tiles.sizes, tiles.item_sizes).take(others),
            lambda batch, there: run(others[batch], scratch.addresses(there.offsets)),
        )
        return right

    def _room_for(self, nbytes: int) -> DeviceArena | None:
        """Take room for patches. It grows by a margin, so a warm refit allocates nothing."""
        size = min(max(nbytes * 5 // 4, MIN_AHEAD_BYTES), self._most_ahead)
        try:
            self._room = self._uploader.pool.take(min(nbytes, size), size) if size else None
        except NoRoom as error:
            log.warning("Patches will cross during the pause, which makes it longer. %s", error)
            self._most_ahead = size // 2 if size > MIN_AHEAD_BYTES else 0
        return self._room


def _no_patches(count: int, size: int) -> Patches:
    return PatchPlaces.none(count, size).for_kernels()


class _Reads(NamedTuple):
    """The tiles that some copies read, with an entry for each copy and tile."""

    copies: Ints
    rows: Ints
    # Bytes from the start of the copy's source to that of the tile.
    within: Ints

    def take(self, entries: Rows) -> _Reads:
        return _Reads(*(column[entries] for column in self))


class LiveTiles:
    """The tiles that cached copies put into live tensors with no cast, and where they go.

    A copy counts if its source is a row of whole tiles. It takes the fused pass if that can walk
    its destination, and otherwise goes through a map. A tile that two copies read has an entry for
    each. An install calls update(), then install() for what that leaves wrong, and settle().
    """

    def __init__(
        self, copies: Sequence[Copy], starts: Ints, places: Places, recorded: LiveDigests
    ) -> None:
        """Match copies to tiles. Each copy's source begins at its one of `starts` in the arena."""
        self._destinations = [to for to, _ in copies]
        memories = list(map(memory_of, self._destinations))
        reads, walked, runs = _match(copies, starts, places)
        found = self._compose(copies, reads.take(~walked[reads.copies]), places)
        # The copies that the install pass does.
        self.taken: Mask = walked.copy()
        self.taken[list(found)] = True
        self._reads = reads = reads.take(self.taken[reads.copies])
        # For each entry, its tile's row in `places`.
        self.rows: Ints = reads.rows

        addresses = np.zeros(len(copies), np.int64)
        addresses[walked] = [address_of(memories[n]) for n in np.flatnonzero(walked).tolist()]
        _, sizes, items = own = places.take(reads.rows)
        run_sizes, pitches = runs[:, reads.copies]
        runs_before, within = np.divmod(reads.within, run_sizes)
        addresses = addresses[reads.copies] + runs_before * pitches + within
        # Only the fused pass's entries have a meaning here.
        self._tiles = Tiles(addresses, sizes, items, np.minimum(run_sizes, sizes), pitches)
        self._fused: Mask = walked[reads.copies]

        # One view of each storage that a pass reaches, and for each copy the number of its own.
        mapped = np.array([isinstance(to, Mapped) for to in self._destinations], bool)
        numbers: dict[int, int] = {}
        self._storages = np.full(len(copies), -1)
        for n in np.flatnonzero(walked | mapped).tolist():
            key = memories[n].untyped_storage()._cdata
            self._storages[n] = numbers.setdefault(key, len(numbers))
        distinct, firsts = np.unique(self._storages, return_index=True)
        self._views = [memories[n] for n in firsts[distinct >= 0].tolist()]
        self._starts = self._where_now()

        # The entries of each pass, in ascending order, with what runs it.
        self._passes: list[tuple[Ints, OnHost | OnGpu]] = []
        for device in dict.fromkeys(view.device for view in self._views):
            here = np.array([view.device == device for view in self._views] + [False])[
                self._storages
            ]
            if len(entries := np.flatnonzero(here[reads.copies] & self._fused)):
                self._add(entries, FusedPass(self._tiles.take(entries), device), device)
            through = np.flatnonzero(here & mapped)
            if len(through) and (device.type == "cpu" or passes_on(device)):
                entries = np.flatnonzero(here[reads.copies] & ~self._fused)
                walk = MappedPass(
                    [
                        to
                        for n in through.tolist()
                        if isinstance(to := self._destinations[n], Mapped)
                    ],
                    [found.get(n) for n in through.tolist()],
                    through.searchsorted(reads.copies[entries]),
                    reads.within[entries],
                    own.take(entries),
                    recorded,
                )
                self._add(entries, walk, device)
        self._mapped = [on.walk for _, on in self._passes if isinstance(on.walk, MappedPass)]

    def _compose(
        self, copies: Sequence[Copy], reads: _Reads, places: Places
    ) -> dict[int, Composition]:
        """Find which of these copies can go through a map. A strided destination is given one."""
        found, stride_maps = {}, StrideMaps()
        items = dict(
            zip(reads.copies.tolist(), places.item_sizes[reads.rows].tolist(), strict=True)
        )
        for number, item_size in items.items():
            to, source = copies[number]
            to = to if isinstance(to, Mapped) else stride_maps.mapped(to)
            if composition := for_kernels(to, source, item_size):
                found[number], self._destinations[number] = composition, to
        return found

    def _add(self, entries: Ints, walk: FusedPass | MappedPass, device: torch.device) -> None:
        total = int(self._tiles.sizes.sum())
        storages = self._storages[self._reads.copies[entries]]
        on = OnHost(walk) if device.type == "cpu" else OnGpu(walk, device, total, storages)
        self._passes.append((entries, on))

    @property
    def map_bytes(self) -> int:
        return sum(walk.nbytes for walk in self._mapped)

    def open_to_transports(self, device: torch.device) -> tuple[Mask, set[Region]]:
        """Return the entries on that device that a transport can write, and their memory."""
        storages = self._storages[self._reads.copies]
        regions = {
            number: region
            for number in np.unique(storages[self._fused]).tolist()
            if (view := self._views[number]).device == device
            and (region := region_of(view.untyped_storage()))
        }
        reached = self._fused & np.isin(storages, list(regions))
        return reached & (self._tiles.row_sizes == self._tiles.sizes), set(regions.values())

    def addresses(self, entries: Ints) -> Ints:
        """Return where a transport finds these contiguous entries."""
        return self._tiles.addresses[entries]

    def digest(self, entries: Ints) -> Ints:
        digests = np.zeros(len(entries), np.int64)
        for which, rows, on in self._by_pass(entries):
            digests[which] = on.walk.digest(rows)
        return digests

    def owners(self, entries: Ints) -> set[Hashable]:
        """Return the owners of those of these entries that go through a map."""
        own = (self._destinations[n] for n in np.unique(self._reads.copies[entries]).tolist())
        return {to.owner for to in own if isinstance(to, Mapped)}

    def record(self) -> None:
        """Take the mapped live tensors, as they are now, as what later installs start from."""
        for walk in self._mapped:
            walk.record()

    def survey(self) -> None:
        """Digest through the maps what the next install would otherwise have to. It only reads."""
        for walk in self._mapped:
            self._check_unmoved()
            walk.survey()

    def send_ahead(self, order: TileWrites, name: object, threads: int) -> None:
        """Bring all entries' patches to their GPUs, for an install that gives the same `name`."""
        for entries, on in self._passes:
            on.send_ahead(order.take(entries), name, threads)

    def update(self, order: TileWrites, name: object, threads: int) -> Ints:
        """Patch and check all entries, and copy from staging those that then differ.

        Returns a `kernels.Installed` for each.
        """
        self._check_unmoved()
        outcomes = np.full(len(self.rows), Installed.WRONG.value)
        for entries, on in self._passes:
            own, rows = order.take(entries), np.arange(len(entries))
            if isinstance(on.walk, MappedPass):
                # The check comes before the whole copies, which would hide a change of padding.
                on.walk.begin()
                patches = own.take(own.to_patch)._replace(staging=None)
                outcomes[entries[own.to_patch]] = on.install(
                    rows[own.to_patch], patches, name, threads
                )
                rows = rows[on.walk.check(own.to_patch) | (outcomes[entries] != Installed.PATCHED)]
                outcomes[entries[rows]] = on.install(
                    rows, own.take(rows)._replace(steps=[]), None, threads
                )
            else:
                outcomes[entries] = on.install(rows, own, name, threads)
            on.release()
        return outcomes

    def install(self, entries: Ints, order: TileWrites, threads: int) -> Ints:
        """Copy these entries whole from staging, and return a `kernels.Installed` for each."""
        outcomes = np.zeros(len(entries), np.int64)
        for which, rows, on in self._by_pass(entries):
            outcomes[which] = on.install(rows, order.take(which), None, threads)
        return outcomes

    def settle(self) -> set[Hashable]:
        """End an install, after all its copies. Returns the owners that no copy could mend."""
        return set().union(*(walk.end() for walk in self._mapped))

    def _by_pass(self, entries: Ints) -> Iterator[tuple[Ints, Ints, OnHost | OnGpu]]:
        """Yield which of the entries each pass has, and their rows among that pass's."""
        for own, on in self._passes:
            if len(which := np.flatnonzero(np.isin(entries, own))):
                yield which, own.searchsorted(entries[which]), on

    def _check_unmoved(self) -> None:
        if self._where_now() != self._starts:
            raise InstallFailed("A parameter's memory was freed or moved during the install.")

    def _where_now(self) -> list[int]:
        return list(map(Tensor.data_ptr, self._views))


def _match(copies: Sequence[Copy], starts: Ints, places: Places) -> tuple[_Reads, Mask, Ints]:
    """Find the tiles of the copies that read only whole ones, and move bytes as they are.

    Also returns which of those the fused pass can walk, and each destination's run and pitch.
    """
    width = max((source.ndim for _, source in copies), default=1) or 1
    shapes = padded([tuple(source.shape) for _, source in copies], width, 1)
    read = padded([source.stride() for _, source in copies], width, 0)
    written = padded([() if isinstance(to, Mapped) else to.stride() for to, _ in copies], width, 0)
    # Walk both sides in the order in which the source's elements lie.
    order = np.argsort(-read, axis=1, kind="stable")
    shapes, read, written = (np.take_along_axis(t, order, 1) for t in (shapes, read, written))
    items = np.array([source.element_size() for _, source in copies], np.int64)
    volumes, runs = shapes.prod(axis=1), EvenSpacing.of(shapes, written, items)
    plain = np.array([_is_plain(*copy) for copy in copies], bool)
    plain &= EvenSpacing.of(shapes, read, items).lengths == volumes

    by_offset = np.argsort(places.offsets)
    first = np.searchsorted(places.offsets[by_offset], starts)
    past = np.searchsorted(
        (places.offsets + places.sizes)[by_offset], starts + volumes * items, "right"
    )
    copy, nth = expand(np.where(plain, np.maximum(past - first, 0), 0))
    rows = by_offset[first[copy] + nth]
    within, sizes = places.offsets[rows] - starts[copy], places.sizes[rows]
    plain &= np.bincount(copy, sizes, len(copies)) == volumes * items

    run_sizes = (runs.lengths * items)[copy]
    fits = within % run_sizes + sizes <= run_sizes
    fits |= (within % run_sizes == 0) & (sizes % run_sizes == 0)
    fits &= run_sizes % places.item_sizes[rows] == 0
    walked = (
        plain & runs.walkable & np.array([not isinstance(to, Mapped) for to, _ in copies], bool)
    )
    walked[copy[~fits]] = False
    spacing = np.stack([runs.lengths, runs.pitches]) * items
    return _Reads(copy, rows, within).take(plain[copy]), walked, spacing


def _is_plain(to: Tensor | Mapped, source: Tensor) -> bool:
    """Tell whether it is a copy of bytes, to a device whose kernels can be given the source."""
    memory, dtype = (to.live, to.view.dtype) if isinstance(to, Mapped) else (to, to.dtype)
    return (
        is_plain_memory(memory)
        and dtype == source.dtype
        and (source.is_cpu or source.device == memory.device)
        and (memory.is_cpu or passes_on(memory.device) is not None)
    )
