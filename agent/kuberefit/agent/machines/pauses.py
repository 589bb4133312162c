"""Gathers the weight sets that an engine has to install or to remove, so that it pauses once.

A trainer publishes the sets of one step in turn, and says nothing when it is through. So an engine
with several sets is paused only when no version has come for a moment, and those that have come
are ready. An engine with a single set never waits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from kuberefit.agent import jobs
from kuberefit.agent.drivers import Installed
from kuberefit.agent.machines import effects as do
from kuberefit.agent.machines.driver import DriverMachine
from kuberefit.agent.metrics import Measure
from kuberefit.net.protocol import DEFAULT_SET, Key, copy, timeout_of
from kuberefit.v1.fleet_pb2 import Failure, Policy

# A step counts as over when no version has come for this long.
QUIET_SECONDS = 0.2
# No set waits longer than this for others, and none is waited for any longer.
GATHER_SECONDS = 5.0


@dataclass
class _Engine:
    """What is known of one engine's sets. Each dictionary is in the order of time."""

    # Each with the version that it is to install next.
    drivers: dict[DriverMachine, Key | None] = field(default_factory=dict)
    # Since when each has been on its way to that version, and since when ready for a call.
    coming: dict[DriverMachine, float] = field(default_factory=dict)
    ready: dict[DriverMachine, float] = field(default_factory=dict)
    # How many sets it is to have, and since when it has been more than before.
    expected: int = 1
    grew_at: float = -math.inf
    news_at: float = -math.inf
    busy: bool = False

    def due_at(self, policy: Policy) -> float:
        if self.busy or not self.ready:
            return math.inf
        first, since = next(iter(self.ready.items()))
        if max(self.expected, len(self.drivers)) == 1 or first.goes_at_once:
            return since
        longest = min(GATHER_SECONDS, timeout_of(policy) / 4)
        awaited = next(reversed(self.coming.values()), -math.inf)
        if len(self.drivers) < self.expected:
            awaited = max(awaited, self.grew_at)
        return min(since + longest, max(self.news_at + QUIET_SECONDS, awaited + longest))


class Pauses:
    """Makes the calls of a pod's engines. `schedule` has the replica of that name advance."""

    def __init__(self, effects: list[do.Effect], schedule: Callable[[str], None]) -> None:
        self._effects, self._schedule = effects, schedule
        # By the engine's kind and its `control`.
        self._engines: dict[tuple[str, str], _Engine] = {}
        self.alarm = math.inf

    def note(self, driver: DriverMachine, awaits: Key | None, companions: int, now: float) -> None:
        """Record how a driver stands. `awaits` is the version that is on its way to its ranks."""
        engine = self._engines.setdefault(driver.engine, _Engine())
        if awaits and awaits != engine.drivers.get(driver):
            engine.coming.pop(driver, None)
            engine.coming[driver] = engine.news_at = now
        engine.drivers[driver] = awaits
        if awaits is None or driver.is_ready:
            engine.coming.pop(driver, None)
        if not driver.is_ready:
            engine.ready.pop(driver, None)
        elif driver.goes_at_once:
            engine.ready = {driver: now} | engine.ready
        else:
            engine.ready.setdefault(driver, now)
        if driver.weight_set == DEFAULT_SET:
            engine.grew_at = now if 1 + companions > engine.expected else engine.grew_at
            engine.expected = 1 + companions

    def forget(self, driver: DriverMachine) -> None:
        if engine := self._engines.get(driver.engine):
            for table in (engine.drivers, engine.coming, engine.ready):
                table.pop(driver, None)
            if not engine.drivers:
                del self._engines[driver.engine]

    def advance(self, policy: Policy, now: float) -> None:
        for key, engine in self._engines.items():
            if now >= engine.due_at(policy):
                self._call(key, engine, policy)
        self.alarm = min((each.due_at(policy) for each in self._engines.values()), default=math.inf)

    def _call(self, key: tuple[str, str], engine: _Engine, policy: Policy) -> None:
        # An adapter may have been trained on the base that comes with it, so the base goes first.
        ready = sorted(engine.ready, key=lambda driver: driver.weight_set)
        job: jobs.Job[Installed]
        if drivers := [driver for driver in ready if driver.removes]:
            names = [driver.weight_set for driver in drivers]
            job = jobs.DriveRemoval(key[1], key, names, copy(policy))
        else:
            drivers = ready
            commits = [copy(driver.decision.commit) for driver in drivers]
            job = jobs.DriveInstall(key[1], key, commits, copy(policy))
        for driver in drivers:
            del engine.ready[driver]
            driver.begin()
            self._schedule(driver.owner)
        engine.busy = True
        self._effects.append(do.Start(job, partial(self._ended, engine, drivers)))

    def _ended(
        self,
        engine: _Engine,
        drivers: list[DriverMachine],
        outcome: Installed | Failure,
        now: float,
    ) -> None:
        engine.busy = False
        if isinstance(outcome, Installed) and outcome.pause_seconds:
            self._effects.append(Measure("pause_seconds", "", outcome.pause_seconds))
        for driver in drivers:
            driver.end(outcome, now)
            self._schedule(driver.owner)
