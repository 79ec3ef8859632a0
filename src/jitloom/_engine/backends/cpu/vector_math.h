/* Vectorised maths: float32, then float64, then floor division. */

#if LANES == 8 && defined(__AVX2__) && !defined(__clang__)
INLINE f32 sqrt_f32(f32 x) { return __builtin_ia32_sqrtps256(x); }
#elif LANES == 16 && defined(__AVX512F__) && !defined(__clang__)
INLINE f32 sqrt_f32(f32 x) { return __builtin_ia32_sqrtps512_mask(x, x, -1, 4); }
#else
LANEWISE1(sqrt_f32, f32, __builtin_sqrtf)
#endif

INLINE f32 abs_f32(f32 x) { return (f32)((i32)x & 0x7fffffff); }
INLINE f64 abs_f64(f64 x) { return (f64)((i64)x & 0x7fffffffffffffff); }

INLINE f32 with_sign_of(f32 mag, f32 x) { return (f32)((u32)mag | ((u32)x & 0x80000000)); }
INLINE f32 fma_f32(f32 a, f32 b, f32 c) { return FMA_f32(a, b, c); }
INLINE f32 horner(f32 sum, f32 x, float coefficient) { return fma_f32(sum, x, splat_f32(coefficient)); }

/* From 2**23 on, a float has no bits left for a fraction. */
INLINE f32 rint_f32(f32 x) {
#if LANES == 16 && defined(__AVX512F__)
    return ONE_INSTRUCTION("vrndscaleps $8,", f32, x);
#endif
    const f32 mag = abs_f32(x);
    return select_f32(mag < 0x1p23f, with_sign_of((mag + 0x1p23f) - 0x1p23f, x), x);
}
INLINE f32 floor_f32(f32 x) { const f32 near = rint_f32(x); return select_f32(near > x, near - 1.0f, near); }
INLINE f32 ceil_f32(f32 x) { return -floor_f32(-x); }
INLINE f32 trunc_f32(f32 x) { return with_sign_of(floor_f32(abs_f32(x)), x); }

/* ln 2 in two parts, the first short enough that its product with an exponent is exact. */
#define LN2_HIGH 0x1.62e4p-1f
#define LN2_LOW 0x1.7f7d1cp-20f

/* 2**shift * exp(x), as 2**(shift + n) * exp(r) with |r| <= ln 2 / 2 and a minimax polynomial. */
INLINE f32 scaled_exp(f32 x, int shift) {
    const b8 underflows = x < -104.0f;
    x = minimum_f32(splat_f32(90.0f), (f32)((i32)x & ~underflows));
    const f32 shifted = horner(x, splat_f32(1.44269504f), 0x1.8p23f), n = shifted - 0x1.8p23f;
    const f32 r = fma_f32(n, splat_f32(-LN2_LOW), fma_f32(n, splat_f32(-LN2_HIGH), x));
    f32 p = horner(horner(splat_f32(0.00138145598f), r, 0.0083687357f), r, 0.0416683899f);
    p = horner(horner(horner(horner(p, r, 0.166665205f), r, 0.499999934f), r, 1.0f), r, 1.0f);
#if LANES == 16 && defined(__AVX512F__)
    f32 scaled;
    __asm__("vscalefps %2, %1, %0" : "=v"(scaled) : "v"(select_f32(underflows, (f32){0}, p)), "v"(shift ? n + (float)shift : n));
    return scaled;
#endif
    /* Scaling in two steps reaches both the subnormals and infinity. */
    const i32 exponent = (i32)shifted - (0x4b400000 - shift), half = exponent >> 1;
    const u32 first = (u32)(half + 127) << 23, second = (u32)((exponent - half + 127) & ~underflows) << 23;
    return p * (f32)first * (f32)second;
}
INLINE f32 exp_f32(f32 x) { return scaled_exp(x, 0); }

/* 2**n * expm1(r) + (2**n - 1), with n = 0 for as long as the two terms would cancel. */
INLINE f32 expm1_f32(f32 x) {
    const b8 is_near = abs_f32(x) < 0.7f;
    const f32 y = minimum_f32(splat_f32(89.0f), maximum_f32(splat_f32(-20.0f), x));
    const f32 shifted = horner((f32)((i32)y & ~is_near), splat_f32(1.44269504f), 0x1.8p23f), n = shifted - 0x1.8p23f;
    const f32 r = fma_f32(n, splat_f32(-LN2_LOW), fma_f32(n, splat_f32(-LN2_HIGH), y));
    f32 p = horner(horner(splat_f32(1.0f / 362880), r, 1.0f / 40320), r, 1.0f / 5040);
    p = horner(horner(horner(horner(horner(p, r, 1.0f / 720), r, 1.0f / 120), r, 1.0f / 24), r, 1.0f / 6), r, 0.5f);
    const f32 q = fma_f32(p * r, r, r), half = (f32)(((u32)shifted + 126) << 23); /* 2**128 is no float */
    return with_sign_of(abs_f32(select_f32(is_near, q, 2.0f * fma_f32(half, q, half - 0.5f))), x);
}

