/* Products with a quantized weight. Of a few rows, they read it once and never write its values down. */

#include "tile_streams.h"

enum { ROWS_AT_ONCE = REGISTERS / 16, MOST_ROWS = 4 };

typedef struct {
    Product p;         /* x is dense, and by place */
    const float *sums; /* of x, by row and word: from the start of the word's group up to the word's end */
} Job;

/* For `rows` rows of x from r. The levels of a group are summed first, and scaled once. */
INLINE void dots(int kind, const Job *job, const Quantized *q, const Table *table, int rows, int64_t r,
                 int64_t j, int64_t gap) {
    const int64_t stride = job->p.x.stride;
    const float *x = (const float *)job->p.x.data + r * stride;
    Floats sums[ROWS_AT_ONCE][VECTORS] = {0};
    for (int64_t word = 0; word < q->words;) {
        const int32_t group = q->groups[word];
        Floats terms[ROWS_AT_ONCE][VECTORS] = {0};
        do {
            Codes codes[VECTORS];
            UNROLLED EACH(v, VECTORS) codes[v] = fetched(kind, q, first_row(j, gap, v), word, v);
            UNROLLED EACH(i, WORD) UNROLLED EACH(v, VECTORS) {
                const Floats level = next_level(kind, &codes[v], table);
                UNROLLED EACH(each, rows) {
                    const Floats given = splat(x[each * stride + word * WORD + i]);
                    terms[each][v] = plus_product(terms[each][v], level, given);
                    KEEP_IN_REGISTER(terms[each][v]);
                }
            }
        } while (++word < q->words && q->groups[word] == group);
        UNROLLED EACH(v, VECTORS) {
            if (v % IN_TILE == 0) fetch_scaling(q, first_row(j, gap, v), group);
            const Scaling scaling = scaling_of(kind, q, first_row(j, gap, v), group);
            UNROLLED EACH(each, rows) {
                Floats *sum = &sums[each][v];
                *sum = plus_product(*sum, terms[each][v], scaling.step);
                const int64_t last = (r + each) * q->words + word - 1;
                if (job->sums) *sum = plus_product(*sum, -scaling.offset, splat(job->sums[last]));
            }
        }
    }
    float results[VECTORS][ROWS_AT_ONCE * LANES];
    UNROLLED EACH(each, rows) UNROLLED EACH(v, VECTORS)
        store(results[v], FLOAT32, each * LANES, sums[each][v]);
    finish_vectors(&job->p, results[0], ROWS_AT_ONCE * LANES, r, rows, j, gap);
}

INLINE void multiply_as(int kind, const Job *job, const Quantized *q, Streams at) {
    const Table table = table_of(kind, q);
    while (advance(&at)) {
        int64_t r = 0;
        for (; r + ROWS_AT_ONCE <= job->p.rows; r += ROWS_AT_ONCE)
            dots(kind, job, q, &table, ROWS_AT_ONCE, r, at.j, at.gap);
        if (ROWS_AT_ONCE > 1 && r < job->p.rows) dots(kind, job, q, &table, 1, r, at.j, at.gap);
    }
}

static int multiply_share(const void *given, int64_t index, int64_t count) {
    const Job *job = given;
    const Quantized q = *job->p.quantized;
    FOR_KIND(kind_of(&q), multiply_as, job, &q, streams_of(&q, index, count))
    return DONE;
}

static void sum_groups(const Quantized *q, const float *x, float *sum) {
    EACH(word, q->words) {
        const float *own = x + word * WORD;
        sum[word] = ((own[0] + own[4]) + (own[1] + own[5])) + ((own[2] + own[6]) + (own[3] + own[7]));
        if (word && q->groups[word] == q->groups[word - 1]) sum[word] += sum[word - 1];
    }
}

/* The rows of x as floats, by place. `spare` has room for a row. */
static void place_rows(const Product *p, const Quantized *q, float *to, float *spare) {
    const int64_t places = q->words * WORD;
    for (int64_t r = 0; r < p->rows; r++, to += places) {
        convert(q->order ? spare : to, FLOAT32, 1, element(&p->x, r, 0), p->x.dtype, p->x.step, q->columns);
        if (q->order) EACH(i, places) to[i] = q->order[i] < 0 ? 0 : spare[q->order[i]];
    }
}

/* `spare` has room for a row. */
static int multiply_few(const Product *p, float *spare, int64_t threads) {
    const Quantized *q = p->quantized;
#if MULTIPLIES_BYTES
    if (q->kind == FOUR_BITS) return multiply_nibbles(p, threads);
#endif
    const Job job = {*p, has_offsets(kind_of(q), q) ? spare : NULL};
    if (job.sums) EACH(r, p->rows) sum_groups(q, (const float *)element(&p->x, r, 0), spare + r * q->words);
    return in_parallel(threads, threads, multiply_share, &job);
}

static int multiply_many(const Product *p, int64_t threads) {
#if MULTIPLIES_SHORTS
    const Quantized *q = p->quantized;
    if (p->w.dtype != FLOAT32 && q->kind != CODEBOOK && q->kind != E4M3 && !q->minima)
        return multiply_integers(p, threads);
#endif
    return multiply_many_rows(p, threads);
}

/* Of the weight's own `Matrix`, only the dtype counts: that to which many rows may be rounded. */
int mw_multiply_quantized(const Product *given, const Quantized *all, int64_t expert, int64_t threads) {
    const Quantized q = of_expert(all, expert);
    const int64_t rows = given->rows, places = q.words * WORD;
    if (!rows) return DONE;
    Product p = *given;
    p.quantized = &q, p.n = q.rows, p.k = places;
    threads = threads_for(q.rows * places * parts(rows, FEW_ROWS), threads);
    const int is_few = rows <= MOST_ROWS;
    const int is_placed = !q.order && given->x.step == 1 && (given->x.dtype == FLOAT32 || !is_few);
    const int64_t needed = places + !is_placed * rows * places;
    float small[2048], *memory = needed > 2048 ? allocate(needed) : small;
    if (!memory) return NO_MEMORY;
    if (!is_placed) {
        place_rows(given, &q, memory + places, memory);
        p.x = dense(memory + places, places);
    }
    const int status = is_few ? multiply_few(&p, memory, threads) : multiply_many(&p, threads);
    if (memory != small) free(memory);
    return status;
}

/* As `product`. The second input is the bytes of a `Quantized`, and `number[0]` the model's dtype. */
INSTRUCTION(quantized_product) {
    const Tensor *x = it->in[0], *bias = it->in[2], *y = it->out;
    const Quantized *q = (const Quantized *)it->in[1]->data;
    Product p = {.rows = count_rows(y), .w.dtype = it->number[0]};
    p.x = (Matrix){x->data, x->dtype, q->columns, 1};
    p.y = (Matrix){y->data, y->dtype, q->rows, 1};
    if (bias) p.start = (Matrix){bias->data, bias->dtype, 0, step_of(bias, 3)};
    return mw_multiply_quantized(&p, q, 0, machine->threads);
}
