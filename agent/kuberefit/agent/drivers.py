"""How an agent has an engine install versions: in one call, which the engine's side carries out.

vLLM and SGLang take the call on a Unix socket that the plugin opens in their server. A call and its
answer are one line of JSON each. TensorRT-LLM takes it over HTTP.
"""

import hmac
import json
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from http.client import HTTPException
from typing import Any, NamedTuple, Self
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from google.protobuf.json_format import MessageToDict, ParseDict

from kuberefit.errors import InstallFailed, RefitError, RefitTimeout, Unauthorized, Unreachable
from kuberefit.net import NAME
from kuberefit.net.protocol import control_socket, to_error, to_failure
from kuberefit.v1.fleet_pb2 import Commit, Failure, Policy

LONGEST_MESSAGE = 1 << 24
_LONGEST_ERROR = 2000
# For calls that do no work, and for clearing up once the install's own deadline has passed.
BRIEF_SECONDS = 5.0
# Less than the sidecar's readiness probe waits.
_PROBE_SECONDS = 3.0
# The ranks give up before the call does, so that the error names what they waited for.
_RANKS_SHARE = 0.9
# What a proxy answers for a server that is not there.
GATEWAY_ERRORS = (502, 503, 504)
_ERRORS = {403: Unauthorized, **dict.fromkeys(GATEWAY_ERRORS, Unreachable)}


class StillServing(InstallFailed):
    """The engine has refused an install before any write, and has been resumed."""


class Installed(NamedTuple):
    """How one call of an engine has ended, which may have been for several weight sets."""

    # For how long the engine has stood still.
    pause_seconds: float = 0
    # By weight set. The others have succeeded.
    errors: Mapping[str, RefitError] = {}

    def encode(self) -> dict[str, Any]:
        errors = {name: encode_error(error) for name, error in self.errors.items()}
        return {"pause_seconds": self.pause_seconds, "errors": errors}

    @classmethod
    def decode(cls, fields: Mapping[str, Any]) -> Self:
        errors = {name: _decode_error(each) for name, each in fields["errors"].items()}
        return cls(fields["pause_seconds"], errors)

    def check(self) -> float:
        """Raise the first error, or else return the seconds."""
        for error in self.errors.values():
            raise error
        return self.pause_seconds


def encode_error(error: Exception) -> dict[str, Any]:
    return {"failure": MessageToDict(to_failure(error)), "resumed": isinstance(error, StillServing)}


def _decode_error(fields: Mapping[str, Any]) -> RefitError:
    error = to_error(ParseDict(fields["failure"], Failure()))
    return StillServing(error) if fields["resumed"] else error


class Deadline:
    """The moment by which a series of calls must be over."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return max(self._end - time.monotonic(), 0.001)


def _bearer(key: str, body: bytes) -> tuple[str, str]:
    return "Authorization", f"Bearer {key}"


class Control:
    """Calls an engine's HTTP server.

    `url` may carry a key for posts as its user name, and one for gets as its password. `advice`
    gives the remedy for an HTTP status. `credential` makes a header from the key and the body.
    """

    def __init__(
        self,
        engine: str,
        url: str,
        advice: Mapping[int, str],
        credential: Callable[[str, bytes], tuple[str, str]] = _bearer,
    ) -> None:
        parts = urlsplit(url)
        self._url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl().rstrip("/")
        self._who = f"{engine} at {self._url}"
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise Unreachable(f"{engine}'s address must be like http://HOST:PORT, not {self._url}.")
        self._advice, self._credential = advice, credential
        self._post_key, self._get_key = parts.username, parts.password
        # The engine is in this pod, whatever HTTP_PROXY says.
        self._opener = build_opener(ProxyHandler({}))

    def get(self, route: str, deadline: Deadline) -> Any:
        return self._call(route, None, deadline)

    def post(self, route: str, deadline: Deadline, **body: object) -> Any:
        return self._call(route, json.dumps(body).encode(), deadline)

    def _call(self, route: str, body: bytes | None, deadline: Deadline) -> Any:
        request = Request(self._url + route, body, {"Content-Type": "application/json"})
        if key := self._post_key if body else self._get_key:
            request.add_unredirected_header(*self._credential(unquote(key), body or b""))
        try:
            with self._opener.open(request, timeout=deadline.left) as response:
                return json.loads(response.read(LONGEST_MESSAGE) or "null")
        except HTTPError as error:
            with error:
                said = error.read(_LONGEST_ERROR).decode(errors="replace")
            cause = self._advice.get(error.code, said)
            kind = _ERRORS.get(error.code, InstallFailed)
            raise kind(f"{self._who} answered {route} with {error.code}. {cause}") from None
        except (OSError, HTTPException, ValueError) as error:
            if isinstance(getattr(error, "reason", error), TimeoutError):
                raise RefitTimeout(f"{self._who} did not answer {route} in time.") from None
            raise Unreachable(f"{self._who} gave no answer to {route}: {error}") from None


class _Driver(ABC):
    def awake(self) -> bool:
        try:
            return self._awake(Deadline(_PROBE_SECONDS))
        except Unreachable:
            return False
        except RefitTimeout:
            return True  # It is in a long step, which must not cost it its readiness.

    @abstractmethod
    def _awake(self, deadline: Deadline) -> bool: ...


def order(commit: Commit, seconds: float, **flags: bool) -> dict[str, object]:
    """Make the fields that the engine's plugin reads as an `Order`."""
    given = {"name": commit.weight_set, **flags}
    fields = {key: value for key, value in given.items() if value}
    return {"version": commit.version, "timeout": seconds * _RANKS_SHARE, **fields}


