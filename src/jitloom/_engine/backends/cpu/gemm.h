/* A contraction as a tiled matrix product: result[b, m, n] = sum over k of left * right.
 *
 * Each of b, m, n and k may stand for several strided axes, so a convolution needs no unfolding.
 * `right` is packed into panels of TILE_COLUMNS, beforehand or block by block; `left` is read where
 * it lies, unless its depth is strided. Every element is summed in the same order however the
 * result is cut into tasks. */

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
        const index_t steps = index_minimum(BLOCK_DEPTH, depth.size - k0);
        index_t depth_at[BLOCK_DEPTH];
        const int along_depth = list_offsets(depth, k0, steps, depth_at);
        pack_block(right + offset_at(batch, b), columns, n0, index_minimum(PACK_COLUMNS, columns.size - n0),
                   depth_at, steps, along_depth, packed + (b * padded + n0) * depth.size + k0 * TILE_COLUMNS, depth.size * TILE_COLUMNS);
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

DEFINE_TILE(multiply_gathered, GATHERED_ROWS, TILE_ROWS)

static run_t *list_runs(const index_t *offsets, index_t count, run_t *run) {
    *run = (run_t){offsets[0], 1};
    for (index_t k = 1; k < count; k++) {
        if (offsets[k] == offsets[k - 1] + 1) run->steps++;
        else *++run = (run_t){offsets[k], 1};
    }
    return run + 1;
}

/* The depth runs through one array after another. Gives the offsets from the first of them. */
static int list_depth(const real *const *arrays, axes_t each, index_t first, index_t count, index_t *offsets) {
    int consecutive = 1;
    for (index_t done = 0, run; done < count; done += run) {
        const index_t array = (first + done) / each.size, at = (first + done) % each.size;
        run = index_minimum(each.size - at, count - done);
        consecutive &= list_offsets(each, at, run, offsets + done) && !done;
        for (index_t n = 0; array && n < run; n++) offsets[done + n] += arrays[array] - arrays[0];
    }
    return consecutive;
}

/* Arguments: result, epilogue, block rows, block columns, whether to gather left, the packed right
 * factor or 0, how many products are summed, their lefts, their rights, the batch, row and depth
 * axes of a left, the batch, column and depth axes of a right, and then the epilogue's own.
 * A task is one block. */
INLINE void multiply(const index_t *args, index_t begin, index_t end, void *scratch) {
    sink_t sink = {(real *)args[0], (epilogue_t *)args[1]};
    const index_t block_rows = args[2], block_columns = args[3], gathers = args[4], products = args[6];
    const real *packed = (const real *)args[5];
    const real *const *lefts = (const real *const *)args + 7, *const *rights = lefts + products;
    args += 7 + 2 * products;
    const axes_t batch = take_axes(&args), rows = take_axes(&args), left_depth = take_axes(&args);
    const axes_t right_batch = take_axes(&args), columns = take_axes(&args), right_depth = take_axes(&args);
    sink.args = args, sink.rows = rows.size, sink.columns = columns.size;

    const index_t across = ceil_div(columns.size, block_columns), down = ceil_div(rows.size, block_rows);
    const index_t padded = ceil_div(columns.size, TILE_COLUMNS) * TILE_COLUMNS;
    const index_t depth = products * left_depth.size, depth_step = ceil_div(depth, ceil_div(depth, BLOCK_DEPTH) * GROUP) * GROUP;
    /* Neither of these is a multiple of the cache's stride. */
    const index_t pitch = block_columns + TILE_COLUMNS, apart = (packed ? depth : depth_step | 1) * TILE_COLUMNS;
    /* Threads that divide the rows meet the data that they had in the kernels before and after. */
    const int by_rows = packed && 4 * rows.size >= columns.size;
    real *block = scratch, *own_panels = block + block_rows * pitch;
    real *gathered = own_panels + (depth_step | 1) * block_columns;
    index_t row_at[BLOCK_ROWS + TILE_ROWS], depth_at[BLOCK_DEPTH], in_strip[TILE_ROWS];
    run_t runs[BLOCK_DEPTH];
    for (index_t r = 0; r < TILE_ROWS; r++) in_strip[r] = r;

    for (index_t task = begin; task < end; task++) {
        const index_t b = task / down / across;
        const index_t m0 = (by_rows ? task / across : task) % down * block_rows;
        const index_t n0 = (by_rows ? task : task / down) % across * block_columns;
        const index_t height = index_minimum(block_rows, rows.size - m0);
        const index_t width = index_minimum(block_columns, columns.size - n0);
        const real *from = lefts[0] + offset_at(batch, b);
        list_offsets(rows, m0, height, row_at);
        for (index_t m = height; m % TILE_ROWS; m++) row_at[m] = row_at[m - 1];

        for (index_t k0 = 0; k0 < depth; k0 += depth_step) {
            const index_t steps = index_minimum(depth_step, depth - k0);
            const int is_last = k0 + steps == depth;
            const real *panels = own_panels, *later = own_panels;
            if (packed) {
                const real *first = packed + (b * padded + n0) * depth;
                panels = first + k0 * TILE_COLUMNS;
                later = !is_last ? panels + steps * TILE_COLUMNS : first + (by_rows || m0 + height == rows.size) * width * depth;
                if (is_last && by_rows && n0 + width == columns.size) later = first - n0 * depth;
            } else if (k0 || !is_last || !m0 || task == begin) { /* else the task before left them there */
                const int along_depth = list_depth(rights, right_depth, k0, steps, depth_at);
                pack_block(rights[0] + offset_at(right_batch, b), columns, n0, width, depth_at, steps, along_depth, own_panels, apart);
            }
            list_depth(lefts, left_depth, k0, steps, depth_at);
            if (gathers) gather_left(from, row_at, height, depth_at, steps, gathered);
            strip_t strip = {from, in_strip, runs, runs + 1, ceil_div(width, TILE_COLUMNS), apart, pitch, k0 == 0};
            strip.ends_in_half = strip.panels * TILE_COLUMNS - width >= TILE_COLUMNS / 2;
            runs[0] = (run_t){0, steps};
            if (!gathers) strip.runs_end = list_runs(depth_at, steps, runs);
            /* Each panel prefetches one row of the next strip or, if the rows run on, a share of a later one. */
            const int rows_run_on = row_at[1] - row_at[0] == steps;
            strip.right_ahead.pace = packed ? pace_for(height) : 0;
            strip.left_ahead.pace = gathers ? 0 : ceil_div(TILE_ROWS * GROUP * sizeof(real), rows_run_on ? strip.panels : TILE_ROWS);
            for (index_t m = 0; m < height; m += TILE_ROWS) {
                const index_t count = index_minimum(TILE_ROWS, height - m);
                real *sums = k0 == 0 && is_last ? block : block + m * pitch;
                if (gathers) strip.left = gathered + m / TILE_ROWS * steps * GATHERED_ROWS;
                else strip.row_at = row_at + m;
                strip.left_ahead.at = (const char *)(from + depth_at[0] + rows_run_on * (row_at[m] + 2 * TILE_ROWS * steps));
                strip.rows_ahead = rows_run_on ? 0 : row_at + m + TILE_ROWS * (m + TILE_ROWS < height);
                aim_at_panel(&strip, later, m, steps);
                (gathers ? multiply_gathered : multiply_tile)(count, &strip, panels, sums);
                if (is_last) deliver(&sink, sums, pitch, b, m0 + m, count, n0, width);
            }
        }
    }
}
