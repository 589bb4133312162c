"""One named stream of versions: its runs, its commits, and the replicas that take them.

What happens in one weight set costs nothing in the others. So whatever changes a view wakes just
the parts of it that are concerned, and whatever observers could notice marks the set as touched.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, filterfalse, takewhile
from typing import NamedTuple, Protocol, TypeVar

from kuberefit.net.documents import DocumentCache
from kuberefit.net.protocol import (
    DEFAULT_SET,
    DRAFT_SET,
    LEASE_SECONDS,
    Key,
    is_held,
    key,
    pin_of,
    target_of,
)
from kuberefit.rendezvous.directory.alarms import Alarms
from kuberefit.rendezvous.directory.commits import Committer
from kuberefit.rendezvous.directory.demand import Demand
from kuberefit.rendezvous.directory.history import History
from kuberefit.rendezvous.directory.ledger import Ledger
from kuberefit.rendezvous.directory.order import Entry, Source
from kuberefit.rendezvous.directory.relay import Relay, Stores
from kuberefit.rendezvous.directory.replica import Replica
from kuberefit.rendezvous.directory.runs import Runs
from kuberefit.rendezvous.directory.session import Session, held_in
from kuberefit.rendezvous.directory.succession import Succession
from kuberefit.rendezvous.directory.turns import Engines, Turns
from kuberefit.rendezvous.location import Location, common
from kuberefit.rendezvous.parts import Kind, Part
from kuberefit.v1.fleet_pb2 import Commit, Failure, Policy, Removal
from kuberefit.v1.rendezvous_pb2 import AgentState, LocalReplicaState

T = TypeVar("T")

MAX_DEPARTURES = 4096
# Under this many bytes a second, sending a tile costs far more than making and applying a patch.
SLOW_LINK = 1e9


class RestOfDirectory(Protocol):
    """The rest of the directory, as a weight set sees it."""

    clock: Callable[[], float]
    cache: DocumentCache
    policy: Policy
    has_policy: bool
    sessions: dict[str, Session]
    sets: dict[str, "WeightSet"]
    engines: Engines
    alarms: Alarms
    companions: list[str]
    touched: set[str]
    commits_made: int
    awaiting_base: dict[str, dict[Replica, Callable[[], None]]]

    @property
    def settling(self) -> bool: ...

    def believed(self, session: Session, ledger: Ledger, commits: list[Commit]) -> list[Commit]: ...

    def note_companion(self, name: str, is_companion: bool) -> None: ...


class Change(NamedTuple):
    """One part of an agent's state, as it was and as it is. None means that there is none."""

    part: Part
    before: AgentState | None
    after: AgentState | None


