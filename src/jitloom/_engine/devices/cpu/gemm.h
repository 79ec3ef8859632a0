/* A contraction as a tiled matrix product: result[b, m, n] = sum over k of left * right.
 *
 * Each of b, m, n and k may stand for several strided axes, so a convolution needs no unfolding.
 * `right` is packed into panels of TILE_COLUMNS, beforehand or block by block; `left` is read where
 * it lies, unless its depth is strided. Every element is summed in the same order however the
 * result is cut into tasks. */

typedef real four __attribute__((vector_size(4 * sizeof(real)), aligned(sizeof(real)), may_alias));

/* Four runs of four elements become four rows of a panel. */
INLINE void transpose_four(const real *c0, const real *c1, const real *c2, const real *c3, real *to) {
    const four a = *(const four *)c0, b = *(const four *)c1, c = *(const four *)c2, d = *(const four *)c3;
    const four ab_low = {a[0], b[0], a[1], b[1]}, ab_high = {a[2], b[2], a[3], b[3]};
    const four cd_low = {c[0], d[0], c[1], d[1]}, cd_high = {c[2], d[2], c[3], d[3]};
    *(four *)to = (four){ab_low[0], ab_low[1], cd_low[0], cd_low[1]};
    *(four *)(to + TILE_COLUMNS) = (four){ab_low[2], ab_low[3], cd_low[2], cd_low[3]};
    *(four *)(to + 2 * TILE_COLUMNS) = (four){ab_high[0], ab_high[1], cd_high[0], cd_high[1]};
    *(four *)(to + 3 * TILE_COLUMNS) = (four){ab_high[2], ab_high[3], cd_high[2], cd_high[3]};
}

/* Packs `steps` of the depth and `width` columns into panels[panel][k][column], `apart` from each other. */
static void pack_block(const real *from, axes_t columns, index_t n0, index_t width,
                       axes_t depth, index_t k0, index_t steps, real *panels, index_t apart) {
    index_t column_at[BLOCK_COLUMNS], depth_at[BLOCK_DEPTH];
    const int along_depth = list_offsets(depth, k0, steps, depth_at);
    const index_t whole = list_offsets(columns, n0, width, column_at) ? width / TILE_COLUMNS : 0;
    for (index_t k = 0; whole && k < steps; k++) {
        const loose_lane *line = (const loose_lane *)(from + depth_at[k] + column_at[0]);
        const real *later = from + depth_at[index_minimum(k + 4, steps - 1)] + column_at[0];
        for (index_t p = 0; p < whole; p++, line += TILE_VECTORS) {
            __builtin_prefetch(later + p * TILE_COLUMNS);
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) ((lane *)(panels + p * apart))[k * TILE_VECTORS + v] = line[v];
        }
    }
    for (index_t n = whole * TILE_COLUMNS; n < width; n += TILE_COLUMNS) {
        const index_t filled = index_minimum(TILE_COLUMNS, width - n);
        real *to = panels + n / TILE_COLUMNS * apart;
        if (filled < TILE_COLUMNS) __builtin_memset(to, 0, steps * TILE_COLUMNS * sizeof(real));
        index_t c = 0;
        for (; c + 4 <= filled; c += 4) {
            const real *c0 = from + column_at[n + c], *c1 = from + column_at[n + c + 1];
            const real *c2 = from + column_at[n + c + 2], *c3 = from + column_at[n + c + 3];
            index_t k = 0;
            for (; along_depth && k + 4 <= steps; k += 4) {
                const index_t at = depth_at[k];
                __builtin_prefetch(from + column_at[index_minimum(n + c + 4 + k / 4 % 4, width - 1)] + at);
                transpose_four(c0 + at, c1 + at, c2 + at, c3 + at, to + k * TILE_COLUMNS + c);
            }
            for (; k < steps; k++) {
                const index_t at = depth_at[k];
                *(four *)(to + k * TILE_COLUMNS + c) = (four){c0[at], c1[at], c2[at], c3[at]};
            }
        }
        for (; c < filled; c++)
            for (index_t k = 0; k < steps; k++) to[k * TILE_COLUMNS + c] = from[depth_at[k] + column_at[n + c]];
    }
}

/* Arguments: right, packed, then the batch, column and depth axes of right.
 * A task packs BLOCK_DEPTH steps of PACK_COLUMNS columns into packed[b][panel][k][column]. */
INLINE void pack_right(const index_t *args, index_t begin, index_t end, void *scratch) {
    const real *right = (const real *)*args++;
    real *packed = (real *)*args++;
    const axes_t batch = take_axes(&args), columns = take_axes(&args), depth = take_axes(&args);
    const index_t across = ceil_div(columns.size, PACK_COLUMNS), down = ceil_div(depth.size, BLOCK_DEPTH);
    const index_t padded = ceil_div(columns.size, TILE_COLUMNS) * TILE_COLUMNS;
    for (index_t task = begin; task < end; task++) {
        const index_t b = task / across / down, k0 = task % down * BLOCK_DEPTH;
        const index_t n0 = task / down % across * PACK_COLUMNS;
        pack_block(right + offset_at(batch, b), columns, n0, index_minimum(PACK_COLUMNS, columns.size - n0),
                   depth, k0, index_minimum(BLOCK_DEPTH, depth.size - k0),
                   packed + (b * padded + n0) * depth.size + k0 * TILE_COLUMNS, depth.size * TILE_COLUMNS);
    }
}

