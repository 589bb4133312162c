"""How a trainer rank's shards are cut into tiles, and what a slot holds of them."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kuberefit.geometry.box import Box
from kuberefit.geometry.catalog import Ints
from kuberefit.geometry.table import BoxTable
from kuberefit.memory.arena import ABSENT, Arena, Places
from kuberefit.memory.host import HostArena
from kuberefit.memory.published import PublishedTiles
from kuberefit.planning.edges import Edges
from kuberefit.planning.packing import pack
from kuberefit.planning.tiling import cut
from kuberefit.trainers.source import Held
from kuberefit.transfer.patch_log import PatchWriter
from kuberefit.v1.rendezvous_pb2 import Snapshot
from kuberefit.v1.sidecar_pb2 import SnapshotOffer
from kuberefit.wire import codec
from kuberefit.wire.documents import Library


class Arrangement:
    """How the shards are cut into tiles and packed, with the patches that were made for that cut.

    With `lend`, tiles that readers can take straight from the live tensors are not copied.
    `device` is where the publish pass runs.
    """

    def __init__(
        self, held: Held, edges: Edges, lend: bool, shared: bool, device: torch.device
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

        sealed = Library().seal_layout(layout)
        self.documents = [sealed, sealed.catalog_document]

    @property
    def id(self) -> str:
        return self.documents[0].id

    def fits(self, held: Held) -> bool:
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
    arrangement: Arrangement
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
            offer.offsets, offer.sizes, offer.digests = map(codec.encode_ints, columns)
            offer.arena = arena.id
        return offer


def _shards(held: Held) -> list[tuple[str, Box]]:
    return [(piece.name, piece.box) for piece in held.pieces]


def tensors_of(held: Held) -> list[Tensor]:
    return [piece.tensor for piece in held.pieces]
