from kuberefit.v1 import documents_pb2 as _documents_pb2
from kuberefit.v1 import fleet_pb2 as _fleet_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class JoinRequest(_message.Message):
    __slots__ = ("hello", "documents", "state")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    DOCUMENTS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    documents: _containers.RepeatedCompositeFieldContainer[_documents_pb2.Sealed]
    state: AgentState
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., documents: _Optional[_Iterable[_Union[_documents_pb2.Sealed, _Mapping]]] = ..., state: _Optional[_Union[AgentState, _Mapping]] = ...) -> None: ...

class JoinResponse(_message.Message):
    __slots__ = ("view",)
    VIEW_FIELD_NUMBER: _ClassVar[int]
    view: View
    def __init__(self, view: _Optional[_Union[View, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("agent", "pod", "commits", "policy")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    POD_FIELD_NUMBER: _ClassVar[int]
    COMMITS_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    agent: str
    pod: str
    commits: _containers.RepeatedCompositeFieldContainer[_fleet_pb2.Commit]
    policy: _fleet_pb2.Policy
    def __init__(self, agent: _Optional[str] = ..., pod: _Optional[str] = ..., commits: _Optional[_Iterable[_Union[_fleet_pb2.Commit, _Mapping]]] = ..., policy: _Optional[_Union[_fleet_pb2.Policy, _Mapping]] = ...) -> None: ...

class AgentState(_message.Message):
    __slots__ = ("trigger", "endpoint", "publishers", "stages")
    TRIGGER_FIELD_NUMBER: _ClassVar[int]
    ENDPOINT_FIELD_NUMBER: _ClassVar[int]
    PUBLISHERS_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    trigger: int
    endpoint: str
    publishers: _containers.RepeatedCompositeFieldContainer[PublisherState]
    stages: _containers.RepeatedCompositeFieldContainer[StageState]
    def __init__(self, trigger: _Optional[int] = ..., endpoint: _Optional[str] = ..., publishers: _Optional[_Iterable[_Union[PublisherState, _Mapping]]] = ..., stages: _Optional[_Iterable[_Union[StageState, _Mapping]]] = ...) -> None: ...

class PublisherState(_message.Message):
    __slots__ = ("instance", "rank", "world_size", "run", "run_id", "detached", "snapshots", "failure")
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    DETACHED_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    instance: str
    rank: int
    world_size: int
    run: str
    run_id: str
    detached: bool
    snapshots: _containers.RepeatedCompositeFieldContainer[Snapshot]
    failure: _fleet_pb2.Failure
    def __init__(self, instance: _Optional[str] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., run: _Optional[str] = ..., run_id: _Optional[str] = ..., detached: bool = ..., snapshots: _Optional[_Iterable[_Union[Snapshot, _Mapping]]] = ..., failure: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ...) -> None: ...

class Snapshot(_message.Message):
    __slots__ = ("version", "layout", "digests", "placement", "base", "patches", "patch_base", "no_delta")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    PATCHES_FIELD_NUMBER: _ClassVar[int]
    PATCH_BASE_FIELD_NUMBER: _ClassVar[int]
    NO_DELTA_FIELD_NUMBER: _ClassVar[int]
    version: int
    layout: str
    digests: str
    placement: str
    base: int
    patches: str
    patch_base: int
    no_delta: bool
    def __init__(self, version: _Optional[int] = ..., layout: _Optional[str] = ..., digests: _Optional[str] = ..., placement: _Optional[str] = ..., base: _Optional[int] = ..., patches: _Optional[str] = ..., patch_base: _Optional[int] = ..., no_delta: bool = ...) -> None: ...

class StageState(_message.Message):
    __slots__ = ("group", "ranks", "edges", "commit", "placement", "base", "verified", "complete", "pulled_bytes", "total_bytes", "failure", "rate", "driver", "avoid")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    EDGES_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    VERIFIED_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    PULLED_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    RATE_FIELD_NUMBER: _ClassVar[int]
    DRIVER_FIELD_NUMBER: _ClassVar[int]
    AVOID_FIELD_NUMBER: _ClassVar[int]
    group: str
    ranks: _containers.RepeatedCompositeFieldContainer[RankState]
    edges: str
    commit: _fleet_pb2.Commit
    placement: str
    base: int
    verified: int
    complete: bool
    pulled_bytes: int
    total_bytes: int
    failure: _fleet_pb2.Failure
    rate: float
    driver: DriverState
    avoid: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, group: _Optional[str] = ..., ranks: _Optional[_Iterable[_Union[RankState, _Mapping]]] = ..., edges: _Optional[str] = ..., commit: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., placement: _Optional[str] = ..., base: _Optional[int] = ..., verified: _Optional[int] = ..., complete: bool = ..., pulled_bytes: _Optional[int] = ..., total_bytes: _Optional[int] = ..., failure: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ..., rate: _Optional[float] = ..., driver: _Optional[_Union[DriverState, _Mapping]] = ..., avoid: _Optional[_Iterable[str]] = ...) -> None: ...

class DriverState(_message.Message):
    __slots__ = ("asking", "finished_turn", "failure", "pause_seconds", "busy")
    ASKING_FIELD_NUMBER: _ClassVar[int]
    FINISHED_TURN_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    PAUSE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    asking: bool
    finished_turn: int
    failure: _fleet_pb2.Failure
    pause_seconds: float
    busy: bool
    def __init__(self, asking: bool = ..., finished_turn: _Optional[int] = ..., failure: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ..., pause_seconds: _Optional[float] = ..., busy: bool = ...) -> None: ...

class RankState(_message.Message):
    __slots__ = ("instance", "rank", "world_size", "direct", "holds", "ready", "taken", "next_call", "ask", "installing", "failure", "last_refit")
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
    def __init__(self, instance: _Optional[str] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., direct: bool = ..., holds: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., ready: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., taken: _Optional[_Union[Decision, _Mapping]] = ..., next_call: _Optional[int] = ..., ask: _Optional[_Union[Ask, _Mapping]] = ..., installing: bool = ..., failure: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ..., last_refit: _Optional[_Union[_fleet_pb2.Refit, _Mapping]] = ...) -> None: ...

class Ask(_message.Message):
    __slots__ = ("serial", "call", "version")
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    serial: int
    call: int
    version: int
    def __init__(self, serial: _Optional[int] = ..., call: _Optional[int] = ..., version: _Optional[int] = ...) -> None: ...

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
    __slots__ = ("commits", "policy", "runs", "retention", "edges", "stages", "settling")
    class RunsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    COMMITS_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    RETENTION_FIELD_NUMBER: _ClassVar[int]
    EDGES_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    SETTLING_FIELD_NUMBER: _ClassVar[int]
    commits: _containers.RepeatedCompositeFieldContainer[_fleet_pb2.Commit]
    policy: _fleet_pb2.Policy
    runs: _containers.ScalarMap[str, str]
    retention: Retention
    edges: str
    stages: _containers.RepeatedCompositeFieldContainer[StageView]
    settling: bool
    def __init__(self, commits: _Optional[_Iterable[_Union[_fleet_pb2.Commit, _Mapping]]] = ..., policy: _Optional[_Union[_fleet_pb2.Policy, _Mapping]] = ..., runs: _Optional[_Mapping[str, str]] = ..., retention: _Optional[_Union[Retention, _Mapping]] = ..., edges: _Optional[str] = ..., stages: _Optional[_Iterable[_Union[StageView, _Mapping]]] = ..., settling: bool = ...) -> None: ...

class Retention(_message.Message):
    __slots__ = ("leased", "target", "hold_target", "slowest_rate")
    LEASED_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    HOLD_TARGET_FIELD_NUMBER: _ClassVar[int]
    SLOWEST_RATE_FIELD_NUMBER: _ClassVar[int]
    leased: _containers.RepeatedCompositeFieldContainer[_fleet_pb2.Commit]
    target: _fleet_pb2.Commit
    hold_target: bool
    slowest_rate: float
    def __init__(self, leased: _Optional[_Iterable[_Union[_fleet_pb2.Commit, _Mapping]]] = ..., target: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., hold_target: bool = ..., slowest_rate: _Optional[float] = ...) -> None: ...

class StageView(_message.Message):
    __slots__ = ("group", "target", "route", "answers", "decision", "pending", "due", "ready", "waiting_for", "lag", "ranks")
    class AnswersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Answer
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Answer, _Mapping]] = ...) -> None: ...
    GROUP_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    DECISION_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    DUE_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    LAG_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    group: str
    target: _fleet_pb2.Commit
    route: Route
    answers: _containers.MessageMap[str, Answer]
    decision: Decision
    pending: bool
    due: bool
    ready: bool
    waiting_for: str
    lag: int
    ranks: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, group: _Optional[str] = ..., target: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., route: _Optional[_Union[Route, _Mapping]] = ..., answers: _Optional[_Mapping[str, Answer]] = ..., decision: _Optional[_Union[Decision, _Mapping]] = ..., pending: bool = ..., due: bool = ..., ready: bool = ..., waiting_for: _Optional[str] = ..., lag: _Optional[int] = ..., ranks: _Optional[_Iterable[str]] = ...) -> None: ...

