from kuberefit.v1 import documents_pb2 as _documents_pb2
from kuberefit.v1 import fleet_pb2 as _fleet_pb2
from kuberefit.v1 import rendezvous_pb2 as _rendezvous_pb2
from kuberefit.v1 import transport_pb2 as _transport_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ArenaHandle(_message.Message):
    __slots__ = ("id", "nbytes")
    ID_FIELD_NUMBER: _ClassVar[int]
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    id: str
    nbytes: int
    def __init__(self, id: _Optional[str] = ..., nbytes: _Optional[int] = ...) -> None: ...

class Changes(_message.Message):
    __slots__ = ("since", "version", "arena", "offsets", "sizes", "checksums")
    SINCE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ARENA_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    since: int
    version: int
    arena: str
    offsets: bytes
    sizes: bytes
    checksums: bytes
    def __init__(self, since: _Optional[int] = ..., version: _Optional[int] = ..., arena: _Optional[str] = ..., offsets: _Optional[bytes] = ..., sizes: _Optional[bytes] = ..., checksums: _Optional[bytes] = ...) -> None: ...

class ToAgent(_message.Message):
    __slots__ = ("attach", "offer", "withdraw", "needs", "rank", "damage", "refusal", "verdict", "goodbye", "redial", "patch_only", "arenas")
    ATTACH_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    WITHDRAW_FIELD_NUMBER: _ClassVar[int]
    NEEDS_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    DAMAGE_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    GOODBYE_FIELD_NUMBER: _ClassVar[int]
    REDIAL_FIELD_NUMBER: _ClassVar[int]
    PATCH_ONLY_FIELD_NUMBER: _ClassVar[int]
    ARENAS_FIELD_NUMBER: _ClassVar[int]
    attach: Attach
    offer: SnapshotOffer
    withdraw: int
    needs: Needs
    rank: _rendezvous_pb2.RankState
    damage: Damage
    refusal: _rendezvous_pb2.Refusal
    verdict: _rendezvous_pb2.Verdict
    goodbye: bool
    redial: bool
    patch_only: PatchOnly
    arenas: _containers.RepeatedCompositeFieldContainer[ArenaHandle]
    def __init__(self, attach: _Optional[_Union[Attach, _Mapping]] = ..., offer: _Optional[_Union[SnapshotOffer, _Mapping]] = ..., withdraw: _Optional[int] = ..., needs: _Optional[_Union[Needs, _Mapping]] = ..., rank: _Optional[_Union[_rendezvous_pb2.RankState, _Mapping]] = ..., damage: _Optional[_Union[Damage, _Mapping]] = ..., refusal: _Optional[_Union[_rendezvous_pb2.Refusal, _Mapping]] = ..., verdict: _Optional[_Union[_rendezvous_pb2.Verdict, _Mapping]] = ..., goodbye: bool = ..., redial: bool = ..., patch_only: _Optional[_Union[PatchOnly, _Mapping]] = ..., arenas: _Optional[_Iterable[_Union[ArenaHandle, _Mapping]]] = ...) -> None: ...

class Attach(_message.Message):
    __slots__ = ("protocol", "transport", "publisher", "receiver", "release")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    PUBLISHER_FIELD_NUMBER: _ClassVar[int]
    RECEIVER_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    transport: str
    publisher: _rendezvous_pb2.PublisherState
    receiver: ReceiverAttach
    release: str
    def __init__(self, protocol: _Optional[int] = ..., transport: _Optional[str] = ..., publisher: _Optional[_Union[_rendezvous_pb2.PublisherState, _Mapping]] = ..., receiver: _Optional[_Union[ReceiverAttach, _Mapping]] = ..., release: _Optional[str] = ...) -> None: ...

class ReceiverAttach(_message.Message):
    __slots__ = ("group", "state", "control", "weight_set")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    CONTROL_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_SET_FIELD_NUMBER: _ClassVar[int]
    group: str
    state: _rendezvous_pb2.RankState
    control: str
    weight_set: str
    def __init__(self, group: _Optional[str] = ..., state: _Optional[_Union[_rendezvous_pb2.RankState, _Mapping]] = ..., control: _Optional[str] = ..., weight_set: _Optional[str] = ...) -> None: ...

