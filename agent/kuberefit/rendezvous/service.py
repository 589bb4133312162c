"""The directory behind gRPC. Everything here runs on one event loop."""

import asyncio
import contextlib
import hmac
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any
from weakref import WeakValueDictionary

import grpc

from kuberefit.errors import InvalidMessage, RefitError, Unauthorized, Unreachable
from kuberefit.net import protocol
from kuberefit.net.timing import STALL_SECONDS
from kuberefit.rendezvous.directory import observe
from kuberefit.rendezvous.directory.directory import Directory
from kuberefit.rendezvous.directory.session import Session
from kuberefit.rendezvous.directory.weight_set import WeightSet
from kuberefit.v1 import rendezvous_pb2 as pb
from kuberefit.v1.rendezvous_pb2 import WaitRequest, WaitResponse

log = logging.getLogger(__name__)


class Question:
    """`over` is set while waiting longer would not change the answer."""

    def __init__(self, evaluate: Callable[[], WaitResponse]) -> None:
        self._evaluate, self.over = evaluate, asyncio.Event()
        self.reconsider()

    def reconsider(self) -> None:
        self.answer = self._evaluate()
        if self.answer.reached or self.answer.failure.reason:
            self.over.set()
        else:
            self.over.clear()


class Waits:
    """Keeps each question for as long as a caller holds it."""

    def __init__(self) -> None:
        self._questions: WeakValueDictionary[tuple[object, ...], Question] = WeakValueDictionary()

    def ask(self, weights: WeightSet, request: WaitRequest) -> Question:
        # A publisher's run never changes. The newest run, or the last of a name, may.
        own = observe.run_meant(weights, request) if request.publisher and not request.run else ""

        def evaluate() -> WaitResponse:
            return observe.progress(weights, request, own or observe.run_meant(weights, request))

        about = weights.name, request.run, "" if request.run else own or request.publisher
        name = *about, request.version, request.state, request.min_replicas
        return self._questions.get(name) or self._questions.setdefault(name, Question(evaluate))

    def reconsider(self) -> None:
        for question in list(self._questions.values()):
            question.reconsider()

    def interrupt(self) -> None:
        for question in list(self._questions.values()):
            question.over.set()


Context = grpc.aio.ServicerContext[Any, Any]
CODES = {
    Unauthorized: grpc.StatusCode.UNAUTHENTICATED,
    InvalidMessage: grpc.StatusCode.INVALID_ARGUMENT,
    Unreachable: grpc.StatusCode.UNAVAILABLE,
}
# What news costs grows with the fleet, and so does the pause in which it is gathered. Waits and a
# watch's new commits, which hold up a refit, have the short one. What can wait has the long one.
SHORT_PAUSE_PER_AGENT, LONG_PAUSE_PER_AGENT = 1e-4, 3e-3
MAX_PAUSE_SECONDS = 5.0
# A fleet of this many agents is told everything at once.
SMALL_FLEET = 20
TICK_SECONDS = 1.0


class Service:
    """Turns calls into the directory's events, and its changes into responses."""

    def __init__(self, token: str, *, managed: bool) -> None:
        self._authorization = protocol.bearer(token).encode()
        self.directory = Directory(time.monotonic, time.time, managed=managed)
        self._stirred = asyncio.Event()
        self._changed = asyncio.Event()
        self._waits = Waits()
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

    def stir(self) -> None:
        """The directory has changed."""
        self._stirred.set()

    async def keep_time(self) -> None:
        """Runs the directory's timers, and tells observers of changes."""
        try:
            await self._keep_time()
        except Exception as error:
            log.exception("The rendezvous has crashed")
            self._crash = f"The rendezvous has crashed. {type(error).__name__}: {error}"
            self._changed.set()
            self._waits.interrupt()

    async def _keep_time(self) -> None:
        ticked = time.monotonic()
        while True:
            await _until(self._stirred, min(self.directory.alarm - time.monotonic(), TICK_SECONDS))
            self._stirred.clear()
            if (gap := time.monotonic() - ticked) > STALL_SECONDS:
                self.directory.excuse(gap - STALL_SECONDS)
            ticked = time.monotonic()
            self.directory.tick()
            self._waits.reconsider()
            changed, self._changed = self._changed, asyncio.Event()
            changed.set()
            await asyncio.sleep(min(self._pause(SHORT_PAUSE_PER_AGENT), TICK_SECONDS))

    def _pause(self, per_agent: float) -> float:
        return min(
            max(len(self.directory.sessions) - SMALL_FLEET, 0) * per_agent, MAX_PAUSE_SECONDS
        )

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
        view, told, due = self.directory.view(session), pb.View(), 0.0
        while not session.ended:
            self._check_running()
            now = time.monotonic()
            if woken.is_set():
                woken.clear()
                if (view := self.directory.view(session)) != told:
                    urgent = _awaited_part(view) != _awaited_part(told)
                    due = min(due, now if urgent else now + self._pause(LONG_PAUSE_PER_AGENT))
            if now >= due:
                await context.write(pb.JoinResponse(view=view if view != told else None))
                told, due = view, now + protocol.HEARTBEAT_SECONDS
            await _until(woken, due - time.monotonic())
        raise Unreachable("The session has expired.")

    async def _find_holders(
        self, request: pb.FindHoldersRequest, context: Context
    ) -> pb.FindHoldersResponse:
        weights = self.directory.weight_set(request.commit.weight_set)
        asker = self.directory.sessions.get(request.agent)
        holdings = weights.holders(request.commit, asker.location if asker else ())
        return pb.FindHoldersResponse(holdings=holdings)

    async def _fetch(self, request: pb.FetchRequest, context: Context) -> None:
        for name in request.ids:
            if document := self.directory.library.get(name):
                await context.write(pb.FetchResponse(document=document.sealed))

    async def _watch(self, request: pb.WatchRequest, context: Context) -> None:
        told = None
        while True:
            self._check_running()
            changed, newest = self._changed, self.directory.newest
            fleet = observe.fleet(self.directory)
            due = time.monotonic() + self._pause(LONG_PAUSE_PER_AGENT)
            if fleet != told:
                await context.write(pb.WatchResponse(fleet=fleet))
                told = fleet
            await changed.wait()
            while self.directory.newest == newest and time.monotonic() < due:
                await _until(self._changed, due - time.monotonic())

    async def _wait(self, request: pb.WaitRequest, context: Context) -> pb.WaitResponse:
        protocol.require(request.state in ("committed", "staged", "serving"), "unknown state")
        deadline = time.monotonic() + request.timeout_seconds
        weights = self.directory.weight_set(request.weight_set)
        if self._stirred.is_set():  # The shared answers are out of date.
            await self._changed.wait()
        question = self._waits.ask(weights, request)
        await _until(question.over, deadline - time.monotonic())
        self._check_running()
        return question.answer

    async def _set_policy(
        self, request: pb.SetPolicyRequest, context: Context
    ) -> pb.SetPolicyResponse:
        self.directory.set_policy(request.policy)
        self._stirred.set()
        return pb.SetPolicyResponse()


def _awaited_part(view: pb.View) -> object:
    """What an agent needs for its next step. The rest can go with the next message."""
    publishers = {name: (p.run_id, p.unproved, p.refusing) for name, p in view.publishers.items()}
    return view.replicas, publishers, dict(view.store)


async def _until(event: asyncio.Event, seconds: float) -> None:
    if event.is_set():
        return
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
