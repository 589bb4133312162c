"""A thousand simulated agents on the real rendezvous, which runs in a process of its own.

Each has its own TLS connection and sends real messages, but moves no weights. Half of them are
trainer ranks and half are replicas, which report that they serve a version as soon as they hear.
"""

import asyncio
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import grpc

from benchmarks.figures import Figure, Findings
from kuberefit.rendezvous import client
from kuberefit.v1 import rendezvous_pb2 as pb
from kuberefit.wire import protocol
from kuberefit.wire.address import Address

TRAINERS = REPLICAS = 500
PATIENCE = 120


class Agent:
    def __init__(self, name: str, state: pb.AgentState) -> None:
        self.name, self.state = name, state
        self.view = pb.View()
        self.heard_at: dict[int, float] = {}
        self._outbox: asyncio.Queue[pb.JoinRequest] = asyncio.Queue()
        self._outbox.put_nowait(pb.JoinRequest(hello=pb.Hello(agent=name, pod=name), state=state))

    def tell(self) -> None:
        self._outbox.put_nowait(pb.JoinRequest(state=self.state))

    async def run(self, address: Address) -> None:
        options = [*client.OPTIONS, ("grpc.ssl_target_name_override", protocol.SERVER_NAME)]
        credentials = grpc.ssl_channel_credentials(address.certificate)
        metadata = (
            ("authorization", protocol.bearer(address.token)),
            ("kuberefit-protocol", str(protocol.PROTOCOL)),
        )
        async with grpc.aio.secure_channel(address.target, credentials, options) as channel:
            join = channel.stream_stream(
                f"/{protocol.SERVICE}/Join",
                pb.JoinRequest.SerializeToString,
                pb.JoinResponse.FromString,
            )
            async for response in join(self._requests(), metadata=metadata, wait_for_ready=True):
                if response.HasField("view"):
                    self._hear(response.view)

    async def _requests(self):
        while True:
            try:
                async with asyncio.timeout(protocol.HEARTBEAT_SECONDS):
                    request = await self._outbox.get()
            except TimeoutError:
                request = pb.JoinRequest()
            yield request

    def _hear(self, view: pb.View) -> None:
        self.view = view
        for commit in view.commits:
            self.heard_at.setdefault(commit.version, time.monotonic())
        for local, seen in zip(self.state.replicas, view.replicas, strict=False):
            if seen.HasField("target") and seen.target != local.commit:
                local.commit.CopyFrom(seen.target)
                local.ranks[0].holds.CopyFrom(seen.target)
                local.complete = True
                self.tell()
        for publisher in self.state.publishers:
            unproved = view.publishers[self.name].unproved.manifest
            if unproved and publisher.proof.manifest != unproved:
                publisher.proof.manifest = unproved
                self.tell()


class TrainerAgent(Agent):
    def __init__(self, rank: int) -> None:
        name = f"trainer-{rank}"
        publisher = pb.PublisherState(instance=name, rank=rank, world_size=TRAINERS, run="run")
        super().__init__(name, pb.AgentState(publishers=[publisher]))

    @property
    def run_id(self) -> str:
        return self.view.publishers[self.name].run_id

    def publish(self, version: int) -> None:
        publisher = self.state.publishers[0]
        publisher.run_id = self.run_id
        del publisher.snapshots[:-1]
        publisher.snapshots.add(version=version, layout=f"{publisher.rank:032x}")
        self.tell()


def _replica(number: int) -> Agent:
    name = f"replica-{number}"
    local = pb.LocalReplicaState(group=name, ranks=[pb.RankState(instance=name, world_size=1)])
    return Agent(name, pb.AgentState(replicas=[local]))


async def _until(condition: Callable[[], object]) -> None:
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.1)


async def _announce(address_file: Path, rounds: int) -> list[float]:
    trainers = [TrainerAgent(rank) for rank in range(TRAINERS)]
    everyone = [*trainers, *map(_replica, range(REPLICAS))]
    await _until(address_file.exists)
    address = Address.parse(address_file.read_text())
    seconds = []
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(agent.run(address)) for agent in everyone]
        await _until(lambda: all(trainer.run_id for trainer in trainers))
        await _until(lambda: all(agent.view.replicas for agent in everyone[TRAINERS:]))
        for version in range(rounds + 1):
            await asyncio.sleep(1)
            start = time.monotonic()
            for trainer in trainers:
                trainer.publish(version)
            await _until(lambda: all(version in agent.heard_at for agent in everyone))  # noqa: B023
            seconds.append(max(agent.heard_at[version] for agent in everyone) - start)
        for task in tasks:
            task.cancel()
    return seconds


def thousand(rounds: int, progress: Callable[[str], None]) -> Findings:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with tempfile.TemporaryDirectory() as folder:
        address_file = Path(folder) / "address"
        command = [sys.executable, "-m", "kuberefit", "rendezvous", "--address-file", address_file]
        with subprocess.Popen(command) as rendezvous:
            try:
                first, *later = asyncio.run(_announce(address_file, rounds))
            finally:
                rendezvous.terminate()
    figures = [
        Figure("1,000 agents, a version is committed and announced", median(later), "s", 1),
        Figure("1,000 agents, the first version, with the round trip for its proof", first, "s"),
    ]
    return Findings(figures, {"first": first, "later": later})
