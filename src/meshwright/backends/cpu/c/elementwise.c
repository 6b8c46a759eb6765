/* Copies, norms, and work element by element. An input is broadcast to the shape of the result. */

#include "functions.h"
#include "interpreter.h"

INLINE void convert_as(void *to, int64_t to_dtype, int64_t to_step, const void *from, int64_t dtype,
                       int64_t step, int64_t n) {
    for (int64_t i = 0; i < n; i += LANES)
        store_some(to, to_dtype, i * to_step, to_step, n - i, load_some(from, dtype, i * step, step, n - i));
}

void convert(void *to, int64_t to_dtype, int64_t to_step, const void *from, int64_t dtype, int64_t step,
             int64_t n) {
    if (to_step != 1 || step != 1) convert_as(to, to_dtype, to_step, from, dtype, step, n);
    else if (to_dtype == dtype) memcpy(to, from, n * width(dtype));
    else if (to_dtype == FLOAT32 && dtype == BFLOAT16) convert_as(to, FLOAT32, 1, from, BFLOAT16, 1, n);
    else if (to_dtype == BFLOAT16 && dtype == FLOAT32) convert_as(to, BFLOAT16, 1, from, FLOAT32, 1, n);
    else convert_as(to, to_dtype, 1, from, dtype, 1, n);
}

/* Row by row. A function of rows gets them as dense floats, with room up to a whole vector. */

enum { MOST_INPUTS = 3 };
typedef void (*OfRows)(float *out, const float *in[MOST_INPUTS], int64_t n, float number);

typedef struct {
    const Instruction *it;
    OfRows function;
} Rows;

INLINE int is_ready(const Tensor *t, int64_t n) {
    return t->dtype == FLOAT32 && step_of(t, 3) == 1 && n % LANES == 0;
}

static int map_share(const void *job, int64_t index, int64_t count) {
    const Instruction *it = ((const Rows *)job)->it;
    const Tensor *out = it->out;
    const int64_t n = out->shape[3], room = parts(n, LANES) * LANES, rows = count_rows(out);
    float small[4096], *memory = (MOST_INPUTS + 1) * room > 4096 ? allocate((MOST_INPUTS + 1) * room) : small;
    if (!memory) return NO_MEMORY;
    const char *converted[MOST_INPUTS] = {0};
    const int64_t first = share(rows, 1, index, count), end = share(rows, 1, index + 1, count);
    int64_t k = first % out->shape[2], j = first / out->shape[2] % out->shape[1],
            i = first / out->shape[2] / out->shape[1];
    for (int64_t r = first; r < end; r++) {
        const float *in[MOST_INPUTS] = {0};
        EACH(a, MOST_INPUTS) if (it->in[a]) {
            const Tensor *t = it->in[a];
            const char *source = row(t, i, j, k);
            in[a] = is_ready(t, n) ? (const float *)source : memory + a * room;
            if (is_ready(t, n) || converted[a] == source) continue;
            store(memory, FLOAT32, (a + 1) * room - LANES, splat(0));
            convert(memory + a * room, FLOAT32, 1, converted[a] = source, t->dtype, step_of(t, 3), n);
        }
        char *target = row(out, i, j, k);
        float *result = is_ready(out, n) ? (float *)target : memory + MOST_INPUTS * room;
        ((const Rows *)job)->function(result, in, n, it->number[0]);
        if (!is_ready(out, n)) convert(target, out->dtype, out->stride[3], result, FLOAT32, 1, n);
        if (++k == out->shape[2] && (k = 0, ++j == out->shape[1])) j = 0, i++;
    }
    if (memory != small) free(memory);
    return DONE;
}

