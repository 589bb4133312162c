"""The passes over tiles whose bytes lie scattered in a live tensor: digest, apply and write.

A tile is a range of bytes in some rows of one length. A nibble's place in the live tensor is the
sum of an offset for its row and one for its column, which are read from tables. The caller vouches
for the tables, and no two nibbles may have one place. The bytes of a patch are not trusted.

This module has the types and the NumPy reference. docs/kernels.md has the definitions.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kuberefit.kernels import reference
from kuberefit.kernels.tiles import Ints, Patches, Tiles

Bytes = NDArray[np.uint8]

# A live tensor is digested in sections of this size, each of which has a key. Those are the row
# keys that a section itself has no use for.
SECTION_BYTES = 2 << 20
FIRST_SECTION_KEY = 1 + reference.COLUMNS + SECTION_BYTES // (4 * reference.COLUMNS)
SECTION_KEYS = reference.KEYS[FIRST_SECTION_KEY:].view(np.int64)


class MappedTiles(NamedTuple):
    """Where tiles lie in live tensors. Offsets count nibbles, and a byte's low nibble is first.

    Nibble `n` of row `r` lies at
    `start + r // height * pitch + rows[r % height] + columns[n >> shift] + n % 2**shift`.
    """

    addresses: Ints  # Of the live tensor.
    sizes: Ints  # Bytes of the tile.
    item_sizes: Ints
    row_sizes: Ints  # Bytes in a row, which has whole items and whole pieces.
    skips: Ints  # Bytes of the rows that come before the tile.
    starts: Ints
    heights: Ints
    pitches: Ints
    # The addresses of the two tables of int64.
    rows: Ints
    columns: Ints
    # A piece is 2**shift nibbles that stay together. Its place is a multiple of that.
    shifts: Ints
    # 0, or the address of 256 live bytes, one for each value, followed by their inverse. Each
    # byte of the tile is recoded so before its nibbles are placed.
    values: Ints
    # Whether another tile may have the other nibble of one of its bytes.
    shares_bytes: Ints

    def take(self, rows: Ints | NDArray[np.bool_]) -> MappedTiles:
        return MappedTiles(*(column[rows] for column in self))

    def dense(self, addresses: Ints) -> Tiles:
        """Describe contiguous copies of the tiles."""
        return Tiles.dense(addresses, self.sizes, self.item_sizes)


class Changes(NamedTuple):
    """What each patch has added to its tile's digest, and to that of its live tensor."""

    tiles: Ints
    live: Ints


class MappedPasses(Protocol):
    """One body of the passes. Every address is in the memory that it reaches."""

    def digest_mapped(self, tiles: MappedTiles, threads: int) -> Ints:
        """Digest each tile, as if it were gathered from its live tensor."""

    def apply_mapped(self, tiles: MappedTiles, patches: Patches, threads: int) -> Changes:
        """Write each patch up to its first fault. The changes are true in any case."""

    def write_mapped(self, tiles: MappedTiles, staged: Ints, threads: int) -> Ints:
        """Write each tile whole from the dense one at `staged`, and return the digest of that."""


