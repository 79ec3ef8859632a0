/* A GEMM whose rhs streams from memory, and whose lhs is read in place.
 *
 * A panel is read in order, in blocks that fit the first-level cache. While the strips of the lhs
 * pass over one block, they prefetch every line of the next. */

#define STEP_BYTES ((index_t)(TILE_N * sizeof(packed_t)))
#define LINE_STEPS ((index_t)(64 / sizeof(real)))
#define BLOCK_BYTES (TILE_N * sizeof(real) < 256 ? 16384 : 32768) /* narrower panels come with smaller caches */
/* From so many rows on, every strip has five or six. With fewer, memory is the limit: a strip then
 * prefetches more, and a block is smaller. */
#define MANY_ROWS 25

/* One strip times one block. The strip that comes next has the rows `upcoming`. */
typedef struct {
    const factor_t *lhs, *upcoming_lhs;
    const index_t *row_at, *upcoming;
    const index_t *run_at; /* where each run of the lhs starts */
    index_t runs, run_steps;
    const packed_vec *panel;
    prefetch_t next_block;
    int is_first;
    vec *sums;
} tile_t;

/* With fewer `vectors` than a panel has, `count` may be one less than `rows`. */
INLINE void multiply_tile(const int rows, const int vectors, const int is_among_many, index_t count, const tile_t *tile) {
    const factor_t *row[TILE_M];
    vec acc[TILE_M][TILE_VECTORS];
    UNROLLED for (int r = 0; r < rows; r++) {
        row[r] = tile->lhs + tile->row_at[r];
        UNROLLED for (int v = 0; v < vectors; v++) acc[r][v] = (vec){0};
    }
    const packed_vec *panel = tile->panel;
    const char *next = tile->next_block.at;
    const index_t advance = tile->next_block.advance;
    index_t run = 0;
    do {
        index_t at = tile->run_at[run];
        const index_t end = at + tile->run_steps * K_GROUP;
        while (is_among_many && at + LINE_STEPS * K_GROUP <= end) {
            UNROLLED for (int r = 0; r < TILE_M; r++) __builtin_prefetch(tile->upcoming_lhs + tile->upcoming[r] + at);
            ROLLED for (const packed_vec *last = panel + LINE_STEPS * TILE_VECTORS; panel < last; panel += 4 * TILE_VECTORS, at += 4 * K_GROUP) {
                UNROLLED for (int k = 0; k < 4; k++) {
                    __builtin_prefetch(next, 0, 2), next += advance;
                    rank1_update(rows, vectors, row, at + k * K_GROUP, panel + k * TILE_VECTORS, acc);
                }
                __asm__("" : "+r"(at)); /* or the compiler advances every row's pointer */
            }
        }
        ROLLED for (; at < end; at += K_GROUP, panel += TILE_VECTORS, next += advance) {
            UNROLLED for (int n = 0; n < (is_among_many ? 1 : STEP_LINES); n++) __builtin_prefetch(next + n * 64);
            rank1_update(rows, vectors, row, at, panel, acc);
        }
    } while (++run < tile->runs);
    vec *sums = tile->sums;
    if (!tile->is_first)
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < vectors; v++) acc[r][v] += sums[r * TILE_VECTORS + v];
    UNROLLED for (int r = 0; r < rows; r++)
        if (vectors == TILE_VECTORS || r < rows - 1 || count == rows)
            UNROLLED for (int v = 0; v < vectors; v++) sums[r * TILE_VECTORS + v] = acc[r][v];
}

static __attribute__((noinline)) void multiply_rows(index_t rows, index_t columns, int is_among_many, const tile_t *tile) {
#define CASE(rows) case rows: return multiply_tile(rows, TILE_VECTORS, 0, rows, tile)
    if (!is_among_many) switch (rows) { CASE(1); CASE(2); CASE(3); CASE(4); CASE(5); CASE(6); }
    else if (columns <= TILE_N / 2) multiply_tile(6, TILE_VECTORS / 2, 1, rows, tile);
    else if (TILE_VECTORS > 2 && columns <= TILE_N - WIDTH) multiply_tile(6, TILE_VECTORS - 1, 1, rows, tile);
    else if (rows == 6) multiply_tile(6, TILE_VECTORS, 1, 6, tile);
    else multiply_tile(5, TILE_VECTORS, 1, 5, tile);
}

/* A block of an rhs that is not packed, as pieces of `bytes` that lie `pitch` apart. */
typedef struct { const char *at; index_t pieces, pitch, bytes; } plain_block_t;

INLINE index_t inner_stride(axes_t axes) { return axes.pairs[2 * axes.rank - 1]; }

static plain_block_t plain_block(const gemm_t *call, const rhs_t *rhs, index_t n0, index_t first, index_t depth) {
    const char *at = (const char *)(rhs + offset_at(call->columns, n0) + offset_at(call->rhs_k, first));
    const index_t by_k = inner_stride(call->rhs_k), by_column = inner_stride(call->columns), size = sizeof(rhs_t);
    if (by_k == 1) return (plain_block_t){at, TILE_N, by_column * size, depth * size};
    return (plain_block_t){at, by_column == 1 ? depth : 0, by_k * size, TILE_N * size};
}

