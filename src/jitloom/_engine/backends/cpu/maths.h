/* The common functions of float32. */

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

/* From 2**23 on, a float has no bits left for a fraction. */
INLINE f32 rint_f32(f32 x) {
    const f32 size = abs_f32(x);
    return select_f32(size < 0x1p23f, with_sign_of((size + 0x1p23f) - 0x1p23f, x), x);
}
INLINE f32 floor_f32(f32 x) { const f32 near = rint_f32(x); return select_f32(near > x, near - 1.0f, near); }
INLINE f32 ceil_f32(f32 x) { return -floor_f32(-x); }
INLINE f32 trunc_f32(f32 x) { return with_sign_of(floor_f32(abs_f32(x)), x); }

/* ln 2 in two parts, the first short enough that its product with an exponent is exact. */
#define LN2_HIGH 0x1.62e4p-1f
#define LN2_LOW 0x1.7f7d1cp-20f

/* 2**shift * exp(x), as 2**(shift + n) * exp(r) with |r| <= ln 2 / 2 and a minimax polynomial. */
INLINE f32 scaled_exp(f32 x, int shift) {
    const b8 vanishes = x < -104.0f;
    x = minimum_f32(splat_f32(90.0f), (f32)((i32)x & ~vanishes));
    const f32 shifted = horner(x, splat_f32(1.44269504f), 0x1.8p23f), n = shifted - 0x1.8p23f;
    const f32 r = fused(n, splat_f32(-LN2_LOW), fused(n, splat_f32(-LN2_HIGH), x));
    f32 p = horner(horner(splat_f32(0.00138145598f), r, 0.0083687357f), r, 0.0416683899f);
    p = horner(horner(horner(horner(p, r, 0.166665205f), r, 0.499999934f), r, 1.0f), r, 1.0f);
    /* Scaling in two steps reaches both the subnormals and infinity. */
    const i32 exponent = (i32)shifted - (0x4b400000 - shift), half = exponent >> 1;
    const u32 first = (u32)(half + 127) << 23, second = (u32)((exponent - half + 127) & ~vanishes) << 23;
    return p * (f32)first * (f32)second;
}
INLINE f32 exp_f32(f32 x) { return scaled_exp(x, 0); }

/* 2**n * expm1(r) + (2**n - 1), with n = 0 for as long as the two terms would cancel. */
INLINE f32 expm1_f32(f32 x) {
    const b8 is_near = abs_f32(x) < 0.7f;
    const f32 y = minimum_f32(splat_f32(89.0f), maximum_f32(splat_f32(-20.0f), x));
    const f32 shifted = horner((f32)((i32)y & ~is_near), splat_f32(1.44269504f), 0x1.8p23f), n = shifted - 0x1.8p23f;
    const f32 r = fused(n, splat_f32(-LN2_LOW), fused(n, splat_f32(-LN2_HIGH), y));
    f32 p = horner(horner(splat_f32(1.0f / 362880), r, 1.0f / 40320), r, 1.0f / 5040);
    p = horner(horner(horner(horner(horner(p, r, 1.0f / 720), r, 1.0f / 120), r, 1.0f / 24), r, 1.0f / 6), r, 0.5f);
    const f32 q = fused(p * r, r, r), half = (f32)(((u32)shifted + 126) << 23); /* 2**128 is no float */
    return with_sign_of(abs_f32(select_f32(is_near, q, 2.0f * fused(half, q, half - 0.5f))), x);
}

/* x = 2**n * (1 + f), where 1 + f is within sqrt 2 of 1. */
typedef struct { f32 n, f; } scaled_t;
INLINE scaled_t scaled(f32 x) {
    const b8 subnormal = x < 0x1p-126f;
    const i32 bits = (i32)select_f32(subnormal, x * 0x1p24f, x) - 0x3f3504f3;
    return (scaled_t){CONVERT((bits >> 23) - (subnormal & 24), f32), (f32)((bits & 0x7fffff) + 0x3f3504f3) - 1.0f};
}

