"""A trainer's tensors as tiles, and the publish pass over them.

The pass makes the codes of block FP8 as it reads, and fills in their pieces' scales. Other pieces
are views of those scales, so they are read after all scales have been found.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kuberefit import kernels
from kuberefit.kernels.device import marks_sizes
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles import accelerators, pinning
from kuberefit.tiles.arena import ABSENT, Arena, Mask, PatchPlaces
from kuberefit.tiles.boxes import Box
from kuberefit.tiles.buffers import BufferPool
from kuberefit.tiles.device import DeviceArena, region_of
from kuberefit.tiles.host import BorrowedArena, HostArena
from kuberefit.tiles.layout import Layout
from kuberefit.tiles.tensors import (
    EvenSpacing,
    as_tensor,
    blocks_in,
    is_plain_memory,
    new_scratch,
    padded,
)
from kuberefit.tiles.tiling import ALIGNMENT
from kuberefit.tiles.uploader import split_at_changes
from kuberefit.trainer import block_fp8
from kuberefit.trainer.formats.blocks import encode
from kuberefit.trainer.sources.source import Piece

# The marks of one launch start within this many bytes, which stands for 2 GiB of bfloat16. A launch
# of far fewer tiles would leave much of the device idle. The patches that are written at once start
# within as many.
LAUNCH_BYTES = 128 << 20
# The tiles that torch copies for the pass go in batches, which start within this many bytes.
SCRATCH_BYTES = 32 << 20


class Sources(NamedTuple):
    """Some of a rank's tiles, as `kernels.publish` takes them."""

    rows: Ints
    tiles: kernels.Tiles
    narrow: Mask
    formats: Ints
    blocks: kernels.Blocks | None

    def take(self, which: Ints) -> Sources:
        rows, tiles, narrow, formats, blocks = self
        own = rows[which], tiles.take(which), narrow[which], formats[which]
        return Sources(*own, blocks and blocks.take(which))


def _publish_on_gpu(
    pool: BufferPool,
    sources: Sources,
    snapshots: Ints,
    limits: Ints,
    patches: HostArena,
    start: int,
) -> kernels.Published:
    """Do as `kernels.publish`, in place. The patches go to `patches`, from `start` on."""
    marked = np.where(limits == kernels.WHOLE, 0, marks_sizes(sources.tiles))
    for_marks, for_patches = _most_at_once(marked), _most_at_once(np.maximum(limits, 0))
    pool.gpu.catch_up()
    digests, offsets, sizes = np.zeros((3, len(limits)), np.int64)
    not_finite, used = np.zeros(len(limits), bool), 0
    with pool.lend(for_marks + for_patches) as room:
        for rows, marks in _batches(marked):
            marks += room.address
            _, tiles, narrow, formats, blocks = sources.take(rows)
            arguments = narrow, formats, snapshots[rows], limits[rows], marks, blocks
            done = room.passes.compare(tiles, *arguments)
            digests[rows], not_finite[rows] = done.digests, done.not_finite
            offsets[rows], sizes[rows] = done.patch_offsets + used, done.patch_sizes
            changed = np.flatnonzero(done.patch_sizes > 0)
            for batch, places in _batches(done.patch_sizes[changed]):
                own = rows[changed[batch]]
                written = kernels.Tiles.dense(snapshots[own], *sources.tiles.take(own)[1:3])
                places += room.address + for_marks
                room.passes.write_patches(written, marks[changed[batch]], places)
                span = start + offsets[own[:1]], sizes[own].sum(keepdims=True)
                pinning.pin(patches, *span, room.gpu, paced=False)
                pinning.download(patches, *span, room, np.array([for_marks]))
            used += done.patch_bytes
    return kernels.Published(digests, offsets, sizes, not_finite, used)


