/* A convolution, and the gradient of its input, by the transforms of winograd.h. */

typedef struct { const real *origin; index_t filter_stride, channel_stride, tap_strides[2]; } weights_t;

/* The filters' points lie as [panel][block of channels][point][channel][filter]. */
INLINE index_t filter_point_stride(index_t channels) { return (index_minimum(channels, BLOCK_CHANNELS) + 1) * TILE_N; }

/* A block's own taps lie as [tap][channel][filter]. Those of all blocks follow all points. */
typedef struct { norms_t norms[TILE_VECTORS]; real taps[]; } block_t;

INLINE block_t *block_at(const real *blocks, index_t channels, index_t number) {
    return (block_t *)(blocks + number * 9 * filter_point_stride(channels));
}

/* One block of channels of the panel that starts at filter `first`. `taps` is a workspace. */
static void pack_taps(weights_t weights, index_t channels, index_t filters, index_t first, index_t c0, block_t *block, vec taps[][9][TILE_VECTORS]) {
    const index_t by_filter[] = {filters, weights.filter_stride};
    const index_t by_tap[] = {channels, weights.channel_stride, 3, weights.tap_strides[0], 3, weights.tap_strides[1]};
    const index_t count = index_minimum(BLOCK_CHANNELS, channels - c0);
    index_t tap_at[9 * BLOCK_CHANNELS];
    const int is_dense = list_offsets((axes_t){3, 9 * channels, by_tap}, 9 * c0, 9 * count, tap_at);
    pack_block(weights.origin, (axes_t){1, filters, by_filter}, first, index_minimum(TILE_N, filters - first),
               tap_at, 9 * count, is_dense, (real *)taps, 0);
    norms_t norms[TILE_VECTORS] = {0};
    vec *to = (vec *)block->taps;
    ROLLED for (int tap = 0; tap < 9; tap++)
        for (index_t c = 0; c < count; c++)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) add_to_norms(norms + v, *to++ = taps[c][tap][v]);
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) block->norms[v] = norms[v];
}

/* One row of the points of a block of `count` channels. A row is few enough to stay in cache. */
static void transform_taps(const block_t *block, index_t count, int row, real *points, index_t point_stride) {
    const index_t tap = count * TILE_VECTORS;
    const int is_inner = row > 0 && row < SIDE - 1;
    const real at = !is_inner ? 0 : row % 2 ? AT[row / 2] : -AT[row / 2 - 1];
    const vec *from = (const vec *)block->taps + (row == SIDE - 1) * 6 * tap, scale = SPLAT(SCALE[row]);
    for (const vec *end = from + tap; from < end; from++, points += WIDTH) {
        vec x[3], y[SIDE];
        UNROLLED for (int j = 0; j < 3; j++) x[j] = from[j * tap];
        if (is_inner)
            UNROLLED for (int j = 0; j < 3; j++) x[j] = FMA(SPLAT(at), from[(3 + j) * tap], FMA(SPLAT(at * at), from[(6 + j) * tap], x[j]));
        UNROLLED for (int j = 0; j < 3; j++) x[j] *= scale;
        filter_transform(x, y);
        UNROLLED for (int j = 0; j < SIDE; j++) *(vec *)(points + j * point_stride) = y[j];
    }
}

/* Arguments: the result, whether it has the points too, channels, filters, weights_t. A task is one block. */
INLINE void transform_filters(const index_t *args, index_t begin, index_t end, void *scratch) {
    real *transformed = (real *)*args++;
    const index_t has_points = *args++, channels = *args++, filters = *args++, down = ceil_div(channels, BLOCK_CHANNELS);
    const index_t point_stride = filter_point_stride(channels), size = has_points * POINTS * point_stride;
    const real *blocks = transformed + ceil_div(filters, TILE_N) * down * size;
    const weights_t weights = READ(weights_t, args);
    for (index_t task = begin; task < end; task++) {
        const index_t c0 = task % down * BLOCK_CHANNELS;
        block_t *block = block_at(blocks, channels, task);
        pack_taps(weights, channels, filters, task / down * TILE_N, c0, block, scratch);
        for (int row = 0; has_points && row < SIDE; row++)
            transform_taps(block, index_minimum(BLOCK_CHANNELS, channels - c0), row, transformed + task * size + row * SIDE * point_stride, point_stride);
    }
}

/* A pixel's greatest absolute value in one block of channels, and where a tap has that channel. */
typedef struct { real value; i32_t offset; } peak_t;
typedef struct { patch_t place; real norm; peak_t peaks[MAX_CHANNELS / BLOCK_CHANNELS][POINTS]; } stats_t;

