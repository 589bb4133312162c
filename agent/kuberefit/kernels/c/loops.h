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
    NEAR = 1024,       /* How far ahead `prefetch_alone` fills the first-level cache. */
    BLOCK = 64 << 10,  /* How much at a time it fetches into the second. */
};

typedef struct {
    /* The column keys' halves, for vector code. `low_next[c]` is `low[c + 1]`. */
    _Alignas(LINE) uint32_t low[COLUMNS], low_next[COLUMNS], high[COLUMNS];
    uint64_t columns[COLUMNS], rows[MAX_TILE_BYTES / ROW], length;
} Keys;

extern Keys keys;

/* The lines of a tile that differ from its base, in ascending order. */
typedef struct {
    uint32_t *offsets;
    uint64_t *masks;     /* A bit for each byte. That of a changed unit's last byte is set. */
    size_t lines, units; /* How many of each have changed. */
    uint64_t last_bytes; /* The mask of a line in which every unit has changed. */
} Changes;

/* Contiguous lines within one row of the digest, and what to do with them. */
typedef struct {
    const uint8_t *data;
    uint32_t offset; /* In the tile. */
    uint32_t size;
    uintptr_t next; /* Where the tile goes on. Only prefetched, so it need not exist. */
    bool long_run;  /* The tile is contiguous up to the end of the next block. */
    const uint8_t *base; /* If set, lines that differ from it are added to `changes`. */
    uint8_t *copy;       /* If set, the data is copied there. */
    bool stream;         /* The copy may bypass the cache. Then `Loops.fence` has to follow. */
    Changes *changes;
    /* The exponent bits of the numbers in 8 bytes, or 0 for no check. Adding the lowest exponent
       bit to an exponent of all ones carries into the sign bit. `carries` gathers those sums. */
    uint64_t exponents, carries;
} Span;

struct Loops {
    const char *name;
    /* Returns the sum of each word times its column key. */
    uint64_t (*scan)(Span *span);
    /* Rounds float32 to `size` bytes of bfloat16, and prefetches as much as it reads. */
    void (*narrow)(uint8_t *to, const uint8_t *from, size_t size, uintptr_t ahead);
    void (*fence)(void);
};

extern const Loops portable_loops, avx2_loops;

INLINE uint64_t load(const uint8_t *from, size_t size) {
    uint64_t value = 0;
    memcpy(&value, from, size);
    return value;
}

INLINE void store(uint8_t *to, uint64_t value, size_t size) { memcpy(to, &value, size); }

INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address); }

/* For each line `at` of a walk that reads the tile and its base. Asking a whole span ahead also
   brings in the lines that the catch-up patch is about to write. */
INLINE void prefetch_with_base(const Span *span, size_t at) {
    prefetch(span->next + at);
    prefetch((uintptr_t)span->base + at + ROW);
}

/* For each line `at` of a walk that reads only the tile. One stream leaves much of the memory's
   bandwidth unused, so while a block is walked the next is fetched into the second-level cache as
   four streams, one from each quarter. That is about a quarter faster. */
INLINE void prefetch_alone(const Span *span, size_t at) {
    uintptr_t data = (uintptr_t)span->data;
    prefetch((span->next == data + span->size ? data + NEAR : span->next) + at);
    if (!span->long_run) return;
    size_t in_block = span->offset % BLOCK;
    const uint8_t *in_first_quarter = span->data - in_block + BLOCK + in_block / 4;
    __builtin_prefetch(in_first_quarter + at / 4 + at / LINE % 4 * (BLOCK / 4), 0, 2);
}

INLINE uint64_t lowest_bits(uint64_t fields) { return fields & ~(fields << 1); }

/* Where the byte at `offset` lies. `widen` is 2 if each byte as sent is two in memory. */
INLINE uintptr_t locate(const Tile *tile, uint32_t offset, uint32_t widen) {
    uintptr_t address = (uintptr_t)tile->address;
    if (tile->run_size == tile->size) return address + offset * widen;
    return address + offset / tile->run_size * (uintptr_t)tile->pitch +
           offset % tile->run_size * widen;
}

/* `differing` has a bit for each byte of the line. There is no branch, since at the usual rates of
   change none could be predicted: an unchanged line is written too, and then not counted. */
INLINE void note_line(Changes *changes, uint32_t offset, uint64_t differing) {
    uint64_t others = ~changes->last_bytes;
    uint64_t mask = (((differing & others) + others) | differing) & changes->last_bytes;
    changes->offsets[changes->lines] = offset;
    changes->masks[changes->lines] = mask;
    changes->lines += differing != 0;
    changes->units += __builtin_popcountll(mask);
}

INLINE uint16_t to_bfloat16(uint32_t bits) {
    if ((bits & 0x7FFFFFFF) > 0x7F800000) return 0x7FC0;
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

#pragma GCC visibility pop
