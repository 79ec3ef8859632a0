/* Functions of float64: the common ones by the methods of maths.h, and the rest lane by lane. */

#define BY_LIBM(name) LANEWISE1(name##_f64, f64, __builtin_##name)
BY_LIBM(sqrt) BY_LIBM(erf) BY_LIBM(tan) BY_LIBM(asin) BY_LIBM(acos) BY_LIBM(atan)
BY_LIBM(sinh) BY_LIBM(cosh) BY_LIBM(asinh) BY_LIBM(acosh) BY_LIBM(atanh)
BY_LIBM(floor) BY_LIBM(ceil) BY_LIBM(trunc) BY_LIBM(rint)
LANEWISE2(atan2_f64, f64, __builtin_atan2) LANEWISE2(pow_f64, f64, __builtin_pow)

#define ROUNDER 0x1.8p52 /* adding it leaves a whole number in the last bits */
#define LN2_HIGH_F64 0x1.62e42feep-1
#define LN2_LOW_F64 0x1.a39ef35793c76p-33
#define BELOW(a, b) COMPARE_HALVES(f64, a, <, b)

INLINE f64 with_sign_f64(f64 y, f64 x) { return (f64)((u64)abs_f64(y) | ((u64)x & 0x8000000000000000)); }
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
    return with_sign_f64(((1 - scale) - part) / ((1 + scale) + part), x);
}

INLINE f64 expm1_f64(f64 x) {
    const exponential_t e = exponential(minimum_f64(splat_f64(710), maximum_f64(splat_f64(-40), x)));
    const f64 half = power_of_two(e.n - 1); /* 2**1024 is no double */
    return with_sign_f64(select_f64(BELOW(abs_f64(x), splat_f64(0.34)), e.rest, 2 * ((half - 0.5) + half * e.rest)), x);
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

INLINE f64 log1p_f64(f64 x) {
    const f64 sum = 1 + x, lost = (x - (sum - 1)) / sum;
    return with_sign_f64(log_f64(sum) + select_f64(COMPARE_HALVES(f64, lost, ==, lost), lost, splat_f64(0)), x);
}

static __attribute__((noinline, unused)) f64 far_sine_f64(f64 near, f64 x, b8 is_far, int quarters) {
    EACH_LANE(LANES) if (is_far[l]) near[l] = quarters ? __builtin_cos(x[l]) : __builtin_sin(x[l]);
    return near;
}

/* pi / 2 is in three parts, of which two have exact products. That is too few right beside a zero. */
INLINE f64 sine_f64(f64 x, int quarters) {
    const f64 shifted = x * 0.6366197723675814 + ROUNDER, n = shifted - ROUNDER;
    const f64 r = (x - n * 0x1.921fb544p0) - n * 0x1.0b4611a6p-34 - n * 0x1.3198a2e037073p-69, t = r * r, u = t * t;
    const f64 odd = -1. / 6 + u * (-1. / 5040 + u * (-1. / 39916800 + u * (-1. / 1307674368000)))
        + t * (1. / 120 + u * (1. / 362880 + u * (1. / 6227020800 + u * (1. / 355687428096000))));
    const f64 even = 1. / 24 + u * (1. / 40320 + u * (1. / 479001600 + u * (1. / 20922789888000)))
        + t * (-1. / 720 + u * (-1. / 3628800 + u * (-1. / 87178291200)));
    const u64 turn = (u64)shifted + quarters, is_odd = -(turn & 1);
    const u64 size = (is_odd & (u64)(1 + (u * even - 0.5 * t))) | (~is_odd & (u64)with_sign_f64(r + r * t * odd, r));
    const f64 near = (f64)(size ^ (turn & 2) << 62);
    const b8 is_far = BELOW(splat_f64(FARTHEST_ANGLE), abs_f64(x)) | BELOW(abs_f64(r), abs_f64(n) * 0x1p-60);
    return any_lane(is_far) ? far_sine_f64(near, x, is_far, quarters) : near;
}
INLINE f64 sin_f64(f64 x) { return sine_f64(x, 0); }
INLINE f64 cos_f64(f64 x) { return sine_f64(x, 1); }
