"""Stand-ins for the ranks of both sides, under the checkpoint's names."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from kuberefit.errors import UnsupportedReshard
from kuberefit.geometry.box import Box
from kuberefit.geometry.catalog import Catalog, TensorSpec
from kuberefit.tools.plan.degrees import Degrees
from kuberefit.tools.plan.skeleton import Sharding
from kuberefit.trainers import dtensor, huggingface
from kuberefit.trainers.layout import LocalParts, Part, Values
from kuberefit.trainers.tracing import trace

# Every layer repeats the shapes of the first.
_parts = functools.cache(dtensor.parts)


@dataclass
class EngineShape:
    """A rank whose local tensors have no memory, and whose loader slices and copies."""

    tensors: dict[int, Tensor] = field(default_factory=dict)
    layouts: dict[str, LocalParts] = field(default_factory=dict)

    def model(self) -> nn.Module:
        return nn.ParameterList(self.tensors.values())

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        values = Values(self.tensors)
        for name, weight in weights:
            if layout := self.layouts.get(name):
                whole = Box.whole(layout.shape)
                for part in layout.parts:
                    wanted = weight if part.box == whole else weight[part.box.within(whole)]
                    values[part].copy_(wanted)


@dataclass
class PlannedRanks:
    catalog: Catalog
    trainers: list[list[tuple[str, Box]]]
    engines: list[EngineShape]


@dataclass
class _Local:
    """One share of one tensor, and the ranks of one side that have it."""

    engine: bool
    ranks: list[int]
    tensor: Tensor


def lay_out(model: Any, trainer: Degrees, inference: Degrees) -> PlannedRanks:
    sides = [Sharding(model, trainer, "--trainer"), Sharding(model, inference, "--inference")]
    locals_: list[_Local] = []
    layouts: dict[str, LocalParts] = {}
    first_names: dict[int, str] = {}
    ties = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if (first := first_names.setdefault(id(tensor), name)) != name:
            ties[name] = first
        parts = [
            part
            for engine, side in enumerate(sides)
            for part in _shares(side, name, tensor, bool(engine), locals_)
        ]
        layouts[name] = LocalParts(tensor.dtype, tuple(tensor.shape), tuple(parts))
    saved = _as_checkpoint(model, layouts)
    aliases = {name: to for name, to in ties.items() if name in saved and to in saved}
    specs = {
        name: TensorSpec(str(layout.dtype).removeprefix("torch."), layout.shape)
        for name, layout in saved.items()
        if name not in aliases
    }
    engines = [EngineShape() for _ in range(inference.ranks)]
    ranks = PlannedRanks(Catalog(specs, aliases), [[] for _ in range(trainer.ranks)], engines)
    _deal(saved, locals_, ranks)
    return ranks


def _shares(
    side: Sharding, name: str, tensor: Tensor, engine: bool, locals_: list[_Local]
) -> Iterable[Part]:
    holders = defaultdict(list)
    for rank, splits in side.splits(name, tensor.shape):
        holders[splits].append(rank)
    for splits, ranks in holders.items():
        size, parts = _parts(tensor.shape, splits, 0)
        local = tensor
        if engine:
            local = nn.Parameter(torch.empty(size, dtype=tensor.dtype, device="meta"), False)
        yield from (Part(part.box, len(locals_), part.start, part.strides) for part in parts)
        locals_.append(_Local(engine, ranks, local))


def _as_checkpoint(model: Any, layouts: dict[str, LocalParts]) -> dict[str, LocalParts]:
    """One trace carries every rank's parts. Where it computes, the model's own names will do."""
    convert = huggingface.converter(model)
    try:
        saved = trace(convert, layouts).layouts if convert else layouts
    except UnsupportedReshard:
        return layouts
    parts = (part for layout in saved.values() for part in layout.parts)
    return saved if all(isinstance(p.local, int) and not p.casts for p in parts) else layouts


def _deal(saved: Mapping[str, LocalParts], locals_: list[_Local], ranks: PlannedRanks) -> None:
    for name, layout in saved.items():
        loaded: dict[int, list[Part]] = defaultdict(list)
        for part in layout.parts:
            assert isinstance(part.local, int)
            local = locals_[part.local]
            for rank in local.ranks:
                if local.engine:
                    loaded[rank].append(part)
                    ranks.engines[rank].tensors[part.local] = local.tensor
                elif name not in ranks.catalog.aliases:
                    ranks.trainers[rank].append((name, part.box))
        for rank, parts in loaded.items():
            ranks.engines[rank].layouts[name] = LocalParts(layout.dtype, layout.shape, tuple(parts))
