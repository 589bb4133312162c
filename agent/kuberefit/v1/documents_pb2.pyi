from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Catalog(_message.Message):
    __slots__ = ("tensors", "aliases", "adapter", "config", "files", "base", "stable_scales")
    class Tensor(_message.Message):
        __slots__ = ("name", "dtype", "shape", "cast_from", "buffer")
        NAME_FIELD_NUMBER: _ClassVar[int]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        CAST_FROM_FIELD_NUMBER: _ClassVar[int]
        BUFFER_FIELD_NUMBER: _ClassVar[int]
        name: str
        dtype: str
        shape: _containers.RepeatedScalarFieldContainer[int]
        cast_from: str
        buffer: bool
        def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., cast_from: _Optional[str] = ..., buffer: bool = ...) -> None: ...
    class AliasesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class FilesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    class BaseEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Sample
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Sample, _Mapping]] = ...) -> None: ...
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    STABLE_SCALES_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[Catalog.Tensor]
    aliases: _containers.ScalarMap[str, str]
    adapter: str
    config: str
    files: _containers.ScalarMap[str, bytes]
    base: _containers.MessageMap[str, Sample]
    stable_scales: bool
    def __init__(self, tensors: _Optional[_Iterable[_Union[Catalog.Tensor, _Mapping]]] = ..., aliases: _Optional[_Mapping[str, str]] = ..., adapter: _Optional[str] = ..., config: _Optional[str] = ..., files: _Optional[_Mapping[str, bytes]] = ..., base: _Optional[_Mapping[str, Sample]] = ..., stable_scales: bool = ...) -> None: ...

class Sample(_message.Message):
    __slots__ = ("positions", "values", "shape", "error")
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    positions: bytes
    values: _containers.RepeatedScalarFieldContainer[float]
    shape: _containers.RepeatedScalarFieldContainer[int]
    error: float
    def __init__(self, positions: _Optional[bytes] = ..., values: _Optional[_Iterable[float]] = ..., shape: _Optional[_Iterable[int]] = ..., error: _Optional[float] = ...) -> None: ...

class Boxes(_message.Message):
    __slots__ = ("dims", "tensors", "low", "high")
    DIMS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    dims: int
    tensors: bytes
    low: bytes
    high: bytes
    def __init__(self, dims: _Optional[int] = ..., tensors: _Optional[bytes] = ..., low: _Optional[bytes] = ..., high: _Optional[bytes] = ...) -> None: ...

class Layout(_message.Message):
    __slots__ = ("catalog", "shards", "tiles", "parents")
    CATALOG_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    TILES_FIELD_NUMBER: _ClassVar[int]
    PARENTS_FIELD_NUMBER: _ClassVar[int]
    catalog: str
    shards: Boxes
    tiles: Boxes
    parents: bytes
    def __init__(self, catalog: _Optional[str] = ..., shards: _Optional[_Union[Boxes, _Mapping]] = ..., tiles: _Optional[_Union[Boxes, _Mapping]] = ..., parents: _Optional[bytes] = ...) -> None: ...

class Manifest(_message.Message):
    __slots__ = ("layouts",)
    LAYOUTS_FIELD_NUMBER: _ClassVar[int]
    layouts: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, layouts: _Optional[_Iterable[str]] = ...) -> None: ...

class Digests(_message.Message):
    __slots__ = ("digests", "no_delta")
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    NO_DELTA_FIELD_NUMBER: _ClassVar[int]
    digests: bytes
    no_delta: bool
    def __init__(self, digests: _Optional[bytes] = ..., no_delta: bool = ...) -> None: ...

class DigestList(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: bytes
    def __init__(self, ids: _Optional[bytes] = ...) -> None: ...

class Edges(_message.Message):
    __slots__ = ("compressed",)
    class Cuts(_message.Message):
        __slots__ = ("name", "dim", "at")
        NAME_FIELD_NUMBER: _ClassVar[int]
        DIM_FIELD_NUMBER: _ClassVar[int]
        AT_FIELD_NUMBER: _ClassVar[int]
        name: str
        dim: int
        at: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, name: _Optional[str] = ..., dim: _Optional[int] = ..., at: _Optional[_Iterable[int]] = ...) -> None: ...
    class List(_message.Message):
        __slots__ = ("cuts", "wider", "ranks_pull", "on_gpu")
        class WiderEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: str
            def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
        CUTS_FIELD_NUMBER: _ClassVar[int]
        WIDER_FIELD_NUMBER: _ClassVar[int]
        RANKS_PULL_FIELD_NUMBER: _ClassVar[int]
        ON_GPU_FIELD_NUMBER: _ClassVar[int]
        cuts: _containers.RepeatedCompositeFieldContainer[Edges.Cuts]
        wider: _containers.ScalarMap[str, str]
        ranks_pull: bool
        on_gpu: bool
        def __init__(self, cuts: _Optional[_Iterable[_Union[Edges.Cuts, _Mapping]]] = ..., wider: _Optional[_Mapping[str, str]] = ..., ranks_pull: bool = ..., on_gpu: bool = ...) -> None: ...
    COMPRESSED_FIELD_NUMBER: _ClassVar[int]
    compressed: bytes
    def __init__(self, compressed: _Optional[bytes] = ...) -> None: ...

class Document(_message.Message):
    __slots__ = ("layout", "manifest", "edges", "catalog", "digests", "digest_list")
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    EDGES_FIELD_NUMBER: _ClassVar[int]
    CATALOG_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    DIGEST_LIST_FIELD_NUMBER: _ClassVar[int]
    layout: Layout
    manifest: Manifest
    edges: Edges
    catalog: Catalog
    digests: Digests
    digest_list: DigestList
    def __init__(self, layout: _Optional[_Union[Layout, _Mapping]] = ..., manifest: _Optional[_Union[Manifest, _Mapping]] = ..., edges: _Optional[_Union[Edges, _Mapping]] = ..., catalog: _Optional[_Union[Catalog, _Mapping]] = ..., digests: _Optional[_Union[Digests, _Mapping]] = ..., digest_list: _Optional[_Union[DigestList, _Mapping]] = ...) -> None: ...

class Sealed(_message.Message):
    __slots__ = ("id", "document")
    ID_FIELD_NUMBER: _ClassVar[int]
    DOCUMENT_FIELD_NUMBER: _ClassVar[int]
    id: str
    document: bytes
    def __init__(self, id: _Optional[str] = ..., document: _Optional[bytes] = ...) -> None: ...
