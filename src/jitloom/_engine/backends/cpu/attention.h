/* Fused attention and its gradient, by the online softmax of FlashAttention.
 *
 * A tile holds the scores of up to BLOCK_KEYS keys and a block of TILE_N queries, as [key][query].
 * Each lane has a query of its own, so a row's statistics need no sum across lanes, and the keys
 * and values are the micro-kernel's lhs, which is read where it lies. Generated functions change
 * a tile's elements in place. No sum's order depends on how tasks are divided among threads.
 *
 * With a K_GROUP of 2 the matrices are bfloat16, and each `real` of a row holds two neighbouring
 * columns. Weights are then rounded to bfloat16 as they are multiplied. */

#define TILE (BLOCK_KEYS * TILE_N)
#define MAX_PRODUCTS 3
#define EACH_VECTOR(v, at) for (index_t v = 0; v * WIDTH < (at).queries; v++)
/* Below this, exp_f32 gives exactly zero. */
#define UNDERFLOW -104.0f

/* Which tile: its batch, its block and the queries in that, its first key and the keys from there. */
typedef struct { index_t batch, block, queries, first, keys; } place_t;

/* In the arguments: the function or 0, a count, and that many arguments of its own. */
typedef void tile_function_t(const index_t *args, real *tiles, index_t batch, index_t block, index_t queries, index_t first, index_t keys);
typedef struct { tile_function_t *function; const index_t *args; } tile_map_t;

INLINE tile_map_t read_map(const index_t **args) {
    const tile_map_t map = {(tile_function_t *)(*args)[0], *args + 2};
    *args += 2 + (*args)[1];
    return map;
}

INLINE void apply(tile_map_t map, real *tiles, place_t at) {
    if (map.function) map.function(map.args, tiles, at.batch, at.block, at.queries, at.first, at.keys);
}

/* A row for each query or each key. `rows` and `columns` are one axis each, and count `real`s. */
typedef struct { const real *data; axes_t batch, rows, columns; } matrix_t;
#define STRIDE(axes) ((axes).pairs[1])

static matrix_t read_matrix(const index_t **args) {
    matrix_t matrix = {(const real *)*(*args)++};
    matrix.batch = read_axes(args), matrix.rows = read_axes(args), matrix.columns = read_axes(args);
    return matrix;
}

INLINE const real *row_of(const matrix_t *matrix, index_t batch, index_t row) {
    return matrix->data + offset_at(matrix->batch, batch) + row * STRIDE(matrix->rows);
}

INLINE index_t width_of(const matrix_t *matrix) { return matrix->columns.size * K_GROUP; }

/* Up to a vector of elements, and then zeros. */
INLINE vec load_strided(const real *from, index_t stride, index_t count) {
    if (stride == 1) return count >= WIDTH ? load_f32(from) : load_masked_f32(from, tail_mask(count));
    vec x = {0};
    EACH_LANE(index_minimum(count, WIDTH)) x[l] = from[l * stride];
    return x;
}

/* The elements of scratch memory that a block's rows take, packed in either order. */
INLINE index_t panel_size(const matrix_t *matrix) { return ceil_div(width_of(matrix), TILE_N) * TILE_N * TILE_N; }

/* result[row][column] = result * scale[column] + lhs[row][k] * panel[k][column]; without a scale, only the product. */
typedef struct {
    const real *lhs;
    index_t rows, row_stride, steps, k_stride;
    const real *panel, *scale;
    real *result;
    index_t pitch;
} product_t;

