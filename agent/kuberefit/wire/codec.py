"""Geometry to and from its messages. Decoding checks all that later arithmetic relies on."""

import math
import zlib

import numpy as np
from google.protobuf.message import DecodeError

from kuberefit.errors import InvalidMessage
from kuberefit.geometry.catalog import ITEM_SIZES, Catalog, Ints, TensorSpec
from kuberefit.geometry.table import BoxTable
from kuberefit.kernels.tiles import MAX_TILE_BYTES
from kuberefit.planning.edges import Edges
from kuberefit.planning.tiling import Layout
from kuberefit.v1 import documents_pb2 as pb
from kuberefit.wire.protocol import (
    MAX_DIMS,
    MAX_MESSAGE_BYTES,
    MAX_TENSOR_BYTES,
    MAX_TENSORS,
    require,
    require_names,
)

# Leaves room for a later release to choose larger tiles.


def encode_ints(values: Ints) -> bytes:
    return np.asarray(values, "<i8").tobytes()


def decode_ints(data: bytes, count: int | None = None) -> Ints:
    whole = len(data) % 8 == 0 if count is None else len(data) == 8 * count
    require(whole, "a column has the wrong length")
    return np.frombuffer(data, "<i8")


def encode_catalog(catalog: Catalog) -> pb.Catalog:
    tensors = (
        pb.Catalog.Tensor(
            name=name, dtype=dtype, shape=shape, cast_from=catalog.cast_from.get(name)
        )
        for name, (dtype, shape) in catalog.tensors.items()
    )
    return pb.Catalog(
        tensors=tensors, aliases=catalog.aliases, adapter=catalog.adapter, config=catalog.config
    )


def decode_catalog(message: pb.Catalog) -> Catalog:
    count = len(message.tensors)
    require(count + len(message.aliases) <= MAX_TENSORS, f"it has over {MAX_TENSORS} tensors")
    tensors = {t.name: TensorSpec(t.dtype, tuple(t.shape)) for t in message.tensors}
    require(len(tensors) == count, "a tensor is named twice")
    require_names("", *tensors, *message.aliases)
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
    return Catalog(tensors, aliases, cast_from, message.adapter, message.config)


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
    return pb.Edges(compressed=zlib.compress(pb.Edges.List(cuts=cuts).SerializeToString()))


def decode_edges(message: pb.Edges) -> Edges:
    stream = zlib.decompressobj()
    try:
        listed = pb.Edges.List.FromString(stream.decompress(message.compressed, MAX_MESSAGE_BYTES))
    except (zlib.error, DecodeError) as error:
        raise InvalidMessage(f"Refused a message: {error}.") from None
    require(stream.eof and len(listed.cuts) <= MAX_TENSORS, "its cuts are too many or cut short")
    return Edges({(cuts.name, cuts.dim): cuts.at for cuts in listed.cuts})


def in_range(values: Ints, stop: int) -> bool:
    return bool(((values >= 0) & (values < stop)).all())
