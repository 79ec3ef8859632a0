/* Triangular solves and LU, on panels of columns that stay in cache. It builds on microkernel.h. */

#define AT(a, row, column) (a).at[(row) * (a).down + (column) * (a).across]
#define SWAP(a, b) do { const __typeof__(a) held = a; a = b; b = held; } while (0)

typedef struct { real *at; index_t down, across; } matrix_t;

/* Adds to `sums` the products of TILE_M rows of `a`, from `first` on, with `depth` rows of `panel`.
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
            for (index_t first = known; first < rows; first += TILE_M) {
                vec sums[TILE_M][TILE_VECTORS], *own = (vec *)&AT(panel, first, 0);
                multiply_rows(TILE_VECTORS, sums, lower, first, rows - 1, scratch, known);
                UNROLLED for (int r = 0; r < TILE_M && first + r < rows; r++)
                    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) own[r * TILE_VECTORS + v] -= sums[r][v];
            }
            factorise_panel(panel, rows, start, count, lower, order, matrix_at(args + 19, task).at);
            copy_block((matrix_t){&AT(upper, 0, start), upper.down, upper.across}, panel, least, width);
            copy_block((matrix_t){&AT(lower, 0, start), lower.down, lower.across}, panel, rows, count);
            for (index_t k = start; k < start + count; k++) {
                for (index_t i = 0; i <= k; i++) AT(lower, i, k) = i == k;
                for (index_t i = k + 1; i < least; i++) AT(upper, i, k) = 0;
            }
        }
        for (index_t i = 0; i < rows; i++) AT(p, order[i], i) = 1;
        ((b8_t *)args[2])[task] = 0;
    }
}
