/* The GEMM micro-kernel, the strided axes that lead to it, and the packing of its rhs.
 * The types, K_GROUP, FMA and WIDEN come from the includer, as do the register tile's sizes.
 *
 * One step multiplies K_GROUP elements of K, whose bits together fill a `real`. Offsets into an
 * operand count its elements, each a `factor_t` in the lhs and an `rhs_t` in the rhs. A step in a panel
 * is a `packed_t`. That is a `real`, unless the rhs alone has 16 bits: WIDEN then makes a `vec` of them. */

#define WIDTH ((index_t)(sizeof(vec) / sizeof(real)))
#define TILE_N (TILE_VECTORS * WIDTH)
#define UNROLLED _Pragma("GCC unroll 8")
#define ROLLED _Pragma("GCC unroll 1")
#define SPLAT(x) ((x) - (vec){0})

typedef vec unaligned_vec __attribute__((aligned(sizeof(real)), may_alias));
typedef packed_t packed_vec __attribute__((vector_size(WIDTH * sizeof(packed_t))));
typedef packed_vec unaligned_packed_vec __attribute__((aligned(sizeof(rhs_t)), may_alias));
typedef void epilogue_t(const index_t *args, const real *block, index_t pitch, index_t batch,
                        index_t row, index_t rows, index_t column, index_t columns);

/* `broadcast_step` repeats a step whose elements lie side by side. `gather_step` makes one of
 * from[k_at[0]], from[k_at[1]] and so on, and GATHER_STEPS a vector of those for consecutive `from`.
 * Where fewer than K_GROUP elements are `left`, both operands get zeros: one alone could meet an infinity. */
#if K_GROUP == 1
INLINE vec broadcast_step(const factor_t *at) { return SPLAT(*at); }
#define gather_step(from, k_at, left) (from)[*(k_at)]
#define GATHER_STEPS(steps_t, from, k_at, left) (*(const steps_t *)((from) + *(k_at)))
#else
INLINE vec broadcast_step(const factor_t *at) {
    typedef u32_t words __attribute__((vector_size(sizeof(vec))));
    u32_t word;
    __builtin_memcpy(&word, at, sizeof word);
    return (vec)(word | (words){0});
}
INLINE real gather_step(const factor_t *from, const index_t *k_at, index_t left) {
    u32_t word = from[*k_at];
    UNROLLED for (int i = 1; i < K_GROUP; i++)
        if (i < left) word |= (u32_t)from[k_at[i]] << i * 32 / K_GROUP;
    return (union { u32_t word; real step; }){word}.step;
}
#define GATHER_STEPS(steps_t, from, k_at, left) ({                                                                            \
    typedef u32_t words __attribute__((vector_size(sizeof(steps_t))));                                                        \
    typedef factor_t factors_t __attribute__((vector_size(sizeof(steps_t) / K_GROUP), aligned(1), may_alias));                \
    words word = __builtin_convertvector(*(const factors_t *)((from) + *(k_at)), words);                                      \
    UNROLLED for (int i = 1; i < K_GROUP; i++)                                                                                \
        if (i < (left)) word |= __builtin_convertvector(*(const factors_t *)((from) + (k_at)[i]), words) << i * 32 / K_GROUP; \
    (steps_t)word; })
#endif

/* In the arguments: a rank, then an extent and a stride for each axis, outermost first. */
typedef struct { index_t rank, size; const index_t *pairs; } axes_t;

