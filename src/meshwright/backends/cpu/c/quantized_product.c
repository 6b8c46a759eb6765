/* Products with a quantized weight. Of a few rows, they read it once and never write its values down. */

#include "product.h"
#include "quantized.h"

enum {
    IN_TILE = TILE / LANES,
    MOST_VECTORS = 4,
    ROWS_AT_ONCE = REGISTERS / 4,
    AHEAD = 1024, /* the bytes of each stream that are asked for before their turn */
};

typedef struct {
    Product p;        /* x is dense, and by place */
    const float *sum; /* of one row of x: for each word, from the start of its group up to its end */
} Job;

/* The first row of each of the vectors that are multiplied together. Their tiles lie `gap` rows apart. */
INLINE int64_t first_row(int64_t j, int64_t gap, int vector) {
    return j + vector / IN_TILE * gap + vector % IN_TILE * LANES;
}

INLINE Codes fetched(int kind, const Quantized *q, int64_t j, int64_t word, int vector) {
    const Codes codes = codes_at(kind, q, j, word);
    if (vector % IN_TILE) return codes;
    __builtin_prefetch(codes.bytes + AHEAD);
    if (kind >= EIGHT_BITS) __builtin_prefetch(codes.bytes + AHEAD + LINE);
    return codes;
}

/* The levels of a group are summed first, and scaled once. */
INLINE void one_row(int kind, const Job *job, const Quantized *q, const Table *table, int64_t j, int64_t gap) {
    const float *x = (const float *)job->p.x.data;
    Floats sums[MOST_VECTORS] = {0};
    for (int64_t word = 0; word < q->words;) {
        const int32_t group = q->groups[word];
        Floats terms[MOST_VECTORS] = {0};
        do {
            Codes codes[MOST_VECTORS];
            UNROLLED EACH(v, MOST_VECTORS) codes[v] = fetched(kind, q, first_row(j, gap, v), word, v);
            UNROLLED EACH(i, WORD) UNROLLED EACH(v, MOST_VECTORS) {
                terms[v] = plus_product(terms[v], next_level(kind, &codes[v], table), splat(x[word * WORD + i]));
                KEEP_IN_REGISTER(terms[v]);
            }
        } while (++word < q->words && q->groups[word] == group);
        UNROLLED EACH(v, MOST_VECTORS) {
            const Scaling scaling = scaling_of(kind, q, first_row(j, gap, v), group);
            sums[v] = plus_product(sums[v], terms[v], scaling.step);
            if (job->sum) sums[v] = plus_product(sums[v], -scaling.offset, splat(job->sum[word - 1]));
        }
    }
    float results[MOST_VECTORS * LANES];
    UNROLLED EACH(v, MOST_VECTORS) store(results, FLOAT32, v * LANES, sums[v]);
    EACH(v, gap ? MOST_VECTORS : IN_TILE) {
        const int64_t first = first_row(j, gap, v);
        finish(&job->p, results + v * LANES, 0, 0, 1, first, most(0, least(LANES, q->rows - first)));
    }
}

