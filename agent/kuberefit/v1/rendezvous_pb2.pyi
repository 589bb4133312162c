from kuberefit.v1 import documents_pb2 as _documents_pb2
from kuberefit.v1 import fleet_pb2 as _fleet_pb2
from kuberefit.v1 import transport_pb2 as _transport_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class JoinRequest(_message.Message):
    __slots__ = ("hello", "documents", "state", "partial")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    DOCUMENTS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    documents: _containers.RepeatedCompositeFieldContainer[_documents_pb2.Sealed]
    state: AgentState
    partial: bool
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., documents: _Optional[_Iterable[_Union[_documents_pb2.Sealed, _Mapping]]] = ..., state: _Optional[_Union[AgentState, _Mapping]] = ..., partial: bool = ...) -> None: ...

class JoinResponse(_message.Message):
    __slots__ = ("view",)
    VIEW_FIELD_NUMBER: _ClassVar[int]
    view: View
    def __init__(self, view: _Optional[_Union[View, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("agent", "pod", "commits", "policy", "contact", "location", "told_by", "signature", "signatures")
    class SignaturesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    AGENT_FIELD_NUMBER: _ClassVar[int]
    POD_FIELD_NUMBER: _ClassVar[int]
    COMMITS_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    CONTACT_FIELD_NUMBER: _ClassVar[int]
    LOCATION_FIELD_NUMBER: _ClassVar[int]
    TOLD_BY_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    SIGNATURES_FIELD_NUMBER: _ClassVar[int]
    agent: str
    pod: str
    commits: _containers.RepeatedCompositeFieldContainer[_fleet_pb2.Commit]
    policy: _fleet_pb2.Policy
    contact: _transport_pb2.Contact
    location: _fleet_pb2.Location
    told_by: float
    signature: bytes
    signatures: _containers.ScalarMap[str, bytes]
    def __init__(self, agent: _Optional[str] = ..., pod: _Optional[str] = ..., commits: _Optional[_Iterable[_Union[_fleet_pb2.Commit, _Mapping]]] = ..., policy: _Optional[_Union[_fleet_pb2.Policy, _Mapping]] = ..., contact: _Optional[_Union[_transport_pb2.Contact, _Mapping]] = ..., location: _Optional[_Union[_fleet_pb2.Location, _Mapping]] = ..., told_by: _Optional[float] = ..., signature: _Optional[bytes] = ..., signatures: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class AgentState(_message.Message):
    __slots__ = ("triggers", "publishers", "replicas", "trigger_problem", "store", "gone_publishers", "gone_replicas", "gone_triggers", "stored_sets")
    class TriggersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    TRIGGERS_FIELD_NUMBER: _ClassVar[int]
    PUBLISHERS_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    TRIGGER_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    STORE_FIELD_NUMBER: _ClassVar[int]
    GONE_PUBLISHERS_FIELD_NUMBER: _ClassVar[int]
    GONE_REPLICAS_FIELD_NUMBER: _ClassVar[int]
    GONE_TRIGGERS_FIELD_NUMBER: _ClassVar[int]
    STORED_SETS_FIELD_NUMBER: _ClassVar[int]
    triggers: _containers.ScalarMap[str, int]
    publishers: _containers.RepeatedCompositeFieldContainer[PublisherState]
    replicas: _containers.RepeatedCompositeFieldContainer[LocalReplicaState]
    trigger_problem: str
    store: StoreState
    gone_publishers: _containers.RepeatedScalarFieldContainer[str]
    gone_replicas: _containers.RepeatedCompositeFieldContainer[LocalReplicaState]
    gone_triggers: _containers.RepeatedScalarFieldContainer[str]
    stored_sets: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, triggers: _Optional[_Mapping[str, int]] = ..., publishers: _Optional[_Iterable[_Union[PublisherState, _Mapping]]] = ..., replicas: _Optional[_Iterable[_Union[LocalReplicaState, _Mapping]]] = ..., trigger_problem: _Optional[str] = ..., store: _Optional[_Union[StoreState, _Mapping]] = ..., gone_publishers: _Optional[_Iterable[str]] = ..., gone_replicas: _Optional[_Iterable[_Union[LocalReplicaState, _Mapping]]] = ..., gone_triggers: _Optional[_Iterable[str]] = ..., stored_sets: _Optional[_Iterable[str]] = ...) -> None: ...

class StoreState(_message.Message):
    __slots__ = ("stored", "loaded", "failures", "damage", "last_revisions", "follows", "remote", "refusal", "outage", "transfer", "edges", "opening")
    class LastRevisionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    STORED_FIELD_NUMBER: _ClassVar[int]
    LOADED_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    DAMAGE_FIELD_NUMBER: _ClassVar[int]
    LAST_REVISIONS_FIELD_NUMBER: _ClassVar[int]
    FOLLOWS_FIELD_NUMBER: _ClassVar[int]
    REMOTE_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    OUTAGE_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    EDGES_FIELD_NUMBER: _ClassVar[int]
    OPENING_FIELD_NUMBER: _ClassVar[int]
    stored: _containers.RepeatedCompositeFieldContainer[_fleet_pb2.Commit]
    loaded: _containers.RepeatedCompositeFieldContainer[_fleet_pb2.Commit]
    failures: _containers.RepeatedCompositeFieldContainer[StoreFailure]
    damage: str
    last_revisions: _containers.ScalarMap[str, int]
    follows: bool
    remote: _containers.RepeatedCompositeFieldContainer[_fleet_pb2.Replica]
    refusal: _fleet_pb2.Failure
    outage: _fleet_pb2.Failure
    transfer: _fleet_pb2.Transfer
    edges: _containers.RepeatedCompositeFieldContainer[RemoteEdges]
    opening: bool
    def __init__(self, stored: _Optional[_Iterable[_Union[_fleet_pb2.Commit, _Mapping]]] = ..., loaded: _Optional[_Iterable[_Union[_fleet_pb2.Commit, _Mapping]]] = ..., failures: _Optional[_Iterable[_Union[StoreFailure, _Mapping]]] = ..., damage: _Optional[str] = ..., last_revisions: _Optional[_Mapping[str, int]] = ..., follows: bool = ..., remote: _Optional[_Iterable[_Union[_fleet_pb2.Replica, _Mapping]]] = ..., refusal: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ..., outage: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ..., transfer: _Optional[_Union[_fleet_pb2.Transfer, _Mapping]] = ..., edges: _Optional[_Iterable[_Union[RemoteEdges, _Mapping]]] = ..., opening: bool = ...) -> None: ...

class RemoteEdges(_message.Message):
    __slots__ = ("weight_set", "id")
    WEIGHT_SET_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    weight_set: str
    id: str
    def __init__(self, weight_set: _Optional[str] = ..., id: _Optional[str] = ...) -> None: ...

class StoreFailure(_message.Message):
    __slots__ = ("commit", "failure")
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    commit: _fleet_pb2.Commit
    failure: _fleet_pb2.Failure
    def __init__(self, commit: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., failure: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ...) -> None: ...

class PublisherState(_message.Message):
    __slots__ = ("instance", "rank", "world_size", "run", "run_id", "detached", "snapshots", "failure", "weight_set", "proof", "adapter", "refusal", "mover", "replace", "launch", "trial", "lends", "earlier_runs")
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    DETACHED_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_SET_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    MOVER_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_FIELD_NUMBER: _ClassVar[int]
    TRIAL_FIELD_NUMBER: _ClassVar[int]
    LENDS_FIELD_NUMBER: _ClassVar[int]
    EARLIER_RUNS_FIELD_NUMBER: _ClassVar[int]
    instance: str
    rank: int
    world_size: int
    run: str
    run_id: str
    detached: bool
    snapshots: _containers.RepeatedCompositeFieldContainer[Snapshot]
    failure: _fleet_pb2.Failure
    weight_set: str
    proof: Proof
    adapter: bool
    refusal: Refusal
    mover: _transport_pb2.Contact
    replace: bool
    launch: str
    trial: bool
    lends: bool
    earlier_runs: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, instance: _Optional[str] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., run: _Optional[str] = ..., run_id: _Optional[str] = ..., detached: bool = ..., snapshots: _Optional[_Iterable[_Union[Snapshot, _Mapping]]] = ..., failure: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ..., weight_set: _Optional[str] = ..., proof: _Optional[_Union[Proof, _Mapping]] = ..., adapter: bool = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., mover: _Optional[_Union[_transport_pb2.Contact, _Mapping]] = ..., replace: bool = ..., launch: _Optional[str] = ..., trial: bool = ..., lends: bool = ..., earlier_runs: _Optional[_Iterable[str]] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("version", "failure")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    version: int
    failure: _fleet_pb2.Failure
    def __init__(self, version: _Optional[int] = ..., failure: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ...) -> None: ...

class Snapshot(_message.Message):
    __slots__ = ("version", "layout", "not_finite", "digests", "elements", "changed", "publish_seconds")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    NOT_FINITE_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    PUBLISH_SECONDS_FIELD_NUMBER: _ClassVar[int]
    version: int
    layout: str
    not_finite: str
    digests: bytes
    elements: int
    changed: int
    publish_seconds: float
    def __init__(self, version: _Optional[int] = ..., layout: _Optional[str] = ..., not_finite: _Optional[str] = ..., digests: _Optional[bytes] = ..., elements: _Optional[int] = ..., changed: _Optional[int] = ..., publish_seconds: _Optional[float] = ...) -> None: ...

class Proof(_message.Message):
    __slots__ = ("manifest", "failure", "has_copies", "digests")
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    HAS_COPIES_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    manifest: str
    failure: _fleet_pb2.Failure
    has_copies: bool
    digests: str
    def __init__(self, manifest: _Optional[str] = ..., failure: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ..., has_copies: bool = ..., digests: _Optional[str] = ...) -> None: ...

class LocalReplicaState(_message.Message):
    __slots__ = ("group", "weight_set", "ranks", "edges", "commit", "complete", "base", "plan", "manifest", "pulled_bytes", "total_bytes", "failure", "rate", "driver", "avoid", "aim", "heard_turn", "verdict")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_SET_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    EDGES_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    PULLED_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    RATE_FIELD_NUMBER: _ClassVar[int]
    DRIVER_FIELD_NUMBER: _ClassVar[int]
    AVOID_FIELD_NUMBER: _ClassVar[int]
    AIM_FIELD_NUMBER: _ClassVar[int]
    HEARD_TURN_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    group: str
    weight_set: str
    ranks: _containers.RepeatedCompositeFieldContainer[RankState]
    edges: str
    commit: _fleet_pb2.Commit
    complete: bool
    base: _fleet_pb2.Commit
    plan: str
    manifest: str
    pulled_bytes: int
    total_bytes: int
    failure: _fleet_pb2.Failure
    rate: float
    driver: DriverState
    avoid: _containers.RepeatedScalarFieldContainer[str]
    aim: int
    heard_turn: int
    verdict: Verdict
    def __init__(self, group: _Optional[str] = ..., weight_set: _Optional[str] = ..., ranks: _Optional[_Iterable[_Union[RankState, _Mapping]]] = ..., edges: _Optional[str] = ..., commit: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., complete: bool = ..., base: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., plan: _Optional[str] = ..., manifest: _Optional[str] = ..., pulled_bytes: _Optional[int] = ..., total_bytes: _Optional[int] = ..., failure: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ..., rate: _Optional[float] = ..., driver: _Optional[_Union[DriverState, _Mapping]] = ..., avoid: _Optional[_Iterable[str]] = ..., aim: _Optional[int] = ..., heard_turn: _Optional[int] = ..., verdict: _Optional[_Union[Verdict, _Mapping]] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("commit", "failure", "unplaced")
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    UNPLACED_FIELD_NUMBER: _ClassVar[int]
    commit: _fleet_pb2.Commit
    failure: _fleet_pb2.Failure
    unplaced: _containers.RepeatedCompositeFieldContainer[Unplaced]
    def __init__(self, commit: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., failure: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ..., unplaced: _Optional[_Iterable[_Union[Unplaced, _Mapping]]] = ...) -> None: ...

class Unplaced(_message.Message):
    __slots__ = ("spans",)
    SPANS_FIELD_NUMBER: _ClassVar[int]
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    def __init__(self, spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ...) -> None: ...

class DriverState(_message.Message):
    __slots__ = ("asking", "finished_turn", "failure", "pause_seconds", "busy", "stopped")
    ASKING_FIELD_NUMBER: _ClassVar[int]
    FINISHED_TURN_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    PAUSE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    STOPPED_FIELD_NUMBER: _ClassVar[int]
    asking: bool
    finished_turn: int
    failure: _fleet_pb2.Failure
    pause_seconds: float
    busy: bool
    stopped: bool
    def __init__(self, asking: bool = ..., finished_turn: _Optional[int] = ..., failure: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ..., pause_seconds: _Optional[float] = ..., busy: bool = ..., stopped: bool = ...) -> None: ...

class RankState(_message.Message):
    __slots__ = ("instance", "rank", "world_size", "direct", "holds", "ready", "taken", "next_call", "ask", "installing", "failure", "last_refit", "finished_turn", "mover", "plugin", "initial_weights", "unplaced", "withdrawn", "asleep")
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    DIRECT_FIELD_NUMBER: _ClassVar[int]
    HOLDS_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    TAKEN_FIELD_NUMBER: _ClassVar[int]
    NEXT_CALL_FIELD_NUMBER: _ClassVar[int]
    ASK_FIELD_NUMBER: _ClassVar[int]
    INSTALLING_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    LAST_REFIT_FIELD_NUMBER: _ClassVar[int]
    FINISHED_TURN_FIELD_NUMBER: _ClassVar[int]
    MOVER_FIELD_NUMBER: _ClassVar[int]
    PLUGIN_FIELD_NUMBER: _ClassVar[int]
    INITIAL_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    UNPLACED_FIELD_NUMBER: _ClassVar[int]
    WITHDRAWN_FIELD_NUMBER: _ClassVar[int]
    ASLEEP_FIELD_NUMBER: _ClassVar[int]
    instance: str
    rank: int
    world_size: int
    direct: bool
    holds: _fleet_pb2.Commit
    ready: _fleet_pb2.Commit
    taken: Decision
    next_call: int
    ask: Ask
    installing: bool
    failure: _fleet_pb2.Failure
    last_refit: _fleet_pb2.Refit
    finished_turn: int
    mover: _transport_pb2.Contact
    plugin: bool
    initial_weights: bool
    unplaced: _containers.RepeatedCompositeFieldContainer[Span]
    withdrawn: bool
    asleep: bool
    def __init__(self, instance: _Optional[str] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., direct: bool = ..., holds: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., ready: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., taken: _Optional[_Union[Decision, _Mapping]] = ..., next_call: _Optional[int] = ..., ask: _Optional[_Union[Ask, _Mapping]] = ..., installing: bool = ..., failure: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ..., last_refit: _Optional[_Union[_fleet_pb2.Refit, _Mapping]] = ..., finished_turn: _Optional[int] = ..., mover: _Optional[_Union[_transport_pb2.Contact, _Mapping]] = ..., plugin: bool = ..., initial_weights: bool = ..., unplaced: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., withdrawn: bool = ..., asleep: bool = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("start", "stop", "first")
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    start: int
    stop: int
    first: str
    def __init__(self, start: _Optional[int] = ..., stop: _Optional[int] = ..., first: _Optional[str] = ...) -> None: ...

class Ask(_message.Message):
    __slots__ = ("serial", "call", "version", "run")
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    serial: int
    call: int
    version: int
    run: str
    def __init__(self, serial: _Optional[int] = ..., call: _Optional[int] = ..., version: _Optional[int] = ..., run: _Optional[str] = ...) -> None: ...

class Decision(_message.Message):
    __slots__ = ("turn", "call", "commit")
    TURN_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    turn: int
    call: int
    commit: _fleet_pb2.Commit
    def __init__(self, turn: _Optional[int] = ..., call: _Optional[int] = ..., commit: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("serial", "decision", "failure")
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    DECISION_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    serial: int
    decision: Decision
    failure: _fleet_pb2.Failure
    def __init__(self, serial: _Optional[int] = ..., decision: _Optional[_Union[Decision, _Mapping]] = ..., failure: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ...) -> None: ...

class View(_message.Message):
    __slots__ = ("commits", "policy", "publishers", "replicas", "settling", "life", "store", "held", "signature", "partial", "sets", "signatures", "gone_publishers", "gone_replicas")
    class PublishersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: PublisherView
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[PublisherView, _Mapping]] = ...) -> None: ...
    class StoreEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: StoreView
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[StoreView, _Mapping]] = ...) -> None: ...
    class SignaturesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    COMMITS_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    PUBLISHERS_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    SETTLING_FIELD_NUMBER: _ClassVar[int]
    LIFE_FIELD_NUMBER: _ClassVar[int]
    STORE_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    SETS_FIELD_NUMBER: _ClassVar[int]
    SIGNATURES_FIELD_NUMBER: _ClassVar[int]
    GONE_PUBLISHERS_FIELD_NUMBER: _ClassVar[int]
    GONE_REPLICAS_FIELD_NUMBER: _ClassVar[int]
    commits: _containers.RepeatedCompositeFieldContainer[_fleet_pb2.Commit]
    policy: _fleet_pb2.Policy
    publishers: _containers.MessageMap[str, PublisherView]
    replicas: _containers.RepeatedCompositeFieldContainer[LocalReplicaView]
    settling: bool
    life: float
    store: _containers.MessageMap[str, StoreView]
    held: _containers.RepeatedCompositeFieldContainer[_fleet_pb2.Commit]
    signature: bytes
    partial: bool
    sets: _containers.RepeatedScalarFieldContainer[str]
    signatures: _containers.ScalarMap[str, bytes]
    gone_publishers: _containers.RepeatedScalarFieldContainer[str]
    gone_replicas: _containers.RepeatedCompositeFieldContainer[LocalReplicaView]
    def __init__(self, commits: _Optional[_Iterable[_Union[_fleet_pb2.Commit, _Mapping]]] = ..., policy: _Optional[_Union[_fleet_pb2.Policy, _Mapping]] = ..., publishers: _Optional[_Mapping[str, PublisherView]] = ..., replicas: _Optional[_Iterable[_Union[LocalReplicaView, _Mapping]]] = ..., settling: bool = ..., life: _Optional[float] = ..., store: _Optional[_Mapping[str, StoreView]] = ..., held: _Optional[_Iterable[_Union[_fleet_pb2.Commit, _Mapping]]] = ..., signature: _Optional[bytes] = ..., partial: bool = ..., sets: _Optional[_Iterable[str]] = ..., signatures: _Optional[_Mapping[str, bytes]] = ..., gone_publishers: _Optional[_Iterable[str]] = ..., gone_replicas: _Optional[_Iterable[_Union[LocalReplicaView, _Mapping]]] = ...) -> None: ...

class StoreView(_message.Message):
    __slots__ = ("oldest", "newest", "replicas_first", "wanted", "target", "awaited", "in_use", "edges", "removed")
    OLDEST_FIELD_NUMBER: _ClassVar[int]
    NEWEST_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIRST_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    AWAITED_FIELD_NUMBER: _ClassVar[int]
    IN_USE_FIELD_NUMBER: _ClassVar[int]
    EDGES_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    oldest: _fleet_pb2.Commit
    newest: _fleet_pb2.Commit
    replicas_first: bool
    wanted: _fleet_pb2.Commit
    target: _fleet_pb2.Commit
    awaited: _fleet_pb2.Commit
    in_use: bool
    edges: _containers.RepeatedScalarFieldContainer[str]
    removed: int
    def __init__(self, oldest: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., newest: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., replicas_first: bool = ..., wanted: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., target: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., awaited: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., in_use: bool = ..., edges: _Optional[_Iterable[str]] = ..., removed: _Optional[int] = ...) -> None: ...

class PublisherView(_message.Message):
    __slots__ = ("run_id", "leased", "target", "hold_target", "slow_link", "edges", "unproved", "warning", "refusing", "dismissal", "contested", "unproved_digests", "awaited")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    LEASED_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    HOLD_TARGET_FIELD_NUMBER: _ClassVar[int]
    SLOW_LINK_FIELD_NUMBER: _ClassVar[int]
    EDGES_FIELD_NUMBER: _ClassVar[int]
    UNPROVED_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    REFUSING_FIELD_NUMBER: _ClassVar[int]
    DISMISSAL_FIELD_NUMBER: _ClassVar[int]
    CONTESTED_FIELD_NUMBER: _ClassVar[int]
    UNPROVED_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    AWAITED_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    leased: _containers.RepeatedScalarFieldContainer[int]
    target: int
    hold_target: bool
    slow_link: bool
    edges: _containers.RepeatedScalarFieldContainer[str]
    unproved: _fleet_pb2.Commit
    warning: _fleet_pb2.TrainerWarning
    refusing: bool
    dismissal: _fleet_pb2.Failure
    contested: bool
    unproved_digests: _documents_pb2.Sealed
    awaited: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, run_id: _Optional[str] = ..., leased: _Optional[_Iterable[int]] = ..., target: _Optional[int] = ..., hold_target: bool = ..., slow_link: bool = ..., edges: _Optional[_Iterable[str]] = ..., unproved: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., warning: _Optional[_Union[_fleet_pb2.TrainerWarning, _Mapping]] = ..., refusing: bool = ..., dismissal: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ..., contested: bool = ..., unproved_digests: _Optional[_Union[_documents_pb2.Sealed, _Mapping]] = ..., awaited: _Optional[_Iterable[int]] = ...) -> None: ...

class LocalReplicaView(_message.Message):
    __slots__ = ("group", "weight_set", "target", "route", "answers", "decision", "pending", "owing", "due", "ready", "waiting_for", "lag", "ranks", "aim", "driven_elsewhere", "unheard", "companions", "trial", "dismissal", "removed", "nothing_to_pull")
    class AnswersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Answer
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Answer, _Mapping]] = ...) -> None: ...
    GROUP_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_SET_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    DECISION_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    OWING_FIELD_NUMBER: _ClassVar[int]
    DUE_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    LAG_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    AIM_FIELD_NUMBER: _ClassVar[int]
    DRIVEN_ELSEWHERE_FIELD_NUMBER: _ClassVar[int]
    UNHEARD_FIELD_NUMBER: _ClassVar[int]
    COMPANIONS_FIELD_NUMBER: _ClassVar[int]
    TRIAL_FIELD_NUMBER: _ClassVar[int]
    DISMISSAL_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    NOTHING_TO_PULL_FIELD_NUMBER: _ClassVar[int]
    group: str
    weight_set: str
    target: _fleet_pb2.Commit
    route: Route
    answers: _containers.MessageMap[str, Answer]
    decision: Decision
    pending: bool
    owing: _containers.RepeatedScalarFieldContainer[str]
    due: bool
    ready: bool
    waiting_for: str
    lag: int
    ranks: _containers.RepeatedScalarFieldContainer[str]
    aim: int
    driven_elsewhere: bool
    unheard: bool
    companions: _containers.RepeatedScalarFieldContainer[str]
    trial: _fleet_pb2.Commit
    dismissal: _fleet_pb2.Failure
    removed: bool
    nothing_to_pull: bool
    def __init__(self, group: _Optional[str] = ..., weight_set: _Optional[str] = ..., target: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., route: _Optional[_Union[Route, _Mapping]] = ..., answers: _Optional[_Mapping[str, Answer]] = ..., decision: _Optional[_Union[Decision, _Mapping]] = ..., pending: bool = ..., owing: _Optional[_Iterable[str]] = ..., due: bool = ..., ready: bool = ..., waiting_for: _Optional[str] = ..., lag: _Optional[int] = ..., ranks: _Optional[_Iterable[str]] = ..., aim: _Optional[int] = ..., driven_elsewhere: bool = ..., unheard: bool = ..., companions: _Optional[_Iterable[str]] = ..., trial: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., dismissal: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ..., removed: bool = ..., nothing_to_pull: bool = ...) -> None: ...

