"""A stage's plan, kept for as long as the trainer's layout and the ranks' needs stay the same."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kuberefit.geometry.catalog import Ints
from kuberefit.geometry.table import BoxTable
from kuberefit.planning.assembly import Assembly
from kuberefit.planning.edges import Edges
from kuberefit.planning.plan import Plan, plan
from kuberefit.v1 import documents_pb2
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.wire import codec
from kuberefit.wire.documents import Document, Library


@dataclass(frozen=True, eq=False)
class Planned:
    assembly: Assembly
    needs: frozenset[bytes]
    plan: Plan
    placement: Document
    edges: Document

    @classmethod
    def of(
        cls, assembly: Assembly, needs: list[pb.Needs], old: Planned | None, library: Library
    ) -> Planned:
        wanted = frozenset(n.boxes.SerializeToString() for n in needs)
        if old and old.assembly is assembly and old.needs == wanted:
            return old
        catalog = assembly.catalog
        boxes = BoxTable.concat([codec.decode_boxes(n.boxes, catalog) for n in needs])
        chosen = plan(assembly, boxes)
        if old and old.assembly is assembly and np.array_equal(old.plan.tiles, chosen.tiles):
            chosen = old.plan
        placement = documents_pb2.Placement(
            tiles=codec.encode_ints(chosen.tiles), offsets=codec.encode_ints(chosen.packing.offsets)
        )
        edges = codec.encode_edges(Edges.of(catalog, boxes))
        return cls(
            assembly,
            wanted,
            chosen,
            library.seal(documents_pb2.Document(placement=placement)),
            library.seal(documents_pb2.Document(edges=edges)),
        )

    def share(self, needs: pb.Needs) -> tuple[pb.Staged, Ints]:
        """Where one rank's blocks and tiles lie in the buffer, and those tiles' rows."""
        packing = self.plan.packing
        boxes = codec.decode_boxes(needs.boxes, self.assembly.catalog)
        blocks = np.unique(boxes.overlaps(packing.blocks)[1])
        rows = np.unique(boxes.overlaps(self.assembly.tiles[self.plan.tiles])[1])
        share = pb.Staged(
            blocks=codec.encode_boxes(packing.blocks[blocks]),
            offsets=codec.encode_ints(packing.block_offsets[blocks]),
            tile_offsets=codec.encode_ints(packing.offsets[rows]),
            tile_sizes=codec.encode_ints(packing.sizes[rows]),
        )
        return share, rows
