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

typedef struct { const real *origin; index_t filter_stride, channel_stride, tap_strides[2]; } weights_t;

INLINE const real *weight_at(weights_t w, index_t filter, index_t channel, int i, int j) {
    return w.origin + filter * w.filter_stride + channel * w.channel_stride + i * w.tap_strides[0] + j * w.tap_strides[1];
}

/* The filters' points lie as [panel][block of channels][point][channel][filter]. */
INLINE index_t points_apart(index_t channels) { return (index_minimum(channels, BLOCK_CHANNELS) + 1) * TILE_COLUMNS; }

/* One block of channels of the panel that starts at filter `first`. */
static void spread_panel(weights_t weights, index_t channels, index_t filters, index_t first, index_t c0, real *points) {
    const index_t by_filter[] = {filters, weights.filter_stride}, apart = points_apart(channels);
    const index_t by_tap[] = {channels, weights.channel_stride, 3, weights.tap_strides[0], 3, weights.tap_strides[1]};
    const index_t count = index_minimum(BLOCK_CHANNELS, channels - c0);
    index_t tap_at[9 * BLOCK_CHANNELS];
    lane taps[BLOCK_CHANNELS][3][3][TILE_VECTORS];
    const int is_dense = list_offsets((axes_t){3, 9 * channels, by_tap}, 9 * c0, 9 * count, tap_at);
    pack_block(weights.origin, (axes_t){1, filters, by_filter}, first, index_minimum(TILE_COLUMNS, filters - first),
               tap_at, 9 * count, is_dense, (real *)taps, 0);
    for (index_t c = 0; c < count; c++)
        for (int v = 0; v < TILE_VECTORS; v++, points += WIDTH)
            BOTH_AXES(3, SIDE, taps[c][i][j][v], evaluate_scaled(x, y), *(lane *)(points + (i * SIDE + j) * apart) = y[j]);
}

/* Arguments: the result, channels, filters, weights_t. A task is one `spread_panel`. */
INLINE void spread_filters(const index_t *args, index_t begin, index_t end, void *scratch) {
    real *spread = (real *)*args++;
    const index_t channels = *args++, filters = *args++, down = ceil_div(channels, BLOCK_CHANNELS);
    const index_t size = POINTS * points_apart(channels);
    const weights_t weights = TAKE(weights_t, args);
    for (index_t task = begin; task < end; task++) {
        spread_panel(weights, channels, filters, task / down * TILE_COLUMNS, task % down * BLOCK_CHANNELS, scratch);
        __builtin_memcpy(spread + task * size, scratch, size * sizeof(real));
    }
}

/* The transforms mix a patch's pixels, so one that is not finite would spoil results whose
 * windows do not hold it. Such a patch is summed again as it is written. */
static __attribute__((noinline, cold)) void convolve_plainly(const image_t *image, weights_t weights, index_t channels,
        patch_t patch, index_t first, index_t count, real results[][PATCH][BLOCK_FILTERS]) {
    const real *pixels[SIDE][SIDE];
    list_pixels(image, patch, SIDE, pixels);
    for (int at = 0; at < PATCH * PATCH; at++)
        for (index_t n = 0; n < count; n++) {
            double sum = 0;
            for (int tap = 0; tap < 9 && sum == sum; tap++) {
                const real *pixel = pixels[at / PATCH + tap / 3][at % PATCH + tap % 3];
                for (index_t c = 0; c < channels && sum == sum; c++)
                    sum += pixel[c] * *weight_at(weights, first + n, c, tap / 3, tap % 3);
            }
            results[at / PATCH][at % PATCH][n] = sum;
        }
}

/* Arguments: the spread filters or 0, result, epilogue, patches in a block, shape_t, image_t, weights_t,
 * and then the epilogue's own. A task is a block of patches and BLOCK_FILTERS filters. */
