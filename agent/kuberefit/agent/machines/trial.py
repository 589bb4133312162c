"""Asks a local replica's ranks whether they could take a push, before that is committed."""

import math
from functools import partial

from kuberefit.agent import jobs
from kuberefit.agent.machines import effects as do
from kuberefit.agent.machines.engine_rank import EngineRankRecord
from kuberefit.net.protocol import copy
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit, Failure
from kuberefit.v1.rendezvous_pb2 import Verdict

RETRY_SECONDS = 0.5


class Trial:
    """Gathers the ranks' verdicts on one version. It touches no staging."""

    def __init__(
        self, owner: str, commit: Commit, ranks: list[EngineRankRecord], effects: list[do.Effect]
    ) -> None:
        self._owner, self.commit, self._ranks, self._effects = owner, copy(commit), ranks, effects
        self._opening, self._request = False, pb.Capture()
        # By connection. None until the rank has answered.
        self._answers: dict[int, Verdict | None] = {}
        # Why the version could not be opened, or the last cause that may pass.
        self._obstacle = Failure()
        self.alarm = math.inf

    @property
    def verdict(self) -> Verdict | None:
        answers = list(filter(None, (self._answers.get(rank.connection) for rank in self._ranks)))
        failures = [each.failure for each in answers if each.failure.reason]
        if len(answers) == len(self._ranks) and not failures:
            return Verdict(commit=self.commit, unplaced=[u for a in answers for u in a.unplaced])
        failures += [self._obstacle] if self._obstacle.reason else []
        failure = min(failures, key=lambda each: each.transient, default=None)
        return Verdict(commit=self.commit, failure=failure) if failure else None

    def hear(self, rank: EngineRankRecord, verdict: Verdict) -> None:
        if verdict.commit == self.commit:
            self._answers[rank.connection] = verdict

    def advance(self, mode: str, now: float) -> None:
        if now >= self.alarm:
            self.alarm, self._opening = math.inf, False
            answers = self._answers.items()
            self._answers = {n: a for n, a in answers if not (a and a.failure.transient)}
        for answer in self._answers.values():
            if answer and answer.failure.transient:
                self._obstacle, self.alarm = answer.failure, min(self.alarm, now + RETRY_SECONDS)
        if not (self._request.key or self._opening):
            self._opening = True
            job = jobs.OpenTrial(self._owner, self.commit)
            self._effects.append(do.Start(job, partial(self._opened, mode)))
        for rank in self._ranks if self._request.key else ():
            if rank.connection not in self._answers:
                self._answers[rank.connection] = None
                self._effects.append(do.Tell(rank.connection, pb.ToRank(trial=self._request)))

    def _opened(self, mode: str, outcome: pb.Capture | Failure, now: float) -> None:
        if isinstance(outcome, Failure):
            self._obstacle = outcome
            self.alarm = now + RETRY_SECONDS if outcome.transient else math.inf
        else:
            self._obstacle, self._request = Failure(), outcome
            outcome.MergeFrom(pb.Capture(commit=self.commit, mode=mode))
