/* Prefix reductions and argsorts along rows. The includer gives `element`, and either `accumulator`
 * and COMBINE or `sort_key`, IS_FLOAT and IS_DESCENDING.
 * Arguments: the source, the result, the length of a row and, for a sort, the first and the last of
 * the positions that must be sorted. A task is one row. */

#ifdef COMBINE
INLINE void row_op(const index_t *args, index_t begin, index_t end) {
    const index_t length = args[2];
    for (index_t row = begin; row < end; row++) {
        const element *from = (const element *)args[0] + row * length;
        element *to = (element *)args[1] + row * length;
        accumulator acc = to[0] = from[0];
        for (index_t n = 1; n < length; n++) to[n] = acc = acc COMBINE from[n];
    }
}
#else
/* Keys compare as their elements are to be sorted. NaN is the greatest, and both zeros are alike. */
INLINE sort_key key_of(element x) {
    const sort_key top = (sort_key)1 << (8 * sizeof(sort_key) - 1);
#if IS_FLOAT
    const sort_key bits = (union { element x; sort_key bits; }){x + 0}.bits;
    const sort_key key = x != x ? (sort_key)-1 : bits ^ (top | -(bits >> (8 * sizeof bits - 1)));
#else
    const sort_key key = (element)-1 < 0 ? (sort_key)x ^ top : x;
#endif
    return IS_DESCENDING ? ~key : key;
}

/* An item is a position. Where the keys of a row leave room, it has its key above it, and `row` is
 * not given. Ties go by position, which makes any sort of the items stable. */
INLINE int precedes(const element *row, u64_t a, u64_t b) {
    if (!row) return a < b;
    const sort_key left = key_of(row[a]), right = key_of(row[b]);
    return (left < right) | ((left == right) & (a < b));
}

#define SWAP(a, b) do { const u64_t held = a; a = b; b = held; } while (0)
#define SMALL_SORT 12
#define MAX_DEPTH 96

INLINE void compare_exchange(const element *row, u64_t *a, u64_t *b) {
    const u64_t exchange = (*a ^ *b) & -(u64_t)precedes(row, *b, *a);
    *a ^= exchange, *b ^= exchange;
}

INLINE void sift_down(const element *row, u64_t *heap, index_t root, index_t count) {
    const u64_t moving = heap[root];
    for (index_t child; (child = 2 * root + 1) < count; root = child) {
        child += child + 1 < count && precedes(row, heap[child], heap[child + 1]);
        if (!precedes(row, moving, heap[child])) break;
        heap[root] = heap[child];
    }
    heap[root] = moving;
}

static void heap_sort(const element *row, u64_t *items, index_t count) {
    for (index_t root = count / 2; root-- > 0;) sift_down(row, items, root, count);
    while (count-- > 1) {
        SWAP(items[0], items[count]);
        sift_down(row, items, 0, count);
    }
}

INLINE void odd_even_sort(const element *row, u64_t *items, index_t count) {
    for (index_t round = 0; round < count; round++)
        for (index_t n = round & 1; n + 1 < count; n += 2) compare_exchange(row, items + n, items + n + 1);
}

/* Gives the place of the pivot, which is the median of three. No branch depends on a comparison. */
INLINE index_t partition(const element *row, u64_t *items, index_t count) {
    u64_t *end = items + count - 1, *low = items + count / 4, *high = end - count / 4;
    SWAP(items[count / 2], *end);
    compare_exchange(row, low, end), compare_exchange(row, end, high), compare_exchange(row, low, end);
    const u64_t pivot = *end;
    index_t below = 0;
    for (index_t n = 0; n < count - 1; n++) {
        const u64_t item = items[n];
        items[n] = items[below], items[below] = item;
        below += precedes(row, item, pivot);
    }
    SWAP(items[below], *end);
    return below;
}

/* Quicksort of the ranges that overlap [first, last]. Where the pivots are poor, heapsort takes over. */
INLINE void partial_introsort(const element *row, u64_t *items, index_t count, index_t first, index_t last) {
    typedef struct { index_t start, count, depth; } range_t;
    range_t stack[MAX_DEPTH + 1];
    stack[0] = (range_t){0, count, 0};
    for (int left = 1; left > 0;) {
        const range_t range = stack[--left];
        if (range.start > last || range.start + range.count <= first) continue;
        if (range.count <= SMALL_SORT) odd_even_sort(row, items + range.start, range.count);
        else if (range.depth == MAX_DEPTH) heap_sort(row, items + range.start, range.count);
        else {
            const index_t below = partition(row, items + range.start, range.count);
            stack[left++] = (range_t){range.start + below + 1, range.count - below - 1, range.depth + 1};
            stack[left++] = (range_t){range.start, below, range.depth + 1};
        }
    }
}

INLINE void row_op(const index_t *args, index_t begin, index_t end) {
    const index_t length = args[2], position_bits = 64 - __builtin_clzll(length);
    for (index_t number = begin; number < end; number++) {
        const element *row = (const element *)args[0] + number * length;
        u64_t *items = (u64_t *)args[1] + number * length;
        u64_t min_key = -1, max_key = 0;
        for (index_t n = 0; n < length; n++) {
            items[n] = key_of(row[n]);
            min_key = items[n] < min_key ? items[n] : min_key, max_key = items[n] > max_key ? items[n] : max_key;
        }
        const int packs_keys = !((max_key - min_key) >> (64 - position_bits));
        for (index_t n = 0; n < length; n++) items[n] = (packs_keys ? (items[n] - min_key) << position_bits : 0) | n;
        if (packs_keys) partial_introsort(0, items, length, args[3], args[4]);
        else partial_introsort(row, items, length, args[3], args[4]);
        for (index_t n = 0; n < length; n++) items[n] &= ((u64_t)1 << position_bits) - 1;
    }
}
#endif
