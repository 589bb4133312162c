"""What both ends of a connection agree on: the handshake, the clocks, the limits and failures."""

from collections.abc import Iterable
from importlib import metadata
from itertools import islice
from typing import TypeVar
from urllib.parse import quote

from google.protobuf.message import Message

from kuberefit import errors
from kuberefit.v1.fleet_pb2 import Commit, Failure, Fleet, Policy, Refit, Replica, ReplicaState
from kuberefit.v1.rendezvous_pb2 import Ask, RankState

# Ranks, agents and the rendezvous must all speak the same.
PROTOCOL = 4
# Watch, Wait and SetPolicy are the same in every release, so an operator or a client can use any.
OBSERVER_PROTOCOL = 1
SERVICE = "kuberefit.v1.RendezvousService"
SERVER_NAME = "kuberefit-rendezvous"

HEARTBEAT_SECONDS = 1.5
# An agent that is silent for this long has lost its session and its leases.
LEASE_SECONDS = 8.0
DEFAULT_TIMEOUT = 300.0
# The name of the default weight set in messages.
DEFAULT_SET = ""
# What users call that set, and the set that engines take into their draft models.
DEFAULT_NAME, DRAFT_SET = "default", "draft"
# As a decision's call: whichever each rank makes next.
NEXT_CALL = -1

MAX_MESSAGE_BYTES = 256 << 20
MAX_VERSION = (1 << 63) - 1
MAX_WORLD_SIZE = 1 << 16
MAX_REPLICAS = (1 << 32) - 1
MAX_RANKS_PER_AGENT = 1024
MAX_RETAIN = 64
MAX_TENSORS = 1 << 21
MAX_DIMS = 8
MAX_TENSOR_BYTES = 1 << 40
MAX_NAME_LENGTH = 1024
MAX_FAILURE_LENGTH = 4096
MAX_WEIGHT_SETS = 1024
# How many removals a job and its store remember, for those who were away at the time.
MAX_REMOVALS = MAX_WEIGHT_SETS
# For each weight set of a store.
MAX_STORED_REVISIONS = 1000

GRPC_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    # A peer that has vanished must not leave a stream open for ever.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]

# Identifies a commit, and sorts commits in time. Its revision does neither: a restarted rendezvous
# may have to raise it.
Key = tuple[str, int]

M = TypeVar("M", bound=Message)


def release() -> str:
    return metadata.version("kuberefit")


def mismatch(us: str, them: str, their_release: str, their_protocol: object) -> str:
    return (
        f"kuberefit {release()} (protocol {PROTOCOL}) in {us} cannot work with kuberefit "
        f"{their_release:.40} (protocol {their_protocol!s:.10}) in {them}. Install the same "
        "release in both."
    )


def bearer(token: str) -> str:
    return f"Bearer {quote(token, safe='')}"


def key(commit: Commit) -> Key | None:
    return (commit.run_id, commit.version) if commit.run_id else None


def asks_for(ask: Ask, commit: Commit) -> bool:
    """Tell whether a call of update() that names a version may be given that commit."""
    return ask.version == commit.version and ask.run in ("", commit.run)


def replica_tiles(weight_set: str, group: str) -> str:
    """Name a local replica's TileSet for peers. A trainer's goes by its instance."""
    return f"{quote(weight_set, safe='')}/{group}"


def loaded_tiles(weight_set: str) -> str:
    """Name for peers the revisions that `kuberefit store` has in memory."""
    return replica_tiles(weight_set, "loaded")


def pulls_itself(rank: RankState) -> bool:
    """Tell whether it pulls its whole tiles, and needs only patches of its agent."""
    return rank.direct or rank.HasField("mover")


def own_tiles(instance: str) -> str:
    """Name for peers the TileSet that a rank serves itself."""
    return f"{instance}.own"


def copy(message: M) -> M:
    clone = type(message)()
    clone.CopyFrom(message)
    return clone


def target_of(policy: Policy, weight_set: str) -> int:
    if weight_set == DEFAULT_SET:
        return policy.target_revision
    return policy.target_revisions.get(weight_set, 0)


def pin_of(policy: Policy, weight_set: str) -> int | None:
    return policy.pin_revision or None if weight_set == DEFAULT_SET else None


def is_held(policy: Policy, weight_set: str) -> bool:
    """Tell whether the set's target stays where it is. A pin concerns only the default set."""
    return policy.hold_target if weight_set == DEFAULT_SET else policy.suspend


def removed_up_to(policy: Policy, weight_set: str) -> int:
    """Return the revision up to which a set of that name has been removed, or 0."""
    return policy.removed[weight_set].revision if weight_set in policy.removed else 0


def removal_of(weight_set: str) -> errors.RefitError:
    return errors.RefitError(
        f"The weight set {weight_set} has been removed from the job. To use its name again, close "
        "its Publishers and Receivers, and make new ones."
    )