/* x = 2**n * (1 + f), where 1 + f is within sqrt 2 of 1. */
typedef struct { f32 n, f; } decomposed_t;
INLINE decomposed_t decompose(f32 x) {
    const b8 subnormal = x < 0x1p-126f;
    const i32 bits = (i32)select_f32(subnormal, x * 0x1p24f, x) - 0x3f3504f3;
    return (decomposed_t){CONVERT((bits >> 23) - (subnormal & 24), f32), (f32)((bits & 0x7fffff) + 0x3f3504f3) - 1.0f};
}

/* n * ln 2 + 2 * atanh(f / (2 + f)). */
INLINE f32 log_f32(f32 x) {
    const decomposed_t parts = decompose(x);
    const f32 n = parts.n, f = parts.f, s = f / (2.0f + f), t = s * s;
    const f32 series = t * horner(horner(horner(splat_f32(2.0f / 9), t, 2.0f / 7), t, 2.0f / 5), t, 2.0f / 3);
    const f32 small = fma_f32(s, series - f, n * LN2_LOW); /* 2s equals f - s * f */
    const f32 result = fma_f32(n, splat_f32(LN2_HIGH), f + small);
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
    JOINED(f32, CONVERT(function(whole, 0), half_f32), CONVERT(function(whole, 1), half_f32)); })
#define WIDENED(number) widened(whole[number].half[which])

/* x - n * pi / 2. The product with the first part of that is exact. */
INLINE half_f64 reduced_angle(const split_f32 *whole, int which) {
    return WIDENED(0) - WIDENED(1) * 0x1.921fb544p0 - WIDENED(1) * 0x1.0b4611a626331p-34;
}

/* Rare arguments go to libm, but only in their own lanes, so that no result depends on its neighbours. */
static __attribute__((noinline, unused)) f32 libm_sin(f32 near, f32 x, b8 needs_libm, int quadrant) {
    EACH_LANE(LANES) if (needs_libm[l]) near[l] = quadrant ? __builtin_cosf(x[l]) : __builtin_sinf(x[l]);
    return near;
}

/* Range reduction: a quadrant, and a remainder within pi / 4 of 0, whose Taylor series are short. */
#define MAX_REDUCED_ANGLE 0x1p17f
typedef struct { u32 quadrant; f32 sine, cosine; } angle_t;
INLINE angle_t reduce_angle(f32 x) {
    const f32 shifted = horner(x, splat_f32(0.636619772f), 0x1.8p23f);
    const f32 r = BY_HALVES(reduced_angle, {x}, {shifted - 0x1.8p23f}), t = r * r;
    const f32 odd = horner(horner(horner(splat_f32(1.0f / 362880), t, -1.0f / 5040), t, 1.0f / 120), t, -1.0f / 6);
    f32 even = horner(horner(splat_f32(-1.0f / 3628800), t, 1.0f / 40320), t, -1.0f / 720);
    even = horner(horner(horner(even, t, 1.0f / 24), t, -0.5f), t, 1.0f);
    return (angle_t){(u32)shifted, select_f32(t == 0.0f, r, fma_f32(odd * t, r, r)), even};
}

