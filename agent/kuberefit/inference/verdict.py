"""Compares modules that the engine has just loaded with the version, through their layout maps."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from kuberefit.inference.capture.recipe import Copy
from kuberefit.inference.layouts import scatter
from kuberefit.inference.layouts.maps import Mapped
from kuberefit.inference.live import LiveTiles
from kuberefit.inference.mapped_pass import LiveDigests
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles.arena import Places


class Verdict:
    """Digests the copies that read whole tiles. The caller then has the `left` ones compared.

    It records the live tensors' digests, from which later installs through the maps start.
    """

    def __init__(
        self,
        copies: Sequence[Copy],
        starts: Ints,
        places: Places,
        digests: Ints,
        recorded: LiveDigests,
    ) -> None:
        live = LiveTiles(copies, starts, places, recorded)
        found = live.digest(np.arange(len(live.rows)))
        live.record()
        self._owners = {to.owner for to, _ in copies if isinstance(to, Mapped)}
        self.differing = live.owners(np.flatnonzero(found != digests[live.rows]))
        # The numbers of the other copies.
        self.left: Ints = np.flatnonzero(~live.taken)

    def compare(self, copies: Iterable[Copy]) -> None:
        """Compare values, for copies whose sources hold the version."""
        for to, source in copies:
            if isinstance(to, Mapped) and not scatter.matches(to, source):
                self.differing.add(to.owner)

    @property
    def matched(self) -> set[Hashable]:
        return self._owners - self.differing
