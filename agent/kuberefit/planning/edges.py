"""Where readers' boxes begin and end. A tile cut there is needed whole or not at all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from kuberefit.geometry.catalog import Catalog, Ints, TensorSpec
from kuberefit.geometry.table import SPAN, BoxTable

# Below this a tile costs more to post than its spare bytes would to read.
MIN_TILE_BYTES = 4096
# However small a tensor is, it may be cut into this many tiles.
FREE_TILES = 64


class Edges:
    """Cut points by tensor name and dim, so that they outlive a change of catalog."""

    def __init__(self, cuts: Mapping[tuple[str, int], Iterable[int]] | None = None) -> None:
        self.cuts = {key: sorted(set(at)) for key, at in (cuts or {}).items()}
        self._axes: dict[str, list[Ints]] = {}

    @classmethod
    def of(cls, catalog: Catalog, needs: BoxTable) -> Edges:
        cuts = defaultdict(list)
        tensor = np.tile(needs.tensor, 2)
        for dim in range(catalog.dims):
            at = np.concatenate([needs.low[:, dim], needs.high[:, dim]])
            inner = (at > 0) & (at < catalog.shapes[tensor, dim])
            for key in np.unique(tensor[inner] * SPAN + at[inner]).tolist():
                cuts[catalog.names[key // SPAN], dim].append(key % SPAN)
        return cls(cuts)

    @classmethod
    def union(cls, parts: Iterable[Edges]) -> Edges:
        cuts: dict[tuple[str, int], list[int]] = defaultdict(list)
        for part in parts:
            for key, at in part.cuts.items():
                cuts[key] += at
        return cls(cuts)

    def includes(self, other: Edges) -> bool:
        return other is self or all(
            set(at).issubset(self.cuts.get(key, ())) for key, at in other.cuts.items()
        )

    def axes(self, catalog: Catalog) -> list[Ints]:
        """For each dim, the cuts that are worth making, as sorted `tensor * SPAN + at`."""
        if catalog.key not in self._axes:
            keys: list[list[int]] = [[] for _ in range(catalog.dims)]
            for name in {name for name, _ in self.cuts} & catalog.tensors.keys():
                for dim, at in self._affordable(name, catalog.tensors[name]):
                    keys[dim] += [catalog.index[name] * SPAN + point for point in at]
            self._axes[catalog.key] = [np.sort(np.array(axis, np.int64)) for axis in keys]
        return self._axes[catalog.key]

    def _affordable(self, name: str, spec: TensorSpec) -> Iterable[tuple[int, list[int]]]:
        nbytes = spec.nbytes
        budget = max(FREE_TILES, nbytes // MIN_TILE_BYTES)
        for dim, size in enumerate(spec.shape):
            at = [point for point in self.cuts.get((name, dim), ()) if 0 < point < size]
            if len(at) < budget:
                budget //= len(at) + 1
                yield dim, at
