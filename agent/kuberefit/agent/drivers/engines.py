"""How the sidecar pauses an engine, has it install a version and resumes it."""

from __future__ import annotations

import hmac
import json
from abc import ABC, abstractmethod
from contextlib import suppress

from kuberefit.agent.drivers.http import Control, Deadline
from kuberefit.agent.jobs import Driver, StillServing
from kuberefit.errors import InstallFailed, RefitError, RefitTimeout, Unreachable
from kuberefit.v1.fleet_pb2 import Policy
from kuberefit.wire.engine_words import ASLEEP, DRAIN, NAME, UNTOUCHED

# For calls that do no work, and for clearing up once the install's own deadline has passed.
_BRIEF_SECONDS = 5.0
# Less than the sidecar's readiness probe waits.
_PROBE_SECONDS = 3.0
# The ranks give up before the call does, so that the error names what they waited for.
_RANKS_SHARE = 0.9


def make(engine: str, control: str) -> Driver:
    drivers: dict[str, type[Vllm | Sglang | Trtllm]] = {
        "vllm": Vllm,
        "sglang": Sglang,
        "trtllm": Trtllm,
    }
    if engine not in drivers:
        raise RefitError(f"There is no driver for {engine!r}, only for {', '.join(drivers)}.")
    return drivers[engine](control)


class _Http(ABC):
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


class _Pausing(_Http):
    """An engine that may hold a part of a version stays paused until an install succeeds."""

    def __init__(self) -> None:
        self._whole = True

    def install(self, version: int, policy: Policy, timeout: float) -> None:
        deadline = Deadline(timeout)
        was_whole = self._whole
        try:
            self._pause(policy, deadline)
            self._whole = False
            self._update(version, policy, deadline)
        except RefitError as error:
            self._whole = self._whole or (was_whole and UNTOUCHED in str(error))
            # Also after a pause that timed out, since that may yet take effect.
            if self._whole and self._resumed() and isinstance(error, InstallFailed):
                raise StillServing(error) from None
            raise
        self._whole = True
        self._resume(Deadline(max(deadline.left, _BRIEF_SECONDS)))

    def _resumed(self) -> bool:
        with suppress(RefitError):
            if not self._asleep(Deadline(_BRIEF_SECONDS)):
                self._resume(Deadline(_BRIEF_SECONDS))
                return True
        return False

    @abstractmethod
    def _pause(self, policy: Policy, deadline: Deadline) -> None: ...

    @abstractmethod
    def _update(self, version: int, policy: Policy, deadline: Deadline) -> None: ...

    @abstractmethod
    def _resume(self, deadline: Deadline) -> None: ...


class Vllm(_Pausing):
    """Uses the routes of vLLM's dev mode."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self._engine = Control(
            "vLLM", url, {404: "Start it with VLLM_SERVER_DEV_MODE=1, or set install: Manual."}
        )

    def _asleep(self, deadline: Deadline) -> bool:
        if not self._engine.get("/is_sleeping", deadline)["is_sleeping"]:
            return False
        # vLLM also calls itself asleep when it is only paused, as after an install that failed.
        ranks = self._engine.post("/collective_rpc", deadline, method=ASLEEP)["results"]
        return any(rank[ASLEEP] for rank in ranks)

    def _pause(self, policy: Policy, deadline: Deadline) -> None:
        # Nothing runs between this and the resume, so the caches are still empty then.
        mode = (policy.in_flight or "Keep").lower()
        clear_cache = json.dumps(not policy.keep_cache)
        self._engine.post(f"/pause?mode={mode}&clear_cache={clear_cache}", deadline)

    def _update(self, version: int, policy: Policy, deadline: Deadline) -> None:
        self._engine.post("/start_weight_update", deadline)
        self._engine.post("/update_weights", deadline, update_info=_order(version, deadline))
        self._engine.post("/finish_weight_update", deadline, weight_version=str(version))

    def _resume(self, deadline: Deadline) -> None:
        self._engine.post("/resume", deadline)


class Sglang(_Pausing):
    """Uses SGLang's sessions for weight updates."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self._engine = Control("SGLang", url, {404: "Refits need SGLang 1.0 or later."})

    def _asleep(self, deadline: Deadline) -> bool:
        ranks = self._engine.get("/server_info", deadline)["internal_states"]
        return any(rank.get(ASLEEP) for rank in ranks)

    def _pause(self, policy: Policy, deadline: Deadline) -> None:
        # The cache can only be flushed once running requests have given theirs back.
        keep = "in_place" if policy.keep_cache else "retract"
        self._engine.post(
            "/pause_generation",
            deadline,
            mode="abort" if policy.in_flight == "Abort" else keep,
            control_id=DRAIN if policy.in_flight == "Wait" else None,
        )

    def _update(self, version: int, policy: Policy, deadline: Deadline) -> None:
        try:
            self._engine.post("/begin_weight_update", deadline, selector="target")
            self._engine.post(
                "/plugin_weight_update",
                deadline,
                handler=NAME,
                selector="target",
                payload=_order(version, deadline),
                flush_cache=not policy.keep_cache,
                weight_version=str(version),
            )
        except RefitError:
            # An open session, ours or an earlier sidecar's, would refuse the next attempt.
            with suppress(RefitError):
                self._engine.post("/end_weight_update", Deadline(_BRIEF_SECONDS))
            raise
        self._engine.post("/end_weight_update", deadline)

    def _resume(self, deadline: Deadline) -> None:
        self._engine.post("/continue_generation", deadline, torch_empty_cache=False)


class Trtllm(_Http):
    """Written against TensorRT-LLM's source, and not run on it. Its workers pause themselves."""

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

    def install(self, version: int, policy: Policy, timeout: float) -> None:
        deadline = Deadline(timeout)
        # A request that went on would put blocks of the old version into the cleared cache.
        drain = not policy.keep_cache or policy.in_flight not in ("", "Keep")
        order = {**_order(version, deadline), "drain": drain, "reset_cache": not policy.keep_cache}
        self._engine.post("/update_weights", deadline, weights={NAME: json.dumps(order)})


def _trtllm_signature(key: str, body: bytes) -> tuple[str, str]:
    return "x-trtllm-rl-control-auth", "sha256=" + hmac.digest(key.encode(), body, "sha256").hex()


def _order(version: int, deadline: Deadline) -> dict[str, float]:
    return {"version": version, "timeout": deadline.left * _RANKS_SHARE}
