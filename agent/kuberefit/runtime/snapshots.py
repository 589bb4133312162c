"""How a trainer rank's pieces get into a slot. All of it is worked out once and reused."""

from dataclasses import dataclass, field

import numpy as np
import torch

from kuberefit import accelerators
from kuberefit.buffers.memory import Buffer
from kuberefit.buffers.tensors import as_tensor, blocks_in
from kuberefit.geometry.catalog import Ints
from kuberefit.geometry.table import BoxTable
from kuberefit.planning.edges import Edges
from kuberefit.planning.packing import pack
from kuberefit.planning.tiling import Layout, cut
from kuberefit.trainers.source import Held
from kuberefit.transport.base import Region
from kuberefit.v1 import documents_pb2 as pb
from kuberefit.wire import codec
from kuberefit.wire.documents import Document, Library


class Arrangement:
    """With `lend`, tiles that readers can take straight from the live tensors are not copied."""

    def __init__(self, held: Held, edges: Edges, lend: bool) -> None:
        self._edges, self._lend, self._library = edges, lend, Library()
        self._signature = self._sign(held)
        catalog = held.catalog
        shards = BoxTable.of(catalog, ((piece.name, piece.box) for piece in held.pieces))
        self.layout = layout = cut(catalog, shards, edges)
        self._live = (
            _live_addresses(held, layout) if lend else np.zeros(len(layout.tiles), np.int64)
        )
        self._copied = np.flatnonzero(self._live == 0)
        self.packing = pack(catalog, layout.tiles[self._copied], layout.parents[self._copied])
        lent = np.unique(layout.parents[self._live != 0]).tolist()
        self.regions = tuple({_region(held.pieces[piece].tensor) for piece in lent})

        # The agent would refuse a catalog that is past a limit. Here the trainer hears of it.
        catalog_document = self._library.seal(pb.Document(catalog=codec.encode_catalog(catalog)))
        codec.decode_catalog(catalog_document.body.catalog)
        body = codec.encode_layout(layout, catalog_document.id)
        self.documents = [self._library.seal(pb.Document(layout=body)), catalog_document]

    def fits(self, held: Held, edges: Edges) -> bool:
        same_cuts = edges is self._edges or edges.cuts == self._edges.cuts
        return (
            same_cuts
            and held.catalog is self.layout.catalog
            and self._sign(held) == self._signature
        )

    def placement(self, buffer: Buffer) -> Document:
        offsets = self._live - buffer.address
        offsets[self._copied[self.packing.order]] = self.packing.offsets
        body = pb.Placement(offsets=codec.encode_ints(offsets))
        return self._library.seal(pb.Document(placement=body))

    def _sign(self, held: Held) -> list[object]:
        if self._lend:
            return [(n, box, t.data_ptr(), t.stride(), t.dtype) for n, box, t in held.pieces]
        return [piece[:2] for piece in held.pieces]


@dataclass(eq=False)
class Slot:
    number: int
    # None while it is empty or being written.
    version: int | None = None
    stamp: int = 0
    buffer: Buffer | None = None
    arrangement: Arrangement | None = None
    placement: Document | None = None
    # For each block: the tensor in the buffer, its piece, and its index within that piece.
    _blocks: list[tuple[torch.Tensor, int, tuple[slice, ...] | None]] = field(default_factory=list)

    def arrange(self, arrangement: Arrangement, held: Held, buffer: Buffer) -> None:
        packing = arrangement.packing
        memory = as_tensor(buffer, {piece.tensor.device for piece in held.pieces})
        blocks = blocks_in(memory, held.catalog, packing.blocks, packing.block_offsets)
        self._blocks = []
        for (_, box, tensor), piece in zip(blocks, packing.block_families.tolist(), strict=True):
            whole = held.pieces[piece].box
            self._blocks.append((tensor, piece, None if box == whole else box.within(whole)))
        self.buffer, self.arrangement = buffer, arrangement
        self.placement = arrangement.placement(buffer)

    def fill(self, held: Held) -> None:
        sources = [piece.tensor.detach() for piece in held.pieces]
        accelerators.copy_all(
            [
                (block, sources[piece] if index is None else sources[piece][index])
                for block, piece, index in self._blocks
            ]
        )


def _live_addresses(held: Held, layout: Layout) -> Ints:
    """Each tile's address in the trainer's tensor, or 0 if it is not there as it is sent."""
    addresses = np.zeros(len(layout.tiles), np.int64)
    tiles = zip(layout.tiles.boxes(held.catalog), layout.parents.tolist(), strict=True)
    for number, ((name, box), parent) in enumerate(tiles):
        piece = held.pieces[parent]
        tile = piece.tensor.detach()[box.within(piece.box)]
        as_sent = tile.dtype == getattr(torch, held.catalog.tensors[name].dtype)
        if (
            as_sent
            and tile.is_cpu
            and tile.is_contiguous()
            and not (tile.is_conj() or tile.is_neg())
        ):
            addresses[number] = tile.data_ptr()
    return addresses


def _region(tensor: torch.Tensor) -> Region:
    storage = tensor.untyped_storage()
    return Region(storage.data_ptr(), storage.nbytes(), owner=storage)