INLINE peak_t pixel_peak(const real *pixel, const index_t count, norms_t *norms) {
    vec peak = {0};
    norms_t own = {0};
    UNROLLED for (i32_t c = 0; c < count; c += WIDTH) {
        const vec x = load_partial(pixel, c, count);
        add_to_norms(&own, x);
        peak = vec_max(peak, keyed(x, *(const vec_bits *)LANE_NUMBERS + c));
    }
    merge_norms(norms, own);
    const i32_t key = horizontal_max(peak);
    /* The index of a zero may lie beyond the channels. */
    return (peak_t){value_of(key)[0], index_minimum(key & INDEX_MASK, count - 1) * TILE_N};
}

static void measure_patch(const image_t *image, patch_t patch, index_t channels, stats_t *stats) {
    const real *pixels[SIDE][SIDE];
    norms_t norms = {0};
    list_pixels(image, patch, SIDE, pixels);
    for (index_t c0 = 0; c0 < channels; c0 += BLOCK_CHANNELS) {
        peak_t *peaks = stats->peaks[c0 / BLOCK_CHANNELS];
        const real **pixel = pixels[0];
        if (channels - c0 >= BLOCK_CHANNELS)
            ROLLED for (int n = 0; n < POINTS; n++) peaks[n] = pixel_peak(pixel[n] + c0, BLOCK_CHANNELS, &norms);
        else
            ROLLED for (int n = 0; n < POINTS; n++) peaks[n] = pixel_peak(pixel[n] + c0, channels - c0, &norms);
    }
    stats->place = patch, stats->norm = norm_of_all(norms);
}

/* A pixel whose results in one panel have yet to be shown accurate. */
typedef struct { vec margin[TILE_VECTORS]; const peak_t *window; index_t number; } unproven_t;

/* Adds the products of three peaks with their taps, and puts the pixel at `to` if it stays unproven.
 * That is hard to predict, so nothing branches on it. */
INLINE unproven_t *tighten_bound(unproven_t pixel, const peak_t *peaks, const real *taps, index_t steps, unproven_t *to) {
    vec_bits signs = {0};
    UNROLLED for (int n = 0; n < 3; n++) {
        const vec *row = (const vec *)(taps + n * steps * TILE_N + peaks[n].offset);
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) pixel.margin[v] = FMA(SPLAT(peaks[n].value), vec_abs(row[v]), pixel.margin[v]);
    }
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) signs |= (vec_bits)(to->margin[v] = pixel.margin[v]);
    to->window = pixel.window, to->number = pixel.number;
    return to + has_negative(signs);
}

/* Lists in `numbers` the pixels of `count` patches that must be summed directly for one panel. */
static index_t list_unbounded(shape_t shape, const stats_t *patch_stats, index_t count, const real *blocks, const real *results,
                              unproven_t *unproven, i32_t *numbers) {
    vec norms[TILE_VECTORS], total = {0};
    for (int v = 0; v < TILE_VECTORS; v++) {
        norms_t all = {0};
        for (index_t d = 0; d * BLOCK_CHANNELS < shape.channels; d++) merge_norms(&all, block_at(blocks, shape.channels, d)->norms[v]);
        total += norms[v] = norm_by_lane(&all);
    }
    const real all_norms = horizontal_sum(total);
    index_t found = 0, steps = index_minimum(BLOCK_CHANNELS, shape.channels);
    const real *middle = block_at(blocks, shape.channels, 0)->taps + 3 * steps * TILE_N; /* seldom meets padding */
    unproven_t *end = unproven;
    for (index_t t = 0; t < count; t++) {
        const stats_t *stats = patch_stats + t;
        const real norm = stats->norm;
        const int height = index_minimum(PATCH, shape.height - stats->place.top), width = index_minimum(PATCH, shape.width - stats->place.left);
        for (int i = 0; i < height; i++)
            for (int j = 0; j < width; j++) {
                unproven_t pixel;
                pixel.window = stats->peaks[0] + i * SIDE + j, pixel.number = (t * PATCH + i) * PATCH + j;
                const vec *own = (const vec *)(results + pixel.number * BLOCK_FILTERS);
                UNROLLED for (int v = 0; v < TILE_VECTORS; v++) pixel.margin[v] = initial_margin(own[v], norms[v], norm);
                if (all_norms + norm >= 0) end = tighten_bound(pixel, pixel.window + SIDE, middle, steps, end);
                else numbers[found++] = pixel.number;
            }
    }
    for (index_t pass = 1; end > unproven && pass / 3 * BLOCK_CHANNELS < shape.channels; pass++) {
        const index_t d = pass / 3, row = (pass + 1) % 3;
        steps = index_minimum(BLOCK_CHANNELS, shape.channels - d * BLOCK_CHANNELS);
        const real *taps = block_at(blocks, shape.channels, d)->taps + 3 * row * steps * TILE_N;
        const unproven_t *stop = end;
        end = unproven;
        for (const unproven_t *each = unproven; each < stop; each++) end = tighten_bound(*each, each->window + d * POINTS + row * SIDE, taps, steps, end);
    }
    while (unproven < end) numbers[found++] = unproven++->number;
    return found;
}

