"""Installs from a staging arena: the modes "staged" and "device"."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from kuberefit import accelerators
from kuberefit.capture import Installable
from kuberefit.capture.recipes.blocks import Blocks
from kuberefit.capture.recipes.recipe import Fetch
from kuberefit.errors import InstallFailed, TransferFailed
from kuberefit.geometry.box import Box, subtract
from kuberefit.geometry.catalog import Ints
from kuberefit.geometry.table import BoxTable
from kuberefit.memory.arena import Mask
from kuberefit.memory.host import HostArena
from kuberefit.memory.live import Copy
from kuberefit.memory.tensors import as_tensor, blocks_in
from kuberefit.planning.packing import ALIGNMENT
from kuberefit.rank.in_place import Delivery, InPlace, Reason, Written
from kuberefit.rank.tiles import OwnTiles
from kuberefit.transfer.mover import THREADS
from kuberefit.v1.fleet_pb2 import Commit
from kuberefit.wire.protocol import require


class StagingDamaged(TransferFailed):
    """Staged tiles have changed since they were verified. `rows` are those of the agent's store."""

    def __init__(self, rows: Ints) -> None:
        super().__init__("Staged tiles no longer match their digests.")
        self.rows = rows


class StagedInstall:
    """A recipe, bound to one arena and one plan. Every byte is verified as it is used.

    With `mirror`, the copies that the install pass cannot do read from that device's memory.
    """

    def __init__(
        self,
        recipe: Installable,
        tiles: OwnTiles,
        arena: HostArena,
        devices: set[torch.device],
        mirror: torch.device | None,
    ) -> None:
        self._recipe, self._tiles, self.arena = recipe, tiles, arena
        catalog, offsets, places = tiles.catalog, tiles.block_offsets, tiles.places
        inside = arena.contains(offsets, tiles.blocks.nbytes(catalog))
        require(inside and arena.contains(*places[:2]), "a tile lies outside its arena")
        arena.populate()
        blocks = blocks_in(as_tensor(arena, devices), catalog, tiles.blocks, offsets)
        self._blocks = _disjoint(blocks, tiles.blocks)
        copies = self._blocks.copies(recipe)
        starts = np.array([source.data_ptr() - arena.address for _, source in copies], np.int64)
        self._in_place = InPlace(copies, starts, places)

        # What is left to torch: the blocks that those copies read, and the tiles in them.
        left = ~self._in_place.live.taken
        read = np.unique(offsets.searchsorted(starts[left], "right") - 1)
        self._copied = np.flatnonzero(
            np.isin(offsets.searchsorted(places.offsets, "right") - 1, read)
        )
        # In device mode, the copies that bring those blocks to the device ahead of the pause.
        self._upload: list[Copy] = []
        self._uploaded = False
        if mirror is not None and len(read):
            for number, there in zip(read.tolist(), _mirrored(tiles, read, mirror), strict=True):
                self._upload.append((there[2], blocks[number][2]))
                blocks[number] = there
            copies = _disjoint(blocks, tiles.blocks).copies(recipe)
        self._copies = list(compress(copies, left))

    def prepare(self, delivery: Delivery) -> None:
        self._uploaded = False
        if self._upload and not len(self._wrong(self._copied, delivery)):
            accelerators.copy_all(self._upload)
            self._uploaded = True

    def check(self, delivery: Delivery, holds: Commit) -> None:
        if self.arena.stamp != delivery.handover.stamp:
            version = delivery.handover.commit.version
            raise InstallFailed(f"Version {version} is no longer in the staging buffer.")

    def prove(self, delivery: Delivery) -> None:
        with self._reading(delivery, Written()) as (fetch, _):
            self._recipe.prove(fetch)

    def install(self, delivery: Delivery, holds: Commit, written: Written) -> None:
        with self._reading(delivery, written) as (fetch, damaged):

            def copy() -> None:
                wrong = self._in_place.install(delivery, holds, self.arena, written)
                damaged[self._in_place.live.rows[wrong]] = True
                if not self._uploaded:
                    damaged[self._wrong(self._copied, delivery)] = True
                    accelerators.copy_all(self._upload)
                accelerators.copy_all(self._copies)
                written.add_copies(self._copies)

            self._recipe.install(copy, fetch)
        self.check(delivery, holds)

    def close(self) -> None:
        """It holds nothing but references."""

    @contextmanager
    def _reading(self, delivery: Delivery, written: Written) -> Iterator[tuple[Fetch, Mask]]:
        """It raises for damaged tiles only at the end, since an engine cannot stop in mid-load."""
        tiles, fetched = self._tiles, set()
        damaged = np.zeros(len(tiles.boxes), bool)

        def fetch(name: str, box: Box, into: Tensor) -> None:
            if name not in fetched:
                fetched.add(name)
                rows = tiles.rows_of(name)
                damaged[self._wrong(rows, delivery)] = True
                written.whole[Reason.LOADED] += int(tiles.places.sizes[rows].sum())
            self._blocks.fetch(name, box, into)

        try:
            yield fetch, damaged
        except Exception:
            if not damaged.any():
                raise
        if damaged.any():
            raise StagingDamaged(tiles.store_rows[damaged])

    def _wrong(self, rows: Ints, delivery: Delivery) -> Ints:
        found = self.arena.digest(self._tiles.places.take(rows), THREADS)
        wrong: Ints = rows[found != delivery.digests[rows]]
        return wrong


def _mirrored(tiles: OwnTiles, blocks: Ints, device: torch.device) -> list[tuple[str, Box, Tensor]]:
    sizes = tiles.blocks[blocks].nbytes(tiles.catalog)
    sizes += -sizes % ALIGNMENT
    memory = accelerators.allocate(int(sizes.sum()), device)
    return blocks_in(memory, tiles.catalog, tiles.blocks[blocks], np.cumsum(sizes) - sizes)


def _disjoint(blocks: list[tuple[str, Box, Tensor]], boxes: BoxTable) -> Blocks:
    """Where trainer shards partly overlap, the earlier block gives the common part."""
    earlier = defaultdict(list)
    for mine, theirs in zip(*(rows.tolist() for rows in boxes.overlaps(boxes)), strict=True):
        if theirs < mine:
            earlier[mine].append(blocks[theirs][1])
    by_name: dict[str, list[tuple[Box, Tensor]]] = defaultdict(list)
    for number, (name, box, tensor) in enumerate(blocks):
        parts = subtract([box], earlier.get(number, ()))
        by_name[name] += [(p, tensor if p == box else tensor[p.within(box)]) for p in parts]
    return Blocks(by_name)
