"""The simulation's pods, with their real state machines, on the real clock."""

import asyncio
import itertools
import random
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

from benchmarks.fleet.calls import Channel, Session
from benchmarks.fleet.model import Model
from kuberefit.client import CALL_SECONDS
from kuberefit.net.address import Address
from kuberefit.net.documents import encode_edges
from kuberefit.v1 import rendezvous_pb2 as pb
from kuberefit.v1.documents_pb2 import Document
from kuberefit.v1.fleet_pb2 import Commit, Policy
from tests.simulation.engines import Driven, Place
from tests.simulation.pod import Pod
from tests.simulation.ranks import EngineRank, TrainerRank

RANKS_PER_REPLICA = 8
# The least and the most that each thing takes in a pod.
SECONDS = {
    "pipe": (0, 0.002),
    "job": (0, 0.02),
    "pull": (0.3, 1.0),
    "pause": (0.01, 0.05),
    "install": (0.05, 0.1),
}
# From a commit until a sidecar has its trigger, by way of the API server.
TRIGGER_SECONDS = (0.01, 0.1)


@dataclass(frozen=True)
class Shape:
    """Each trainer rank has an agent of its own, and each replica has one that drives it."""

    trainers: int
    replicas: int
    model: Model = field(default_factory=Model)
    max_unavailable: str = ""


class Clock:
    """The event loop's, as the simulation's pods use one."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.after = self._loop.call_later

    @property
    def now(self) -> float:
        return self._loop.time()


class Job:
    """The pods' world, and their operator. It ends when a task fails, as when one is dropped."""

    Pod, EngineRank = Pod, EngineRank

    def __init__(
        self, shape: Shape, address: Address, tasks: asyncio.TaskGroup, exits: AsyncExitStack
    ) -> None:
        self.address, self.exits, self._shape, self._tasks = address, exits, shape, tasks
        self.clock, self.numbers, self._random = Clock(), itertools.count(), random.Random(0)
        self.edges = Document(edges=encode_edges(shape.model.edges(RANKS_PER_REPLICA)))
        # The bytes that the rendezvous has sent, by call.
        self.received: Counter[str] = Counter()
        self._running: list[asyncio.Task[None]] = []
        self._proof: asyncio.Task[None] | None = None
        self._ranks: dict[TrainerRank, Channel] = {}
        self._engines: list[Place] = []

    async def join(self) -> None:
        async def fail(error: BaseException) -> None:
            raise error

        # The pods run in the loop's callbacks, whose errors would only be logged.
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda _, about: self.start(fail(about["exception"])))
        self.start(self._operate())
        for n in range(self._shape.trainers):
            place = Place(self, f"trainer-{n:04}-7c9f6d5b8-x2x4q")
            rank = TrainerRank(self, place, rank=n, world_size=self._shape.trainers, run="run")
            self._ranks[rank] = Channel(self)
            await asyncio.sleep(0)
        for n in range(self._shape.replicas):
            replica = Driven(self, f"vllm-{n:04}-7c9f6d5b8-x2x4q")
            self._engines.append(place := Place(self, replica.name, replica))
            place.pod.machine.set_triggers({"": 0})
            replica.start([place] * RANKS_PER_REPLICA)
            await asyncio.sleep(0)
        while not all(rank.view.run_id for rank in self._ranks):
            await asyncio.sleep(0.1)

    async def refit(self, version: int) -> None:
        """Every trainer rank publishes, and waits until the fleet serves the version."""

        async def publish(rank: TrainerRank, channel: Channel) -> None:
            await asyncio.sleep(self.seconds("install"))
            rank.publish(version)
            request = pb.WaitRequest(version=version, state="serving", publisher=rank.instance)
            request.min_replicas, request.timeout_seconds = self._shape.replicas, CALL_SECONDS
            while not (response := await channel.call("unary_unary", "Wait", request)).reached:
                if response.failure.reason:
                    raise RuntimeError(response.failure.message)

        await asyncio.gather(*itertools.starmap(publish, self._ranks.items()))

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        self._running.append(self._tasks.create_task(work))

    def stop(self) -> None:
        for task in self._running:
            task.cancel()

    async def prove(self) -> None:
        """Once for all agents, on a thread that shares the GIL with all their heartbeats."""
        work = self._shape.model.prove, self._shape.trainers
        self._proof = self._proof or asyncio.create_task(asyncio.to_thread(*work))
        await self._proof

    async def _operate(self) -> None:
        channel, policy = Channel(self), Policy(engine="vllm")
        policy.max_unavailable = self._shape.max_unavailable
        await channel.call("unary_unary", "SetPolicy", pb.SetPolicyRequest(policy=policy))
        async for response in channel.call("unary_stream", "Watch", pb.WatchRequest()):
            if (revision := response.fleet.latest.revision) > policy.target_revision:
                policy.target_revision = revision
                await channel.call("unary_unary", "SetPolicy", pb.SetPolicyRequest(policy=policy))
                for pod in (place.pod for place in self._engines):
                    trigger = pod.event, pod.machine.set_triggers, {"": revision}
                    self.clock.after(self._random.uniform(*TRIGGER_SECONDS), *trigger)

    # What the simulation's pods ask. Nothing fails here.

    def connect(self, pod: Pod) -> Session:
        return Session(self, pod)

    def seconds(self, what: str) -> float:
        return self._random.uniform(*SECONDS[what])

    def pull(self, pod: Pod, landed: Callable[[], None]) -> None:
        self.clock.after(self.seconds("pull"), landed)

    def is_bad(self, commit: Commit) -> bool:
        return False

    def broke(self, replica: Driven) -> bool:
        """The length of a pause is not judged, since all pods share one core."""
        return True

    def in_doubt(self, replica: Driven) -> bool:
        return False

    note_pull: Callable[..., None] = lambda *_: None
    inspect: Callable[..., None] = lambda *_: None
