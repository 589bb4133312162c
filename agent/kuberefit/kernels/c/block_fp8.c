/* A walk finds the scales of a band of 128 rows when it reaches the band, and meanwhile fetches the
   next band, so the source comes from memory once. Threads whose tiles share a block may both find
   its scale, and then store the same number. */
#include "block_fp8.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

/* As in block_fp8.py. */
enum { SIDE = 128, NAN_SCALE = 0x7FC00000, NAN_CODE = 0x7F, MIN_EXPONENT = 105, CARRY = 0x17 };
enum { LEAST_NORMAL_CODE = 0x08, MAX_CODE = 0x7E };

/* The cast is in 16-bit integers. Subtracting `bias_of(scale)` from a number's magnitude divides it
   by the scale, and leaves an exponent field of 1 for 2^-10, which is half the least code. In that
   binade the bits are the code in 256ths. Each of the next four doubles the code's slope against
   the bits. From there on the codes are normal, and the slope stays. */
enum { FIRST_BEND = 256, LAST_BEND = 2048, LARGEST = 0x9E0 /* 448 */ };

INLINE uint16_t bias_of(uint32_t scale) { return ((scale >> 23) - 11) << 7; }

INLINE uint16_t saturating_sub(uint16_t a, uint16_t b) { return a > b ? a - b : 0; }

INLINE uint8_t code_of(uint16_t number, uint16_t bias) {
    uint16_t code = saturating_sub(number & 0x7FFF, bias);
    code -= saturating_sub(code, LARGEST);
    for (int bend = FIRST_BEND; bend <= LAST_BEND; bend *= 2) code += saturating_sub(code, bend);
    return (uint16_t)(code + 127 + (code >> 8 & 1)) >> 8 | (number >> 8 & 0x80);
}

/* Returns the bits of the largest magnitude in a block, as a bfloat16. */
INLINE uint16_t largest_in(const uint8_t *from, size_t rows, size_t columns, int64_t pitch,
                           bool narrow) {
    int32_t wide = 0;
    int16_t half = 0;
    for (; rows--; from += pitch) {
        if (narrow) {
            for (size_t at = 0; at < columns; at++) {
                int32_t magnitude = load(from + 4 * at, 4) & 0x7FFFFFFF;
                wide = magnitude > wide ? magnitude : wide;
            }
        } else {
            for (size_t at = 0; at < columns; at++) {
                int16_t magnitude = load(from + 2 * at, 2) & 0x7FFF;
                half = magnitude > half ? magnitude : half;
            }
        }
    }
    return narrow ? to_bfloat16(wide) : half;
}

INLINE void cast(uint8_t *to, const uint8_t *from, size_t count, uint16_t bias) {
    for (size_t at = 0; at < count; at++) to[at] = code_of(load(from + 2 * at, 2), bias);
}

typedef uint16_t Largest(const uint8_t *from, size_t rows, size_t columns, int64_t pitch,
                         bool narrow);
typedef void Cast(uint8_t *to, const uint8_t *from, size_t count, uint16_t bias);

INLINE int64_t clamp(int64_t number, int64_t low, int64_t high) {
    return number < low ? low : number > high ? high : number;
}

/* Returns the scale of the shard's part of the block with this corner. */
INLINE uint32_t find_scale(const Publication *job, int64_t row, int64_t column, Largest largest) {
    const Blocks *blocks = &job->blocks;
    int64_t top = clamp(blocks->top, row, row + SIDE);
    int64_t left = clamp(blocks->left, column, column + SIDE);
    int64_t rows = clamp(blocks->bottom, row, row + SIDE) - top;
    int64_t columns = clamp(blocks->right, column, column + SIDE) - left;
    const uint8_t *from = job->source.address + (top - blocks->row) * job->source.pitch +
                          (left - blocks->column) * (job->narrow ? 4 : 2);
    int32_t bits = largest(from, rows, columns, job->source.pitch, job->narrow);
    return bits >= 0x7F80 ? NAN_SCALE : clamp(((bits + CARRY) >> 7) - 8, MIN_EXPONENT, 255) << 23;
}

INLINE void quantize_by(const Loops *loops, const Publication *to_read, uint32_t offset,
                        uint32_t size, uint8_t *to, Largest largest, Cast cast) {
    _Alignas(LINE) uint8_t rounded[2 * SIDE];
    const Publication job = *to_read;
    const Blocks blocks = job.blocks;
    const uint64_t held = job.narrow ? 4 : 2, width = job.source.run_size;
    const uint64_t in_a_band = (blocks.right + SIDE - 1) / SIDE;
    uint64_t row = blocks.row + offset / width, across = offset % width;
    for (uint64_t count; size; size -= count, to += count, across += count) {
        if (across == width) across = 0, row++;
        const uint64_t column = blocks.column + across;
        count = SIDE - column % SIDE;
        if (count > width - across) count = width - across;
        if (count > size) count = size;

        uint32_t *entry = blocks.scales + row / SIDE * in_a_band + column / SIDE;
        uint32_t scale = __atomic_load_n(entry, __ATOMIC_RELAXED);
        if (!scale) {
            scale = find_scale(to_read, row - row % SIDE, column - column % SIDE, largest);
            __atomic_store_n(entry, scale, __ATOMIC_RELAXED);
        }

        const uint8_t *from =
            job.source.address + (int64_t)(row - blocks.row) * job.source.pitch + across * held;
        const uintptr_t next_band = (uintptr_t)from + SIDE * job.source.pitch;
        for (size_t at = 0; at < count * held; at += LINE) prefetch(next_band + at);
        if (job.narrow) {
            const Ahead nothing = nothing_ahead(rounded);
            loops->narrow(rounded, from, 2 * count, &nothing);
            from = rounded;
        }
        if (scale >> 23 == 0xFF) memset(to, NAN_CODE, count);
        else cast(to, from, count, bias_of(scale));
    }
}

