"""What both ends of a connection agree on: the handshake, the clocks and the limits."""

from typing import TypeVar
from urllib.parse import quote

from google.protobuf.message import Message

from kuberefit import errors
from kuberefit.v1.fleet_pb2 import Commit, Failure, Policy

PROTOCOL = 1
# A release also speaks with the one before it and the one after it.
ACCEPTED_PROTOCOLS = range(PROTOCOL - 1 or 1, PROTOCOL + 2)
SERVICE = "kuberefit.v1.RendezvousService"
SERVER_NAME = "kuberefit-rendezvous"

HEARTBEAT_SECONDS = 1.5
# An agent that is silent for this long has lost its session and its leases.
LEASE_SECONDS = 8.0
DEFAULT_TIMEOUT = 300.0

MAX_MESSAGE_BYTES = 256 << 20
MAX_WORLD_SIZE = 1 << 16
MAX_RANKS_PER_AGENT = 1024
MAX_RETAIN = 64
MAX_TENSORS = 1 << 21
MAX_DIMS = 8
MAX_TENSOR_BYTES = 1 << 40
MAX_NAME_LENGTH = 1024
MAX_FAILURE_LENGTH = 4096

GRPC_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    # A peer that has vanished must not leave a stream open for ever.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]

# A replica that fails in one of these ways will fail again, so callers are told at once.
LASTING = {"IncompleteRefit", "UnsupportedReshard", "OutOfSharedMemory"}

# Identifies a commit, and sorts commits in time. Its revision does neither: a restarted rendezvous
# may have to raise it.
Key = tuple[str, int]

M = TypeVar("M", bound=Message)


def bearer(token: str) -> str:
    return f"Bearer {quote(token, safe='')}"


def key(commit: Commit) -> Key | None:
    return (commit.run_id, commit.version) if commit.run_id else None


def copy(message: M) -> M:
    clone = type(message)()
    clone.CopyFrom(message)
    return clone


def timeout_of(policy: Policy) -> float:
    return policy.timeout_seconds or DEFAULT_TIMEOUT


def to_failure(error: BaseException) -> Failure:
    if isinstance(error, errors.RefitError):
        return Failure(reason=type(error).__name__, message=str(error)[:MAX_FAILURE_LENGTH])
    return to_failure(errors.RefitError(f"{type(error).__name__}: {error}"))


def to_error(failure: Failure) -> errors.RefitError:
    kind = getattr(errors, failure.reason, None)
    if isinstance(kind, type) and issubclass(kind, errors.RefitError):
        return kind(failure.message)
    return errors.RefitError(failure.message)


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
