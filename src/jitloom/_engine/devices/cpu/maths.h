/* Functions of floats. exp, log, tanh and erf of float32 are inline; the rest go lane by lane. */

#define BOTH_PRECISIONS(name) \
    LANEWISE1(name##_f32, f32, __builtin_##name##f) LANEWISE1(name##_f64, f64, __builtin_##name)

BOTH_PRECISIONS(expm1) BOTH_PRECISIONS(log1p) BOTH_PRECISIONS(floor) BOTH_PRECISIONS(ceil)
BOTH_PRECISIONS(trunc) BOTH_PRECISIONS(rint) BOTH_PRECISIONS(sin) BOTH_PRECISIONS(cos)
BOTH_PRECISIONS(tan) BOTH_PRECISIONS(asin) BOTH_PRECISIONS(acos) BOTH_PRECISIONS(atan)
BOTH_PRECISIONS(sinh) BOTH_PRECISIONS(cosh) BOTH_PRECISIONS(asinh) BOTH_PRECISIONS(acosh)
BOTH_PRECISIONS(atanh)
LANEWISE2(atan2_f32, f32, __builtin_atan2f) LANEWISE2(atan2_f64, f64, __builtin_atan2)
LANEWISE1(exp_f64, f64, __builtin_exp) LANEWISE1(log_f64, f64, __builtin_log)
LANEWISE1(tanh_f64, f64, __builtin_tanh) LANEWISE1(erf_f64, f64, __builtin_erf)
LANEWISE1(sqrt_f64, f64, __builtin_sqrt)

#if LANES == 8 && defined(__AVX2__) && !defined(__clang__)
INLINE f32 sqrt_f32(f32 x) { return __builtin_ia32_sqrtps256(x); }
#else
LANEWISE1(sqrt_f32, f32, __builtin_sqrtf)
#endif

INLINE f32 abs_f32(f32 x) { return (f32)((i32)x & 0x7fffffff); }
INLINE f64 abs_f64(f64 x) { return (f64)((i64)x & 0x7fffffffffffffff); }

INLINE f32 with_sign_of(f32 size, f32 x) { return (f32)((u32)size | ((u32)x & 0x80000000)); }
INLINE f32 fused(f32 a, f32 b, f32 c) { return FMA_f32(a, b, c); }
INLINE f32 horner(f32 sum, f32 x, float coefficient) { return fused(sum, x, splat_f32(coefficient)); }

/* ln 2 in two parts, the first short enough that its product with an exponent is exact. */
#define LN2_HIGH 0x1.62e4p-1f
#define LN2_LOW 0x1.7f7d1cp-20f

/* 2**n * exp(r), with |r| <= ln 2 / 2 and a Taylor series for exp(r). */
INLINE f32 exp_f32(f32 x) {
    const b8 vanishes = x < -104.0f;
    x = select_f32(x > 89.0f, splat_f32(89.0f), (f32)((i32)x & ~vanishes));
    const f32 shifted = horner(x, splat_f32(1.44269504f), 0x1.8p23f), n = shifted - 0x1.8p23f;
    const f32 r = fused(n, splat_f32(-LN2_LOW), fused(n, splat_f32(-LN2_HIGH), x));
    f32 p = horner(splat_f32(1.0f / 5040), r, 1.0f / 720);
    p = horner(horner(horner(p, r, 1.0f / 120), r, 1.0f / 24), r, 1.0f / 6);
    p = horner(horner(horner(p, r, 0.5f), r, 1.0f), r, 1.0f);
    /* Scaling in two steps reaches both the subnormals and infinity. */
    const i32 exponent = (i32)shifted - 0x4b400000, half = exponent >> 1;
    const u32 first = (u32)(half + 127) << 23, second = (u32)((exponent - half + 127) & ~vanishes) << 23;
    return p * (f32)first * (f32)second;
}

/* n * ln 2 + 2 * atanh(f / (2 + f)), where x = 2**n * (1 + f) and 1 + f is within sqrt 2 of 1. */
INLINE f32 log_f32(f32 x) {
    const b8 subnormal = x < 0x1p-126f;
    const i32 bits = (i32)select_f32(subnormal, x * 0x1p24f, x) - 0x3f3504f3;
    const f32 n = CONVERT((bits >> 23) - (subnormal & 24), f32);
    const f32 f = (f32)((bits & 0x7fffff) + 0x3f3504f3) - 1.0f, s = f / (2.0f + f), t = s * s;
    const f32 series = t * horner(horner(horner(splat_f32(2.0f / 9), t, 2.0f / 7), t, 2.0f / 5), t, 2.0f / 3);
    const f32 small = fused(s, series - f, n * LN2_LOW); /* 2s equals f - s * f */
    const f32 result = fused(n, splat_f32(LN2_HIGH), f + small);
    const f32 special = select_f32(x == 0.0f, splat_f32(-INFINITE), (f32)((i32)x | (x < 0.0f)));
    return select_f32((x > 0.0f) & (x < INFINITE), result, special);
}

/* The polynomials below interpolate their functions at Chebyshev points. */
INLINE f32 tanh_f32(f32 x) {
    const f32 size = abs_f32(x), t = x * x;
    f32 p = horner(splat_f32(-0.00610017078f), t, 0.0209995527f);
    p = horner(horner(horner(p, t, -0.0538514107f), t, 0.133327737f), t, -0.333333284f);
    const f32 far = 1.0f - 2.0f / (exp_f32(size + size) + 1.0f);
    return with_sign_of(select_f32(size < 0.62f, fused(p * t, size, size), far), x);
}

/* Near zero a series in x**2; further out 1 - exp(q), where q follows log(erfc(x)). */
INLINE f32 erf_f32(f32 x) {
    const f32 size = abs_f32(x), t = x * x;
    f32 p = horner(horner(splat_f32(8.38707419e-05f), t, -0.000814708124f), t, 0.00520145614f);
    p = horner(horner(p, t, -0.0268595889f), t, 0.112836994f);
    p = horner(horner(p, t, -0.376126349f), t, 0.128379166f);
    const f32 u = select_f32(size > 4.0f, splat_f32(4.0f), size) - 1.0f;
    f32 q = horner(horner(splat_f32(1.6435697e-06f), u, -3.30293551e-05f), u, 0.00032051804f);
    q = horner(horner(horner(q, u, -0.00205481076f), u, 0.0100781163f), u, -0.0415754803f);
    q = horner(horner(horner(q, u, -0.843105197f), u, -2.63896751f), u, -1.84960556f);
    return with_sign_of(select_f32(size < 0.92f, fused(p, size, size), 1.0f - exp_f32(q)), x);
}
