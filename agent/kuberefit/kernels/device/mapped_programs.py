"""The passes through a map in Triton. As in programs.py, one program takes one tile.

A unit of BYTES bytes is moved in parts of BITS bits, each of which lies within one piece and one
word. The other nibble of a byte may be another lane's or another program's, so a nibble is only
ever changed by an atomic exclusive or.
"""

import triton
import triton.language as tl

from kuberefit.kernels import mapped
from kuberefit.kernels.device import mapped as table_of
from kuberefit.kernels.device.programs import (
    COLUMN_KEYS,
    ENTRIES,
    ROW_BYTES,
    ROW_KEYS,
    WINDOW,
    WORDS,
    _add_row,
    _pointer,
    _read,
    _weigh,
)

ADDRESS, SIZE, _, ROW_SIZE, SKIP, START, HEIGHT, PITCH, ROWS, COLUMNS, SHIFT, VALUES, _ = map(
    tl.constexpr, range(len(mapped.MappedTiles._fields))
)
SOURCE = tl.constexpr(int(table_of.SOURCE))
SOURCE_SIZE = tl.constexpr(int(table_of.SOURCE_SIZE))
RESULT = tl.constexpr(int(table_of.RESULT))
LIVE_CHANGE = tl.constexpr(int(table_of.LIVE_CHANGE))
TABLE_WIDTH = tl.constexpr(int(table_of.WIDTH))

