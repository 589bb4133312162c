"""The catalog: the names, shapes and dtypes of a version's tensors, whoever holds them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xxhash

from kuberefit.errors import UnsupportedReshard
from kuberefit.kernels.tiles import Ints

# The name of a small file that travels with the weights. A further chat template lies in a folder.
FILE_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# By torch's names, so that the control plane can size tensors without importing torch.
ITEM_SIZES = {
    **dict.fromkeys(["bool", "int8", "uint8", "float4_e2m1fn_x2", "float8_e8m0fnu"], 1),
    **dict.fromkeys(["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"], 1),
    **dict.fromkeys(["bfloat16", "float16", "int16", "uint16"], 2),
    **dict.fromkeys(["float32", "int32", "uint32"], 4),
    **dict.fromkeys(["complex64", "float64", "int64", "uint64"], 8),
    "complex128": 16,
}

# The name of a tensor from which one of torch's parametrizations computes a weight.
ORIGINAL = re.compile(r"(?P<owner>(.*\.)?)parametrizations\.(?P<weight>\w+)\.(?P<key>.+)")


class TensorSpec(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Sample(NamedTuple):
    """Some elements of a tensor of `shape`. The positions are in the flat tensor, and ascend."""

    shape: tuple[int, ...]
    positions: tuple[int, ...]
    values: tuple[float, ...]
    # The values' relative error, which is above 0 if the trainer holds the tensor quantised.
    error: float = 0.0

    @classmethod
    def merge(cls, parts: Sequence[Sample]) -> Sample:
        """Join the elements that each rank holds. Of copies, the lowest rank's count."""
        elements: dict[int, float] = {}
        for part in reversed(parts):
            elements.update(zip(part.positions, part.values, strict=True))
        positions = tuple(sorted(elements))
        values = tuple(elements[position] for position in positions)
        return cls(parts[0].shape, positions, values, max(part.error for part in parts))


@dataclass(frozen=True)
class Catalog:
    """Full tensors by name. `aliases` maps further names of a tied tensor to one in `tensors`."""

    tensors: Mapping[str, TensorSpec]
    aliases: Mapping[str, str] = field(default_factory=dict)
    # The trainer's own dtype, for each tensor that is sent in another.
    cast_from: Mapping[str, str] = field(default_factory=dict)
    # Set if the tensors are a PEFT adapter's: its configuration, as JSON.
    adapter: str = ""
    # Set if they are a transformers model's: its config.json.
    config: str = ""
    # The tensors that no gradient trains, so that the ranks' copies of them may differ.
    buffers: frozenset[str] = frozenset()
    # By name, the other small files that `save_pretrained` would write. Only an export reads them.
    files: Mapping[str, bytes] = field(default_factory=dict)
    # For an adapter: by name, a sample of each weight that it adapts.
    base: Mapping[str, Sample] = field(default_factory=dict)
    # True if `quantize=` makes every block-FP8 tensor. Its scales are then powers of two that the
    # engines' requantisers leave alone, whatever values a later version has.
    stable_scales: bool = False

    @cached_property
    def names(self) -> list[str]:
        return list(self.tensors)

    @cached_property
    def every_name(self) -> dict[str, list[str]]:
        """Maps each tensor's name to a list of that name and its aliases."""
        names = {name: [name] for name in self.tensors}
        for alias, name in self.aliases.items():
            names[name].append(alias)
        return names

    @cached_property
    def index(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.tensors)}

    @cached_property
    def item_sizes(self) -> Ints:
        return np.array([ITEM_SIZES[spec.dtype] for spec in self.tensors.values()], np.int64)

    @cached_property
    def dims(self) -> int:
        """The width of a table that can hold boxes of any of these tensors."""
        return max([1, *(len(spec.shape) for spec in self.tensors.values())])

    @cached_property
    def shapes(self) -> Ints:
        """The shapes, a row for each tensor, padded at the end with ones."""
        rows = [shape + (1,) * (self.dims - len(shape)) for _, shape in self.tensors.values()]
        return np.array(rows, np.int64).reshape(-1, self.dims)

    @cached_property
    def sizes(self) -> Ints:
        """The bytes of each tensor."""
        sizes: Ints = self.shapes.prod(axis=1) * self.item_sizes
        return sizes

    @cached_property
    def key(self) -> str:
        """A hash of all that an engine's capture depends on."""
        tables = [sorted(table.items()) for table in (self.aliases, self.cast_from, self.base)]
        content = list(self.tensors.items()), tables, self.adapter, self.config, self.stable_scales
        return xxhash.xxh3_128_hexdigest(repr(content).encode())

    @classmethod
    def merge(cls, parts: Iterable[Catalog]) -> Catalog:
        """Join the ranks' catalogs, which must agree wherever they share a name."""
        tensors: dict[str, TensorSpec] = {}
        aliases: dict[str, str] = {}
        cast_from: dict[str, str] = {}
        adapters: set[str] = set()
        config, stable = "", set[bool]()
        buffers: set[str] = set()
        trained: set[str] = set()
        files: dict[str, bytes] = {}
        samples: dict[str, list[Sample]] = {}
        for part in {id(part): part for part in parts}.values():
            config = config or part.config
            adapters.add(part.adapter)
            stable.add(part.stable_scales)
            aliases.update(part.aliases)
            cast_from.update(part.cast_from)
            buffers |= part.buffers
            trained |= part.tensors.keys() - part.buffers
            files = {**part.files, **files}
            for name, sample in part.base.items():
                samples.setdefault(name, []).append(sample)
            for name, spec in part.tensors.items():
                if tensors.setdefault(name, spec) != spec:
                    raise _disagreement(name, tensors[name], spec)
        aliases = {name: to for name, to in aliases.items() if name not in tensors}
        if len(adapters) > 1:
            raise UnsupportedReshard(
                "Trainer ranks disagree on the adapter's configuration, or on whether they publish "
                "an adapter. Pass the same adapter= on every rank."
            )
        base = {name: Sample.merge(each) for name, each in sorted(samples.items())}
        adapter, untrained = max(adapters, default=""), frozenset(buffers - trained)
        return cls(
            tensors, aliases, cast_from, adapter, config, untrained, files, base, stable == {True}
        )


def _disagreement(name: str, one: TensorSpec, another: TensorSpec) -> UnsupportedReshard:
    advice = (
        "Pass the same dtype= on every rank. If an engine has just asked for this tensor uncast, "
        "publish the next version."
        if one.shape == another.shape
        else "A Shard's shape is that of the full tensor."
    )
    return UnsupportedReshard(
        f"Trainer ranks disagree on {name}: one publishes {one} and another {another}. {advice}"
    )
