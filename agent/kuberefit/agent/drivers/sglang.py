"""How a sidecar steers SGLang's server."""

from contextlib import suppress

from kuberefit.agent.drivers.base import BRIEF_SECONDS, Pausing, order
from kuberefit.agent.drivers.http import Control, Deadline
from kuberefit.errors import RefitError
from kuberefit.v1.fleet_pb2 import Commit, Policy
from kuberefit.wire.engine_words import ASLEEP, DRAIN, NAME


class Sglang(Pausing):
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

    def _update(self, commit: Commit, policy: Policy, deadline: Deadline) -> None:
        try:
            self._engine.post("/begin_weight_update", deadline, selector="target")
            self._engine.post(
                "/plugin_weight_update",
                deadline,
                handler=NAME,
                selector="target",
                payload=order(commit, deadline),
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