class Route(_message.Message):
    __slots__ = ("plan", "parent", "same_base", "ranks", "documents")
    class RanksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Holding
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Holding, _Mapping]] = ...) -> None: ...
    PLAN_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    SAME_BASE_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    DOCUMENTS_FIELD_NUMBER: _ClassVar[int]
    plan: str
    parent: Holding
    same_base: bool
    ranks: _containers.MessageMap[int, Holding]
    documents: _containers.RepeatedCompositeFieldContainer[_documents_pb2.Sealed]
    def __init__(self, plan: _Optional[str] = ..., parent: _Optional[_Union[Holding, _Mapping]] = ..., same_base: bool = ..., ranks: _Optional[_Mapping[int, Holding]] = ..., documents: _Optional[_Iterable[_Union[_documents_pb2.Sealed, _Mapping]]] = ...) -> None: ...

class Holding(_message.Message):
    __slots__ = ("contact", "label", "tile_set", "trainer_rank", "in_rank", "crosses", "stored")
    CONTACT_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    TILE_SET_FIELD_NUMBER: _ClassVar[int]
    TRAINER_RANK_FIELD_NUMBER: _ClassVar[int]
    IN_RANK_FIELD_NUMBER: _ClassVar[int]
    CROSSES_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    contact: _transport_pb2.Contact
    label: str
    tile_set: str
    trainer_rank: int
    in_rank: bool
    crosses: str
    stored: bool
    def __init__(self, contact: _Optional[_Union[_transport_pb2.Contact, _Mapping]] = ..., label: _Optional[str] = ..., tile_set: _Optional[str] = ..., trainer_rank: _Optional[int] = ..., in_rank: bool = ..., crosses: _Optional[str] = ..., stored: bool = ...) -> None: ...

