/* Loops that one thread runs at the processor's limits. LANES is given on the command line. */

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));

/* CHAINS independent chains hide the latency of a multiply-add, and all stay in registers. */
float multiply_add(long count, float factor) {
    vector chains[CHAINS], total = {0};
    const vector factors = total + factor;
#pragma GCC unroll 32
    for (int n = 0; n < CHAINS; n++) chains[n] = factors + (float)n;
    for (; count > 0; count -= CHAINS * LANES) {
#pragma GCC unroll 32
        for (int n = 0; n < CHAINS; n++) chains[n] += chains[n] * factors;
    }
#pragma GCC unroll 32
    for (int n = 0; n < CHAINS; n++) total += chains[n];
    return total[0];
}

#ifdef __AVX512F__
/* Likewise with a dot product of `group` elements in each lane, for a processor that has the instruction. */
#define DOT_PRODUCTS(instruction, group)                                                    \
    void instruction(long count) {                                                          \
        vector chains[CHAINS] = {0}, factors = {0};                                         \
        for (; count > 0; count -= CHAINS * LANES * group)                                  \
            _Pragma("GCC unroll 32") for (int n = 0; n < CHAINS; n++)                       \
                __asm__ volatile(#instruction " %1, %1, %0" : "+v"(chains[n]) : "v"(factors)); \
    }
DOT_PRODUCTS(vdpbf16ps, 2)
DOT_PRODUCTS(vpdpbusd, 4)
#endif

/* Several streams at once keep more reads in flight than one does. */
float read_all(const vector *elements, long bytes) {
    enum { STREAMS = 4 };
    const long length = bytes / sizeof(vector) / STREAMS;
    vector sums[STREAMS] = {0};
    for (long i = 0; i < length; i++) {
#pragma GCC unroll 4
        for (int n = 0; n < STREAMS; n++) sums[n] += elements[n * length + i];
    }
    return (sums[0] + sums[1] + sums[2] + sums[3])[0];
}
