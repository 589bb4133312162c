/* The passes over one tile that lies scattered in a live tensor. ../mapped.py defines them. */
#pragma once

#include "passes.h"

#pragma GCC visibility push(hidden)

/* A row of MappedTiles. Sizes count bytes, and offsets count nibbles. */
typedef struct {
    uint8_t *live;
    uint32_t size, unit;
    uint64_t row_size, skip;
    int64_t start;
    uint64_t height;
    int64_t pitch;
    const int64_t *rows, *columns;
    uint32_t shift;
    const uint8_t *values;
    bool shares_bytes;
} MappedTile;

/* What a patch has added to the digest of its tile, and to that of the live tensor. */
typedef struct {
    uint64_t tile, live;
} Changes;

/* `scratch` has room for the tile. */
uint64_t digest_mapped(const Loops *loops, const MappedTile *tile, uint8_t *scratch);
Changes apply_mapped(const MappedTile *tile, Patch patch);
uint64_t write_mapped(const Loops *loops, const MappedTile *tile, const uint8_t *staged);

#pragma GCC visibility pop
