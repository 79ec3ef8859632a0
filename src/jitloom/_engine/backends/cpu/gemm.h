/* A contraction as a blocked GEMM: result[b, m, n] = sum over k of lhs * rhs.
 *
 * Each of b, m, n and k may stand for several strided axes, so a convolution needs no im2col.
 * The rhs is packed into panels of TILE_N, beforehand or block by block; the lhs is read in
 * place, unless its K is strided or ends in part of a step. Every element is summed in the same
 * order however the result is divided into tasks. */

/* Arguments: rhs, packed, then the batch, N and K axes of the rhs.
 * A task packs BLOCK_K steps of PACK_N columns into packed[b][panel][step][column]. */
INLINE void pack_rhs(const index_t *args, index_t begin, index_t end, void *scratch) {
    const rhs_t *rhs = (const rhs_t *)*args++;
    packed_t *packed = (packed_t *)*args++;
    const axes_t batch = read_axes(&args), columns = read_axes(&args), k_axes = read_axes(&args);
    const index_t k_size = ceil_div(k_axes.size, K_GROUP);
    const index_t across = ceil_div(columns.size, PACK_N), down = ceil_div(k_size, BLOCK_K);
    const index_t padded = ceil_div(columns.size, TILE_N) * TILE_N;
    for (index_t task = begin; task < end; task++) {
        const index_t b = task / across / down, k0 = task % down * BLOCK_K;
        const index_t n0 = task / down % across * PACK_N;
        const index_t depth = index_minimum(BLOCK_K * K_GROUP, k_axes.size - k0 * K_GROUP);
        index_t k_at[BLOCK_K * K_GROUP];
        const int k_is_dense = list_offsets(k_axes, k0 * K_GROUP, depth, k_at);
        pack_block(rhs + offset_at(batch, b), columns, n0, index_minimum(PACK_N, columns.size - n0),
                   k_at, depth, k_is_dense, packed + (b * padded + n0) * k_size + k0 * TILE_N, k_size * TILE_N);
    }
}

/* Copies a block of the lhs to packed_lhs[strip][step][row], each row padded to a whole vector of 8. */
static void pack_lhs(const factor_t *lhs, const index_t *row_at, index_t rows,
                     const index_t *k_at, index_t depth, real *packed_lhs) {
    typedef real eight __attribute__((vector_size(8 * sizeof(real)), aligned(sizeof(real)), may_alias));
    const index_t steps = ceil_div(depth, K_GROUP);
    for (index_t k0 = 0; k0 < steps; k0 += 8) {
        const index_t k1 = index_minimum(k0 + 8, steps);
        for (index_t m = 0; m < rows; m += TILE_M) {
            real *to = packed_lhs + m / TILE_M * steps * PACKED_M;
            int consecutive = 1;
            UNROLLED for (int r = 1; r < TILE_M; r++) consecutive &= row_at[m + r] == row_at[m] + r;
            if (consecutive) /* reads two elements too many, which every buffer has room for */
                for (index_t k = k0; k < k1; k++) {
                    UNROLLED for (int i = 0; i < K_GROUP; i++)
                        __builtin_prefetch(lhs + row_at[m] + k_at[index_minimum((k + 8) * K_GROUP + i, depth - 1)]);
                    ((eight *)to)[k] = GATHER_STEPS(eight, lhs + row_at[m], k_at + k * K_GROUP, depth - k * K_GROUP);
                }
            else
                for (index_t k = k0; k < k1; k++)
                    UNROLLED for (int r = 0; r < TILE_M; r++)
                        to[k * PACKED_M + r] = gather_step(lhs + row_at[m + r], k_at + k * K_GROUP, depth - k * K_GROUP);
        }
    }
}

static run_t *list_runs(const index_t *offsets, index_t count, run_t *run) {
    *run = (run_t){offsets[0], 1};
    for (index_t k = K_GROUP; k < count; k += K_GROUP) {
        if (offsets[k] == offsets[k - K_GROUP] + K_GROUP) run->steps++;
        else *++run = (run_t){offsets[k], 1};
    }
    return run + 1;
}

