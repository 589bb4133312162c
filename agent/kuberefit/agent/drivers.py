"""Pauses an engine, has it install a version and resumes it, over HTTP, from the sidecar.

An engine that holds a part of a version stays paused, so that its requests outlast the repair.
After a failure its ranks are asked whether it does, since a sidecar that restarts cannot know.
"""

import hmac
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from kuberefit.agent.jobs import Driver, StillServing
from kuberefit.errors import InstallFailed, RefitError, RefitTimeout, Unreachable
from kuberefit.net import ASLEEP, DRAIN, NAME, STATE, WHOLE
from kuberefit.net.protocol import is_the_model
from kuberefit.v1.fleet_pb2 import Commit, Policy

_LONGEST_ANSWER = 1 << 24
_LONGEST_ERROR = 2000
# For calls that do no work, and for clearing up once the install's own deadline has passed.
_BRIEF_SECONDS = 5.0
# Less than the sidecar's readiness probe waits.
_PROBE_SECONDS = 3.0
# The ranks give up before the call does, so that the error names what they waited for.
_RANKS_SHARE = 0.9
# What a proxy answers for a server that is not there.
GATEWAY_ERRORS = (502, 503, 504)
# Every release has this route. The plugin answers it for its own load formats, and reads no disk.
_ONE_CALL = "/update_weights_from_disk"
# What the plugin says on each rank that answers.
States = list[dict[str, Any]]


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
                return json.loads(response.read(_LONGEST_ANSWER) or "null")
        except HTTPError as error:
            with error:
                said = error.read(_LONGEST_ERROR).decode(errors="replace")
            cause = self._advice.get(error.code, said)
            kind = Unreachable if error.code in GATEWAY_ERRORS else InstallFailed
            raise kind(f"{self._who} answered {route} with {error.code}. {cause}") from None
        except (OSError, HTTPException, ValueError) as error:
            if isinstance(getattr(error, "reason", error), TimeoutError):
                raise RefitTimeout(f"{self._who} did not answer {route} in time.") from None
            raise Unreachable(f"{self._who} gave no answer to {route}: {error}") from None


class _HttpDriver(ABC):
    """A driver for an engine that is steered through its HTTP server."""

    def awake(self) -> bool:
        try:
            return not self._asleep(Deadline(_PROBE_SECONDS))
        except Unreachable:
            return False
        except RefitTimeout:
            return True  # It is in a long step, which must not cost it its readiness.

    @abstractmethod
    def _asleep(self, deadline: Deadline) -> bool: ...


class _PausingDriver(_HttpDriver):
    """Pauses, updates and resumes. An engine that may be half-written stays paused."""

    def install(self, commit: Commit, policy: Policy, timeout: float) -> None:
        deadline, sent = Deadline(timeout), False
        try:
            self._pause(policy, deadline)
            sent = True
            self._update(commit, policy, deadline)
        except RefitError as error:
            answered = isinstance(error, InstallFailed)
            # An update with no answer may yet begin. So may a pause, which is therefore undone.
            if (answered or not sent) and self._resume_if_whole() and answered:
                raise StillServing(error) from None
            raise
        self._resume(Deadline(max(deadline.left, _BRIEF_SECONDS)))

    def _resume_if_whole(self) -> bool:
        with suppress(RefitError):
            ranks = self._states(Deadline(_BRIEF_SECONDS))
            if all(rank.get(WHOLE) and not rank.get(ASLEEP) for rank in ranks):
                self._resume(Deadline(_BRIEF_SECONDS))
                return True
        return False

    @abstractmethod
    def _states(self, deadline: Deadline) -> States: ...

    @abstractmethod
    def _pause(self, policy: Policy, deadline: Deadline) -> None: ...

    @abstractmethod
    def _update(self, commit: Commit, policy: Policy, deadline: Deadline) -> None: ...

    @abstractmethod
    def _resume(self, deadline: Deadline) -> None: ...


def order(commit: Commit, seconds: float) -> dict[str, object]:
    """Make the fields that the engine's plugin reads as an `Order`."""
    named = {"name": commit.weight_set} if commit.weight_set else {}
    return {"version": commit.version, "timeout": seconds * _RANKS_SHARE, **named}