/* Arguments: how many blocks the rows make, and those of `read_gemm`, for one product.
 * A task is one panel for one block of rows. */
INLINE void streaming_gemm(const index_t *args, index_t begin, index_t end, void *scratch) {
    const gemm_t call = read_gemm(args + 1);
    const index_t down = args[0], across = ceil_div(call.columns.size, TILE_N), k_size = call.lhs_k.size / K_GROUP;
    const index_t all_strips = ceil_div(call.rows.size, TILE_M), has_many = call.rows.size >= MANY_ROWS;
    /* A block is part of a long run of the steps that lie side by side in the lhs, or several short ones. */
    const index_t run = call.lhs_k.pairs[2 * call.lhs_k.rank - 2] / K_GROUP, most = (has_many ? BLOCK_BYTES : BLOCK_BYTES / 2) / STEP_BYTES;
    const index_t part = index_minimum(run, ceil_div(run, ceil_div(run, most) * LINE_STEPS) * LINE_STEPS), runs = part < run ? 1 : most / run;
    packed_t *own_panel = scratch;
    real *sums = (real *)(own_panel + most * TILE_N);
    index_t row_at[STREAMED_M + TILE_M], k_at[BLOCK_BYTES / STEP_BYTES * K_GROUP], run_at[BLOCK_BYTES / STEP_BYTES], m0, height, strips;
    for (index_t task = begin; task < end; task++) {
        const index_t b = task / across / down, n0 = task % across * TILE_N, width = index_minimum(TILE_N, call.columns.size - n0);
        if (task == begin || !n0) {
            const index_t block = task / across % down, first = block * all_strips / down;
            strips = (block + 1) * all_strips / down - first;
            m0 = first * call.rows.size / all_strips, height = (first + strips) * call.rows.size / all_strips - m0;
            list_offsets(call.rows, m0, height, row_at);
            for (index_t r = 0; r < TILE_M; r++) row_at[height + r] = row_at[height - 1];
        }
        const index_t short_strip = height / strips, long_strips = height % strips;
        const rhs_t *rhs = call.all_rhs[0] + offset_at(call.rhs_batch, b);
        const packed_t *packed = call.packed + b * across * TILE_N * k_size;
        tile_t tile = {call.all_lhs[0] + offset_at(call.batch, b), .run_at = run_at};
        tile.next_block.advance = call.packed ? ceil_div(STEP_BYTES, strips) : 0;
        for (index_t k0 = 0, steps, in_run = run, next_at = 0; k0 < k_size; k0 += steps) {
            tile.run_steps = index_minimum(part, in_run), tile.is_first = k0 == 0, tile.upcoming_lhs = tile.lhs;
            for (tile.runs = steps = 0; tile.runs < runs && k0 + steps < k_size;) {
                run_at[tile.runs++] = next_at, steps += tile.run_steps, next_at += tile.run_steps * K_GROUP;
                if (!(in_run -= tile.run_steps)) in_run = run, next_at = offset_at(call.lhs_k, (k0 + steps) * K_GROUP);
            }
            const int is_last = k0 + steps == k_size, wraps = is_last && n0 + width == call.columns.size;
            plain_block_t plain = {0};
            tile.panel = (const packed_vec *)own_panel, tile.next_block.at = (const char *)own_panel;
            if (call.packed) {
                const index_t lead = strips > 1 ? part * runs * STEP_BYTES : BLOCK_BYTES / 4; /* one strip reads a block only once */
                tile.panel = (const packed_vec *)(packed + n0 * k_size + k0 * TILE_N);
                tile.next_block.at = wraps && m0 + height < call.rows.size ? (const char *)packed : (const char *)tile.panel + lead;
            } else {
                const int k_is_dense = list_offsets(call.rhs_k, k0 * K_GROUP, steps * K_GROUP, k_at);
                pack_block(rhs, call.columns, n0, width, k_at, steps * K_GROUP, k_is_dense, own_panel, 0);
                plain = plain_block(&call, rhs, wraps ? 0 : n0 + is_last * TILE_N, (k0 + steps) * K_GROUP, part * runs * K_GROUP);
            }
            const index_t pieces = plain.pieces ? ceil_div(plain.pieces, strips) : 0;
            for (index_t strip = 0, m = 0, count; strip < strips; strip++, m += count) {
                count = short_strip + (strip < long_strips);
                tile.row_at = row_at + m, tile.upcoming = row_at + m + count;
                tile.sums = (vec *)(sums + (is_last && !k0 ? 0 : m) * TILE_N);
                if (strip == strips - 1) tile.upcoming_lhs += next_at - run_at[0], tile.upcoming = row_at;
                for (index_t n = 0; n < pieces && plain.pieces; n++, plain.pieces--, plain.at += plain.pitch)
                    for (index_t at = 0; at < plain.bytes; at += 64) __builtin_prefetch(plain.at + at, 0, 2);
                multiply_rows(count, width, has_many, &tile);
                tile.next_block.at += steps * tile.next_block.advance;
                if (is_last) store_block(&call.output, (real *)tile.sums, TILE_N, b, m0 + m, count, n0, width);
            }
        }
    }
}