class SnapshotOffer(_message.Message):
    __slots__ = ("slot", "snapshot", "arena", "documents", "offsets", "changes", "oldest", "seconds", "mover")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    ARENA_FIELD_NUMBER: _ClassVar[int]
    DOCUMENTS_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    OLDEST_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    MOVER_FIELD_NUMBER: _ClassVar[int]
    slot: int
    snapshot: _rendezvous_pb2.Snapshot
    arena: str
    documents: _containers.RepeatedCompositeFieldContainer[_documents_pb2.Sealed]
    offsets: bytes
    changes: _containers.RepeatedCompositeFieldContainer[Changes]
    oldest: int
    seconds: float
    mover: _transport_pb2.Contact
    def __init__(self, slot: _Optional[int] = ..., snapshot: _Optional[_Union[_rendezvous_pb2.Snapshot, _Mapping]] = ..., arena: _Optional[str] = ..., documents: _Optional[_Iterable[_Union[_documents_pb2.Sealed, _Mapping]]] = ..., offsets: _Optional[bytes] = ..., changes: _Optional[_Iterable[_Union[Changes, _Mapping]]] = ..., oldest: _Optional[int] = ..., seconds: _Optional[float] = ..., mover: _Optional[_Union[_transport_pb2.Contact, _Mapping]] = ...) -> None: ...

class Needs(_message.Message):
    __slots__ = ("catalog", "boxes", "serial", "failure", "commit", "wider", "on_gpu")
    class WiderEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    CATALOG_FIELD_NUMBER: _ClassVar[int]
    BOXES_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    WIDER_FIELD_NUMBER: _ClassVar[int]
    ON_GPU_FIELD_NUMBER: _ClassVar[int]
    catalog: str
    boxes: _documents_pb2.Boxes
    serial: int
    failure: _fleet_pb2.Failure
    commit: _fleet_pb2.Commit
    wider: _containers.ScalarMap[str, str]
    on_gpu: bool
    def __init__(self, catalog: _Optional[str] = ..., boxes: _Optional[_Union[_documents_pb2.Boxes, _Mapping]] = ..., serial: _Optional[int] = ..., failure: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ..., commit: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., wider: _Optional[_Mapping[str, str]] = ..., on_gpu: bool = ...) -> None: ...

class Damage(_message.Message):
    __slots__ = ("commit", "tiles")
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    TILES_FIELD_NUMBER: _ClassVar[int]
    commit: _fleet_pb2.Commit
    tiles: bytes
    def __init__(self, commit: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., tiles: _Optional[bytes] = ...) -> None: ...

class PatchOnly(_message.Message):
    __slots__ = ("tiles", "flags")
    TILES_FIELD_NUMBER: _ClassVar[int]
    FLAGS_FIELD_NUMBER: _ClassVar[int]
    tiles: str
    flags: bytes
    def __init__(self, tiles: _Optional[str] = ..., flags: _Optional[bytes] = ...) -> None: ...

class ToRank(_message.Message):
    __slots__ = ("welcome", "trainer", "edges", "capture", "handover", "engine", "refusal", "repair", "trial", "arenas")
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    EDGES_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_FIELD_NUMBER: _ClassVar[int]
    HANDOVER_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    REPAIR_FIELD_NUMBER: _ClassVar[int]
    TRIAL_FIELD_NUMBER: _ClassVar[int]
    ARENAS_FIELD_NUMBER: _ClassVar[int]
    welcome: Welcome
    trainer: TrainerRankView
    edges: ReaderEdges
    capture: Capture
    handover: Handover
    engine: EngineRankView
    refusal: _fleet_pb2.Failure
    repair: Repair
    trial: Capture
    arenas: _containers.RepeatedCompositeFieldContainer[ArenaHandle]
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., trainer: _Optional[_Union[TrainerRankView, _Mapping]] = ..., edges: _Optional[_Union[ReaderEdges, _Mapping]] = ..., capture: _Optional[_Union[Capture, _Mapping]] = ..., handover: _Optional[_Union[Handover, _Mapping]] = ..., engine: _Optional[_Union[EngineRankView, _Mapping]] = ..., refusal: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ..., repair: _Optional[_Union[Repair, _Mapping]] = ..., trial: _Optional[_Union[Capture, _Mapping]] = ..., arenas: _Optional[_Iterable[_Union[ArenaHandle, _Mapping]]] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("rendezvous", "interface")
    RENDEZVOUS_FIELD_NUMBER: _ClassVar[int]
    INTERFACE_FIELD_NUMBER: _ClassVar[int]
    rendezvous: str
    interface: str
    def __init__(self, rendezvous: _Optional[str] = ..., interface: _Optional[str] = ...) -> None: ...

class TrainerRankView(_message.Message):
    __slots__ = ("publisher", "offline", "timeout_seconds", "transport")
    PUBLISHER_FIELD_NUMBER: _ClassVar[int]
    OFFLINE_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    publisher: _rendezvous_pb2.PublisherView
    offline: _fleet_pb2.Failure
    timeout_seconds: float
    transport: str
    def __init__(self, publisher: _Optional[_Union[_rendezvous_pb2.PublisherView, _Mapping]] = ..., offline: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ..., timeout_seconds: _Optional[float] = ..., transport: _Optional[str] = ...) -> None: ...

