/* Fourier transforms along the middle axis of [parts, outer, length, inner], a signal in each lane.
 * Decimation in frequency works in place, and the store undoes its order. A real signal of even
 * length is transformed as a complex one of half that length. */

#define CACHED_POINTS 256 /* that stay in the first-level cache through all their passes */
#define MAX_RADIX 128
#define ROWS_AHEAD 12
enum { FULL, HALF_OUTPUT, HALF_INPUT }; /* as in fft.py */

typedef struct { vec re, im; } point_t;
typedef struct { element re, im; } root_t;
typedef struct { const root_t *at; index_t period; } roots_t; /* at[k] is exp(-1j * tau * k / period) */

INLINE point_t plus(point_t a, point_t b) { return (point_t){a.re + b.re, a.im + b.im}; }
INLINE point_t minus(point_t a, point_t b) { return (point_t){a.re - b.re, a.im - b.im}; }
INLINE point_t times_i(point_t a) { return (point_t){-a.im, a.re}; }
INLINE point_t conjugate(point_t a) { return (point_t){a.re, -a.im}; }
INLINE point_t scaled(point_t a, element x) { return (point_t){a.re * x, a.im * x}; }
INLINE point_t turned(point_t a, root_t w) { return (point_t){a.re * w.re - a.im * w.im, a.re * w.im + a.im * w.re}; }

INLINE void dft4(point_t a, point_t b, point_t c, point_t d, point_t *y, int step) {
    const point_t even = plus(a, c), odd = plus(b, d), near = minus(a, c), far = times_i(minus(b, d));
    y[0] = plus(even, odd), y[step] = minus(near, far), y[2 * step] = minus(even, odd), y[3 * step] = plus(near, far);
}

/* From `a`, which it overwrites, to `y`. `roots` are those of the radix, `step` apart. */
INLINE void butterfly(const int radix, point_t *a, point_t *y, const root_t *roots, index_t step) {
    if (radix == 2) y[0] = plus(a[0], a[1]), y[1] = minus(a[0], a[1]);
    else if (radix == 4) dft4(a[0], a[1], a[2], a[3], y, 1);
    else if (radix == 8) {
        const point_t b = minus(a[1], a[5]), c = minus(a[6], a[2]), d = minus(a[7], a[3]);
        dft4(plus(a[0], a[4]), plus(a[1], a[5]), plus(a[2], a[6]), plus(a[3], a[7]), y, 2);
        const element half_root = 0.70710678118654752;
        dft4(minus(a[0], a[4]), scaled(minus(b, times_i(b)), half_root), times_i(c), scaled(plus(d, times_i(d)), half_root), y + 1, 2);
    } else {
        y[0] = a[0];
        for (int t = 1; 2 * t < radix; t++) {
            const point_t sum = plus(a[t], a[radix - t]);
            a[radix - t] = minus(a[t], a[radix - t]), a[t] = sum, y[0] = plus(y[0], sum);
        }
        _Pragma("GCC unroll 2") for (int k = 1; 2 * k < radix; k++) {
            point_t even = plus(a[0], scaled(a[1], roots[k * step].re)), odd = scaled(a[radix - 1], roots[k * step].im);
            for (int t = 2, turn = k; 2 * t < radix; t++) {
                turn += turn + k < radix ? k : k - radix;
                even = plus(even, scaled(a[t], roots[turn * step].re));
                odd = plus(odd, scaled(a[radix - t], roots[turn * step].im));
            }
            y[k] = plus(even, times_i(odd)), y[radix - k] = minus(even, times_i(odd));
        }
    }
}

#define EACH_POINT(from) _Pragma("GCC unroll 8") for (int t = from; t < radix; t++)

/* Splits each transform of `span` among `count` points into `radix` shorter ones. */
INLINE void pass_of(const int radix, point_t *z, index_t count, index_t span, roots_t roots, point_t *a, point_t *y) {
    const index_t gap = span / radix, step = roots.period / span;
    for (point_t *block = z; block < z + count; block += span)
        for (index_t j = 0; j < gap; j++) {
            EACH_POINT(0) a[t] = block[j + t * gap];
            butterfly(radix, a, y, roots.at, step * gap);
            if (j) EACH_POINT(1) y[t] = turned(y[t], roots.at[j * t * step]);
            EACH_POINT(0) block[j + t * gap] = y[t];
        }
}

static int radix_of(index_t span) {
    if (span % 2 == 0) return span % 8 == 0 && span % 32 != 16 ? 8 : span % 4 == 0 ? 4 : 2;
    int factor = 3;
    while (span % factor) factor += 2;
    return factor;
}

static void pass(point_t *z, index_t count, index_t span, roots_t roots, point_t *spare) {
    const int radix = radix_of(span);
    point_t a[8], y[8];
    switch (radix) {
    case 2: return pass_of(2, z, count, span, roots, a, y);
    case 3: return pass_of(3, z, count, span, roots, a, y);
    case 4: return pass_of(4, z, count, span, roots, a, y);
    case 5: return pass_of(5, z, count, span, roots, a, y);
    case 8: return pass_of(8, z, count, span, roots, a, y);
    }
    if (radix % 2 == 0) __builtin_unreachable();
    pass_of(radix, z, count, span, roots, spare, spare + MAX_RADIX);
}

static void transform(point_t *z, index_t count, roots_t roots, point_t *spare) {
    if (count <= CACHED_POINTS) {
        for (index_t span = count; span > 1; span /= radix_of(span)) pass(z, count, span, roots, spare);
        return;
    }
    pass(z, count, count, roots, spare);
    const index_t gap = count / radix_of(count);
    for (index_t start = 0; start < count; start += gap) transform(z + start, gap, roots, spare);
}

