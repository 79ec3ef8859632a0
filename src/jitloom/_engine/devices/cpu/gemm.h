/* A contraction as a tiled matrix product: result[b, m, n] = sum over k of left * right.
 *
 * Each of b, m, n and k may stand for several strided axes, so a convolution needs no unfolding.
 * `right` is first packed into panels of TILE_COLUMNS; `left` is read where it lies, unless its
 * depth is strided. `real`, `lane` and FMA come from the includer, as do the tile and block sizes.
 * Every element is summed in the same order however the result is cut into tasks. */

#define WIDTH ((index_t)(sizeof(lane) / sizeof(real)))
#define TILE_COLUMNS (TILE_VECTORS * WIDTH)
#define UNROLLED _Pragma("GCC unroll 8")

typedef lane loose_lane __attribute__((aligned(sizeof(real)), may_alias));
typedef void epilogue_t(const index_t *args, const real *block, index_t pitch, index_t batch,
                        index_t row, index_t rows, index_t column, index_t columns);

/* In the arguments: a rank, then an extent and a stride for each axis, outermost first. */
typedef struct { index_t rank, size; const index_t *pairs; } axes_t;

INLINE axes_t take_axes(const index_t **args) {
    axes_t axes = {**args, 1, *args + 1};
    for (index_t a = 0; a < axes.rank; a++) axes.size *= axes.pairs[2 * a];
    *args += 1 + 2 * axes.rank;
    return axes;
}

INLINE index_t ceil_div(index_t a, index_t b) { return (a + b - 1) / b; }

static index_t offset_at(axes_t axes, index_t position) {
    index_t offset = 0;
    for (index_t a = axes.rank - 1; a >= 0; a--) {
        offset += position % axes.pairs[2 * a] * axes.pairs[2 * a + 1];
        position /= axes.pairs[2 * a];
    }
    return offset;
}

/* The offsets of `count` positions from `first` on. Returns whether they are consecutive. */
static int list_offsets(axes_t axes, index_t first, index_t count, index_t *offsets) {
    const index_t extent = axes.rank ? axes.pairs[2 * axes.rank - 2] : 1;
    const index_t stride = axes.rank ? axes.pairs[2 * axes.rank - 1] : 1;
    int consecutive = stride == 1;
    for (index_t done = 0, run; done < count; done += run) {
        const index_t start = offset_at(axes, first + done);
        run = index_minimum(extent - (first + done) % extent, count - done);
        for (index_t n = 0; n < run; n++) offsets[done + n] = start + n * stride;
        consecutive &= start == offsets[0] + done;
    }
    return consecutive;
}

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

/* Arguments: right, packed, then the batch, column and depth axes of right.
 * A task packs PACK_DEPTH steps of PACK_COLUMNS columns into packed[b][panel][k][column]. */
INLINE void pack_right(const index_t *args, index_t begin, index_t end) {
    const real *right = (const real *)*args++;
    real *packed = (real *)*args++;
    const axes_t batch = take_axes(&args), columns = take_axes(&args), depth = take_axes(&args);
    const index_t across = ceil_div(columns.size, PACK_COLUMNS), down = ceil_div(depth.size, PACK_DEPTH);
    index_t column_at[PACK_COLUMNS], depth_at[PACK_DEPTH];

    for (index_t task = begin; task < end; task++) {
        const index_t b = task / across / down, k0 = task / across % down * PACK_DEPTH;
        const index_t n0 = task % across * PACK_COLUMNS;
        const index_t width = index_minimum(PACK_COLUMNS, columns.size - n0);
        const index_t steps = index_minimum(PACK_DEPTH, depth.size - k0);
        const int consecutive = list_offsets(columns, n0, width, column_at);
        const int along_depth = list_offsets(depth, k0, steps, depth_at);
        const real *from = right + offset_at(batch, b);
        for (index_t n = 0; n < width; n += TILE_COLUMNS) {
            const index_t panel = b * ceil_div(columns.size, TILE_COLUMNS) + (n0 + n) / TILE_COLUMNS;
            const index_t filled = index_minimum(TILE_COLUMNS, width - n);
            real *to = packed + (panel * depth.size + k0) * TILE_COLUMNS;
            if (filled < TILE_COLUMNS) __builtin_memset(to, 0, steps * TILE_COLUMNS * sizeof(real));
            if (consecutive && filled == TILE_COLUMNS) {
                for (index_t k = 0; k < steps; k++)
                    UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                        ((lane *)to)[k * TILE_VECTORS + v] = ((const loose_lane *)(from + depth_at[k] + column_at[n]))[v];
                continue;
            }
            index_t c = 0;
            for (; c + 4 <= filled; c += 4) {
                const real *c0 = from + column_at[n + c], *c1 = from + column_at[n + c + 1];
                const real *c2 = from + column_at[n + c + 2], *c3 = from + column_at[n + c + 3];
                index_t k = 0;
                for (; along_depth && k + 4 <= steps; k += 4) {
                    const index_t at = depth_at[k];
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
}

/* One register tile, over `steps` of the depth. */
static __attribute__((noinline)) void multiply_tile(const real *left, const index_t *row_at,
        const index_t *depth_at, index_t steps, const lane *panel, real *block, index_t pitch, int is_first) {
    const real *row[TILE_ROWS];
    lane sum[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
        row[r] = left + row_at[r];
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sum[r][v] = (lane){0};
    }
    _Pragma("GCC unroll 4")
    for (index_t k = 0; k < steps; k++, panel += TILE_VECTORS) {
        const index_t at = depth_at[k];
        lane column[TILE_VECTORS];
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) column[v] = panel[v];
        UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
            const lane repeated = row[r][at] - (lane){0};
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sum[r][v] = FMA(repeated, column[v], sum[r][v]);
        }
    }
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
        lane *to = (lane *)(block + r * pitch);
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) to[v] = is_first ? sum[r][v] : to[v] + sum[r][v];
    }
}

