/* Vectors of floats, as wide as the processor has them. Only this file knows an instruction set. */

#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define EACH(i, count) for (int64_t i = 0; i < (count); i++)
#define UNROLLED _Pragma("GCC unroll 16")

enum { FLOAT32, BFLOAT16, FLOAT16, BOOL, INT8, INT32, INT64 };

INLINE int64_t width(int64_t dtype) {
    static const int8_t bytes[] = {4, 2, 2, 1, 1, 4, 8};
    return bytes[dtype];
}
INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t parts(int64_t count, int64_t size) { return (count + size - 1) / size; }

#define FOUR(f, at, bit) f(at, bit), f((at + 1), bit), f((at + 2), bit), f((at + 3), bit)
#if defined(__AVX512F__)
#define LANES 16
#define EVERY_LANE(f, bit) FOUR(f, 0, bit), FOUR(f, 4, bit), FOUR(f, 8, bit), FOUR(f, 12, bit)
#elif defined(__AVX2__)
#define LANES 8
#define EVERY_LANE(f, bit) FOUR(f, 0, bit), FOUR(f, 4, bit)
#else
#define LANES 4
#define EVERY_LANE(f, bit) FOUR(f, 0, bit)
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

/* The places that a core best reads from at once. Only AMD's processors have SSE4a. */
#if defined(__AVX512F__) && defined(__SSE4A__)
#define MOST_STREAMS 4
#else
#define MOST_STREAMS 8
#endif

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef int8_t Bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Floats where(Words is_true, Floats a, Floats b) {
    return (Floats)((is_true & (Words)a) | (~is_true & (Words)b));
}

#define LANE(i, bit) i
INLINE Words first_lanes(int64_t n) { return (Words){EVERY_LANE(LANE, 0)} < (int32_t)least(n, LANES); }

/* Left to itself, GCC reads a vector from memory again for each use, or reorders the uses until it spills. */
#if defined(__x86_64__) && !defined(__clang__)
#define KEEP_IN_REGISTER(vector) __asm__ volatile("" : "+v"(vector))
#else
#define KEEP_IN_REGISTER(vector) (void)0
#endif

/* sum + a * b. Left to itself, a compiler fuses the two in some loops and not in others. */
INLINE Floats plus_product(Floats sum, Floats a, Floats b) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, sum);
#elif defined(__AVX2__) && defined(__FMA__)
    return _mm256_fmadd_ps(a, b, sum);
#elif defined(__aarch64__)
    return vfmaq_f32(sum, a, b);
#else
    return sum + a * b;
#endif
}

/* The same for lanes that each hold two bfloat16. Processors with AMX do it more slowly than the above. */
#if defined(__AVX512BF16__) && !defined(__AMX_BF16__)
#define MULTIPLIES_PAIRS 1
#define PLUS_PAIRS(sum, a, b) _mm512_dpbf16_ps(sum, (__m512bh)(a), (__m512bh)(b))
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define MULTIPLIES_PAIRS 1
#define PLUS_PAIRS(sum, a, b) vbfdotq_f32(sum, vreinterpretq_bf16_f32(a), vreinterpretq_bf16_f32(b))
#else
#define MULTIPLIES_PAIRS 0
#define PLUS_PAIRS(sum, a, b) (sum)
#endif

/* The same for pairs of int16 and sums of int32, where pairs of bfloat16 are not as fast. */
#if defined(__AVX512VNNI__) && !MULTIPLIES_PAIRS
#define MULTIPLIES_SHORTS 1
INLINE Words plus_shorts(Words sum, Words a, Words b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); /* GCC copies the sum around its intrinsic */
    return sum;
}
INLINE Bits nearest(Floats x) { return (Bits)_mm512_cvtps_epi32(x); }
#else
#define MULTIPLIES_SHORTS 0
#endif

/* The same for four bytes from 0 to 15 and four signed ones, up to eight times. `byte_sums` ends the sum. */
#if defined(__AVX2__) && (LANES == 8 || defined(__AVX512BW__))
#define MULTIPLIES_BYTES 1
#if defined(__AVX512VNNI__)
INLINE Words plus_bytes(Words sum, Bits a, Words b) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
INLINE Words byte_sums(Words sum) { return sum; }
#elif LANES == 16
INLINE Words plus_bytes(Words sum, Bits a, Words b) {
    return (Words)_mm512_add_epi16((__m512i)sum, _mm512_maddubs_epi16((__m512i)a, (__m512i)b));
}
INLINE Words byte_sums(Words sum) { return (Words)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi16(1)); }
#else
INLINE Words plus_bytes(Words sum, Bits a, Words b) {
    return (Words)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)a, (__m256i)b));
}
INLINE Words byte_sums(Words sum) { return (Words)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)); }
#endif

typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));