class ReaderEdges(_message.Message):
    __slots__ = ("edges",)
    EDGES_FIELD_NUMBER: _ClassVar[int]
    edges: _containers.RepeatedCompositeFieldContainer[_documents_pb2.Edges]
    def __init__(self, edges: _Optional[_Iterable[_Union[_documents_pb2.Edges, _Mapping]]] = ...) -> None: ...

class Capture(_message.Message):
    __slots__ = ("key", "catalog", "commit", "mode")
    KEY_FIELD_NUMBER: _ClassVar[int]
    CATALOG_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    key: str
    catalog: _documents_pb2.Catalog
    commit: _fleet_pb2.Commit
    mode: str
    def __init__(self, key: _Optional[str] = ..., catalog: _Optional[_Union[_documents_pb2.Catalog, _Mapping]] = ..., commit: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., mode: _Optional[str] = ...) -> None: ...

class RankTiles(_message.Message):
    __slots__ = ("id", "boxes", "numbers", "offsets")
    ID_FIELD_NUMBER: _ClassVar[int]
    BOXES_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    id: str
    boxes: _documents_pb2.Boxes
    numbers: bytes
    offsets: bytes
    def __init__(self, id: _Optional[str] = ..., boxes: _Optional[_Union[_documents_pb2.Boxes, _Mapping]] = ..., numbers: _Optional[bytes] = ..., offsets: _Optional[bytes] = ...) -> None: ...

class Handover(_message.Message):
    __slots__ = ("commit", "serial", "arena", "stamp", "tiles", "digests", "changes", "pull", "no_delta", "transport", "parent", "no_encrypt", "behind")
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    ARENA_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    TILES_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    PULL_FIELD_NUMBER: _ClassVar[int]
    NO_DELTA_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    NO_ENCRYPT_FIELD_NUMBER: _ClassVar[int]
    BEHIND_FIELD_NUMBER: _ClassVar[int]
    commit: _fleet_pb2.Commit
    serial: int
    arena: str
    stamp: int
    tiles: RankTiles
    digests: bytes
    changes: _containers.RepeatedCompositeFieldContainer[Changes]
    pull: _fleet_pb2.Refit
    no_delta: bool
    transport: str
    parent: _rendezvous_pb2.Holding
    no_encrypt: bool
    behind: bytes
    def __init__(self, commit: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., serial: _Optional[int] = ..., arena: _Optional[str] = ..., stamp: _Optional[int] = ..., tiles: _Optional[_Union[RankTiles, _Mapping]] = ..., digests: _Optional[bytes] = ..., changes: _Optional[_Iterable[_Union[Changes, _Mapping]]] = ..., pull: _Optional[_Union[_fleet_pb2.Refit, _Mapping]] = ..., no_delta: bool = ..., transport: _Optional[str] = ..., parent: _Optional[_Union[_rendezvous_pb2.Holding, _Mapping]] = ..., no_encrypt: bool = ..., behind: _Optional[bytes] = ...) -> None: ...

class Repair(_message.Message):
    __slots__ = ("failure", "wire_bytes")
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    WIRE_BYTES_FIELD_NUMBER: _ClassVar[int]
    failure: _fleet_pb2.Failure
    wire_bytes: int
    def __init__(self, failure: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ..., wire_bytes: _Optional[int] = ...) -> None: ...

class EngineRankView(_message.Message):
    __slots__ = ("target", "answer", "waiting_for", "offline", "due", "registered", "failure", "timeout_seconds", "finished_turn", "superseded", "companions", "removed", "holds")
    TARGET_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    OFFLINE_FIELD_NUMBER: _ClassVar[int]
    DUE_FIELD_NUMBER: _ClassVar[int]
    REGISTERED_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FINISHED_TURN_FIELD_NUMBER: _ClassVar[int]
    SUPERSEDED_FIELD_NUMBER: _ClassVar[int]
    COMPANIONS_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    HOLDS_FIELD_NUMBER: _ClassVar[int]
    target: _fleet_pb2.Commit
    answer: _rendezvous_pb2.Answer
    waiting_for: str
    offline: _fleet_pb2.Failure
    due: bool
    registered: bool
    failure: _fleet_pb2.Failure
    timeout_seconds: float
    finished_turn: int
    superseded: bool
    companions: _containers.RepeatedScalarFieldContainer[str]
    removed: bool
    holds: _fleet_pb2.Commit
    def __init__(self, target: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., answer: _Optional[_Union[_rendezvous_pb2.Answer, _Mapping]] = ..., waiting_for: _Optional[str] = ..., offline: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ..., due: bool = ..., registered: bool = ..., failure: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ..., timeout_seconds: _Optional[float] = ..., finished_turn: _Optional[int] = ..., superseded: bool = ..., companions: _Optional[_Iterable[str]] = ..., removed: bool = ..., holds: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ...) -> None: ...
