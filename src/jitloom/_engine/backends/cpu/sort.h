/* Stable argsorts along rows. The includer gives `element`, `sort_key`, IS_FLOAT and IS_DESCENDING.
 * Short rows go through a sorting network together, one in each lane, and others through a radix
 * sort. Quicksort takes small ranges, selections, and the keys that those leave tied. */

#pragma GCC optimize("tree-vectorize", "vect-cost-model=cheap")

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

#define MAX_NETWORK 4096
#define MIN_NETWORK_ROWS 4
#define MIN_RADIX_SORT 48
#define MAX_RADIX_SORT (1 << 20) /* items of scratch memory */
#define MAX_DIGIT_BITS 11
#define BUCKETS (1 << (IS_FLOAT ? 12 : 11))

typedef struct { index_t counts[1 << MAX_DIGIT_BITS]; u64_t items[MAX_RADIX_SORT]; } radix_scratch_t;

INLINE int bit_length(u64_t x) { return x ? 64 - __builtin_clzll(x) : 0; }

/* An item has 63 bits. Those below `item_bits` are used, and a key loses its `dropped` lowest. */
typedef struct { const element *row; u64_t least; int dropped, position_bits, item_bits; } packing_t;

static packing_t packing_of(const element *row, index_t length, int needs_range) {
    sort_key least = 0, greatest = -1;
    if (needs_range || sizeof(sort_key) > 4) {
        least = -1, greatest = 0;
        for (index_t n = 0; n < length; n++) {
            const sort_key key = key_of(row[n]);
            least = key < least ? key : least, greatest = key > greatest ? key : greatest;
        }
    }
    const int position_bits = bit_length(length), bits = bit_length(greatest - least) + position_bits;
    return (packing_t){row, least, index_maximum(bits - 63, 0), position_bits, index_minimum(bits, 63)};
}

INLINE u64_t item_at(packing_t p, index_t n) { return (key_of(p.row[n]) - p.least) >> p.dropped << p.position_bits | n; }

static void keep_positions(const packing_t *p, u64_t *items, index_t count) {
    const u64_t mask = ((u64_t)1 << p->position_bits) - 1;
    for (index_t n = 0; n < count; n++) items[n] &= mask;
}

static void quicksort(const packing_t *p, u64_t *items, index_t count, index_t first, index_t last) {
    if (!p->dropped) return partial_introsort(0, items, count, first, last);
    keep_positions(p, items, count);
    partial_introsort(p->row, items, count, first, last);
}

/* Finishes items that are in order by their bits from `low` up, and else by position. */
static void break_ties(const packing_t *p, u64_t *items, index_t count, int low) {
    if (!p->dropped && low <= p->position_bits) return;
    for (index_t n = 0; n + 1 < count; n++) {
        if (__builtin_expect((items[n] ^ items[n + 1]) >> low != 0, 1)) continue;
        const index_t start = n;
        while (n + 1 < count && !((items[start] ^ items[n + 1]) >> low)) n++;
        quicksort(p, items + start, n + 1 - start, 0, count);
    }
}

/* Of items in order of position that differ only below bit `high`. The least significant digit
 * comes first, and the digits cover `spare` more bits than would tell evenly spread keys apart. */
static void radix_sort(const packing_t *p, u64_t *items, index_t count, int high, int spare, radix_scratch_t *scratch) {
    const int bits = index_minimum(high - p->position_bits, bit_length(count) + spare);
    const int widest = index_minimum(bit_length(count), MAX_DIGIT_BITS), passes = (bits + widest - 1) / widest;
    u64_t *from = items, *to = scratch->items;
    index_t *restrict counts = scratch->counts;
    for (int pass = 0; pass < passes; pass++) {
        const int shift = high - bits + bits * pass / passes;
        const index_t mask = (1 << (bits * (pass + 1) / passes - bits * pass / passes)) - 1;
        __builtin_memset(counts, 0, (mask + 1) * sizeof *counts);
        for (index_t n = 0; n < count; n++) counts[from[n] >> shift & mask]++;
        for (index_t digit = 0, before = 0; digit <= mask; digit++) {
            const index_t own = counts[digit];
            counts[digit] = before, before += own;
        }
        for (index_t n = 0; n < count; n++) {
            const u64_t item = from[n];
            to[counts[item >> shift & mask]++] = item;
        }
        u64_t *const filled = to;
        to = from, from = filled;
    }
    if (from != items) __builtin_memcpy(items, from, count * sizeof *items);
    break_ties(p, items, count, high - bits);
}

/* From items to sorted positions, as far as they overlap [first, last]. */
static void sort_items(const packing_t *p, u64_t *items, index_t count, index_t first, index_t last,
                       int high, int spare, void *scratch) {
    const index_t wanted = index_minimum(last + 1, count) - index_maximum(first, 0);
    const int is_sorted = wanted <= 0 || (high <= p->position_bits && !p->dropped);
    if (is_sorted) {}
    else if (count < MIN_RADIX_SORT || count > MAX_RADIX_SORT || 8 * wanted < count) quicksort(p, items, count, first, last);
    else radix_sort(p, items, count, high, spare, scratch);
    keep_positions(p, items, count);
}

