"""Direct mode: tiles land in the live parameters, or pass through a small scratch arena.

There is no staged copy, so a pull that fails in the pause leaves the model half-written. Before the
first write, some holder must therefore have offered every tile that has no patch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kuberefit.errors import TransferFailed
from kuberefit.inference.capture.recipe import Installable
from kuberefit.inference.in_place import InPlace, InstalledBytes, StagedVersion, WhyWhole
from kuberefit.inference.live import Copy, TileWrites
from kuberefit.inference.reader import TileReader
from kuberefit.kernels import Installed
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles import accelerators
from kuberefit.tiles.arena import Mask, Places
from kuberefit.tiles.boxes import Box, BoxTable
from kuberefit.tiles.device import DeviceArena
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.tensors import as_tensor, blocks_in, new_scratch
from kuberefit.tiles.tiling import Tiling
from kuberefit.tiles.uploader import SCRATCH_BYTES, Batches
from kuberefit.v1.fleet_pb2 import Commit


class Scratch(NamedTuple):
    """Where the tiles land that cannot land in the parameters, and its device."""

    arena: HostArena | DeviceArena
    device: torch.device

    @classmethod
    def on(cls, device: torch.device, others: Iterable[torch.device]) -> Scratch:
        return cls(new_scratch(SCRATCH_BYTES, device, others), device)


class DirectInstall:
    """Binds a recipe to one plan. Patches come before the pause, and whole tiles in it."""

    def __init__(
        self, recipe: Installable, tiles: Tiling, reader: TileReader, scratch: Scratch
    ) -> None:
        self._recipe, self._tiles, self._reader = recipe, tiles, reader
        self._scratch, places = scratch.arena, tiles.places
        self._memory = as_tensor(self._scratch)
        # Where each tile lies in the scratch arena, if it has to pass through there.
        self._batches = Batches.of(places.sizes)
        offsets = self._batches.offsets
        views = blocks_in(self._memory, tiles.catalog, tiles.boxes, offsets)
        found = [(row, copy) for row, view in enumerate(views) for copy in recipe.copies(*view)]
        rows = np.array([row for row, _ in found], np.int64)
        copies = [copy for _, copy in found]
        starts = np.array([accelerators.address_of(source) for _, source in copies], np.int64)
        starts += places.offsets[rows] - offsets[rows] - self._scratch.address
        self.in_place = InPlace(copies, starts, places)
        live = self.in_place.live
        # By tile, the copies that are left to torch.
        self._copies: dict[int, list[Copy]] = defaultdict(list)
        for row, copy in compress(found, ~live.taken):
            self._copies[row].append(copy)
        self._copied = np.array(list(self._copies), np.int64)
        alone = np.bincount(live.rows, minlength=len(offsets))[live.rows] == 1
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

    def prove(self, staged: StagedVersion) -> None:
        self._recipe.prove(partial(self._fetch, staged=staged))

    def install(self, staged: StagedVersion, holds: Commit, written: InstalledBytes) -> None:
        def copy() -> None:
            wrong = self.in_place.install(staged, holds, None, written)
            self._land(wrong[self._landing[wrong]], staged)
            self._pass_through_scratch(wrong[~self._landing[wrong]], staged)
            for copies in self._copies.values():
                written.add_copies(copies)

        def fetch(name: str, box: Box, into: Tensor) -> None:
            self._fetch(name, box, into, staged)
            written.whole[WhyWhole.LOADED] += into.nbytes

        self._recipe.install(copy, fetch)

    def close(self) -> None:
        self._reader.mover.deregister(self._regions)

    def _land(self, entries: Ints, staged: StagedVersion) -> None:
        live = self.in_place.live
        rows = live.rows[entries]

        def take(landed: Ints) -> Mask:
            good: Mask = live.digest(entries[landed]) == staged.digests[rows[landed]]
            return good

        self._reader.pull(self._tiles, rows, live.addresses(entries), take)

    def _pass_through_scratch(self, entries: Ints, staged: StagedVersion) -> None:
        """Brings these entries' tiles, and every tile that torch copies."""
        live = self.in_place.live

        def use(rows: Ints) -> None:
            own = entries[np.isin(live.rows[entries], rows)]
            digests, offsets = staged.digests[live.rows[own]], self._batches.offsets[live.rows[own]]
            whole = TileWrites([], np.zeros(len(own), bool), digests, self._scratch, offsets)
            if (live.install(own, whole, None, 1) == Installed.WRONG).any():
                raise TransferFailed("A tile changed between its check and its copy.")
            accelerators.copy_all([c for row in rows.tolist() for c in self._copies.get(row, ())])

        rows = np.union1d(live.rows[entries], self._copied)
        self._pull_batches(rows, self._batches.take(rows), staged, lambda which: use(rows[which]))

    def _fetch(self, name: str, box: Box, into: Tensor, staged: StagedVersion) -> None:
        tiles = self._tiles
        same_tensor = tiles.rows_of(name)
        wanted = BoxTable.of(tiles.catalog, [(name, box)])
        rows = same_tensor[wanted.overlaps(tiles.boxes[same_tensor])[1]]
        batches, copies = Batches.of(tiles.places.sizes[rows]), []
        views = blocks_in(self._memory, tiles.catalog, tiles.boxes[rows], batches.offsets)
        for _, tile, data in views:
            common = tile.intersect(box)
            assert common is not None
            copies.append((into[common.within(box)], data[common.within(tile)]))

        def use(which: Ints) -> None:
            accelerators.copy_all([copies[number] for number in which.tolist()])

        self._pull_batches(rows, batches, staged, use)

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
