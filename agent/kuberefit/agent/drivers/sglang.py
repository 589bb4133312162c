"""How a sidecar steers SGLang's server."""

from contextlib import suppress
from typing import Any

from kuberefit.agent.drivers.base import BRIEF_SECONDS, Pausing, order
from kuberefit.agent.drivers.http import Control, Deadline
from kuberefit.errors import RefitError
from kuberefit.v1.fleet_pb2 import Commit, Policy
from kuberefit.wire.engine_words import ASLEEP, DRAIN, NAME, NO_SESSIONS
from kuberefit.wire.protocol import is_the_model

# Every release has this route. The plugin answers it for its own load formats, and reads no disk.
_ONE_CALL = "/update_weights_from_disk"


class Sglang(Pausing):
    """From SGLang 1.0 a whole model goes through SGLang's sessions. All else takes one call."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self._engine = Control("SGLang", url, {404: "Refits need SGLang 0.5.12 or later."})
        self._sessions = True

    def _asleep(self, deadline: Deadline) -> bool:
        return self._reports(ASLEEP, deadline)

    def _reports(self, field: str, deadline: Deadline) -> bool:
        ranks: list[dict[str, Any]] = self._engine.get("/server_info", deadline)["internal_states"]
        return any(rank.get(field) for rank in ranks)

    def _pause(self, policy: Policy, deadline: Deadline) -> None:
        # Asked each time, since the engine's container may have restarted on another release.
        self._sessions = not self._reports(NO_SESSIONS, deadline)
        drain = DRAIN if policy.in_flight == "Wait" else None
        if drain and not self._sessions:
            self._engine.post(_ONE_CALL, deadline, model_path="", load_format=drain)
        if policy.in_flight == "Abort":
            # This does not pause the scheduler, which may still hold the batch that has just ended.
            self._engine.post("/pause_generation", deadline, mode="abort")
        # The cache can only be flushed once the scheduler's requests have given theirs back.
        mode = "in_place" if policy.keep_cache else "retract"
        control = {"control_id": drain} if self._sessions else {}
        self._engine.post("/pause_generation", deadline, mode=mode, **control)

    def _update(self, commit: Commit, policy: Policy, deadline: Deadline) -> None:
        if is_the_model(commit) and self._sessions:
            self._update_in_a_session(commit, policy, deadline)
            return
        self._engine.post(
            _ONE_CALL,
            deadline,
            model_path="",
            load_format=NAME,
            manifest=order(commit, deadline.left),
            flush_cache=not policy.keep_cache,
            weight_version=str(commit.version) if is_the_model(commit) else None,
        )

    def _update_in_a_session(self, commit: Commit, policy: Policy, deadline: Deadline) -> None:
        try:
            self._engine.post("/begin_weight_update", deadline, selector="target")
            self._engine.post(
                "/plugin_weight_update",
                deadline,
                handler=NAME,
                selector="target",
                payload=order(commit, deadline.left),
                flush_cache=not policy.keep_cache,
                weight_version=str(commit.version),
            )
        except RefitError:
            # An open session, ours or an earlier sidecar's, would refuse the next attempt.
            with suppress(RefitError):
                self._engine.post("/end_weight_update", Deadline(BRIEF_SECONDS))
            raise
        self._engine.post("/end_weight_update", deadline)

    def _resume(self, deadline: Deadline) -> None:
        self._engine.post("/continue_generation", deadline, torch_empty_cache=False)
