"""One named stream of versions: its runs, its commits, and the replicas that take them."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain, takewhile
from typing import Protocol, TypeVar

from kuberefit.net.documents import DocumentCache
from kuberefit.net.protocol import (
    DEFAULT_SET,
    DRAFT_SET,
    Key,
    is_held,
    own_tiles,
    pin_of,
    require_names,
    target_of,
)
from kuberefit.rendezvous.directory.explain import lost_versions, next_commit, next_step, why_held
from kuberefit.rendezvous.directory.ledger import Entry, Ledger
from kuberefit.rendezvous.directory.relay import Relay, StoreContents, Stores
from kuberefit.rendezvous.directory.replica import Replica, Turns
from kuberefit.rendezvous.directory.runs import Runs
from kuberefit.rendezvous.directory.session import Session
from kuberefit.rendezvous.location import Location, common, crossed
from kuberefit.v1 import rendezvous_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit, Failure, Policy

T = TypeVar("T")

MAX_DEPARTURES = 4096
# Under this many bytes a second, sending a tile costs far more than making and applying a patch.
SLOW_LINK = 1e9
# A digest list up to this size, which is that of 16 ranks, goes with each reader's route.
MAX_ROUTED_BYTES = 272


class RestOfDirectory(Protocol):
    """The rest of the directory, as a weight set sees it."""

    clock: Callable[[], float]
    calendar: Callable[[], float]
    cache: DocumentCache
    policy: Policy
    has_policy: bool
    sessions: dict[str, Session]
    sets: dict[str, "WeightSet"]
    turns: list[Turns]

    @property
    def settling(self) -> bool: ...

    def believed(
        self, session: Session, weight_set: str, commits: list[Commit]
    ) -> list[Commit]: ...


class WeightSet:
    """Picks out of each agent's new state what concerns one weight set, and acts on it."""

    def __init__(self, name: str, job: RestOfDirectory) -> None:
        self.name, self._job = name, job
        self.runs = Runs(job.calendar)
        self.ledger = Ledger(name, job.cache)
        self.relay = Relay(self.origin)
        self.stores = Stores(name)
        self.replicas: dict[str, Replica] = {}
        self.turns = Turns(self.replicas, job.turns)
        # Replicas that were whole and no longer are, with the newest revision at the time.
        self.departed: dict[str, int] = {}
        # Dictionaries keep their order, so a run of the directory can be repeated.
        self._trainers: dict[Session, None] = {}
        self._leases: dict[Replica, Key] = {}
        self._leased: Counter[Key] = Counter()
        # The replicas that have a version yet to read, also those that have failed to.
        self._reading: dict[Replica, None] = {}
        self._slow_readers: dict[tuple[Session, str], None] = {}
        # The readers' Edges by id, held so that trainers can fetch them.
        self._edges: dict[str, object] = {}
        self._retained: list[Entry] = []
        self._announced: set[Entry] = set()
        self._alarms: dict[Replica, None] = {}

    # What replicas ask

    @property
    def policy(self) -> Policy:
        return self._job.policy

    @property
    def held(self) -> bool:
        return is_held(self.policy, self.name)

    @property
    def untriggered_target(self) -> Entry | None:
        """For agents that watch no RefitJob."""
        return self.ledger.at(self._target_revision) if self.held else self.ledger.latest

    def run_id(self, name: str = "") -> str:
        """Return the id of the last run of that name, or of the newest, once it has formed."""
        if not name:
            run = self.runs.newest(self.ledger.latest_run)
            return run.id if run else self.ledger.latest_run
        commits = (entry.commit for entry in self.ledger.entries.values())
        committed = max((commit.run_id for commit in commits if commit.run == name), default="")
        run = self.runs.named(name)
        return committed if run is None or run.aborted else run.id and max(run.id, committed)

    def refusal(self, at: Key) -> Failure | None:
        """Return why that version will not be committed, if it will not."""
        run = self.runs.by_id.get(at[0])
        own = (r.failure for r in (run.refusals.values() if run else ()) if r.version == at[1])
        return self.ledger.refusals.get(at) or next(own, None)

    def may_return(self, entry: Entry) -> bool:
        """Tell whether it is the newest version, and a trainer rank with it is only silent."""
        return entry is self.ledger.latest and bool(self.runs.silent.get(entry.commit.run_id))

    @property
    def settling(self) -> bool:
        return self._job.settling

    def readable(self, entry: Entry) -> bool:
        """Tell whether somebody has it in memory."""
        return self._running_pods_hold(entry) or self.stores.has_loaded(entry.key)

    def available(self, entry: Entry) -> bool:
        """Tell whether it is readable, or a store can make it so."""
        return self.readable(entry) or self.stores.has_stored(entry.key)

    def take_turn(self, replica: Replica) -> bool:
        return self._job.has_policy and self.turns.take(replica, self.policy)

    # Events

    def remember(self, commits: Iterable[Commit]) -> None:
        """Take in what an earlier rendezvous told an agent."""
        if self._adopt(commits):
            self.refresh()

    def apply(self, session: Session, before: pb.AgentState) -> None:
        """Act on the change of a session's state from `before`."""
        locals_ = [local for local in session.state.replicas if local.weight_set == self.name]
        commits = [local.commit for local in locals_]
        commits += [rank.holds for local in locals_ for rank in local.ranks]
        changed = self._adopt(self._job.believed(session, self.name, commits))
        if before.publishers or session.state.publishers:
            changed |= self._apply_publishers(session, before)
        touched: list[Replica] = []
        if before.HasField("store") or session.state.HasField("store"):
            changed |= self._apply_store(session)
            touched += self._reading
        groups = {local.group for local in before.replicas if local.weight_set == self.name}
        for group in sorted(groups - {local.group for local in locals_}):
            self.relay.drop(session, group)
            self._slow_readers.pop((session, group), None)
            if (replica := self.replicas.get(group)) and replica.locals.pop(session, None):
                touched.append(replica)
        for local in locals_:
            if local.group not in self.replicas:
                self.replicas[local.group] = Replica(local.group, self)
            self.replicas[local.group].locals[session] = local
            touched.append(self.replicas[local.group])
            entry = self.ledger.find(local.commit)
            missing = entry is not None and not self.readable(entry)
            self.relay.note_holder(session, local)
            changed |= missing and entry is not None and self.readable(entry)
            self._note_for_trainers(session, local)
        self._advance(touched)
        if changed:
            self.refresh()

    def follow_policy(self) -> None:
        self.ledger.floor = max(self.ledger.floor, self._target_revision)
        self._follow_pin()
        for run_id in sorted(self.runs.by_id):
            self.ledger.commit(self.runs.by_id[run_id])
        self.refresh()

    def offer_turns(self) -> None:
        """Let waiting replicas go on, since a pause for another set may have ended."""
        if self.turns.waiting:
            self._advance([])

    def tick(self, now: float) -> None:
        self._advance([replica for replica in self._alarms if replica.alarm <= now])

    @property
    def alarm(self) -> float:
        return min((replica.alarm for replica in self._alarms), default=math.inf)

    def refresh(self) -> None:
        """Look at every replica and wake every session, after a change that concerns them all."""
        self._retained = self._held_by_trainers()
        self.relay.note_trainers()
        # That a version has gone is not worth a message to every agent. It goes with the next one.
        if not self._announced.issuperset(self._retained):
            self._announced = set(self._retained)
        wanted = {replica.target for replica in self.replicas.values()}
        wanted |= {replica.serving for replica in self.replicas.values()}
        wanted.add(self.ledger.at(self._target_revision))
        entries = self.ledger.entries.values()
        self.ledger.prune({e.key for e in entries if e in wanted or self.available(e)})
        self._advance(list(self.replicas.values()))
        _wake(self._job.sessions.values())

    # Answers

    @property
    def in_use(self) -> bool:
        """A set that somebody has only asked about is not."""
        return bool(self.ledger.entries or self.runs.members or self.replicas)

    @property
    def is_companion(self) -> bool:
        """Whether engines' plugins take it beside the default set."""
        latest = self.ledger.latest
        wanted = latest is not None and (latest.commit.adapter or self.name == DRAFT_SET)
        return wanted and self.name != DEFAULT_SET

    def host_of(self, name: str) -> Replica | None:
        """Return that engine's replica of the default set, if this is a companion set."""
        host = self._job.sets[DEFAULT_SET].replicas.get(name)
        return host if host and host.whole and host.plugin and self.is_companion else None

    def hosts(self) -> list[Replica]:
        names = self._job.sets[DEFAULT_SET].replicas if self.is_companion else ()
        return [host for host in map(self.host_of, names) if host]

    def describe(self, session: Session, view: pb.View) -> None:
        """Add this set's part to an agent's view."""
        known = {*self._announced, self.ledger.latest, self.ledger.at(self._target_revision)}
        view.commits.extend(e.commit for e in self.ledger.entries.values() if e in known)
        for publisher in session.state.publishers:
            if publisher.weight_set == self.name:
                view.publishers[publisher.instance].CopyFrom(self._publisher_view(publisher))
        for local in session.state.replicas:
            if local.weight_set == self.name:
                view.replicas.append(self._replica_view(session, local))
        if session in self.stores.contents and self.ledger.entries:
            view.store[self.name].CopyFrom(self._store_view(self.stores.contents[session]))

    def yet_to_store(self, contents: StoreContents) -> list[Entry]:
        """Return the readable commits that a store lacks, oldest first."""
        lacking = takewhile(contents.lacks, reversed(self.ledger.entries.values()))
        return list(filter(self.readable, lacking))[::-1]

    def origin(self, at: Key) -> Location | None:
        """Return the narrowest domain with all trainers of a version, or None if they lack it."""
        run = self.runs.by_id.get(at[0])
        if run is None or not run.holds(at[1]):
            return None
        return common(member.session.location for member in run.members.values())

    def holders(self, commit: Commit, reader: Location) -> list[pb.Holding]:
        run = self.runs.by_id.get(commit.run_id)
        trainers = []
        for rank, member in run.members.items() if run else ():
            state, label = member.state, member.session.label(f"trainer rank {rank}")
            sets = {False: (member.session.contact, state.instance)}
            if state.HasField("mover"):
                sets[True] = state.mover, own_tiles(state.instance)
            for in_rank, (contact, name) in sets.items():
                holding = pb.Holding(contact=contact, label=label, tile_set=name, trainer_rank=rank)
                holding.in_rank, holding.crosses = in_rank, crossed(member.session.location, reader)
                trainers.append(holding)
        at = commit.run_id, commit.version
        return trainers + self.relay.holdings(at, reader) + self.stores.holdings(at, reader)

    @property
    def _target_revision(self) -> int:
        return target_of(self.policy, self.name)

    def _publisher_view(self, publisher: pb.PublisherState) -> pb.PublisherView:
        member = self.runs.members.get(publisher.instance)
        run = member.run if member else None
        run_id, target = run.id if run else "", self.ledger.at(self._target_revision)
        unproved = self.ledger.unproved.get(run) if run and publisher.rank == 0 else None
        latest = self.ledger.latest
        return pb.PublisherView(
            run_id=run_id,
            leased=sorted(version for of_run, version in self._leased if of_run == run_id),
            target=target.commit.version if target and target.commit.run_id == run_id else None,
            hold_target=self.held,
            slow_link=bool(self._slow_readers),
            edges=sorted(self._edges),
            unproved=unproved.commit if unproved else None,
            replaced_by=latest.commit.run if latest and "" < run_id < latest.key[0] else "",
            warning=lost_versions(run, self.ledger) if run and publisher.rank == 0 else None,
            refusing=publisher.HasField("refusal"),
        )

    def _replica_view(self, session: Session, local: pb.LocalReplicaState) -> pb.LocalReplicaView:
        replica = self.replicas[local.group]
        target, answers, drives = replica.target, replica.answers, local.HasField("driver")
        ranks = [rank.instance for rank in local.ranks]
        route, digests = self.relay.route(session, local.group), target and target.digests
        if route and digests and len(digests.data) <= MAX_ROUTED_BYTES:
            route.documents.append(digests.sealed)
        sets = self._job.sets.values() if self.name == DEFAULT_SET and replica.plugin else ()
        return pb.LocalReplicaView(
            group=local.group,
            weight_set=self.name,
            ranks=ranks,
            target=target.commit if target and replica.whole else None,
            route=route,
            answers={name: answers[name] for name in ranks if name in answers},
            decision=replica.decision,
            pending=bool(replica.owed),
            owing=[name for name in ranks if name in replica.owed],
            due=replica.due,
            ready=replica.ready,
            waiting_for=next_step(replica, self.turns) or self._idle_reason(replica, local),
            lag=replica.lag,
            aim=replica.aim,
            driven_elsewhere=not drives and replica.driver is not None,
            unheard=drives and replica.unheard,
            companions=sorted(each.name for each in sets if each.is_companion),
        )

    def _store_view(self, contents: StoreContents) -> pb.StoreView:
        target = self.ledger.at(self._target_revision)
        view = pb.StoreView(target=target.commit if target else None)
        if due := self.yet_to_store(contents):
            view.oldest.CopyFrom(due[0].commit)
            view.newest.CopyFrom(due[-1].commit)
            replicas = () if self.held else self.replicas.values()
            view.replicas_first = any(replica.is_taking(due[-1]) for replica in replicas)
        if wanted := self._wanted_from(contents):
            view.wanted.CopyFrom(wanted.commit)
        return view

    def _wanted_from(self, contents: StoreContents) -> Entry | None:
        """Choose the one revision that a store is to load.

        No install is robbed of it. Otherwise the job's target goes first, so that a replica that is
        stuck on another holds up nobody.
        """
        target, best = self.untriggered_target, None
        for replica in self._reading:
            if (entry := replica.to_read) and entry.key in contents.stored:
                loaded = entry.key in contents.loaded
                claim = loaded and replica.busy, entry is target, loaded
                needed = loaded or replica.fetch_failure() or not self.readable(entry)
                if needed and (best is None or claim > best[0]):
                    best = claim, entry
        return best[1] if best else None

    def _idle_reason(self, replica: Replica, local: pb.LocalReplicaState) -> str:
        asks = [rank.ask for rank in local.ranks if rank.ask.HasField("version")]
        if not asks:
            return ""
        if asks[0].run and not self.run_id(asks[0].run):
            return f"all the ranks of the run {asks[0].run} to register"
        if replica.released is not self.ledger.latest:
            return why_held(self.held)
        return next_commit(self.runs, self.ledger) or "the trainer to publish that version"

    # Bookkeeping

    def _adopt(self, commits: Iterable[Commit]) -> bool:
        changed = self.ledger.adopt(map(self._noted, commits))
        self._follow_pin()
        return changed

    def _noted(self, commit: Commit) -> Commit:
        require_names(commit.run, commit.run_id, commit.manifest, commit.digests)
        self.runs.note(commit.run_id)
        return commit

    def _follow_pin(self) -> None:
        """Take a pin to mean a revision as it is numbered now."""
        if pin := pin_of(self.policy, self.name):
            self.ledger.renumbered.pop(pin, None)

    def _apply_store(self, session: Session) -> bool:
        store = session.state.store
        changed = self._adopt(each for each in store.stored if each.weight_set == self.name)
        self.ledger.floor = max(self.ledger.floor, store.last_revisions.get(self.name, 0))
        gained = filter(None, map(self.ledger.entries.get, self.stores.note(session)))
        return changed or not all(map(self._running_pods_hold, gained))

    def _apply_publishers(self, session: Session, before: pb.AgentState) -> bool:
        was = self._trainers_summary()
        current = [each for each in session.state.publishers if each.weight_set == self.name]
        for instance in {p.instance for p in before.publishers} - {p.instance for p in current}:
            self.runs.drop(session, instance)
        runs = [self.runs.update(session, publisher) for publisher in current]
        _include(self._trainers, session, bool(current))
        changed = was != self._trainers_summary()
        for run in dict.fromkeys(runs):
            if run and run.id and self._job.has_policy:
                changed |= self.ledger.commit(run)
        return changed or self._retained != self._held_by_trainers()

    def _trainers_summary(self) -> object:
        """Pick out what concerns everybody when it changes, beside the commits."""
        runs = self.runs.by_id.values()
        refused = [(run.lost, {each.version for each in run.refusals.values()}) for run in runs]
        return self.run_id(), refused, [bool(ranks) for ranks in self.runs.silent.values()]

    def _note_for_trainers(self, session: Session, local: pb.LocalReplicaState) -> None:
        was_slow, reader = bool(self._slow_readers), (session, local.group)
        _include(self._slow_readers, reader, 0 < local.rate < SLOW_LINK)
        new_edges = local.edges and local.edges not in self._edges
        if new_edges:
            every = [each for r in self.replicas.values() for each in r.locals.values()]
            self._edges = {e.edges: self._job.cache[e.edges] for e in every if e.edges}
        if new_edges or was_slow != bool(self._slow_readers):
            _wake(self._trainers)

    def _advance(self, replicas: list[Replica]) -> None:
        leased = set(self._leased)
        in_line = self.turns.next_in_line(self.policy)
        for replica in chain(replicas, in_line):
            was_whole = replica.whole
            replica.advance(self._job.clock())
            target = replica.target.commit if replica.target and replica.whole else None
            for session, local in replica.locals.items():
                self.relay.note_reader(session, local, target)
            _wake(replica.locals)
            self._account(replica, was_whole)
            self.turns.note(replica)
        if leased != set(self._leased):
            _wake(self._trainers)
        _wake(self.stores.contents)

    def _account(self, replica: Replica, was_whole: bool) -> None:
        if old := self._leases.pop(replica, None):
            self._leased -= Counter([old])
        if lease := replica.lease:
            self._leases[replica] = lease
            self._leased[lease] += 1
        _include(self._reading, replica, replica.to_read is not None)
        _include(self._alarms, replica, replica.alarm < math.inf and bool(replica.locals))
        if replica.whole:
            self.departed.pop(replica.name, None)
        elif was_whole:
            latest = self.ledger.latest
            self.departed[replica.name] = latest.commit.revision if latest else 0
            if len(self.departed) > MAX_DEPARTURES:
                del self.departed[next(iter(self.departed))]
        if not replica.locals:
            self.replicas.pop(replica.name, None)

    def _trainers_hold(self, entry: Entry) -> bool:
        run = self.runs.by_id.get(entry.commit.run_id)
        return run is not None and run.holds(entry.commit.version)

    def _running_pods_hold(self, entry: Entry) -> bool:
        held = self._trainers_hold(entry) or self.relay.holds(entry.key)
        return held and entry.manifest is not None

    def _held_by_trainers(self) -> list[Entry]:
        return [entry for entry in self.ledger.entries.values() if self._trainers_hold(entry)]


def _include(members: dict[T, None], member: T, included: bool) -> None:
    if included:
        members[member] = None
    else:
        members.pop(member, None)


def _wake(sessions: Iterable[Session]) -> None:
    for session in sessions:
        session.wake()
