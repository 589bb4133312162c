"""Digests and installs in Triton. One program takes one tile, in the reference's order.

A program's arguments and results are its row of `table`, whose columns are named below. BYTES is
the size of a unit. With ALIGNED, every address, run and pitch of a tile is a multiple of 16 bytes,
which lets the compiler use its widest loads.

A program's threads see each other's stores only after `tl.debug_barrier()`, which despite its
name is the ordinary barrier.
"""

import triton
import triton.language as tl

from kuberefit.kernels import reference
from kuberefit.kernels.tiles import WHOLE, WIDTH, Column, Installed

# Triton reads a global only if it is a constexpr.
ADDRESS = tl.constexpr(Column.ADDRESS.value)
SIZE = tl.constexpr(Column.SIZE.value)
RUN = tl.constexpr(Column.RUN.value)
PITCH = tl.constexpr(Column.PITCH.value)
DENSE = tl.constexpr(Column.DENSE.value)
PATCH = tl.constexpr(Column.PATCH.value)
PATCH_SIZE = tl.constexpr(Column.PATCH_SIZE.value)
DIGEST = tl.constexpr(Column.DIGEST.value)
RESULT = tl.constexpr(Column.RESULT.value)
TABLE_WIDTH = tl.constexpr(WIDTH)

NO_PATCH = tl.constexpr(WHOLE)
PATCHED = tl.constexpr(Installed.PATCHED.value)
COPIED = tl.constexpr(Installed.COPIED.value)
MENDED = tl.constexpr(Installed.MENDED.value)
WRONG = tl.constexpr(Installed.WRONG.value)

WORDS = tl.constexpr(reference.COLUMNS)
ROW_BYTES = tl.constexpr(4 * reference.COLUMNS)
COLUMN_KEYS = tl.constexpr(1)
ROW_KEYS = tl.constexpr(1 + reference.COLUMNS)
WINDOW = tl.constexpr(reference.WINDOW)
# How many of a patch's entries are taken at once.
ENTRIES = tl.constexpr(512)


# Reaching memory


@triton.jit
def _pointer(address, BYTES: tl.constexpr, ALIGNED: tl.constexpr):
    if BYTES == 1:
        pointer = address.to(tl.pointer_type(tl.uint8))
    elif BYTES == 2:
        pointer = address.to(tl.pointer_type(tl.uint16))
    elif BYTES == 4:
        pointer = address.to(tl.pointer_type(tl.uint32))
    else:
        pointer = address.to(tl.pointer_type(tl.uint64))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _tile(row, BYTES: tl.constexpr, HELD: tl.constexpr, ALIGNED: tl.constexpr):
    """Load a tile's start, and its length, run and pitch in units of HELD bytes in memory."""
    count = tl.load(row + SIZE).to(tl.int32) // BYTES
    if ALIGNED:
        # This changes nothing, but tells the compiler that no mask ends within a wide load.
        count = count // (16 // BYTES) * (16 // BYTES)
    run = tl.load(row + RUN).to(tl.int32) // BYTES
    return _pointer(tl.load(row + ADDRESS), HELD, ALIGNED), count, run, tl.load(row + PITCH) // HELD


