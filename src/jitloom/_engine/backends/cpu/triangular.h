/* Triangular solves, LU and QR, on panels of columns that stay in cache. It builds on microkernel.h. */

#define AT(a, row, column) (a).at[(row) * (a).down + (column) * (a).across]
#define SWAP(a, b) do { const __typeof__(a) held = a; a = b; b = held; } while (0)

typedef struct { real *at; index_t down, across; } matrix_t;

INLINE matrix_t shifted(matrix_t a, index_t row, index_t column) { return (matrix_t){&AT(a, row, column), a.down, a.across}; }
INLINE matrix_t transposed(matrix_t a) { return (matrix_t){a.at, a.across, a.down}; }

/* `sums` gets the products of TILE_M rows of `a`, from `first` on, with `depth` rows of `panel`.
 * Rows past `last` repeat it. */
INLINE void multiply_rows(const int vectors, vec sums[TILE_M][TILE_VECTORS], matrix_t a, index_t first, index_t last,
                          const vec *panel, index_t depth) {
    const real *row[TILE_M];
    UNROLLED for (int r = 0; r < TILE_M; r++) row[r] = &AT(a, index_minimum(first + r, last), 0);
    UNROLLED for (int r = 0; r < TILE_M; r++) UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = (vec){0};
    for (index_t k = 0, at = 0; k < depth; k++, at += a.across, panel += vectors)
        UNROLLED for (int r = 0; r < TILE_M; r++)
            UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = FMA(SPLAT(row[r][at]), panel[v], sums[r][v]);
}

/* The first `count` rows of `panel` become the solution for the lower triangle of `a`. */
INLINE void substitute(const int vectors, matrix_t a, index_t count, int is_unit, vec *panel) {
    for (index_t first = 0; first < count; first += TILE_M) {
        vec sums[TILE_M][TILE_VECTORS], *own = panel + first * vectors;
        multiply_rows(vectors, sums, a, first, count - 1, panel, first);
        UNROLLED for (int r = 0; r < TILE_M && first + r < count; r++)
            UNROLLED for (int v = 0; v < vectors; v++) {
                UNROLLED for (int k = 0; k < r; k++) sums[r][v] = FMA(SPLAT(AT(a, first + r, first + k)), own[k * vectors + v], sums[r][v]);
                const vec rest = own[r * vectors + v] - sums[r][v];
                own[r * vectors + v] = is_unit ? rest : rest / AT(a, first + r, first + r);
            }
    }
}

static void copy_block(matrix_t to, matrix_t from, index_t rows, index_t columns) {
    if (to.across == 1 && from.across == 1 && columns >= WIDTH) {
        for (index_t i = 0; i < rows; i++) __builtin_memcpy(&AT(to, i, 0), &AT(from, i, 0), columns * sizeof(real));
        return;
    }
    for (index_t first = 0; first < rows; first += 16)
        for (index_t j = 0; j < columns; j++)
            for (index_t i = first; i < index_minimum(first + 16, rows); i++) AT(to, i, j) = AT(from, i, j);
}

/* In the arguments: an address, and the strides of the batch, the rows and the columns. */
INLINE matrix_t matrix_at(const index_t *args, index_t number) { return (matrix_t){(real *)args[0] + number * args[1], args[2], args[3]}; }

/* Arguments: the order, the columns, whether the triangle is the upper and whether its diagonal
 * counts as ones, a byte for each system that marks the singular ones, and then A, B and X.
 * A task is one panel of one system. */
INLINE void solve_triangular(const index_t *args, index_t begin, index_t end, void *scratch) {
    const index_t order = args[0], is_unit = args[3], panels = (args[1] + TILE_N - 1) / TILE_N;
    for (index_t task = begin; task < end; task++) {
        const index_t number = task / panels, column = task % panels * TILE_N, columns = index_minimum(args[1] - column, TILE_N);
        matrix_t a = matrix_at(args + 5, number), b = matrix_at(args + 9, number), x = matrix_at(args + 13, number);
        b.at += column * b.across, x.at += column * x.across;
        if (args[2]) { /* backwards, an upper triangle is a lower one */
            a = (matrix_t){&AT(a, order - 1, order - 1), -a.down, -a.across};
            b = (matrix_t){&AT(b, order - 1, 0), -b.down, b.across}, x = (matrix_t){&AT(x, order - 1, 0), -x.down, x.across};
        }
        const matrix_t panel = {scratch, columns > WIDTH ? TILE_N : WIDTH, 1};
        if (columns < panel.down) __builtin_memset(scratch, 0, order * panel.down * sizeof(real)); /* subnormals are slow */
        copy_block(panel, b, order, columns);
        if (columns > WIDTH) substitute(TILE_VECTORS, a, order, is_unit, scratch);
        else substitute(1, a, order, is_unit, scratch);
        copy_block(x, panel, order, columns);
        if (column) continue;
        b8_t is_singular = 0;
        for (index_t n = 0; n < order && !is_unit; n++) is_singular |= AT(a, n, n) == 0;
        ((b8_t *)args[4])[number] = is_singular;
    }
}

