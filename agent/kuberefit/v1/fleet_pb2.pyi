from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ReplicaState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REPLICA_STATE_UNSPECIFIED: _ClassVar[ReplicaState]
    REPLICA_STATE_FORMING: _ClassVar[ReplicaState]
    REPLICA_STATE_WAITING: _ClassVar[ReplicaState]
    REPLICA_STATE_PULLING: _ClassVar[ReplicaState]
    REPLICA_STATE_STAGED: _ClassVar[ReplicaState]
    REPLICA_STATE_INSTALLING: _ClassVar[ReplicaState]
    REPLICA_STATE_SERVING: _ClassVar[ReplicaState]
    REPLICA_STATE_FAILED: _ClassVar[ReplicaState]
REPLICA_STATE_UNSPECIFIED: ReplicaState
REPLICA_STATE_FORMING: ReplicaState
REPLICA_STATE_WAITING: ReplicaState
REPLICA_STATE_PULLING: ReplicaState
REPLICA_STATE_STAGED: ReplicaState
REPLICA_STATE_INSTALLING: ReplicaState
REPLICA_STATE_SERVING: ReplicaState
REPLICA_STATE_FAILED: ReplicaState

class Commit(_message.Message):
    __slots__ = ("revision", "run_id", "run", "version", "manifest", "weight_set", "adapter", "digests", "followed")
    REVISION_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_SET_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    FOLLOWED_FIELD_NUMBER: _ClassVar[int]
    revision: int
    run_id: str
    run: str
    version: int
    manifest: str
    weight_set: str
    adapter: bool
    digests: str
    followed: bool
    def __init__(self, revision: _Optional[int] = ..., run_id: _Optional[str] = ..., run: _Optional[str] = ..., version: _Optional[int] = ..., manifest: _Optional[str] = ..., weight_set: _Optional[str] = ..., adapter: bool = ..., digests: _Optional[str] = ..., followed: bool = ...) -> None: ...

class Domain(_message.Message):
    __slots__ = ("key", "value")
    KEY_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    key: str
    value: str
    def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("reason", "message", "transient")
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TRANSIENT_FIELD_NUMBER: _ClassVar[int]
    reason: str
    message: str
    transient: bool
    def __init__(self, reason: _Optional[str] = ..., message: _Optional[str] = ..., transient: bool = ...) -> None: ...

class TrainerWarning(_message.Message):
    __slots__ = ("reason", "message", "tensor")
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    reason: str
    message: str
    tensor: str
    def __init__(self, reason: _Optional[str] = ..., message: _Optional[str] = ..., tensor: _Optional[str] = ...) -> None: ...

class Policy(_message.Message):
    __slots__ = ("target_revision", "hold_target", "max_unavailable", "max_version_lag", "engine", "manual_install", "in_flight", "keep_cache", "no_readiness_gate", "serve_initial_weights", "transport", "timeout_seconds", "target_revisions", "mode", "locations", "suspend", "pin_revision", "no_encrypt", "removed", "job", "terminating", "writes_a_store")
    class TargetRevisionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class LocationsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Location
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Location, _Mapping]] = ...) -> None: ...
    class RemovedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Removal
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Removal, _Mapping]] = ...) -> None: ...
    TARGET_REVISION_FIELD_NUMBER: _ClassVar[int]
    HOLD_TARGET_FIELD_NUMBER: _ClassVar[int]
    MAX_UNAVAILABLE_FIELD_NUMBER: _ClassVar[int]
    MAX_VERSION_LAG_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    MANUAL_INSTALL_FIELD_NUMBER: _ClassVar[int]
    IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    KEEP_CACHE_FIELD_NUMBER: _ClassVar[int]
    NO_READINESS_GATE_FIELD_NUMBER: _ClassVar[int]
    SERVE_INITIAL_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TARGET_REVISIONS_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    LOCATIONS_FIELD_NUMBER: _ClassVar[int]
    SUSPEND_FIELD_NUMBER: _ClassVar[int]
    PIN_REVISION_FIELD_NUMBER: _ClassVar[int]
    NO_ENCRYPT_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    TERMINATING_FIELD_NUMBER: _ClassVar[int]
    WRITES_A_STORE_FIELD_NUMBER: _ClassVar[int]
    target_revision: int
    hold_target: bool
    max_unavailable: str
    max_version_lag: int
    engine: str
    manual_install: bool
    in_flight: str
    keep_cache: bool
    no_readiness_gate: bool
    serve_initial_weights: bool
    transport: str
    timeout_seconds: float
    target_revisions: _containers.ScalarMap[str, int]
    mode: str
    locations: _containers.MessageMap[str, Location]
    suspend: bool
    pin_revision: int
    no_encrypt: bool
    removed: _containers.MessageMap[str, Removal]
    job: str
    terminating: _containers.RepeatedScalarFieldContainer[str]
    writes_a_store: bool
    def __init__(self, target_revision: _Optional[int] = ..., hold_target: bool = ..., max_unavailable: _Optional[str] = ..., max_version_lag: _Optional[int] = ..., engine: _Optional[str] = ..., manual_install: bool = ..., in_flight: _Optional[str] = ..., keep_cache: bool = ..., no_readiness_gate: bool = ..., serve_initial_weights: bool = ..., transport: _Optional[str] = ..., timeout_seconds: _Optional[float] = ..., target_revisions: _Optional[_Mapping[str, int]] = ..., mode: _Optional[str] = ..., locations: _Optional[_Mapping[str, Location]] = ..., suspend: bool = ..., pin_revision: _Optional[int] = ..., no_encrypt: bool = ..., removed: _Optional[_Mapping[str, Removal]] = ..., job: _Optional[str] = ..., terminating: _Optional[_Iterable[str]] = ..., writes_a_store: bool = ...) -> None: ...

