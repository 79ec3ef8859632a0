/* Factorisations of many small matrices, one in each lane, in float64.
 * A matrix that is nearly singular, or whose elements are extreme, is left to LAPACK.
 *
 * Arguments: the count of matrices, and a byte for each that marks those left. Then, for each operand
 * and result: its address, its rows and columns, and the stride of each. A task is LANES matrices. */

#define EXTREME 1e70 /* its fourth power is finite */
#define NEGLIGIBLE 1e-13
#define ROUNDING (sizeof(element) == 4 ? 1e-10 : 1e-16) /* below what the results can show */
#define MAX_SIDE 64 /* as in matrices.py */
#define MAX_SWEEPS 40
#define EACH(n, from, to) for (index_t n = (from); n < (to); n++)
#define AT(a, row, column) (a).at[(row) * (a).down + (column) * (a).across]

typedef i64 mask;
typedef struct { f64 *at; index_t rows, columns, down, across; } matrix_t;
/* `scale` is the first operand's greatest magnitude, and `spare` is scratch memory. */
typedef struct { matrix_t m[5]; f64 scale, *spare; mask is_left; } problem_t;

INLINE f64 pick(mask holds, f64 a, f64 b) { return (f64)(((mask)a & holds) | ((mask)b & ~holds)); }
INLINE f64 magnitude(f64 x) { return (f64)((mask)x & 0x7fffffffffffffff); }
INLINE f64 signed_as(f64 size, f64 x) { return (f64)((mask)size | ((mask)x ^ (mask)magnitude(x))); }
INLINE f64 root(f64 x) { EACH_LANE(LANES) x[l] = __builtin_sqrt(x[l]); return x; }
INLINE int any(mask holds) { i64_t all = 0; EACH_LANE(LANES) all |= holds[l]; return all != 0; }
#define ZERO ((f64){0})
#define ONE (ZERO + 1)

INLINE matrix_t transposed(matrix_t a) { return (matrix_t){a.at, a.columns, a.rows, a.across, a.down}; }

/* Its rows lie an odd number of vectors apart, so that a column's do not share a set of the cache. */
static matrix_t spare_matrix(problem_t *p, index_t rows, index_t columns) {
    const matrix_t a = {p->spare, rows, columns, columns | 1, 1};
    p->spare += rows * a.down + LANES;
    return a;
}

static void copy(matrix_t to, matrix_t a) { EACH(i, 0, a.rows) EACH(j, 0, a.columns) AT(to, i, j) = AT(a, i, j); }

static void set_identity(matrix_t a) {
    EACH(i, 0, a.rows) EACH(j, 0, a.columns) AT(a, i, j) = i == j ? ONE : ZERO;
}

/* Copies one triangle of `a`, and makes the other zero. */
static void copy_upper(matrix_t to, matrix_t a) {
    EACH(i, 0, to.rows) EACH(j, 0, to.columns) AT(to, i, j) = i <= j ? AT(a, i, j) : ZERO;
}

INLINE void swap_rows(matrix_t a, index_t first, index_t second, mask holds) {
    EACH(j, 0, a.columns) {
        const f64 x = AT(a, first, j), y = AT(a, second, j);
        AT(a, first, j) = pick(holds, y, x), AT(a, second, j) = pick(holds, x, y);
    }
}

INLINE void subtract_row(matrix_t a, index_t row, f64 factor, index_t other, index_t from) {
    EACH(j, from, a.columns) AT(a, row, j) -= factor * AT(a, other, j);
}

