/* Attention of a few queries, each on its own. */

#include "interpreter.h"

static int attend(const Instruction *it, int64_t index) {
    const Tensor *query = it->in[0], *keys = it->in[1], *values = it->in[2], *mask = it->in[3];
    const int64_t length = keys->shape[2], heads = query->shape[1], places = query->shape[2];
    const int64_t sample = index / places / heads, head = index / places % heads, place = index % places;
    float *scores = malloc((length + 1) * sizeof(float)), *out = (float *)row(it->out, sample, head, place);
    if (!scores) return NO_MEMORY;
    const Product scoring = {row(keys, sample, head / (heads / keys->shape[1]), 0), keys->dtype,
                             length, keys->shape[3], keys->stride[2], keys->stride[3],
                             1, (float *)row(query, sample, head, place), scores};
    multiply(&scoring, 0, length);

    const float scale = it->number;
    EACH(i, length) scores[i] *= scale;
    if (mask) {
        const char *own = row(mask, sample, head, place);
        const int64_t step = mask->shape[3] > 1 ? mask->stride[3] : 0;
        if (mask->dtype == BOOL) EACH(i, length) scores[i] += own[i * step] ? 0 : -INFINITY;
        else EACH(i, length) scores[i] += get(own, mask->dtype, i * step);
    }
    float top = -INFINITY;
    double sum = 0;
    EACH(i, length) top = scores[i] > top ? scores[i] : top;
    top = top == -INFINITY ? 0 : top; /* as in torch, a query that may see no key gives zeros */
    EACH(i, length) scores[i] = expf(scores[i] - top);
#pragma omp simd reduction(+ : sum)
    EACH(i, length) sum += scores[i];

    const Product mixing = {row(values, sample, head / (heads / values->shape[1]), 0), values->dtype,
                            values->shape[3], length, values->stride[3], values->stride[2],
                            1, scores, out};
    multiply(&mixing, 0, mixing.n);
    if (sum != 0) EACH(i, mixing.n) out[i] /= (float)sum;
    free(scores);
    return DONE;
}

/* With the scale `number`. Keys, values and the mask may be any tensors. */
INSTRUCTION(attention) {
    const int64_t queries = count(it->out) / it->out->shape[3];
    int status = DONE;
    if (threads == 1 || count(it->in[1]) < FEWEST_FOR_THREADS) {
        EACH(i, queries) status |= attend(it, i);
        return status;
    }
#pragma omp parallel for num_threads(threads) reduction(| : status)
    EACH(i, queries) status |= attend(it, i);
    return status;
}