class FindHoldersRequest(_message.Message):
    __slots__ = ("commit", "agent")
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    commit: _fleet_pb2.Commit
    agent: str
    def __init__(self, commit: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., agent: _Optional[str] = ...) -> None: ...

class FindHoldersResponse(_message.Message):
    __slots__ = ("holdings",)
    HOLDINGS_FIELD_NUMBER: _ClassVar[int]
    holdings: _containers.RepeatedCompositeFieldContainer[Holding]
    def __init__(self, holdings: _Optional[_Iterable[_Union[Holding, _Mapping]]] = ...) -> None: ...

class FetchRequest(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, ids: _Optional[_Iterable[str]] = ...) -> None: ...

class FetchResponse(_message.Message):
    __slots__ = ("document",)
    DOCUMENT_FIELD_NUMBER: _ClassVar[int]
    document: _documents_pb2.Sealed
    def __init__(self, document: _Optional[_Union[_documents_pb2.Sealed, _Mapping]] = ...) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ("partial", "history")
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    partial: bool
    history: bool
    def __init__(self, partial: bool = ..., history: bool = ...) -> None: ...

class WatchResponse(_message.Message):
    __slots__ = ("fleet", "partial", "gone_sets")
    FLEET_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    GONE_SETS_FIELD_NUMBER: _ClassVar[int]
    fleet: _fleet_pb2.Fleet
    partial: bool
    gone_sets: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, fleet: _Optional[_Union[_fleet_pb2.Fleet, _Mapping]] = ..., partial: bool = ..., gone_sets: _Optional[_Iterable[str]] = ...) -> None: ...

