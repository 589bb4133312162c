from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Contact(_message.Message):
    __slots__ = ("agent", "host", "port", "secret")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    agent: str
    host: str
    port: int
    secret: bytes
    def __init__(self, agent: _Optional[str] = ..., host: _Optional[str] = ..., port: _Optional[int] = ..., secret: _Optional[bytes] = ...) -> None: ...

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
    sendrecv: SendRecvEndpoint
    regions: bytes
    generation: int
    def __init__(self, agent: _Optional[str] = ..., memory_domain: _Optional[str] = ..., rdma: bool = ..., nixl: _Optional[_Union[NixlEndpoint, _Mapping]] = ..., sendrecv: _Optional[_Union[SendRecvEndpoint, _Mapping]] = ..., regions: _Optional[bytes] = ..., generation: _Optional[int] = ...) -> None: ...

class NixlEndpoint(_message.Message):
    __slots__ = ("metadata",)
    METADATA_FIELD_NUMBER: _ClassVar[int]
    metadata: bytes
    def __init__(self, metadata: _Optional[bytes] = ...) -> None: ...

class SendRecvEndpoint(_message.Message):
    __slots__ = ("host", "port", "secret")
    HOST_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    host: str
    port: int
    secret: bytes
    def __init__(self, host: _Optional[str] = ..., port: _Optional[int] = ..., secret: _Optional[bytes] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("challenge", "hello", "group", "read", "refusal", "paired")
    class Hello(_message.Message):
        __slots__ = ("proof", "device", "gpu")
        PROOF_FIELD_NUMBER: _ClassVar[int]
        DEVICE_FIELD_NUMBER: _ClassVar[int]
        GPU_FIELD_NUMBER: _ClassVar[int]
        proof: bytes
        device: int
        gpu: str
        def __init__(self, proof: _Optional[bytes] = ..., device: _Optional[int] = ..., gpu: _Optional[str] = ...) -> None: ...
    class Read(_message.Message):
        __slots__ = ("addresses", "sizes")
        ADDRESSES_FIELD_NUMBER: _ClassVar[int]
        SIZES_FIELD_NUMBER: _ClassVar[int]
        addresses: bytes
        sizes: bytes
        def __init__(self, addresses: _Optional[bytes] = ..., sizes: _Optional[bytes] = ...) -> None: ...
    CHALLENGE_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    READ_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    PAIRED_FIELD_NUMBER: _ClassVar[int]
    challenge: bytes
    hello: Frame.Hello
    group: bytes
    read: Frame.Read
    refusal: str
    paired: bool
    def __init__(self, challenge: _Optional[bytes] = ..., hello: _Optional[_Union[Frame.Hello, _Mapping]] = ..., group: _Optional[bytes] = ..., read: _Optional[_Union[Frame.Read, _Mapping]] = ..., refusal: _Optional[str] = ..., paired: bool = ...) -> None: ...