class Vllm(_PausingDriver):
    """Drives vLLM through the routes of its dev mode."""

    def __init__(self, url: str) -> None:
        self._engine = Control(
            "vLLM", url, {404: "Start it with VLLM_SERVER_DEV_MODE=1, or set install: Manual."}
        )

    def _asleep(self, deadline: Deadline) -> bool:
        if not self._engine.get("/is_sleeping", deadline)["is_sleeping"]:
            return False
        # vLLM also calls itself asleep when it is only paused, as after an install that failed.
        return any(rank[ASLEEP] for rank in self._states(deadline))

    def _states(self, deadline: Deadline) -> States:
        states: States = self._engine.post("/collective_rpc", deadline, method=STATE)["results"]
        return states

    def _pause(self, policy: Policy, deadline: Deadline) -> None:
        # Nothing runs between this and the resume, so the caches are still empty then.
        mode = (policy.in_flight or "Keep").lower()
        clear_cache = json.dumps(not policy.keep_cache)
        self._engine.post(f"/pause?mode={mode}&clear_cache={clear_cache}", deadline)

    def _update(self, commit: Commit, policy: Policy, deadline: Deadline) -> None:
        self._engine.post("/start_weight_update", deadline)
        self._engine.post("/update_weights", deadline, update_info=order(commit, deadline.left))
        label = {"weight_version": str(commit.version)} if is_the_model(commit) else {}
        self._engine.post("/finish_weight_update", deadline, **label)

    def _resume(self, deadline: Deadline) -> None:
        self._engine.post("/resume", deadline)


class Sglang(_PausingDriver):
    """Drives SGLang in one call, since its sessions would unpack and repack every module."""

    def __init__(self, url: str) -> None:
        self._engine = Control("SGLang", url, {404: "Refits need SGLang 0.5.12 or later."})

    def _asleep(self, deadline: Deadline) -> bool:
        return any(rank.get(ASLEEP) for rank in self._states(deadline))

    def _states(self, deadline: Deadline) -> States:
        states: States = self._engine.get("/server_info", deadline)["internal_states"]
        return states

    def _pause(self, policy: Policy, deadline: Deadline) -> None:
        if policy.in_flight == "Wait":
            self._engine.post(_ONE_CALL, deadline, model_path="", load_format=DRAIN)
        if policy.in_flight == "Abort":
            # This does not pause the scheduler, which may still hold the batch that has just ended.
            self._engine.post("/pause_generation", deadline, mode="abort")
        # The cache can only be flushed once the scheduler's requests have given theirs back.
        mode = "in_place" if policy.keep_cache else "retract"
        self._engine.post("/pause_generation", deadline, mode=mode)

    def _update(self, commit: Commit, policy: Policy, deadline: Deadline) -> None:
        self._engine.post(
            _ONE_CALL,
            deadline,
            model_path="",
            load_format=NAME,
            manifest=order(commit, deadline.left),
            flush_cache=not policy.keep_cache,
            weight_version=str(commit.version) if is_the_model(commit) else None,
        )

    def _resume(self, deadline: Deadline) -> None:
        self._engine.post("/continue_generation", deadline, torch_empty_cache=False)


class Trtllm(_HttpDriver):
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

    def _asleep(self, deadline: Deadline) -> bool:
        # No route tells of sleep, so a sleeping worker refuses the install instead.
        self._engine.get("/health", deadline)
        return False

    def install(self, commit: Commit, policy: Policy, timeout: float) -> None:
        deadline = Deadline(timeout)
        # A request that went on would put blocks of the old version into the cleared cache.
        drain = not policy.keep_cache or policy.in_flight not in ("", "Keep")
        fields = {
            **order(commit, deadline.left),
            "drain": drain,
            "reset_cache": not policy.keep_cache,
        }
        self._engine.post("/update_weights", deadline, weights={NAME: json.dumps(fields)})


def _trtllm_signature(key: str, body: bytes) -> tuple[str, str]:
    return "x-trtllm-rl-control-auth", "sha256=" + hmac.digest(key.encode(), body, "sha256").hex()


def make(engine: str, control: str) -> Driver:
    drivers: dict[str, type[Vllm | Sglang | Trtllm]] = {
        "vllm": Vllm,
        "sglang": Sglang,
        "trtllm": Trtllm,
    }
    if engine not in drivers:
        raise RefitError(f"There is no driver for {engine!r}, only for {', '.join(drivers)}.")
    return drivers[engine](control)
