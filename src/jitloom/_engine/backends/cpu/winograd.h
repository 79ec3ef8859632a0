/* 3x3 convolutions by Winograd's minimal filtering, F(PATCH x PATCH, 3 x 3).
 *
 * A patch of the image and a filter are each transformed to POINTS values, where they are only
 * multiplied. So the sum over channels is one small GEMM for each point. Along one axis the
 * interpolation points are 0, PAIRS pairs of opposite numbers, and infinity. */

#define SIDE (PATCH + 2)
#define POINTS (SIDE * SIDE)
#define PAIRS (PATCH / 2)
#define LINE (64 / (index_t)sizeof(real)) /* padding that keeps the points in different cache sets */

/* Lagrange's denominators go into the filter's side. */
#if PATCH == 2
static const real AT[PAIRS] = {1}, SCALE[SIDE] = {1, 0.5, 0.5, 1};
#else
#define NEAR 0.625 /* these lose several times fewer digits than 1 and 2 do */
#define FAR 1.5
#define BOTH(a, b) 0.5 / (a * a * (a * a - b * b)), 0.5 / (a * a * (a * a - b * b))
static const real AT[PAIRS] = {NEAR, FAR};
static const real SCALE[SIDE] = {1 / (NEAR * NEAR * FAR * FAR), BOTH(NEAR, FAR), BOTH(FAR, NEAR), 1};
#endif

INLINE vec add_scaled(vec sum, real factor, vec x) { return factor == 1 ? sum + x : FMA(SPLAT(factor), x, sum); }

/* Along one axis, SIDE pixels to the points. */
INLINE void input_transform(const vec *x, vec *y) {
#if PATCH == 2
    y[0] = x[0] - x[2], y[1] = x[2] + x[1], y[2] = x[2] - x[1], y[3] = x[3] - x[1];
#else
    UNROLLED for (int p = 0; p < PAIRS; p++) {
        const real other = -AT[1 - p] * AT[1 - p];
        const vec even = add_scaled(x[4], other, x[2]), odd = add_scaled(x[3], other, x[1]);
        y[1 + 2 * p] = add_scaled(even, AT[p], odd), y[2 + 2 * p] = add_scaled(even, -AT[p], odd);
        y[5 * p] = add_scaled(add_scaled(x[p + 4], -NEAR * NEAR - FAR * FAR, x[p + 2]), NEAR * NEAR * FAR * FAR, x[p]);
    }
#endif
}

/* The polynomial with `count` coefficients, at each point. */
INLINE void evaluate(const int count, const vec *x, vec *y) {
    y[0] = x[0], y[SIDE - 1] = x[count - 1];
    UNROLLED for (int p = 0; p < PAIRS; p++) {
        const vec even = count > 2 ? add_scaled(x[0], AT[p] * AT[p], x[2]) : x[0];
        const vec odd = count > 3 ? add_scaled(x[1], AT[p] * AT[p], x[3]) : x[1];
        y[1 + 2 * p] = add_scaled(even, AT[p], odd), y[2 + 2 * p] = add_scaled(even, -AT[p], odd);
    }
}

INLINE void filter_transform(const vec *x, vec *y) {
    evaluate(3, x, y);
    UNROLLED for (int n = 0; n < SIDE; n++) y[n] *= SCALE[n];
}

/* The transpose of `evaluate`. */
INLINE void output_transform(const int count, const vec *x, vec *y) {
    UNROLLED for (int p = 0; p < PAIRS; p++) {
        const vec even = x[1 + 2 * p] + x[2 + 2 * p], odd = x[1 + 2 * p] - x[2 + 2 * p];
        real power = 1;
        UNROLLED for (int n = 0; n < count; n++, power *= AT[p]) {
            const vec term = n % 2 ? odd : even;
            if (p || n == 0 || n == count - 1) y[n] = add_scaled(p ? y[n] : x[n ? SIDE - 1 : 0], power, term);
            else y[n] = term * power;
        }
    }
}

