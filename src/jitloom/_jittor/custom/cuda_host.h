/* The part of the CUDA runtime that the host code of a custom op may call. Everything goes through
 * the callbacks of cuda.py onto jitloom's one stream, and a failure ends the op with its cause. */

#define __CUDACC__
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(long long x = 1, long long y = 1, long long z = 1) : x(x), y(y), z(z) {}
};

#define JITLOOM_VECTORS(name, T)                                                   \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                             \
    struct name##3 { T x, y, z; };                                                 \
    struct alignas(16) name##4 { T x, y, z, w; };                                  \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }                     \
    inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }             \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
JITLOOM_VECTORS(int, int)
JITLOOM_VECTORS(uint, unsigned)
JITLOOM_VECTORS(float, float)
JITLOOM_VECTORS(double, double)

typedef jittor::float16 half, __half;
typedef void* cudaStream_t;
enum cudaError_t { cudaSuccess };
enum cudaMemcpyKind {
    cudaMemcpyHostToHost, cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice,
    cudaMemcpyDefault,
};

template <class A, class B> constexpr std::common_type_t<A, B> min(A a, B b) { return b < a ? b : a; }
template <class A, class B> constexpr std::common_type_t<A, B> max(A a, B b) { return a < b ? b : a; }

/* A template argument, as NVRTC should read it. GCC would leave out a namespace around these. */
template <class T> string jitloom_spelled() {
    const string text = __PRETTY_FUNCTION__;
    const size_t start = text.find("T = ") + 4;
    return text.substr(start, std::min(text.find(';', start), text.size() - 1) - start);
}
template <auto value> string jitloom_spelled() {
    return "(" + jitloom_spelled<decltype(value)>() + ")" + std::to_string((long long)value);
}

namespace jittor {
namespace detail {

/* Each returns whether it succeeded. */
struct Gpu {
    int (*launch)(const char* name, const unsigned* shape, void* const* arguments);
    int (*fill)(void* target, int byte, size_t count);
    int (*copy)(void* target, const void* source, size_t count, int kind);
    int (*allocate)(void** result, size_t count);
    int (*free)(void* address);
    int (*synchronize)();
};
static const Gpu* gpu;

inline cudaError_t checked(int succeeded) {
    if (!succeeded) throw std::runtime_error("a call to the GPU failed");
    return cudaSuccess;
}

/* What stood between <<< and >>>. */
struct Launch {
    unsigned shape[7];
    Launch(dim3 grid, dim3 block, size_t shared = 0, cudaStream_t = nullptr)
        : shape{grid.x, grid.y, grid.z, block.x, block.y, block.z, (unsigned)shared} {}
    void run(string name, std::initializer_list<string> types, std::initializer_list<void*> arguments) const {
        for (const string& type : types) name += (&type == types.begin() ? "<" : ", ") + type;
        checked(gpu->launch((types.size() ? name + ">" : name).c_str(), shape, arguments.begin()));
    }
};

}  // namespace detail
}  // namespace jittor

inline cudaError_t cudaMemsetAsync(void* target, int byte, size_t count, cudaStream_t = nullptr) {
    return jittor::detail::checked(jittor::detail::gpu->fill(target, byte, count));
}
inline cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t count, cudaMemcpyKind kind, cudaStream_t = nullptr) {
    return jittor::detail::checked(jittor::detail::gpu->copy(target, source, count, kind));
}
template <class T> cudaError_t cudaMalloc(T** result, size_t count) {
    return jittor::detail::checked(jittor::detail::gpu->allocate((void**)result, count));
}
inline cudaError_t cudaFree(void* address) { return jittor::detail::checked(jittor::detail::gpu->free(address)); }
inline cudaError_t cudaDeviceSynchronize() { return jittor::detail::checked(jittor::detail::gpu->synchronize()); }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaDeviceSynchronize(); }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }
#define cudaMemset cudaMemsetAsync
#define cudaMemcpy cudaMemcpyAsync
#define cudaPeekAtLastError cudaGetLastError
#define checkCudaErrors(call) (call)

namespace jittor {

/* Jittor's way to borrow memory: exe.allocator->alloc(bytes, allocation). */
static struct Allocator {
    void* alloc(size_t count, size_t& allocation) {
        void* address;
        cudaMalloc(&address, count);
        allocation = (size_t)address;
        return address;
    }
    void free(void* address, size_t, size_t) { cudaFree(address); }
} jitloom_allocator;
static const struct { Allocator *allocator, *temp_allocator; } exe{&jitloom_allocator, &jitloom_allocator};

}  // namespace jittor
