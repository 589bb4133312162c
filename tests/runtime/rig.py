"""A job in one process: a real rendezvous, real sidecars on real sockets, and toy weights."""

import time
from contextlib import ExitStack

import torch

from kuberefit import Client, Publisher, Receiver, Rendezvous, Shard
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.runtime.agent import Agent, Place
from kuberefit.runtime.sidecar import Sidecar
from kuberefit.v1.fleet_pb2 import Policy
from kuberefit.wire.address import Address

POISON = -1.0
WAIT = 60


def weights(version, rows=12, run=0):
    """Every element has its own value, which changes with the version and the run."""
    shapes = {"by_rows": (rows, 16), "by_columns": (rows, 16), "norm": (16,)}
    return {
        name: torch.arange(torch.Size(shape).numel(), dtype=torch.float32).reshape(shape)
        + (n * 0.25 + version * 1000 + run * 100_000)
        for n, (name, shape) in enumerate(shapes.items())
    }


class Engine(torch.nn.Module):
    """One rank of a tensor-parallel engine."""

    def __init__(self, rank=0, size=1, rows=12):
        super().__init__()
        self.rank, self.size = rank, size
        for name, full in weights(0, rows).items():
            poisoned = torch.full_like(self.part(name, full), POISON).contiguous()
            self.register_parameter(name, torch.nn.Parameter(poisoned, requires_grad=False))

    def part(self, name, full):
        return (
            full if name == "norm" else full.chunk(self.size, int(name == "by_columns"))[self.rank]
        )

    def load_weights(self, pairs):
        for name, full in pairs:
            getattr(self, name).copy_(self.part(name, full))

    def holds(self, full):
        return all(
            torch.equal(p, self.part(name, full[name])) for name, p in self.named_parameters()
        )

    @property
    def untouched(self):
        return all(bool((p == POISON).all()) for p in self.parameters())


def row_shards(full, rank, size):
    shards = {}
    for name, tensor in full.items():
        start, stop = (len(tensor) * n // size for n in (rank, rank + 1))
        shards[name] = Shard(tensor[start:stop], (start,) + (0,) * (tensor.ndim - 1), tensor.shape)
    return shards


class Trainer:
    def __init__(self, job, size, rows, seed, options):
        self.rows, self.seed, self.full = rows, seed, weights(0, rows, seed)
        self.ranks = [
            job.publisher(
                lambda rank=rank: row_shards(self.full, rank, size),
                rank=rank,
                world_size=size,
                **options,
            )
            for rank in range(size)
        ]

    def publish(self, version, full=None):
        for name, tensor in (full or weights(version, self.rows, self.seed)).items():
            self.full[name].copy_(tensor)
        for rank in self.ranks:
            rank.publish(version)

    def wait(self, version, timeout=WAIT, **options):
        outcomes = [rank.wait(version, timeout, **options) for rank in self.ranks]
        return outcomes[0]

    def close(self):
        for rank in self.ranks:
            rank.close()


class Pod:
    def __init__(self, job, name, **options):
        self._job, self._name, self._options = job, name, options
        self.folder = job.folder / name
        self.address = f"unix://{self.folder}/s"
        self.agent = None
        self.start()

    def start(self):
        options = dict(self._options)
        place = Place(Address.parse(self._job.address), self._name, options.pop("replica", ""))
        self.agent = Agent(place, folder=self.folder, **options)
        self._sidecar = Sidecar(self.agent, self.folder / "s")

    def close(self):
        if self.agent:
            self._sidecar.close()
            self.agent.close()
            self.agent = None

    @property
    def ready(self):
        return not self.agent.problem("inference")


class Job(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.rendezvous = Rendezvous()
        self.callback(lambda: self.rendezvous.close())
        self.address = self.rendezvous.address
        self.client = self.enter_context(Client(self.address))

    def restart_rendezvous(self):
        self.rendezvous.close()
        address = Address.parse(self.address)
        self.rendezvous = Rendezvous(port=address.port, token=address.token)

    def set_policy(self, **fields):
        with RendezvousClient(Address.parse(self.address)) as connection:
            connection.set_policy(Policy(**fields))

    def pod(self, name, **options):
        pod = Pod(self, name, **options)
        self.callback(pod.close)
        return pod

    def publisher(self, source, **options):
        options = {"rendezvous": self.address, "transport": "memory"} | options
        return self.enter_context(Publisher(source, **options))

    def receiver(self, model, **options):
        options = {"rendezvous": self.address, "transport": "memory"} | options
        return self.enter_context(Receiver(model, **options))

    def trainer(self, size=1, rows=12, seed=0, **options):
        return Trainer(self, size, rows, seed, options)

    def engine(self, rank=0, size=1, rows=12, **options):
        model = Engine(rank, size, rows)
        return model, self.receiver(model, rank=rank, world_size=size, **options)

    def replica(self, name):
        return next(replica for replica in self.client.status().replicas if replica.name == name)


def eventually(condition, timeout=WAIT):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.005)
    return result