/* `transform` down the columns and then along the rows, from `from`^2 values to `to`^2. */
#define BOTH_AXES(from, to, read, transform, write)                       \
    do {                                                                  \
        vec between[to][from], x[from], y[to];                            \
        ROLLED for (int j = 0; j < from; j++) {                           \
            UNROLLED for (int i = 0; i < from; i++) x[i] = read;          \
            transform;                                                    \
            UNROLLED for (int i = 0; i < to; i++) between[i][j] = y[i];   \
        }                                                                 \
        ROLLED for (int i = 0; i < to; i++) {                             \
            UNROLLED for (int j = 0; j < from; j++) x[j] = between[i][j]; \
            transform;                                                    \
            UNROLLED for (int j = 0; j < to; j++) write;                  \
        }                                                                 \
    } while (0)

/* Channels-last pixels. Those outside [first, stop) of an axis count as zero. */
typedef struct {
    const real *origin;
    index_t sample_stride;
    struct { index_t stride, first, stop; } axis[2];
} image_t;

/* Patches tile each sample's results row by row. */
typedef struct { index_t samples, height, width, channels, filters; } shape_t;
typedef struct { index_t sample, top, left; } patch_t;

#define READ(type, args) (args += sizeof(type) / sizeof *args, ((const type *)args)[-1])

INLINE index_t count_patches(shape_t shape) {
    return shape.samples * ceil_div(shape.height, PATCH) * ceil_div(shape.width, PATCH);
}

INLINE patch_t patch_at(shape_t shape, index_t number) {
    const index_t down = ceil_div(shape.height, PATCH), across = ceil_div(shape.width, PATCH);
    return (patch_t){number / across / down, number / across % down * PATCH, number % across * PATCH};
}

static const real ZEROS[MAX_CHANNELS + LINE];

INLINE const real *pixel_at(const image_t *image, index_t sample, index_t y, index_t x) {
    const int inside = y >= image->axis[0].first && y < image->axis[0].stop
                       && x >= image->axis[1].first && x < image->axis[1].stop;
    return inside ? image->origin + sample * image->sample_stride + y * image->axis[0].stride + x * image->axis[1].stride : ZEROS;
}

static void list_pixels(const image_t *image, patch_t patch, int side, const real *pixels[][SIDE]) {
    for (int i = 0; i < side; i++)
        for (int j = 0; j < side; j++) pixels[i][j] = pixel_at(image, patch.sample, patch.top + i, patch.left + j);
}

/* Transforms channels [first, stop) of a patch of the image. */
static void transform_patch(const image_t *image, patch_t patch, index_t first, index_t stop, real *points, index_t point_stride) {
    const real *pixels[SIDE][SIDE];
    list_pixels(image, patch, SIDE, pixels);
    const index_t next = 2 * PATCH * image->axis[1].stride;
    for (index_t c = first; c < stop; c += WIDTH, points += WIDTH)
        BOTH_AXES(SIDE, SIDE, (__builtin_prefetch(pixels[i][j] + c + next), *(const unaligned_vec *)(pixels[i][j] + c)),
                  input_transform(x, y), *(vec *)(points + (i * SIDE + j) * point_stride) = y[j]);
}

/* The error bound that shows a result to be accurate for its own window.
 *
 * The transforms mix a whole patch with a whole filter, so a result's error is a few roundings of
 * the product of their Euclidean norms. A direct sum's is a few roundings of the result's magnitude:
 * the sum of the absolute values of its own products. A result is kept only if its magnitude is at
 * least the norms' product over MAX_IMBALANCE. Part of the result itself, and the products of the
 * greatest pixels, bound the magnitude from below for little work. Any other is summed directly. */

#define RESULT_WEIGHT 0.25f /* products of one sign make a result large, but add up their errors too */

typedef i32_t vec_bits __attribute__((vector_size(sizeof(vec)), may_alias));
typedef i32_t four_bits __attribute__((vector_size(16), may_alias));

