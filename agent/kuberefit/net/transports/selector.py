"""Starts an agent's transports when they are needed, and picks one for each holder.

`auto` takes NIXL where both agents have RDMA or can read each other's memory, and sendrecv
otherwise. It never lets UCX use TCP, whose ports would admit anyone and seal nothing.
"""

from __future__ import annotations

import itertools
import logging
import threading
from collections.abc import Callable
from functools import cached_property

import numpy as np

from kuberefit.errors import RefitError, TransferFailed
from kuberefit.kernels.tiles import Ints
from kuberefit.net.listener import Listener
from kuberefit.net.transports import CHOICES
from kuberefit.net.transports.base import Backend, Channel, Link, Transfer
from kuberefit.net.transports.fallback import ON_HOST, AutoLink, Devices, FallbackLink
from kuberefit.net.transports.host import Domains, interface_of
from kuberefit.net.transports.nixl import library, rdma
from kuberefit.net.transports.nixl.backend import NixlBackend
from kuberefit.net.transports.regions import HOST, TRIAL_KEY, Read, RegionTable, Registry
from kuberefit.net.transports.sendrecv.backend import SendRecvBackend
from kuberefit.tiles.arena import Region
from kuberefit.v1.transport_pb2 import Endpoint

log = logging.getLogger(__name__)

_TRIAL_BYTES = 8

_added: dict[str, Callable[[str, Registry], Backend]] = {}


def add_transport(name: str, start: Callable[[str, Registry], Backend]) -> None:
    """Let this process choose another transport, as the tests do. `start` gets the agent's name."""
    _added[name] = start
    CHOICES.append(name)


