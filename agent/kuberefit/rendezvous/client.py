"""A blocking client of the rendezvous, and an agent's session, which reopens whenever it breaks."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from kuberefit.errors import InvalidMessage, RefitError, Unauthorized, Unreachable
from kuberefit.net import protocol
from kuberefit.net.address import Address
from kuberefit.net.documents import Document
from kuberefit.net.forks import ForkGuard
from kuberefit.net.protocol import HEARTBEAT_SECONDS, LEASE_SECONDS, copy, to_failure
from kuberefit.net.timing import SilenceTimer
from kuberefit.rendezvous import forks
from kuberefit.rendezvous.parts import StateOutbox, ViewInbox
from kuberefit.v1 import rendezvous_pb2 as pb
from kuberefit.v1.documents_pb2 import Sealed
from kuberefit.v1.fleet_pb2 import Commit, Failure, Fleet, Policy
from kuberefit.v1.rendezvous_pb2 import AgentState, Hello, JoinRequest, View

log = logging.getLogger(__name__)

CALL_SECONDS = 10.0
FETCH_SECONDS = 60.0
OBSERVER_CALLS = ("Watch", "Wait", "SetPolicy")
OPTIONS: list[tuple[str, Any]] = [
    *protocol.GRPC_OPTIONS,
    ("grpc.ssl_target_name_override", protocol.SERVER_NAME),
    # The token must not go to whatever proxy the environment names.
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 700),
    # Despite its name, this is how long one attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 4_000),
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
]
# By the name of gRPC's status code.
ERRORS: dict[str, type[RefitError]] = {
    "UNAUTHENTICATED": Unauthorized,
    "INVALID_ARGUMENT": InvalidMessage,
    "RESOURCE_EXHAUSTED": InvalidMessage,
}


class OtherCredentials(Unreachable):
    """The rendezvous's certificate is not the one in the address."""


class RendezvousClient:
    """Calls a rendezvous over one TLS channel. Any thread may use it.

    A function in place of the address is asked before each call, so that credentials can change.
    `agent` is the one that it speaks for.
    """

    def __init__(self, address: Address | Callable[[], Address], agent: str = "") -> None:
        self._locate = address if callable(address) else lambda: address
        self._agent, self._release, self._fork_guard = agent, protocol.release(), ForkGuard()
        self._grpc = forks.for_clients()
        # Guards the three fields that follow it.
        self._lock = threading.Lock()
        self.address, self._closed = self._locate(), False
        self._channel = self._open_channel()

    def join(
        self, requests: Iterator[pb.JoinRequest]
    ) -> tuple[Iterator[pb.JoinResponse], Callable[[], object]]:
        """Open a session. Return the responses, and a function that ends the stream."""
        with self._translated():
            call = self._call("stream_stream", "Join", requests, None)
        return self._stream(call), call.cancel

    def find_holders(self, commit: Commit) -> list[pb.Holding]:
        request = pb.FindHoldersRequest(commit=commit, agent=self._agent)
        return list(self._unary("FindHolders", request).holdings)

    def fetch(self, names: Iterable[str]) -> list[Sealed]:
        with self._translated():
            request = pb.FetchRequest(ids=names)
            call = self._call("unary_stream", "Fetch", request, FETCH_SECONDS)
            return [response.document for response in call]

    def watch(self, timeout: float | None = None, history: bool = False) -> Iterator[Fleet]:
        """Yield the whole fleet, now and after each change."""
        with self._translated():
            request = pb.WatchRequest(partial=True, history=history)
            call = self._call("unary_stream", "Watch", request, timeout)
        sets: dict[str, Fleet] = {}
        try:
            for response in self._stream(call):
                fleet = response.fleet
                changed = {name: copy(each) for name, each in fleet.weight_sets.items()}
                for name in response.gone_sets if response.partial else list(sets):
                    sets.pop(name, None)
                for name in sets.keys() - changed.keys():
                    fleet.weight_sets[name].CopyFrom(sets[name])
                sets |= changed
                yield fleet
        finally:
            call.cancel()

    def fleet(self, history: bool = False) -> Fleet:
        return next(self.watch(CALL_SECONDS, history))

    def wait(self, request: pb.WaitRequest) -> pb.WaitResponse:
        response: pb.WaitResponse = self._unary("Wait", request, request.timeout_seconds + 2)
        return response

    def set_policy(self, policy: Policy) -> None:
        self._unary("SetPolicy", pb.SetPolicyRequest(policy=policy))

    def remove(self, request: pb.RemoveRequest) -> pb.RemoveResponse:
        seconds = request.timeout_seconds + CALL_SECONDS
        response: pb.RemoveResponse = self._unary("Remove", request, seconds)
        return response

    def close(self) -> None:
        if self._fork_guard.here:
            with self._lock:
                self._closed = True
            self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _unary(self, name: str, request: object, timeout: float = CALL_SECONDS) -> Any:
        with self._translated():
            return self._call("unary_unary", name, request, timeout)

    def _open_channel(self) -> Any:
        credentials = self._grpc.ssl_channel_credentials(self.address.trusted_certificate)
        channel = self._grpc.secure_channel(self.address.target, credentials, OPTIONS)
        return forks.spare_in_children(channel)

    def _call(self, kind: str, name: str, request: object, timeout: float | None) -> Any:
        self._fork_guard.check()
        with self._lock:
            if (address := self._locate()) != self.address and not self._closed:
                self._channel.close()
                self.address = address
                self._channel = self._open_channel()
            channel = self._channel
        method = getattr(channel, kind)(
            f"/{protocol.SERVICE}/{name}",
            lambda message: message.SerializeToString(),
            getattr(pb, f"{name}Response").FromString,
        )
        number = protocol.OBSERVER_PROTOCOL if name in OBSERVER_CALLS else protocol.PROTOCOL
        metadata = (
            ("authorization", protocol.bearer(address.token)),
            ("kuberefit-release", self._release),
            ("kuberefit-protocol", str(number)),
        )
        return method(request, timeout=timeout, metadata=metadata)

    def _stream(self, call: Iterator[Any]) -> Iterator[Any]:
        with self._translated():
            yield from call

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except self._grpc.RpcError as error:
            if error.code().name in ERRORS:
                raise ERRORS[error.code().name](error.details()) from None
            if "CERTIFICATE_VERIFY_FAILED" in (error.details() or ""):
                if not self.address.certificate:
                    raise Unauthorized(
                        f"The rendezvous at {self.address.target} has another token. Is this "
                        "another job's address, or has it lost its ?cert= part?"
                    ) from None
                raise OtherCredentials(
                    f"The rendezvous at {self.address.target} has other credentials than this "
                    "address: they were rotated, or the job was created again. A sidecar that "
                    "reads its address from a file follows it. Any other needs a restart."
                ) from None
            raise Unreachable(
                f"The rendezvous at {self.address.target} is unreachable: {error.details()}"
            ) from None
        except ValueError as error:  # How gRPC says that the channel has been closed.
            raise Unreachable(f"The connection to the rendezvous is closed: {error}") from None


