/* What the kernels of a custom op would get from the standard headers, which NVRTC lacks. */

typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned uint32_t;
typedef unsigned long uint64_t;
typedef jittor::float16 half, __half;

__device__ inline float __half2float(half x) { return x; }
__device__ inline half __float2half(float x) { return x; }

#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#define FLT_MAX 3.402823466e+38f
#define FLT_MIN 1.175494351e-38f
#define FLT_EPSILON 1.192092896e-7f
#define DBL_MAX 1.7976931348623157e+308
#define DBL_MIN 2.2250738585072014e-308
#define DBL_EPSILON 2.220446049250313e-16
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define M_PI 3.14159265358979323846
#define M_E 2.71828182845904523536

namespace std {

using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t;
using ::size_t, ::min, ::max, ::abs, ::fabs, ::fmin, ::fmax, ::fmod, ::floor, ::ceil, ::round;
using ::sqrt, ::pow, ::exp, ::expm1, ::log, ::log2, ::log1p, ::erf, ::isnan, ::isinf, ::isfinite;
using ::sin, ::cos, ::tan, ::asin, ::acos, ::atan, ::atan2, ::sinh, ::cosh, ::tanh;

template <class T> __device__ void swap(T& a, T& b) {
    const T kept = a;
    a = b, b = kept;
}

template <class T> struct numeric_limits;
#define JITLOOM_LIMITS(T, LEAST, LOWEST, GREATEST, EPSILON, ENDLESS)   \
    template <> struct numeric_limits<T> {                             \
        static __device__ constexpr T min() { return LEAST; }          \
        static __device__ constexpr T lowest() { return LOWEST; }      \
        static __device__ constexpr T max() { return GREATEST; }       \
        static __device__ constexpr T epsilon() { return EPSILON; }    \
        static __device__ T infinity() { return ENDLESS; }             \
    };
JITLOOM_LIMITS(int, INT_MIN, INT_MIN, INT_MAX, 0, 0)
JITLOOM_LIMITS(float, FLT_MIN, -FLT_MAX, FLT_MAX, FLT_EPSILON, INFINITY)
JITLOOM_LIMITS(double, DBL_MIN, -DBL_MAX, DBL_MAX, DBL_EPSILON, INFINITY)

}  // namespace std
