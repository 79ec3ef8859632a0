/* Square tiles, for routines that give each lane a row, a signal or a matrix of its own.
 * The includer gives `element`, its vector `vec`, the integer vector `vec_bits`, and TYPED. */

#define UNROLLED _Pragma("GCC unroll 16")
#define ZIP(lane, from) (from) + (lane) / 2 + (lane) % 2 * LANES

INLINE void transpose_tile(vec *tile) {
    UNROLLED for (int round = 1; round < LANES; round *= 2) {
        vec zipped[LANES];
        UNROLLED for (int n = 0; n < LANES / 2; n++) {
            zipped[2 * n] = SHUFFLE(vec_bits, tile[n], tile[n + LANES / 2], OVER_LANES(ZIP, 0));
            zipped[2 * n + 1] = SHUFFLE(vec_bits, tile[n], tile[n + LANES / 2], OVER_LANES(ZIP, LANES / 2));
        }
        UNROLLED for (int n = 0; n < LANES; n++) tile[n] = zipped[n];
    }
}

/* tile[n] gets column n of `rows` rows that lie `pitch` apart. Spare lanes repeat the last row. */
INLINE void load_tile(vec *tile, const element *from, index_t pitch, index_t rows) {
    UNROLLED for (int l = 0; l < LANES; l++) tile[l] = TYPED(load)(from), from += l + 1 < rows ? pitch : 0;
    transpose_tile(tile);
}

INLINE void store_lanes(element *to, vec x, index_t count) {
    if (count >= LANES) TYPED(store)(to, x);
    else TYPED(store_partial)(to, x, count);
}

/* The inverse of `load_tile`, for the first `columns`. It overwrites the tile. */
INLINE void store_tile(vec *tile, element *to, index_t pitch, index_t rows, index_t columns) {
    transpose_tile(tile);
    if (rows >= LANES && columns >= LANES) {
        UNROLLED for (int l = 0; l < LANES; l++) TYPED(store)(to + l * pitch, tile[l]);
        return;
    }
    vec spilled[LANES];
    UNROLLED for (int l = 0; l < LANES; l++) spilled[l] = tile[l];
    for (int l = 0; l < index_minimum(rows, LANES); l++) store_lanes(to + l * pitch, spilled[l], columns);
}
