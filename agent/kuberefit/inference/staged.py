"""Installs from a staging arena, in the modes "staged" and "device".

Staging can change after it was verified, as when the agent begins another version. So its stamp is
checked before and after an install, and each tile's digest as the tile is used. Damaged tiles raise
StagingDamaged, after which the rank has them pulled again and repeats the install.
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
from kuberefit.inference.capture.recipe import Blocks, CachedCopies, Copy, Fetch, Route
from kuberefit.inference.in_place import InPlace, InstalledBytes, StagedVersion, WhyWhole
from kuberefit.inference.install import Install
from kuberefit.inference.layouts import scatter
from kuberefit.inference.layouts.maps import memory_of
from kuberefit.inference.mapped_pass import LiveDigests
from kuberefit.inference.verdict import Verdict
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles import accelerators
from kuberefit.tiles.arena import THREADS, Mask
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

        def use(batch: Ints) -> None:
            scatter.copy_all([copy for n in batch.tolist() for copy in self._copies[n]])

        found = self._uploader.upload_checked(arena, self._places, use)
        wrong: Ints = self.rows[found != digests[self.rows]]
        return wrong


class StagingDamaged(TransferFailed):
    """Staged tiles have changed since they were verified."""

    def __init__(self, numbers: Ints) -> None:
        super().__init__("Staged tiles no longer match their digests.")
        self.numbers = numbers


class StagedInstall(Install):
    """Takes whole tiles from one arena. `devices` are those of the model."""

    def __init__(
        self,
        recipe: Route,
        tiles: Tiling,
        arena: HostArena | DeviceArena,
        recorded: LiveDigests,
        devices: Iterable[torch.device],
    ) -> None:
        super().__init__(recipe, tiles, recorded)
        self.arena = arena
        # Made now, so that a fetch in the pause does not have to.
        gpus = accelerators.gpus(devices) if isinstance(arena, HostArena) else []
        self._uploaders = {gpu.device: GpuUploader.to(gpu.device) for gpu in gpus}
        # The tiles that the install or the proof under way has found damaged.
        self._damaged = np.zeros(len(tiles), bool)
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
        self._uploaded: UploadedCopies | None = None
        if crosses.any():
            rows = np.flatnonzero(np.isin(blocks_of_tiles, read[crosses]))
            boxes = (parts[block] for block in blocks_of_tiles[rows].tolist())
            device = memory_of(to_torch[int(crosses.argmax())][0]).device
            self._uploaded = UploadedCopies(recipe, tiles, rows, boxes, device)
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
        flags[self.in_place.always_copied] = False
        return flags

    def check(self, staged: StagedVersion, holds: Commit) -> None:
        if self.arena.stamp != staged.handover.stamp:
            version = staged.handover.commit.version
            raise InstallFailed(f"Version {version} is no longer in the staging buffer.")

    def install(
        self,
        staged: StagedVersion,
        holds: Commit,
        written: InstalledBytes,
        on_damage: Callable[[set[Hashable]], None],
    ) -> None:
        super().install(staged, holds, written, on_damage)
        self.check(staged, holds)

    def verify(self, cached: CachedCopies, staged: StagedVersion) -> Verdict:
        self._catch_up(staged, np.flatnonzero(staged.behind))
        copies, places = self._blocks.copies(cached), self._tiles.places
        verdict = Verdict(copies, self._starts(copies), places, staged.digests, self._recorded)
        left = (copies[number] for number in verdict.left.tolist())
        # CUDA refuses a copy that crosses the edge of a pinned piece.
        verdict.compare((to, source.clone() if self._uploaders else source) for to, source in left)
        return verdict

    def _copy(self, staged: StagedVersion, holds: Commit, written: InstalledBytes) -> None:
        catch_up, damaged = partial(self._catch_up, staged), self._damaged
        catch_up(np.flatnonzero(self._read_whole))
        wrong = self.in_place.install(staged, holds, self.arena, written, catch_up)
        damaged[self.in_place.live.rows[wrong]] = True
        damaged[self._wrong(self._copied, staged)] = True
        scatter.copy_all(self._copies)
        if self._uploaded and isinstance(self.arena, HostArena):
            damaged[self._uploaded.run(self.arena, staged.digests)] = True

    @contextmanager
    def _reading(
        self, staged: StagedVersion, written: InstalledBytes, paused: bool
    ) -> Iterator[Fetch]:
        """Note damaged tiles, and raise only at the end: an engine cannot stop in mid-load."""
        tiles, damaged, fetched, checked = self._tiles, self._damaged, set(), set()
        damaged[:] = False

        def fetch(name: str, box: Box, into: Tensor) -> None:
            rows = tiles.rows_of(name)
            if name not in fetched:
                fetched.add(name)
                self._read_whole[rows] = True
                if paused:
                    self._catch_up(staged, rows)
                written.whole[WhyWhole.LOADED] += int(tiles.places.sizes[rows].sum())
            if not into.is_cpu and isinstance(self.arena, HostArena):
                uploader = GpuUploader.to(into.device)
                rows, _, copy_out = self._through(uploader.scratch.tensor, name, box, into)
                found = uploader.upload_checked(self.arena, tiles.places.take(rows), copy_out)
                damaged[rows[found != staged.digests[rows]]] = True
                return
            if name not in checked:
                checked.add(name)
                damaged[self._wrong(rows, staged)] = True
            self._blocks.fetch(name, box, into)

        try:
            yield fetch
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