/* Copies a block of `left` to gathered[tile][k][row], each row padded to a whole vector of 8. */
#define GATHERED_ROWS 8
static void gather_left(const real *left, const index_t *row_at, index_t rows,
                        const index_t *depth_at, index_t steps, real *gathered) {
    typedef real eight __attribute__((vector_size(8 * sizeof(real)), aligned(sizeof(real)), may_alias));
    for (index_t k0 = 0; k0 < steps; k0 += 16) {
        const index_t k1 = index_minimum(k0 + 16, steps);
        for (index_t m = 0; m < rows; m += TILE_ROWS) {
            real *to = gathered + m / TILE_ROWS * steps * GATHERED_ROWS;
            int consecutive = 1;
            UNROLLED for (int r = 1; r < TILE_ROWS; r++) consecutive &= row_at[m + r] == row_at[m] + r;
            if (consecutive) /* reads two elements too many, which every buffer has room for */
                for (index_t k = k0; k < k1; k++) ((eight *)to)[k] = *(const eight *)(left + row_at[m] + depth_at[k]);
            else
                for (index_t k = k0; k < k1; k++)
                    UNROLLED for (int r = 0; r < TILE_ROWS; r++) to[k * GATHERED_ROWS + r] = left[row_at[m + r] + depth_at[k]];
        }
    }
}

/* Arguments: left, packed, result, epilogue, columns, block rows, block columns, whether to gather,
 * the batch, row and depth axes of left, and then the epilogue's own. A task is one block. */
INLINE void multiply(const index_t *args, index_t begin, index_t end, void *scratch) {
    const real *left = (const real *)args[0], *packed = (const real *)args[1];
    real *result = (real *)args[2];
    epilogue_t *epilogue = (epilogue_t *)args[3];
    const index_t columns = args[4], block_rows = args[5], block_columns = args[6], gathers = args[7];
    args += 8;
    const axes_t batch = take_axes(&args), rows = take_axes(&args), depth = take_axes(&args);
    const index_t across = ceil_div(columns, block_columns), down = ceil_div(rows.size, block_rows);
    const index_t depth_step = ceil_div(depth.size, ceil_div(depth.size, BLOCK_DEPTH));
    const index_t pitch = block_columns + TILE_COLUMNS; /* never a multiple of the cache's stride */
    real *block = scratch, *gathered = block + block_rows * pitch;
    index_t row_at[BLOCK_ROWS], depth_at[BLOCK_DEPTH], in_tile[TILE_ROWS], in_gathered[BLOCK_DEPTH];
    for (index_t r = 0; r < TILE_ROWS; r++) in_tile[r] = r;
    for (index_t k = 0; gathers && k < depth_step; k++) in_gathered[k] = k * GATHERED_ROWS;

    for (index_t task = begin; task < end; task++) {
        const index_t b = task / down / across, n0 = task / down % across * block_columns;
        const index_t m0 = task % down * block_rows;
        const index_t height = index_minimum(block_rows, rows.size - m0);
        const index_t width = index_minimum(block_columns, columns - n0);
        const real *from = left + offset_at(batch, b);
        const real *panels = packed + (b * ceil_div(columns, TILE_COLUMNS) * TILE_COLUMNS + n0) * depth.size;
        list_offsets(rows, m0, height, row_at);
        for (index_t m = height; m % TILE_ROWS; m++) row_at[m] = row_at[m - 1];

        for (index_t k0 = 0; k0 < depth.size; k0 += depth_step) {
            const index_t steps = index_minimum(depth_step, depth.size - k0);
            list_offsets(depth, k0, steps, depth_at);
            if (gathers) gather_left(from, row_at, height, depth_at, steps, gathered);
            for (index_t m = 0; m < height; m += TILE_ROWS) {
                const real *tile = gathers ? gathered + m / TILE_ROWS * steps * GATHERED_ROWS : from;
                for (index_t n = 0; n < width; n += TILE_COLUMNS)
                    multiply_tile(tile, gathers ? in_tile : row_at + m, gathers ? in_gathered : depth_at, steps,
                                  (const lane *)(panels + n * depth.size + k0 * TILE_COLUMNS),
                                  block + m * pitch + n, pitch, k0 == 0);
            }
        }
        if (epilogue) epilogue(args, block, pitch, b, m0, height, n0, width);
        else for (index_t m = 0; m < height; m++)
            __builtin_memcpy(result + (b * rows.size + m0 + m) * columns + n0, block + m * pitch, width * sizeof(real));
    }
}
