"""The publish pass in Triton, as three programs. `programs` says how they take their arguments.

`sample` gives up on the tiles that have changed too much. `compare` reads everything: it digests,
brings the snapshot up to date, sets a *mark* for each unit that has changed, and finds the size of
each patch. `write_patch` then makes the patches from the marks and the snapshot.

Only memory should hold `compare` back. So each thread takes one *vector* of 16 bytes in a row of
the digest, keeps to few registers, and meets the other threads only at the end of a window. A
vector's marks are one byte, or two for units of one byte, with the first unit in the lowest bit.
"""

import triton
import triton.language as tl

from kuberefit.kernels import reference
from kuberefit.kernels.device import block_fp8
from kuberefit.kernels.device.programs import (
    ADDRESS,
    COLUMN_KEYS,
    DENSE,
    DIGEST,
    NO_PATCH,
    PATCH,
    PATCH_SIZE,
    PITCH,
    RESULT,
    ROW_KEYS,
    RUN,
    SIZE,
    TABLE_WIDTH,
    WINDOW,
    WORDS,
    _offsets,
    _pointer,
    _tile,
    _write,
)
from kuberefit.kernels.tiles import Column

MASK = tl.constexpr(Column.MASK.value)
PATTERN = tl.constexpr(Column.PATTERN.value)
ONES = tl.constexpr(Column.ONES.value)
MARKS = tl.constexpr(Column.MARKS.value)

