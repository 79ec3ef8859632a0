/* What shows that a result of Winograd's method is accurate for its own window.
 *
 * The transforms mix a whole patch with a whole filter, so a result's error is a few roundings of
 * the product of their Euclidean norms. A plain sum's is a few roundings of the result's magnitude:
 * the sum of the absolute values of its own products. A result is kept only if its magnitude is at
 * least the norms' product over MOST_IMBALANCE. Part of the result itself, and the products of the
 * greatest pixels, bound the magnitude from below for little work. Any other is summed plainly. */

#define OWN_CREDIT 0.25f /* products of one sign make a result large, but add up their errors too */

typedef i32_t lane_bits __attribute__((vector_size(sizeof(lane)), may_alias));
typedef i32_t four_bits __attribute__((vector_size(16), may_alias));

INLINE lane absolute(lane x) { return (lane)((lane_bits)x & 0x7fffffff); }

/* Of values from zero up. A NaN may be lost, but it spoils the norm. */
INLINE lane greater(lane a, lane b) {
#ifdef X86_EXTREME
    return X86_EXTREME(max, a, b);
#else
    const lane_bits wins = a > b;
    return (lane)((lane_bits)a & wins | (lane_bits)b & ~wins);
#endif
}

INLINE i32_t greatest_bits(lane x) {
    four_bits most = *(four_bits *)&x;
    UNROLLED for (int n = 1; n < WIDTH / 4; n++) {
        const four_bits next = ((four_bits *)&x)[n], wins = next > most;
        most = next & wins | most & ~wins;
    }
    const i32_t low = most[0] > most[1] ? most[0] : most[1], high = most[2] > most[3] ? most[2] : most[3];
    return low > high ? low : high;
}

INLINE int has_negative(lane_bits x) {
    typedef i64_t two __attribute__((vector_size(16), may_alias));
    two signs = *(two *)&x;
    UNROLLED for (int n = 1; n < WIDTH / 4; n++) signs |= ((two *)&x)[n];
    return ((signs[0] | signs[1]) & 0x8000000080000000) != 0;
}

/* A key is an absolute value with its place in the lowest bits, so that one maximum finds both. */
#define PLACE_BITS 63
_Static_assert(BLOCK_CHANNELS <= PLACE_BITS + 1, "a key must hold any channel of a block");

INLINE lane keyed(lane x, lane_bits place) { return (lane)((lane_bits)x & (0x7fffffff & ~PLACE_BITS) | place); }
INLINE lane value_of(i32_t key) { return (lane)((key & ~PLACE_BITS) - (lane_bits){0}); }

/* Towards a norm in each lane. */
typedef struct { lane squares; lane_bits bits; } norms_t;

INLINE void include(norms_t *norms, lane x) { norms->squares = FMA(x, x, norms->squares), norms->bits |= (lane_bits)x; }
INLINE void merge(norms_t *norms, norms_t more) { norms->squares += more.squares, norms->bits |= more.bits; }

/* Never too small, though squares underflow. NaN where the transforms might overflow. */
INLINE real norm_from(real squares, i32_t bits) {
    return squares < 0x1p100f ? __builtin_sqrtf(squares) + (bits << 1 ? 0x1p-50f : 0) : NOT_A_NUMBER;
}

static lane norm_by_lane(const norms_t *norms) {
    lane result;
    ROLLED for (int l = 0; l < WIDTH; l++) result[l] = norm_from(norms->squares[l], norms->bits[l]);
    return result;
}

INLINE real total_of(lane x) {
    real total = 0;
    for (int l = 0; l < WIDTH; l++) total += x[l];
    return total;
}

INLINE real norm_of_all(norms_t norms) {
    i32_t bits = 0;
    for (int l = 0; l < WIDTH; l++) bits |= norms.bits[l];
    return norm_from(total_of(norms.squares), bits);
}

/* How far what is known of a result's magnitude exceeds what it needs. */
INLINE lane surplus_of(lane result, lane norm, real other_norm) {
    return absolute(result) * OWN_CREDIT - norm * (other_norm / MOST_IMBALANCE);
}

static const i32_t LANE_NUMBERS[16] __attribute__((aligned(64))) = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

/* The vector at `at`, with zeros from `stop` on. */
INLINE lane load_before(const real *row, index_t at, index_t stop) {
    const lane x = *(const loose_lane *)(row + at);
    return at + WIDTH <= stop ? x : (lane)((lane_bits)x & (*(const lane_bits *)LANE_NUMBERS < (i32_t)(stop - at)));
}