INLINE void multiply_rows(const int rows, const int vectors, const product_t *p, index_t first) {
    const index_t count = p->rows - first, k_stride = p->k_stride * K_GROUP;
    const factor_t *row[TILE_M];
    vec acc[TILE_M][TILE_VECTORS];
    UNROLLED for (int r = 0; r < rows; r++) {
        row[r] = (const factor_t *)(p->lhs + (first + index_minimum(r, count - 1)) * p->row_stride);
        UNROLLED for (int v = 0; v < vectors; v++) acc[r][v] = (vec){0};
    }
    const vec *panel = (const vec *)p->panel, *const end = panel + p->steps * TILE_VECTORS;
    index_t at = 0;
    do {
        rank1_update(rows, vectors, row, at, panel, acc);
        at += k_stride;
        __asm__("" : "+r"(at)); /* or the compiler advances every row's pointer */
    } while ((panel += TILE_VECTORS) < end);
    const vec *scale = (const vec *)p->scale;
    const index_t pitch = p->pitch;
    real *to = p->result + first * pitch;
    UNROLLED for (int r = 0; r < rows; r++, to += pitch) {
        if (r == rows - 1 && r >= count) break;
        if (scale) UNROLLED for (int v = 0; v < vectors; v++) acc[r][v] = FMA_f32(((unaligned_vec *)to)[v], scale[v], acc[r][v]);
        UNROLLED for (int v = 0; v < vectors; v++) ((unaligned_vec *)to)[v] = acc[r][v];
    }
}

INLINE void multiply_vectors(const int vectors, const product_t *p) {
    index_t row = 0;
    for (; p->rows - row >= TILE_M - 1 && p->rows - row != 8; row += TILE_M) multiply_rows(TILE_M, vectors, p, row);
    for (; p->rows - row >= 3; row += 4) multiply_rows(4, vectors, p, row);
    if (row < p->rows) multiply_rows(2, vectors, p, row);
}

static __attribute__((noinline)) void multiply(const product_t *p, index_t columns) {
    if (columns <= WIDTH) multiply_vectors(1, p);
    else if (TILE_VECTORS > 2 && columns <= 2 * WIDTH) multiply_vectors(2, p);
    else if (TILE_VECTORS > 3 && columns <= 3 * WIDTH) multiply_vectors(TILE_VECTORS - 1, p);
    else multiply_vectors(TILE_VECTORS, p);
}

/* tile[key][query] = keys[key][k] * panel[k][query] */
static void dot_keys(const matrix_t *keys, const real *panel, real *tile, place_t at) {
    const product_t p = {row_of(keys, at.batch, at.first), at.keys, STRIDE(keys->rows), keys->columns.size, STRIDE(keys->columns), panel, 0, tile, TILE_N};
    multiply(&p, at.queries);
}

#if K_GROUP == 1
/* sums[column][query] = sums * scale[query] + values[key][column] * tile[key][query] */
static void sum_over_keys(const matrix_t *values, const real *tile, const vec *scale, real *sums, place_t at) {
    const product_t p = {row_of(values, at.batch, at.first), values->columns.size, STRIDE(values->columns), at.keys, STRIDE(values->rows), tile, (const real *)scale, sums, TILE_N};
    multiply(&p, at.queries);
}

/* to[step][column], for TILE_N columns from `column` on and `count` rows from `first` on. */
static void pack_rows(const matrix_t *matrix, index_t batch, index_t first, index_t count, index_t column, vec *to) {
    const index_t pitch = STRIDE(matrix->rows), stride = STRIDE(matrix->columns), left = matrix->columns.size - column;
    const real *rows = row_of(matrix, batch, first) + column * stride;
    for (index_t n = 0; n < index_minimum(left, TILE_N); n += WIDTH, to++)
        for (index_t row = 0; row < count; row++) to[row * TILE_VECTORS] = load_strided(rows + row * pitch + n * stride, stride, left - n);
}

/* A tile as the lhs of a sum over its queries. */
INLINE const real *steps_of_queries(const real *tile, real *room, place_t at) { return tile; }
#else
typedef u16_t halves __attribute__((vector_size(sizeof(vec))));
#define INTERLEAVED(lane, first) (first) + (lane), (first) + (lane) + LANES
#define INTERLEAVED_PAIR(lane, first) (first) + (lane), (first) + (lane) + 2 * LANES

