/* Arithmetic on indices, for C and CUDA alike. INLINE, index_t and uindex_t come from the includer. */

/* These four take a positive divisor; the first two also a dividend that is not negative. */
INLINE index_t unsigned_floordiv(index_t a, index_t b) { return (uindex_t)a / (uindex_t)b; }
INLINE index_t unsigned_mod(index_t a, index_t b) { return (uindex_t)a % (uindex_t)b; }
INLINE index_t index_floordiv(index_t a, index_t b) { return a / b - (a % b < 0); }
INLINE index_t index_mod(index_t a, index_t b) { return a % b + (a % b < 0 ? b : 0); }

INLINE index_t index_quotient(index_t a, index_t b) { return b == 0 ? 0 : b == -1 ? -a : a / b; }
INLINE index_t index_minimum(index_t a, index_t b) { return a < b ? a : b; }
INLINE index_t index_maximum(index_t a, index_t b) { return a > b ? a : b; }
