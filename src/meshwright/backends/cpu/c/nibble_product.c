/* Products of a few rows and a weight of 4 bits, where the processor multiplies bytes.
 *
 * An element of x becomes three bytes, which hold 24 bits of the largest of 32 elements. That is as precise
 * as a sum in float32, and takes half the instructions of turning each code into a float. */

#include "tile_streams.h"

#if MULTIPLIES_BYTES

enum {
    DIGITS = 3,
    RUN_WORDS = 4, /* `plus_bytes` can sum no more */
    TOGETHER = REGISTERS / 8,
};

/* Some words of a row of x, which are of one group. */
typedef struct {
    Eight digits[RUN_WORDS];
    float scale, sum, at_zero; /* the last is the sum over the levels where all codes are 0 */
    int32_t words, group;
} Run;

typedef struct {
    const Product *p;
    Run *runs; /* by row */
    int64_t count;
} Job;

static Run *make_runs(const Quantized *q, const float *x, Run *run) {
    for (int64_t word = 0; word < q->words; word += run->words, run++) {
        const Eight *own = (const Eight *)x + word;
        run->group = q->groups[word];
        run->words = 1;
        while (run->words < least(RUN_WORDS, q->words - word) && q->groups[word + run->words] == run->group)
            run->words++;
        const float top = extent_of(own, run->words, &run->sum) + 0x1p-100f, largest = 0x7F0000;
        run->scale = top / largest + run->sum * 0; /* NaN if an element is not finite */
        run->at_zero = -q->zero * run->sum;
        EACH(i, run->words) run->digits[i] = digits_of(own[i] * (largest / top));
    }
    return run;
}

/* Adds a run to the sums of TOGETHER vectors from `first` on. */
INLINE void add_run(const Quantized *q, int has_zeros, const Run *run, int64_t word, Streams at, int first,
                    Floats *sums) {
    Words terms[TOGETHER][DIGITS] = {0};
    int64_t i = 0;
    do {
        const int32_t *digits = (const int32_t *)&run->digits[i];
        Bits codes[TOGETHER];
        UNROLLED EACH(v, TOGETHER)
            codes[v] = fetched(FOUR_BITS, q, first_row(at.j, at.gap, first + v), word + i, first + v).low;
        UNROLLED EACH(odd, 2) UNROLLED EACH(v, TOGETHER) {
            const Bits bytes = codes[v] >> 4 * (int)odd & 0x0F0F0F0F;
            UNROLLED EACH(d, DIGITS)
                terms[v][d] = plus_bytes(terms[v][d], bytes, (Words){0} + digits[4 * odd + d]);
        }
    } while (++i < run->words);
    UNROLLED EACH(v, TOGETHER) {
        const int64_t j = first_row(at.j, at.gap, first + v);
        const int64_t of_group = tiled(j, q->group_count) + run->group * TILE;
        const Words low = (Words)((Bits)byte_sums(terms[v][1]) << 8) + byte_sums(terms[v][0]);
        const Floats high = __builtin_convertvector(byte_sums(terms[v][2]), Floats);
        Floats sum = plus_product(__builtin_convertvector(low, Floats), high, splat(0x1p16f));
        sum = plus_product(splat(run->at_zero), sum, splat(run->scale));
        Floats *total = sums + first + v;
        if (q->minima || q->subscales) {
            if (v % IN_TILE == 0) fetch_scaling(q, j, run->group);
            const Scaling scaling = scaling_of(CODEBOOK, q, j, run->group); /* without the zero */
            *total = plus_product(plus_product(*total, sum, scaling.step), -scaling.offset, splat(run->sum));
            continue;
        }
        if (v % IN_TILE == 0) {
            __builtin_prefetch(q->scales + of_group * width(q->scale_dtype) + SCALES_AHEAD);
            if (has_zeros) __builtin_prefetch(q->zeros + of_group + SCALES_AHEAD);
        }
        if (has_zeros) sum = plus_product(sum, -load(q->zeros, INT8, of_group), splat(run->sum));
        *total = plus_product(*total, sum, load(q->scales, q->scale_dtype, of_group));
    }
}

INLINE void multiply_as(const Job *job, const Quantized *q, int has_zeros, Streams at) {
    while (advance(&at)) EACH(r, job->p->rows) {
        const Run *run = job->runs + r * job->count;
        Floats sums[VECTORS] = {0};
        for (int64_t word = 0; word < q->words; word += run->words, run++)
            UNROLLED for (int v = 0; v < VECTORS; v += TOGETHER)
                add_run(q, has_zeros, run, word, at, v, sums);
        float results[VECTORS * LANES];
        UNROLLED EACH(v, VECTORS) store(results, FLOAT32, v * LANES, sums[v]);
        finish_vectors(job->p, results, LANES, r, 1, at.j, at.gap);
    }
}

/* Branches would take as long as the arithmetic, so each usual kind of scaling has code of its own. */
static int multiply_share(const void *given, int64_t index, int64_t count) {
    const Job *job = given;
    const Quantized q = *job->p->quantized;
    const Streams at = streams_of(&q, index, count);
    const int is_plain = !q.minima && !q.subscales;
    if (is_plain && q.scale_dtype == BFLOAT16 && q.zeros) multiply_as(job, &q, 1, at);
    else if (is_plain && q.scale_dtype == BFLOAT16) multiply_as(job, &q, 0, at);
    else if (is_plain && q.scale_dtype == FLOAT16 && q.zeros) multiply_as(job, &q, 1, at);
    else if (is_plain && q.scale_dtype == FLOAT16) multiply_as(job, &q, 0, at);
    else if (q.minima && q.subscales && q.zeros && q.scale_dtype == FLOAT16) multiply_as(job, &q, 1, at);
    else multiply_as(job, &q, q.zeros != NULL, at);
    return DONE;
}

int multiply_nibbles(const Product *p, int64_t threads) {
    const Quantized *q = p->quantized;
    const int64_t needed = p->rows * (q->words / RUN_WORDS + q->group_count);
    Run small[128];
    Job job = {p, needed > 128 ? malloc(needed * sizeof(Run)) : small};
    if (!job.runs) return NO_MEMORY;
    Run *end = job.runs;
    EACH(r, p->rows) end = make_runs(q, (const float *)element(&p->x, r, 0), end);
    job.count = (end - job.runs) / p->rows;
    in_parallel(threads, threads, multiply_share, &job);
    if (job.runs != small) free(job.runs);
    return DONE;
}

#endif
