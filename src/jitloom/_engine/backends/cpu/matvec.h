/* A batch of tall matrices, each times a few vectors, as in attention for a decoder's newest tokens.
 *
 * A matrix's rows are contiguous, and whole vectors wide. It is read once for its group of vectors.
 * A task is one split of one matrix's rows. The includer gives a matrix's `stored_t`, and `load_stored`. */

#define SUM_BLOCK 64 /* the rows that are summed before the total is touched, which bounds the error */
#define PREFETCH_ROWS 32
#define MAX_MEMBERS 4

/* The arguments are the result, the vectors, the matrices, and the numbers below, in this order. */
typedef struct {
    real *result;
    const real *vectors;
    const stored_t *matrix;
    index_t group, rows, width, pitch, splits;
    index_t batch, first, last;
} task_t;

INLINE task_t task_at(const index_t *args, index_t number) {
    task_t task = {(real *)args[0], (const real *)args[1], (const stored_t *)args[2], args[3], args[4], args[5], args[6], args[7]};
    args += 8;
    const axes_t batches = read_axes(&args);
    const index_t share = ceil_div(task.rows, task.splits * LANES) * LANES;
    task.batch = number % batches.size, task.matrix += offset_at(batches, task.batch);
    task.first = number / batches.size * share, task.last = index_minimum(task.first + share, task.rows);
    return task;
}

/* result[batch][vector][row] = matrix[batch][row][k] * vectors[batch][vector][k] */
INLINE void row_dots(const index_t *args, index_t begin, index_t end, void *scratch) {
    for (index_t number = begin; number < end; number++) {
        const task_t t = task_at(args, number);
        for (index_t row = t.first; row < t.last; row += LANES)
            for (index_t n = t.batch * t.group; n < (t.batch + 1) * t.group; n++) {
                const index_t count = index_minimum(LANES, t.last - row);
                vec sums[LANES] = {0};
                for (index_t k = 0; k < t.width; k += LANES) {
                    const vec x = load_f32(t.vectors + n * t.width + k);
                    const stored_t *from = t.matrix + row * t.pitch + k;
                    UNROLLED for (int l = 0; l < LANES; l++) {
                        if (n == t.batch * t.group) __builtin_prefetch(from + PREFETCH_ROWS * t.pitch);
                        sums[l] = FMA(load_stored(from), x, sums[l]);
                        from += l + 1 < count ? t.pitch : 0;
                    }
                }
                load_tile(sums, (const real *)sums, LANES, LANES);
                UNROLLED for (int half = LANES / 2; half; half /= 2)
                    UNROLLED for (int l = 0; l < half; l++) sums[l] += sums[l + half];
                store_lanes(t.result + n * t.rows + row, sums[0], count);
            }
    }
}

/* `members` vectors at once, so that memory is never idle while a block is read again. */
INLINE void add_rows(const int members, const int vectors, const task_t *t, const stored_t *from, const real *weights, index_t count, real *to) {
    vec sums[MAX_MEMBERS][TILE_VECTORS] = {0};
    for (index_t n = 0; n < count; n++, from += t->pitch)
        UNROLLED for (int v = 0; v < vectors; v++) {
            __builtin_prefetch(from + PREFETCH_ROWS * t->pitch + v * LANES);
            const vec x = load_stored(from + v * LANES);
            UNROLLED for (int m = 0; m < members; m++) sums[m][v] = FMA(x, splat_f32(weights[m * t->rows + n]), sums[m][v]);
        }
    UNROLLED for (int m = 0; m < members; m++, to += t->width)
        UNROLLED for (int v = 0; v < vectors; v++) store_f32(to + v * LANES, load_f32(to + v * LANES) + sums[m][v]);
}

INLINE void add_block(const int members, const task_t *t, index_t row, index_t member, real *result) {
    const real *weights = t->vectors + (t->batch * t->group + member) * t->rows + row;
    const stored_t *from = t->matrix + row * t->pitch;
    const index_t count = index_minimum(SUM_BLOCK, t->last - row);
    index_t k = 0;
    result += member * t->width;
    for (; k + TILE_VECTORS * LANES <= t->width; k += TILE_VECTORS * LANES) add_rows(members, TILE_VECTORS, t, from + k, weights, count, result + k);
    for (; k < t->width; k += LANES) add_rows(members, 1, t, from + k, weights, count, result + k);
}

/* result[split][batch][vector][column] = vectors[batch][vector][row] * matrix[batch][row][column] */
INLINE void row_sums(const index_t *args, index_t begin, index_t end, void *scratch) {
    for (index_t number = begin; number < end; number++) {
        const task_t t = task_at(args, number);
        real *const result = __builtin_memset(t.result + number * t.group * t.width, 0, t.group * t.width * sizeof(real));
        for (index_t row = t.first; row < t.last; row += SUM_BLOCK)
            for (index_t n = 0; n < t.group; n += MAX_MEMBERS) {
                if (t.group - n == 1) add_block(1, &t, row, n, result);
                else if (t.group - n == 2) add_block(2, &t, row, n, result);
                else if (t.group - n == 3) add_block(3, &t, row, n, result);
                else add_block(MAX_MEMBERS, &t, row, n, result);
            }
    }
}
