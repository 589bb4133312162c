"""Serves the directory over gRPC, and checks each caller's token. It runs on one event loop.

The rendezvous keeps nothing on disk: after a restart, the agents bring back the commits and the
policy. An agent that may only read could so publish or steer. Each view is therefore signed with a
key that follows from the job's token to steer, and only a signed hello counts as the word of an
earlier rendezvous.
"""

import asyncio
import contextlib
import hmac
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any
from weakref import WeakValueDictionary

import grpc

from kuberefit.errors import InvalidMessage, RefitError, Unauthorized, Unreachable
from kuberefit.net import credentials, protocol
from kuberefit.net.credentials import Access
from kuberefit.net.timing import STALL_SECONDS
from kuberefit.rendezvous.directory import observe
from kuberefit.rendezvous.directory.directory import Directory
from kuberefit.rendezvous.directory.session import Session
from kuberefit.rendezvous.directory.weight_set import WeightSet
from kuberefit.v1 import rendezvous_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit, Policy
from kuberefit.v1.rendezvous_pb2 import WaitRequest, WaitResponse

log = logging.getLogger(__name__)


class PendingWait:
    """Holds the answer to a Wait. `over` is set while waiting longer would not change it."""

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
    """Lets callers that wait for the same thing share one evaluation of it."""

    def __init__(self) -> None:
        self._pending: WeakValueDictionary[tuple[object, ...], PendingWait] = WeakValueDictionary()

    def ask(self, weights: WeightSet, request: WaitRequest) -> PendingWait:
        # A publisher's run never changes. The newest run, or the last of a name, may.
        own = observe.run_meant(weights, request) if request.publisher and not request.run else ""

        def evaluate() -> WaitResponse:
            return observe.progress(weights, request, own or observe.run_meant(weights, request))

        about = weights.name, request.run, "" if request.run else own or request.publisher
        name = *about, request.version, request.state, request.min_replicas
        return self._pending.get(name) or self._pending.setdefault(name, PendingWait(evaluate))

    def reconsider(self) -> None:
        for pending in list(self._pending.values()):
            pending.reconsider()

    def interrupt(self) -> None:
        for pending in list(self._pending.values()):
            pending.over.set()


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
        self._bearers = {
            access: protocol.bearer(credentials.weakened(token, access)).encode()
            for access in Access
        }
        self._signing_key = credentials.derive(token, "views")
        self.directory = Directory(time.monotonic, time.time, managed=managed)
        self._dirty = asyncio.Event()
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

    def note_change(self) -> None:
        """Have the timers and the observers look at the directory, which has changed."""
        self._dirty.set()

    async def run_timers(self) -> None:
        """Run the directory's timers, and tell observers of changes."""
        try:
            await self._run_timers()
        except Exception as error:
            log.exception("The rendezvous has crashed")
            self._crash = f"The rendezvous has crashed. {type(error).__name__}: {error}"
            self._changed.set()
            self._waits.interrupt()

    async def _run_timers(self) -> None:
        ticked = time.monotonic()
        while True:
            await _until(self._dirty, min(self.directory.alarm - time.monotonic(), TICK_SECONDS))
            self._dirty.clear()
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
        self._access(context)
        self._check_running()
        metadata = _metadata(context)
        theirs = metadata.get("kuberefit-protocol", "")
        if theirs != str(protocol.OBSERVER_PROTOCOL if observer else protocol.PROTOCOL):
            release = metadata.get("kuberefit-release", "unknown")
            raise Unauthorized(protocol.mismatch("the rendezvous", "the agent", release, theirs))

    def _access(self, context: Context) -> Access:
        shown = _metadata(context).get("authorization", "").encode()
        for access, bearer in self._bearers.items():
            if hmac.compare_digest(shown, bearer):
                return access
        raise Unauthorized("The rendezvous refused the token. Is it another job's address?")

    def _signature(self, commits: Iterable[Commit], policy: Policy | None) -> bytes:
        content = pb.Hello(commits=commits, policy=policy).SerializeToString(deterministic=True)
        return hmac.digest(self._signing_key, content, "sha256")[:16]

    def _sign(self, view: pb.View) -> pb.View:
        signed, policy = protocol.copy(view), view.policy if view.HasField("policy") else None
        signed.signature = self._signature([*view.commits, *view.held], policy)
        return signed

    def _is_signed(self, hello: pb.Hello) -> bool:
        policy = hello.policy if hello.HasField("policy") else None
        return hmac.compare_digest(hello.signature, self._signature(hello.commits, policy))

    def _check_running(self) -> None:
        if self._crash:
            raise Unreachable(self._crash)

    async def _join(self, requests: AsyncIterator[pb.JoinRequest], context: Context) -> None:
        first = await anext(aiter(requests), pb.JoinRequest())
        woken = asyncio.Event()
        # The cache holds documents weakly, and these must live until the state has named them.
        brought = self.directory.cache.admit(first.documents)
        session = self.directory.join(
            first.hello, woken.set, self._access(context), self._is_signed(first.hello)
        )
        sender = asyncio.create_task(self._send_views(session, woken, context))
        receiver = asyncio.create_task(self._receive_states(session, requests))
        try:
            self.directory.hear(session, first)
            del brought, first
            self._dirty.set()
            done, _ = await asyncio.wait([sender, receiver], return_when=asyncio.FIRST_COMPLETED)
            await done.pop()
        finally:
            sender.cancel()
            receiver.cancel()
            self.directory.leave(session)
            self._dirty.set()

    async def _receive_states(
        self, session: Session, requests: AsyncIterator[pb.JoinRequest]
    ) -> None:
        async for request in requests:
            self.directory.hear(session, request)
            if request.HasField("state"):
                self._dirty.set()

    async def _send_views(self, session: Session, woken: asyncio.Event, context: Context) -> None:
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
                await context.write(
                    pb.JoinResponse(view=self._sign(view) if view != told else None)
                )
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
            if document := self.directory.cache.get(name):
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
        if self._dirty.is_set():  # The shared answers are out of date.
            await self._changed.wait()
        pending = self._waits.ask(weights, request)
        await _until(pending.over, deadline - time.monotonic())
        self._check_running()
        return pending.answer

    async def _set_policy(
        self, request: pb.SetPolicyRequest, context: Context
    ) -> pb.SetPolicyResponse:
        if (access := self._access(context)) < Access.STEER:
            raise Unauthorized(f"A token to {access} cannot set the job's policy.")
        self.directory.set_policy(request.policy)
        self._dirty.set()
        return pb.SetPolicyResponse()


def _metadata(context: Context) -> dict[str, str]:
    return {name: str(value) for name, value in context.invocation_metadata() or ()}


def _awaited_part(view: pb.View) -> object:
    """Return what an agent needs for its next step. The rest can go with the next message."""
    publishers = {name: (p.run_id, p.unproved, p.refusing) for name, p in view.publishers.items()}
    return view.replicas, publishers, dict(view.store)


async def _until(event: asyncio.Event, seconds: float) -> None:
    if event.is_set():
        return
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
