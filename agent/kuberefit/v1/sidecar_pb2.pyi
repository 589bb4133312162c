from kuberefit.v1 import documents_pb2 as _documents_pb2
from kuberefit.v1 import fleet_pb2 as _fleet_pb2
from kuberefit.v1 import rendezvous_pb2 as _rendezvous_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ToAgent(_message.Message):
    __slots__ = ("attach", "offer", "withdraw", "needs", "rank", "readiness", "corrupt")
    ATTACH_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    WITHDRAW_FIELD_NUMBER: _ClassVar[int]
    NEEDS_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    READINESS_FIELD_NUMBER: _ClassVar[int]
    CORRUPT_FIELD_NUMBER: _ClassVar[int]
    attach: Attach
    offer: Offer
    withdraw: int
    needs: Needs
    rank: _rendezvous_pb2.RankState
    readiness: Readiness
    corrupt: bool
    def __init__(self, attach: _Optional[_Union[Attach, _Mapping]] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ..., withdraw: _Optional[int] = ..., needs: _Optional[_Union[Needs, _Mapping]] = ..., rank: _Optional[_Union[_rendezvous_pb2.RankState, _Mapping]] = ..., readiness: _Optional[_Union[Readiness, _Mapping]] = ..., corrupt: bool = ...) -> None: ...

class Readiness(_message.Message):
    __slots__ = ("trainer", "problem")
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    trainer: bool
    problem: str
    def __init__(self, trainer: bool = ..., problem: _Optional[str] = ...) -> None: ...

class Attach(_message.Message):
    __slots__ = ("protocol", "transport", "publisher", "receiver")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    PUBLISHER_FIELD_NUMBER: _ClassVar[int]
    RECEIVER_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    transport: str
    publisher: PublisherAttach
    receiver: ReceiverAttach
    def __init__(self, protocol: _Optional[int] = ..., transport: _Optional[str] = ..., publisher: _Optional[_Union[PublisherAttach, _Mapping]] = ..., receiver: _Optional[_Union[ReceiverAttach, _Mapping]] = ...) -> None: ...

class PublisherAttach(_message.Message):
    __slots__ = ("identity", "delta")
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    identity: _rendezvous_pb2.PublisherState
    delta: bool
    def __init__(self, identity: _Optional[_Union[_rendezvous_pb2.PublisherState, _Mapping]] = ..., delta: bool = ...) -> None: ...

