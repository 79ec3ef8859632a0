/* A GEMM of few rows, whose speed is that at which its packed rhs streams from memory.
 *
 * The panels are read once and in order, in blocks that fit the first-level cache. While the strips
 * pass over one block, they prefetch every line of the next. The lhs is read in place. */

#define BLOCK_STEPS ((index_t)(16384 / (TILE_N * sizeof(real))))

INLINE void multiply_block(const int rows, const factor_t *lhs, const index_t *row_at, const vec *panel, index_t steps,
                           prefetch_t next, int is_first, vec *sums) {
    const factor_t *row[TILE_M];
    vec acc[TILE_M][TILE_VECTORS];
    UNROLLED for (int r = 0; r < rows; r++) {
        row[r] = lhs + row_at[r];
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) acc[r][v] = (vec){0};
    }
    _Pragma("GCC unroll 2") for (index_t k = 0; k < steps; k++, panel += TILE_VECTORS) {
        UNROLLED for (int n = 0; n < STEP_LINES; n++) __builtin_prefetch(next.at + n * 64, 0, 3);
        next.at += next.advance;
        rank1_update(rows, TILE_VECTORS, row, k * K_GROUP, panel, acc);
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++, sums++) *sums = is_first ? acc[r][v] : acc[r][v] + *sums;
}

/* As `gemm`, for one product with no batch. A task is one panel. */
INLINE void skinny_gemm(const index_t *args, index_t begin, index_t end, void *scratch) {
    const gemm_t call = read_gemm(args);
    const index_t height = call.rows.size, k_size = call.lhs_k.size / K_GROUP, strips = ceil_div(height, TILE_M);
    const index_t run = call.lhs_k.pairs[2 * call.lhs_k.rank - 2] / K_GROUP; /* steps that lie side by side */
    real *sums = scratch, *own_panel = sums + SKINNY_M * TILE_N;
    index_t row_at[SKINNY_M], k_at[BLOCK_STEPS * K_GROUP];
    list_offsets(call.rows, 0, height, row_at);
    for (index_t n0 = begin * TILE_N; n0 < end * TILE_N; n0 += TILE_N) {
        const index_t width = index_minimum(TILE_N, call.columns.size - n0);
        const factor_t *lhs;
        for (index_t k0 = 0, steps, in_run = 0; k0 < k_size; k0 += steps, in_run -= steps, lhs += steps * K_GROUP) {
            if (!in_run) in_run = run, lhs = call.all_lhs[0] + offset_at(call.lhs_k, k0 * K_GROUP);
            steps = index_minimum(BLOCK_STEPS, in_run);
            const real *panel = call.packed ? call.packed + n0 * k_size + k0 * TILE_N : own_panel;
            if (!call.packed) {
                const int k_is_dense = list_offsets(call.rhs_k, k0 * K_GROUP, steps * K_GROUP, k_at);
                pack_block(call.all_rhs[0], call.columns, n0, width, k_at, steps * K_GROUP, k_is_dense, own_panel, 0);
            }
            prefetch_t next = {(const char *)(panel + BLOCK_STEPS * TILE_N), ceil_div(TILE_N * sizeof(real), strips)};
            for (index_t m = 0, left = strips; left; left--, next.at += steps * next.advance) {
                const index_t count = (u32_t)(height - m) / (u32_t)left;
#define CASE(rows) case rows: multiply_block(rows, lhs, row_at + m, (const vec *)panel, steps, next, k0 == 0, (vec *)(sums + m * TILE_N)); break
                switch (count) { CASE(1); CASE(2); CASE(3); CASE(4); CASE(5); CASE(6); }
                m += count;
            }
        }
        store_block(&call.output, sums, TILE_N, 0, 0, height, n0, width);
    }
}
