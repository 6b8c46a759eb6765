/* Products of many rows and a matrix, at the speed of the arithmetic (after Goto and van de Geijn).
 *
 * A block of x is packed once. w is read once for each block, a few rows (a panel) at a time, and only a part
 * of that panel is packed, into the first cache. Meanwhile the next panel is fetched from memory. */

#include "packing.h"
#include "quantized.h"

/* Fetching ahead */

enum { STREAMS = 4 };

/* Cache lines of w. Each stream has `pieces` of `length` bytes, which lie `stride` bytes apart. */
typedef struct {
    const char *piece;
    int64_t offset, length, stride, pieces, apart;
    int64_t rate, credit; /* in 256ths of a line of each stream, for one turn */
} Prefetch;

/* Of `k` elements from i on, in `n` rows from j on. */
static Prefetch lines_of(const Matrix *w, int64_t j, int64_t n, int64_t i, int64_t k, int64_t turns) {
    const int64_t bytes = width(w->dtype);
    Prefetch ahead = {element(w, j, i), 0, k * bytes, w->stride * bytes, n};
    if (w->step != 1) ahead = (Prefetch){ahead.piece, 0, n * bytes + LINE - bytes, w->step * bytes, n ? k : 0};
    ahead.pieces = parts(ahead.pieces, STREAMS);
    ahead.apart = ahead.pieces * ahead.stride;
    ahead.rate = parts(256 * ahead.pieces * parts(ahead.length, LINE), most(1, turns));
    return ahead;
}

/* Of the codes of `n` rows from j on, which lie in one piece. */
static Prefetch codes_of(const Quantized *q, int64_t j, int64_t n, int64_t turns) {
    const int64_t bytes = q->words * (q->kind >= EIGHT_BITS ? WORD : 4);
    return lines_of(&(Matrix){(char *)q->codes, INT8, bytes, 1}, j, n, 0, bytes, turns);
}

/* The words of a panel that are fetched together. The lines of a transposed w can all fall into a few sets of
 * the cache, so a whole panel would not stay there. */
INLINE int64_t words_ahead(const Block *b) {
    return b->p->quantized || b->p->w.step == 1 ? b->words : DEPTH;
}

/* What follows the words from `part` on, of the panel at j. */
static Prefetch lines_after(const Block *b, int64_t j, int64_t end, int64_t part) {
    const int64_t words = words_ahead(b), turns = parts(b->rows, TILE_ROWS) * least(words, b->words - part) / 4;
    const int64_t i = part + words < b->words ? (part + words) << b->in_pairs : 0;
    if (!i) j = least(end, j + PANEL);
    if (b->p->quantized) return codes_of(b->p->quantized, j, least(PANEL, end - j), turns);
    return lines_of(&b->p->w, j, least(PANEL, end - j), i, least(words << b->in_pairs, b->p->k - i), turns);
}

/* One turn. There is none while a panel is packed, which needs all of the core's paths to memory itself. */
INLINE void prefetch(Prefetch *ahead) {
    for (ahead->credit += ahead->rate; ahead->credit > 0 && ahead->pieces > 0; ahead->credit -= 256) {
        UNROLLED EACH(s, STREAMS) __builtin_prefetch(ahead->piece + ahead->offset + s * ahead->apart, 0, 2);
        if ((ahead->offset += LINE) < ahead->length) continue;
        ahead->piece += ahead->stride;
        ahead->offset = 0;
        ahead->pieces--;
    }
}

/* Multiplying */

typedef struct {
    const float *x;
    const Floats *panel;
    Floats *sums;
    int64_t depth, is_first;
    Prefetch ahead;
} Tile;

