/* Tangents, the inverse trigonometric functions and the hyperbolic ones, of float32. */

/* pi / 2 in two parts. */
#define QUARTER_HIGH 0x1.921fb6p0f
#define QUARTER_LOW -0x1.777a5cp-25f

static __attribute__((noinline, unused)) f32 far_tangent(f32 near, f32 x, b8 is_far) {
    EACH_LANE(LANES) if (is_far[l]) near[l] = __builtin_tanf(x[l]);
    return near;
}

INLINE f32 tan_f32(f32 x) {
    const turned_t angle = turned(x);
    const b8 is_odd = (angle.quarters & 1) != 0, is_far = abs_f32(x) > FARTHEST_ANGLE;
    const f32 near = select_f32(is_odd, -angle.cosine, angle.sine) / select_f32(is_odd, angle.sine, angle.cosine);
    return any_lane(is_far) ? far_tangent(near, x, is_far) : near;
}

/* A minimax polynomial for the angle to the nearer axis, which is then added to that axis's. */
INLINE f32 atan2_f32(f32 y, f32 x) {
    const f32 rise = abs_f32(y), run = abs_f32(x);
    const b8 is_steep = rise > run, is_left = (i32)x < 0;
    const f32 ratio = select_f32(is_steep, run, rise) / select_f32(is_steep, rise, run);
    const f32 r = select_f32(rise == run, select_f32(rise == 0.0f, rise, splat_f32(1)), ratio), t = r * r;
    f32 p = horner(horner(horner(splat_f32(0.00292068769f), t, -0.0163679108f), t, 0.0432118343f), t, -0.0755221217f);
    p = horner(horner(horner(horner(p, t, 0.106660037f), t, -0.142110551f), t, 0.199937728f), t, -0.333331527f);
    const f32 off_axis = fused(p * t, r, r);
    const f32 quarters = select_f32(is_steep, splat_f32(1), select_f32(is_left, splat_f32(2), splat_f32(0)));
    const f32 rest = fused(quarters, splat_f32(QUARTER_LOW), select_f32(is_steep ^ is_left, -off_axis, off_axis));
    return with_sign_of(fused(quarters, splat_f32(QUARTER_HIGH), rest), y);
}
INLINE f32 atan_f32(f32 x) { return atan2_f32(x, splat_f32(1)); }

/* asin(size) by a minimax polynomial up to a half, and from there on half of acos(size). */
INLINE f32 small_arc(f32 size) {
    const b8 is_near = size <= 0.5f;
    const f32 t = select_f32(is_near, size * size, 0.5f - 0.5f * size), r = select_f32(is_near, size, sqrt_f32(t));
    const f32 p = horner(horner(splat_f32(0.0422185893f), t, 0.0241475886f), t, 0.0454771012f);
    return fused(horner(horner(p, t, 0.0749524175f), t, 0.166667539f) * t, r, r);
}
INLINE f32 asin_f32(f32 x) {
    const f32 size = abs_f32(x), arc = small_arc(size);
    return with_sign_of(select_f32(size <= 0.5f, arc, (QUARTER_HIGH - 2.0f * arc) + QUARTER_LOW), x);
}
INLINE f32 acos_f32(f32 x) {
    const f32 size = abs_f32(x), arc = small_arc(size);
    const f32 far = select_f32(x < 0.0f, 2.0f * (QUARTER_HIGH + (QUARTER_LOW - arc)), 2.0f * arc);
    return select_f32(size <= 0.5f, QUARTER_HIGH + (QUARTER_LOW - with_sign_of(arc, x)), far);
}

INLINE f32 cosh_f32(f32 x) {
    const f32 half = scaled_exp(abs_f32(x), -1);
    return half + 0.25f / half;
}

/* Near zero, where the two exponentials would cancel, its Taylor series. */
INLINE f32 sinh_f32(f32 x) {
    const f32 size = abs_f32(x), t = x * x, half = scaled_exp(size, -1);
    const f32 p = horner(horner(splat_f32(1.0f / 39916800), t, 1.0f / 362880), t, 1.0f / 5040);
    const f32 near = fused(horner(horner(p, t, 1.0f / 120), t, 1.0f / 6) * t, size, size);
    return with_sign_of(select_f32(size < 1.25f, near, half - 0.25f / half), x);
}

/* log1p(excess) or, where the squares in that could overflow and 1 no longer counts, log(2 * size). */
INLINE f32 hyperbolic_arc(f32 size, f32 excess) {
    const b8 is_huge = size > 0x1p26f;
    return log1p_f32(select_f32(is_huge, size, excess)) + select_f32(is_huge, splat_f32(0.693147181f), splat_f32(0));
}
INLINE f32 asinh_f32(f32 x) {
    const f32 size = abs_f32(x), t = x * x;
    return with_sign_of(hyperbolic_arc(size, size + t / (1.0f + sqrt_f32(1.0f + t))), x);
}
INLINE f32 acosh_f32(f32 x) {
    const f32 over = select_f32(x < 1.0f, splat_f32(NOT_A_NUMBER), x - 1.0f);
    return hyperbolic_arc(x, over + sqrt_f32(fused(over, over, over + over)));
}
INLINE f32 atanh_f32(f32 x) {
    const f32 size = abs_f32(x);
    return with_sign_of(0.5f * log1p_f32((size + size) / (1.0f - size)), x);
}
