"""A trainer rank and an engine rank, as the benchmark's worker processes hold them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import xxhash

from kuberefit.geometry.box import Box
from kuberefit.tools.bench.steps import Steps, random_weights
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
