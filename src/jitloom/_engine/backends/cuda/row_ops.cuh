/* Prefix reductions and argsorts along rows. A block takes a row, or a chunk of one. */

/* This block's share of the rows, each of which is cut into `count` chunks. */
struct Chunk { i64 row, number, count, start, stop; };
template <int CHUNK> INLINE Chunk own_chunk(i64 length) {
    const i64 count = (length + CHUNK - 1) / CHUNK, number = blockIdx.x % count, start = number * CHUNK;
    return {blockIdx.x / count, number, count, start, start + CHUNK < length ? start + CHUNK : length};
}

/* A pass takes THREADS runs of RUN elements: each thread scans its run, and the block the runs. */
template <int THREADS, class Acc, class T, class Op>
INLINE void scan_span(Acc identity, Op op, Acc carry, const T *from, T *to, i64 length) {
    const int RUN = 8;
    __shared__ Acc partials[THREADS];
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

template <int THREADS, class Acc, class T, class Op>
INLINE void scan_rows(Acc identity, Op op, const T *from, T *to, i64 length) {
    const i64 first = blockIdx.x * length;
    scan_span<THREADS>(identity, op, identity, from + first, to + first, length);
}

/* `carries` has, for each chunk, the reduction of its row up to its end. */
template <int THREADS, int CHUNK, class Acc, class Carry, class T, class Op>
INLINE void scan_chunks(Acc identity, Op op, const T *from, const Carry *carries, T *to, i64 length) {
    const Chunk chunk = own_chunk<CHUNK>(length);
    const i64 first = chunk.row * length + chunk.start;
    const Acc carry = chunk.number ? (Acc)carries[blockIdx.x - 1] : identity;
    scan_span<THREADS>(identity, op, carry, from + first, to + first, chunk.stop - chunk.start);
}

/* A bitonic network whose every comparison puts the lesser first, so it needs no padding.
 * NaN is the greatest, and ties go by position, which makes the sort stable. */
template <int THREADS, bool DESCENDING, class T>
INLINE void sort_rows(const T *row, i64 *positions, i64 length) {
    row += blockIdx.x * length, positions += blockIdx.x * length;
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

/* A radix sort moves items: a key whose unsigned order is the one wanted, and a position.
 * Its FIRST pass makes them from the elements. */
template <class Word, bool DESCENDING, bool FIRST> struct Items {
    typedef Pack<Word, 2> Item;

    template <class T> INLINE Word key_of(T x) {
        const Word sign = (Word)1 << (8 * sizeof(T) - 1);
        if constexpr ((T)0.5 == 0) return (T)-1 < 0 ? (Word)x + sign : (Word)x;
        else {
            const Word bits = x == 0 ? 0 : bits_as<Word>(x);
            return x != x ? ~(Word)0 : bits & sign ? ~bits : bits | sign;
        }
    }
    template <class T> INLINE Item load(const T *from, i64 row_start, i64 n) {
        if constexpr (!FIRST) return load_pack<2>(from + 2 * (row_start + n));
        else return {{key_of(from[row_start + n]) ^ (DESCENDING ? ~(Word)0 : 0), (Word)n}};
    }
};

/* A block is one warp in both. `counts` is [row, digit, chunk], and `ends` is its prefix sum. */
template <int CHUNK, class Source, class T, class Word>
INLINE void count_digits(const T *from, Word *counts, i64 length, i64 shift) {
    __shared__ u32 seen[256];
    const Chunk chunk = own_chunk<CHUNK>(length);
    for (int digit = threadIdx.x; digit < 256; digit += 32) seen[digit] = 0;
    __syncwarp();
    for (i64 n = chunk.start + threadIdx.x; n < chunk.stop; n += 32)
        atomicAdd(&seen[Source::load(from, chunk.row * length, n).lane[0] >> shift & 255], 1u);
    __syncwarp();
    for (int digit = threadIdx.x; digit < 256; digit += 32)
        counts[(chunk.row * 256 + digit) * chunk.count + chunk.number] = seen[digit];
}

/* It is stable: the lanes that have one digit take its next places in their own order. */
template <int CHUNK, class Source, bool LAST, class T, class Word, class Result>
INLINE void move_by_digit(const T *from, const Word *ends, Result *to, i64 length, i64 shift) {
    __shared__ Word next[256];
    const Chunk chunk = own_chunk<CHUNK>(length);
    for (int digit = threadIdx.x; digit < 256; digit += 32) {
        const i64 bucket = digit * chunk.count + chunk.number;
        next[digit] = bucket ? ends[chunk.row * 256 * chunk.count + bucket - 1] : 0;
    }
    for (i64 first = chunk.start; first < chunk.stop; first += 32) {
        const bool is_inside = first + threadIdx.x < chunk.stop;
        const auto item = Source::load(from, chunk.row * length, first + threadIdx.x * is_inside);
        const int digit = item.lane[0] >> shift & 255;
        u32 peers = __ballot_sync(0xffffffff, is_inside);
        EACH_LANE(8) peers &= __ballot_sync(0xffffffff, digit >> l & 1) ^ (digit >> l & 1 ? 0 : ~0u);
        const int rank = __popc(peers & ((1u << threadIdx.x) - 1));
        __syncwarp();
        const i64 place = chunk.row * length + next[digit] + rank;
        __syncwarp();
        if (!is_inside) continue;
        if (!rank) next[digit] += __popc(peers);
        if constexpr (LAST) to[place] = item.lane[1];
        else store_pack(to + 2 * place, item);
    }
}
