"""The sessions and the policy of one job. All that concerns versions is left to its weight sets.

Whatever enters a ledger can become the whole fleet's target. So a commit that an agent names is
adopted only if the agent may publish, or an earlier rendezvous has signed it. Every commit that is
taken from a session's state has to pass `believed`.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from kuberefit.errors import RefitError, Unauthorized
from kuberefit.net.credentials import Access
from kuberefit.net.documents import DocumentCache
from kuberefit.net.protocol import (
    DEFAULT_SET,
    LEASE_SECONDS,
    MAX_RANKS_PER_AGENT,
    MAX_RETAIN,
    MAX_WEIGHT_SETS,
    copy,
    require,
    require_names,
    some,
    to_failure,
)
from kuberefit.rendezvous import location
from kuberefit.rendezvous.directory import turns, views
from kuberefit.rendezvous.directory.alarms import Alarms
from kuberefit.rendezvous.directory.ledger import Ledger
from kuberefit.rendezvous.directory.order import Source
from kuberefit.rendezvous.directory.removals import Removals
from kuberefit.rendezvous.directory.replica import Replica
from kuberefit.rendezvous.directory.session import Session, check_commit
from kuberefit.rendezvous.directory.weight_set import Change, WeightSet
from kuberefit.rendezvous.parts import GENERAL, Kind, Part, merge_view, split_state
from kuberefit.v1 import rendezvous_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit, Failure, Policy, Removal

log = logging.getLogger(__name__)

# Agents try to reconnect at least once a second, so by then the living are back.
SETTLE_SECONDS = 2.5
# A reader's word makes new revisions skip up to this number, which leaves them room to grow.
MAX_CLAIMED_REVISION = 1 << 40
# What a view can have: the trainers' snapshots of each set, and two commits for each engine rank.
MAX_HELLO_COMMITS = 4 * MAX_RETAIN * MAX_WEIGHT_SETS + 2 * MAX_RANKS_PER_AGENT


class Directory:
    """Holds the rendezvous's whole logic. One thread calls it, and gives it its clock."""

    def __init__(
        self, clock: Callable[[], float], calendar: Callable[[], float], *, managed: bool = False
    ) -> None:
        """The `calendar` only tells this rendezvous from the job's others. It orders nothing."""
        self.clock, self.life = clock, calendar()
        self.cache = DocumentCache()
        # Agents are told the policy, so it is kept apart from what it says of single pods.
        self.policy = Policy()
        self._locations: dict[str, location.Location] = {}
        self._terminating: set[str] = set()
        # A rendezvous that an operator manages commits nothing until it has been given a policy.
        self.has_policy = not managed
        # What an earlier rendezvous had, as its agents remember it.
        self.earlier_policy = Policy()
        self.removals = Removals()
        self.sessions: dict[str, Session] = {}
        self._stores: dict[Session, None] = {}
        # Why a spec's file is not followed as it stands.
        self.spec_problem = ""
        self.engines, self.alarms = turns.Engines(), Alarms()
        # The sets that engines' plugins take beside the default one, in order.
        self.companions: list[str] = []
        # By an engine's name, its replicas of those that wait for its model, each with its step.
        self.awaiting_base: dict[str, dict[Replica, Callable[[], None]]] = {}
        # The sets in which observers may see a change. Whoever tells them empties it.
        self.touched: set[str] = set()
        # Grows whenever a set has a new newest commit.
        self.commits_made = 0
        self.sets = {DEFAULT_SET: WeightSet(DEFAULT_SET, self)}
        # The greatest revision of the sets that were forgotten, whose names may be used again.
        self._forgotten_revision = 0
        self._settled_at = -math.inf
        self._was_settling = self.settling
        # No session expires before this.
        self._next_expiry = -math.inf

    @property
    def settling(self) -> bool:
        """Whether agents may be missing that will be back in a moment."""
        return not self.has_policy or self.clock() < self._settled_at

    @property
    def alarm(self) -> float:
        """When tick() is next needed, apart from the expiry of sessions."""
        settled = self._settled_at if self._was_settling and self.has_policy else math.inf
        return min(settled, self.alarms.earliest)

    def look_up(self, name: str) -> WeightSet:
        """Return a weight set to ask about. If the job has none of that name, it is empty."""
        return self.sets.get(name) or self._new_set(name)

    def believed(self, session: Session, ledger: Ledger, commits: list[Commit]) -> list[Commit]:
        """Return those of the commits in an agent's state that a set's ledger may adopt."""
        if session.access >= Access.PUBLISH:
            return commits
        # So that no new version gets a revision that an engine already uses for other weights.
        claimed = (c.revision for c in commits if not ledger.find(c))
        ledger.floor = max([ledger.floor, *(n for n in claimed if n <= MAX_CLAIMED_REVISION)])
        # The ledger's own are adopted again, because the agent may have brought their manifests.
        return [entry.commit for entry in map(ledger.find, commits) if entry]

    def note_companion(self, name: str, is_companion: bool) -> None:
        if is_companion != (name in self.companions):
            self.companions = sorted({*self.companions} ^ {name})
            default = self.sets[DEFAULT_SET]
            for replica in default.replicas.values():
                default.wake_replica(replica)

    # Events

    def join(
        self, hello: pb.Hello, notify: Callable[[], None], access: Access, signed: bool = False
    ) -> Session:
        """Open a session. With `signed`, the hello's commits and policy are a rendezvous's own."""
        require(hello.agent and len(hello.commits) <= MAX_HELLO_COMMITS, "its hello is not valid")
        require(hello.contact.agent in ("", hello.agent), "its contact is another agent's")
        require_names(hello.agent, hello.pod, hello.contact.host)
        for commit in hello.commits:
            check_commit(commit)
        stated = location.decode(hello.location)
        if earlier := self.sessions.get(hello.agent):
            if earlier.access > access:
                raise Unauthorized("An agent with a stronger token has joined under this id.")
            self.leave(earlier)
        restarted = bool(hello.commits) and hello.told_by != self.life
        if restarted and self._settled_at == -math.inf:
            self._settled_at, self._was_settling = self.clock() + SETTLE_SECONDS, True
        if hello.HasField("policy") and (signed or access >= Access.STEER):
            self._restore_policy(hello.policy, restarted)
        if signed or access >= Access.PUBLISH:
            if hello.told_by != self.life:
                self._restore_removals(hello.policy.removed)
            self._restore_commits(hello.commits, Source.TOLD if restarted else Source.FOUND)
        session = Session(hello.agent, hello.pod, copy(hello.contact), self.clock(), notify, access)
        session.stated_location = stated
        session.location = self._locations.get(hello.pod, stated)
        session.terminating = hello.pod in self._terminating
        self.sessions[hello.agent] = session
        return session

    def inherit(self, earlier: "Directory") -> None:
        """Take over the commits and the policy after a rotation, which voids every signature."""
        if earlier.has_policy:
            self._restore_policy(earlier.policy, restarted=True)
        self._restore_removals(earlier.removals.by_name)
        entries = (e for each in earlier.sets.values() for e in each.ledger.entries.values())
        self._restore_commits((entry.commit for entry in entries), Source.TOLD)

    def hear(self, session: Session, request: pb.JoinRequest) -> None:
        session.heard = self.clock()
        if not request.HasField("state") or session.ended:
            return
        parts = split_state(request.state)
        if not request.partial:
            parts = dict.fromkeys(session.parts) | parts
        # The cache holds documents weakly, so these live on only if the state names them.
        admitted = self.cache.admit(request.documents)
        documents = {part: self.cache.named_by(state) for part, state in parts.items() if state}
        del admitted
        changes = {
            part: state
            for part, state in parts.items()
            if (state, documents.get(part))
            != (session.parts.get(part), session.documents.get(part))
        }
        session.check(changes)
        session.documents |= documents
        self._apply(session, changes)

    def leave(self, session: Session) -> None:
        if not session.ended:
            session.ended = True
            del self.sessions[session.agent]
            self._apply(session, dict.fromkeys(session.parts))
            session.notify()

    def set_policy(self, policy: Policy) -> None:
        turns.limit(policy, 1)
        require(0 <= policy.timeout_seconds < math.inf, "the timeout is not valid")
        moved = self._locate({pod: location.decode(at) for pod, at in policy.locations.items()})
        self._terminating, policy = set(policy.terminating), copy(policy)
        for session in self.sessions.values():
            session.terminating = session.pod in self._terminating
        policy.ClearField("locations")
        policy.ClearField("terminating")
        policy.ClearField("removed")
        names = _concerned(self.policy, policy) if self.has_policy and not moved else None
        changed = policy != self.policy or not self.has_policy
        self.policy, self.has_policy = policy, True
        for session in self.sessions.values() if changed else ():
            session.wake(GENERAL)
        for name in list(self.sets) if names is None else sorted(names & self.sets.keys()):
            self.sets[name].follow_policy()
        self.engines.offer_turns()

    def remove(self, name: str) -> Removal:
        """Take a weight set out of the job. Removing it a second time does nothing more."""
        weights = self.look_up(name)
        require(name != DEFAULT_SET, "the default weight set cannot be removed")
        if any(s.general.store.follows and c.stored for s, c in weights.stores.contents.items()):
            raise RefitError(
                f"The job takes {name} from a store that it follows. Remove it from the job that "
                "writes there."
            )
        earlier = self.removals.by_name.get(name)
        if earlier and not weights.has_new_parts:
            return earlier
        if not (weights.in_use or weights.sessions or name in self.policy.target_revisions):
            known = some(sorted(filter(None, self.sets))) or "only the default one"
            raise RefitError(f"The job has no weight set {name}. It has {known}.")
        ledger = weights.ledger
        # It is above every earlier removal's, which gives them their order.
        revision = max(
            self._forgotten_revision + 1,
            ledger.floor,
            ledger.latest.revision if ledger.latest else 0,
            self.policy.target_revisions.get(name, 0),
        )
        committed = (entry.commit.run_id for entry in ledger.entries.values())
        run_ids = [*ledger.removal.run_ids, *committed, *weights.runs.by_id]
        return self._take_removal(name, Removal(revision=revision, run_ids=run_ids), made_here=True)

    def restore_removal(self, name: str, removal: Removal) -> None:
        """Take up a removal that an earlier rendezvous has made."""
        require(name != DEFAULT_SET, "the default weight set cannot be removed")
        require_names(name, *removal.run_ids)
        check_commit(Commit(revision=removal.revision))
        if self.removals.is_news(name, removal):
            self._take_removal(name, removal, made_here=False)

    def excuse(self, seconds: float) -> None:
        """Extend the leases by a time in which the rendezvous stood still, and heard nobody."""
        for session in self.sessions.values():
            session.heard = min(session.heard + seconds, self.clock())

    def tick(self) -> None:
        now = self.clock()
        if now >= self._next_expiry:
            self._expire_sessions(now)
        if self._was_settling != self.settling:
            self._was_settling = self.settling
            for each in self.sets.values():
                each.refresh()
        self.alarms.ring(now)
        self.engines.offer_turns()

    # Views

    def view(self, session: Session) -> pb.View:
        """Return an agent's whole view."""
        parts = {part: self.view_of(session, part) for part in self.parts_for(session)}
        return merge_view(parts, self.life, self.settling)

    def find_holders(self, commit: Commit, agent: str = "") -> list[pb.Holding]:
        """List whom that agent can ask for a version, the nearest replicas first."""
        asker = self.sessions.get(agent)
        return views.holders(
            self.look_up(commit.weight_set), commit, asker.location if asker else ()
        )

    def parts_for(self, session: Session) -> list[Part]:
        """List the parts of an agent's view."""
        own = [part for part in session.parts if part.kind in (Kind.PUBLISHER, Kind.REPLICA)]
        named = {DEFAULT_SET, *(_set_of(part, session.parts[part]) for part in own)}
        names = self.sets.keys() if session in self._stores else named & self.sets.keys()
        return [GENERAL, *(Part(Kind.SET, name) for name in sorted(names)), *own]

    def view_of(self, session: Session, part: Part) -> pb.View | None:
        """Return one part of an agent's view, or None if it has no such part."""
        if part == GENERAL:
            return self.removals.view_with(self.policy) if self.has_policy else None
        if part.kind is Kind.SET:
            weights = self.sets.get(part.weight_set)
            concerns_all = part.weight_set == DEFAULT_SET or session in self._stores
            concerned = weights and (concerns_all or session in weights.sessions)
            return views.of_set(weights, session) if weights and concerned else None
        if (state := session.parts.get(part)) is None:
            return None
        if refusal := session.refused.get(part):
            return _dismissal(state, refusal)
        weights = self.sets[_set_of(part, state)]
        if part.kind is Kind.PUBLISHER:
            return pb.View(publishers={part.name: views.of_publisher(weights, state.publishers[0])})
        return pb.View(replicas=[views.of_replica(weights, session, state.replicas[0])])

    # Bookkeeping

    def _locate(self, locations: dict[str, location.Location]) -> bool:
        """Take the operator's word on where pods are. Return whether that moves an agent."""
        moved, self._locations = False, locations
        for session in self.sessions.values():
            before = session.location
            session.location = locations.get(session.pod, session.stated_location)
            moved |= session.location != before
        return moved

    def _expire_sessions(self, now: float) -> None:
        for session in [s for s in self.sessions.values() if now - s.heard >= LEASE_SECONDS]:
            log.warning("%s has fallen silent", session.label(f"Agent {session.agent}"))
            session.silent = True
            self.leave(session)
        oldest = min((session.heard for session in self.sessions.values()), default=now)
        self._next_expiry = oldest + LEASE_SECONDS

    def _restore_policy(self, policy: Policy, restarted: bool) -> None:
        if restarted and policy.hold_target:
            self.earlier_policy = copy(policy)
        if not self.has_policy:
            self.set_policy(policy)

    def _restore_removals(self, removals: Mapping[str, Removal]) -> None:
        for name in sorted(removals):
            self.restore_removal(name, removals[name])

    def _take_removal(self, name: str, removal: Removal, made_here: bool) -> Removal:
        removal = self.removals.add(name, removal)
        self._forgotten_revision = max(self._forgotten_revision, removal.revision)
        self.touched.add(name)
        for session in self.sessions.values():
            session.wake(GENERAL)
        if weights := self.sets.get(name):
            weights.remove(removal, made_here)
            self._forget_if_unused(name)
        self.engines.offer_turns()
        return removal

    def _restore_commits(self, commits: Iterable[Commit], source: Source) -> None:
        by_set = defaultdict(list)
        for commit in commits:
            by_set[commit.weight_set].append(commit)
        for name, each in by_set.items():
            if weights := self._weight_set(name):
                weights.remember(each, source)
                self._forget_if_unused(name)

    def _apply(self, session: Session, parts: Mapping[Part, pb.AgentState | None]) -> None:
        was_watching = bool(session.triggers)
        changes = [Change(part, session.parts.get(part), state) for part, state in parts.items()]
        for part, state in parts.items():
            session.record(part, state)
        by_set: dict[str, list[Change]] = defaultdict(list)
        for change in changes:
            for name, each in self._route(session, change, by_set):
                by_set[name].append(each)
        if GENERAL in parts or was_watching != bool(session.triggers):
            self._spread(session, by_set)
        for name in sorted(by_set):
            self.sets[name].apply(session, by_set[name])
        for name in by_set:
            self._forget_if_unused(name)
        for part, state in parts.items():
            if state is None:
                session.documents.pop(part, None)
        self.engines.offer_turns()

    def _route(
        self, session: Session, change: Change, busy: Mapping[str, object]
    ) -> list[tuple[str, Change]]:
        """Return the weight sets that a change concerns. No set in `busy` makes room for one."""
        part, before, after = change
        if part.kind in (Kind.GENERAL, Kind.TRIGGER):
            return [(part.weight_set, change)] if part.weight_set in self.sets else []
        session.wake(part)
        if session.refused.pop(part, None):
            before = None
        old = _set_of(part, before) if before else None
        new = _set_of(part, after) if after else None
        routed = [] if old is None or old == new else [(old, Change(part, before, None))]
        if new is None:
            return routed
        if self._weight_set(new, busy):
            return [*routed, (new, Change(part, before if old == new else None, after))]
        full = f"The job has {MAX_WEIGHT_SETS} weight sets in use, and so no room for {new}."
        advice = "Publish under one of their names, or close all ranks of a set that is done."
        session.refused[part] = to_failure(RefitError(f"{full} {advice}"))
        return routed

    def _spread(self, session: Session, by_set: dict[str, list[Change]]) -> None:
        """Add to `by_set` a change that is about no one set, for all that the agent is in."""
        was_store, is_store = session in self._stores, session.general.HasField("store")
        if is_store:
            self._stores[session] = None
        else:
            self._stores.pop(session, None)
        names = (part.weight_set for part in self.parts_for(session) if part.kind is Kind.SET)
        for name in list(self.sets if was_store else names):
            by_set[name] += (
                Change(Part(kind), None, None) for kind in (Kind.GENERAL, Kind.TRIGGER)
            )
            session.wake(Part(Kind.SET, name))

    def _weight_set(self, name: str, busy: Iterable[str] = ()) -> WeightSet | None:
        """Return the set of that name, which is made if the job has room for it."""
        if name in self.sets:
            return self.sets[name]
        if len(self.sets) >= MAX_WEIGHT_SETS:
            # Such a set has commits, but no trainer, replica or store that could hold one.
            idle = (n for n, each in self.sets.items() if not each.sessions and n not in busy)
            if (oldest := next(filter(None, idle), None)) is None:
                return None
            self._forget(oldest)
        weights = self.sets[name] = self._new_set(name)
        weights.follow_policy()
        return weights

    def _new_set(self, name: str) -> WeightSet:
        weights = WeightSet(name, self)
        weights.ledger.floor = self._forgotten_revision
        weights.ledger.removal = self.removals.by_name.get(name) or Removal()
        for session in self._stores:
            weights.stores.note(session, pb.StoreState())
        return weights

    def _forget_if_unused(self, name: str) -> None:
        if not (self.sets[name].sessions or self.sets[name].in_use or name == DEFAULT_SET):
            self._forget(name)

    def _forget(self, name: str) -> None:
        weights = self.sets.pop(name)
        if latest := weights.ledger.latest:
            self._forgotten_revision = max(self._forgotten_revision, latest.revision)
        self.note_companion(name, False)
        self.touched.add(name)
        for session in self._stores:
            session.wake(Part(Kind.SET, name))


def _set_of(part: Part, state: pb.AgentState) -> str:
    return state.publishers[0].weight_set if part.kind is Kind.PUBLISHER else part.weight_set


def _dismissal(state: pb.AgentState, why: Failure) -> pb.View:
    view = pb.View(
        publishers={p.instance: pb.PublisherView(dismissal=why) for p in state.publishers}
    )
    for local in state.replicas:
        ranks = [rank.instance for rank in local.ranks]
        view.replicas.add(
            group=local.group, weight_set=local.weight_set, ranks=ranks, dismissal=why
        )
    return view


def _concerned(old: Policy, new: Policy) -> set[str] | None:
    """Name the weight sets whose targets differ, or return None if anything else does."""
    rest = [copy(old), copy(new)]
    for policy in rest:
        policy.ClearField("target_revision")
        policy.ClearField("target_revisions")
    if rest[0] != rest[1]:
        return None
    names = {name for name, _ in old.target_revisions.items() ^ new.target_revisions.items()}
    return names | ({DEFAULT_SET} if old.target_revision != new.target_revision else set())
