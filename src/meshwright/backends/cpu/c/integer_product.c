/* Products of many rows and a weight of whole numbers, where the processor multiplies pairs of int16.
 *
 * That is twice as fast as float32. It is only for a model that computes in 16 bits: each part of a row of x
 * is rounded to 16 bits of its largest element, which loses about as much as rounding it to float16.
 * The weight's values stay exact, because each group is summed in whole numbers before it is scaled. */

#include "functions.h"
#include "product.h"
#include "quantized.h"

#if MULTIPLIES_SHORTS

enum {
    ROWS = 8,
    VECTORS = 3,
    PANEL = VECTORS * LANES,
    PART = 256, /* places; their sum cannot overflow */
    PART_WORDS = PART / WORD,
    PAIRS = WORD / 2,
    MOST_ROWS = 256,
};

/* A part of some rows of x. */
typedef struct {
    int32_t pairs[ROWS][PART / 2];
    float scales[LANES];
} Tile;

typedef struct {
    const Product *p;
    int64_t first, rows, tiles;
    Tile *packed; /* by part and tile */
} Block;

/* A part of some rows of the weight, as runs of words that are of one group. */
typedef struct {
    Words pairs[PART / 2][VECTORS];
    Floats steps[PART_WORDS][VECTORS];
    int ends[PART_WORDS], runs;
} Panel;

static int pack_rows(const void *job, int64_t index, int64_t count) {
    const Block *b = job;
    const Matrix *x = &b->p->x;
    const int64_t all = b->tiles * ROWS, end = share(all, ROWS, index + 1, count);
    for (int64_t r = share(all, ROWS, index, count); r < end; r++) EACH(part, parts(b->p->k, PART)) {
        const char *at = element(x, b->first + least(r, b->rows - 1), part * PART);
        const int64_t n = least(PART, b->p->k - part * PART);
        Tile *tile = b->packed + part * b->tiles + r / ROWS;
        Floats values[PART / LANES], tops = splat(0x1p-100f), not_finite = {0};
        EACH(v, parts(n, LANES)) {
            values[v] = load_some(at, x->dtype, v * LANES, 1, n - v * LANES);
            tops = larger(tops, magnitude(values[v]));
            not_finite += values[v] * 0;
        }
        const float top = largest(tops), per_step = 32767 / top;
        tile->scales[r % ROWS] = top / 32767 + total(not_finite);
        Halves *shorts = (Halves *)tile->pairs[r % ROWS];
        EACH(v, parts(n, LANES)) shorts[v] = low_halves(nearest(values[v] * per_step));
    }
    return DONE;
}

INLINE void pack_panel_as(int kind, const Quantized *q, int64_t j, int vectors, int64_t first, Panel *panel) {
    const int64_t words = least(PART_WORDS, q->words - first);
    EACH(v, VECTORS) {
        const int64_t own = j + least(v, vectors - 1) * LANES;
        panel->runs = 0;
        for (int64_t word = 0; word < words; panel->ends[panel->runs++] = word) {
            const int32_t group = q->groups[first + word];
            Words zero = (Words){0} + (int32_t)q->zero;
            if (q->zeros) zero += (Words)WIDEN_BYTES(q->zeros + tiled(own, q->group_count) + group * TILE);
            panel->steps[panel->runs][v] = scaling_of(kind, q, own, group).step;
            for (; word < words && q->groups[first + word] == group; word++) {
                Codes codes = codes_at(kind, q, own, first + word);
                __builtin_prefetch(codes_address(kind, q, own + PANEL, first + word), 0, 2);
                if (kind == EIGHT_BITS)
                    __builtin_prefetch(codes_address(kind, q, own + PANEL, first + word) + LINE, 0, 2);
                UNROLLED EACH(i, PAIRS) {
                    const Bits even = (Bits)(next_code(kind, &codes) - zero);
                    const Bits odd = (Bits)(next_code(kind, &codes) - zero);
                    panel->pairs[word * PAIRS + i][v] = (Words)((even & 0xFFFF) | odd << 16);
                }
            }
        }
    }
}

