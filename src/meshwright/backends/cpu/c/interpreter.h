/* What the instructions of the interpreter share. abi.py and distributed/shm.py have the twins.
 *
 * A result is dense float32, and so is each input but for those that an instruction says may be any tensor.
 * The order of every sum depends on neither the addresses nor the number of threads. */

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { FEWEST_FOR_THREADS = 1 << 15 };
enum { FLOAT32, BFLOAT16, BOOL, INT8 };
enum { DONE, WAITING, NO_MEMORY };

#define INLINE static inline __attribute__((always_inline))
#define EACH(i, count) for (int64_t i = 0; i < (count); i++)

typedef struct {
    char *data;
    int64_t dtype, shape[4], stride[4]; /* padded in front; strides count elements */
} Tensor;

typedef struct Instruction {
    int (*run)(const struct Instruction *, int threads);
    double number;
    struct Mailbox *mailbox;
    Tensor *out, *in[4];
} Instruction;

#define INSTRUCTION(name) int mw_##name(const Instruction *it, int threads __attribute__((unused)))

INLINE int64_t count(const Tensor *t) { return t->shape[0] * t->shape[1] * t->shape[2] * t->shape[3]; }
INLINE float *floats(const Tensor *t) { return (float *)t->data; }
INLINE int64_t width(int64_t dtype) { return dtype == FLOAT32 ? 4 : dtype == BFLOAT16 ? 2 : 1; }

/* Where a row begins. A dim of size 1 is broadcast. */
INLINE char *row(const Tensor *t, int64_t i, int64_t j, int64_t k) {
    int64_t at[] = {i, j, k}, offset = 0;
    EACH(d, 3) offset += t->shape[d] > 1 ? at[d] * t->stride[d] : 0;
    return t->data + offset * width(t->dtype);
}

INLINE float widened(uint16_t half) { return (union { uint32_t u; float f; }){(uint32_t)half << 16}.f; }

INLINE uint16_t narrowed(float x) { /* to the nearest, and a tie to the even one */
    uint32_t bits = (union { float f; uint32_t u; }){x}.u;
    return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INLINE float get(const char *data, int64_t dtype, int64_t i) {
    if (dtype == INT8) return ((const int8_t *)data)[i];
    return dtype == FLOAT32 ? ((const float *)data)[i] : widened(((const uint16_t *)data)[i]);
}

INLINE void put(char *data, int64_t dtype, int64_t i, float x) {
    if (dtype == FLOAT32) ((float *)data)[i] = x;
    else ((uint16_t *)data)[i] = narrowed(x);
}

/* y[r, j] is the sum over i < k of x[r, i] * w[j, i]. */
typedef struct {
    const char *w;
    int64_t dtype, n, k, n_stride, k_stride, rows;
    const float *x;
    float *y;
} Product;

void multiply(const Product *product, int64_t first, int64_t end); /* the results j from `first` to `end` */
void multiply_all(const Product *product, int threads);
