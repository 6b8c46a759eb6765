/* The values of a quantized weight: for a panel of many_rows.c, as a block of rows, and as an embedding. */

#include "product.h"
#include "quantized.h"

Quantized of_expert(const Quantized *q, int64_t expert) {
    Quantized own = *q;
    const int64_t rows = expert * parts(q->rows, TILE) * TILE;
    own.codes += rows * q->words * (q->kind >= EIGHT_BITS ? WORD : 4);
    if (q->high) own.high += rows * q->words * (q->kind == SIX_BITS ? 2 : 1);
    own.scales += rows * q->block_count * width(q->scale_dtype);
    if (q->minima) own.minima += rows * q->block_count * width(FLOAT16);
    if (q->zeros) own.zeros += rows * q->group_count;
    if (q->subscales) own.subscales += rows * q->group_count;
    own.groups += expert * q->words;
    if (q->order) own.order += expert * q->words * WORD;
    return own;
}

INLINE void expand_as(int kind, const Quantized *q, int64_t j, int64_t word, int64_t end, Floats *to,
                      int64_t apart) {
    const Table table = table_of(kind, q);
    while (word < end) {
        const int32_t group = q->groups[word];
        const Scaling scaling = scaling_of(kind, q, j, group);
        for (; word < end && q->groups[word] == group; word++) {
            Codes codes = codes_at(kind, q, j, word);
            UNROLLED for (int i = 0; i < WORD; i++, to += apart)
                *to = plus_product(-scaling.offset, next_level(kind, &codes, &table), scaling.step);
        }
    }
}

void expand(const Quantized *given, int64_t j, int64_t first, int64_t words, Floats *to, int64_t apart) {
    const Quantized q = *given; /* or every store would oblige the compiler to read it again */
    const int64_t held = most(0, least(words, q.words - first));
    FOR_KIND(kind_of(&q), expand_as, &q, j, first, first + held, to, apart)
    for (int64_t i = held * WORD; i < words * WORD; i++) to[i * apart] = splat(0);
}

enum { PLACES = 16 };

/* Writes the rows from `first` to `end` of the vector of rows from j. Row `first` goes to row r of `out`. */
static void write_rows(const Quantized *q, int64_t j, int64_t first, int64_t end, const Matrix *out,
                       int64_t r) {
    const int64_t places = q->words * WORD;
    for (int64_t place = 0; place < places; place += PLACES) {
        Floats v[PLACES];
        expand(q, j, place / WORD, PLACES / WORD, v, 1);
        for (int64_t part = 0; part < least(PLACES, places - place); part += LANES) {
            const int64_t i = place + part;
            transpose(v + part);
            for (int64_t each = first; each < end; each++) {
                char *to = element(out, r + each - first, 0);
                const Floats values = v[part + each - j];
                if (!q->order) store_some(to, out->dtype, i, 1, places - i, values);
                else EACH(lane, least(LANES, places - i)) if (q->order[i + lane] >= 0)
                    scatter(to, out->dtype, q->order[i + lane], 1, 1, splat(values[lane]));
            }
        }
    }
}

typedef struct {
    Quantized q;
    Matrix out;
    int64_t first, rows;
} Rows;

static int write_share(const void *job, int64_t index, int64_t count) {
    const Rows *all = job;
    const int64_t end = all->first + share(all->rows, LANES, index + 1, count);
    for (int64_t j = all->first + share(all->rows, LANES, index, count); j < end; j += LANES)
        write_rows(&all->q, j, j, least(j + LANES, end), &all->out, j - all->first);
    return DONE;
}

/* Into a matrix whose rows are dense. `first` begins a tile. */
void mw_dequantize(const Quantized *q, const Matrix *out, int64_t expert, int64_t first, int64_t rows,
                   int64_t threads) {
    const Rows all = {of_expert(q, expert), *out, first, rows};
    threads = threads_for(rows * q->columns, threads);
    in_parallel(threads, threads, write_share, &all);
}

/* As `lookup`. The first input is the bytes of a `Quantized`, and the result is dense. */
INSTRUCTION(quantized_lookup) {
    const Quantized *q = (const Quantized *)it->in[0]->data;
    const Tensor *ids = it->in[1], *out = it->out;
    EACH(i, out->shape[0]) EACH(j, out->shape[1]) EACH(k, out->shape[2]) {
        const int64_t id = whole_number(ids, i, j, k), own = id - (int64_t)it->number[0];
        const Matrix target = {row(out, i, j, k), out->dtype, 0, 1};
        if (id < 0 || id >= it->number[1]) return BAD_ID;
        if (own < 0 || own >= q->rows) memset(target.data, 0, q->columns * width(out->dtype));
        else write_rows(q, own & -LANES, own, own + 1, &target, 0);
    }
    return DONE;
}