/* The largest magnitude among these, and their sum. */
INLINE float extent_of(const Eight *x, int64_t count, float *sum) {
    __m256 tops = {0}, sums = {0};
    EACH(i, count) {
        tops = _mm256_max_ps(tops, _mm256_andnot_ps(_mm256_set1_ps(-0.0f), x[i]));
        sums += x[i];
    }
    __m128 top = _mm_max_ps(_mm256_castps256_ps128(tops), _mm256_extractf128_ps(tops, 1));
    top = _mm_max_ps(top, _mm_movehl_ps(top, top));
    const __m128 four = _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1);
    *sum = (four[0] + four[2]) + (four[1] + four[3]);
    return top[0] > top[1] ? top[0] : top[1];
}

/* The nearest whole numbers in base 256, with digits from -128 on. Word d has digit d of the even elements,
 * and word 4 + d that of the odd ones. */
INLINE Eight digits_of(Eight x) {
    const __m256i half = _mm256_set1_epi32(0x808080), evens_first = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
    const __m256i whole = _mm256_permutevar8x32_epi32(_mm256_cvtps_epi32(x), evens_first);
    const __m256i by_digit = _mm256_broadcastsi128_si256(_mm_setr_epi32(0xC080400, 0xD090501, 0xE0A0602, 0));
    return (Eight)_mm256_shuffle_epi8(_mm256_add_epi32(whole, half) ^ half, by_digit);
}
#else
#define MULTIPLIES_BYTES 0
#endif

/* Conversions. GCC widens generic vectors piece by piece, at a fraction of the speed of memory. */

#if defined(__AVX512F__)
#define WIDEN_HALVES(at) _mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)(at)))
#define WIDEN_BYTES(at) _mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)(at)))
#elif defined(__AVX2__)
#define WIDEN_HALVES(at) _mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)(at)))
#define WIDEN_BYTES(at) _mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)(at)))
#elif defined(__aarch64__)
typedef int32_t FourBytes __attribute__((aligned(1), may_alias));
#define WIDEN_HALVES(at) vmovl_u16(vld1_u16((const void *)(at)))
#define WIDEN_BYTES(at) vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(*(const FourBytes *)(at)))))
#else
typedef int16_t Shorts __attribute__((vector_size(2 * LANES)));
#define WIDEN_HALVES(at) __builtin_convertvector(*(const Halves *)(at), Words)
#define WIDEN_BYTES(at) __builtin_convertvector(__builtin_convertvector(*(const Bytes *)(at), Shorts), Words)
#endif

#define HAS_FLOAT16 1
#if defined(__AVX512F__)
#define FROM_FLOAT16(halves) _mm512_cvtph_ps((__m256i)(halves))
#define TO_FLOAT16(lanes) _mm512_cvtps_ph(lanes, _MM_FROUND_TO_NEAREST_INT)
#elif defined(__AVX2__) && defined(__F16C__)
#define FROM_FLOAT16(halves) _mm256_cvtph_ps((__m128i)(halves))
#define TO_FLOAT16(lanes) _mm256_cvtps_ph(lanes, _MM_FROUND_TO_NEAREST_INT)
#elif defined(__aarch64__)
#define FROM_FLOAT16(halves) vcvt_f32_f16((float16x4_t)(halves))
#define TO_FLOAT16(lanes) vcvt_f16_f32(lanes)
#else /* library.py then keeps float16 away from this code */
#undef HAS_FLOAT16
#define HAS_FLOAT16 0
#define FROM_FLOAT16(halves) splat(NAN)
#define TO_FLOAT16(lanes) ((Halves){0} + 0x7E00)
#endif

/* Of lanes that are below 2 to the 16th. */
INLINE Halves low_halves(Bits x) {
#if defined(__AVX512F__)
    return (Halves)_mm512_cvtepi32_epi16((__m512i)x);
#elif defined(__AVX2__)
    return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                                    _mm256_extracti128_si256((__m256i)x, 1));
#else
    return __builtin_convertvector(x, Halves);
#endif
}

INLINE Bytes low_bytes(Words x) {
#if defined(__AVX512F__)
    return (Bytes)_mm512_cvtepi32_epi8((__m512i)x);
#elif defined(__AVX2__)
    const __m128i halves = (__m128i)low_halves((Bits)x & 0xFF);
    return (Bytes)_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves));
#else
    return __builtin_convertvector(x, Bytes);
#endif
}

INLINE Bits bfloat16_bits(Floats x) { /* of the nearest, and in a tie of the even one */
    const Bits bits = (Bits)x, rounded = bits + 0x7FFF + (bits >> 16 & 1);
    return (Bits)where(x == x, (Floats)rounded, splat(NAN)) >> 16;
}

/* The elements from i on. */
INLINE Floats load(const void *data, int64_t dtype, int64_t i) {
    if (dtype == FLOAT32) return *(const Floats *)((const float *)data + i);
    if (dtype == BFLOAT16) return (Floats)((Bits)WIDEN_HALVES((const uint16_t *)data + i) << 16);
    if (dtype == FLOAT16) return FROM_FLOAT16(*(const Halves *)((const uint16_t *)data + i));
    return __builtin_convertvector((Words)WIDEN_BYTES((const int8_t *)data + i), Floats);
}

