"""How a trainer rank's shards get into a slot, and what changed on the way."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kuberefit.errors import NotFinite
from kuberefit.geometry.box import Box
from kuberefit.geometry.catalog import Ints
from kuberefit.geometry.table import BoxTable
from kuberefit.kernels import WHOLE, Published
from kuberefit.memory.arena import ABSENT, Arena, PatchPlaces, Places
from kuberefit.memory.host import HostArena
from kuberefit.memory.published import Previous, PublishedTiles
from kuberefit.memory.repack import repack
from kuberefit.planning.edges import Edges
from kuberefit.planning.packing import ALIGNMENT, pack
from kuberefit.planning.tiling import cut
from kuberefit.trainers.source import Held
from kuberefit.transfer.mover import THREADS
from kuberefit.transfer.patch_log import MAX_SHARE, PatchWriter
from kuberefit.transfer.store import UNKNOWN
from kuberefit.v1 import documents_pb2 as pb
from kuberefit.wire import codec
from kuberefit.wire.documents import Library
from kuberefit.wire.words import some

# A patch this small costs nothing, so it is made even for a tile that is not much larger.
SMALL_PATCH_BYTES = 256
# Bringing an older snapshot up to date takes scattered writes. Past this share of a tile in
# patches, they cost more than it does to write the tile from end to end.
MAX_CATCH_UP_SHARE = 0.015


class Arrangement:
    """How the shards are cut into tiles and packed, with the patches that were made for that cut.

    With `lend`, tiles that readers can take straight from the live tensors are not copied.
    """

    def __init__(self, held: Held, edges: Edges, lend: bool, shared: bool) -> None:
        self.edges, self._shards = edges, _shards(held)
        catalog = held.catalog
        self.layout = layout = cut(catalog, BoxTable.of(catalog, self._shards), edges)
        self.tiles, self._place = PublishedTiles(layout, _tensors(held)), held.place
        copied = np.flatnonzero(~(self.tiles.lendable & lend))
        self.packing = pack(catalog, layout.tiles[copied], layout.parents[copied])
        offsets = np.full(len(layout.tiles), ABSENT)
        offsets[copied[self.packing.order]] = self.packing.offsets
        sizes = layout.tiles.nbytes(catalog)
        self.places = Places(offsets, sizes, catalog.item_sizes[layout.tiles.tensor])
        self.log = PatchWriter(sizes, partial(HostArena.for_patches, shared=shared))

        library = Library()
        catalog_document = library.seal(pb.Document(catalog=codec.encode_catalog(catalog)))
        # The agent would refuse a catalog that is past a limit. Here the trainer hears of it.
        codec.decode_catalog(catalog_document.body.catalog)
        body = codec.encode_layout(layout, catalog_document.id)
        self.documents = [library.seal(pb.Document(layout=body)), catalog_document]

    @property
    def id(self) -> str:
        return self.documents[0].id

    def fits(self, held: Held) -> bool:
        """If so, it also notes where the tensors are now."""
        if held.place is self._place:
            return True
        same = held.catalog is self.layout.catalog and _shards(held) == self._shards
        if fits := same and self.tiles.follow(_tensors(held)):
            self._place = held.place
        return fits


class Contents(NamedTuple):
    """A version, as it lies in a slot."""

    version: int
    arrangement: Arrangement
    # Where readers find the tiles. It is the slot's own arena unless some are lent.
    arena: Arena
    offsets: Ints
    digests: Ints
    # The names of the tensors that have a NaN or an Inf.
    not_finite: list[str]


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

    def __init__(self, lend: bool, folder: Path | None, require_finite: bool) -> None:
        self._lend, self._folder, self._require_finite = lend, folder, require_finite
        self._arrangement: Arrangement | None = None
        # The readers' edges that it was last found to suit.
        self._edges: Edges | None = None
        # The slot that was written last.
        self._newest: Slot | None = None
        # The pass writes its patches here, and only the pages that it uses take up memory.
        self._patches = HostArena(0)

    def arrange(self, held: Held, edges: Edges) -> Arrangement:
        """The last arrangement, unless the shards have changed or a reader needs a new cut."""
        old = self._arrangement if self._arrangement and self._arrangement.fits(held) else None
        if old and (edges is self._edges or old.edges.includes(edges)):
            self._edges = edges
            return old
        new = Arrangement(held, edges, self._lend, shared=self._folder is not None)
        if old and old.id == new.id:
            old.edges, new = edges, old
        self._arrangement = new
        return new

    def write(
        self, slot: Slot, version: int, held: Held, arrangement: Arrangement, patch_share: float
    ) -> Contents:
        """A tile gets a patch if that takes no more than `patch_share` of its bytes."""
        tensors, places = partial(_tensors, held), arrangement.places
        last = self._newest.contents if self._newest and patch_share and not self._lend else None
        was, slot.contents = slot.contents, None
        if slot.arena is None or slot.arena.nbytes < arrangement.packing.nbytes:
            nbytes = max(arrangement.packing.nbytes, ALIGNMENT)
            slot.arena, was = HostArena.allocate(nbytes, self._folder), None
        previous = _previous(slot.arena, was, last, arrangement) if last else None
        limits = np.maximum(places.sizes * patch_share, SMALL_PATCH_BYTES)
        limits = np.minimum(limits, places.sizes * MAX_SHARE).astype(np.int64)
        if previous and self._patches.nbytes < limits.sum():
            self._patches = HostArena(int(limits.sum()))
        published = arrangement.tiles.publish(
            tensors, slot.arena, places.offsets, previous, limits, self._patches, THREADS
        )
        offsets, layout = places.offsets, arrangement.layout
        numbers = np.unique(layout.tiles.tensor[published.not_finite]).tolist()
        not_finite = [layout.catalog.names[number] for number in numbers]
        if not_finite and self._require_finite:
            raise NotFinite(
                f"Version {version} has NaN or Inf in {some(not_finite)}, and was not published."
            )
        self._keep_patches(arrangement.log, last.version if last else UNKNOWN, version, published)

        arena: Arena = slot.arena
        if self._lend:
            arena, offsets = arrangement.tiles.lend(tensors(), slot.arena, offsets)
        slot.contents = Contents(
            version, arrangement, arena, offsets, published.digests, not_finite
        )
        self._newest = slot
        return slot.contents

    def _keep_patches(
        self, log: PatchWriter, last: int, version: int, published: Published
    ) -> None:
        step, nbytes = log.begin(last, version), published.patch_bytes
        step.offsets, step.sizes = published.patch_offsets, published.patch_sizes
        if not nbytes:
            return
        if log.reserve(nbytes) is None or step.arena is None:
            step.sizes[step.sizes > 0] = WHOLE
        else:
            step.arena.array()[:nbytes] = self._patches.array()[:nbytes]


def _previous(
    arena: HostArena, was: Contents | None, last: Contents, arrangement: Arrangement
) -> Previous | None:
    """Where the pass finds the last version. `was` is what `arena`, which it writes to, has now.

    A tile that small patches bring to that version is compared in place, which saves writing it.
    """
    places, catalog = arrangement.places, arrangement.layout.catalog
    everywhere, nothing = np.ones(len(places.sizes), bool), PatchPlaces.none(len(places.sizes))
    if last.arrangement is not arrangement:
        if last.arrangement.layout.catalog.key != catalog.key:
            return None
        assert isinstance(last.arena, HostArena)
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


def _shards(held: Held) -> list[tuple[str, Box]]:
    return [(piece.name, piece.box) for piece in held.pieces]


def _tensors(held: Held) -> list[Tensor]:
    return [piece.tensor for piece in held.pieces]
