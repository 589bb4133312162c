"""Keeps requests from an SGLang scheduler whose weights are dummy or half-written.

Requests are refused on their way into the queue, by every rank alike, since ranks that disagreed
would hang in a collective. SGLang takes any answer of the scheduler for a sign of health, so a
server that waits for its first version still passes its probes.
"""

import logging
import sys
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from kuberefit.engines.sglang import releases

log = logging.getLogger(__name__)


def refuse(scheduler: Any, request: Any, reason: str) -> bool:
    """Fail a request with 503. Returns False if it must still be queued to get that answer."""
    if hasattr(scheduler, "_abort_unavailable"):
        scheduler._abort_unavailable(request, message=reason)
        return True
    request.set_finish_with_abort(reason)
    request.to_finish.status_code = HTTPStatus.SERVICE_UNAVAILABLE
    return False


def abort_all(scheduler: Any) -> None:
    """End the requests that a pause has kept. A running one would take one more step first."""
    from sglang.srt.managers.io_struct import AbortReq, PauseGenerationReqInput

    scheduler.pause_generation(PauseGenerationReqInput(mode="retract"))
    scheduler.abort_request(AbortReq(abort_all=True))


def abort_refused(scheduler: Any, why_refused: Callable[[Any], str]) -> None:
    """Do as abort_all, for only those requests against which there is a reason."""
    from sglang.srt.managers.io_struct import AbortReq

    retract_if_any(scheduler, why_refused)
    for request in list(filter(why_refused, scheduler.waiting_queue)):
        scheduler.abort_request(AbortReq(rid=request.rid))


def retract_if_any(scheduler: Any, is_concerned: Callable[[Any], object]) -> None:
    """Have a paused scheduler's running requests give up their KV, if one of them is concerned.

    SGLang does that only for all. A pipeline's stages must agree, so there it is always done.
    """
    from sglang.srt.managers.io_struct import PauseGenerationReqInput

    batches = filter(None, (scheduler.running_batch, scheduler.last_batch))
    running = [*(each for batch in batches for each in batch.reqs), scheduler.chunked_req]
    if releases.setting("pp_size") > 1 or any(map(is_concerned, filter(None, running))):
        scheduler.pause_generation(PauseGenerationReqInput(mode="retract"))


def skip_warm_up_requests() -> None:
    """Keep the HTTP server from sending itself requests. It would exit when they are refused."""
    server: Any = sys.modules.get("sglang.srt.entrypoints.http_server")
    if server is None:
        return

    def mark_up(arguments: Any) -> bool:
        log.info("The server's warm-up requests are left out, since it has dummy weights.")
        if hasattr(server, "_mark_server_up"):
            server._mark_server_up(arguments)
        else:
            server._global_state.tokenizer_manager.server_status = server.ServerStatus.Up
        return True

    async def skip(*_: Any) -> None:
        pass

    wait_and_warm_up = server._wait_and_warmup
    server.execute_warmups = skip
    server._wait_and_warmup = lambda **options: wait_and_warm_up(
        **options | {"execute_warmup_func": mark_up}
    )
