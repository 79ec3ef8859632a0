/* The gradient of a convolution's weights, by the transforms of winograd.h. */

#define PANELS (BLOCK_FILTERS / TILE_N)
#define TAPS_PITCH (BLOCK_FILTERS + WIDTH)
#define DIRECT_K 128

/* A task's patches, its `height` channels from `c0` on, and its `width` filters from `n0` on.
 * Its results have a row for each tap of each channel. */
typedef struct { shape_t shape; image_t image, grad; index_t start, stop, c0, height, n0, width; } task_t;

static void add_patch_to_norms(const image_t *image, patch_t patch, int side, index_t first, index_t count, norms_t *norms) {
    const real *pixels[SIDE][SIDE];
    list_pixels(image, patch, side, pixels);
    for (index_t c = 0; c < count; c += WIDTH) {
        norms_t even = {0}, odd = {0};
        for (int i = 0; i < side; i++)
            for (int j = 0; j < side; j += 2) {
                add_to_norms(&even, *(const unaligned_vec *)(pixels[i][j] + first + c));
                add_to_norms(&odd, *(const unaligned_vec *)(pixels[i][j + 1] + first + c));
            }
        merge_norms(&even, odd), merge_norms(norms + c / WIDTH, even);
    }
}

/* Tightens the bound of `count` rows with the greatest pixel of their channel in one patch. Those
 * that still fall short stay in `rows`, and their number is returned. */
static index_t tighten_with_patch(const task_t *task, patch_t patch, i32_t *rows, index_t count, vec margin[][BLOCK_FILTERS / WIDTH]) {
    const real *pixels[SIDE][SIDE], *grads[SIDE][SIDE];
    list_pixels(&task->image, (patch_t){patch.sample, patch.top + 1, patch.left + 1}, PATCH, pixels);
    list_pixels(&task->grad, (patch_t){patch.sample, patch.top - 1, patch.left - 1}, SIDE, grads);
    index_t left = 0, loaded = -1;
    vec_bits keys;
    for (index_t n = 0; n < count; n++) {
        const i32_t row = rows[n], c = row / 9, tap = row % 9;
        if (c / WIDTH != loaded) {
            vec peak = {0};
            loaded = c / WIDTH;
            UNROLLED for (int i = 0; i < PATCH; i++)
                UNROLLED for (int j = 0; j < PATCH; j++)
                    peak = vec_max(peak, keyed(((const unaligned_vec *)(pixels[i][j] + task->c0))[loaded], i * PATCH + j - (vec_bits){0}));
            keys = (vec_bits)peak;
        }
        const i32_t key = keys[c % WIDTH], place = key & INDEX_MASK;
        const real *grad = grads[place / PATCH + 2 - tap / 3][place % PATCH + 2 - tap % 3] + task->n0;
        vec_bits signs = {0};
        for (index_t at = 0; at < task->width; at += WIDTH) {
            vec *own = margin[row] + at / WIDTH;
            signs |= (vec_bits)(*own = FMA(value_of(key), vec_abs(load_partial(grad, at, task->width)), *own));
        }
        rows[left] = row, left += has_negative(signs);
    }
    return left;
}

/* Lists in `rows` those of `taps` that cannot be shown to be accurate, and gives their number. */
static index_t list_unbounded(const task_t *task, const real *taps, const norms_t *image_norms, const norms_t *grad_norms, i32_t *rows, void *workspace) {
    vec (*margin)[BLOCK_FILTERS / WIDTH] = workspace, by_channel[BLOCK_CHANNELS / WIDTH], by_filter[BLOCK_FILTERS / WIDTH], total = {0};
    for (index_t c = 0; c < task->height; c += WIDTH) by_channel[c / WIDTH] = norm_by_lane(image_norms + c / WIDTH);
    for (index_t n = 0; n < task->width; n += WIDTH) {
        by_filter[n / WIDTH] = norm_by_lane(grad_norms + n / WIDTH);
        total += by_filter[n / WIDTH] = load_partial((real *)by_filter, n, task->width);
    }
    const real all_norms = horizontal_sum(total);
    i32_t unproven[9 * BLOCK_CHANNELS];
    index_t found = 0, count = 0;
    for (i32_t row = 0; row < 9 * task->height; row++) {
        const real norm = ((real *)by_channel)[row / 9];
        if (!(all_norms + norm >= 0)) {
            rows[found++] = row;
            continue;
        }
        vec_bits signs = {0};
        for (index_t n = 0; n < task->width; n += WIDTH)
            signs |= (vec_bits)(margin[row][n / WIDTH] = initial_margin(load_partial(taps + row * TAPS_PITCH, n, task->width), by_filter[n / WIDTH], norm));
        unproven[count] = row, count += has_negative(signs);
    }
    for (index_t t = task->start; count && t < task->stop; t++) count = tighten_with_patch(task, patch_at(task->shape, t), unproven, count, margin);
    __builtin_memcpy(rows + found, unproven, count * sizeof *unproven);
    return found + count;
}