class Route(_message.Message):
    __slots__ = ("placement", "parent", "readers", "followed")
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    READERS_FIELD_NUMBER: _ClassVar[int]
    FOLLOWED_FIELD_NUMBER: _ClassVar[int]
    placement: str
    parent: Holding
    readers: int
    followed: bool
    def __init__(self, placement: _Optional[str] = ..., parent: _Optional[_Union[Holding, _Mapping]] = ..., readers: _Optional[int] = ..., followed: bool = ...) -> None: ...

class Holding(_message.Message):
    __slots__ = ("agent", "label", "endpoint", "placement", "base", "part", "verified", "patches", "patch_base", "no_delta")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    ENDPOINT_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    VERIFIED_FIELD_NUMBER: _ClassVar[int]
    PATCHES_FIELD_NUMBER: _ClassVar[int]
    PATCH_BASE_FIELD_NUMBER: _ClassVar[int]
    NO_DELTA_FIELD_NUMBER: _ClassVar[int]
    agent: str
    label: str
    endpoint: str
    placement: str
    base: int
    part: int
    verified: int
    patches: str
    patch_base: int
    no_delta: bool
    def __init__(self, agent: _Optional[str] = ..., label: _Optional[str] = ..., endpoint: _Optional[str] = ..., placement: _Optional[str] = ..., base: _Optional[int] = ..., part: _Optional[int] = ..., verified: _Optional[int] = ..., patches: _Optional[str] = ..., patch_base: _Optional[int] = ..., no_delta: bool = ...) -> None: ...

