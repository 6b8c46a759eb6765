/* What the instructions of the interpreter share. abi.py has the twins.
 *
 * Arithmetic is in float32. A tensor may have any strides and any float dtype, unless an instruction says
 * otherwise. The order of every sum depends on neither the addresses nor the number of threads. */

#pragma once

#include <stdlib.h>

#include "vectors.h"

enum { FEWEST_FOR_THREADS = 1 << 15, LINE = 64 /* the bytes of a cache line */ };
/* Python deals with all but the first. */
enum { DONE, NO_MEMORY, BAD_ID, BAD_PAGE, WAITING, FOR_LIBRARY, PAUSED };

typedef struct {
    char *data;
    int64_t dtype, shape[4], stride[4]; /* padded in front; strides count elements */
} Tensor;

typedef struct {
    int64_t position, threads;
    int64_t is_resumed, progress; /* of an instruction that was WAITING */
} Machine;

typedef struct Instruction {
    int (*run)(const struct Instruction *, Machine *);
    double number[2];
    struct Mailbox *mailbox;
    Tensor *out, *in[11];
} Instruction;

#define INSTRUCTION(name) int mw_##name(const Instruction *it, Machine *machine __attribute__((unused)))

INLINE int64_t count_rows(const Tensor *t) { return t->shape[0] * t->shape[1] * t->shape[2]; }
INLINE int64_t count(const Tensor *t) { return count_rows(t) * t->shape[3]; }
INLINE float *floats(const Tensor *t) { return (float *)t->data; }

/* A dim of size 1 is broadcast. */
INLINE int64_t step_of(const Tensor *t, int dim) { return t->shape[dim] > 1 ? t->stride[dim] : 0; }

INLINE char *row(const Tensor *t, int64_t i, int64_t j, int64_t k) {
    return t->data + (i * step_of(t, 0) + j * step_of(t, 1) + k * step_of(t, 2)) * width(t->dtype);
}

/* An element of a tensor of up to three dims. */
INLINE int64_t whole_number(const Tensor *t, int64_t i, int64_t j, int64_t k) {
    const char *at = row(t, 0, i, j) + k * t->stride[3] * width(t->dtype);
    return t->dtype == INT32 ? *(const int32_t *)at : *(const int64_t *)at;
}

INLINE void *allocate(int64_t words) { return aligned_alloc(64, parts(words + 1, 16) * 64); }

/* Runs `task` for each index below `count`, and gives the worst status. */
typedef int (*Task)(const void *job, int64_t index, int64_t count);
int in_parallel(int64_t threads, int64_t count, Task task, const void *job);

INLINE int64_t threads_for(int64_t work, int64_t threads) {
    return most(1, least(threads, work / FEWEST_FOR_THREADS));
}

/* Where share `index` of `count` begins. All but the last end at a multiple of `unit`. */
INLINE int64_t share(int64_t size, int64_t unit, int64_t index, int64_t count) {
    return least(size, parts(size, unit) * index / count * unit);
}

/* Copies `n` elements, and converts them. */
void convert(void *to, int64_t to_dtype, int64_t to_step, const void *from, int64_t dtype, int64_t step,
             int64_t n);
