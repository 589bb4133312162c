"""Spreads requests over the streams to one holder, so that no caller ever waits on the network."""

import os
import threading
from collections import deque
from collections.abc import Callable

from kuberefit.transport.regions import HOST
from kuberefit.transport.sendrecv.pairings import Pairings
from kuberefit.transport.sendrecv.stream import ReaderStream
from kuberefit.transport.sendrecv.transfer import Request
from kuberefit.v1.documents_pb2 import Endpoint

MAX_STREAMS = 4
_CLOSED = "the link was closed"

# Runs a function on a new thread.
Spawn = Callable[[Callable[[], None]], None]


def _streams_within_host() -> int:
    """Such a stream keeps two cores busy, and more of them only evict each other from the cache."""
    return max(len(os.sched_getaffinity(0)) // 2, 1)


class StreamPool:
    """A queue of requests between one pair of devices, and the streams that take from it.

    Each stream has a thread. Another is opened when a request finds all of them busy, but only
    one at a time, since a holder limits the callers that have not yet shown its secret.
    """

    def __init__(
        self, holder: Endpoint, devices: tuple[int, int], spawn: Spawn, pairings: Pairings
    ) -> None:
        self._holder = holder
        self._devices = devices
        self._spawn, self._pairings = spawn, pairings
        # A stream between two GPUs has an NCCL group, which takes memory on both.
        self._limit = MAX_STREAMS if HOST in devices else 1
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
                stream.interrupt()

    def _find_stream(self) -> None:
        if self._idle:
            self._idle.pop().wake()
        elif not self._opening and len(self._streams) < self._limit:
            stream = None
            try:
                self._opening = stream = ReaderStream(self._holder.sendrecv)
                self._streams.add(stream)
                self._spawn(lambda: self._run(stream))
            except (OSError, RuntimeError) as error:  # Out of descriptors, or of threads.
                if stream:
                    stream.close()
                    self._streams.remove(stream)
                self._opening_failed(str(error))

    def _run(self, stream: ReaderStream) -> None:
        request = None
        try:
            stream.open(*self._devices, self._pairings)
            if stream.within_host:
                self._limit = min(self._limit, _streams_within_host())
            request = self._take(stream)
            while True:
                while request is None:
                    stream.sleep()
                    request = self._take(stream)
                stream.fetch(request)
                # In this order, the caller's next read finds the stream idle and opens no other.
                transfer, request = request.transfer, self._take(stream)
                transfer.end_request()
        except Exception as error:  # Whatever it is, the caller must hear of it.
            self._drop(stream, request, str(error) or type(error).__name__)

    def _take(self, stream: ReaderStream) -> Request | None:
        """The stream's next request. Without one, it counts as idle."""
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
        """The requests fail only if no open stream is left to take them."""
        self._opening = None
        if not self._streams:
            self._fail_waiting(cause)

    def _fail_waiting(self, cause: str) -> None:
        while self._waiting:
            self._waiting.popleft().transfer.end_request(self._error(cause))

    def _error(self, cause: str) -> str:
        address = f"{self._holder.sendrecv.host} port {self._holder.sendrecv.port}"
        return f"Reading from {self._holder.agent} at {address} failed: {cause}"
