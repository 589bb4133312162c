"""Drives SGLang through its tokenizer manager, behind the HTTP layer that checks the admin key."""

import asyncio
import atexit
import sys
from collections.abc import Sequence
from typing import Any

from sglang.srt.managers import io_struct

from kuberefit.agent.drivers import Deadline, order
from kuberefit.engines.caches import Treatment
from kuberefit.engines.control import LoopDriver, States, listen, listen_while_serving
from kuberefit.engines.server import Server
from kuberefit.engines.sglang import releases
from kuberefit.engines.sglang.caches import can_continue, treatment
from kuberefit.errors import InstallFailed
from kuberefit.net import NAME
from kuberefit.net.protocol import is_the_model
from kuberefit.v1.fleet_pb2 import Commit, Policy


def take_calls(manager: Any) -> None:
    """Open the socket for the agent, if this tokenizer manager is an HTTP server's."""
    http, server = sys.modules.get("sglang.srt.entrypoints.http_server"), Server.inherited()
    if http is None or server is None:
        return
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        listen_while_serving(http.app, lambda: SglangDriver(manager), server)
    else:  # With several tokenizer workers, each makes its manager while its app starts.
        atexit.register(listen(SglangDriver(manager), server).close)


class SglangDriver(LoopDriver):
    """Installs in one request, since SGLang's sessions would unpack and repack every module."""

    engine = "SGLang"

    def __init__(self, manager: Any) -> None:
        super().__init__()
        self._manager = manager

    def _states(self, deadline: Deadline) -> States:
        states: States = self._call("answer", self._manager.get_internal_state(), deadline)
        return states

    def _treatment(self, policy: Policy, only_adapters: bool) -> Treatment:
        return treatment(policy, only_adapters)

    def _pause(self, plan: Treatment, deadline: Deadline) -> None:
        if plan.in_flight == "Wait":
            self._call("finish its requests", self._drain(), deadline)
        if plan.in_flight == "Abort":
            # This does not pause the scheduler, which may still hold the batch that has just ended.
            self._pause_as("abort", deadline)
        # The cache can only be flushed once the scheduler's requests have given theirs back.
        self._pause_as("in_place" if plan.keep_kv else "retract", deadline)

    def _pause_as(self, mode: str, deadline: Deadline) -> None:
        request = io_struct.PauseGenerationReqInput(mode=mode)
        self._call("pause", self._manager.pause_generation(request), deadline)

    async def _drain(self) -> None:
        """Hold new requests, and wait for the running ones."""
        if releases.setting("tokenizer_worker_num") > 1:
            raise InstallFailed("inFlight: Wait needs --tokenizer-worker-num 1.")
        async with self._manager.is_pause_cond:
            self._manager.is_pause = True
        # Each running request holds the reader's side.
        async with self._manager.model_update_lock.writer_lock:
            pass

    def _update(self, commit: Commit, plan: Treatment, deadline: Deadline) -> None:
        label = str(commit.version) if is_the_model(commit) else None
        self._send(order(commit, deadline.left, **plan.flags), deadline, not plan.keep_kv, label)

    def _unload(self, names: Sequence[str], deadline: Deadline) -> None:
        """Unload in a pause that ends no other request. One that is not ours is left as it is."""
        if not self._manager.is_pause:
            self._stop(Treatment("Keep", keep_kv=can_continue(), rekey=False), deadline)
        self._send({"remove": list(names)}, deadline, flush_cache=False, label=None)

    def _send(
        self, fields: dict[str, object], deadline: Deadline, flush_cache: bool, label: str | None
    ) -> None:
        # Every release has this request. The plugin answers it for its own format, with no disk.
        request = io_struct.UpdateWeightFromDiskReqInput(
            model_path="",
            load_format=NAME,
            manifest=fields,
            flush_cache=flush_cache,
            weight_version=label,
        )
        update = self._manager.update_weights_from_disk(request, None)
        succeeded, message, *_ = self._call("install", update, deadline)
        if not succeeded:
            raise InstallFailed(f"SGLang failed to install. {message}")

    def _resume(self, deadline: Deadline) -> None:
        request = io_struct.ContinueGenerationReqInput()
        request.torch_empty_cache = False
        self._call("resume", self._manager.continue_generation(request), deadline)
