/* The register tile that every contraction ends in, and the strided axes that lead to it.
 * `real`, `lane` and FMA come from the includer, as do the tile's sizes. */

#define WIDTH ((index_t)(sizeof(lane) / sizeof(real)))
#define TILE_COLUMNS (TILE_VECTORS * WIDTH)
#define UNROLLED _Pragma("GCC unroll 8")
#define SPLAT(x) ((x) - (lane){0})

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

/* A strip of up to TILE_ROWS rows, times one panel of TILE_COLUMNS, over `steps` of the depth. */
typedef struct {
    const real *left;
    const index_t *row_at, *depth_at;
    index_t steps, pitch;
    index_t pace; /* how many bytes of a later panel to prefetch in each step */
    int is_first;
} strip_t;

INLINE void multiply_rows(const int rows, const strip_t *strip, const lane *panel, real *block, const char *ahead) {
    const real *row[TILE_ROWS];
    lane sum[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int r = 0; r < rows; r++) {
        row[r] = strip->left + strip->row_at[r];
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sum[r][v] = (lane){0};
    }
    const index_t pace = strip->pace, *depth_at = strip->depth_at, *last = depth_at + strip->steps;
    _Pragma("GCC unroll 2")
    for (; depth_at < last; depth_at++, panel += TILE_VECTORS, ahead += pace) {
        const index_t at = *depth_at;
        lane column[TILE_VECTORS];
        __builtin_prefetch(ahead, 0, 2);
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) column[v] = panel[v];
        UNROLLED for (int r = 0; r < rows; r++) {
            const lane repeated = SPLAT(row[r][at]);
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sum[r][v] = FMA(repeated, column[v], sum[r][v]);
        }
    }
    const index_t pitch = strip->pitch;
    if (!strip->is_first)
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sum[r][v] += ((lane *)(block + r * pitch))[v];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) ((lane *)(block + r * pitch))[v] = sum[r][v];
}

/* An odd count of rows is rounded up, so `row_at` and `block` need room for one more. */
static __attribute__((noinline)) void multiply_tile(index_t rows, const strip_t *strip, const real *panel,
                                                    real *block, const void *ahead) {
    if (rows > 4) multiply_rows(TILE_ROWS, strip, (const lane *)panel, block, ahead);
    else if (rows > 2) multiply_rows(4, strip, (const lane *)panel, block, ahead);
    else multiply_rows(2, strip, (const lane *)panel, block, ahead);
}

/* The pace at which the strips of `rows`, one after another, prefetch one whole panel. */
INLINE index_t pace_for(index_t rows) { return ceil_div(TILE_COLUMNS * sizeof(real), ceil_div(rows, TILE_ROWS)); }

/* Where a block's rows go: to the epilogue if there is one, else into the row-major result. */
typedef struct { real *result; epilogue_t *epilogue; const index_t *args; index_t rows, columns; } sink_t;

static void deliver(const sink_t *sink, const real *block, index_t pitch, index_t batch,
                    index_t row, index_t rows, index_t column, index_t columns) {
    if (sink->epilogue) return sink->epilogue(sink->args, block, pitch, batch, row, rows, column, columns);
    real *to = sink->result + (batch * sink->rows + row) * sink->columns + column;
    for (index_t m = 0; m < rows; m++, to += sink->columns, block += pitch) {
        index_t n = 0;
        for (; n + WIDTH <= columns; n += WIDTH) *(loose_lane *)(to + n) = *(const lane *)(block + n);
        for (; n < columns; n++) to[n] = block[n];
    }
}