/* K runs through one array after another. Gives the offsets from the first of them. */
static int list_k_offsets(const index_t *addresses, index_t itemsize, axes_t each, index_t first, index_t count, index_t *offsets) {
    int consecutive = 1;
    for (index_t done = 0, run; done < count; done += run) {
        const index_t array = (first + done) / each.size, at = (first + done) % each.size;
        run = index_minimum(each.size - at, count - done);
        consecutive &= list_offsets(each, at, run, offsets + done) && !done;
        for (index_t n = 0; array && n < run; n++) offsets[done + n] += (addresses[array] - addresses[0]) / itemsize;
    }
    return consecutive;
}

typedef struct {
    output_t output;
    index_t products;
    const packed_t *packed;
    const factor_t *const *all_lhs;
    const rhs_t *const *all_rhs;
    axes_t batch, rows, lhs_k, rhs_batch, columns, rhs_k;
} gemm_t;

/* Arguments: result, epilogue, the prepacked rhs or 0, how many products are summed, the lhs of each, the rhs
 * of each, the batch, M and K axes of an lhs, the batch, N and K axes of an rhs, and then the epilogue's own. */
INLINE gemm_t read_gemm(const index_t *args) {
    gemm_t call = {{(real *)args[0], (epilogue_t *)args[1]}, args[3], (const packed_t *)args[2], (const factor_t *const *)args + 4};
    call.all_rhs = (const rhs_t *const *)call.all_lhs + call.products;
    args += 4 + 2 * call.products;
    call.batch = read_axes(&args), call.rows = read_axes(&args), call.lhs_k = read_axes(&args);
    call.rhs_batch = read_axes(&args), call.columns = read_axes(&args), call.rhs_k = read_axes(&args);
    call.output.args = args, call.output.rows = call.rows.size, call.output.columns = call.columns.size;
    return call;
}

/* Arguments: the micro-kernel, whether the lhs skips its padding, a block's M and N,
 * whether to pack the lhs, and those of `read_gemm`. A task is one block. */