INLINE vec vec_abs(vec x) { return (vec)((vec_bits)x & 0x7fffffff); }

/* Of non-negative values. A NaN may be lost, but it shows in the norm. */
INLINE vec vec_max(vec a, vec b) {
#ifdef X86_EXTREME
    return X86_EXTREME(max, a, b);
#else
    const vec_bits wins = a > b;
    return (vec)((vec_bits)a & wins | (vec_bits)b & ~wins);
#endif
}

INLINE i32_t horizontal_max(vec x) {
    four_bits peak = *(four_bits *)&x;
    UNROLLED for (int n = 1; n < WIDTH / 4; n++) {
        const four_bits next = ((four_bits *)&x)[n], wins = next > peak;
        peak = next & wins | peak & ~wins;
    }
    const i32_t low = peak[0] > peak[1] ? peak[0] : peak[1], high = peak[2] > peak[3] ? peak[2] : peak[3];
    return low > high ? low : high;
}

INLINE int has_negative(vec_bits x) {
    typedef i64_t two __attribute__((vector_size(16), may_alias));
    two signs = *(two *)&x;
    UNROLLED for (int n = 1; n < WIDTH / 4; n++) signs |= ((two *)&x)[n];
    return ((signs[0] | signs[1]) & 0x8000000080000000) != 0;
}

/* A key is an absolute value with its index in the lowest bits, so that one maximum finds both. */
#define INDEX_MASK 63
_Static_assert(BLOCK_CHANNELS <= INDEX_MASK + 1, "a key must hold any channel of a block");

INLINE vec keyed(vec x, vec_bits place) { return (vec)((vec_bits)x & (0x7fffffff & ~INDEX_MASK) | place); }
INLINE vec value_of(i32_t key) { return (vec)((key & ~INDEX_MASK) - (vec_bits){0}); }

/* The accumulators of a norm in each lane. */
typedef struct { vec squares; vec_bits bits; } norms_t;

INLINE void add_to_norms(norms_t *norms, vec x) { norms->squares = FMA(x, x, norms->squares), norms->bits |= (vec_bits)x; }
INLINE void merge_norms(norms_t *norms, norms_t more) { norms->squares += more.squares, norms->bits |= more.bits; }

/* Never too small, though squares underflow. NaN where the transforms might overflow. */
INLINE real norm_from(real squares, i32_t bits) {
    return squares < 0x1p100f ? __builtin_sqrtf(squares) + (bits << 1 ? 0x1p-50f : 0) : NOT_A_NUMBER;
}

static vec norm_by_lane(const norms_t *norms) {
    vec result;
    ROLLED for (int l = 0; l < WIDTH; l++) result[l] = norm_from(norms->squares[l], norms->bits[l]);
    return result;
}

INLINE real horizontal_sum(vec x) {
    real total = 0;
    for (int l = 0; l < WIDTH; l++) total += x[l];
    return total;
}

INLINE real norm_of_all(norms_t norms) {
    i32_t bits = 0;
    for (int l = 0; l < WIDTH; l++) bits |= norms.bits[l];
    return norm_from(horizontal_sum(norms.squares), bits);
}

/* How far the lower bound on a result's magnitude exceeds what it needs. */
INLINE vec initial_margin(vec result, vec norm, real other_norm) {
    return vec_abs(result) * RESULT_WEIGHT - norm * (other_norm / MAX_IMBALANCE);
}

static const i32_t LANE_NUMBERS[16] __attribute__((aligned(64))) = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

/* The vector at `at`, with zeros from `stop` on. */
INLINE vec load_partial(const real *row, index_t at, index_t stop) {
    const vec x = *(const unaligned_vec *)(row + at);
    return at + WIDTH <= stop ? x : (vec)((vec_bits)x & (*(const vec_bits *)LANE_NUMBERS < (i32_t)(stop - at)));
}