class Removal(_message.Message):
    __slots__ = ("revision", "run_ids")
    REVISION_FIELD_NUMBER: _ClassVar[int]
    RUN_IDS_FIELD_NUMBER: _ClassVar[int]
    revision: int
    run_ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, revision: _Optional[int] = ..., run_ids: _Optional[_Iterable[str]] = ...) -> None: ...

class Location(_message.Message):
    __slots__ = ("domains",)
    DOMAINS_FIELD_NUMBER: _ClassVar[int]
    domains: _containers.RepeatedCompositeFieldContainer[Domain]
    def __init__(self, domains: _Optional[_Iterable[_Union[Domain, _Mapping]]] = ...) -> None: ...

class Refit(_message.Message):
    __slots__ = ("commit", "transport", "needed_bytes", "wire_bytes", "seconds", "pause_seconds", "stages", "trainer_bytes", "patched_bytes", "rewritten_bytes", "rewrite_reason")
    class StagesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    NEEDED_BYTES_FIELD_NUMBER: _ClassVar[int]
    WIRE_BYTES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    PAUSE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    TRAINER_BYTES_FIELD_NUMBER: _ClassVar[int]
    PATCHED_BYTES_FIELD_NUMBER: _ClassVar[int]
    REWRITTEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    REWRITE_REASON_FIELD_NUMBER: _ClassVar[int]
    commit: Commit
    transport: str
    needed_bytes: int
    wire_bytes: int
    seconds: float
    pause_seconds: float
    stages: _containers.ScalarMap[str, float]
    trainer_bytes: int
    patched_bytes: int
    rewritten_bytes: int
    rewrite_reason: str
    def __init__(self, commit: _Optional[_Union[Commit, _Mapping]] = ..., transport: _Optional[str] = ..., needed_bytes: _Optional[int] = ..., wire_bytes: _Optional[int] = ..., seconds: _Optional[float] = ..., pause_seconds: _Optional[float] = ..., stages: _Optional[_Mapping[str, float]] = ..., trainer_bytes: _Optional[int] = ..., patched_bytes: _Optional[int] = ..., rewritten_bytes: _Optional[int] = ..., rewrite_reason: _Optional[str] = ...) -> None: ...

