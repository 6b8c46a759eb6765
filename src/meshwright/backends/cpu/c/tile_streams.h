/* How a product of few rows goes through a quantized weight: in several streams of tiles at once. */

#pragma once

#include "product.h"
#include "quantized.h"

enum {
    IN_TILE = TILE / LANES,
    VECTORS = 4,
    AHEAD = 1024, /* the bytes of each stream that are asked for before their turn */
    SCALES_AHEAD = 192,
};

/* The first stream is at row j. The tiles that are left over come one by one, with a gap of 0. */
typedef struct {
    int64_t j, gap, turn, end;
} Streams;

INLINE Streams streams_of(const Quantized *q, int64_t index, int64_t count) {
    const int64_t all = parts(q->rows, TILE) * TILE;
    const int64_t first = share(all, TILE, index, count), end = share(all, TILE, index + 1, count);
    const int64_t gap = (end - first) / TILE / (VECTORS / IN_TILE) * TILE;
    return (Streams){first - TILE, gap, first + gap, end};
}

INLINE int advance(Streams *at) {
    if ((at->j += TILE) == at->turn) at->j += (VECTORS / IN_TILE - 1) * at->gap, at->gap = 0;
    return at->j < at->end;
}

/* The first row of each of the vectors that are multiplied together. Their tiles lie `gap` rows apart. */
INLINE int64_t first_row(int64_t j, int64_t gap, int vector) {
    return j + vector / IN_TILE * gap + vector % IN_TILE * LANES;
}

INLINE Codes fetched(int kind, const Quantized *q, int64_t j, int64_t word, int vector) {
    const Codes codes = codes_at(kind, q, j, word);
    if (vector % IN_TILE) return codes;
    __builtin_prefetch(codes.bytes + AHEAD);
    if (kind >= EIGHT_BITS) __builtin_prefetch(codes.bytes + AHEAD + LINE);
    const int64_t ahead = tiled(j, q->words) + word * TILE + AHEAD / 4;
    if (kind == FIVE_BITS || kind == SIX_BITS) __builtin_prefetch(q->high + (ahead << (kind == SIX_BITS)));
    return codes;
}

/* The processor does not notice these slow streams by itself. */
INLINE void fetch_scaling(const Quantized *q, int64_t j, int64_t group) {
    const int64_t of_block = tiled(j, q->block_count) + q->blocks[group] * TILE;
    const int64_t of_group = tiled(j, q->group_count) + group * TILE;
    __builtin_prefetch(q->scales + of_block * width(q->scale_dtype) + SCALES_AHEAD);
    if (q->minima) __builtin_prefetch(q->minima + of_block * width(FLOAT16) + SCALES_AHEAD);
    if (q->zeros) __builtin_prefetch(q->zeros + of_group + SCALES_AHEAD);
    if (q->subscales) __builtin_prefetch(q->subscales + of_group + SCALES_AHEAD);
}

/* Each vector has the sums of `rows` rows from r, and the next one's begin `apart` floats later. */
INLINE void finish_vectors(const Product *p, const float *sums, int64_t apart, int64_t r, int64_t rows,
                           int64_t j, int64_t gap) {
    EACH(v, gap ? VECTORS : IN_TILE) {
        const int64_t first = first_row(j, gap, v);
        finish(p, sums + v * apart, LANES, r, rows, first, most(0, least(LANES, p->n - first)));
    }
}