INLINE void store(void *data, int64_t dtype, int64_t i, Floats x) {
    if (dtype == FLOAT32) *(Floats *)((float *)data + i) = x;
    else if (dtype == FLOAT16) *(Halves *)((uint16_t *)data + i) = (Halves)TO_FLOAT16(x);
    else *(Halves *)((uint16_t *)data + i) = low_halves(bfloat16_bits(x));
}

/* The same for up to `n` elements that lie `step` apart. Lanes beyond them are zeros.
 * As INT8, `scatter` writes the lowest byte of each lane. */
Floats gather(const void *data, int64_t dtype, int64_t i, int64_t step, int64_t n);
void scatter(void *data, int64_t dtype, int64_t i, int64_t step, int64_t n, Floats x);

INLINE Floats load_some(const void *data, int64_t dtype, int64_t i, int64_t step, int64_t n) {
    if (__builtin_expect(step == 1 && n >= LANES, 1)) return load(data, dtype, i);
    return gather(data, dtype, i, step, n);
}

INLINE void store_some(void *data, int64_t dtype, int64_t i, int64_t step, int64_t n, Floats x) {
    if (__builtin_expect(step == 1 && n >= LANES, 1)) store(data, dtype, i, x);
    else scatter(data, dtype, i, step, n, x);
}

/* Moves between lanes */

#if defined(__clang__)
#define SHUFFLE(a, b, f, bit) __builtin_shufflevector(a, b, EVERY_LANE(f, bit))
#else
#define SHUFFLE(a, b, f, bit) __builtin_shuffle(a, b, (Words){EVERY_LANE(f, bit)})
#endif
#define PARTNER(i, bit) (i ^ bit)
#define LOWER(i, bit) (i & bit ? LANES + i - bit : i)
#define UPPER(i, bit) (i & bit ? LANES + i : i + bit)
#define ZIPPED(i, from) ((i & 1) * LANES + (i & ~3) + (i >> 1 & 1) + from)

#if LANES == 16
#define WIDE_BITS(f) f(8) f(4)
#elif LANES == 8
#define WIDE_BITS(f) f(4)
#else
#define WIDE_BITS(f)
#endif

INLINE float total(Floats x) {
#define FOLD(bit) x += SHUFFLE(x, x, PARTNER, bit);
    WIDE_BITS(FOLD) FOLD(2) FOLD(1)
    return x[0];
}

/* Lane i is total(v[i]), to the same bits. It spoils v. */
INLINE Floats totals(Floats v[LANES]) {
#define FOLD_ALL(bit)                                                                                        \
    UNROLLED EACH(i, bit) v[i] =                                                                             \
        SHUFFLE(v[i], v[i + bit], LOWER, bit) + SHUFFLE(v[i], v[i + bit], UPPER, bit);
    WIDE_BITS(FOLD_ALL) FOLD_ALL(2) FOLD_ALL(1)
    return v[0];
}

INLINE void transpose(Floats v[LANES]) {
#define EXCHANGE(bit, lower, low, upper, high)                 \
    UNROLLED EACH(i, LANES) if (!(i & bit)) {                  \
        const Floats a = v[i], b = v[i | bit];                 \
        v[i] = SHUFFLE(a, b, lower, low);                      \
        v[i | bit] = SHUFFLE(a, b, upper, high);               \
    }
#define EXCHANGE_FOURS(bit) EXCHANGE(bit, LOWER, bit, UPPER, bit)
    EXCHANGE(2, ZIPPED, 0, ZIPPED, 2) EXCHANGE(1, ZIPPED, 0, ZIPPED, 2) WIDE_BITS(EXCHANGE_FOURS)
}

/* The lanes of a and then of b, as bfloat16. */
INLINE Floats as_pairs(Floats a, Floats b) {
#if defined(__AVX512BF16__)
    return (Floats)_mm512_cvtne2ps_pbh(b, a);
#else
#define ALTERNATE(i, odd) (2 * i + odd)
    const Floats even = SHUFFLE(a, b, ALTERNATE, 0), odd = SHUFFLE(a, b, ALTERNATE, 1);
    return (Floats)(bfloat16_bits(even) | bfloat16_bits(odd) << 16);
#endif
}

typedef union {
    float entries[16];
    Floats vectors[16 / LANES];
} Table;

/* The entry at the lowest four bits of each lane. */
INLINE Floats look_up(const Table *table, Bits at) {
#if defined(__AVX512F__)
    return _mm512_permutexvar_ps((__m512i)at, table->vectors[0]);
#elif defined(__AVX2__)
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(table->vectors[0], (__m256i)at),
                            _mm256_permutevar8x32_ps(table->vectors[1], (__m256i)at), (__m256)(at << 28));
#elif defined(__aarch64__)
    const Bits bytes = (at & 15) * 0x04040404 + 0x03020100;
    return (Floats)vqtbl4q_u8(vld1q_u8_x4((const uint8_t *)table), (uint8x16_t)bytes);
#else
#define ENTRY(i, bit) table->entries[at[i] & 15]
    return (Floats){EVERY_LANE(ENTRY, 0)};
#endif
}

INLINE void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}
