/* Products of a few rows and a matrix, at the speed of reading the matrix.
 *
 * A core reads memory fastest from several places at once. Each of these streams needs a register for each
 * row. */

#include "product.h"

enum {
    SUMS = REGISTERS / 2,
    ROWS_AT_ONCE = 4,
    AHEAD = 8192, /* the bytes that are asked for before their turn, in all streams together */
};

/* For `rows` rows from `first`, and the results j, j + gap, ..., where w is dense along i. */
INLINE void dots(const Product *p, int64_t dtype, int64_t first, int rows, int streams, int64_t j,
                 int64_t gap) {
    const int64_t k = p->k, apart = gap * p->w.stride;
    const char *w = p->w.data + j * p->w.stride * width(dtype);
    const float *x[ROWS_AT_ONCE];
    UNROLLED EACH(r, rows) x[r] = (const float *)p->x.data + least(first + r, p->rows - 1) * p->x.stride;
    Floats sums[SUMS];
    UNROLLED EACH(s, SUMS) sums[s] = (Floats){0};
    for (int64_t i = 0; i + LANES <= k; i += LANES) {
        if (streams > 1 && i * width(dtype) % LINE == 0)
            UNROLLED EACH(s, streams)
                __builtin_prefetch(w + (s * apart + i) * width(dtype) + AHEAD / streams);
        Floats given[ROWS_AT_ONCE];
        UNROLLED EACH(r, rows) {
            given[r] = load(x[r], FLOAT32, i);
            KEEP_IN_REGISTER(given[r]);
        }
        UNROLLED EACH(s, streams) {
            Floats lanes = load(w, dtype, s * apart + i);
            KEEP_IN_REGISTER(lanes);
            UNROLLED EACH(r, rows) sums[r * streams + s] =
                plus_product(sums[r * streams + s], lanes, given[r]);
        }
    }
    float results[SUMS];
    if (rows * streams < LANES / 2) UNROLLED EACH(s, rows * streams) results[s] = total(sums[s]);
    else UNROLLED EACH(part, SUMS / LANES) store(results, FLOAT32, part * LANES, totals(sums + part * LANES));
    float *y = (float *)p->y.data + first * p->y.stride + j;
    UNROLLED EACH(r, rows) if (first + r < p->rows) {
        UNROLLED EACH(s, streams) y[r * p->y.stride + s * gap] = results[r * streams + s];
    }
}

INLINE void all_dots(const Product *p, int64_t dtype, int rows, int64_t first, int64_t end) {
    const int streams = least(SUMS / rows, MOST_STREAMS);
    const int64_t gap = (end - first) / streams;
    EACH(j, gap) for (int64_t r = 0; r < p->rows; r += rows) dots(p, dtype, r, rows, streams, first + j, gap);
    for (int64_t j = first + gap * streams; j < end; j++) EACH(r, p->rows) dots(p, dtype, r, 1, 1, j, 0);
}

/* What `dots` leaves out, if the rows are no multiple of a vector. */
static void add_last_terms(const Product *p, int64_t first, int64_t end) {
    const int64_t i = p->k / LANES * LANES;
    Floats x[FEW_ROWS];
    EACH(r, p->rows) x[r] = gather(element(&p->x, r, i), FLOAT32, 0, 1, p->k - i);
    for (int64_t j = first; j < end; j++) {
        /* Reading on into the next row is quicker than stopping short. */
        const int64_t readable = p->w.stride == p->k ? (end - j) * p->k - i : p->k - i;
        const Floats lanes = load_some(element(&p->w, j, i), p->w.dtype, 0, 1, readable);
        const Floats w = where(first_lanes(p->k - i), lanes, splat(0));
        EACH(r, p->rows) *(float *)element(&p->y, r, j) += total(x[r] * w);
    }
}

/* Adds the terms i, i + gap, ... to the results from `first` to `end`, where w is dense along j. */
INLINE void terms(const Product *p, int64_t dtype, int streams, int64_t i, int64_t gap, int64_t first,
                  int64_t end) {
    const int64_t apart = gap * p->w.step;
    const char *w = p->w.data + i * p->w.step * width(dtype);
    EACH(r, p->rows) {
        const float *given = (const float *)p->x.data + r * p->x.stride + i;
        float *y = (float *)p->y.data + r * p->y.stride;
        Floats x[SUMS];
        UNROLLED EACH(s, streams) x[s] = splat(given[s * gap]);
        int64_t j = first;
        for (; j + LANES <= end; j += LANES) {
            Floats sum = {0};
            UNROLLED EACH(s, streams) sum = plus_product(sum, load(w, dtype, s * apart + j), x[s]);
            store(y, FLOAT32, j, load(y, FLOAT32, j) + sum);
        }
        if (j == end) continue;
        Floats sum = {0};
        EACH(s, streams)
            sum = plus_product(sum, gather(w, dtype, s * apart + j, 1, end - j), splat(given[s * gap]));
        scatter(y, FLOAT32, j, 1, end - j, gather(y, FLOAT32, j, 1, end - j) + sum);
    }
}

INLINE void multiply_as(const Product *p, int64_t dtype, int64_t first, int64_t end) {
    if (p->w.step == 1) {
        if (p->rows == 1) all_dots(p, dtype, 1, first, end);
        else if (p->rows == 2) all_dots(p, dtype, 2, first, end);
        else all_dots(p, dtype, ROWS_AT_ONCE, first, end);
        if (p->k % LANES) add_last_terms(p, first, end);
        return;
    }
    EACH(r, p->rows) memset(element(&p->y, r, first), 0, (end - first) * sizeof(float));
    const int64_t gap = p->k / SUMS;
    EACH(i, gap) terms(p, dtype, SUMS, i, gap, first, end);
    for (int64_t i = gap * SUMS; i < p->k; i++) terms(p, dtype, 1, i, 0, first, end);
}

void multiply_few_rows(const Product *given, int64_t first, int64_t end) {
    const Product p = *given; /* or every store would oblige the compiler to read it again */
    if (p.w.dtype == FLOAT32) multiply_as(&p, FLOAT32, first, end);
    else if (p.w.dtype == BFLOAT16) multiply_as(&p, BFLOAT16, first, end);
    else if (p.w.dtype == FLOAT16) multiply_as(&p, FLOAT16, first, end);
    else multiply_as(&p, INT8, first, end);
}
