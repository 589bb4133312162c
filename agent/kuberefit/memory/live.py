"""An engine's live parameters as tiles, and the install pass over them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from kuberefit import kernels
from kuberefit.errors import InstallFailed
from kuberefit.geometry.catalog import Ints
from kuberefit.geometry.table import expand
from kuberefit.memory.arena import Arena, Mask, PatchPlaces, Places
from kuberefit.memory.strides import Runs, is_host_memory, padded
from kuberefit.transport.base import Region

# A cached copy, as (destination, source).
Copy = tuple[Tensor, Tensor]


class LiveTiles:
    """The tiles that cached copies put into host parameters byte for byte, and where they go.

    A copy counts if its source is a row of whole tiles, and the kernels can walk its destination.
    A tile that two copies read has an entry for each.
    """

    def __init__(self, copies: Sequence[Copy], starts: Ints, places: Places) -> None:
        """Each copy's source begins at its one of `starts`, counted as `places` are."""
        width = max((source.ndim for _, source in copies), default=1) or 1
        shapes = padded([tuple(source.shape) for _, source in copies], width, 1)
        read = padded([source.stride() for _, source in copies], width, 0)
        written = padded([destination.stride() for destination, _ in copies], width, 0)
        # Walk both sides in the order in which the source's elements lie.
        order = np.argsort(-read, axis=1, kind="stable")
        shapes, read, written = (np.take_along_axis(t, order, 1) for t in (shapes, read, written))
        items = np.array([source.element_size() for _, source in copies], np.int64)
        volumes, runs = shapes.prod(axis=1), Runs.of(shapes, written, items)
        plain = np.array([is_host_memory(d) and d.dtype == s.dtype for d, s in copies], bool)
        plain &= runs.walkable & (Runs.of(shapes, read, items).lengths == volumes)

        by_offset = np.argsort(places.offsets)
        ends = starts + volumes * items
        first = np.searchsorted(places.offsets[by_offset], starts)
        past = np.searchsorted((places.offsets + places.sizes)[by_offset], ends, "right")
        copy, nth = expand(np.where(plain, np.maximum(past - first, 0), 0))
        rows = by_offset[first[copy] + nth]
        within, sizes = places.offsets[rows] - starts[copy], places.sizes[rows]
        run_sizes, pitches = (runs.lengths * items)[copy], (runs.pitches * items)[copy]
        in_one_run = within % run_sizes + sizes <= run_sizes
        fits = in_one_run | ((within % run_sizes == 0) & (sizes % run_sizes == 0))
        fits &= run_sizes % places.item_sizes[rows] == 0

        covered = np.bincount(copy[fits], sizes[fits], len(copies))
        # The copies that the install pass does.
        self.taken: Mask = plain & (covered == volumes * items)
        self._destinations = [copies[n][0] for n in np.flatnonzero(self.taken).tolist()]
        self._starts = self._where_now()
        addresses = np.zeros(len(copies), np.int64)
        addresses[self.taken] = self._starts
        addresses = addresses[copy] + within // run_sizes * pitches + within % run_sizes
        run_sizes = np.where(in_one_run, sizes, run_sizes)
        tiles = kernels.Tiles(addresses, sizes, places.item_sizes[rows], run_sizes, pitches)
        self._tiles = tiles.take(self.taken[copy])
        # For each entry, its tile's row in `places`.
        self.rows: Ints = rows[self.taken[copy]]

    @property
    def contiguous(self) -> Mask:
        """The entries that a transport can write where they are."""
        same: Mask = self._tiles.row_sizes == self._tiles.sizes
        return same

    @property
    def regions(self) -> set[Region]:
        storages = (destination.untyped_storage() for destination in self._destinations)
        return {Region(each.data_ptr(), each.nbytes(), owner=each) for each in storages}

    def addresses(self, entries: Ints) -> Ints:
        """What a transport calls these contiguous entries."""
        return self._tiles.addresses[entries]

    def check_unmoved(self) -> None:
        if self._where_now() != self._starts:
            raise InstallFailed("A parameter's memory was freed or moved during the install.")

    def digest(self, entries: Ints) -> Ints:
        return kernels.digest(self._tiles.take(entries))

    def patch(self, entries: Ints, patches: PatchPlaces, threads: int) -> None:
        kernels.apply(self._tiles.take(entries), patches.for_kernels(), threads)

    def install(
        self,
        entries: Ints,
        patches: PatchPlaces,
        staging: Arena | None,
        offsets: Ints,
        digests: Ints,
        threads: int,
    ) -> Ints:
        """Patch and digest each entry, and copy it from its offset in `staging` if it then differs.

        Returns a `kernels.Installed` for each.
        """
        staged = staging.addresses(offsets) if staging else np.zeros(len(entries), np.int64)
        tiles = self._tiles.take(entries)
        return kernels.install(tiles, patches.for_kernels(), staged, digests, threads)

    def _where_now(self) -> list[int]:
        return [destination.data_ptr() for destination in self._destinations]
