/* What every CPU kernel starts from. No system header is included: they cost more than a kernel. */

#define INLINE static inline __attribute__((always_inline))
#define LIBM(name) __builtin_##name
#define INFINITE __builtin_inff()
#define NOT_A_NUMBER __builtin_nanf("")

typedef __INT8_TYPE__ i8_t;
typedef __INT16_TYPE__ i16_t;
typedef __INT32_TYPE__ i32_t;
typedef __INT64_TYPE__ i64_t, index_t;
typedef __UINT8_TYPE__ u8_t, b8_t;
typedef __UINT16_TYPE__ u16_t, f16_t, bf16_t;
typedef __UINT32_TYPE__ u32_t;
typedef __UINT64_TYPE__ u64_t, uindex_t;
typedef float f32_t;
typedef double f64_t;

typedef f32_t native_f32 __attribute__((vector_size(LANES * 4)));
typedef f64_t native_f64 __attribute__((vector_size(LANES * 4)));

#if LANES == 4
#define OVER_LANES(f, x) f(0, x), f(1, x), f(2, x), f(3, x)
#elif LANES == 8
#define OVER_LANES(f, x) f(0, x), f(1, x), f(2, x), f(3, x), f(4, x), f(5, x), f(6, x), f(7, x)
#else
#define OVER_LANES(f, x) f(0, x), f(1, x), f(2, x), f(3, x), f(4, x), f(5, x), f(6, x), f(7, x), \
    f(8, x), f(9, x), f(10, x), f(11, x), f(12, x), f(13, x), f(14, x), f(15, x)
#endif
#if defined(__clang__)
#define SHUFFLE(BITS, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(BITS, a, b, ...) __builtin_shuffle(a, b, (BITS){__VA_ARGS__})
#endif

/* square[r][l] = a[l][r], by log2(LANES) perfect shuffles. It overwrites `a`. */
#define ZIP(lane, half) (lane) / 2 + (lane) % 2 * LANES + (half) * LANES / 2
#define TRANSPOSE_VECTORS(BITS, square, a)                                             \
    _Pragma("GCC unroll 4") for (int round = 1; round < LANES; round *= 2) {           \
        _Pragma("GCC unroll 8") for (int l = 0; l < LANES / 2; l++) {                  \
            square[2 * l] = SHUFFLE(BITS, a[l], a[l + LANES / 2], OVER_LANES(ZIP, 0));     \
            square[2 * l + 1] = SHUFFLE(BITS, a[l], a[l + LANES / 2], OVER_LANES(ZIP, 1)); \
        }                                                                              \
        _Pragma("GCC unroll 16") for (int l = 0; l < LANES; l++) a[l] = square[l];     \
    }

/* a * b + c. Contraction is switched off, so this is the only place where one rounding is saved. */
#if !defined(__FMA__) && !defined(__aarch64__)
#define FMA_f32(a, b, c) ((a) * (b) + (c))
#define FMA_f64(a, b, c) ((a) * (b) + (c))
#elif defined(__clang__)
#define CONTRACTED(T, a, b, c) ({ _Pragma("clang fp contract(on)") T fused = (a) * (b) + (c); fused; })
#define FMA_f32(a, b, c) CONTRACTED(native_f32, a, b, c)
#define FMA_f64(a, b, c) CONTRACTED(native_f64, a, b, c)
#elif defined(__aarch64__)
#define FMA_f32(a, b, c) (native_f32)__builtin_aarch64_fmav4sf(a, b, c)
#define FMA_f64(a, b, c) (native_f64)__builtin_aarch64_fmav2df(a, b, c)
#elif LANES == 16
#define FMA_f32(a, b, c) __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4)
#define FMA_f64(a, b, c) __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4)
#elif LANES == 4
#define FMA_f32 __builtin_ia32_vfmaddps
#define FMA_f64 __builtin_ia32_vfmaddpd
#else
#define FMA_f32 __builtin_ia32_vfmaddps256
#define FMA_f64 __builtin_ia32_vfmaddpd256
#endif

/* c + the dot products of the pairs of bfloat16 in the lanes of a and b. The builtin's name and types
 * vary between compilers and their versions. */
#define VDPBF16PS(a, b, c) ({ native_f32 sum = c; __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); sum; })

/* c + the dot products of the four bytes in the lanes of a and b, which never saturate. Those of a are
 * signed, and those of b only in DOT_OF_BYTES and SDOT. */
typedef i16_t native_i16 __attribute__((vector_size(LANES * 4)));
typedef u16_t native_u16 __attribute__((vector_size(LANES * 4)));
typedef i32_t native_i32 __attribute__((vector_size(LANES * 4)));
#define EVEN_BYTES(x) ((native_i16)((native_u16)(x) << 8) >> 8)
#define ODD_BYTES(x) ((native_i16)(x) >> 8)
#define VPDPBUSD(a, b, c) ({ native_i32 sum = c; __asm__("vpdpbusd %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b)); sum; })
#define VPMADDWD(a, b) ({ native_i32 pairs; __asm__("vpmaddwd %1, %2, %0" : "=v"(pairs) : "v"(a), "v"(b)); pairs; })
#define DOT_BY_VPMADDWD(a, b, c) ((c) + VPMADDWD(EVEN_BYTES(a), (native_u16)(b) & 255) + VPMADDWD(ODD_BYTES(a), (native_u16)(b) >> 8))
#define SUM_OF_HALVES(x) ({ const native_i32 both = (native_i32)(x); (both << 16 >> 16) + (both >> 16); })
#define DOT_OF_BYTES(a, b, c) ((c) + SUM_OF_HALVES(EVEN_BYTES(a) * EVEN_BYTES(b)) + SUM_OF_HALVES(ODD_BYTES(a) * ODD_BYTES(b)))

/* The same two kinds of dot product on Arm. Each names its feature, so that no flag has to. */
#define ARM_DOT(T, instruction, a, b, c) ({ T sum = c; __asm__(".arch armv8.2-a+" instruction : "+w"(sum) : "w"(a), "w"(b)); sum; })
#define BFDOT(a, b, c) ARM_DOT(native_f32, "bf16\nbfdot %0.4s, %1.8h, %2.8h", a, b, c)
#define SDOT(a, b, c) ARM_DOT(native_i32, "dotprod\nsdot %0.4s, %1.16b, %2.16b", a, b, c)

/* x86 gives `a` where it wins, and else `b`, in one instruction. */
#if LANES == 16 && defined(__AVX512F__) && defined(__clang__)
#define X86_EXTREME(name, a, b) __builtin_ia32_##name##ps512(a, b, 4)
#elif LANES == 16 && defined(__AVX512F__)
#define X86_EXTREME(name, a, b) __builtin_ia32_##name##ps512_mask(a, b, a, -1, 4)
#elif LANES == 8 && defined(__AVX2__)
#define X86_EXTREME(name, a, b) __builtin_ia32_##name##ps256(a, b)
#endif
