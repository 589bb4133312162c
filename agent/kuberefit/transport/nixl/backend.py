"""One-sided READs over NIXL. The holder's Python code takes no part in them."""

from __future__ import annotations

import threading
from contextlib import suppress

from kuberefit.errors import TransferFailed
from kuberefit.transport import host
from kuberefit.transport.base import Region
from kuberefit.transport.nixl.engine import Engine
from kuberefit.transport.nixl.lane import Lane, NixlTransfer
from kuberefit.transport.regions import Read, Registered
from kuberefit.v1.documents_pb2 import Endpoint

# Over TCP, a reader that dies with 16 MiB in flight often crashes the holder. With 1 MiB none has.
TCP_WINDOW = 1 << 20
# NIXL keeps every region that a holder ever had, until the two disconnect.
_MAX_GENERATIONS = 4096


class NixlBackend:
    def __init__(self, agent: str, interface: str, registered: Registered) -> None:
        self._rdma = host.has_rdma()
        self._domain = host.memory_domain()
        self._engine = Engine(agent, "" if self._rdma else interface)
        self._lock = threading.Lock()
        self._regions: dict[int, Region] = {}
        self._leaving: set[int] = set()
        self._routes: dict[str, _Route] = {}
        for key, region in registered.regions.items():
            self.register(key, region)

    def register(self, key: int, region: Region) -> None:
        with self._lock:
            self._engine.register(key, region)
            self._regions[key] = region
            self._sweep()

    def deregister(self, key: int) -> None:
        with self._lock:
            self._leaving.add(key)
            self._sweep()

    def describe(self, endpoint: Endpoint) -> None:
        endpoint.nixl.metadata = self._engine.metadata()
        endpoint.rdma = self._rdma
        endpoint.memory_domain = self._domain

    def avoids_tcp(self, endpoint: Endpoint) -> bool:
        shared = bool(self._domain) and endpoint.memory_domain == self._domain
        return shared or (self._rdma and endpoint.rdma)

    def suits_all(self, address: str) -> bool:
        """Whether an agent that listens there can expect to avoid TCP with all its peers."""
        return self._rdma or (bool(self._domain) and host.interface_of(address) == "lo")

    def connect(self, endpoint: Endpoint) -> _Route:
        if not endpoint.nixl.metadata:
            raise TransferFailed(f"{endpoint.agent} does not serve the nixl transport.")
        with self._lock:
            self._sweep()
            # A closed route is still here if it has a stuck read, which only it can see settle.
            route = self._routes.get(endpoint.agent)
            route = route or _Route(self._engine, endpoint, self.avoids_tcp(endpoint))
            route.update(endpoint)
            self._routes[endpoint.agent] = route
            return route

    def close(self) -> None:
        with self._lock:
            for route in self._routes.values():
                route.close()
            self._leaving.clear()
            self._sweep()
            if self._routes:
                self._engine.abandon(self._regions)
            else:
                self._engine.close()
            self._regions, self._routes = {}, {}

    def _sweep(self) -> None:
        """Let go of the routes and regions that were kept only for a read in flight."""
        self._routes = {name: route for name, route in self._routes.items() if not route.over()}
        if self._leaving:
            for key in self._leaving.difference(*(r.landing() for r in self._routes.values())):
                self._leaving.remove(key)
                self._engine.deregister(key, self._regions.pop(key))


class _Route:
    def __init__(self, engine: Engine, endpoint: Endpoint, avoids_tcp: bool) -> None:
        self._engine = engine
        self._holder = endpoint.agent
        self._endpoint = endpoint
        self._lock = threading.Lock()
        self._closed = False
        self._failed = False
        self._connected_at = endpoint.generation
        self._lanes: set[Lane] = set()
        self._narrow = None if avoids_tcp else self._new_lane()

    def update(self, endpoint: Endpoint) -> None:
        with self._lock:
            self._endpoint = endpoint
            self._meet()
            self._closed = False

    def start(self, read: Read) -> NixlTransfer:
        steps = [part for _, _, part in read.by_devices()]
        if self._narrow:
            steps = [window for step in steps for window in step.windows(TCP_WINDOW)]
        lane = self._narrow or self._new_lane()
        with self._lock:
            if self._closed:
                raise TransferFailed(f"The link to {self._holder} is closed.")
            if self._failed:
                self._meet()
            transfer = lane.add(steps)
            self._lanes = {lane, *(other for other in self._lanes if other.transfers)}
        lane.advance()
        return transfer

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for lane in self._lanes:
                lane.cancel(f"The link to {self._holder} was closed during a read.")
        self.over()

    def over(self) -> bool:
        """Whether it is closed and has settled, in which case it has disconnected."""
        with self._lock:
            if not self._closed or self._busy():
                return False
            with suppress(TransferFailed):
                self._engine.part(self._holder)
            return True

    def landing(self) -> set[int]:
        """The keys of the local regions that a read could still write to."""
        transfers = [each for lane in self._lanes for each in list(lane.transfers)]
        return {key for each in transfers for step in list(each.steps) for key in step.landing}

    def _meet(self) -> None:
        # Disconnecting would hide a read from us without stopping it.
        worn = self._endpoint.generation - self._connected_at > _MAX_GENERATIONS
        if (self._failed or worn) and not self._busy():
            self._engine.part(self._holder)
            self._connected_at = self._endpoint.generation
        self._engine.meet(self._holder, self._endpoint.nixl.metadata)
        self._failed = False

    def _busy(self) -> bool:
        for lane in self._lanes:
            lane.advance()
        return any(lane.transfers for lane in self._lanes)

    def _new_lane(self) -> Lane:
        return Lane(self._engine, self._holder, self._fail)

    def _fail(self) -> None:
        self._failed = True
