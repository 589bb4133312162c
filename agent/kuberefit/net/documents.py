"""Encodes tables as messages, and names the large ones that never change by their hash.

Such a document can be taken from anybody, since its name proves its content. Decoding checks all
that later arithmetic relies on, because offsets and sizes end up as addresses.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from weakref import WeakValueDictionary

import numpy as np
import xxhash
from google.protobuf.message import DecodeError

from kuberefit.errors import InvalidMessage
from kuberefit.kernels import WHOLE
from kuberefit.kernels.tiles import MAX_TILE_BYTES, Ints
from kuberefit.net.protocol import (
    MAX_DIMS,
    MAX_MESSAGE_BYTES,
    MAX_TENSOR_BYTES,
    MAX_TENSORS,
    require,
    require_names,
)
from kuberefit.tiles.arena import Arena, Mask, Rows
from kuberefit.tiles.boxes import BoxTable
from kuberefit.tiles.catalog import FILE_NAME, ITEM_SIZES, Catalog, Sample, TensorSpec
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.layout import Edges, Layout
from kuberefit.tiles.patch_log import Step
from kuberefit.tiles.tiling import Tiling
from kuberefit.v1 import documents_pb2 as pb
from kuberefit.v1.rendezvous_pb2 import AgentState, Snapshot
from kuberefit.v1.sidecar_pb2 import Changes, RankTiles, SnapshotOffer

ID_BYTES = 16


def encode_ints(values: Ints) -> bytes:
    return np.asarray(values, "<i8").tobytes()


def decode_ints(data: bytes, count: int | None = None) -> Ints:
    whole = len(data) % 8 == 0 if count is None else len(data) == 8 * count
    require(whole, "a column has the wrong length")
    return np.frombuffer(data, "<i8")


def encode_flags(flags: Mask) -> bytes:
    return np.packbits(flags).tobytes() if flags.any() else b""


def decode_flags(data: bytes, count: int) -> Mask:
    """Read a bit for each of `count`. With no bytes, none is set."""
    require(len(data) in (0, -(-count // 8)), "a column has the wrong length")
    return np.unpackbits(np.frombuffer(data or b"\0", np.uint8), count=count).astype(bool)


def encode_catalog(catalog: Catalog) -> pb.Catalog:
    tensors = (
        pb.Catalog.Tensor(
            name=name,
            dtype=dtype,
            shape=shape,
            cast_from=catalog.cast_from.get(name),
            buffer=name in catalog.buffers,
        )
        for name, (dtype, shape) in catalog.tensors.items()
    )
    base = {
        name: pb.Sample(
            shape=shape, positions=encode_ints(np.array(at)), values=values, error=error
        )
        for name, (shape, at, values, error) in catalog.base.items()
    }
    return pb.Catalog(
        tensors=tensors,
        aliases=catalog.aliases,
        adapter=catalog.adapter,
        config=catalog.config,
        files=catalog.files,
        base=base,
        stable_scales=catalog.stable_scales,
    )


def decode_catalog(message: pb.Catalog) -> Catalog:
    count = len(message.tensors)
    named = count + len(message.aliases) + len(message.base)
    require(named <= MAX_TENSORS, f"it has over {MAX_TENSORS} tensors")
    tensors = {t.name: TensorSpec(t.dtype, tuple(t.shape)) for t in message.tensors}
    require(len(tensors) == count, "a tensor is named twice")
    require_names("", *tensors, *message.aliases, *message.base, *message.files)
    for dtype, shape in set(tensors.values()):
        require(dtype in ITEM_SIZES, f"the dtype {dtype[:40]!r} is unknown")
        require(len(shape) <= MAX_DIMS, f"a tensor has over {MAX_DIMS} dims")
        nbytes = math.prod(n or 1 for n in shape) * ITEM_SIZES[dtype]
        require(min(shape, default=0) >= 0, "a shape is negative")
        require(nbytes < MAX_TENSOR_BYTES, "a tensor has 1 TiB or more")
    require(set(message.aliases.values()) <= tensors.keys(), "an alias names no tensor")
    cast_from = {t.name: t.cast_from for t in message.tensors if t.cast_from}
    require(set(cast_from.values()) <= ITEM_SIZES.keys(), "a dtype is unknown")
    aliases = dict(sorted(message.aliases.items()))
    buffers = frozenset(t.name for t in message.tensors if t.buffer)
    # An export writes these under their names.
    require(all(map(FILE_NAME.fullmatch, message.files)), "a file's name is not a plain one")
    files = dict(sorted(message.files.items()))
    base = {name: _decode_sample(message.base[name]) for name in sorted(message.base)}
    adapter, config, stable = message.adapter, message.config, message.stable_scales
    return Catalog(tensors, aliases, cast_from, adapter, config, buffers, files, base, stable)


def _decode_sample(message: pb.Sample) -> Sample:
    positions = decode_ints(message.positions, len(message.values))
    require(len(message.shape) <= MAX_DIMS, f"a tensor has over {MAX_DIMS} dims")
    shape = tuple(message.shape)
    elements = min(math.prod(shape), MAX_TENSOR_BYTES)
    require(in_range(positions, elements), "a sample lies outside its tensor")
    return Sample(shape, tuple(positions.tolist()), tuple(message.values), message.error)


def encode_boxes(boxes: BoxTable) -> pb.Boxes:
    return pb.Boxes(
        dims=boxes.low.shape[1],
        tensors=encode_ints(boxes.tensor),
        low=encode_ints(boxes.low),
        high=encode_ints(boxes.high),
    )


def decode_boxes(message: pb.Boxes, catalog: Catalog) -> BoxTable:
    require(message.dims == catalog.dims, "its boxes have the wrong number of dims")
    tensor = decode_ints(message.tensors)
    low, high = (
        decode_ints(column, len(tensor) * catalog.dims).reshape(-1, catalog.dims)
        for column in (message.low, message.high)
    )
    require(in_range(tensor, len(catalog.tensors)), "a box names no tensor")
    inside = (low >= 0) & (low < high) & (high <= catalog.shapes[tensor])
    require(inside.all(), "a box is empty or lies outside its tensor")
    return BoxTable(tensor, low, high)


def encode_layout(layout: Layout, catalog_id: str) -> pb.Layout:
    return pb.Layout(
        catalog=catalog_id,
        shards=encode_boxes(layout.shards),
        tiles=encode_boxes(layout.tiles),
        parents=encode_ints(layout.parents),
    )


def decode_layout(message: pb.Layout, catalog: Catalog) -> Layout:
    shards, tiles = decode_boxes(message.shards, catalog), decode_boxes(message.tiles, catalog)
    parents = decode_ints(message.parents, len(tiles))
    require(in_range(parents, len(shards)), "a tile names no shard")
    require((tiles.nbytes(catalog) <= MAX_TILE_BYTES).all(), "a tile is too large")
    around = shards[parents]
    filled = np.zeros(len(shards), np.int64)
    np.add.at(filled, parents, tiles.volumes())
    require(
        (tiles.tensor == around.tensor).all()
        and (tiles.low >= around.low).all()
        and (tiles.high <= around.high).all()
        and (filled == shards.volumes()).all(),
        "its tiles do not make up its shards",
    )
    return Layout(catalog, shards, tiles, parents)


def encode_edges(edges: Edges) -> pb.Edges:
    cuts = (pb.Edges.Cuts(name=n, dim=dim, at=at) for (n, dim), at in sorted(edges.cuts.items()))
    listed = pb.Edges.List(
        cuts=cuts, wider=edges.wider, ranks_pull=edges.ranks_pull, on_gpu=edges.on_gpu
    )
    return pb.Edges(compressed=zlib.compress(listed.SerializeToString(deterministic=True)))


def decode_edges(message: pb.Edges) -> Edges:
    stream = zlib.decompressobj()
    try:
        listed = pb.Edges.List.FromString(stream.decompress(message.compressed, MAX_MESSAGE_BYTES))
    except (zlib.error, DecodeError) as error:
        raise InvalidMessage(f"Refused a message: {error}.") from None
    require(stream.eof and len(listed.cuts) <= MAX_TENSORS, "its cuts are too many or cut short")
    require(set(listed.wider.values()) <= ITEM_SIZES.keys(), "a dtype is unknown")
    cuts = {(each.name, each.dim): each.at for each in listed.cuts}
    return Edges(cuts, listed.wider, listed.ranks_pull, listed.on_gpu)


def encode_tiling(tiling: Tiling) -> RankTiles:
    message = RankTiles(boxes=encode_boxes(tiling.boxes))
    message.numbers, message.offsets = encode_ints(tiling.numbers), encode_ints(tiling.offsets)
    message.id = xxhash.xxh3_128_hexdigest(message.SerializeToString())
    return message


def decode_tiling(message: RankTiles, catalog: Catalog) -> Tiling:
    boxes = decode_boxes(message.boxes, catalog)
    columns = (decode_ints(each, len(boxes)) for each in (message.numbers, message.offsets))
    return Tiling(catalog, boxes, *columns)


def encode_step(step: Step, rows: Ints | None = None) -> Changes:
    """Encode all of a step for an agent, or only what an engine rank needs of these rows."""
    own: Rows = slice(None) if rows is None else rows
    return Changes(
        since=step.since,
        version=step.version,
        arena=step.arena.id if step.arena else "",
        offsets=encode_ints(step.offsets[own]),
        sizes=encode_ints(step.sizes[own]),
        checksums=encode_ints(step.checksums) if rows is None and step.arena else b"",
    )


def decode_step(changes: Changes, count: int, arenas: Mapping[str, Arena]) -> Step:
    offsets, sizes = (decode_ints(column, count) for column in (changes.offsets, changes.sizes))
    arena, patched = arenas.get(changes.arena), sizes > 0
    host = arena if isinstance(arena, HostArena) else None
    inside = host.contains(offsets[patched], sizes[patched]) if host else not patched.any()
    require(inside and (sizes >= WHOLE).all(), "a patch lies outside its arena")
    step = Step(changes.since, changes.version, offsets, sizes, host)
    if changes.checksums:
        step.checksums = decode_ints(changes.checksums, count)
    return step


def in_range(values: Ints, stop: int) -> bool:
    return bool(((values >= 0) & (values < stop)).all())


class Document:
    """One such message. Its id is the hash of its bytes."""

    def __init__(self, data: bytes, cache: DocumentCache) -> None:
        self.id = xxhash.xxh3_128_hexdigest(data)
        self.data = data
        self._cache = cache

    @property
    def sealed(self) -> pb.Sealed:
        return pb.Sealed(id=self.id, document=self.data)

    @cached_property
    def body(self) -> pb.Document:
        try:
            return pb.Document.FromString(self.data)
        except DecodeError as error:
            raise InvalidMessage(f"Refused a message: {error}.") from None

    @cached_property
    def catalog_document(self) -> Document:
        """The one that this layout names. From the first use on, the layout keeps it alive."""
        require(self.body.HasField("layout"), "a document is not a layout")
        return self._cache[self.body.layout.catalog]

    @cached_property
    def catalog(self) -> Catalog:
        return decode_catalog(self.body.catalog)

    @cached_property
    def layout(self) -> Layout:
        return decode_layout(self.body.layout, self.catalog_document.catalog)

    @cached_property
    def digests(self) -> Ints:
        return decode_ints(self.body.digests.digests)

    @property
    def listed_digests(self) -> list[str]:
        """The id of each trainer rank's digests, if this is a commit's list of them."""
        return self.body.digest_list.ids.hex(" ", ID_BYTES).split()

    @property
    def raw_id(self) -> bytes:
        return bytes.fromhex(self.id)


def offer_of(
    version: int,
    layout: Document,
    digests: Document,
    not_finite: Sequence[str],
    known: bool = False,
) -> SnapshotOffer:
    """Begin a snapshot's offer to an agent, which has the layout already if it is `known`."""
    snapshot = Snapshot(version=version, layout=layout.id, digests=digests.raw_id)
    snapshot.not_finite = next(iter(not_finite), "")
    documents = [digests] if known else [digests, layout, layout.catalog_document]
    return SnapshotOffer(snapshot=snapshot, documents=[each.sealed for each in documents])


