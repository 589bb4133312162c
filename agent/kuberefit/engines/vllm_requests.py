"""Keeps vLLM's requests from dummy or half-written weights.

This runs in vLLM's engine core and HTTP server, which hold no model, and so lies outside the
workers' package. An exception in a worker's forward pass would end the engine, and warm-ups and
health probes must still run. So requests are ended in the scheduler, before a step takes them.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable
from functools import wraps
from itertools import takewhile
from typing import Any
from weakref import WeakSet

from kuberefit.net import STATE, WHOLE

log = logging.getLogger(__name__)

# Fields of a worker's state: why it must not serve, and the version it last wrote of each set.
REFUSAL, VERSIONS = "kuberefit_refusal", "kuberefit_versions"
# The field with the adapters whose requests it must refuse, each with the reason.
WITHDRAWN = "kuberefit_withdrawn"
# The field with the adapters that it still holds. It is None until one has been removed.
REMAINING = "kuberefit_remaining"
# A method of the workers, which takes the names of the weight sets to unload.
REMOVE = "kuberefit_remove"
# The path in requests for our adapters. vLLM would look for a relative one on the Hugging Face Hub.
NO_PATH = "/kuberefit"


class RequestGate:
    """Ends an engine core's requests while its workers say that they must not serve.

    A paused engine computes nothing, so its requests go on waiting for the install.
    """

    def __init__(self, core: Any) -> None:
        self._core = core
        # None when the workers must be asked again.
        self._refusal: str | None = None
        self._withdrawn: dict[str, str] = {}
        self._remaining: set[str] | None = None
        # The requests that a pause has kept past their adapter's removal. Its name may come back.
        self._orphans: set[str] = set()
        # The requests that may be served, as the workers' state was when they were last asked.
        self._cleared: WeakSet[Any] = WeakSet()
        core.collective_rpc = self._noting_removals(core.collective_rpc)
        for name in ("collective_rpc", "sleep"):
            setattr(core, name, self._changing(getattr(core, name)))
        for name in ("step", "step_with_batch_queue"):
            setattr(core, name, self._guarded(getattr(core, name)))

    def _changing(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            self._refusal = None
            return method(*args, **kwargs)

        return call

    def _noting_removals(self, rpc: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(rpc)
        def call(method: Any, *args: Any, **kwargs: Any) -> Any:
            if method == REMOVE:
                (names,) = kwargs.get("args") or args[1]
                self._orphans.update(
                    request.request_id
                    for request in self._core.scheduler.requests.values()
                    if request.lora_request and request.lora_request.lora_name in names
                )
            return rpc(method, *args, **kwargs)

        return call

    def _guarded(self, step: Callable[[], Any]) -> Callable[[], Any]:
        def guarded_step() -> Any:
            may_refuse = self._refusal != "" or self._withdrawn or self._remaining is not None
            if may_refuse and (outputs := self._refuse_requests()):
                return outputs, False
            return step()

        return guarded_step

    def _refuse_requests(self) -> dict[int, Any]:
        """End the requests that have one reason not to be served, and return clients' outputs."""
        core = self._core
        if core.is_scheduler_paused():
            return {}
        if self._refusal is None:
            ranks = core.model_executor.collective_rpc(STATE)
            self._refusal = max(rank[REFUSAL] for rank in ranks)
            self._withdrawn, remaining = ranks[0][WITHDRAWN], ranks[0].get(REMAINING)
            self._remaining = None if remaining is None else set(remaining)
            self._cleared.clear()
        # The scheduler keeps requests in the order in which they came.
        newest_first = reversed(core.scheduler.requests.values())
        unchecked = list(takewhile(lambda each: each not in self._cleared, newest_first))
        reason, by_client = "", defaultdict(list)
        for request in unchecked:
            own = "" if request.is_finished() else self._reason_against(request)
            if own and own == (reason := reason or own):
                by_client[request.client_index].append(request.request_id)
        if not by_client:
            self._cleared.update(unchecked)
        for ids in by_client.values():
            log.warning("Refused %d requests. %s", len(ids), reason)
            core.abort_requests(ids)
        self._orphans &= core.scheduler.requests.keys()
        return {client: _errors(ids, reason) for client, ids in by_client.items()}

    def _reason_against(self, request: Any) -> str:
        adapter = request.lora_request
        if self._refusal or not adapter:
            return self._refusal or ""
        # A worker would look for it on disk, and that error would end the engine.
        is_ours = self._remaining is not None and adapter.lora_path == NO_PATH
        is_gone = adapter.lora_name not in (self._remaining or ())
        if is_ours and (is_gone or request.request_id in self._orphans):
            return f"The adapter {adapter.lora_name} has been removed."
        return self._withdrawn.get(adapter.lora_name, "")


def _errors(ids: list[str], message: str) -> Any:
    """Make the outputs that fail those requests. Older releases have no room for the message."""
    from vllm.v1 import engine

    ending: dict[str, Any] = {"finish_reason": engine.FinishReason.ERROR}
    if hasattr(engine, "RequestError"):
        ending["error"] = engine.RequestError(code="no_weights", message=message, retryable=True)
    outputs = [engine.EngineCoreOutput(request_id, [], **ending) for request_id in ids]
    return engine.EngineCoreOutputs(outputs=outputs, finished_requests=set(ids))


def ask_every_engine(client: Any) -> None:
    """Have the server give the state of all its data-parallel engines, and not just the first's."""
    call, cores = client.collective_rpc, client.engine_core

    async def call_all(method: Any, *args: Any, **kwargs: Any) -> Any:
        if method != STATE:
            return await call(method, *args, **kwargs)
        answers = await asyncio.gather(
            *(
                cores._call_utility_async("collective_rpc", STATE, engine=engine)
                for engine in cores.core_engines
            )
        )
        ranks = [rank for answer in answers for rank in answer]
        # The engines of a dense model install independently, and the server has one label.
        alike = all(rank[VERSIONS] == ranks[0][VERSIONS] for rank in ranks)
        return [rank | {WHOLE: rank[WHOLE] and alike} for rank in ranks]

    client.collective_rpc = call_all
