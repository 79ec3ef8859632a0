/* Floor division and its remainder. No processor divides vectors of integers, but a double holds
 * any 32-bit quotient closely enough to be cut off exactly. */

typedef i32_t half_i32 __attribute__((vector_size(LANES * 2)));
typedef union { i32 whole; half_i32 half[2]; } split_i32;

INLINE half_i32 truncated_quotient(half_i32 a, half_i32 b) {
    return CONVERT(CONVERT(a, half_f64) / CONVERT(b, half_f64), half_i32);
}

/* Dividing by 0 or by -1, which could overflow, is multiplying by it. */
INLINE i32 floordiv_i32(i32 a, i32 b) {
    const b8 multiplies = (b == 0) | (b == -1);
    const split_i32 top = {a}, bottom = {select_i32(multiplies, splat_i32(1), b)};
    const i32 quotient = (split_i32){.half = {
        truncated_quotient(top.half[0], bottom.half[0]), truncated_quotient(top.half[1], bottom.half[1])}}.whole;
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

/* 64-bit types go lane by lane, unless both operands and the result fit an i32. */
#define WIDE(name, T, IS_SIGNED)                                                   \
    LANEWISE2(lanewise_##name##_##T, T, one_##name##_##T)                          \
    INLINE T name##_##T(T a, T b) {                                                \
        const i32 top = WORD(T, a, 0), bottom = WORD(T, b, 0);                     \
        const b8 is_cut = (WORD(T, a, 1) != top >> 31) | (WORD(T, b, 1) != bottom >> 31); \
        const b8 misleads = IS_SIGNED ? top == -2147483647 - 1 : (top | bottom) < 0; \
        return any_lane(is_cut | misleads) ? lanewise_##name##_##T(a, b) : CONVERT(name##_i32(top, bottom), T); \
    }

#define DIVISIONS(name)                                                            \
    NARROW(name, i8) NARROW(name, i16) NARROW(name, u8) NARROW(name, u16)          \
    WIDE(name, i64, 1) WIDE(name, u64, 0) LANEWISE2(name##_u32, u32, one_##name##_u32) \
    LANEWISE2(lanewise_##name##_f32, f32, one_##name##_f32) LANEWISE2(name##_f64, f64, one_##name##_f64)

DIVISIONS(floordiv)
DIVISIONS(mod)

/* In doubles, a small quotient of floats is cut off exactly too, and leaves an exact rest. */
INLINE int has_large_quotient(f32 a, f32 b) {
    return any_lane(~((abs_f32(a) < abs_f32(b) * 0x1p21f) & (abs_f32(b) < INFINITE)));
}
INLINE half_f64 wide_quotient(const split_f32 *whole, int which) {
    return CONVERT(CONVERT(WIDENED(0) / WIDENED(1), half_i32), half_f64);
}
INLINE half_f64 wide_rest(const split_f32 *whole, int which) {
    return WIDENED(0) - wide_quotient(whole, which) * WIDENED(1);
}
INLINE b8 overshoots(f32 rest, f32 b) { return (rest != 0.0f) & ((rest < 0.0f) ^ (b < 0.0f)); }

INLINE f32 floordiv_f32(f32 a, f32 b) {
    if (has_large_quotient(a, b)) return lanewise_floordiv_f32(a, b);
    const b8 is_over = overshoots(BY_HALVES(wide_rest, {a}, {b}), b);
    return with_sign_of(abs_f32(BY_HALVES(wide_quotient, {a}, {b})) - CONVERT(is_over, f32), (f32)((i32)a ^ (i32)b));
}
INLINE f32 mod_f32(f32 a, f32 b) {
    if (has_large_quotient(a, b)) return lanewise_mod_f32(a, b);
    const f32 rest = BY_HALVES(wide_rest, {a}, {b});
    return with_sign_of(abs_f32(select_f32(overshoots(rest, b), rest + b, rest)), b);
}
