"""A checkpoint as a snapshot whose tiles stay in their files."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from kuberefit import kernels
from kuberefit.checkpoints.checkpoint import Checkpoint
from kuberefit.geometry.catalog import Catalog
from kuberefit.geometry.table import BoxTable
from kuberefit.memory.arena import Places
from kuberefit.memory.files import MappedFiles
from kuberefit.planning.edges import Edges
from kuberefit.planning.tiling import cut
from kuberefit.transfer.mover import THREADS
from kuberefit.v1.rendezvous_pb2 import Snapshot
from kuberefit.v1.sidecar_pb2 import SnapshotOffer
from kuberefit.wire import codec
from kuberefit.wire.documents import Library
from kuberefit.wire.words import some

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
    document, tiles = Library().seal_layout(layout), layout.tiles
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
    offer.offsets, offer.sizes, offer.digests = map(codec.encode_ints, (*places[:2], digests))
    return offer, files