/* `a` and then `b`, rounded. Subnormals may become zeros, as they do in the product anyway. */
INLINE halves narrowed(vec a, vec b) {
#if LANES == 16
    halves both;
    __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(a), "v"(b));
    return both;
#else
    return (union { u16 each[2]; halves both; }){{encode_bf16(a), encode_bf16(b)}}.both;
#endif
}

static void pack_rows(const matrix_t *matrix, index_t batch, index_t first, index_t count, index_t column, vec *to) {
    const index_t pitch = STRIDE(matrix->rows), left = matrix->columns.size - column / 2;
    const real *rows = row_of(matrix, batch, first) + column / 2;
    for (index_t n = 0; n < index_minimum(left, TILE_N / 2); n += WIDTH, to += 2)
        for (index_t row = 0; row < count; row += 2) {
            const halves a = (halves)load_strided(rows + row * pitch + n, 1, left - n);
            const halves b = row + 1 < count ? (halves)load_strided(rows + (row + 1) * pitch + n, 1, left - n) : (halves){0};
            to[row / 2 * TILE_VECTORS] = (vec)SHUFFLE(halves, a, b, OVER_LANES(INTERLEAVED_PAIR, 0));
            to[row / 2 * TILE_VECTORS + 1] = (vec)SHUFFLE(halves, a, b, OVER_LANES(INTERLEAVED_PAIR, LANES));
        }
}

static void sum_over_keys(const matrix_t *values, const real *tile, const vec *scale, real *sums, place_t at) {
    vec weights[BLOCK_KEYS / 2 * TILE_VECTORS], lhs[BLOCK_KEYS / 2 * TILE_VECTORS];
    EACH_VECTOR(v, at)
        for (index_t key = 0; key < at.keys; key += 2) {
            const vec *x = (const vec *)tile + key * TILE_VECTORS + v;
            const halves both = narrowed(*x, key + 1 < at.keys ? x[TILE_VECTORS] : (vec){0});
            weights[key / 2 * TILE_VECTORS + v] = (vec)SHUFFLE(halves, both, both, OVER_LANES(INTERLEAVED, 0));
        }
    for (index_t n = 0; n < width_of(values); n += TILE_N) {
        pack_rows(values, at.batch, at.first, at.keys, n, lhs);
        const product_t p = {(real *)lhs, index_minimum(TILE_N, width_of(values) - n), 1, ceil_div(at.keys, 2), TILE_N, (real *)weights, (const real *)scale, sums + n * TILE_N, TILE_N};
        multiply(&p, at.queries);
    }
}

static const real *steps_of_queries(const real *tile, real *room, place_t at) {
    for (index_t v = 0; v * WIDTH < at.queries; v += 2) {
        const b8 first = tail_mask(at.queries - v * WIDTH), second = tail_mask(at.queries - (v + 1) * WIDTH);
        for (index_t n = v; n < at.keys * TILE_VECTORS; n += TILE_VECTORS)
            ((halves *)room)[n / 2] = narrowed((vec)(((const b8 *)tile)[n] & first), (vec)(((const b8 *)tile)[n + 1] & second));
    }
    return room;
}
#endif

/* panel[column][query], from a block's rows. */
static void pack_transposed(const matrix_t *matrix, real *panel, place_t at) {
    const real *rows = row_of(matrix, at.batch, at.block * TILE_N);
    const index_t columns = matrix->columns.size, pitch = STRIDE(matrix->rows), stride = STRIDE(matrix->columns);
    EACH_VECTOR(v, at) {
        const index_t count = index_minimum(WIDTH, at.queries - v * WIDTH);
        vec *to = (vec *)panel + v, square[LANES];
        for (index_t n = 0; stride == 1 && n < columns; n += WIDTH) {
            load_tile(square, rows + v * WIDTH * pitch + n, pitch, count);
            UNROLLED for (int l = 0; l < LANES; l++) to[(n + l) * TILE_VECTORS] = square[l];
        }
        for (index_t n = 0; stride != 1 && n < columns; n++) to[n * TILE_VECTORS] = load_strided(rows + v * WIDTH * pitch + n * stride, pitch, count);
    }
}

