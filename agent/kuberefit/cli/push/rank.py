"""A checkpoint's files in the place of a trainer rank, with one snapshot that never changes."""

import logging
import secrets
from collections.abc import Callable, Sequence

import numpy as np

from kuberefit import kernels
from kuberefit.agent.attachment import Attachment
from kuberefit.agent.pipe import Arenas
from kuberefit.net.documents import DocumentCache, decode_edges, offer_of
from kuberefit.net.mover import THREADS
from kuberefit.net.protocol import own_tiles, some
from kuberefit.store.checkpoints import Checkpoint
from kuberefit.tiles.boxes import BoxTable
from kuberefit.tiles.catalog import Catalog
from kuberefit.tiles.host import MappedFiles
from kuberefit.tiles.layout import Edges, cut, tile_numbers
from kuberefit.tiles.tileset import TileSet
from kuberefit.tiles.tiling import Tiling
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.rendezvous_pb2 import PublisherState
from kuberefit.v1.sidecar_pb2 import SnapshotOffer

log = logging.getLogger(__name__)

# Progress is told after this many tiles.
BATCH_TILES = 128


def catalog_of(checkpoint: Checkpoint, order: Sequence[str]) -> Catalog:
    """List first the tensors that `order` names, in that order, and then the others."""
    names = dict.fromkeys([*filter(checkpoint.tensors.__contains__, order), *checkpoint.tensors])
    tensors = {name: checkpoint.tensors[name].spec for name in names}
    return Catalog(tensors, adapter=checkpoint.adapter, config=checkpoint.config)


def offer_files(
    checkpoint: Checkpoint,
    catalog: Catalog,
    edges: Edges,
    version: int,
    on_progress: Callable[[int], None],
) -> tuple[SnapshotOffer, TileSet]:
    """Read every byte once, for the digests. `on_progress` is told how many that has been."""
    # A tile must be contiguous in its file, so only readers' cuts between rows can be made.
    between_rows = Edges({(name, dim): at for (name, dim), at in edges.cuts.items() if dim == 0})
    layout = cut(catalog, BoxTable.whole(catalog), between_rows)
    cache, tiles = DocumentCache(), layout.tiles
    stored = [checkpoint.tensors[name] for name in catalog.names]
    files = MappedFiles({each.path for each in stored})
    starts = np.array([files.starts[each.path] + each.offset for each in stored], np.int64)
    shapes, items = catalog.shapes[tiles.tensor], catalog.item_sizes[tiles.tensor]
    strides = shapes[:, ::-1].cumprod(axis=1)[:, ::-1] // shapes
    offsets = starts[tiles.tensor] + (tiles.low * strides).sum(axis=1) * items
    tiling = Tiling(catalog, tiles, tile_numbers(0, np.arange(len(tiles))), offsets)
    places = tiling.places
    formats = np.array([kernels.float_format(each.spec.dtype) for each in stored])[tiles.tensor]

    digests, flagged, ends = 0 * offsets, np.zeros(len(tiles), bool), places.sizes.cumsum()
    for first in range(0, len(tiles), BATCH_TILES):
        rows = slice(first, first + BATCH_TILES)
        digests[rows], flagged[rows] = files.inspect(places.take(rows), formats[rows], THREADS)
        on_progress(int(ends[rows][-1]))
    not_finite = [catalog.names[number] for number in np.unique(tiles.tensor[flagged])]
    if not_finite:
        log.warning("The checkpoint has NaN or Inf in %s.", some(not_finite))

    offer = offer_of(
        version, cache.seal_layout(layout), cache.seal_digests(digests), sorted(not_finite)
    )
    return offer, TileSet.holding(tiling, files, digests, version)


# How long it waits for the readers' edges. Without them, readers only pull some spare bytes.
EDGES_SECONDS = 5.0


class PushRank:
    """Talks to the agent as a trainer of one rank. The connection's lock guards its state."""

    def __init__(self, attachment: Attachment, weight_set: str, adapter: bool) -> None:
        self._attachment, self._connection = attachment, attachment.connection
        self.instance = secrets.token_hex(8)
        self._identity = PublisherState(instance=self.instance, world_size=1)
        self._identity.weight_set, self._identity.adapter = weight_set, adapter
        self.view = pb.TrainerRankView()
        self._edges: Edges | None = None
        self._offer: pb.SnapshotOffer | None = None
        attachment.open(self._greet, self._hear)
        attachment.await_registration(
            lambda: self.view.HasField("publisher"), lambda: self.view.offline
        )

    def edges(self) -> Edges:
        with self._connection.lock:
            if self.view.publisher.edges:
                self._connection.lock.wait_for(lambda: self._edges, EDGES_SECONDS)
            return self._edges or Edges()

    def publish(self, offer: pb.SnapshotOffer, tiles: TileSet) -> None:
        """Serve the tiles from this process, and tell the agent only that they exist."""
        mover = self._attachment.mover()
        mover.expose(own_tiles(self.instance), [tiles])
        mover.serve(self.view.transport or "auto")
        offer.mover.CopyFrom(mover.contact)
        with self._connection.lock:
            self._offer = offer
            self._connection.send(pb.ToAgent(offer=self._offer))

    def _greet(self, attach: pb.Attach) -> None:
        attach.publisher.CopyFrom(self._identity)
        self._connection.send(pb.ToAgent(attach=attach))
        if self._offer:
            self._connection.send(pb.ToAgent(offer=self._offer))

    def _hear(self, message: pb.ToRank, arenas: Arenas) -> None:
        with self._connection.lock:
            if message.HasField("edges"):
                self._edges = Edges.union(map(decode_edges, message.edges.edges))
            elif message.HasField("trainer"):
                self.view = message.trainer
                self._identity.run_id = self._identity.run_id or self.view.publisher.run_id
            self._connection.lock.notify_all()
