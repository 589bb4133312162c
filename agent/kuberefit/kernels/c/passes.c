/* The walks over a tile. Each cuts the tile into spans, and hands those to the inner loops. */
#include "patches.h"

/* A smaller copy is not worth the fence that has to follow stores that bypass the cache. */
enum { MIN_STREAM_BYTES = 64 << 10 };

/* In the order of floats.py. Formats with a single NaN and no infinity name that byte instead. */
static const struct {
    uint64_t exponents;
    uint8_t nan;
} formats[] = {
    {0, 0},
    {0x7F807F807F807F80, 0},
    {0x7C007C007C007C00, 0},
    {0x7F8000007F800000, 0},
    {0x7FF0000000000000, 0},
    {0x7C7C7C7C7C7C7C7C, 0},
    {0x7F7F7F7F7F7F7F7F, 0},
    {0, 0x80},
    {0, 0xFF},
};

Keys keys;

/* SplitMix64, made odd. */
static uint64_t next_key(uint64_t *state) {
    uint64_t key = *state += 0x9E3779B97F4A7C15;
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9;
    key = (key ^ key >> 27) * 0x94D049BB133111EB;
    return (key ^ key >> 31) | 1;
}

void make_keys(void) {
    uint64_t state = 0;
    keys.length = next_key(&state);
    for (size_t column = 0; column < COLUMNS; column++) {
        uint64_t key = keys.columns[column] = next_key(&state);
        keys.low[column] = key;
        keys.high[column] = key >> 32;
        if (column) keys.low_next[column - 1] = key;
    }
    for (size_t row = 0; row < MAX_TILE_BYTES / ROW; row++) keys.rows[row] = next_key(&state);
}

const Loops *find_loops(int number) {
#ifdef __x86_64__
    if (number == 1 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") &&
        __builtin_cpu_supports("popcnt"))
        return &avx2_loops;
#endif
    return number == 0 ? &portable_loops : NULL;
}

const char *loops_name(const Loops *loops) { return loops->name; }

INLINE uint32_t min(uint32_t a, uint32_t b) { return a < b ? a : b; }

/* Whether every line of the tile lies within one run. */
INLINE bool has_whole_lines(const Tile *tile) {
    return tile->run_size == tile->size || tile->run_size % LINE == 0;
}

INLINE uint32_t rest_of_run(const Tile *tile, uint32_t offset) {
    return tile->run_size - (tile->run_size == tile->size ? offset : offset % tile->run_size);
}

/* The bytes of the span at `offset`: whole lines, or else the tile's last few bytes. */
INLINE uint32_t span_size(const Tile *tile, uint32_t offset) {
    uint32_t size = has_whole_lines(tile) ? rest_of_run(tile, offset) : tile->size - offset;
    size = min(size, ROW - offset % ROW);
    return size < LINE ? size : size - size % LINE;
}

/* Points the span at `size` bytes of the tile. If they are not whole contiguous lines as they are
   sent, they are gathered in `buffer` and padded with zeros. */
INLINE void read_span(const Loops *loops, Span *span, const Tile *tile, bool narrow,
                      uint32_t offset, uint32_t size, uint8_t *buffer) {
    span->offset = offset;
    span->size = size < LINE ? LINE : size;
    if (!narrow && size >= LINE && has_whole_lines(tile)) {
        span->data = (const uint8_t *)locate(tile, offset, 1);
        span->next = locate(tile, offset + size, 1);
        span->long_run = tile->run_size >= offset - offset % BLOCK + 2 * BLOCK;
        return;
    }
    span->data = buffer;
    span->next = (uintptr_t)buffer;
    span->long_run = false;
    if (size < LINE) memset(buffer, 0, LINE);
    for (uint32_t done = 0, part; done < size; done += part) {
        uint32_t at = offset + done;
        const uint8_t *from = (const uint8_t *)locate(tile, at, 1 + narrow);
        part = min(size - done, rest_of_run(tile, at));
        if (narrow) loops->narrow(buffer + done, from, part, locate(tile, at + ROW, 2));
        else memcpy(buffer + done, from, part);
    }
}

static void scatter(const Tile *tile, uint32_t offset, const uint8_t *from, uint32_t size) {
    for (uint32_t done = 0, part; done < size; done += part) {
        part = min(size - done, rest_of_run(tile, offset + done));
        memcpy((uint8_t *)locate(tile, offset + done, 1), from + done, part);
    }
}

INLINE Tile dense(const uint8_t *address, const Tile *like) {
    return (Tile){(uint8_t *)address, like->size, like->unit, like->size, like->size};
}

/* Returns the digest of the tile after the patch. */
static uint64_t patch_and_digest(const Loops *loops, Tile tile, Patch patch) {
    _Alignas(LINE) uint8_t buffer[ROW];
    Patcher patcher = start_patching(tile, patch);
    Span span = {0};
    uint64_t digest = tile.size * keys.length;
    for (uint32_t offset = 0, size; offset < tile.size; offset += size) {
        size = span_size(&tile, offset);
        if (patch.size > 0) patch_up_to(&patcher, offset + size);
        read_span(loops, &span, &tile, false, offset, size, buffer);
        digest += keys.rows[offset / ROW] * loops->scan(&span);
    }
    return digest;
}