/* `windows` has room for a strip of one block, and `acc` for a row of each pixel. */
static void conv_direct(microkernel_t *microkernel, int skips_padding, const image_t *image, index_t channels, const real *blocks, const stats_t *patch_stats,
                        const i32_t *numbers, index_t count, real *windows, real *acc, real *results) {
    index_t row_at[TILE_M];
    for (index_t c0 = 0; c0 < channels; c0 += BLOCK_CHANNELS) {
        const index_t steps = index_minimum(BLOCK_CHANNELS, channels - c0);
        const run_t run = {0, 9 * steps};
        const strip_t strip = {windows, row_at, &run, &run + 1, 1, 0, TILE_N, c0 == 0, {(char *)windows}, {(char *)windows}};
        for (index_t first = 0; first < count; first += TILE_M) {
            const index_t rows = index_minimum(TILE_M, count - first);
            for (index_t r = 0; r < TILE_M; r++) row_at[r] = index_minimum(r, rows - 1) * 9 * steps;
            for (index_t r = 0; r < rows; r++) {
                const i32_t number = numbers[first + r];
                patch_t at = patch_stats[number / (PATCH * PATCH)].place;
                at.top += number / PATCH % PATCH, at.left += number % PATCH;
                ROLLED for (int tap = 0; tap < 9; tap++) {
                    const real *pixel = pixel_at(image, at.sample, at.top + tap / 3, at.left + tap % 3);
                    real *to = __builtin_memcpy(windows + row_at[r] + tap * steps, pixel + c0, steps * sizeof(real));
                    for (index_t c = 0; skips_padding && c < steps; c++) to[c] = pixel == ZEROS ? -0.0f : to[c] + 0.0f;
                }
            }
            const real *taps = block_at(blocks, channels, c0 / BLOCK_CHANNELS)->taps;
            if (skips_padding) multiply_skipping_padding(1, rows, &strip, taps, acc + first * TILE_N);
            else microkernel(rows, &strip, taps, acc + first * TILE_N);
        }
    }
    for (index_t n = 0; n < count; n++) __builtin_memcpy(results + numbers[n] * BLOCK_FILTERS, acc + n * TILE_N, TILE_N * sizeof(real));
}

/* Arguments: the micro-kernel, the transformed filters or 0, result, epilogue, patches in a block, whether
 * the image skips its padding, whether those filters have their points, the parts in a task, shape_t, image_t,
 * weights_t, and then the epilogue's own. A part is a block of patches and BLOCK_FILTERS filters. */