class ServerSocket(_Driver):
    """Calls the plugin in an engine's server, which pauses, installs and resumes by itself."""

    def __init__(self, path: str) -> None:
        self._path = path

    def _awake(self, deadline: Deadline) -> bool:
        return bool(self._call({"timeout": deadline.left}, deadline.left)["awake"])

    def install(self, commits: Sequence[Commit], policy: Policy, timeout: float) -> Installed:
        rules = Policy(in_flight=policy.in_flight, keep_cache=policy.keep_cache)
        fields = {"commits": list(map(MessageToDict, commits)), "policy": MessageToDict(rules)}
        return Installed.decode(self._work(fields, timeout))

    def remove(self, names: Sequence[str], timeout: float) -> None:
        self._work({"remove": list(names)}, timeout)

    def _work(self, request: Mapping[str, Any], timeout: float) -> Any:
        # Past the deadline, the server still looks at its ranks and resumes them.
        return self._call({**request, "timeout": timeout}, timeout + 3 * BRIEF_SECONDS)

    def _call(self, request: Mapping[str, Any], seconds: float) -> Any:
        who = f"The engine's server at {self._path}"
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(seconds)
                connection.connect(self._path)
                connection.sendall(json.dumps(request).encode() + b"\n", socket.MSG_NOSIGNAL)
                with connection.makefile("rb") as lines:
                    answer = json.loads(lines.readline(LONGEST_MESSAGE))
        except TimeoutError:
            raise RefitTimeout(f"{who} did not answer in time.") from None
        except PermissionError as error:
            raise Unauthorized(f"{who} is closed to the agent's user: {error}") from None
        except OSError as error:
            raise Unreachable(f"{who} gave no answer: {error}") from None
        except ValueError:
            raise Unreachable(f"{who} has hung up.") from None
        if "failure" in answer:
            raise _decode_error(answer)
        return answer


class Trtllm(_Driver):
    """Drives TensorRT-LLM, whose workers pause themselves. It has not been run on that engine."""

    def __init__(self, url: str) -> None:
        advice = {
            401: "Set KUBEREFIT_ENGINE_KEY in its container to the server's rl_control_api_key.",
            404: (
                "The trtllm-serve command leaves that route off. Serve an AsyncLLM with "
                "OpenAIServer(enable_rl_control_endpoints=True, rl_control_api_key=...), "
                "or set install: Manual."
            ),
        }
        self._engine = Control("TensorRT-LLM", url, advice, _trtllm_signature)

    def _awake(self, deadline: Deadline) -> bool:
        # No route tells of sleep, so a sleeping worker refuses the install instead.
        self._engine.get("/health", deadline)
        return True

    def install(self, commits: Sequence[Commit], policy: Policy, timeout: float) -> Installed:
        deadline, began = Deadline(timeout), time.monotonic()
        # A request that went on would put blocks of the old version into the cleared cache.
        drain = not policy.keep_cache or policy.in_flight not in ("", "Keep")
        rules, errors = {"drain": drain, "reset_cache": not policy.keep_cache}, {}
        for commit in commits:
            fields = order(commit, deadline.left) | rules
            try:
                self._engine.post("/update_weights", deadline, weights={NAME: json.dumps(fields)})
            except RefitError as error:
                errors[commit.weight_set] = error
        return Installed(time.monotonic() - began, errors)

    def remove(self, names: Sequence[str], timeout: float) -> None:
        fields = json.dumps({"remove": list(names), "drain": False, "reset_cache": False})
        self._engine.post("/update_weights", Deadline(timeout), weights={NAME: fields})


def _trtllm_signature(key: str, body: bytes) -> tuple[str, str]:
    return "x-trtllm-rl-control-auth", "sha256=" + hmac.digest(key.encode(), body, "sha256").hex()


def make(engine: str, control: str) -> ServerSocket | Trtllm:
    """Make the driver for a rank's `control`. `engine` is the one that the job's spec names."""
    if path := control_socket(control):
        return ServerSocket(path)
    if engine != "trtllm":
        raise RefitError(f"The job's spec has engine: {engine}, and this engine is TensorRT-LLM.")
    return Trtllm(control)