/* LU with partial pivoting, in place. The rows of `b` are swapped too. Gives the swaps' sign. */
static f64 factorise(problem_t *p, matrix_t a, matrix_t b, f64 *pivots) {
    f64 sign = ONE;
    EACH(k, 0, index_minimum(a.rows, a.columns)) {
        f64 best = magnitude(AT(a, k, k)), pivot = ZERO + (f64_t)k;
        EACH(i, k + 1, a.rows) {
            const mask wins = magnitude(AT(a, i, k)) > best;
            best = pick(wins, magnitude(AT(a, i, k)), best), pivot = pick(wins, ZERO + (f64_t)i, pivot);
        }
        EACH(i, k + 1, a.rows) {
            const mask is_pivot = pivot == (f64_t)i;
            if (a.rows <= 4 || any(is_pivot)) swap_rows(a, k, i, is_pivot), swap_rows(b, k, i, is_pivot);
        }
        p->is_left |= best <= NEGLIGIBLE * p->scale;
        sign = pick(pivot == (f64_t)k, sign, -sign);
        if (pivots) pivots[k] = pivot + 1;
        const f64 reciprocal = 1 / AT(a, k, k);
        EACH(i, k + 1, a.rows) subtract_row(a, i, AT(a, i, k) *= reciprocal, k, k + 1);
    }
    return sign;
}

/* Takes rows `from` to `to` of `x`, times their factors in `a`, from its row `i`, and scales that. */
INLINE void substitute(const int width, matrix_t x, index_t column, matrix_t a, index_t i, index_t from, index_t to, f64 scale) {
    f64 rest[4];
    UNROLLED for (int j = 0; j < width; j++) rest[j] = AT(x, i, column + j);
    EACH(k, from, to) UNROLLED for (int j = 0; j < width; j++) rest[j] -= AT(a, i, k) * AT(x, k, column + j);
    UNROLLED for (int j = 0; j < width; j++) AT(x, i, column + j) = rest[j] * scale;
}

/* `x` goes from the right-hand sides to the solutions. */
static f64 solve_in_place(problem_t *p, matrix_t a, matrix_t x) {
    const f64 sign = factorise(p, a, x, 0);
    f64 *reciprocals = spare_matrix(p, 1, a.rows).at;
    EACH(i, 0, a.rows) reciprocals[i] = 1 / AT(a, i, i);
    for (index_t j = 0; j < x.columns; j += j + 4 <= x.columns ? 4 : 1)
        EACH(step, 1, 2 * a.rows) { /* down through L, and up through U */
            const int is_up = step >= a.rows;
            const index_t i = is_up ? 2 * a.rows - 1 - step : step, from = is_up ? i + 1 : 0, to = is_up ? a.rows : i;
            if (j + 4 <= x.columns) substitute(4, x, j, a, i, from, to, is_up ? reciprocals[i] : ONE);
            else substitute(1, x, j, a, i, from, to, is_up ? reciprocals[i] : ONE);
        }
    return sign;
}

static f64 times_diagonal(problem_t *p, f64 product, matrix_t a) {
    EACH(k, 0, a.rows) {
        product *= AT(a, k, k);
        p->is_left |= ~((magnitude(product) > 1e-290) & (magnitude(product) < 1e290));
    }
    return product;
}

INLINE void solve(problem_t *p) { copy(p->m[2], p->m[1]), solve_in_place(p, p->m[0], p->m[2]); }

INLINE void inverse(problem_t *p) { set_identity(p->m[1]), solve_in_place(p, p->m[0], p->m[1]); }

INLINE void cofactors(problem_t *p) {
    const matrix_t a = p->m[0], x = transposed(p->m[1]);
    set_identity(x);
    const f64 product = times_diagonal(p, solve_in_place(p, a, x), a);
    EACH(i, 0, x.rows) EACH(j, 0, x.columns) AT(x, i, j) *= product;
}

INLINE void determinant(problem_t *p) { *p->m[1].at = times_diagonal(p, factorise(p, p->m[0], (matrix_t){0}, 0), p->m[0]); }

INLINE void log_determinant(problem_t *p) {
    determinant(p);
    f64 size = magnitude(*p->m[1].at);
    EACH_LANE(LANES) size[l] = __builtin_log(size[l]);
    *p->m[1].at = signed_as(ONE, *p->m[1].at), *p->m[2].at = size;
}

