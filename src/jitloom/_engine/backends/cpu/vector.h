/* Vectors of LANES elements for every dtype, and the ops on them.
 *
 * `f32_t` is an element in memory and `f32` a vector of them. In registers a boolean is a 32-bit
 * mask of all zeros or all ones, and a 16-bit float is the float32 of the same value. */

#define EACH_LANE(count) for (int l = 0; l < (count); l++)
#define CONVERT __builtin_convertvector
#define VECTOR(T) typedef T##_t T __attribute__((vector_size(LANES * sizeof(T##_t))));

VECTOR(i8) VECTOR(i16) VECTOR(i32) VECTOR(i64) VECTOR(u8) VECTOR(u16) VECTOR(u32) VECTOR(u64)
VECTOR(f32) VECTOR(f64)
typedef i32 b8;
typedef f32 f16, bf16;

#define SAME(lane, x) x
#define XOR_LANE(lane, x) lane ^ (x)
#define AT_LANE(lane, x) ({ const int l = lane; x; })
#define IOTA OVER_LANES(XOR_LANE, 0)
#define GATHER(T, element) ((T){OVER_LANES(AT_LANE, element)})

INLINE b8 tail_mask(int count) { return (i32){IOTA} < count; }

/* Masked moves, for each size of element that has one. `raw` is what the instruction takes. */
#define AVX512_LOAD(name, RAW, T, p, v, m) \
    return (union { RAW raw; T typed; }){__builtin_ia32_load##name##_mask((const void *)p, (RAW){0}, LANE_BITS(m))}.typed;
#define AVX512_STORE(name, RAW, T, p, v, m) \
    return __builtin_ia32_store##name##_mask((void *)p, (union { T typed; RAW raw; }){v}.raw, LANE_BITS(m));
#define AVX2_LOAD(name, RAW, T, p, v, m) return (union { RAW raw; T typed; }){__builtin_ia32_maskload##name((const void *)p, m)}.typed;
#define AVX2_STORE(name, RAW, T, p, v, m) return __builtin_ia32_maskstore##name((void *)p, m, (union { T typed; RAW raw; }){v}.raw);
typedef char bytes __attribute__((vector_size(LANES)));
typedef long long quadwords __attribute__((vector_size(LANES * 8)));

#if LANES == 16 && defined(__AVX512F__)
#define LANE_BITS __builtin_ia32_cvtd2mask512
#define MOVE_8(WAY, ...) AVX512_##WAY(dquqi128, bytes, __VA_ARGS__)
#define MOVE_16(WAY, ...) AVX512_##WAY(dquhi256, i16, __VA_ARGS__)
#define MOVE_32(WAY, ...) AVX512_##WAY(ups512, f32, __VA_ARGS__)
#elif LANES == 8 && defined(__AVX2__)
#define LANE_BITS(m) __builtin_ia32_movmskps256((f32)m)
#define MOVE_32(WAY, ...) AVX2_##WAY(ps256, f32, __VA_ARGS__)
#elif defined(__AVX2__)
#define LANE_BITS(m) __builtin_ia32_movmskps((f32)m)
#define MOVE_32(WAY, ...) AVX2_##WAY(ps, f32, __VA_ARGS__)
#define MOVE_64(WAY, T, p, v, m) AVX2_##WAY(pd256, f64, T, p, v, CONVERT(m, quadwords))
#endif
#if LANES == 8 && defined(__AVX512F__)
#define MOVE_64(WAY, ...) AVX512_##WAY(upd512, f64, __VA_ARGS__)
#endif
#ifndef MOVE_8
#define MOVE_8(...)
#define MOVE_16(...)
#endif
#ifndef MOVE_64
#define MOVE_64(...)
#endif
#ifdef LANE_BITS
INLINE int any_lane(b8 m) { return LANE_BITS(m); }
#else
INLINE int any_lane(b8 m) { int any = 0; EACH_LANE(LANES) any |= m[l]; return any; }
#define MOVE_32(...)
#endif

#define TIMES(lane, x) (lane) * (x)

/* GCC compares a vector that takes two registers element by element, but not its halves. */
#define COMPARE(T, a, op, b) CONVERT((a) op (b), b8)
#ifdef WIDE_ELEMENTS
#define COMPARE_HALVES COMPARE
#else
#define COMPARE_HALVES(T, a, op, b) ({                                \
    typedef T##_t half_t __attribute__((vector_size(LANES * 4)));     \
    const union { T whole; half_t half[2]; } left = {a}, right = {b}; \
    SHUFFLE(i32, (i32)(left.half[0] op right.half[0]), (i32)(left.half[1] op right.half[1]), OVER_LANES(TIMES, 2)); })