INLINE void convolve(const index_t *args, index_t begin, index_t end, void *scratch) {
    const real *spread = (const real *)args[0];
    sink_t sink = {(real *)args[1], (epilogue_t *)args[2]};
    const index_t block = args[3];
    args += 4;
    const shape_t shape = TAKE(shape_t, args);
    const image_t image = TAKE(image_t, args);
    const weights_t weights = TAKE(weights_t, args);
    sink.args = args, sink.columns = shape.filters;

    const index_t patches = count_patches(shape), across = ceil_div(shape.filters, BLOCK_FILTERS);
    const index_t down = ceil_div(shape.channels, BLOCK_CHANNELS), panel_size = points_apart(shape.channels);
    const index_t pitch = ceil_div(index_minimum(shape.channels, BLOCK_CHANNELS), LINE) * LINE;
    const index_t apart = block * pitch | LINE, sums_apart = block * TILE_COLUMNS | LINE;
    real *points = scratch, *sums = points + down * POINTS * apart, *own_panels = sums + POINTS * sums_apart;
    real (*results)[PATCH][PATCH][BLOCK_FILTERS] = (void *)(own_panels + POINTS * panel_size);
    index_t row_at[TILE_ROWS];
    for (index_t r = 0; r < TILE_ROWS; r++) row_at[r] = r * pitch;

    for (index_t task = begin; task < end; task++) {
        const index_t first = task / across * block, count = index_minimum(block, patches - first);
        const index_t n0 = task % across * BLOCK_FILTERS, width = index_minimum(BLOCK_FILTERS, shape.filters - n0);
        const int has_points = n0 && task > begin; /* from the task before */
        for (index_t t = 0; !has_points && t < count + count % 2; t++)
            for (index_t c0 = 0; c0 < shape.channels; c0 += BLOCK_CHANNELS)
                spread_patch(&image, patch_at(shape, first + t - (t == count)), c0, index_minimum(c0 + BLOCK_CHANNELS, shape.channels),
                             points + c0 / BLOCK_CHANNELS * POINTS * apart + t * pitch, apart);
        lane spoilt[MOST_PATCHES];
        for (index_t t = 0; t < count; t++) spoilt[t] = (lane){0};
        for (index_t n = 0; n < width; n += TILE_COLUMNS) {
            for (index_t d = 0; d < down; d++) {
                const real *panel = spread ? spread + ((n0 + n) / TILE_COLUMNS * down + d) * POINTS * panel_size : own_panels;
                const index_t steps = index_minimum(BLOCK_CHANNELS, shape.channels - d * BLOCK_CHANNELS);
                const run_t run = {0, steps};
                strip_t strip = {0, row_at, &run, &run + 1, 1, 0, TILE_COLUMNS, d == 0, {0, pace_for(count)}, {0, TILE_ROWS * GROUP * sizeof(real)}};
                if (!spread) spread_panel(weights, shape.channels, shape.filters, n0 + n, d * BLOCK_CHANNELS, own_panels);
                for (int point = 0; point < POINTS; point++, panel += panel_size)
                    for (index_t t = 0; t < count; t += TILE_ROWS) {
                        strip.left = points + (d * POINTS + point) * apart + t * pitch;
                        strip.left_ahead.at = (const char *)(strip.left + apart);
                        aim_at_panel(&strip, panel + panel_size, t, steps);
                        multiply_tile(count - t, &strip, panel, sums + point * sums_apart + t * TILE_COLUMNS);
                    }
            }
            for (index_t at = 0; at < count * TILE_COLUMNS; at += WIDTH) {
                real *to = results[at / TILE_COLUMNS][0][0] + n + at % TILE_COLUMNS;
                lane total = {0};
                BOTH_AXES(SIDE, PATCH, *(const lane *)(sums + (i * SIDE + j) * sums_apart + at), moments(PATCH, x, y),
                          total += *(lane *)(to + (i * PATCH + j) * BLOCK_FILTERS) = y[j]);
                spoilt[at / TILE_COLUMNS] += total * 0;
            }
        }
        for (index_t t = 0; t < count; t++) {
            const patch_t patch = patch_at(shape, first + t);
            int is_finite = 1;
            for (int l = 0; l < WIDTH; l++) is_finite &= spoilt[t][l] == 0;
            if (!is_finite) convolve_plainly(&image, weights, shape.channels, patch, n0, width, results[t]);
            for (index_t i = 0; i < PATCH && patch.top + i < shape.height; i++)
                deliver(&sink, results[t][i][0], BLOCK_FILTERS, 0, (patch.sample * shape.height + patch.top + i) * shape.width + patch.left,
                        index_minimum(PATCH, shape.width - patch.left), n0, width);
        }
    }
}

DEFINE_TILE(multiply_across, BLOCK_CHANNELS + LINE, 4)