/* P, L, U and the pivots. */
INLINE void lu(problem_t *p) {
    const matrix_t a = p->m[0], lower = p->m[2];
    set_identity(p->m[1]), factorise(p, a, transposed(p->m[1]), p->m[4].at);
    copy_upper(transposed(lower), transposed(a)), copy_upper(p->m[3], a);
    EACH(k, 0, lower.columns) AT(lower, k, k) = ONE;
}

INLINE void cholesky(problem_t *p) {
    const matrix_t a = p->m[0], lower = p->m[1];
    EACH(j, 0, a.rows) {
        f64 reciprocal;
        EACH(i, j, a.rows) {
            f64 sums[2] = {AT(a, i, j), ZERO};
            for (index_t k = 0; k + 1 < j; k += 2)
                sums[0] -= AT(lower, i, k) * AT(lower, j, k), sums[1] -= AT(lower, i, k + 1) * AT(lower, j, k + 1);
            const f64 rest = sums[0] + (j % 2 ? sums[1] - AT(lower, i, j - 1) * AT(lower, j, j - 1) : sums[1]);
            if (i > j) AT(lower, j, i) = ZERO, AT(lower, i, j) = rest * reciprocal;
            else p->is_left |= ~(rest > NEGLIGIBLE * magnitude(AT(a, j, j))), reciprocal = 1 / (AT(lower, j, j) = root(rest));
        }
    }
}

/* Applies the reflection in column `k` of `a` to the columns of `x` from `from` on. */
static void reflect(matrix_t x, index_t from, matrix_t a, index_t k, f64 tau) {
    EACH(j, from, x.columns) {
        f64 along = AT(x, k, j);
        EACH(i, k + 1, a.rows) along += AT(a, i, k) * AT(x, i, j);
        AT(x, k, j) -= along *= tau;
        EACH(i, k + 1, a.rows) AT(x, i, j) -= along * AT(a, i, k);
    }
}

/* By Householder's reflections, with LAPACK's signs. */
INLINE void qr(problem_t *p) {
    const matrix_t a = p->m[0], q = p->m[1], taus = spare_matrix(p, 1, index_minimum(a.rows, a.columns));
    EACH(k, 0, taus.columns) {
        f64 below = ZERO;
        EACH(i, k + 1, a.rows) below += AT(a, i, k) * AT(a, i, k);
        const f64 first = AT(a, k, k), beta = -signed_as(root(first * first + below), first);
        const mask is_done = below == 0;
        p->is_left |= magnitude(beta) <= NEGLIGIBLE * p->scale;
        const f64 reciprocal = 1 / (first - beta);
        EACH(i, k + 1, a.rows) AT(a, i, k) *= reciprocal;
        AT(a, k, k) = pick(is_done, first, beta), taus.at[k] = pick(is_done, ZERO, (beta - first) / beta);
        reflect(a, k + 1, a, k, taus.at[k]);
    }
    set_identity(q), copy_upper(p->m[2], a);
    for (index_t k = taus.columns; k-- > 0;) reflect(q, k, a, k, taus.at[k]);
}

/* Jacobi's rotation for [[a, b], [b, a + gap]], and the identity where it is not `needed`. */
typedef struct { f64 tangent, cosine, sine; } rotation_t;

INLINE rotation_t rotation_for(f64 gap, f64 b, mask needed) {
    const f64 tangent = pick(needed, 2 * b / (gap + signed_as(root(gap * gap + 4 * b * b), gap)), ZERO);
    const f64 cosine = 1 / root(1 + tangent * tangent);
    return (rotation_t){tangent, cosine, tangent * cosine};
}

INLINE void rotate_rows(matrix_t a, index_t first, index_t second, rotation_t by) {
    EACH(j, 0, a.columns) {
        const f64 x = AT(a, first, j), y = AT(a, second, j);
        AT(a, first, j) = by.cosine * x - by.sine * y, AT(a, second, j) = by.sine * x + by.cosine * y;
    }
}

