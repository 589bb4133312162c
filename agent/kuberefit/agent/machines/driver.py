"""Drives the installs of an engine whose code does not call update() by itself.

A failed install may have left the engine paused and half-written. The driver then counts as
*stopped*, which keeps its replica out of service until a later call succeeds. Only StillServing
says that a failed install has written nothing.
"""

import logging
import math
from enum import Enum, auto

from kuberefit.agent import jobs
from kuberefit.agent.drivers import Installed, StillServing
from kuberefit.agent.machines import effects as do
from kuberefit.agent.machines.engine_rank import EngineRankRecord
from kuberefit.agent.metrics import Measure
from kuberefit.net.protocol import DEFAULT_SET, copy, key, to_failure
from kuberefit.v1.fleet_pb2 import Failure
from kuberefit.v1.rendezvous_pb2 import Decision, DriverState, LocalReplicaView

log = logging.getLogger(__name__)

RETRY_SECONDS = 1.0


class DriverPhase(Enum):
    """Lists a driver's phases. An install goes through the first four in order."""

    WATCHING = auto()
    # An install is due, and the engine is asked whether it is awake.
    PROBING = auto()
    # It waits for its replica's turn, and then for the engine's other sets.
    ASKING = auto()
    # From the engine's pause to its resume.
    INSTALLING = auto()
    # The engine is asleep, or something has failed. It tries again shortly.
    RESTING = auto()


class DriverMachine:
    """Sees one set's decisions through. `engine` is the engine's kind and its `control`.

    The calls themselves are left to `Pauses`, which makes one for all sets that are ready.
    """

    def __init__(
        self,
        owner: str,
        weight_set: str,
        engine: tuple[str, str],
        finished_turn: int,
        ranks: list[EngineRankRecord],
        effects: list[do.Effect],
    ) -> None:
        self.owner, self.weight_set, self.engine = owner, weight_set, engine
        self._ranks, self._effects = ranks, effects
        # The engine can be called now: for `decision`, or else to take a removed set out.
        self.is_ready, self.decision, self.removes = False, Decision(), False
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

    @property
    def goes_at_once(self) -> bool:
        """Whether it waits for no other set. Adapters wait for an engine's first version."""
        lacks_weights = not all(key(rank.state.holds) for rank in self._ranks)
        return self.removes or self.stopped or (self.weight_set == DEFAULT_SET and lacks_weights)

    def advance(self, view: LocalReplicaView, removed: bool, now: float) -> None:
        taken_turn = self._taken_turn
        if self.phase is DriverPhase.RESTING and self._unwritten and taken_turn == self._turn:
            self.finished_turn = max(self.finished_turn, taken_turn)
        owed = view.pending and view.decision.turn > self.finished_turn
        if self.phase is DriverPhase.RESTING and now >= self.alarm:
            self.phase, self.alarm, self._unwritten = DriverPhase.WATCHING, math.inf, False
        if self.phase is DriverPhase.WATCHING and (view.due or owed or removed):
            self.phase = DriverPhase.PROBING
            self._effects.append(do.Start(jobs.ProbeEngine(self.owner, self.engine), self._probed))
        elif self.phase is DriverPhase.ASKING and not (view.due or owed or removed):
            self.phase = DriverPhase.WATCHING
        asking = self.phase is DriverPhase.ASKING
        self.is_ready = asking and (removed or (owed and not view.unheard))
        if self.is_ready:
            self.decision, self.removes = copy(view.decision), removed

    def begin(self) -> None:
        self._turn, self.is_ready, self.phase = self.decision.turn, False, DriverPhase.INSTALLING
        self._unwritten = self._taken_turn <= self.finished_turn and not self.stopped

    def end(self, outcome: Installed | Failure, now: float) -> None:
        error = None if isinstance(outcome, Failure) else outcome.errors.get(self.weight_set)
        if isinstance(error, StillServing):
            self._rest(to_failure(error), now)
            return
        self._unwritten = False
        if isinstance(outcome, Failure):
            self.stopped |= not self.removes
            self._rest(outcome, now)
        elif error:
            self.stopped = True
            self._rest(to_failure(error), now)
        elif self.removes:
            self.stopped, self.failure = False, None
            self._rest(None, now)  # Its ranks are about to leave.
        else:
            self.phase, self.stopped, self.failure = DriverPhase.WATCHING, False, None
            self.finished_turn = max(self._turn, self._taken_turn)
            self._pause_seconds = outcome.pause_seconds

    @property
    def _taken_turn(self) -> int:
        """The newest turn that one of the engine's ranks has taken up."""
        return max((rank.state.taken.turn for rank in self._ranks), default=0)

    def _probed(self, awake: bool | Failure, now: float) -> None:
        if awake is True:
            self.phase = DriverPhase.ASKING
        else:
            self._rest(awake or None, now)

    def _rest(self, failure: Failure | None, now: float) -> None:
        if failure is not None:
            log.error("%s", failure.message)
            self.failure = failure
            self._effects.append(Measure("failures", failure.reason))
        self.phase, self.alarm = DriverPhase.RESTING, now + RETRY_SECONDS
