"""The sessions and the policy of one job. All that concerns versions is left to its weight sets."""

import logging
import math
from collections.abc import Callable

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
from kuberefit.rendezvous.directory.session import Session, check, sets_in
from kuberefit.rendezvous.directory.weight_set import WeightSet
from kuberefit.v1 import rendezvous_pb2 as pb
from kuberefit.v1.fleet_pb2 import Policy

log = logging.getLogger(__name__)

# Agents try to reconnect at least once a second, so by then the living are back.
SETTLE_SECONDS = 2.5


class Directory:
    """The rendezvous's whole logic. One thread calls it, and gives it its clock."""

    def __init__(
        self, clock: Callable[[], float], calendar: Callable[[], float], *, managed: bool = False
    ) -> None:
        """Runs are named by the `calendar`'s seconds, so that they sort across restarts."""
        self.clock, self.calendar = clock, calendar
        self.life = calendar()
        self.library = DocumentCache()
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
        """Agents may be missing that will be back in a moment."""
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

    def join(self, hello: pb.Hello, wake: Callable[[], None]) -> Session:
        most = 4 * MAX_RETAIN * len({commit.weight_set for commit in hello.commits})
        require(hello.agent and len(hello.commits) <= most, "its hello is not valid")
        require_names(hello.agent, hello.pod, hello.contact.host)
        stated = location.decode(hello.location)
        if hello.agent in self.sessions:
            self.leave(self.sessions[hello.agent])
        session = Session(hello.agent, hello.pod, copy(hello.contact), self.clock(), wake)
        session.stated_location = stated
        session.location = self._locations.get(hello.pod, stated)
        self.sessions[hello.agent] = session
        if hello.commits and hello.told_by != self.life and self._settled_at == -math.inf:
            self._settled_at, self._was_settling = self.clock() + SETTLE_SECONDS, True
        if hello.commits and hello.told_by != self.life and hello.policy.hold_target:
            self.earlier_policy = copy(hello.policy)
        if hello.HasField("policy") and not self.has_policy:
            self.set_policy(hello.policy)
        for name in dict.fromkeys(commit.weight_set for commit in hello.commits):
            self.weight_set(name).remember(c for c in hello.commits if c.weight_set == name)
        return session

    def hear(self, session: Session, request: pb.JoinRequest) -> None:
        session.heard = self.clock()
        if request.HasField("state") and not session.ended:
            check(request.state)
            # The library holds documents weakly, so these live on only if the state names them.
            admitted = self.library.admit(request.documents)
            session.documents = self.library.named_by(request.state)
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
        """The rendezvous itself has stood still for this long, and so could hear nobody."""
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
        return view

    def _apply(self, session: Session, state: pb.AgentState) -> None:
        names = self._sets_of(session.state) | self._sets_of(state)
        concerned = [self.weight_set(name) for name in sorted(names)]
        before, session.state = session.state, state
        for each in concerned:
            each.apply(session, before)
        self._offer_turns()
        session.wake()

    def _sets_of(self, state: pb.AgentState) -> set[str]:
        """A store is concerned with every set."""
        return sets_in(state).union(self.sets if state.HasField("store") else ())

    def _offer_turns(self) -> None:
        for each in self.sets.values():
            each.offer_turns()
