/* Feeds any bytes as a patch to apply, merge, install, publish's catch-up and a map, and holds each
   to a plain decoder. It also takes them as a store's steps. An input's first bytes choose the tile
   and the map. `make fuzz` runs this. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "loops.h"
#include "mapped.h"
#include "patches.h"
#include "steps.h"

enum { SHAPE_BYTES = 8, SECTION = 2 << 20 };

static size_t number(const uint8_t *bytes) { return bytes[0] | bytes[1] << 8; }

static uint8_t *unit_at(Tile tile, size_t position) {
    size_t offset = position * tile.unit;
    return tile.address + offset / tile.run_size * tile.pitch + offset % tile.run_size;
}

static void decode(Tile tile, const uint8_t *patch, size_t size) {
    while (size >= 4) {
        size_t count = number(patch + 2) + 1, length = 4 + count * (2 + tile.unit);
        if (length > size) return;
        for (size_t i = 0; i < count; i++) {
            const uint8_t *entry = patch + 4 + 2 * i;
            size_t position = number(patch) << 16 | number(entry);
            if (position >= tile.size / tile.unit) return;
            if (i && number(entry) <= number(entry - 2)) return;
            memcpy(unit_at(tile, position), patch + 4 + 2 * count + i * tile.unit, tile.unit);
        }
        patch += length;
        size -= length;
    }
}

static size_t extent(Tile tile) {
    return (tile.size / tile.run_size - 1) * tile.pitch + tile.run_size;
}

/* With no slack, so that the sanitizer sees any access beyond it. */
static Tile allocate(Tile tile) {
    tile.address = memset(malloc(extent(tile)), 0x5A, extent(tile));
    return tile;
}

/* The map transposes the pieces of each plane and reverses its rows. The live tensor has some
   padding, and up to a row before the tile. */
static void through_a_map(const Loops *loops, Tile shape, Patch patch, const uint8_t *choices) {
    uint32_t shift = choices[0] & 7;
    while (2 * shape.run_size % (1 << shift)) shift--;
    const size_t piece = 1 << shift, across = 2 * shape.run_size / piece;
    const size_t height = 1 + choices[1] % 16, pitch = height * across * piece;
    const size_t planes = shape.size / shape.run_size / height + 1;
    const size_t start = piece * (choices[1] >> 6), live_size = (start + planes * pitch + 1) / 2;
    if (live_size > SECTION) return;
    int64_t *rows = malloc(8 * height), *columns = malloc(8 * across);
    for (size_t row = 0; row < height; row++) rows[row] = (height - 1 - row) * piece;
    for (size_t column = 0; column < across; column++) columns[column] = column * height * piece;
    uint8_t values[512];
    for (int value = 0; value < 256; value++)
        values[value] = value + 7, values[256 + value] = value - 7;
    const Tile whole = {NULL, live_size, 1, live_size, 0};
    Tile live = allocate(whole), expected = allocate(whole);
    Tile dense = allocate((Tile){NULL, shape.size, shape.unit, shape.size, 0});
    const size_t skip = shape.run_size - (choices[0] & 32 ? shape.unit : 0);
    MappedTile tile = {live.address, shape.size, shape.unit, shape.run_size, skip, start, height,
                       pitch, rows, columns, shift, choices[0] & 8 ? values : NULL, choices[0] & 16};

    uint64_t before = write_mapped(loops, &tile, dense.address);
    uint64_t live_before = digest_tile(loops, live);
    Changes changes = apply_mapped(&tile, patch);

    decode(dense, patch.address, patch.size);
    tile.live = expected.address;
    assert(before + changes.tile == write_mapped(loops, &tile, dense.address));
    assert(!memcmp(live.address, expected.address, live_size));
    assert(changes.live == (digest_tile(loops, live) - live_before) * keys.rows[SECTION / ROW]);

    void *blocks[] = {rows, columns, live.address, expected.address, dense.address};
    for (size_t i = 0; i < sizeof blocks / sizeof *blocks; i++) free(blocks[i]);
}

