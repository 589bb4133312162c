"""The tiles that one engine rank installs."""

from __future__ import annotations

from typing import NamedTuple

from kuberefit.geometry.catalog import Catalog, Ints
from kuberefit.geometry.table import BoxTable
from kuberefit.memory.arena import Places
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.wire import codec


class OwnTiles(NamedTuple):
    """A RankTiles, decoded. sidecar.proto describes the columns."""

    catalog: Catalog
    store: str
    boxes: BoxTable
    store_rows: Ints
    numbers: Ints
    places: Places
    blocks: BoxTable
    block_offsets: Ints

    @classmethod
    def decode(cls, message: pb.RankTiles, catalog: Catalog) -> OwnTiles:
        boxes, blocks = (codec.decode_boxes(b, catalog) for b in (message.tiles, message.blocks))
        columns = message.rows, message.numbers, message.offsets
        rows, numbers, offsets = (codec.decode_ints(each, len(boxes)) for each in columns)
        places = Places(offsets, boxes.nbytes(catalog), catalog.item_sizes[boxes.tensor])
        block_offsets = codec.decode_ints(message.block_offsets, len(blocks))
        return cls(catalog, message.store, boxes, rows, numbers, places, blocks, block_offsets)