INLINE axes_t read_axes(const index_t **args) {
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

/* A range of K over which the lhs has a constant stride. */
typedef struct { index_t start, steps; } run_t;

/* What to prefetch, and by how many bytes to advance for each K_UNROLL steps. */
typedef struct { const char *at; index_t advance; } prefetch_t;

/* A strip of up to TILE_M rows of the lhs, and the panels that it is multiplied by. */
typedef struct {
    const factor_t *lhs;
    const index_t *row_at;
    const run_t *runs, *runs_end;
    index_t panels, panel_stride; /* of the rhs */
    index_t pitch;         /* of the accumulators in memory */
    int is_first;
    prefetch_t rhs_prefetch, lhs_prefetch;
    const index_t *prefetch_rows; /* if given, each panel prefetches at one of these offsets */
    int ends_in_half;          /* whether the last panel's second half is padding */
} strip_t;

/* With SMT the instruction count is the limit, so K is unrolled with constant displacements. */
#define K_UNROLL 8
/* The cache lines of a panel that one step reads. A wider panel takes as many more prefetches. */
#define STEP_LINES ((TILE_VECTORS * sizeof(packed_vec) + 63) / 64)

INLINE void rank1_update(const int rows, const int vectors, const factor_t *const *row, index_t at, const packed_vec *panel, vec acc[][TILE_VECTORS]) {
    vec column[TILE_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) column[v] = WIDEN(panel[v]);
    UNROLLED for (int r = 0; r < rows; r++) {
        const vec broadcast = broadcast_step(row[r] + at);
        UNROLLED for (int v = 0; v < vectors; v++) acc[r][v] = FMA(broadcast, column[v], acc[r][v]);
    }
}

/* The first `vectors` of each panel from `begin` to `end`. */
INLINE void microkernel_body(const int rows, const int vectors, const index_t stride, const strip_t *strip,
                             const packed_t *panels, index_t begin, index_t end, real *block) {
    const factor_t *row[TILE_M];
    UNROLLED for (int r = 0; r < rows; r++) row[r] = strip->lhs + strip->row_at[r];
    const char *lhs = strip->lhs_prefetch.at;
    const index_t rhs_advance = strip->rhs_prefetch.advance, lhs_advance = strip->lhs_prefetch.advance;
    block += begin * TILE_N;
    ROLLED for (index_t p = begin; p < end; p++, block += TILE_N) {
        const packed_vec *panel = (const packed_vec *)(panels + p * strip->panel_stride);
        const char *rhs = strip->rhs_prefetch.at + p * strip->panel_stride * sizeof(packed_t);
        if (strip->prefetch_rows && p < TILE_M) lhs = strip->lhs_prefetch.at + strip->prefetch_rows[p] * sizeof(factor_t);
        vec acc[TILE_M][TILE_VECTORS];
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < vectors; v++) acc[r][v] = (vec){0};
        const run_t *run = strip->runs;
        do {
            index_t at = run->start;
            for (const packed_vec *last = panel + (run->steps & -K_UNROLL) * TILE_VECTORS; panel < last;) {
                UNROLLED for (int n = 0; n < STEP_LINES; n++) __builtin_prefetch(rhs + n * (rhs_advance / STEP_LINES), 0, 2);
                __builtin_prefetch(lhs, 0, 2);
                rhs += rhs_advance, lhs += lhs_advance;
                const int unrolled = rows == TILE_M && vectors == TILE_VECTORS ? K_UNROLL : 2; /* the others are too rare to repay compiling */
                ROLLED for (int done = 0; done < K_UNROLL; done += unrolled, at += unrolled * stride, panel += unrolled * TILE_VECTORS)
                    UNROLLED for (int k = 0; k < unrolled; k++) rank1_update(rows, vectors, row, at + k * stride, panel + k * TILE_VECTORS, acc);
                __asm__("" : "+r"(at)); /* or the compiler advances every row's pointer */
            }
            ROLLED for (index_t k = run->steps & (K_UNROLL - 1); k > 0; k--, at += stride, panel += TILE_VECTORS)
                rank1_update(rows, vectors, row, at, panel, acc);
        } while (++run < strip->runs_end);
        index_t pitch = strip->pitch;
        __asm__("" : "+r"(pitch)); /* or it keeps a pointer to every accumulator */
        if (!strip->is_first)
            UNROLLED for (int r = 0; r < rows; r++)
                UNROLLED for (int v = 0; v < vectors; v++) acc[r][v] += ((vec *)(block + r * pitch))[v];
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < vectors; v++) ((vec *)(block + r * pitch))[v] = acc[r][v];
    }
}

