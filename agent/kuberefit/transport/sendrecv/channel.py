"""The reader's side of a link: it cuts each read into requests that streams can share."""

import threading
from collections.abc import Iterator

from kuberefit.errors import TransferFailed
from kuberefit.transport.regions import Read
from kuberefit.transport.sendrecv import wire
from kuberefit.transport.sendrecv.pairings import Pairings
from kuberefit.transport.sendrecv.pool import Spawn, StreamPool
from kuberefit.transport.sendrecv.transfer import Request, SendRecvTransfer
from kuberefit.v1.documents_pb2 import Endpoint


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
