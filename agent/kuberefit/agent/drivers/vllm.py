"""How a sidecar steers `vllm serve`."""

import json

from kuberefit.agent.drivers.base import Pausing, order
from kuberefit.agent.drivers.http import Control, Deadline
from kuberefit.v1.fleet_pb2 import Commit, Policy
from kuberefit.wire.engine_words import ASLEEP
from kuberefit.wire.protocol import is_the_model


class Vllm(Pausing):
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

    def _update(self, commit: Commit, policy: Policy, deadline: Deadline) -> None:
        self._engine.post("/start_weight_update", deadline)
        self._engine.post("/update_weights", deadline, update_info=order(commit, deadline.left))
        label = {"weight_version": str(commit.version)} if is_the_model(commit) else {}
        self._engine.post("/finish_weight_update", deadline, **label)

    def _resume(self, deadline: Deadline) -> None:
        self._engine.post("/resume", deadline)