SAMPLES = tl.constexpr(reference.SAMPLES)
MIN_SAMPLED_BYTES = tl.constexpr(reference.MIN_SAMPLED_BYTES)
MAX_CHANGES_IN_SAMPLE = tl.constexpr(reference.MAX_CHANGES_IN_SAMPLE)
# The vectors in a row, and how many words of marks `write_patch` takes at once.
VECTORS = tl.constexpr(reference.COLUMNS // 4)
MARK_WORDS = tl.constexpr(1024)


@triton.jit
def _as_sent(row, units, positions, inside, NARROW: tl.constexpr, FP8: tl.constexpr):
    """Convert to the units that are sent. NARROW rounds float32 to bfloat16, and FP8 follows."""
    if NARROW:
        units = block_fp8.to_bfloat16(units)
    if FP8:
        run = tl.load(row + RUN).to(tl.int32)
        exponents = block_fp8.exponents_at(row, positions // run, positions % run, inside)
        units = tl.where(inside, block_fp8.codes(units, exponents), 0).to(tl.uint8)
    return units


@triton.jit
def sample(table, keys, BYTES: tl.constexpr, NARROW: tl.constexpr, FP8: tl.constexpr):
    """Take away the limit of a tile whose sampled lines foretell a patch well beyond it."""
    row = table + tl.program_id(0) * TABLE_WIDTH
    source, count, run, pitch = _tile(row, BYTES, 4 if NARROW else 2 if FP8 else BYTES, False)
    limit = tl.load(row + PATCH_SIZE)
    if (limit != NO_PATCH) & (count * BYTES >= MIN_SAMPLED_BYTES):
        snapshot = _pointer(tl.load(row + DENSE), BYTES, False)
        stride = count * BYTES // 64 // SAMPLES
        samples = tl.arange(0, SAMPLES)
        jitter = (tl.load(keys + ROW_KEYS + samples).to(tl.uint64) >> 32).to(tl.int64) % stride
        lines = samples * stride + jitter.to(tl.int32)
        positions = lines[:, None] * (64 // BYTES) + tl.arange(0, 64 // BYTES)[None, :]
        held = tl.load(source + _offsets(positions, run, pitch))
        new = _as_sent(row, held, positions, positions < count, NARROW, FP8)
        in_lines = tl.sum((new != tl.load(snapshot + positions)).to(tl.int32), 1)
        changes = tl.sum(tl.minimum(in_lines, MAX_CHANGES_IN_SAMPLE)).to(tl.int64)
        tl.debug_barrier()
        tl.store(row + PATCH_SIZE, NO_PATCH, changes * stride * (2 + BYTES) * 4 // 5 > limit)


# Words of 32 bits, of which each thread has one in each of these tensors.


@triton.jit
def _count_bits(words):
    words -= (words >> 1) & 0x55555555
    words = (words & 0x33333333) + ((words >> 2) & 0x33333333)
    return ((((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _test(row, SHIFT: tl.constexpr):
    """Load the mask, the pattern and the ones for even words, or with a SHIFT of 32 for odd."""
    mask, pattern = tl.load(row + MASK) >> SHIFT, tl.load(row + PATTERN) >> SHIFT
    return mask.to(tl.uint32), pattern.to(tl.uint32), tl.load(row + ONES).to(tl.uint32)


@triton.jit
def _borrows(words, mask, pattern, ones):
    """Set the top bit of some number of the word if, and only if, one of them is not finite."""
    differences = (words & mask) ^ pattern
    return (differences - ones) & (differences ^ 0xFFFFFFFF)


@triton.jit
def _load_vectors(words, offsets, mask):
    vectors = tl.load(words + offsets[:, None] + tl.arange(0, 4)[None, :], mask[:, None], 0)
    even, odd = tl.split(tl.reshape(vectors, (VECTORS, 2, 2)))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return a, b, c, d


@triton.jit
def _store_vectors(words, offsets, a, b, c, d, mask):
    vectors = tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), (VECTORS, 4))
    tl.store(words + offsets[:, None] + tl.arange(0, 4)[None, :], vectors, mask[:, None])


@triton.jit
def _narrowed(low, high):
    return block_fp8.to_bfloat16(low).to(tl.uint32) | (
        block_fp8.to_bfloat16(high).to(tl.uint32) << 16
    )


@triton.jit
def _load_narrowed(words, offsets, mask, NARROW: tl.constexpr):
    """Load one vector, or with NARROW two that become one."""
    a, b, c, d = _load_vectors(words, offsets, mask)
    if NARROW:
        a, b = _narrowed(a, b), _narrowed(c, d)
        e, f, g, h = _load_vectors(words, offsets + 4, mask)
        c, d = _narrowed(e, f), _narrowed(g, h)
    return a, b, c, d


@triton.jit
def _encoded(low, high, exponents, mask):
    """Turn two words of bfloat16 into one of block FP8."""
    word = block_fp8.codes(low & 0xFFFF, exponents) | (block_fp8.codes(low >> 16, exponents) << 8)
    word |= block_fp8.codes(high & 0xFFFF, exponents) << 16
    return tl.where(mask, word | (block_fp8.codes(high >> 16, exponents) << 24), 0).to(tl.uint32)


@triton.jit
def _changed(differences, BYTES: tl.constexpr):
    """Give a bit for each unit of a word in which some bit is set."""
    if BYTES == 1:
        tops = (((differences & 0x7F7F7F7F) + 0x7F7F7F7F) | differences) & 0x80808080
        bits = (tops * 0x00204081) >> 28
    elif BYTES == 2:
        bits = tl.minimum(differences & 0xFFFF, 1) | (tl.minimum(differences >> 16, 1) << 1)
    else:
        bits = tl.minimum(differences, 1)
    return bits.to(tl.uint32)


# Comparing some rows. Each gives, for each thread: its part of the digest, its count of changed
# units, and its `_borrows`.


@triton.jit
def _compare_vectors(
    row, keys, first, past, marking, BYTES: tl.constexpr, NARROW: tl.constexpr, FP8: tl.constexpr
):
    # The words in memory for each vector that is sent.
    HELD: tl.constexpr = 4 * (2 if NARROW else 1) * (2 if FP8 else 1)
    source = _pointer(tl.load(row + ADDRESS), 4, True)
    count, run = tl.load(row + SIZE).to(tl.int32) // 16, tl.load(row + RUN).to(tl.int32) // 16
    pitch = tl.load(row + PITCH) // 16
    has_snapshot = tl.load(row + DENSE) != 0
    snapshot = _pointer(tl.load(row + DENSE), 4, True)
    marks = _pointer(tl.load(row + MARKS), 2 if BYTES == 1 else 1, False)
    mask, pattern, ones = _test(row, 32)
    even_mask, even_pattern = mask, pattern
    if BYTES == 8:
        even_mask, even_pattern, ones = _test(row, 0)

    threads = tl.arange(0, VECTORS)
    zeros = tl.full((VECTORS,), 0, tl.uint64)
    sum_a, sum_b, sum_c, sum_d = zeros, zeros, zeros, zeros
    changes, borrows = tl.full((VECTORS,), 0, tl.int32), tl.full((VECTORS,), 0, tl.uint32)
    for number in range(first, past):
        vectors = number * VECTORS + threads
        inside = vectors < count
        offsets = ((vectors // run).to(tl.int64) * pitch + vectors % run * (HELD // 4)) * 4
        a, b, c, d = _load_narrowed(source, offsets, inside, NARROW)
        if FP8:
            exponents = block_fp8.exponents_at(row, vectors // run, vectors % run * 16, inside)
            a, b = _encoded(a, b, exponents, inside), _encoded(c, d, exponents, inside)
            e, f, g, h = _load_narrowed(source, offsets + HELD // 2, inside, NARROW)
            c, d = _encoded(e, f, exponents, inside), _encoded(g, h, exponents, inside)
        e, f, g, h = _load_vectors(snapshot, vectors * 4, inside & marking)
        e, f, g, h = e ^ a, f ^ b, g ^ c, h ^ d
        if BYTES == 8:
            bits = _changed(e | f, 4) | (_changed(g | h, 4) << 1)
        else:
            UNITS: tl.constexpr = 4 // BYTES
            bits = _changed(e, BYTES) | (_changed(f, BYTES) << UNITS)
            bits |= (_changed(g, BYTES) << 2 * UNITS) | (_changed(h, BYTES) << 3 * UNITS)
        stored = tl.where(marking, bits != 0, inside & has_snapshot)
        _store_vectors(snapshot, vectors * 4, a, b, c, d, stored)
        tl.store(marks + vectors, bits.to(marks.dtype.element_ty), marking)
        changes += _count_bits(bits)
        borrows |= _borrows(a, even_mask, even_pattern, ones) | _borrows(b, mask, pattern, ones)
        borrows |= _borrows(c, even_mask, even_pattern, ones) | _borrows(d, mask, pattern, ones)
        key = tl.load(keys + ROW_KEYS + number).to(tl.uint64)
        sum_a, sum_b = sum_a + key * a.to(tl.uint64), sum_b + key * b.to(tl.uint64)
        sum_c, sum_d = sum_c + key * c.to(tl.uint64), sum_d + key * d.to(tl.uint64)
    columns = keys + COLUMN_KEYS + 4 * threads
    terms = sum_a * tl.load(columns).to(tl.uint64) + sum_b * tl.load(columns + 1).to(tl.uint64)
    terms += sum_c * tl.load(columns + 2).to(tl.uint64) + sum_d * tl.load(columns + 3).to(tl.uint64)
    return terms, changes, borrows


@triton.jit
def _compare_units(
    row, keys, first, past, marking, BYTES: tl.constexpr, NARROW: tl.constexpr, FP8: tl.constexpr
):
    """Do as `_compare_vectors` for a tile that is not aligned, one unit after another."""
    UNITS: tl.constexpr = 16 // BYTES
    source, count, run, pitch = _tile(row, BYTES, 4 if NARROW else 2 if FP8 else BYTES, False)
    has_snapshot = tl.load(row + DENSE) != 0
    snapshot = _pointer(tl.load(row + DENSE), BYTES, False)
    marks = _pointer(tl.load(row + MARKS), 2 if BYTES == 1 else 1, False)

    terms = tl.full((VECTORS,), 0, tl.uint64)
    changes, borrows = tl.full((VECTORS,), 0, tl.int32), tl.full((VECTORS,), 0, tl.uint32)
    for number in range(first, past):
        vectors = number * VECTORS + tl.arange(0, VECTORS)
        bits, key = tl.full((VECTORS,), 0, tl.int32), tl.load(keys + ROW_KEYS + number)
        unit = tl.full((), 0, tl.int32)
        # The compiler would unroll a `for`, and keep every unit's address in registers.
        while unit * BYTES < tl.minimum(count * BYTES, 16):
            positions = vectors * UNITS + unit
            inside = positions < count
            held = tl.load(source + _offsets(positions, run, pitch), inside, 0)
            new = _as_sent(row, held, positions, inside, NARROW, FP8)
            differs = new != tl.load(snapshot + positions, inside & marking, 0)
            tl.store(snapshot + positions, new, tl.where(marking, differs, inside & has_snapshot))
            bits |= differs.to(tl.int32) << unit
            changes += differs.to(tl.int32)
            for half in tl.static_range(2 if BYTES == 8 else 1):
                word = (new.to(tl.uint64) >> 32 * half).to(tl.uint32)
                mask, pattern, ones = _test(row, 32 * half)
                borrows |= _borrows(word, mask, pattern, ones)
                column = tl.load(keys + COLUMN_KEYS + positions * BYTES // 4 % WORDS + half)
                shift = (positions * BYTES % 4 * 8).to(tl.uint64)
                terms += (key * column).to(tl.uint64) * (word.to(tl.uint64) << shift)
            unit += 1
        tl.store(marks + vectors, bits.to(marks.dtype.element_ty), marking)
    return terms, changes, borrows


@triton.jit
def compare(
    table, keys, BYTES: tl.constexpr, ALIGNED: tl.constexpr, NARROW: tl.constexpr, FP8: tl.constexpr
):
    """Digest one tile and copy it to its snapshot. Its limit gives way to the size of its patch."""
    ROWS: tl.constexpr = WINDOW * BYTES // (16 * VECTORS)
    row = table + tl.program_id(0) * TABLE_WIDTH
    rows = (tl.load(row + SIZE).to(tl.int32) + 16 * VECTORS - 1) // (16 * VECTORS)
    limit = tl.load(row + PATCH_SIZE)
    size = tl.full((), 0, tl.int32)
    terms, borrows = tl.full((VECTORS,), 0, tl.uint64), tl.full((VECTORS,), 0, tl.uint32)
    for first in range(0, rows, ROWS):
        past, marking = tl.minimum(first + ROWS, rows), size <= limit
        if ALIGNED:
            found = _compare_vectors(row, keys, first, past, marking, BYTES, NARROW, FP8)
        else:
            found = _compare_units(row, keys, first, past, marking, BYTES, NARROW, FP8)
        terms, entries, borrows = terms + found[0], tl.sum(found[1]), borrows | found[2]
        size += tl.where(marking & (entries > 0), 4 + entries * (2 + BYTES), 0)
    ones = tl.load(row + ONES).to(tl.uint32)
    not_finite = tl.max(((borrows & ((ones >> 1) | (ones << 31))) != 0).to(tl.int32))
    digest = tl.sum(terms).to(tl.int64) + tl.load(row + SIZE) * tl.load(keys)
    tl.debug_barrier()
    tl.store(row + DIGEST, digest)
    tl.store(row + PATCH_SIZE, tl.where(size <= limit, size, NO_PATCH).to(tl.int64))
    tl.store(row + RESULT, not_finite.to(tl.int64))


@triton.jit
def write_patch(table, keys, BYTES: tl.constexpr):
    """Write the patch of one tile, which is its snapshot."""
    # The units that a byte of marks stands for, and the words of marks in a window.
    UNITS: tl.constexpr = 8 if BYTES == 1 else 16 // BYTES
    IN_WINDOW: tl.constexpr = WINDOW // (4 * UNITS)
    row = table + tl.program_id(0) * TABLE_WIDTH
    snapshot = _pointer(tl.load(row + ADDRESS), BYTES, False)
    marks, chunk = _pointer(tl.load(row + MARKS), 4, True), _pointer(tl.load(row + PATCH), 1, False)
    rows = (tl.load(row + SIZE).to(tl.int32) + 16 * VECTORS - 1) // (16 * VECTORS)
    count = rows * (16 * VECTORS // BYTES // (4 * UNITS))
    for top in range(0, count, IN_WINDOW):
        past = tl.minimum(top + IN_WINDOW, count)
        counts = tl.full((MARK_WORDS,), 0, tl.int32)
        for first in range(top, past, MARK_WORDS):
            words = first + tl.arange(0, MARK_WORDS)
            counts += _count_bits(tl.load(marks + words, words < past, 0))
        entries, done = tl.sum(counts), tl.full((), 0, tl.int32)
        _write(chunk, (entries - 1).to(tl.int64) * WINDOW + top // IN_WINDOW, entries > 0, 4)
        for first in range(top, past, MARK_WORDS):
            words = first + tl.arange(0, MARK_WORDS)
            left = tl.load(marks + words, words < past, 0)
            counts = _count_bits(left)
            nth = done + tl.cumsum(counts, 0) - counts
            done += tl.sum(counts)
            for _ in range(tl.max(counts)):
                bit = _count_bits((left - 1) & (left ^ 0xFFFFFFFF))
                positions = (4 * words + bit // 8) * UNITS + bit % 8
                values = tl.load(snapshot + positions, left != 0, 0)
                _write(chunk + 4 + 2 * nth, positions % WINDOW, left != 0, 2)
                _write(chunk + 4 + 2 * entries + BYTES * nth, values, left != 0, BYTES)
                left, nth = left & (left - 1), nth + 1
        chunk += tl.where(entries > 0, 4 + entries * (2 + BYTES), 0)
