"""Which tiles a pod pulls, and where they go in its staging buffer."""

from dataclasses import dataclass

import numpy as np

from kuberefit.geometry.catalog import Ints
from kuberefit.geometry.table import BoxTable
from kuberefit.planning.assembly import Assembly
from kuberefit.planning.packing import Packing, pack


@dataclass(frozen=True, eq=False)
class Plan:
    # Numbers of the assembly's tiles, in buffer order. Each is one read.
    tiles: Ints
    packing: Packing

    @property
    def wire_bytes(self) -> int:
        return int(self.packing.sizes.sum())


def plan(assembly: Assembly, needs: BoxTable) -> Plan:
    """Every tile that overlaps a need. They cover it, since an assembly covers every tensor."""
    _, hits = needs.overlaps(assembly.tiles[assembly.elected])
    numbers = assembly.elected[np.unique(hits)]
    tiles = assembly.tiles[numbers]
    packing = pack(assembly.catalog, tiles, tiles.tensor)
    return Plan(numbers[packing.order], packing)
