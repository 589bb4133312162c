"""The geometry of a mixture of experts, which has a trillion parameters at full size."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from kuberefit.tiles.boxes import BoxTable
from kuberefit.tiles.catalog import Catalog, TensorSpec
from kuberefit.tiles.layout import Edges, assemble, cut

EXPERTS = 384
# Each one's shape, and the dim along which an engine's ranks share it.
PROJECTIONS = {"gate": ((2048, 7168), 0), "up": ((2048, 7168), 0), "down": ((7168, 2048), 1)}


@dataclass(frozen=True)
class Model:
    """With `rows`, each trainer rank has rows of every tensor. Without, it has whole experts."""

    layers: int = 61
    rows: bool = False

    @cached_property
    def catalog(self) -> Catalog:
        places = product(range(self.layers), range(EXPERTS), PROJECTIONS.items())
        tensors = {
            f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.weight": shape
            for layer, expert, (name, (shape, _)) in places
        }
        return Catalog({name: TensorSpec("float8_e4m3fn", at) for name, at in tensors.items()})

    def edges(self, ranks: int) -> Edges:
        """Of an engine that cuts every tensor, which makes the most of them."""
        dims = np.resize([dim for _, dim in PROJECTIONS.values()], len(self.catalog.names))
        parts = [self._part(dims, rank, ranks) for rank in range(ranks)]
        return Edges.of(self.catalog, BoxTable.concat(parts))

    def prove(self, ranks: int) -> None:
        """What an agent does with a new manifest."""
        assemble([cut(self.catalog, self._shards(rank, ranks), Edges()) for rank in range(ranks)])

    def _shards(self, rank: int, ranks: int) -> BoxTable:
        first_dims = np.zeros(len(self.catalog.names), np.int64)
        if self.rows:
            return self._part(first_dims, rank, ranks)
        whole = self._part(first_dims, 0, 1)
        return whole[whole.tensor // len(PROJECTIONS) % ranks == rank]

    def _part(self, dims: np.ndarray, rank: int, ranks: int) -> BoxTable:
        shapes, tensors = self.catalog.shapes, np.arange(len(dims))
        low, high, sizes = np.zeros_like(shapes), shapes.copy(), shapes[tensors, dims]
        low[tensors, dims], high[tensors, dims] = sizes * rank // ranks, sizes * (rank + 1) // ranks
        return BoxTable(tensors, low, high)
