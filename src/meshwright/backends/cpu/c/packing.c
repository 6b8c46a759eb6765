#include "packing.h"
#include "quantized.h"

INLINE Floats paired(Floats even, Floats odd, int64_t dtype) {
    if (dtype == BFLOAT16) return (Floats)((Bits)even >> 16 | (Bits)odd);
    return (Floats)(bfloat16_bits(even) | bfloat16_bits(odd) << 16);
}

/* Words of a row that lie side by side, from its element `at`. `n` elements are left. */
INLINE Floats words_along(const char *at, int64_t dtype, int in_pairs, int64_t n) {
    if (!in_pairs) return load_some(at, dtype, 0, 1, n);
    if (dtype == BFLOAT16 && n >= 2 * LANES) return load(at, FLOAT32, 0);
    const Floats a = load_some(at, dtype, 0, 1, n), b = load_some(at, dtype, LANES, 1, n - LANES);
    return as_pairs(a, b);
}

/* A square of words, from the element `at` of m, where `rows` rows and `n` elements are left. Zeros fill it
 * up. A vector holds words of one row if `is_along`, and else one word of each row. */
static __attribute__((noinline)) void read_square(Floats v[LANES], const Matrix *m, int in_pairs,
                                                  int is_along, const char *at, int64_t rows, int64_t n) {
    EACH(index, LANES) {
        const int64_t i = index << in_pairs;
        if (m->step == 1) {
            const char *start = at + index * m->stride * width(m->dtype);
            v[index] = index < rows ? words_along(start, m->dtype, in_pairs, n) : splat(0);
            continue;
        }
        v[index] = load_some(at, m->dtype, i * m->step, m->stride, i < n ? rows : 0);
        if (in_pairs) {
            const Floats odd = load_some(at, m->dtype, (i + 1) * m->step, m->stride, i + 1 < n ? rows : 0);
            v[index] = paired(v[index], odd, m->dtype);
        }
    }
    if (is_along != (m->step == 1)) transpose(v);
}

INLINE void pack_row(const Block *b, int64_t dtype, int64_t r) {
    if (r >= parts(b->rows, TILE_ROWS) * TILE_ROWS) return;
    const char *at = element(&b->p->x, b->first + r, 0);
    const int64_t k = r < b->rows ? b->p->k : 0, words = b->words;
    const int in_pairs = MULTIPLIES_PAIRS && b->in_pairs;
    for (int64_t part = 0; part < words; part += DEPTH) {
        Floats *to = (Floats *)packed_at(b, r, part);
        for (int64_t word = part; word < least(words, part + DEPTH); word += LANES, to += TILE_ROWS) {
            const int64_t i = word << in_pairs;
            *to = words_along(at + i * width(dtype), dtype, in_pairs, k - i);
        }
    }
}

int pack_rows(const void *job, int64_t index, int64_t count) {
    const Block *b = job;
    const Matrix *x = &b->p->x;
    const int64_t first = share(b->rows, ROW_UNIT, index, count);
    const int64_t groups =
        parts(share(b->rows, ROW_UNIT, index + 1, count) - first, ROW_UNIT) * ROW_UNIT / LANES;
    const int64_t columns = b->words / LANES;
    if (x->step == 1) {
        for (int64_t r = first; r < first + groups * LANES; r++) {
            if (x->dtype == FLOAT32) pack_row(b, FLOAT32, r);
            else if (x->dtype == BFLOAT16) pack_row(b, BFLOAT16, r);
            else pack_row(b, FLOAT16, r);
        }
        return DONE;
    }
    EACH(square, groups * columns) {
        const int64_t r = first + square % groups * LANES, word = square / groups * LANES;
        const int64_t i = word << b->in_pairs;
        Floats v[LANES];
        read_square(v, x, b->in_pairs, 1, element(x, b->first + r, i), b->rows - r, b->p->k - i);
        UNROLLED EACH(each, LANES) *(Floats *)packed_at(b, r + each, word) = v[each];
    }
    return DONE;
}