/* Sums `count` rows of `taps` again, as a GEMM over the task's pixels. */
static void weight_grad_direct(microkernel_t *microkernel, const task_t *task, const i32_t *rows, index_t count, real *taps, real *workspace) {
    const index_t pitch = POINTS_PITCH, panel_size = DIRECT_K * TILE_N, panels = ceil_div(task->width, TILE_N);
    real *lhs = workspace, *rhs = lhs + DIRECT_K * pitch, *acc = rhs + PANELS * panel_size;
    const real *windows[DIRECT_K][9];
    index_t row_at[TILE_M];
    for (index_t r = 0; r < TILE_M; r++) row_at[r] = r;
    for (index_t t = task->start, is_first = 1; t < task->stop; is_first = 0) {
        run_t run = {0, 0};
        for (; t < task->stop && run.steps + PATCH * PATCH <= DIRECT_K; t++) {
            const patch_t patch = patch_at(task->shape, t);
            const real *pixels[SIDE][SIDE];
            list_pixels(&task->image, patch, SIDE, pixels);
            for (int i = 0; i < PATCH && patch.top + i < task->shape.height; i++)
                for (int j = 0; j < PATCH && patch.left + j < task->shape.width; j++, run.steps++) {
                    const real *grad = pixel_at(&task->grad, patch.sample, patch.top + i, patch.left + j) + task->n0;
                    for (index_t n = 0; n < panels * TILE_N; n += WIDTH)
                        *(vec *)(rhs + n / TILE_N * panel_size + run.steps * TILE_N + n % TILE_N) =
                            n < task->width ? load_partial(grad, n, task->width) : (vec){0};
                    UNROLLED for (int tap = 0; tap < 9; tap++) windows[run.steps][tap] = pixels[i + tap / 3][j + tap % 3] + task->c0;
                }
        }
        const strip_t strip = {lhs, row_at, &run, &run + 1, panels, panel_size, BLOCK_FILTERS, is_first, {(char *)rhs}, {(char *)lhs}};
        for (index_t first = 0; first < count; first += TILE_M) {
            index_t tap[TILE_M], channel[TILE_M];
            for (index_t r = 0; r < TILE_M; r++) {
                const i32_t row = rows[index_minimum(first + r, count - 1)];
                tap[r] = row % 9, channel[r] = row / 9;
            }
            for (index_t k = 0; k < run.steps; k++)
                UNROLLED for (int r = 0; r < TILE_M; r++) lhs[k * pitch + r] = windows[k][tap[r]][channel[r]];
            microkernel(count - first, &strip, rhs, acc + first * BLOCK_FILTERS);
        }
    }
    for (index_t n = 0; n < count; n++) __builtin_memcpy(taps + rows[n] * TAPS_PITCH, acc + n * BLOCK_FILTERS, task->width * sizeof(real));
}

/* The weights' gradient, split-K over the patches: result[split][filter][channel][tap].
 * Arguments: the micro-kernel, result, splits, shape_t, the image_t of the input and that of the results' gradient.
 * A task is one split, for BLOCK_CHANNELS channels and BLOCK_FILTERS filters. */
