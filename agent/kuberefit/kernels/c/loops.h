/* What the walks over a tile share with their inner loops. */
#pragma once

#include <string.h>

#include "passes.h"

#pragma GCC visibility push(hidden)

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The passes need a little-endian processor."
#endif

/* For functions that are compiled anew for each constant argument. */
#define INLINE static inline __attribute__((always_inline))

enum {
    LINE = 64,         /* The inner loops take whole lines of this many bytes. */
    COLUMNS = 1024,    /* 32-bit words in a row of the digest. */
    ROW = 4 * COLUMNS, /* Bytes in a row of the digest. */
    BLOCK = 64 << 10,  /* A walk fetches the next block while it reads this one... */
    STREAMS = 4,       /* ...from this many places at once. One stream leaves memory idle. */
};

typedef struct {
    /* The column keys' halves, for vector code. `low_next[c]` is `low[c + 1]`. */
    _Alignas(LINE) uint32_t low[COLUMNS], low_next[COLUMNS], high[COLUMNS];
    uint64_t columns[COLUMNS], rows[MAX_TILE_BYTES / ROW], length;
} Keys;

extern Keys keys;

/* The changes in one window of a tile, so far. Both arrays have a line of room to spare. */
typedef struct {
    uint32_t unit;
    size_t count;
    uint16_t *positions;
    uint8_t *values;
} Chunk;

/* What to fetch while a span is read. These addresses need not exist. */
typedef struct {
    uintptr_t streams[STREAMS];
} Ahead;

/* Contiguous lines within one row of the digest, and what to do with them. */
typedef struct {
    const uint8_t *data;
    uint32_t offset; /* In the tile. */
    uint32_t size;
    Ahead ahead, base_ahead;
    const uint8_t *base; /* If set, the scan sets `changed`. */
    uint8_t *copy;       /* If set, the data is copied there. */
    bool stream;         /* The copy may bypass the cache. Then `Loops.fence` has to follow. */
    uint64_t changed;    /* A bit for each line that may differ from the base. */
    /* The exponent bits of the numbers in 8 bytes, or 0 for no check. Adding the lowest exponent
       bit to an exponent of all ones carries into the sign bit. `carries` gathers those sums. */
    uint64_t exponents, carries;
} Span;

struct Loops {
    const char *name;
    /* Returns the sum of each word times its column key. */
    uint64_t (*scan)(Span *span);
    /* Adds the changed lines' changes to the chunk, and writes those lines to `snapshot` if set. */
    void (*list)(const Span *span, uint8_t *snapshot, Chunk *chunk);
    /* Rounds float32 to `size` bytes of bfloat16. */
    void (*narrow)(uint8_t *to, const uint8_t *from, size_t size, const Ahead *ahead);
    void (*fence)(void);
};

extern const Loops portable_loops, avx2_loops, avx512_loops;

INLINE uint64_t load(const uint8_t *from, size_t size) {
    uint64_t value = 0;
    memcpy(&value, from, size);
    return value;
}

INLINE void store(uint8_t *to, uint64_t value, size_t size) { memcpy(to, &value, size); }

/* Prefetches into L2, which allows many more outstanding misses than L1. */
INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }

/* Call it for each line of a span, with that line's offset in the span. */
INLINE void fetch_ahead(const Ahead *ahead, size_t at) {
    prefetch(ahead->streams[at / LINE % STREAMS] + at / STREAMS);
}

INLINE uint64_t lowest_bits(uint64_t fields) { return fields & ~(fields << 1); }

/* Where the byte at `offset` lies. `widen` is 2 if each byte as sent is two in memory. */
INLINE uintptr_t locate(const Tile *tile, uint32_t offset, uint32_t widen) {
    uintptr_t address = (uintptr_t)tile->address;
    if (tile->run_size == tile->size) return address + offset * widen;
    return address + offset / tile->run_size * (uintptr_t)tile->pitch +
           offset % tile->run_size * widen;
}

/* Shifts the mask right and puts this line's bit on top. After 64 lines, bit n stands for line n. */
INLINE uint64_t push_line(uint64_t changed, bool differs) {
    return changed >> 1 | (uint64_t)differs << 63;
}

/* Returns a bit for each byte in which two lines differ. */
typedef uint64_t Differing(const uint8_t *line, const uint8_t *base);

INLINE void list_as(const Span *to_read, uint8_t *snapshot, Chunk *to_update, Differing differing,
                    uint32_t unit) {
    const Span span = *to_read;
    Chunk chunk = *to_update;
    const uint64_t last_bytes = UINT64_MAX / ((1 << unit) - 1) << (unit - 1);
    for (uint64_t lines = span.changed; lines; lines &= lines - 1) {
        size_t at = __builtin_ctzll(lines) * LINE;
        uint64_t bytes = differing(span.data + at, span.base + at);
        uint64_t units = (((bytes & ~last_bytes) + ~last_bytes) | bytes) & last_bytes;
        /* Few lines have more than two changes, so this branch is easy to predict. A step that
           finds no change writes an entry too, but does not count it. */
        do {
            for (int step = 0; step < 2; step++, units &= units - 1) {
                size_t byte = at + __builtin_ctzll(units | 1ull << 63) / unit * unit;
                chunk.positions[chunk.count] = (span.offset + byte) / unit;
                memcpy(chunk.values + chunk.count * unit, span.data + byte, unit);
                chunk.count += units != 0;
            }
        } while (units);
        if (snapshot) memcpy(snapshot + at, span.data + at, LINE);
    }
    to_update->count = chunk.count;
}

/* `Loops.list`, for loops that have nothing better than a way to compare two lines. */
INLINE void list_by(const Span *span, uint8_t *snapshot, Chunk *chunk, Differing differing) {
    switch (chunk->unit) {
    case 1: list_as(span, snapshot, chunk, differing, 1); break;
    case 2: list_as(span, snapshot, chunk, differing, 2); break;
    case 4: list_as(span, snapshot, chunk, differing, 4); break;
    default: list_as(span, snapshot, chunk, differing, 8);
    }
}

INLINE uint16_t to_bfloat16(uint32_t bits) {
    if ((bits & 0x7FFFFFFF) > 0x7F800000) return 0x7FC0;
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

#pragma GCC visibility pop
