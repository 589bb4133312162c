from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Contact(_message.Message):
    __slots__ = ("agent", "host", "port", "secret", "fingerprint")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    agent: str
    host: str
    port: int
    secret: bytes
    fingerprint: bytes
    def __init__(self, agent: _Optional[str] = ..., host: _Optional[str] = ..., port: _Optional[int] = ..., secret: _Optional[bytes] = ..., fingerprint: _Optional[bytes] = ...) -> None: ...

class Endpoint(_message.Message):
    __slots__ = ("agent", "memory_domain", "rdma", "nixl", "sendrecv", "regions", "generation")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    MEMORY_DOMAIN_FIELD_NUMBER: _ClassVar[int]
    RDMA_FIELD_NUMBER: _ClassVar[int]
    NIXL_FIELD_NUMBER: _ClassVar[int]
    SENDRECV_FIELD_NUMBER: _ClassVar[int]
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    agent: str
    memory_domain: str
    rdma: bool
    nixl: NixlEndpoint
    sendrecv: Contact
    regions: bytes
    generation: int
    def __init__(self, agent: _Optional[str] = ..., memory_domain: _Optional[str] = ..., rdma: bool = ..., nixl: _Optional[_Union[NixlEndpoint, _Mapping]] = ..., sendrecv: _Optional[_Union[Contact, _Mapping]] = ..., regions: _Optional[bytes] = ..., generation: _Optional[int] = ...) -> None: ...

class NixlEndpoint(_message.Message):
    __slots__ = ("metadata", "tcp")
    METADATA_FIELD_NUMBER: _ClassVar[int]
    TCP_FIELD_NUMBER: _ClassVar[int]
    metadata: bytes
    tcp: bool
    def __init__(self, metadata: _Optional[bytes] = ..., tcp: bool = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("hello", "paired", "group", "read", "key", "refusal")
    class Queries(_message.Message):
        __slots__ = ("memory_domain",)
        MEMORY_DOMAIN_FIELD_NUMBER: _ClassVar[int]
        memory_domain: str
        def __init__(self, memory_domain: _Optional[str] = ...) -> None: ...
    class Stream(_message.Message):
        __slots__ = ("device", "gpu", "rdma", "no_encrypt")
        DEVICE_FIELD_NUMBER: _ClassVar[int]
        GPU_FIELD_NUMBER: _ClassVar[int]
        RDMA_FIELD_NUMBER: _ClassVar[int]
        NO_ENCRYPT_FIELD_NUMBER: _ClassVar[int]
        device: int
        gpu: str
        rdma: bool
        no_encrypt: bool
        def __init__(self, device: _Optional[int] = ..., gpu: _Optional[str] = ..., rdma: bool = ..., no_encrypt: bool = ...) -> None: ...
    class Hello(_message.Message):
        __slots__ = ("secret", "queries", "stream")
        SECRET_FIELD_NUMBER: _ClassVar[int]
        QUERIES_FIELD_NUMBER: _ClassVar[int]
        STREAM_FIELD_NUMBER: _ClassVar[int]
        secret: bytes
        queries: Frame.Queries
        stream: Frame.Stream
        def __init__(self, secret: _Optional[bytes] = ..., queries: _Optional[_Union[Frame.Queries, _Mapping]] = ..., stream: _Optional[_Union[Frame.Stream, _Mapping]] = ...) -> None: ...
    class Group(_message.Message):
        __slots__ = ("id", "proof")
        ID_FIELD_NUMBER: _ClassVar[int]
        PROOF_FIELD_NUMBER: _ClassVar[int]
        id: bytes
        proof: bytes
        def __init__(self, id: _Optional[bytes] = ..., proof: _Optional[bytes] = ...) -> None: ...
    class Read(_message.Message):
        __slots__ = ("addresses", "sizes")
        ADDRESSES_FIELD_NUMBER: _ClassVar[int]
        SIZES_FIELD_NUMBER: _ClassVar[int]
        addresses: bytes
        sizes: bytes
        def __init__(self, addresses: _Optional[bytes] = ..., sizes: _Optional[bytes] = ...) -> None: ...
    HELLO_FIELD_NUMBER: _ClassVar[int]
    PAIRED_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    READ_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    hello: Frame.Hello
    paired: bool
    group: Frame.Group
    read: Frame.Read
    key: bytes
    refusal: str
    def __init__(self, hello: _Optional[_Union[Frame.Hello, _Mapping]] = ..., paired: bool = ..., group: _Optional[_Union[Frame.Group, _Mapping]] = ..., read: _Optional[_Union[Frame.Read, _Mapping]] = ..., key: _Optional[bytes] = ..., refusal: _Optional[str] = ...) -> None: ...
