"""The interface of a transport, which reads a holder's registered memory by address.

1. The holder's TransportSelector starts a Backend, whose `describe` fills in the Endpoint.
2. The reader gets that Endpoint with an offer, and its own Backend's `connect` gives a Channel.
3. The selector wraps the Channel in a Link, which checks each read's spans and calls `start`.
4. The reader waits on the Transfer, and uses the destination again only once that has settled.
"""

from typing import Protocol

from kuberefit.kernels.tiles import Ints
from kuberefit.net.transports.regions import Read
from kuberefit.v1.transport_pb2 import Endpoint


class Transfer(Protocol):
    """A read that has been started."""

    def wait(self, timeout: float) -> bool:
        """Whether all bytes have landed. Raises TransferFailed if they never will."""

    @property
    def settled(self) -> bool:
        """Whether nothing more can land. Until then the destination must not be used again."""

    @property
    def connecting(self) -> bool:
        """Whether it waits for a slow handshake that has a deadline of its own."""

    @property
    def landed_bytes(self) -> int:
        """How much has arrived so far, which tells a slow link from a dead one.

        It never falls. It may lag: by half a second over TCP streams, and otherwise by one step.
        """


class Link(Protocol):
    """The way to one holder. Several threads may use it at once."""

    @property
    def name(self) -> str:
        """The transport's name, as reports give it."""

    @property
    def rdma(self) -> bool:
        """Whether reads cross an RDMA network, which takes long to fail those of a dead holder."""

    def offloaded(self, local: int) -> bool:
        """Whether bytes for this address pass no cache of the CPU: by RDMA, or into a device."""

    def read(self, remote: Ints, local: Ints, sizes: Ints) -> Transfer:
        """Start reading `sizes[i]` bytes from address `remote[i]` to address `local[i]`."""


class Channel(Protocol):
    """One transport's way to one holder. After a failure, the next read connects again."""

    def update(self, endpoint: Endpoint) -> None:
        """Take the holder's newer endpoint, without disturbing the reads in flight."""

    def start(self, read: Read) -> Transfer: ...

    def close(self) -> None:
        """Give up the reads in flight, without waiting for them to settle."""


class Backend(Protocol):
    """One transport of one agent: it serves the agent's regions and connects to holders."""

    def describe(self, endpoint: Endpoint) -> None:
        """Fill in this transport's part of the agent's endpoint."""

    def connect(self, endpoint: Endpoint) -> Channel: ...

    def close(self) -> None: ...
