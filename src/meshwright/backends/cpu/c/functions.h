/* Elementary functions of vectors, to within a few roundings of float32. */

#pragma once

#include "vectors.h"

INLINE Floats magnitude(Floats x) { return (Floats)((Bits)x & 0x7FFFFFFF); }

/* The coefficients begin with that of the highest power. */
#define POLYNOMIAL(x, ...)                                                                                   \
    horner(x, (const float[]){__VA_ARGS__}, sizeof((const float[]){__VA_ARGS__}) / sizeof(float))

INLINE Floats horner(Floats x, const float *coefficients, int count) {
    Floats sum = splat(coefficients[0]);
    UNROLLED EACH(i, count - 1) sum = plus_product(splat(coefficients[i + 1]), sum, x);
    return sum;
}

/* 0 where the result would be subnormal, since arithmetic on such numbers is slow. */
INLINE Floats exponential(Floats given) {
    const Words vanishes = given < -87.0f;
    const Floats x = where(vanishes, splat(0), where(given > 89.0f, splat(89), given));
    /* x is n ln 2 + r. Adding this constant leaves the nearest whole number in the low bits. */
    const Floats shifted = plus_product(splat(0x1.8p23f), x, splat((float)M_LOG2E)), n = shifted - 0x1.8p23f;
    const Floats r = plus_product(plus_product(x, n, splat(-0x1.62e4p-1f)), n, splat(-0x1.7f7d1cp-20f));
    const Floats of_r = POLYNOMIAL(r, 1 / 5040.f, 1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1, 1);
    const Floats power = (Floats)(((Bits)shifted + 127) << 23);
    /* 2 to the 128th is no float, but some of its products are. */
    const Floats result = where(n > 127.0f, of_r * 0x1p127f * 2, of_r * power);
    return where(vanishes, splat(0), result);
}

INLINE Floats hyperbolic_tangent(Floats x) {
    const Floats size = magnitude(x), e = exponential(-2 * size);
    const Floats series = POLYNOMIAL(x * x, 62 / 2835.f, -17 / 315.f, 2 / 15.f, -1 / 3.f, 1);
    return (Floats)((Bits)where(size < 0.3f, size * series, (1 - e) / (1 + e)) | ((Bits)x & 0x80000000));
}

typedef double Doubles __attribute__((vector_size(8 * LANES)));

/* sin(x + quarters * pi / 2), for x below 2 to the 22nd. The remainder of so many half turns needs doubles. */
INLINE Floats sine(Floats x, int quarters) {
    const Doubles wide = __builtin_convertvector(x, Doubles);
    const Doubles turns = wide * M_1_PI + 0.5 * quarters + 0x1.8p52 - 0x1.8p52;
    const Floats r = __builtin_convertvector(wide - (turns - 0.5 * quarters) * M_PI, Floats);
    const Floats series = POLYNOMIAL(r * r, 1 / 6227020800.f, -1 / 39916800.f, 1 / 362880.f, -1 / 5040.f,
                                     1 / 120.f, -1 / 6.f);
    const Bits is_odd = (Bits)(__builtin_convertvector(turns, Floats) + 0x1.8p23f) << 31;
    return (Floats)((Bits)plus_product(r, r * r * r, series) ^ is_odd);
}

/* Abramowitz and Stegun, formula 7.1.26. */
INLINE Floats normal_distribution(Floats x) {
    const Floats z = magnitude(x) * (float)M_SQRT1_2, t = 1 / (1 + 0.3275911f * z);
    const Floats series =
        POLYNOMIAL(t, 1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0);
    const Floats tail = 0.5f * series * exponential(-z * z);
    return where(x < 0.0f, tail, 1 - tail);
}

/* It passes over a lane of `x` that is no number. */
INLINE Floats larger(Floats top, Floats x) { return where(x > top, x, top); }

INLINE float largest(Floats x) {
#define FOLD_LARGER(bit) x = larger(x, SHUFFLE(x, x, PARTNER, bit));
    WIDE_BITS(FOLD_LARGER) FOLD_LARGER(2) FOLD_LARGER(1)
    return x[0];
}
