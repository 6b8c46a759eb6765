/* Matrix products. No weight is ever converted or rearranged as a whole. */

#pragma once

#include "interpreter.h"

enum { FEW_ROWS = 8 };

typedef struct {
    char *data;
    int64_t dtype, stride, step; /* from row to row, and along a row */
} Matrix;

/* y[r, j] is the sum over i < k of x[r, i] * w[j, i], plus start[r, j] if there is one. The rows of y are
 * dense. */
typedef struct {
    Matrix x, w, start, y;
    int64_t rows, n, k;
    int64_t keeps_x; /* otherwise x may be rounded to the dtype of w */
    const struct Quantized *quantized; /* if so, it stands for w, and i counts its places */
} Product;

INLINE int is_in_pairs(const Product *p) { return MULTIPLIES_PAIRS && p->w.dtype == BFLOAT16 && !p->keeps_x; }

INLINE char *element(const Matrix *m, int64_t row, int64_t i) {
    return m->data + (row * m->stride + i * m->step) * width(m->dtype);
}

INLINE Matrix dense(const float *data, int64_t stride) { return (Matrix){(char *)data, FLOAT32, stride, 1}; }

/* The lines that a tile will write to arrive while it is multiplied. */
INLINE void fetch_results(const Product *p, int64_t first, int64_t rows, int64_t j, int64_t n) {
    const int64_t bytes = n * width(p->y.dtype);
    EACH(r, rows) {
        const char *at = element(&p->y, first + r, j);
        for (int64_t i = 0; i < bytes; i += LINE) __builtin_prefetch(at + i, 1);
    }
}

int mw_multiply(const Product *p, int64_t threads);
int multiply_many_rows(const Product *p, int64_t threads);
int multiply_integers(const Product *p, int64_t threads);
int multiply_nibbles(const Product *p, int64_t threads);

/* The results j from `first` to `end`. x and y are dense, and `start` is left out. */
void multiply_few_rows(const Product *p, int64_t first, int64_t end);

/* Gives y the finished sums of `rows` rows from r, and of `n` results from j. */
void finish(const Product *p, const float *sums, int64_t stride, int64_t r, int64_t rows, int64_t j,
            int64_t n);
