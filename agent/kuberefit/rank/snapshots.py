"""How a trainer rank's shards get into a slot, and what changed on the way."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from kuberefit.accelerators import CPU, NoRoom
from kuberefit.errors import NotFinite
from kuberefit.geometry.catalog import Ints
from kuberefit.kernels import WHOLE, Published
from kuberefit.kernels.device import passes_on
from kuberefit.memory.arena import PatchPlaces
from kuberefit.memory.device import DeviceArena, can_hold_tiles
from kuberefit.memory.host import HostArena
from kuberefit.memory.published import Previous
from kuberefit.memory.repack import repack
from kuberefit.planning.edges import Edges
from kuberefit.planning.packing import ALIGNMENT
from kuberefit.rank.arrangement import Arrangement, Contents, tensors_of
from kuberefit.rank.device_copy import DeviceCopy
from kuberefit.trainers.source import Held
from kuberefit.transfer.mover import THREADS
from kuberefit.transfer.patch_log import MAX_SHARE, PatchWriter
from kuberefit.transfer.store import UNKNOWN
from kuberefit.wire.words import some

log = logging.getLogger(__name__)

# A patch this small costs nothing, so it is made even for a tile that is not much larger.
SMALL_PATCH_BYTES = 256
# Bringing an older snapshot up to date takes scattered writes. Past this share of a tile in
# patches, they cost more than it does to write the tile from end to end.
MAX_CATCH_UP_SHARE = 0.015


class Keep(Enum):
    """Where a published version lies."""

    # In the live tensors, as far as readers can take it from there. A single slot has the rest.
    LENT = auto()
    HOST = auto()
    # As HOST, and the last version also on the shards' GPU.
    DEVICE = auto()


class Written(NamedTuple):
    """The pass is over, and the tensors may change unless they are lent."""

    contents: Contents
    # What is left to do before the slot holds them. It must end before the next write begins.
    rest: Callable[[], None] | None


@dataclass(eq=False)
class Slot:
    """Room for one snapshot."""

    number: int
    arena: HostArena | None = None
    # None while it is empty or being written.
    contents: Contents | None = None


class SnapshotWriter:
    """Runs the publish pass. Only one thread at a time calls it.

    `folder` is where to make arenas that a sidecar maps, if there is one.
    """

    def __init__(self, keep: Keep, folder: Path | None, require_finite: bool) -> None:
        self._keep, self._folder, self._require_finite = keep, folder, require_finite
        self._arrangement: Arrangement | None = None
        # The readers' edges that it was last found to suit.
        self._edges: Edges | None = None
        # The slot that was written last.
        self._newest: Slot | None = None
        # The pass writes its patches here, and only the pages that it uses take up memory.
        self._patches = HostArena(0)
        # Set if the pass runs on a GPU. It has what the slot would have of lent tiles, too.
        self._copy: DeviceCopy | None = None

    def arrange(self, held: Held, edges: Edges) -> Arrangement:
        """The last arrangement, unless the shards have changed or a reader needs a new cut."""
        old = self._arrangement if self._arrangement and self._arrangement.fits(held) else None
        if old and (edges is self._edges or old.edges.includes(edges)):
            self._edges = edges
            return old
        new = self._new_arrangement(held, edges)
        if old and (old.id, old.tiles.device) == (new.id, new.tiles.device):
            old.edges, new = edges, old
        self._arrangement = new
        return new

    def write(
        self, slot: Slot, version: int, held: Held, arrangement: Arrangement, patch_share: float
    ) -> Written:
        """A tile gets a patch if that takes no more than `patch_share` of its bytes."""
        last = self._newest.contents if self._newest and patch_share else None
        was, slot.contents = slot.contents, None
        if self._keep is Keep.LENT:
            return Written(self._lend(slot, version, held, arrangement), None)
        before, arena = slot.arena, self._arena_of(slot, arrangement)
        was = was if arena is before else None
        if copy := self._copy:
            previous = copy.previous(last, arrangement, arena)
        else:
            previous = _previous(arena, was, last, arrangement) if last else None
        sizes, offsets = arrangement.places.sizes, arrangement.places.offsets
        limits = np.minimum(np.maximum(sizes * patch_share, SMALL_PATCH_BYTES), sizes * MAX_SHARE)
        target = copy.arena if copy else arena
        published, not_finite = self._run_pass(
            version, held, arrangement, target, previous, limits.astype(np.int64)
        )
        own = copy.arena if copy and copy.arena.gpu.reachable else None
        contents = Contents(
            version, arrangement, arena, own, offsets, published.digests, not_finite
        )

        def rest() -> None:
            since = last.version if last else UNKNOWN
            self._keep_patches(arrangement.log, since, version, published)
            if copy:
                copy.bring_to_host(contents, was)
            slot.contents, self._newest = contents._replace(own=None), slot

        if not copy:
            rest()
        return Written(contents, rest if copy else None)

    def _lend(self, slot: Slot, version: int, held: Held, arrangement: Arrangement) -> Contents:
        rest = self._copy.arena if self._copy else self._arena_of(slot, arrangement)
        places = arrangement.places
        published, not_finite = self._run_pass(
            version, held, arrangement, rest, None, 0 * places.sizes
        )
        lent, offsets = arrangement.tiles.lend(tensors_of(held), rest, places.offsets)
        return Contents(version, arrangement, None, lent, offsets, published.digests, not_finite)

    def _new_arrangement(self, held: Held, edges: Edges) -> Arrangement:
        lend, shared = self._keep is Keep.LENT, self._folder is not None
        device = CPU if self._keep is Keep.HOST else _main_device(held)
        if can_hold_tiles(device) if lend else passes_on(device):
            try:
                arrangement = Arrangement(held, edges, lend, shared, device)
                copy, nbytes = self._copy, arrangement.packing.nbytes
                if not (copy and copy.arena.gpu.device == device and copy.arena.nbytes >= nbytes):
                    self._replace_copy(DeviceCopy(DeviceArena(nbytes, device)))
                return arrangement
            except NoRoom as error:
                if not lend:
                    raise
                log.warning("Tiles will pass through host memory. %s", error)
        self._replace_copy(None)
        return Arrangement(held, edges, lend, shared, CPU)

    def _replace_copy(self, new: DeviceCopy | None) -> None:
        if self._copy:
            self._copy.arena.linger()
        self._copy = new

    def _arena_of(self, slot: Slot, arrangement: Arrangement) -> HostArena:
        if slot.arena is None or slot.arena.nbytes < arrangement.packing.nbytes:
            nbytes = max(arrangement.packing.nbytes, ALIGNMENT)
            slot.arena = HostArena.allocate(nbytes, self._folder)
        return slot.arena

    def _run_pass(
        self,
        version: int,
        held: Held,
        arrangement: Arrangement,
        target: HostArena | DeviceArena,
        previous: Previous | None,
        limits: Ints,
    ) -> tuple[Published, list[str]]:
        """With the names of the tensors that have a NaN or an Inf."""
        if previous and self._patches.nbytes < limits.sum():
            self._patches = HostArena(int(limits.sum()))
        tensors, layout = partial(tensors_of, held), arrangement.layout
        published = arrangement.tiles.publish(
            tensors, target, arrangement.places.offsets, previous, limits, self._patches, THREADS
        )
        numbers = np.unique(layout.tiles.tensor[published.not_finite]).tolist()
        not_finite = [layout.catalog.names[number] for number in numbers]
        if not_finite and self._require_finite:
            raise NotFinite(
                f"Version {version} has NaN or Inf in {some(not_finite)}, and was not published."
            )
        return published, not_finite

    def _keep_patches(
        self, patches: PatchWriter, last: int, version: int, published: Published
    ) -> None:
        step, nbytes = patches.begin(last, version), published.patch_bytes
        step.offsets, step.sizes = published.patch_offsets, published.patch_sizes
        if not nbytes:
            return
        if patches.reserve(nbytes) is None or step.arena is None:
            step.sizes[step.sizes > 0] = WHOLE
        else:
            step.arena.array()[:nbytes] = self._patches.array()[:nbytes]


def _previous(
    arena: HostArena, was: Contents | None, last: Contents, arrangement: Arrangement
) -> Previous | None:
    """Where the pass finds the last version. `was` is what `arena`, which it writes to, has now.

    A tile that small patches bring to that version is compared in place, which saves writing it.
    """
    places, catalog = arrangement.places, arrangement.layout.catalog
    assert last.arena is not None
    everywhere, nothing = np.ones(len(places.sizes), bool), PatchPlaces.none(len(places.sizes))
    if last.arrangement is not arrangement:
        if last.arrangement.layout.catalog.key != catalog.key:
            return None
        repack(catalog, last.arena, last.arrangement.packing, arena, arrangement.packing)
        return Previous(arena, everywhere, nothing)
    steps = None
    if was and was.arrangement is arrangement:
        steps = arrangement.log.between(was.version, last.version)
    if steps is None:
        return Previous(last.arena, ~everywhere, nothing)
    catch_up = sum(np.where(step.sizes == WHOLE, places.sizes, step.sizes) for step in steps)
    in_place = catch_up <= places.sizes * MAX_CATCH_UP_SHARE
    for step in steps[:-1]:
        arena.patch(places.take(in_place), step.patches.take(in_place), THREADS)
    return Previous(last.arena, in_place, steps[-1].patches if steps else nothing)


def _main_device(held: Held) -> torch.device:
    nbytes: Counter[torch.device] = Counter()
    for tensor in tensors_of(held):
        nbytes[tensor.device] += tensor.nbytes
    return max(nbytes, key=nbytes.__getitem__, default=CPU)