class WeightSet:
    """Acts on the parts of agents' states that concern one weight set."""

    def __init__(self, name: str, job: RestOfDirectory) -> None:
        self.name, self.job = name, job
        self.runs = Runs()
        self.ledger = Ledger(name, job.cache)
        self.relay = Relay(self.origin)
        self.stores = Stores(name)
        self.history = History()
        self.replicas: dict[str, Replica] = {}
        self.succession = Succession(name, self.runs, self.ledger)
        self.committer = Committer(self.ledger, self.succession, self.replicas)
        self.turns = Turns(self.replicas, job.engines, lambda: self._advance([]))
        # Dictionaries keep their order, so a run of the directory can be repeated.
        # Each agent that has a part in this set, with those parts.
        self.sessions: dict[Session, dict[Part, None]] = {}
        # The commits that each agent's replicas have staged or installed.
        self.held_by: dict[Session, Counter[Key | None]] = {}
        # Replicas that were whole and no longer are, with the newest revision at the time.
        self.departed: dict[str, int] = {}
        # Those of them that went with no farewell, until their leases have run out. Each has the
        # version that it served, which it may well be serving still.
        self.absent: dict[str, Entry | None] = {}
        self.demand = Demand()
        # As the replicas were last told. It also changes when the last one that holds it goes.
        self._had_a_version = False
        # The versions for which somebody waits, each with its run's id if that is known.
        self._waited_for: dict[Key, float] = {}
        self.slow_readers: dict[tuple[Session, str], None] = {}
        # The readers' Edges by id, held so that trainers can fetch them.
        self.edges: dict[str, object] = {}
        # The commits that agents are told of, beside the newest and the target.
        self.announced: set[Entry] = set()
        self._retained: set[Entry] = set()
        self._awaited: list[Entry] = []
        self._newest: tuple[Entry, int] | None = None
        # In the default set, the plugins' replicas that are whole, and whether they have weights.
        self._hosts: dict[str, bool] = {}

    # What replicas ask

    @property
    def policy(self) -> Policy:
        return self.job.policy

    @property
    def settling(self) -> bool:
        return self.job.settling

    @property
    def held(self) -> bool:
        return is_held(self.policy, self.name)

    @property
    def target(self) -> Entry | None:
        """The target that the policy names."""
        return self.ledger.at(target_of(self.policy, self.name))

    @property
    def untriggered_target(self) -> Entry | None:
        """The target of the agents that watch no RefitJob."""
        if self.held:
            return self.target
        ledger = self.ledger
        committed = ledger.latest_committed if self.settling else None
        # That run's trainer may be back in a moment, and then a store's other run goes before it.
        in_doubt = committed is not None and committed.commit.run_id != ledger.latest_run
        return None if in_doubt else ledger.latest

    def run_id(self, name: str = "") -> str:
        return self.succession.run_id(name)

    def refusal(self, at: Key) -> Failure | None:
        """Return why that version will not be committed, if it will not."""
        run = self.runs.by_id.get(at[0])
        own = (r.failure for r in (run.refusals.values() if run else ()) if r.version == at[1])
        return self.ledger.refusals.get(at) or next(own, None)

    def may_return(self, entry: Entry) -> bool:
        """Tell whether it is the newest version, and a trainer rank with it is only silent."""
        return entry is self.ledger.latest and bool(self.runs.silent.get(entry.commit.run_id))

    def readable(self, entry: Entry) -> bool:
        """Tell whether somebody has it in memory."""
        return self._running_pods_hold(entry) or self.stores.has_loaded(entry.key)

    def available(self, entry: Entry) -> bool:
        """Tell whether it is readable, or a store can make it so."""
        return self.readable(entry) or self.stores.has_stored(entry.key)

    def has_every_tile(self, entry: Entry) -> bool:
        """Tell whether its trainers or a store have it. A replica may have only some tiles."""
        return self._trainers_hold(entry) or self.stores.has_stored(entry.key)

    def take_turn(self, replica: Replica) -> bool:
        return self.job.has_policy and self.turns.take(replica, self.policy)

    # What views and observers ask

    @property
    def in_use(self) -> bool:
        return bool(self.ledger.entries or self.runs.members or self.replicas)

    @property
    def has_a_version(self) -> bool:
        """Whether somebody holds one, or may be back with one in a moment."""
        return self.settling or any(map(self.available, reversed(self.ledger.entries.values())))

    @property
    def is_listed(self) -> bool:
        """Whether observers are told of it. A removed set's Publishers may stay open for long."""
        return self.has_new_parts or bool(self.replicas)

    @property
    def has_new_parts(self) -> bool:
        """Whether it has a commit, a trainer or a replica that no removal covers."""
        runs = (member.run for member in self.runs.members.values())
        trained = not all(map(self.succession.is_removed, runs))
        served = not all(replica.removed for replica in self.replicas.values())
        return bool(self.ledger.entries) or trained or served

    @property
    def is_companion(self) -> bool:
        """Whether engines' plugins take it beside the default set."""
        latest = self.ledger.latest
        wanted = latest is not None and (latest.commit.adapter or self.name == DRAFT_SET)
        return wanted and self.name != DEFAULT_SET

    def host_of(self, name: str) -> Replica | None:
        """Return that engine's replica of the default set, if this is a companion set."""
        default = self.job.sets[DEFAULT_SET]
        return default.replicas[name] if name in default._hosts and self.is_companion else None

    def hosts(self) -> list[Replica]:
        return list(filter(None, map(self.host_of, self.job.sets[DEFAULT_SET]._hosts)))

    def yet_to_store(self, session: Session) -> list[Entry]:
        """Return the readable commits that are later than all that a store has, oldest first."""
        if session.general.store.refusal.reason or session.general.store.follows:
            return []
        stored, newest_first = self.stores.contents[session].stored, self.ledger.entries.values()
        lacking = takewhile(lambda entry: entry.key not in stored, reversed(newest_first))
        return list(filter(self.readable, lacking))[::-1]

    def yet_to_drop(self, session: Session) -> int:
        """Return the revision up to which a store has some of a removed set, or 0."""
        store = session.store_state(self.name)
        removed = self.ledger.removal.revision
        if not removed or session.general.store.follows:
            return 0
        commits = (*store.stored, *store.loaded, *(each.commit for each in store.failures))
        old = [commit.revision for commit in commits if self.ledger.was_removed(commit)]
        has_only_old = 0 < store.last_revisions.get(self.name, 0) <= removed
        return max([removed, *old]) if old or has_only_old else 0

    def awaited(self) -> list[Entry]:
        """Return the commits that somebody waits for, and that only a store can take to engines."""
        if not self._waited_for or any(replica.whole for replica in self.replicas.values()):
            return []
        due = (entry for store in self.stores.contents for entry in self.yet_to_store(store))
        return [e for e in due if not self._waited_for.keys().isdisjoint([e.key, ("", e.key[1])])]

    def is_only_lent(self, entry: Entry) -> bool:
        """Tell whether only the trainer's live tensors have it, and no replica will keep a copy."""
        run = self.runs.by_id.get(entry.commit.run_id)
        lent = run is not None and run.asked.lends and self._trainers_hold(entry)
        return lent and all(replica.direct for replica in self.replicas.values() if replica.whole)

    def origin(self, at: Key) -> Location | None:
        """Return the narrowest domain with all trainers of a version, or None if they lack it."""
        run = self.runs.by_id.get(at[0])
        if run is None or not run.holds(at[1]):
            return None
        return common(member.session.location for member in run.members.values())

    # Events

    def note_wait(self, at: Key, seconds: float) -> None:
        """Note that somebody will be waiting for that version for so long."""

        def forget() -> None:
            del self._waited_for[at]
            self._review_awaited()

        if self.stores.contents:
            new = at not in self._waited_for
            self._waited_for[at] = max(self._waited_for.get(at, 0), self.job.clock() + seconds)
            self.job.alarms.set((self, at), self._waited_for[at], forget)
            if new:
                self._review_awaited()

    def remember(self, commits: Iterable[Commit], source: Source) -> None:
        """Take in what a rendezvous has told an agent."""
        if self._adopt(commits, source):
            self.refresh()

    def remove(self, removal: Removal, made_here: bool) -> None:
        """Let go of all that a removal covers. One that was `made_here` covers the whole set."""
        self.ledger.remove(removal, spare_own=not made_here)
        if made_here:
            self.succession.dismiss_all()
            self.history, self.departed = History(), {}
            for replica in self.replicas.values():
                replica.note_removal()
        self.refresh()

    def apply(self, session: Session, changes: list[Change]) -> None:
        """Act on the changes in a session's state."""
        kinds = {change.part.kind for change in changes}
        replicas = [change for change in changes if change.part.kind is Kind.REPLICA]
        self._note_parts(session, changes)
        commits = [c for change in replicas for c in _commits_in(change.after)]
        changed = self._adopt(self.job.believed(session, self.ledger, commits), Source.FOUND)
        touched: list[Replica] = []
        if Kind.SET in kinds or Kind.GENERAL in kinds:
            changed |= self._apply_store(session)
            is_store = session in self.stores.contents or Kind.SET in kinds
            touched += self.demand.reading if is_store else ()
        if Kind.PUBLISHER in kinds:
            changed |= self._apply_publishers(session, changes)
        for change in replicas:
            changed |= self._apply_replica(session, change)
        parts = [change.part for change in replicas]
        if Kind.TRIGGER in kinds:
            parts += (part for part in self.sessions.get(session, ()) if part.kind is Kind.REPLICA)
        touched += filter(None, (self.replicas.get(part.name) for part in parts))
        if changed:
            self.refresh()
        else:
            self._advance(dict.fromkeys(touched))
        self._review_trial()

    def follow_policy(self) -> None:
        self.ledger.floor = max(self.ledger.floor, target_of(self.policy, self.name))
        self._follow_pin()
        self.refresh()

    def refresh(self) -> None:
        """Look at every run and replica, and wake all, after a change that concerns them all."""
        self._commit()
        ledger, job = self.ledger, self.job
        self._retained = self._held_by_trainers()
        self.relay.note_trainers()
        # That a version has gone is not worth a message to every agent. It goes with the next one.
        if not self.announced >= self._retained:
            self.announced = self._retained
        wanted = {self.target} | {e for r in self.replicas.values() for e in (r.target, r.serving)}
        ledger.prune(lambda e: e in wanted or self.runs.mention(e.key) or self.available(e))
        ledger.prune_refusals(self.runs.mention)
        newest = (ledger.latest, ledger.latest.revision) if ledger.latest else None
        job.commits_made += newest != self._newest
        self._newest = newest
        job.note_companion(self.name, self.is_companion)
        self._advance(list(self.replicas.values()))
        self._wake_trainers()
        self._wake_sets(job.sessions.values() if self.name == DEFAULT_SET else self.sessions)

    def wake_replica(self, replica: Replica) -> None:
        for session in replica.locals:
            session.wake(Part(Kind.REPLICA, self.name, replica.name))

    # Bookkeeping

    def _note_parts(self, session: Session, changes: list[Change]) -> None:
        was_concerned, parts = session in self.sessions, self.sessions.setdefault(session, {})
        for part, _, after in changes:
            if part.kind not in (Kind.GENERAL, Kind.TRIGGER):
                _include(parts, part, after is not None)
        if not parts:
            del self.sessions[session]
        if was_concerned != bool(parts):
            self._wake_sets([session])

    def _adopt(self, commits: Iterable[Commit], source: Source) -> bool:
        changed = self.ledger.adopt(filterfalse(self.ledger.was_removed, commits), source)
        self._follow_pin()
        return changed

    def _follow_pin(self) -> None:
        """Take a pin to mean a revision as it is numbered now."""
        if pin := pin_of(self.policy, self.name):
            self.ledger.renumbered.pop(pin, None)

    def _apply_store(self, session: Session) -> bool:
        store = session.store_state(self.name)
        # What a follower lists is its writer's word, and was published after any removal here.
        changed = session.general.store.follows and self.ledger.adopt(store.stored, Source.FOUND)
        changed |= self._adopt(store.stored, Source.FOUND)
        self.ledger.floor = max(self.ledger.floor, store.last_revisions.get(self.name, 0))
        if session.general.store.follows and store.stored and not self.runs.members:
            # Its writer's order holds, also where that has begun anew with lower revisions.
            newest = store.stored[-1].run_id
            changed |= newest != self.ledger.latest_run and self.ledger.put_last(
                newest, Source.MADE
            )
        remote = {replica.name for replica in self.stores.remote}
        gained = filter(None, map(self.ledger.entries.get, self.stores.note(session, store)))
        for name in sorted(remote.difference(each.name for each in self.stores.remote)):
            self._note_departure(name)
        for replica in self.stores.remote:
            self.departed.pop(replica.name, None)
            entry = self.ledger.find(replica.serving)
            if entry and not self.history.knows(replica.name, entry):
                self.history.note_install(replica.name, entry, replica.last_refit, self.job.clock())
        if any(each.id not in self.edges for each in store.edges):
            self._collect_edges()
        return changed or not all(map(self._running_pods_hold, gained))

    def _apply_publishers(self, session: Session, changes: list[Change]) -> bool:
        was = self._trainers_summary()
        publishers = [change for change in changes if change.part.kind is Kind.PUBLISHER]
        for part, _, after in sorted(publishers, key=lambda change: change.after is not None):
            if after is None:
                self.succession.note_leaving(session, part.name)
                self.runs.drop(session, part.name)
            else:
                self.runs.update(session, after.publishers[0])
        changed = self._commit() or was != self._trainers_summary()
        return changed or self._retained != self._held_by_trainers()

    def _trainers_summary(self) -> object:
        """Pick out what concerns everybody when it changes, beside the commits."""
        runs = self.runs.by_id.values()
        refused = [(run.lost, {each.version for each in run.refusals.values()}) for run in runs]
        return self.run_id(), refused, [bool(ranks) for ranks in self.runs.silent.values()]

    def _commit(self) -> bool:
        """Admit runs and commit their versions. Return whether that concerns everybody."""
        succession, now, changed = self.succession, self.job.clock(), False
        while True:
            changed |= succession.review(now, self.settling)
            runs = list(self.runs.by_id.values()) if self.job.has_policy else []
            if not self.committer.advance(runs, self.settling):
                break
            changed = True
        self._follow_pin()
        self.job.alarms.set(self, succession.alarm, self._review_runs)
        return changed

    def _review_runs(self) -> None:
        was = self._trainers_summary()
        self.job.touched.add(self.name)
        if self._commit() or was != self._trainers_summary():
            self.refresh()

    def _review_trial(self) -> None:
        if trial := self.committer.trial:
            trial.give_up(self.job.clock())
            deadline = min(trial.deadlines.values(), default=math.inf)
            self.job.alarms.set(self.committer, deadline, self._review_trial)
            if trial.over:
                self._review_runs()

    def _apply_replica(self, session: Session, change: Change) -> bool:
        """Record an agent's share of a replica. Return whether that makes a version readable."""
        group = change.part.name
        self._count_held(session, change)
        if change.after is None:
            self.relay.drop(session, group)
            self.slow_readers.pop((session, group), None)
            replica = self.replicas[group]
            if session.ended and replica.whole:
                self._await_return(replica, session.heard + LEASE_SECONDS)
            del replica.locals[session]
            return False
        local = change.after.replicas[0]
        if group not in self.replicas:
            self.replicas[group] = Replica(group, self)
        self.replicas[group].locals[session] = local
        entry = self.ledger.find(local.commit)
        missing = entry is not None and not self.readable(entry)
        self.relay.note_holder(session, local)
        self._note_for_trainers(session, local)
        return missing and entry is not None and self.readable(entry)

    def _count_held(self, session: Session, change: Change) -> None:
        held = self.held_by.setdefault(session, Counter())
        before = set(held)
        held.update(map(key, _commits_in(change.after)))
        held -= Counter(map(key, _commits_in(change.before)))
        if before != set(held):
            self._wake_sets([session])
        if not held:
            del self.held_by[session]

    def _await_return(self, replica: Replica, deadline: float) -> None:
        def give_up(name: str = replica.name) -> None:
            self.absent.pop(name, None)
            self.job.touched.add(self.name)

        if deadline > self.job.clock():
            self.absent[replica.name] = replica.serving
            self.job.alarms.set((self, replica.name), deadline, give_up)

    def _note_for_trainers(self, session: Session, local: LocalReplicaState) -> None:
        was_slow, reader = bool(self.slow_readers), (session, local.group)
        _include(self.slow_readers, reader, 0 < local.rate < SLOW_LINK)
        if local.edges and local.edges not in self.edges:
            self._collect_edges()
        elif was_slow != bool(self.slow_readers):
            self._wake_trainers()

    def _collect_edges(self) -> None:
        every = [each.edges for r in self.replicas.values() for each in r.locals.values()]
        every += [name for contents in self.stores.contents.values() for name in contents.edges]
        self.edges = {name: self.job.cache[name] for name in every if name}
        self._wake_trainers()
        self._wake_sets(self.stores.contents)

    def _advance(self, replicas: Iterable[Replica]) -> None:
        leased = set(self.demand.leased)
        for replica in chain(replicas, self.turns.next_in_line(self.policy)):
            was_whole = replica.whole
            replica.advance(self.job.clock())
            target = replica.target.commit if replica.target and replica.whole else None
            for session, local in replica.locals.items():
                self.relay.note_reader(session, local, target)
            self.wake_replica(replica)
            self._account(replica, was_whole)
            self.turns.note(replica)
        if leased != set(self.demand.leased):
            self._wake_trainers()
        if self._had_a_version != self.has_a_version:
            self._had_a_version = not self._had_a_version
            for replica in self.replicas.values():
                self.wake_replica(replica)
        self._review_awaited()
        self._wake_sets(self.stores.contents)
        self.job.touched.add(self.name)

    def _account(self, replica: Replica, was_whole: bool) -> None:
        self.demand.note(replica)
        alarm = replica.alarm if replica.locals else math.inf
        advance = partial(self._advance, [replica])
        self.job.alarms.set(replica, alarm, advance)
        self._note_awaiting_base(replica, advance)
        if trial := self.committer.trial:
            trial.note(replica, self.job.clock())
        if self.name == DEFAULT_SET:
            self._note_host(replica)
        if replica.whole:
            self.departed.pop(replica.name, None)
            self.absent.pop(replica.name, None)
            self._record(replica)
        elif was_whole:
            self._note_departure(replica.name)
        if not replica.locals:
            self.replicas.pop(replica.name, None)

    def _record(self, replica: Replica) -> None:
        name, serving, now = replica.name, replica.serving, self.job.clock()
        if replica.target and replica.target is not serving and replica.staged:
            self.history.note_staged(name, replica.target, now)
        if serving and not (replica.busy or self.history.knows(name, serving)):
            refit = replica.last_refit()
            if refit and key(refit.commit) == serving.key:
                self.history.note_install(name, serving, refit, now)

    def _note_departure(self, name: str) -> None:
        self.history.forget(name)
        latest = self.ledger.latest
        self.departed[name] = latest.revision if latest else 0
        if len(self.departed) > MAX_DEPARTURES:
            del self.departed[next(iter(self.departed))]

    def _review_awaited(self) -> None:
        if (awaited := self.awaited()) != self._awaited:
            self._awaited = awaited
            self._wake_trainers()
            self._wake_sets(self.stores.contents)

    def _note_awaiting_base(self, replica: Replica, advance: Callable[[], None]) -> None:
        awaiting = self.job.awaiting_base
        if replica.awaits_base and replica.locals:
            awaiting.setdefault(replica.name, {})[replica] = advance
        elif awaiting.get(replica.name, {}).pop(replica, None) and not awaiting[replica.name]:
            del awaiting[replica.name]

    def _note_host(self, replica: Replica) -> None:
        for companion, advance in self.job.awaiting_base.get(replica.name, {}).items():
            self.job.alarms.set(companion, self.job.clock(), advance)
        before = self._hosts.pop(replica.name, None)
        if replica.whole and replica.plugin:
            self._hosts[replica.name] = replica.has_weights
        if before != self._hosts.get(replica.name):
            self.job.touched.update(self.job.companions)

    def _wake_trainers(self) -> None:
        for member in self.runs.members.values():
            member.wake()

    def _wake_sets(self, sessions: Iterable[Session]) -> None:
        for session in sessions:
            session.wake(Part(Kind.SET, self.name))

    def _trainers_hold(self, entry: Entry) -> bool:
        run = self.runs.by_id.get(entry.commit.run_id)
        return run is not None and run.holds(entry.commit.version)

    def _running_pods_hold(self, entry: Entry) -> bool:
        held = self._trainers_hold(entry) or self.relay.holds(entry.key)
        return held and entry.manifest is not None

    def _held_by_trainers(self) -> set[Entry]:
        held = ((run.id, version) for run in self.runs.by_id.values() for version in run.versions())
        return set(filter(None, map(self.ledger.entries.get, held)))


def _commits_in(state: AgentState | None) -> list[Commit]:
    return held_in(state.replicas[0]) if state else []


def _include(members: dict[T, None], member: T, included: bool) -> None:
    if included:
        members[member] = None
    else:
        members.pop(member, None)
