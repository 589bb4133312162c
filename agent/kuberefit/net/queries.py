"""Both ends of the connections on which a reader asks holders for documents and tiles.

A reader puts its questions to all holders side by side, so those that do not answer cost one wait.
One thread does that, since many would spend more on handing the GIL around than on the calls.
"""

from __future__ import annotations

import select
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

from google.protobuf.message import DecodeError

from kuberefit.errors import RefitError, TransferFailed
from kuberefit.net.connection import TICK_SECONDS, Connection, Wait, family
from kuberefit.net.protocol import to_failure
from kuberefit.net.timing import SilenceTimer, Silent
from kuberefit.v1.peer_pb2 import PeerRequest, PeerResponse
from kuberefit.v1.transport_pb2 import Contact, Frame

# With no byte from any holder for this long, those that still owe an answer are given up.
QUERY_SECONDS = 5.0
MAX_DIALS_AT_ONCE = 16

Answer = PeerResponse | TransferFailed
# Makes the calls to one agent in turn. It yields whenever it has to wait for its socket.
Conversation = Generator[Wait, None, None]


def answer_queries(connection: Connection, answer: Callable[[PeerRequest], PeerResponse]) -> None:
    """Serve a PeerClient's connection until it ends."""
    while True:
        try:
            request = connection.receive()
        except RefitError as error:  # The client could not parse a refusal's Frame.
            raise ConnectionError(error) from None
        try:
            response = answer(PeerRequest.FromString(request))
        except (RefitError, DecodeError) as error:
            response = PeerResponse(refusal=to_failure(error))
        connection.send(response.SerializeToString())
        del request, response  # Either may be large, and the next request far off.


class PeerClient:
    """Keeps connections for queries. A caller has those that it uses to itself, on any thread."""

    def __init__(self, memory_domain: str = "") -> None:
        self._hello = Frame.Hello(queries=Frame.Queries(memory_domain=memory_domain))
        self._lock = threading.Lock()
        self._idle: dict[str, list[Connection]] = {}
        self._busy: set[Connection] = set()
        self._closed = False

    def call(self, calls: Sequence[tuple[Contact, PeerRequest]]) -> list[Answer]:
        """Return the response to each request, or else why there is none."""
        by_agent: dict[str, dict[int, PeerRequest]] = defaultdict(dict)
        for number, (contact, request) in enumerate(calls):
            by_agent[contact.agent][number] = request
        answers: dict[int, Answer] = {}
        with ExitStack() as stack:
            connected: list[Conversation] = []
            to_dial: list[Conversation] = []
            for agent, requests in by_agent.items():
                conversation = self._converse(calls[min(requests)][0], requests, answers)
                stack.enter_context(closing(conversation))
                (connected if self._idle.get(agent) else to_dial).append(conversation)
            waits = {each: _step(each) for each in connected}
            waits |= zip(to_dial, _step_side_by_side(to_dial), strict=True)
            _finish(waits)
        return [answers[number] for number in range(len(calls))]

    def departed(self) -> list[str]:
        """Close the connections of the agents that have hung up, and give their names."""
        with self._lock:
            gone = [name for name, idle in self._idle.items() if any(c.hung_up for c in idle)]
            for name in gone:
                for connection in self._idle.pop(name):
                    connection.close()
        return gone

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for connection in self._busy:
                connection.interrupt()
            while self._idle:
                for connection in self._idle.popitem()[1]:
                    connection.close()

    def _converse(
        self, contact: Contact, requests: dict[int, PeerRequest], answers: dict[int, Answer]
    ) -> Conversation:
        """Put an answer into `answers` for each of the requests. The first step may dial."""
        try:
            with self._connection_to(contact) as connection:
                for number, request in requests.items():
                    data = yield from connection.exchange(request.SerializeToString())
                    answers[number] = response = PeerResponse.FromString(data)
                    if response.HasField("refusal"):
                        answers[number] = TransferFailed(response.refusal.message)
        except (OSError, DecodeError, RefitError) as error:
            kind = Silent if isinstance(error, TimeoutError) else TransferFailed
            where = f"{contact.host} port {contact.port}"
            failure = kind(f"Its agent at {where} gave no answer: {error}")
            answers.update(dict.fromkeys(requests.keys() - answers.keys(), failure))

    @contextmanager
    def _connection_to(self, contact: Contact) -> Iterator[Connection]:
        """Lend a connection, and keep it for the next call unless this one fails."""
        with self._lock:
            if self._closed:
                raise ConnectionAbortedError("this agent is closed")
            idle = self._idle.get(contact.agent)
            kept = idle.pop() if idle else None
            connection = kept or Connection(socket.socket(family(contact.host)), QUERY_SECONDS)
            self._busy.add(connection)
        in_step = False
        try:
            if not kept:
                connection.dial(contact, self._hello)
            yield connection
            in_step = True
        finally:
            with self._lock:
                self._busy.remove(connection)
                if in_step and not self._closed:
                    self._idle.setdefault(contact.agent, []).append(connection)
                else:
                    connection.close()


def _step(conversation: Conversation) -> Wait | None:
    """Run it until it has to wait, or return None if it has ended."""
    return next(conversation, None)


def _step_side_by_side(conversations: list[Conversation]) -> list[Wait | None]:
    """Take their first steps, each of which blocks while it dials."""
    if len(conversations) < 2:
        return list(map(_step, conversations))
    with ThreadPoolExecutor(MAX_DIALS_AT_ONCE, "kuberefit-dial") as pool:
        return list(pool.map(_step, conversations))


def _finish(waits: dict[Conversation, Wait | None]) -> None:
    """Go on with each conversation whenever its socket is ready, until all have ended."""
    sockets, silence = select.poll(), SilenceTimer()
    waiting: dict[int, Conversation] = {}

    def watch(conversation: Conversation, wait: Wait | None) -> None:
        if wait:
            sockets.register(*wait)
            waiting[wait.descriptor] = conversation

    for conversation, wait in waits.items():
        watch(conversation, wait)
    while waiting and silence.waited() < QUERY_SECONDS:
        for descriptor, _ in sockets.poll(1000 * TICK_SECONDS):
            sockets.unregister(descriptor)
            conversation = waiting.pop(descriptor)
            watch(conversation, _step(conversation))
            silence.renew()
    for conversation in waiting.values():
        with suppress(StopIteration):
            conversation.throw(TimeoutError(f"no byte has come for {QUERY_SECONDS:g} seconds"))
