"""Writes a trainer rank's shards into a slot, with their digests and the patches since the last.

The digests made here are the ones that the commit names, and all that follows is checked against
them. Patches are made against a slot's older bytes, so they may be wrong, which only costs time.
With `snapshot="device"` the pass runs on the GPU, and the slot follows after `publish` returns.
Otherwise a GPU's tiles cross straight into the slot, and it is their patches that follow.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from kuberefit import kernels
from kuberefit.kernels import WHOLE, Published
from kuberefit.kernels.device import passes_on
from kuberefit.kernels.tiles import Ints
from kuberefit.net.documents import DocumentCache
from kuberefit.tiles import pinning
from kuberefit.tiles.accelerators import CPU, NoRoom
from kuberefit.tiles.arena import ABSENT, THREADS, Mask, PatchPlaces
from kuberefit.tiles.boxes import Box, BoxTable
from kuberefit.tiles.device import DeviceArena, can_hold_tiles
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.layout import Edges, cut, tile_numbers
from kuberefit.tiles.patch_log import MAX_SHARE, UNKNOWN, PatchWriter, checksums_of
from kuberefit.tiles.tileset import TileSet
from kuberefit.tiles.tiling import ALIGNMENT, Tiling, pack, repack
from kuberefit.trainer.download import Comparison, Download
from kuberefit.trainer.publish_pass import Previous, PublishedTiles
from kuberefit.trainer.sources.source import LocalShards
from kuberefit.trainer.values import ValueCheck

log = logging.getLogger(__name__)

# A patch this small costs nothing, so it is made even for a tile that is not much larger.
SMALL_PATCH_BYTES = 256
# Bringing an older snapshot up to date takes scattered writes. Past this share of a tile in
# patches, they cost more than it does to write the tile from end to end.
MAX_CATCH_UP_SHARE = 0.015
# Past this share of a tile in patches, a copy over PCIe is quicker than the scattered writes.
MAX_PATCHED_SHARE = 0.15
# Patches never touch most of a host snapshot, so a fault there would stay. Each version therefore
# digests one in this many of its tiles.
SCRUB_VERSIONS = 17


class PublishPlan:
    """Says how the shards are cut into tiles and packed, and keeps the patches for that cut.

    With `lend`, tiles that readers can take straight from the live tensors are not copied.
    `device` is where the publish pass runs.
    """

    def __init__(
        self,
        shards: LocalShards,
        rank: int,
        edges: Edges,
        lend: bool,
        shared: bool,
        device: torch.device,
    ) -> None:
        self.edges, self._boxes, self._place = edges, _boxes(shards), shards.place
        catalog = shards.catalog
        self.layout = layout = cut(catalog, BoxTable.of(catalog, self._boxes), edges)
        self.tiles = PublishedTiles(layout, shards.pieces, device, lend)
        copied, offsets = ~self.tiles.lendable, np.full(len(layout.tiles), ABSENT)
        offsets[copied] = pack(catalog, layout.tiles[copied], layout.parents[copied])
        numbers = tile_numbers(rank, np.arange(len(offsets)))
        self.tiling = Tiling(catalog, layout.tiles, numbers, offsets)
        self._item_sizes = catalog.item_sizes[layout.tiles.tensor]
        self.elements = int((self.tiling.sizes // self._item_sizes).sum())
        self.log = PatchWriter(self.tiling.sizes, partial(HostArena.for_patches, shared=shared))
        self.document = DocumentCache().seal_layout(layout)
        # Set if the pass runs on a GPU that keeps no copy of the version.
        self.download: Download | None = None

    def fits(self, shards: LocalShards) -> bool:
        """Return whether it suits these shards, and if so note where their tensors are now."""
        if shards.catalog is not self.layout.catalog:
            return False
        if shards.place is self._place:
            return True
        if fits := _boxes(shards) == self._boxes and self.tiles.follow(shards.pieces):
            self._place = shards.place
        return fits

    def digests_of(self, shards: LocalShards) -> Ints:
        """Digest the shards that it last fitted, as they are now, and write nothing."""
        nowhere, absent = HostArena(0), np.full(len(self.tiling), ABSENT)
        done = self.tiles.publish(
            lambda: shards.pieces, nowhere, absent, None, 0 * absent, nowhere, THREADS
        )
        return done.digests

    def changed_elements(self, version: int) -> int:
        """Count them from the sizes of that version's patches. Other tiles count whole."""
        step = next((each for each in self.log.steps if each.version == version), None)
        if step is None:
            return self.elements
        held = self.tiling.sizes // self._item_sizes
        # A patch has 4 bytes for each window of 65,536 elements, and 2 beside each value.
        entries = (step.sizes - 4 * ((held + 65535) // 65536)) // (
            2 + np.minimum(self._item_sizes, 8)
        )
        patched = np.where(step.sizes > 0, np.clip(entries, 1, held), 0)
        return int(np.where(step.sizes == WHOLE, held, patched).sum())

    def has_the_tensors_of(self, other: PublishPlan) -> bool:
        return other is self or other.layout.catalog.tensors == self.layout.catalog.tensors


class Contents(NamedTuple):
    """A version, as it lies in a slot."""

    version: int
    plan: PublishPlan
    # In the slot's arena, which the agent serves. They have no arena if they are lent.
    tiles: TileSet
    # What the rank serves itself: the lent tiles, or the copy on its GPU.
    own: TileSet | None
    # With `require_finite=False`, the names of the tensors that have a NaN or an Inf.
    not_finite: list[str]
    # The elements that have changed, and how long the trainer's call took.
    changed: int = 0
    publish_seconds: float = 0

    @property
    def arena(self) -> HostArena:
        assert isinstance(self.tiles.arena, HostArena)
        return self.tiles.arena


def _boxes(shards: LocalShards) -> list[tuple[str, Box]]:
    return [(piece.name, piece.box) for piece in shards.pieces]


class DeviceCopy:
    """Holds the last version on the GPU, for `snapshot="device"`. One thread at a time calls it."""

    def __init__(self, arena: DeviceArena) -> None:
        self.arena = arena
        # The cut and the version that it holds. None while it is being written.
        self._holds: tuple[PublishPlan, int] | None = None
        self._versions = 0

    def previous(
        self, last: Contents | None, plan: PublishPlan, spare: HostArena
    ) -> Previous | None:
        """Get ready for the pass that writes to it. A new cut of `last` is made in `spare`."""
        held, self._holds = self._holds, None
        if last is None or not last.plan.has_the_tensors_of(plan):
            return None
        if held != (plan, last.version):
            source = last.arena
            if last.plan is not plan:
                repack(source, last.plan.tiling, spare, plan.tiling)
                source = spare
            everything = np.array([0]), np.array([plan.tiling.nbytes])
            pinning.pin(source, *everything, self.arena.gpu, paced=False)
            pinning.upload(source, *everything, self.arena, everything[0])
        count = len(plan.tiling)
        return Previous(self.arena, np.ones(count, bool), PatchPlaces.none(count))

    def bring_to_host(self, new: Contents, was: Contents | None) -> None:
        """Bring the slot's arena, which still has `was`, to `new`, which the GPU now holds."""
        self._holds, self._versions = (new.plan, new.version), self._versions + 1
        host, places = new.arena, new.plan.tiling.places
        whole = np.flatnonzero(~self._patch(host, new, was))
        offsets, sizes, _ = places.take(whole[np.argsort(places.offsets[whole])])
        pinning.pin(host, offsets, sizes, self.arena.gpu, paced=True)
        pinning.download(host, offsets, sizes, self.arena, offsets)

    def _patch(self, host: HostArena, new: Contents, was: Contents | None) -> Mask:
        """Apply the small patches, and return the tiles that are right afterwards."""
        places = new.plan.tiling.places
        right = np.zeros(len(places.sizes), bool)
        if was is None or was.plan is not new.plan:
            return right
        if not (steps := new.plan.log.between(was.version, new.version)):
            return right
        cost = sum(np.where(step.sizes == WHOLE, places.sizes, step.sizes) for step in steps)
        rows: Ints = np.flatnonzero(cost <= places.sizes * MAX_PATCHED_SHARE)
        digests = was.tiles.digests[rows]
        for step in steps:
            digests += host.patch(places.take(rows), step.patches.take(rows), THREADS)
        scrubbed = (rows + self._versions) % SCRUB_VERSIONS == 0
        digests[scrubbed] = host.digest(places.take(rows[scrubbed]), THREADS)
        right[rows] = digests == new.tiles.digests[rows]
        return right


class Keep(Enum):
    """Where a published version lies."""

    # In the live tensors, as far as readers can take it from there. A single slot has the rest.
    LENT = auto()
    HOST = auto()
    # As HOST, and the last version also on the shards' GPU.
    DEVICE = auto()


class Written(NamedTuple):
    """The pass is over, and the tensors may change unless they are lent."""

    contents: Contents
    # What is left to do before the slot holds them. It must end before the next write begins.
    rest: Callable[[], None] | None


@dataclass(eq=False)
class Slot:
    """Room for one snapshot."""

    number: int
    arena: HostArena | None = None
    # None while it is empty or being written.
    contents: Contents | None = None


class SnapshotWriter:
    """Runs the publish pass. Only one thread at a time calls it.

    `folder` is where to make arenas that a sidecar maps, if there is one.
    """

    def __init__(self, rank: int, keep: Keep, folder: Path | None, require_finite: bool) -> None:
        self._rank = rank
        self._keep, self._folder = keep, folder
        self._values = ValueCheck() if require_finite else None
        self._plan: PublishPlan | None = None
        # The readers' edges that it was last found to suit.
        self._edges: Edges | None = None
        # The slot that was written last.
        self._newest: Slot | None = None
        # The pass writes its patches here, and only the pages that it uses take up memory.
        self._patches = HostArena(0)
        # The version on the GPU, if it keeps one, or there the tiles that cannot be lent.
        self._copy: DeviceCopy | None = None

    def arrange(self, shards: LocalShards, edges: Edges) -> PublishPlan:
        """Return the last plan, unless the shards have changed or a reader needs a new cut."""
        old = self._plan if self._plan and self._plan.fits(shards) else None
        if old and (edges is self._edges or old.edges.includes(edges)):
            self._edges = edges
            return old
        new = self._new_plan(shards, edges)
        if old and (old.document.id, old.tiles.device) == (new.document.id, new.tiles.device):
            old.edges, new = edges, old
        self._plan = new
        return new

    def write(
        self,
        slot: Slot,
        version: int,
        shards: LocalShards,
        plan: PublishPlan,
        patch_share: float,
        after_pass: Callable[[], None] = lambda: None,
    ) -> Written:
        """Run the pass. A tile gets a patch if that takes at most `patch_share` of its bytes.

        If `after_pass` raises, the slot stays empty.
        """
        last = self._newest.contents if self._newest and patch_share else None
        was, slot.contents = slot.contents, None
        if self._keep is Keep.LENT:
            lent = self._lend(slot, version, shards, plan)
            after_pass()
            return Written(lent, None)
        before, arena = slot.arena, self._arena_of(slot, plan)
        was = was if arena is before else None
        sizes = plan.tiling.sizes
        limits = np.minimum(np.maximum(sizes * patch_share, SMALL_PATCH_BYTES), sizes * MAX_SHARE)
        limits = limits.astype(np.int64)
        if last and self._patches.nbytes < limits.sum():
            self._patches = HostArena(int(limits.sum()))
        copy, comparison = self._copy, None
        with ExitStack() as on_failure:
            if plan.download:
                base = _base(arena, last, plan)
                comparison = Comparison(plan.tiling.places, arena, base, limits, self._patches)
                on_failure.callback(comparison.cancel)
                published = plan.download.run(lambda: shards.pieces, comparison)
            elif copy:
                previous = copy.previous(last, plan, arena)
                published = self._run_pass(shards, plan, copy.arena, previous, limits)
            else:
                previous = _previous(arena, was, last, plan)
                published = self._run_pass(shards, plan, arena, previous, limits)
            not_finite = self._check_values(version, shards, plan, published)
            after_pass()
            on_failure.pop_all()
        holding = partial(TileSet.holding, plan.tiling, digests=published.digests, version=version)
        own = holding(copy.arena) if copy and copy.arena.gpu.reachable else None
        contents = Contents(version, plan, holding(arena), own, not_finite)

        def rest() -> None:
            with_patches = comparison.finish(published) if comparison else published
            self._keep_patches(plan, last, version, with_patches)
            if copy:
                copy.bring_to_host(contents, was)
            slot.contents, self._newest = contents._replace(own=None), slot

        if copy or comparison:
            return Written(contents, rest)
        rest()
        return Written(contents, None)

    def _lend(self, slot: Slot, version: int, shards: LocalShards, plan: PublishPlan) -> Contents:
        rest = self._copy.arena if self._copy else self._arena_of(slot, plan)
        tiling = plan.tiling
        published = self._run_pass(shards, plan, rest, None, 0 * tiling.sizes)
        not_finite = self._check_values(version, shards, plan, published)
        lent, offsets = plan.tiles.lend(shards.pieces, rest, tiling.offsets)
        own = TileSet.holding(replace(tiling, offsets=offsets), lent, published.digests, version)
        tiles = TileSet.holding(tiling, None, published.digests, version)
        return Contents(version, plan, tiles, own, not_finite)

    def _new_plan(self, shards: LocalShards, edges: Edges) -> PublishPlan:
        lend, shared = self._keep is Keep.LENT, self._folder is not None
        device = _main_device(shards)
        try:
            if can_hold_tiles(device) if lend else passes_on(device):
                plan = PublishPlan(shards, self._rank, edges, lend, shared, device)
                copy, nbytes = self._copy, plan.tiling.nbytes
                if self._keep is Keep.HOST:
                    plan.download = Download(plan.tiles, plan.tiling.places)
                elif not (copy and copy.arena.gpu.device == device and copy.arena.nbytes >= nbytes):
                    self._replace_copy(DeviceCopy(DeviceArena(nbytes, device)))
                return plan
        except NoRoom as error:
            if self._keep is Keep.DEVICE:
                raise
            log.warning("Tiles will pass through host memory, where the pass runs. %s", error)
        self._replace_copy(None)
        return PublishPlan(shards, self._rank, edges, lend, shared, CPU)

    def _replace_copy(self, new: DeviceCopy | None) -> None:
        if self._copy:
            self._copy.arena.linger()
        self._copy = new

    def _arena_of(self, slot: Slot, plan: PublishPlan) -> HostArena:
        if slot.arena is None or slot.arena.nbytes < plan.tiling.nbytes:
            nbytes = max(plan.tiling.nbytes, ALIGNMENT)
            slot.arena = HostArena.allocate(nbytes, self._folder)
        return slot.arena

    def _run_pass(
        self,
        shards: LocalShards,
        plan: PublishPlan,
        target: HostArena | DeviceArena,
        previous: Previous | None,
        limits: Ints,
    ) -> Published:
        offsets = plan.tiling.offsets
        return plan.tiles.publish(
            lambda: shards.pieces, target, offsets, previous, limits, self._patches, THREADS
        )

    def _check_values(
        self, version: int, shards: LocalShards, plan: PublishPlan, published: Published
    ) -> list[str]:
        """Raise for a NaN or an Inf. If those are allowed, return the tensors that have one."""
        layout = plan.layout
        if self._values:
            self._values.check(version, layout, lambda: shards.pieces, published)
            return []
        numbers = np.unique(layout.tiles.tensor[published.not_finite]).tolist()
        return [layout.catalog.names[number] for number in numbers]

    def _keep_patches(
        self, plan: PublishPlan, last: Contents | None, version: int, published: Published
    ) -> None:
        step = plan.log.begin(last.version if last else UNKNOWN, version)
        nbytes = published.patch_bytes
        step.offsets, step.sizes = published.patch_offsets, published.patch_sizes
        if not nbytes:
            return
        if plan.log.reserve(nbytes) is None or step.arena is None:
            step.sizes[step.sizes > 0] = WHOLE
            return
        rows = np.flatnonzero(step.sizes > 0)
        made, kept = (each.addresses(step.offsets[rows]) for each in (self._patches, step.arena))
        kernels.copy(made, kept, step.sizes[rows], THREADS)
        if last and last.plan is plan:
            digests = last.tiles.digests, published.digests
            step.checksums = checksums_of(step.patches, *digests, THREADS)


def _base(arena: HostArena, last: Contents | None, plan: PublishPlan) -> HostArena | None:
    """Return the arena with the last version in the plan's cut. A new cut is made in `arena`."""
    if last is None or not last.plan.has_the_tensors_of(plan):
        return None
    if last.plan is plan:
        return last.arena
    repack(last.arena, last.plan.tiling, arena, plan.tiling)
    return arena


def _previous(
    arena: HostArena, was: Contents | None, last: Contents | None, plan: PublishPlan
) -> Previous | None:
    """Say where the pass finds the last version. `arena`, which it writes to, now has `was`.

    A tile that small patches bring to that version is compared in place, which saves writing it.
    """
    places = plan.tiling.places
    everywhere, nothing = np.ones(len(places.sizes), bool), PatchPlaces.none(len(places.sizes))
    if last is None or _base(arena, last, plan) is None:
        return None
    if last.plan is not plan:
        return Previous(arena, everywhere, nothing)
    steps = None
    if was and was.plan is plan:
        steps = plan.log.between(was.version, last.version)
    if steps is None:
        return Previous(last.arena, ~everywhere, nothing)
    catch_up = sum(np.where(step.sizes == WHOLE, places.sizes, step.sizes) for step in steps)
    in_place = catch_up <= places.sizes * MAX_CATCH_UP_SHARE
    for step in steps[:-1]:
        arena.patch(places.take(in_place), step.patches.take(in_place), THREADS)
    return Previous(last.arena, in_place, steps[-1].patches if steps else nothing)


def _main_device(shards: LocalShards) -> torch.device:
    nbytes: Counter[torch.device] = Counter()
    for piece in shards.pieces:
        nbytes[piece.tensor.device] += piece.tensor.nbytes
    return max(nbytes, key=nbytes.__getitem__, default=CPU)