/* n * ln 2 + 2 * atanh(f / (2 + f)). */
INLINE f32 log_f32(f32 x) {
    const scaled_t parts = scaled(x);
    const f32 n = parts.n, f = parts.f, s = f / (2.0f + f), t = s * s;
    const f32 series = t * horner(horner(horner(splat_f32(2.0f / 9), t, 2.0f / 7), t, 2.0f / 5), t, 2.0f / 3);
    const f32 small = fused(s, series - f, n * LN2_LOW); /* 2s equals f - s * f */
    const f32 result = fused(n, splat_f32(LN2_HIGH), f + small);
    const f32 special = select_f32(x == 0.0f, splat_f32(-INFINITE), (f32)((i32)x | (x < 0.0f)));
    return select_f32((x > 0.0f) & (x < INFINITE), result, special);
}

/* The second term makes up for what rounding 1 + x loses. */
INLINE f32 log1p_f32(f32 x) {
    const f32 sum = 1.0f + x, lost = (x - (sum - 1.0f)) / sum;
    return with_sign_of(abs_f32(log_f32(sum) + (f32)((i32)lost & (lost == lost))), x);
}

/* Where float32 has too few digits for the steps, they are taken in doubles, half a vector at a time. */
#define BY_HALVES(function, ...) ({                                                     \
    const split_f32 whole[] = {__VA_ARGS__};                                            \
    (split_f32){.half = {CONVERT(function(whole, 0), half_f32), CONVERT(function(whole, 1), half_f32)}}.whole; })
#define WIDENED(number) widened(whole[number].half[which])

/* x - n * pi / 2. The product with the first part of that is exact. */
INLINE half_f64 past_quarters(const split_f32 *whole, int which) {
    return WIDENED(0) - WIDENED(1) * 0x1.921fb544p0 - WIDENED(1) * 0x1.0b4611a626331p-34;
}

/* Rare arguments go to libm, but only in their own lanes, so that no result depends on its neighbours. */
static __attribute__((noinline, unused)) f32 far_sine(f32 near, f32 x, b8 is_far, int quarters) {
    EACH_LANE(LANES) if (is_far[l]) near[l] = quarters ? __builtin_cosf(x[l]) : __builtin_sinf(x[l]);
    return near;
}

/* An angle as quarter turns and a rest within pi / 4 of 0, whose Taylor series are short. */
#define FARTHEST_ANGLE 0x1p17f
typedef struct { u32 quarters; f32 sine, cosine; } turned_t;
INLINE turned_t turned(f32 x) {
    const f32 shifted = horner(x, splat_f32(0.636619772f), 0x1.8p23f);
    const f32 r = BY_HALVES(past_quarters, {x}, {shifted - 0x1.8p23f}), t = r * r;
    const f32 odd = horner(horner(horner(splat_f32(1.0f / 362880), t, -1.0f / 5040), t, 1.0f / 120), t, -1.0f / 6);
    f32 even = horner(horner(splat_f32(-1.0f / 3628800), t, 1.0f / 40320), t, -1.0f / 720);
    even = horner(horner(horner(even, t, 1.0f / 24), t, -0.5f), t, 1.0f);
    return (turned_t){(u32)shifted, select_f32(t == 0.0f, r, fused(odd * t, r, r)), even};
}

/* sin(x + quarters * pi / 2) */
INLINE f32 sine(f32 x, int quarters) {
    const turned_t angle = turned(x);
    const u32 turn = angle.quarters + quarters;
    const f32 size = select_f32((turn & 1) != 0, angle.cosine, angle.sine);
    const f32 near = (f32)((u32)size ^ (turn & 2) << 30);
    const b8 is_far = abs_f32(x) > FARTHEST_ANGLE;
    return any_lane(is_far) ? far_sine(near, x, is_far, quarters) : near;
}
INLINE f32 sin_f32(f32 x) { return sine(x, 0); }
INLINE f32 cos_f32(f32 x) { return sine(x, 1); }

