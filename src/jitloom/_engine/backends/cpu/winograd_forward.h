/* A convolution, and the gradient of its input, by the transforms of winograd.h. */

typedef struct { const real *origin; index_t filter_stride, channel_stride, tap_strides[2]; } weights_t;

/* The filters' points lie as [panel][block of channels][point][channel][filter]. */
INLINE index_t points_apart(index_t channels) { return (index_minimum(channels, BLOCK_CHANNELS) + 1) * TILE_COLUMNS; }

/* A block's own taps lie as [tap][channel][filter]. Those of all blocks follow all points. */
typedef struct { norms_t norms[TILE_VECTORS]; real taps[]; } block_t;

INLINE block_t *block_at(const real *blocks, index_t channels, index_t number) {
    return (block_t *)(blocks + number * 9 * points_apart(channels));
}

/* One block of channels of the panel that starts at filter `first`. `taps` is room to work in. */
static void spread_panel(weights_t weights, index_t channels, index_t filters, index_t first, index_t c0,
                         real *points, block_t *block, lane taps[][3][3][TILE_VECTORS]) {
    const index_t by_filter[] = {filters, weights.filter_stride}, apart = points_apart(channels);
    const index_t by_tap[] = {channels, weights.channel_stride, 3, weights.tap_strides[0], 3, weights.tap_strides[1]};
    const index_t count = index_minimum(BLOCK_CHANNELS, channels - c0);
    index_t tap_at[9 * BLOCK_CHANNELS];
    const int is_dense = list_offsets((axes_t){3, 9 * channels, by_tap}, 9 * c0, 9 * count, tap_at);
    pack_block(weights.origin, (axes_t){1, filters, by_filter}, first, index_minimum(TILE_COLUMNS, filters - first),
               tap_at, 9 * count, is_dense, (real *)taps, 0);
    for (index_t c = 0; c < count; c++)
        for (int v = 0; v < TILE_VECTORS; v++, points += WIDTH)
            BOTH_AXES(3, SIDE, taps[c][i][j][v], evaluate_scaled(x, y), *(lane *)(points + (i * SIDE + j) * apart) = y[j]);
    norms_t norms[TILE_VECTORS] = {0};
    lane *to = (lane *)block->taps;
    ROLLED for (int tap = 0; tap < 9; tap++)
        for (index_t c = 0; c < count; c++)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) include(norms + v, *to++ = taps[c][tap / 3][tap % 3][v]);
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) block->norms[v] = norms[v];
}

/* Arguments: the result, channels, filters, weights_t. A task is one `spread_panel`. */
INLINE void spread_filters(const index_t *args, index_t begin, index_t end, void *scratch) {
    real *spread = (real *)*args++;
    const index_t channels = *args++, filters = *args++, down = ceil_div(channels, BLOCK_CHANNELS);
    const index_t size = POINTS * points_apart(channels);
    const real *blocks = spread + ceil_div(filters, TILE_COLUMNS) * down * size;
    const weights_t weights = TAKE(weights_t, args);
    for (index_t task = begin; task < end; task++) {
        spread_panel(weights, channels, filters, task / down * TILE_COLUMNS, task % down * BLOCK_CHANNELS,
                     scratch, block_at(blocks, channels, task), (void *)((real *)scratch + size));
        __builtin_memcpy(spread + task * size, scratch, size * sizeof(real));
    }
}

/* A pixel's greatest absolute value in one block of channels, and where a tap has that channel. */
typedef struct { real value; i32_t offset; } peak_t;
typedef struct { patch_t place; real norm; peak_t peaks[MOST_CHANNELS / BLOCK_CHANNELS][POINTS]; } survey_t;

INLINE peak_t survey_pixel(const real *pixel, const index_t count, norms_t *norms) {
    lane most = {0};
    norms_t own = {0};
    UNROLLED for (i32_t c = 0; c < count; c += WIDTH) {
        const lane x = load_before(pixel, c, count);
        include(&own, x);
        most = greater(most, keyed(x, *(const lane_bits *)LANE_NUMBERS + c));
    }
    merge(norms, own);
    const i32_t key = greatest_bits(most);
    /* The place of a zero may lie beyond the channels. */
    return (peak_t){value_of(key)[0], index_minimum(key & PLACE_BITS, count - 1) * TILE_COLUMNS};
}

