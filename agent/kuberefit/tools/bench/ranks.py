"""A trainer rank and an engine rank, as the benchmark's worker processes hold them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import xxhash

from kuberefit.geometry.box import Box
from kuberefit.tools.bench.workload import Workload, share
from kuberefit.trainers.shard import Shard

Boxes = Mapping[str, Box]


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
        """What it holds of the boxes of a rank on the other side."""
        for name, (box, tensor) in self.held.items():
            if both := box.intersect(theirs[name]):
                yield name, both, tensor[both.within(box)]

    def digests(self, others: Sequence[Boxes]) -> list[dict[str, int]]:
        return [{name: _digest(part) for name, _, part in self.common(each)} for each in others]


def _digest(tensor: torch.Tensor) -> int:
    data = tensor.to(torch.bfloat16).contiguous().view(torch.uint8).numpy()
    return xxhash.xxh3_64_intdigest(data.data)


class ShardedTrainer(Rank):
    """Holds rows of every weight, as FSDP does. Each step changes that fraction of the elements."""

    def __init__(self, rank: int, size: int, workload: Workload, changing: float = 1.0) -> None:
        self.rank, self.size, self.workload = rank, size, workload
        self._changing = changing
        torch.manual_seed(rank)
        self.held = {}
        for name, weight in workload.weights.items():
            box = share(weight.shape, 0, rank, size)
            words = torch.empty(-(-box.volume // 4), dtype=torch.int64).random_()
            bits = words.view(torch.int16)[: box.volume].bitwise_and_(0x3FFF)
            self.held[name] = OwnPart(box, bits.view(torch.bfloat16).view(box.shape))

    def weights(self) -> Mapping[str, Shard | torch.Tensor]:
        full = self.workload.weights
        return {
            name: Shard(t, box.offset, full[name].shape) for name, (box, t) in self.held.items()
        }

    def step(self) -> None:
        for _, tensor in self.held.values():
            bits = tensor.view(-1).view(torch.int16)
            if self._changing == 1:
                bits.add_(1)
            else:
                bits[torch.randint(len(bits), (round(len(bits) * self._changing),))] += 1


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


class _Slot(NamedTuple):
    """Which box of a weight an engine rank needs, and the parameter's rows that take it."""

    box: Box
    parameter: str
    rows: slice


class Model(torch.nn.Module):
    """An engine rank's module. Like vLLM's, it fuses weights and loads by `weight_loader`."""

    def __init__(self, workload: Workload, rank: int, size: int) -> None:
        super().__init__()
        self.slots: dict[str, _Slot] = {}
        rows: dict[str, int] = defaultdict(int)
        shapes = {}
        for name, (shape, parameter, split) in workload.weights.items():
            box, start = share(shape, split, rank, size), rows[parameter]
            rows[parameter] += box.shape[0]
            self.slots[name] = _Slot(box, parameter, slice(start, rows[parameter]))
            shapes[parameter] = (rows[parameter], *box.shape[1:])
        for name, shape in shapes.items():
            weight = torch.nn.Parameter(torch.zeros(shape, dtype=torch.bfloat16), False)
            vars(weight)["weight_loader"] = _load
            self.register_parameter(name, weight)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        for name, tensor in weights:
            slot = self.slots[name]
            parameter = getattr(self, slot.parameter)
            parameter.weight_loader(parameter, tensor, slot)


def _load(parameter: torch.Tensor, tensor: torch.Tensor, slot: _Slot) -> None:
    for dim, (start, length) in enumerate(zip(*slot.box, strict=True)):
        tensor = tensor.narrow(dim, start, length)
    parameter.data[slot.rows].copy_(tensor)