class WaitRequest(_message.Message):
    __slots__ = ("version", "state", "min_replicas", "timeout_seconds", "publisher", "weight_set", "run", "reports", "traces")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    MIN_REPLICAS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PUBLISHER_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_SET_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    REPORTS_FIELD_NUMBER: _ClassVar[int]
    TRACES_FIELD_NUMBER: _ClassVar[int]
    version: int
    state: str
    min_replicas: int
    timeout_seconds: float
    publisher: str
    weight_set: str
    run: str
    reports: bool
    traces: bool
    def __init__(self, version: _Optional[int] = ..., state: _Optional[str] = ..., min_replicas: _Optional[int] = ..., timeout_seconds: _Optional[float] = ..., publisher: _Optional[str] = ..., weight_set: _Optional[str] = ..., run: _Optional[str] = ..., reports: bool = ..., traces: bool = ...) -> None: ...

class WaitResponse(_message.Message):
    __slots__ = ("reached", "commit", "serving", "dropped", "failure", "waiting_for", "unstored", "held", "changed_share", "publish_seconds", "reports", "moments", "removed")
    class ReportsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _fleet_pb2.Refit
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_fleet_pb2.Refit, _Mapping]] = ...) -> None: ...
    class MomentsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Moments
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Moments, _Mapping]] = ...) -> None: ...
    REACHED_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    SERVING_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    UNSTORED_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    CHANGED_SHARE_FIELD_NUMBER: _ClassVar[int]
    PUBLISH_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REPORTS_FIELD_NUMBER: _ClassVar[int]
    MOMENTS_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    reached: bool
    commit: _fleet_pb2.Commit
    serving: _containers.RepeatedScalarFieldContainer[str]
    dropped: _containers.RepeatedScalarFieldContainer[str]
    failure: _fleet_pb2.Failure
    waiting_for: str
    unstored: bool
    held: bool
    changed_share: float
    publish_seconds: float
    reports: _containers.MessageMap[str, _fleet_pb2.Refit]
    moments: _containers.MessageMap[str, Moments]
    removed: bool
    def __init__(self, reached: bool = ..., commit: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., serving: _Optional[_Iterable[str]] = ..., dropped: _Optional[_Iterable[str]] = ..., failure: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ..., waiting_for: _Optional[str] = ..., unstored: bool = ..., held: bool = ..., changed_share: _Optional[float] = ..., publish_seconds: _Optional[float] = ..., reports: _Optional[_Mapping[str, _fleet_pb2.Refit]] = ..., moments: _Optional[_Mapping[str, Moments]] = ..., removed: bool = ...) -> None: ...

