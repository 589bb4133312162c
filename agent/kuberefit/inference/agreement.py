"""Makes all ranks of a replica install in the same call of update().

If one rank installed before a forward pass and another after it, that pass would mix two versions.
So ranks number their calls, and the rendezvous decides on one number for all. A rank that misses a
decision gives up its version. The other half is rendezvous/directory/replica.py.
"""

import logging
import time
from collections.abc import Callable

from kuberefit.agent.connection import AgentConnection, is_refusal
from kuberefit.errors import InstallFailed, RefitTimeout
from kuberefit.net.protocol import NEXT_CALL, Key, copy, key, needs_remedy, to_error
from kuberefit.net.timing import REMINDER_SECONDS
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit, Failure, Refit
from kuberefit.v1.rendezvous_pb2 import Answer, Ask, Decision, RankState
from kuberefit.v1.sidecar_pb2 import EngineRankView

log = logging.getLogger(__name__)


class Agreement:
    """Holds what a rank says and has heard. It has no I/O, so the simulation runs it too.

    A call of update() goes through begin_call(), end_ask(), take(), and one of the endings.
    """

    def __init__(self, identity: RankState) -> None:
        self.state = identity
        self.view = EngineRankView()
        # The version that the agent has handed over, and that the rank has prepared.
        self.handed = Commit()
        # Of the last ask.
        self.serial = 0
        # Why the model must not compute, if so.
        self.unfit = ""

    def report(self) -> RankState:
        state = copy(self.state)
        if self.ready:
            state.ready.CopyFrom(self.handed)
        return state

    def see(self, view: EngineRankView) -> None:
        self.view = copy(view)
        self.state.finished_turn = max(self.state.finished_turn, view.finished_turn)
        self._follow_renumbering()

    def _follow_renumbering(self) -> None:
        """Take the number that the job now has for the held commit. A late store can change it."""
        holds = self.state.holds
        for commit in (self.view.target, self.view.holds):
            if key(holds) and key(holds) == key(commit):
                holds.revision = max(holds.revision, commit.revision)

    def compact(self) -> None:
        """Free what the state has held before. Protobuf frees nothing in a message that lives."""
        self.state = copy(self.state)

    @property
    def in_call(self) -> bool:
        return self.state.HasField("ask") or self.state.installing

    def begin_call(self, version: int | None, run: str = "") -> bool:
        """Number a call, and return whether it must wait for an answer to its ask."""
        call = self.state.next_call
        self.skip_call()
        if version is None and not self.ready:
            return False
        self.serial += 1
        self.state.ask.CopyFrom(Ask(serial=self.serial, call=call, version=version, run=run))
        return True

    def skip_call(self) -> None:
        self.state.next_call += 1

    @property
    def answer(self) -> Answer | None:
        """To the call that is waiting, once it has come."""
        answered = self.state.HasField("ask") and self.view.answer.serial == self.serial
        return self.view.answer if answered else None

    def end_ask(self) -> None:
        self.state.ClearField("ask")

    def give_up(self) -> None:
        """End an ask that got no answer. The other ranks may have had one, and have installed."""
        if not self.state.ask.HasField("version"):
            self._fall_behind()
        self.end_ask()

    def take(self, decision: Decision) -> bool:
        """Take up a decision. Return whether it has that version, and so begins to install it."""
        self.state.taken.CopyFrom(decision)
        # After a poll that timed out, it comes late, and the others have counted calls since.
        counted = decision.call != NEXT_CALL and not self.state.ask.HasField("version")
        self.state.next_call = self.state.ask.call - decision.call if counted else 0
        self.view.due = False
        self.state.installing = key(self.handed) == key(decision.commit)
        if not self.state.installing:
            self._fall_behind()
        return self.state.installing

    # The endings of an install

    def installed(self, refit: Refit) -> None:
        self.state.holds.CopyFrom(self.state.taken.commit)
        self._follow_renumbering()
        self.state.last_refit.CopyFrom(refit)
        self.state.ClearField("failure")
        self.unfit = ""
        self.state.installing = self.state.withdrawn = False

    def refused(self) -> None:
        """Note that the loader cannot take this version, and that nothing was written."""
        self._fall_behind()
        self.state.installing = False

    def failed(self, failure: Failure, *, began_to_write: bool) -> None:
        if began_to_write:
            self.lose_weights()
            self.unfit = f"the install of version {self.state.taken.commit.version} failed half-way"
        else:
            self._fall_behind()
        self.state.failure.CopyFrom(failure)
        self.state.installing = False

    def lose_weights(self) -> None:
        self.state.ClearField("holds")

    def _fall_behind(self) -> None:
        """Give up the version if other ranks may have gone ahead, though nothing was written."""
        if self.state.world_size > 1:
            self.lose_weights()
            self.unfit = self.unfit or "its group's other ranks may have another version"

    @property
    def ready(self) -> bool:
        """Whether it has been handed a version that it is to install."""
        at = key(self.handed)
        if at is None or self.state.installing or key(self.view.target) not in (None, at):
            return False
        return self.view.due or at != key(self.state.holds)


