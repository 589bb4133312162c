from kuberefit.v1 import documents_pb2 as _documents_pb2
from kuberefit.v1 import fleet_pb2 as _fleet_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StoredHead(_message.Message):
    __slots__ = ("epoch", "writer", "serial", "sets", "removed")
    class SetsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: KeptRevisions
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[KeptRevisions, _Mapping]] = ...) -> None: ...
    class RemovedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    WRITER_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    SETS_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    writer: str
    serial: int
    sets: _containers.MessageMap[str, KeptRevisions]
    removed: _containers.ScalarMap[str, int]
    def __init__(self, epoch: _Optional[int] = ..., writer: _Optional[str] = ..., serial: _Optional[int] = ..., sets: _Optional[_Mapping[str, KeptRevisions]] = ..., removed: _Optional[_Mapping[str, int]] = ...) -> None: ...

class KeptRevisions(_message.Message):
    __slots__ = ("numbers", "revisions")
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    REVISIONS_FIELD_NUMBER: _ClassVar[int]
    numbers: _containers.RepeatedScalarFieldContainer[int]
    revisions: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, numbers: _Optional[_Iterable[int]] = ..., revisions: _Optional[_Iterable[int]] = ...) -> None: ...

class StoredTiling(_message.Message):
    __slots__ = ("documents", "tiles")
    DOCUMENTS_FIELD_NUMBER: _ClassVar[int]
    TILES_FIELD_NUMBER: _ClassVar[int]
    documents: _containers.RepeatedCompositeFieldContainer[_documents_pb2.Sealed]
    tiles: bytes
    def __init__(self, documents: _Optional[_Iterable[_Union[_documents_pb2.Sealed, _Mapping]]] = ..., tiles: _Optional[bytes] = ...) -> None: ...

class StoredRecord(_message.Message):
    __slots__ = ("commit", "documents", "parent", "covered", "frames", "wear", "whole", "digests", "changes")
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    DOCUMENTS_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    COVERED_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    WEAR_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    commit: _fleet_pb2.Commit
    documents: _containers.RepeatedCompositeFieldContainer[_documents_pb2.Sealed]
    parent: int
    covered: bytes
    frames: bytes
    wear: float
    whole: int
    digests: bytes
    changes: StoredChanges
    def __init__(self, commit: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., documents: _Optional[_Iterable[_Union[_documents_pb2.Sealed, _Mapping]]] = ..., parent: _Optional[int] = ..., covered: _Optional[bytes] = ..., frames: _Optional[bytes] = ..., wear: _Optional[float] = ..., whole: _Optional[int] = ..., digests: _Optional[bytes] = ..., changes: _Optional[_Union[StoredChanges, _Mapping]] = ...) -> None: ...

class StoredChanges(_message.Message):
    __slots__ = ("sizes", "checksum")
    SIZES_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    sizes: bytes
    checksum: bytes
    def __init__(self, sizes: _Optional[bytes] = ..., checksum: _Optional[bytes] = ...) -> None: ...

class ReaderReport(_message.Message):
    __slots__ = ("serial", "reading", "job", "replicas", "sets", "pinned", "damaged", "edges")
    class PinnedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class EdgesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _documents_pb2.Edges
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_documents_pb2.Edges, _Mapping]] = ...) -> None: ...
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    READING_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    SETS_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    DAMAGED_FIELD_NUMBER: _ClassVar[int]
    EDGES_FIELD_NUMBER: _ClassVar[int]
    serial: int
    reading: bool
    job: str
    replicas: _containers.RepeatedCompositeFieldContainer[_fleet_pb2.Replica]
    sets: _containers.RepeatedScalarFieldContainer[str]
    pinned: _containers.ScalarMap[str, int]
    damaged: _containers.RepeatedScalarFieldContainer[str]
    edges: _containers.MessageMap[str, _documents_pb2.Edges]
    def __init__(self, serial: _Optional[int] = ..., reading: bool = ..., job: _Optional[str] = ..., replicas: _Optional[_Iterable[_Union[_fleet_pb2.Replica, _Mapping]]] = ..., sets: _Optional[_Iterable[str]] = ..., pinned: _Optional[_Mapping[str, int]] = ..., damaged: _Optional[_Iterable[str]] = ..., edges: _Optional[_Mapping[str, _documents_pb2.Edges]] = ...) -> None: ...