class PastRefit(_message.Message):
    __slots__ = ("commit", "age_seconds", "changed_share", "publish_seconds", "replicas", "wire_bytes", "patched_bytes", "rewritten_bytes", "pause_seconds", "slowest", "seconds", "slowest_stage")
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CHANGED_SHARE_FIELD_NUMBER: _ClassVar[int]
    PUBLISH_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    WIRE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PATCHED_BYTES_FIELD_NUMBER: _ClassVar[int]
    REWRITTEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    PAUSE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SLOWEST_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    SLOWEST_STAGE_FIELD_NUMBER: _ClassVar[int]
    commit: Commit
    age_seconds: float
    changed_share: float
    publish_seconds: float
    replicas: int
    wire_bytes: int
    patched_bytes: int
    rewritten_bytes: int
    pause_seconds: float
    slowest: str
    seconds: float
    slowest_stage: str
    def __init__(self, commit: _Optional[_Union[Commit, _Mapping]] = ..., age_seconds: _Optional[float] = ..., changed_share: _Optional[float] = ..., publish_seconds: _Optional[float] = ..., replicas: _Optional[int] = ..., wire_bytes: _Optional[int] = ..., patched_bytes: _Optional[int] = ..., rewritten_bytes: _Optional[int] = ..., pause_seconds: _Optional[float] = ..., slowest: _Optional[str] = ..., seconds: _Optional[float] = ..., slowest_stage: _Optional[str] = ...) -> None: ...

