"""The NIXL transport: one-sided reads, in which the holder's Python code takes no part.

Hazards:
- NIXL neither authenticates nor encrypts. So UCX gets TCP only if somebody chose NIXL by name.
- Nothing cancels a read. Its destination stays registered and mapped until the read has settled.
"""

from __future__ import annotations

import logging
import threading
from contextlib import suppress
from typing import NamedTuple

from kuberefit.errors import TransferFailed
from kuberefit.net.transports.host import Domains
from kuberefit.net.transports.nixl import rdma
from kuberefit.net.transports.nixl.agent import NixlAgent, NixlTransfer, ReadQueue
from kuberefit.net.transports.regions import HOST, Read, RegionTable, Registered
from kuberefit.tiles.arena import Region
from kuberefit.v1.transport_pb2 import Endpoint

log = logging.getLogger(__name__)

# Over TCP, a reader that dies with 16 MiB in flight often crashes the holder. With 1 MiB none has.
TCP_WINDOW = 1 << 20
# NIXL keeps every region that a holder ever had, until the two disconnect. They do so when it
# keeps this many times the holder's present regions, and some more.
_KEPT_TIMES, _KEPT_BESIDE = 4, 256

_DEVICE_REMEDY = (
    "UCX needs cuda_copy, which UCX_TLS may leave out, and over RDMA also GPUDirect: the "
    "nvidia-peermem module or dma-buf."
)
_MAY_EMULATE = (
    'With the transport "nixl", UCX copies GPU memory through the host wherever it has no direct '
    'way, 8 KiB at a time and with no notice. "auto" never lets it.'
)


class Paths(NamedTuple):
    """The ways other than TCP by which UCX reaches one holder."""

    rdma: bool
    cma: bool
    cuda_ipc: bool

    def avoid_tcp(self, remote: int, local: int) -> bool:
        """Say whether one of them joins these devices. Only RDMA joins a host and a device."""
        if (remote == HOST) != (local == HOST):
            return self.rdma
        return self.rdma or (self.cma if local == HOST else self.cuda_ipc)


class NixlBackend:
    """The NIXL transport of one agent: its registrations, and a channel to each holder.

    Without `tcp` it opens no port, and a read that neither RDMA nor this host can carry fails.
    """

    def __init__(
        self, agent: str, interface: str, registered: Registered, *, rdma_devices: int, tcp: bool
    ) -> None:
        self._rdma, self.tcp = bool(rdma_devices), tcp
        self._warned_of_emulation = False
        self._domains = Domains.here()
        if self._rdma:
            self._agent = NixlAgent(agent, "", rails=max(rdma_devices, 2), tcp=tcp)
        else:
            self._agent = NixlAgent(agent, interface if tcp else "", tcp=tcp)
        self._lock = threading.Lock()
        self._regions: dict[int, Region] = {}
        self._leaving: set[int] = set()
        self._channels: dict[str, NixlChannel] = {}
        try:
            for key, region in registered.regions.items():
                self.register(key, region)
        except TransferFailed:
            self.close()
            raise

    def register(self, key: int, region: Region) -> None:
        with self._lock:
            self._sweep()
            try:
                self._agent.register(key, region)
            except TransferFailed as error:
                remedy = rdma.LOCK_REMEDY if region.device == "cpu" else _DEVICE_REMEDY
                raise TransferFailed(
                    f"{error} {remedy} The sendrecv transport registers nothing."
                ) from None
            if self.tcp and region.device != "cpu" and not self._warned_of_emulation:
                self._warned_of_emulation = True
                log.warning(_MAY_EMULATE)
            self._regions[key] = region

    def deregister(self, key: int) -> None:
        with self._lock:
            self._leaving.add(key)
            self._sweep()

    def sweep(self) -> None:
        with self._lock:
            self._sweep()

    def describe(self, endpoint: Endpoint) -> None:
        endpoint.nixl.metadata = self._agent.metadata()
        endpoint.nixl.tcp = self.tcp
        endpoint.rdma = self._rdma
        endpoint.memory_domain = self._domains.encode()

    def paths(self, endpoint: Endpoint) -> Paths:
        ours, theirs = self._domains, Domains.decode(endpoint.memory_domain)
        return Paths(
            rdma=self._rdma and endpoint.rdma,
            cma=ours.shares_host(theirs),
            cuda_ipc=ours.shares_device(theirs),
        )

    def connect(self, endpoint: Endpoint) -> NixlChannel:
        if not endpoint.nixl.metadata:
            raise TransferFailed(
                f"{endpoint.agent} does not serve the nixl transport. With no RDMA, choose it on "
                "both sides, or choose auto."
            )
        with self._lock:
            self._sweep()
            # A closed channel is still here if it has a stuck read, which only it can see settle.
            channel = self._channels.get(endpoint.agent)
            channel = channel or NixlChannel(self._agent, endpoint, self.paths(endpoint))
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
    """The NIXL connection to one holder. All of its reads over TCP share one queue."""

    def __init__(self, agent: NixlAgent, endpoint: Endpoint, paths: Paths) -> None:
        self._agent = agent
        self._holder = endpoint.agent
        self._endpoint = endpoint
        self._lock = threading.Lock()
        self._closed = False
        self._failed = False
        # The keys of the regions that NIXL has been told of since it connected.
        self._told: set[int] = set()
        self._queues: set[ReadQueue] = set()
        self._paths = paths
        self._narrow = self._new_queue()

    def update(self, endpoint: Endpoint) -> None:
        with self._lock:
            # A holder restarts NIXL to give it TCP, and the old connection then leads nowhere.
            self._failed |= endpoint.nixl.tcp != self._endpoint.nixl.tcp
            self._endpoint = endpoint
            self._connect()
            self._closed = False

    def start(self, read: Read) -> NixlTransfer:
        steps: list[Read] = []
        queue = self._new_queue()
        for remote, local, part in read.by_devices():
            if self._paths.avoid_tcp(remote, local):
                steps.append(part)
            else:
                steps += part.windows(TCP_WINDOW)
                queue = self._narrow
        with self._lock:
            if self._closed:
                raise TransferFailed(f"The link to {self._holder} is closed.")
            if self._failed:
                self._connect()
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
                self._agent.disconnect(self._holder)
            return True

    def landing(self) -> set[int]:
        """Give the keys of the local regions that a read could still write to."""
        transfers = [each for queue in self._queues for each in list(queue.transfers)]
        return {key for each in transfers for step in list(each.steps) for key in step.landing}

    def _connect(self) -> None:
        keys = RegionTable.decode(self._holder, self._endpoint.regions).keys.tolist()
        worn = len(self._told.union(keys)) > _KEPT_TIMES * len(keys) + _KEPT_BESIDE
        # Disconnecting would hide a read from us without stopping it.
        if (self._failed or worn) and not self._busy():
            self._agent.disconnect(self._holder)
            self._told.clear()
        self._told.update(keys)
        self._agent.connect(self._holder, self._endpoint.nixl.metadata)
        self._failed = False

    def _busy(self) -> bool:
        for queue in self._queues:
            queue.advance()
        return any(queue.transfers for queue in self._queues)

    def _new_queue(self) -> ReadQueue:
        return ReadQueue(self._agent, self._holder, self._fail)

    def _fail(self) -> None:
        self._failed = True