INLINE void multiply_tile_as(Tile *t, int in_pairs, int rows, int vectors) {
    Floats sums[TILE_ROWS][VECTORS], *kept = t->sums;
    UNROLLED EACH(r, rows) UNROLLED EACH(v, vectors) {
        sums[r][v] = splat(0);
        if (!t->is_first) sums[r][v] = kept[r * VECTORS + v];
    }
    Prefetch ahead = t->ahead;
    const Floats *panel = t->panel;
    for (int64_t word = 0, depth = t->depth; word < depth; word += 4) {
        const float *x = t->x + (word & -LANES) * TILE_ROWS + (word & (LANES - 1));
        prefetch(&ahead);
        UNROLLED for (int turn = 0; turn < 4; turn++, x++) {
            Floats w[VECTORS];
            UNROLLED EACH(v, vectors) {
                w[v] = panel[(word + turn) * VECTORS + v];
                KEEP_IN_REGISTER(w[v]);
            }
            UNROLLED EACH(r, rows) {
                const Floats a = (Floats)(((const uint32_t *)x)[r * LANES] + (Bits){0});
                UNROLLED EACH(v, vectors) {
                    if (in_pairs) sums[r][v] = PLUS_PAIRS(sums[r][v], a, w[v]);
                    else sums[r][v] = plus_product(sums[r][v], a, w[v]);
                    KEEP_IN_REGISTER(sums[r][v]);
                }
            }
        }
    }
    t->ahead = ahead;
    UNROLLED EACH(r, rows) UNROLLED EACH(v, vectors) kept[r * VECTORS + v] = sums[r][v];
}

INLINE void multiply_rows_as(Tile *t, int in_pairs, int rows, int64_t n) {
    if (n > 2 * LANES) multiply_tile_as(t, in_pairs, rows, 3);
    else if (n > LANES) multiply_tile_as(t, in_pairs, rows, 2);
    else multiply_tile_as(t, in_pairs, rows, 1);
}

static __attribute__((noinline)) void multiply_tile(Tile *t, int in_pairs, int64_t rows, int64_t n) {
    if (MULTIPLIES_PAIRS && in_pairs) {
        if (rows > TILE_ROWS / 2) multiply_rows_as(t, 1, TILE_ROWS, n);
        else multiply_rows_as(t, 1, TILE_ROWS / 2, n);
    } else if (rows > TILE_ROWS / 2) multiply_rows_as(t, 0, TILE_ROWS, n);
    else multiply_rows_as(t, 0, TILE_ROWS / 2, n);
}

static int multiply_panels(const void *job, int64_t index, int64_t count) {
    const Block *b = job;
    const int64_t end = share(b->p->n, PANEL, index + 1, count);
    Floats panel[DEPTH * VECTORS] __attribute__((aligned(LINE)));
    Floats sums[MOST_ROWS * VECTORS] __attribute__((aligned(LINE)));
    for (int64_t j = share(b->p->n, PANEL, index, count); j < end; j += PANEL) {
        const int64_t n = least(PANEL, end - j);
        Tile tile = {.panel = panel};
        for (int64_t part = 0; part < b->words || !part; part += DEPTH) {
            if (!part || part % words_ahead(b) == 0) tile.ahead = lines_after(b, j, end, part);
            tile.depth = least(DEPTH, b->words - part);
            tile.is_first = !part;
            pack_panel(b, panel, j, n, part, tile.depth);
            for (int64_t r = 0; r < b->rows; r += TILE_ROWS) {
                const int64_t rows = least(TILE_ROWS, b->rows - r);
                tile.x = packed_at(b, r, part);
                tile.sums = sums + r * VECTORS;
                const int is_last = part + DEPTH >= b->words;
                if (is_last) fetch_results(b->p, b->first + r, rows, j, n);
                multiply_tile(&tile, b->in_pairs, rows, n);
                if (is_last) finish(b->p, (float *)tile.sums, PANEL, b->first + r, rows, j, n);
            }
        }
    }
    return DONE;
}

int multiply_many_rows(const Product *p, int64_t threads) {
    Block b = {p, is_in_pairs(p)};
    b.words = parts(p->k, LANES << b.in_pairs) * LANES;
    const int64_t fitting = least(MOST_ROWS, most(128, MOST_WORDS / (b.words + 1) / ROW_UNIT * ROW_UNIT));
    const int64_t blocks = parts(p->rows, fitting), rows = parts(parts(p->rows, blocks), ROW_UNIT) * ROW_UNIT;
    const int64_t n = least(PANEL, p->n), k = least(words_ahead(&b) << b.in_pairs, p->k);
    Prefetch first = p->quantized ? codes_of(p->quantized, 0, n, 1) : lines_of(&p->w, 0, n, 0, k, 1);
    prefetch(&first);
    if (!(b.packed = allocate(rows * b.words))) return NO_MEMORY;
    for (; b.first < p->rows; b.first += rows) {
        b.rows = least(rows, p->rows - b.first);
        const int64_t packers = threads_for(b.rows * b.words, threads);
        in_parallel(packers, packers, pack_rows, &b);
        in_parallel(threads, threads, multiply_panels, &b);
    }
    free(b.packed);
    return DONE;
}