/* The weights' gradient: result[part][filter][channel][tap], each part a share of the patches.
 * Arguments: result, parts, shape_t, the image_t of the input and that of the results' gradient.
 * A task is one part, for BLOCK_CHANNELS channels and BLOCK_FILTERS filters. */
INLINE void correlate(const index_t *args, index_t begin, index_t end, void *scratch) {
    real *result = (real *)*args++;
    const index_t parts = *args++;
    const shape_t shape = TAKE(shape_t, args);
    const image_t image = TAKE(image_t, args), grad = TAKE(image_t, args);

    const index_t patches = count_patches(shape);
    const index_t down = ceil_div(shape.channels, BLOCK_CHANNELS), across = ceil_div(shape.filters, BLOCK_FILTERS);
    const index_t panel_size = DEPTH_PATCHES * TILE_COLUMNS, pitch = BLOCK_CHANNELS + LINE;
    const index_t apart = DEPTH_PATCHES * pitch | LINE, grads_apart = DEPTH_PATCHES * BLOCK_FILTERS | LINE;
    const index_t sums_apart = (BLOCK_CHANNELS + 2) * BLOCK_FILTERS | LINE;
    real *points = scratch, *grads = points + POINTS * apart, *sums = grads + POINTS * grads_apart;
    index_t row_at[TILE_ROWS];
    for (index_t r = 0; r < TILE_ROWS; r++) row_at[r] = r;
    int has_points = 0; /* from the task before, if it had the same channels */

    for (index_t task = begin; task < end; task++) {
        const index_t part = task / across / down, c0 = task / across % down * BLOCK_CHANNELS, n0 = task % across * BLOCK_FILTERS;
        const index_t height = index_minimum(BLOCK_CHANNELS, shape.channels - c0);
        const index_t width = index_minimum(BLOCK_FILTERS, shape.filters - n0);
        const index_t start = part * patches / parts, stop = (part + 1) * patches / parts;
        const index_t step = ceil_div(stop - start, ceil_div(stop - start, DEPTH_PATCHES));
        for (index_t first = start; first < stop; first += step) {
            const index_t count = index_minimum(step, stop - first);
            for (index_t t = 0; t < count; t++) {
                const patch_t patch = patch_at(shape, first + t);
                const real *pixels[SIDE][SIDE];
                if (!has_points || !n0) spread_patch(&image, patch, c0, c0 + height, points + t * pitch, apart);
                list_pixels(&grad, patch, PATCH, pixels);
                for (index_t n = 0; n < ceil_div(width, TILE_COLUMNS) * TILE_COLUMNS; n += WIDTH) {
                    real *to = grads + n / TILE_COLUMNS * panel_size + t * TILE_COLUMNS + n % TILE_COLUMNS;
                    const index_t at = n0 + n * (n < width), next = 2 * PATCH * grad.axis[1].stride;
                    BOTH_AXES(PATCH, SIDE, (__builtin_prefetch(pixels[i][j] + at + next), *(const loose_lane *)(pixels[i][j] + at)),
                              evaluate(PATCH, x, y), *(lane *)(to + (i * SIDE + j) * grads_apart) = y[j]);
                }
            }
            const run_t run = {0, count};
            strip_t strip = {0, row_at, &run, &run + 1, ceil_div(width, TILE_COLUMNS), panel_size, BLOCK_FILTERS, first == start,
                             {(char *)grads}, {(char *)points}};
            for (int point = 0; point < POINTS; point++)
                for (index_t c = 0; c < height; c += TILE_ROWS) {
                    strip.left = points + point * apart + c;
                    multiply_across(height - c, &strip, grads + point * grads_apart, sums + point * sums_apart + c * BLOCK_FILTERS);
                }
        }
        lane (*taps)[BLOCK_FILTERS / WIDTH + 1] = (void *)grads;
        for (index_t c = 0; c < height; c++)
            for (index_t n = 0; n < width; n += WIDTH)
                BOTH_AXES(SIDE, 3, *(const lane *)(sums + (i * SIDE + j) * sums_apart + c * BLOCK_FILTERS + n) * (SCALE[i] * SCALE[j]),
                          moments(3, x, y), taps[c * 9 + i * 3 + j][n / WIDTH] = y[j]);
        transpose_block((const real *)taps, BLOCK_FILTERS + WIDTH, 9 * height, width,
                        result + ((part * shape.filters + n0) * shape.channels + c0) * 9, 9 * shape.channels);
        has_points = stop - start == step;
    }
}