/* Where `transform` leaves each frequency. The inverse transform is that of the negative ones. */
static void list_places(int *places, index_t count, int is_inverse) {
    places[0] = 0;
    for (index_t span = count, known = 1, radix; span > 1; known *= radix) {
        radix = radix_of(span), span /= radix;
        for (index_t n = known; n < known * radix; n++) places[n] = places[n - known] + span;
    }
    for (index_t k = 1; is_inverse && 2 * k < count; k++) {
        const int place = places[k];
        places[k] = places[count - k], places[count - k] = place;
    }
    places[count] = count;
}

/* Between half of a real signal's spectrum and that of its pairs of samples, times two. */
static void untangle(point_t *z, index_t count, const int *places, const root_t *roots, element sign, element way) {
    for (index_t k = 0; 2 * k <= count; k++) {
        point_t *low = z + (places ? places[k] : k), *high = z + (places ? places[count - k] : count - k);
        const root_t w = {way * sign * roots[k].im, way * roots[k].re};
        const point_t even = plus(*low, conjugate(*high)), odd = turned(minus(*low, conjugate(*high)), w);
        *low = plus(even, odd), *high = conjugate(minus(even, odd));
    }
}

/* The signals of one task: `lanes` rows if `inner` is 1, and else columns. */
typedef struct { index_t outer, column, inner, lanes; } signals_t;

static void load_signals(vec *to, index_t step, const element *from, index_t count, signals_t s) {
    from += s.outer * count * s.inner + s.column;
    if (s.inner > 1) {
        for (index_t n = 0; n < count; n++, from += s.inner)
            to[n * step] = TYPED(load)(from), __builtin_prefetch(from + ROWS_AHEAD * s.inner + LANES - 1, 0, 2);
        return;
    }
    for (index_t n = 0; n < count; n += LANES) {
        vec tile[LANES];
        load_tile(tile, from + n, count, s.lanes);
        UNROLLED for (int l = 0; l < LANES; l++) to[(n + l) * step] = tile[l];
    }
}

static void store_signals(element *to, const vec *from, const int *places, element scale, index_t count, signals_t s) {
    to += s.outer * count * s.inner + s.column;
    if (s.inner > 1) {
        for (index_t n = 0; n < count; n++, to += s.inner)
            store_lanes(to, from[places[n]] * scale, s.lanes), __builtin_prefetch(to + ROWS_AHEAD * s.inner + LANES - 1, 1, 2);
        return;
    }
    for (index_t n = 0; n < count; n += LANES) {
        vec tile[LANES];
        UNROLLED for (int l = 0; l < LANES; l++) tile[l] = from[places[n + l]] * scale;
        store_tile(tile, to + n, count, s.lanes, count - n);
    }
}

/* Arguments: the source, the roots, the result, outer, inner, the length, the source's parts, which
 * side is half a spectrum, the exponent's sign, and the bits of a float64 that scales the result. */
INLINE void fft(const index_t *args, index_t begin, index_t end, void *scratch) {
    const element *source = (const element *)args[0];
    element *result = (element *)args[2];
    const index_t outer = args[3], inner = args[4], length = args[5], parts = args[6], half = args[7], sign = args[8];
    const roots_t roots = {(const root_t *)args[1], length};
    const int is_paired = half != FULL && length % 2 == 0;
    const index_t count = is_paired ? length / 2 : length, blocks = (inner + LANES - 1) / LANES;
    const index_t given = half == HALF_INPUT ? length / 2 + 1 : length, made = half == HALF_OUTPUT ? length / 2 + 1 : length;
    const element scale = (union { index_t bits; f64_t x; }){args[9]}.x * (is_paired && half == HALF_OUTPUT ? 0.5 : 1);

    point_t *spare = scratch, *z = spare + 2 * MAX_RADIX;
    int *places = (int *)(z + count + 1 + LANES), *stored = places + count + 1;
    list_places(places, count, sign > 0);
    for (index_t n = 0; n < made + LANES; n++)
        stored[n] = n >= made ? 0 : is_paired && half == HALF_INPUT ? 2 * places[n / 2] + n % 2 : 2 * places[n];

    for (index_t task = begin; task < end; task++) {
        const index_t column = task % blocks * LANES;
        const signals_t s = inner > 1 ? (signals_t){task / blocks, column, inner, inner - column}
                                      : (signals_t){task * LANES, 0, 1, outer - task * LANES};
        const int has_pairs = is_paired && half == HALF_OUTPUT;
        load_signals(&z->re, has_pairs ? 1 : 2, source, given, s);
        if (parts == 2) load_signals(&z->im, 2, source + outer * given * inner, given, s);
        else if (!has_pairs) for (index_t n = 0; n < given; n++) z[n].im = (vec){0};
        if (half == HALF_INPUT) {
            z[0].im = z[count].im = (vec){0};
            if (is_paired) untangle(z, count, 0, roots.at, sign, 1);
            else for (index_t k = 1; k < given; k++) z[count - k] = conjugate(z[k]);
        }
        transform(z, count, roots, spare);
        if (has_pairs) {
            z[count] = z[0];
            untangle(z, count, places, roots.at, sign, -1);
            z[0].im = z[count].im = (vec){0};
        }
        store_signals(result, &z->re, stored, scale, made, s);
        if (half != HALF_INPUT) store_signals(result + outer * made * inner, &z->im, stored, scale, made, s);
    }
}