class OpenRequest(_message.Message):
    __slots__ = ("commit",)
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    commit: _fleet_pb2.Commit
    def __init__(self, commit: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ...) -> None: ...

class OpenResponse(_message.Message):
    __slots__ = ("documents", "holdings")
    DOCUMENTS_FIELD_NUMBER: _ClassVar[int]
    HOLDINGS_FIELD_NUMBER: _ClassVar[int]
    documents: _containers.RepeatedCompositeFieldContainer[_documents_pb2.Sealed]
    holdings: _containers.RepeatedCompositeFieldContainer[Holding]
    def __init__(self, documents: _Optional[_Iterable[_Union[_documents_pb2.Sealed, _Mapping]]] = ..., holdings: _Optional[_Iterable[_Union[Holding, _Mapping]]] = ...) -> None: ...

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
    __slots__ = ()
    def __init__(self) -> None: ...

class WatchResponse(_message.Message):
    __slots__ = ("fleet",)
    FLEET_FIELD_NUMBER: _ClassVar[int]
    fleet: _fleet_pb2.Fleet
    def __init__(self, fleet: _Optional[_Union[_fleet_pb2.Fleet, _Mapping]] = ...) -> None: ...

class WaitRequest(_message.Message):
    __slots__ = ("version", "state", "min_replicas", "timeout_seconds", "publisher")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    MIN_REPLICAS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PUBLISHER_FIELD_NUMBER: _ClassVar[int]
    version: int
    state: str
    min_replicas: int
    timeout_seconds: float
    publisher: str
    def __init__(self, version: _Optional[int] = ..., state: _Optional[str] = ..., min_replicas: _Optional[int] = ..., timeout_seconds: _Optional[float] = ..., publisher: _Optional[str] = ...) -> None: ...

class WaitResponse(_message.Message):
    __slots__ = ("reached", "commit", "serving", "dropped", "failure", "waiting_for")
    REACHED_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    SERVING_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    reached: bool
    commit: _fleet_pb2.Commit
    serving: _containers.RepeatedScalarFieldContainer[str]
    dropped: _containers.RepeatedScalarFieldContainer[str]
    failure: _fleet_pb2.Failure
    waiting_for: str
    def __init__(self, reached: bool = ..., commit: _Optional[_Union[_fleet_pb2.Commit, _Mapping]] = ..., serving: _Optional[_Iterable[str]] = ..., dropped: _Optional[_Iterable[str]] = ..., failure: _Optional[_Union[_fleet_pb2.Failure, _Mapping]] = ..., waiting_for: _Optional[str] = ...) -> None: ...

class SetPolicyRequest(_message.Message):
    __slots__ = ("policy",)
    POLICY_FIELD_NUMBER: _ClassVar[int]
    policy: _fleet_pb2.Policy
    def __init__(self, policy: _Optional[_Union[_fleet_pb2.Policy, _Mapping]] = ...) -> None: ...

class SetPolicyResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
