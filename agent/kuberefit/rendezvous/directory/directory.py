"""The sessions and the policy of one job. All that concerns versions is left to its weight sets.

Whatever enters a ledger can become the whole fleet's target. So a commit that an agent names is
adopted only if the agent may publish, or an earlier rendezvous has signed it. Every commit that is
taken from a session's state has to pass `believed`.
"""

import logging
import math
from collections.abc import Callable, Sequence

from kuberefit.errors import Unauthorized
from kuberefit.net.credentials import Access
from kuberefit.net.documents import DocumentCache
from kuberefit.net.protocol import (
    DEFAULT_SET,
    LEASE_SECONDS,
    MAX_RETAIN,
    MAX_WEIGHT_SETS,
    copy,
    require,
    require_names,
)
from kuberefit.rendezvous import location
from kuberefit.rendezvous.directory.ledger import Entry
from kuberefit.rendezvous.directory.replica import Turns
from kuberefit.rendezvous.directory.session import Session, check, held_in, sets_in
from kuberefit.rendezvous.directory.weight_set import WeightSet
from kuberefit.v1 import rendezvous_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit, Policy

log = logging.getLogger(__name__)

# Agents try to reconnect at least once a second, so by then the living are back.
SETTLE_SECONDS = 2.5
# A reader's word makes new revisions skip up to this number, which leaves them room to grow.
MAX_CLAIMED_REVISION = 1 << 40


