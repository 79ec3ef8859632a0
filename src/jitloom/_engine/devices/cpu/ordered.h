/* Scans and sorts along rows. `element`, `running` and COMBINE or BEFORE come from the includer.
 * Arguments: the source, the result, and the length of a row. A task is one row. */

#ifdef COMBINE
INLINE void run_rows(const index_t *args, index_t begin, index_t end) {
    const index_t length = args[2];
    for (index_t row = begin; row < end; row++) {
        const element *from = (const element *)args[0] + row * length;
        element *to = (element *)args[1] + row * length;
        running total = to[0] = from[0];
        for (index_t n = 1; n < length; n++) to[n] = total = total COMBINE from[n];
    }
}
#else
/* NaN is the greatest. Ties go by position, which makes any sort of the positions stable. */
INLINE int less(element a, element b) { return a < b || (b != b && a == a); }
INLINE int precedes(const element *row, index_t a, index_t b) {
    return BEFORE(row[a], row[b]) || (!BEFORE(row[b], row[a]) && a < b);
}

INLINE void sift_down(const element *row, index_t *heap, index_t root, index_t count) {
    const index_t moving = heap[root];
    for (index_t child; (child = 2 * root + 1) < count; root = child) {
        child += child + 1 < count && precedes(row, heap[child], heap[child + 1]);
        if (!precedes(row, moving, heap[child])) break;
        heap[root] = heap[child];
    }
    heap[root] = moving;
}

#define SWAP(a, b) do { const index_t held = a; a = b; b = held; } while (0)

/* Quicksort, which falls back on a heap where the pivots have been poor or few items are left. */
static void sort_positions(const element *row, index_t *items, index_t count, int tries) {
    while (count > 8 && tries--) {
        index_t *last = items + count - 1, *middle = items + count / 2, below = 0;
        if (precedes(row, *middle, *items)) SWAP(*middle, *items);
        if (precedes(row, *last, *items)) SWAP(*last, *items);
        if (precedes(row, *middle, *last)) SWAP(*middle, *last);
        for (index_t n = 0; n < count - 1; n++) {
            const int goes_first = precedes(row, items[n], *last);
            SWAP(items[n], items[below]);
            below += goes_first;
        }
        SWAP(items[below], *last);
        sort_positions(row, items, below, tries);
        items += below + 1, count -= below + 1;
    }
    for (index_t root = count / 2; root-- > 0;) sift_down(row, items, root, count);
    while (count-- > 1) {
        SWAP(items[0], items[count]);
        sift_down(row, items, 0, count);
    }
}

INLINE void run_rows(const index_t *args, index_t begin, index_t end) {
    const index_t length = args[2];
    for (index_t row = begin; row < end; row++) {
        index_t *positions = (index_t *)args[1] + row * length;
        for (index_t n = 0; n < length; n++) positions[n] = n;
        sort_positions((const element *)args[0] + row * length, positions, length, 96);
    }
}
#endif