# A rank that is a whole replica owes nobody an answer, so it waits no longer than this for one.
# A rank of a group loses its version if it gives up, so it waits at least this long.
POLL_SECONDS = 2.0


class Calls:
    """Feeds the agreement for one call at a time, on any thread that has the connection's lock.

    poll() and wait_for() return True once the rank has begun an install, which the caller must end.
    """

    def __init__(self, agreement: Agreement, connection: AgentConnection) -> None:
        self._agreement, self._connection = agreement, connection
        self._reported = RankState()
        # The target whose refusal a caller has been given.
        self.raised: Key | None = None

    @property
    def lone(self) -> bool:
        return self._agreement.state.world_size == 1

    def report_anew(self) -> RankState:
        self._reported = self._agreement.report()
        return self._reported

    def report(self) -> None:
        """Tell the agent the state if it is new. Call it after each change of the agreement."""
        if (state := self._agreement.report()) != self._reported:
            self._reported = state
            self._agreement.compact()
            self._connection.send(pb.ToAgent(rank=state))
        self._connection.lock.notify_all()

    def poll(self, limit: float) -> bool:
        """Ask whether to install now. On a lone rank it goes before a call that waits."""
        agreement = self._agreement
        if self.lone:
            self._raise_refusal()
            if self._offline():
                return False
        waiting = agreement.state.ask.HasField("version") and agreement.answer is None
        if agreement.in_call and not (self.lone and waiting):
            agreement.skip_call()
            return False
        if not agreement.begin_call(None):
            return False
        limit = POLL_SECONDS if self.lone else max(limit, POLL_SECONDS)
        outcome = self._ask(time.monotonic() + limit)
        if outcome is None and not self.lone:
            raise self._timeout("The group's decision", limit)
        return bool(outcome)

    def wait_for(self, version: int, run: str, limit: float) -> bool:
        deadline = time.monotonic() + limit
        while self._wait(lambda: not self._agreement.in_call, deadline):
            self._agreement.begin_call(version, run)
            if self._ask(deadline):
                return True
            if time.monotonic() >= deadline:
                break
        raise self._timeout(f"Version {version}" + (f" of run {run}" if run else ""), limit)

    def _ask(self, deadline: float) -> bool | None:
        """Wait for the answer. Return None if the time ran out, or a poll took the call's place."""
        agreement, serial, answer = self._agreement, self._agreement.serial, None
        try:
            self.report()
            self._wait(lambda: agreement.serial != serial or agreement.answer is not None, deadline)
            answer = agreement.answer if agreement.serial == serial else None
            return None if answer is None else self._take(answer)
        finally:
            if agreement.serial == serial:
                agreement.give_up() if answer is None else agreement.end_ask()
                self.report()

    def _take(self, answer: Answer) -> bool:
        if answer.failure.reason:
            self.raised = key(self._agreement.view.target)
            raise to_error(answer.failure)
        if answer.HasField("decision") and not self._agreement.take(answer.decision):
            lost = answer.decision.commit.version
            raise InstallFailed(f"Version {lost} was lost as its install began.")
        return answer.HasField("decision")

    def _wait(self, condition: Callable[[], bool], deadline: float) -> bool:
        def holds() -> bool:
            self._connection.check_open()
            if (offline := self._offline()) and is_refusal(offline):
                raise to_error(offline)
            return condition()

        began, lock = time.monotonic(), self._connection.lock
        while not lock.wait_for(holds, min(deadline - time.monotonic(), REMINDER_SECONDS)):
            if (now := time.monotonic()) >= deadline:
                return False
            log.warning("update() has waited for %.0f s. %s", now - began, self._cause())
        return True

    def _raise_refusal(self) -> None:
        """Raise a version's refusal once. In a larger group, that comes as the answer instead."""
        view = self._agreement.view
        if view.failure.reason and needs_remedy(view.failure) and self.raised != key(view.target):
            self.raised = key(view.target)
            raise to_error(view.failure)

    def _offline(self) -> Failure | None:
        reported = self._agreement.view.offline
        return self._connection.offline or (reported if reported.reason else None)

    def _timeout(self, what: str, limit: float) -> RefitTimeout:
        other = "another thread's call of update()" if self._agreement.in_call else ""
        return RefitTimeout(f"{what} did not come within {limit:g} s. {self._cause(other)}")

    def _cause(self, waiting_for: str = "") -> str:
        if offline := self._offline():
            return offline.message
        waiting_for = waiting_for or self._agreement.view.waiting_for or "the rendezvous"
        return f"Still waiting for {waiting_for}.{self._connection.where}"
