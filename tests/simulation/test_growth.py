"""The directory's work as the job grows, counted in calls of Python functions."""

import sys
from collections import Counter

import pytest

from kuberefit.rendezvous.directory.directory import Directory
from kuberefit.rendezvous.directory.tree import MAX_DEPTH
from tests.simulation import links
from tests.simulation.steady import Job


@pytest.fixture
def work(monkeypatch):
    """Counts the states that the directory hears, and the calls that it makes for them."""
    counts, hear = Counter(), Directory.hear

    def counted(directory, session, request):
        if request.HasField("state"):
            counts["states"] += 1
            sys.setprofile(lambda *_: counts.update(calls=1))
        try:
            hear(directory, session, request)
        finally:
            sys.setprofile(None)

    monkeypatch.setattr(Directory, "hear", counted)
    return counts


@pytest.mark.parametrize(
    ("grows", "shape"),
    [("trainers", {}), ("replicas", {}), ("replicas", {"max_unavailable": "1"})],
    ids=["trainer ranks", "replicas", "replicas that take turns"],
)
def test_four_times_the_job_takes_about_four_times_the_work(work, grows, shape):
    def calls(count):
        work.clear()
        job = Job(**{grows: count}, **shape)
        for version in (1, 2):
            job.refit(version)
        return work["calls"]

    assert 2 < calls(64) / calls(16) < 5


def test_a_pod_of_eight_ranks_tells_the_rendezvous_little_more_than_a_pod_of_one(work):
    def states(ranks):
        job = Job(replicas=4, ranks=ranks)
        job.refit(1)
        work.clear()
        job.refit(2)
        return work["states"]

    assert states(8) < 1.5 * states(1)


def test_the_relay_tree_stays_shallow_when_relays_die():
    job = Job(replicas=60)
    job.refit(1)
    job.seconds = lambda what: 5 if what == "pull" else 0.001
    job.ranks[0].publish(2)
    job.clock.run(0.5)
    depths = []
    for replica in job.random.sample(job.replicas, 30):
        replica.places[0].kill_sidecar()
        job.clock.run(0.05)
        pods = [each.places[0].pod for each in job.replicas if each.places[0].pod.alive]
        parents = {p.id: p.machine.inputs.view.replicas[0].route.parent.contact.agent for p in pods}
        for agent in parents:
            depths.append(-1)
            while agent:
                agent, depths[-1] = parents[agent], depths[-1] + 1
    assert max(depths) == MAX_DEPTH


def test_a_relay_feeds_at_most_two_so_a_large_fleet_takes_about_twice_one_pull():
    (_, one), (_, many) = links.times(1), links.times(100)
    assert 1 < many / one < 2
