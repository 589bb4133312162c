"""Reads the records of format 1, whose files stay where they are until nothing builds on them.

There, a chain's records have consecutive numbers, one file has the whole copy of all stretches, and
changes are patches of new values. Release 0.2.0 folded old changes into that copy in place. A fold
that was cut off leaves a mixture, from which the changes still lead to every kept revision.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from kuberefit.kernels import WHOLE
from kuberefit.kernels.tiles import Ints
from kuberefit.net.documents import DocumentCache, decode_ints
from kuberefit.store.objects import Objects
from kuberefit.store.record import Cut, FileKind, Numbered, Record, Span
from kuberefit.tiles.arena import PatchPlaces, Places
from kuberefit.tiles.host import HostArena
from kuberefit.v1.store_pb2 import StoredRecord


class OldRecord(Record):
    """Presents a record of format 1 as one of today's. `name` may be that of a dropped one."""

    reversible = False

    def __init__(
        self, name: str, number: int, message: StoredRecord, cut: Cut, cache: DocumentCache
    ) -> None:
        if not message.documents:
            documents = cut.seal_digests(decode_ints(message.digests, len(cut.tiling)), cache)
            message.commit.digests = documents[0].id
            message.documents.extend(document.sealed for document in documents)
        super().__init__(name.rpartition("/")[0], number, message, cut)
        self.name = name
        if message.HasField("changes"):
            self.parent, self.covered = number - 1, np.ones(len(cut.stretches), bool)
            self.changes_bytes = int(self._offsets[1, -1])

    def cost_of(self, stretch: int) -> int:
        rows = self.cut.rows[stretch]
        return int((self._offsets[:, rows.stop] - self._offsets[:, rows.start]).sum())

    def whole(self, stretch: int) -> Span:
        if self.parent:
            return super().whole(stretch)
        name = Numbered(self.message.whole, FileKind.WHOLE).name_in(self.folder)
        return Span(name, int(self.cut.sizes[:stretch].sum()), max(int(self.cut.sizes.sum()), 1))

    def apply(self, objects: Objects, stretch: int, arena: HostArena, places: Places) -> None:
        """Write a stretch's changes into its tiles, which lie at `places`."""
        rows, (patches, tiles) = self.cut.rows[stretch], self._offsets
        sizes, first = self._patch_sizes[rows], int(patches[rows.start])
        found = HostArena(int(patches[rows.stop]) - first)
        objects.read_into(self.changes_name, first, found.array().data)
        for row in np.flatnonzero(sizes == WHOLE):
            memory = arena.array()[places.offsets[row] :][: places.sizes[row]]
            objects.read_into(self.changes_name, int(tiles[rows][row]), memory.data)
        arena.patch(places, PatchPlaces(found, patches[rows] - first, np.maximum(sizes, 0)))

    @cached_property
    def _patch_sizes(self) -> Ints:
        """0 where a tile did not change, and WHOLE where it has no patch."""
        return decode_ints(self.message.changes.sizes, len(self.cut.tiling))

    @cached_property
    def _offsets(self) -> Ints:
        """Where each tile's patch begins and the last ends, and then likewise the whole tiles."""
        sizes = self._patch_sizes
        lengths = np.zeros((2, len(sizes) + 1), np.int64)
        lengths[:, 1:] = np.maximum(sizes, 0), np.where(sizes == WHOLE, self.cut.tiling.sizes, 0)
        return np.cumsum(lengths).reshape(2, -1)
