from kuberefit.v1 import documents_pb2 as _documents_pb2
from kuberefit.v1 import fleet_pb2 as _fleet_pb2
from kuberefit.v1 import transport_pb2 as _transport_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PeerRequest(_message.Message):
    __slots__ = ("documents", "query", "wait_seconds")
    DOCUMENTS_FIELD_NUMBER: _ClassVar[int]
    QUERY_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    documents: _containers.RepeatedScalarFieldContainer[str]
    query: TileQuery
    wait_seconds: float
    def __init__(self, documents: _Optional[_Iterable[str]] = ..., query: _Optional[_Union[TileQuery, _Mapping]] = ..., wait_seconds: _Optional[float] = ...) -> None: ...

class PeerResponse(_message.Message):
    __slots__ = ("documents", "offer", "refusal")
    DOCUMENTS_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    documents: _containers.RepeatedCompositeFieldContainer[_documents_pb2.Sealed]
    offer: TileOffer
    refusal: _fleet_pb2.Failure
    def __init__(self, documents: _Optional[_Iterable[_Union[_documents_pb2.Sealed, _Mapping]]] = ..., offer: _Optional[_Union[TileOffer, _Mapping]] = ..., refusal: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ...) -> None: ...

class TileQuery(_message.Message):
    __slots__ = ("tile_set", "version", "tiles", "digests", "versions", "generation")
    TILE_SET_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TILES_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    tile_set: str
    version: int
    tiles: bytes
    digests: bytes
    versions: bytes
    generation: int
    def __init__(self, tile_set: _Optional[str] = ..., version: _Optional[int] = ..., tiles: _Optional[bytes] = ..., digests: _Optional[bytes] = ..., versions: _Optional[bytes] = ..., generation: _Optional[int] = ...) -> None: ...

class TileOffer(_message.Message):
    __slots__ = ("absent", "addresses", "patch_counts", "patch_addresses", "patch_sizes", "patch_checksums", "endpoint")
    ABSENT_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    PATCH_COUNTS_FIELD_NUMBER: _ClassVar[int]
    PATCH_ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    PATCH_SIZES_FIELD_NUMBER: _ClassVar[int]
    PATCH_CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    ENDPOINT_FIELD_NUMBER: _ClassVar[int]
    absent: bytes
    addresses: bytes
    patch_counts: bytes
    patch_addresses: bytes
    patch_sizes: bytes
    patch_checksums: bytes
    endpoint: _transport_pb2.Endpoint
    def __init__(self, absent: _Optional[bytes] = ..., addresses: _Optional[bytes] = ..., patch_counts: _Optional[bytes] = ..., patch_addresses: _Optional[bytes] = ..., patch_sizes: _Optional[bytes] = ..., patch_checksums: _Optional[bytes] = ..., endpoint: _Optional[_Union[_transport_pb2.Endpoint, _Mapping]] = ...) -> None: ...