class Moments(_message.Message):
    __slots__ = ("staged_seconds_ago", "served_seconds_ago")
    STAGED_SECONDS_AGO_FIELD_NUMBER: _ClassVar[int]
    SERVED_SECONDS_AGO_FIELD_NUMBER: _ClassVar[int]
    staged_seconds_ago: float
    served_seconds_ago: float
    def __init__(self, staged_seconds_ago: _Optional[float] = ..., served_seconds_ago: _Optional[float] = ...) -> None: ...

class RemoveRequest(_message.Message):
    __slots__ = ("weight_set", "removal", "timeout_seconds")
    WEIGHT_SET_FIELD_NUMBER: _ClassVar[int]
    REMOVAL_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    weight_set: str
    removal: _fleet_pb2.Removal
    timeout_seconds: float
    def __init__(self, weight_set: _Optional[str] = ..., removal: _Optional[_Union[_fleet_pb2.Removal, _Mapping]] = ..., timeout_seconds: _Optional[float] = ...) -> None: ...

class RemoveResponse(_message.Message):
    __slots__ = ("removal", "waiting_for", "failure")
    REMOVAL_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    removal: _fleet_pb2.Removal
    waiting_for: str
    failure: _fleet_pb2.Failure
    def __init__(self, removal: _Optional[_Union[_fleet_pb2.Removal, _Mapping]] = ..., waiting_for: _Optional[str] = ..., failure: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ...) -> None: ...

class SetPolicyRequest(_message.Message):
    __slots__ = ("policy",)
    POLICY_FIELD_NUMBER: _ClassVar[int]
    policy: _fleet_pb2.Policy
    def __init__(self, policy: _Optional[_Union[_fleet_pb2.Policy, _Mapping]] = ...) -> None: ...

class SetPolicyResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
