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
