"""Direct mode: tiles land in the live parameters, or pass through a small scratch arena."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kuberefit import accelerators
from kuberefit.agent.loop import Agent
from kuberefit.capture import Installable
from kuberefit.errors import CorruptTransfer, TransferFailed
from kuberefit.geometry.box import Box
from kuberefit.geometry.catalog import Ints
from kuberefit.geometry.table import BoxTable
from kuberefit.kernels import WHOLE, Installed
from kuberefit.memory.arena import Mask, PatchPlaces, Places
from kuberefit.memory.host import HostArena
from kuberefit.memory.live import Copy
from kuberefit.memory.tensors import as_tensor, blocks_in
from kuberefit.planning.packing import ALIGNMENT
from kuberefit.rank.in_place import Delivery, InPlace, Reason, Written
from kuberefit.rank.tiles import OwnTiles
from kuberefit.transfer.fetch import Abandoned
from kuberefit.transfer.sinks import LiveSink, RollCall
from kuberefit.transport.base import Transfer
from kuberefit.v1.fleet_pb2 import Commit, Refit
from kuberefit.wire.codec import MAX_TILE_BYTES
from kuberefit.wire.patience import Silent

# A wave is the tiles that start within this many bytes, so its last one may reach past them.
WAVE_BYTES = 3 * MAX_TILE_BYTES
SCRATCH_BYTES = WAVE_BYTES + MAX_TILE_BYTES
RETRY_SECONDS = 0.2


class Limits(NamedTuple):
    """How long one install may wait for its holders."""

    # Raises once the caller's deadline has passed.
    in_time: Callable[[], None]
    # Whether to go on waiting for a holder that has fallen silent.
    patient: Callable[[], bool]


class DirectReader:
    """Pulls whole tiles during the pause. It outlives plans, as a read that was given up does."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.scratch = HostArena(SCRATCH_BYTES)
        agent.mover.register(self.scratch.regions)
        self._abandoned: list[Transfer] = []
        self.begin(Refit(), Limits(lambda: None, bool))

    def begin(self, refit: Refit, limits: Limits) -> None:
        """The pulls from now on are of `refit.commit`, and are added to its figures."""
        self._refit, self._limits = refit, limits

    def check_quiet(self) -> None:
        self._abandoned = [transfer for transfer in self._abandoned if not transfer.settled]
        if self._abandoned:
            raise TransferFailed(
                "A read that was given up may still land in the parameters, so no refit can start "
                "until its holder answers or dies."
            )

    def check_held(self, tiles: OwnTiles, rows: Ints) -> None:
        if len(rows):
            self._fetch(tiles, RollCall(tiles.numbers[rows], tiles.places.sizes[rows]))

    def pull(
        self, tiles: OwnTiles, rows: Ints, addresses: Ints, take: Callable[[Ints], Mask]
    ) -> None:
        """`take` is told which of `rows` have landed, and returns those that are right."""
        if len(rows):
            sink = LiveSink(tiles.numbers[rows], tiles.places.sizes[rows], addresses, take)
            self._fetch(tiles, sink)

    def _fetch(self, tiles: OwnTiles, sink: LiveSink) -> None:
        refit, began, was_silent = self._refit, time.perf_counter(), False
        while not sink.complete:
            try:
                self.agent.jobs.fetch_into(tiles.store, sink, refit, self._limits.in_time)
            except Abandoned as error:
                self._abandoned += error.transfers
                if isinstance(interrupt := error.__context__, KeyboardInterrupt | SystemExit):
                    raise interrupt from None
                raise TransferFailed(error) from None
            except TransferFailed as error:
                # A silent holder soon loses its session, and then nobody seems to hold its tiles.
                was_silent |= isinstance(error, Silent)
                if isinstance(error, CorruptTransfer) or not (
                    was_silent and self._limits.patient()
                ):
                    raise
                time.sleep(RETRY_SECONDS)
        refit.stages["pull"] += time.perf_counter() - began