/* A whole square whose rows lie `apart` bytes apart, transposed. Each pair may be parted into two floats. */
INLINE void pack_square(Floats *to, const char *at, int64_t apart, int64_t dtype, int is_parted) {
    Floats v[LANES];
    UNROLLED EACH(r, LANES) {
        v[r] = load(at, dtype, 0);
        at += apart;
        __asm__("" : "+r"(at)); /* or the compiler keeps an address for each row, and runs out of registers */
    }
    transpose(v);
    UNROLLED EACH(word, LANES) {
        if (is_parted) {
            to[2 * word * VECTORS] = (Floats)((Bits)v[word] << 16);
            to[(2 * word + 1) * VECTORS] = (Floats)((Bits)v[word] & 0xFFFF0000);
        } else to[word * VECTORS] = v[word];
    }
}

INLINE void pack_panel_as(const Block *b, int64_t dtype, int in_pairs, Floats *panel, int64_t j, int64_t n,
                          int64_t part, int64_t depth) {
    const Matrix w = b->p->w;
    const int64_t k = b->p->k;
    /* Pairs are transposed in half the moves, so they are parted afterwards. */
    const int is_parted = dtype == BFLOAT16 && !in_pairs;
    EACH(vector, parts(n, LANES)) for (int64_t word = 0; word < depth;) {
        const int64_t i = (part + word) << in_pairs, rows = n - vector * LANES;
        const char *at = w.data + ((j + vector * LANES) * w.stride + i * w.step) * width(dtype);
        Floats *to = panel + word * VECTORS + vector;
        if (rows < LANES || k - i < LANES << (in_pairs || is_parted) || (w.step != 1 && w.stride != 1)) {
            Floats edge[LANES];
            read_square(edge, &w, in_pairs, 0, at, rows, k - i);
            EACH(each, LANES) to[each * VECTORS] = edge[each];
        } else if (w.step != 1) {
            UNROLLED EACH(each, LANES) {
                Floats words = load(at, dtype, (each << in_pairs) * w.step);
                if (in_pairs) words = paired(words, load(at, dtype, (2 * each + 1) * w.step), dtype);
                to[each * VECTORS] = words;
            }
        } else {
            pack_square(to, at, w.stride * width(dtype), dtype == FLOAT16 ? dtype : FLOAT32, is_parted);
            word += is_parted * LANES;
        }
        word += LANES;
    }
}

static void expand_panel(const Block *b, Floats *panel, int64_t j, int64_t n, int64_t part, int64_t depth) {
    EACH(vector, parts(n, LANES)) {
        const int64_t first = j + vector * LANES;
        if (!(MULTIPLIES_PAIRS && b->in_pairs)) {
            expand(b->p->quantized, first, part / WORD, parts(depth, WORD), panel + vector, VECTORS);
            continue;
        }
        Floats values[2 * DEPTH];
        expand(b->p->quantized, first, 2 * part / WORD, 2 * depth / WORD, values, 1);
        EACH(word, depth)
            panel[word * VECTORS + vector] = paired(values[2 * word], values[2 * word + 1], FLOAT32);
    }
}

void pack_panel(const Block *b, Floats *panel, int64_t j, int64_t n, int64_t part, int64_t depth) {
    if (b->p->quantized) expand_panel(b, panel, j, n, part, depth);
    else if (b->p->w.dtype == FLOAT32) pack_panel_as(b, FLOAT32, 0, panel, j, n, part, depth);
    else if (b->p->w.dtype == FLOAT16) pack_panel_as(b, FLOAT16, 0, panel, j, n, part, depth);
    else if (MULTIPLIES_PAIRS && b->in_pairs) pack_panel_as(b, BFLOAT16, 1, panel, j, n, part, depth);
    else pack_panel_as(b, BFLOAT16, 0, panel, j, n, part, depth);
}
