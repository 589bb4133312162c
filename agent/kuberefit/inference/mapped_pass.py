"""Runs the install pass over tiles that reach their live tensors through layout maps.

A digest through a map is many times slower than a plain one, so an install avoids it. The pass
keeps the digest of what each tile holds, and that of each live tensor as it lies. A patch returns
its change to both. If the tile's digest is then the commit's, one plain pass over the live tensor
proves that nothing else has changed. So a tile's digest counts only while its live tensor's does.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import lru_cache

import numpy as np
import torch

from kuberefit import kernels
from kuberefit.inference.layouts.composition import Composition, compose
from kuberefit.inference.layouts.maps import Mapped
from kuberefit.kernels import WHOLE, Installed, Patches
from kuberefit.kernels.device import passes_on
from kuberefit.kernels.device.mapped import MappedOnGpu, mapped_passes_on
from kuberefit.kernels.mapped import MappedPasses, MappedTiles, Sections
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles.accelerators import address_of
from kuberefit.tiles.arena import THREADS, Mask, Places

# The digests of live tensors as they lay when all their bytes were last known to be right, by
# device, address and size. It outlives tilings and routes.
LiveDigests = dict[tuple[torch.device, int, int], int]


def for_kernels(to: Mapped, source: torch.Tensor, item_size: int) -> Composition | None:
    """Return the copy's composition, if the kernels can take its tiles, which have such items."""
    if to.map.values and _both_ways(to.map.values) is None:
        return None
    if not (to.live.is_cpu or mapped_passes_on(to.live.device)):
        return None
    found = compose(to, source)
    if found is None or found.tables.row_size % item_size:
        return None
    piece, address = (1 << found.tables.shift) // 2, address_of(to.live)
    misaligned = address % min(piece, item_size, 4) if piece else (address | len(to.live)) % 4
    return None if misaligned and not to.live.is_cpu else found