#endif

/* `a` where it wins by `op` or is a NaN. Within one register, the mask keeps the elements' width. */
#define WINNER(T, a, op, b) ({                                   \
    const __typeof__(a op b) wins = (a op b) | (a != a);         \
    (T)(((__typeof__(wins))a & wins) | ((__typeof__(wins))b & ~wins)); })
#ifdef WIDE_ELEMENTS
#define WINNER_BY_HALVES WINNER
#else
#define WINNER_BY_HALVES(T, a, op, b) select_##T(COMPARE_HALVES(T, a, op, b) | COMPARE_HALVES(T, a, !=, a), a, b)
#endif
#define EXTREMES(T, CHOSEN)                                         \
    INLINE T maximum_##T(T a, T b) { return CHOSEN(T, a, >, b); }   \
    INLINE T minimum_##T(T a, T b) { return CHOSEN(T, a, <, b); }

#define COMMON_OPS(T, WIDTH)                                                                \
    INLINE T splat_##T(T##_t x) { return (T){OVER_LANES(SAME, x)}; }                        \
    INLINE T select_##T(b8 m, T a, T b) {                                                   \
        const i##WIDTH wide = CONVERT(m, i##WIDTH);                                         \
        return (T)(((i##WIDTH)a & wide) | ((i##WIDTH)b & ~wide));                           \
    }                                                                                       \
    INLINE T load_masked_##T(const T##_t *p, b8 m) {                                        \
        MOVE_##WIDTH(LOAD, T, p, , m)                                                       \
        T v = {0};                                                                          \
        if (!any_lane(~m)) __builtin_memcpy(&v, p, sizeof v);                               \
        else EACH_LANE(LANES) if (m[l]) v[l] = p[l];                                        \
        return v;                                                                           \
    }                                                                                       \
    INLINE T load_##T(const T##_t *p) { T v; __builtin_memcpy(&v, p, sizeof v); return v; } \
    INLINE void store_##T(T##_t *p, T v) { __builtin_memcpy(p, &v, sizeof v); }             \
    INLINE void store_partial_##T(T##_t *p, T v, int count) {                               \
        MOVE_##WIDTH(STORE, T, p, v, tail_mask(count))                                      \
        EACH_LANE(count) p[l] = v[l];                                                       \
    }

#define LANEWISE1(name, T, f) static inline T name(T a) { EACH_LANE(LANES) a[l] = f(a[l]); return a; }
#define LANEWISE2(name, T, f) \
    static inline T name(T a, T b) { EACH_LANE(LANES) a[l] = f(a[l], b[l]); return a; }

