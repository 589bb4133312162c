"""A trainer rank and an engine rank, as the benchmark's worker processes hold them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from kuberefit.cli.bench.workload import Workload, share
from kuberefit.tiles import accelerators
from kuberefit.tiles.boxes import Box
from kuberefit.trainer.sources.shard import Shard

# In elements. Long enough that a processor cannot learn where the changes are.
_BLOCK = 1 << 22
Boxes = Mapping[str, Box]


def random_weights(shape: tuple[int, ...], device: str = "cpu") -> torch.Tensor:
    """Make bfloat16 weights of either sign, from 1/128 to 2 in size.

    That is over 15,000 representable values away from both zero and infinity. Steps go up or down
    at random by one or two of them, so they reach neither, and make no NaN.
    """
    count = torch.Size(shape).numel()
    words = torch.empty(-(-count // 4), dtype=torch.int64, device=device).random_()
    bits = words.view(torch.int16)[:count].bitwise_and_(~0x7C00).bitwise_or_(0x3C00)
    return bits.view(torch.bfloat16).view(shape)


class Steps:
    """Stands in for an optimizer: each step moves the low bits of `percent` of the elements.

    Drawing millions of distinct places takes longer than a refit. So they are drawn once for each
    length of block, and every step adds that pattern to every block at a new random rotation.
    """

    def __init__(self, tensors: Iterable[torch.Tensor], percent: float, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._blocks = [
            block for tensor in tensors for block in tensor.view(-1).view(torch.int16).split(_BLOCK)
        ]
        lengths = sorted({len(block) for block in self._blocks})
        self._devices = {block.device for block in self._blocks}
        self._patterns = {n: self._pattern(n, percent).to(self._blocks[0].device) for n in lengths}

    def take(self) -> None:
        for block in self._blocks:
            first = int(self._random.integers(len(block)))
            block.add_(self._patterns[len(block)][first : first + len(block)])
        accelerators.synchronize(self._devices)

    def _pattern(self, length: int, percent: float) -> torch.Tensor:
        """Draw the changes to one block, twice over, so that each rotation is a slice."""
        count = round(length * percent / 100)
        pattern = np.zeros(length, np.int16)
        places = self._random.choice(length, count, replace=False)
        pattern[places] = self._random.choice([-2, -1, 1, 2], count)
        return torch.from_numpy(pattern).repeat(2)


class OwnPart(NamedTuple):
    """The part of a weight that a rank holds, and where it lies in the full tensor."""

    box: Box
    tensor: torch.Tensor


class Rank:
    """One process of either side. `held` has its part of each weight, by name."""

    rank: int
    size: int
    held: dict[str, OwnPart]

    def boxes(self) -> Boxes:
        return {name: box for name, (box, _) in self.held.items()}

    def common(self, theirs: Boxes) -> Iterator[tuple[str, Box, torch.Tensor]]:
        """Yield what this rank holds of the boxes of a rank on the other side."""
        for name, (box, tensor) in self.held.items():
            if both := box.intersect(theirs[name]):
                yield name, both, tensor[both.within(box)]

    def wipe(self) -> None:
        for _, tensor in self.held.values():
            tensor.zero_()

    def digests(self, others: Sequence[Boxes]) -> list[dict[str, int]]:
        return [{name: _digest(part) for name, _, part in self.common(each)} for each in others]


def _digest(tensor: torch.Tensor) -> int:
    data = tensor.cpu().to(torch.bfloat16).contiguous().view(torch.uint8).numpy()
    return xxhash.xxh3_64_intdigest(data.data)


class ShardedTrainer(Rank):
    """A trainer rank that holds rows of every weight, as FSDP does."""

    def __init__(self, rank: int, size: int, workload: Workload) -> None:
        self.rank, self.size, self.workload = rank, size, workload
        self.sparse = workload.sparse
        torch.manual_seed(rank)
        boxes = {name: share(w.shape, 0, rank, size) for name, w in workload.weights.items()}
        self.held = {
            name: OwnPart(box, random_weights(box.shape, workload.device))
            for name, box in boxes.items()
        }
        self._steps = Steps((t for _, t in self.held.values()), workload.changed_percent, rank)

    def weights(self) -> Mapping[str, Shard | torch.Tensor]:
        full = self.workload.weights
        return {
            name: Shard(t, box.offset, full[name].shape) for name, (box, t) in self.held.items()
        }

    def step(self) -> None:
        self._steps.take()


class ShardedEngine(Rank):
    """One tensor-parallel rank. Every `size` workers make a replica."""

    def __init__(self, worker: int, _: int, workload: Workload, size: int) -> None:
        self.replica, self.rank = divmod(worker, size)
        self.size, self.workload = size, workload
        model = Model(workload, self.rank, size)
        self.model: torch.nn.Module = model
        self.held = {
            name: OwnPart(slot.box, model.get_parameter(slot.parameter).data[slot.rows])
            for name, slot in model.slots.items()
        }

    def with_new_model(self) -> "ShardedEngine":
        return ShardedEngine(self.replica * self.size + self.rank, 0, self.workload, self.size)


class _Destination(NamedTuple):
    """Which box of a weight an engine rank needs, and the parameter's rows that take it."""

    box: Box
    parameter: str
    rows: slice


class Model(torch.nn.Module):
    """An engine rank's module. Like vLLM's, it fuses weights and loads by `weight_loader`."""

    def __init__(self, workload: Workload, rank: int, size: int) -> None:
        super().__init__()
        self.slots: dict[str, _Destination] = {}
        rows: dict[str, int] = defaultdict(int)
        shapes = {}
        for name, (shape, parameter, split) in workload.weights.items():
            box, start = share(shape, split, rank, size), rows[parameter]
            rows[parameter] += box.shape[0]
            self.slots[name] = _Destination(box, parameter, slice(start, rows[parameter]))
            shapes[parameter] = (rows[parameter], *box.shape[1:])
        for name, shape in shapes.items():
            zeros = torch.zeros(shape, dtype=torch.bfloat16, device=workload.device)
            weight = torch.nn.Parameter(zeros, False)
            vars(weight)["weight_loader"] = _load
            self.register_parameter(name, weight)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        for name, tensor in weights:
            slot = self.slots[name]
            parameter = getattr(self, slot.parameter)
            parameter.weight_loader(parameter, tensor, slot)


def _load(parameter: torch.Tensor, tensor: torch.Tensor, slot: _Destination) -> None:
    for dim, (start, length) in enumerate(zip(*slot.box, strict=True)):
        tensor = tensor.narrow(dim, start, length)
    parameter.data[slot.rows].copy_(tensor)
