from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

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
