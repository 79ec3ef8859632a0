/* Prefix reductions and argsorts along rows. A block takes one row. */

/* A pass takes THREADS runs of RUN elements: each thread scans its run, and the block the runs. */
template <int THREADS, class Acc, class T, class Op>
INLINE void prefix_reduce_row(const T *from, T *to, i64 length, Acc identity, Op op) {
    const int RUN = 8;
    __shared__ Acc partials[THREADS];
    Acc carry = identity;
    for (i64 start = 0; start < length; start += THREADS * RUN) {
        const i64 first = start + threadIdx.x * RUN;
        Acc acc = identity, prefix[RUN];
        EACH_LANE(RUN) prefix[l] = acc = first + l < length ? op(acc, from[first + l]) : acc;
        for (int distance = 1; distance < THREADS; distance *= 2) {
            partials[threadIdx.x] = acc;
            __syncthreads();
            if (threadIdx.x >= distance) acc = op(partials[threadIdx.x - distance], acc);
            __syncthreads();
        }
        partials[threadIdx.x] = acc;
        __syncthreads();
        const Acc before = threadIdx.x ? op(carry, partials[threadIdx.x - 1]) : carry;
        EACH_LANE(RUN) if (first + l < length) to[first + l] = op(before, prefix[l]);
        carry = op(carry, partials[THREADS - 1]);
        __syncthreads();
    }
}

/* A bitonic network whose every comparison puts the lesser first, so it needs no padding.
 * NaN is the greatest, and ties go by position, which makes the sort stable. */
template <int THREADS, bool DESCENDING, class T>
INLINE void sort_row(const T *row, i64 *positions, i64 length) {
    auto before = [](T a, T b) {
        const T low = DESCENDING ? b : a, high = DESCENDING ? a : b;
        return low < high || (high != high && low == low);
    };
    for (i64 n = threadIdx.x; n < length; n += THREADS) positions[n] = n;
    for (i64 span = 2; span / 2 < length; span *= 2)
        for (i64 half = span / 2; half; half /= 2) {
            __syncthreads();
            for (i64 pair = threadIdx.x;; pair += THREADS) {
                const i64 first = 2 * pair - (pair & (half - 1));
                if (first >= length) break;
                const i64 second = first ^ (2 * half == span ? span - 1 : half);
                if (second >= length) continue;
                const i64 a = positions[first], b = positions[second];
                if (before(row[b], row[a]) || (!before(row[a], row[b]) && b < a))
                    positions[first] = b, positions[second] = a;
            }
        }
}
