"""How a trainer rank's shards get into a slot, and what changed on the way."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kuberefit.errors import NotFinite
from kuberefit.kernels import WHOLE, Published
from kuberefit.kernels.device import passes_on
from kuberefit.kernels.tiles import Ints
from kuberefit.net.documents import DocumentCache, encode_ints
from kuberefit.net.mover import THREADS
from kuberefit.net.patch_log import MAX_SHARE, PatchWriter
from kuberefit.net.protocol import some
from kuberefit.net.tileset import UNKNOWN
from kuberefit.tiles import pinning
from kuberefit.tiles.accelerators import CPU, NoRoom
from kuberefit.tiles.arena import ABSENT, Arena, Mask, PatchPlaces, Places
from kuberefit.tiles.boxes import Box, BoxTable
from kuberefit.tiles.device import DeviceArena, can_hold_tiles
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.layout import Edges, cut
from kuberefit.tiles.tiling import ALIGNMENT, pack, repack
from kuberefit.trainer.publish_pass import Previous, PublishedTiles
from kuberefit.trainer.sources.source import LocalShards
from kuberefit.v1.rendezvous_pb2 import Snapshot
from kuberefit.v1.sidecar_pb2 import SnapshotOffer

log = logging.getLogger(__name__)


class SnapshotTiling:
    """How the shards are cut into tiles and packed, with the patches that were made for that cut.

    With `lend`, tiles that readers can take straight from the live tensors are not copied.
    `device` is where the publish pass runs.
    """

    def __init__(
        self, held: LocalShards, edges: Edges, lend: bool, shared: bool, device: torch.device
    ) -> None:
        self.edges, self._shards = edges, _shards(held)
        catalog = held.catalog
        self.layout = layout = cut(catalog, BoxTable.of(catalog, self._shards), edges)
        self.tiles, self._place = PublishedTiles(layout, tensors_of(held), device, lend), held.place
        copied = np.flatnonzero(~self.tiles.lendable)
        self.packing = pack(catalog, layout.tiles[copied], layout.parents[copied])
        offsets = np.full(len(layout.tiles), ABSENT)
        offsets[copied[self.packing.order]] = self.packing.offsets
        sizes = layout.tiles.nbytes(catalog)
        self.places = Places(offsets, sizes, catalog.item_sizes[layout.tiles.tensor])
        self.log = PatchWriter(sizes, partial(HostArena.for_patches, shared=shared))

        sealed = DocumentCache().seal_layout(layout)
        self.documents = [sealed, sealed.catalog_document]

    @property
    def id(self) -> str:
        return self.documents[0].id

    def fits(self, held: LocalShards) -> bool:
        """If so, it also notes where the tensors are now."""
        if held.place is self._place:
            return True
        same = held.catalog is self.layout.catalog and _shards(held) == self._shards
        if fits := same and self.tiles.follow(tensors_of(held)):
            self._place = held.place
        return fits


class Contents(NamedTuple):
    """A version, as it lies in a slot."""

    version: int
    arrangement: SnapshotTiling
    # The slot's arena, which the agent serves. None if the tiles are lent.
    arena: HostArena | None
    # What the rank serves itself: the lent tiles, or the copy on its GPU.
    own: Arena | None
    # Of the tiles, in either.
    offsets: Ints
    digests: Ints
    # The names of the tensors that have a NaN or an Inf.
    not_finite: list[str]

    def offer(self, arena: Arena | None, with_documents: bool) -> SnapshotOffer:
        """Of its tiles as they lie in that arena. With none, it only says that they exist."""
        cut, not_finite = self.arrangement, next(iter(self.not_finite), "")
        offer = SnapshotOffer(
            snapshot=Snapshot(version=self.version, layout=cut.id, not_finite=not_finite),
            documents=[document.sealed for document in cut.documents if with_documents],
        )
        if arena:
            columns = self.offsets, cut.places.sizes, self.digests
            offer.offsets, offer.sizes, offer.digests = map(encode_ints, columns)
            offer.arena = arena.id
        return offer


def _shards(held: LocalShards) -> list[tuple[str, Box]]:
    return [(piece.name, piece.box) for piece in held.pieces]


def tensors_of(held: LocalShards) -> list[Tensor]:
    return [piece.tensor for piece in held.pieces]


# Past this share of a tile in patches, a copy over PCIe is quicker than the scattered writes.
MAX_PATCHED_SHARE = 0.15
# Patches never touch most of a host snapshot, so a fault there would stay. Each version therefore
# digests one in this many of its tiles.
SCRUB_VERSIONS = 17


class DeviceCopy:
    """One thread at a time calls it."""

    def __init__(self, arena: DeviceArena) -> None:
        self.arena = arena
        # The cut and the version that it holds. None while it is being written.
        self._holds: tuple[SnapshotTiling, int] | None = None
        self._versions = 0

    def previous(
        self, last: Contents | None, arrangement: SnapshotTiling, spare: HostArena
    ) -> Previous | None:
        """For the pass that is about to write to it. A new cut of `last` is made in `spare`."""
        held, self._holds = self._holds, None
        places, catalog = arrangement.places, arrangement.layout.catalog
        if last is None or last.arrangement.layout.catalog.key != catalog.key:
            return None
        if held != (arrangement, last.version):
            source = last.arena
            assert source is not None
            if last.arrangement is not arrangement:
                repack(catalog, source, last.arrangement.packing, spare, arrangement.packing)
                source = spare
            everything = np.array([0]), np.array([arrangement.packing.nbytes])
            pinning.pin(source, *everything, self.arena.gpu, paced=False)
            pinning.upload(source, *everything, self.arena, everything[0])
        count = len(places.sizes)
        return Previous(self.arena, np.ones(count, bool), PatchPlaces.none(count))

    def bring_to_host(self, new: Contents, was: Contents | None) -> None:
        """It holds `new`, whose arena still has `was`."""
        self._holds, self._versions = (new.arrangement, new.version), self._versions + 1
        host, places = new.arena, new.arrangement.places
        assert host is not None
        whole = np.flatnonzero(~self._patch(host, new, was))
        offsets, sizes, _ = places.take(whole[np.argsort(places.offsets[whole])])
        pinning.pin(host, offsets, sizes, self.arena.gpu, paced=True)
        pinning.download(host, offsets, sizes, self.arena, offsets)

    def _patch(self, host: HostArena, new: Contents, was: Contents | None) -> Mask:
        """Returns the tiles that are right afterwards."""
        places = new.arrangement.places
        right = np.zeros(len(places.sizes), bool)
        if was is None or was.arrangement is not new.arrangement:
            return right
        if not (steps := new.arrangement.log.between(was.version, new.version)):
            return right
        cost = sum(np.where(step.sizes == WHOLE, places.sizes, step.sizes) for step in steps)
        rows: Ints = np.flatnonzero(cost <= places.sizes * MAX_PATCHED_SHARE)
        digests = was.digests[rows]
        for step in steps:
            digests += host.patch(places.take(rows), step.patches.take(rows), THREADS)
        scrubbed = (rows + self._versions) % SCRUB_VERSIONS == 0
        digests[scrubbed] = host.digest(places.take(rows[scrubbed]), THREADS)
        right[rows] = digests == new.digests[rows]
        return right


# A patch this small costs nothing, so it is made even for a tile that is not much larger.
SMALL_PATCH_BYTES = 256
# Bringing an older snapshot up to date takes scattered writes. Past this share of a tile in
# patches, they cost more than it does to write the tile from end to end.
MAX_CATCH_UP_SHARE = 0.015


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

    def __init__(self, keep: Keep, folder: Path | None, require_finite: bool) -> None:
        self._keep, self._folder, self._require_finite = keep, folder, require_finite
        self._arrangement: SnapshotTiling | None = None
        # The readers' edges that it was last found to suit.
        self._edges: Edges | None = None
        # The slot that was written last.
        self._newest: Slot | None = None
        # The pass writes its patches here, and only the pages that it uses take up memory.
        self._patches = HostArena(0)
        # Set if the pass runs on a GPU. It has what the slot would have of lent tiles, too.
        self._copy: DeviceCopy | None = None

    def arrange(self, held: LocalShards, edges: Edges) -> SnapshotTiling:
        """The last arrangement, unless the shards have changed or a reader needs a new cut."""
        old = self._arrangement if self._arrangement and self._arrangement.fits(held) else None
        if old and (edges is self._edges or old.edges.includes(edges)):
            self._edges = edges
            return old
        new = self._new_arrangement(held, edges)
        if old and (old.id, old.tiles.device) == (new.id, new.tiles.device):
            old.edges, new = edges, old
        self._arrangement = new
        return new

    def write(
        self,
        slot: Slot,
        version: int,
        held: LocalShards,
        arrangement: SnapshotTiling,
        patch_share: float,
    ) -> Written:
        """A tile gets a patch if that takes no more than `patch_share` of its bytes."""
        last = self._newest.contents if self._newest and patch_share else None
        was, slot.contents = slot.contents, None
        if self._keep is Keep.LENT:
            return Written(self._lend(slot, version, held, arrangement), None)
        before, arena = slot.arena, self._arena_of(slot, arrangement)
        was = was if arena is before else None
        if copy := self._copy:
            previous = copy.previous(last, arrangement, arena)
        else:
            previous = _previous(arena, was, last, arrangement) if last else None
        sizes, offsets = arrangement.places.sizes, arrangement.places.offsets
        limits = np.minimum(np.maximum(sizes * patch_share, SMALL_PATCH_BYTES), sizes * MAX_SHARE)
        target = copy.arena if copy else arena
        published, not_finite = self._run_pass(
            version, held, arrangement, target, previous, limits.astype(np.int64)
        )
        own = copy.arena if copy and copy.arena.gpu.reachable else None
        contents = Contents(
            version, arrangement, arena, own, offsets, published.digests, not_finite
        )

        def rest() -> None:
            since = last.version if last else UNKNOWN
            self._keep_patches(arrangement.log, since, version, published)
            if copy:
                copy.bring_to_host(contents, was)
            slot.contents, self._newest = contents._replace(own=None), slot

        if not copy:
            rest()
        return Written(contents, rest if copy else None)

    def _lend(
        self, slot: Slot, version: int, held: LocalShards, arrangement: SnapshotTiling
    ) -> Contents:
        rest = self._copy.arena if self._copy else self._arena_of(slot, arrangement)
        places = arrangement.places
        published, not_finite = self._run_pass(
            version, held, arrangement, rest, None, 0 * places.sizes
        )
        lent, offsets = arrangement.tiles.lend(tensors_of(held), rest, places.offsets)
        return Contents(version, arrangement, None, lent, offsets, published.digests, not_finite)

    def _new_arrangement(self, held: LocalShards, edges: Edges) -> SnapshotTiling:
        lend, shared = self._keep is Keep.LENT, self._folder is not None
        device = CPU if self._keep is Keep.HOST else _main_device(held)
        if can_hold_tiles(device) if lend else passes_on(device):
            try:
                arrangement = SnapshotTiling(held, edges, lend, shared, device)
                copy, nbytes = self._copy, arrangement.packing.nbytes
                if not (copy and copy.arena.gpu.device == device and copy.arena.nbytes >= nbytes):
                    self._replace_copy(DeviceCopy(DeviceArena(nbytes, device)))
                return arrangement
            except NoRoom as error:
                if not lend:
                    raise
                log.warning("Tiles will pass through host memory. %s", error)
        self._replace_copy(None)
        return SnapshotTiling(held, edges, lend, shared, CPU)

    def _replace_copy(self, new: DeviceCopy | None) -> None:
        if self._copy:
            self._copy.arena.linger()
        self._copy = new

    def _arena_of(self, slot: Slot, arrangement: SnapshotTiling) -> HostArena:
        if slot.arena is None or slot.arena.nbytes < arrangement.packing.nbytes:
            nbytes = max(arrangement.packing.nbytes, ALIGNMENT)
            slot.arena = HostArena.allocate(nbytes, self._folder)
        return slot.arena

    def _run_pass(
        self,
        version: int,
        held: LocalShards,
        arrangement: SnapshotTiling,
        target: HostArena | DeviceArena,
        previous: Previous | None,
        limits: Ints,
    ) -> tuple[Published, list[str]]:
        """With the names of the tensors that have a NaN or an Inf."""
        if previous and self._patches.nbytes < limits.sum():
            self._patches = HostArena(int(limits.sum()))
        tensors, layout = partial(tensors_of, held), arrangement.layout
        published = arrangement.tiles.publish(
            tensors, target, arrangement.places.offsets, previous, limits, self._patches, THREADS
        )
        numbers = np.unique(layout.tiles.tensor[published.not_finite]).tolist()
        not_finite = [layout.catalog.names[number] for number in numbers]
        if not_finite and self._require_finite:
            raise NotFinite(
                f"Version {version} has NaN or Inf in {some(not_finite)}, and was not published."
            )
        return published, not_finite

    def _keep_patches(
        self, patches: PatchWriter, last: int, version: int, published: Published
    ) -> None:
        step, nbytes = patches.begin(last, version), published.patch_bytes
        step.offsets, step.sizes = published.patch_offsets, published.patch_sizes
        if not nbytes:
            return
        if patches.reserve(nbytes) is None or step.arena is None:
            step.sizes[step.sizes > 0] = WHOLE
        else:
            step.arena.array()[:nbytes] = self._patches.array()[:nbytes]


def _previous(
    arena: HostArena, was: Contents | None, last: Contents, arrangement: SnapshotTiling
) -> Previous | None:
    """Where the pass finds the last version. `was` is what `arena`, which it writes to, has now.

    A tile that small patches bring to that version is compared in place, which saves writing it.
    """
    places, catalog = arrangement.places, arrangement.layout.catalog
    assert last.arena is not None
    everywhere, nothing = np.ones(len(places.sizes), bool), PatchPlaces.none(len(places.sizes))
    if last.arrangement is not arrangement:
        if last.arrangement.layout.catalog.key != catalog.key:
            return None
        repack(catalog, last.arena, last.arrangement.packing, arena, arrangement.packing)
        return Previous(arena, everywhere, nothing)
    steps = None
    if was and was.arrangement is arrangement:
        steps = arrangement.log.between(was.version, last.version)
    if steps is None:
        return Previous(last.arena, ~everywhere, nothing)
    catch_up = sum(np.where(step.sizes == WHOLE, places.sizes, step.sizes) for step in steps)
    in_place = catch_up <= places.sizes * MAX_CATCH_UP_SHARE
    for step in steps[:-1]:
        arena.patch(places.take(in_place), step.patches.take(in_place), THREADS)
    return Previous(last.arena, in_place, steps[-1].patches if steps else nothing)


def _main_device(held: LocalShards) -> torch.device:
    nbytes: Counter[torch.device] = Counter()
    for tensor in tensors_of(held):
        nbytes[tensor.device] += tensor.nbytes
    return max(nbytes, key=nbytes.__getitem__, default=CPU)
