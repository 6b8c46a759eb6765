/* The forms in which many_rows.c reads its operands.
 *
 * They consist of words: float32, or pairs of bfloat16 where the processor multiplies those. */

#pragma once

#include "product.h"

enum {
    TILE_ROWS = REGISTERS / 4,
    VECTORS = 3,
    PANEL = VECTORS * LANES,
    DEPTH = LANES == 16 ? 128 : 256, /* the words of a part, so that a panel has up to 24 KiB of it */
    ROW_UNIT = TILE_ROWS > LANES ? TILE_ROWS : LANES,
    MOST_ROWS = 512,
    MOST_WORDS = 1 << 20, /* in a block of x */
};

typedef struct {
    const Product *p;
    int in_pairs;
    int64_t words;       /* in a packed row */
    int64_t first, rows; /* the block of x */
    float *packed;       /* by part, tile, vector of words, and row */
} Block;

INLINE float *packed_at(const Block *b, int64_t r, int64_t word) {
    const int64_t part = word / DEPTH * DEPTH, depth = least(DEPTH, b->words - part);
    const int64_t tile = r / TILE_ROWS * TILE_ROWS, all_rows = parts(b->rows, ROW_UNIT) * ROW_UNIT;
    return b->packed + part * all_rows + tile * depth + (word - part) * TILE_ROWS + (r - tile) * LANES;
}

/* A `Task`, whose job is the block. */
int pack_rows(const void *job, int64_t index, int64_t count);

/* `depth` words from `part` on, of the `n` rows of w from j on: by word, and row. */
void pack_panel(const Block *b, Floats *panel, int64_t j, int64_t n, int64_t part, int64_t depth);
