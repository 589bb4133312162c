"""The reader's side. One thread posts receives and asks for them, and another sees them land.

So a caller never waits on the holder, and the next request is there when the last one ends.
"""

from __future__ import annotations

import socket
import threading
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import numpy as np

from kuberefit.errors import RefitError, TransferFailed
from kuberefit.transport.regions import HOST, Read
from kuberefit.transport.sendrecv import channel as wire
from kuberefit.v1.documents_pb2 import Endpoint
from kuberefit.v1.sendrecv_pb2 import Frame

if TYPE_CHECKING:
    from torch import Tensor

    from kuberefit.transport.sendrecv.group import Group

CONNECT_SECONDS = 20.0
# A smaller span costs less to copy twice than to send as a message of its own.
_WHOLE_BYTES = wire.MAX_BYTES // wire.MAX_WHOLE
_MAX_POSTED = 4


class SendRecvTransfer:
    def __init__(self, requests: int) -> None:
        self._left = requests
        self._error = ""
        self._changed = threading.Condition()

    @property
    def settled(self) -> bool:
        return not self._left

    def wait(self, timeout: float) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: not self._left, timeout)
        if self._error:
            raise TransferFailed(self._error)
        return not self._left

    def end_request(self, error: str) -> None:
        with self._changed:
            self._error = self._error or error
            self._left -= 1
            self._changed.notify_all()


@dataclass
class _Request:
    transfer: SendRecvTransfer
    read: Read
    works: list[Any]
    # The spans that arrive together in `scratch`.
    packed: Read | None = None
    scratch: Tensor | None = None


