"""An agent's session with the rendezvous, opened again whenever it breaks."""

import logging
import threading
import time
from collections.abc import Callable, Iterator

from kuberefit.errors import RefitError, Unreachable
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.v1.fleet_pb2 import Failure
from kuberefit.v1.rendezvous_pb2 import AgentState, Hello, JoinRequest, View
from kuberefit.wire.documents import Document, Library
from kuberefit.wire.protocol import HEARTBEAT_SECONDS, LEASE_SECONDS, to_failure

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.2


class Uplink:
    """`describe` and `react` are called with `lock` held."""

    def __init__(
        self,
        connection: RendezvousClient,
        library: Library,
        identity: Hello,
        lock: threading.Condition,
        describe: Callable[[], AgentState],
        react: Callable[[], None],
    ) -> None:
        self._connection, self._library, self._identity = connection, library, identity
        self._lock, self._describe, self._react = lock, describe, react
        # The last view stays while the rendezvous is away.
        self.view: View | None = None
        self.offline: Failure | None = to_failure(
            Unreachable(f"The rendezvous at {connection.address.target} has not answered yet.")
        )
        self._dirty = threading.Event()
        self._closed = threading.Event()
        self._heard = 0.0
        self._cancel: Callable[[], object] = lambda: None
        self._thread = threading.Thread(target=self._run, name="kuberefit-uplink", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def touch(self) -> None:
        """The agent's state may have changed."""
        self._dirty.set()

    def close(self) -> None:
        self._closed.set()
        self._connection.close()
        self._thread.join(LEASE_SECONDS)

    def _run(self) -> None:
        while not self._closed.is_set():
            try:
                self._session()
                raise Unreachable("The rendezvous has ended the session.")
            except RefitError as error:
                with self._lock:
                    failure = to_failure(error)
                    known = self.offline is not None and self.offline.reason == failure.reason
                    if not known and not self._closed.is_set():
                        log.warning("%s", error)
                    self.offline = failure
                    self._react()
            self._closed.wait(RETRY_SECONDS)

    def _session(self) -> None:
        # Each session has its own event, so that the sender of an old one cannot take a wake-up.
        dirty = self._dirty = threading.Event()
        over = threading.Event()
        self._heard = time.monotonic()
        responses, self._cancel = self._connection.join(self._requests(dirty, over))
        try:
            for response in responses:
                self._heard = time.monotonic()
                if response.HasField("view"):
                    with self._lock:
                        if self.offline is not None:
                            log.info("Joined the rendezvous at %s", self._connection.address)
                        self._take(response.view)
                        self._react()
        finally:
            over.set()
            dirty.set()
            self._cancel()

    def _take(self, view: View) -> None:
        if self.view is not None and not view.HasField("policy"):
            view.policy.CopyFrom(self.view.policy)
        self.view, self.offline = view, None

    def _requests(self, dirty: threading.Event, over: threading.Event) -> Iterator[JoinRequest]:
        told: AgentState | None = None
        sent: set[str] = set()
        sent_at = 0.0
        while not over.is_set():
            dirty.clear()
            request = JoinRequest()
            with self._lock:
                state = self._describe()
                if state != told:
                    sent = self._fill(request, state, sent, first=told is None)
                    told = state
            now = time.monotonic()
            if now - self._heard > LEASE_SECONDS:
                self._cancel()
            if request.HasField("state") or now - sent_at >= HEARTBEAT_SECONDS:
                sent_at = now
                yield request
            dirty.wait(sent_at + HEARTBEAT_SECONDS - time.monotonic())

    def _fill(
        self, request: JoinRequest, state: AgentState, sent: set[str], first: bool
    ) -> set[str]:
        named = self._library.named_by(state)
        documents: dict[str, Document] = {n: d for n, d in named.items() if n not in sent}
        if first:
            request.hello.CopyFrom(self._identity)
            if self.view is not None:
                request.hello.commits.extend(self.view.commits)
                if self.view.HasField("policy"):
                    request.hello.policy.CopyFrom(self.view.policy)
            # With these a new rendezvous can lead readers here even if the trainer is gone.
            for stage in state.stages:
                if manifest := self._library.get(stage.commit.manifest):
                    documents.update(manifest.closure())
        request.state.CopyFrom(state)
        request.state.SetInParent()
        request.documents.extend(document.sealed for document in documents.values())
        return set(named)
