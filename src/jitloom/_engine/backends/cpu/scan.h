/* Prefix reductions along the middle axis of [outer, length, inner]. Each lane scans a line of its
 * own from first to last, so a result has the bits of a plain loop.
 * The includer gives `accumulator`, its vector `accumulators`, and OP. */

/* Of equal extremes the later wins, and a NaN stays. */
#define add(a, b, pick) ((a) + (b))
#define mul(a, b, pick) ((a) * (b))
#define maximum(a, b, pick) pick(((a) > (b)) | ((a) != (a)), a, b)
#define minimum(a, b, pick) pick(((a) < (b)) | ((a) != (a)), a, b)
#define PICK_SCALAR(holds, a, b) ((holds) ? (a) : (b))
#define PICK_LANES(holds, a, b) (vec)(((vec_bits)(a) & (holds)) | ((vec_bits)(b) & ~(holds)))

INLINE vec step(accumulators *acc, vec x, int is_first) {
    const accumulators next = CONVERT(x, accumulators);
    *acc = is_first ? next : OP(*acc, next, PICK_LANES);
    return CONVERT(*acc, vec);
}

/* Arguments: source, result, outer, length. A task is LANES rows. */
INLINE void scan_rows(const index_t *args, index_t begin, index_t end, void *scratch) {
    const index_t length = args[3];
    for (index_t row = begin * LANES; row < end * LANES; row += LANES) {
        const element *from = (const element *)args[0] + row * length;
        element *to = (element *)args[1] + row * length;
        const index_t rows = index_minimum(args[2] - row, LANES);
        const index_t tiled = rows > 1 ? length - length % LANES : 0;
        accumulators acc = {0};
        for (index_t n = 0; n < tiled; n += LANES) {
            vec tile[LANES];
            load_tile(tile, from + n, length, rows);
            UNROLLED for (int k = 0; k < LANES; k++) tile[k] = step(&acc, tile[k], k == 0 && n == 0);
            store_tile(tile, to + n, length, rows, LANES);
        }
        const accumulators carried = acc;
        for (index_t l = 0; l < rows && tiled < length; l++, from += length, to += length) {
            accumulator total = tiled ? carried[l] : (to[0] = from[0]);
            for (index_t n = tiled ? tiled : 1; n < length; n++) to[n] = total = OP(total, from[n], PICK_SCALAR);
        }
    }
}

/* Arguments: source, result, inner, length. A task is a block of columns of one outer position. */
INLINE void scan_columns(const index_t *args, index_t begin, index_t end, void *scratch) {
    const index_t inner = args[2], length = args[3], blocks = (inner + COLUMN_BLOCK - 1) / COLUMN_BLOCK;
    accumulators *acc = scratch;
    for (index_t task = begin; task < end; task++) {
        const index_t column = task % blocks * COLUMN_BLOCK, start = task / blocks * length * inner + column;
        const index_t columns = index_minimum(inner - column, COLUMN_BLOCK);
        const element *from = (const element *)args[0] + start;
        element *to = (element *)args[1] + start;
        for (index_t n = 0; n < length; n++, from += inner, to += inner)
            for (index_t c = 0; c < columns; c += LANES)
                store_lanes(to + c, step(acc + c / LANES, TYPED(load)(from + c), n == 0), columns - c);
    }
}
