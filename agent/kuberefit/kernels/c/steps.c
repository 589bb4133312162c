#include "steps.h"

#include "patches.h"

enum { ESCAPE = 15, AHEAD = 32 /* Entries for which memory is asked early. */ };

static const Recoded FAULT = {WHOLE, 0};

INLINE uint64_t mask_of(uint32_t unit) { return UINT64_MAX >> (64 - 8 * unit); }

/* Returns the number's four bits of a code, and appends what does not fit in them. */
INLINE uint32_t put_number(uint64_t number, uint8_t **extras) {
    if (number < ESCAPE) return number;
    for (number -= ESCAPE; number >= 128; number >>= 7) *(*extras)++ = number | 128;
    *(*extras)++ = number;
    return ESCAPE;
}

INLINE bool get_number(uint64_t *number, Cursors *at) {
    if (*number < ESCAPE) return true;
    for (int shift = 0; shift < 70 && at->extras < at->extras_end; shift += 7) {
        uint8_t byte = *at->extras++;
        *number += (uint64_t)(byte & 127) << shift;
        if (byte < 128) return true;
    }
    return false;
}

INLINE Recoded encode_as(Tile tile, Patch patch, Cursors *cursors, uint32_t unit) {
    Patcher patcher = open_patch(tile, patch.address, patch.address + patch.size);
    Cursors at = *cursors;
    uint64_t floor = 0, next = 0, change = 0;
    while (begin_chunk(&patcher))
        for (size_t i = 0; i < patcher.left; i++) {
            if (i + AHEAD < patcher.left)
                prefetch((uintptr_t)tile.address + entry_position(&patcher, i + AHEAD) * unit);
            uint64_t position = entry_position(&patcher, i);
            if (position < floor || position >= tile.size / unit) return FAULT;
            floor = position + 1;
            uint64_t old = load(tile.address + position * unit, unit);
            uint64_t new = load(patcher.values + unit * i, unit);
            if (old == new) continue;
            uint64_t step = (new - old) & mask_of(unit), gap = position - next;
            uint64_t folded = ((step << 1) ^ -(step >> (8 * unit - 1))) & mask_of(unit);
            *at.lows++ = gap;
            uint32_t high = put_number(gap >> 8, &at.extras);
            *at.codes++ = high << 4 | put_number(folded - 1, &at.extras);
            next = position + 1;
            change += digest_change(position * unit, old, new, unit);
        }
    if (patcher.next != patcher.end) return FAULT;
    Recoded result = {at.lows - cursors->lows, change};
    *cursors = at;
    return result;
}

Recoded encode_steps(Tile tile, Patch patch, Cursors *cursors) {
    if (patch.size <= 0) return (Recoded){0, 0};
    switch (tile.unit) {
    case 1: return encode_as(tile, patch, cursors, 1);
    case 2: return encode_as(tile, patch, cursors, 2);
    case 4: return encode_as(tile, patch, cursors, 4);
    default: return encode_as(tile, patch, cursors, 8);
    }
}

/* Adds the header and the values to a chunk that has its positions. Returns the digest's change. */
INLINE uint64_t finish_chunk(Tile tile, uint8_t **chunk, uint64_t window, const uint64_t *steps,
                             size_t count, uint32_t unit) {
    const uint8_t *positions = *chunk + HEADER;
    uint8_t *values = *chunk + HEADER + 2 * count;
    uint64_t change = 0;
    if (!count) return 0;
    store_header(*chunk, window, count);
    for (size_t i = 0; i < count; i++) {
        if (i + AHEAD < count)
            prefetch((uintptr_t)tile.address +
                     (window * WINDOW + load(positions + 2 * (i + AHEAD), 2)) * unit);
        uint64_t offset = (window * WINDOW + load(positions + 2 * i, 2)) * unit;
        uint64_t old = load(tile.address + offset, unit), new = (old + steps[i]) & mask_of(unit);
        store(values + unit * i, new, unit);
        change += digest_change(offset, old, new, unit);
    }
    *chunk = values + unit * count;
    return change;
}

INLINE Recoded decode_as(Tile tile, int64_t count, bool backwards, Cursors *cursors,
                         uint64_t *steps, uint32_t unit) {
    Cursors at = *cursors;
    uint64_t next = 0, window = 0, change = 0;
    size_t held = 0;
    for (; count > 0; count--) {
        uint64_t high = *at.codes >> 4, folded = *at.codes++ & 15;
        if (!get_number(&high, &at) || !get_number(&folded, &at) || high >= MAX_TILE_BYTES)
            return FAULT;
        uint64_t position = next + (high << 8 | *at.lows++);
        if (position >= tile.size / unit) return FAULT;
        if (position / WINDOW != window) {
            change += finish_chunk(tile, &at.patches, window, steps, held, unit);
            window = position / WINDOW;
            held = 0;
        }
        folded += 1;
        uint64_t step = (folded >> 1) ^ -(folded & 1);
        store(at.patches + HEADER + 2 * held, position % WINDOW, 2);
        steps[held++] = backwards ? -step : step;
        next = position + 1;
    }
    change += finish_chunk(tile, &at.patches, window, steps, held, unit);
    Recoded result = {at.patches - cursors->patches, change};
    *cursors = at;
    return result;
}

Recoded decode_steps(Tile tile, int64_t count, bool backwards, Cursors *cursors, void *scratch) {
    switch (tile.unit) {
    case 1: return decode_as(tile, count, backwards, cursors, scratch, 1);
    case 2: return decode_as(tile, count, backwards, cursors, scratch, 2);
    case 4: return decode_as(tile, count, backwards, cursors, scratch, 4);
    default: return decode_as(tile, count, backwards, cursors, scratch, 8);
    }
}
