"""A job in one process: a real rendezvous, real sidecars on real sockets, and toy weights."""

import ctypes
import threading
import time
from contextlib import ExitStack

import torch

from kuberefit import Client, Publisher, Receiver, RefitError, Rendezvous, Shard
from kuberefit.agent.drivers import Installed, StillServing
from kuberefit.agent.loop import Agent
from kuberefit.agent.machines.pod import AgentSettings
from kuberefit.agent.sidecar import Sidecar
from kuberefit.inference.capture import capture
from kuberefit.inference.rank import EngineRank
from kuberefit.net.address import Address
from kuberefit.net.protocol import DEFAULT_SET
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.v1.fleet_pb2 import Policy
from tests.refit import hooks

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
        # The part of the rows that each rank publishes.
        self.parts = list(range(size))
        self.ranks = [
            job.publisher(
                lambda rank=rank: row_shards(self.full, self.parts[rank], size),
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

    @property
    def view(self):
        """What rank 0 has heard from the rendezvous."""
        return hooks.trainer_view(self.ranks[0])

    @property
    def patch_memory(self):
        """The bytes that rank 0 has allocated for patches."""
        return sum(arena.nbytes for arena in hooks.patch_log(self.ranks[0]).arenas)

    def silence(self, monkeypatch):
        hooks.silence(self.ranks[0], monkeypatch)


class Steps:
    """Versions 1, 2, 3 and so on, each with a share of the last one's elements changed."""

    def __init__(self, trainer):
        self.trainer, self.full, self.version = trainer, weights(1, trainer.rows), 0
        self._random = torch.Generator().manual_seed(0)

    def take(self, share=0.005):
        for tensor in self.full.values():
            tensor[torch.rand(tensor.shape, generator=self._random) < share] *= -1
        self.version += 1
        self.trainer.publish(self.version, self.full)
        return self.version


class Pod:
    def __init__(self, job, name, **options):
        self._job, self._name, self._options = job, name, options
        self.folder = job.folder / name
        self.address = f"unix://{self.folder}/s"
        self.agent = None
        self.start()

    def start(self):
        options = dict(self._options)
        address = Address.parse(self._job.address)
        early = {"ready_before_weights": options.pop("ready_before_weights", False)}
        settings = AgentSettings(address, self._name, options.pop("replica", ""), **early)
        if "trigger" in options:
            options["triggers"] = {DEFAULT_SET: options.pop("trigger")}
        self.agent = Agent(settings, folder=self.folder, **options)
        self._sidecar = Sidecar(self.agent, self.folder / "s")

    def close(self):
        if self.agent:
            self._sidecar.close()
            self.agent.close()
            self.agent = None

    @property
    def ready(self):
        return not self.agent.why_not_ready("inference")

    def set_trigger(self, revision):
        self.agent.set_triggers({DEFAULT_SET: revision})

    def failures(self, reason):
        registry = self.agent.metrics.registry
        return registry.get_sample_value("kuberefit_failures_total", {"reason": reason}) or 0

    @property
    def pulled_bytes(self):
        """Of the attempts that have ended."""
        (metric,) = self.agent.metrics.pulled_bytes.collect()
        return sum(each.value for each in metric.samples if each.name.endswith("_total"))

    @property
    def staged_tiles(self):
        """The address of each tile in the staging of its one replica."""
        return self.staging_arena.addresses(hooks.staged(self.agent).tiling.offsets)

    @property
    def staging_arena(self):
        return hooks.staged(self.agent).arena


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
        if options.get("world_size", 1) != 1:
            options.setdefault("run", "run")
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


class Gate:
    """Holds whoever calls it for the nth time, until it is opened."""

    def __init__(self, job, nth=1):
        self.reached, self.opened, self._left = threading.Event(), threading.Event(), nth
        job.callback(self.opened.set)

    def __call__(self, *_):
        self._left -= 1
        if self._left == 0:
            self.reached.set()
            assert self.opened.wait(WAIT)


class OneByOne:
    """A driver that has `install_one`, which returns the seconds of its pause."""

    def install(self, commits, policy, timeout):
        seconds, errors = 0, {}
        for commit in commits:
            try:
                seconds += self.install_one(commit, policy, timeout)
            except RefitError as error:
                errors[commit.weight_set] = error
        return Installed(seconds, errors)


class DrivenEngine(OneByOne):
    """A stand-in for vLLM, which its sidecar pauses. Each hook runs at its step of an install."""

    def __init__(self, job):
        self.model, self.installs = Engine(), 0
        self.paused = self.loaded = lambda: None
        self.awake = lambda: True
        job.set_policy(engine="vllm")
        self.pod = job.pod("e", make_driver=lambda *_: self)
        options = {"rendezvous": self.pod.address, "transport": "memory", "control": "engine"}
        self.rank = EngineRank(lambda catalog: capture(self.model, None, catalog), **options)
        job.callback(self.rank.close)

    def install_one(self, commit, policy, timeout):
        self.installs += 1
        began = time.monotonic()
        self.paused()
        try:
            self.rank.update(commit.version, timeout)
        except RefitError as error:
            raise (error if self.rank.version is None else StillServing(error)) from None
        self.loaded()
        return time.monotonic() - began


def is_waiting(receiver):
    """Whether one of its calls has asked for a version."""
    return hooks.agreement(receiver).state.ask.HasField("version")


def known_failure(receiver):
    """Why the target cannot be staged, as far as this rank has heard."""
    return hooks.agreement(receiver).view.failure.reason


def flip(address):
    ctypes.c_uint8.from_address(int(address)).value ^= 1


def eventually(condition, timeout=WAIT):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.005)
    return result
