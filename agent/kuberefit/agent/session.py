"""An agent's session with the rendezvous, opened again whenever it breaks."""

import logging
import threading
import time
from collections.abc import Callable, Iterator

from kuberefit.errors import RefitError, Unreachable
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.v1.fleet_pb2 import Failure
from kuberefit.v1.rendezvous_pb2 import AgentState, Hello, JoinRequest, View
from kuberefit.wire.documents import Document
from kuberefit.wire.failures import to_failure
from kuberefit.wire.patience import Patience
from kuberefit.wire.protocol import HEARTBEAT_SECONDS, LEASE_SECONDS, copy

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.2


class RendezvousSession:
    """It sends the newest state that it has been given. Its own thread calls the two functions."""

    def __init__(
        self,
        client: RendezvousClient,
        hello: Hello,
        on_view: Callable[[View], None],
        on_loss: Callable[[Failure], None],
    ) -> None:
        self._client, self._hello, self._on_view, self._on_loss = client, hello, on_view, on_loss
        self._newest: tuple[AgentState, dict[str, Document]] = AgentState(), {}
        self._changed = threading.Event()
        self._closed = threading.Event()
        self._patience = Patience()
        # The kind of error that was last logged, while there is no session.
        self._logged: type[Exception] | None = Unreachable
        self._cancel: Callable[[], object] = lambda: None
        self.thread = threading.Thread(target=self._run, name="kuberefit-session", daemon=True)

    def tell(self, state: AgentState, documents: dict[str, Document]) -> None:
        self._newest = state, documents
        self._changed.set()

    def close(self) -> None:
        self._closed.set()
        self._client.close()
        self.thread.join(LEASE_SECONDS)

    def _run(self) -> None:
        while not self._closed.is_set():
            try:
                self._converse()
                raise Unreachable("The rendezvous has ended the session.")
            except Exception as error:
                # One that is no RefitError is our own fault. Ranks that wait are given it.
                if type(error) is not self._logged and not self._closed.is_set():
                    log.warning("%s", error, exc_info=not isinstance(error, RefitError))
                self._logged = type(error)
                self._on_loss(to_failure(error))
            self._closed.wait(RETRY_SECONDS)

    def _converse(self) -> None:
        # Each stream has its own event, so that the sender of an old one cannot take a wake-up.
        changed = self._changed = threading.Event()
        over = threading.Event()
        self._patience.renew()
        responses, self._cancel = self._client.join(
            self._requests(copy(self._hello), changed, over)
        )
        try:
            for response in responses:
                self._patience.renew()
                if response.HasField("view"):
                    self._take(response.view)
        finally:
            over.set()
            changed.set()
            self._cancel()

    def _take(self, view: View) -> None:
        if self._logged:
            log.info("Joined the rendezvous at %s", self._client.address)
        self._logged = None
        # The next hello tells a restarted rendezvous what this one has told us.
        del self._hello.commits[:]
        self._hello.commits.extend(view.commits)
        self._hello.told_by = view.life
        if view.HasField("policy"):
            self._hello.policy.CopyFrom(view.policy)
        self._on_view(view)

    def _requests(
        self, hello: Hello, changed: threading.Event, over: threading.Event
    ) -> Iterator[JoinRequest]:
        """gRPC runs it on a thread of its own."""
        told: AgentState | None = None
        sent: set[str] = set()
        sent_at = 0.0
        while not over.is_set():
            changed.clear()
            request, (state, documents) = JoinRequest(hello=None if told else hello), self._newest
            if state is not told:
                request.state.CopyFrom(state)
                request.state.SetInParent()
                request.documents.extend(d.sealed for d in documents.values() if d.id not in sent)
                told, sent = state, set(documents)
            now = time.monotonic()
            if self._patience.waited() > LEASE_SECONDS:
                self._cancel()
            if request.HasField("state") or now - sent_at >= HEARTBEAT_SECONDS:
                sent_at = now
                yield request
            changed.wait(sent_at + HEARTBEAT_SECONDS - time.monotonic())