class Sections(NamedTuple):
    """Cuts live tensors into tiles, so that the ordinary pass can digest them as they lie."""

    tiles: Tiles
    keys: Ints
    # For each section, the number of its live tensor.
    tensors: Ints

    @classmethod
    def of(cls, addresses: Ints, sizes: Ints) -> Sections:
        counts = -(-sizes // SECTION_BYTES)
        tensors = np.repeat(np.arange(len(sizes)), counts)
        nth = np.arange(len(tensors)) - (np.cumsum(counts) - counts)[tensors]
        starts = addresses[tensors] + nth * SECTION_BYTES
        lengths = np.minimum(sizes[tensors] - nth * SECTION_BYTES, SECTION_BYTES)
        # A digest does not depend on the item size, and a GPU is quickest with words.
        items = np.where((starts | lengths) % 4 == 0, 4, 1)
        return cls(
            Tiles.dense(starts, lengths, items), SECTION_KEYS.take(nth, mode="wrap"), tensors
        )

    def take(self, rows: NDArray[np.bool_]) -> Sections:
        return Sections(self.tiles.take(rows), self.keys[rows], self.tensors[rows])

    def total(self, digests: Ints, count: int) -> Ints:
        """Return the digests of `count` live tensors, from those of these sections."""
        totals = np.zeros(count, np.int64)
        np.add.at(totals, self.tensors, digests * self.keys)
        return totals


class Reference:
    """The passes in NumPy. This is their definition, and what runs where there was no compiler."""

    def digest_mapped(self, tiles: MappedTiles, threads: int) -> Ints:
        gathered = (tile.gather() for tile in _each(tiles))
        digests = [reference.digest(_as_tile(data), 1)[0] for data in gathered]
        return np.array(digests, np.int64)

    def apply_mapped(self, tiles: MappedTiles, patches: Patches, threads: int) -> Changes:
        changes = Changes(*np.zeros((2, len(tiles.sizes)), np.int64))
        patched = np.flatnonzero(patches.sizes > 0)
        for row, tile in zip(patched, _each(tiles.take(patched)), strict=True):
            data, patch = tile.gather(), Patches(*(column[[row]] for column in patches))
            dense = _as_tile(data)._replace(item_sizes=tiles.item_sizes[[row]])
            changes.tiles[row] = reference.apply(dense, patch, 1)[0]
            changes.live[row] = tile.scatter(data)
        return changes

    def write_mapped(self, tiles: MappedTiles, staged: Ints, threads: int) -> Ints:
        for tile, address, size in zip(_each(tiles), staged, tiles.sizes, strict=True):
            tile.scatter(_array(address, size, np.uint8))
        return reference.digest(tiles.dense(staged), 1)


class _Tile:
    """One row of a MappedTiles, with the place of each of its nibbles."""

    def __init__(self, tile: Any) -> None:
        rows, nibbles = np.divmod(2 * tile.skips + np.arange(2 * tile.sizes), 2 * tile.row_sizes)
        planes, rows = np.divmod(rows, tile.heights)
        pieces, within = np.divmod(nibbles, 1 << tile.shifts)
        self._places = tile.starts + planes * tile.pitches + within
        self._places += _array(tile.rows, tile.heights, np.int64)[rows]
        self._places += _array(tile.columns, 2 * tile.row_sizes >> tile.shifts, np.int64)[pieces]
        self._live = _array(tile.addresses, self._places.max() // 2 + 1, np.uint8)
        same = np.arange(512).astype(np.uint8)
        self._values = _array(tile.values, 512, np.uint8) if tile.values else same

    def gather(self) -> Bytes:
        nibbles = self._nibbles()
        data: Bytes = self._values[256:][nibbles[::2] | nibbles[1::2] << 4]
        return data

    def scatter(self, data: Bytes) -> int:
        """Write the tile, and return what that adds to the live tensor's digest."""
        live = self._values[data]
        old, new = self._nibbles(), np.column_stack([live & 15, live >> 4]).ravel()
        places, old, new = (each[old != new] for each in (self._places, old, new))
        np.bitwise_xor.at(self._live, places // 2, (old ^ new) << (places % 2 * 4).astype(np.uint8))
        sections, words = np.divmod(places // 8, SECTION_BYTES // 4)
        rows, columns = np.divmod(words, reference.COLUMNS)
        keys = reference.KEYS.view(np.int64)
        weights = keys[1 + columns] * keys[1 + reference.COLUMNS + rows]
        weights *= SECTION_KEYS.take(sections, mode="wrap")
        return int(weights @ ((new.astype(np.int64) - old) << (places % 8 * 4)))

    def _nibbles(self) -> Bytes:
        shifts = (self._places % 2 * 4).astype(np.uint8)
        nibbles: Bytes = self._live[self._places // 2] >> shifts & 15
        return nibbles


def _each(tiles: MappedTiles) -> Iterator[_Tile]:
    return (_Tile(MappedTiles(*row)) for row in np.column_stack(tiles).tolist())


def _array(address: int, count: int, dtype: type[np.integer[Any]]) -> NDArray[Any]:
    memory = (ctypes.c_char * (int(count) * np.dtype(dtype).itemsize)).from_address(int(address))
    return np.frombuffer(memoryview(memory), dtype)


def _as_tile(data: Bytes) -> Tiles:
    return Tiles.dense(*np.array([[data.ctypes.data], [data.nbytes], [1]]))