#ifdef __x86_64__
#define AVX2 __attribute__((target("avx2")))

AVX2 INLINE __m256i get(const void *from) { return _mm256_loadu_si256(from); }

AVX2 INLINE __m256i all(int16_t number) { return _mm256_set1_epi16(number); }

AVX2 static uint16_t largest_avx2(const uint8_t *from, size_t rows, size_t columns, int64_t pitch,
                                  bool narrow) {
    if (columns != SIDE) return largest_in(from, rows, columns, pitch, narrow);
    const size_t size = narrow ? 4 * SIDE : 2 * SIDE;
    const __m256i magnitude = narrow ? _mm256_set1_epi32(0x7FFFFFFF) : all(0x7FFF);
    __m256i lanes = all(0);
    for (; rows--; from += pitch)
        for (size_t at = 0; at < size; at += LINE) {
            prefetch((uintptr_t)from + size + at);
            __m256i left = get(from + at) & magnitude, right = get(from + at + 32) & magnitude;
            lanes = narrow ? _mm256_max_epi32(lanes, _mm256_max_epi32(left, right))
                           : _mm256_max_epi16(lanes, _mm256_max_epi16(left, right));
        }
    return largest_in((const uint8_t *)&lanes, 1, narrow ? 8 : 16, 0, narrow);
}

/* `code_of` for 16 numbers, without their signs. */
AVX2 INLINE __m256i magnitudes(__m256i numbers, uint16_t bias) {
    __m256i codes = _mm256_subs_epu16(numbers & all(0x7FFF), all(bias));
    codes = _mm256_min_epu16(codes, all(LARGEST));
    for (int bend = FIRST_BEND; bend <= LAST_BEND; bend *= 2)
        codes = _mm256_add_epi16(codes, _mm256_subs_epu16(codes, all(bend)));
    __m256i odd = _mm256_srli_epi16(codes, 8) & all(1);
    return _mm256_srli_epi16(_mm256_add_epi16(_mm256_add_epi16(codes, all(127)), odd), 8);
}

/* The same in fewer steps, but right only for normal codes, and not yet clamped to 448. */
AVX2 INLINE __m256i normal_magnitudes(__m256i numbers, uint16_t bias) {
    __m256i codes = _mm256_add_epi16(numbers & all(0x7FFF), all(7 - bias - 2 * FIRST_BEND));
    return _mm256_srai_epi16(_mm256_add_epi16(codes, _mm256_srli_epi16(numbers, 4) & all(1)), 4);
}

AVX2 INLINE void cast_avx2(uint8_t *to, const uint8_t *from, size_t count, uint16_t bias) {
    size_t at = 0;
    for (; at + 32 <= count; at += 32) {
        __m256i left = get(from + 2 * at), right = get(from + 2 * at + 32);
        __m256i codes =
            _mm256_packus_epi16(normal_magnitudes(left, bias), normal_magnitudes(right, bias));
        codes = _mm256_min_epu8(codes, _mm256_set1_epi8(MAX_CODE));
        /* Only a number under 1/14,000 of its block's maximum can have a subnormal code. */
        __m256i subnormal = _mm256_cmpgt_epi8(_mm256_set1_epi8(LEAST_NORMAL_CODE), codes);
        if (__builtin_expect(_mm256_movemask_epi8(subnormal), 0))
            codes = _mm256_packus_epi16(magnitudes(left, bias), magnitudes(right, bias));
        codes |= _mm256_packs_epi16(left, right) & _mm256_set1_epi8(-128);
        _mm256_storeu_si256((__m256i *)(to + at), _mm256_permute4x64_epi64(codes, 0xD8));
    }
    if (at < count) cast(to + at, from + 2 * at, count - at, bias);
}

AVX2 static void quantize_avx2(const Loops *loops, const Publication *job, uint32_t offset,
                               uint32_t size, uint8_t *to) {
    quantize_by(loops, job, offset, size, to, largest_avx2, cast_avx2);
}
#endif

void quantize_span(const Loops *loops, const Publication *job, uint32_t offset, uint32_t size,
                   uint8_t *to) {
#ifdef __x86_64__
    if (loops != &portable_loops) return quantize_avx2(loops, job, offset, size, to);
#endif
    quantize_by(loops, job, offset, size, to, largest_in, cast);
}
