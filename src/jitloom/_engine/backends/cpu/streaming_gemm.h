/* A GEMM whose rhs is a packed weight, which streams from memory.
 *
 * A panel is read in order, in blocks that fit the first-level cache. While the strips of the lhs
 * pass over one block, they prefetch every line of the next. The lhs is read in place. */

#define STEP_BYTES ((index_t)(TILE_N * sizeof(real)))
#define LINE_STEPS ((index_t)(64 / sizeof(real)))
#define BLOCK_BYTES (TILE_N * sizeof(real) < 256 ? 16384 : 32768) /* narrower panels come with smaller caches */
/* From so many rows on, every strip has five or six. With fewer, memory is the limit: a strip then
 * prefetches more, and a block is smaller. */
#define MANY_ROWS 25

/* One strip times one block. `upcoming` has the rows of the lhs that are read next. */
typedef struct {
    const factor_t *lhs, *upcoming_lhs;
    const index_t *row_at, *upcoming;
    const vec *panel;
    index_t steps;
    prefetch_t next_block;
    int is_first;
    vec *sums;
} tile_t;

INLINE void multiply_tile(const int rows, const int is_among_many, const tile_t *tile) {
    const factor_t *row[TILE_M];
    vec acc[TILE_M][TILE_VECTORS], *sums = tile->sums;
    UNROLLED for (int r = 0; r < rows; r++) {
        row[r] = tile->lhs + tile->row_at[r];
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) acc[r][v] = (vec){0};
    }
    const vec *panel = tile->panel;
    const char *next = tile->next_block.at;
    const index_t advance = tile->next_block.advance, end = tile->steps * K_GROUP;
    index_t at = 0;
    while (is_among_many && at + LINE_STEPS * K_GROUP <= end) {
        UNROLLED for (int r = 0; r < TILE_M; r++) __builtin_prefetch(tile->upcoming_lhs + tile->upcoming[r] + at);
        ROLLED for (const vec *last = panel + LINE_STEPS * TILE_VECTORS; panel < last; panel += 4 * TILE_VECTORS, at += 4 * K_GROUP) {
            UNROLLED for (int k = 0; k < 4; k++) {
                __builtin_prefetch(next, 0, 2), next += advance;
                rank1_update(rows, TILE_VECTORS, row, at + k * K_GROUP, panel + k * TILE_VECTORS, acc);
            }
            __asm__("" : "+r"(at)); /* or the compiler advances every row's pointer */
        }
    }
    ROLLED for (; at < end; at += K_GROUP, panel += TILE_VECTORS, next += advance) {
        UNROLLED for (int n = 0; n < STEP_LINES; n++) __builtin_prefetch(next + n * 64);
        rank1_update(rows, TILE_VECTORS, row, at, panel, acc);
    }
    if (!tile->is_first)
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) acc[r][v] += sums[r * TILE_VECTORS + v];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sums[r * TILE_VECTORS + v] = acc[r][v];
}

static __attribute__((noinline)) void multiply_rows(index_t rows, int is_among_many, const tile_t *tile) {
    if (is_among_many) return rows == 6 ? multiply_tile(6, 1, tile) : multiply_tile(5, 1, tile);
#define CASE(rows) case rows: return multiply_tile(rows, 0, tile)
    switch (rows) { CASE(1); CASE(2); CASE(3); CASE(4); CASE(5); CASE(6); }
}

/* Arguments: how many blocks the rows make, and those of `read_gemm`, for one product with no batch.
 * A task is one panel for one block of rows. */
INLINE void streaming_gemm(const index_t *args, index_t begin, index_t end, void *scratch) {
    const gemm_t call = read_gemm(args + 1);
    const index_t down = args[0], across = ceil_div(call.columns.size, TILE_N), k_size = call.lhs_k.size / K_GROUP;
    const index_t run = call.lhs_k.pairs[2 * call.lhs_k.rank - 2] / K_GROUP; /* steps that lie side by side */
    const int has_many = call.rows.size >= MANY_ROWS;
    const index_t most = (has_many ? BLOCK_BYTES : BLOCK_BYTES / 2) / STEP_BYTES;
    const index_t block_steps = ceil_div(run, ceil_div(run, most) * LINE_STEPS) * LINE_STEPS;
    const index_t all_strips = ceil_div(call.rows.size, TILE_M);
    real *own_panel = scratch, *sums = own_panel + most * TILE_N;
    index_t row_at[STREAMED_M + TILE_M], k_at[BLOCK_BYTES / STEP_BYTES * K_GROUP], m0, height, strips;
    for (index_t task = begin; task < end; task++) {
        const index_t n0 = task % across * TILE_N, width = index_minimum(TILE_N, call.columns.size - n0);
        if (task == begin || !n0) {
            const index_t first = task / across * all_strips / down;
            strips = (task / across + 1) * all_strips / down - first;
            m0 = first * call.rows.size / all_strips, height = (first + strips) * call.rows.size / all_strips - m0;
            list_offsets(call.rows, m0, height, row_at);
            for (index_t r = 0; r < TILE_M; r++) row_at[height + r] = row_at[height - 1];
        }
        const index_t short_strip = height / strips, long_strips = height % strips;
        tile_t tile = {.next_block.advance = ceil_div(STEP_BYTES, strips)};
        const factor_t *next_lhs = call.all_lhs[0];
        for (index_t k0 = 0, in_run = run; k0 < k_size; k0 += tile.steps) {
            tile.steps = index_minimum(block_steps, in_run), tile.is_first = k0 == 0;
            tile.lhs = tile.upcoming_lhs = next_lhs;
            next_lhs += tile.steps * K_GROUP;
            if (!(in_run -= tile.steps)) in_run = run, next_lhs = call.all_lhs[0] + offset_at(call.lhs_k, (k0 + tile.steps) * K_GROUP);
            const int is_last = k0 + tile.steps == k_size;
            const real *panel = call.packed ? call.packed + n0 * k_size + k0 * TILE_N : own_panel;
            if (!call.packed) {
                const int k_is_dense = list_offsets(call.rhs_k, k0 * K_GROUP, tile.steps * K_GROUP, k_at);
                pack_block(call.all_rhs[0], call.columns, n0, width, k_at, tile.steps * K_GROUP, k_is_dense, own_panel, 0);
            }
            const int wraps = is_last && n0 + width == call.columns.size && down > 1 && call.packed;
            tile.panel = (const vec *)panel;
            tile.next_block.at = (const char *)(wraps ? call.packed : panel + block_steps * TILE_N);
            for (index_t strip = 0, m = 0, count; strip < strips; strip++, m += count) {
                count = short_strip + (strip < long_strips);
                tile.row_at = row_at + m, tile.upcoming = row_at + m + count, tile.sums = (vec *)(sums + (is_last && !k0 ? 0 : m) * TILE_N);
                if (strip == strips - 1) tile.upcoming_lhs = next_lhs, tile.upcoming = row_at;
                multiply_rows(count, has_many, &tile);
                tile.next_block.at += tile.steps * tile.next_block.advance;
                if (is_last) store_block(&call.output, (real *)tile.sums, TILE_N, 0, m0 + m, count, n0, width);
            }
        }
    }
}
