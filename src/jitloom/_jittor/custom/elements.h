/* The element types of custom code, on the host and on a GPU. */

#ifdef __CUDACC__
#define JITLOOM_ANYWHERE __host__ __device__ inline
#else
#define JITLOOM_ANYWHERE inline
#endif

namespace jittor {

typedef signed char int8;
typedef short int16;
typedef int int32;
typedef long long int64;
typedef unsigned char uint8;
typedef unsigned short uint16;
typedef unsigned int uint32, uint;
typedef unsigned long long uint64;
typedef float float32;
typedef double float64;
typedef JITLOOM_INDEX index_t;

namespace detail {

union Bits { uint32 whole; float real; };
JITLOOM_ANYWHERE uint32 bits_of(float x) { Bits b; b.real = x; return b.whole; }
JITLOOM_ANYWHERE float float_of(uint32 x) { Bits b; b.whole = x; return b.real; }

struct Half {
    static JITLOOM_ANYWHERE float decode(uint16 bits) {
        const uint32 size = bits & 0x7fff, bias = size >= 0x7c00 ? 224 : 112;
        const uint32 wide = size < 0x400 ? bits_of(size / 16777216.0f) : (size << 13) + (bias << 23);
        return float_of(wide | (bits & 0x8000u) << 16);
    }
    static JITLOOM_ANYWHERE uint16 encode(float x) {
        const uint32 size = bits_of(x) & 0x7fffffff, sign = bits_of(x) >> 16 & 0x8000;
        if (size >= 143u << 23) return sign | (size > 255u << 23 ? 0x7e00 : 0x7c00);
        /* Adding one half leaves a small number's bits rounded at the subnormals' spacing. */
        if (size < 113u << 23) return sign | (bits_of(float_of(size) + 0.5f) - 0x3f000000);
        return sign | (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    }
};

struct Brain {
    static JITLOOM_ANYWHERE float decode(uint16 bits) { return float_of((uint32)bits << 16); }
    static JITLOOM_ANYWHERE uint16 encode(float x) {
        return x != x ? 0x7fc0 : (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16;
    }
};

/* Stored in 16 bits, and a float in all arithmetic. */
template <class Format> struct Narrow {
    uint16 bits;
    Narrow() = default;
    JITLOOM_ANYWHERE Narrow(float x) : bits(Format::encode(x)) {}
    template <class Other> JITLOOM_ANYWHERE Narrow(Narrow<Other> x) : Narrow((float)x) {}
    JITLOOM_ANYWHERE operator float() const { return Format::decode(bits); }
    JITLOOM_ANYWHERE Narrow& operator+=(float x) { return *this = *this + x; }
    JITLOOM_ANYWHERE Narrow& operator-=(float x) { return *this = *this - x; }
    JITLOOM_ANYWHERE Narrow& operator*=(float x) { return *this = *this * x; }
    JITLOOM_ANYWHERE Narrow& operator/=(float x) { return *this = *this / x; }
};

}  // namespace detail

typedef detail::Narrow<detail::Half> float16;
typedef detail::Narrow<detail::Brain> bfloat16;

}  // namespace jittor

using namespace jittor;