class DirectInstall:
    """A recipe, bound to one plan. Patches come before the pause, and whole tiles in it."""

    def __init__(
        self, recipe: Installable, tiles: OwnTiles, reader: DirectReader, devices: set[torch.device]
    ) -> None:
        self._recipe, self._tiles, self._reader = recipe, tiles, reader
        scratch, places = reader.scratch, tiles.places
        self._memory = as_tensor(scratch, devices)
        self._waves, offsets = _into_waves(places.sizes)
        # Where each tile lies in the scratch arena, if it has to pass through there.
        self._in_scratch = places._replace(offsets=offsets)
        views = blocks_in(self._memory, tiles.catalog, tiles.boxes, offsets)
        found = [(row, copy) for row, view in enumerate(views) for copy in recipe.copies(*view)]
        rows = np.array([row for row, _ in found], np.int64)
        copies = [copy for _, copy in found]
        starts = np.array([source.data_ptr() - scratch.address for _, source in copies], np.int64)
        self._in_place = InPlace(copies, starts - offsets[rows] + places.offsets[rows], places)
        live = self._in_place.live
        # By tile, the copies that are left to torch.
        self._copies: dict[int, list[Copy]] = defaultdict(list)
        for row, copy in compress(found, ~live.taken):
            self._copies[row].append(copy)
        self._copied = np.array(list(self._copies), np.int64)
        alone = np.bincount(live.rows, minlength=len(offsets))[live.rows] == 1
        # The entries that are all there is to do for their tiles, and need no scratch.
        self._landing = alone & live.contiguous & ~np.isin(live.rows, self._copied)
        self._regions = live.regions
        reader.agent.mover.register(self._regions)

    def prepare(self, delivery: Delivery) -> None:
        """Nothing can be done before the pause."""

    def check(self, delivery: Delivery, holds: Commit) -> None:
        """A holder that is away must be found out while the engine still has a whole version."""
        self._reader.check_quiet()
        rows, patched = self._in_place.live.rows, self._in_place.to_patch(delivery, holds)
        whole = np.ones(len(self._tiles.boxes), bool)
        whole[rows[patched]] = False
        whole[rows[~patched]] = whole[self._copied] = True
        self._reader.check_held(self._tiles, np.flatnonzero(whole))

    def prove(self, delivery: Delivery) -> None:
        self._recipe.prove(partial(self._fetch, delivery=delivery))

    def install(self, delivery: Delivery, holds: Commit, written: Written) -> None:
        def copy() -> None:
            wrong = self._in_place.install(delivery, holds, None, written)
            self._land(wrong[self._landing[wrong]], delivery)
            self._pass_through_scratch(wrong[~self._landing[wrong]], delivery)
            for copies in self._copies.values():
                written.add_copies(copies)

        def fetch(name: str, box: Box, into: Tensor) -> None:
            self._fetch(name, box, into, delivery)
            written.whole[Reason.LOADED] += into.nbytes

        self._recipe.install(copy, fetch)

    def close(self) -> None:
        self._reader.agent.mover.deregister(self._regions)

    def _land(self, entries: Ints, delivery: Delivery) -> None:
        live = self._in_place.live
        rows = live.rows[entries]

        def take(landed: Ints) -> Mask:
            good: Mask = live.digest(entries[landed]) == delivery.digests[rows[landed]]
            return good

        self._reader.pull(self._tiles, rows, live.addresses(entries), take)

    def _pass_through_scratch(self, entries: Ints, delivery: Delivery) -> None:
        """Brings these entries' tiles, and every tile that torch copies."""
        live, scratch = self._in_place.live, self._reader.scratch

        def use(rows: Ints) -> None:
            own = entries[np.isin(live.rows[entries], rows)]
            offsets, digests = (
                self._in_scratch.offsets[live.rows[own]],
                delivery.digests[live.rows[own]],
            )
            outcomes = live.install(
                own, PatchPlaces.none(len(own), WHOLE), scratch, offsets, digests, 1
            )
            if (outcomes == Installed.WRONG).any():
                raise TransferFailed("A tile changed between its check and its copy.")
            accelerators.copy_all([c for row in rows.tolist() for c in self._copies.get(row, ())])

        rows = np.union1d(live.rows[entries], self._copied)
        self._pull_waves(
            rows,
            self._waves[rows],
            self._in_scratch.take(rows),
            delivery,
            lambda which: use(rows[which]),
        )

    def _fetch(self, name: str, box: Box, into: Tensor, delivery: Delivery) -> None:
        tiles = self._tiles
        same_tensor = tiles.rows_of(name)
        wanted = BoxTable.of(tiles.catalog, [(name, box)])
        rows = same_tensor[wanted.overlaps(tiles.boxes[same_tensor])[1]]
        waves, offsets = _into_waves(tiles.places.sizes[rows])
        copies = []
        for _, tile, data in blocks_in(self._memory, tiles.catalog, tiles.boxes[rows], offsets):
            common = tile.intersect(box)
            assert common is not None
            copies.append((into[common.within(box)], data[common.within(tile)]))

        def use(which: Ints) -> None:
            accelerators.copy_all([copies[number] for number in which.tolist()])

        places = tiles.places.take(rows)._replace(offsets=offsets)
        self._pull_waves(rows, waves, places, delivery, use)

    def _pull_waves(
        self,
        rows: Ints,
        waves: Ints,
        places: Places,
        delivery: Delivery,
        use: Callable[[Ints], None],
    ) -> None:
        """`use` is told which of `rows` lie verified at their `places` in the scratch arena."""
        scratch = self._reader.scratch
        for wave in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(waves)) + 1):

            def take(landed: Ints, wave: Ints = wave) -> Mask:
                which = wave[landed]
                good: Mask = scratch.digest(places.take(which)) == delivery.digests[rows[which]]
                use(which[good])
                return good

            self._reader.pull(
                self._tiles, rows[wave], scratch.addresses(places.offsets[wave]), take
            )


def _into_waves(sizes: Ints) -> tuple[Ints, Ints]:
    """For tiles of these sizes, each one's wave and its offset in the scratch arena."""
    sizes = sizes + -sizes % ALIGNMENT
    return np.divmod(np.cumsum(sizes) - sizes, WAVE_BYTES)