/* The inverse, into a row-major result. */
static void unpack_transposed(const real *panel, index_t rows, index_t columns, real *result, place_t at) {
    result += (at.batch * rows + at.block * TILE_N) * columns;
    EACH_VECTOR(v, at)
        for (index_t n = 0; n < columns; n += WIDTH) {
            vec square[LANES];
            UNROLLED for (int l = 0; l < LANES; l++) square[l] = ((const vec *)panel)[(n + l) * TILE_VECTORS + v];
            store_tile(square, result + v * WIDTH * columns + n, columns, at.queries - v * WIDTH, columns - n);
        }
}

/* The greatest magnitude in some rows; a NaN if one is there. */
static real magnitude(const matrix_t *matrix, index_t batch, index_t first, index_t count) {
    const real *row = row_of(matrix, batch, first);
    const index_t columns = matrix->columns.size, stride = STRIDE(matrix->columns), pitch = STRIDE(matrix->rows);
    vec most = {0};
    for (; count--; row += pitch) {
        vec in_row = {0};
        for (index_t n = 0; n < columns; n += WIDTH) {
            const vec x = load_strided(row + n * stride, stride, columns - n);
            in_row = maximum_f32(abs_f32(x), in_row); /* a pair's first half only adds to its second */
            if (K_GROUP == 2) in_row = maximum_f32(abs_f32((vec)((u32)x << 16)), in_row);
        }
        most = maximum_f32(in_row, most);
    }
    vec all = most;
    EACH_LANE(LANES) all = maximum_f32(splat_f32(most[l]), all);
    return all[0];
}

INLINE real magnitude_of_keys(const matrix_t *matrix, index_t batch) { return magnitude(matrix, batch, 0, matrix->rows.size); }
INLINE real magnitude_of_block(const matrix_t *matrix, place_t at) { return magnitude(matrix, at.batch, at.block * TILE_N, at.queries); }

/* More than any dot product of these queries with keys of that magnitude, or else not finite. */
INLINE real dot_bound(const matrix_t *queries, real keys, place_t at) { return magnitude_of_block(queries, at) * keys * (2 * width_of(queries)); }

INLINE b8 live_lanes(place_t at, index_t v) { return tail_mask(at.queries - v * WIDTH); }

static void raise_maxima(const real *tile, place_t at, vec *maxima) {
    EACH_VECTOR(v, at) {
        const vec *x = (const vec *)tile + v;
        vec most[4] = {maxima[v], maxima[v], maxima[v], maxima[v]};
        index_t key = 0;
        for (; key + 4 <= at.keys; key += 4)
            UNROLLED for (int n = 0; n < 4; n++) most[n] = maximum_f32(x[(key + n) * TILE_VECTORS], most[n]);
        for (; key < at.keys; key++) most[0] = maximum_f32(x[key * TILE_VECTORS], most[0]);
        maxima[v] = maximum_f32(maximum_f32(most[0], most[1]), maximum_f32(most[2], most[3]));
    }
}

/* Whether every exponential of a tile is exactly zero, for any scores within `bound`. From that
 * number, `ceiling` gives the greatest logits. One key is tried first, which settles most tiles. */
static int is_masked_out(tile_map_t ceiling, real bound, const vec *maxima, real *tiles, place_t at) {
    if (!ceiling.function || !(bound < INFINITE)) return 0;
    const index_t counts[] = {1, at.keys};
    tiles[TILE] = bound;
    for (int trial = 0; trial < 2; trial++) {
        vec most[TILE_VECTORS];
        at.keys = counts[trial];
        apply(ceiling, tiles, at);
        EACH_VECTOR(v, at) most[v] = splat_f32(-INFINITE);
        raise_maxima(tiles, at, most);
        EACH_VECTOR(v, at) {
            const b8 vanishes = (most[v] - maxima[v] < UNDERFLOW) | ((most[v] == -INFINITE) & (maxima[v] == maxima[v]));
            if (any_lane(~vanishes & live_lanes(at, v))) return 0;
        }
    }
    return 1;
}

