/* Products of a few rows and a matrix, at the speed of reading the matrix. */

#include "interpreter.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

/* A core reads memory fastest from many places at once. Each of these streams needs a vector register. */
#if defined(__AVX512F__)
enum { LANES = 16, STREAMS = 16 };
#elif defined(__AVX2__)
enum { LANES = 8, STREAMS = 8 };
#else
enum { LANES = 4, STREAMS = 8 };
#endif

#define UNROLLED _Pragma("GCC unroll 16")

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Words __attribute__((vector_size(4 * LANES)));

/* GCC widens generic vectors piece by piece, at a fraction of the speed of memory. */
#if defined(__AVX512F__)
#define FROM_HALVES(at) _mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)(at))), 16)
#define FROM_BYTES(at) _mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)(at)))
#elif defined(__AVX2__)
#define FROM_HALVES(at) _mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)(at))), 16)
#define FROM_BYTES(at) _mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)(at)))
#else
typedef int16_t Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef int8_t Bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
#define FROM_HALVES(at) (__builtin_convertvector(*(const Halves *)(at), Words) * (1 << 16))
#define FROM_BYTES(at) __builtin_convertvector(__builtin_convertvector(*(const Bytes *)(at), Halves), Words)
#endif

INLINE Floats get_lanes(const char *data, int64_t dtype, int64_t i) {
    if (dtype == FLOAT32) return *(const Floats *)(data + 4 * i);
    if (dtype == BFLOAT16) return (Floats)FROM_HALVES(data + 2 * i);
    return __builtin_convertvector((Words)FROM_BYTES(data + i), Floats);
}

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

INLINE float total(Floats lanes) {
#if defined(__AVX512F__)
    return _mm512_reduce_add_ps(lanes);
#else
    for (int half = LANES / 2; half; half /= 2) EACH(i, half) lanes[i] += lanes[i + half];
    return lanes[0];
#endif
}

/* For the results j, j + gap, ..., where w is dense along i. */
INLINE void dots(const Product p, int64_t dtype, int streams, int64_t j, int64_t gap) {
    const int64_t whole = p.k / LANES * LANES, apart = gap * p.n_stride;
    const char *w = p.w + j * p.n_stride * width(dtype);
    EACH(r, p.rows) {
        const float *x = p.x + r * p.k;
        Floats sums[STREAMS];
        UNROLLED EACH(s, streams) sums[s] = (Floats){0};
        for (int64_t i = 0; i < whole; i += LANES) {
            const Floats lanes = *(const Floats *)(x + i);
            UNROLLED EACH(s, streams)
                sums[s] = plus_product(sums[s], get_lanes(w, dtype, s * apart + i), lanes);
        }
        float *y = p.y + r * p.n + j;
        UNROLLED EACH(s, streams) y[s * gap] = total(sums[s]);
        for (int64_t i = whole; i < p.k; i++)
            EACH(s, streams) y[s * gap] += get(w, dtype, s * apart + i) * x[i];
    }
}

/* Adds the terms i, i + gap, ... to the results from `first` to `end`, where w is dense along j. */
INLINE void terms(const Product p, int64_t dtype, int streams, int64_t i, int64_t gap, int64_t first,
                  int64_t end) {
    const int64_t apart = gap * p.k_stride;
    const char *w = p.w + i * p.k_stride * width(dtype);
    EACH(r, p.rows) {
        float *y = p.y + r * p.n;
        Floats x[STREAMS];
        UNROLLED EACH(s, streams) x[s] = p.x[r * p.k + i + s * gap] - (Floats){0}; /* in every lane */
        int64_t j = first;
        for (; j + LANES <= end; j += LANES) {
            Floats sum = {0};
            UNROLLED EACH(s, streams) sum = plus_product(sum, get_lanes(w, dtype, s * apart + j), x[s]);
            *(Floats *)(y + j) += sum;
        }
        for (; j < end; j++) EACH(s, streams) y[j] += get(w, dtype, s * apart + j) * x[s][0];
    }
}

INLINE void multiply_as(const Product p, int64_t dtype, int64_t first, int64_t end) {
    if (p.k_stride == 1) {
        const int64_t gap = (end - first) / STREAMS;
        EACH(j, gap) dots(p, dtype, STREAMS, first + j, gap);
        for (int64_t j = first + gap * STREAMS; j < end; j++) dots(p, dtype, 1, j, 0);
        return;
    }
    EACH(r, p.rows) memset(p.y + r * p.n + first, 0, (end - first) * sizeof(float));
    if (p.n_stride == 1) {
        const int64_t gap = p.k / STREAMS;
        EACH(i, gap) terms(p, dtype, STREAMS, i, gap, first, end);
        for (int64_t i = gap * STREAMS; i < p.k; i++) terms(p, dtype, 1, i, 0, first, end);
        return;
    }
    EACH(r, p.rows) for (int64_t j = first; j < end; j++) EACH(i, p.k)
        p.y[r * p.n + j] += get(p.w, dtype, j * p.n_stride + i * p.k_stride) * p.x[r * p.k + i];
}

void multiply(const Product *p, int64_t first, int64_t end) {
    if (p->dtype == FLOAT32) multiply_as(*p, FLOAT32, first, end);
    else if (p->dtype == BFLOAT16) multiply_as(*p, BFLOAT16, first, end);
    else multiply_as(*p, INT8, first, end);
}

void multiply_all(const Product *p, int threads) {
    if (threads == 1 || p->n * p->k < FEWEST_FOR_THREADS) {
        multiply(p, 0, p->n);
        return;
    }
    const int64_t share = ((p->n + LANES - 1) / LANES + threads - 1) / threads * LANES;
#pragma omp parallel for num_threads(threads)
    for (int64_t first = 0; first < p->n; first += share)
        multiply(p, first, first + share < p->n ? first + share : p->n);
}

/* The second input is any matrix. Its dim `number`, 2 or 3, is summed over. */
INSTRUCTION(product) {
    const Tensor *w = it->in[1];
    const int k = it->number, n = 5 - k;
    const Product p = {w->data, w->dtype, w->shape[n], w->shape[k], w->stride[n], w->stride[k],
                       count(it->out) / w->shape[n], floats(it->in[0]), floats(it->out)};
    multiply_all(&p, threads);
    return DONE;
}