INLINE void gemm(const index_t *args, index_t begin, index_t end, void *scratch) {
    microkernel_t *const microkernel = (microkernel_t *)args[0];
    const index_t skips_padding = args[1], block_m = args[2], block_n = args[3], packs_lhs = args[4];
    const gemm_t call = read_gemm(args + 5);
    const axes_t batch = call.batch, rows = call.rows, lhs_k = call.lhs_k, columns = call.columns;
    const index_t products = call.products;
    const packed_t *packed = call.packed;

    const index_t across = ceil_div(columns.size, block_n), down = ceil_div(rows.size, block_m);
    const index_t padded = ceil_div(columns.size, TILE_N) * TILE_N;
    const index_t k_size = ceil_div(products * lhs_k.size, K_GROUP); /* in steps, like k_step and k0 */
    const index_t k_step = ceil_div(k_size, ceil_div(k_size, BLOCK_K) * K_UNROLL) * K_UNROLL;
    /* Neither of these is a multiple of the cache's stride. */
    const index_t pitch = block_n + TILE_N, panel_stride = (packed ? k_size : k_step | 1) * TILE_N;
    /* Threads that divide the rows meet the data that they had in the kernels before and after. */
    const int by_rows = packed && 4 * rows.size >= columns.size;
    real *block = scratch;
    packed_t *own_panels = (packed_t *)(block + block_m * pitch);
    real *packed_lhs = (real *)(own_panels + (k_step | 1) * block_n);
    index_t row_at[BLOCK_M + TILE_M], k_at[BLOCK_K * K_GROUP], in_strip[TILE_M];
    run_t runs[BLOCK_K];
    for (index_t r = 0; r < TILE_M; r++) in_strip[r] = r * K_GROUP;

    for (index_t task = begin; task < end; task++) {
        const index_t b = task / down / across;
        const index_t m0 = (by_rows ? task / across : task) % down * block_m;
        const index_t n0 = (by_rows ? task : task / down) % across * block_n;
        const index_t height = index_minimum(block_m, rows.size - m0);
        const index_t width = index_minimum(block_n, columns.size - n0);
        const factor_t *from = call.all_lhs[0] + offset_at(batch, b);
        list_offsets(rows, m0, height, row_at);
        for (index_t m = height; m % TILE_M; m++) row_at[m] = row_at[m - 1];
        index_t redone = -1; /* the first row that is summed again, without its padding */

        for (index_t k0 = 0; k0 < k_size; k0 += k_step) {
            const index_t steps = index_minimum(k_step, k_size - k0);
            const index_t depth = index_minimum(steps * K_GROUP, products * lhs_k.size - k0 * K_GROUP);
            const int is_last = k0 + steps == k_size;
            const packed_t *panels = own_panels, *next = own_panels;
            if (packed) {
                const packed_t *first = packed + (b * padded + n0) * k_size;
                panels = first + k0 * TILE_N;
                next = !is_last ? panels + steps * TILE_N : first + (by_rows || m0 + height == rows.size) * width * k_size;
                if (is_last && by_rows && n0 + width == columns.size) next = first - n0 * k_size;
            } else if (k0 || !is_last || !m0 || task == begin) { /* else the task before left them there */
                const int k_is_dense = list_k_offsets((const index_t *)call.all_rhs, sizeof(rhs_t), call.rhs_k, k0 * K_GROUP, depth, k_at);
                pack_block(call.all_rhs[0] + offset_at(call.rhs_batch, b), columns, n0, width, k_at, depth, k_is_dense, own_panels, panel_stride);
            }
            list_k_offsets((const index_t *)call.all_lhs, sizeof(factor_t), lhs_k, k0 * K_GROUP, depth, k_at);
            if (packs_lhs) pack_lhs(from, row_at, height, k_at, depth, packed_lhs);
            strip_t strip = {from, in_strip, runs, runs + 1, ceil_div(width, TILE_N), panel_stride, pitch, k0 == 0};
            strip.ends_in_half = strip.panels * TILE_N - width >= TILE_N / 2;
            runs[0] = (run_t){0, steps};
            if (!packs_lhs) strip.runs_end = list_runs(k_at, depth, runs);
            /* Each panel prefetches one row of the next strip or, if the rows are dense, a share of a later one. */
            const int rows_are_dense = row_at[1] - row_at[0] == depth;
            strip.rhs_prefetch.advance = packed ? prefetch_advance(height) : 0;
            strip.lhs_prefetch.advance = packs_lhs ? 0 : ceil_div(TILE_M * K_UNROLL * sizeof(real), rows_are_dense ? strip.panels : TILE_M);
            for (index_t m = index_maximum(redone, 0), count; m < height; m += count) {
                count = index_minimum(TILE_M, height - m);
                /* A last strip of one or two rows would wait for its panels, so it takes two more. */
                if (height - m > TILE_M && height - m <= 8 && !packs_lhs && !strip.ends_in_half) count = 4;
                real *acc = k0 == 0 && is_last ? block : block + m * pitch;
                if (packs_lhs) strip.lhs = (const factor_t *)(packed_lhs + m / TILE_M * steps * PACKED_M);
                else strip.row_at = row_at + m;
                strip.lhs_prefetch.at = (const char *)(from + k_at[0] + rows_are_dense * (row_at[m] + 2 * TILE_M * depth));
                strip.prefetch_rows = rows_are_dense ? 0 : row_at + m + TILE_M * (m + TILE_M < height);
                prefetch_panel(&strip, next, m, steps);
                if (redone < 0) microkernel(count, &strip, panels, acc);
                else multiply_skipping_padding(packs_lhs ? PACKED_M * K_GROUP : K_GROUP, count, &strip, panels, acc);
                if (is_last && skips_padding && redone < 0 && has_nan(acc, pitch, count, width)) {
                    redone = m, k0 = -k_step;
                    break;
                }
                if (is_last) store_block(&call.output, acc, pitch, b, m0 + m, count, n0, width);
            }
        }
    }
}
