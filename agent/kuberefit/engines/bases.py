"""Reads elements of an engine's base weights, to compare them with an adapter's samples.

An engine fuses, splits, quantises and repacks its matrices. So a linear layer is not read, but
multiplied with unit vectors by the engine's own kernel, which runs no collective.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kuberefit.errors import UnsupportedReshard
from kuberefit.inference.capture import bases
from kuberefit.inference.capture.names import plain_name
from kuberefit.tiles.boxes import Box
from kuberefit.tiles.catalog import Catalog, Sample


class LinearPart(NamedTuple):
    """Where one of the trainer's matrices lies in a linear layer of vLLM or SGLang."""

    layer: Any
    # Which of the matrices that the layer fuses it is. None if it is all of them.
    part: int | None
    rank: int
    ranks: int


class EngineBase(ABC):
    """Finds one rank's layers by the trainer's names. None means that it has no such layer."""

    @abstractmethod
    def linear(self, path: str) -> LinearPart | None:
        """Find the linear layer to which the engine applies an adapter of that module."""

    @abstractmethod
    def parameters(self) -> Mapping[str, Tensor]:
        """Return the model's parameters, under the engine's names."""

    def reader(self, catalog: Catalog) -> bases.Read:
        """Read the adapted matrices, and the norms, which are exact in a quantised engine too."""
        adapted = {plain_name(name.rpartition(".lora_")[0]) for name in catalog.tensors}
        transposed = bool(json.loads(catalog.adapter).get("fan_in_fan_out"))
        norms: dict[str, Tensor] = {}

        def read(name: str) -> Sample | None:
            path, _, key = name.rpartition(".")
            sample = catalog.base[name]
            if name.endswith("norm.weight"):
                if not norms:
                    norms.update(self.parameters())
                if name not in norms or norms[name].shape != sample.shape:
                    return None
                whole = Box.whole(sample.shape), norms[name]
                return bases.elements(sample.shape, sample.positions, [whole])
            where = self.linear(path) if key == "weight" and path in adapted else None
            if where is None or len(sample.shape) != 2:
                return None
            try:
                return _flip(_read(where, _flip(sample))) if transposed else _read(where, sample)
            except Exception as error:
                raise UnsupportedReshard(
                    f"The engine's {name} cannot be compared with the adapter's base: {error!r}. "
                    "If the bases are the same, list 'base.*' in KUBEREFIT_IGNORE."
                ) from error

        return read


def _read(where: LinearPart, sample: Sample) -> Sample:
    layer, (rows, columns) = where.layer, sample.shape
    heights = getattr(layer, "output_partition_sizes", [layer.output_size])
    width = getattr(layer, "input_size_per_partition", layer.input_size)
    # Each matrix that the sample covers: its number in the layer, and its rows on all ranks.
    if where.part is not None:
        matrices = [(where.part, rows)]
    else:
        matrices = list(enumerate(layer.output_sizes if len(heights) > 1 else [layer.output_size]))
    if columns != layer.input_size or sum(size for _, size in matrices) != rows:
        return Sample(sample.shape, (), ())
    device = next(iter([*layer.parameters(), *layer.buffers()])).device
    like = torch.empty(0, dtype=layer.params_dtype, device=device)
    left, top, found = (where.rank * width if width < columns else 0), 0, []
    for number, size in matrices:
        # With fewer KV heads than ranks, several ranks hold each.
        height, first = heights[number], sum(heights[:number])
        shard = where.rank * (size // height) // where.ranks

        def multiply(units: Tensor, first: int = first, height: int = height) -> Tensor:
            outputs: Tensor = layer.quant_method.apply(layer, units, None)
            return outputs[:, first : first + height]

        if size % height == 0:
            box = Box((top + shard * height, left), (height, width))
            found.append(bases.probed(sample.shape, sample.positions, box, multiply, like))
        top += size
    plain = "Unquantized" in type(layer.quant_method).__name__
    merged = Sample.merge(found) if found else Sample(sample.shape, (), ())
    return merged._replace(error=0.0 if plain else bases.QUANTISED)


def _flip(sample: Sample) -> Sample:
    """Transpose a sample. GPT-2's layers hold their matrices so."""
    rows, columns = sample.shape
    moved = (position % columns * rows + position // columns for position in sample.positions)
    pairs = sorted(zip(moved, sample.values, strict=True))
    positions, values = tuple(p for p, _ in pairs), tuple(value for _, value in pairs)
    return Sample((columns, rows), positions, values, sample.error)