/* Rows that are read next. Far apart as they lie, the hardware would not prefetch them. */
typedef struct { const real *row; index_t pitch, last; } upcoming_t;

INLINE upcoming_t upcoming(const matrix_t *matrix, index_t batch, index_t first) {
    return (upcoming_t){row_of(matrix, batch, first), STRIDE(matrix->rows), (matrix->columns.size - 1) * STRIDE(matrix->columns)};
}

INLINE void prefetch_row(upcoming_t rows, index_t row, index_t line) {
    __builtin_prefetch(rows.row + row * rows.pitch + index_minimum(line * 16, rows.last), 0, 2);
}

#if K_GROUP == 2 && LANES == 16
/* exp(x) for an x that is not positive, within 4e-6, which is far less than the rounding that follows. */
INLINE vec weight_exp(vec x) {
    const vec power = x * 1.44269504f;
    vec fraction, scaled;
    u16_t lanes;
    __asm__("vreduceps $9, %1, %0" : "=v"(fraction) : "v"(power)); /* what lies above the floor */
    vec p = horner(horner(splat_f32(0.01342668f), fraction, 0.05224247f), fraction, 0.24128021f);
    p = horner(horner(p, fraction, 0.69304484f), fraction, 1.0f);
    __asm__("vcmpnltps %5, %4, %1\n vscalefps %3, %2, %0%{%1%}%{z%}" : "=v"(scaled), "=&Yk"(lanes) : "v"(p), "v"(power), "v"(x), "v"(splat_f32(UNDERFLOW)));
    return scaled;
}
#else
#define weight_exp exp_f32
#endif

/* One step of the online softmax: logits become exponentials, and `scale` is what earlier sums shrink by. */
static void exponentiate(real *tile, place_t at, vec *maxima, vec *totals, vec *scale, const upcoming_t next[3]) {
    EACH_VECTOR(v, at) scale[v] = maxima[v];
    raise_maxima(tile, at, maxima);
    EACH_VECTOR(v, at) {
        const vec shift = select_f32(maxima[v] == -INFINITE, (vec){0}, maxima[v]);
        vec total = {0}, *x = (vec *)tile + v;
        for (index_t key = 0; key < at.keys; key++, x += TILE_VECTORS) {
            UNROLLED for (int n = 0; n < 3; n++) prefetch_row(next[n], key, v);
            total += *x = weight_exp(*x - shift);
        }
        scale[v] = exp_f32(scale[v] - shift);
        totals[v] = FMA_f32(totals[v], scale[v], total);
    }
}

/* Blocks are numbered through all batches. */
INLINE place_t block_at(index_t number, index_t rows) {
    const index_t blocks = ceil_div(rows, TILE_N), block = number % blocks;
    return (place_t){number / blocks, block, index_minimum(TILE_N, rows - block * TILE_N)};
}

INLINE place_t with_keys(place_t at, index_t number, index_t keys) {
    at.first = number * BLOCK_KEYS, at.keys = index_minimum(BLOCK_KEYS, keys - at.first);
    return at;
}

/* Arguments: the output, each query's maximum and total, whether a wholly masked row gives zeros, the
 * queries, keys and values, and the maps to the logits, their ceiling and the weights. A task is a block. */
