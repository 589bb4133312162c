"""The directory behind gRPC. Everything here runs on one event loop."""

import asyncio
import contextlib
import hmac
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc

from kuberefit.errors import InvalidMessage, RefitError, Unauthorized, Unreachable
from kuberefit.rendezvous.directory import observe
from kuberefit.rendezvous.directory.directory import Directory
from kuberefit.rendezvous.directory.session import Session
from kuberefit.v1 import rendezvous_pb2 as pb
from kuberefit.wire import protocol
from kuberefit.wire.patience import STALL_SECONDS

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
CODES = {
    Unauthorized: grpc.StatusCode.UNAUTHENTICATED,
    InvalidMessage: grpc.StatusCode.INVALID_ARGUMENT,
    Unreachable: grpc.StatusCode.UNAVAILABLE,
}
# Observers cost about this much for each agent, so in a large fleet they are told less often.
OBSERVER_SECONDS_PER_AGENT = 1e-4
TICK_SECONDS = 1.0


class Service:
    """Turns calls into the directory's events, and its changes into responses."""

    def __init__(self, token: str, *, managed: bool) -> None:
        self._authorization = protocol.bearer(token).encode()
        self.directory = Directory(time.monotonic, time.time, managed=managed)
        self._stirred = asyncio.Event()
        self._changed = asyncio.Event()
        # The answers to waits since the last change, by their question.
        self._progress: dict[tuple[object, ...], pb.WaitResponse] = {}
        # Why the timers have stopped, if they have.
        self._crash = ""

    def handler(self) -> grpc.GenericRpcHandler:
        observers = (self._watch, self._wait, self._set_policy)

        def method(kind: Any, body: Callable[[Any, Context], Awaitable[Any]], request: Any) -> Any:
            async def guarded(argument: Any, context: Context) -> Any:
                try:
                    self._admit(context, body in observers)
                    return await body(argument, context)
                except RefitError as error:
                    await context.abort(CODES.get(type(error), grpc.StatusCode.UNKNOWN), str(error))

            return kind(guarded, request.FromString, lambda reply: reply.SerializeToString())

        unary, stream = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler
        return grpc.method_handlers_generic_handler(
            protocol.SERVICE,
            {
                "Join": method(grpc.stream_stream_rpc_method_handler, self._join, pb.JoinRequest),
                "FindHolders": method(unary, self._find_holders, pb.FindHoldersRequest),
                "Fetch": method(stream, self._fetch, pb.FetchRequest),
                "Watch": method(stream, self._watch, pb.WatchRequest),
                "Wait": method(unary, self._wait, pb.WaitRequest),
                "SetPolicy": method(unary, self._set_policy, pb.SetPolicyRequest),
            },
        )

    async def keep_time(self) -> None:
        """Runs the directory's timers, and tells observers of changes."""
        try:
            await self._keep_time()
        except Exception as error:
            log.exception("The rendezvous has crashed")
            self._crash = f"The rendezvous has crashed. {type(error).__name__}: {error}"
            self._changed.set()

    async def _keep_time(self) -> None:
        ticked = time.monotonic()
        while True:
            await _until(self._stirred, min(self.directory.alarm - time.monotonic(), TICK_SECONDS))
            self._stirred.clear()
            if (gap := time.monotonic() - ticked) > STALL_SECONDS:
                self.directory.excuse(gap - STALL_SECONDS)
            ticked = time.monotonic()
            self.directory.tick()
            self._progress.clear()
            changed, self._changed = self._changed, asyncio.Event()
            changed.set()
            pause = min(len(self.directory.sessions) * OBSERVER_SECONDS_PER_AGENT, TICK_SECONDS)
            await asyncio.sleep(pause if pause > 0.002 else 0)

    def _admit(self, context: Context, observer: bool) -> None:
        metadata = {name: str(value) for name, value in context.invocation_metadata() or ()}
        if not hmac.compare_digest(metadata.get("authorization", "").encode(), self._authorization):
            raise Unauthorized("The rendezvous refused the token. Is it another job's address?")
        self._check_running()
        theirs = metadata.get("kuberefit-protocol", "")
        if theirs != str(protocol.OBSERVER_PROTOCOL if observer else protocol.PROTOCOL):
            release = metadata.get("kuberefit-release", "0.1.0")
            raise Unauthorized(protocol.mismatch("the rendezvous", "the agent", release, theirs))

    def _check_running(self) -> None:
        if self._crash:
            raise Unreachable(self._crash)

    async def _join(self, requests: AsyncIterator[pb.JoinRequest], context: Context) -> None:
        first = await anext(aiter(requests), pb.JoinRequest())
        woken = asyncio.Event()
        # The library holds documents weakly, and these must live until the state has named them.
        brought = self.directory.library.admit(first.documents)
        session = self.directory.join(first.hello, woken.set)
        teller = asyncio.create_task(self._tell(session, woken, context))
        listener = asyncio.create_task(self._listen(session, requests))
        try:
            self.directory.hear(session, first)
            del brought, first
            self._stirred.set()
            done, _ = await asyncio.wait([teller, listener], return_when=asyncio.FIRST_COMPLETED)
            await done.pop()
        finally:
            teller.cancel()
            listener.cancel()
            self.directory.leave(session)
            self._stirred.set()

    async def _listen(self, session: Session, requests: AsyncIterator[pb.JoinRequest]) -> None:
        async for request in requests:
            self.directory.hear(session, request)
            if request.HasField("state"):
                self._stirred.set()

    async def _tell(self, session: Session, woken: asyncio.Event, context: Context) -> None:
        told, told_at = None, 0.0
        while not session.ended:
            self._check_running()
            woken.clear()
            view = self.directory.view(session)
            if view != told or time.monotonic() - told_at >= protocol.HEARTBEAT_SECONDS:
                await context.write(pb.JoinResponse(view=view if view != told else None))
                told, told_at = view, time.monotonic()
            await _until(woken, told_at + protocol.HEARTBEAT_SECONDS - time.monotonic())
        raise Unreachable("The session has expired.")

    async def _find_holders(
        self, request: pb.FindHoldersRequest, context: Context
    ) -> pb.FindHoldersResponse:
        weights = self.directory.weight_set(request.commit.weight_set)
        return pb.FindHoldersResponse(holdings=weights.holders(request.commit))

    async def _fetch(self, request: pb.FetchRequest, context: Context) -> None:
        for name in request.ids:
            if document := self.directory.library.get(name):
                await context.write(pb.FetchResponse(document=document.sealed))

    async def _watch(self, request: pb.WatchRequest, context: Context) -> None:
        told = None
        while True:
            self._check_running()
            changed = self._changed
            fleet = observe.fleet(self.directory)
            if fleet != told:
                await context.write(pb.WatchResponse(fleet=fleet))
                told = fleet
            await changed.wait()

    async def _wait(self, request: pb.WaitRequest, context: Context) -> pb.WaitResponse:
        protocol.require(request.state in ("committed", "staged", "serving"), "unknown state")
        deadline = time.monotonic() + request.timeout_seconds
        weights = self.directory.weight_set(request.weight_set)
        if self._stirred.is_set():  # The shared answers are about to be dropped.
            await self._changed.wait()
        while True:
            self._check_running()
            # All the ranks of a run ask the same, so they share one evaluation for each change.
            about = weights.name, observe.run_meant(weights, request), request.run
            question = *about, request.version, request.state, request.min_replicas
            if question not in self._progress:
                self._progress[question] = observe.progress(weights, request)
            response = self._progress[question]
            if response.reached or response.failure.reason or time.monotonic() >= deadline:
                return response
            await _until(self._changed, deadline - time.monotonic())

    async def _set_policy(
        self, request: pb.SetPolicyRequest, context: Context
    ) -> pb.SetPolicyResponse:
        self.directory.set_policy(request.policy)
        self._stirred.set()
        return pb.SetPolicyResponse()


async def _until(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