def _batches(sizes: Ints) -> Iterator[tuple[Ints, Ints]]:
    """Yield the rows of each launch, and their offsets if they lie end to end."""
    starts = np.cumsum(sizes) - sizes
    for rows in split_at_changes(starts // LAUNCH_BYTES):
        yield rows, starts[rows] - starts[rows[0]]


def _most_at_once(sizes: Ints) -> int:
    nbytes = min(int(sizes.sum()), LAUNCH_BYTES + int(sizes.max(initial=0)))
    return nbytes + -nbytes % ALIGNMENT


class Previous(NamedTuple):
    """Where the pass finds the last version of each tile."""

    # The snapshot of that version.
    arena: Arena
    # Where this is set, the snapshot being written has that version instead, after `catch_up`.
    in_place: Mask
    catch_up: PatchPlaces


class _Form(NamedTuple):
    """All about a tensor, but its address, that decides how it is read."""

    dtype: torch.dtype
    stride: tuple[int, ...]
    device: torch.device
    readable: bool
    registrable: bool
    fp8: bool


class _Batch(NamedTuple):
    """Tiles that torch copies into the scratch arena together, for the pass to read there."""

    rows: Ints
    offsets: Ints
    # For each: its tensor in the scratch arena, the number of its shard, and its box.
    copies: list[tuple[Tensor, int, Box]]


class PublishedTiles:
    """Sees tensors of one form as tiles. follow() tells it of their new addresses.

    The pass runs on `device`, and reads most of that device's tensors where they are. The others
    first go through a small scratch arena. With `lend`, it finds the tiles that need no copy.
    """

    def __init__(
        self, layout: Layout, pieces: Sequence[Piece], device: torch.device, lend: bool
    ) -> None:
        catalog, tiles, shards = layout.catalog, layout.tiles, layout.parents
        self._layout, self.device, self._lend = layout, device, lend
        self._pool = None if device.type == "cpu" else BufferPool.on(device)
        self._forms = self._forms_of(pieces)
        dtypes = [spec.dtype for spec in catalog.tensors.values()]
        self._formats = np.array(list(map(kernels.float_format, dtypes)), np.int64)[tiles.tensor]
        sent = [getattr(torch, dtypes[number]) for number in layout.shards.tensor.tolist()]
        # Block FP8 is made of bfloat16.
        casts = [
            (form.dtype, torch.bfloat16 if form.fp8 else dtype)
            for form, dtype in zip(self._forms, sent, strict=True)
        ]
        fp8 = np.array([form.fp8 for form in self._forms], bool)[shards]
        narrow = np.array([cast == (torch.float32, torch.bfloat16) for cast in casts], bool)
        readable = np.array([own == dtype for own, dtype in casts], bool) | narrow
        readable &= np.array([form.readable for form in self._forms], bool)

        strides = padded([form.stride for form in self._forms], catalog.dims, 0)[shards]
        items = catalog.item_sizes[tiles.tensor]
        own_items = np.where(narrow[shards], 4, np.where(fp8, 2, items))
        runs = EvenSpacing.of(tiles.high - tiles.low, strides, items)
        by_row, blocks = block_fp8.place_tiles(layout, np.flatnonzero(fp8), strides[fp8])
        runs.walkable[fp8], runs.lengths[fp8], runs.pitches[fp8] = by_row
        starts = ((tiles.low - layout.shards.low[shards]) * strides).sum(axis=1) * own_items
        # Its addresses count from the start of each tile's own tensor.
        self._tiles = kernels.Tiles(
            starts, tiles.nbytes(catalog), items, runs.lengths * items, runs.pitches * own_items
        )
        self._narrow = narrow[shards]
        walkable = readable[shards] & runs.walkable
        self._walkable, self._fused = (
            np.flatnonzero(walkable & ~fp8),
            np.flatnonzero(walkable & fp8),
        )
        self._blocks = blocks.take(walkable[fp8])
        # The shards in block FP8 whose scales torch finds.
        self._unfused = np.unique(shards[fp8 & ~walkable]).tolist()
        # The tiles that lie in their tensors exactly as they are sent.
        self.lendable = (
            walkable & (own_items == items) & (self._tiles.row_sizes == self._tiles.sizes)
        )
        self.lendable &= np.array([form.registrable for form in self._forms], bool)[shards]
        self._locate(pieces)
        self._batches: list[_Batch] = []
        if not walkable.all():
            self._cut_batches(np.flatnonzero(~walkable), {form.device for form in self._forms})

    def follow(self, pieces: Sequence[Piece]) -> bool:
        """Read these tensors from now on, or return False if they have another form."""
        if same := self._forms_of(pieces) == self._forms:
            self._locate(pieces)
        return same

    def lend(
        self, pieces: Sequence[Piece], rest: HostArena | DeviceArena, offsets: Ints
    ) -> tuple[BorrowedArena, Ints]:
        """Return one arena of the lendable tiles where they are, and the others in `rest`."""
        lent = np.unique(self._layout.parents[self.lendable]).tolist()
        regions = filter(None, (region_of(pieces[n].tensor.untyped_storage()) for n in lent))
        addresses = np.where(self.lendable, self._located.addresses, rest.addresses(offsets))
        return BorrowedArena(frozenset({*regions, *rest.regions})), addresses

    def publish(
        self,
        pieces: Callable[[], Sequence[Piece]],
        snapshot: Arena,
        offsets: Ints,
        previous: Previous | None,
        limits: Ints,
        patches: HostArena,
        threads: int,
    ) -> kernels.Published:
        """Digest every tile, and copy it to its offset in `snapshot` unless that is ABSENT.

        A tile that differs from its previous version by no more than its limit gets a patch. On
        a GPU, that version must be the one in `snapshot`.
        """
        count = len(offsets)
        snapshots = snapshot.addresses(offsets)
        bases, catch_up = snapshot.addresses(np.full(count, ABSENT)), PatchPlaces.none(count)
        if previous:
            bases = np.where(previous.in_place, snapshots, previous.arena.addresses(offsets))
            catch_up = previous.catch_up
        digests, patch_offsets, patch_sizes = np.zeros((3, count), np.int64)
        not_finite, used = np.zeros(count, bool), 0
        for sources in self.sources(pieces):
            rows, blocks = sources.rows, sources.blocks
            if self._pool:
                own = np.where(bases[rows], limits[rows], kernels.WHOLE)
                done = _publish_on_gpu(self._pool, sources, snapshots[rows], own, patches, used)
            else:
                tiles = sources.tiles, sources.narrow, sources.formats, snapshots[rows]
                earlier = bases[rows], catch_up.take(rows).for_kernels()
                done = kernels.publish(
                    *tiles, *earlier, limits[rows], patches.address + used, threads, blocks
                )
            digests[rows], not_finite[rows] = done.digests, done.not_finite
            patch_offsets[rows], patch_sizes[rows] = done.patch_offsets + used, done.patch_sizes
            used += done.patch_bytes
        return kernels.Published(digests, patch_offsets, patch_sizes, not_finite, used)

    def _locate(self, pieces: Sequence[Piece]) -> None:
        starts, scales = np.zeros((2, len(pieces)), np.int64)
        for number, (piece, form) in enumerate(zip(pieces, self._forms, strict=True)):
            if form.readable:
                starts[number] = accelerators.address_of(piece.tensor)
                scales[number] = (
                    0 if piece.scales is None else accelerators.address_of(piece.scales)
                )
        shards, blocks = self._layout.parents, self._blocks
        self._located = self._tiles._replace(addresses=starts[shards] + self._tiles.addresses)
        self._located_blocks = blocks._replace(scales=scales[shards[self._fused]] + blocks.scales)

    def sources(self, pieces: Callable[[], Sequence[Piece]]) -> Iterator[Sources]:
        """Yield all tiles, in groups. Each must be read before the next is asked for."""

        def in_place(rows: Ints, blocks: kernels.Blocks | None) -> Sources:
            tiles = self._located.take(rows)
            return Sources(rows, tiles, self._narrow[rows], self._formats[rows], blocks)

        shards = pieces() if self._batches else ()
        for number in self._unfused:
            block_fp8.find_scales(shards[number])
        if len(self._fused):
            yield in_place(self._fused, self._located_blocks)
        yield in_place(self._walkable, None)
        for rows, offsets, copies in self._batches:
            _fill([(to, shards[number], box) for to, number, box in copies])
            sizes, items = self._tiles.sizes[rows], self._tiles.item_sizes[rows]
            copied = kernels.Tiles.dense(self._scratch.addresses(offsets), sizes, items)
            yield Sources(rows, copied, np.zeros(len(rows), bool), self._formats[rows], None)

    def _cut_batches(self, rows: Ints, devices: set[torch.device]) -> None:
        layout, sizes = self._layout, self._tiles.sizes[rows]
        sizes = sizes + -sizes % ALIGNMENT
        starts = np.cumsum(sizes) - sizes
        # A batch has the tiles that start within one stretch, so its last one may reach past that.
        nbytes = min(int(sizes.sum()), SCRATCH_BYTES + int(sizes.max()))
        self._scratch = new_scratch(nbytes, self.device, devices)
        memory = as_tensor(self._scratch)
        breaks = np.flatnonzero(np.diff(starts // SCRATCH_BYTES)) + 1
        for batch, at in zip(np.split(rows, breaks), np.split(starts, breaks), strict=True):
            views = blocks_in(memory, layout.catalog, layout.tiles[batch], at - at[0])
            copies = [
                (view, shard, box)
                for (_, box, view), shard in zip(views, layout.parents[batch].tolist(), strict=True)
            ]
            self._batches.append(_Batch(batch, at - at[0], copies))

    def _forms_of(self, pieces: Sequence[Piece]) -> list[_Form]:
        forms = []
        for piece in pieces:
            tensor, fp8 = piece.tensor, piece.scales is not None
            # Sharded trainers free the storages of some tensors, and leave the tensors in place.
            plain = is_plain_memory(tensor) and tensor.untyped_storage().nbytes() > 0
            readable = plain and tensor.device == self.device and not piece.encoding
            registrable = readable and self._lend and bool(region_of(tensor.untyped_storage()))
            form = tensor.dtype, tensor.stride(), tensor.device
            forms.append(_Form(*form, readable, registrable, fp8))
        return forms


def _fill(copies: Sequence[tuple[Tensor, Piece, Box]]) -> None:
    """Write each box of a piece, as it is sent, to its tensor in the scratch arena."""
    encode((to, piece.tensor, piece.encoding, box) for to, piece, box in copies if piece.encoding)
    accelerators.copy_all([(to, _part(p, box)) for to, p, box in copies if not p.encoding])


def _part(piece: Piece, box: Box) -> Tensor:
    """Return the values of a box within a piece, or their codes."""
    if piece.scales is None:
        return piece.tensor.detach()[box.within(piece.box)]
    return block_fp8.codes_in(piece, box)
