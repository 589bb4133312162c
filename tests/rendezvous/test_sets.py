"""Weight sets come and go, and one costs nothing in the others."""

import gc
import subprocess
import sys
from itertools import count

import pytest

from kuberefit.rendezvous.directory import directory
from kuberefit.rendezvous.observers import Watch
from kuberefit.v1.fleet_pb2 import Commit
from tests.rendezvous.scripted import Agent, Engine, Job, Store, Trainer


@pytest.fixture
def job():
    return Job()


def test_a_set_with_nothing_in_it_goes(job):
    Store(job)
    parties = Trainer(job, weight_set="a"), Engine(job, name="b")
    assert len(job.directory.sets) == 3
    for party in parties:
        party.agent.lose_stream()
    assert list(job.directory.sets) == [""]


def test_a_set_too_many_is_refused_alone_until_one_that_nobody_holds_makes_room(job, monkeypatch):
    monkeypatch.setattr(directory, "MAX_WEIGHT_SETS", 2)
    default, done = Trainer(job), Trainer(job, weight_set="done")
    done.publish(1)
    extras = Trainer(job, default.agent, weight_set="x"), Engine(job, agent=default.agent, name="x")
    assert all("no room for x" in extra.view.dismissal.message for extra in extras)
    default.publish(1)
    assert job.wait(1, "committed").reached
    done.agent.lose_stream()
    Trainer(job, weight_set="y").publish(1)
    assert list(job.fleet().weight_sets) == ["y"]
    assert job.fleet("y").latest.revision == 2, "a name that is used again could repeat a revision"


def test_a_watch_is_told_only_of_the_sets_that_change_or_go(job):
    trainers = [Trainer(job, weight_set=name) for name in "abc"]
    watch, of_old_release = (Watch(job.directory, partial) for partial in (True, False))
    assert sorted(watch.take().fleet.weight_sets) == ["a", "b", "c"] and of_old_release.take()
    trainers[0].publish(1)
    trainers[1].agent.lose_stream()
    watch.touched = of_old_release.touched = job.directory.touched
    news = watch.take()
    assert (list(news.fleet.weight_sets), news.gone_sets) == (["a"], ["b"])
    assert of_old_release.take().fleet == job.fleet() and watch.take() is None


class Pods:
    """A trainer's sidecar, an engine's and a store, with a part of each in every weight set."""

    def __init__(self, sets=1, replicas=1, revisions=1):
        self.job = job = Job()
        self._revisions, self._versions = revisions, count(1)
        trainers, engines, self.store = Agent(job), Agent(job), Store(job)
        self.names = [f"set {number}" for number in range(sets)]
        self._trainers = {name: Trainer(job, trainers, weight_set=name) for name in self.names}
        self._engines = {
            name: [Engine(job, f"engine {n}", engines, name) for n in range(replicas)]
            for name in self.names
        }
        self._stored = {name: [] for name in self.names}
        for name in self.names * (revisions + 1):
            self.refit(name)

    def refit(self, name):
        self._trainers[name].publish(next(self._versions))
        for engine in self._engines[name]:
            engine.install()
        commit = Commit.FromString(self._engines[name][0].rank.holds.SerializeToString())
        self._stored[name] = [*self._stored[name], commit][-self._revisions :]
        self.store.list(*self._stored[name], name=name)

    def cost(self):
        """Of one set's version: calls in the directory's code, and the bytes of all views."""
        calls, heard = count(), sum(agent.bytes_heard for agent in self.job.agents)
        sys.setprofile(lambda frame, *_: "/directory/" in module_of(frame) and next(calls))
        try:
            self.refit(self.names[0])
        finally:
            sys.setprofile(None)
        return next(calls), sum(agent.bytes_heard for agent in self.job.agents) - heard


def module_of(frame):
    return frame.f_globals["__name__"].replace(".", "/")


@pytest.mark.parametrize(("grows", "most"), [("sets", 1.05), ("replicas", 13), ("revisions", 13)])
def test_a_version_costs_no_more_for_other_sets_and_grows_no_faster_than_the_rest(grows, most):
    small, large = Pods(**{grows: 4}).cost(), Pods(**{grows: 40}).cost()
    for less, more in zip(small, large, strict=True):
        assert 0 < more <= most * less


def objects_gained_in_100_rounds():
    pods = Pods(sets=2)

    def objects_after(rounds):
        for _ in range(rounds):
            pods.refit(pods.names[0])
            passing = Trainer(pods.job)
            passing.publish(1)
            passing.exit()
            passing.agent.lose_stream()
            pods.job.agents.remove(passing.agent)
        gc.collect()
        return len(gc.get_objects())

    warm = objects_after(60)  # By then, the ledger's history has filled.
    return objects_after(100) - warm


def test_the_directory_keeps_nothing_of_versions_and_runs_that_have_gone():
    """It counts in a new process, where no other test's threads make or free objects."""
    script = f"from {__name__} import objects_gained_in_100_rounds as count; print(count())"
    assert int(subprocess.check_output([sys.executable, "-c", script], text=True)) < 10
