"""The directory's work as the job grows, counted in calls of Python functions."""

import sys
from collections import Counter

import pytest

from kuberefit.rendezvous.directory.directory import Directory
from kuberefit.rendezvous.directory.relay import MAX_DEPTH
from kuberefit.v1.fleet_pb2 import Policy
from tests.simulation.engines import Driven, Place
from tests.simulation.ranks import TrainerRank
from tests.simulation.world import World


class Job(World):
    """A world with no faults, and with any number of trainer ranks and driven replicas."""

    def __init__(self, trainers=1, replicas=1, ranks=1, max_unavailable=""):
        self._shape = trainers, replicas, ranks, max_unavailable
        super().__init__(seed=0)

    def _populate(self):
        trainers, replicas, ranks, max_unavailable = self._shape
        self.server.directory.set_policy(Policy(engine="vllm", max_unavailable=max_unavailable))
        homes = [Place(self, f"trainer-{n}") for n in range(trainers)]
        self.ranks = [
            TrainerRank(self, home, rank=n, world_size=trainers) for n, home in enumerate(homes)
        ]
        self.replicas = [Driven(self, f"replica-{n}") for n in range(replicas)]
        for replica in self.replicas:
            replica.start([Place(self, replica.name, replica)] * ranks)

    def is_bad(self, commit):
        return False

    def can_pull(self, pod, commit):
        return True

    def refit(self, version):
        for rank in self.ranks:
            rank.publish(version)
        for _ in range(10_000):
            self.clock.run(0.1)
            if all(replica.serves and replica.serves[1] == version for replica in self.replicas):
                self.clock.run(1)
                return
        pytest.fail("it is stuck")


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
        parents = {p.id: p.machine.news.view.replicas[0].route.parent.contact.agent for p in pods}
        for agent in parents:
            depths.append(-1)
            while agent:
                agent, depths[-1] = parents[agent], depths[-1] + 1
    assert max(depths) == MAX_DEPTH
