"""The reference transport: plain copies between agents of one process."""

from __future__ import annotations

import ctypes
from weakref import WeakValueDictionary

from kuberefit.errors import TransferFailed
from kuberefit.transport.regions import HOST, Read, Spans
from kuberefit.transport.registry import Registry
from kuberefit.v1.documents_pb2 import Endpoint

_AGENTS: WeakValueDictionary[str, MemoryBackend] = WeakValueDictionary()


class MemoryBackend:
    def __init__(self, agent: str, registry: Registry) -> None:
        self._agent = agent
        self.registry = registry
        _AGENTS[agent] = self

    def describe(self, endpoint: Endpoint) -> None:
        """The agent's name is all that a reader needs."""

    def connect(self, endpoint: Endpoint) -> _Route:
        _find(endpoint.agent)
        return _Route(endpoint.agent)

    def close(self) -> None:
        _AGENTS.pop(self._agent, None)


def _find(agent: str) -> MemoryBackend:
    if (holder := _AGENTS.get(agent)) is None:
        raise TransferFailed(f"{agent} does not serve the memory transport in this process.")
    return holder


class _Route:
    def __init__(self, holder: str) -> None:
        self._holder = holder

    def update(self, endpoint: Endpoint) -> None:
        """Each read looks at the holder itself."""

    def start(self, read: Read) -> _Landed:
        held = _find(self._holder).registry.table()
        source = Spans.within(held, read.remote.addresses, read.sizes)
        if (source.devices != HOST).any() or (read.local.devices != HOST).any():
            raise TransferFailed("The memory transport copies host memory only.")
        columns = read.local.addresses, source.addresses, read.sizes
        for span in zip(*(column.tolist() for column in columns), strict=True):
            ctypes.memmove(*span)
        return _Landed()

    def close(self) -> None:
        """Nothing is ever in flight."""


class _Landed:
    settled = True

    def wait(self, timeout: float) -> bool:
        return True