class ReceiverAttach(_message.Message):
    __slots__ = ("group", "state", "control")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    CONTROL_FIELD_NUMBER: _ClassVar[int]
    group: str
    state: _rendezvous_pb2.RankState
    control: str
    def __init__(self, group: _Optional[str] = ..., state: _Optional[_Union[_rendezvous_pb2.RankState, _Mapping]] = ..., control: _Optional[str] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("slot", "version", "buffer", "layout", "placement", "documents", "stamp")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    DOCUMENTS_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    slot: int
    version: int
    buffer: str
    layout: str
    placement: str
    documents: _containers.RepeatedCompositeFieldContainer[_documents_pb2.Sealed]
    stamp: int
    def __init__(self, slot: _Optional[int] = ..., version: _Optional[int] = ..., buffer: _Optional[str] = ..., layout: _Optional[str] = ..., placement: _Optional[str] = ..., documents: _Optional[_Iterable[_Union[_documents_pb2.Sealed, _Mapping]]] = ..., stamp: _Optional[int] = ...) -> None: ...

class Needs(_message.Message):
    __slots__ = ("catalog", "boxes", "serial", "failure")
    CATALOG_FIELD_NUMBER: _ClassVar[int]
    BOXES_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    catalog: str
    boxes: _documents_pb2.Boxes
    serial: int
    failure: _fleet_pb2.Failure
    def __init__(self, catalog: _Optional[str] = ..., boxes: _Optional[_Union[_documents_pb2.Boxes, _Mapping]] = ..., serial: _Optional[int] = ..., failure: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ...) -> None: ...

class ToRank(_message.Message):
    __slots__ = ("welcome", "publisher", "edges", "capture", "staged", "rank", "refusal")
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    PUBLISHER_FIELD_NUMBER: _ClassVar[int]
    EDGES_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_FIELD_NUMBER: _ClassVar[int]
    STAGED_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    welcome: Welcome
    publisher: PublisherView
    edges: _documents_pb2.Edges
    capture: Capture
    staged: Staged
    rank: RankView
    refusal: _fleet_pb2.Failure
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., publisher: _Optional[_Union[PublisherView, _Mapping]] = ..., edges: _Optional[_Union[_documents_pb2.Edges, _Mapping]] = ..., capture: _Optional[_Union[Capture, _Mapping]] = ..., staged: _Optional[_Union[Staged, _Mapping]] = ..., rank: _Optional[_Union[RankView, _Mapping]] = ..., refusal: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("rendezvous", "pod", "replica", "trigger", "interface")
    RENDEZVOUS_FIELD_NUMBER: _ClassVar[int]
    POD_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    TRIGGER_FIELD_NUMBER: _ClassVar[int]
    INTERFACE_FIELD_NUMBER: _ClassVar[int]
    rendezvous: str
    pod: str
    replica: str
    trigger: int
    interface: str
    def __init__(self, rendezvous: _Optional[str] = ..., pod: _Optional[str] = ..., replica: _Optional[str] = ..., trigger: _Optional[int] = ..., interface: _Optional[str] = ...) -> None: ...

class PublisherView(_message.Message):
    __slots__ = ("run_id", "leased", "target", "hold_target", "offline", "registered", "timeout_seconds")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    LEASED_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    HOLD_TARGET_FIELD_NUMBER: _ClassVar[int]
    OFFLINE_FIELD_NUMBER: _ClassVar[int]
    REGISTERED_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    leased: _containers.RepeatedScalarFieldContainer[int]
    target: int
    hold_target: bool
    offline: _fleet_pb2.Failure
    registered: bool
    timeout_seconds: float
    def __init__(self, run_id: _Optional[str] = ..., leased: _Optional[_Iterable[int]] = ..., target: _Optional[int] = ..., hold_target: bool = ..., offline: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ..., registered: bool = ..., timeout_seconds: _Optional[float] = ...) -> None: ...

class Capture(_message.Message):
    __slots__ = ("key", "catalog")
    KEY_FIELD_NUMBER: _ClassVar[int]
    CATALOG_FIELD_NUMBER: _ClassVar[int]
    key: str
    catalog: _documents_pb2.Catalog
    def __init__(self, key: _Optional[str] = ..., catalog: _Optional[_Union[_documents_pb2.Catalog, _Mapping]] = ...) -> None: ...

class Staged(_message.Message):
    __slots__ = ("commit", "serial", "blocks", "offsets", "pull", "stamp", "tile_offsets", "tile_sizes", "digests")
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    PULL_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    TILE_OFFSETS_FIELD_NUMBER: _ClassVar[int]
    TILE_SIZES_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    commit: _fleet_pb2.Commit
    serial: int
    blocks: _documents_pb2.Boxes
    offsets: bytes
    pull: _fleet_pb2.Refit
    stamp: int
    tile_offsets: bytes
    tile_sizes: bytes
    digests: bytes
    def __init__(self, commit: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., serial: _Optional[int] = ..., blocks: _Optional[_Union[_documents_pb2.Boxes, _Mapping]] = ..., offsets: _Optional[bytes] = ..., pull: _Optional[_Union[_fleet_pb2.Refit, _Mapping]] = ..., stamp: _Optional[int] = ..., tile_offsets: _Optional[bytes] = ..., tile_sizes: _Optional[bytes] = ..., digests: _Optional[bytes] = ...) -> None: ...

class RankView(_message.Message):
    __slots__ = ("target", "answer", "waiting_for", "offline", "due", "registered", "failure", "timeout_seconds")
    TARGET_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    OFFLINE_FIELD_NUMBER: _ClassVar[int]
    DUE_FIELD_NUMBER: _ClassVar[int]
    REGISTERED_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    target: _fleet_pb2.Commit
    answer: _rendezvous_pb2.Answer
    waiting_for: str
    offline: _fleet_pb2.Failure
    due: bool
    registered: bool
    failure: _fleet_pb2.Failure
    timeout_seconds: float
    def __init__(self, target: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., answer: _Optional[_Union[_rendezvous_pb2.Answer, _Mapping]] = ..., waiting_for: _Optional[str] = ..., offline: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ..., due: bool = ..., registered: bool = ..., failure: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ..., timeout_seconds: _Optional[float] = ...) -> None: ...
