/* The element-wise ops that C lacks or leaves undefined, on one element, for C and CUDA alike.
 * No integer op traps: dividing by zero gives 0, as it does in NumPy. */

#define INTEGER_OPS(T, BITS, IS_SIGNED)                                                          \
    INLINE T##_t scalar_floordiv_##T(T##_t a, T##_t b) {                                         \
        if (b == 0) return 0;                                                                    \
        if (IS_SIGNED && b == (T##_t)-1) return (T##_t)(0 - (u64_t)a);                           \
        return a / b - (IS_SIGNED && a % b != 0 && (a ^ b) >> (BITS - 1));                       \
    }                                                                                            \
    INLINE T##_t scalar_mod_##T(T##_t a, T##_t b) {                                              \
        return b == 0 ? 0 : (T##_t)((u64_t)a - (u64_t)scalar_floordiv_##T(a, b) * (u64_t)b);     \
    }                                                                                            \
    INLINE T##_t scalar_pow_##T(T##_t a, T##_t b) {                                              \
        if (IS_SIGNED && b >> (BITS - 1)) return a == 1 || a == (T##_t)-1 ? (b & 1 ? a : 1) : 0; \
        u64_t result = 1, square = (u64_t)a;                                                     \
        for (; b; b >>= 1, square *= square) result *= b & 1 ? square : 1;                       \
        return (T##_t)result;                                                                    \
    }

INTEGER_OPS(i8, 8, 1)
INTEGER_OPS(i16, 16, 1)
INTEGER_OPS(i32, 32, 1)
INTEGER_OPS(i64, 64, 1)
INTEGER_OPS(u8, 8, 0)
INTEGER_OPS(u16, 16, 0)
INTEGER_OPS(u32, 32, 0)
INTEGER_OPS(u64, 64, 0)

/* The remainder takes the divisor's sign, and the quotient is the integer that goes with it. */
#define FLOAT_OPS(T, F)                                                                              \
    INLINE T##_t scalar_mod_##T(T##_t a, T##_t b) {                                                  \
        const T##_t rem = LIBM(fmod##F)(a, b);                                                       \
        return rem == 0 ? LIBM(copysign##F)((T##_t)0, b) : (rem < 0) != (b < 0) ? rem + b : rem;     \
    }                                                                                                \
    INLINE T##_t scalar_floordiv_##T(T##_t a, T##_t b) {                                             \
        if (b == 0) return a / b;                                                                    \
        const T##_t rem = LIBM(fmod##F)(a, b);                                                       \
        const T##_t approx = (a - rem) / b - (rem != 0 && (rem < 0) != (b < 0));                     \
        const T##_t below = LIBM(floor##F)(approx), rounded = below + (approx - below > (T##_t)0.5); \
        return rounded == 0 ? LIBM(copysign##F)((T##_t)0, a / b) : rounded;                          \
    }                                                                                                \
    INLINE T##_t scalar_pow_##T(T##_t a, T##_t b) { return LIBM(pow##F)(a, b); }

FLOAT_OPS(f32, f)
FLOAT_OPS(f64, )
