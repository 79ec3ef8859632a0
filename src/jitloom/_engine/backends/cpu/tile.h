/* The register tile that every contraction ends in, and the strided axes that lead to it.
 * `real`, `lane` and FMA come from the includer, as do the tile's sizes. */

#define WIDTH ((index_t)(sizeof(lane) / sizeof(real)))
#define TILE_COLUMNS (TILE_VECTORS * WIDTH)
#define UNROLLED _Pragma("GCC unroll 8")
#define ROLLED _Pragma("GCC unroll 1")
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

/* A stretch of the depth over which the left factor advances evenly. */
typedef struct { index_t start, steps; } run_t;

/* What to prefetch, and by how many bytes to advance for each GROUP of steps. */
typedef struct { const char *at; index_t pace; } ahead_t;

/* A strip of up to TILE_ROWS rows of the left factor, and the panels that it is multiplied by. */
typedef struct {
    const real *left;
    const index_t *row_at;
    const run_t *runs, *runs_end;
    index_t panels, apart; /* of the right factor */
    index_t pitch;         /* of the sums */
    int is_first;
    ahead_t right_ahead, left_ahead;
    const index_t *rows_ahead; /* if given, the panels take turns to prefetch at these offsets */
    int ends_in_half;          /* whether the last panel's second half is padding */
} strip_t;

/* A core that shares its front end is held back by the count of instructions, so steps go in
 * groups with constant displacements. */
#define GROUP 8
/* The cache lines of a panel that one step reads. A wider panel takes as many more prefetches. */
#define STEP_LINES ((TILE_VECTORS * sizeof(lane) + 63) / 64)

INLINE void multiply_step(const int rows, const int vectors, const real *const *row, index_t at, const lane *panel, lane sum[][TILE_VECTORS]) {
    lane column[TILE_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) column[v] = panel[v];
    UNROLLED for (int r = 0; r < rows; r++) {
        const lane repeated = SPLAT(row[r][at]);
        UNROLLED for (int v = 0; v < vectors; v++) sum[r][v] = FMA(repeated, column[v], sum[r][v]);
    }
}

/* The first `vectors` of each panel from `begin` to `end`. */
INLINE void multiply_rows(const int rows, const int vectors, const index_t stride, const strip_t *strip,
                          const real *panels, index_t begin, index_t end, real *block) {
    const real *row[TILE_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) row[r] = strip->left + strip->row_at[r];
    const char *left = strip->left_ahead.at;
    const index_t right_pace = strip->right_ahead.pace, left_pace = strip->left_ahead.pace;
    block += begin * TILE_COLUMNS;
    ROLLED for (index_t p = begin; p < end; p++, block += TILE_COLUMNS) {
        const lane *panel = (const lane *)(panels + p * strip->apart);
        const char *right = strip->right_ahead.at + p * strip->apart * sizeof(real);
        if (strip->rows_ahead && p < TILE_ROWS) left = strip->left_ahead.at + strip->rows_ahead[p] * sizeof(real);
        lane sum[TILE_ROWS][TILE_VECTORS];
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < vectors; v++) sum[r][v] = (lane){0};
        const run_t *run = strip->runs;
        do {
            index_t at = run->start;
            for (const lane *last = panel + (run->steps & -GROUP) * TILE_VECTORS; panel < last;) {
                UNROLLED for (int n = 0; n < STEP_LINES; n++) __builtin_prefetch(right + n * (right_pace / STEP_LINES), 0, 2);
                __builtin_prefetch(left, 0, 2);
                right += right_pace, left += left_pace;
                const int unrolled = rows == TILE_ROWS && vectors == TILE_VECTORS ? GROUP : 2; /* the others are too rare to repay compiling */
                ROLLED for (int done = 0; done < GROUP; done += unrolled, at += unrolled * stride, panel += unrolled * TILE_VECTORS)
                    UNROLLED for (int k = 0; k < unrolled; k++) multiply_step(rows, vectors, row, at + k * stride, panel + k * TILE_VECTORS, sum);
                __asm__("" : "+r"(at)); /* or the compiler advances every row's pointer */
            }
            ROLLED for (index_t k = run->steps & (GROUP - 1); k > 0; k--, at += stride, panel += TILE_VECTORS)
                multiply_step(rows, vectors, row, at, panel, sum);
        } while (++run < strip->runs_end);
        index_t pitch = strip->pitch;
        __asm__("" : "+r"(pitch)); /* or it keeps a pointer to every sum */
        if (!strip->is_first)
            UNROLLED for (int r = 0; r < rows; r++)
                UNROLLED for (int v = 0; v < vectors; v++) sum[r][v] += ((lane *)(block + r * pitch))[v];
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < vectors; v++) ((lane *)(block + r * pitch))[v] = sum[r][v];
    }
}

/* Defines the product of a strip, whose steps lie `stride` apart, and its panels. The rows are
 * rounded up as far as TILE_ROWS, and to at least `fewest`, so `row_at` and `block` need room for
 * that. Half a panel has enough sums to hide their latency only where a panel is wide. */
#define DEFINE_TILE(name, stride, fewest)                                                               \
    static __attribute__((noinline)) void name(index_t rows, const strip_t *strip, const real *panels,  \
                                               real *block) {                                           \
        const int has_half = TILE_VECTORS > 2 && rows > 2 && strip->ends_in_half;                       \
        const index_t whole = strip->panels - has_half;                                                 \
        if (rows > 4 || fewest > 4) multiply_rows(TILE_ROWS, TILE_VECTORS, stride, strip, panels, 0, whole, block); \
        else if (rows > 2 || fewest > 2) multiply_rows(4, TILE_VECTORS, stride, strip, panels, 0, whole, block);    \
        else multiply_rows(2, TILE_VECTORS, stride, strip, panels, 0, whole, block);                    \
        if (has_half) multiply_rows(TILE_ROWS, TILE_VECTORS / 2, stride, strip, panels, whole, whole + 1, block);   \
    }

DEFINE_TILE(multiply_tile, 1, 2)

/* The pace at which the strips of `rows`, one after another, prefetch one whole panel. The
 * processor fills in the lines that a faster pace would skip. */
INLINE index_t pace_for(index_t rows) { return ceil_div(GROUP * TILE_COLUMNS * sizeof(real), ceil_div(rows, TILE_ROWS)); }

/* Have the strip that starts at `row` prefetch its share of `panel`. */
INLINE void aim_at_panel(strip_t *strip, const real *panel, index_t row, index_t steps) {
    strip->right_ahead.at = (const char *)panel + row / TILE_ROWS * (steps / GROUP) * strip->right_ahead.pace;
}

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
