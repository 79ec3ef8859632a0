/* Rearranging the right factor into the panels that a tile streams through. */

typedef real four __attribute__((vector_size(4 * sizeof(real)), aligned(sizeof(real)), may_alias));

/* Four runs of four elements become four rows. */
INLINE void transpose_four(const real *c0, const real *c1, const real *c2, const real *c3, real *to, index_t pitch) {
    const four a = *(const four *)c0, b = *(const four *)c1, c = *(const four *)c2, d = *(const four *)c3;
    const four ab_low = {a[0], b[0], a[1], b[1]}, ab_high = {a[2], b[2], a[3], b[3]};
    const four cd_low = {c[0], d[0], c[1], d[1]}, cd_high = {c[2], d[2], c[3], d[3]};
    *(four *)to = (four){ab_low[0], ab_low[1], cd_low[0], cd_low[1]};
    *(four *)(to + pitch) = (four){ab_low[2], ab_low[3], cd_low[2], cd_low[3]};
    *(four *)(to + 2 * pitch) = (four){ab_high[0], ab_high[1], cd_high[0], cd_high[1]};
    *(four *)(to + 3 * pitch) = (four){ab_high[2], ab_high[3], cd_high[2], cd_high[3]};
}

/* Packs `steps` of the depth and `width` columns into panels[panel][k][column], `apart` from each other. */
static void pack_block(const real *from, axes_t columns, index_t n0, index_t width,
                       const index_t *depth_at, index_t steps, int along_depth, real *panels, index_t apart) {
    index_t column_at[width], runs = 0;
    list_offsets(columns, n0, width, column_at);
    while (runs < width && column_at[runs] == column_at[runs - runs % WIDTH] + runs % WIDTH) runs++;
    const index_t whole = runs / TILE_COLUMNS; /* the panels whose vectors each lie together */
    for (index_t k = 0; whole && k < steps; k++) {
        const real *line = from + depth_at[k], *later = from + depth_at[index_minimum(k + 4, steps - 1)];
        for (index_t p = 0; p < whole; p++) {
            __builtin_prefetch(later + column_at[p * TILE_COLUMNS]);
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                ((lane *)(panels + p * apart))[k * TILE_VECTORS + v] = *(const loose_lane *)(line + column_at[p * TILE_COLUMNS + v * WIDTH]);
        }
    }
    for (index_t n = whole * TILE_COLUMNS; n < width; n += TILE_COLUMNS) {
        const index_t filled = index_minimum(TILE_COLUMNS, width - n);
        real *to = panels + n / TILE_COLUMNS * apart;
        if (filled < TILE_COLUMNS) __builtin_memset(to, 0, steps * TILE_COLUMNS * sizeof(real));
        index_t c = 0;
        for (; c + 4 <= filled; c += 4) {
            const real *c0 = from + column_at[n + c], *c1 = from + column_at[n + c + 1];
            const real *c2 = from + column_at[n + c + 2], *c3 = from + column_at[n + c + 3];
            index_t k = 0;
            for (; along_depth && k + 4 <= steps; k += 4) {
                const index_t at = depth_at[k];
                __builtin_prefetch(from + column_at[index_minimum(n + c + 4 + k / 4 % 4, width - 1)] + at);
                transpose_four(c0 + at, c1 + at, c2 + at, c3 + at, to + k * TILE_COLUMNS + c, TILE_COLUMNS);
            }
            for (; k < steps; k++) {
                const index_t at = depth_at[k];
                *(four *)(to + k * TILE_COLUMNS + c) = (four){c0[at], c1[at], c2[at], c3[at]};
            }
        }
        for (; c < filled; c++)
            for (index_t k = 0; k < steps; k++) to[k * TILE_COLUMNS + c] = from[depth_at[k] + column_at[n + c]];
    }
}

/* to[column][row] = from[row][column] */
static void transpose_block(const real *from, index_t from_pitch, index_t rows, index_t columns, real *to, index_t pitch) {
    for (index_t n = 0; n < columns; n += 4) {
        index_t m = 0;
        for (; n + 4 <= columns && m + 4 <= rows; m += 4) {
            const real *at = from + m * from_pitch + n;
            transpose_four(at, at + from_pitch, at + 2 * from_pitch, at + 3 * from_pitch, to + n * pitch + m, pitch);
        }
        for (; m < rows; m++)
            for (index_t c = n; c < index_minimum(n + 4, columns); c++) to[c * pitch + m] = from[m * from_pitch + c];
    }
}
