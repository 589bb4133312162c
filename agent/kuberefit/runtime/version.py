"""A committed version as a reader sees it: its tiles, their digests, and where they can be read."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from kuberefit.geometry.catalog import Ints
from kuberefit.planning.assembly import Assembly, assemble
from kuberefit.runtime.hub import Hub
from kuberefit.v1.fleet_pb2 import Commit
from kuberefit.v1.rendezvous_pb2 import Holding
from kuberefit.wire import codec
from kuberefit.wire.documents import Document
from kuberefit.wire.protocol import require


@dataclass(frozen=True, eq=False)
class Version:
    commit: Commit
    manifest: Document
    assembly: Assembly
    # For each of the assembly's tiles.
    digests: Ints
    sizes: Ints
    holdings: list[Holding]
    # The holdings' endpoints, placements and patches.
    documents: dict[str, Document]

    def locate(self, tiles: Ints, failed: Container[str]) -> tuple[Ints, Ints]:
        """For each tile, the number of a holding (-1 if there is none) and the address there.

        That is the trainer rank which made the tile, or else anyone with the same bytes.
        """
        usable = [(n, h) for n, h in enumerate(self.holdings) if h.agent not in failed]
        holder = np.full(len(self.digests), -1)
        address = np.zeros(len(self.digests), np.int64)
        for number, holding in usable:
            if holding.HasField("part"):
                held, addresses = self._contents(holding)
                holder[held], address[held] = number, addresses
        holder, address = holder[tiles], address[tiles]
        for number, holding in usable:
            missing = np.flatnonzero(holder < 0)
            if not len(missing):
                break
            held, addresses = self._contents(holding)
            if len(held):
                order = np.argsort(self.digests[held])
                wanted = tiles[missing]
                at = order[
                    np.searchsorted(self.digests[held], self.digests[wanted], sorter=order)
                    % len(held)
                ]
                same = self.digests[held[at]] == self.digests[wanted]
                same &= self.sizes[held[at]] == self.sizes[wanted]
                holder[missing[same]], address[missing[same]] = number, addresses[at[same]]
        return holder, address

    def patches(self, tiles: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """For each tile: the holding with its patch, its address, its size or 0, and its base."""
        holder, address, size, base = np.zeros((4, len(self.digests)), np.int64)
        for number, holding in enumerate(self.holdings):
            if holding.patches:
                held, body = self._part(holding), self.documents[holding.patches].body.patches
                holder[held] = number
                address[held] = holding.patch_base + codec.decode_ints(body.offsets, len(held))
                size[held] = codec.decode_ints(body.sizes, len(held))
                base[held] = codec.decode_ints(body.bases, len(held))
        require(((size >= 0) & (size <= self.sizes)).all(), "a patch is larger than its tile")
        return holder[tiles], address[tiles], size[tiles], base[tiles]

    def name_of(self, tile: int) -> str:
        name, box = next(self.assembly.tiles[tile : tile + 1].boxes(self.assembly.catalog))
        return f"{name}{box}"

    def _part(self, holding: Holding) -> Ints:
        starts = self.assembly.starts
        require(holding.part + 1 < len(starts), "a holder names no part of the version")
        return np.arange(starts[holding.part], starts[holding.part + 1])

    def _contents(self, holding: Holding) -> tuple[Ints, Ints]:
        placement = self.documents[holding.placement].body.placement
        tiles = (
            self._part(holding) if holding.HasField("part") else codec.decode_ints(placement.tiles)
        )
        require(codec.in_range(tiles, len(self.digests)), "a holder names no tile of the version")
        return tiles, holding.base + codec.decode_ints(placement.offsets, len(tiles))


def open_version(hub: Hub, commit: Commit, previous: Version | None) -> Version:
    """One call to the rendezvous, unless layouts or buffers have changed since `previous`."""
    response = hub.connection.open(commit)
    brought = hub.library.admit(response.documents)
    manifest = hub.library[commit.manifest]
    parts = manifest.body.manifest.parts
    layouts = hub.fetch(part.layout for part in parts)
    brought += hub.fetch(layout.body.layout.catalog for layout in layouts.values()).values()
    manifest.closure()

    if previous and previous.manifest.references[::2] == manifest.references[::2]:
        assembly, sizes = previous.assembly, previous.sizes
    else:
        assembly = assemble([layouts[part.layout].layout for part in parts])
        sizes = assembly.tiles.nbytes(assembly.catalog)
    columns = [hub.library[part.digests].body.digests.values for part in parts]
    digests = codec.decode_ints(b"".join(columns), len(sizes))
    holdings = list(response.holdings)
    documents = hub.fetch(name for h in holdings for name in (h.endpoint, h.placement, h.patches))
    return Version(commit, manifest, assembly, digests, sizes, holdings, documents)
