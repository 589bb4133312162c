"""Large immutable messages, named by their content and decoded once."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from weakref import WeakValueDictionary

import xxhash
from google.protobuf.message import DecodeError

from kuberefit.errors import InvalidMessage
from kuberefit.geometry.catalog import Catalog
from kuberefit.planning.tiling import Layout
from kuberefit.v1 import documents_pb2 as pb
from kuberefit.v1.rendezvous_pb2 import AgentState
from kuberefit.wire import codec
from kuberefit.wire.protocol import require


class Document:
    """One such message. Its id is the hash of its bytes."""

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
    def catalog_document(self) -> Document:
        """The one that this layout names. From the first use on, the layout keeps it alive."""
        require(self.body.HasField("layout"), "a document is not a layout")
        return self._library[self.body.layout.catalog]

    @cached_property
    def catalog(self) -> Catalog:
        return codec.decode_catalog(self.body.catalog)

    @cached_property
    def layout(self) -> Layout:
        return codec.decode_layout(self.body.layout, self.catalog_document.catalog)


class Library:
    """Finds documents by name, for as long as something else holds them."""

    def __init__(self) -> None:
        self._documents: WeakValueDictionary[str, Document] = WeakValueDictionary()

    def seal(self, body: pb.Document) -> Document:
        document = Document(body.SerializeToString(deterministic=True), self)
        return self._documents.setdefault(document.id, document)

    def seal_layout(self, layout: Layout) -> Document:
        """Raises if the catalog is past a limit, where a reader would refuse it only later."""
        catalog = self.seal(pb.Document(catalog=codec.encode_catalog(layout.catalog)))
        codec.decode_catalog(catalog.body.catalog)
        sealed = self.seal(pb.Document(layout=codec.encode_layout(layout, catalog.id)))
        sealed.catalog_document = catalog
        return sealed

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
        found = {replica.edges: self[replica.edges] for replica in state.replicas if replica.edges}
        # With these, a new rendezvous can lead readers here even if the trainer is gone.
        held = *(replica.commit for replica in state.replicas), *state.store.stored
        manifests = (self.get(commit.manifest) for commit in held)
        return found | {manifest.id: manifest for manifest in manifests if manifest}
