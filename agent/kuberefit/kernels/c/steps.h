/* Turns a patch into steps from a tile's old values, and back. ../steps.py defines the format.
   Neither writes to the tile, which must be dense. */
#pragma once

#include "passes.h"

#pragma GCC visibility push(hidden)

/* Holds the next position in each stream. ../native.py fills it as five int64, in this order. */
typedef struct {
    uint8_t *lows, *codes, *extras, *extras_end, *patches;
} Cursors;

typedef struct {
    int64_t size;    /* The steps that were written, or the bytes of the patch. WHOLE at a fault. */
    uint64_t change; /* What the patch would add to the tile's digest. */
} Recoded;

enum { STEPS_SCRATCH_SIZE = 8 << 16 };

Recoded encode_steps(Tile tile, Patch patch, Cursors *cursors);
Recoded decode_steps(Tile tile, int64_t count, bool backwards, Cursors *cursors, void *scratch);

#pragma GCC visibility pop
