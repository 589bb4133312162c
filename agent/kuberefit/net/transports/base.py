"""What the agent expects of a transport: reads of a holder's registered memory, by address."""

from typing import Protocol

from kuberefit.kernels.tiles import Ints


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
        """How much has landed so far, which tells a slow link from a dead one.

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