/* sin(x + quadrant * pi / 2) */
INLINE f32 sine(f32 x, int quadrant) {
    const angle_t angle = reduce_angle(x);
    const u32 q = angle.quadrant + quadrant;
    const f32 mag = select_f32((q & 1) != 0, angle.cosine, angle.sine);
    const f32 near = (f32)((u32)mag ^ (q & 2) << 30);
    const b8 needs_libm = abs_f32(x) > MAX_REDUCED_ANGLE;
    return any_lane(needs_libm) ? libm_sin(near, x, needs_libm, quadrant) : near;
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

static __attribute__((noinline, unused)) f32 libm_pow(f32 near, f32 x, f32 y, b8 needs_libm) {
    EACH_LANE(LANES) if (needs_libm[l]) near[l] = __builtin_powf(x[l], y[l]);
    return near;
}

INLINE f32 pow_f32(f32 x, f32 y) {
    const f32 mag = abs_f32(x);
    const decomposed_t parts = decompose(mag);
    const b8 underflows = (mag == 0.0f) & (y > 0.0f), is_whole = rint_f32(y) == y;
    const b8 is_odd = is_whole & (rint_f32(y * 0.5f) != y * 0.5f);
    const i32 power = (i32)BY_HALVES(wide_power, {parts.n}, {parts.f}, {y}) & ~underflows;
    const f32 near = (f32)(power | (i32)((u32)x & (u32)is_odd << 31) | ((x < 0.0f) & ~is_whole));
    /* log2(1 + f) is within 2 * |f| of 0. */
    const b8 is_moderate = (abs_f32(parts.n) + 2.0f * abs_f32(parts.f)) * abs_f32(y) < 1000.0f;
    const b8 needs_libm = ~(underflows | (is_moderate & (mag > 0.0f) & (mag < INFINITE)));
    return any_lane(needs_libm) ? libm_pow(near, x, y, needs_libm) : near;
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
    const f32 mag = abs_f32(x), t = x * x;
    f32 p = horner(splat_f32(-0.00610017078f), t, 0.0209995527f);
    p = horner(horner(horner(p, t, -0.0538514107f), t, 0.133327737f), t, -0.333333284f);
    const f32 far = 1.0f - 2.0f / (exp_f32(mag + mag) + 1.0f);
    return with_sign_of(select_f32(mag < 0.62f, fma_f32(p * t, mag, mag), far), x);
}

#ifdef __AVX512F__
/* A polynomial around each eighth, highest power first, fitted by least squares at Chebyshev points.
 * The first is of erf(x) - x, so that x takes the place of its constant term. The last is 1. */
static const f32_t ERF_PIECES[6][32] __attribute__((aligned(64))) = {
    {1.1061431e-1, 1.03211224e-1, 7.998706e-2, 4.6943836e-2, 6.143221e-3, -2.3962623e-2, -5.6871064e-2, -6.683579e-2,
     -7.041438e-2, -6.0815696e-2, -4.680398e-2, -3.0356826e-2, -1.5128743e-2, -1.9183403e-3, 6.5332386e-3, 1.1573449e-2,
     1.2992325e-2, 1.2451905e-2, 1.0632239e-2, 8.379375e-3, 6.1367876e-3, 4.217524e-3, 2.756018e-3, 1.7169513e-3,
     1.0191313e-3, 5.789064e-4, 3.1495772e-4, 1.6447077e-4, 8.252194e-5, 3.9795177e-5, 1.8482791e-5, 0},
    {2.8338656e-4, 6.858374e-2, 1.2675998e-1, 1.6631033e-1, 1.8280675e-1, 1.7623799e-1, 1.5053906e-1, 1.12336576e-1,
     6.9206886e-2, 2.8057182e-2, -6.040117e-3, -3.0379003e-2, -4.4491306e-2, -4.9637962e-2, -4.805344e-2, -4.2237017e-2,
     -3.444255e-2, -2.6370859e-2, -1.9099297e-2, -1.3150356e-2, -8.637716e-3, -5.4265573e-3, -3.2671706e-3, -1.888006e-3,
     -1.0484358e-3, -5.600482e-4, -2.8801322e-4, -1.4268963e-4, -6.8143716e-5, -3.1385294e-5, -1.39469275e-5, 0},
    {-3.76139e-1, -3.5871816e-1, -3.0917054e-1, -2.3488417e-1, -1.4645703e-1, -5.5690292e-2, 2.6809126e-2, 9.292197e-2,
     1.3837625e-1, 1.6244978e-1, 1.6753381e-1, 1.579363e-1, 1.3875332e-1, 1.14839286e-1, 9.0157636e-2, 6.744037e-2,
     4.8223414e-2, 3.30376e-2, 2.1724677e-2, 1.3730416e-2, 8.349996e-3, 4.8904447e-3, 2.760403e-3, 1.5025286e-3,
     7.890959e-4, 4.0001556e-4, 1.9580746e-4, 9.25816e-5, 4.229469e-5, 1.8673394e-5, 7.969396e-6, 0},
    {2.1151091e-7, -1.3886051e-1, -2.6500326e-1, -3.6763197e-1, -4.3939096e-1, -4.7718695e-1, -4.8219812e-1, -4.5915183e-1,
     -4.1510752e-1, -3.580583e-1, -2.9565156e-1, -2.3424484e-1, -1.7839557e-1, -1.3076752e-1, -9.23563e-2, -6.289846e-2,
     -4.1333973e-2, -2.6224231e-2, -1.6070198e-2, -9.515364e-3, -5.4456918e-3, -3.0131573e-3, -1.6122514e-3, -8.3439867e-4,
     -4.1775423e-4, -2.0236787e-4, -9.486257e-5, -4.3036147e-5, -1.8897474e-5, -8.032446e-6, -3.3052415e-6, 0},
    {1.2837917e-1, 1.1108853e+0, 1.0600141e+0, 9.803528e-1, 8.787826e-1, 7.6349956e-1, 6.4293104e-1, 5.2474505e-1,
     4.151075e-1, 3.1827396e-1, 2.3652112e-1, 1.7035978e-1, 1.1893029e-1, 8.047226e-2, 5.2774996e-2, 3.354583e-2,
     2.0666985e-2, 1.234082e-2, 7.142319e-3, 4.006478e-3, 2.1782843e-3, 1.1478751e-3, 5.862772e-4, 2.902283e-4,
     1.3925305e-4, 6.4758686e-5, 2.9189026e-5, 1.2751741e-5, 5.399427e-6, 2.2159204e-6, 8.814323e-7, 0},
    {0, 1.403162e-1, 2.763264e-1, 4.041169e-1, 5.204999e-1, 6.232409e-1, 7.1115565e-1, 7.840751e-1,
     8.427008e-1, 8.883882e-1, 9.2290014e-1, 9.4817007e-1, 9.6610516e-1, 9.7844374e-1, 9.866717e-1, 9.9199003e-1,
     9.953223e-1, 9.97346e-1, 9.985373e-1, 9.9921703e-1, 9.99593e-1, 9.997946e-1, 9.998994e-1, 9.9995214e-1,
     9.999779e-1, 9.999901e-1, 9.999957e-1, 9.999982e-1, 9.999993e-1, 9.999997e-1, 9.999999e-1, 1e+0},
};

/* Two registers hold a row of the table. Narrower kernels gather from it, for the same bits. */
INLINE f32 erf_by_table(f32 x) {
    const f32 mag = minimum_f32(splat_f32(3.93f), abs_f32(x)), shifted = mag + 0x1.8p20f, t = mag - (shifted - 0x1.8p20f);
    const i32 piece = (i32)shifted;
    f32 p;
    _Pragma("GCC unroll 6") for (int n = 0; n < 6; n++) {
        const f32_t *row = ERF_PIECES[n];
        const f32 c = LANES == 16 ? (f32)PERMUTED_PAIR(i32, (i32)load_f32(row), (i32)load_f32(row + 16), piece) : GATHER(f32, row[piece[l] & 31]);
        p = n ? fma_f32(p, t, n < 5 ? c : select_f32(t > c, t, c)) : c;
    }
    return with_sign_of(p, x);
}
#endif

/* Near zero a series in x**2; further out 1 - 2**q, where q follows log2(erfc(x)) the more
 * closely the larger erfc is. */
INLINE f32 erf_f32(f32 x) {
#ifdef __AVX512F__
    return erf_by_table(x);
#endif
    const f32 mag = abs_f32(x), t = x * x;
    f32 p = horner(horner(splat_f32(8.38707419e-05f), t, -0.000814708124f), t, 0.00520145614f);
    p = horner(horner(p, t, -0.0268595889f), t, 0.112836994f);
    p = horner(horner(p, t, -0.376126349f), t, 0.128379166f);
    const f32 u = minimum_f32(splat_f32(4.0f), mag) - 1.0f;
    f32 q = horner(horner(splat_f32(0.000281247575f), u, -0.00268919714f), u, 0.0143483432f);
    q = horner(horner(horner(horner(q, u, -0.059922707f), u, -1.21634908f), u, -3.80722562f), u, -2.66841669f);
    return with_sign_of(select_f32(mag >= 0.92f, 1.0f - rough_exp2(q), fma_f32(p, mag, mag)), x);
}

/* Tangents, the inverse trigonometric functions and the hyperbolic ones, of float32. */

/* pi / 2 in two parts. */
#define HALF_PI_HIGH 0x1.921fb6p0f
#define HALF_PI_LOW -0x1.777a5cp-25f

static __attribute__((noinline, unused)) f32 libm_tan(f32 near, f32 x, b8 needs_libm) {
    EACH_LANE(LANES) if (needs_libm[l]) near[l] = __builtin_tanf(x[l]);
    return near;
}

INLINE f32 tan_f32(f32 x) {
    const angle_t angle = reduce_angle(x);
    const b8 is_odd = (angle.quadrant & 1) != 0, needs_libm = abs_f32(x) > MAX_REDUCED_ANGLE;
    const f32 near = select_f32(is_odd, -angle.cosine, angle.sine) / select_f32(is_odd, angle.sine, angle.cosine);
    return any_lane(needs_libm) ? libm_tan(near, x, needs_libm) : near;
}

/* A minimax polynomial for the angle to the nearer axis, which is then added to that axis's. */
INLINE f32 atan2_f32(f32 y, f32 x) {
    const f32 rise = abs_f32(y), run = abs_f32(x);
    const b8 is_steep = rise > run, is_left = (i32)x < 0;
    const f32 ratio = select_f32(is_steep, run, rise) / select_f32(is_steep, rise, run);
    const f32 r = select_f32(rise == run, select_f32(rise == 0.0f, rise, splat_f32(1)), ratio), t = r * r;
    f32 p = horner(horner(horner(splat_f32(0.00292068769f), t, -0.0163679108f), t, 0.0432118343f), t, -0.0755221217f);
    p = horner(horner(horner(horner(p, t, 0.106660037f), t, -0.142110551f), t, 0.199937728f), t, -0.333331527f);
    const f32 off_axis = fma_f32(p * t, r, r);
    const f32 quadrant = select_f32(is_steep, splat_f32(1), select_f32(is_left, splat_f32(2), splat_f32(0)));
    const f32 rest = fma_f32(quadrant, splat_f32(HALF_PI_LOW), select_f32(is_steep ^ is_left, -off_axis, off_axis));
    return with_sign_of(fma_f32(quadrant, splat_f32(HALF_PI_HIGH), rest), y);
}
INLINE f32 atan_f32(f32 x) { return atan2_f32(x, splat_f32(1)); }

/* asin(size) by a minimax polynomial up to a half, and from there on half of acos(size). */
INLINE f32 asin_core(f32 mag) {
    const b8 is_near = mag <= 0.5f;
    const f32 t = select_f32(is_near, mag * mag, 0.5f - 0.5f * mag), r = select_f32(is_near, mag, sqrt_f32(t));
    const f32 p = horner(horner(splat_f32(0.0422185893f), t, 0.0241475886f), t, 0.0454771012f);
    return fma_f32(horner(horner(p, t, 0.0749524175f), t, 0.166667539f) * t, r, r);
}
INLINE f32 asin_f32(f32 x) {
    const f32 mag = abs_f32(x), arc = asin_core(mag);
    return with_sign_of(select_f32(mag <= 0.5f, arc, (HALF_PI_HIGH - 2.0f * arc) + HALF_PI_LOW), x);
}
INLINE f32 acos_f32(f32 x) {
    const f32 mag = abs_f32(x), arc = asin_core(mag);
    const f32 far = select_f32(x < 0.0f, 2.0f * (HALF_PI_HIGH + (HALF_PI_LOW - arc)), 2.0f * arc);
    return select_f32(mag <= 0.5f, HALF_PI_HIGH + (HALF_PI_LOW - with_sign_of(arc, x)), far);
}

INLINE f32 cosh_f32(f32 x) {
    const f32 half = scaled_exp(abs_f32(x), -1);
    return half + 0.25f / half;
}

/* Near zero, where the two exponentials would cancel, its Taylor series. */
INLINE f32 sinh_f32(f32 x) {
    const f32 mag = abs_f32(x), t = x * x, half = scaled_exp(mag, -1);
    const f32 p = horner(horner(splat_f32(1.0f / 39916800), t, 1.0f / 362880), t, 1.0f / 5040);
    const f32 near = fma_f32(horner(horner(p, t, 1.0f / 120), t, 1.0f / 6) * t, mag, mag);
    return with_sign_of(select_f32(mag < 1.25f, near, half - 0.25f / half), x);
}

/* log1p(excess) or, where the squares in that could overflow and 1 no longer counts, log(2 * size). */
INLINE f32 asinh_core(f32 mag, f32 excess) {
    const b8 is_huge = mag > 0x1p26f;
    return log1p_f32(select_f32(is_huge, mag, excess)) + select_f32(is_huge, splat_f32(0.693147181f), splat_f32(0));
}
INLINE f32 asinh_f32(f32 x) {
    const f32 mag = abs_f32(x), t = x * x;
    return with_sign_of(asinh_core(mag, mag + t / (1.0f + sqrt_f32(1.0f + t))), x);
}
INLINE f32 acosh_f32(f32 x) {
    const f32 over = select_f32(x < 1.0f, splat_f32(NOT_A_NUMBER), x - 1.0f);
    return asinh_core(x, over + sqrt_f32(fma_f32(over, over, over + over)));
}
INLINE f32 atanh_f32(f32 x) {
    const f32 mag = abs_f32(x);
    return with_sign_of(0.5f * log1p_f32((mag + mag) / (1.0f - mag)), x);
}

/* Functions of float64: the common ones by the methods above, and the rest lane by lane. */

#define BY_LIBM(name) LANEWISE1(name##_f64, f64, __builtin_##name)
BY_LIBM(sqrt) BY_LIBM(floor) BY_LIBM(ceil) BY_LIBM(trunc) BY_LIBM(rint)
LANEWISE2(pow_f64, f64, __builtin_pow)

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
    const b8 underflows = BELOW(x, splat_f64(-746));
    x = select_f64(underflows, splat_f64(0), select_f64(BELOW(splat_f64(710), x), splat_f64(710), x));
    const exponential_t e = exponential(x);
    const f64 half = (e.n * 0.5 + ROUNDER) - ROUNDER;
    return select_f64(underflows, splat_f64(0), (1 + e.rest) * power_of_two(half) * power_of_two(e.n - half));
}

