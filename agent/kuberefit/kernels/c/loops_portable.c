/* The inner loops in plain C, simple enough for a compiler to vectorise. */
#include "loops.h"

/* A bit for each of the 8 bytes that is not zero. */
INLINE uint64_t nonzero_bytes(uint64_t bytes) {
    const uint64_t low = 0x7F7F7F7F7F7F7F7F;
    return ((((bytes & low) + low) | bytes) & ~low) * 0x0002040810204081 >> 56;
}

static inline uint64_t differing(const uint8_t *line, const uint8_t *base) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < LINE; i += 8)
        bytes |= nonzero_bytes(load(line + i, 8) ^ load(base + i, 8)) << i;
    return bytes;
}

static void list(const Span *span, uint8_t *snapshot, Chunk *chunk) {
    list_by(span, snapshot, chunk, differing);
}

static uint64_t changed_lines(const Span *span) {
    uint64_t changed = 0;
    for (size_t at = 0; at < span->size; at += LINE) {
        fetch_ahead(&span->base_ahead, at);
        uint64_t bits = 0;
        for (size_t i = at; i < at + LINE; i += 8)
            bits |= load(span->data + i, 8) ^ load(span->base + i, 8);
        changed |= (uint64_t)(bits != 0) << at / LINE;
    }
    return changed;
}

static uint64_t scan(Span *span) {
    const uint8_t *data = span->data;
    const uint64_t *key = keys.columns + span->offset % ROW / 4;
    const uint64_t exponents = span->exponents, ones = lowest_bits(exponents);
    uint64_t sum = 0, carries = 0;
    for (size_t at = 0; at < span->size; at += LINE) {
        fetch_ahead(&span->ahead, at);
        for (size_t i = 0; i < LINE / 4; i++) sum += load(data + at + 4 * i, 4) * key[at / 4 + i];
    }
    if (exponents)
        for (size_t at = 0; at < span->size; at += 8)
            carries |= (load(data + at, 8) & exponents) + ones;
    span->carries |= carries;
    if (span->base) span->changed = changed_lines(span);
    if (span->copy) memcpy(span->copy, data, span->size);
    return sum;
}

static void narrow(uint8_t *to, const uint8_t *from, size_t size, const Ahead *ahead) {
    (void)ahead;
    for (size_t at = 0; at < size; at += 2) store(to + at, to_bfloat16(load(from + 2 * at, 4)), 2);
}

static void fence(void) {}

const Loops portable_loops = {"C", scan, list, narrow, fence};
