"""A store's session with the rendezvous: what it lists there, and what it is told to do.

What a store lists can become the fleet's target, and what it is told makes it drop revisions. So a
store that has a job's name lists nothing, and hears nothing, until a policy bears that name.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from kuberefit.errors import RefitError
from kuberefit.net.documents import Document, DocumentCache, decode_edges
from kuberefit.net.protocol import DEFAULT_SET, MAX_NAME_LENGTH, copy, to_failure
from kuberefit.rendezvous.client import RendezvousClient, RendezvousSession
from kuberefit.store.head import OWNER
from kuberefit.store.objects import BadStore, Objects
from kuberefit.store.readers import Readers
from kuberefit.v1 import documents_pb2
from kuberefit.v1.fleet_pb2 import Failure, Policy, Transfer
from kuberefit.v1.rendezvous_pb2 import AgentState, Hello, StoreState, StoreView, View

log = logging.getLogger(__name__)

# An upload or a download shows in the status and the log once it has lasted so long, and so often.
PROGRESS_SECONDS = 2.0


class Membership:
    """Tells the rendezvous only the sets that change, and collects its views of them.

    Any thread may call it. The session's thread calls `on_news` after each view. A store that
    writes has `readers`, which know of the jobs that follow it.
    """

    def __init__(
        self,
        objects: Objects,
        session: tuple[RendezvousClient, Hello, DocumentCache],
        on_news: Callable[[], None],
        readers: Readers | None,
    ) -> None:
        client, hello, self._cache = session
        self._objects, self._on_news, self._readers = objects, on_news, readers
        self.session = RendezvousSession(client, hello, self._see, self._lose)
        # Guards all that follows.
        self._lock = threading.Lock()
        # The job that the store belongs to. None until that is known, and "" for any job.
        self._owner: str | None = "" if readers is None else None
        # None until this stream has brought one.
        self.policy: Policy | None = None
        self.settling = True
        self._listing, self._opening = False, readers is not None
        self._refusal: Failure | None = None
        # What is damaged and what fails for now, each by where it is.
        self._damage: dict[str, str] = {}
        self._outages: dict[str, str] = {}
        self._transfer, self._transfer_at = Transfer(), 0.0
        self._told = StoreState()
        self.states: dict[str, StoreState] = {}
        # This keeps the followers' edges, which the states name, in the cache.
        self._edges: dict[str, list[Document]] = {}
        # The views that have come since they were last collected.
        self._views: dict[str, StoreView] = {}

    def join(self) -> None:
        with self._lock:
            self._decide()
        self.session.thread.start()

    @property
    def admitted(self) -> bool:
        """Whether the store is known to be this job's, so that it may be changed."""
        with self._lock:
            return self._listing and self.policy is not None

    @property
    def has_late_replicas(self) -> bool:
        """Whether a replica of a following job has yet to serve the newest revision."""
        with self._lock:
            return any(
                not each.excused and each.serving.digests != state.stored[-1].digests
                for state in self.states.values()
                for each in state.remote
                if state.stored
            )

    def set_owner(self, owner: str) -> None:
        with self._lock:
            self._owner = owner
            self._decide()

    def note_opened(self) -> None:
        """Report that every set in the store has been told of."""
        with self._lock:
            self._opening = False
            self._send({})

    def collect_views(self) -> dict[str, StoreView]:
        with self._lock:
            views, self._views = self._views, {}
        return views

    def tell(self, name: str | None, state: StoreState, folder: str, damage: str) -> None:
        """Report a set's part of the state, if one is named, and the damage in its folder."""
        with self._lock:
            _note(self._damage, folder, damage)
            self._send({} if name is None else {name: state})

    def forget(self, name: str, folder: str) -> None:
        """Report nothing more of a set that has been removed."""
        with self._lock:
            self.states.pop(name, None)
            self._edges.pop(name, None)
            self._damage.pop(folder, None)
            self._outages = {at: why for at, why in self._outages.items() if folder not in at}
            self._told = self._general()
            if self._listing:
                change = _joined([self._told])
                change.stored_sets.append(name)
                self.session.update(change, {})

    def tell_remote(self) -> None:
        with self._lock:
            # A trainer's first wait counts them too, and nothing has been stored by then.
            self._send({DEFAULT_SET: StoreState()} | self.states)

    def note_outage(self, where: str, cause: str) -> None:
        """Report why some of the work on the files fails, or with "" that it no longer does."""
        with self._lock:
            if _note(self._outages, where, cause):
                self._send({})
                self._decide()

    def show(self, transfer: Transfer) -> None:
        with self._lock:
            now, begins = time.monotonic(), transfer.activity and not transfer.done_bytes
            if begins or not transfer.activity:
                self._transfer, self._transfer_at = Transfer(), now
            elif now >= self._transfer_at + PROGRESS_SECONDS:
                self._transfer, self._transfer_at = copy(transfer), now
                share = 100 * transfer.done_bytes // transfer.total_bytes
                log.info("Still %s: %d%%", transfer.activity, share)
            self._send({})

    def _general(self) -> StoreState:
        general = StoreState(follows=self._readers is None, opening=self._opening)
        general.damage = next(iter(self._damage.values()), "")[:MAX_NAME_LENGTH]
        if outage := next(iter(self._outages.values()), ""):
            general.outage.CopyFrom(to_failure(BadStore(outage), transient=True))
        if self._transfer.activity:
            general.transfer.CopyFrom(self._transfer)
        return general

    def _send(self, states: dict[str, StoreState]) -> None:
        """Tell those of the sets' states that are news, and the rest of the state if that is."""
        news = {}
        for name, state in states.items():
            state = copy(state)
            if self._readers:
                self._add_followers(state, name, self._readers)
            if state != self.states.get(name):
                news[name] = state
        self.states |= news
        general = self._general()
        if self._listing and (news or general != self._told):
            change = _joined([general, *news.values()])
            change.stored_sets.extend(news)
            self.session.update(change, self._cache.named_by(change))
        self._told = general

    def _add_followers(self, state: StoreState, name: str, readers: Readers) -> None:
        del state.remote[:], state.edges[:]
        state.remote.extend(readers.replicas(name))
        known, sound = self._edges.get(name, []), []
        for edges in readers.edges(name):
            document = self._cache.seal(documents_pb2.Document(edges=edges))
            with suppress(RefitError):  # A trainer would refuse it.
                if document not in known:
                    decode_edges(edges)
                sound.append(document)
                state.edges.add(weight_set=name, id=document.id)
        self._edges[name] = sound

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
        listing, refusal = self._owner is not None and self._owner in ("", job), None
        if self._owner is None:
            refusal = self._general().outage if self._outages else None
        elif not listing and job is not None:
            refusal = to_failure(self._another_jobs(job))
        if listing and not self._listing:
            whole = _joined([self._general(), *self.states.values()])
            self.session.tell(whole, self._cache.named_by(whole))
        elif not listing and (self._listing or refusal != self._refusal):
            self.session.tell(
                AgentState(store=StoreState(refusal=refusal) if refusal else None), {}
            )
            if refusal and self._owner:
                log.error("%s", refusal.message)
        self._listing, self._refusal = listing, refusal

    def _another_jobs(self, job: str) -> BadStore:
        ours = f"this one is {job}" if job else "this one has no name"
        return BadStore(
            f"{self._objects.url} has the versions of the job {self._owner}, and {ours}. Give "
            f"each job a store of its own, or follow this one. To hand it over, delete "
            f"{self._objects.where(OWNER)}."
        )


def _note(problems: dict[str, str], where: str, problem: str) -> bool:
    """Record a problem or its end, and return whether that is news."""
    if problem == problems.get(where, ""):
        return False
    if not problem:
        del problems[where]
    else:
        if problem not in problems.values():
            log.error("%s", problem)
        problems[where] = problem
    return True


def _joined(parts: Iterable[StoreState]) -> AgentState:
    state = AgentState()
    state.store.SetInParent()
    for part in parts:
        state.store.MergeFrom(part)
    return state