INLINE void attention(const index_t *args, index_t begin, index_t end, void *scratch) {
    real *const output = (real *)args[0], *const all_maxima = (real *)args[1], *const all_totals = (real *)args[2];
    const b8 zeroes_masked_rows = splat_i32(-args[3]);
    args += 4;
    const matrix_t queries = read_matrix(&args), keys = read_matrix(&args), values = read_matrix(&args);
    const tile_map_t logits = read_map(&args), ceiling = read_map(&args), gain = read_map(&args);
    const index_t rows = queries.rows.size, length = keys.rows.size, width = width_of(&values);
    const index_t steps = ceil_div(length, BLOCK_KEYS);
    real *const tile = scratch, *const panel = tile + TILE + TILE_N, *const sums = panel + panel_size(&queries);
    real key_magnitude;
    index_t measured_batch = -1;

    for (index_t task = begin; task < end; task++) {
        place_t at = block_at(task, rows);
        const place_t following = block_at(task + 1, rows);
        real bound = 0; /* the true one is found only once a tile is masked out for this one */
        int has_bound = 0;
        vec maxima[TILE_VECTORS], totals[TILE_VECTORS], scale[TILE_VECTORS];
        EACH_VECTOR(v, at) maxima[v] = splat_f32(-INFINITE), totals[v] = (vec){0};
        pack_transposed(&queries, panel, at);

        /* The diagonal comes first. Few masks hide it, and its maxima show what a finite mask hides. */
        const index_t diagonal = index_maximum(at.block * TILE_N + length - rows, 0) / BLOCK_KEYS;
        for (index_t step = 0; step < steps; step++) {
            at = with_keys(at, step ? step - (step <= diagonal) : diagonal, length);
            if (step && !has_bound && is_masked_out(ceiling, bound, maxima, tile, at)) {
                if (measured_batch != at.batch) /* a weight of zero still spreads an infinite value */
                    key_magnitude = magnitude_of_keys(&keys, at.batch) + 0 * magnitude_of_keys(&values, at.batch);
                measured_batch = at.batch, has_bound = 1, bound = dot_bound(&queries, key_magnitude, at);
            }
            if (has_bound && is_masked_out(ceiling, bound, maxima, tile, at)) continue;
            dot_keys(&keys, panel, tile, at);
            apply(logits, tile, at);
            const int is_last = step + 1 == steps;
            const upcoming_t next[] = {
                upcoming(&values, at.batch, at.first),
                upcoming(&keys, is_last ? following.batch : at.batch, is_last ? 0 : (step + (step >= diagonal)) * BLOCK_KEYS),
                upcoming(&queries, following.batch, following.block * TILE_N)};
            exponentiate(tile, at, maxima, totals, scale, next);
            apply(gain, tile, at);
            sum_over_keys(&values, tile, step ? scale : 0, sums, at);
        }

        b8 is_empty[TILE_VECTORS], is_suspect = {0};
        EACH_VECTOR(v, at) {
            store_f32(all_maxima + task * TILE_N + v * WIDTH, maxima[v]);
            store_f32(all_totals + task * TILE_N + v * WIDTH, totals[v]);
            is_empty[v] = zeroes_masked_rows & (maxima[v] == -INFINITE);
            const vec inverse = totals[v] = select_f32(is_empty[v], (vec){0}, 1.0f / totals[v]);
            b8 is_finite = splat_i32(-1);
            for (index_t n = 0; n < width; n++) is_finite &= abs_f32(((vec *)sums)[n * TILE_VECTORS + v] *= inverse) < INFINITE;
            is_suspect |= ~is_finite & live_lanes(at, v);
            scale[v] = splat_f32(1);
        }
        /* Infinities and NaNs depend on the order of the steps, so then the weights are normalised first. */
        for (index_t step = 0; step < steps && any_lane(is_suspect); step++) {
            at = with_keys(at, step, length);
            dot_keys(&keys, panel, tile, at);
            apply(logits, tile, at);
            EACH_VECTOR(v, at)
                for (vec *x = (vec *)tile + v; x < (vec *)tile + at.keys * TILE_VECTORS; x += TILE_VECTORS)
                    *x = select_f32(is_empty[v], (vec){0}, exp_f32(*x - maxima[v]) * totals[v]);
            apply(gain, tile, at);
            sum_over_keys(&values, tile, step ? scale : 0, sums, at);
        }
        unpack_transposed(sums, rows, width, output, at);
    }
}

/* The dot products of the backward pass: the scores, and any gradient of the weights.
 * In the arguments: their count, and the queries and keys of each. */