RETRY_SECONDS = 0.2
# How long a session that is closed waits for the rendezvous to hear of that.
FAREWELL_SECONDS = 1.0


class RendezvousSession:
    """Keeps an agent joined, and sends the rendezvous what changes in its state.

    Its own thread calls `on_view` with each view, and `on_loss` whenever the stream ends. Only a
    stream's first view is whole.
    """

    def __init__(
        self,
        client: RendezvousClient,
        hello: Hello,
        on_view: Callable[[View], None],
        on_loss: Callable[[Failure], None],
    ) -> None:
        self._client, self._hello, self._on_view, self._on_loss = client, hello, on_view, on_loss
        self._inbox, self._outbox = ViewInbox(), StateOutbox()
        # Guards the outbox.
        self._lock = threading.Lock()
        self._changed = threading.Event()
        self._closed = threading.Event()
        self._silence = SilenceTimer()
        # The kind of error that was last logged, while there is no session.
        self._logged: type[Exception] | None = Unreachable
        self._cancel: Callable[[], object] = lambda: None
        self.thread = threading.Thread(target=self._run, name="kuberefit-session", daemon=True)

    @property
    def has_other_credentials(self) -> bool:
        """Whether its last try has found a rendezvous whose credentials are not the address's."""
        return self._logged is OtherCredentials

    def update(self, change: AgentState, documents: dict[str, Document]) -> None:
        """Take a partial state, and the documents that it names."""
        with self._lock:
            self._outbox.update(change, documents)
        self._changed.set()

    def tell(self, state: AgentState, documents: dict[str, Document]) -> None:
        """Take a whole state, and the documents that it names."""
        with self._lock:
            self._outbox.replace(state, documents)
        self._changed.set()

    def close(self) -> None:
        """Say farewell, so that nobody waits for this agent to come back, and disconnect."""
        self._closed.set()
        self._changed.set()
        if self._logged is None:
            self.thread.join(FAREWELL_SECONDS)
        self._client.close()
        self.thread.join(LEASE_SECONDS)

    def _run(self) -> None:
        while not self._closed.is_set():
            try:
                self._run_stream()
                raise Unreachable("The rendezvous has ended the session.")
            except Exception as error:
                # One that is no RefitError is our own fault. Ranks that wait are given it.
                if type(error) is not self._logged and not self._closed.is_set():
                    log.warning("%s", error, exc_info=not isinstance(error, RefitError))
                self._logged = type(error)
                self._on_loss(to_failure(error))
            self._closed.wait(RETRY_SECONDS)

    def _run_stream(self) -> None:
        # Each stream has its own event, so that the sender of an old one cannot take a wake-up.
        changed = self._changed = threading.Event()
        over = threading.Event()
        self._silence.renew()
        try:
            responses, self._cancel = self._client.join(
                self._requests(self._inbox.hello(self._hello), changed, over)
            )
            for response in responses:
                self._silence.renew()
                if response.HasField("view"):
                    self._take(response.view)
        finally:
            over.set()
            changed.set()
            self._cancel()

    def _take(self, view: View) -> None:
        if self._logged:
            log.info("Joined the rendezvous at %s", self._client.address)
        self._logged = None
        self._inbox.add(view)
        self._on_view(view)

    def _requests(
        self, hello: Hello, changed: threading.Event, over: threading.Event
    ) -> Iterator[JoinRequest]:
        """Yield the hello, then changes and heartbeats. gRPC runs it on a thread of its own."""
        first, sent_at = True, 0.0
        while True:
            changed.clear()
            if self._closed.is_set():
                yield JoinRequest(hello=hello if first else None, state=AgentState())
                return
            with self._lock:
                # The sender of an old stream must not take changes from that of the next.
                if over.is_set():
                    return
                request = self._outbox.take(whole=first)
            if request and first:
                request.hello.CopyFrom(hello)
            now = time.monotonic()
            if self._silence.waited() > LEASE_SECONDS:
                self._cancel()
            if request or now - sent_at >= HEARTBEAT_SECONDS:
                first, sent_at = False, now
                yield request or JoinRequest()
            changed.wait(sent_at + HEARTBEAT_SECONDS - time.monotonic())
