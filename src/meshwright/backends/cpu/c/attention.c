/* Attention, over dense keys and values or over pages.
 *
 * A block is some queries of one request, with all the heads that share a KV head. It reads that head once.
 */

#include "functions.h"
#include "product.h"

enum { BLOCK_ROWS = 96 };

/* The keys or the values of one head. Dense ones are a single page. */
typedef struct {
    Matrix first_page; /* a row for each place */
    int64_t page_size, page_stride;
    const Tensor *table;
    int64_t request;
} Pages;

typedef struct {
    const Tensor *query, *out, *mask, *sinks; /* by sample, head and place */
    int64_t sample, first_head, heads, first_place, places;
    int64_t starts[BLOCK_ROWS], ends[BLOCK_ROWS]; /* the keys that each place may see */
    Pages keys, values;
    float scale, softcap;
} Block;

/* How many places from `place` up to `end` lie evenly in memory: the rest of its page, and the pages that follow
 * it there. Small pages then cost a long request no more products than large ones. */
static int64_t run_from(const Pages *pages, int64_t place, int64_t end) {
    const int64_t size = pages->page_size, first = place / size;
    int64_t next = first + 1;
    if (next * size < end && pages->page_stride == size * pages->first_page.stride) {
        const int64_t offset = whole_number(pages->table, 0, pages->request, first) - first;
        while (next * size < end && whole_number(pages->table, 0, pages->request, next) == offset + next) next++;
    }
    return least(end, next * size) - place;
}

/* From `place` to the end of its run. */
static Matrix rows_from(const Pages *pages, int64_t place) {
    Matrix m = pages->first_page;
    const int64_t page =
        pages->table ? whole_number(pages->table, 0, pages->request, place / pages->page_size) : 0;
    m.data += (page * pages->page_stride + place % pages->page_size * m.stride) * width(m.dtype);
    return m;
}

/* Turns the `n` scores of the keys from `first` into weights. Returns their sum. */
static float soften(const Block *b, float *scores, int64_t first, int64_t n, int64_t head, int64_t place) {
    const int64_t start = b->starts[place] - first, end = b->ends[place] - first;
    const Tensor *mask = b->mask;
    const char *masks = mask ? row(mask, b->sample, head, b->first_place + place) : NULL;
    const float sink =
        b->sinks ? gather(b->sinks->data, b->sinks->dtype, head * b->sinks->stride[3], 1, 1)[0] : -INFINITY;
    Floats tops = splat(-INFINITY), sums = {0};
    for (int64_t i = 0; i < n; i += LANES) {
        const Words is_seen = first_lanes(end - i) & ~first_lanes(start - i);
        Floats x = where(is_seen, load(scores, FLOAT32, i), splat(0)) * b->scale;
        if (b->softcap) x = hyperbolic_tangent(x / b->softcap) * b->softcap;
        if (mask) {
            const int64_t step = step_of(mask, 3);
            const Floats own = load_some(masks, mask->dtype, (first + i) * step, step, n - i);
            if (mask->dtype == BOOL) x += where(own == 0.0f, splat(-INFINITY), splat(0));
            else x += own;
        }
        x = where(is_seen, x, splat(-INFINITY));
        store(scores, FLOAT32, i, x);
        tops = larger(tops, x);
    }
    float top = largest(larger(tops, splat(sink)));
    top = top == -INFINITY ? 0 : top; /* as in torch, a query that may see no key gives zeros */
    for (int64_t i = 0; i < n; i += LANES) {
        const Floats weights = exponential(load(scores, FLOAT32, i) - top);
        store(scores, FLOAT32, i, weights);
        sums += weights;
    }
    return total(sums) + (b->sinks ? expf(sink - top) : 0);
}

