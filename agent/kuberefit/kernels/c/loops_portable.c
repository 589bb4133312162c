/* The inner loops in plain C, simple enough for a compiler to vectorise. */
#include "loops.h"

/* A bit for each of the 8 bytes that is not zero. */
INLINE uint64_t nonzero_bytes(uint64_t bytes) {
    const uint64_t low = 0x7F7F7F7F7F7F7F7F;
    return ((((bytes & low) + low) | bytes) & ~low) * 0x0002040810204081 >> 56;
}

static void compare(const Span *span) {
    Changes changes = *span->changes;
    for (size_t at = 0; at < span->size; at += LINE) {
        const uint8_t *data = span->data + at, *base = span->base + at;
        prefetch_with_base(span, at);
        if (!memcmp(data, base, LINE)) continue;
        uint64_t differing = 0;
        for (size_t i = 0; i < LINE; i += 8)
            differing |= nonzero_bytes(load(data + i, 8) ^ load(base + i, 8)) << i;
        note_line(&changes, span->offset + at, differing);
    }
    *span->changes = changes;
}

static uint64_t scan(Span *span) {
    const uint8_t *data = span->data;
    const uint64_t *key = keys.columns + span->offset % ROW / 4;
    const uint64_t exponents = span->exponents, ones = lowest_bits(exponents);
    uint64_t sum = 0, carries = 0;
    for (size_t at = 0; at < span->size; at += LINE) {
        prefetch_alone(span, at);
        for (size_t i = 0; i < LINE / 4; i++) sum += load(data + at + 4 * i, 4) * key[at / 4 + i];
    }
    if (exponents)
        for (size_t at = 0; at < span->size; at += 8)
            carries |= (load(data + at, 8) & exponents) + ones;
    span->carries |= carries;
    if (span->base) compare(span);
    if (span->copy) memcpy(span->copy, data, span->size);
    return sum;
}

static void narrow(uint8_t *to, const uint8_t *from, size_t size, uintptr_t ahead) {
    (void)ahead;
    for (size_t at = 0; at < size; at += 2) store(to + at, to_bfloat16(load(from + 2 * at, 4)), 2);
}

static void fence(void) {}

const Loops portable_loops = {"C", scan, narrow, fence};