class TransportSelector:
    """Owns an agent's listener, registered memory and links. Several threads may use it.

    It listens on `host`. Each span of a read must lie within one region, at both ends.
    """

    def __init__(self, agent: str, *, host: str = "127.0.0.1") -> None:
        self._agent = agent
        # Whether the reads that it starts over sendrecv are sealed.
        self.encrypt = True
        self.domains = Domains.here()
        self._lock = threading.RLock()
        self._closed = False
        self._registry = Registry(agent)
        self._generations = itertools.count(1)
        self._endpoint: Endpoint | None = None
        self._backends: dict[str, Backend] = {}
        self._served: set[str] = set()
        self._tried_nixl = False
        self._links: dict[tuple[str, str], _CheckedLink] = {}
        self._fallbacks: dict[str, AutoLink] = {}
        # Somebody has chosen "nixl" by name, so it may use TCP and is never dropped.
        self._nixl_is_required = False
        # Peers read its first half, and our own trial reads land in its second.
        self._trial_memory = np.zeros(2 * _TRIAL_BYTES, np.uint8)
        self.listener = Listener(agent, host)

    def serve(self, choice: str) -> None:
        """Let peers read this agent's regions by that choice of transport, and by sendrecv."""
        with self._lock:
            if choice in self._served and not self._closed:
                return
            if choice == "nixl":
                self._require_nixl()
            if choice != "auto":
                self._backend(choice)
            elif library.is_installed() and self._rdma_devices:
                self._nixl_if_usable()
            self._backend("sendrecv")
            self._served.add(choice)

    def expect_reader(self, domains: Domains) -> None:
        """Start NIXL if `auto` is served, and a reader in those domains could read by it."""
        if not self._tried_nixl and "auto" in self._served and self.domains.shares_host(domains):
            with self._lock:
                self._nixl_if_usable()

    def register(self, region: Region) -> None:
        """Let reads reach a region. Regions may overlap, and each registration counts."""
        with self._lock:
            if region.nbytes and not self._closed and (key := self._registry.add(region)):
                self._endpoint = None
                try:
                    if nixl := self._nixl:
                        nixl.register(key, region)
                except TransferFailed as error:
                    if self._nixl_is_required:
                        self._registry.remove(region)
                        raise
                    log.warning("Reads from and by this agent take sendrecv from now on. %s", error)
                    self._stop_nixl()

    def deregister(self, region: Region) -> None:
        """Undo one registration. The region's owner is kept while a read could land in it."""
        with self._lock:
            if key := self._registry.remove(region):
                self._endpoint = None
                if nixl := self._nixl:
                    nixl.deregister(key)

    def sweep(self) -> None:
        """Release what was deregistered under a read that has settled since. RDMA pins it."""
        with self._lock:
            if nixl := self._nixl:
                nixl.sweep()

    def endpoint(self) -> Endpoint:
        with self._lock:
            if self._endpoint is None:
                self._endpoint = Endpoint(
                    agent=self._agent,
                    regions=self._registry.table().encode(),
                    generation=next(self._generations),
                )
                for backend in self._backends.values():
                    backend.describe(self._endpoint)
            return self._endpoint

    def link(self, endpoint: Endpoint, choice: str) -> Link:
        """Give the link to a holder. It knows the regions of the newest endpoint given so far."""
        with self._lock:
            if choice == "nixl":
                self._require_nixl()
            if choice != "auto":
                return self._link(endpoint, choice)
            if self._nixl_avoids_tcp(endpoint):
                return self._link_with_fallback(endpoint)
            return self._link(endpoint, "sendrecv")

    def forget(self, agent: str) -> None:
        """Fail the reads from a holder and disconnect. Over NIXL they may settle only later."""
        with self._lock:
            if fallback := self._fallbacks.pop(agent, None):
                fallback.on_host.fall_back()
            for name in self._backends:
                if link := self._links.pop((agent, name), None):
                    link.close()

    def close(self) -> None:
        self.listener.close()
        with self._lock:
            self._closed = True
            for agent, _ in list(self._links):
                self.forget(agent)
            while self._backends:
                self._backends.popitem()[1].close()
            self._registry.clear()
            self._endpoint = None

    @property
    def _nixl(self) -> NixlBackend | None:
        """The one transport that has to be told of each region."""
        backend = self._backends.get("nixl")
        return backend if isinstance(backend, NixlBackend) else None

    def _link(self, endpoint: Endpoint, name: str) -> _CheckedLink:
        backend = self._backend(name)
        if link := self._links.get((endpoint.agent, name)):
            link.update(endpoint)
        else:
            link = _CheckedLink(self._registry, name, backend, endpoint)
            self._links[endpoint.agent, name] = link
        return link

    def _link_with_fallback(self, endpoint: Endpoint) -> AutoLink:
        sendrecv = self._link(endpoint, "sendrecv")
        link = known = self._fallbacks.get(endpoint.agent)
        if link is None or link.on_host.due:
            assert self._nixl is not None
            on_host, paths = FallbackLink(endpoint.agent, sendrecv), self._nixl.paths(endpoint)
            link = AutoLink(on_host, sendrecv.devices_of, paths.avoid_tcp)
            self._fallbacks[endpoint.agent] = link
        try:
            if not link.on_host.fell_back:
                nixl = self._link(endpoint, "nixl")
                if link is not known:
                    link.on_host.begin(nixl, nixl.start_trial())
        except TransferFailed as error:
            link.on_host.fall_back(error)
        return link

    def _require_nixl(self) -> None:
        """Note that NIXL was chosen by name. If `auto` started it without TCP, it starts again."""
        self._nixl_is_required = True
        if (nixl := self._nixl) and not nixl.tcp:
            self._stop_nixl()

    def _stop_nixl(self) -> None:
        while self._fallbacks:
            self._fallbacks.popitem()[1].on_host.fall_back()
        for agent, name in list(self._links):
            if name == "nixl":
                self._links.pop((agent, name)).close()
        self._backends.pop("nixl").close()
        self._endpoint = None

    def _nixl_avoids_tcp(self, endpoint: Endpoint) -> bool:
        if not endpoint.nixl.metadata or (endpoint.nixl.tcp and self._nixl_is_required):
            return False
        on_this_host = self.domains.shares_host(Domains.decode(endpoint.memory_domain))
        reachable = on_this_host or (endpoint.rdma and self._rdma_devices > 0)
        return reachable and self._nixl_if_usable() is not None

    @cached_property
    def _rdma_devices(self) -> int:
        found = rdma.probe()
        if found.problem:
            log.warning("%s, so reads between hosts go over TCP. %s", found.problem, found.remedy)
        return len(found.devices)

    def _nixl_if_usable(self) -> NixlBackend | None:
        if not self._tried_nixl and not self._closed and library.is_installed():
            self._tried_nixl = True
            try:
                self._backend("nixl")
            except TransferFailed as error:
                log.warning("Reads will go through sendrecv. %s", error)
        return self._nixl

    def _backend(self, name: str) -> Backend:
        if self._closed:
            raise TransferFailed(f"The transports of {self._agent} are closed.")
        if name not in self._backends:
            self._backends[name] = self._start(name)
            self._endpoint = None
        return self._backends[name]

    def _start(self, name: str) -> Backend:
        if name == "nixl":
            memory = self._trial_memory
            self._registry.add(Region(memory.ctypes.data, memory.nbytes, owner=memory), TRIAL_KEY)
            return NixlBackend(
                self._agent,
                interface_of(self.listener.contact.host),
                self._registry.table(),
                rdma_devices=self._rdma_devices,
                tcp=self._nixl_is_required,
            )
        if name == "sendrecv":
            return SendRecvBackend(self.listener, self._registry, lambda: self.encrypt)
        if name in _added:
            return _added[name](self._agent, self._registry)
        raise RefitError(f"There is no transport {name!r}. Choose from {', '.join(CHOICES)}.")


