"""The model that is measured: Llama's tensors, and how each side shards them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kuberefit.tiles.boxes import Box


class Weight(NamedTuple):
    """One tensor of the checkpoint, and where the engine puts it."""

    shape: tuple[int, ...]
    # The engine's parameter, which may stack several weights.
    parameter: str
    # The dim that tensor parallelism splits, or None if every rank holds all of it.
    split: int | None


@dataclass(frozen=True)
class Workload:
    """A model in bfloat16, and how much of it a step changes. The defaults make 618 MB."""

    layers: int = 4
    hidden: int = 2048
    vocabulary: int = 32_000
    changed_percent: float = 100
    # Where both sides have their weights.
    device: str = "cpu"

    @classmethod
    def of(cls, megabytes: int, changed_percent: float = 100, device: str = "cpu") -> Workload:
        """Make the default model wider or narrower, to come near that size."""
        scale = math.sqrt(megabytes * 1e6 / cls().nbytes)
        hidden = 32 * max(round(cls.hidden * scale / 32), 1)
        vocabulary = cls.vocabulary * hidden // cls.hidden
        return cls(cls.layers, hidden, vocabulary, changed_percent, device)

    @cached_property
    def weights(self) -> dict[str, Weight]:
        hidden, ffn, kv = self.hidden, 4 * self.hidden, self.hidden // 4
        weights = {"embed": Weight((self.vocabulary, hidden), "embed", 0)}
        for layer in range(self.layers):
            for name, shape, parameter, split in [
                ("attention_norm", (hidden,), "attention_norm", None),
                ("q", (hidden, hidden), "qkv", 0),
                ("k", (kv, hidden), "qkv", 0),
                ("v", (kv, hidden), "qkv", 0),
                ("o", (hidden, hidden), "o", 1),
                ("ffn_norm", (hidden,), "ffn_norm", None),
                ("gate", (ffn, hidden), "gate_up", 0),
                ("up", (ffn, hidden), "gate_up", 0),
                ("down", (hidden, ffn), "down", 1),
            ]:
                weights[f"layers.{layer}.{name}"] = Weight(shape, f"{parameter}_{layer}", split)
        return weights

    @property
    def sparse(self) -> bool:
        return self.changed_percent < 100

    @property
    def nbytes(self) -> int:
        return 2 * sum(math.prod(weight.shape) for weight in self.weights.values())


def share(shape: tuple[int, ...], dim: int | None, rank: int, size: int) -> Box:
    low, high = [0] * len(shape), list(shape)
    if dim is not None:
        low[dim], high[dim] = shape[dim] * rank // size, shape[dim] * (rank + 1) // size
    return Box.between(low, high)
