"""A blocking client of the rendezvous. Its failures are kuberefit's errors, not gRPC's."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from kuberefit.errors import InvalidMessage, RefitError, Unauthorized, Unreachable
from kuberefit.rendezvous import grpc_process
from kuberefit.v1 import rendezvous_pb2 as pb
from kuberefit.v1.documents_pb2 import Sealed
from kuberefit.v1.fleet_pb2 import Commit, Fleet, Policy
from kuberefit.wire import protocol
from kuberefit.wire.address import Address
from kuberefit.wire.forks import Birthplace

CALL_SECONDS = 10.0
FETCH_SECONDS = 60.0
OBSERVER_CALLS = ("Watch", "Wait", "SetPolicy")
OPTIONS: list[tuple[str, Any]] = [
    *protocol.GRPC_OPTIONS,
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
    """One channel to a rendezvous. Any thread may call it.

    A function in place of the address is asked before each call, so that credentials can change.
    `agent` is the one that it speaks for.
    """

    def __init__(self, address: Address | Callable[[], Address], agent: str = "") -> None:
        self._locate = address if callable(address) else lambda: address
        self._agent, self._release, self._birthplace = agent, protocol.release(), Birthplace()
        self._grpc = grpc_process.for_clients()
        # Guards the three fields that follow it.
        self._lock = threading.Lock()
        self.address, self._closed = self._locate(), False
        self._channel = self._open_channel()

    def join(
        self, requests: Iterator[pb.JoinRequest]
    ) -> tuple[Iterator[pb.JoinResponse], Callable[[], object]]:
        """The responses, and a function that ends the stream."""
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

    def watch(self, timeout: float | None = None) -> Iterator[Fleet]:
        with self._translated():
            call = self._call("unary_stream", "Watch", pb.WatchRequest(), timeout)
        try:
            yield from (response.fleet for response in self._stream(call))
        finally:
            call.cancel()

    def fleet(self) -> Fleet:
        return next(self.watch(CALL_SECONDS))

    def wait(self, request: pb.WaitRequest) -> pb.WaitResponse:
        response: pb.WaitResponse = self._unary("Wait", request, request.timeout_seconds + 2)
        return response

    def set_policy(self, policy: Policy) -> None:
        self._unary("SetPolicy", pb.SetPolicyRequest(policy=policy))

    def close(self) -> None:
        if self._birthplace.here:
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
        if self.address.certificate:
            options = [*OPTIONS, ("grpc.ssl_target_name_override", protocol.SERVER_NAME)]
            credentials = self._grpc.ssl_channel_credentials(self.address.certificate)
            channel = self._grpc.secure_channel(self.address.target, credentials, options)
        else:
            channel = self._grpc.insecure_channel(self.address.target, OPTIONS)
        return grpc_process.spare_in_children(channel)

    def _call(self, kind: str, name: str, request: object, timeout: float | None) -> Any:
        self._birthplace.check()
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