/* The product of a strip and its panels. It takes longer to compile than its callers do, so each
 * variant is a kernel of its own, which they share and get as an argument. */
typedef void microkernel_t(index_t rows, const strip_t *strip, const packed_t *panels, real *block);

/* The strip's K steps lie `stride` elements apart. The rows are rounded up as far as TILE_M, and to at least
 * `min_rows`, so `row_at` and `block` need room for that. Half a panel has enough accumulators to
 * hide their latency only where a panel is wide. */
INLINE void multiply_strip(const index_t stride, const int min_rows, index_t rows, const strip_t *strip, const packed_t *panels, real *block) {
    const int has_half = TILE_VECTORS > 2 && rows > 2 && strip->ends_in_half;
    const index_t whole = strip->panels - has_half;
    if (rows > 4 || min_rows > 4) microkernel_body(TILE_M, TILE_VECTORS, stride, strip, panels, 0, whole, block);
    else if (rows > 2 || min_rows > 2) microkernel_body(4, TILE_VECTORS, stride, strip, panels, 0, whole, block);
    else microkernel_body(2, TILE_VECTORS, stride, strip, panels, 0, whole, block);
    if (has_half) microkernel_body(TILE_M, TILE_VECTORS / 2, stride, strip, panels, whole, whole + 1, block);
}

typedef typeof(_Generic((real)0, float: 0u, default: 0ull)) word_t;
typedef word_t step_bits __attribute__((vector_size(sizeof(vec))));

/* A transposed convolution pads its lhs with -0, which stands for no product at all. That differs
 * from a zero only beside an infinity or a NaN, so only results that are NaNs need a second look. */
static int has_nan(const real *block, index_t pitch, index_t rows, index_t columns) {
    step_bits nans = {0};
    for (index_t r = 0; r < rows; r++, block += pitch)
        for (const vec *x = (const vec *)block; (const real *)x < block + columns; x++) nans |= (step_bits)(*x != *x);
    int found = 0;
    for (int lane = 0; lane < WIDTH; lane++) found |= nans[lane] != 0;
    return found;
}

/* As `multiply_strip`, with the same bits, except that whatever meets padding is made finite. */
static void multiply_skipping_padding(index_t stride, index_t rows, const strip_t *strip, const packed_t *panels, real *block) {
    const word_t exponent = (word_t)1 << (8 * sizeof(factor_t) - 2), element = ~0ull >> (64 - 8 * sizeof(factor_t));
    for (index_t at = 0; at < rows * strip->panels; at++) {
        const factor_t *row = strip->lhs + strip->row_at[at % rows];
        const packed_vec *panel = (const packed_vec *)(panels + at / rows * strip->panel_stride);
        vec acc[TILE_VECTORS] = {0}, *to = (vec *)(block + at % rows * strip->pitch + at / rows * TILE_N);
        for (const run_t *run = strip->runs; run < strip->runs_end; run++)
            ROLLED for (index_t k = 0; k < run->steps; k++, panel += TILE_VECTORS) {
                const vec step = broadcast_step(row + run->start + k * stride);
                word_t cleared = 0;
                for (int shift = 0; shift < 8 * sizeof(real); shift += 8 * sizeof(factor_t))
                    if ((((step_bits)step)[0] >> shift & element) == 2 * exponent) cleared |= exponent << shift;
                for (int v = 0; v < TILE_VECTORS; v++) acc[v] = FMA(step, (vec)((step_bits)WIDEN(panel[v]) & ~cleared), acc[v]);
            }
        for (int v = 0; v < TILE_VECTORS; v++) to[v] = strip->is_first ? acc[v] : acc[v] + to[v];
    }
}