INLINE void winograd_weight_grad(const index_t *args, index_t begin, index_t end, void *scratch) {
    microkernel_t *const microkernel = (microkernel_t *)*args++;
    real *result = (real *)*args++;
    const index_t splits = *args++;
    const shape_t shape = READ(shape_t, args);
    const image_t image = READ(image_t, args), grad = READ(image_t, args);

    const index_t patches = count_patches(shape);
    const index_t down = ceil_div(shape.channels, BLOCK_CHANNELS), across = ceil_div(shape.filters, BLOCK_FILTERS);
    const index_t panel_size = K_PATCHES * TILE_N, pitch = POINTS_PITCH;
    const index_t point_stride = K_PATCHES * pitch | LINE, grad_stride = K_PATCHES * BLOCK_FILTERS | LINE;
    const index_t acc_stride = (BLOCK_CHANNELS + 2) * BLOCK_FILTERS | LINE;
    real *points = scratch, *grads = points + POINTS * point_stride, *acc = grads + POINTS * grad_stride;
    index_t row_at[TILE_M];
    for (index_t r = 0; r < TILE_M; r++) row_at[r] = r;
    int has_points = 0; /* from the task before, if it had the same channels */
    norms_t image_norms[BLOCK_CHANNELS / WIDTH], grad_norms[BLOCK_FILTERS / WIDTH];

    for (index_t task = begin; task < end; task++) {
        const index_t split = task / across / down, c0 = task / across % down * BLOCK_CHANNELS, n0 = task % across * BLOCK_FILTERS;
        const index_t height = index_minimum(BLOCK_CHANNELS, shape.channels - c0);
        const index_t width = index_minimum(BLOCK_FILTERS, shape.filters - n0);
        const index_t start = split * patches / splits, stop = (split + 1) * patches / splits;
        const index_t step = ceil_div(stop - start, ceil_div(stop - start, K_PATCHES));
        const int transforms = !has_points || !n0;
        if (transforms) __builtin_memset(image_norms, 0, sizeof image_norms);
        __builtin_memset(grad_norms, 0, sizeof grad_norms);
        for (index_t first = start; first < stop; first += step) {
            const index_t count = index_minimum(step, stop - first);
            for (index_t t = 0; t < count; t++) {
                const patch_t patch = patch_at(shape, first + t);
                const real *pixels[SIDE][SIDE];
                if (transforms) {
                    transform_patch(&image, patch, c0, c0 + height, points + t * pitch, point_stride);
                    add_patch_to_norms(&image, patch, SIDE, c0, height, image_norms);
                }
                list_pixels(&grad, patch, PATCH, pixels);
                for (index_t n = 0; n < ceil_div(width, TILE_N) * TILE_N; n += WIDTH) {
                    real *to = grads + n / TILE_N * panel_size + t * TILE_N + n % TILE_N;
                    const index_t at = n0 + n * (n < width), next = 2 * PATCH * grad.axis[1].stride;
                    BOTH_AXES(PATCH, SIDE, (__builtin_prefetch(pixels[i][j] + at + next), *(const unaligned_vec *)(pixels[i][j] + at)),
                              evaluate(PATCH, x, y), *(vec *)(to + (i * SIDE + j) * grad_stride) = y[j]);
                }
                add_patch_to_norms(&grad, patch, PATCH, n0, width, grad_norms);
            }
            const run_t run = {0, count};
            strip_t strip = {0, row_at, &run, &run + 1, ceil_div(width, TILE_N), panel_size, BLOCK_FILTERS, first == start,
                             {(char *)grads}, {(char *)points}};
            for (int point = 0; point < POINTS; point++)
                for (index_t c = 0; c < height; c += TILE_M) {
                    strip.lhs = points + point * point_stride + c;
                    microkernel(height - c, &strip, grads + point * grad_stride, acc + point * acc_stride + c * BLOCK_FILTERS);
                }
        }
        vec (*taps)[TAPS_PITCH / WIDTH] = (void *)grads;
        for (index_t c = 0; c < height; c++)
            for (index_t n = 0; n < width; n += WIDTH)
                BOTH_AXES(SIDE, 3, *(const vec *)(acc + (i * SIDE + j) * acc_stride + c * BLOCK_FILTERS + n) * (SCALE[i] * SCALE[j]),
                          output_transform(3, x, y), taps[c * 9 + i * 3 + j][n / WIDTH] = y[j]);
        const task_t own = {shape, image, grad, start, stop, c0, height, n0, width};
        i32_t rows[9 * BLOCK_CHANNELS];
        const index_t unbounded = list_unbounded(&own, (real *)taps, image_norms, grad_norms, rows, acc);
        if (unbounded) weight_grad_direct(microkernel, &own, rows, unbounded, (real *)taps, acc);
        transpose_block((const real *)taps, TAPS_PITCH, 9 * height, width,
                        result + ((split * shape.filters + n0) * shape.channels + c0) * 9, 9 * shape.channels);
        has_points = stop - start == step;
    }
}
