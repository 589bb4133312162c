from kuberefit.v1 import documents_pb2 as _documents_pb2
from kuberefit.v1 import fleet_pb2 as _fleet_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StoredTiling(_message.Message):
    __slots__ = ("documents", "tiles")
    DOCUMENTS_FIELD_NUMBER: _ClassVar[int]
    TILES_FIELD_NUMBER: _ClassVar[int]
    documents: _containers.RepeatedCompositeFieldContainer[_documents_pb2.Sealed]
    tiles: bytes
    def __init__(self, documents: _Optional[_Iterable[_Union[_documents_pb2.Sealed, _Mapping]]] = ..., tiles: _Optional[bytes] = ...) -> None: ...

class StoredRecord(_message.Message):
    __slots__ = ("commit", "whole", "digests", "changes", "documents")
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    DOCUMENTS_FIELD_NUMBER: _ClassVar[int]
    commit: _fleet_pb2.Commit
    whole: int
    digests: bytes
    changes: StoredChanges
    documents: _containers.RepeatedCompositeFieldContainer[_documents_pb2.Sealed]
    def __init__(self, commit: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., whole: _Optional[int] = ..., digests: _Optional[bytes] = ..., changes: _Optional[_Union[StoredChanges, _Mapping]] = ..., documents: _Optional[_Iterable[_Union[_documents_pb2.Sealed, _Mapping]]] = ...) -> None: ...

class StoredChanges(_message.Message):
    __slots__ = ("sizes", "checksum")
    SIZES_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    sizes: bytes
    checksum: bytes
    def __init__(self, sizes: _Optional[bytes] = ..., checksum: _Optional[bytes] = ...) -> None: ...
