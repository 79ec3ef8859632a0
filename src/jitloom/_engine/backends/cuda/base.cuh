/* What every CUDA kernel starts from. NVRTC needs no header for any of it. */

#define INLINE static __device__ __forceinline__
#define LIBM(name) name
#define INFINITE __int_as_float(0x7f800000)
#define NOT_A_NUMBER __int_as_float(0x7fc00000)
#define EACH_LANE(count) _Pragma("unroll") for (int l = 0; l < (count); l++)

/* `f32_t` is an element in memory and `f32` one in a register, where 16-bit floats are widened. */
typedef signed char i8_t, i8;
typedef short i16_t, i16;
typedef int i32_t, i32;
typedef long long i64_t, i64;
typedef unsigned char u8_t, u8, b8_t;
typedef unsigned short u16_t, u16, f16_t, bf16_t;
typedef unsigned u32_t, u32;
typedef unsigned long long u64_t, u64;
typedef float f32_t, f32, f16, bf16;
typedef double f64_t, f64;
typedef bool b8;

template <class To, class From> INLINE To bits_as(From from) {
    union { From from; To to; } both;
    both.to = To();
    both.from = from;
    return both.to;
}
