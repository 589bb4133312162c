"""Writes the files of a version that is in memory."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from kuberefit.errors import UnsupportedReshard
from kuberefit.kernels import WHOLE
from kuberefit.kernels.tiles import Ints
from kuberefit.net.documents import Document, encode_ints
from kuberefit.store.files import flush, replacing
from kuberefit.store.reading import Chain, Reader, Window
from kuberefit.store.record import Cut, rows_of, stretches
from kuberefit.tiles.arena import Arena, Mask, PatchPlaces
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.patch_log import MAX_SHARE
from kuberefit.tiles.tiling import Tiling
from kuberefit.v1.fleet_pb2 import Commit
from kuberefit.v1.store_pb2 import StoredChanges

# Tiles that came with no patch are compared with the last revision, which has to be read for it.
# That does not pay where they are at most this share of a stretch.
UNCOMPARED_SHARE = 0.01


class TakenVersion(NamedTuple):
    """All tiles of a commit, verified, where `cut` puts them in `arena`."""

    commit: Commit
    cut: Cut
    arena: HostArena
    digests: Ints
    # Those through which the commit names the digests.
    documents: Sequence[Document]
    # The trainer's patches, if they are known to lead here from the newest stored revision.
    patches: PatchPlaces | None = None


class DoesNotPay(Exception):
    """So much has changed that a new whole copy is better."""


def require_one_value(version: TakenVersion) -> None:
    """Raise if overlapping shards differ, since a whole copy has one value for each element."""
    tiling = version.cut.tiling
    if tiling.places.sizes.sum() > tiling.catalog.sizes.sum():
        for window in _uncut(version):
            window.recut(tiling)
            if not window.matches(version.digests):
                raise UnsupportedReshard("Trainer ranks' shards overlap, and differ where they do.")


def write_whole(path: Path, version: TakenVersion) -> None:
    with replacing(path) as file:
        # So that a full disk shows at once.
        os.posix_fallocate(file.fileno(), 0, max(int(version.cut.tiling.catalog.sizes.sum()), 1))
        for window in _uncut(version):
            file.write(window.bytes.data)


def write_changes(path: Path, version: TakenVersion, previous: Chain) -> StoredChanges:
    tiling, reader, checksum = version.cut.tiling, Reader(previous), xxhash.xxh3_128()
    places = tiling.places
    known = version.patches or PatchPlaces.none(len(places.sizes), WHOLE)
    offsets, sizes = known.offsets.copy(), known.sizes.copy()
    if previous[-1].cut is version.cut:
        sizes[previous[-1].digests == version.digests] = 0
    with replacing(path) as file:

        def write(arena: Arena | None, offset: int, size: int) -> None:
            assert isinstance(arena, HostArena)
            data = arena.array()[offset : offset + size].data
            checksum.update(data)
            file.write(data)

        for tensors in stretches(tiling.catalog):
            rows = rows_of(tiling, tensors)
            lacking = sizes[rows] == WHOLE
            made = _compare(version, reader, tensors, lacking)
            offsets[rows][lacking], sizes[rows][lacking] = made.offsets, made.sizes
            for row in np.flatnonzero(sizes[rows] > 0):
                arena = made.arena if lacking[row] else known.arena
                write(arena, offsets[rows][row], sizes[rows][row])
        whole = places.take(sizes == WHOLE)
        if file.tell() + whole.sizes.sum() > MAX_SHARE * places.sizes.sum():
            raise DoesNotPay
        for offset, size in zip(whole.offsets, whole.sizes, strict=True):
            write(version.arena, offset, size)
    return StoredChanges(sizes=encode_ints(sizes), checksum=checksum.digest())


def fold(chain: Chain) -> None:
    """Overwrite the chain's whole copy with its last revision.

    Changes hold new values and not differences. So wherever this is cut off, they still lead from
    the whole copy to that revision and to all later ones.
    """
    reader = Reader(chain)
    with chain[0].whole_file.open("r+b") as file:
        for tensors in stretches(reader.uncut.catalog):
            window = reader.read(tensors)
            window.recut(reader.uncut)
            file.seek(window.start)
            file.write(window.bytes.data)
        flush(file)


def _compare(version: TakenVersion, previous: Reader, tensors: range, chosen: Mask) -> PatchPlaces:
    """Make patches for the chosen tiles of a stretch."""
    tiling = version.cut.tiling
    every = tiling.places.take(rows_of(tiling, tensors))
    places = every.take(chosen)
    if places.sizes.sum() <= UNCOMPARED_SHARE * every.sizes.sum():
        return PatchPlaces.none(len(places.sizes), WHOLE)
    older = previous.read(tensors)
    older.recut(tiling)
    limits = (places.sizes * MAX_SHARE).astype(np.int64)
    return version.arena.differences(places, older.arena, older.part.places.take(chosen), limits)


def _uncut(version: TakenVersion) -> Iterator[Window]:
    window, tiling = Window(), version.cut.tiling
    uncut = Tiling.uncut(tiling.catalog)
    for tensors in stretches(tiling.catalog):
        window.move_to(tensors, tiling)
        window.bytes[:] = window.of(version.arena)
        window.recut(uncut)
        yield window