static void survey_patch(const image_t *image, patch_t patch, index_t channels, survey_t *survey) {
    const real *pixels[SIDE][SIDE];
    norms_t norms = {0};
    list_pixels(image, patch, SIDE, pixels);
    for (index_t c0 = 0; c0 < channels; c0 += BLOCK_CHANNELS) {
        peak_t *peaks = survey->peaks[c0 / BLOCK_CHANNELS];
        const real **pixel = pixels[0];
        if (channels - c0 >= BLOCK_CHANNELS)
            ROLLED for (int n = 0; n < POINTS; n++) peaks[n] = survey_pixel(pixel[n] + c0, BLOCK_CHANNELS, &norms);
        else
            ROLLED for (int n = 0; n < POINTS; n++) peaks[n] = survey_pixel(pixel[n] + c0, channels - c0, &norms);
    }
    survey->place = patch, survey->norm = norm_of_all(norms);
}

/* A pixel whose results in one panel have yet to be shown accurate. */
typedef struct { lane surplus[TILE_VECTORS]; const peak_t *window; index_t number; } open_t;

/* Adds the products of three peaks with their taps, and puts the pixel at `to` if it stays open.
 * That is hard to predict, so nothing branches on it. */
INLINE open_t *credit(open_t pixel, const peak_t *peaks, const real *taps, index_t steps, open_t *to) {
    lane_bits signs = {0};
    UNROLLED for (int n = 0; n < 3; n++) {
        const lane *row = (const lane *)(taps + n * steps * TILE_COLUMNS + peaks[n].offset);
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) pixel.surplus[v] = FMA(SPLAT(peaks[n].value), absolute(row[v]), pixel.surplus[v]);
    }
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) signs |= (lane_bits)(to->surplus[v] = pixel.surplus[v]);
    to->window = pixel.window, to->number = pixel.number;
    return to + has_negative(signs);
}

/* Lists in `numbers` the pixels of `count` patches that must be summed plainly for one panel. */
static index_t list_unbounded(shape_t shape, const survey_t *surveys, index_t count, const real *blocks, const real *results,
                              open_t *open, i32_t *numbers) {
    lane norms[TILE_VECTORS], total = {0};
    for (int v = 0; v < TILE_VECTORS; v++) {
        norms_t all = {0};
        for (index_t d = 0; d * BLOCK_CHANNELS < shape.channels; d++) merge(&all, block_at(blocks, shape.channels, d)->norms[v]);
        total += norms[v] = norm_by_lane(&all);
    }
    const real all_norms = total_of(total);
    index_t found = 0, steps = index_minimum(BLOCK_CHANNELS, shape.channels);
    const real *middle = block_at(blocks, shape.channels, 0)->taps + 3 * steps * TILE_COLUMNS; /* seldom meets padding */
    open_t *end = open;
    for (index_t t = 0; t < count; t++) {
        const survey_t *survey = surveys + t;
        const real norm = survey->norm;
        const int height = index_minimum(PATCH, shape.height - survey->place.top), width = index_minimum(PATCH, shape.width - survey->place.left);
        for (int i = 0; i < height; i++)
            for (int j = 0; j < width; j++) {
                open_t pixel;
                pixel.window = survey->peaks[0] + i * SIDE + j, pixel.number = (t * PATCH + i) * PATCH + j;
                const lane *own = (const lane *)(results + pixel.number * BLOCK_FILTERS);
                UNROLLED for (int v = 0; v < TILE_VECTORS; v++) pixel.surplus[v] = surplus_of(own[v], norms[v], norm);
                if (all_norms + norm >= 0) end = credit(pixel, pixel.window + SIDE, middle, steps, end);
                else numbers[found++] = pixel.number;
            }
    }
    for (index_t turn = 1; end > open && turn / 3 * BLOCK_CHANNELS < shape.channels; turn++) {
        const index_t d = turn / 3, row = (turn + 1) % 3;
        steps = index_minimum(BLOCK_CHANNELS, shape.channels - d * BLOCK_CHANNELS);
        const real *taps = block_at(blocks, shape.channels, d)->taps + 3 * row * steps * TILE_COLUMNS;
        const open_t *stop = end;
        end = open;
        for (const open_t *each = open; each < stop; each++) end = credit(*each, each->window + d * POINTS + row * SIDE, taps, steps, end);
    }
    while (open < end) numbers[found++] = open++->number;
    return found;
}

