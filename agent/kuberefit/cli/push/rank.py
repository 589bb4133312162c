"""A checkpoint's files in the place of a trainer rank, with one snapshot that never changes."""

import logging
import secrets
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from kuberefit import kernels
from kuberefit.agent.attachment import Attachment
from kuberefit.agent.pipe import Arenas
from kuberefit.net.documents import DocumentCache, decode_edges, encode_ints
from kuberefit.net.mover import THREADS
from kuberefit.net.protocol import own_store, some
from kuberefit.net.snapshots import ServedSnapshots
from kuberefit.store.checkpoints import Checkpoint
from kuberefit.tiles.arena import Arena, Places
from kuberefit.tiles.boxes import BoxTable
from kuberefit.tiles.catalog import Catalog
from kuberefit.tiles.host import MappedFiles
from kuberefit.tiles.layout import Edges, cut
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.rendezvous_pb2 import PublisherState, Snapshot
from kuberefit.v1.sidecar_pb2 import SnapshotOffer

log = logging.getLogger(__name__)

# Progress is told after this many tiles.
BATCH_TILES = 128


def catalog_of(checkpoint: Checkpoint, order: Sequence[str]) -> Catalog:
    """Those of the tensors that `order` names come in that order, and then the others."""
    names = dict.fromkeys([*filter(checkpoint.tensors.__contains__, order), *checkpoint.tensors])
    tensors = {name: checkpoint.tensors[name].spec for name in names}
    return Catalog(tensors, adapter=checkpoint.adapter, config=checkpoint.config)


def offer_files(
    checkpoint: Checkpoint,
    catalog: Catalog,
    edges: Edges,
    version: int,
    on_progress: Callable[[int], None],
) -> tuple[SnapshotOffer, MappedFiles]:
    """It reads every byte once, for the digests. `on_progress` is told how many that has been."""
    # A tile must be contiguous in its file, so only readers' cuts between rows can be made.
    between_rows = Edges({(name, dim): at for (name, dim), at in edges.cuts.items() if dim == 0})
    layout = cut(catalog, BoxTable.whole(catalog), between_rows)
    document, tiles = DocumentCache().seal_layout(layout), layout.tiles
    stored = [checkpoint.tensors[name] for name in catalog.names]
    files = MappedFiles({each.path for each in stored})
    starts = np.array([files.starts[each.path] + each.offset for each in stored], np.int64)
    shapes, items = catalog.shapes[tiles.tensor], catalog.item_sizes[tiles.tensor]
    strides = shapes[:, ::-1].cumprod(axis=1)[:, ::-1] // shapes
    offsets = starts[tiles.tensor] + (tiles.low * strides).sum(axis=1) * items
    places = Places(offsets, tiles.nbytes(catalog), items)
    formats = np.array([kernels.float_format(each.spec.dtype) for each in stored])[tiles.tensor]

    digests, flagged, ends = 0 * offsets, np.zeros(len(tiles), bool), places.sizes.cumsum()
    for first in range(0, len(tiles), BATCH_TILES):
        rows = slice(first, first + BATCH_TILES)
        digests[rows], flagged[rows] = files.inspect(places.take(rows), formats[rows], THREADS)
        on_progress(int(ends[rows][-1]))
    not_finite = [catalog.names[number] for number in np.unique(tiles.tensor[flagged])]
    if not_finite:
        log.warning("The checkpoint has NaN or Inf in %s.", some(not_finite))

    snapshot = Snapshot(version=version, layout=document.id, not_finite=min(not_finite, default=""))
    offer = SnapshotOffer(snapshot=snapshot, arena=files.id)
    offer.documents.extend([document.sealed, document.catalog_document.sealed])
    offer.offsets, offer.sizes, offer.digests = map(encode_ints, (*places[:2], digests))
    return offer, files


# How long it waits for the readers' edges. Without them, readers only pull some spare bytes.
EDGES_SECONDS = 5.0


class PushRank:
    """The connection's thread tells it what the agent says, under the connection's lock."""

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

    def publish(self, offer: pb.SnapshotOffer, arenas: Mapping[str, Arena]) -> None:
        """This process serves the tiles. Its agent is told only that they exist."""
        mover = self._attachment.mover()
        self._served = ServedSnapshots(mover, own_store(self.instance), rank=0)
        self._served.serve(offer, arenas, self.view.transport or "auto")
        with self._connection.lock:
            self._offer = pb.SnapshotOffer(
                snapshot=offer.snapshot, documents=offer.documents, mover=mover.contact
            )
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