/* log2 of 2**n * (1 + f), as in log_f32. */
INLINE half_f64 wide_log2(half_f64 n, half_f64 f) {
    const half_f64 s = f / (2 + f), t = s * s;
    return n + s * 2.8853900817779268 * (1 + t * (1. / 3 + t * (1. / 5 + t * (1. / 7 + t * (1. / 9 + t * (1. / 11))))));
}
INLINE half_f64 wide_exp2(half_f64 x) {
    const half_f64 r = x * 0.6931471805599453, t = r * r;
    return 1 + r + t * (1. / 2 + r * (1. / 6) + t * (1. / 24 + r * (1. / 120) + t * (1. / 720 + r * (1. / 5040) + t * (1. / 40320))));
}
/* (2**n * (1 + f)) ** y, where the result's own exponent is well within a double's range. */
INLINE half_f64 wide_power(const split_f32 *whole, int which) {
    typedef u64_t bits_t __attribute__((vector_size(sizeof(half_f64))));
    const half_f64 exponent = wide_log2(WIDENED(0), WIDENED(1)) * WIDENED(2), shifted = exponent + 0x1.8p52;
    return wide_exp2(exponent - (shifted - 0x1.8p52)) * (half_f64)(((bits_t)shifted + 1023) << 52);
}

static __attribute__((noinline, unused)) f32 far_power(f32 near, f32 x, f32 y, b8 is_far) {
    EACH_LANE(LANES) if (is_far[l]) near[l] = __builtin_powf(x[l], y[l]);
    return near;
}

INLINE f32 pow_f32(f32 x, f32 y) {
    const f32 size = abs_f32(x);
    const scaled_t parts = scaled(size);
    const b8 vanishes = (size == 0.0f) & (y > 0.0f), is_whole = rint_f32(y) == y;
    const b8 is_odd = is_whole & (rint_f32(y * 0.5f) != y * 0.5f);
    const i32 power = (i32)BY_HALVES(wide_power, {parts.n}, {parts.f}, {y}) & ~vanishes;
    const f32 near = (f32)(power | (i32)((u32)x & (u32)is_odd << 31) | ((x < 0.0f) & ~is_whole));
    /* log2(1 + f) is within 2 * |f| of 0. */
    const b8 is_moderate = (abs_f32(parts.n) + 2.0f * abs_f32(parts.f)) * abs_f32(y) < 1000.0f;
    const b8 is_far = ~(vanishes | (is_moderate & (size > 0.0f) & (size < INFINITE)));
    return any_lane(is_far) ? far_power(near, x, y, is_far) : near;
}

/* 2**x, to about three ULP, for an x whose result is a normal float. */
INLINE f32 rough_exp2(f32 x) {
    const f32 shifted = x + 0x1.8p23f, r = x - (shifted - 0x1.8p23f);
    f32 p = horner(horner(splat_f32(0.00132764717f), r, 0.00967554154f), r, 0.0555071328f);
    p = horner(horner(horner(p, r, 0.240221197f), r, 0.693146967f), r, 1.00000007f);
    return (f32)((u32)p + ((u32)shifted << 23));
}

/* Near zero a polynomial in x**2, which interpolates at Chebyshev points. */
INLINE f32 tanh_f32(f32 x) {
    const f32 size = abs_f32(x), t = x * x;
    f32 p = horner(splat_f32(-0.00610017078f), t, 0.0209995527f);
    p = horner(horner(horner(p, t, -0.0538514107f), t, 0.133327737f), t, -0.333333284f);
    const f32 far = 1.0f - 2.0f / (exp_f32(size + size) + 1.0f);
    return with_sign_of(select_f32(size < 0.62f, fused(p * t, size, size), far), x);
}

/* Near zero a series in x**2; further out 1 - 2**q, where q follows log2(erfc(x)) the more
 * closely the larger erfc is. */
INLINE f32 erf_f32(f32 x) {
    const f32 size = abs_f32(x), t = x * x;
    f32 p = horner(horner(splat_f32(8.38707419e-05f), t, -0.000814708124f), t, 0.00520145614f);
    p = horner(horner(p, t, -0.0268595889f), t, 0.112836994f);
    p = horner(horner(p, t, -0.376126349f), t, 0.128379166f);
    const f32 u = minimum_f32(splat_f32(4.0f), size) - 1.0f;
    f32 q = horner(horner(splat_f32(0.000281247575f), u, -0.00268919714f), u, 0.0143483432f);
    q = horner(horner(horner(horner(q, u, -0.059922707f), u, -1.21634908f), u, -3.80722562f), u, -2.66841669f);
    return with_sign_of(select_f32(size >= 0.92f, 1.0f - rough_exp2(q), fused(p, size, size)), x);
}
