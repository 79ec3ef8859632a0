/* The gradient of a convolution's weights, by the transforms of winograd.h. */

DEFINE_TILE(multiply_across, BLOCK_CHANNELS + LINE, 4)

#define PANELS (BLOCK_FILTERS / TILE_COLUMNS)
#define TAPS_PITCH (BLOCK_FILTERS + WIDTH)
#define PLAIN_STEPS 128

/* A task's patches, its `height` channels from `c0` on, and its `width` filters from `n0` on.
 * Its results have a row for each tap of each channel. */
typedef struct { shape_t shape; image_t image, grad; index_t start, stop, c0, height, n0, width; } task_t;

static void include_patch(const image_t *image, patch_t patch, int side, index_t first, index_t count, norms_t *norms) {
    const real *pixels[SIDE][SIDE];
    list_pixels(image, patch, side, pixels);
    for (index_t c = 0; c < count; c += WIDTH) {
        norms_t even = {0}, odd = {0};
        for (int i = 0; i < side; i++)
            for (int j = 0; j < side; j += 2) {
                include(&even, *(const loose_lane *)(pixels[i][j] + first + c));
                include(&odd, *(const loose_lane *)(pixels[i][j + 1] + first + c));
            }
        merge(&even, odd), merge(norms + c / WIDTH, even);
    }
}

/* Credits `count` rows with the greatest pixel of their channel in one patch. Those that still
 * fall short stay in `rows`, and their number is returned. */
static index_t credit_patch(const task_t *task, patch_t patch, i32_t *rows, index_t count, lane surplus[][BLOCK_FILTERS / WIDTH]) {
    const real *pixels[SIDE][SIDE], *grads[SIDE][SIDE];
    list_pixels(&task->image, (patch_t){patch.sample, patch.top + 1, patch.left + 1}, PATCH, pixels);
    list_pixels(&task->grad, (patch_t){patch.sample, patch.top - 1, patch.left - 1}, SIDE, grads);
    index_t left = 0, loaded = -1;
    lane_bits keys;
    for (index_t n = 0; n < count; n++) {
        const i32_t row = rows[n], c = row / 9, tap = row % 9;
        if (c / WIDTH != loaded) {
            lane most = {0};
            loaded = c / WIDTH;
            UNROLLED for (int i = 0; i < PATCH; i++)
                UNROLLED for (int j = 0; j < PATCH; j++)
                    most = greater(most, keyed(((const loose_lane *)(pixels[i][j] + task->c0))[loaded], i * PATCH + j - (lane_bits){0}));
            keys = (lane_bits)most;
        }
        const i32_t key = keys[c % WIDTH], place = key & PLACE_BITS;
        const real *grad = grads[place / PATCH + 2 - tap / 3][place % PATCH + 2 - tap % 3] + task->n0;
        lane_bits signs = {0};
        for (index_t at = 0; at < task->width; at += WIDTH) {
            lane *own = surplus[row] + at / WIDTH;
            signs |= (lane_bits)(*own = FMA(value_of(key), absolute(load_before(grad, at, task->width)), *own));
        }
        rows[left] = row, left += has_negative(signs);
    }
    return left;
}

/* Lists in `rows` those of `taps` that cannot be shown to be accurate, and gives their number. */
static index_t list_unbounded(const task_t *task, const real *taps, const norms_t *of_image, const norms_t *of_grad, i32_t *rows, void *room) {
    lane (*surplus)[BLOCK_FILTERS / WIDTH] = room, by_channel[BLOCK_CHANNELS / WIDTH], by_filter[BLOCK_FILTERS / WIDTH], total = {0};
    for (index_t c = 0; c < task->height; c += WIDTH) by_channel[c / WIDTH] = norm_by_lane(of_image + c / WIDTH);
    for (index_t n = 0; n < task->width; n += WIDTH) {
        by_filter[n / WIDTH] = norm_by_lane(of_grad + n / WIDTH);
        total += by_filter[n / WIDTH] = load_before((real *)by_filter, n, task->width);
    }
    const real all_norms = total_of(total);
    i32_t open[9 * BLOCK_CHANNELS];
    index_t found = 0, count = 0;
    for (i32_t row = 0; row < 9 * task->height; row++) {
        const real norm = ((real *)by_channel)[row / 9];
        if (!(all_norms + norm >= 0)) {
            rows[found++] = row;
            continue;
        }
        lane_bits signs = {0};
        for (index_t n = 0; n < task->width; n += WIDTH)
            signs |= (lane_bits)(surplus[row][n / WIDTH] = surplus_of(load_before(taps + row * TAPS_PITCH, n, task->width), by_filter[n / WIDTH], norm));
        open[count] = row, count += has_negative(signs);
    }
    for (index_t t = task->start; count && t < task->stop; t++) count = credit_patch(task, patch_at(task->shape, t), open, count, surplus);
    __builtin_memcpy(rows + found, open, count * sizeof *open);
    return found + count;
}

