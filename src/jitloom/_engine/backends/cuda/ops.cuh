/* Element-wise ops, vectorised accesses, reductions over a thread group, and atomics. */

#ifdef __CUDA_ARCH__
INLINE f32 decode_f16(u16 bits) { f32 x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
INLINE u16 encode_f16(f32 x) { u16 bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits; }
#else
INLINE f32 decode_f16(u16 bits) { return bits_as<_Float16>(bits); }
INLINE u16 encode_f16(f32 x) { return bits_as<u16>((_Float16)x); }
#endif
INLINE f32 decode_bf16(u16 bits) { return bits_as<f32>((u32)bits << 16); }
INLINE u16 encode_bf16(f32 x) {
#if __CUDA_ARCH__ >= 800
    u16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
#else
    const u32 bits = bits_as<u32>(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}
INLINE b8 decode_b8(u8 bits) { return bits != 0; }
INLINE u8 encode_b8(b8 x) { return x; }

#define COMMON_OPS(T)                                                     \
    INLINE T maximum_##T(T a, T b) { return a > b || a != a ? a : b; }    \
    INLINE T minimum_##T(T a, T b) { return a < b || a != a ? a : b; }    \
    INLINE T floordiv_##T(T a, T b) { return scalar_floordiv_##T(a, b); } \
    INLINE T mod_##T(T a, T b) { return scalar_mod_##T(a, b); }           \
    INLINE T pow_##T(T a, T b) { return scalar_pow_##T(a, b); }

/* A shift by the width or more moves every bit out. */
#define INTEGER_KERNEL_OPS(T)                                                            \
    COMMON_OPS(T)                                                                        \
    INLINE T abs_##T(T a) { return a < 0 ? (T)(0 - (u64)a) : a; }                        \
    INLINE T shl_##T(T a, T b) { return (u64)b < 8 * sizeof(T) ? (T)((u64)a << b) : 0; } \
    INLINE T shr_##T(T a, T b) { return (u64)b < 8 * sizeof(T) ? a >> b : a < 0 ? -1 : 0; }

INTEGER_KERNEL_OPS(i8) INTEGER_KERNEL_OPS(i16) INTEGER_KERNEL_OPS(i32) INTEGER_KERNEL_OPS(i64)
INTEGER_KERNEL_OPS(u8) INTEGER_KERNEL_OPS(u16) INTEGER_KERNEL_OPS(u32) INTEGER_KERNEL_OPS(u64)
COMMON_OPS(f32) COMMON_OPS(f64)

/* Neighbouring elements that move in accesses of up to 16 bytes. */
template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
    T lane[N];
};
template <int N, class T> INLINE Pack<T, N> load_pack(const T *p) { return *(const Pack<T, N> *)p; }
template <int N, class T> INLINE void store_pack(T *p, Pack<T, N> pack) { *(Pack<T, N> *)p = pack; }

template <class T> INLINE T shuffle_xor(T x, int distance) {
    if (sizeof(T) == 8) return bits_as<T>(__shfl_xor_sync(0xffffffff, bits_as<u64>(x), distance));
    return bits_as<T>(__shfl_xor_sync(0xffffffff, bits_as<u32>(x), distance));
}

/* One array for all of a kernel's reductions, since a block has only 48 KiB of static shared
 * memory. It waits until the array's last user is done. */
template <int COUNT> INLINE void *shared_words() {
    __shared__ u64 words[COUNT];
    __syncthreads();
    return words;
}

/* Every thread of a group gets the result. Here the group's threads are adjacent, and a group
 * that is larger than a warp is the whole block. */
template <int GROUP, class T, class Op> INLINE T group_reduce(T x, Op op) {
    _Pragma("unroll")
    for (int distance = (GROUP < 32 ? GROUP : 32) / 2; distance; distance /= 2)
        x = op(x, shuffle_xor(x, distance));
    if (GROUP > 32) {
        T *const of_warp = (T *)shared_words<32>();
        if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
        __syncthreads();
        x = of_warp[0];
        _Pragma("unroll") for (int warp = 1; warp < GROUP / 32; warp++) x = op(x, of_warp[warp]);
    }
    return x;
}

/* Here the block's ROWS rows are adjacent, and a group's threads are ROWS apart. */
template <int GROUP, int ROWS, class T, class Op> INLINE T group_reduce_strided(T x, Op op) {
    T *const of_thread = (T *)shared_words<GROUP * ROWS>();
    of_thread[threadIdx.x] = x;
    __syncthreads();
    x = of_thread[threadIdx.x % ROWS];
    _Pragma("unroll 4") for (int m = 1; m < GROUP; m++) x = op(x, of_thread[m * ROWS + threadIdx.x % ROWS]);
    return x;
}

/* *p = op(*p), atomically, by swapping the aligned word that holds the element. */
template <class Word, class T, class Op> INLINE void update_word(T *p, Op op) {
    Word *word = (Word *)((u64)p & ~(u64)(sizeof(Word) - 1));
    const int position = ((u64)p - (u64)word) / sizeof(T);
    Word seen = *word, expected;
    do {
        expected = seen;
        auto pack = bits_as<Pack<T, sizeof(Word) / sizeof(T)>>(seen);
        pack.lane[position] = op(pack.lane[position]);
        seen = atomicCAS(word, expected, bits_as<Word>(pack));
    } while (seen != expected);
}
template <class T, class Op> INLINE void update_atomically(T *p, Op op) {
    if constexpr (sizeof(T) == 8) update_word<u64>(p, op);
    else update_word<u32>(p, op);
}

/* Records the first index that was out of range. */
struct fault_t { u64 check; i64 value, size; };
INLINE void report_fault(fault_t *fault, u64 check, i64 value, i64 size) {
    if (atomicCAS(&fault->check, 0ULL, check) == 0) fault->value = value, fault->size = size;
}
