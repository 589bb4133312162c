"""A store's session with the rendezvous: what it lists there, and what it is told to do.

What a store lists can become the fleet's target, and what it is told makes it drop revisions. So a
folder that has a job's name lists nothing, and hears nothing, until a policy bears that name.
"""

import logging
import threading
from collections.abc import Callable, Iterable

from kuberefit.net.documents import DocumentCache
from kuberefit.net.protocol import MAX_NAME_LENGTH, copy, to_failure
from kuberefit.rendezvous.client import RendezvousClient, RendezvousSession
from kuberefit.store.files import OWNER, BadStore, OwnedFolder
from kuberefit.v1.fleet_pb2 import Failure, Policy
from kuberefit.v1.rendezvous_pb2 import AgentState, Hello, StoreState, StoreView, View

log = logging.getLogger(__name__)


class Membership:
    """Tells the rendezvous only the sets that change, and collects its views of them.

    The store's thread calls it. The session's thread calls `on_news` after each view.
    """

    def __init__(
        self,
        folder: OwnedFolder,
        client: RendezvousClient,
        hello: Hello,
        cache: DocumentCache,
        on_news: Callable[[], None],
    ) -> None:
        self._folder, self._cache, self._on_news = folder, cache, on_news
        self.session = RendezvousSession(client, hello, self._see, self._lose)
        # Guards all that follows.
        self._lock = threading.Lock()
        self._owner = folder.owner()
        # None until this stream has brought one.
        self.policy: Policy | None = None
        self.settling = True
        self._listing = False
        self._refusal: Failure | None = None
        self._damage = ""
        self.states: dict[str, StoreState] = {}
        # The views that have come since they were last collected.
        self._views: dict[str, StoreView] = {}

    def join(self) -> None:
        with self._lock:
            self._decide()
        self.session.thread.start()

    @property
    def admitted(self) -> bool:
        """Whether the folder is known to be this job's, so that the store may change it."""
        with self._lock:
            return self._listing and self.policy is not None

    def settle_owner(self) -> None:
        """Give a folder with no name this job's, and notice when a user has removed another's."""
        with self._lock:
            job = self.policy.job if self.policy else None
            if job is not None and job != self._owner:
                self._folder.adopt(job)
                self._owner = self._folder.owner()
                self._decide()

    def restore_folder(self) -> None:
        self._folder.restore()
        self._folder.adopt(self._owner)

    def collect_views(self) -> dict[str, StoreView]:
        with self._lock:
            views, self._views = self._views, {}
        return views

    def tell(self, name: str | None, state: StoreState, damage: str) -> None:
        """Report a set's part of the state, if one is named, and the damage of the whole folder."""
        damage = damage[:MAX_NAME_LENGTH]
        with self._lock:
            news = name is not None and state != self.states.get(name)
            if name is not None:
                self.states[name] = state
            if self._listing and (news or damage != self._damage):
                change = _joined([state], damage)
                change.stored_sets.extend([] if name is None else [name])
                self.session.update(change, self._cache.named_by(change))
            self._damage = damage

    def _see(self, view: View) -> None:
        with self._lock:
            if view.HasField("policy"):
                self.policy = copy(view.policy)
            self.settling = view.settling
            for name in view.sets if view.partial else {*self.states, *view.store}:
                self._views[name] = copy(view.store.get(name, StoreView()))
            self._decide()
        self._on_news()

    def _lose(self, cause: Failure) -> None:
        """Forget the job, since the next stream may lead to another."""
        with self._lock:
            self.policy = None
            self._views = {name: StoreView() for name in self.states}
            self._decide()

    def _decide(self) -> None:
        job = self.policy.job if self.policy else None
        listing, refusal = self._owner in ("", job), None
        if not listing and job is not None:
            refusal = to_failure(self._another_jobs(job))
        if listing and not self._listing:
            whole = _joined(self.states.values(), self._damage)
            self.session.tell(whole, self._cache.named_by(whole))
        elif not listing and (self._listing or refusal != self._refusal):
            self.session.tell(
                AgentState(store=StoreState(refusal=refusal) if refusal else None), {}
            )
            if refusal:
                log.error("%s", refusal.message)
        self._listing, self._refusal = listing, refusal

    def _another_jobs(self, job: str) -> BadStore:
        ours = f"this one is {job}" if job else "this one has no name"
        return BadStore(
            f"{self._folder.path} has the versions of the job {self._owner}, and {ours}. Give "
            f"each job a folder of its own. To hand this one over, delete "
            f"{self._folder.path / OWNER}."
        )


def _joined(parts: Iterable[StoreState], damage: str) -> AgentState:
    state = AgentState(store=StoreState(damage=damage))
    for part in parts:
        state.store.MergeFrom(part)
    return state
