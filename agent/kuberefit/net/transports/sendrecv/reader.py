"""The reader's side of a link: it cuts each read into requests, and spreads them over streams."""

import errno
import logging
import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from kuberefit.errors import TransferFailed
from kuberefit.net import peers
from kuberefit.net.transports.regions import HOST, Read
from kuberefit.net.transports.sendrecv import wire
from kuberefit.net.transports.sendrecv.wire import Carrier, HostCarrier
from kuberefit.v1.transport_pb2 import Endpoint, Frame, SendRecvEndpoint

log = logging.getLogger(__name__)

RETRY_SECONDS = 600.0


class Pairings:
    """Of one reader. Any thread may call it."""

    def __init__(self) -> None:
        # When to try again, by the holder's secret, which is new in each of its lives.
        self._failed: dict[bytes, float] = {}

    def worth_trying(self, holder: SendRecvEndpoint) -> bool:
        return time.monotonic() >= self._failed.get(holder.secret, 0)

    @contextmanager
    def trying(self, holder: SendRecvEndpoint) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failed[holder.secret] = time.monotonic() + RETRY_SECONDS
            log.warning(
                "NCCL made no group with %s, so reads from its GPU go through host memory: %s. "
                "NCCL_DEBUG=INFO may say more.",
                holder.host,
                error,
            )
            raise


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


@dataclass(frozen=True)
class Request:
    """The part of a transfer that one stream asks for at once."""

    transfer: SendRecvTransfer
    read: Read


CONNECT_SECONDS = 20.0


class ReaderStream:
    """Fetches one request at a time. One thread owns it, and others may wake or interrupt it."""

    def __init__(self, holder: SendRecvEndpoint) -> None:
        self._holder = holder
        self._lock = threading.Lock()
        self._interrupted = False
        # It has begun to make an NCCL group.
        self.pairing = False
        self._carrier: Carrier | None = None
        with ExitStack() as opened:
            self._bell = os.eventfd(0)
            opened.callback(os.close, self._bell)
            self._connection = opened.enter_context(socket.socket(peers.family(holder.host)))
            self._socket = wire.FramedSocket(self._connection)
            self._opened = opened.pop_all()
        self._events = select.poll()
        self._events.register(self._bell, select.POLLIN)

    def open(self, remote_device: int, local_device: int, pairings: Pairings) -> None:
        """Connect and show the secret, for reads from that device to this one."""
        self._dial()
        challenge = self._socket.receive("challenge", wire.PATIENCE).challenge
        hello = Frame.Hello(proof=wire.proof(self._holder.secret, challenge))
        if remote_device != HOST:
            hello.device = remote_device
        if local_device == HOST:
            self._introduce(hello)
            self._carrier = HostCarrier(self._socket)
            return

        # A process that reads into device memory has torch.
        from kuberefit.net.transports.sendrecv.gpu import READER, BounceCarrier, PairedCarrier
        from kuberefit.tiles import accelerators

        if remote_device != HOST and pairings.worth_trying(self._holder):
            hello.gpu = accelerators.numbered(local_device).uuid
        self._introduce(hello)
        if not (hello.gpu and self._socket.receive("paired", wire.PATIENCE).paired):
            self._carrier = BounceCarrier(self._socket, local_device)
            return
        with pairings.trying(self._holder):
            self.pairing = True
            self._carrier = PairedCarrier(self._socket, READER, local_device, hello.proof)

    @property
    def within_host(self) -> bool:
        return self._socket.within_host

    def fetch(self, request: Request) -> None:
        assert self._carrier
        read = request.read
        addresses, sizes = (c.astype("<i8").tobytes() for c in (read.remote.addresses, read.sizes))
        self._socket.send(Frame(read=Frame.Read(addresses=addresses, sizes=sizes)))
        self._socket.await_acceptance()
        self._carrier.receive(read.local, read.sizes, request.transfer.count_landed)

    def sleep(self) -> None:
        """Wait to be woken. A holder says nothing unasked, so any sign from it is its leaving."""
        if any(descriptor != self._bell for descriptor, _ in self._events.poll()):
            raise ConnectionResetError("the connection was closed")
        os.eventfd_read(self._bell)

    def wake(self) -> None:
        os.eventfd_write(self._bell, 1)

    def interrupt(self) -> None:
        """Make the owner's call in progress fail, and all of its later ones."""
        with self._lock:
            if not self._interrupted:
                self._interrupted = True
                self._socket.interrupt()
                self.wake()

    def close(self) -> None:
        self.interrupt()
        self._carrier = None
        self._opened.close()

    def _introduce(self, hello: Frame.Hello) -> None:
        self._socket.send(Frame(hello=hello))
        self._socket.await_acceptance()

    def _dial(self) -> None:
        self._connection.setblocking(False)
        code = self._connection.connect_ex((self._holder.host, self._holder.port))
        self._events.register(self._connection, select.POLLOUT)
        if code == errno.EINPROGRESS:
            if not self._events.poll(1000 * CONNECT_SECONDS):
                raise TimeoutError(f"no connection after {CONNECT_SECONDS:g} seconds")
            code = self._connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        self._check_not_interrupted()
        if code:
            raise OSError(code, os.strerror(code))
        self._events.modify(self._connection, select.POLLIN)
        self._connection.setblocking(True)

    def _check_not_interrupted(self) -> None:
        if self._interrupted:
            raise ConnectionAbortedError("the stream was interrupted")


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


class SendRecvChannel:
    """The streams to one holder, in a pool for each pair of devices that has been read between."""

    def __init__(self, holder: Endpoint, spawn: Spawn, pairings: Pairings) -> None:
        self._holder = holder
        self._spawn, self._pairings = spawn, pairings
        self._lock = threading.Lock()
        self._closed = False
        self._pools: dict[tuple[int, int], StreamPool] = {}

    def update(self, endpoint: Endpoint) -> None:
        """An agent keeps its address and its secret for life."""

    def start(self, read: Read) -> SendRecvTransfer:
        pieces = [
            (self._pool((remote, local)), piece)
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

    def _pool(self, devices: tuple[int, int]) -> StreamPool:
        with self._lock:
            if self._closed:
                raise TransferFailed(f"The link to {self._holder.agent} is closed.")
            if devices not in self._pools:
                self._pools[devices] = StreamPool(
                    self._holder, devices, self._spawn, self._pairings
                )
            return self._pools[devices]


def _cut(read: Read) -> Iterator[Read]:
    if len(read.sizes) <= wire.MAX_SPANS:
        yield from read.windows(wire.MAX_BYTES)
        return
    for first in range(0, len(read.sizes), wire.MAX_SPANS):
        yield from read[first : first + wire.MAX_SPANS].windows(wire.MAX_BYTES)
