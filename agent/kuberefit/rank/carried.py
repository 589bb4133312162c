"""The copies from host staging to a GPU that the install pass cannot do: casts and transposes.

torch would first gather a strided source in pageable memory. So the tiles cross as they lie, are
checked on the GPU, and are cast or sliced there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch

from kuberefit import accelerators
from kuberefit.capture import Installable
from kuberefit.geometry.box import Box
from kuberefit.geometry.catalog import Ints
from kuberefit.kernels.device import passes_on
from kuberefit.memory.arena import Places
from kuberefit.memory.conveyor import Conveyor
from kuberefit.memory.host import HostArena
from kuberefit.memory.live import Copy
from kuberefit.memory.tensors import blocks_in
from kuberefit.memory.waves import Waves
from kuberefit.rank.tiles import OwnTiles
from kuberefit.transfer.mover import THREADS


class CarriedCopies:
    """All cached copies from the tiles at `rows`. `parts` has the boxes of each that count."""

    def __init__(
        self,
        recipe: Installable,
        tiles: OwnTiles,
        rows: Ints,
        parts: Iterable[list[Box]],
        device: torch.device,
    ) -> None:
        self.rows, self._places = rows, tiles.places.take(rows)
        self._conveyor = Conveyor.to(device)
        self._checks_there = passes_on(device) is not None
        waves = Waves.of(self._places.sizes)
        views = blocks_in(
            self._conveyor.scratch.tensor, tiles.catalog, tiles.boxes[rows], waves.offsets
        )
        # By the tile's place in `rows`.
        self._copies: dict[int, list[Copy]] = defaultdict(list)
        for number, ((name, tile, data), boxes) in enumerate(zip(views, parts, strict=True)):
            for part in filter(None, map(tile.intersect, boxes)):
                self._copies[number] += recipe.copies(name, part, data[part.within(tile)])

    def run(self, arena: HostArena, digests: Ints) -> Ints:
        """Returns the rows of the tiles that did not match their digests."""
        found = np.zeros(len(self.rows), np.int64)

        def use(wave: Ints, there: Places) -> None:
            if self._checks_there:
                found[wave] = self._conveyor.scratch.digest(there)
            else:
                found[wave] = arena.digest(self._places.take(wave), THREADS)
            accelerators.copy_all([copy for n in wave.tolist() for copy in self._copies[n]])

        self._conveyor.carry_tiles(arena, self._places, use)
        wrong: Ints = self.rows[found != digests[self.rows]]
        return wrong
