/* The passes over one tile. They know nothing of Python, so they can be fuzzed and cross-built
   alone. ../reference.py defines their results, and docs/kernels.md explains the formats. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

enum { MAX_TILE_BYTES = 16 << 20, WHOLE = -1 };

typedef enum { PATCHED, COPIED, MENDED, WRONG } Installed;

/* Equally spaced contiguous runs. All sizes but the pitch count bytes as they are sent. */
typedef struct {
    uint8_t *address;
    uint32_t size;
    uint32_t unit; /* What a patch counts in: the item size, but at most 8. */
    uint32_t run_size;
    int64_t pitch;
} Tile;

typedef struct {
    const uint8_t *address;
    int64_t size; /* Or WHOLE. */
} Patch;

/* Where a tile lies among the blocks of its shard, as in ../block_fp8.py. */
typedef struct {
    uint32_t *scales;
    int64_t top, bottom, left, right, row, column;
} Blocks;

typedef struct {
    Tile source;
    bool narrow; /* The source holds float32 and is sent as bfloat16. */
    int format;  /* An index into FORMATS in ../tiles.py. */
    uint8_t *snapshot;
    const uint8_t *base;
    Patch catch_up;
    int64_t limit;
    Blocks blocks; /* If it has scales, the bfloat16 numbers are sent as block FP8. */
} Publication;

typedef struct {
    uint64_t digest;
    int64_t patch_offset, patch_size;
    bool not_finite;
} Published;

/* Where the patches of all threads go, back to back. */
typedef struct {
    uint8_t *address;
    _Atomic int64_t used;
} Output;

/* The inner loops, which exist once for each instruction set. */
typedef struct Loops Loops;

/* Call this once, before anything else. */
void make_keys(void);

/* The loops that this processor can run, from 0 and with the fastest last, and then NULL. */
const Loops *find_loops(int number);
const char *loops_name(const Loops *loops);

uint64_t digest_tile(const Loops *loops, Tile tile);
uint64_t apply_patch(Tile tile, Patch patch);
Installed install_tile(const Loops *loops, Tile live, Patch patch, const uint8_t *staged,
                       uint64_t digest);

/* Rewrites a patch so that it has each position once, and returns its new size, which is no larger.
   The tile is only a shape. Each thread needs scratch memory, sized for its largest tile. */
size_t merge_scratch_size(uint32_t tile_size);
int64_t merge_patch(Tile tile, uint8_t *patch, int64_t size, void *scratch);

/* Each thread that publishes needs scratch memory, sized for its largest tile. */
size_t scratch_size(uint32_t tile_size);
Published publish_tile(const Loops *loops, const Publication *job, void *scratch, Output *output);

#pragma GCC visibility pop
