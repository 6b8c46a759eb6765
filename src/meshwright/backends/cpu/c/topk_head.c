/* The largest results of a product, from a quarter of the bytes. See topk_head.py. */

#include "functions.h"
#include "product.h"

typedef struct {
    const char *w;
    int64_t dtype, n, k, stride;
    const float *bias;
    int8_t *codes;  /* a row of w is its step times its codes, but for an error */
    float *steps;
    float *errors;  /* the length of that error, in steps */
} Coarse;

INLINE void encode(const Coarse *c, int64_t dtype, int64_t j) {
    const char *w = c->w + j * c->stride * width(dtype);
    const int64_t k = c->k;
    int8_t *codes = c->codes + j * k;
    Floats tops = {0}, squares = {0};
    for (int64_t i = 0; i < k; i += 2 * LANES) {
        const Floats a = load_some(w, dtype, i, 1, k - i),
                     b = load_some(w, dtype, i + LANES, 1, k - i - LANES);
        tops = larger(tops, larger(magnitude(a), magnitude(b)));
    }
    const float top = largest(tops), per_step = top ? 127 / top : 0;
    for (int64_t i = 0; i < k; i += LANES) {
        __builtin_prefetch(w + (4 * c->stride + i) * width(dtype));
        /* Adding this constant leaves the nearest whole number in the low bits. */
        const Floats exact = load_some(w, dtype, i, 1, k - i) * per_step, shifted = exact + 0x1.8p23f;
        const Floats error = exact - (shifted - 0x1.8p23f);
        if (k - i >= LANES) *(Bytes *)(codes + i) = low_bytes((Words)shifted);
        else scatter(codes, INT8, i, 1, k - i, shifted);
        squares += error * error;
    }
    c->steps[j] = top / 127;
    c->errors[j] =
        sqrtf(total(squares)); /* NaN for a row that is not finite, which is then never ruled out */
}

void mw_coarsen(const Coarse *c, int threads) {
#pragma omp parallel for num_threads(threads)
    EACH(j, c->n) {
        if (c->dtype == BFLOAT16) encode(c, BFLOAT16, j);
        else if (c->dtype == FLOAT32) encode(c, FLOAT32, j);
        else encode(c, FLOAT16, j);
    }
}

/* Turns the coarse sums in y into upper bounds. Returns a number that at least `wanted` results reach. */
static float bound(const Coarse *c, const float *x, float *y, int64_t wanted) {
    /* An error has no element above half a step, which bounds it better against the few large elements of x.
     */
    double squares = 0, peaks = 0, rest = 0;
    EACH(i, c->k) squares += (double)x[i] * x[i];
    if (!(squares < 1e60)) return -INFINITY;
    EACH(i, c->k) {
        const double square = (double)x[i] * x[i];
        if (square * 64 > squares) peaks += fabsf(x[i]);
        else rest += square;
    }
    /* Each of the two sums rounds at most k / 4 + 32 times on any path, and so does the error's length. */
    const double rounding = (c->k / 4 + 32) * 0x1p-23;
    const float per_error = sqrt(rest) * (1 + rounding);
    const float fixed = peaks / 2 + 128 * rounding * sqrt(c->k * squares);
    /* Results this close may be rounded to one number, and a tie goes to the first. */
    const float precision = c->dtype == FLOAT32 ? 0x1p-20f : 0x1p-6f;

    float best[wanted]; /* lower bounds, from the highest */
    EACH(i, wanted) best[i] = -INFINITY;
    EACH(j, c->n) {
        const float estimate = y[j] * c->steps[j] + (c->bias ? c->bias[j] : 0);
        const float doubt = c->steps[j] * (c->errors[j] * per_error + fixed);
        const float reach = doubt + (fabsf(estimate) + doubt) * precision + 1e-30f, lowest = estimate - reach;
        y[j] = estimate + reach;
        if (lowest > best[wanted - 1]) {
            int64_t place = wanted - 1;
            for (; place && lowest > best[place - 1]; place--) best[place] = best[place - 1];
            best[place] = lowest;
        }
    }
    return best[wanted - 1];
}

/* Each result is either that of the whole product, or -inf and not among the `wanted` largest of its row.
 * There are at most FEW_ROWS / 2 rows. Returns how many it had to compute. */
int64_t mw_topk(const Coarse *c, const float *xs, float *ys, int64_t rows, int64_t wanted, int threads) {
    const Matrix codes = {(char *)c->codes, INT8, c->k, 1}, w = {(char *)c->w, c->dtype, c->stride, 1};
    mw_multiply(&(Product){dense(xs, c->k), codes, {0}, dense(ys, c->n), rows, c->n, c->k}, threads);
    int64_t computed = 0;
    EACH(r, rows) {
        const float *x = xs + r * c->k;
        float *y = ys + r * c->n;
        const Product exact = {dense(x, c->k), w, {0}, dense(y, c->n), 1, c->n, c->k};
        const float needed = bound(c, x, y, wanted);
        EACH(j, c->n) {
            if (y[j] < needed) {
                y[j] = -INFINITY;
                continue;
            }
            multiply_few_rows(&exact, j, j + 1);
            if (c->bias) y[j] += c->bias[j];
            computed++;
        }
    }
    return computed;
}
