"""Settles on a schedule for a loader, and on the names that it is given when it runs again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

from torch import Tensor

from kuberefit.inference.capture import questions, refusals, reruns
from kuberefit.inference.capture.dryrun import DryRun
from kuberefit.inference.capture.questions import Answers, Unsettled
from kuberefit.inference.capture.reruns import Rerun, Sources, TensorNames, behaviour
from kuberefit.inference.capture.schedule import Schedule, Steering
from kuberefit.inference.capture.trace import Trace, TracedStep


class Plan:
    """Schedules a loader, from a dry run that has finished or has asked questions.

    Raises a RefitError if the loader makes no whole refit, and Unsettled if values steer it.
    """

    def __init__(self, first: DryRun, warn: bool) -> None:
        runs = questions.explore(first)
        self._loading, self._tensors = first.loading, first.model_tensors
        self._denied = [questions.answers_of(run).denied for run in runs]
        self.steering = Steering(frozenset().union(*map(questions.steering_sources, runs)))
        # One for each way in which the questions were answered. Their copies and fills are equal.
        self._schedules = self._settle(runs, lean=True)
        for run, schedule in zip(runs, self._schedules, strict=True):
            self.unused = refusals.check(run, schedule.used, warn and run is runs[0])
        # Whether an install runs the loader, and with which sources. None is for all.
        self.rerun = any(schedule.rerun for schedule in self._schedules)
        self.given = self._restrict(runs) if self.rerun else frozenset()
        self._runs = runs

    @property
    def schedule(self) -> Schedule:
        return self._schedules[0]

    def take_run(self) -> DryRun:
        """Return the run of the schedule, once. A plan that kept it would keep all its trace."""
        run, self._runs = self._runs[0], []
        return run

    def check_answers(self, values: Mapping[str, Tensor]) -> None:
        """Run the loader with the answers that these values give. Raises as `Plan` does."""
        trace = Trace(answers=Answers(self._denied[0], values))
        run = DryRun(self._loading, trace, calls=[self._loading.names])
        checked = run.error and isinstance(run.error.__cause__, AssertionError | ValueError)
        if trace.guesses or (trace.doubt and not checked):
            raise Unsettled
        if run.error:
            raise run.error
        schedule = Schedule(run, self.steering, self.schedule.lean)
        refusals.check(run, schedule.used, warn=False)
        known = questions.steering_sources(run) <= self.steering.sources
        if not known or not self._agree([self.schedule, schedule]):
            raise Unsettled
        if schedule.work and not all(
            map(frozenset.issubset, self._touched(schedule.work), self._touched(self._work))
        ):
            raise Unsettled

    @cached_property
    def parts(self) -> list[Rerun]:
        """Divide the loader's work by module, as far as a dry run confirms that it may be."""
        schedule, given, loading = self.schedule, self.given, self._loading
        if not self.rerun:
            return []
        if given is None:
            copied = self._names.at(move.target for own in schedule.moves.values() for move in own)
            filled = self._names.at(area for area, _ in schedule.fills)
            writes, reads = self._touched(self._work)
            return [Rerun(writes | copied | filled, reads, loading.names)]
        calls = [(given, self._work)]
        divisible = bool(schedule.work) and not schedule.changes
        if divisible and len(groups := reruns.by_module(self._work, self._names)) > 1:
            apart = [(given & self._sources_for(work), work) for work in groups]
            own = set(map(id, schedule.work))
            baseline = [(sources, [s for s in work if id(s) in own]) for sources, work in apart]
            complete = given == frozenset().union(*(sources for sources, _ in apart))
            if complete and reruns.confirms(loading, self._trace(0), schedule, baseline):
                calls = apart
        found = []
        for (sources, work), names in zip(
            calls, loading.names_of([s for s, _ in calls]), strict=True
        ):
            writes, reads = self._touched(work)
            writes |= self._names.at(m.target for n in sources for m in schedule.moves.get(n, ()))
            found.append(Rerun(writes, reads, names))
        return found

    @cached_property
    def sources(self) -> dict[str, Sources]:
        """Describe each tensor that the loader reads, or writes other than by a fill."""
        cached = defaultdict[str, dict[str, None]](dict)
        for source, moves in self.schedule.moves.items():
            for name in self._names.at(move.target for move in moves):
                cached[name][source] = None
        worked_on, masked = self._touched(self._work), self._names.at(self.schedule.masks)
        names = [*cached, *sorted(frozenset.union(*worked_on))]
        return {name: Sources(tuple(cached[name]), name in masked) for name in names}

    @cached_property
    def _names(self) -> TensorNames:
        return TensorNames(self._tensors)

    @property
    def _work(self) -> list[TracedStep]:
        return [step for schedule in self._schedules for step in schedule.work]

    def _touched(self, work: Sequence[TracedStep]) -> tuple[frozenset[str], frozenset[str]]:
        """Name the tensors that the work writes, and those that it reads."""
        writes = self._names.at(area for step in work for area in step.writes)
        return writes, self._names.at(area for step in work for area in step.reads)

    def _sources_for(self, work: Sequence[TracedStep]) -> set[str]:
        return reruns.sources_of(work) | reruns.companions(self.schedule, work)

    def _trace(self, number: int) -> Trace:
        return Trace(answers=Answers(self._denied[number]))

    def _restrict(self, runs: Sequence[DryRun]) -> frozenset[str] | None:
        """Find the fewest sources with which the loader does its work, or else go back to all."""
        steering, loading = self.steering, self._loading

        def wider() -> set[str]:
            own = (reruns.companions(schedule, schedule.work) for schedule in self._schedules)
            return self.schedule.replayed.union(*own)

        if not steering.sources.isdisjoint(wider()):  # A placeholder could not be asked about.
            steering.replayed |= steering.sources
            self._schedules = self._settle(runs, lean=True)
        may_fail = not any(run.trace.threaded for run in runs)
        choices = (self.schedule.replayed, wider()) if may_fail else ()
        for given in dict.fromkeys(map(frozenset, choices)):
            if all(
                reruns.confirms(loading, self._trace(number), schedule, [(given, schedule.work)])
                for number, schedule in enumerate(self._schedules)
            ):
                return given
        steering.replayed |= steering.sources
        self._schedules = self._settle(runs, lean=False)
        return None

    def _settle(self, runs: Sequence[DryRun], lean: bool) -> list[Schedule]:
        """Make a schedule for each run, with the sources replayed in which the runs differ."""
        steering, tensors = self.steering, self._loading.catalog.tensors
        while not self._agree(schedules := [Schedule(run, steering, lean) for run in runs]):
            differing = {
                name
                for name in set[str]().union(*(schedule.used for schedule in schedules))
                if any(_fate(s, name) != _fate(schedules[0], name) for s in schedules[1:])
            }
            fresh = (differing | steering.sources) - steering.replayed
            if not fresh or not all(questions.is_small(tensors[name].shape) for name in fresh):
                raise Unsettled
            steering.replayed |= fresh
        return schedules

    def _agree(self, schedules: Sequence[Schedule]) -> bool:
        def account(schedule: Schedule) -> object:
            # Once the loader is asked for real, it may do other work for other answers.
            work = None if schedule.asks else behaviour(schedule.work, schedule.changes)
            return schedule.outline(), work

        return all(account(other) == account(schedules[0]) for other in schedules[1:])


def _fate(schedule: Schedule, name: str) -> object:
    return schedule.keys([name]), schedule.needs.get(name), name in schedule.replayed