/* Copies a block of `left` to gathered[strip][k][row], each row padded to a whole vector of 8. */
#define GATHERED_ROWS 8
static void gather_left(const real *left, const index_t *row_at, index_t rows,
                        const index_t *depth_at, index_t steps, real *gathered) {
    typedef real eight __attribute__((vector_size(8 * sizeof(real)), aligned(sizeof(real)), may_alias));
    for (index_t k0 = 0; k0 < steps; k0 += 8) {
        const index_t k1 = index_minimum(k0 + 8, steps);
        for (index_t m = 0; m < rows; m += TILE_ROWS) {
            real *to = gathered + m / TILE_ROWS * steps * GATHERED_ROWS;
            int consecutive = 1;
            UNROLLED for (int r = 1; r < TILE_ROWS; r++) consecutive &= row_at[m + r] == row_at[m] + r;
            if (consecutive) /* reads two elements too many, which every buffer has room for */
                for (index_t k = k0; k < k1; k++) {
                    __builtin_prefetch(left + row_at[m] + depth_at[index_minimum(k + 8, steps - 1)]);
                    ((eight *)to)[k] = *(const eight *)(left + row_at[m] + depth_at[k]);
                }
            else
                for (index_t k = k0; k < k1; k++)
                    UNROLLED for (int r = 0; r < TILE_ROWS; r++) to[k * GATHERED_ROWS + r] = left[row_at[m + r] + depth_at[k]];
        }
    }
}

/* Arguments: left, right, result, epilogue, block rows, block columns, whether to gather left,
 * whether right is already packed, the batch, row and depth axes of left, the batch, column and
 * depth axes of right, and then the epilogue's own. A task is one block. */
INLINE void multiply(const index_t *args, index_t begin, index_t end, void *scratch) {
    const real *left = (const real *)args[0], *right = (const real *)args[1];
    sink_t sink = {(real *)args[2], (epilogue_t *)args[3]};
    const index_t block_rows = args[4], block_columns = args[5], gathers = args[6], is_packed = args[7];
    args += 8;
    const axes_t batch = take_axes(&args), rows = take_axes(&args), depth = take_axes(&args);
    const axes_t right_batch = take_axes(&args), columns = take_axes(&args), right_depth = take_axes(&args);
    sink.args = args, sink.rows = rows.size, sink.columns = columns.size;

    const index_t across = ceil_div(columns.size, block_columns), down = ceil_div(rows.size, block_rows);
    const index_t padded = ceil_div(columns.size, TILE_COLUMNS) * TILE_COLUMNS;
    const index_t depth_step = ceil_div(depth.size, ceil_div(depth.size, BLOCK_DEPTH));
    /* Neither of these is a multiple of the cache's stride. */
    const index_t pitch = block_columns + TILE_COLUMNS, apart = (is_packed ? depth.size : depth_step | 1) * TILE_COLUMNS;
    real *block = scratch, *own_panels = block + block_rows * pitch;
    real *gathered = own_panels + (depth_step | 1) * block_columns;
    index_t row_at[BLOCK_ROWS + TILE_ROWS], depth_at[BLOCK_DEPTH], in_strip[TILE_ROWS], in_gathered[BLOCK_DEPTH];
    for (index_t r = 0; r < TILE_ROWS; r++) in_strip[r] = r;
    for (index_t k = 0; gathers && k < depth_step; k++) in_gathered[k] = k * GATHERED_ROWS;

    for (index_t task = begin; task < end; task++) {
        const index_t b = task / down / across, n0 = task / down % across * block_columns;
        const index_t m0 = task % down * block_rows;
        const index_t height = index_minimum(block_rows, rows.size - m0);
        const index_t width = index_minimum(block_columns, columns.size - n0);
        const real *from = left + offset_at(batch, b);
        list_offsets(rows, m0, height, row_at);
        for (index_t m = height; m % TILE_ROWS; m++) row_at[m] = row_at[m - 1];

        for (index_t k0 = 0; k0 < depth.size; k0 += depth_step) {
            const index_t steps = index_minimum(depth_step, depth.size - k0);
            const int is_last = k0 + steps == depth.size;
            const real *panels = own_panels, *later = own_panels;
            if (is_packed) {
                const real *first = right + (b * padded + n0) * depth.size;
                panels = first + k0 * TILE_COLUMNS;
                later = !is_last ? panels + steps * TILE_COLUMNS : first + (m0 + height == rows.size) * width * depth.size;
            } else if (k0 || !is_last || !m0 || task == begin) { /* else the task before left them there */
                pack_block(right + offset_at(right_batch, b), columns, n0, width, right_depth, k0, steps, own_panels, apart);
            }
            list_offsets(depth, k0, steps, depth_at);
            if (gathers) gather_left(from, row_at, height, depth_at, steps, gathered);
            strip_t strip = {from, in_strip, gathers ? in_gathered : depth_at, steps, pitch, is_packed * pace_for(height), k0 == 0};
            for (index_t m = 0; m < height; m += TILE_ROWS) {
                const index_t count = index_minimum(TILE_ROWS, height - m);
                real *sums = k0 == 0 && is_last ? block : block + m * pitch;
                const char *ahead = (const char *)later + m / TILE_ROWS * steps * strip.pace;
                if (gathers) strip.left = gathered + m / TILE_ROWS * steps * GATHERED_ROWS;
                else strip.row_at = row_at + m;
                for (index_t n = 0, at = 0; n < width; n += TILE_COLUMNS, at += apart)
                    multiply_tile(count, &strip, panels + at, sums + n, ahead + at * sizeof(real));
                if (is_last) deliver(&sink, sums, pitch, b, m0 + m, count, n0, width);
            }
        }
    }
}