class MappedPass:
    """Installs on one device. A method's `rows` are those of the tiles that it is about.

    An install calls begin(), install() with the patches, check(), install() with what is then not
    known to be right, and end(). In between, torch does the copies that have no tiles here.
    """

    def __init__(
        self,
        destinations: Sequence[Mapped],
        compositions: Sequence[Composition | None],
        copies: Ints,
        skips: Ints,
        places: Places,
        recorded: LiveDigests,
    ) -> None:
        """Tile `n` begins `skips[n]` bytes into copy `copies[n]`, which must have a composition."""
        self._device = device = destinations[0].live.device
        self._recorded, gpu = recorded, passes_on(device)
        # A GPU on which the passes through maps do not run has no tiles here.
        self._body: MappedPasses = mapped_passes_on(device) or kernels.through_maps
        self._digest_plainly = gpu.digest if gpu else lambda tiles: kernels.digest(tiles, THREADS)

        # Live tensors that overlap, as the columns of one matrix do, count as one.
        lows = np.array([address_of(to.live) for to in destinations], np.int64)
        addresses, sizes, tensors = _joined(lows, np.array([len(to.live) for to in destinations]))
        self._keys = [
            (device, *each) for each in zip(addresses.tolist(), sizes.tolist(), strict=True)
        ]
        self._sections, self._tensors = Sections.of(addresses, sizes), tensors[copies]
        self._owners: list[set[Hashable]] = [set() for _ in sizes]
        for to, tensor in zip(destinations, tensors.tolist(), strict=True):
            self._owners[tensor] |= {to.owner} - {None}
        covered = np.bincount(tensors, [to.view.nbytes for to in destinations])
        # The live tensors with bytes that only the engine can write.
        self._padded = (covered < sizes) & np.array(list(map(bool, self._owners)))
        self._scattered = self._any(np.delete(tensors, copies))

        self._tables, columns = _tabulated(destinations, compositions, device)
        row_sizes, starts, *tables, splits = columns[copies].T
        starts += 2 * (lows - addresses[tensors])[copies]
        splits |= (starts % 2 | skips % row_sizes | places.sizes % row_sizes) != 0
        fields = [addresses[self._tensors], *places[1:], row_sizes, skips, starts, *tables, splits]
        self.tiles = MappedTiles(*fields)
        kernels.check(self.tiles.dense(self.tiles.addresses))
        if isinstance(self._body, MappedOnGpu):
            self._body.compile(self.tiles)

        # What each tile holds, if that is known, and what each live tensor then must.
        self._held, self._known = np.zeros(len(copies), np.int64), np.zeros(len(copies), bool)
        self._expected, self._is_expected = (
            np.zeros(len(sizes), np.int64),
            np.zeros(len(sizes), bool),
        )
        # In this install, the live tensors that were written whole, and those found changed.
        self._rewritten, self._disturbed = np.zeros((2, len(sizes)), bool)
        arrays = [
            *self.tiles,
            *self._sections.tiles,
            *self._sections[1:],
            self._held,
            self._tensors,
        ]
        axes = [axis for layout in {to.map for to in destinations} for axis in layout.axes]
        # The tables are also where they were composed.
        self.nbytes = sum(array.nbytes for array in arrays + axes) + 2 * self._tables.nbytes

    def begin(self) -> None:
        """Take up the recorded digests, and forget what tiles hold if another has written them."""
        found = [self._recorded.get(key) for key in self._keys]
        is_recorded = np.array([digest is not None for digest in found])
        digests = np.array([digest or 0 for digest in found], np.int64)
        self._forget(
            ~(self._is_expected & is_recorded) | (digests != self._expected) | self._rewritten
        )
        self._expected, self._is_expected = digests, is_recorded
        self._rewritten[:] = self._disturbed[:] = False

    def survey(self) -> None:
        """Find what the tiles hold while the engine serves, which spares the next pause that."""
        self.begin()
        if len(rows := np.flatnonzero(~self._known & self._is_expected[self._tensors])):
            self.digest(rows)
            self._forget(self._differ(self._any(self._tensors[rows])))

    def digest(self, rows: Ints) -> Ints:
        self._held[rows] = digests = self._body.digest_mapped(self.tiles.take(rows), THREADS)
        self._known[rows] = True
        return digests

    def apply(self, rows: Ints, patches: Patches, threads: int) -> None:
        if not (own := patches.sizes > 0).any():
            return
        rows, patches = rows[own], Patches(*(column[own] for column in patches))
        changes = self._body.apply_mapped(self.tiles.take(rows), patches, threads)
        self._held[rows] += changes.tiles
        np.add.at(self._expected, self._tensors[rows], changes.live)

    def install(
        self, rows: Ints, patches: Patches, staged: Ints, digests: Ints, threads: int
    ) -> Ints:
        """Do what `kernels.install` does, on the belief that the tiles held what they last did."""
        self.apply(rows, patches, threads)
        has_patch = patches.sizes != WHOLE
        believed = self._known[rows] & (self._held[rows] == digests)
        if (has_patch & believed).all():
            return np.full(len(rows), Installed.PATCHED.value)
        self.digest(rows[has_patch & ~believed])
        patched = has_patch & (self._held[rows] == digests)
        whole = ~patched & (staged != 0)
        written = rows[whole]
        self._rewritten[self._tensors[written]] = self._known[written] = True
        self._held[written] = self._body.write_mapped(
            self.tiles.take(written), staged[whole], threads
        )
        copied = whole & (self._held[rows] == digests)
        outcomes = [Installed.PATCHED, Installed.MENDED, Installed.COPIED]
        return np.select([patched, copied & has_patch, copied], outcomes, Installed.WRONG)

    def check(self, patched: Mask) -> Mask:
        """Digest the live tensors plainly, and return the tiles of those that have changed."""
        wanted = self._is_expected & (self._padded | self._any(self._tensors[patched]))
        self._disturbed = self._differ(wanted)
        self._forget(self._disturbed)
        return self._disturbed[self._tensors]

    def end(self) -> set[Hashable]:
        """Record the live tensors' digests. Returns the owners whose padding may have changed."""
        anew = self._rewritten | self._scattered | self._disturbed | ~self._is_expected
        digests = np.where(anew, self._digests_of(anew), self._expected)
        damaged = self._disturbed & self._padded & (digests != self._expected)
        self._expected, self._is_expected[:], self._rewritten[:] = digests, True, False
        self._recorded.update(zip(self._keys, digests.tolist(), strict=True))
        return set().union(*(self._owners[tensor] for tensor in np.flatnonzero(damaged).tolist()))

    def record(self) -> None:
        """Record the live tensors' digests, after the engine's own steps have written them."""
        self._is_expected[:] = False
        self.end()

    def _differ(self, tensors: Mask) -> Mask:
        differ: Mask = tensors & (self._digests_of(tensors) != self._expected)
        return differ

    def _digests_of(self, tensors: Mask) -> Ints:
        if not tensors.any():
            return np.zeros(len(tensors), np.int64)
        sections = self._sections.take(tensors[self._sections.tensors])
        return sections.total(self._digest_plainly(sections.tiles), len(tensors))

    def _forget(self, tensors: Mask) -> None:
        self._known &= ~tensors[self._tensors]

    def _any(self, tensors: Ints) -> Mask:
        """Mark the live tensors that have these numbers."""
        return np.bincount(tensors, minlength=len(self._keys)) > 0


