"""The transport "memory": plain copies between agents of one process. Importing it adds it."""

from __future__ import annotations

import ctypes
from weakref import WeakValueDictionary

from kuberefit.errors import TransferFailed
from kuberefit.net.transports.regions import Read, Registry, Spans
from kuberefit.net.transports.selector import add_transport
from kuberefit.v1.transport_pb2 import Endpoint

_AGENTS: WeakValueDictionary[str, InProcessBackend] = WeakValueDictionary()


class InProcessBackend:
    """The transport named "memory". Agents find each other by name, in a table of this process."""

    def __init__(self, agent: str, registry: Registry) -> None:
        self._agent = agent
        self.registry = registry
        _AGENTS[agent] = self

    def describe(self, endpoint: Endpoint) -> None:
        """The agent's name is all that a reader needs."""

    def connect(self, endpoint: Endpoint) -> InProcessChannel:
        _find(endpoint.agent)
        return InProcessChannel(endpoint.agent)

    def close(self) -> None:
        _AGENTS.pop(self._agent, None)


def _find(agent: str) -> InProcessBackend:
    if (holder := _AGENTS.get(agent)) is None:
        raise TransferFailed(f"{agent} does not serve the memory transport in this process.")
    return holder


class InProcessChannel:
    """Copies from the agent named `holder`, on the thread that starts the read."""

    def __init__(self, holder: str) -> None:
        self.holder = holder

    def update(self, endpoint: Endpoint) -> None:
        """Each read looks at the holder itself."""

    def start(self, read: Read) -> _Landed:
        held = _find(self.holder).registry.table()
        source = Spans.within(held, read.remote.addresses, read.sizes)
        if not (source.on_host and read.local.on_host):
            raise TransferFailed("The memory transport copies host memory only.")
        columns = read.local.addresses, source.addresses, read.sizes
        for span in zip(*(column.tolist() for column in columns), strict=True):
            ctypes.memmove(*span)
        return _Landed(int(read.sizes.sum()))

    def close(self) -> None:
        """Nothing is ever in flight."""


class _Landed:
    """A read that was over before anyone could wait for it."""

    settled, connecting = True, False

    def __init__(self, nbytes: int) -> None:
        self.landed_bytes = nbytes

    def wait(self, timeout: float) -> bool:
        return True


add_transport("memory", InProcessBackend)
