"""Installs from a staging arena: the modes "staged" and "device".

torch would first gather a strided source in pageable memory. So the tiles cross as they lie, are
checked on the GPU, and are cast or sliced there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from kuberefit.errors import InstallFailed, TransferFailed
from kuberefit.inference.capture.recipe import Blocks, CachedCopies, Copy, Fetch, ProofFetch, Route
from kuberefit.inference.in_place import InPlace, InstalledBytes, StagedVersion, WhyWhole
from kuberefit.inference.layouts import scatter
from kuberefit.inference.layouts.maps import memory_of
from kuberefit.inference.mapped_pass import LiveDigests
from kuberefit.inference.verdict import Verdict
from kuberefit.kernels.device import passes_on
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles import accelerators
from kuberefit.tiles.arena import THREADS, Mask, Places
from kuberefit.tiles.boxes import Box, BoxTable, subtract
from kuberefit.tiles.device import DeviceArena
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.tensors import as_tensor, blocks_in
from kuberefit.tiles.tiling import Tiling
from kuberefit.tiles.uploader import Batches, GpuUploader
from kuberefit.v1.fleet_pb2 import Commit


class UploadedCopies:
    """Does all cached copies from the tiles at `rows`. `parts` has the boxes of each that count.

    These are the casts and slices from host staging to a GPU. torch would first gather a
    strided source in pageable memory, so the tiles cross as they lie and are cast on the GPU.
    """

    def __init__(
        self,
        recipe: CachedCopies,
        tiles: Tiling,
        rows: Ints,
        parts: Iterable[list[Box]],
        device: torch.device,
    ) -> None:
        self.rows, self._places = rows, tiles.places.take(rows)
        self._uploader = GpuUploader.to(device)
        self._checks_there = passes_on(device) is not None
        batches = Batches.of(self._places.sizes)
        views = blocks_in(
            self._uploader.scratch.tensor, tiles.catalog, tiles.boxes[rows], batches.offsets
        )
        # By the tile's place in `rows`.
        self._copies: dict[int, list[Copy]] = defaultdict(list)
        for number, ((name, tile, data), boxes) in enumerate(zip(views, parts, strict=True)):
            for part in filter(None, map(tile.intersect, boxes)):
                self._copies[number] += recipe.copies(name, part, data[part.within(tile)])

    def run(self, arena: HostArena, digests: Ints) -> Ints:
        """Do the copies, and return the rows of the tiles that did not match their digests."""
        found = np.zeros(len(self.rows), np.int64)

        def use(batch: Ints, there: Places) -> None:
            if self._checks_there:
                found[batch] = self._uploader.scratch.digest(there)
            else:
                found[batch] = arena.digest(self._places.take(batch), THREADS)
            scatter.copy_all([copy for n in batch.tolist() for copy in self._copies[n]])

        self._uploader.carry_tiles(arena, self._places, use)
        wrong: Ints = self.rows[found != digests[self.rows]]
        return wrong


class StagingDamaged(TransferFailed):
    """Staged tiles have changed since they were verified."""

    def __init__(self, numbers: Ints) -> None:
        super().__init__("Staged tiles no longer match their digests.")
        self.numbers = numbers


class StagedInstall:
    """Binds a route to one arena and one plan, and verifies every byte as it is used."""

    def __init__(
        self, recipe: Route, tiles: Tiling, arena: HostArena | DeviceArena, recorded: LiveDigests
    ) -> None:
        self._recorded = recorded
        # The digests of the last version that was proved.
        self._proved: Ints | None = None
        self._recipe, self._tiles, self.arena = recipe, tiles, arena
        (table, offsets), places = tiles.blocks, tiles.places
        blocks = blocks_in(as_tensor(arena), tiles.catalog, table, offsets)
        parts = _disjoint_parts([box for _, box, _ in blocks], table)
        by_name: dict[str, list[tuple[Box, Tensor]]] = defaultdict(list)
        for (name, box, data), own in zip(blocks, parts, strict=True):
            by_name[name] += [(p, data if p == box else data[p.within(box)]) for p in own]
        self._blocks = Blocks(by_name)
        copies = self._blocks.copies(recipe)
        starts = self._starts(copies)
        self.in_place = InPlace(copies, starts, places, recorded)

        # What is left to torch. A block that is read for a GPU crosses to it first.
        left = ~self.in_place.live.taken
        to_torch = list(compress(copies, left))
        read = offsets.searchsorted(starts[left], "right") - 1
        crosses = np.array([s.is_cpu and not memory_of(d).is_cpu for d, s in to_torch], bool)
        blocks_of_tiles = offsets.searchsorted(places.offsets, "right") - 1
        self._carried: UploadedCopies | None = None
        if crosses.any():
            rows = np.flatnonzero(np.isin(blocks_of_tiles, read[crosses]))
            boxes = (parts[block] for block in blocks_of_tiles[rows].tolist())
            device = memory_of(to_torch[int(crosses.argmax())][0]).device
            self._carried = UploadedCopies(recipe, tiles, rows, boxes, device)
        # The copies that read the arena itself, and the tiles in their blocks.
        stays = ~np.isin(read, read[crosses])
        self._copies = list(compress(to_torch, stays))
        self._copied = np.flatnonzero(np.isin(blocks_of_tiles, read[stays]))
        # The tiles that torch reads, or that the loader or a proof has ever fetched.
        self._read_whole = np.isin(blocks_of_tiles, read)

    @property
    def patch_only(self) -> Mask:
        """The tiles that it does not expect to read in staging, if they have patches."""
        flags = ~self._read_whole
        flags[self.in_place.hopeless] = False
        return flags

    def check(self, staged: StagedVersion, holds: Commit) -> None:
        if self.arena.stamp != staged.handover.stamp:
            version = staged.handover.commit.version
            raise InstallFailed(f"Version {version} is no longer in the staging buffer.")

    def prove(self, staged: StagedVersion, paused: bool = True) -> None:
        with self._reading(staged, InstalledBytes(), paused) as (fetch, _):
            self._recipe.prove(ProofFetch(fetch, self._tiles, staged.digests, self._proved))
        self._proved = staged.digests

    def install(
        self,
        staged: StagedVersion,
        holds: Commit,
        written: InstalledBytes,
        on_damage: Callable[[set[Hashable]], None],
    ) -> None:
        with self._reading(staged, written) as (fetch, damaged):

            def copy() -> None:
                catch_up = partial(self._catch_up, staged)
                catch_up(np.flatnonzero(self._read_whole))
                wrong = self.in_place.install(staged, holds, self.arena, written, catch_up)
                damaged[self.in_place.live.rows[wrong]] = True
                damaged[self._wrong(self._copied, staged)] = True
                scatter.copy_all(self._copies)
                if self._carried and isinstance(self.arena, HostArena):
                    damaged[self._carried.run(self.arena, staged.digests)] = True
                on_damage(self.in_place.live.settle())

            self._recipe.install(copy, fetch)
        self.check(staged, holds)

    def verify(self, cached: CachedCopies, staged: StagedVersion) -> Verdict:
        self._catch_up(staged, np.flatnonzero(staged.behind))
        copies, places = self._blocks.copies(cached), self._tiles.places
        verdict = Verdict(copies, self._starts(copies), places, staged.digests, self._recorded)
        verdict.compare(copies[number] for number in verdict.left.tolist())
        return verdict

    def close(self) -> None:
        """Do nothing, since it holds only references."""

    @contextmanager
    def _reading(
        self, staged: StagedVersion, written: InstalledBytes, paused: bool = True
    ) -> Iterator[tuple[Fetch, Mask]]:
        """Note damaged tiles, and raise only at the end: an engine cannot stop in mid-load."""
        tiles, fetched = self._tiles, set()
        damaged = np.zeros(len(tiles.boxes), bool)

        def fetch(name: str, box: Box, into: Tensor) -> None:
            if name not in fetched:
                fetched.add(name)
                rows = tiles.rows_of(name)
                self._read_whole[rows] = True
                if paused:
                    self._catch_up(staged, rows)
                damaged[self._wrong(rows, staged)] = True
                written.whole[WhyWhole.LOADED] += int(tiles.places.sizes[rows].sum())
            self._blocks.fetch(name, box, into)

        try:
            yield fetch, damaged
        except Exception:
            if not damaged.any():
                raise
        if damaged.any():
            raise StagingDamaged(tiles.numbers[damaged])

    def _catch_up(self, staged: StagedVersion, rows: Ints) -> bool:
        """Write the patches that staging may owe these tiles, and return whether there were any.

        The agent or another rank may write the same values meanwhile, which does no harm. But only
        in the pause is it sure that the agent has not begun another version.
        """
        if not len(rows := rows[staged.behind[rows]]):
            return False
        if self.arena.stamp == staged.handover.stamp:
            rows = np.unique(rows)
            patches = staged.log.steps[-1].patches.take(rows)
            self.arena.patch(self._tiles.places.take(rows), patches, THREADS)
            staged.behind[rows] = False
        return True

    def _starts(self, copies: Sequence[Copy]) -> Ints:
        """Return where in the arena each copy's source begins."""
        addresses = [accelerators.address_of(source) for _, source in copies]
        return np.array(addresses, np.int64) - self.arena.address

    def _wrong(self, rows: Ints, staged: StagedVersion) -> Ints:
        found = self.arena.digest(self._tiles.places.take(rows), THREADS)
        wrong: Ints = rows[found != staged.digests[rows]]
        return wrong


def _disjoint_parts(boxes: list[Box], table: BoxTable) -> list[list[Box]]:
    """Return the parts of each block that count. Where two overlap, the earlier one does."""
    earlier = defaultdict(list)
    for mine, theirs in zip(*(rows.tolist() for rows in table.overlaps(table)), strict=True):
        if theirs < mine:
            earlier[mine].append(boxes[theirs])
    return [subtract([box], earlier.get(number, ())) for number, box in enumerate(boxes)]