def _joined(addresses: Ints, sizes: Ints) -> tuple[Ints, Ints, Ints]:
    """Join the ranges that overlap. Returns addresses, sizes, and where each given one has gone."""
    order = np.argsort(addresses)
    lows, ends = addresses[order], np.maximum.accumulate((addresses + sizes)[order])
    opens = np.concatenate([[True], lows[1:] >= ends[:-1]])
    numbers = np.empty_like(order)
    numbers[order] = np.cumsum(opens) - 1
    return lows[opens], ends[np.roll(opens, -1)] - lows[opens], numbers


def _tabulated(
    destinations: Sequence[Mapped], compositions: Sequence[Composition | None], device: torch.device
) -> tuple[torch.Tensor, Ints]:
    """Put each distinct table on the device. Returns that memory, and a row for each copy.

    A row has the row size, the fields of MappedTiles from `starts` to `values`, and `splits_bytes`.
    """
    arrays, offsets, rows = [np.zeros(1, np.int64)], {id(None): 0}, []
    used = 8

    def offset_of(array: Ints | None) -> int:
        nonlocal used
        if array is not None and id(array) not in offsets:
            offsets[id(array)], used = used, used + array.nbytes
            arrays.append(array)
        return offsets[id(array)]

    for to, found in zip(destinations, compositions, strict=True):
        if found is None:
            rows.append((0,) * 9)
            continue
        tables, values = (
            found.tables,
            offset_of(_both_ways(to.map.values) if to.map.values else None),
        )
        shape = tables.row_size, found.start, len(tables.rows), tables.pitch
        places = offset_of(tables.rows), offset_of(tables.columns), tables.shift, values
        rows.append((*shape, *places, tables.splits_bytes))
    memory = torch.from_numpy(np.concatenate(arrays))
    if gpu := passes_on(device):
        with gpu.gpu.working():
            memory = memory.to(device)
    columns = np.array(rows, np.int64)
    columns[:, [4, 5, 7]] += (columns[:, [4, 5, 7]] != 0) * address_of(memory)
    return memory, columns


@lru_cache(maxsize=256)
def _both_ways(values: bytes) -> Ints | None:
    """Return a table of values followed by its inverse, or None if it has none."""
    forward = np.frombuffer(values, np.uint8)
    both = np.concatenate([forward, np.argsort(forward).astype(np.uint8)])
    return both.view(np.int64) if len(set(values)) == len(values) == 256 else None
