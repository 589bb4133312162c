"""`snapshot="device"`: the last version on the GPU, and the host's snapshots that follow it."""

from __future__ import annotations

import numpy as np

from kuberefit.geometry.catalog import Ints
from kuberefit.kernels import WHOLE
from kuberefit.memory import pinning
from kuberefit.memory.arena import Mask, PatchPlaces
from kuberefit.memory.device import DeviceArena
from kuberefit.memory.host import HostArena
from kuberefit.memory.published import Previous
from kuberefit.memory.repack import repack
from kuberefit.rank.arrangement import Arrangement, Contents
from kuberefit.transfer.mover import THREADS

# Past this share of a tile in patches, a copy over PCIe is quicker than the scattered writes.
MAX_PATCHED_SHARE = 0.15
# Patches never touch most of a host snapshot, so a fault there would stay. Each version therefore
# digests one in this many of its tiles.
SCRUB_VERSIONS = 17


class DeviceCopy:
    """One thread at a time calls it."""

    def __init__(self, arena: DeviceArena) -> None:
        self.arena = arena
        # The cut and the version that it holds. None while it is being written.
        self._holds: tuple[Arrangement, int] | None = None
        self._versions = 0

    def previous(
        self, last: Contents | None, arrangement: Arrangement, spare: HostArena
    ) -> Previous | None:
        """For the pass that is about to write to it. A new cut of `last` is made in `spare`."""
        held, self._holds = self._holds, None
        places, catalog = arrangement.places, arrangement.layout.catalog
        if last is None or last.arrangement.layout.catalog.key != catalog.key:
            return None
        if held != (arrangement, last.version):
            source = last.arena
            assert source is not None
            if last.arrangement is not arrangement:
                repack(catalog, source, last.arrangement.packing, spare, arrangement.packing)
                source = spare
            everything = np.array([0]), np.array([arrangement.packing.nbytes])
            pinning.pin(source, *everything, self.arena.gpu, paced=False)
            pinning.upload(source, *everything, self.arena, everything[0])
        count = len(places.sizes)
        return Previous(self.arena, np.ones(count, bool), PatchPlaces.none(count))

    def bring_to_host(self, new: Contents, was: Contents | None) -> None:
        """It holds `new`, whose arena still has `was`."""
        self._holds, self._versions = (new.arrangement, new.version), self._versions + 1
        host, places = new.arena, new.arrangement.places
        assert host is not None
        whole = np.flatnonzero(~self._patch(host, new, was))
        offsets, sizes, _ = places.take(whole[np.argsort(places.offsets[whole])])
        pinning.pin(host, offsets, sizes, self.arena.gpu, paced=True)
        pinning.download(host, offsets, sizes, self.arena, offsets)

    def _patch(self, host: HostArena, new: Contents, was: Contents | None) -> Mask:
        """Returns the tiles that are right afterwards."""
        places = new.arrangement.places
        right = np.zeros(len(places.sizes), bool)
        if was is None or was.arrangement is not new.arrangement:
            return right
        if not (steps := new.arrangement.log.between(was.version, new.version)):
            return right
        cost = sum(np.where(step.sizes == WHOLE, places.sizes, step.sizes) for step in steps)
        rows: Ints = np.flatnonzero(cost <= places.sizes * MAX_PATCHED_SHARE)
        digests = was.digests[rows]
        for step in steps:
            digests += host.patch(places.take(rows), step.patches.take(rows), THREADS)
        scrubbed = (rows + self._versions) % SCRUB_VERSIONS == 0
        digests[scrubbed] = host.digest(places.take(rows[scrubbed]), THREADS)
        right[rows] = digests == new.digests[rows]
        return right
