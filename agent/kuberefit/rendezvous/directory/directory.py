"""The rendezvous's whole logic, with no I/O and no clock of its own."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable

from kuberefit.errors import VersionGone
from kuberefit.planning.edges import Edges
from kuberefit.rendezvous.directory.explain import next_commit, next_step
from kuberefit.rendezvous.directory.ledger import Entry, Ledger
from kuberefit.rendezvous.directory.replica import Replica
from kuberefit.rendezvous.directory.routes import Routes
from kuberefit.rendezvous.directory.runs import Run, Runs
from kuberefit.rendezvous.directory.session import Session, check
from kuberefit.rendezvous.directory.turns import Turns
from kuberefit.v1 import documents_pb2
from kuberefit.v1 import rendezvous_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit, Policy
from kuberefit.wire import codec
from kuberefit.wire.documents import Document, Library
from kuberefit.wire.protocol import (
    LEASE_SECONDS,
    MAX_RETAIN,
    Key,
    copy,
    require,
    require_names,
)

log = logging.getLogger(__name__)

# Agents try to reconnect at least once a second, so by then the living are back.
SETTLE_SECONDS = 2.5
MAX_DEPARTURES = 4096


class Directory:
    def __init__(self, clock: Callable[[], float], *, managed: bool = False) -> None:
        self._clock = clock
        self.library = Library()
        self.runs = Runs()
        self.ledger = Ledger(self.library)
        self.routes = Routes()
        self.turns = Turns()
        self.policy = Policy()
        self.sessions: dict[str, Session] = {}
        self.replicas: dict[str, Replica] = {}
        # Replicas that were whole and no longer are, with the newest revision at the time.
        self.departed: dict[str, int] = {}
        self._has_policy = not managed
        self._settled_at = -math.inf
        self._was_settling = self.settling
        self._trainers: set[Session] = set()
        self._leases: dict[Replica, Key] = {}
        self._leased: Counter[Key] = Counter()
        self._rates: dict[tuple[Session, str], float] = {}
        self._edge_sources: set[str] = set()
        self._edges: Document | None = None
        self._retained: list[Entry] = []
        self._announced: set[Entry] = set()
        self._alarms: set[Replica] = set()

    # What replicas ask

    @property
    def newest_run(self) -> str:
        return self.runs.newest_id

    @property
    def settling(self) -> bool:
        return not self._has_policy or self._clock() < self._settled_at

    def available(self, entry: Entry) -> bool:
        return entry.manifest is not None and (
            self._trainers_hold(entry) or self.routes.staged(entry.key)
        )

    def take_turn(self, replica: Replica) -> bool:
        return self._has_policy and self.turns.take(replica, self.policy, len(self.replicas))

    # Events

    def join(self, hello: pb.Hello, wake: Callable[[], None]) -> Session:
        require(hello.agent and len(hello.commits) <= 4 * MAX_RETAIN, "its hello is not valid")
        require_names(hello.agent, hello.pod)
        if hello.agent in self.sessions:
            self.leave(self.sessions[hello.agent])
        session = self.sessions[hello.agent] = Session(hello.agent, hello.pod, self._clock(), wake)
        if hello.commits and not self.ledger.entries:
            self._settled_at, self._was_settling = self._clock() + SETTLE_SECONDS, True
        if hello.HasField("policy") and not self._has_policy:
            self.set_policy(hello.policy)
        self._refresh(self._adopt(hello.commits))
        return session

    def hear(self, session: Session, request: pb.JoinRequest) -> None:
        session.heard = self._clock()
        if request.HasField("state") and not session.ended:
            check(request.state)
            admitted = self.library.admit(request.documents)
            session.documents = self.library.named_by(request.state)
            self._apply(session, request.state)
            del admitted

    def leave(self, session: Session) -> None:
        if not session.ended:
            session.ended = True
            del self.sessions[session.agent]
            self._apply(session, pb.AgentState())

    def set_policy(self, policy: Policy) -> None:
        Turns.limit(policy, 1)
        require(0 <= policy.timeout_seconds < math.inf, "the timeout is not valid")
        self.policy, self._has_policy = copy(policy), True
        self.ledger.floor = max(self.ledger.floor, policy.target_revision)
        for run_id in sorted(self.runs.by_id):
            self.ledger.commit(self.runs.by_id[run_id])
        self._refresh(True)

    def tick(self) -> None:
        now = self._clock()
        for session in [s for s in self.sessions.values() if now - s.heard >= LEASE_SECONDS]:
            log.warning("%s has fallen silent", session.label(f"Agent {session.agent}"))
            self.leave(session)
        if self._was_settling != self.settling:
            self._was_settling = self.settling
            self._refresh(True)
        self._advance([replica for replica in self._alarms if replica.alarm <= now])

    @property
    def alarm(self) -> float:
        """When tick() is next needed, apart from the expiry of sessions."""
        settled = self._settled_at if self._was_settling and self._has_policy else math.inf
        return min([settled, *(replica.alarm for replica in self._alarms)])

    # Answers

    def view(self, session: Session) -> pb.View:
        known = {*self._announced, self.ledger.latest, self.ledger.at(self.policy.target_revision)}
        view = pb.View(
            commits=[entry.commit for entry in self.ledger.entries.values() if entry in known],
            policy=self.policy if self._has_policy else None,
            settling=self.settling,
        )
        for publisher in session.state.publishers:
            member = self.runs.members.get(publisher.instance)
            view.runs[publisher.instance] = member.run.id if member and member.run else ""
        if session.state.publishers:
            view.retention.CopyFrom(self._retention())
            view.edges = self._edges.id if self._edges else ""
        view.stages.extend(self._stage_view(session, stage) for stage in session.state.stages)
        return view

    def open(self, commit: Commit) -> pb.OpenResponse:
        entry = self.ledger.find(commit)
        if entry is None or entry.manifest is None:
            raise VersionGone(f"Nobody holds version {commit.version} any more.")
        digests = entry.manifest.references[1::2]
        response = pb.OpenResponse(documents=[d.sealed for d in (entry.manifest, *digests)])
        run = self.runs.by_id.get(commit.run_id)
        for rank, member in run.members.items() if run else ():
            if snapshot := member.snapshot(commit.version):
                response.holdings.add(
                    agent=member.session.agent,
                    label=member.session.label(f"trainer rank {rank}"),
                    endpoint=member.session.state.endpoint,
                    placement=snapshot.placement,
                    base=snapshot.base,
                    part=rank,
                    patches=snapshot.patches,
                    patch_base=snapshot.patch_base,
                    no_delta=snapshot.no_delta,
                )
        response.holdings.extend(self.routes.holdings(entry.key))
        return response

    def _retention(self) -> pb.Retention:
        entries = self.ledger.entries
        target = self.ledger.at(self.policy.target_revision)
        return pb.Retention(
            leased=[entries[at].commit for at in sorted(self._leased) if at in entries],
            target=target.commit if target else None,
            hold_target=self.policy.hold_target,
            slowest_rate=min(self._rates.values(), default=0),
        )

    def _stage_view(self, session: Session, stage: pb.StageState) -> pb.StageView:
        replica = self.replicas[stage.group]
        target, answers = replica.target, replica.answers
        route = self.routes.route(session, stage.group, target.key) if target else None
        if route:
            route.readers = len(self.replicas)
        return pb.StageView(
            group=stage.group,
            ranks=[rank.instance for rank in stage.ranks],
            target=target.commit if target and replica.whole else None,
            route=route,
            answers={r.instance: answers[r.instance] for r in stage.ranks if r.instance in answers},
            decision=replica.decision,
            pending=bool(replica.owed),
            due=replica.due,
            ready=replica.ready,
            waiting_for=next_step(replica, self.turns) or self._idle_reason(replica, stage),
            lag=replica.lag,
        )

    def _idle_reason(self, replica: Replica, stage: pb.StageState) -> str:
        if not any(rank.ask.HasField("version") for rank in stage.ranks):
            return ""
        if replica.released is not self.ledger.latest:
            return "the RefitJob's targetRevision to move"
        return next_commit(self.runs) or "the trainer to publish that version"

    # Bookkeeping

    def _apply(self, session: Session, state: pb.AgentState) -> None:
        before, session.state = session.state, state
        commits = [stage.commit for stage in state.stages]
        commits += [rank.holds for stage in state.stages for rank in stage.ranks]
        news = self._adopt(commits)
        if before.publishers or state.publishers:
            news |= self._apply_publishers(session, before)
        touched = []
        for group in {s.group for s in before.stages} - {s.group for s in state.stages}:
            self.routes.drop(session, group)
            self._rates.pop((session, group), None)
            if (replica := self.replicas.get(group)) and replica.stages.pop(session, None):
                touched.append(replica)
        for stage in state.stages:
            if stage.group not in self.replicas:
                self.replicas[stage.group] = Replica(stage.group, self)
            self.replicas[stage.group].stages[session] = stage
            touched.append(self.replicas[stage.group])
            entry = self.ledger.find(stage.commit)
            missing = entry is not None and not self.available(entry)
            self.routes.update(session, stage)
            news |= missing and entry is not None and self.available(entry)
            self._note_for_trainers(session, stage)
        self._advance(touched)
        self._refresh(news)
        session.wake()

    def _adopt(self, commits: Iterable[Commit]) -> bool:
        news = False
        for commit in commits:
            require_names(commit.run, commit.run_id, commit.manifest)
            self.runs.note(commit.run_id)
            news |= self.ledger.adopt(commit)
        return news

    def _apply_publishers(self, session: Session, before: pb.AgentState) -> bool:
        newest, known = self.newest_run, len(self.runs.by_id)
        current = {publisher.instance for publisher in session.state.publishers}
        for instance in {publisher.instance for publisher in before.publishers} - current:
            self.runs.drop(session, instance)
        runs: list[Run | None] = [self.runs.update(session, p) for p in session.state.publishers]
        (self._trainers.add if current else self._trainers.discard)(session)
        news = (newest, known) != (self.newest_run, len(self.runs.by_id))
        for run in dict.fromkeys(runs):
            if run and run.id and self._has_policy:
                news |= self.ledger.commit(run)
        return news or self._retained != self._held_by_trainers()

    def _note_for_trainers(self, session: Session, stage: pb.StageState) -> None:
        if stage.rate > 0:
            self._rates[session, stage.group] = stage.rate
        if stage.edges and stage.edges not in self._edge_sources:
            stages = [s for replica in self.replicas.values() for s in replica.stages.values()]
            self._edge_sources = {s.edges for s in stages if s.edges}
            edges = Edges.union(self.library[name].edges for name in self._edge_sources)
            self._edges = self.library.seal(documents_pb2.Document(edges=codec.encode_edges(edges)))
            self._wake(self._trainers)

    def _refresh(self, news: bool) -> None:
        """After a change that concerns everybody."""
        if not news:
            return
        self._retained = self._held_by_trainers()
        # That a version has gone is not worth a message to every agent. It goes with the next one.
        if not self._announced.issuperset(self._retained):
            self._announced = set(self._retained)
        wanted = {replica.target for replica in self.replicas.values()}
        wanted |= {replica.serving for replica in self.replicas.values()}
        wanted.add(self.ledger.at(self.policy.target_revision))
        entries = self.ledger.entries.values()
        self.ledger.prune({e.key for e in entries if e in wanted or self.available(e)})
        self._advance(list(self.replicas.values()))
        self._wake(self.sessions.values())

    def _advance(self, replicas: list[Replica]) -> None:
        leased = set(self._leased)
        for replica in replicas:
            was_whole = replica.whole
            replica.advance(self._clock())
            self._wake(replica.stages)
            self._account(replica, was_whole)
            # Those whose turn it may be now join this very loop.
            replicas += self.turns.release(replica)
        if leased != set(self._leased):
            self._wake(self._trainers)

    def _account(self, replica: Replica, was_whole: bool) -> None:
        if old := self._leases.pop(replica, None):
            self._leased -= Counter([old])
        if lease := replica.lease:
            self._leases[replica] = lease
            self._leased[lease] += 1
        (self._alarms.add if replica.alarm < math.inf else self._alarms.discard)(replica)
        if replica.whole:
            self.departed.pop(replica.name, None)
        elif was_whole:
            latest = self.ledger.latest
            self.departed[replica.name] = latest.commit.revision if latest else 0
            if len(self.departed) > MAX_DEPARTURES:
                del self.departed[next(iter(self.departed))]
        if not replica.stages:
            self.replicas.pop(replica.name, None)

    def _trainers_hold(self, entry: Entry) -> bool:
        run = self.runs.by_id.get(entry.commit.run_id)
        return run is not None and run.holds(entry.commit.version)

    def _held_by_trainers(self) -> list[Entry]:
        return [entry for entry in self.ledger.entries.values() if self._trainers_hold(entry)]

    @staticmethod
    def _wake(sessions: Iterable[Session]) -> None:
        for session in sessions:
            session.wake()