class Trainer(_message.Message):
    __slots__ = ("pod", "rank", "world_size", "version", "attached", "failure")
    POD_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ATTACHED_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    pod: str
    rank: int
    world_size: int
    version: int
    attached: bool
    failure: Failure
    def __init__(self, pod: _Optional[str] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., version: _Optional[int] = ..., attached: bool = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class Replica(_message.Message):
    __slots__ = ("name", "pods", "ranks", "world_size", "state", "serving", "target", "ready", "pulled_bytes", "total_bytes", "last_refit", "failure", "failed_pod", "waiting_for", "weight_set", "links", "trigger_problem", "direct", "excused")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PODS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    SERVING_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    PULLED_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    LAST_REFIT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    FAILED_POD_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_SET_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    TRIGGER_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    DIRECT_FIELD_NUMBER: _ClassVar[int]
    EXCUSED_FIELD_NUMBER: _ClassVar[int]
    name: str
    pods: _containers.RepeatedScalarFieldContainer[str]
    ranks: int
    world_size: int
    state: ReplicaState
    serving: Commit
    target: Commit
    ready: bool
    pulled_bytes: int
    total_bytes: int
    last_refit: Refit
    failure: Failure
    failed_pod: str
    waiting_for: str
    weight_set: str
    links: _containers.RepeatedCompositeFieldContainer[Link]
    trigger_problem: str
    direct: bool
    excused: str
    def __init__(self, name: _Optional[str] = ..., pods: _Optional[_Iterable[str]] = ..., ranks: _Optional[int] = ..., world_size: _Optional[int] = ..., state: _Optional[_Union[ReplicaState, str]] = ..., serving: _Optional[_Union[Commit, _Mapping]] = ..., target: _Optional[_Union[Commit, _Mapping]] = ..., ready: bool = ..., pulled_bytes: _Optional[int] = ..., total_bytes: _Optional[int] = ..., last_refit: _Optional[_Union[Refit, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., failed_pod: _Optional[str] = ..., waiting_for: _Optional[str] = ..., weight_set: _Optional[str] = ..., links: _Optional[_Iterable[_Union[Link, _Mapping]]] = ..., trigger_problem: _Optional[str] = ..., direct: bool = ..., excused: _Optional[str] = ...) -> None: ...

class Link(_message.Message):
    __slots__ = ("pod", "location", "parent", "parent_pod", "crosses", "bytes_per_second")
    POD_FIELD_NUMBER: _ClassVar[int]
    LOCATION_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    PARENT_POD_FIELD_NUMBER: _ClassVar[int]
    CROSSES_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    pod: str
    location: Location
    parent: str
    parent_pod: str
    crosses: str
    bytes_per_second: float
    def __init__(self, pod: _Optional[str] = ..., location: _Optional[_Union[Location, _Mapping]] = ..., parent: _Optional[str] = ..., parent_pod: _Optional[str] = ..., crosses: _Optional[str] = ..., bytes_per_second: _Optional[float] = ...) -> None: ...

class Store(_message.Message):
    __slots__ = ("pod", "revisions", "behind", "failure", "damage", "failed_on_latest", "follows", "remote", "transfer")
    POD_FIELD_NUMBER: _ClassVar[int]
    REVISIONS_FIELD_NUMBER: _ClassVar[int]
    BEHIND_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    DAMAGE_FIELD_NUMBER: _ClassVar[int]
    FAILED_ON_LATEST_FIELD_NUMBER: _ClassVar[int]
    FOLLOWS_FIELD_NUMBER: _ClassVar[int]
    REMOTE_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    pod: str
    revisions: _containers.RepeatedScalarFieldContainer[int]
    behind: bool
    failure: Failure
    damage: str
    failed_on_latest: bool
    follows: bool
    remote: _containers.RepeatedCompositeFieldContainer[Replica]
    transfer: Transfer
    def __init__(self, pod: _Optional[str] = ..., revisions: _Optional[_Iterable[int]] = ..., behind: bool = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., damage: _Optional[str] = ..., failed_on_latest: bool = ..., follows: bool = ..., remote: _Optional[_Iterable[_Union[Replica, _Mapping]]] = ..., transfer: _Optional[_Union[Transfer, _Mapping]] = ...) -> None: ...

class Transfer(_message.Message):
    __slots__ = ("activity", "done_bytes", "total_bytes")
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    DONE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    activity: str
    done_bytes: int
    total_bytes: int
    def __init__(self, activity: _Optional[str] = ..., done_bytes: _Optional[int] = ..., total_bytes: _Optional[int] = ...) -> None: ...

class Fleet(_message.Message):
    __slots__ = ("latest", "retained", "run", "trainers", "replicas", "pods", "refusal", "waiting_for", "settling", "weight_sets", "warning", "spec_problem", "stores", "renumbered", "expected", "pin_revision", "suspended", "changed_share", "history", "removed")
    class WeightSetsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Fleet
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Fleet, _Mapping]] = ...) -> None: ...
    class RenumberedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Commit
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Commit, _Mapping]] = ...) -> None: ...
    class RemovedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    LATEST_FIELD_NUMBER: _ClassVar[int]
    RETAINED_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    TRAINERS_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    PODS_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    SETTLING_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_SETS_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    SPEC_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    STORES_FIELD_NUMBER: _ClassVar[int]
    RENUMBERED_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_FIELD_NUMBER: _ClassVar[int]
    PIN_REVISION_FIELD_NUMBER: _ClassVar[int]
    SUSPENDED_FIELD_NUMBER: _ClassVar[int]
    CHANGED_SHARE_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    latest: Commit
    retained: _containers.RepeatedCompositeFieldContainer[Commit]
    run: str
    trainers: _containers.RepeatedCompositeFieldContainer[Trainer]
    replicas: _containers.RepeatedCompositeFieldContainer[Replica]
    pods: _containers.RepeatedScalarFieldContainer[str]
    refusal: Failure
    waiting_for: str
    settling: bool
    weight_sets: _containers.MessageMap[str, Fleet]
    warning: TrainerWarning
    spec_problem: str
    stores: _containers.RepeatedCompositeFieldContainer[Store]
    renumbered: _containers.MessageMap[int, Commit]
    expected: _containers.RepeatedScalarFieldContainer[str]
    pin_revision: int
    suspended: bool
    changed_share: float
    history: _containers.RepeatedCompositeFieldContainer[PastRefit]
    removed: _containers.ScalarMap[str, int]
    def __init__(self, latest: _Optional[_Union[Commit, _Mapping]] = ..., retained: _Optional[_Iterable[_Union[Commit, _Mapping]]] = ..., run: _Optional[str] = ..., trainers: _Optional[_Iterable[_Union[Trainer, _Mapping]]] = ..., replicas: _Optional[_Iterable[_Union[Replica, _Mapping]]] = ..., pods: _Optional[_Iterable[str]] = ..., refusal: _Optional[_Union[Failure, _Mapping]] = ..., waiting_for: _Optional[str] = ..., settling: bool = ..., weight_sets: _Optional[_Mapping[str, Fleet]] = ..., warning: _Optional[_Union[TrainerWarning, _Mapping]] = ..., spec_problem: _Optional[str] = ..., stores: _Optional[_Iterable[_Union[Store, _Mapping]]] = ..., renumbered: _Optional[_Mapping[int, Commit]] = ..., expected: _Optional[_Iterable[str]] = ..., pin_revision: _Optional[int] = ..., suspended: bool = ..., changed_share: _Optional[float] = ..., history: _Optional[_Iterable[_Union[PastRefit, _Mapping]]] = ..., removed: _Optional[_Mapping[str, int]] = ...) -> None: ...
