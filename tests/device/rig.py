"""A trainer and an engine with their weights on the device, small enough for the interpreter."""

from concurrent.futures import ThreadPoolExecutor

import torch

from kuberefit import Shard
from tests.refit.rig import WAIT

SHAPES = {
    "rows": (16, 96),
    "columns": (8, 128),
    "transposed": (6, 24),
    "widened": (4, 10),
    "computed": (12,),
    "odd": (7,),
}
SNAPSHOTS, MODES = [True, "device", False], ["staged", "device", "direct"]
PLAIN = {name: SHAPES[name] for name in ("rows", "columns")}
NIXL, AUTO = {"transport": "nixl"}, {"transport": "auto"}


class Engine(torch.nn.Module):
    """One tensor-parallel rank, whose loader slices, transposes, casts and computes."""

    def __init__(self, device, rank=0, size=1, shapes=SHAPES):
        super().__init__()
        self.rank, self.size = rank, size
        for name, shape in shapes.items():
            like = self.part(name, torch.zeros(shape, dtype=torch.bfloat16))
            dtype = torch.float32 if name == "widened" else torch.bfloat16
            poisoned = torch.full(like.shape, -7.0, dtype=dtype).to(device)
            self.register_parameter(name, torch.nn.Parameter(poisoned, requires_grad=False))

    def part(self, name, full):
        if name in ("rows", "columns"):
            return full.chunk(self.size, int(name == "columns"))[self.rank]
        return full.T if name == "transposed" else full * 2 if name == "computed" else full

    def load_weights(self, pairs):
        for name, full in pairs:
            getattr(self, name).copy_(self.part(name, full))

    def holds(self, full):
        """Whether it has what its loader makes of the full tensors, bit for bit."""
        shapes = {name: tensor.shape for name, tensor in full.items()}
        expected = Engine("cpu", self.rank, self.size, shapes)
        expected.load_weights(full.items())
        return all(
            torch.equal(own.cpu().view(torch.uint8), right.view(torch.uint8))
            for own, right in zip(self.parameters(), expected.parameters(), strict=True)
        )


class Trainer:
    """Ranks that hold rows. "columns" has float32 master weights, and the rest bfloat16."""

    def __init__(self, job, device, size=1, shapes=SHAPES, **options):
        self._random, self.version = torch.Generator().manual_seed(0), 0
        self.full = {
            n: torch.randn(s, generator=self._random).bfloat16() for n, s in shapes.items()
        }
        self.shards = [self._shards(rank, size, device) for rank in range(size)]
        self.ranks = [
            job.publisher(shards, rank=rank, world_size=size, dtype=torch.bfloat16, **options)
            for rank, shards in enumerate(self.shards)
        ]

    def _shards(self, rank, size, device):
        shards = {}
        for name, full in self.full.items():
            start, stop = (len(full) * n // size for n in (rank, rank + 1))
            own = full[start:stop].to(torch.float32 if name == "columns" else full.dtype, copy=True)
            shards[name] = Shard(own.to(device), (start,) + (0,) * (full.ndim - 1), full.shape)
        return shards

    def step(self, share=0.01):
        """As an optimizer's, its work is still queued when publish() is called."""
        signs = {}
        for name, full in self.full.items():
            signs[name] = 1 - 2 * (torch.rand(full.shape, generator=self._random) < share).float()
            full *= signs[name]
        factors = [
            (shard.tensor, signs[name][shard.offset[0] :][: len(shard.tensor)].to(shard.tensor))
            for shards in self.shards
            for name, shard in shards.items()
        ]
        for tensor, factor in factors:
            tensor.mul_(factor)
        return self.publish()

    def publish(self):
        self.version += 1
        for rank in self.ranks:
            rank.publish(self.version)
        return self.version

    def wait(self):
        for rank in self.ranks:
            rank.wait(self.version, WAIT)

    def close(self):
        for rank in self.ranks:
            rank.close()


def engine(job, device, rank=0, size=1, shapes=SHAPES, **options):
    model = Engine(device, rank, size, shapes)
    return model, job.receiver(model, rank=rank, world_size=size, **options)


def install(receiver, version):
    """Returns the figures that the status gets, which are more than a Report has."""
    return receiver._rank.update(version, WAIT)


def refit(trainer, ranks, share=0.01):
    version = trainer.step(share)
    with ThreadPoolExecutor(len(ranks)) as pool:
        reports = list(pool.map(lambda rank: install(rank[1], version), ranks))
    trainer.wait()
    assert all(model.holds(trainer.full) for model, _ in ranks)
    return reports[0]


def warm(job, device, snapshot="device", mode="staged", shapes=PLAIN, **options):
    """After two versions, tiles are cut where the engine needs it."""
    trainer = Trainer(job, device, shapes=shapes, snapshot=snapshot, **NIXL, **options)
    rank = engine(job, device, shapes=shapes, mode=mode, **NIXL)
    for _ in range(2):
        refit(trainer, [rank])
    return trainer, rank