/* Decodes steps into a patch, and holds the digest's change to what that patch does to the tile. */
static void from_steps(const Loops *loops, Tile tile, size_t count, bool backwards, Cursors at) {
    size_t windows = tile.size / WINDOW + 1, chunks = count < windows ? count : windows;
    uint8_t *patch = at.patches = malloc(4 * chunks + count * (2 + tile.unit));
    void *scratch = malloc(STEPS_SCRATCH_SIZE);
    uint64_t before = digest_tile(loops, tile);
    Recoded made = decode_steps(tile, count, backwards, &at, scratch);
    if (made.size != WHOLE) {
        decode(tile, patch, made.size);
        assert(digest_tile(loops, tile) == before + made.change);
    }
    free(patch);
    free(scratch);
}

/* A patch's steps lead to the new tile and back. Then its bytes are taken as the three streams. */
static void through_steps(const Loops *loops, Tile dense, Patch patch, uint64_t after) {
    Tile tile = allocate(dense);
    uint64_t before = digest_tile(loops, tile);
    size_t most = patch.size / 3 + 1;
    uint8_t *streams = malloc(22 * most);
    Cursors start = {streams, streams + most, streams + 2 * most}, end = start;
    Recoded made = encode_steps(tile, patch, &end);
    start.extras_end = end.extras;
    for (int backwards = 0; backwards < 2 && made.size != WHOLE; backwards++) {
        assert(before + made.change == after);
        from_steps(loops, tile, made.size, backwards, start);
        assert(digest_tile(loops, tile) == (backwards ? before : after));
    }
    uint8_t *bytes = (uint8_t *)patch.address;
    size_t third = patch.size / 3;
    Cursors any = {bytes, bytes + third, bytes + 2 * third, bytes + patch.size};
    from_steps(loops, tile, third, false, any);
    free(streams);
    free(tile.address);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < SHAPE_BYTES) return 0;
    static bool ready;
    if (!ready) make_keys();
    ready = true;
    const Loops *loops = find_loops(data[0] >> 2 & 3) ?: find_loops(0);
    Tile shape = {.unit = 1 << (data[0] & 3)};
    shape.run_size = (number(data + 1) + 1) * shape.unit;
    shape.size = shape.run_size * (data[3] + 1);
    shape.pitch = shape.run_size + data[4] * shape.unit;
    if (extent(shape) > 600000) return -1;
    Tile dense = {NULL, shape.size, shape.unit, shape.size, 0};
    Patch patch = {data + SHAPE_BYTES, size - SHAPE_BYTES};

    Tile expected = allocate(shape), applied = allocate(shape), live = allocate(shape);
    uint64_t before = digest_tile(loops, expected);
    decode(expected, patch.address, patch.size);
    uint64_t after = digest_tile(loops, expected);

    assert(before + apply_patch(applied, patch) == after);
    assert(!memcmp(applied.address, expected.address, extent(shape)));

    assert(install_tile(loops, live, patch, NULL, after) == PATCHED);
    assert(!memcmp(live.address, expected.address, extent(shape)));

    through_a_map(loops, shape, patch, data + 6);
    through_steps(loops, dense, patch, after);

    Tile from_merged = allocate(shape);
    uint8_t *merged = memcpy(malloc(patch.size), patch.address, patch.size);
    void *marks = malloc(merge_scratch_size(shape.size));
    decode(from_merged, merged, merge_patch(shape, merged, patch.size, marks));
    assert(!memcmp(from_merged.address, expected.address, extent(shape)));

    /* The source is the tile as it was, so the new patch has to undo the catch-up. */
    Tile source = allocate(shape), snapshot = allocate(dense);
    Publication job = {source, false, 1, snapshot.address, snapshot.address, patch, 4 * data[5]};
    Output output = {.address = malloc(job.limit)};
    void *scratch = malloc(scratch_size(shape.size));
    Published published = publish_tile(loops, &job, scratch, &output);
    assert(published.digest == before && digest_tile(loops, snapshot) == before);
    if (published.patch_size != WHOLE) {
        decode(expected, output.address, published.patch_size);
        assert(!memcmp(expected.address, source.address, extent(shape)));
    }

    void *blocks[] = {expected.address, applied.address, live.address, source.address,
                      snapshot.address, output.address,  scratch,      merged,
                      marks,            from_merged.address};
    for (size_t i = 0; i < sizeof blocks / sizeof *blocks; i++) free(blocks[i]);
    return 0;
}