/* From expm1(-2 * |x|), whose two terms do not cancel. */
INLINE f64 tanh_f64(f64 x) {
    const f64 mag = abs_f64(x);
    const exponential_t e = exponential(-2 * select_f64(BELOW(splat_f64(20), mag), splat_f64(20), mag));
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

/* exp(mag) / 2, which is finite a little further than exp(mag) is. */
INLINE f64 half_exp(f64 mag) {
    const exponential_t e = exponential(minimum_f64(splat_f64(711), mag));
    return (1 + e.rest) * power_of_two(e.n - 3) * 4;
}
INLINE f64 cosh_f64(f64 x) { const f64 half = half_exp(abs_f64(x)); return half + 0.25 / half; }
INLINE f64 sinh_f64(f64 x) {
    const f64 mag = abs_f64(x), over = expm1_f64(mag);
    return with_sign_f64(select_f64(BELOW(mag, splat_f64(20)), 0.5 * (over + over / (over + 1)), half_exp(mag)), x);
}

INLINE f64 asinh_core_f64(f64 mag, f64 excess) {
    const b8 is_huge = BELOW(splat_f64(0x1p55), mag);
    return log1p_f64(select_f64(is_huge, mag, excess)) + select_f64(is_huge, splat_f64(0.6931471805599453), splat_f64(0));
}
INLINE f64 asinh_f64(f64 x) {
    const f64 mag = abs_f64(x), t = x * x;
    return with_sign_f64(asinh_core_f64(mag, mag + t / (1 + sqrt_f64(1 + t))), x);
}
INLINE f64 acosh_f64(f64 x) {
    const f64 over = select_f64(BELOW(x, splat_f64(1)), splat_f64(NOT_A_NUMBER), x - 1);
    return asinh_core_f64(x, over + sqrt_f64(over * over + (over + over)));
}
INLINE f64 atanh_f64(f64 x) {
    const f64 mag = abs_f64(x);
    return with_sign_f64(0.5 * log1p_f64((mag + mag) / (1 - mag)), x);
}

static __attribute__((noinline, unused)) f64 libm_sin_f64(f64 near, f64 x, b8 needs_libm, int quadrant) {
    EACH_LANE(LANES) if (needs_libm[l]) near[l] = quadrant ? __builtin_cos(x[l]) : __builtin_sin(x[l]);
    return near;
}

/* pi / 2 is in three parts, of which two have exact products. That is too few right beside a zero. */
INLINE f64 sin_shifted_f64(f64 x, int quadrant) {
    const f64 shifted = x * 0.6366197723675814 + ROUNDER, n = shifted - ROUNDER;
    const f64 r = (x - n * 0x1.921fb544p0) - n * 0x1.0b4611a6p-34 - n * 0x1.3198a2e037073p-69, t = r * r, u = t * t;
    const f64 odd = -1. / 6 + u * (-1. / 5040 + u * (-1. / 39916800 + u * (-1. / 1307674368000)))
        + t * (1. / 120 + u * (1. / 362880 + u * (1. / 6227020800 + u * (1. / 355687428096000))));
    const f64 even = 1. / 24 + u * (1. / 40320 + u * (1. / 479001600 + u * (1. / 20922789888000)))
        + t * (-1. / 720 + u * (-1. / 3628800 + u * (-1. / 87178291200)));
    const u64 q = (u64)shifted + quadrant, is_odd = -(q & 1);
    const u64 mag = (is_odd & (u64)(1 + (u * even - 0.5 * t))) | (~is_odd & (u64)with_sign_f64(r + r * t * odd, r));
    const f64 near = (f64)(mag ^ (q & 2) << 62);
    const b8 needs_libm = BELOW(splat_f64(MAX_REDUCED_ANGLE), abs_f64(x)) | BELOW(abs_f64(r), abs_f64(n) * 0x1p-60);
    return any_lane(needs_libm) ? libm_sin_f64(near, x, needs_libm, quadrant) : near;
}
INLINE f64 sin_f64(f64 x) { return sin_shifted_f64(x, 0); }
INLINE f64 cos_f64(f64 x) { return sin_shifted_f64(x, 1); }
INLINE f64 tan_f64(f64 x) { return sin_f64(x) / cos_f64(x); }

/* As atan2_f32, but from the diagonal where that is nearer than an axis, and in eighths of a turn. */
INLINE f64 atan2_f64(f64 y, f64 x) {
    const f64 rise = abs_f64(y), run = abs_f64(x), zero = splat_f64(0), one = splat_f64(1);
    const b8 is_steep = BELOW(run, rise), is_left = COMPARE_HALVES(i64, (i64)x, <, splat_i64(0));
    const f64 scale = select_f64(BELOW(splat_f64(0x1p1022), rise + run), splat_f64(0.5), one);
    const f64 small = select_f64(is_steep, run, rise) * scale, large = select_f64(is_steep, rise, run) * scale;
    const b8 is_diagonal = BELOW(large, small + small) | BELOW(splat_f64(0x1.fffffffffffffp1023), small);
    const f64 ratio = select_f64(is_diagonal, small - large, small) / select_f64(is_diagonal, small + large, large);
    const f64 r = select_f64(COMPARE_HALVES(f64, rise, ==, run), zero, ratio), t = r * r, u = t * t;
    const f64 even = -0.3333333333333333 + u * (-0.14285714285599188 + u * (-0.09090908620322523 + u * (-0.06666435677235948
        + u * (-0.05240099507994713 + u * (-0.03806653672057366 + u * -0.009215792047089858)))));
    const f64 odd = 0.19999999999999488 + u * (0.11111111100917376 + u * (0.07692294712540285 + u * (0.05879578429582425
        + u * (0.04628024868570153 + u * 0.025006503566489507))));
    const f64 off = r + r * t * (even + t * odd), diagonal = select_f64(is_diagonal, one, zero);
    const b8 is_backward = is_steep ^ is_left;
    const f64 axis = select_f64(is_steep, splat_f64(2), select_f64(is_left, splat_f64(4), zero));
    const f64 eighths = axis + select_f64(is_backward, -diagonal, diagonal);
    return with_sign_f64(eighths * 0x1.921fb54442d18p-1 + (eighths * 0x1.1a62633145c07p-55 + select_f64(is_backward, -off, off)), y);
}
INLINE f64 atan_f64(f64 x) { return atan2_f64(x, splat_f64(1)); }
INLINE f64 asin_f64(f64 x) { return atan2_f64(x, sqrt_f64((1 - x) * (1 + x))); }
INLINE f64 acos_f64(f64 x) { return atan2_f64(sqrt_f64((1 - x) * (1 + x)), x); }

INLINE f64 polynomial(f64 x, const f64_t *coefficients, int count) {
    f64 sum = splat_f64(coefficients[0]);
    _Pragma("GCC unroll 20") for (int n = 1; n < count; n++) sum = sum * x + coefficients[n];
    return sum;
}

/* Chebyshev fits: of erf(x) / x - 1 in x**2 up to 1, then of erfc(x) * exp(x**2) in (x - 2) / (x + 2). */
INLINE f64 erf_f64(f64 x) {
    static const f64_t near[] = {5.957176147748911e-11, -1.1372848856791674e-09, 1.4659775274047436e-08,
        -1.6350312701054695e-07, 1.6461000484121368e-06, -1.4925595266831182e-05, 0.0001205533111164271,
        -0.000854832698083379, 0.0052239776248180145, -0.026866170645076792, 0.11283791670954879, -0.3761263890318375,
        0.1283791670955126};
    static const f64_t far[] = {-1.1352571477273627e-06, 1.272567661840228e-06, 4.011749647325067e-06,
        1.3058577122278017e-06, -1.3998283772784976e-05, -2.7562209161129353e-05, 2.7527175557227246e-05,
        0.00017435947400205157, 4.355558686575482e-05, -0.0009819769411038642, -0.00084714325299195,
        0.006997461736971578, 0.0037328924043978336, -0.07897858101570611, 0.24165819424246585, -0.4271858474139585,
        0.25539567631050575};
    const f64 mag = minimum_f64(abs_f64(x), splat_f64(6)), t = mag * mag;
    const f64 tail = exp_f64(-t) * polynomial((mag - 2) / (mag + 2), far, 17);
    return with_sign_f64(select_f64(BELOW(mag, splat_f64(1)), mag + mag * polynomial(t, near, 13), 1 - tail), x);
}

/* Floor division and its remainder. No processor divides vectors of integers, but a double holds
 * any 32-bit quotient closely enough to be truncated exactly. */

typedef i32_t half_i32 __attribute__((vector_size(LANES * 2)));
typedef union { i32 whole; half_i32 half[2]; } split_i32;

INLINE half_i32 truncated_quotient(half_i32 a, half_i32 b) {
    return CONVERT(CONVERT(a, half_f64) / CONVERT(b, half_f64), half_i32);
}

/* Dividing by 0 or by -1, which could overflow, is multiplying by it. */
INLINE i32 floordiv_i32(i32 a, i32 b) {
    const b8 multiplies = (b == 0) | (b == -1);
    const split_i32 dividend = {a}, divisor = {select_i32(multiplies, splat_i32(1), b)};
    const i32 quotient = JOINED(i32,
        truncated_quotient(dividend.half[0], divisor.half[0]), truncated_quotient(dividend.half[1], divisor.half[1]));
    return select_i32(multiplies, a * b, quotient + ((quotient * b != a) & ((a ^ b) < 0)));
}
INLINE i32 mod_i32(i32 a, i32 b) { return (a - floordiv_i32(a, b) * b) & (b != 0); }

#define NARROW(name, T) \
    INLINE T name##_##T(T a, T b) { return CONVERT(name##_i32(CONVERT(a, i32), CONVERT(b, i32)), T); }

/* The lower or the upper 32 bits of each lane. */
#define WORD_AT(lane, upper) 2 * (lane) + (upper)
#define WORD(T, x, upper) ({                                                       \
    const union { T whole; i32 half[2]; } words = {x};                             \
    SHUFFLE(i32, words.half[0], words.half[1], OVER_LANES(WORD_AT, upper)); })