/* The advance with which the strips of `rows`, one after another, prefetch one whole panel. The
 * hardware prefetcher fills in the lines that a larger one would skip. */
INLINE index_t prefetch_advance(index_t rows) { return ceil_div(K_UNROLL * TILE_N * sizeof(packed_t), ceil_div(rows, TILE_M)); }

/* Have the strip that starts at `row` prefetch its share of `panel`. */
INLINE void prefetch_panel(strip_t *strip, const packed_t *panel, index_t row, index_t steps) {
    strip->rhs_prefetch.at = (const char *)panel + row / TILE_M * (steps / K_UNROLL) * strip->rhs_prefetch.advance;
}

/* Where a block's rows go: to the epilogue if there is one, else into the row-major result. */
typedef struct { real *result; epilogue_t *epilogue; const index_t *args; index_t rows, columns; } output_t;

static void store_block(const output_t *output, const real *block, index_t pitch, index_t batch,
                        index_t row, index_t rows, index_t column, index_t columns) {
    if (output->epilogue) return output->epilogue(output->args, block, pitch, batch, row, rows, column, columns);
    real *to = output->result + (batch * output->rows + row) * output->columns + column;
    for (index_t m = 0; m < rows; m++, to += output->columns, block += pitch) {
        index_t n = 0;
        for (; n + WIDTH <= columns; n += WIDTH) *(unaligned_vec *)(to + n) = *(const vec *)(block + n);
        for (; n < columns; n++) to[n] = block[n];
    }
}

/* Packing the rhs into the panels that the micro-kernel streams through. */

typedef packed_t four __attribute__((vector_size(4 * sizeof(packed_t)), aligned(sizeof(rhs_t)), may_alias));

/* Four runs of four steps become four rows. */
INLINE void transpose_four(const void *c0, const void *c1, const void *c2, const void *c3, packed_t *to, index_t pitch) {
    const four a = *(const four *)c0, b = *(const four *)c1, c = *(const four *)c2, d = *(const four *)c3;
    const four ab_low = {a[0], b[0], a[1], b[1]}, ab_high = {a[2], b[2], a[3], b[3]};
    const four cd_low = {c[0], d[0], c[1], d[1]}, cd_high = {c[2], d[2], c[3], d[3]};
    *(four *)to = (four){ab_low[0], ab_low[1], cd_low[0], cd_low[1]};
    *(four *)(to + pitch) = (four){ab_low[2], ab_low[3], cd_low[2], cd_low[3]};
    *(four *)(to + 2 * pitch) = (four){ab_high[0], ab_high[1], cd_high[0], cd_high[1]};
    *(four *)(to + 3 * pitch) = (four){ab_high[2], ab_high[3], cd_high[2], cd_high[3]};
}

/* The same for a whole vector of runs of 32-bit steps, which start at `column_at`. */
INLINE void transpose_square(const rhs_t *from, const index_t *column_at, packed_t *to) {
    typedef i32_t words __attribute__((vector_size(LANES * 4), aligned(1), may_alias));
    words runs[LANES], square[LANES];
    _Pragma("GCC unroll 16") for (int l = 0; l < LANES; l++) runs[l] = *(const words *)(from + column_at[l]);
    TRANSPOSE_VECTORS(words, square, runs)
    _Pragma("GCC unroll 16") for (int l = 0; l < LANES; l++) *(words *)(to + l * TILE_N) = square[l];
}

