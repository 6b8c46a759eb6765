/* Copies, norms, and work element by element. */

#include "interpreter.h"

/* Copies, between any tensors of one shape */

static void copy(const Tensor *to, const Tensor *from) {
    const int64_t n = to->shape[3], to_step = to->stride[3], from_step = from->stride[3];
    const int64_t to_dtype = to->dtype, from_dtype = from->dtype;
    EACH(i, to->shape[0]) EACH(j, to->shape[1]) EACH(k, to->shape[2]) {
        char *target = row(to, i, j, k), *source = row(from, i, j, k);
        if (to_step != 1 || from_step != 1)
            EACH(e, n) put(target, to_dtype, e * to_step, get(source, from_dtype, e * from_step));
        else if (to_dtype == from_dtype) memcpy(target, source, n * width(to_dtype));
        else if (to_dtype == FLOAT32) EACH(e, n) put(target, FLOAT32, e, get(source, BFLOAT16, e));
        else EACH(e, n) put(target, BFLOAT16, e, get(source, FLOAT32, e));
    }
}

INSTRUCTION(copy) {
    copy(it->out, it->in[0]);
    return DONE;
}

/* Fills the end of dim `number`. */
INSTRUCTION(append) {
    const int dim = it->number;
    Tensor end = *it->out;
    end.data += (end.shape[dim] - it->in[0]->shape[dim]) * end.stride[dim] * width(end.dtype);
    end.shape[dim] = it->in[0]->shape[dim];
    copy(&end, it->in[0]);
    return DONE;
}

/* Element by element */

#define MAP(name, formula)                                                       \
    INSTRUCTION(name) {                                                          \
        float *out = floats(it->out);                                            \
        const float *xs = floats(it->in[0]), *ys = floats(it->in[!!it->in[1]]);  \
        for (int64_t i = 0, n = count(it->out); i < n; i++) {                    \
            const float x = xs[i], y __attribute__((unused)) = ys[i];            \
            out[i] = formula;                                                    \
        }                                                                        \
        return DONE;                                                             \
    }

MAP(add, x + y)
MAP(sub, x - y)
MAP(mul, x * y)
MAP(div, x / y)
MAP(neg, -x)
MAP(relu, x < 0 ? 0 : x)
MAP(tanh, tanhf(x))
MAP(sigmoid, 1 / (1 + expf(-x)))
MAP(silu, x / (1 + expf(-x)))
MAP(gelu, 0.5f * x * (1 + erff(x * (float)M_SQRT1_2)))
/* (1 + tanh u) / 2 is the sigmoid of 2u. */
MAP(gelu_tanh, x / (1 + expf(-(float)(M_2_SQRTPI * M_SQRT2) * (x + 0.044715f * x * x * x))))
MAP(round_to_bfloat16, widened(narrowed(x)))

/* Norms of each row, with the epsilon `number` */

static void normalize(const Instruction *it, int is_centered) {
    const int64_t n = it->out->shape[3];
    EACH(r, count(it->out) / n) {
        const float *x = floats(it->in[0]) + r * n;
        double sum = 0, squares = 0;
        if (is_centered) {
#pragma omp simd reduction(+ : sum)
            EACH(i, n) sum += x[i];
        }
        const double mean = sum / n;
#pragma omp simd reduction(+ : squares)
        EACH(i, n) squares += (x[i] - mean) * (x[i] - mean);
        const double scale = 1 / sqrt((float)squares / n + it->number); /* it overflows where torch does */
        float *out = floats(it->out) + r * n;
        EACH(i, n) out[i] = (x[i] - mean) * scale;
    }
}

INSTRUCTION(rms_norm) {
    normalize(it, 0);
    return DONE;
}

INSTRUCTION(layer_norm) {
    normalize(it, 1);
    return DONE;
}
