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
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any

import grpc

from kuberefit.errors import InvalidMessage, RefitError, Unauthorized, Unreachable
from kuberefit.net import credentials, protocol
from kuberefit.net.credentials import Access
from kuberefit.net.timing import STALL_SECONDS
from kuberefit.rendezvous.directory import explain, observe
from kuberefit.rendezvous.directory.directory import Directory
from kuberefit.rendezvous.directory.feed import ViewFeed
from kuberefit.rendezvous.directory.session import Session
from kuberefit.rendezvous.observers import Waits, Watch
from kuberefit.v1 import rendezvous_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit, Policy

log = logging.getLogger(__name__)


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
# The most documents that one call may ask for.
MAX_FETCHED = protocol.MAX_WORLD_SIZE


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
        self._waits = Waits(self.directory)
        self._watches: set[Watch] = set()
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
                "Remove": method(unary, self._remove, pb.RemoveRequest),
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
            touched, self.directory.touched = self.directory.touched, set()
            self._waits.reconsider(touched)
            for watch in self._watches:
                watch.touched |= touched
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

    def _signature(self, content: pb.Hello) -> bytes:
        data = content.SerializeToString(deterministic=True)
        return hmac.digest(self._signing_key, data, "sha256")[:16]

    def _signatures(self, commits: Iterable[Commit]) -> dict[str, bytes]:
        """Sign each weight set's commits apart, since a view may have only some sets."""
        sets: dict[str, pb.Hello] = defaultdict(pb.Hello)
        for commit in commits:
            sets[commit.weight_set].commits.append(commit)
        return {name: self._signature(content) for name, content in sets.items()}

    def _policy_signature(self, policy: Policy) -> bytes:
        return self._signature(pb.Hello(policy=policy))

    def _sign(self, view: pb.View) -> None:
        view.signatures.update(self._signatures([*view.commits, *view.held]))
        if view.HasField("policy"):
            view.signature = self._policy_signature(view.policy)

    def _is_signed(self, hello: pb.Hello) -> bool:
        ours = self._signatures(hello.commits)
        pairs = [(hello.signatures.get(name, b""), each) for name, each in ours.items()]
        if hello.HasField("policy"):
            pairs.append((hello.signature, self._policy_signature(hello.policy)))
        return all(hmac.compare_digest(*pair) for pair in pairs)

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
        feed, due = ViewFeed(self.directory, session), 0.0
        while not session.ended:
            self._check_running()
            now = time.monotonic()
            woken.clear()
            urgent = feed.gather()
            if feed.has_news:
                due = min(due, now if urgent else now + self._pause(LONG_PAUSE_PER_AGENT))
            if now >= due:
                if view := feed.take():
                    self._sign(view)
                await context.write(pb.JoinResponse(view=view))
                due = now + protocol.HEARTBEAT_SECONDS
            await _until(woken, due - time.monotonic())
        raise Unreachable("The session has expired.")

    async def _find_holders(
        self, request: pb.FindHoldersRequest, context: Context
    ) -> pb.FindHoldersResponse:
        holdings = self.directory.find_holders(request.commit, request.agent)
        return pb.FindHoldersResponse(holdings=holdings)

    async def _fetch(self, request: pb.FetchRequest, context: Context) -> None:
        protocol.require(len(request.ids) <= MAX_FETCHED, f"it names over {MAX_FETCHED} documents")
        for name in dict.fromkeys(request.ids):
            if document := self.directory.cache.get(name):
                await context.write(pb.FetchResponse(document=document.sealed))

    async def _watch(self, request: pb.WatchRequest, context: Context) -> None:
        directory, watch = self.directory, Watch(self.directory, request.partial)
        self._watches.add(watch)
        try:
            while True:
                self._check_running()
                changed, commits = self._changed, directory.commits_made
                due = time.monotonic() + self._pause(LONG_PAUSE_PER_AGENT)
                if response := watch.take():
                    if request.history:
                        observe.add_history(response.fleet, directory)
                    await context.write(response)
                await changed.wait()
                while directory.commits_made == commits and time.monotonic() < due:
                    await _until(self._changed, due - time.monotonic())
        finally:
            self._watches.remove(watch)

    async def _wait(self, request: pb.WaitRequest, context: Context) -> pb.WaitResponse:
        protocol.require(request.state in ("committed", "staged", "serving"), "unknown state")
        protocol.require(request.timeout_seconds >= 0, "the timeout is not valid")
        protocol.require_names(request.weight_set, request.run, request.publisher)
        deadline = time.monotonic() + request.timeout_seconds
        if self._dirty.is_set():  # The shared answers are out of date.
            await self._changed.wait()
        pending = self._waits.ask(request)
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

    async def _remove(self, request: pb.RemoveRequest, context: Context) -> pb.RemoveResponse:
        if self._access(context) < Access.PUBLISH:
            raise Unauthorized("A token to read cannot remove a weight set. Use that to publish.")
        protocol.require(request.timeout_seconds >= 0, "the timeout is not valid")
        protocol.require_names(name := request.weight_set)
        directory, deadline = self.directory, time.monotonic() + request.timeout_seconds
        response = pb.RemoveResponse(removal=request.removal)
        if request.removal.revision:
            directory.restore_removal(name, request.removal)
        elif not directory.settling:
            try:
                response.removal.CopyFrom(directory.remove(name))
            except RefitError as error:
                return pb.RemoveResponse(failure=protocol.to_failure(error))
        self._dirty.set()
        while True:
            self._check_running()
            response.waiting_for = explain.holders_of_removed(directory.look_up(name))
            if directory.settling or not response.removal.revision:
                response.waiting_for = "agents to rejoin the restarted rendezvous"
            if not response.waiting_for or time.monotonic() >= deadline:
                return response
            await _until(self._changed, deadline - time.monotonic())


def _metadata(context: Context) -> dict[str, str]:
    return {name: str(value) for name, value in context.invocation_metadata() or ()}


async def _until(event: asyncio.Event, seconds: float) -> None:
    if event.is_set():
        return
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
