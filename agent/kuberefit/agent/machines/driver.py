"""Installs for engines whose code does not call update() by itself."""

import logging
import math
from enum import Enum, auto

from kuberefit.agent.machines import effects as do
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
    """`engine` is the engine's kind and its URL."""

    def __init__(
        self, owner: str, engine: tuple[str, str], finished_turn: int, effects: list[do.Effect]
    ) -> None:
        self._owner, self.engine, self._effects = owner, engine, effects
        self.phase = DriverPhase.WATCHING
        # The last turn that was seen through, up to the cache reset and the resume.
        self.finished_turn = finished_turn
        self.failure: Failure | None = None
        # An install has failed, and the engine may have been left paused.
        self.stopped = False
        self.alarm = math.inf
        # This turn has written nothing so far, and no earlier one was left half done.
        self._unwritten = False
        self._job: do.EngineJob | None = None
        self._turn, self._began, self._pause_seconds = 0, 0.0, 0.0

    def state(self) -> DriverState:
        return DriverState(
            asking=self.phase is DriverPhase.ASKING,
            busy=self.phase is DriverPhase.INSTALLING,
            finished_turn=self.finished_turn,
            failure=self.failure,
            stopped=self.stopped,
            pause_seconds=self._pause_seconds,
        )

    def advance(self, view: LocalReplicaView, policy: Policy, taken_turn: int, now: float) -> None:
        """`taken_turn` is the newest turn that one of the engine's ranks has taken up."""
        if self.phase is DriverPhase.RESTING and self._unwritten and taken_turn == self._turn:
            self.finished_turn = max(self.finished_turn, taken_turn)
        owed = view.pending and view.decision.turn > self.finished_turn
        if self.phase is DriverPhase.RESTING and now >= self.alarm:
            self.phase, self.alarm, self._unwritten = DriverPhase.WATCHING, math.inf, False
        if self.phase is DriverPhase.WATCHING and (view.due or owed):
            self._start(DriverPhase.PROBING, do.ProbeEngine(self._owner, self.engine))
        elif self.phase is DriverPhase.ASKING and owed:
            if view.unheard:
                return
            self._turn, self._began = view.decision.turn, now
            self._unwritten = taken_turn <= self.finished_turn and not self.stopped
            job = do.DriveInstall(
                self._owner, self.engine, copy(view.decision.commit), copy(policy)
            )
            self._start(DriverPhase.INSTALLING, job)
        elif self.phase is DriverPhase.ASKING and not view.due:
            self.phase = DriverPhase.WATCHING

    def finished(self, job: do.Job, result: do.JobResult, taken_turn: int, now: float) -> None:
        if job is not self._job:
            return
        if isinstance(result, do.Resumed):
            result = result.failure
        elif self.phase is DriverPhase.INSTALLING:
            self.stopped, self._unwritten = isinstance(result, Failure), False
        if isinstance(result, Failure):
            log.error("%s", result.message)
            self.failure = result
            self._effects.append(do.Measure("failures", result.reason))
        if isinstance(result, Failure) or result is False:
            self.phase, self.alarm = DriverPhase.RESTING, now + RETRY_SECONDS
        elif self.phase is DriverPhase.PROBING:
            self.phase = DriverPhase.ASKING
        else:
            self.phase, self.failure = DriverPhase.WATCHING, None
            self.finished_turn = max(self._turn, taken_turn)
            self._pause_seconds = now - self._began
            self._effects.append(do.Measure("pause_seconds", "", self._pause_seconds))

    def _start(self, phase: DriverPhase, job: do.EngineJob) -> None:
        self.phase, self._job = phase, job
        self._effects.append(job)
