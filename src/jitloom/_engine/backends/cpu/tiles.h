/* Square tiles, for routines that give each lane a row, a signal or a matrix of its own.
 * The includer gives `element`, its vector `vec`, the integer vector `vec_bits`, and TYPED. */

#define UNROLLED _Pragma("GCC unroll 16")
#define vec_t element
#define load_vec TYPED(load)

/* tile[n] gets column n of `rows` rows that lie `pitch` apart. Spare lanes repeat the last row. */
INLINE void load_tile(vec *tile, const element *from, index_t pitch, index_t rows) TRANSPOSE(vec, vec_bits, tile, from, pitch, rows)

INLINE void store_lanes(element *to, vec x, index_t count) {
    if (count >= LANES) TYPED(store)(to, x);
    else TYPED(store_partial)(to, x, count);
}

/* The inverse of `load_tile`, for the first `columns`. It overwrites the tile. */
INLINE void store_tile(vec *tile, element *to, index_t pitch, index_t rows, index_t columns) {
    load_tile(tile, (const element *)tile, LANES, LANES);
    if (rows >= LANES && columns >= LANES) {
        UNROLLED for (int l = 0; l < LANES; l++) TYPED(store)(to + l * pitch, tile[l]);
        return;
    }
    vec spilled[LANES];
    UNROLLED for (int l = 0; l < LANES; l++) spilled[l] = tile[l];
    for (int l = 0; l < index_minimum(rows, LANES); l++) store_lanes(to + l * pitch, spilled[l], columns);
}