/* `windows` has room for a strip of one block, and `sums` for a row of each pixel. */
static void convolve_plainly(const image_t *image, index_t channels, const real *blocks, const survey_t *surveys,
                             const i32_t *numbers, index_t count, real *windows, real *sums, real *results) {
    index_t row_at[TILE_ROWS];
    for (index_t c0 = 0; c0 < channels; c0 += BLOCK_CHANNELS) {
        const index_t steps = index_minimum(BLOCK_CHANNELS, channels - c0);
        const run_t run = {0, 9 * steps};
        const strip_t strip = {windows, row_at, &run, &run + 1, 1, 0, TILE_COLUMNS, c0 == 0, {(char *)windows}, {(char *)windows}};
        for (index_t first = 0; first < count; first += TILE_ROWS) {
            const index_t rows = index_minimum(TILE_ROWS, count - first);
            for (index_t r = 0; r < TILE_ROWS; r++) row_at[r] = index_minimum(r, rows - 1) * 9 * steps;
            for (index_t r = 0; r < rows; r++) {
                const i32_t number = numbers[first + r];
                patch_t at = surveys[number / (PATCH * PATCH)].place;
                at.top += number / PATCH % PATCH, at.left += number % PATCH;
                ROLLED for (int tap = 0; tap < 9; tap++)
                    __builtin_memcpy(windows + row_at[r] + tap * steps, pixel_at(image, at.sample, at.top + tap / 3, at.left + tap % 3) + c0,
                                     steps * sizeof(real));
            }
            multiply_tile(rows, &strip, block_at(blocks, channels, c0 / BLOCK_CHANNELS)->taps, sums + first * TILE_COLUMNS);
        }
    }
    for (index_t n = 0; n < count; n++) __builtin_memcpy(results + numbers[n] * BLOCK_FILTERS, sums + n * TILE_COLUMNS, TILE_COLUMNS * sizeof(real));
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
    real *own_blocks = own_panels + POINTS * panel_size, *room = own_blocks + down * 9 * panel_size;
    real (*results)[PATCH][PATCH][BLOCK_FILTERS] = (void *)(room + 9 * BLOCK_CHANNELS * TILE_COLUMNS);
    open_t *open = (void *)(results + block);
    survey_t *surveys = (void *)(open + block * PATCH * PATCH);
    i32_t *numbers = (void *)(surveys + block);
    const index_t all_points = ceil_div(shape.filters, TILE_COLUMNS) * down * POINTS * panel_size;
    index_t row_at[TILE_ROWS];
    for (index_t r = 0; r < TILE_ROWS; r++) row_at[r] = r * pitch;

    for (index_t task = begin; task < end; task++) {
        const index_t first = task / across * block, count = index_minimum(block, patches - first);
        const index_t n0 = task % across * BLOCK_FILTERS, width = index_minimum(BLOCK_FILTERS, shape.filters - n0);
        const int has_points = n0 && task > begin; /* from the task before */
        for (index_t t = 0; !has_points && t < count + count % 2; t++) {
            const patch_t patch = patch_at(shape, first + t - (t == count));
            for (index_t c0 = 0; c0 < shape.channels; c0 += BLOCK_CHANNELS)
                spread_patch(&image, patch, c0, index_minimum(c0 + BLOCK_CHANNELS, shape.channels),
                             points + c0 / BLOCK_CHANNELS * POINTS * apart + t * pitch, apart);
            survey_patch(&image, patch, shape.channels, surveys + t);
        }
        for (index_t n = 0; n < width; n += TILE_COLUMNS) {
            const real *blocks = spread ? (real *)block_at(spread + all_points, shape.channels, (n0 + n) / TILE_COLUMNS * down) : own_blocks;
            for (index_t d = 0; d < down; d++) {
                const real *panel = spread ? spread + ((n0 + n) / TILE_COLUMNS * down + d) * POINTS * panel_size : own_panels;
                const index_t steps = index_minimum(BLOCK_CHANNELS, shape.channels - d * BLOCK_CHANNELS);
                const run_t run = {0, steps};
                strip_t strip = {0, row_at, &run, &run + 1, 1, 0, TILE_COLUMNS, d == 0, {0, pace_for(count)}, {0, TILE_ROWS * GROUP * sizeof(real)}};
                if (!spread)
                    spread_panel(weights, shape.channels, shape.filters, n0 + n, d * BLOCK_CHANNELS,
                                 own_panels, block_at(own_blocks, shape.channels, d), (void *)room);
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
                BOTH_AXES(SIDE, PATCH, *(const lane *)(sums + (i * SIDE + j) * sums_apart + at), moments(PATCH, x, y),
                          *(lane *)(to + (i * PATCH + j) * BLOCK_FILTERS) = y[j]);
            }
            real *own = results[0][0][0] + n;
            const index_t unbounded = list_unbounded(shape, surveys, count, blocks, own, open, numbers);
            if (unbounded) convolve_plainly(&image, shape.channels, blocks, surveys, numbers, unbounded, room, sums, own);
        }
        for (index_t t = 0; t < count; t++) {
            const patch_t patch = surveys[t].place;
            for (index_t i = 0; i < PATCH && patch.top + i < shape.height; i++)
                deliver(&sink, results[t][i][0], BLOCK_FILTERS, 0, (patch.sample * shape.height + patch.top + i) * shape.width + patch.left,
                        index_minimum(PATCH, shape.width - patch.left), n0, width);
        }
    }
}