static int attend(const Block *b) {
    int64_t first = b->starts[0], end = b->ends[0];
    EACH(place, b->places) first = least(first, b->starts[place]), end = most(end, b->ends[place]);
    const int64_t rows = b->heads * b->places, depth = b->query->shape[3], out_depth = b->out->shape[3];
    const int64_t n = most(0, end - first), room = parts(n, LANES) * LANES;
    float *scores = allocate(rows * (room + depth + out_depth + 1));
    if (!scores) return NO_MEMORY;
    float *queries = scores + rows * room, *mixed = queries + rows * depth, *sums = mixed + rows * out_depth;
    EACH(h, b->heads) EACH(place, b->places) {
        const char *query = row(b->query, b->sample, b->first_head + h, b->first_place + place);
        convert(queries + (h * b->places + place) * depth, FLOAT32, 1, query, b->query->dtype,
                b->query->stride[3], depth);
    }

    int64_t status = DONE;
    for (int64_t at = first, size; at < end; at += size) {
        size = run_from(&b->keys, at, end);
        const Product p = {dense(queries, depth),
                           rows_from(&b->keys, at),
                           {0},
                           dense(scores + at - first, room),
                           rows,
                           size,
                           depth};
        status = most(status, mw_multiply(&p, 1));
    }
    EACH(h, b->heads) EACH(place, b->places) {
        const int64_t r = h * b->places + place;
        sums[r] = soften(b, scores + r * room, first, n, b->first_head + h, place);
    }
    memset(mixed, 0, rows * out_depth * sizeof(float));
    for (int64_t at = first, size; at < end; at += size) {
        size = run_from(&b->values, at, end);
        const Matrix values = rows_from(&b->values, at), y = dense(mixed, out_depth);
        const Matrix columns = {values.data, values.dtype, values.step, values.stride};
        const Product p = {dense(scores + at - first, room),
                           columns,
                           at > first ? y : (Matrix){0},
                           y,
                           rows,
                           out_depth,
                           size,
                           1};
        status = most(status, mw_multiply(&p, 1));
    }

    EACH(h, b->heads) EACH(place, b->places) {
        const int64_t r = h * b->places + place;
        const float inverse = sums[r] == 0 ? 0 : 1 / sums[r];
        EACH(i, out_depth) mixed[r * out_depth + i] *= inverse;
        char *out = row(b->out, b->sample, b->first_head + h, b->first_place + place);
        convert(out, b->out->dtype, b->out->stride[3], mixed + r * out_depth, FLOAT32, 1, out_depth);
    }
    free(scores);
    return status;
}

INLINE int64_t places_in_a_block(int64_t heads) { return most(1, BLOCK_ROWS / heads); }

/* Dense */

static Pages one_page(const Tensor *t, int64_t sample, int64_t head) {
    return (Pages){{row(t, sample, head, 0), t->dtype, t->stride[2], t->stride[3]}, t->shape[2]};
}

/* Leaves out the keys at the end that a mask of booleans hides from every place. */
static void trim(Block *b) {
    const Tensor *mask = b->mask;
    if (!mask || mask->dtype != BOOL || step_of(mask, 1) || b->places == 1) return;
    EACH(place, b->places) {
        const char *is_seen = row(mask, b->sample, 0, b->first_place + place);
        while (b->ends[place] && !is_seen[(b->ends[place] - 1) * step_of(mask, 3)]) b->ends[place]--;
    }
}

static int attend_densely(const void *job, int64_t index, int64_t count __attribute__((unused))) {
    const Instruction *it = job;
    const Tensor *query = it->in[0], *keys = it->in[1];
    const int64_t heads = query->shape[1] / keys->shape[1], places = places_in_a_block(heads);
    const int64_t blocks = parts(query->shape[2], places), head = index / blocks % keys->shape[1];
    Block b = {query,
               it->out,
               it->in[3],
               NULL,
               index / blocks / keys->shape[1],
               head * heads,
               heads,
               index % blocks * places};
    b.places = least(places, query->shape[2] - b.first_place);
    EACH(i, b.places)
        b.ends[i] = it->number[1] ? least(keys->shape[2], b.first_place + i + 1) : keys->shape[2];
    b.keys = one_page(keys, b.sample, head);
    b.values = one_page(it->in[2], b.sample, head);
    b.scale = it->number[0];
    trim(&b);
    return attend(&b);
}

/* Of queries, keys, values and perhaps a mask, with the scale `number[0]`. `number[1]` makes it causal. */
INSTRUCTION(attention) {
    const Tensor *query = it->in[0], *keys = it->in[1];
    const int64_t blocks = parts(query->shape[2], places_in_a_block(query->shape[1] / keys->shape[1]));
    const int64_t threads = threads_for(count(keys) * query->shape[2], machine->threads);
    return in_parallel(threads, query->shape[0] * keys->shape[1] * blocks, attend_densely, it);
}

/* Paged. backends/paged_attention.py describes the inputs. */

enum { QUERY, KEY, VALUE, KEY_PAGES, VALUE_PAGES, TABLE, SLOTS, STARTS, POSITIONS, REQUESTS, SINKS };