class Session:
    """One connection and its group. The first failure ends it, and all of its requests."""

    def __init__(self, holder: Endpoint, remote_device: int, local_device: int) -> None:
        self._holder = holder
        self._remote_device, self._local_device = remote_device, local_device
        self._lock = threading.Lock()
        self._channel: wire.Channel | None = None
        self._group: Group | None = None
        self._waiting: SimpleQueue[_Request | None] = SimpleQueue()
        self._posted: SimpleQueue[_Request | None] = SimpleQueue()
        self._room = threading.Semaphore(_MAX_POSTED)
        self._scratch: list[Tensor] = []
        self._connecting = True
        self.error = ""
        self.threads = [
            threading.Thread(target=work, name=f"kuberefit{work.__name__}", daemon=True)
            for work in (self._post_all, self._land_all)
        ]
        for thread in self.threads:
            thread.start()

    def submit(self, transfer: SendRecvTransfer, read: Read) -> None:
        with self._lock:
            if self.error:
                transfer.end_request(self.error)
            else:
                self._waiting.put(_Request(transfer, read, []))

    def end(self, cause: str) -> None:
        with self._lock:
            if self.error:
                return
            address = f"{self._holder.sendrecv.host} port {self._holder.sendrecv.port}"
            self.error = f"Reading from {self._holder.agent} at {address} failed: {cause}"
            if self._group:
                self._group.abort()
            if self._channel:
                self._channel.interrupt()
            # Nothing interrupts an import of torch or a connect, and these need not wait for one.
            while self._connecting and not self._waiting.empty():
                if request := self._waiting.get():
                    request.transfer.end_request(self.error)
            self._waiting.put(None)

    def _post_all(self) -> None:
        try:
            self._connect()
        except Exception as error:  # Whatever it is, the caller must hear of it.
            self._fail(error)
        with self._lock:
            self._connecting = False
        while request := self._waiting.get():
            self._room.acquire()
            try:
                self._post(request)
            except Exception as error:
                self._fail(error)
            self._posted.put(request)
            del request
        self._posted.put(None)

    def _land_all(self) -> None:
        while request := self._posted.get():
            try:
                self._land(request)
            except Exception as error:
                self._fail(error)
            # Under the lock, an error means that the group has been aborted and nothing can land.
            with self._lock:
                transfer, request = request.transfer, None
                transfer.end_request(self.error)
            self._room.release()
        if self._channel:
            self._channel.close()
        self._group = None
        self._scratch.clear()

    def _connect(self) -> None:
        where = self._holder.sendrecv
        connection = socket.create_connection((where.host, where.port), CONNECT_SECONDS)
        self._channel = channel = wire.Channel(connection)
        if self.error:
            return
        proof = wire.proof(where.secret, channel.receive("challenge", wire.PATIENCE).challenge)
        channel.send(Frame(hello=Frame.Hello(proof=proof, device=self._remote_device)))

        # Only now, so that the holder imports torch at the same time.
        from kuberefit.transport.sendrecv.group import READER, Group

        self._group = Group(channel, READER, self._local_device, proof)
        if not self.error:
            self._group.greet()

    def _post(self, request: _Request) -> None:
        if self.error:
            return
        from kuberefit.transport.sendrecv.views import views

        assert self._group and self._channel
        read = request.read
        alone = (read.sizes >= _WHOLE_BYTES) | (len(read.sizes) == 1)
        alone &= read.local.devices == self._local_device
        whole = int(alone.sum())
        if 0 < whole < len(alone):
            read = read[np.argsort(~alone, kind="stable")]
        messages = views(read.local[:whole], read.sizes[:whole])
        if whole < len(alone):
            request.packed = read[whole:]
            nbytes = int(request.packed.sizes.sum())
            spare = self._scratch.pop() if self._scratch else None
            fits = spare is not None and len(spare) >= nbytes
            request.scratch = spare if fits else self._group.buffer(nbytes)
            assert request.scratch is not None
            messages.append(request.scratch[:nbytes])
        request.works = [self._group.receive(message) for message in messages]
        addresses, sizes = (c.astype("<i8").tobytes() for c in (read.remote.addresses, read.sizes))
        self._channel.send(Frame(read=Frame.Read(addresses=addresses, sizes=sizes, whole=whole)))

    def _land(self, request: _Request) -> None:
        if self.error:
            return
        from kuberefit.transport.sendrecv.views import unpack

        assert self._group
        self._group.finish(request.works)
        if request.packed and request.scratch is not None:
            unpack(request.packed.local, request.packed.sizes, request.scratch)
            self._group.flush()
            self._scratch.append(request.scratch)

    def _fail(self, error: Exception) -> None:
        """A holder that refuses a read sends its reason, and then closes the group."""
        if self._channel and not self._connecting and not self.error:
            try:
                with suppress(OSError):
                    self._channel.receive("refusal", 0.2)
            except RefitError as refusal:
                error = refusal
        self.end(str(error) or type(error).__name__)


class Route:
    """Bytes between two GPUs go over NCCL, and all others over gloo."""

    def __init__(self, holder: Endpoint, threads: WeakSet[threading.Thread]) -> None:
        self._holder = holder
        self._threads = threads
        self._lock = threading.Lock()
        self._closed = False
        self._sessions: dict[tuple[int, int], Session] = {}

    def update(self, endpoint: Endpoint) -> None:
        self._holder = endpoint

    def start(self, read: Read) -> SendRecvTransfer:
        requests = [
            (self._session(remote, local), window)
            for remote, local, part in read.by_devices()
            for first in range(0, len(part.sizes), wire.MAX_SPANS)
            for window in part[first : first + wire.MAX_SPANS].windows(wire.MAX_BYTES)
        ]
        transfer = SendRecvTransfer(len(requests))
        for session, window in requests:
            session.submit(transfer, window)
        return transfer

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for session in self._sessions.values():
                session.end("the link was closed")

    def _session(self, remote: int, local: int) -> Session:
        devices = (HOST, HOST) if HOST in (remote, local) else (remote, local)
        with self._lock:
            if self._closed:
                raise TransferFailed(f"The link to {self._holder.agent} is closed.")
            session = self._sessions.get(devices)
            if session is None or session.error:
                session = self._sessions[devices] = Session(self._holder, *devices)
                self._threads.update(session.threads)
            return session
