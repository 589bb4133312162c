#include "patches.h"

enum { ENTRIES_AHEAD = 64 }; /* How far ahead scattered writes ask for their memory. */

INLINE void prefetch_entry(const Patcher *patcher, size_t entry, uint32_t unit) {
    prefetch(locate(&patcher->tile, entry_position(patcher, entry) * unit, 1));
}

/* The first two ways return the digest's change, and the third a bit for each line written. Only the
   first prefetches, since the others follow a scan. */
typedef enum { PREFETCH_AND_DIGEST, UPDATE_DIGEST, MARK_LINES } Writing;

/* Writes entries of the current chunk, until one is below the floor or not below byte `end`. */
INLINE void write_entries_as(Patcher *to_update, uint32_t end, Writing how, uint64_t *result,
                             uint32_t unit) {
    const Patcher patcher = *to_update;
    uint64_t floor = patcher.floor, so_far = *result;
    size_t i = 0;
    if (how == PREFETCH_AND_DIGEST)
        for (size_t first = 0; first < ENTRIES_AHEAD && first < patcher.left; first++)
            prefetch_entry(&patcher, first, unit);
    for (; i < patcher.left; i++) {
        if (how == PREFETCH_AND_DIGEST && i + ENTRIES_AHEAD < patcher.left)
            prefetch_entry(&patcher, i + ENTRIES_AHEAD, unit);
        uint64_t position = entry_position(&patcher, i);
        if (position >= end / unit) break;
        if (position < floor) {
            to_update->faulted = true;
            break;
        }
        floor = position + 1;
        uint8_t *target = (uint8_t *)locate(&patcher.tile, position * unit, 1);
        uint64_t value = load(patcher.values + unit * i, unit);
        if (how == MARK_LINES) so_far |= 1ull << position * unit % ROW / LINE;
        else so_far += digest_change(position * unit, load(target, unit), value, unit);
        store(target, value, unit);
    }
    *result = so_far;
    to_update->floor = floor;
    to_update->positions += 2 * i;
    to_update->values += unit * i;
    to_update->left -= i;
}

INLINE void write_entries(Patcher *patcher, uint32_t end, Writing how, uint64_t *result) {
    switch (patcher->tile.unit) {
    case 1: write_entries_as(patcher, end, how, result, 1); break;
    case 2: write_entries_as(patcher, end, how, result, 2); break;
    case 4: write_entries_as(patcher, end, how, result, 4); break;
    default: write_entries_as(patcher, end, how, result, 8);
    }
}

/* Returns false if an entry is out of order or outside the tile. */
static bool write_chunks(Patcher patcher, uint64_t *change) {
    while (begin_chunk(&patcher)) {
        patcher.floor = 0;
        write_entries(&patcher, patcher.tile.size, PREFETCH_AND_DIGEST, change);
        if (patcher.left) return false;
    }
    return true;
}

uint64_t apply_patch(Tile tile, Patch patch) {
    uint64_t change = 0;
    if (patch.size > 0)
        write_chunks(open_patch(tile, patch.address, patch.address + patch.size), &change);
    return change;
}

Patcher start_patching(Tile tile, Patch patch) {
    if (patch.size <= 0) return open_patch(tile, NULL, NULL);
    const uint8_t *end = patch.address + patch.size, *last_start = patch.address;
    Patcher headers = open_patch(tile, patch.address, end);
    for (uint64_t reached = 0; begin_chunk(&headers); reached = headers.window_start + WINDOW)
        if (headers.window_start < reached) last_start = headers.positions - HEADER;
    uint64_t unused = 0;
    bool sound = write_chunks(open_patch(tile, patch.address, last_start), &unused);
    return open_patch(tile, sound ? last_start : end, end);
}

INLINE uint64_t write_up_to(Patcher *patcher, uint32_t end, Writing how) {
    uint64_t result = 0;
    while (!patcher->faulted && (patcher->left || begin_chunk(patcher))) {
        write_entries(patcher, end, how, &result);
        if (patcher->left) break;
    }
    patcher->floor = end / patcher->tile.unit;
    return result;
}

uint64_t patch_up_to(Patcher *patcher, uint32_t end) {
    return write_up_to(patcher, end, UPDATE_DIGEST);
}

uint64_t catch_up_to(Patcher *patcher, uint32_t end) {
    return write_up_to(patcher, end, MARK_LINES);
}

/* Returns the 64-bit words of a bitmap with a bit for each unit, rounded up to whole windows. */
INLINE size_t mark_words(size_t units) { return (units + WINDOW - 1) / WINDOW * (WINDOW / 64); }

size_t merge_scratch_size(uint32_t tile_size) { return 8 * mark_words(tile_size) + tile_size; }

/* Notes the last value of each position that the patch writes before its first fault. */
INLINE void mark_entries(Patcher patcher, uint64_t *marks, uint8_t *values, uint32_t unit) {
    while (begin_chunk(&patcher))
        for (uint64_t i = 0, floor = 0; i < patcher.left; i++) {
            uint64_t position = entry_position(&patcher, i);
            if (position < floor || position >= patcher.tile.size / unit) return;
            floor = position + 1;
            marks[position / 64] |= 1ull << position % 64;
            memcpy(values + position * unit, patcher.values + unit * i, unit);
        }
}

INLINE int64_t merge_as(Tile tile, uint8_t *patch, int64_t size, void *scratch, uint32_t unit) {
    const size_t words = mark_words(tile.size / unit);
    uint64_t *marks = memset(scratch, 0, 8 * words);
    uint8_t *values = (uint8_t *)(marks + words), *end = patch;
    mark_entries(open_patch(tile, patch, patch + size), marks, values, unit);
    for (size_t first = 0; first < words; first += WINDOW / 64) {
        size_t count = 0, nth = 0;
        for (size_t word = first; word < first + WINDOW / 64; word++)
            count += __builtin_popcountll(marks[word]);
        if (!count) continue;
        store_header(end, first * 64 / WINDOW, count);
        for (size_t word = first; word < first + WINDOW / 64; word++)
            for (uint64_t left = marks[word]; left; left &= left - 1, nth++) {
                size_t position = 64 * word + __builtin_ctzll(left);
                store(end + HEADER + 2 * nth, position % WINDOW, 2);
                memcpy(end + HEADER + 2 * count + unit * nth, values + position * unit, unit);
            }
        end += HEADER + (2 + unit) * count;
    }
    return end - patch;
}

int64_t merge_patch(Tile tile, uint8_t *patch, int64_t size, void *scratch) {
    if (size <= 0) return size;
    switch (tile.unit) {
    case 1: return merge_as(tile, patch, size, scratch, 1);
    case 2: return merge_as(tile, patch, size, scratch, 2);
    case 4: return merge_as(tile, patch, size, scratch, 4);
    default: return merge_as(tile, patch, size, scratch, 8);
    }
}

uint8_t *append_chunk(uint8_t *to, uint32_t window, Chunk *chunk) {
    size_t count = chunk->count;
    if (!count) return to;
    store_header(to, window, count);
    memcpy(to + HEADER, chunk->positions, 2 * count);
    memcpy(to + HEADER + 2 * count, chunk->values, chunk->unit * count);
    chunk->count = 0;
    return to + HEADER + (2 + chunk->unit) * count;
}
