"""The tiles that one engine rank installs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kuberefit.geometry.catalog import Catalog, Ints
from kuberefit.geometry.table import BoxTable
from kuberefit.memory.arena import Places
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.wire import codec


class OwnTiles(NamedTuple):
    """A RankTiles, decoded. sidecar.proto describes the columns."""

    catalog: Catalog
    boxes: BoxTable
    store_rows: Ints
    numbers: Ints
    places: Places
    blocks: BoxTable
    block_offsets: Ints
    # The rows in the order of their tensors, and where in that each tensor's begin.
    by_tensor: Ints
    firsts: Ints

    @classmethod
    def decode(cls, message: pb.RankTiles, catalog: Catalog) -> OwnTiles:
        boxes, blocks = (codec.decode_boxes(b, catalog) for b in (message.tiles, message.blocks))
        columns = message.rows, message.numbers, message.offsets
        rows, numbers, offsets = (codec.decode_ints(each, len(boxes)) for each in columns)
        places = Places(offsets, boxes.nbytes(catalog), catalog.item_sizes[boxes.tensor])
        block_offsets = codec.decode_ints(message.block_offsets, len(blocks))
        order = np.argsort(boxes.tensor, kind="stable")
        firsts = boxes.tensor[order].searchsorted(np.arange(len(catalog.tensors) + 1))
        return cls(
            catalog,
            boxes,
            rows,
            numbers,
            places,
            blocks,
            block_offsets,
            order,
            firsts,
        )

    def name_of(self, tile: int) -> str:
        row = int((self.numbers == tile).argmax())
        name, box = next(self.boxes[row : row + 1].boxes(self.catalog))
        return f"{name}{box}"

    def rows_of(self, name: str) -> Ints:
        number = self.catalog.index[name]
        return self.by_tensor[self.firsts[number] : self.firsts[number + 1]]
