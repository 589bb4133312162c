"""One-sided READs over NIXL. The holder's Python code takes no part in them."""

from __future__ import annotations

import threading
from contextlib import suppress

from kuberefit.errors import TransferFailed
from kuberefit.transport import host
from kuberefit.transport.base import Region
from kuberefit.transport.nixl.agent import NixlAgent
from kuberefit.transport.nixl.readqueue import NixlTransfer, ReadQueue
from kuberefit.transport.regions import Read, Registered
from kuberefit.v1.documents_pb2 import Endpoint

# Over TCP, a reader that dies with 16 MiB in flight often crashes the holder. With 1 MiB none has.
TCP_WINDOW = 1 << 20
# NIXL keeps every region that a holder ever had, until the two disconnect.
_MAX_GENERATIONS = 4096


class NixlBackend:
    """The NIXL transport of one agent: its registrations, and a channel to each holder."""

    def __init__(self, agent: str, interface: str, registered: Registered) -> None:
        self._rdma = host.has_rdma()
        self._domain = host.memory_domain()
        self._agent = NixlAgent(agent, "" if self._rdma else interface)
        self._lock = threading.Lock()
        self._regions: dict[int, Region] = {}
        self._leaving: set[int] = set()
        self._channels: dict[str, NixlChannel] = {}
        for key, region in registered.regions.items():
            self.register(key, region)

    def register(self, key: int, region: Region) -> None:
        with self._lock:
            self._agent.register(key, region)
            self._regions[key] = region
            self._sweep()

    def deregister(self, key: int) -> None:
        with self._lock:
            self._leaving.add(key)
            self._sweep()

    def describe(self, endpoint: Endpoint) -> None:
        endpoint.nixl.metadata = self._agent.metadata()
        endpoint.rdma = self._rdma
        endpoint.memory_domain = self._domain

    def avoids_tcp(self, endpoint: Endpoint) -> bool:
        shared = bool(self._domain) and endpoint.memory_domain == self._domain
        return shared or (self._rdma and endpoint.rdma)

    def connect(self, endpoint: Endpoint) -> NixlChannel:
        if not endpoint.nixl.metadata:
            raise TransferFailed(f"{endpoint.agent} does not serve the nixl transport.")
        with self._lock:
            self._sweep()
            # A closed channel is still here if it has a stuck read, which only it can see settle.
            channel = self._channels.get(endpoint.agent)
            channel = channel or NixlChannel(self._agent, endpoint, self.avoids_tcp(endpoint))
            channel.update(endpoint)
            self._channels[endpoint.agent] = channel
            return channel

    def close(self) -> None:
        with self._lock:
            for channel in self._channels.values():
                channel.close()
            self._leaving.clear()
            self._sweep()
            if self._channels:
                self._agent.abandon(self._regions)
            else:
                self._agent.close()
            self._regions, self._channels = {}, {}

    def _sweep(self) -> None:
        """Let go of the channels and regions that were kept only for a read in flight."""
        self._channels = {
            name: channel for name, channel in self._channels.items() if not channel.over()
        }
        if self._leaving:
            for key in self._leaving.difference(*(r.landing() for r in self._channels.values())):
                self._leaving.remove(key)
                self._agent.deregister(key, self._regions.pop(key))


class NixlChannel:
    """The NIXL connection to one holder. Over TCP, all of its reads share one queue."""

    def __init__(self, agent: NixlAgent, endpoint: Endpoint, avoids_tcp: bool) -> None:
        self._agent = agent
        self._holder = endpoint.agent
        self._endpoint = endpoint
        self._lock = threading.Lock()
        self._closed = False
        self._failed = False
        self._connected_at = endpoint.generation
        self._queues: set[ReadQueue] = set()
        self._narrow = None if avoids_tcp else self._new_queue()

    def update(self, endpoint: Endpoint) -> None:
        with self._lock:
            self._endpoint = endpoint
            self._meet()
            self._closed = False

    def start(self, read: Read) -> NixlTransfer:
        steps = [part for _, _, part in read.by_devices()]
        if self._narrow:
            steps = [window for step in steps for window in step.windows(TCP_WINDOW)]
        queue = self._narrow or self._new_queue()
        with self._lock:
            if self._closed:
                raise TransferFailed(f"The link to {self._holder} is closed.")
            if self._failed:
                self._meet()
            transfer = queue.add(steps)
            self._queues = {queue, *(other for other in self._queues if other.transfers)}
        queue.advance()
        return transfer

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for queue in self._queues:
                queue.cancel(f"The link to {self._holder} was closed during a read.")
        self.over()

    def over(self) -> bool:
        """Whether it is closed and has settled, in which case it has disconnected."""
        with self._lock:
            if not self._closed or self._busy():
                return False
            with suppress(TransferFailed):
                self._agent.part(self._holder)
            return True

    def landing(self) -> set[int]:
        """The keys of the local regions that a read could still write to."""
        transfers = [each for queue in self._queues for each in list(queue.transfers)]
        return {key for each in transfers for step in list(each.steps) for key in step.landing}

    def _meet(self) -> None:
        # Disconnecting would hide a read from us without stopping it.
        worn = self._endpoint.generation - self._connected_at > _MAX_GENERATIONS
        if (self._failed or worn) and not self._busy():
            self._agent.part(self._holder)
            self._connected_at = self._endpoint.generation
        self._agent.meet(self._holder, self._endpoint.nixl.metadata)
        self._failed = False

    def _busy(self) -> bool:
        for queue in self._queues:
            queue.advance()
        return any(queue.transfers for queue in self._queues)

    def _new_queue(self) -> ReadQueue:
        return ReadQueue(self._agent, self._holder, self._fail)

    def _fail(self) -> None:
        self._failed = True
