"""A job of any size in which nothing fails."""

import pytest

from kuberefit.v1.fleet_pb2 import Policy
from tests.simulation.engines import Driven, Place, Replica
from tests.simulation.pod import Pod
from tests.simulation.ranks import EngineRank, TrainerRank
from tests.simulation.world import World


class Job(World):
    """A world with no faults, and with any number of trainer ranks and driven replicas."""

    Pod, EngineRank = Pod, EngineRank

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

    def refit(self, version):
        for rank in self.ranks:
            rank.publish(version)
        for _ in range(10_000):
            self.clock.run(0.1)
            if all(replica.serves and replica.serves[1] == version for replica in self.replicas):
                self.clock.run(1)
                return
        pytest.fail("it is stuck")


class Crowd(World):
    """Some weight sets with some replicas of each. All trainers share a pod, as all engines do."""

    Pod, EngineRank = Pod, EngineRank

    def __init__(self, sets=1, replicas=1):
        self._shape, self.version = (sets, replicas), 0
        super().__init__(seed=0)

    def _populate(self):
        home, machine = Place(self, "trainers"), Place(self, "engines")
        names = [f"set-{n}" for n in range(self._shape[0])]
        self.ranks = [TrainerRank(self, home, world_size=1, weight_set=name) for name in names]
        self.replicas = [
            Replica(self, f"replica-{n}", name) for name in names for n in range(self._shape[1])
        ]
        for replica in self.replicas:
            replica.start([machine])
        self.clock.run(1)

    def is_bad(self, commit):
        return False

    def step(self, sets=None):
        """Refits the first few sets, or all."""
        self.version += 1
        ranks = self.ranks[:sets]
        names = {rank.identity.weight_set for rank in ranks}
        engines = [each.ranks[0] for each in self.replicas if each.weight_set in names]
        for rank in ranks:
            rank.publish(self.version)
        for engine in engines:
            engine.update(self.version, 60, lambda raised: None)
        for _ in range(600):
            self.clock.run(0.1)
            if all(engine.claims and engine.claims[1] == self.version for engine in engines):
                self.clock.run(1)
                return
        pytest.fail("it is stuck")