/* A hash is mostly taken modulo a power of two. */
#define SHORTCUT_floordiv(T)
#define SHORTCUT_mod(T) \
    if (!any_lane(COMPARE_HALVES(T, b & (b - 1), !=, splat_##T(0)) | COMPARE_HALVES(T, b, <, splat_##T(1)))) return a & (b - 1);

/* 64-bit types go lane by lane, unless both operands and the result fit an i32. */
#define WIDE(name, T, IS_SIGNED)                                                                      \
    LANEWISE2(lanewise_##name##_##T, T, scalar_##name##_##T)                                          \
    INLINE T name##_##T(T a, T b) {                                                                   \
        SHORTCUT_##name(T)                                                                            \
        const i32 dividend = WORD(T, a, 0), divisor = WORD(T, b, 0);                                  \
        const b8 is_truncated = (WORD(T, a, 1) != dividend >> 31) | (WORD(T, b, 1) != divisor >> 31); \
        const b8 may_overflow = IS_SIGNED ? dividend == -2147483647 - 1 : (dividend | divisor) < 0;   \
        return any_lane(is_truncated | may_overflow) ? lanewise_##name##_##T(a, b) : CONVERT(name##_i32(dividend, divisor), T); \
    }

#define DIVISIONS(name)                                                                   \
    NARROW(name, i8) NARROW(name, i16) NARROW(name, u8) NARROW(name, u16)                 \
    WIDE(name, i64, 1) WIDE(name, u64, 0) LANEWISE2(name##_u32, u32, scalar_##name##_u32) \
    LANEWISE2(lanewise_##name##_f32, f32, scalar_##name##_f32) LANEWISE2(name##_f64, f64, scalar_##name##_f64)

DIVISIONS(floordiv)
DIVISIONS(mod)

/* In doubles, a small quotient of floats is truncated exactly too, and leaves an exact remainder. */
INLINE int has_large_quotient(f32 a, f32 b) {
    return any_lane(~((abs_f32(a) < abs_f32(b) * 0x1p21f) & (abs_f32(b) < INFINITE)));
}
INLINE half_f64 wide_quotient(const split_f32 *whole, int which) {
    return CONVERT(CONVERT(WIDENED(0) / WIDENED(1), half_i32), half_f64);
}
INLINE half_f64 wide_remainder(const split_f32 *whole, int which) {
    return WIDENED(0) - wide_quotient(whole, which) * WIDENED(1);
}
INLINE b8 overshoots(f32 rem, f32 b) { return (rem != 0.0f) & ((rem < 0.0f) ^ (b < 0.0f)); }

INLINE f32 floordiv_f32(f32 a, f32 b) {
    if (has_large_quotient(a, b)) return lanewise_floordiv_f32(a, b);
    const b8 is_over = overshoots(BY_HALVES(wide_remainder, {a}, {b}), b);
    return with_sign_of(abs_f32(BY_HALVES(wide_quotient, {a}, {b})) - CONVERT(is_over, f32), (f32)((i32)a ^ (i32)b));
}
INLINE f32 mod_f32(f32 a, f32 b) {
    if (has_large_quotient(a, b)) return lanewise_mod_f32(a, b);
    const f32 rem = BY_HALVES(wide_remainder, {a}, {b});
    return with_sign_of(abs_f32(select_f32(overshoots(rem, b), rem + b, rem)), b);
}