static void subtract_product(vec *from, matrix_t a, index_t rows, const vec *panel, index_t depth) {
    for (index_t first = 0; first < rows; first += TILE_M, from += TILE_M * TILE_VECTORS) {
        vec sums[TILE_M][TILE_VECTORS];
        multiply_rows(TILE_VECTORS, sums, a, first, rows - 1, panel, depth);
        UNROLLED for (int r = 0; r < TILE_M && first + r < rows; r++)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) from[r * TILE_VECTORS + v] -= sums[r][v];
    }
}

/* Partial pivoting within a panel whose first column is `start`. Rows are swapped in `lower` too. */
INLINE void factorise_panel(matrix_t panel, index_t rows, index_t start, index_t count, matrix_t lower, int *order, real *pivots) {
    for (index_t j = 0, k = start; j < count; j++, k++) {
        index_t best = k;
        real greatest = -1;
        for (index_t i = k; i < rows; i++)
            if (AT(panel, i, j) > greatest || -AT(panel, i, j) > greatest) best = i, greatest = __builtin_fabs(AT(panel, i, j));
        vec *own = (vec *)&AT(panel, k, 0), *other = (vec *)&AT(panel, best, 0), right[TILE_VECTORS];
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) right[v] = other[v], other[v] = own[v], own[v] = right[v];
        for (index_t n = 0; n < start && best != k; n++) SWAP(AT(lower, k, n), AT(lower, best, n));
        SWAP(order[k], order[best]);
        pivots[k] = best + 1;
        const real pivot = AT(panel, k, j);
        __builtin_memset(right, 0, (j + 1) * sizeof(real));
        for (index_t i = k + 1; i < rows && pivot != 0; i++) {
            vec *row = (vec *)&AT(panel, i, 0);
            const real factor = AT(panel, i, j) / pivot;
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) row[v] = FMA(SPLAT(-factor), right[v], row[v]);
            AT(panel, i, j) = factor;
        }
    }
}

/* Left-looking LU. Arguments: the rows, the columns, a byte for each matrix that is cleared, and
 * then A, P, L, U and the pivots. A task is one matrix. */
INLINE void lu(const index_t *args, index_t begin, index_t end, void *scratch) {
    const index_t rows = args[0], columns = args[1], least = index_minimum(rows, columns);
    const matrix_t panel = {scratch, TILE_N, 1};
    int *order = (int *)&AT(panel, rows, 0);
    for (index_t task = begin; task < end; task++) {
        const matrix_t a = matrix_at(args + 3, task), p = matrix_at(args + 7, task);
        const matrix_t lower = matrix_at(args + 11, task), upper = matrix_at(args + 15, task);
        for (index_t i = 0; i < rows; i++) order[i] = i;
        __builtin_memset(p.at, 0, rows * rows * sizeof(real));
        for (index_t start = 0; start < columns; start += TILE_N) {
            const index_t width = index_minimum(columns - start, TILE_N), known = index_minimum(start, rows);
            const index_t count = index_maximum(index_minimum(least - start, TILE_N), 0);
            for (index_t i = 0; i < rows; i++)
                for (index_t j = 0; j < TILE_N; j++) AT(panel, i, j) = j < width ? AT(a, order[i], start + j) : 0;
            substitute(TILE_VECTORS, lower, known, 1, scratch);
            subtract_product((vec *)&AT(panel, known, 0), shifted(lower, known, 0), rows - known, scratch, known);
            factorise_panel(panel, rows, start, count, lower, order, matrix_at(args + 19, task).at);
            copy_block(shifted(upper, 0, start), panel, least, width);
            copy_block(shifted(lower, 0, start), panel, rows, count);
            for (index_t k = start; k < start + count; k++) {
                for (index_t i = 0; i <= k; i++) AT(lower, i, k) = i == k;
                for (index_t i = k + 1; i < least; i++) AT(upper, i, k) = 0;
            }
        }
        for (index_t i = 0; i < rows; i++) AT(p, order[i], i) = 1;
        ((b8_t *)args[2])[task] = 0;
    }
}

/* Householder's reflections of the first `count` columns of `panel`, with LAPACK's signs. Their
 * product is I - V T V'. `t` gets the inverse of T: the upper triangle of V'V, with 1 / tau on its
 * diagonal. Gives whether a column is so long or short that it would have to be scaled. */
