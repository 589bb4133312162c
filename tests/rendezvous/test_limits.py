"""What arrives over a socket is checked before anything is computed from it."""

import zlib

import numpy as np
import pytest

from kuberefit import InvalidMessage, Rendezvous
from kuberefit.net import documents, protocol
from kuberefit.net.address import Address
from kuberefit.net.credentials import Access
from kuberefit.net.documents import DocumentCache
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.rendezvous.directory.directory import Directory
from kuberefit.tiles.layout import Edges
from kuberefit.v1 import documents_pb2 as pb
from kuberefit.v1.rendezvous_pb2 import AgentState, Hello, JoinRequest
from kuberefit.v1.transport_pb2 import Contact


def catalog(*tensors, **aliases):
    listed = [{"name": name, "dtype": dtype, "shape": shape} for name, dtype, shape in tensors]
    return documents.decode_catalog(pb.Catalog(tensors=listed, aliases=aliases))


def boxes(*rows):
    columns = (documents.encode_ints(np.array(column)) for column in zip(*rows, strict=True))
    return pb.Boxes(dims=1, **dict(zip(("tensors", "low", "high"), columns, strict=True)))


@pytest.mark.parametrize(
    ("tensors", "aliases", "cause"),
    [
        ([("w", "object", [1])], {}, "dtype 'object' is unknown"),
        ([("w", "int8", [-1])], {}, "negative"),
        ([("w", "int8", [1] * 9)], {}, "over 8 dims"),
        ([("w", "int8", [1 << 62, 1 << 62, 0])], {}, "1 TiB"),
        ([("w" * 1025, "int8", [1])], {}, "over 1024 characters"),
        ([("w", "int8", [1])] * 2, {}, "named twice"),
        ([("w", "int8", [1])], {"a": "b"}, "alias names no tensor"),
    ],
)
def test_a_bad_catalog_is_refused(tensors, aliases, cause):
    with pytest.raises(InvalidMessage, match=cause):
        catalog(*tensors, **aliases)


@pytest.mark.parametrize(
    ("tiles", "parents", "cause"),
    [
        ([(1, 0, 8)], [0], "names no tensor"),
        ([(0, -1, 8)], [0], "outside its tensor"),
        ([(0, 0, 1 << 40)], [0], "outside its tensor"),
        ([(0, 0, 8)], [1], "names no shard"),
        ([(0, 0, 8)], [0, 0], "wrong length"),
        ([(0, 0, 4)], [0], "do not make up"),
        ([(0, 4, 12)], [0], "do not make up"),
        ([(0, 0, 1 << 30)], [0], "too large"),
    ],
)
def test_a_bad_layout_is_refused(tiles, parents, cause):
    layout = pb.Layout(
        shards=boxes((0, 0, 8)),
        tiles=boxes(*tiles),
        parents=documents.encode_ints(np.array(parents)),
    )
    with pytest.raises(InvalidMessage, match=cause):
        documents.decode_layout(layout, catalog(("w", "int8", [1 << 30])))


@pytest.mark.parametrize(
    ("publishers", "cause"),
    [
        ([{"rank": 2, "world_size": 2}], "rank 2 of 2"),
        ([{"world_size": protocol.MAX_WORLD_SIZE + 1}], "limit is 65536"),
        ([{"world_size": 1, "instance": str(n)} for n in range(1025)], "over 1024 ranks"),
        ([{"world_size": 1, "snapshots": [{}] * (protocol.MAX_RETAIN + 1)}], "too many snapshots"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(publishers, cause):
    directory = Directory(lambda: 0, lambda: 0)
    session = directory.join(Hello(agent="a"), lambda: None, Access.STEER)
    with pytest.raises(InvalidMessage, match=cause):
        directory.hear(session, JoinRequest(state=AgentState(publishers=publishers)))
    assert not directory.sets[protocol.DEFAULT_SET].runs.members


def test_a_document_must_match_its_name():
    with pytest.raises(InvalidMessage, match="does not match its name"):
        DocumentCache().admit([pb.Sealed(id="0" * 32, document=b"")])


def test_a_catalog_with_too_many_tensors_is_refused():
    one = pb.Catalog(tensors=[{}]).SerializeToString()
    with pytest.raises(InvalidMessage, match="over 2097152 tensors"):
        documents.decode_catalog(pb.Catalog.FromString(one * (protocol.MAX_TENSORS + 1)))


def test_a_message_that_is_too_large_is_refused():
    with Rendezvous() as rendezvous, RendezvousClient(Address.parse(rendezvous.address)) as client:
        with pytest.raises(InvalidMessage, match=str(256 << 20)):
            client.fetch(["x" * protocol.MAX_MESSAGE_BYTES])
        assert client.fetch(["x"]) == []


def test_edges_take_a_few_bytes_for_each_tensor():
    names = (f"model.layers.{n // 256}.mlp.experts.{n % 256}.weight" for n in range(10_000))
    edges = Edges({(name, 1): range(256, 2048, 256) for name in names})
    message = documents.encode_edges(edges)
    assert documents.decode_edges(message).cuts == edges.cuts
    assert message.ByteSize() < 5 * len(edges.cuts)


@pytest.mark.parametrize("compressed", [b"text", zlib.compress(b"\xff"), zlib.compress(b"")[:-1]])
def test_damaged_edges_are_refused(compressed):
    with pytest.raises(InvalidMessage):
        documents.decode_edges(pb.Edges(compressed=compressed))


def test_edges_are_not_unpacked_past_the_limit_of_a_message(monkeypatch):
    message = documents.encode_edges(Edges({(f"{n:08}", 0): [1] for n in range(1000)}))
    monkeypatch.setattr(documents, "MAX_MESSAGE_BYTES", 10_000)
    with pytest.raises(InvalidMessage):
        documents.decode_edges(message)


def test_an_agent_cannot_join_with_the_contact_of_another():
    hello = Hello(agent="reader", contact=Contact(agent="trainer"))
    with pytest.raises(InvalidMessage, match="another agent's"):
        Directory(lambda: 0, lambda: 0).join(hello, lambda: None, Access.READ)
