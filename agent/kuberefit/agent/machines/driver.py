"""Installs for engines whose code does not call update() by itself."""

import logging
import math
from enum import Enum, auto

from kuberefit.agent import jobs
from kuberefit.agent.machines import effects as do
from kuberefit.agent.machines.engine_rank import EngineRankRecord
from kuberefit.agent.metrics import Measure
from kuberefit.net.protocol import copy
from kuberefit.v1.fleet_pb2 import Failure, Policy
from kuberefit.v1.rendezvous_pb2 import DriverState, LocalReplicaView

log = logging.getLogger(__name__)

RETRY_SECONDS = 1.0


class DriverPhase(Enum):
    """A turn goes through the first four in order."""

    WATCHING = auto()
    # An install is due, and the engine is asked whether it is awake.
    PROBING = auto()
    # It waits for its replica's turn.
    ASKING = auto()
    # From the engine's pause to its resume.
    INSTALLING = auto()
    # The engine is asleep, or something has failed. It tries again shortly.
    RESTING = auto()


class DriverMachine:
    """Has one engine paused for each decision. `engine` is its kind and its `control`."""

    def __init__(
        self,
        owner: str,
        engine: tuple[str, str],
        finished_turn: int,
        ranks: list[EngineRankRecord],
        effects: list[do.Effect],
    ) -> None:
        self._owner, self.engine, self._ranks, self._effects = owner, engine, ranks, effects
        self.phase = DriverPhase.WATCHING
        # The last turn that was seen through, up to the cache reset and the resume.
        self.finished_turn = finished_turn
        self.failure: Failure | None = None
        # An install has failed, and the engine may have been left paused.
        self.stopped = False
        self.alarm = math.inf
        # This turn has written nothing so far, and no earlier one was left half done.
        self._unwritten = False
        self._turn, self._pause_seconds = 0, 0.0

    def state(self) -> DriverState:
        return DriverState(
            asking=self.phase is DriverPhase.ASKING,
            busy=self.phase is DriverPhase.INSTALLING,
            finished_turn=self.finished_turn,
            failure=self.failure,
            stopped=self.stopped,
            pause_seconds=self._pause_seconds,
        )

    def advance(self, view: LocalReplicaView, policy: Policy, now: float) -> None:
        taken_turn = self._taken_turn
        if self.phase is DriverPhase.RESTING and self._unwritten and taken_turn == self._turn:
            self.finished_turn = max(self.finished_turn, taken_turn)
        owed = view.pending and view.decision.turn > self.finished_turn
        if self.phase is DriverPhase.RESTING and now >= self.alarm:
            self.phase, self.alarm, self._unwritten = DriverPhase.WATCHING, math.inf, False
        if self.phase is DriverPhase.WATCHING and (view.due or owed):
            self.phase = DriverPhase.PROBING
            self._effects.append(do.Start(jobs.ProbeEngine(self._owner, self.engine), self._probed))
        elif self.phase is DriverPhase.ASKING and owed:
            if view.unheard:
                return
            self._turn = view.decision.turn
            self._unwritten = taken_turn <= self.finished_turn and not self.stopped
            job = jobs.DriveInstall(
                self._owner, self.engine, copy(view.decision.commit), copy(policy)
            )
            self.phase = DriverPhase.INSTALLING
            self._effects.append(do.Start(job, self._installed))
        elif self.phase is DriverPhase.ASKING and not view.due:
            self.phase = DriverPhase.WATCHING

    @property
    def _taken_turn(self) -> int:
        """The newest turn that one of the engine's ranks has taken up."""
        return max((rank.state.taken.turn for rank in self._ranks), default=0)

    def _probed(self, awake: bool | Failure, now: float) -> None:
        if awake is True:
            self.phase = DriverPhase.ASKING
        else:
            self._rest(awake or None, now)

    def _installed(self, outcome: jobs.Resumed | Failure | float, now: float) -> None:
        if isinstance(outcome, jobs.Resumed):
            self._rest(outcome.failure, now)
            return
        self.stopped, self._unwritten = isinstance(outcome, Failure), False
        if isinstance(outcome, Failure):
            self._rest(outcome, now)
            return
        self.phase, self.failure = DriverPhase.WATCHING, None
        self.finished_turn = max(self._turn, self._taken_turn)
        self._pause_seconds = outcome
        self._effects.append(Measure("pause_seconds", "", self._pause_seconds))

    def _rest(self, failure: Failure | None, now: float) -> None:
        if failure is not None:
            log.error("%s", failure.message)
            self.failure = failure
            self._effects.append(Measure("failures", failure.reason))
        self.phase, self.alarm = DriverPhase.RESTING, now + RETRY_SECONDS
