"""The sendrecv transport: it cuts each read into requests, and spreads them over bulk streams.

Hazard: a transfer has settled only when no stream can write to its destination any more. So a
request that a stream has taken is ended by that stream's thread, and never by `close`.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple
from weakref import WeakSet

from kuberefit.errors import TransferFailed
from kuberefit.net.connection import Connection
from kuberefit.net.listener import Listener
from kuberefit.net.transports.regions import HOST, Read, Registry
from kuberefit.net.transports.sendrecv import stream as streams
from kuberefit.net.transports.sendrecv.stream import ReaderStream
from kuberefit.tiles.cores import usable_cores
from kuberefit.v1.transport_pb2 import Contact, Endpoint, Frame

MAX_STREAMS = 4
_CLOSED = "the link was closed"
_CLOSE_SECONDS = 2.0


class SendRecvBackend:
    """Serves an agent's memory on its listener, and runs the threads of the agent's own reads.

    `encrypt` is asked at the start of each read whether to seal it.
    """

    def __init__(self, listener: Listener, registry: Registry, encrypt: Callable[[], bool]) -> None:
        self._contact, self._registry, self.encrypt = listener.contact, registry, encrypt
        self.nccl_retry: dict[str, float] = {}
        self._lock = threading.Lock()
        self._threads: WeakSet[threading.Thread] = WeakSet()
        listener.handlers["stream"] = self._serve

    def describe(self, endpoint: Endpoint) -> None:
        endpoint.sendrecv.CopyFrom(self._contact)

    def connect(self, endpoint: Endpoint) -> "SendRecvChannel":
        if not endpoint.HasField("sendrecv"):
            raise TransferFailed(f"{endpoint.agent} does not serve the sendrecv transport.")
        return SendRecvChannel(self, endpoint.sendrecv)

    def close(self) -> None:
        """Wait for the streams' threads, once the listener and the channels have been closed.

        A thread that leaves torch while the interpreter exits would abort the process.
        """
        deadline = time.monotonic() + _CLOSE_SECONDS
        with self._lock:
            threads = list(self._threads)
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def spawn(self, work: Callable[[], None]) -> None:
        thread = threading.Thread(target=work, name="kuberefit-receive", daemon=True)
        thread.start()
        with self._lock:
            self._threads.add(thread)

    def _serve(self, connection: Connection, hello: Frame.Hello) -> None:
        thread = threading.current_thread()
        thread.name = "kuberefit-send"
        with self._lock:
            self._threads.add(thread)
        streams.serve(connection, hello.stream, self._registry)


class SendRecvTransfer:
    """A read that was cut into requests. It has settled once each of them has ended."""

    def __init__(self, requests: int, connecting: Callable[[], bool] = bool) -> None:
        self._left, self._connecting = requests, connecting
        self._changed = threading.Condition(threading.Lock())
        self._error = ""
        self.landed_bytes = 0

    @property
    def settled(self) -> bool:
        return not self._left

    @property
    def connecting(self) -> bool:
        return self._connecting()

    def wait(self, timeout: float) -> bool:
        with self._changed:
            settled = self._changed.wait_for(lambda: not self._left, timeout)
            if self._error:
                raise TransferFailed(self._error)
        return settled

    def count_landed(self, nbytes: int) -> None:
        with self._changed:
            self.landed_bytes += nbytes

    def end_request(self, error: str = "") -> None:
        with self._changed:
            self._error = self._error or error
            self._left -= 1
            if not self._left:
                self._changed.notify_all()


class Request(NamedTuple):
    """The part of a transfer that one stream asks for at once."""

    transfer: SendRecvTransfer
    read: Read


class StreamKind(NamedTuple):
    """What a stream is opened for. It carries no other reads."""

    remote_device: int
    local_device: int
    sealed: bool


def _streams_within_host() -> int:
    """Allow a stream for every two cores. More would only evict each other from the cache."""
    return max(usable_cores() // 2, 1)


class StreamPool:
    """Queues the requests of one kind for one holder, and runs the streams that take them.

    Each stream has a thread. Another is opened when a request finds all of them busy, but only
    one at a time, since a holder limits the callers that have not yet shown its secret.
    """

    def __init__(self, backend: SendRecvBackend, holder: Contact, kind: StreamKind) -> None:
        self._backend, self._holder, self._kind = backend, holder, kind
        # A stream between two GPUs may have an NCCL group, which takes memory on both.
        two_gpus = HOST not in (kind.remote_device, kind.local_device)
        self._limit = 1 if two_gpus else MAX_STREAMS
        self._lock = threading.Lock()
        self._closed = False
        self._waiting: deque[Request] = deque()
        self._streams: set[ReaderStream] = set()
        self._opening: ReaderStream | None = None
        # The last to fall idle is the first to be woken: its congestion window is the widest.
        self._idle: list[ReaderStream] = []

    def submit(self, request: Request) -> None:
        with self._lock:
            self._waiting.append(request)
            if self._closed:
                self._fail_waiting(_CLOSED)
            else:
                self._find_stream()

    @property
    def pairing(self) -> bool:
        """Whether its requests wait for an NCCL group to be made."""
        return (stream := self._opening) is not None and stream.pairing

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._fail_waiting(_CLOSED)
            for stream in self._streams:
                stream.connection.interrupt()

    def _find_stream(self) -> None:
        if self._idle:
            self._idle.pop().wake()
        elif not self._opening and len(self._streams) < self._limit:
            stream = None
            try:
                self._opening = stream = ReaderStream(self._holder)
                self._streams.add(stream)
                self._backend.spawn(lambda: self._run(stream))
            except (OSError, RuntimeError) as error:  # Out of descriptors, or of threads.
                if stream:
                    stream.close()
                    self._streams.remove(stream)
                self._opening_failed(str(error))

    def _run(self, stream: ReaderStream) -> None:
        request = None
        try:
            stream.open(*self._kind, self._backend.nccl_retry)
            if stream.connection.within_host:
                self._limit = min(self._limit, _streams_within_host())
            request = self._take(stream)
            while True:
                while request is None:
                    stream.sleep()
                    request = self._take(stream)
                stream.fetch(request.read, request.transfer.count_landed)
                # In this order, the caller's next read finds the stream idle and opens no other.
                transfer, request = request.transfer, self._take(stream)
                transfer.end_request()
        except Exception as error:  # Whatever it is, the caller must hear of it.
            self._drop(stream, request, str(error) or type(error).__name__)

    def _take(self, stream: ReaderStream) -> Request | None:
        """Give the stream its next request, or else count it as idle."""
        with self._lock:
            request = self._waiting.popleft() if self._waiting else None
            if request is None:
                self._idle.append(stream)
            if stream is self._opening:
                self._opening = None
                if self._waiting:
                    self._find_stream()
            return request

    def _drop(self, stream: ReaderStream, request: Request | None, cause: str) -> None:
        with self._lock:
            self._streams.remove(stream)
            self._idle = [other for other in self._idle if other is not stream]
            if request:
                request.transfer.end_request(self._error(_CLOSED if self._closed else cause))
            if stream is self._opening:
                self._opening_failed(cause)
            elif self._waiting:
                self._find_stream()
        stream.close()

    def _opening_failed(self, cause: str) -> None:
        """Fail the waiting requests, unless an open stream is left to take them."""
        self._opening = None
        if not self._streams:
            self._fail_waiting(cause)

    def _fail_waiting(self, cause: str) -> None:
        while self._waiting:
            self._waiting.popleft().transfer.end_request(self._error(cause))

    def _error(self, cause: str) -> str:
        address = f"{self._holder.host} port {self._holder.port}"
        return f"Reading from {self._holder.agent} at {address} failed: {cause}"


class SendRecvChannel:
    """Reads from one holder, through a pool of streams for each kind of read."""

    def __init__(self, backend: SendRecvBackend, holder: Contact) -> None:
        self._backend, self._holder = backend, holder
        self._lock = threading.Lock()
        self._closed = False
        self._pools: dict[StreamKind, StreamPool] = {}

    def update(self, endpoint: Endpoint) -> None:
        """Do nothing, since an agent keeps its Contact for life."""

    def start(self, read: Read) -> SendRecvTransfer:
        sealed = self._backend.encrypt()
        pieces = [
            (self._pool(StreamKind(remote, local, sealed)), piece)
            for remote, local, part in read.by_devices()
            for piece in _cut(part)
        ]
        pools = {pool for pool, _ in pieces}
        transfer = SendRecvTransfer(len(pieces), lambda: any(pool.pairing for pool in pools))
        for pool, piece in pieces:
            pool.submit(Request(transfer, piece))
        return transfer

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for pool in self._pools.values():
                pool.close()

    def _pool(self, kind: StreamKind) -> StreamPool:
        with self._lock:
            if self._closed:
                raise TransferFailed(f"The link to {self._holder.agent} is closed.")
            if kind not in self._pools:
                self._pools[kind] = StreamPool(self._backend, self._holder, kind)
            return self._pools[kind]


def _cut(read: Read) -> Iterator[Read]:
    if len(read.sizes) <= streams.MAX_SPANS:
        yield from read.windows(streams.MAX_BYTES)
        return
    for first in range(0, len(read.sizes), streams.MAX_SPANS):
        yield from read[first : first + streams.MAX_SPANS].windows(streams.MAX_BYTES)
