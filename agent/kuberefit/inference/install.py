"""The install that all modes share: patch in place, write the rest whole, and feed the loader.

The modes differ only in where a whole tile comes from, which is staging or a pull in the pause.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager

from torch import Tensor

from kuberefit.inference.capture.recipe import CachedCopies, Fetch, ProofFetch, Route
from kuberefit.inference.in_place import InPlace, InstalledBytes, StagedVersion
from kuberefit.inference.mapped_pass import LiveDigests
from kuberefit.inference.verdict import Verdict
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles import accelerators
from kuberefit.tiles.boxes import Box, BoxTable
from kuberefit.tiles.tensors import blocks_in
from kuberefit.tiles.tiling import Tiling
from kuberefit.tiles.uploader import Batches
from kuberefit.v1.fleet_pb2 import Commit


class Install(ABC):
    """Binds a route to one plan, and verifies every byte as it is used."""

    in_place: InPlace

    def __init__(self, recipe: Route, tiles: Tiling, recorded: LiveDigests) -> None:
        self._recipe, self._tiles, self._recorded = recipe, tiles, recorded
        # The digests of the last version that was proved.
        self._proved: Ints | None = None

    @abstractmethod
    def check(self, staged: StagedVersion, holds: Commit) -> None:
        """Raise if whole tiles are out of reach, while the engine still has a whole version."""

    def prove(self, staged: StagedVersion, paused: bool = True) -> None:
        """Raise if the version's values make no whole refit."""
        with self._reading(staged, InstalledBytes(), paused) as fetch:
            self._recipe.prove(ProofFetch(fetch, self._tiles, staged.digests, self._proved))
        self._proved = staged.digests

    def install(
        self,
        staged: StagedVersion,
        holds: Commit,
        written: InstalledBytes,
        on_damage: Callable[[set[Hashable]], None],
    ) -> None:
        def copy() -> None:
            self._copy(staged, holds, written)
            on_damage(self.in_place.live.settle())

        with self._reading(staged, written, paused=True) as fetch:
            self._recipe.install(copy, fetch)

    @abstractmethod
    def verify(self, cached: CachedCopies, staged: StagedVersion) -> Verdict:
        """Compare the live tensors with the version, through the maps of these copies."""

    def close(self) -> None:  # noqa: B027
        """Let go of what is more than a reference."""

    @abstractmethod
    def _copy(self, staged: StagedVersion, holds: Commit, written: InstalledBytes) -> None:
        """Do all cached copies, by patch where that works."""

    @abstractmethod
    def _reading(
        self, staged: StagedVersion, written: InstalledBytes, paused: bool
    ) -> AbstractContextManager[Fetch]:
        """Give the loader's way to the version's values."""

    def _through(
        self, scratch: Tensor, name: str, box: Box, into: Tensor
    ) -> tuple[Ints, Batches, Callable[[Ints], None]]:
        """Plan a fetch whose tiles pass through a scratch arena.

        Return their rows, their places there, and a call that copies some of them out of it.
        """
        tiles = self._tiles
        same_tensor = tiles.rows_of(name)
        wanted = BoxTable.of(tiles.catalog, [(name, box)])
        rows = same_tensor[wanted.overlaps(tiles.boxes[same_tensor])[1]]
        batches, copies = Batches.of(tiles.places.sizes[rows]), []
        for _, tile, data in blocks_in(scratch, tiles.catalog, tiles.boxes[rows], batches.offsets):
            common = tile.intersect(box)
            assert common is not None
            copies.append((into[common.within(box)], data[common.within(tile)]))
        return (
            rows,
            batches,
            lambda which: accelerators.copy_all([copies[n] for n in which.tolist()]),
        )