typedef struct { index_t count; matrix_t queries[2], keys[2]; real *panels[2]; } dots_t;

static dots_t read_dots(const index_t **args, real **unused) {
    dots_t dots = {*(*args)++};
    for (index_t n = 0; n < dots.count; n++) {
        dots.queries[n] = read_matrix(args), dots.keys[n] = read_matrix(args);
        dots.panels[n] = *unused, *unused += panel_size(dots.queries + n);
    }
    return dots;
}

INLINE void pack_dots(const dots_t *dots, place_t at) {
    for (index_t n = 0; n < dots->count; n++) pack_transposed(dots->queries + n, dots->panels[n], at);
}

INLINE void compute_dots(const dots_t *dots, real *tiles, place_t at) {
    for (index_t n = 0; n < dots->count; n++) dot_keys(dots->keys + n, dots->panels[n], tiles + n * TILE, at);
}

/* What a softmax's gradient subtracts is a sum over the keys. It equals the output times its gradient, except
 * that infinities and NaNs spread differently there, so a block that has one is summed over the keys after all.
 * Arguments: the result, that estimate, the dot products, and the map to the sum's terms. A task is a block. */
INLINE void attention_correction(const index_t *args, index_t begin, index_t end, void *scratch) {
    real *const result = (real *)*args++, *const tiles = scratch, *unused = tiles + 2 * TILE;
    const real *const estimate = (const real *)*args++;
    const dots_t dots = read_dots(&args, &unused);
    const tile_map_t summands = read_map(&args);
    const index_t length = dots.keys->rows.size;
    for (index_t task = begin; task < end; task++) {
        place_t at = block_at(task, dots.queries->rows.size);
        vec sums[TILE_VECTORS];
        b8 is_finite = splat_i32(-1);
        EACH_VECTOR(v, at) is_finite &= abs_f32(sums[v] = load_f32(estimate + task * TILE_N + v * WIDTH)) < INFINITE;
        for (index_t step = 0; step * BLOCK_KEYS < length && any_lane(~is_finite); step++) {
            at = with_keys(at, step, length);
            if (!step) pack_dots(&dots, at);
            compute_dots(&dots, tiles, at);
            apply(summands, tiles, at);
            EACH_VECTOR(v, at) {
                vec sum = {0};
                for (index_t key = 0; key < at.keys; key++) sum += ((vec *)tiles)[key * TILE_VECTORS + v];
                sums[v] = step ? sums[v] + sum : sum;
            }
        }
        EACH_VECTOR(v, at) store_f32(result + task * TILE_N + v * WIDTH, sums[v]);
    }
}

/* A result of the gradient: a tile's elements times a matrix. A sum over the keys is [batch][query][column].
 * One over the queries is [batch][split][key][column], with its columns padded to whole vectors. */
typedef struct { real *result; index_t tile, is_over_keys; matrix_t matrix; real *panels; } gradient_t;

INLINE index_t padded_width(const gradient_t *gradient) { return ceil_div(width_of(&gradient->matrix), WIDTH) * WIDTH; }

/* Clears the sums over the keys, or packs the block's rows as panels[panel][step][column]. */
static void start_block(const gradient_t *gradient, place_t at) {
    const index_t columns = width_of(&gradient->matrix);
    vec *const panels = (vec *)gradient->panels;
    if (gradient->is_over_keys) {
        EACH_VECTOR(v, at) for (index_t n = 0; n < columns; n++) panels[n * TILE_VECTORS + v] = (vec){0};
        return;
    }
    for (index_t n = 0; n < columns; n += TILE_N) pack_rows(&gradient->matrix, at.batch, at.block * TILE_N, at.queries, n, panels + n * TILE_VECTORS);
}

