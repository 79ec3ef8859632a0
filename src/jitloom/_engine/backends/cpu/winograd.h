/* 3x3 convolutions by Winograd's minimal filtering, in patches of PATCH x PATCH results.
 *
 * A patch of the image and a filter are each taken to POINTS values, where they are only
 * multiplied. So the sum over channels is one small matrix product for each point. Along one axis
 * the points are 0, PAIRS pairs of opposite numbers, and infinity. */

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

INLINE lane plus_times(lane sum, real factor, lane x) { return factor == 1 ? sum + x : FMA(SPLAT(factor), x, sum); }

/* Along one axis, SIDE pixels to the points. */
INLINE void spread_pixels(const lane *x, lane *y) {
#if PATCH == 2
    y[0] = x[0] - x[2], y[1] = x[2] + x[1], y[2] = x[2] - x[1], y[3] = x[3] - x[1];
#else
    UNROLLED for (int p = 0; p < PAIRS; p++) {
        const real other = -AT[1 - p] * AT[1 - p];
        const lane even = plus_times(x[4], other, x[2]), odd = plus_times(x[3], other, x[1]);
        y[1 + 2 * p] = plus_times(even, AT[p], odd), y[2 + 2 * p] = plus_times(even, -AT[p], odd);
        y[5 * p] = plus_times(plus_times(x[p + 4], -NEAR * NEAR - FAR * FAR, x[p + 2]), NEAR * NEAR * FAR * FAR, x[p]);
    }
#endif
}

/* The polynomial with `count` coefficients, at each point. */
INLINE void evaluate(const int count, const lane *x, lane *y) {
    y[0] = x[0], y[SIDE - 1] = x[count - 1];
    UNROLLED for (int p = 0; p < PAIRS; p++) {
        const lane even = count > 2 ? plus_times(x[0], AT[p] * AT[p], x[2]) : x[0];
        const lane odd = count > 3 ? plus_times(x[1], AT[p] * AT[p], x[3]) : x[1];
        y[1 + 2 * p] = plus_times(even, AT[p], odd), y[2 + 2 * p] = plus_times(even, -AT[p], odd);
    }
}

INLINE void evaluate_scaled(const lane *x, lane *y) {
    evaluate(3, x, y);
    UNROLLED for (int n = 0; n < SIDE; n++) y[n] *= SCALE[n];
}

/* The transpose of `evaluate`. */
INLINE void moments(const int count, const lane *x, lane *y) {
    UNROLLED for (int p = 0; p < PAIRS; p++) {
        const lane even = x[1 + 2 * p] + x[2 + 2 * p], odd = x[1 + 2 * p] - x[2 + 2 * p];
        real power = 1;
        UNROLLED for (int n = 0; n < count; n++, power *= AT[p]) {
            const lane term = n % 2 ? odd : even;
            if (p || n == 0 || n == count - 1) y[n] = plus_times(p ? y[n] : x[n ? SIDE - 1 : 0], power, term);
            else y[n] = term * power;
        }
    }
}

/* `transform` down the columns and then along the rows, from `from`^2 values to `to`^2. */
#define BOTH_AXES(from, to, read, transform, write)                         \
    do {                                                                    \
        lane between[to][from], x[from], y[to];                             \
        ROLLED for (int j = 0; j < from; j++) {                             \
            UNROLLED for (int i = 0; i < from; i++) x[i] = read;            \
            transform;                                                      \
            UNROLLED for (int i = 0; i < to; i++) between[i][j] = y[i];     \
        }                                                                   \
        ROLLED for (int i = 0; i < to; i++) {                               \
            UNROLLED for (int j = 0; j < from; j++) x[j] = between[i][j];   \
            transform;                                                      \
            UNROLLED for (int j = 0; j < to; j++) write;                    \
        }                                                                   \
    } while (0)

/* Pixels whose channels lie together. Those outside [first, stop) of an axis count as zero. */
typedef struct {
    const real *origin;
    index_t sample_stride;
    struct { index_t stride, first, stop; } axis[2];
} image_t;

/* Patches tile each sample's results row by row. */
typedef struct { index_t samples, height, width, channels, filters; } shape_t;
typedef struct { index_t sample, top, left; } patch_t;

#define TAKE(type, args) (args += sizeof(type) / sizeof *args, ((const type *)args)[-1])

INLINE index_t count_patches(shape_t shape) {
    return shape.samples * ceil_div(shape.height, PATCH) * ceil_div(shape.width, PATCH);
}

INLINE patch_t patch_at(shape_t shape, index_t number) {
    const index_t down = ceil_div(shape.height, PATCH), across = ceil_div(shape.width, PATCH);
    return (patch_t){number / across / down, number / across % down * PATCH, number % across * PATCH};
}

static const real ZEROS[MOST_CHANNELS + LINE];

INLINE const real *pixel_at(const image_t *image, index_t sample, index_t y, index_t x) {
    const int inside = y >= image->axis[0].first && y < image->axis[0].stop
                       && x >= image->axis[1].first && x < image->axis[1].stop;
    return inside ? image->origin + sample * image->sample_stride + y * image->axis[0].stride + x * image->axis[1].stride : ZEROS;
}

static void list_pixels(const image_t *image, patch_t patch, int side, const real *pixels[][SIDE]) {
    for (int i = 0; i < side; i++)
        for (int j = 0; j < side; j++) pixels[i][j] = pixel_at(image, patch.sample, patch.top + i, patch.left + j);
}

/* Channels [first, stop) of a patch of the image, to points that lie `apart`. */
static void spread_patch(const image_t *image, patch_t patch, index_t first, index_t stop, real *points, index_t apart) {
    const real *pixels[SIDE][SIDE];
    list_pixels(image, patch, SIDE, pixels);
    const index_t next = 2 * PATCH * image->axis[1].stride;
    for (index_t c = first; c < stop; c += WIDTH, points += WIDTH)
        BOTH_AXES(SIDE, SIDE, (__builtin_prefetch(pixels[i][j] + c + next), *(const loose_lane *)(pixels[i][j] + c)),
                  spread_pixels(x, y), *(lane *)(points + (i * SIDE + j) * apart) = y[j]);
}
