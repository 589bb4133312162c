"""The operator's connection to one rendezvous pod."""

import threading
from collections.abc import Callable

from kuberefit.errors import RefitError
from kuberefit.net.address import Address
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.v1.fleet_pb2 import Fleet, Policy

RETRY_SECONDS = 0.5


class RendezvousLink:
    """Follows the fleet on a thread of its own, and calls `changed` there."""

    def __init__(self, address: Address, changed: Callable[[], object]) -> None:
        self.address = address
        # A string says why there is no fleet.
        self.fleet: Fleet | str = "it has not answered yet."
        self._changed = changed
        self._closed = threading.Event()
        self._connection = RendezvousClient(address)
        self._given: tuple[RendezvousClient, Policy] | None = None
        threading.Thread(target=self._follow, name=f"fleet of {address}", daemon=True).start()

    def give(self, policy: Policy) -> None:
        """Make sure that the rendezvous has this policy, also if it has restarted."""
        connection = self._connection
        if self._given != (connection, policy):
            connection.set_policy(policy)
            self._given = connection, policy

    def close(self) -> None:
        self._closed.set()
        self._connection.close()

    def _follow(self) -> None:
        while True:
            with self._connection as connection:
                if self._closed.is_set():
                    return
                try:
                    for self.fleet in connection.watch():
                        self._changed()
                    self.fleet = "it has stopped."
                except RefitError as error:
                    self.fleet = str(error)
            self._changed()
            if self._closed.wait(RETRY_SECONDS):
                return
            # A new channel dials at once, where the old one would back off.
            self._connection = RendezvousClient(self.address)