/* Orders `values`, times `sign`, and with them the rows of `a` and `b`. */
static void sort_values(f64 *values, index_t count, f64_t sign, matrix_t a, matrix_t b) {
    EACH(i, 0, count) EACH(j, i + 1, count) {
        const mask holds = sign * values[j] < sign * values[i];
        swap_rows((matrix_t){values, count, 1, 1, 0}, i, j, holds), swap_rows(a, i, j, holds), swap_rows(b, i, j, holds);
    }
}

/* The rounds of a tournament, whose pairs are disjoint, so that their rotations overlap in time. */
#define EACH_PAIR(i, j, count)                                              \
    EACH(total, 1, (count) + 1) for (index_t i = 0, j; i < (count); i++) \
        if (j = total - i + (total < i ? (count) : 0), i < j && j < (count))

static void diagonalise(problem_t *p, matrix_t vectors) {
    const matrix_t given = p->m[0], a = spare_matrix(p, given.rows, given.rows);
    f64 scale = ZERO;
    EACH(i, 0, a.rows) EACH(j, 0, i + 1) {
        const f64 x = AT(a, i, j) = AT(a, j, i) = AT(given, i, j);
        scale = pick(magnitude(x) > scale, magnitude(x), scale);
    }
    set_identity(vectors);
    mask has_turned = ~(mask){0};
    for (int sweep = 0; sweep < MAX_SWEEPS && any(has_turned); sweep++) {
        has_turned = (mask){0};
        EACH_PAIR(i, j, a.rows) {
            const f64 first = AT(a, i, i), second = AT(a, j, j), between = AT(a, i, j);
            const mask needed = magnitude(between) > ROUNDING * scale;
            if (!any(needed)) continue;
            const rotation_t by = rotation_for(second - first, between, needed);
            rotate_rows(a, i, j, by), rotate_rows(vectors, i, j, by), has_turned |= needed;
            AT(a, i, i) = first - by.tangent * between, AT(a, j, j) = second + by.tangent * between;
            AT(a, i, j) = AT(a, j, i) = pick(needed, ZERO, between);
            EACH(k, 0, a.rows) AT(a, k, i) = AT(a, i, k), AT(a, k, j) = AT(a, j, k);
        }
    }
    p->is_left |= has_turned;
    EACH(i, 0, a.rows) p->m[1].at[i] = AT(a, i, i);
    sort_values(p->m[1].at, a.rows, 1, vectors, (matrix_t){0});
}

INLINE void eigenvalues(problem_t *p) { diagonalise(p, (matrix_t){0}); }
INLINE void eigh(problem_t *p) { diagonalise(p, transposed(p->m[2])); }

/* One-sided Jacobi: rotates the rows of `a` until they are orthogonal. `values` are their lengths. */
static void orthogonalise(problem_t *p, matrix_t a, matrix_t turns, f64 *values) {
    const f64_t tolerance = ROUNDING * (a.columns + 4);
    const f64 noise = 1e-34 * p->scale * p->scale;
    set_identity(turns);
    mask has_turned = ~(mask){0};
    for (int sweep = 0; sweep < MAX_SWEEPS && any(has_turned); sweep++) {
        has_turned = (mask){0};
        EACH_PAIR(i, j, a.rows) {
            f64 first = ZERO, second = ZERO, between = ZERO;
            EACH(k, 0, a.columns) first += AT(a, i, k) * AT(a, i, k), second += AT(a, j, k) * AT(a, j, k), between += AT(a, i, k) * AT(a, j, k);
            const mask needed = (magnitude(between) > tolerance * root(first * second)) & (first > noise) & (second > noise);
            if (!any(needed)) continue;
            const rotation_t by = rotation_for(second - first, between, needed);
            rotate_rows(a, i, j, by), rotate_rows(turns, i, j, by), has_turned |= needed;
        }
    }
    p->is_left |= has_turned;
    EACH(i, 0, a.rows) {
        f64 square = ZERO;
        EACH(k, 0, a.columns) square += AT(a, i, k) * AT(a, i, k);
        values[i] = root(square);
    }
    sort_values(values, a.rows, -1, turns, turns.rows ? a : turns);
}