static void pack_panel(const Quantized *given, int64_t j, int vectors, int64_t first, Panel *panel) {
    const Quantized q = *given;
    if (q.kind == FOUR_BITS) pack_panel_as(FOUR_BITS, &q, j, vectors, first, panel);
    else if (q.kind == FIVE_BITS) pack_panel_as(FIVE_BITS, &q, j, vectors, first, panel);
    else if (q.kind == SIX_BITS) pack_panel_as(SIX_BITS, &q, j, vectors, first, panel);
    else pack_panel_as(EIGHT_BITS, &q, j, vectors, first, panel);
}

INLINE void multiply_tile_as(const Tile *x, const Panel *panel, int vectors, int is_first, Floats *sums) {
    Floats own[ROWS][VECTORS];
    UNROLLED EACH(r, ROWS) UNROLLED EACH(v, vectors) own[r][v] = splat(0);
    for (int64_t run = 0, i = 0; run < panel->runs; run++) {
        Words terms[ROWS][VECTORS];
        UNROLLED EACH(r, ROWS) UNROLLED EACH(v, vectors) terms[r][v] = (Words){0};
        const int64_t end = panel->ends[run] * PAIRS;
        do UNROLLED for (int turn = 0; turn < PAIRS; turn++, i++) {
            if (turn % 2 == 0) __builtin_prefetch((const char *)(x + 1) + i * LINE / 2);
            UNROLLED EACH(r, ROWS) UNROLLED EACH(v, vectors) terms[r][v] =
                plus_shorts(terms[r][v], (Words){0} + x->pairs[r][i], panel->pairs[i][v]);
        }
        while (i < end);
        UNROLLED EACH(r, ROWS) UNROLLED EACH(v, vectors) own[r][v] =
            plus_product(own[r][v], __builtin_convertvector(terms[r][v], Floats), panel->steps[run][v]);
        __asm__("" : "+m"(own)); /* the registers are for the terms */
    }
    UNROLLED EACH(r, ROWS) UNROLLED EACH(v, vectors) {
        Floats sum = {0};
        if (!is_first) sum = sums[r * VECTORS + v];
        sums[r * VECTORS + v] = plus_product(sum, own[r][v], splat(x->scales[r]));
    }
}

static __attribute__((noinline)) void multiply_tile(const Tile *x, const Panel *panel, int vectors,
                                                    int is_first, Floats *sums) {
    if (vectors == VECTORS) multiply_tile_as(x, panel, VECTORS, is_first, sums);
    else multiply_tile_as(x, panel, VECTORS - 1, is_first, sums);
}

static int multiply_panels(const void *job, int64_t index, int64_t count) {
    const Block *b = job;
    const int64_t end = share(b->p->n, PANEL, index + 1, count), all = parts(b->p->k, PART);
    Panel panel __attribute__((aligned(LINE)));
    Floats sums[MOST_ROWS * VECTORS] __attribute__((aligned(LINE)));
    for (int64_t j = share(b->p->n, PANEL, index, count); j < end; j += PANEL) EACH(part, all) {
        const int64_t n = least(PANEL, end - j);
        pack_panel(b->p->quantized, j, parts(n, LANES), part * PART_WORDS, &panel);
        for (int64_t r = 0; r < b->rows; r += ROWS) {
            const int64_t rows = least(ROWS, b->rows - r);
            if (part == all - 1) fetch_results(b->p, b->first + r, rows, j, n);
            const Tile *tile = b->packed + part * b->tiles + r / ROWS;
            multiply_tile(tile, &panel, parts(n, LANES), !part, sums + r * VECTORS);
            if (part == all - 1) finish(b->p, (float *)(sums + r * VECTORS), PANEL, b->first + r, rows, j, n);
        }
    }
    return DONE;
}

int multiply_integers(const Product *p, int64_t threads) {
    const int64_t tiles = parts(parts(p->rows, parts(p->rows, MOST_ROWS)), ROWS);
    Block b = {p, .packed = allocate(parts(p->k, PART) * tiles * sizeof(Tile) / sizeof(float))};
    if (!b.packed) return NO_MEMORY;
    for (; b.first < p->rows; b.first += tiles * ROWS) {
        b.rows = least(tiles * ROWS, p->rows - b.first);
        b.tiles = parts(b.rows, ROWS);
        const int64_t packers = threads_for(b.rows * p->k, threads);
        in_parallel(packers, packers, pack_rows, &b);
        in_parallel(threads, threads, multiply_panels, &b);
    }
    free(b.packed);
    return DONE;
}

#endif