/* A shift by the width or more moves every bit out. */
#define INTEGER_VECTOR_OPS(T, WIDTH)                                                    \
    COMMON_OPS(T, WIDTH)                                                                \
    LANEWISE2(pow_##T, T, scalar_pow_##T)                                               \
    INLINE T abs_##T(T a) { return select_##T(CONVERT(a < 0, b8), -a, a); }             \
    INLINE T shl_##T(T a, T b) {                                                        \
        const T##_t last = 8 * sizeof(T##_t) - 1;                                       \
        return (T)((u##WIDTH)a << (u##WIDTH)(b & last)) & (T)((b & (T##_t)~last) == 0); \
    }                                                                                   \
    INLINE T shr_##T(T a, T b) {                                                        \
        const T##_t last = 8 * sizeof(T##_t) - 1;                                       \
        const T fits = (T)((b & (T##_t)~last) == 0);                                    \
        return ((a >> (b & last)) & fits) | ((T)(a < 0) & ~fits);                       \
    }

INTEGER_VECTOR_OPS(i8, 8)
INTEGER_VECTOR_OPS(i16, 16)
INTEGER_VECTOR_OPS(i32, 32)
INTEGER_VECTOR_OPS(i64, 64)
INTEGER_VECTOR_OPS(u8, 8)
INTEGER_VECTOR_OPS(u16, 16)
INTEGER_VECTOR_OPS(u32, 32)
INTEGER_VECTOR_OPS(u64, 64)
COMMON_OPS(f32, 32)
COMMON_OPS(f64, 64)
EXTREMES(i8, WINNER) EXTREMES(i16, WINNER) EXTREMES(i32, WINNER) EXTREMES(i64, WINNER_BY_HALVES)
EXTREMES(u8, WINNER) EXTREMES(u16, WINNER) EXTREMES(u32, WINNER) EXTREMES(u64, WINNER_BY_HALVES)
EXTREMES(f64, WINNER_BY_HALVES)

#ifdef X86_EXTREME /* a float of all ones is a NaN */
INLINE f32 maximum_f32(f32 a, f32 b) { return (f32)((i32)X86_EXTREME(max, a, b) | (a != a)); }
INLINE f32 minimum_f32(f32 a, f32 b) { return (f32)((i32)X86_EXTREME(min, a, b) | (a != a)); }
#else
EXTREMES(f32, WINNER)
#endif

/* An index that differs between the lanes is its value in the first, and a small drift from that. */
INLINE int saturated(index_t x) { return index_minimum(index_maximum(x, -(1 << 30)), 1 << 30); }
INLINE b8 drift_mask(index_t first, i32 drift) { return drift + saturated(first) >= 0; }
INLINE i32 drift_floordiv(int remainder, i32 drift, int divisor) {
    const int lift = (1 << 20) / divisor + 1; /* unsigned division is quicker */
    return (i32)((u32)(drift + (remainder + lift * divisor)) / (u32_t)divisor) - lift;
}
INLINE i32 drift_mod(int remainder, i32 drift, int divisor) {
    return drift - drift_floordiv(remainder, drift, divisor) * divisor;
}
INLINE i32 drift_minimum(index_t gap, i32 a, i32 b) {
    return minimum_i32(a + saturated(index_maximum(gap, 0)), b + saturated(index_maximum(-gap, 0)));
}
INLINE i32 drift_maximum(index_t gap, i32 a, i32 b) { return -drift_minimum(-gap, -a, -b); }

INLINE b8 at_most(i32 x, index_t limit) {
    return (x <= (i32_t)index_minimum(limit, __INT32_MAX__)) & -(limit >= -__INT32_MAX__ - 1);
}
INLINE b8 at_least(i32 x, index_t limit) { return ~at_most(x, limit - 1); }

/* Lane l gets element at[l] of `a`, or of `a` followed by `b`. The index wraps around. */
#if defined(__clang__)
#define PERMUTED(T, a, at) ({ const T from = a; const i32 to = at & (LANES - 1); GATHER(T, from[to[l]]); })
#define PERMUTED_PAIR(T, a, b, at) select_##T((at & LANES) != 0, PERMUTED(T, b, at), PERMUTED(T, a, at))
#else
#define PERMUTED(T, a, at) __builtin_shuffle(a, CONVERT(at, T))
#define PERMUTED_PAIR(T, a, b, at) __builtin_shuffle(a, b, CONVERT(at, T))
#endif

/* p[first + drift], from `count` vectors that start at first + low. Each vector is made to start at
 * one of the buffer's elements, from `least` to `last`; all that it then loses lies outside. */
#define PART(T, p, n, last) load_##T((const T##_t *)p + index_minimum(start + n * LANES, last))
#define WINDOW(T, p, first, drift, low, count, may_underrun, least, last) ({                            \
    const index_t start = may_underrun ? index_maximum(first + low, least) : first + low;               \
    const i32 at = drift + (i32_t)(first - start);                                                      \
    WINDOW_##count(T, PART(T, p, 0, last), PART(T, p, 1, last), PART(T, p, 2, last), PART(T, p, 3, last)); })
#define WINDOW_1(T, a, b, c, d) PERMUTED(T, a, at)
#define WINDOW_2(T, a, b, c, d) PERMUTED_PAIR(T, a, b, at)
#define WINDOW_3(T, a, b, c, d) select_##T(at < 2 * LANES, PERMUTED_PAIR(T, a, b, at), PERMUTED(T, c, at))
#define WINDOW_4(T, a, b, c, d) select_##T(at < 2 * LANES, PERMUTED_PAIR(T, a, b, at), PERMUTED_PAIR(T, c, d, at))

/* p[at[l]] in the wanted lanes, and zero in the others. Those read p[0], so none needs a branch. */
#define MASKED_GATHER(T, p, INDEX, at, wanted) ({                 \
    const INDEX safe = select_##INDEX(wanted, at, splat_##INDEX(0)); \
    select_##T(wanted, GATHER(T, (p)[safe[l]]), splat_##T(0)); })
INLINE f32 gather_f32(const void *p, i32 at, b8 wanted) {
#if LANES == 16 && defined(__AVX512F__)
    return __builtin_ia32_gathersiv16sf((f32){0}, p, at, LANE_BITS(wanted), 4);
#else
    return MASKED_GATHER(f32, (const f32_t *)p, i32, at, wanted);
#endif
}

/* square[r][l] = from[l * stride + r] for `count` lanes. */
#define TRANSPOSE(T, BITS, square, from, stride, count) {                                        \
    T a[LANES];                                                                                  \
    const T##_t *column = from;                                                                  \
    _Pragma("GCC unroll 16") EACH_LANE(LANES) a[l] = load_##T(column), column += l + 1 < count ? stride : 0; \
    TRANSPOSE_VECTORS(BITS, square, a)                                                           \
}

#define select_b8 select_i32
#define select_f16 select_f32
#define select_bf16 select_f32

/* Between bytes and 32-bit lanes, for which GCC takes several steps or goes lane by lane. */
#if LANES == 16 && defined(__AVX512F__)
#define ONE_INSTRUCTION(name, T, x) ({ T result; __asm__(name " %1, %0" : "=v"(result) : "v"(x)); result; })
INLINE i32 widen_i8(i8 x) { return ONE_INSTRUCTION("vpmovsxbd", i32, x); }
INLINE i32 widen_u8(u8 x) { return ONE_INSTRUCTION("vpmovzxbd", i32, x); }
INLINE i8 low_bytes(i32 x) { return ONE_INSTRUCTION("vpmovdb", i8, x); }
#else
INLINE i32 widen_i8(i8 x) { return CONVERT(CONVERT(x, i16), i32); }
INLINE i32 widen_u8(u8 x) { return CONVERT(CONVERT(x, u16), i32); }
INLINE i8 low_bytes(i32 x) { return CONVERT(CONVERT(x, i16), i8); }
#endif

/* From the form in memory to the form in registers, and back. */
INLINE b8 decode_b8(u8 bits) { return CONVERT(CONVERT(bits, u16), i32) != 0; }
INLINE u8 encode_b8(b8 m) { return CONVERT(CONVERT(m & 1, u16), u8); }

#if defined(__AVX2__) && LANES >= 8 && !defined(__clang__) /* GCC would widen the two halves, and join them */
INLINE f32 decode_bf16(u16 bits) { u32 wide; __asm__("vpmovzxwd %1, %0" : "=v"(wide) : "vm"(bits)); return (f32)(wide << 16); }
#else
INLINE f32 decode_bf16(u16 bits) { return (f32)(CONVERT(bits, u32) << 16); }
#endif

/* `round` gives the nearest 16-bit value, in its form in registers. `truncate` encodes one that is exact. */
#if LANES == 16 && defined(__AVX512F__) /* the instruction for this flushes subnormals */
INLINE f32 round_bf16(f32 x) {
    u32 rounded = splat_u32(0x7fc00000), sum;
    u16_t lanes;
    __asm__("vptestmd %[odd], %[x], %[k]\n vpblendmd %[half], %[below], %[sum]%{%[k]%}\n vpaddd %[x], %[sum], %[sum]\n"
            "vcmpordps %[x], %[x], %[k]\n vpandd %[high], %[sum], %[rounded]%{%[k]%}"
            : [rounded] "+v"(rounded), [sum] "=&v"(sum), [k] "=&Yk"(lanes)
            : [x] "v"(x), [odd] "v"(splat_u32(0x10000)), [half] "v"(splat_u32(0x8000)), [below] "v"(splat_u32(0x7fff)), [high] "v"(splat_u32(0xffff0000)));
    return (f32)rounded;
}
INLINE u16 truncate_bf16(f32 x) { return ONE_INSTRUCTION("vpmovdw", u16, (u32)x >> 16); }
#else
INLINE f32 round_bf16(f32 x) { return (f32)select_u32(x != x, splat_u32(0x7fc00000), ((u32)x + 0x7fff + ((u32)x >> 16 & 1)) & 0xffff0000); }
INLINE u16 truncate_bf16(f32 x) { return CONVERT((u32)x >> 16, u16); }
#endif
INLINE u16 encode_bf16(f32 x) { return truncate_bf16(round_bf16(x)); }

#if defined(__aarch64__) || (defined(__clang__) && defined(__F16C__))
typedef __fp16 native_f16 __attribute__((vector_size(LANES * 2)));
INLINE f32 decode_f16(u16 bits) { return CONVERT((native_f16)bits, f32); }
INLINE u16 encode_f16(f32 x) { return (u16)CONVERT(x, native_f16); }
#elif LANES == 16 && defined(__AVX512F__)
INLINE f32 decode_f16(u16 bits) { return __builtin_ia32_vcvtph2ps512_mask((i16)bits, (f32){0}, -1, 4); }
INLINE u16 encode_f16(f32 x) { return (u16)__builtin_ia32_vcvtps2ph512_mask(x, 0, (i16){0}, -1); }
#elif LANES == 8 && defined(__F16C__)
INLINE f32 decode_f16(u16 bits) { return __builtin_ia32_vcvtph2ps256((i16)bits); }
INLINE u16 encode_f16(f32 x) { return (u16)__builtin_ia32_vcvtps2ph256(x, 0); }
#else
INLINE f32 decode_f16(u16 bits) {
    const i32 wide = CONVERT(bits, i32), size = wide & 0x7fff;
    const i32 normal = (size << 13) + select_i32(size >= 0x7c00, splat_i32(224 << 23), splat_i32(112 << 23));
    const i32 subnormal = (i32)(CONVERT(size, f32) * 0x1p-24f);
    return (f32)(select_i32(size < 0x400, subnormal, normal) | (i32)((u32)(wide ^ size) << 16));
}
INLINE u16 encode_f16(f32 x) {
    const i32 size = (i32)x & 0x7fffffff;
    /* Adding one half leaves a small number's bits rounded at the subnormals' spacing. */
    const i32 subnormal = (i32)((f32)size + 0.5f) - 0x3f000000;
    const i32 normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    i32 bits = select_i32(size < 113 << 23, subnormal, normal);
    bits = select_i32(size >= 143 << 23, 0x7c00 | ((x != x) & 0x200), bits);
    return CONVERT(bits | ((i32)x >> 16 & 0x8000), u16);
}
#endif
INLINE f32 round_f16(f32 x) { return decode_f16(encode_f16(x)); }
#define truncate_f16 encode_f16

/* A long float32 sum accumulates in float64, as two halves that each fit a register. */
typedef f32_t half_f32 __attribute__((vector_size(LANES * 2)));
typedef f64_t half_f64 __attribute__((vector_size(LANES * 4)));
typedef union { f32 whole; half_f32 half[2]; } split_f32;
typedef struct { half_f64 low, high; } wide_acc;

/* Through a union, the two halves would be stored and then loaded as one, which stalls. */
#if defined(__clang__) || __GNUC__ >= 12
#define JOINED(T, low, high) __builtin_shufflevector(low, high, IOTA)
#else
#define JOINED(T, low, high) (split_##T){.half = {low, high}}.whole
#endif

#if LANES == 16 && defined(__AVX512F__) && !defined(__clang__)
#define widened(half) __builtin_ia32_cvtps2pd512_mask(half, (half_f64){0}, -1, 4)
#elif LANES == 8 && defined(__AVX2__) && !defined(__clang__)
#define widened __builtin_ia32_cvtps2pd256
#else
#define widened(half) CONVERT(half, half_f64)
#endif

INLINE wide_acc wide_acc_add(wide_acc acc, f32 x) {
    const split_f32 parts = {x};
    return (wide_acc){acc.low + widened(parts.half[0]), acc.high + widened(parts.half[1])};
}
INLINE f32 wide_acc_lanes(wide_acc acc) {
    return JOINED(f32, CONVERT(acc.low, half_f32), CONVERT(acc.high, half_f32));
}
INLINE f32 wide_acc_reduce(wide_acc acc) {
    const half_f64 pairs = acc.low + acc.high;
    f64_t total = 0;
    EACH_LANE(LANES / 2) total += pairs[l];
    return splat_f32(total);
}

/* A butterfly step: lane l gets lane l ^ distance. All the steps leave the reduction in every lane. */
#define SWAP_LANES(BITS, v, distance) SHUFFLE(BITS, v, v, OVER_LANES(XOR_LANE, distance))

/* `bytes` past `start` if `condition`, and else `dummy`, without a branch. */
INLINE void *select_address(int condition, void *start, uindex_t bytes, void *dummy) {
    return (void *)((uindex_t)dummy ^ ((((uindex_t)start + bytes) ^ (uindex_t)dummy) & -(uindex_t)condition));
}

/* Records the first index that was out of range. */
typedef struct { i64_t check, value, size; } fault_t;
static void report_fault(fault_t *fault, i64_t check, i64_t value, i64_t size) {
    i64_t none = 0;
    if (__atomic_compare_exchange_n(&fault->check, &none, check, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        fault->value = value, fault->size = size;
}

/* It subscripts masked copies, since the originals would be kept in memory for that. */
#define CHECK(failed, count, check, value, size) if (__builtin_expect(any_lane(failed), 0)) {             \
    const i64 bad = CONVERT(failed, i64), values = CONVERT(value, i64) & bad, sizes = CONVERT(size, i64) & bad; \
    EACH_LANE(count) if (bad[l]) report_fault(fault, check, values[l], sizes[l]);                         \
}