#define OF_ROWS(name)                                                                                        \
    static void name##_rows(float *out, const float *in[MOST_INPUTS], int64_t n, float number);              \
    INSTRUCTION(name) {                                                                                      \
        const int64_t threads = threads_for(count(it->out), machine->threads);                               \
        return count(it->out) ? in_parallel(threads, threads, map_share, &(Rows){it, name##_rows}) : DONE;   \
    }                                                                                                        \
    static void name##_rows(float *out, const float *in[MOST_INPUTS], int64_t n,                             \
                            float number __attribute__((unused)))

#define EACH_VECTOR(i, n) for (int64_t i = 0; i < (n); i += LANES)
#define AT(data) load(data, FLOAT32, i)

#define MAP(name, formula)                                               \
    OF_ROWS(name) {                                                      \
        const float *xs = in[0], *ys = in[!!in[1]];                      \
        EACH_VECTOR(i, n) {                                              \
            const Floats x = AT(xs), y __attribute__((unused)) = AT(ys); \
            store(out, FLOAT32, i, formula);                             \
        }                                                                \
    }

INLINE Floats rounded(Floats x, int64_t dtype) {
    if (dtype == BFLOAT16) return (Floats)(bfloat16_bits(x) << 16);
    return FROM_FLOAT16((Halves)TO_FLOAT16(x));
}

MAP(add, x + y)
MAP(sub, x - y)
MAP(mul, x * y)
MAP(div, x / y)
MAP(neg, -x)
MAP(relu, where(x < 0.0f, splat(0), x))
MAP(tanh, hyperbolic_tangent(x))
MAP(sigmoid, 1 / (1 + exponential(-x)))
MAP(silu, x / (1 + exponential(-x)))
MAP(gelu, x * normal_distribution(x))
/* (1 + tanh u) / 2 is the sigmoid of 2u. */
MAP(gelu_tanh, x / (1 + exponential(-(float)(M_2_SQRTPI * M_SQRT2) * (x + 0.044715f * x * x * x))))
MAP(round_to_bfloat16, rounded(x, BFLOAT16))
MAP(round_to_float16, rounded(x, FLOAT16))

INLINE void wave(float *out, const float *x, int64_t n, int quarters) {
    Floats tops = {0};
    EACH_VECTOR(i, n) {
        tops = larger(tops, magnitude(AT(x)));
        store(out, FLOAT32, i, sine(AT(x), quarters));
    }
    if (largest(tops) < 0x1p22f) return;
    EACH(i, n) if (fabsf(x[i]) >= 0x1p22f) out[i] = quarters ? cosf(x[i]) : sinf(x[i]);
}

OF_ROWS(sin) { wave(out, in[0], n, 0); }
OF_ROWS(cos) { wave(out, in[0], n, 1); }

/* A rotary embedding of x, by cosines and sines. */
OF_ROWS(rotate) {
    const float *x = in[0], *cosines = in[1], *sines = in[2];
    const int64_t half = n / 2;
#define SOME(data, from) load_some(data, FLOAT32, from + i, 1, half - i)
    EACH_VECTOR(i, half) {
        const Floats first = SOME(x, 0), second = SOME(x, half);
        store_some(out, FLOAT32, i, 1, half - i, first * SOME(cosines, 0) - second * SOME(sines, 0));
        store_some(out, FLOAT32, half + i, 1, half - i,
                   second * SOME(cosines, half) + first * SOME(sines, half));
    }
}

/* Norms, with the epsilon `number`, and perhaps a weight and a bias */

INLINE void normalize(float *out, const float *in[MOST_INPUTS], int64_t n, float epsilon, int is_centered) {
    const float *x = in[0], *weight = in[1], *bias = in[2];
    Floats sums = {0}, rests = {0}, squares = {0};
    if (is_centered) EACH_VECTOR(i, n) sums += AT(x);
    const float mean = total(sums) / n;
    if (is_centered) EACH_VECTOR(i, n) rests += where(first_lanes(n - i), AT(x) - mean, splat(0));
    const float rest = total(rests) / n; /* what the mean has lost to rounding */
    EACH_VECTOR(i, n) {
        const Floats centered = where(first_lanes(n - i), AT(x) - mean - rest, splat(0));
        squares = plus_product(squares, centered, centered);
    }
    const float scale = 1 / sqrtf(total(squares) / n + epsilon);
    EACH_VECTOR(i, n) {
        Floats result = (AT(x) - mean - rest) * scale;
        if (weight) result *= AT(weight);
        if (bias) result += AT(bias);
        store(out, FLOAT32, i, result);
    }
}

OF_ROWS(rms_norm) { normalize(out, in, n, number, 0); }
OF_ROWS(layer_norm) { normalize(out, in, n, number, 1); }

/* Copies */

typedef struct {
    const Tensor *to, *from;
} Copy;

static int copy_share(const void *job, int64_t index, int64_t count) {
    const Tensor *to = ((const Copy *)job)->to, *from = ((const Copy *)job)->from;
    const int64_t first = share(to->shape[2], 1, index, count),
                  end = share(to->shape[2], 1, index + 1, count);
    EACH(i, to->shape[0]) EACH(j, to->shape[1]) for (int64_t k = first; k < end; k++)
                convert(row(to, i, j, k), to->dtype, to->stride[3], row(from, i, j, k), from->dtype,
                        step_of(from, 3), to->shape[3]);
    return DONE;
}

static int copy(const Tensor *to, const Tensor *from, int64_t threads) {
    threads = threads_for(count(to), threads);
    return in_parallel(threads, threads, copy_share, &(Copy){to, from});
}

INSTRUCTION(copy) { return copy(it->out, it->in[0], machine->threads); }

/* The rows of a table for ids of up to three dims. It is the part from `number[0]` on of `number[1]` rows, and
 * the other rows count as zeros. */
INSTRUCTION(lookup) {
    const Tensor *table = it->in[0], *ids = it->in[1], *out = it->out;
    const int64_t n = out->shape[3];
    EACH(i, out->shape[0]) EACH(j, out->shape[1]) EACH(k, out->shape[2]) {
        const int64_t id = whole_number(ids, i, j, k), own = id - (int64_t)it->number[0];
        char *target = row(out, i, j, k);
        if (id < 0 || id >= it->number[1]) return BAD_ID;
        if (own < 0 || own >= table->shape[2]) memset(target, 0, n * width(out->dtype));
        else convert(target, out->dtype, 1, row(table, 0, 0, own), table->dtype, table->stride[3], n);
    }
    return DONE;
}

/* Fills the end of dim `number`. */
INSTRUCTION(append) {
    const int dim = it->number[0];
    Tensor end = *it->out;
    end.data += (end.shape[dim] - it->in[0]->shape[dim]) * end.stride[dim] * width(end.dtype);
    end.shape[dim] = it->in[0]->shape[dim];
    return copy(&end, it->in[0], machine->threads);
}