class Directory:
    """Holds the rendezvous's whole logic. One thread calls it, and gives it its clock."""

    def __init__(
        self, clock: Callable[[], float], calendar: Callable[[], float], *, managed: bool = False
    ) -> None:
        """Runs are named by the `calendar`'s seconds, so that they sort across restarts."""
        self.clock, self.calendar = clock, calendar
        self.life = calendar()
        self.cache = DocumentCache()
        # Agents are told the policy, so it is kept apart from the pods' locations.
        self.policy = Policy()
        self._locations: dict[str, location.Location] = {}
        # A rendezvous that an operator manages commits nothing until it has been given a policy.
        self.has_policy = not managed
        # What an earlier rendezvous had, as its agents remember it.
        self.earlier_policy = Policy()
        self.sessions: dict[str, Session] = {}
        # Why a spec's file is not followed as it stands.
        self.spec_problem = ""
        self.turns: list[Turns] = []
        self.sets = {DEFAULT_SET: WeightSet(DEFAULT_SET, self)}
        self._settled_at = -math.inf
        self._was_settling = self.settling

    @property
    def settling(self) -> bool:
        """Whether agents may be missing that will be back in a moment."""
        return not self.has_policy or self.clock() < self._settled_at

    @property
    def alarm(self) -> float:
        """When tick() is next needed, apart from the expiry of sessions."""
        settled = self._settled_at if self._was_settling and self.has_policy else math.inf
        return min([settled, *(each.alarm for each in self.sets.values())])

    @property
    def newest(self) -> list[Entry | None]:
        """Each weight set's last commit."""
        return [each.ledger.latest for each in self.sets.values()]

    def weight_set(self, name: str) -> WeightSet:
        if name not in self.sets:
            require_names(name)
            require(len(self.sets) < MAX_WEIGHT_SETS, f"a job has over {MAX_WEIGHT_SETS} sets")
            self.sets[name] = WeightSet(name, self)
            for session in self.sessions.values():
                self.sets[name].stores.note(session)
            self.sets[name].follow_policy()
        return self.sets[name]

    def join(
        self, hello: pb.Hello, wake: Callable[[], None], access: Access, signed: bool = False
    ) -> Session:
        """Open a session. With `signed`, the hello's commits and policy are a rendezvous's own."""
        most = 4 * MAX_RETAIN * len({commit.weight_set for commit in hello.commits})
        require(hello.agent and len(hello.commits) <= most, "its hello is not valid")
        require(hello.contact.agent in ("", hello.agent), "its contact is another agent's")
        require_names(hello.agent, hello.pod, hello.contact.host)
        stated = location.decode(hello.location)
        if earlier := self.sessions.get(hello.agent):
            if earlier.access > access:
                raise Unauthorized("An agent with a stronger token has joined under this id.")
            self.leave(earlier)
        session = Session(hello.agent, hello.pod, copy(hello.contact), self.clock(), wake, access)
        session.stated_location = stated
        session.location = self._locations.get(hello.pod, stated)
        self.sessions[hello.agent] = session
        restarted = bool(hello.commits) and hello.told_by != self.life
        if restarted and self._settled_at == -math.inf:
            self._settled_at, self._was_settling = self.clock() + SETTLE_SECONDS, True
        if hello.HasField("policy") and (signed or access >= Access.STEER):
            self._restore_policy(hello.policy, restarted)
        if signed or access >= Access.PUBLISH:
            self._restore_commits(hello.commits)
        return session

    def inherit(self, earlier: "Directory") -> None:
        """Take over the commits and the policy after a rotation, which voids every signature."""
        if earlier.has_policy:
            self._restore_policy(earlier.policy, restarted=True)
        ledgers = (each.ledger for each in earlier.sets.values())
        self._restore_commits([e.commit for ledger in ledgers for e in ledger.entries.values()])

    def believed(self, session: Session, weight_set: str, commits: list[Commit]) -> list[Commit]:
        """Return those of the commits in an agent's state that the set's ledger may adopt."""
        if session.access >= Access.PUBLISH:
            return commits
        ledger = self.sets[weight_set].ledger
        # So that no new version gets a revision that an engine already uses for other weights.
        claimed = (c.revision for c in commits if not ledger.find(c))
        ledger.floor = max([ledger.floor, *(n for n in claimed if n <= MAX_CLAIMED_REVISION)])
        # The ledger's own are adopted again, because the agent may have brought their manifests.
        return [entry.commit for entry in map(ledger.find, commits) if entry]

    def hear(self, session: Session, request: pb.JoinRequest) -> None:
        session.heard = self.clock()
        if request.HasField("state") and not session.ended:
            check(request.state, session.access)
            # The cache holds documents weakly, so these live on only if the state names them.
            admitted = self.cache.admit(request.documents)
            session.documents = self.cache.named_by(request.state)
            del admitted
            self._apply(session, request.state)

    def leave(self, session: Session) -> None:
        if not session.ended:
            session.ended = True
            del self.sessions[session.agent]
            self._apply(session, pb.AgentState())

    def set_policy(self, policy: Policy) -> None:
        Turns.limit(policy, 1)
        require(0 <= policy.timeout_seconds < math.inf, "the timeout is not valid")
        self._locations = {pod: location.decode(at) for pod, at in policy.locations.items()}
        policy = copy(policy)
        policy.ClearField("locations")
        changed = policy != self.policy or not self.has_policy
        self.policy, self.has_policy = policy, True
        for session in self.sessions.values():
            before = session.location
            session.location = self._locations.get(session.pod, session.stated_location)
            changed |= session.location != before
        for each in self.sets.values() if changed else ():
            each.follow_policy()

    def excuse(self, seconds: float) -> None:
        """Extend the leases by a time in which the rendezvous stood still, and heard nobody."""
        for session in self.sessions.values():
            session.heard = min(session.heard + seconds, self.clock())

    def tick(self) -> None:
        now = self.clock()
        for session in [s for s in self.sessions.values() if now - s.heard >= LEASE_SECONDS]:
            log.warning("%s has fallen silent", session.label(f"Agent {session.agent}"))
            session.silent = True
            self.leave(session)
        settled, self._was_settling = self._was_settling != self.settling, self.settling
        for each in self.sets.values():
            if settled:
                each.refresh()
            each.tick(now)
        self._offer_turns()

    def view(self, session: Session) -> pb.View:
        view = pb.View(policy=self.policy if self.has_policy else None, settling=self.settling)
        view.life = self.life
        for name in sorted(self._sets_of(session.state) | {DEFAULT_SET}):
            self.sets[name].describe(session, view)
        if session.access < Access.PUBLISH:
            self._add_held_commits(session, view)
        return view

    def _add_held_commits(self, session: Session, view: pb.View) -> None:
        for commit in held_in(session.state):
            weights = self.sets.get(commit.weight_set)
            entry = weights.ledger.find(commit) if weights else None
            if entry and entry.commit not in view.commits and entry.commit not in view.held:
                view.held.append(entry.commit)

    def _restore_policy(self, policy: Policy, restarted: bool) -> None:
        if restarted and policy.hold_target:
            self.earlier_policy = copy(policy)
        if not self.has_policy:
            self.set_policy(policy)

    def _restore_commits(self, commits: Sequence[Commit]) -> None:
        for name in dict.fromkeys(commit.weight_set for commit in commits):
            self.weight_set(name).remember(c for c in commits if c.weight_set == name)

    def _apply(self, session: Session, state: pb.AgentState) -> None:
        names = self._sets_of(session.state) | self._sets_of(state)
        concerned = [self.weight_set(name) for name in sorted(names)]
        before, session.state = session.state, state
        for each in concerned:
            each.apply(session, before)
        self._offer_turns()
        session.wake()

    def _sets_of(self, state: pb.AgentState) -> set[str]:
        """Name the weight sets that a state concerns. A store's concerns all."""
        return sets_in(state).union(self.sets if state.HasField("store") else ())

    def _offer_turns(self) -> None:
        for each in self.sets.values():
            each.offer_turns()
