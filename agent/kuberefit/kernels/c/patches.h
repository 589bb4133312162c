/* Reading and writing the patch format.

   A patch is a series of chunks. A chunk is its window (16 bits), its number of entries less one
   (16 bits), their strictly ascending positions in the window (16 bits each), and their values. */
#pragma once

#include "loops.h"

#pragma GCC visibility push(hidden)

enum { HEADER = 4, WINDOW = 1 << 16 /* Units. */ };

/* A patch that is partly written to its tile. */
typedef struct {
    Tile tile;
    const uint8_t *next, *end;         /* The chunks that are not begun. */
    const uint8_t *positions, *values; /* What is left of the current chunk. */
    size_t left;
    uint64_t window_start; /* In units. */
    uint64_t floor;        /* An entry below this unit is a fault. */
    bool faulted;          /* There was such an entry, and nothing more is written. */
} Patcher;

/* Another process may overwrite a patch at any time. This read is volatile, so that the number
   that is checked is the number that is used. */
INLINE uint32_t read_once(const uint8_t *from) {
    typedef uint16_t __attribute__((aligned(1), may_alias)) Unaligned;
    return *(const volatile Unaligned *)from;
}

INLINE Patcher open_patch(Tile tile, const uint8_t *start, const uint8_t *end) {
    return (Patcher){.tile = tile, .next = start, .end = end};
}

/* Returns false at the end of the patch, and at a chunk that is cut short. */
INLINE bool begin_chunk(Patcher *patcher) {
    size_t room = patcher->end - patcher->next;
    if (room < HEADER) return false;
    size_t count = read_once(patcher->next + 2) + 1;
    if (HEADER + count * (2 + patcher->tile.unit) > room) return false;
    patcher->window_start = (uint64_t)read_once(patcher->next) * WINDOW;
    patcher->left = count;
    patcher->positions = patcher->next + HEADER;
    patcher->values = patcher->positions + 2 * count;
    patcher->next = patcher->values + patcher->tile.unit * count;
    return true;
}

/* Returns the position in the tile, in units, of an entry of the current chunk. */
INLINE uint64_t entry_position(const Patcher *patcher, size_t entry) {
    return patcher->window_start + read_once(patcher->positions + 2 * entry);
}

INLINE void store_header(uint8_t *to, uint64_t window, size_t count) {
    store(to, window | (count - 1) << 16, HEADER);
}

/* What replacing the unit at `offset` adds to the digest. */
INLINE uint64_t digest_change(uint32_t offset, uint64_t old, uint64_t new, uint32_t unit) {
    const uint64_t *key = keys.columns + offset % ROW / 4;
    uint64_t sum = unit < 8 ? key[0] * ((new - old) << offset % 4 * 8)
                            : key[0] * ((new & UINT32_MAX) - (old & UINT32_MAX)) +
                                  key[1] * ((new >> 32) - (old >> 32));
    return keys.rows[offset / ROW] * sum;
}

/* For a walk that patches each part of a tile just after it has read it, while that is in the cache.
   Such a walk cannot go back, so of several joined patches this writes all but the last at once. */
Patcher start_patching(Tile tile, Patch patch);

/* These two write the entries below byte `end`, and none below the `end` of an earlier call.
   This one returns what that adds to the digest. */
uint64_t patch_up_to(Patcher *patcher, uint32_t end);

/* This one returns a bit for each line of the row that it wrote to. */
uint64_t catch_up_to(Patcher *patcher, uint32_t end);

/* Appends the chunk to a patch, and empties it. Returns the patch's new end. */
uint8_t *append_chunk(uint8_t *to, uint32_t window, Chunk *chunk);

#pragma GCC visibility pop