class DocumentCache:
    """Finds documents by name, for as long as something else holds them."""

    def __init__(self) -> None:
        self._documents: WeakValueDictionary[str, Document] = WeakValueDictionary()

    def seal(self, body: pb.Document) -> Document:
        document = Document(body.SerializeToString(deterministic=True), self)
        return self._documents.setdefault(document.id, document)

    def seal_layout(self, layout: Layout) -> Document:
        """Seal a layout and its catalog. Raise now if a reader would refuse the catalog later."""
        catalog = self.seal(pb.Document(catalog=encode_catalog(layout.catalog)))
        decode_catalog(catalog.body.catalog)
        sealed = self.seal(pb.Document(layout=encode_layout(layout, catalog.id)))
        sealed.catalog_document = catalog
        return sealed

    def seal_digests(self, digests: Ints, no_delta: bool = False) -> Document:
        body = pb.Digests(digests=encode_ints(digests), no_delta=no_delta)
        return self.seal(pb.Document(digests=body))

    def seal_digest_list(self, raw_ids: Iterable[bytes]) -> Document:
        return self.seal(pb.Document(digest_list=pb.DigestList(ids=b"".join(raw_ids))))

    def admit(self, sealed: Iterable[pb.Sealed]) -> list[Document]:
        admitted = []
        for item in sealed:
            document = Document(item.document, self)
            require(document.id == item.id, "a document does not match its name")
            admitted.append(self._documents.setdefault(document.id, document))
        return admitted

    def get(self, name: str) -> Document | None:
        return self._documents.get(name)

    def __getitem__(self, name: str) -> Document:
        document = self.get(name)
        if document is None:
            raise InvalidMessage("Refused a message: it names a document that was not sent.")
        return document

    def named_by(self, state: AgentState) -> dict[str, Document]:
        """Return the documents that the rendezvous keeps for an agent in this state."""
        edges = *(each.edges for each in state.replicas), *(each.id for each in state.store.edges)
        found = {name: self[name] for name in edges if name}
        # With these, a new rendezvous can lead readers here even if the trainer is gone.
        held = *(replica.commit for replica in state.replicas), *state.store.stored
        manifests = (self.get(commit.manifest) for commit in held)
        return found | {manifest.id: manifest for manifest in manifests if manifest}
