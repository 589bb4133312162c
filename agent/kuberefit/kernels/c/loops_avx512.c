/* The inner loops for x86-64 with AVX-512, as from Ice Lake and Zen 4 on. A line is one vector. */
#include "loops.h"

#ifdef __x86_64__
#include <immintrin.h>

#define AVX512 __attribute__((target("avx512f,avx512bw,avx512vbmi2,bmi,popcnt")))

AVX512 INLINE __m512i get(const void *from) { return _mm512_loadu_si512(from); }

AVX512 INLINE uint64_t scan_as(Span *to_update, bool check, bool compare, bool copy) {
    const Span span = *to_update;
    const __m512i exponents = _mm512_set1_epi64(span.exponents);
    const __m512i ones = _mm512_set1_epi64(lowest_bits(span.exponents));
    __m512i low = _mm512_setzero_si512(), high = low, carries = low;
    uint64_t changed = 0;
    size_t column = span.offset % ROW / 4;
    for (size_t at = 0; at < span.size; at += LINE, column += LINE / 4) {
        fetch_ahead(&span.ahead, at);
        if (compare) fetch_ahead(&span.base_ahead, at);
        __m512i words = get(span.data + at);
        /* The same split of the product as with AVX2. */
        __m512i even = _mm512_mul_epu32(words, get(keys.low + column));
        __m512i odd = _mm512_mul_epu32(_mm512_srli_epi64(words, 32), get(keys.low_next + column));
        low = _mm512_add_epi64(low, _mm512_add_epi64(even, odd));
        high = _mm512_add_epi32(high, _mm512_mullo_epi32(words, get(keys.high + column)));
        if (check) carries |= _mm512_add_epi64(words & exponents, ones);
        if (compare)
            changed = push_line(changed, _mm512_cmpneq_epi32_mask(words, get(span.base + at)));
        if (copy) _mm512_stream_si512((__m512i *)(span.copy + at), words);
    }
    to_update->changed = changed >> (ROW - span.size) / LINE;
    if (check) to_update->carries |= _mm512_reduce_or_epi64(carries);
    high = _mm512_slli_epi64(_mm512_add_epi32(high, _mm512_srli_epi64(high, 32)), 32);
    uint64_t lanes[8], sum = 0;
    _mm512_storeu_si512(lanes, _mm512_add_epi64(low, high));
    for (int lane = 0; lane < 8; lane++) sum += lanes[lane];
    return sum;
}

AVX512 static uint64_t scan(Span *span) {
    if (!span->copy)
        return span->base        ? scan_as(span, true, true, false)
               : span->exponents ? scan_as(span, true, false, false)
                                 : scan_as(span, false, false, false);
    if (!span->stream || (uintptr_t)span->copy % LINE) return avx2_loops.scan(span);
    return span->base ? scan_as(span, true, true, true) : scan_as(span, true, false, true);
}

AVX512 static void list(const Span *span, uint8_t *snapshot, Chunk *chunk) {
    if (chunk->unit != 2) return avx2_loops.list(span, snapshot, chunk);
    const __m512i first =
        _mm512_set_epi16(31, 30, 29, 28, 27, 26, 25, 24, 23, 22, 21, 20, 19, 18, 17, 16, 15, 14, 13,
                         12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
    const Span own = *span;
    uint16_t *positions = chunk->positions;
    uint8_t *values = chunk->values;
    size_t count = chunk->count;
    for (uint64_t lines = own.changed; lines; lines &= lines - 1) {
        size_t at = __builtin_ctzll(lines) * LINE;
        __m512i data = get(own.data + at);
        __mmask32 differing = _mm512_cmpneq_epi16_mask(data, get(own.base + at));
        __m512i all = _mm512_add_epi16(first, _mm512_set1_epi16((own.offset + at) / 2));
        _mm512_storeu_si512(positions + count, _mm512_maskz_compress_epi16(differing, all));
        _mm512_storeu_si512(values + 2 * count, _mm512_maskz_compress_epi16(differing, data));
        count += __builtin_popcount(differing);
        if (snapshot) _mm512_storeu_si512(snapshot + at, data);
    }
    chunk->count = count;
}

static void narrow(uint8_t *to, const uint8_t *from, size_t size, const Ahead *ahead) {
    avx2_loops.narrow(to, from, size, ahead);
}

static void fence(void) { _mm_sfence(); }

const Loops avx512_loops = {"C with AVX-512", scan, list, narrow, fence};
#endif
