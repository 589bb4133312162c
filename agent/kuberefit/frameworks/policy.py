"""A trainer's way to the job's spec, which the rendezvous tells only to agents."""

import secrets
import threading

from kuberefit.agent.session import RendezvousSession
from kuberefit.client import FollowedAddress
from kuberefit.errors import RefitTimeout
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.v1.fleet_pb2 import Policy
from kuberefit.v1.rendezvous_pb2 import Hello, View
from kuberefit.wire.protocol import DEFAULT_TIMEOUT, sidecars_install


class PolicyWatch:
    """Joins as an agent that has no ranks. Any thread may read it."""

    def __init__(self, rendezvous: str | None) -> None:
        self._address = FollowedAddress(rendezvous)
        self._policy, self._known = Policy(), threading.Event()
        hello = Hello(agent=secrets.token_hex(8))
        self._session = RendezvousSession(
            RendezvousClient(self._address), hello, self._hear, lambda failure: None
        )
        self._session.thread.start()

    @property
    def policy(self) -> Policy:
        if not self._known.wait(DEFAULT_TIMEOUT):
            raise RefitTimeout("The rendezvous has not been told the job's spec by the operator.")
        return self._policy

    @property
    def automatic(self) -> bool:
        return sidecars_install(self.policy)

    def close(self) -> None:
        self._session.close()
        self._address.close()

    def _hear(self, view: View) -> None:
        if view.HasField("policy"):
            self._policy = view.policy
            self._known.set()