/* The vectors of rows of the weight from j and from `other`. */
INLINE void some_rows(int kind, const Product *p, const Quantized *q, const Table *table, int rows, int64_t r,
                      int64_t j, int64_t other) {
    const float *x[ROWS_AT_ONCE];
    UNROLLED EACH(each, rows) x[each] = (const float *)p->x.data + least(r + each, p->rows - 1) * p->x.stride;
    Floats sums[ROWS_AT_ONCE][2] = {0};
    for (int64_t word = 0; word < q->words;) {
        const int32_t group = q->groups[word];
        const Scaling scaling[2] = {scaling_of(kind, q, j, group), scaling_of(kind, q, other, group)};
        do {
            Codes codes[2] = {fetched(kind, q, j, word, 0), fetched(kind, q, other, word, 1)};
            _Pragma("GCC unroll 2") for (int64_t i = word * WORD; i < (word + 1) * WORD; i++) {
                Floats w[2];
                UNROLLED EACH(v, 2) w[v] =
                    plus_product(-scaling[v].offset, next_level(kind, &codes[v], table), scaling[v].step);
                UNROLLED EACH(each, rows) UNROLLED EACH(v, 2) sums[each][v] =
                    plus_product(sums[each][v], w[v], splat(x[each][i]));
            }
        } while (++word < q->words && q->groups[word] == group);
    }
    float results[2][ROWS_AT_ONCE * LANES];
    UNROLLED EACH(each, rows) UNROLLED EACH(v, 2) store(results[v], FLOAT32, each * LANES, sums[each][v]);
    const int64_t own = least(rows, p->rows - r);
    finish(p, results[0], LANES, r, own, j, most(0, least(LANES, q->rows - j)));
    if (other != j) finish(p, results[1], LANES, r, own, other, most(0, least(LANES, q->rows - other)));
}

/* The tiles from row `first` to row `end`, in several streams. With a gap of 0 the streams are one. */
INLINE void multiply_as(int kind, const Job *job, const Quantized *q, int64_t first, int64_t end) {
    const Table table = table_of(kind, q);
    const int64_t rows = job->p.rows, streams = rows == 1 ? MOST_VECTORS / IN_TILE : parts(2, IN_TILE);
    const int64_t apart = (end - first) / TILE / streams * TILE;
    for (int64_t j = first; j < end; j += TILE) {
        if (j == first + apart && (j = first + apart * streams) == end) break;
        const int64_t gap = j < first + apart ? apart : 0;
        if (rows == 1) one_row(kind, job, q, &table, j, gap);
        else for (int v = 0; v < IN_TILE; v += 2) for (int64_t r = 0; r < rows; r += ROWS_AT_ONCE) {
            const int64_t own = first_row(j, gap, v), other = first_row(j, gap, v + 1);
            if (rows - r > ROWS_AT_ONCE / 2) some_rows(kind, &job->p, q, &table, ROWS_AT_ONCE, r, own, other);
            else some_rows(kind, &job->p, q, &table, ROWS_AT_ONCE / 2, r, own, other);
        }
    }
}

static int multiply_share(const void *given, int64_t index, int64_t count) {
    const Job *job = given;
    const Quantized q = *job->p.quantized;
    const int64_t all = parts(q.rows, TILE) * TILE;
    FOR_KIND(kind_of(&q), multiply_as, job, &q, share(all, TILE, index, count), share(all, TILE, index + 1, count))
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

/* Of the weight's own `Matrix`, only the dtype counts: that to which many rows may be rounded. */
int mw_multiply_quantized(const Product *given, const Quantized *all, int64_t expert, int64_t threads) {
    const Quantized q = of_expert(all, expert);
    const int64_t rows = given->rows, places = q.words * WORD;
    if (!rows) return DONE;
    Job job = {*given};
    job.p.quantized = &q, job.p.n = q.rows, job.p.k = places;
    threads = threads_for(q.rows * places * parts(rows, FEW_ROWS), threads);
    const int is_few = rows <= FEW_ROWS;
    const int is_placed = !q.order && given->x.step == 1 && (given->x.dtype == FLOAT32 || !is_few);
    const int64_t needed = places + !is_placed * rows * places;
    float small[2048], *memory = needed > 2048 ? allocate(needed) : small;
    if (!memory) return NO_MEMORY;
    if (!is_placed) {
        place_rows(given, &q, memory + places, memory);
        job.p.x = dense(memory + places, places);
    }
    if (rows == 1 && has_offsets(kind_of(&q), &q)) {
        sum_groups(&q, (const float *)job.p.x.data, memory);
        job.sum = memory;
    }
    const int status =
        is_few ? in_parallel(threads, threads, multiply_share, &job) : multiply_many_rows(&job.p, threads);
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
