"""Drives vLLM through its server's client of the engine, which needs no dev mode."""

from collections.abc import Sequence
from typing import Any

from kuberefit.agent.drivers import Deadline, order
from kuberefit.engines.caches import Treatment
from kuberefit.engines.control import LoopDriver, States
from kuberefit.engines.vllm_requests import REMOVE
from kuberefit.net import STATE
from kuberefit.net.protocol import is_the_model
from kuberefit.v1.fleet_pb2 import Commit


class VllmDriver(LoopDriver):
    """Makes the calls of a manual install on `client`, which is an `AsyncLLM`."""

    engine = "vLLM"

    def __init__(self, client: Any) -> None:
        super().__init__()
        self._client = client

    def _asleep(self, deadline: Deadline) -> bool:
        # vLLM also calls itself asleep when it is only paused, as after an install that failed.
        maybe = self._call("answer", self._client.is_sleeping(), deadline)
        return bool(maybe) and super()._asleep(deadline)

    def _states(self, deadline: Deadline) -> States:
        states: States = self._call("answer", self._client.collective_rpc(STATE), deadline)
        return states

    def _pause(self, plan: Treatment, deadline: Deadline) -> None:
        # Nothing runs between this and the resume, so the caches are still empty then.
        mode = plan.in_flight.lower()
        pause = self._client.pause_generation(mode=mode, clear_cache=not plan.keep_kv)
        self._call("pause", pause, deadline)

    def _update(self, commit: Commit, plan: Treatment, deadline: Deadline) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferUpdateRequest

        client = self._client
        self._call("install", client.start_weight_update(), deadline)
        fields = order(commit, deadline.left, **plan.flags)
        request = WeightTransferUpdateRequest(update_info=fields)
        self._call("install", client.update_weights(request), deadline)
        # vLLM has a label from 0.27.
        labelled = is_the_model(commit) and hasattr(client, "get_weight_version")
        label = (str(commit.version),) if labelled else ()
        self._call("install", client.finish_weight_update(*label), deadline)

    def _unload(self, names: Sequence[str], deadline: Deadline) -> None:
        """Unload adapters with no pause. Their requests are ended before the next step."""
        self._call("unload", self._client.collective_rpc(REMOVE, args=(list(names),)), deadline)

    def _resume(self, deadline: Deadline) -> None:
        self._call("resume", self._client.resume_generation(), deadline)
