/* The walks over a tile. Each cuts the tile into spans, and hands those to the inner loops. */
#include "block_fp8.h"
#include "patches.h"

/* A smaller copy is not worth the fence that has to follow stores that bypass the cache. */
enum { MIN_STREAM_BYTES = 64 << 10 };

/* As in reference.py, which gives the reasons. */
enum { SAMPLES = 64, MIN_SAMPLED_BYTES = 256 << 10, MAX_CHANGES_IN_SAMPLE = 4 };

/* The order is that of FORMATS in ../tiles.py. Formats with a single NaN and no infinity name that
   byte instead. */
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
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") &&
                __builtin_cpu_supports("popcnt");
    bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vbmi2");
    if (number == 1 && avx2) return &avx2_loops;
    if (number == 2 && avx2 && avx512) return &avx512_loops;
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

/* The part of the next block that goes with the bytes at `offset` of this one. */
INLINE Ahead look_ahead(const Tile *tile, uint32_t offset, uint32_t widen) {
    Ahead ahead;
    uint32_t first = offset - offset % BLOCK + BLOCK + offset % BLOCK / STREAMS;
    for (uint32_t stream = 0; stream < STREAMS; stream++)
        ahead.streams[stream] = locate(tile, first + stream * (BLOCK / STREAMS), widen);
    return ahead;
}

/* Points the span at `size` bytes of the tile. If they are not whole contiguous lines as they are
   sent, they are gathered in `buffer` and padded with zeros. */
INLINE void read_span(const Loops *loops, Span *span, const Tile *tile, bool narrow,
                      uint32_t offset, uint32_t size, uint8_t *buffer) {
    span->offset = offset;
    span->size = size < LINE ? LINE : size;
    span->ahead = look_ahead(tile, offset, 1 + narrow);
    if (!narrow && size >= LINE && has_whole_lines(tile)) {
        span->data = (const uint8_t *)locate(tile, offset, 1);
        return;
    }
    span->data = buffer;
    if (size < LINE) memset(buffer, 0, LINE);
    for (uint32_t done = 0, part; done < size; done += part) {
        uint32_t at = offset + done;
        const uint8_t *from = (const uint8_t *)locate(tile, at, 1 + narrow);
        part = min(size - done, rest_of_run(tile, at));
        if (narrow) {
            Ahead ahead = look_ahead(tile, at, 2);
            loops->narrow(buffer + done, from, part, &ahead);
        } else {
            memcpy(buffer + done, from, part);
        }
    }
}

/* `read_span` for the source of a publication. */
INLINE void read_source(const Loops *loops, Span *span, const Publication *job, uint32_t offset,
                        uint32_t size, uint8_t *buffer) {
    if (!job->blocks.scales)
        return read_span(loops, span, &job->source, job->narrow, offset, size, buffer);
    span->data = buffer;
    span->offset = offset;
    span->size = size < LINE ? LINE : size;
    span->ahead = nothing_ahead(buffer);
    if (size < LINE) memset(buffer, 0, LINE);
    quantize_span(loops, job, offset, size, buffer);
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
        read_span(loops, &span, &tile, false, offset, size, buffer);
        digest += keys.rows[offset / ROW] * loops->scan(&span);
        if (patch.size > 0) digest += patch_up_to(&patcher, offset + size);
    }
    return digest;
}

/* Copies a dense tile into this one, and returns the source's digest. The copy is not read back. */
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

/* Returns the bytes to reserve for each of a chunk's two arrays, in whole cache lines. */
INLINE size_t chunk_room(uint32_t tile_size) { return (min(tile_size, WINDOW) / 8 + 2) * LINE; }

/* Scratch holds a chunk's two arrays and the largest patch, which takes 3 bytes for each byte of the
   tile and a header for each window. */
size_t scratch_size(uint32_t tile_size) {
    return 2 * chunk_room(tile_size) + 3 * (size_t)tile_size + (tile_size / WINDOW + 1) * HEADER;
}

