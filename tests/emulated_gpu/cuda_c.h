/* The words that CUDA C adds to C++, for g++. It includes no system header, as NVRTC has none. */

#include "threads.h"

#define __global__
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)
#define __shared__ static  /* blocks run one at a time */

#define threadIdx emulated_thread
#define blockIdx emulated_block
#define blockDim emulated_block_size
#define gridDim emulated_grid_size
constexpr int warpSize = 32;
typedef __SIZE_TYPE__ size_t;

#define __syncthreads() emulated_barrier(__LINE__)
inline void __threadfence() {}
inline void __syncwarp(unsigned mask = ~0u) { emulated_exchange(Exchange::none, mask, 0, 0, 32); }
inline unsigned __ballot_sync(unsigned mask, int vote) {
    return emulated_exchange(Exchange::ballot, mask, vote != 0, 0, 32);
}

#define EMULATED_SHUFFLE(name, kind)                                                      \
    template <class T> T name(unsigned mask, T x, int operand, int width = 32) {          \
        union { unsigned long long bits; T value; } both = {0};                           \
        both.value = x;                                                                   \
        both.bits = emulated_exchange(Exchange::kind, mask, both.bits, operand, width);   \
        return both.value;                                                                \
    }
EMULATED_SHUFFLE(__shfl_sync, indexed)
EMULATED_SHUFFLE(__shfl_up_sync, up)
EMULATED_SHUFFLE(__shfl_down_sync, down)
EMULATED_SHUFFLE(__shfl_xor_sync, butterfly)

/* No thread is interrupted, so plain updates are atomic. Each exists only for the types it has on a GPU. */
#define EMULATED_ATOMIC(name, T, updated) \
    inline T name(T *p, T x) { const T old = *p; *p = updated; return old; }
#define EMULATED_INTEGER_ATOMICS(T)                                                         \
    EMULATED_ATOMIC(atomicAdd, T, old + x) EMULATED_ATOMIC(atomicExch, T, x)                \
    EMULATED_ATOMIC(atomicMin, T, x < old ? x : old) EMULATED_ATOMIC(atomicOr, T, old | x)  \
    EMULATED_ATOMIC(atomicMax, T, x > old ? x : old) EMULATED_ATOMIC(atomicAnd, T, old & x) \
    inline T atomicCAS(T *p, T expected, T x) { const T old = *p; *p = old == expected ? x : old; return old; }
EMULATED_INTEGER_ATOMICS(int)
EMULATED_INTEGER_ATOMICS(unsigned)
EMULATED_INTEGER_ATOMICS(unsigned long long)
EMULATED_ATOMIC(atomicAdd, float, old + x)
EMULATED_ATOMIC(atomicAdd, double, old + x)
EMULATED_ATOMIC(atomicExch, float, x)

#define __int_as_float(x) __builtin_bit_cast(float, (int)(x))
#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __float_as_int(x) __builtin_bit_cast(int, (float)(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, (float)(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, (double)(x))
#define __umulhi(a, b) (unsigned)((unsigned long long)(unsigned)(a) * (unsigned)(b) >> 32)
#define __popc __builtin_popcount
#define __ldg(p) (*(p))
#define isnan __builtin_isnan
#define isinf __builtin_isinf
#define isfinite __builtin_isfinite
#define signbit __builtin_signbit

/* The float forms go through double, since some of the host's are less exact than CUDA promises. */
#define LIBM_1(name) \
    extern "C" double name(double); inline float name##f(float x) { return name(x); }
#define LIBM_2(name) \
    extern "C" double name(double, double); inline float name##f(float x, float y) { return name(x, y); }
LIBM_1(exp) LIBM_1(exp2) LIBM_1(expm1) LIBM_1(log) LIBM_1(log2) LIBM_1(log10) LIBM_1(log1p)
LIBM_1(sin) LIBM_1(cos) LIBM_1(tan) LIBM_1(asin) LIBM_1(acos) LIBM_1(atan)
LIBM_1(sinh) LIBM_1(cosh) LIBM_1(tanh) LIBM_1(asinh) LIBM_1(acosh) LIBM_1(atanh)
LIBM_1(sqrt) LIBM_1(cbrt) LIBM_1(erf) LIBM_1(erfc) LIBM_1(lgamma) LIBM_1(tgamma) LIBM_1(fabs)
LIBM_1(floor) LIBM_1(ceil) LIBM_1(trunc) LIBM_1(round) LIBM_1(rint) LIBM_1(nearbyint)
LIBM_2(pow) LIBM_2(fmod) LIBM_2(atan2) LIBM_2(copysign) LIBM_2(hypot) LIBM_2(fmax) LIBM_2(fmin)
extern "C" { float fmaf(float, float, float); double fma(double, double, double); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }
template <class T> T abs(T x) { return x < 0 ? -x : x; }

/* For a kernel whose parameters are not all words: takes the address of each. */
template <auto KERNEL> struct EmulatedAdapter;
template <class... Parameter, void (*KERNEL)(Parameter...)> struct EmulatedAdapter<KERNEL> {
    template <int... N> static void spread(void **addresses) { KERNEL(*(Parameter *)addresses[N]...); }
    static void call(void **addresses) { spread<__integer_pack(int(sizeof...(Parameter)))...>(addresses); }
    static constexpr int sizes[] = {sizeof(Parameter)..., 0};
};

/* Shared memory is all that a module leaves uninitialised. */
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];
extern "C" char *const emulated_shared_memory[] = {__bss_start, _end};