_FOLLOWS = "?follows"


def control_url(path: str, follows: bool) -> str:
    """Name the socket of an engine's server, for a rank to give its agent as `control`.

    A server that `follows` the job is driven also where the job's spec names no engine.
    """
    return f"unix://{path}{_FOLLOWS if follows else ''}"


def control_socket(control: str) -> str:
    """Return the socket's path, or "" if the engine is reached over HTTP."""
    is_socket = control.startswith("unix://")
    return control.removeprefix("unix://").removesuffix(_FOLLOWS) if is_socket else ""


def follows_the_job(control: str) -> bool:
    return control.endswith(_FOLLOWS)


def agents_install(policy: Policy, follows: bool) -> bool:
    """Tell whether its agent has an engine install, so that nobody else needs to."""
    return not policy.manual_install and (follows or policy.engine not in ("", "custom"))


def is_the_model(commit: Commit) -> bool:
    """Tell whether it becomes an engine's label, which an adapter's or a draft's does not."""
    return commit.weight_set == DEFAULT_SET and not commit.adapter


def timeout_of(policy: Policy) -> float:
    return policy.timeout_seconds or DEFAULT_TIMEOUT


def require(condition: object, problem: str) -> None:
    if not condition:
        raise errors.InvalidMessage(f"Refused a message: {problem}.")


def require_names(*names: str) -> None:
    require(max(map(len, names)) <= MAX_NAME_LENGTH, f"a name is over {MAX_NAME_LENGTH} characters")


def require_rank(rank: int, world_size: int) -> None:
    require(
        0 <= rank < world_size <= MAX_WORLD_SIZE,
        f"rank {rank} of {world_size} is not valid (the limit is {MAX_WORLD_SIZE} ranks)",
    )


_TRANSIENT = (
    errors.TransferFailed,
    errors.VersionGone,
    errors.Unreachable,
    errors.RefitTimeout,
    errors.OutOfSharedMemory,
)
_NEED_REMEDY = (errors.IncompleteRefit, errors.UnsupportedReshard, errors.OutOfSharedMemory)


def to_failure(error: BaseException, transient: bool | None = None) -> Failure:
    """Turn an error into a message. By default its class says whether it is transient."""
    public = [kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__]
    if not public:
        return to_failure(errors.RefitError(f"{type(error).__name__}: {error}"), transient)
    return Failure(
        reason=public[0].__name__,
        message=str(error)[:MAX_FAILURE_LENGTH],
        transient=isinstance(error, _TRANSIENT) if transient is None else transient,
    )


def to_error(failure: Failure) -> errors.RefitError:
    kind = getattr(errors, failure.reason, None)
    if isinstance(kind, type) and issubclass(kind, errors.RefitError):
        return kind(failure.message)
    return errors.RefitError(failure.message)


def needs_remedy(failure: Failure) -> bool:
    """Tell whether somebody has to change something, so that callers should stop waiting."""
    return isinstance(to_error(failure), _NEED_REMEDY)


SHOWN = 5


def state_name(state: int) -> str:
    return ReplicaState.Name(state).removeprefix("REPLICA_STATE_").lower()


def some(items: Iterable[object]) -> str:
    first = [str(item) for item in islice(items, SHOWN + 1)]
    return ", ".join(first[:SHOWN]) + (" and more" if len(first) > SHOWN else "")


def install_path(refits: Iterable[Refit]) -> tuple[str, str]:
    """Say how these installs wrote their tiles, "patch", "whole" or "mixed", and why."""
    refits = list(refits)
    worst = max(refits, key=lambda refit: refit.rewritten_bytes, default=Refit())
    if not worst.rewritten_bytes:
        return "patch" if any(refit.patched_bytes for refit in refits) else "", ""
    return "mixed" if any(r.patched_bytes for r in refits) else "whole", worst.rewrite_reason


def time_taken(refit: Refit) -> tuple[float, str]:
    """Return the seconds of a replica's refit, and the stage that took most of them.

    What the stages do not explain of its pause is the engine's own, as for a cache's reset.
    """
    stages = {**refit.stages, "engine": max(refit.pause_seconds - refit.seconds, 0)}
    return sum(stages.values()), max(sorted(stages), key=lambda name: stages[name])


def slowest_first(fleet: Fleet) -> list[Replica]:
    """List the replicas that have had a refit, by how long the last one took."""
    refitted = (each for each in every_replica(fleet) if each.last_refit.commit.revision)
    return sorted(refitted, key=lambda each: -time_taken(each.last_refit)[0])


def every_replica(fleet: Fleet) -> list[Replica]:
    """List a set's replicas, and then those of the jobs that follow its store."""
    return [*fleet.replicas, *(replica for store in fleet.stores for replica in store.remote)]


def store_problem(fleet: Fleet) -> str:
    return next(filter(None, (each.failure.message or each.damage for each in fleet.stores)), "")