static void sort_row(const element *row, u64_t *items, index_t length, index_t first, index_t last, void *scratch) {
    const packing_t p = packing_of(row, length, 1);
    for (index_t n = 0; n < length; n++) items[n] = item_at(p, n);
    sort_items(&p, items, length, first, last, p.item_bits, IS_FLOAT ? 20 : 6, scratch); /* exponents tell little apart */
}

/* Deals a long row into buckets by its top digit, and sorts each in cache. Every part of the work
 * reads the whole row and takes its own run of buckets, so none waits for another. */
static void sort_part(const element *row, u64_t *items, index_t length, index_t first, index_t last,
                      index_t part, index_t parts, void *scratch) {
    typedef struct { index_t counts[BUCKETS], steps[BUCKETS]; u64_t *next[BUCKETS], unused; radix_scratch_t rest; } scratch_t;
    scratch_t *restrict s = scratch;
    const packing_t p = packing_of(row, length, 1);
    const int shift = index_maximum(p.item_bits - bit_length(BUCKETS - 1), p.position_bits);
    const int key_shift = shift - p.position_bits + p.dropped;
    __builtin_memset(s->counts, 0, sizeof s->counts);
    for (index_t n = 0; n < length; n++) s->counts[(key_of(row[n]) - p.least) >> key_shift]++;
    for (index_t b = 0, start = 0; b < BUCKETS; start += s->counts[b++]) {
        s->steps[b] = (start + s->counts[b] / 2) * parts / length == part;
        s->next[b] = s->steps[b] ? items + start : &s->unused;
    }
    for (index_t n = 0; n < length; n++) {
        const u64_t item = item_at(p, n), b = item >> shift;
        u64_t *const place = s->next[b];
        *place = item, s->next[b] = place + s->steps[b];
        __builtin_prefetch(place + 8, 1, 2);
    }
    for (index_t b = 0, start = 0; b < BUCKETS; start += s->counts[b++])
        if (s->steps[b]) sort_items(&p, items + start, s->counts[b], first - start, last - start, shift, 6, &s->rest);
}

#define ROW_LANES (LANES / 2)
typedef i64_t lanes_t __attribute__((vector_size(ROW_LANES * 8)));

INLINE void order_lanes(lanes_t *low, lanes_t *high) {
    const lanes_t a = *low, b = *high;
#if defined(__AVX512F__) && LANES == 16 && !defined(__clang__)
    typedef long long v8 __attribute__((vector_size(64)));
    *low = (lanes_t)__builtin_ia32_pminsq512_mask((v8)a, (v8)b, (v8)a, -1);
    *high = (lanes_t)__builtin_ia32_pmaxsq512_mask((v8)a, (v8)b, (v8)a, -1);
#else
    const lanes_t exchange = (a ^ b) & (b < a);
    *low = a ^ exchange, *high = b ^ exchange;
#endif
}

/* Batcher's odd-even merge sort. */
static void sort_lanes(lanes_t *v, index_t count) {
    const index_t half = (index_t)1 << bit_length(count - 1) >> 1;
    if (half > 1) sort_lanes(v, half);
    if (count - half > 1) sort_lanes(v + half, count - half);
    for (index_t n = 0; n + half < count; n++) order_lanes(v + n, v + n + half);
    for (index_t gap = half / 2; gap; gap /= 2)
        for (index_t n = gap; n + gap < count; n = (n + 1) | gap) order_lanes(v + n, v + n + gap);
}

static void sort_together(const element *rows, u64_t *items, index_t count, index_t length, lanes_t *v) {
    packing_t packings[ROW_LANES];
    for (index_t l = 0; l < count; l++) {
        const packing_t p = packings[l] = packing_of(rows + l * length, length, 0);
        for (index_t n = 0; n < length; n++) items[l * length + n] = item_at(p, n);
        for (index_t n = 0; n < length; n++) v[n][l] = items[l * length + n];
    }
    if (length > 1) sort_lanes(v, length);
    for (index_t l = 0; l < count; l++, items += length) {
        for (index_t n = 0; n < length; n++) items[n] = v[n][l];
        break_ties(packings + l, items, length, packings[l].position_bits);
        keep_positions(packings + l, items, length);
    }
}

/* Arguments: the source, the result, the rows, their length, the first and the last position that
 * must be sorted, and the parts of a row. A task is one part. */
INLINE void argsort(const index_t *args, index_t begin, index_t end, void *scratch) {
    const element *source = (const element *)args[0];
    u64_t *result = (u64_t *)args[1];
    const index_t rows = args[2], length = args[3], first = args[4], last = args[5], parts = args[6];
    if (length <= MAX_NETWORK && rows >= MIN_NETWORK_ROWS) { /* a group belongs to its first row's task */
        for (index_t row = (begin + ROW_LANES - 1) / ROW_LANES * ROW_LANES; row < end; row += ROW_LANES)
            sort_together(source + row * length, result + row * length, index_minimum(rows - row, ROW_LANES), length, scratch);
        return;
    }
    for (index_t task = begin; task < end; task++) {
        const index_t start = task / parts * length;
        if (length < LONG_ROW) sort_row(source + start, result + start, length, first, last, scratch);
        else sort_part(source + start, result + start, length, first, last, task % parts, parts, scratch);
    }
}
