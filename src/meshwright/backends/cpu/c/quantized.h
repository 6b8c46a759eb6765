/* Quantized weights, as quantization/packed.py lays them out and quantization/encoding.py defines them.
 *
 * Their values are computed a vector of rows at a time. */

#pragma once

#include "interpreter.h"

enum { TILE = 16, WORD = 8 };
enum { FOUR_BITS, CODEBOOK, FIVE_BITS, SIX_BITS, EIGHT_BITS, E4M3 };

/* One matrix. Those of further experts follow it in each array but `blocks` and `levels`. */
typedef struct Quantized {
    const uint8_t *codes, *high;
    const char *scales;
    const int8_t *zeros, *subscales;
    const char *minima;
    const float *levels;
    const int32_t *groups, *blocks, *order;
    int64_t kind, scale_dtype, zero, rows, columns, words, group_count, block_count;
} Quantized;

/* Calls `f` with the kind as a constant. */
#define FOR_KIND(kind, f, ...)                                                                               \
    switch (kind) {                                                                                          \
    case FOUR_BITS: f(FOUR_BITS, __VA_ARGS__); break;                                                        \
    case CODEBOOK: f(CODEBOOK, __VA_ARGS__); break;                                                          \
    case FIVE_BITS: f(FIVE_BITS, __VA_ARGS__); break;                                                        \
    case SIX_BITS: f(SIX_BITS, __VA_ARGS__); break;                                                          \
    case EIGHT_BITS: f(EIGHT_BITS, __VA_ARGS__); break;                                                      \
    default: f(E4M3, __VA_ARGS__);                                                                           \
    }

/* Where one instruction looks up 16 floats, that is also the quickest way from four bits to a float. */
INLINE int64_t kind_of(const Quantized *q) { return LANES == 16 && q->kind == FOUR_BITS ? CODEBOOK : q->kind; }

/* The part of the zero point that `next_level` leaves in. */
INLINE float zero_of(int kind, const Quantized *q) {
    return kind == FOUR_BITS || kind == FIVE_BITS || kind == SIX_BITS ? q->zero : 0;
}

INLINE Table table_of(int kind, const Quantized *q) {
    Table table = {0};
    if (kind == CODEBOOK) EACH(i, 16) table.entries[i] = q->levels ? q->levels[i] : i - q->zero;
    return table;
}

/* In an array by tile, entry and row: the index of entry 0 of row j. Entries lie TILE apart. */
INLINE int64_t tiled(int64_t j, int64_t entries) { return (j & -TILE) * entries + (j & (TILE - 1)); }

/* The codes of a word of a vector of rows. */
typedef struct {
    Bits low, high;
    const uint8_t *bytes;
} Codes;

INLINE const uint8_t *codes_address(int kind, const Quantized *q, int64_t j, int64_t word) {
    if (kind >= EIGHT_BITS) return q->codes + tiled(j, q->words * WORD) + word * WORD * TILE;
    return q->codes + (tiled(j, q->words) + word * TILE) * 4;
}

INLINE Codes codes_at(int kind, const Quantized *q, int64_t j, int64_t word) {
    const int64_t at = tiled(j, q->words) + word * TILE;
    Codes codes = {.bytes = codes_address(kind, q, j, word)};
    if (kind < EIGHT_BITS) codes.low = *(const Bits *)codes.bytes;
    if (kind == FIVE_BITS) codes.high = (Bits)WIDEN_BYTES(q->high + at) << 4;
    if (kind == SIX_BITS) codes.high = (Bits)WIDEN_HALVES(q->high + 2 * at) << 4;
    return codes;
}

INLINE Floats from_e4m3(Bits widened) {
    /* Taken for a normal number, a subnormal one is half its value plus 2 to the -7th. */
    const Floats normal = (Floats)(((widened & 0x7F) << 20) + (120 << 23));
    const Floats size = where(normal < 0x1p-6f, normal + normal - 0x1p-6f, normal);
    return (Floats)((Bits)size | (widened & 0x80000000));
}

/* Of a codebook, the bits above the lowest four are left in. */
INLINE Words next_code(int kind, Codes *codes) {
    const Codes now = *codes;
    codes->low >>= 4;
    codes->high >>= kind == SIX_BITS ? 2 : 1;
    codes->bytes += TILE;
    if (kind == CODEBOOK) return (Words)now.low;
    if (kind >= EIGHT_BITS) return (Words)WIDEN_BYTES(now.bytes);
    const uint32_t above = kind == SIX_BITS ? 48 : kind == FIVE_BITS ? 16 : 0;
    return (Words)((now.low & 15) | (now.high & above));
}

INLINE Floats next_level(int kind, Codes *codes, const Table *table) {
    const Words code = next_code(kind, codes);
    if (kind == CODEBOOK) return look_up(table, (Bits)code);
    if (kind == E4M3) return from_e4m3((Bits)code);
    return __builtin_convertvector(code, Floats);
}

/* A value is step * level - offset. */
typedef struct {
    Floats step, offset;
} Scaling;

INLINE int has_offsets(int kind, const Quantized *q) { return zero_of(kind, q) || q->zeros || q->minima; }

INLINE Scaling scaling_of(int kind, const Quantized *q, int64_t j, int64_t group) {
    const int64_t of_block = tiled(j, q->block_count) + q->blocks[group] * TILE;
    const int64_t of_group = tiled(j, q->group_count) + group * TILE;
    const Floats scale = load(q->scales, q->scale_dtype, of_block);
    Scaling found = {scale};
    if (q->subscales) found.step = scale * load(q->subscales, INT8, of_group);
    if (q->minima) found.offset = load(q->minima, FLOAT16, of_block);
    else if (q->zeros) found.offset = scale;
    if (q->zeros) found.offset *= load(q->zeros, INT8, of_group);
    if (zero_of(kind, q)) found.offset = plus_product(found.offset, found.step, splat(zero_of(kind, q)));
    return found;
}

Quantized of_expert(const Quantized *q, int64_t expert);

/* The values in `words` words of the vector of rows from j: a vector for each place, `apart` vectors apart.
 * Places beyond the last word are zeros. */
void expand(const Quantized *q, int64_t j, int64_t first, int64_t words, Floats *to, int64_t apart);
