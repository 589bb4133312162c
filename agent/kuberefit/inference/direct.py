"""Direct mode: tiles land in the live parameters, or pass through a small scratch arena.

There is no staged copy, so a pull that fails in the pause leaves the model half-written. Before the
first write, some holder must therefore have offered every tile that has no patch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kuberefit.errors import TransferFailed
from kuberefit.inference.capture.recipe import CachedCopies, Copy, Fetch, Route
from kuberefit.inference.in_place import InPlace, InstalledBytes, StagedVersion, WhyWhole
from kuberefit.inference.install import Install
from kuberefit.inference.layouts import scatter
from kuberefit.inference.live import TileWrites
from kuberefit.inference.mapped_pass import LiveDigests
from kuberefit.inference.verdict import Verdict
from kuberefit.kernels import Installed
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles import accelerators
from kuberefit.tiles.arena import Mask, Places
from kuberefit.tiles.boxes import Box
from kuberefit.tiles.device import DeviceArena
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.tensors import as_tensor, blocks_in, new_scratch
from kuberefit.tiles.tiling import Tiling
from kuberefit.tiles.uploader import SCRATCH_BYTES, Batches
from kuberefit.v1.fleet_pb2 import Commit

if TYPE_CHECKING:
    from kuberefit.inference.reader import TileReader


class Scratch(NamedTuple):
    """Where the tiles land that cannot land in the parameters, and its device."""

    arena: HostArena | DeviceArena
    device: torch.device

    @classmethod
    def on(cls, device: torch.device, others: Iterable[torch.device]) -> Scratch:
        return cls(new_scratch(SCRATCH_BYTES, device, others), device)


class DirectInstall(Install):
    """Installs with no staging. Patches come before the pause, and whole tiles in it."""

    def __init__(
        self,
        recipe: Route,
        tiles: Tiling,
        reader: TileReader,
        scratch: Scratch,
        recorded: LiveDigests,
    ) -> None:
        super().__init__(recipe, tiles, recorded)
        self._reader = reader
        self._scratch, places = scratch.arena, tiles.places
        self._memory = as_tensor(self._scratch)
        # Where each tile lies in the scratch arena, if it has to pass through there.
        self._batches = Batches.of(places.sizes)
        copies, read, starts = self._from_scratch(recipe, np.arange(len(tiles)))
        self.in_place = InPlace(copies, starts, places, recorded)
        live = self.in_place.live
        # By tile, the copies that are left to torch.
        self._copies = _by_tile(copies, read, np.flatnonzero(~live.taken))
        self._copied = np.array(list(self._copies), np.int64)
        alone = np.bincount(live.rows, minlength=len(tiles))[live.rows] == 1
        reachable, self._regions = live.open_to_transports(scratch.device)
        # The entries that are all there is to do for their tiles, and need no scratch.
        self._landing = alone & reachable & ~np.isin(live.rows, self._copied)
        reader.mover.register(self._regions)

    def check(self, staged: StagedVersion, holds: Commit) -> None:
        """Raise if a holder is away, while the engine still has a whole version."""
        self._reader.check_quiet()
        rows, patched = self.in_place.live.rows, self.in_place.to_patch(staged, holds)
        whole = np.ones(len(self._tiles.boxes), bool)
        whole[rows[patched]] = False
        whole[rows[~patched]] = whole[self._copied] = True
        self._reader.check_held(self._tiles, np.flatnonzero(whole))

    def verify(self, cached: CachedCopies, staged: StagedVersion) -> Verdict:
        """Compare through the maps. The tiles whose values it takes for that are pulled again."""
        tiles, names = self._tiles, self._tiles.catalog.index
        wanted = np.isin(tiles.boxes.tensor, [names[name] for name in cached.needs])
        copies, read, starts = self._from_scratch(cached, np.flatnonzero(wanted))
        verdict = Verdict(copies, starts, tiles.places, staged.digests, self._recorded)
        left = _by_tile(copies, read, verdict.left)
        rows = np.array(list(left), np.int64)

        def use(which: Ints) -> None:
            verdict.compare(copy for row in rows[which].tolist() for copy in left[row])

        self._pull_batches(rows, self._batches.take(rows), staged, use)
        return verdict

    def close(self) -> None:
        self._reader.mover.deregister(self._regions)

    def _copy(self, staged: StagedVersion, holds: Commit, written: InstalledBytes) -> None:
        wrong = self.in_place.install(staged, holds, None, written)
        self._land(wrong[self._landing[wrong]], staged)
        self._pass_through_scratch(wrong[~self._landing[wrong]], staged)

    @contextmanager
    def _reading(
        self, staged: StagedVersion, written: InstalledBytes, paused: bool
    ) -> Iterator[Fetch]:
        def fetch(name: str, box: Box, into: Tensor) -> None:
            rows, batches, copy_out = self._through(self._memory, name, box, into)
            self._pull_batches(rows, batches, staged, copy_out)
            written.whole[WhyWhole.LOADED] += into.nbytes

        yield fetch

    def _from_scratch(self, cached: CachedCopies, rows: Ints) -> tuple[list[Copy], Ints, Ints]:
        """Return the copies from these tiles, with each one's tile and start among all tiles."""
        tiles, offsets = self._tiles, self._batches.offsets
        views = blocks_in(self._memory, tiles.catalog, tiles.boxes[rows], offsets[rows])
        found = [cached.copies(*view) for view in views]
        copies = [copy for own in found for copy in own]
        read = np.repeat(rows, np.array(list(map(len, found)), np.int64))
        starts = np.array([accelerators.address_of(source) for _, source in copies], np.int64)
        return copies, read, starts + tiles.offsets[read] - offsets[read] - self._scratch.address

    def _land(self, entries: Ints, staged: StagedVersion) -> None:
        live = self.in_place.live
        rows = live.rows[entries]

        def take(landed: Ints) -> Mask:
            good: Mask = live.digest(entries[landed]) == staged.digests[rows[landed]]
            return good

        self._reader.pull(self._tiles, rows, live.addresses(entries), take)

    def _pass_through_scratch(self, entries: Ints, staged: StagedVersion) -> None:
        """Pull these entries' tiles through scratch, and every tile that torch copies."""
        live = self.in_place.live

        def use(rows: Ints) -> None:
            own = entries[np.isin(live.rows[entries], rows)]
            digests, offsets = staged.digests[live.rows[own]], self._batches.offsets[live.rows[own]]
            whole = TileWrites([], np.zeros(len(own), bool), digests, self._scratch, offsets)
            if (live.install(own, whole, 1) == Installed.WRONG).any():
                raise TransferFailed("A tile changed between its check and its copy.")
            scatter.copy_all([c for row in rows.tolist() for c in self._copies.get(row, ())])

        rows = np.union1d(live.rows[entries], self._copied)
        self._pull_batches(rows, self._batches.take(rows), staged, lambda which: use(rows[which]))

    def _pull_batches(
        self, rows: Ints, batches: Batches, staged: StagedVersion, use: Callable[[Ints], None]
    ) -> None:
        """Pull through the scratch arena. `use` is told which of `rows` lie there, checked."""
        scratch, places = self._scratch, Places(batches.offsets, *self._tiles.places.take(rows)[1:])
        for batch in batches.split():

            def take(landed: Ints, batch: Ints = batch) -> Mask:
                which = batch[landed]
                good: Mask = scratch.digest(places.take(which)) == staged.digests[rows[which]]
                use(which[good])
                return good

            self._reader.pull(
                self._tiles, rows[batch], scratch.addresses(places.offsets[batch]), take
            )


def _by_tile(copies: list[Copy], rows: Ints, numbers: Ints) -> dict[int, list[Copy]]:
    """Group the copies that have these numbers by the rows of their tiles."""
    found = defaultdict(list)
    for number, row in zip(numbers.tolist(), rows[numbers].tolist(), strict=True):
        found[row].append(copies[number])
    return found
