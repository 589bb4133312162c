"""What an engine rank says, so that all of its replica's ranks install in the same call.

It is pure: `Calls` feeds it under a lock, and sends each new report to the agent. The other
half of the agreement is rendezvous/directory/replica.py.
"""

from kuberefit.v1.fleet_pb2 import Commit, Failure, Refit
from kuberefit.v1.rendezvous_pb2 import Answer, Ask, Decision, RankState
from kuberefit.v1.sidecar_pb2 import EngineRankView
from kuberefit.wire.protocol import NEXT_CALL, copy, key


class Agreement:
    """A call of update() goes through begin_call(), end_ask(), take(), and one of the endings."""

    def __init__(self, identity: RankState) -> None:
        self.state = identity
        self.view = EngineRankView()
        # The version that the agent has handed over, and that the rank has prepared.
        self.handed = Commit()
        # Of the last ask.
        self.serial = 0

    def report(self) -> RankState:
        state = copy(self.state)
        if self.ready:
            state.ready.CopyFrom(self.handed)
        return state

    def see(self, view: EngineRankView) -> None:
        self.view = copy(view)
        self.state.finished_turn = max(self.state.finished_turn, view.finished_turn)

    @property
    def in_call(self) -> bool:
        return self.state.HasField("ask") or self.state.installing

    def begin_call(self, version: int | None, run: str = "") -> bool:
        """Returns whether the call has to wait for an answer. Its ask replaces any other."""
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
        """No answer has come. The other ranks' polls may have had one, and have installed."""
        if not self.state.ask.HasField("version"):
            self._fall_behind()
        self.end_ask()

    def take(self, decision: Decision) -> bool:
        """Returns whether it has that version, and so begins to install it."""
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
        self.state.last_refit.CopyFrom(refit)
        self.state.ClearField("failure")
        self.state.installing = False

    def refused(self) -> None:
        """The loader cannot take this version, and nothing was written."""
        self._fall_behind()
        self.state.installing = False

    def failed(self, failure: Failure, *, began_to_write: bool) -> None:
        if began_to_write:
            self.lose_weights()
        else:
            self._fall_behind()
        self.state.failure.CopyFrom(failure)
        self.state.installing = False

    def lose_weights(self) -> None:
        self.state.ClearField("holds")

    def _fall_behind(self) -> None:
        """It has written nothing. If other ranks go ahead, its version is not the replica's."""
        if self.state.world_size > 1:
            self.lose_weights()

    @property
    def ready(self) -> bool:
        """Whether it has been handed a version that it is to install."""
        at = key(self.handed)
        if at is None or self.state.installing or key(self.view.target) not in (None, at):
            return False
        return self.view.due or at != key(self.state.holds)