/* Returns the digest of what was stored. */
static uint64_t copy_and_digest(const Loops *loops, Tile tile, const uint8_t *from) {
    _Alignas(LINE) uint8_t buffer[LINE];
    Tile source = dense(from, &tile);
    Span span = {.stream = tile.size >= MIN_STREAM_BYTES};
    uint64_t digest = tile.size * keys.length;
    for (uint32_t offset = 0, size; offset < tile.size; offset += size) {
        size = span_size(&tile, offset);
        read_span(loops, &span, &source, false, offset, size, buffer);
        bool direct = size >= LINE && has_whole_lines(&tile);
        span.copy = direct ? (uint8_t *)locate(&tile, offset, 1) : NULL;
        digest += keys.rows[offset / ROW] * loops->scan(&span);
        if (!direct) scatter(&tile, offset, span.data, size);
    }
    if (span.stream) loops->fence();
    return digest;
}

uint64_t digest_tile(const Loops *loops, Tile tile) {
    return patch_and_digest(loops, tile, (Patch){0});
}

Installed install_tile(const Loops *loops, Tile live, Patch patch, const uint8_t *staged,
                       uint64_t digest) {
    if (patch.size != WHOLE && patch_and_digest(loops, live, patch) == digest) return PATCHED;
    if (!staged || copy_and_digest(loops, live, staged) != digest) return WRONG;
    return patch.size == WHOLE ? COPIED : MENDED;
}

INLINE size_t max_lines(uint32_t tile_size) { return tile_size / LINE + 1; }

/* The masks and offsets of `Changes`, and then the positions of one chunk. */
size_t scratch_size(uint32_t tile_size) {
    return max_lines(tile_size) * (8 + 4) + (min(tile_size, WINDOW) + LINE) * 2;
}

static Changes no_changes(const Tile *tile, void *scratch) {
    uint64_t *masks = scratch, first_bytes = UINT64_MAX / ((1 << tile->unit) - 1);
    return (Changes){
        .masks = masks,
        .offsets = (uint32_t *)(masks + max_lines(tile->size)),
        .last_bytes = first_bytes << (tile->unit - 1),
    };
}

/* The walk only lists the lines that differ. The patch is encoded afterwards, when it is known to
   be within its limit and its size says where the next patch goes. */
Published publish_tile(const Loops *loops, const Publication *job, void *scratch, Output *output) {
    _Alignas(LINE) uint8_t buffer[ROW], last_base[LINE];
    const Tile source = job->source;
    uint8_t *snapshot = job->snapshot, nan = formats[job->format].nan;
    /* Both of these end when the patch outgrows its limit. */
    bool compare = snapshot && job->base, in_place = compare && job->base == snapshot;
    Patch catch_up = in_place ? job->catch_up : (Patch){0};
    Patcher patcher = start_patching(dense(snapshot, &source), catch_up);
    Changes changes = no_changes(&source, scratch);
    Span span = {.changes = &changes, .exponents = formats[job->format].exponents};
    span.stream = source.size >= MIN_STREAM_BYTES;
    Published result = {.digest = source.size * keys.length};
    uint32_t chunks = 0, chunk_end = 0, window_size = WINDOW * source.unit;

    for (uint32_t offset = 0, size; offset < source.size; offset += size) {
        size = span_size(&source, offset);
        if (in_place && catch_up.size > 0) patch_up_to(&patcher, offset + size);
        read_span(loops, &span, &source, job->narrow, offset, size, buffer);
        span.base = compare ? job->base + offset : NULL;
        span.copy = snapshot && !in_place && size >= LINE ? snapshot + offset : NULL;
        if (compare && size < LINE) span.base = memcpy(memset(last_base, 0, LINE), span.base, size);

        size_t first = changes.lines;
        result.digest += keys.rows[offset / ROW] * loops->scan(&span);
        if (nan && memchr(span.data, nan, size)) result.not_finite = true;

        if (size < LINE) {
            if (snapshot && (!in_place || changes.lines > first))
                memcpy(snapshot + offset, span.data, size);
        } else if (in_place) {
            for (size_t line = first; line < changes.lines; line++) {
                uint32_t at = changes.offsets[line];
                memcpy(snapshot + at, span.data + (at - offset), LINE);
            }
        }
        if (changes.lines == first) continue;
        if (offset >= chunk_end) {
            chunks++;
            chunk_end = offset - offset % window_size + window_size;
        }
        result.patch_size = chunks * HEADER + changes.units * (2 + source.unit);
        if (result.patch_size > job->limit) compare = in_place = false;
    }
    if (span.stream) loops->fence();

    result.not_finite |= (span.carries & ~span.exponents) != 0;
    if (!compare) result.patch_size = WHOLE;
    if (result.patch_size > 0) {
        result.patch_offset = atomic_fetch_add(&output->used, result.patch_size);
        uint16_t *positions = (uint16_t *)(changes.offsets + max_lines(source.size));
        encode_patch(output->address + result.patch_offset, &changes, snapshot, source.unit,
                     positions);
    }
    return result;
}