class _CheckedLink:
    """A channel behind a check that every span lies in registered memory, at both ends."""

    def __init__(self, registry: Registry, name: str, backend: Backend, endpoint: Endpoint) -> None:
        self.name = name
        self.rdma = isinstance(backend, NixlBackend) and backend.paths(endpoint).rdma
        self._registry = registry
        self._holder = endpoint.agent
        self._generation = endpoint.generation
        self._regions = RegionTable.decode(endpoint.agent, endpoint.regions)
        self._channel: Channel | None = backend.connect(endpoint)

    def update(self, endpoint: Endpoint) -> None:
        if self._channel and endpoint.generation > self._generation:
            regions = RegionTable.decode(endpoint.agent, endpoint.regions)
            self._channel.update(endpoint)
            self._generation, self._regions = endpoint.generation, regions

    def offloaded(self, local: int) -> bool:
        ours = self._registry.table()
        return self.rdma or bool(ours.devices[ours.locate(*np.array([[local], [1]]))[0]] != HOST)

    def devices_of(self, remote: Ints, local: Ints, sizes: Ints) -> Devices:
        theirs, ours = self._regions, self._registry.table()
        if not (theirs.has_devices or ours.has_devices):
            return ON_HOST
        parts = Read.checked(theirs, ours, *map(np.asarray, (remote, local, sizes))).by_devices()
        return frozenset(part[:2] for part in parts) or ON_HOST

    def start_trial(self) -> Transfer:
        remote = self._regions.address_of(TRIAL_KEY)
        local = self._registry.table().address_of(TRIAL_KEY) + _TRIAL_BYTES
        return self.read(*np.array([[remote], [local], [_TRIAL_BYTES]]))

    def read(self, remote: Ints, local: Ints, sizes: Ints) -> Transfer:
        if (channel := self._channel) is None:
            raise TransferFailed(f"The link to {self._holder} is closed.")
        ours = self._registry.table()
        columns = (np.asarray(column, np.int64) for column in (remote, local, sizes))
        return channel.start(Read.checked(self._regions, ours, *columns))

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            channel.close()