/* Sums `count` rows of `taps` again, as a matrix product over the task's pixels. */
static void correlate_plainly(const task_t *task, const i32_t *rows, index_t count, real *taps, real *room) {
    const index_t pitch = BLOCK_CHANNELS + LINE, panel_size = PLAIN_STEPS * TILE_COLUMNS, panels = ceil_div(task->width, TILE_COLUMNS);
    real *left = room, *right = left + PLAIN_STEPS * pitch, *sums = right + PANELS * panel_size;
    const real *windows[PLAIN_STEPS][9];
    index_t row_at[TILE_ROWS];
    for (index_t r = 0; r < TILE_ROWS; r++) row_at[r] = r;
    for (index_t t = task->start, is_first = 1; t < task->stop; is_first = 0) {
        run_t run = {0, 0};
        for (; t < task->stop && run.steps + PATCH * PATCH <= PLAIN_STEPS; t++) {
            const patch_t patch = patch_at(task->shape, t);
            const real *pixels[SIDE][SIDE];
            list_pixels(&task->image, patch, SIDE, pixels);
            for (int i = 0; i < PATCH && patch.top + i < task->shape.height; i++)
                for (int j = 0; j < PATCH && patch.left + j < task->shape.width; j++, run.steps++) {
                    const real *grad = pixel_at(&task->grad, patch.sample, patch.top + i, patch.left + j) + task->n0;
                    for (index_t n = 0; n < panels * TILE_COLUMNS; n += WIDTH)
                        *(lane *)(right + n / TILE_COLUMNS * panel_size + run.steps * TILE_COLUMNS + n % TILE_COLUMNS) =
                            n < task->width ? load_before(grad, n, task->width) : (lane){0};
                    UNROLLED for (int tap = 0; tap < 9; tap++) windows[run.steps][tap] = pixels[i + tap / 3][j + tap % 3] + task->c0;
                }
        }
        const strip_t strip = {left, row_at, &run, &run + 1, panels, panel_size, BLOCK_FILTERS, is_first, {(char *)right}, {(char *)left}};
        for (index_t first = 0; first < count; first += TILE_ROWS) {
            index_t tap[TILE_ROWS], channel[TILE_ROWS];
            for (index_t r = 0; r < TILE_ROWS; r++) {
                const i32_t row = rows[index_minimum(first + r, count - 1)];
                tap[r] = row % 9, channel[r] = row / 9;
            }
            for (index_t k = 0; k < run.steps; k++)
                UNROLLED for (int r = 0; r < TILE_ROWS; r++) left[k * pitch + r] = windows[k][tap[r]][channel[r]];
            multiply_across(count - first, &strip, right, sums + first * BLOCK_FILTERS);
        }
    }
    for (index_t n = 0; n < count; n++) __builtin_memcpy(taps + rows[n] * TAPS_PITCH, sums + n * BLOCK_FILTERS, task->width * sizeof(real));
}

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
    norms_t of_image[BLOCK_CHANNELS / WIDTH], of_grad[BLOCK_FILTERS / WIDTH];

    for (index_t task = begin; task < end; task++) {
        const index_t part = task / across / down, c0 = task / across % down * BLOCK_CHANNELS, n0 = task % across * BLOCK_FILTERS;
        const index_t height = index_minimum(BLOCK_CHANNELS, shape.channels - c0);
        const index_t width = index_minimum(BLOCK_FILTERS, shape.filters - n0);
        const index_t start = part * patches / parts, stop = (part + 1) * patches / parts;
        const index_t step = ceil_div(stop - start, ceil_div(stop - start, DEPTH_PATCHES));
        const int spreads = !has_points || !n0;
        if (spreads) __builtin_memset(of_image, 0, sizeof of_image);
        __builtin_memset(of_grad, 0, sizeof of_grad);
        for (index_t first = start; first < stop; first += step) {
            const index_t count = index_minimum(step, stop - first);
            for (index_t t = 0; t < count; t++) {
                const patch_t patch = patch_at(shape, first + t);
                const real *pixels[SIDE][SIDE];
                if (spreads) {
                    spread_patch(&image, patch, c0, c0 + height, points + t * pitch, apart);
                    include_patch(&image, patch, SIDE, c0, height, of_image);
                }
                list_pixels(&grad, patch, PATCH, pixels);
                for (index_t n = 0; n < ceil_div(width, TILE_COLUMNS) * TILE_COLUMNS; n += WIDTH) {
                    real *to = grads + n / TILE_COLUMNS * panel_size + t * TILE_COLUMNS + n % TILE_COLUMNS;
                    const index_t at = n0 + n * (n < width), next = 2 * PATCH * grad.axis[1].stride;
                    BOTH_AXES(PATCH, SIDE, (__builtin_prefetch(pixels[i][j] + at + next), *(const loose_lane *)(pixels[i][j] + at)),
                              evaluate(PATCH, x, y), *(lane *)(to + (i * SIDE + j) * grads_apart) = y[j]);
                }
                include_patch(&grad, patch, PATCH, n0, width, of_grad);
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
        lane (*taps)[TAPS_PITCH / WIDTH] = (void *)grads;
        for (index_t c = 0; c < height; c++)
            for (index_t n = 0; n < width; n += WIDTH)
                BOTH_AXES(SIDE, 3, *(const lane *)(sums + (i * SIDE + j) * sums_apart + c * BLOCK_FILTERS + n) * (SCALE[i] * SCALE[j]),
                          moments(3, x, y), taps[c * 9 + i * 3 + j][n / WIDTH] = y[j]);
        const task_t own = {shape, image, grad, start, stop, c0, height, n0, width};
        i32_t rows[9 * BLOCK_CHANNELS];
        const index_t unbounded = list_unbounded(&own, (real *)taps, of_image, of_grad, rows, sums);
        if (unbounded) correlate_plainly(&own, rows, unbounded, (real *)taps, sums);
        transpose_block((const real *)taps, TAPS_PITCH, 9 * height, width,
                        result + ((part * shape.filters + n0) * shape.channels + c0) * 9, 9 * shape.channels);
        has_points = stop - start == step;
    }
}