static int reflect_panel(matrix_t panel, index_t rows, index_t count, matrix_t t) {
    const f64_t extreme = sizeof(real) == 4 ? 1e30 : 1e280;
    for (index_t k = 0; k < count; k++) {
        vec products[TILE_VECTORS] = {0}, right[TILE_VECTORS], *own = (vec *)&AT(panel, k, 0);
        for (index_t first = k + 1; first < rows; first += 64) { /* short sums round less */
            vec sums[TILE_VECTORS] = {0};
            for (index_t i = first; i < index_minimum(first + 64, rows); i++)
                UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sums[v] = FMA(SPLAT(AT(panel, i, k)), ((vec *)&AT(panel, i, 0))[v], sums[v]);
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) products[v] += sums[v];
        }
        const f64_t first = AT(panel, k, k), below = ((real *)products)[k], square = first * first + below;
        if (!(square < extreme && square > 1 / extreme)) return 1;
        const f64_t beta = below == 0 ? first : -__builtin_copysign(__builtin_sqrt(square), first);
        const real tau = (beta - first) / beta, scale = below == 0 ? 0 : 1 / (first - beta);
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) right[v] = own[v] + products[v] * scale;
        for (index_t j = 0; j < k; j++) AT(t, j, k) = ((real *)right)[j];
        AT(t, k, k) = tau == 0 ? INFINITE : 1 / tau;
        __builtin_memset(right, 0, (k + 1) * sizeof(real));
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) right[v] *= -tau, own[v] += right[v];
        AT(panel, k, k) = beta;
        for (index_t i = k + 1; i < rows; i++) {
            vec *row = (vec *)&AT(panel, i, 0);
            const real factor = AT(panel, i, k) * scale;
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) row[v] = FMA(SPLAT(factor), right[v], row[v]);
            AT(panel, i, k) = factor;
        }
    }
    return 0;
}

/* Multiplies `panel` by those reflections, or by their transpose. `spare` is a square of TILE_N. */
static void apply_reflections(vec *panel, matrix_t v, matrix_t t, index_t rows, index_t count, int is_transposed, vec *spare) {
    if (is_transposed) t = transposed(t);
    else t = (matrix_t){&AT(t, count - 1, count - 1), -t.down, -t.across}, v = (matrix_t){&AT(v, 0, count - 1), v.down, -v.across};
    __builtin_memset(spare, 0, count * TILE_N * sizeof(real));
    for (index_t i = 0; i < rows; i += 256)
        subtract_product(spare, transposed(shifted(v, i, 0)), count, panel + i * TILE_VECTORS, index_minimum(rows - i, 256));
    for (index_t n = 0; n < count * TILE_VECTORS; n++) spare[n] = -spare[n];
    substitute(TILE_VECTORS, t, count, 0, spare);
    subtract_product(panel, v, rows, spare, count);
}

/* Left-looking QR. Arguments: the rows, the columns, those of Q, a byte for each matrix that marks
 * those left to LAPACK, and then A, Q, R, and room for each panel's V and T. A task is one matrix. */
INLINE void qr(const index_t *args, index_t begin, index_t end, void *scratch) {
    const index_t rows = args[0], columns = args[1], inner = args[2], least = index_minimum(rows, columns);
    const matrix_t panel = {(real *)scratch + TILE_N * TILE_N, TILE_N, 1};
#define ROWS_FROM(start) (vec *)&AT(panel, start, 0)
#define V(start) (matrix_t){kept + (start) * (rows + TILE_N), TILE_N, 1}
#define T(start) (matrix_t){kept + (start) * (rows + TILE_N) + rows * TILE_N, TILE_N, 1}
#define APPLY(start, is_transposed) \
    apply_reflections(ROWS_FROM(start), V(start), T(start), rows - start, index_minimum(least - start, TILE_N), is_transposed, scratch)
    for (index_t task = begin; task < end; task++) {
        const matrix_t a = matrix_at(args + 4, task), q = matrix_at(args + 8, task), r = matrix_at(args + 12, task);
        real *const kept = matrix_at(args + 16, task).at;
        int is_left = 0;
        for (index_t start = 0; start < columns && !is_left; start += TILE_N) {
            const index_t width = index_minimum(columns - start, TILE_N), count = index_minimum(least - start, TILE_N);
            if (width < TILE_N) __builtin_memset(panel.at, 0, rows * TILE_N * sizeof(real));
            copy_block(panel, shifted(a, 0, start), rows, width);
            for (index_t earlier = 0; earlier < index_minimum(start, least); earlier += TILE_N) APPLY(earlier, 1);
            if (count > 0) {
                is_left = reflect_panel(shifted(panel, start, 0), rows - start, count, T(start));
                __builtin_memcpy((V(start)).at, ROWS_FROM(start), (rows - start) * TILE_N * sizeof(real));
                for (index_t k = 0; k < count; k++) for (index_t i = 0; i <= k; i++) AT(V(start), i, k) = i == k;
                for (index_t i = start; i < inner; i++) __builtin_memset(ROWS_FROM(i), 0, index_minimum(i - start, TILE_N) * sizeof(real));
            }
            copy_block(shifted(r, 0, start), panel, inner, width);
        }
        for (index_t start = 0; start < inner && !is_left; start += TILE_N) {
            const index_t width = index_minimum(inner - start, TILE_N);
            __builtin_memset(panel.at, 0, rows * TILE_N * sizeof(real));
            for (index_t j = 0; j < width; j++) AT(panel, start + j, j) = 1;
            for (index_t earlier = index_minimum(start, (least - 1) / TILE_N * TILE_N); earlier >= 0; earlier -= TILE_N) APPLY(earlier, 0);
            copy_block(shifted(q, 0, start), panel, rows, width);
        }
        ((b8_t *)args[3])[task] = is_left;
    }
}
