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

/* For a walk that patches each part of a tile just before it reads it. Such a walk cannot go back,
   so of several joined patches this writes all but the last at once. */
Patcher start_patching(Tile tile, Patch patch);

/* Writes the entries below byte `end`, and none below the `end` of an earlier call. */
void patch_up_to(Patcher *patcher, uint32_t end);

/* Writes the patch of the changes, with values from the dense `tile`. `positions` is scratch memory
   for WINDOW + LINE numbers. */
void encode_patch(uint8_t *to, const Changes *changes, const uint8_t *tile, uint32_t unit,
                  uint16_t *positions);

#pragma GCC visibility pop
