/* The common functions of float64, by the methods of maths.h with longer series. */

#define ROUNDER 0x1.8p52 /* adding it leaves a whole number in the last bits */
#define LN2_HIGH_F64 0x1.62e42feep-1
#define LN2_LOW_F64 0x1.a39ef35793c76p-33
#define BELOW(a, b) COMPARE_HALVES(f64, a, <, b)

INLINE f64 power_of_two(f64 n) { return (f64)(((u64)(n + ROUNDER) + 1023) << 52); }

/* exp(x) = 2**n * (1 + rest) */
typedef struct { f64 n, rest; } exponential_t;
INLINE exponential_t exponential(f64 x) {
    const f64 n = (x * 1.4426950408889634 + ROUNDER) - ROUNDER;
    const f64 high = x - n * LN2_HIGH_F64, low = n * LN2_LOW_F64, r = high - low, t = r * r;
    const f64 even = 1. / 2 + t * (1. / 24 + t * (1. / 720 + t * (1. / 40320 + t * (1. / 3628800 + t * (1. / 479001600)))));
    const f64 odd = 1. / 6 + t * (1. / 120 + t * (1. / 5040 + t * (1. / 362880 + t * (1. / 39916800 + t * (1. / 6227020800)))));
    return (exponential_t){n, high + (t * (even + r * odd) - low)};
}

/* Scaling in two steps reaches both the subnormals and infinity. */
INLINE f64 exp_f64(f64 x) {
    const b8 vanishes = BELOW(x, splat_f64(-746));
    x = select_f64(vanishes, splat_f64(0), select_f64(BELOW(splat_f64(710), x), splat_f64(710), x));
    const exponential_t e = exponential(x);
    const f64 half = (e.n * 0.5 + ROUNDER) - ROUNDER;
    return select_f64(vanishes, splat_f64(0), (1 + e.rest) * power_of_two(half) * power_of_two(e.n - half));
}

/* From expm1(-2 * |x|), whose two terms do not cancel. */
INLINE f64 tanh_f64(f64 x) {
    const f64 size = abs_f64(x);
    const exponential_t e = exponential(-2 * select_f64(BELOW(splat_f64(20), size), splat_f64(20), size));
    const f64 scale = power_of_two(e.n), part = scale * e.rest;
    const f64 result = abs_f64(((1 - scale) - part) / ((1 + scale) + part));
    return (f64)((u64)result | ((u64)x ^ (u64)size));
}

INLINE f64 log_f64(f64 x) {
    const b8 is_subnormal = BELOW(x, splat_f64(0x1p-1022));
    const u64 bits = (u64)select_f64(is_subnormal, x * 0x1p54, x) + (0x3ff0000000000000 - 0x3fe6a09e667f3bcd);
    const f64 n = (f64)(bits >> 52 | 0x4330000000000000) - select_f64(is_subnormal, splat_f64(0x1p52 + 1077), splat_f64(0x1p52 + 1023));
    const f64 f = (f64)((bits & 0xfffffffffffff) + 0x3fe6a09e667f3bcd) - 1, s = f / (2 + f), t = s * s, u = t * t;
    const f64 odd = 2. / 3 + u * (2. / 7 + u * (2. / 11 + u * (2. / 15 + u * (2. / 19 + u * (2. / 23)))));
    const f64 even = 2. / 5 + u * (2. / 9 + u * (2. / 13 + u * (2. / 17 + u * (2. / 21))));
    const f64 result = n * LN2_HIGH_F64 + (f + (s * (t * odd + u * even - f) + n * LN2_LOW_F64));
    const f64 special = select_f64(BELOW(x, splat_f64(0)), splat_f64(NOT_A_NUMBER), x);
    const b8 is_zero = COMPARE_HALVES(f64, x, ==, splat_f64(0));
    const b8 is_ordinary = BELOW(splat_f64(0), x) & BELOW(x, splat_f64(INFINITE));
    return select_f64(is_ordinary, result, select_f64(is_zero, splat_f64(-INFINITE), special));
}
