"""The agent's record of one engine rank."""

from dataclasses import dataclass, field
from enum import Enum, auto

from kuberefit.net.protocol import asks_for, copy, key
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit
from kuberefit.v1.rendezvous_pb2 import Answer, Decision, LocalReplicaView, RankState


class Handed(Enum):
    """Whether the version that a rank says it has ready is there for it to install."""

    # Not by this agent. The rank may still map an earlier sidecar's arena, which nobody writes to.
    NEVER = auto()
    VALID = auto()
    # Staging has been, or is about to be, overwritten.
    VOID = auto()


@dataclass(eq=False)
class EngineRankRecord:
    """What the rank has said, and what it has been told."""

    connection: int
    state: RankState
    control: str
    needs: pb.Needs = field(default_factory=pb.Needs)
    # The failure in `needs` has been reported.
    failure_reported: bool = False
    # The catalog that it has been asked to capture.
    capturing: str = ""
    handed: Handed = Handed.NEVER
    # The id of the RankTiles that it has, and the serial of the capture that they were sent for.
    tiles: tuple[str, int] = ("", 0)
    # What it said after its last install with this capture.
    patch_only: pb.PatchOnly = field(default_factory=pb.PatchOnly)
    # It has yet to install a version for which staging is behind.
    delays_staging: bool = False
    answer: Answer = field(default_factory=Answer)
    # The decision that it has been said to owe.
    owes: Decision = field(default_factory=Decision)
    told: pb.EngineRankView | None = None

    @property
    def answered(self) -> bool:
        """It has been sent a decision, and may act on it at any moment."""
        return self.answer.HasField("decision") and self.answer.serial == self.state.ask.serial

    @property
    def reading(self) -> bool:
        return self.answered or self.state.installing

    def must_capture(self, catalog: str, commit: Commit) -> bool:
        """Tell whether to ask. A refusal stands for one version, since the model may change."""
        failure = self.needs.failure
        if self.needs.catalog != catalog:
            return True
        if not failure.reason:
            return False
        spent = failure.transient and self.failure_reported
        return spent or key(self.needs.commit) != key(commit)

    def take_answer(self, view: LocalReplicaView, driven: bool) -> None:
        """Note the rendezvous's answer, or repeat a decision that it has lost since a pause."""
        if self.state.instance in view.owing or not driven:
            self.owes = view.decision if self.state.instance in view.owing else Decision()
        state, decision = self.state, self.owes
        answer = view.answers.get(state.instance)
        if answer is not None and answer.serial > self.answer.serial:
            self.answer = answer
        # The engine may be paused by now, so it must not wait for a rendezvous that has gone away.
        if (
            state.ask.serial > self.answer.serial
            and state.ask.HasField("version")
            and asks_for(state.ask, decision.commit)
            and state.taken.turn < decision.turn
            and key(state.ready) == key(decision.commit)
            and self.handed is not Handed.VOID
        ):
            self.answer = Answer(serial=state.ask.serial, decision=decision)

    def report(self, staged: Commit) -> RankState:
        """Return its state, with what the agent knows and the rank has yet to say."""
        state = copy(self.state)
        state.ClearField("finished_turn")  # The rank keeps that for the next sidecar.
        if self.answered:
            state.taken.CopyFrom(self.answer.decision)
            state.installing = True
        if self.answer.serial == state.ask.serial:
            state.ClearField("ask")
        valid = self.handed is Handed.VALID and key(state.ready) == key(staged)
        if self.answered or not (valid or self.handed is Handed.NEVER):
            state.ClearField("ready")
        return state
