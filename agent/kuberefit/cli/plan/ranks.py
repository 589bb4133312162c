"""Stand-ins for the ranks of both sides, under the checkpoint's names."""

import functools
import json
import math
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
import typer
from torch import Tensor, nn

from kuberefit.cli.plan import Degrees
from kuberefit.errors import UnsupportedReshard
from kuberefit.store.checkpoints import BadModel, summary
from kuberefit.tiles.boxes import Box
from kuberefit.tiles.catalog import Catalog, TensorSpec
from kuberefit.trainer.sources import pretrained, sharding
from kuberefit.trainer.sources.layout import LocalParts, Part, Values
from kuberefit.trainer.sources.sharding import Split
from kuberefit.trainer.sources.tracing import trace

MAX_LAYERS = 2048
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")
# Every layer repeats the shapes of the first.
_parts = functools.cache(sharding.dtensor_parts)


def build(settings: Mapping[str, Any]) -> Any:
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise BadModel(
            f"config.json has the model_type {kind!r}, which transformers "
            f"{transformers.__version__} does not know."
        )
    for section in (settings, settings.get("text_config")):
        layers = section.get("num_hidden_layers") if isinstance(section, dict) else None
        if isinstance(layers, int) and not 0 < layers <= MAX_LAYERS:
            raise BadModel(f"num_hidden_layers is {layers}. It can be 1 to {MAX_LAYERS}.")
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(settings))
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            return _architecture(config)._from_config(config, dtype=config.dtype or torch.float32)
    except Exception as error:
        raise BadModel(f"transformers cannot build this config: {summary(error)}") from None


def _architecture(config: Any) -> Any:
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return (causal if type(config) in causal else transformers.MODEL_MAPPING)[type(config)]


class Sharding:
    """Applies transformers' parallel plans for a model to names and shapes."""

    def __init__(self, model: Any, degrees: Degrees, option: str) -> None:
        self._degrees = degrees
        self._tp_plan = model.tp_plan or {}
        self._ep_plan = getattr(model, "ep_plan", None) or {}
        self._config = model.config.get_text_config()
        self._parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        self._stages = _stages(list(model.state_dict()), degrees.pp, option)
        unplanned = {
            "tensor": degrees.tp > 1 and not (self._tp_plan or self._ep_plan),
            "expert": degrees.ep not in (1, degrees.tp) and not self._ep_plan,
        }
        for kind in filter(unplanned.get, unplanned):
            raise typer.BadParameter(
                f"transformers has no {kind}-parallel plan for {type(model).__name__}.",
                param_hint=option,
            )

    def splits(self, name: str, shape: torch.Size) -> Iterator[tuple[int, tuple[Split, ...]]]:
        """Yield each rank that has the tensor, with the splits that leave it its share."""
        degrees = self._degrees
        parameter = name in self._parameters and len(shape) > 0
        expert = degrees.ep > 1 and _style(self._ep_plan, name) == "grouped_gemm"
        axis = self._axis(name, shape) if parameter and degrees.tp > 1 else None
        for within in range(degrees.stage_ranks):
            splits = []
            ways = degrees.ep if expert else degrees.tp
            outer, inner = divmod(within, ways)
            if expert:
                splits.append(Split(0, ways, inner))
            elif axis:
                splits.append(axis._replace(keep=inner * axis.ways // ways))
            if parameter and degrees.fsdp > 1:
                splits.append(Split(0, degrees.stage_ranks // ways, outer))
            for copy in range(degrees.dp):
                stage = copy * degrees.pp + self._stages[name]
                yield stage * degrees.stage_ranks + within, tuple(splits)

    def _axis(self, name: str, shape: torch.Size) -> Split | None:
        words = _style(self._tp_plan, name).split("_")
        ways, last = self._degrees.tp, len(shape) - 1
        if "embedding" in words:
            dim = 0 if "rowwise" in words else last
        elif "colwise" in words:
            dim = max(last - 1, 0)
        elif "rowwise" in words and not name.endswith(".bias"):
            dim = last
        else:
            return None
        if "unit" in words:
            config = self._config
            head = (
                getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads
            )
            ways = math.gcd(ways, shape[dim] // head)
        return Split(dim, ways, 0, groups=2 if "packed" in words and last else 1)


def _style(plan: Mapping[str, str], name: str) -> str:
    pattern = _NUMBER.sub("*", name)
    return plan.get(pattern) or plan.get(pattern.rpartition(".")[0], "")


def _stages(names: list[str], count: int, option: str) -> dict[str, int]:
    """Give each name a pipeline stage: layers evenly, and the rest to the first or the last."""
    layers = {name: int(match[0]) for name in names if (match := _NUMBER.search(name))}
    total = max(layers.values(), default=0) + 1
    if count > total:
        raise typer.BadParameter(f"pp={count} is more than the {total} layers.", param_hint=option)
    each, extra = divmod(total, count)
    of_layer = [stage for stage in range(count) for _ in range(each + (stage < extra))]
    stages, stage = {}, 0
    for name in names:
        stage = stages[name] = of_layer[layers[name]] if name in layers else stage
    return stages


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
    _assign(saved, locals_, ranks)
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
    """Convert all ranks' parts in one trace. If that computes, keep the model's own names."""
    convert = pretrained.converter(model)
    try:
        saved = trace(convert, layouts).layouts if convert else layouts
    except UnsupportedReshard:
        return layouts
    parts = (part for layout in saved.values() for part in layout.parts)
    return saved if all(isinstance(p.local, int) and not p.casts for p in parts) else layouts


def _assign(saved: Mapping[str, LocalParts], locals_: list[_Local], ranks: PlannedRanks) -> None:
    """Give each rank of both sides its parts of the checkpoint's tensors."""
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
