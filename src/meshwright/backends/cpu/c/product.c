/* Chooses how to multiply. */

#include "product.h"

INLINE void finish_as(const Product *p, int64_t dtype, const float *sums, int64_t stride, int64_t r,
                      int64_t rows, int64_t j, int64_t n) {
    const Matrix start = p->start, y = p->y;
    EACH(each, rows) {
        char *target = y.data + ((r + each) * y.stride + j) * width(dtype);
        for (int64_t i = 0; i < n; i += LANES) {
            Floats sum = load_some(sums, FLOAT32, each * stride + i, 1, n - i);
            if (start.data)
                sum += load_some(element(&start, r + each, j + i), start.dtype, 0, start.step, n - i);
            store_some(target, dtype, i, 1, n - i, sum);
        }
    }
}

void finish(const Product *p, const float *sums, int64_t stride, int64_t r, int64_t rows, int64_t j,
            int64_t n) {
    if (p->y.dtype == FLOAT32 && !p->start.data && n % LANES == 0) {
        float *y = (float *)element(&p->y, r, j);
        const int64_t apart = p->y.stride;
        EACH(each, rows) for (int64_t i = 0; i < n; i += LANES)
            store(y, FLOAT32, each * apart + i, load(sums, FLOAT32, each * stride + i));
    } else if (p->y.dtype == FLOAT32) finish_as(p, FLOAT32, sums, stride, r, rows, j, n);
    else finish_as(p, p->y.dtype, sums, stride, r, rows, j, n);
}

static int multiply_share(const void *job, int64_t index, int64_t count) {
    const Product *p = job;
    multiply_few_rows(p, share(p->n, LANES, index, count), share(p->n, LANES, index + 1, count));
    return DONE;
}

INLINE int is_dense(const Matrix *m) { return m->dtype == FLOAT32 && m->step == 1; }

int mw_multiply(const Product *p, int64_t threads) {
    if (!p->rows || !p->n) return DONE;
    threads = threads_for(p->n * p->k * parts(p->rows, FEW_ROWS), threads);
    const int pays_early = p->w.step != 1 || is_in_pairs(p); /* packing does */
    if (p->rows > (pays_early ? FEW_ROWS / 2 : FEW_ROWS) || (p->w.step != 1 && p->w.stride != 1))
        return multiply_many_rows(p, threads);

    const int64_t for_x = is_dense(&p->x) ? 0 : p->rows * p->k;
    const int64_t for_y = is_dense(&p->y) && !p->start.data ? 0 : p->rows * p->n;
    float small[2048], *memory = for_x + for_y > 2048 ? allocate(for_x + for_y) : small;
    if (!memory) return NO_MEMORY;
    Product wide = *p;
    if (for_x) {
        wide.x = dense(memory, p->k);
        EACH(r, p->rows)
            convert(memory + r * p->k, FLOAT32, 1, element(&p->x, r, 0), p->x.dtype, p->x.step, p->k);
    }
    if (for_y) wide.y = dense(memory + for_x, p->n);
    in_parallel(threads, threads, multiply_share, &wide);
    if (for_y) finish(p, memory + for_x, p->n, 0, p->rows, 0, p->n);
    if (memory != small) free(memory);
    return DONE;
}

/* Of a dense tensor of rows, a matrix whose dim `number[0]` is summed over, and perhaps a bias. The result is
 * dense. With `number[1]` rows or more, the product is left to a library. */
INSTRUCTION(product) {
    const Tensor *x = it->in[0], *w = it->in[1], *bias = it->in[2], *y = it->out;
    const int summed = it->number[0], kept = 5 - summed;
    Product p = {.rows = count_rows(y), .n = w->shape[kept], .k = w->shape[summed]};
    if (p.rows >= it->number[1]) return FOR_LIBRARY;
    p.x = (Matrix){x->data, x->dtype, p.k, 1};
    p.w = (Matrix){w->data, w->dtype, w->stride[kept], w->stride[summed]};
    p.y = (Matrix){y->data, y->dtype, p.n, 1};
    if (bias) p.start = (Matrix){bias->data, bias->dtype, 0, step_of(bias, 3)};
    return mw_multiply(&p, machine->threads);
}
