"""A job of any size in which nothing fails."""

import pytest

from kuberefit.v1.fleet_pb2 import Policy
from tests.simulation.engines import Driven, Place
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
