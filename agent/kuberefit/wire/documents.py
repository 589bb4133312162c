"""Large immutable messages, named by their content and decoded once."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from weakref import WeakValueDictionary

import xxhash
from google.protobuf.message import DecodeError

from kuberefit.errors import InvalidMessage
from kuberefit.geometry.catalog import Catalog
from kuberefit.planning.edges import Edges
from kuberefit.planning.tiling import Layout
from kuberefit.v1 import documents_pb2 as pb
from kuberefit.v1.rendezvous_pb2 import AgentState
from kuberefit.wire import codec
from kuberefit.wire.protocol import require


class Document:
    def __init__(self, data: bytes, library: Library) -> None:
        self.id = xxhash.xxh3_128_hexdigest(data)
        self.data = data
        self._library = library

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
    def references(self) -> list[Document]:
        """The documents that this one names. From the first use on, it keeps them alive."""
        if self.body.HasField("layout"):
            return [self._library[self.body.layout.catalog]]
        parts = self.body.manifest.parts
        return [self._library[name] for part in parts for name in (part.layout, part.digests)]

    @cached_property
    def catalog(self) -> Catalog:
        return codec.decode_catalog(self.body.catalog)

    @cached_property
    def layout(self) -> Layout:
        require(self.body.HasField("layout"), "a document is not a layout")
        return codec.decode_layout(self.body.layout, self.references[0].catalog)

    @cached_property
    def edges(self) -> Edges:
        return codec.decode_edges(self.body.edges)

    def closure(self) -> dict[str, Document]:
        found = {self.id: self}
        for document in self.references:
            found[document.id] = document
            found.update((inner.id, inner) for inner in document.references)
        return found


class Library:
    """Finds documents by name, for as long as something else holds them."""

    def __init__(self) -> None:
        self._documents: WeakValueDictionary[str, Document] = WeakValueDictionary()

    def seal(self, body: pb.Document) -> Document:
        document = Document(body.SerializeToString(deterministic=True), self)
        return self._documents.setdefault(document.id, document)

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
        """What the rendezvous keeps for an agent in this state. The agent sends what is new."""
        names = [state.endpoint]
        for publisher in state.publishers:
            for snapshot in publisher.snapshots:
                names += snapshot.layout, snapshot.digests, snapshot.placement, snapshot.patches
        for stage in state.stages:
            names += stage.edges, stage.placement
        found: dict[str, Document] = {}
        for name in filter(None, names):
            found.update(self[name].closure())
        return found