typedef struct {
    const Instruction *it;
    Tensor query, out; /* with the tokens as the places of one sample */
    int64_t *firsts;   /* the first token of each block, and then the end */
} Paged;

INLINE int64_t of_token(const Instruction *it, int input, int64_t token) {
    return it->in[input] ? whole_number(it->in[input], 0, 0, token) : token;
}

static Tensor by_head(const Tensor *t) {
    return (Tensor){t->data,
                    t->dtype,
                    {1, t->shape[2], t->shape[1], t->shape[3]},
                    {0, t->stride[2], t->stride[1], t->stride[3]}};
}

static Pages pages_of(const Instruction *it, int input, int64_t head, int64_t request) {
    const Tensor *t = it->in[input];
    return (Pages){{row(t, 0, 0, head), t->dtype, t->stride[1], t->stride[3]},
                   t->shape[1],
                   t->stride[0],
                   it->in[TABLE],
                   request};
}

static int attend_to_pages(const void *job, int64_t index, int64_t count __attribute__((unused))) {
    const Paged *paged = job;
    const Instruction *it = paged->it;
    const Tensor *pages = it->in[KEY_PAGES], *table = it->in[TABLE];
    const int64_t heads = paged->query.shape[1] / pages->shape[2], head = index % pages->shape[2];
    const int64_t *first = paged->firsts + index / pages->shape[2], request = of_token(it, REQUESTS, *first);
    Block b = {&paged->query, &paged->out, NULL,   it->in[SINKS],    0,
               head * heads,  heads,       *first, first[1] - *first};
    if (request < 0 || request >= table->shape[2]) return BAD_PAGE;
    int64_t start = INT64_MAX, end = 0;
    EACH(i, b.places) {
        b.starts[i] = most(0, of_token(it, STARTS, *first + i));
        b.ends[i] = least(of_token(it, POSITIONS, *first + i) + 1, table->shape[3] * pages->shape[1]);
        start = least(start, b.starts[i]), end = most(end, b.ends[i]);
    }
    for (int64_t column = start / pages->shape[1]; column * pages->shape[1] < end; column++)
        if ((uint64_t)whole_number(table, 0, request, column) >= (uint64_t)pages->shape[0]) return BAD_PAGE;
    b.keys = pages_of(it, KEY_PAGES, head, request);
    b.values = pages_of(it, VALUE_PAGES, head, request);
    b.scale = it->number[0];
    b.softcap = it->number[1];
    return attend(&b);
}

static int write_pages(const Instruction *it, const Tensor *pages, const Tensor *new) {
    EACH(token, new->shape[1]) {
        const int64_t slot = of_token(it, SLOTS, token), size = pages->shape[1];
        if (slot < 0 || slot >= pages->shape[0] * size) return BAD_PAGE;
        EACH(head, new->shape[2]) {
            char *target = row(pages, slot / size, slot % size, head);
            convert(target, pages->dtype, pages->stride[3], row(new, 0, token, head), new->dtype,
                    new->stride[3], new->shape[3]);
        }
    }
    return DONE;
}

/* With the scale `number[0]`, and the soft cap `number[1]` unless that is 0. */
INSTRUCTION(paged_attention) {
    if (write_pages(it, it->in[KEY_PAGES], it->in[KEY]) ||
        write_pages(it, it->in[VALUE_PAGES], it->in[VALUE]))
        return BAD_PAGE;
    const int64_t tokens = it->in[QUERY]->shape[1], kv_heads = it->in[KEY]->shape[2];
    const int64_t places = places_in_a_block(it->in[QUERY]->shape[2] / kv_heads);
    const Paged paged = {it, by_head(it->in[QUERY]), by_head(it->out),
                         malloc((tokens + 1) * sizeof(int64_t))};
    if (!paged.firsts) return NO_MEMORY;
    int64_t blocks = 0, seen = 0;
    EACH(token, tokens) {
        const int64_t first = blocks ? paged.firsts[blocks - 1] : 0;
        if (!token || token - first == places ||
            of_token(it, REQUESTS, token) != of_token(it, REQUESTS, first))
            paged.firsts[blocks++] = token;
        seen += of_token(it, POSITIONS, token) - of_token(it, STARTS, token);
    }
    paged.firsts[blocks] = tokens;
    const int64_t threads = threads_for(seen * kv_heads * it->in[KEY]->shape[3], machine->threads);
    const int status = in_parallel(threads, blocks * kv_heads, attend_to_pages, &paged);
    free(paged.firsts);
    return status;
}
