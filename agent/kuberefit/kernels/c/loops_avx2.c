/* The inner loops for x86-64 with AVX2. Only these functions may use it. */
#include "loops.h"

#ifdef __x86_64__
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,bmi,popcnt")))

AVX2 INLINE __m256i get(const void *from) { return _mm256_loadu_si256(from); }

/* AVX2 has no 64-bit product, but word * key = word * low + (word * high mod 2^32) * 2^32. */
AVX2 INLINE void add_terms(__m256i words, size_t column, __m256i *low, __m256i *high) {
    __m256i even = _mm256_mul_epu32(words, get(keys.low + column));
    __m256i odd = _mm256_mul_epu32(_mm256_srli_epi64(words, 32), get(keys.low_next + column));
    *low = _mm256_add_epi64(*low, _mm256_add_epi64(even, odd));
    *high = _mm256_add_epi32(*high, _mm256_mullo_epi32(words, get(keys.high + column)));
}

AVX2 INLINE uint64_t equal_bytes(const uint8_t *data, const uint8_t *base) {
    return (uint32_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(get(data), get(base)));
}

AVX2 static inline uint64_t differing(const uint8_t *line, const uint8_t *base) {
    return ~(equal_bytes(line, base) | equal_bytes(line + 32, base + 32) << 32);
}

AVX2 static void list(const Span *span, uint8_t *snapshot, Chunk *chunk) {
    list_by(span, snapshot, chunk, differing);
}

/* Stores 32 bytes past the cache, in halves because malloc aligns only to 16 bytes. */
AVX2 INLINE void stream(uint8_t *to, __m256i data) {
    _mm_stream_si128((__m128i *)to, _mm256_castsi256_si128(data));
    _mm_stream_si128((__m128i *)to + 1, _mm256_extracti128_si256(data, 1));
}

AVX2 INLINE uint64_t scan_as(Span *to_update, bool check, bool compare, bool copy) {
    const Span span = *to_update;
    uint64_t changed = 0;
    const __m256i exponents = _mm256_set1_epi64x(span.exponents);
    const __m256i ones = _mm256_set1_epi64x(lowest_bits(span.exponents));
    __m256i low = _mm256_setzero_si256(), high = low, carries = low;
    size_t column = span.offset % ROW / 4;
    for (size_t at = 0; at < span.size; at += LINE, column += LINE / 4) {
        fetch_ahead(&span.ahead, at);
        if (compare) fetch_ahead(&span.base_ahead, at);
        __m256i left = get(span.data + at), right = get(span.data + at + 32);
        add_terms(left, column, &low, &high);
        add_terms(right, column + 8, &low, &high);
        if (check) {
            carries |= _mm256_add_epi64(left & exponents, ones);
            carries |= _mm256_add_epi64(right & exponents, ones);
        }
        if (compare) {
            __m256i bits = (left ^ get(span.base + at)) | (right ^ get(span.base + at + 32));
            changed = push_line(changed, !_mm256_testz_si256(bits, bits));
        }
        if (copy) {
            stream(span.copy + at, left);
            stream(span.copy + at + 32, right);
        }
    }
    to_update->changed = changed >> (ROW - span.size) / LINE;
    if (check) to_update->carries |= carries[0] | carries[1] | carries[2] | carries[3];
    high = _mm256_slli_epi64(_mm256_add_epi32(high, _mm256_srli_epi64(high, 32)), 32);
    low = _mm256_add_epi64(low, high);
    return (uint64_t)low[0] + (uint64_t)low[1] + (uint64_t)low[2] + (uint64_t)low[3];
}

AVX2 static uint64_t scan(Span *span) {
    if (span->copy && span->stream && (uintptr_t)span->copy % 16 == 0)
        return span->base ? scan_as(span, true, true, true) : scan_as(span, true, false, true);
    uint64_t sum = span->base        ? scan_as(span, true, true, false)
                   : span->exponents ? scan_as(span, true, false, false)
                                     : scan_as(span, false, false, false);
    if (span->copy) memcpy(span->copy, span->data, span->size);
    return sum;
}

/* `to_bfloat16` for 8 numbers, each left in 32 bits. */
AVX2 INLINE __m256i round_eight(__m256i bits) {
    __m256i odd = _mm256_srli_epi32(bits, 16) & _mm256_set1_epi32(1);
    __m256i sum = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7FFF)), odd);
    __m256i magnitude = bits & _mm256_set1_epi32(0x7FFFFFFF);
    __m256i nan = _mm256_cmpgt_epi32(magnitude, _mm256_set1_epi32(0x7F800000));
    return _mm256_blendv_epi8(_mm256_srli_epi32(sum, 16), _mm256_set1_epi32(0x7FC0), nan);
}

AVX2 static void narrow(uint8_t *to, const uint8_t *from, size_t size, const Ahead *ahead) {
    size_t at = 0;
    for (; at + 32 <= size; at += 32) {
        fetch_ahead(ahead, 2 * at);
        __m256i left = round_eight(get(from + 2 * at));
        __m256i right = round_eight(get(from + 2 * at + 32));
        __m256i packed = _mm256_permute4x64_epi64(_mm256_packus_epi32(left, right), 0xD8);
        _mm256_storeu_si256((__m256i *)(to + at), packed);
    }
    for (; at < size; at += 2) store(to + at, to_bfloat16(load(from + 2 * at, 4)), 2);
}

static void fence(void) { _mm_sfence(); }

const Loops avx2_loops = {"C with AVX2", scan, list, narrow, fence};
#endif