INLINE void singular_values(problem_t *p) {
    orthogonalise(p, p->m[0].rows > p->m[0].columns ? transposed(p->m[0]) : p->m[0], (matrix_t){0}, p->m[1].at);
}

INLINE void svd(problem_t *p) {
    const int is_tall = p->m[0].rows > p->m[0].columns;
    const matrix_t a = is_tall ? transposed(p->m[0]) : p->m[0], u = transposed(p->m[1]), vh = p->m[3];
    f64 *values = p->m[2].at;
    orthogonalise(p, a, is_tall ? vh : u, values);
    p->is_left |= values[a.rows - 1] <= NEGLIGIBLE * p->scale;
    EACH(i, 0, a.rows) {
        const f64 reciprocal = 1 / values[i];
        EACH(k, 0, a.columns) AT(is_tall ? u : vh, i, k) = AT(a, i, k) * reciprocal;
    }
}

/* An operand or a result as it lies in memory. It is worked on there unless that would be slow. */
INLINE matrix_t dense(const index_t *own, f64 *at) { return (matrix_t){at, own[1], own[2], own[3], own[4]}; }
INLINE int needs_padding(matrix_t a) { return a.down % 16 == 0 || a.across % 16 == 0; }

/* The includer gives ROUTINE, and its counts of OPERANDS and RESULTS. */
INLINE void small_matrices(const index_t *args, index_t begin, index_t end, void *scratch) {
    for (index_t first = begin * LANES; first < end * LANES; first += LANES) {
        const index_t lanes = index_minimum(args[0] - first, LANES);
        problem_t p = {.spare = (f64 *)scratch + MAX_SIDE * MAX_SIDE + LANES};
        for (int number = 0; number < OPERANDS + RESULTS; number++) {
            const index_t *own = args + 2 + 5 * number, size = own[1] * own[2];
            const matrix_t padded = spare_matrix(&p, own[1], own[2]);
            const matrix_t a = dense(own, needs_padding(dense(own, 0)) ? scratch : padded.at);
            p.m[number] = needs_padding(a) ? padded : a;
            if (number >= OPERANDS) continue;
            for (index_t n = 0; n < size; n += LANES) {
                vec tile[LANES];
                load_tile(tile, (const element *)own[0] + first * size + n, size, lanes);
                UNROLLED for (int l = 0; l < LANES; l++) a.at[n + l] = CONVERT(tile[l], f64);
            }
            for (index_t n = 0; n < size && number == 0; n++) {
                const f64 x = magnitude(a.at[n]);
                p.scale = pick(x > p.scale, x, p.scale);
                p.is_left |= ~(x < EXTREME) | ((x > 0) & (x < 1 / EXTREME));
            }
            if (needs_padding(a)) copy(padded, a);
        }
        ROUTINE(&p);
        for (int number = OPERANDS; number < OPERANDS + RESULTS; number++) {
            const index_t *own = args + 2 + 5 * number, size = own[1] * own[2];
            matrix_t a = dense(own, p.m[number].at);
            if (needs_padding(a)) a.at = scratch, copy(a, p.m[number]);
            for (index_t n = 0; n < size; n += LANES) {
                vec tile[LANES];
                UNROLLED for (int l = 0; l < LANES; l++) tile[l] = CONVERT(a.at[n + l], vec);
                store_tile(tile, (element *)own[0] + first * size + n, size, lanes, size - n);
            }
        }
        EACH_LANE(lanes) ((b8_t *)args[1])[first + l] = p.is_left[l] != 0;
    }
}