INLINE void winograd_conv(const index_t *args, index_t begin, index_t end, void *scratch) {
    microkernel_t *const microkernel = (microkernel_t *)*args++;
    const real *transformed = (const real *)args[0];
    output_t output = {(real *)args[1], (epilogue_t *)args[2]};
    const index_t block = args[3], skips_padding = args[4], has_filter_points = transformed && args[5], parts = args[6];
    args += 7;
    const shape_t shape = READ(shape_t, args);
    const image_t image = READ(image_t, args);
    const weights_t weights = READ(weights_t, args);
    output.args = args, output.columns = shape.filters;

    const index_t patches = count_patches(shape), across = ceil_div(shape.filters, BLOCK_FILTERS);
    const index_t down = ceil_div(shape.channels, BLOCK_CHANNELS), panel_size = filter_point_stride(shape.channels);
    const index_t pitch = ceil_div(index_minimum(shape.channels, BLOCK_CHANNELS), LINE) * LINE;
    const index_t point_stride = block * pitch | LINE, acc_stride = block * TILE_N | LINE;
    real *points = scratch, *acc = points + down * POINTS * point_stride, *own_panels = acc + POINTS * acc_stride;
    real *own_blocks = own_panels + SIDE * panel_size, *workspace = own_blocks + down * 9 * panel_size;
    real (*results)[PATCH][PATCH][BLOCK_FILTERS] = (void *)(workspace + 9 * BLOCK_CHANNELS * TILE_N);
    unproven_t *unproven = (void *)(results + block);
    stats_t *patch_stats = (void *)(unproven + block * PATCH * PATCH);
    i32_t *numbers = (void *)(patch_stats + block);
    const index_t all_points = has_filter_points * ceil_div(shape.filters, TILE_N) * down * POINTS * panel_size;
    index_t row_at[TILE_M];
    for (index_t r = 0; r < TILE_M; r++) row_at[r] = r * pitch;

    begin *= parts, end = index_minimum(end * parts, ceil_div(patches, block) * across);
    for (index_t task = begin; task < end; task++) {
        const index_t first = task / across * block, count = index_minimum(block, patches - first);
        const index_t n0 = task % across * BLOCK_FILTERS, width = index_minimum(BLOCK_FILTERS, shape.filters - n0);
        const int has_points = n0 && task > begin; /* from the task before */
        for (index_t t = 0; !has_points && t < count + count % 2; t++) {
            const patch_t patch = patch_at(shape, first + t - (t == count));
            for (index_t c0 = 0; c0 < shape.channels; c0 += BLOCK_CHANNELS)
                transform_patch(&image, patch, c0, index_minimum(c0 + BLOCK_CHANNELS, shape.channels),
                                points + c0 / BLOCK_CHANNELS * POINTS * point_stride + t * pitch, point_stride);
            measure_patch(&image, patch, shape.channels, patch_stats + t);
        }
        for (index_t n = 0; n < width; n += TILE_N) {
            const real *blocks = transformed ? (real *)block_at(transformed + all_points, shape.channels, (n0 + n) / TILE_N * down) : own_blocks;
            for (index_t d = 0; d < down; d++) {
                const index_t steps = index_minimum(BLOCK_CHANNELS, shape.channels - d * BLOCK_CHANNELS);
                const run_t run = {0, steps};
                block_t *const taps = block_at(blocks, shape.channels, d);
                const real *panel = transformed + ((n0 + n) / TILE_N * down + d) * POINTS * panel_size;
                /* What comes from memory is the next point's panel, or else the next block's taps. */
                const index_t advance = has_filter_points ? prefetch_advance(count) : ceil_div(9 * prefetch_advance(count), POINTS);
                strip_t strip = {0, row_at, &run, &run + 1, 1, 0, TILE_N, d == 0, {0, advance}, {0, TILE_M * K_UNROLL * sizeof(real)}};
                if (!transformed) pack_taps(weights, shape.channels, shape.filters, n0 + n, d * BLOCK_CHANNELS, taps, (void *)workspace);
                for (int point = 0; point < POINTS; point++, panel += panel_size) {
                    if (!has_filter_points && point % SIDE == 0) transform_taps(taps, steps, point / SIDE, own_panels, panel_size), panel = own_panels;
                    const real *next = has_filter_points ? panel + panel_size : (real *)taps + (POINTS + point) * 9 * panel_size / POINTS;
                    for (index_t t = 0; t < count; t += TILE_M) {
                        strip.lhs = points + (d * POINTS + point) * point_stride + t * pitch;
                        strip.lhs_prefetch.at = (const char *)(strip.lhs + point_stride);
                        prefetch_panel(&strip, next, t, steps);
                        microkernel(count - t, &strip, panel, acc + point * acc_stride + t * TILE_N);
                    }
                }
            }
            for (index_t at = 0; at < count * TILE_N; at += WIDTH) {
                real *to = results[at / TILE_N][0][0] + n + at % TILE_N;
                BOTH_AXES(SIDE, PATCH, *(const vec *)(acc + (i * SIDE + j) * acc_stride + at), output_transform(PATCH, x, y),
                          *(vec *)(to + (i * PATCH + j) * BLOCK_FILTERS) = y[j]);
            }
            real *own = results[0][0][0] + n;
            const index_t unbounded = list_unbounded(shape, patch_stats, count, blocks, own, unproven, numbers);
            for (int again = 0; unbounded && again <= skips_padding; again++)
                if (!again || has_nan(acc, TILE_N, unbounded, TILE_N))
                    conv_direct(microkernel, again, &image, shape.channels, blocks, patch_stats, numbers, unbounded, workspace, acc, own);
        }
        for (index_t t = 0; t < count; t++) {
            const patch_t patch = patch_stats[t].place;
            for (index_t i = 0; i < PATCH && patch.top + i < shape.height; i++)
                store_block(&output, results[t][i][0], BLOCK_FILTERS, 0, (patch.sample * shape.height + patch.top + i) * shape.width + patch.left,
                            index_minimum(PATCH, shape.width - patch.left), n0, width);
        }
    }
}