/* Packs `depth` elements of K and `width` columns into panels[panel][step][column], `panel_stride` from each other. */
static void pack_block(const rhs_t *from, axes_t columns, index_t n0, index_t width,
                       const index_t *k_at, index_t depth, int k_is_dense, packed_t *panels, index_t panel_stride) {
    const index_t steps = ceil_div(depth, K_GROUP);
    index_t column_at[width], runs = 0;
    list_offsets(columns, n0, width, column_at);
    while (runs < width && column_at[runs] == column_at[runs - runs % WIDTH] + runs % WIDTH) runs++;
    const index_t whole = runs / TILE_N; /* the panels whose vectors are each contiguous */
    for (index_t k = 0; whole && k < steps; k++) {
        index_t line_at[K_GROUP], next_at[K_GROUP];
        UNROLLED for (int i = 0; i < K_GROUP; i++) {
            line_at[i] = k_at[index_minimum(k * K_GROUP + i, depth - 1)];
            next_at[i] = k_at[index_minimum((k + 4) * K_GROUP + i, depth - 1)];
        }
        for (index_t p = 0; p < whole; p++) {
            UNROLLED for (int i = 0; i < K_GROUP; i++) __builtin_prefetch(from + next_at[i] + column_at[p * TILE_N]);
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                ((packed_vec *)(panels + p * panel_stride))[k * TILE_VECTORS + v] =
                    GATHER_STEPS(unaligned_packed_vec, from + column_at[p * TILE_N + v * WIDTH], line_at, depth - k * K_GROUP);
        }
    }
    for (index_t n = whole * TILE_N; n < width; n += TILE_N) {
        const index_t filled = index_minimum(TILE_N, width - n);
        packed_t *to = panels + n / TILE_N * panel_stride;
        if (filled < TILE_N) __builtin_memset(to, 0, steps * TILE_N * sizeof(packed_t));
        const index_t square_columns = filled & -LANES, square_steps = k_is_dense && sizeof(packed_t) == 4 ? depth / K_GROUP & -LANES : 0;
        index_t c = 0;
        for (; c < square_columns; c += LANES)
            for (index_t k = 0; k < square_steps; k += LANES) transpose_square(from + k_at[k * K_GROUP], column_at + n + c, to + k * TILE_N + c);
        for (c = square_steps == steps ? square_columns : 0; c + 4 <= filled; c += 4) {
            const rhs_t *c0 = from + column_at[n + c], *c1 = from + column_at[n + c + 1];
            const rhs_t *c2 = from + column_at[n + c + 2], *c3 = from + column_at[n + c + 3];
            index_t k = c < square_columns ? square_steps : 0;
            for (; k_is_dense && k + 4 <= depth / K_GROUP; k += 4) {
                const index_t at = k_at[k * K_GROUP];
                __builtin_prefetch(from + column_at[index_minimum(n + c + 4 + k / 4 % 4, width - 1)] + at);
                transpose_four(c0 + at, c1 + at, c2 + at, c3 + at, to + k * TILE_N + c, TILE_N);
            }
            for (; k < steps; k++) {
                const index_t *at = k_at + k * K_GROUP, left = depth - k * K_GROUP;
                *(four *)(to + k * TILE_N + c) =
                    (four){gather_step(c0, at, left), gather_step(c1, at, left), gather_step(c2, at, left), gather_step(c3, at, left)};
            }
        }
        for (; c < filled; c++)
            for (index_t k = 0; k < steps; k++)
                to[k * TILE_N + c] = gather_step(from + column_at[n + c], k_at + k * K_GROUP, depth - k * K_GROUP);
    }
}

/* to[column][row] = from[row][column] */
static void transpose_block(const packed_t *from, index_t from_pitch, index_t rows, index_t columns, packed_t *to, index_t pitch) {
    for (index_t n = 0; n < columns; n += 4) {
        index_t m = 0;
        for (; n + 4 <= columns && m + 4 <= rows; m += 4) {
            const packed_t *at = from + m * from_pitch + n;
            transpose_four(at, at + from_pitch, at + 2 * from_pitch, at + 3 * from_pitch, to + n * pitch + m, pitch);
        }
        for (; m < rows; m++)
            for (index_t c = n; c < index_minimum(n + 4, columns); c++) to[c * pitch + m] = from[m * from_pitch + c];
    }
}