/* Whether a sample of the tile's lines foretells a patch well beyond its limit. */
static bool looks_dense(const Loops *loops, const Publication *job) {
    _Alignas(LINE) uint8_t buffer[LINE];
    const uint32_t unit = job->source.unit, stride = job->source.size / LINE / SAMPLES;
    if (job->source.size < MIN_SAMPLED_BYTES) return false;
    Span span;
    int64_t changes = 0;
    for (uint32_t sample = 0; sample < SAMPLES; sample++) {
        uint32_t offset = (sample * stride + (keys.rows[sample] >> 32) % stride) * LINE, count = 0;
        read_source(loops, &span, job, offset, LINE, buffer);
        for (uint32_t at = 0; at < LINE; at += unit)
            count += load(span.data + at, unit) != load(job->base + offset + at, unit);
        changes += min(count, MAX_CHANGES_IN_SAMPLE);
    }
    return changes * stride * (2 + unit) * 4 / 5 > job->limit;
}

/* The patch grows in scratch memory. It goes to the output when it is known to be within its limit,
   and its size says where the next patch goes. */
Published publish_tile(const Loops *loops, const Publication *job, void *scratch, Output *output) {
    _Alignas(LINE) uint8_t buffer[ROW], last_base[LINE];
    const Tile source = job->source, base = dense(job->base, &source);
    uint8_t *snapshot = job->snapshot, nan = formats[job->format].nan;
    /* Both are cleared if the patch outgrows its limit. The rest of the tile is then only copied. */
    bool compare = job->base, in_place = compare && job->base == snapshot;
    Patch catch_up = in_place ? job->catch_up : (Patch){0};
    if (compare && catch_up.size <= 0 && looks_dense(loops, job)) compare = in_place = false;
    Patcher patcher = start_patching(dense(snapshot, &source), catch_up);
    Chunk chunk = {source.unit, 0, scratch, (uint8_t *)scratch + chunk_room(source.size)};
    uint8_t *patch = chunk.values + chunk_room(source.size), *patch_end = patch;
    Span span = {.exponents = formats[job->format].exponents};
    span.stream = source.size >= MIN_STREAM_BYTES;
    Published result = {.digest = source.size * keys.length};
    uint32_t window_size = WINDOW * source.unit;

    for (uint32_t offset = 0, size; offset < source.size; offset += size) {
        size = span_size(&source, offset);
        bool tail = size < LINE;
        read_source(loops, &span, job, offset, size, buffer);
        span.base = compare && !tail ? job->base + offset : NULL;
        span.base_ahead = look_ahead(&base, offset, 1);
        span.copy = snapshot && !in_place && !tail ? snapshot + offset : NULL;
        result.digest += keys.rows[offset / ROW] * loops->scan(&span);
        if (nan && memchr(span.data, nan, size)) result.not_finite = true;

        if (compare) {
            /* The scan saw the snapshot before this, so these lines have to be compared again. */
            if (catch_up.size > 0)
                span.changed |= catch_up_to(&patcher, offset + size) >> offset % ROW / LINE;
            if (tail) {
                span.base = memcpy(memset(last_base, 0, LINE), job->base + offset, size);
                span.changed = 1;
            }
            loops->list(&span, in_place && !tail ? snapshot + offset : NULL, &chunk);
            if (((offset + size) & (window_size - 1)) == 0 || offset + size == source.size)
                patch_end = append_chunk(patch_end, offset / window_size, &chunk);
            int64_t open = chunk.count ? HEADER + chunk.count * (2 + source.unit) : 0;
            if (patch_end - patch + open > job->limit) compare = in_place = false;
        }
        if (tail && snapshot && memcmp(snapshot + offset, span.data, size))
            memcpy(snapshot + offset, span.data, size);
    }
    if (span.stream) loops->fence();

    result.not_finite |= (span.carries & ~span.exponents) != 0;
    result.patch_size = compare ? patch_end - patch : WHOLE;
    if (result.patch_size > 0) {
        result.patch_offset = atomic_fetch_add(&output->used, result.patch_size);
        memcpy(output->address + result.patch_offset, patch, result.patch_size);
    }
    return result;
}