static void sum_over_queries(const gradient_t *gradient, const real *tile, const vec *ones, real *sums, place_t at) {
    const index_t pitch = padded_width(gradient);
    vec room[BLOCK_KEYS * TILE_VECTORS / 2];
    const real *const lhs = steps_of_queries(tile, (real *)room, at);
    for (index_t n = 0; n < pitch; n += TILE_N) {
        const product_t p = {lhs, at.keys, TILE_N / K_GROUP, ceil_div(at.queries, K_GROUP), 1, gradient->panels + n * TILE_N, (const real *)ones, sums + at.first * pitch + n, pitch};
        multiply(&p, pitch - n);
    }
}

/* Arguments: the splits, each query's maximum or a NaN where nothing may be skipped, the dot products,
 * the count of gradients and each of them, and the maps to the gradients' tiles and to the logits' ceiling.
 * A task is a split of a batch's blocks. */
INLINE void attention_gradient(const index_t *args, index_t begin, index_t end, void *scratch) {
    const index_t splits = *args++;
    const real *const all_maxima = (const real *)*args++;
    real *const tiles = scratch, *unused = tiles + MAX_PRODUCTS * TILE;
    const dots_t dots = read_dots(&args, &unused);
    const matrix_t *const queries = dots.queries, *const keys = dots.keys;
    gradient_t gradients[MAX_PRODUCTS], *const last = gradients + *args++;
    for (gradient_t *each = gradients; each < last; each++) {
        *each = (gradient_t){(real *)args[0], args[1], args[2]};
        args += 3;
        each->matrix = read_matrix(&args);
        each->panels = unused, unused += panel_size(&each->matrix);
    }
    const tile_map_t weights = read_map(&args), ceiling = read_map(&args);
    const index_t rows = queries[0].rows.size, length = keys[0].rows.size;
    const index_t blocks = ceil_div(rows, TILE_N), steps = ceil_div(length, BLOCK_KEYS);
    const int may_skip = ceiling.function && steps > 1;
    vec ones[TILE_VECTORS], maxima[TILE_VECTORS];
    for (int v = 0; v < TILE_VECTORS; v++) ones[v] = splat_f32(1);

    for (index_t task = begin; task < end; task++) {
        const index_t batch = task / splits;
        real magnitudes[2], poison = 0; /* a NaN if anything that is multiplied by a zero is not finite */
        for (index_t n = 0; may_skip && n < dots.count; n++) magnitudes[n] = magnitude_of_keys(keys + n, batch);
        for (const gradient_t *each = gradients; each < last; each++) {
            const index_t size = length * padded_width(each);
            if (!each->is_over_keys) __builtin_memset(each->result + task * size, 0, size * sizeof(real));
            if (may_skip) poison *= magnitude_of_keys(&each->matrix, batch);
        }
        for (index_t block = task % splits; block < blocks; block += splits) {
            place_t at = block_at(batch * blocks + block, rows);
            real bound = NOT_A_NUMBER;
            if (may_skip) {
                bound = dot_bound(queries, magnitudes[0], at) + (dots.count > 1 ? poison * dot_bound(queries + 1, magnitudes[1], at) : poison);
                EACH_VECTOR(v, at) maxima[v] = load_f32(all_maxima + (batch * blocks + block) * TILE_N + v * WIDTH);
            }
            pack_dots(&dots, at);
            for (const gradient_t *each = gradients; each < last; each++) start_block(each, at);
            for (index_t step = 0; step < steps; step++) {
                at = with_keys(at, step, length);
                if (is_masked_out(ceiling, bound, maxima, tiles, at)) continue;
                compute_dots(&dots, tiles, at);
                apply(weights, tiles, at);
                for (const gradient_t *each = gradients; each < last; each++) {
                    const real *tile = tiles + each->tile * TILE;
                    if (each->is_over_keys) sum_over_keys(&each->matrix, tile, ones, each->panels, at);
                    else sum_over_queries(each, tile, ones, each->result + task * length * padded_width(each), at);
                }
            }
            for (const gradient_t *each = gradients; each < last; each++)
                if (each->is_over_keys) unpack_transposed(each->panels, rows, width_of(&each->matrix), each->result, at);
        }
    }
}