@triton.jit
def _offsets(positions, run, pitch):
    return (positions // run).to(tl.int64) * pitch + positions % run


@triton.jit
def _run_offsets(positions, run, pitch, BYTES: tl.constexpr, ALIGNED: tl.constexpr):
    """Do as _offsets does for consecutive positions, and tell the compiler that they are."""
    offsets = (positions // run).to(tl.int64) * pitch + positions % run
    if ALIGNED:
        offsets = tl.max_contiguous(tl.multiple_of(offsets, 16 // BYTES), 16 // BYTES)
    return offsets


@triton.jit
def _read(pointers, mask, BYTES: tl.constexpr):
    """Read little-endian numbers byte by byte, since nothing in a patch is aligned."""
    numbers = tl.load(pointers, mask, 0).to(tl.uint64)
    for byte in tl.static_range(1, BYTES):
        numbers |= tl.load(pointers + byte, mask, 0).to(tl.uint64) << (8 * byte)
    return numbers


@triton.jit
def _write(pointers, numbers, mask, BYTES: tl.constexpr):
    for byte in tl.static_range(BYTES):
        tl.store(pointers + byte, (numbers.to(tl.uint64) >> (8 * byte)).to(tl.uint8), mask)


# The digest. Rows are first summed lane by lane, so that the columns' keys are used only once.


@triton.jit
def _add_row(low, high, units, key, BYTES: tl.constexpr):
    """Add a row to the lanes' sums. `high` is for the upper words of units of 8 bytes."""
    words = units.to(tl.uint64)
    if BYTES == 8:
        high += key * (words >> 32)
        words = words << 32 >> 32
    return low + key * words, high


@triton.jit
def _weigh(low, high, positions, keys, BYTES: tl.constexpr):
    """Sum the lanes, each times the key of its position's column."""
    columns = keys + COLUMN_KEYS + positions * BYTES // 4 % WORDS
    terms = low * tl.load(columns).to(tl.uint64) << (positions * BYTES % 4 * 8).to(tl.uint64)
    if BYTES == 8:
        terms += high * tl.load(columns + 1).to(tl.uint64)
    return tl.sum(terms).to(tl.int64)


@triton.jit
def _digest(row, keys, UNIT: tl.constexpr, ALIGNED: tl.constexpr):
    # A digest does not depend on the unit, and whole words take the fewest multiplications.
    BYTES: tl.constexpr = 4 if ALIGNED else UNIT
    LANES: tl.constexpr = ROW_BYTES // BYTES
    tile, count, run, pitch = _tile(row, BYTES, BYTES, ALIGNED)
    lanes = tl.arange(0, LANES)
    low = tl.full((LANES,), 0, tl.uint64)
    high = tl.full((LANES,), 0, tl.uint64)
    UNROLL: tl.constexpr = 4 if ALIGNED else 1
    for number in tl.range(0, (count + LANES - 1) // LANES, loop_unroll_factor=UNROLL):
        positions = number * LANES + lanes
        offsets = _run_offsets(positions, run, pitch, BYTES, ALIGNED)
        units = tl.load(tile + offsets, positions < count, 0)
        key = tl.load(keys + ROW_KEYS + number).to(tl.uint64)
        low, high = _add_row(low, high, units, key, BYTES)
    return _weigh(low, high, lanes, keys, BYTES) + tl.load(row + SIZE) * tl.load(keys)


@triton.jit
def digest(table, keys, BYTES: tl.constexpr, ALIGNED: tl.constexpr):
    row = table + tl.program_id(0) * TABLE_WIDTH
    tl.store(row + RESULT, _digest(row, keys, BYTES, ALIGNED))


# Patches


@triton.jit
def _apply(row, keys, BYTES: tl.constexpr, FOLLOW_DIGEST: tl.constexpr):
    """Writes the patch up to its first fault. With FOLLOW_DIGEST, returns what that adds to it."""
    tile, count, run, pitch = _tile(row, BYTES, BYTES, False)
    patch = _pointer(tl.load(row + PATCH), 1, False)
    size = tl.load(row + PATCH_SIZE)
    change = tl.full((), 0, tl.int64)
    start = tl.full((), 0, tl.int64)
    while start + 4 <= size:
        header = _read(patch + start, size > 0, 4)
        window = (header % WINDOW).to(tl.int64)
        entries = (header // WINDOW).to(tl.int32) + 1
        places = patch + start + 4
        values = places + 2 * entries
        start += 4 + entries * (2 + BYTES)
        entries = tl.where(start > size, 0, entries)
        first = tl.full((), 0, tl.int32)
        while first < entries:
            nth = first + tl.arange(0, ENTRIES)
            inside = nth < entries
            place = _read(places + 2 * nth, inside, 2).to(tl.int64)
            before = _read(places + 2 * nth - 2, inside & (nth > 0), 2).to(tl.int64)
            faulty = (window * WINDOW + place >= count) | ((nth > 0) & (place <= before))
            fault = tl.min(tl.where(inside & faulty, nth, WINDOW))
            sound = inside & (nth < fault)
            positions = tl.where(sound, window * WINDOW + place, 0).to(tl.int32)
            targets = tile + _offsets(positions, run, pitch)
            new = _read(values + BYTES * nth, sound, BYTES)
            if FOLLOW_DIGEST:
                key = tl.load(keys + ROW_KEYS + positions * BYTES // ROW_BYTES).to(tl.uint64)
                zero = tl.full((ENTRIES,), 0, tl.uint64)
                low, high = _add_row(zero, zero, new, key, BYTES)
                low, high = _add_row(low, high, tl.load(targets, sound, 0), zero - key, BYTES)
                change += _weigh(low, high, positions, keys, BYTES)
                tl.debug_barrier()
            tl.store(targets, new.to(tile.dtype.element_ty), sound)
            start = tl.where(fault < WINDOW, size, start)
            first = tl.where(fault < WINDOW, entries, first + ENTRIES)
        tl.debug_barrier()
    return change


@triton.jit
def apply(table, keys, BYTES: tl.constexpr):
    row = table + tl.program_id(0) * TABLE_WIDTH
    tl.store(row + RESULT, _apply(row, keys, BYTES, True))


@triton.jit
def _copy_in(row, BYTES: tl.constexpr, ALIGNED: tl.constexpr):
    LANES: tl.constexpr = 4 * ROW_BYTES // BYTES if ALIGNED else ENTRIES
    tile, count, run, pitch = _tile(row, BYTES, BYTES, ALIGNED)
    staged = _pointer(tl.load(row + DENSE), BYTES, ALIGNED)
    for number in range((count + LANES - 1) // LANES):
        positions = number * LANES + tl.arange(0, LANES)
        units = tl.load(staged + positions, positions < count)
        tl.store(
            tile + _run_offsets(positions, run, pitch, BYTES, ALIGNED), units, positions < count
        )
    tl.debug_barrier()


@triton.jit
def install(table, keys, BYTES: tl.constexpr, ALIGNED: tl.constexpr):
    row = table + tl.program_id(0) * TABLE_WIDTH
    wanted = tl.load(row + DIGEST)
    has_patch = tl.load(row + PATCH_SIZE) != NO_PATCH
    outcome = tl.full((), WRONG, tl.int32)
    if has_patch:
        _apply(row, keys, BYTES, False)
        outcome = tl.where(_digest(row, keys, BYTES, ALIGNED) == wanted, PATCHED, outcome)
    if (outcome == WRONG) & (tl.load(row + DENSE) != 0):
        _copy_in(row, BYTES, ALIGNED)
        right = _digest(row, keys, BYTES, ALIGNED) == wanted
        outcome = tl.where(right, tl.where(has_patch, MENDED, COPIED), outcome)
    tl.store(row + RESULT, outcome.to(tl.int64))