SECTION_WORDS = tl.constexpr(mapped.SECTION_BYTES // 4)
FIRST_SECTION_KEY = tl.constexpr(mapped.FIRST_SECTION_KEY)
SECTION_KEYS = tl.constexpr(len(mapped.SECTION_KEYS))


@triton.jit
def _rows_of(row, positions, mask, BYTES: tl.constexpr):
    """Return the places of these units' rows, and each unit's first nibble within its row."""
    skip, row_size, height = tl.load(row + SKIP), tl.load(row + ROW_SIZE), tl.load(row + HEIGHT)
    # The lanes count from the tile's first row and plane, so that they divide in 32 bits.
    first = skip // row_size
    at = (skip % row_size).to(tl.int32) + positions * BYTES
    down = (first % height).to(tl.int32) + at // row_size.to(tl.int32)
    planes = first // height + down // height.to(tl.int32)
    offsets = tl.load(_pointer(tl.load(row + ROWS), 8, False) + down % height.to(tl.int32), mask, 0)
    places = tl.load(row + START) + planes * tl.load(row + PITCH) + offsets.to(tl.int64)
    return places, at % row_size.to(tl.int32) * 2


@triton.jit
def _place(row, rows, nibbles, mask):
    shift = tl.load(row + SHIFT).to(tl.int32)
    pieces = nibbles >> shift
    columns = tl.load(_pointer(tl.load(row + COLUMNS), 8, False) + pieces, mask, 0)
    return rows + columns.to(tl.int64) + (nibbles - (pieces << shift))


@triton.jit
def _get(row, places, mask, BITS: tl.constexpr):
    pointers = _pointer(tl.load(row + ADDRESS) + (places >> 1), (BITS + 4) // 8, False)
    parts = tl.load(pointers, mask, 0).to(tl.uint64)
    if BITS == 4:
        parts = (parts >> ((places & 1) * 4).to(tl.uint64)) & 15
    return parts


@triton.jit
def _recode(row, units, mask, FIRST: tl.constexpr, BYTES: tl.constexpr):
    """Put each byte through the table of values, if there is one. With 256, through its inverse."""
    address = tl.load(row + VALUES)
    if address != 0:
        table, recoded = _pointer(address, 1, False) + FIRST, units - units
        for byte in tl.static_range(BYTES):
            values = tl.load(table + ((units >> (8 * byte)) & 255).to(tl.int32), mask, 0)
            recoded |= values.to(tl.uint64) << (8 * byte)
        units = recoded
    return units


@triton.jit
def _replace(row, keys, positions, units, mask, BYTES: tl.constexpr, BITS: tl.constexpr):
    """Write units. Returns the old ones, and what the change adds to the live tensor's digest."""
    rows, nibbles = _rows_of(row, positions, mask, BYTES)
    new, old, terms = _recode(row, units, mask, 0, BYTES), units - units, units - units
    for part in tl.static_range(8 * BYTES // BITS):
        places = _place(row, rows, nibbles + part * BITS // 4, mask)
        was, now = _get(row, places, mask, BITS), new << (64 - BITS - part * BITS) >> (64 - BITS)
        old |= was << (part * BITS)
        changed, addresses = mask & (was != now), tl.load(row + ADDRESS) + (places >> 1)
        # Another thread may have a copy of this lane, which must first have read the old value.
        tl.debug_barrier()
        if BITS == 4:
            bits = (was ^ now) << ((addresses & 3) * 8 + (places & 1) * 4).to(tl.uint64)
            words = _pointer(addresses >> 2 << 2, 4, False)
            tl.atomic_xor(words, bits.to(tl.uint32), changed, sem="relaxed")
        else:
            pointers = _pointer(addresses, BITS // 8, False)
            tl.store(pointers, now.to(pointers.dtype.element_ty), changed)
        word, section = (places >> 3) & (SECTION_WORDS - 1), (places >> 3) // SECTION_WORDS
        weights = tl.load(keys + FIRST_SECTION_KEY + section % SECTION_KEYS, changed, 0)
        weights *= tl.load(keys + ROW_KEYS + word // WORDS, changed, 0)
        weights *= tl.load(keys + COLUMN_KEYS + word % WORDS, changed, 0)
        terms += weights.to(tl.uint64) * ((now - was) << ((places & 7) * 4).to(tl.uint64))
    return _recode(row, old, mask, 256, BYTES), terms


@triton.jit
def digest(table, keys, BYTES: tl.constexpr, BITS: tl.constexpr):
    LANES: tl.constexpr = ROW_BYTES // BYTES
    row = table + tl.program_id(0) * TABLE_WIDTH
    count = tl.load(row + SIZE).to(tl.int32) // BYTES
    lanes = tl.arange(0, LANES)
    low = tl.full((LANES,), 0, tl.uint64)
    high = tl.full((LANES,), 0, tl.uint64)
    for number in range((count + LANES - 1) // LANES):
        positions = number * LANES + lanes
        inside = positions < count
        rows, nibbles = _rows_of(row, positions, inside, BYTES)
        units = tl.full((LANES,), 0, tl.uint64)
        for part in tl.static_range(8 * BYTES // BITS):
            places = _place(row, rows, nibbles + part * BITS // 4, inside)
            units |= _get(row, places, inside, BITS) << (part * BITS)
        key = tl.load(keys + ROW_KEYS + number).to(tl.uint64)
        low, high = _add_row(low, high, _recode(row, units, inside, 256, BYTES), key, BYTES)
    length = tl.load(row + SIZE) * tl.load(keys)
    tl.store(row + RESULT, _weigh(low, high, lanes, keys, BYTES) + length)


@triton.jit
def write(table, keys, BYTES: tl.constexpr, BITS: tl.constexpr):
    LANES: tl.constexpr = ROW_BYTES // BYTES
    row = table + tl.program_id(0) * TABLE_WIDTH
    count = tl.load(row + SIZE).to(tl.int32) // BYTES
    staged = _pointer(tl.load(row + SOURCE), BYTES, False)
    for number in range((count + LANES - 1) // LANES):
        positions = number * LANES + tl.arange(0, LANES)
        units = tl.load(staged + positions, positions < count, 0).to(tl.uint64)
        _replace(row, keys, positions, units, positions < count, BYTES, BITS)


@triton.jit
def apply(table, keys, BYTES: tl.constexpr, BITS: tl.constexpr):
    row = table + tl.program_id(0) * TABLE_WIDTH
    count = tl.load(row + SIZE).to(tl.int32) // BYTES
    patch, size = _pointer(tl.load(row + SOURCE), 1, False), tl.load(row + SOURCE_SIZE)
    zero = tl.full((ENTRIES,), 0, tl.uint64)
    live_terms = zero
    change = tl.full((), 0, tl.int64)
    start = tl.full((), 0, tl.int64)
    while start + 4 <= size:
        header = _read(patch + start, size > 0, 4)
        base = (header % WINDOW).to(tl.int64) * WINDOW
        entries = (header // WINDOW).to(tl.int32) + 1
        places = patch + start + 4
        values = places + 2 * entries
        start += 4 + entries * (2 + BYTES)
        entries = tl.where(start > size, 0, entries)
        first = tl.full((), 0, tl.int32)
        while first < entries:
            nth = first + tl.arange(0, ENTRIES)
            place = _read(places + 2 * nth, nth < entries, 2).to(tl.int64)
            before = _read(places + 2 * nth - 2, (nth < entries) & (nth > 0), 2).to(tl.int64)
            faulty = (base + place >= count) | ((nth > 0) & (place <= before))
            fault = tl.min(tl.where((nth < entries) & faulty, nth, WINDOW))
            sound = nth < tl.minimum(entries, fault)
            positions = tl.where(sound, base + place, 0).to(tl.int32)
            new = _read(values + BYTES * nth, sound, BYTES)
            old, terms = _replace(row, keys, positions, new, sound, BYTES, BITS)
            live_terms += terms
            key = tl.load(keys + ROW_KEYS + positions * BYTES // ROW_BYTES).to(tl.uint64)
            low, high = _add_row(zero, zero, new, key, BYTES)
            low, high = _add_row(low, high, old, zero - key, BYTES)
            change += _weigh(low, high, positions, keys, BYTES)
            start = tl.where(fault < WINDOW, size, start)
            first = tl.where(fault < WINDOW, entries, first + ENTRIES)
        tl.debug_barrier()
    tl.store(row + RESULT, change)
    tl.store(row + LIVE_CHANGE, tl.sum(live_terms).to(tl.int64))
