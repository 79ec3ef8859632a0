/* A GEMM whose rhs is decoded from bytes as it is read, so that it is never stored in another form.
 *
 * A word is four bytes along K. A square is LANES words of LANES columns, transposed in registers so
 * that each lane has a column. One row of the lhs is multiplied by those registers; for more rows they
 * are packed into panels first. The lhs is dense, and within a group its order is field, then byte.
 *
 * IS_INTEGER     Whether the lhs is int8, so that DOT sums each group in int32. Else it is float32.
 * IS_SCALED      Whether those sums are scaled and added up in float32. Else there is one group.
 * GROUP_WORDS    The words that share a scale, or 0 for all of K.
 * FIELDS         The codes in a byte. If IS_PACKED, each has a shift, a mask and a bias.
 * CODE_OFFSET    What must be added to a code to make it the kind of byte that DOT takes.
 * HAS_ZERO, HAS_MINIMUM   Whether the rhs is (code - zero) * scale, or code * scale + minimum. */

#define COLUMNS (PANEL_VECTORS * LANES)
#define FLOAT_STEPS 256
#define ALL_LANES _Pragma("GCC unroll 16")
#define HAS_SHIFT (HAS_ZERO || HAS_MINIMUM)
#define GROUP_VECTORS (1 + HAS_SHIFT)       /* a scale, and then a zero or a minimum */
#define STEP_VECTORS (IS_INTEGER ? 1 : 4)   /* what one field of a word becomes */
#define STEP_BYTES (4 * STEP_VECTORS)       /* of the lhs */
#define HAS_FLOAT_SUMS (IS_SCALED || !IS_INTEGER)
/* The words of a square that are sure to be in one group. */
#define RUN (GROUP_WORDS % LANES ? GROUP_WORDS & -GROUP_WORDS : GROUP_WORDS ? LANES : 1)

typedef u8_t all_bytes __attribute__((vector_size(LANES * 4)));
typedef struct { const void *data; index_t batch, column, k; } matrices_t; /* the strides */

typedef struct {
    output_t output;
    index_t block_m, block_n, bytes, words, groups, group_words, row_bytes;
    const char *lhs;
    const f32_t *lhs_scales;
    const i32_t *lhs_sums; /* of each group; without a zero or a minimum, times -CODE_OFFSET */
    matrices_t rhs, scales, shifts;
    index_t groups_per_scale;
    index_t lead, last_column; /* of prefetching: how many columns ahead, and where it stops */
    u32 shift[FIELDS], mask[FIELDS], bias[FIELDS];
} product_t;

INLINE matrices_t read_matrices(const index_t **args) {
    const index_t *own = (*args += 4) - 4;
    return (matrices_t){(const void *)own[0], own[1], own[2], own[3]};
}

INLINE u32 repeated_byte(i64_t byte) { return splat_u32((u8_t)byte * 0x01010101u); }

/* Arguments: result, epilogue, M, N, a block's M and N, the rhs's bytes along K, the lhs with its scales
 * and sums, the rhs with its scales and its zeros or minima, the groups that share one of those, each
 * field's shift, mask and bias, and then the epilogue's own. */
INLINE void read_product(const index_t *args, product_t *p) {
    p->output = (output_t){(real *)args[0], (epilogue_t *)args[1], 0, args[2], args[3]};
    p->block_m = args[4], p->block_n = args[5], p->bytes = args[6], p->words = ceil_div(p->bytes, 4);
    p->group_words = GROUP_WORDS ? GROUP_WORDS : p->words, p->groups = p->words / p->group_words;
    p->row_bytes = p->words * FIELDS * STEP_BYTES;
    p->lhs = (const char *)args[7], p->lhs_scales = (const f32_t *)args[8], p->lhs_sums = (const i32_t *)args[9];
    args += 10;
    p->rhs = read_matrices(&args), p->scales = read_matrices(&args), p->shifts = read_matrices(&args);
    p->groups_per_scale = *args++, p->lead = COLUMNS, p->last_column = p->output.columns;
    for (int f = 0; IS_PACKED && f < FIELDS; f++, args += 3) {
        const u64_t given = *(const i64_t *)args[0], shift = given < 8 ? given : 8;
        p->shift[f] = splat_u32(shift);
        p->mask[f] = repeated_byte(*(const i64_t *)args[1] & 255 >> shift);
        p->bias[f] = repeated_byte(CODE_OFFSET - *(const i64_t *)args[2]);
    }
    p->output.args = args;
}

/* Decoding. Lanes past the last column repeat it, and words past the end of K are never used. */

#define ZIP_WORDS(lane, half) ((lane) & ~3) + (lane) % 4 / 2 + 2 * (half) + (lane) % 2 * LANES
#define ZIP_PAIRS(lane, half) ((lane) & ~3) + (lane) % 2 + 2 * (half) + (lane) % 4 / 2 * LANES
#define UNZIP_QUADS(lane, half) (lane) / 4 * 8 + 4 * (half) + (lane) % 4
#define SHUFFLED(a, b, HOW, is_second) ((is_second) ? SHUFFLE(i32, a, b, OVER_LANES(HOW, 1)) : SHUFFLE(i32, a, b, OVER_LANES(HOW, 0)))

/* square[w] gets word w of the columns from n on. Later ones are prefetched, in the order of memory. */
INLINE void transpose_words(const product_t *p, const u8_t *from, index_t pitch, index_t n, index_t word, u32 *square) {
    const index_t count = p->output.columns - n, lead = n + p->lead < p->last_column ? p->lead : 0;
    const u8_t *ahead = from + lead * pitch + 4 * word * LANES;
    u32 lines[LANES];
    from += 4 * word;
    ALL_LANES EACH_LANE(LANES) {
        __builtin_prefetch(ahead + l * sizeof(u32));
        lines[l] = load_u32((const u32_t *)from), from += l + 1 < count ? pitch : 0;
        __asm__("" : "+r"(from)); /* or the compiler keeps a pointer to every column */
    }
    /* Unlike TRANSPOSE's, these shuffles need no index and overwrite no operand. */
    ALL_LANES EACH_LANE(LANES) square[l] = SHUFFLED(lines[l & ~1], lines[l | 1], ZIP_WORDS, l & 1);
    ALL_LANES EACH_LANE(LANES) lines[l] = SHUFFLED(square[(l & ~3) + l % 4 / 2], square[(l & ~3) + l % 4 / 2 + 2], ZIP_PAIRS, l & 1);
    UNROLLED for (int quads = LANES / 4; quads > 1; quads /= 2) {
        ALL_LANES EACH_LANE(LANES) {
            const int first = l % (LANES / 2) / 4 * 8 + l % 4;
            square[l] = SHUFFLED(lines[first], lines[first + 4], UNZIP_QUADS, l >= LANES / 2);
        }
        ALL_LANES EACH_LANE(LANES) lines[l] = square[l];
    }
    ALL_LANES EACH_LANE(LANES) square[l] = lines[l];
}

INLINE void load_square(const product_t *p, index_t b, index_t n, index_t word, u32 *square) {
    const u8_t *from = (const u8_t *)p->rhs.data + b * p->rhs.batch + n * p->rhs.column;
    if (IS_K_MAJOR) return transpose_words(p, from, p->rhs.column, n, word, square);
    for (int l = 0; l < LANES; l++) {
        u32 joined = {0};
        UNROLLED for (int i = 0; i < 4; i++) {
            const u8_t *at = from + index_minimum(4 * (word + l) + i, p->bytes - 1) * p->rhs.k;
            __builtin_prefetch(at + 128, 0, 2);
            joined |= (u32)widen_u8(load_u8(at)) << 8 * i;
        }
        square[l] = joined;
    }
}

INLINE u32 codes_of(const product_t *p, u32 word, int f) {
    if (!IS_PACKED) return word ^ repeated_byte(CODE_OFFSET);
    return (u32)((all_bytes)(word >> p->shift[f] & p->mask[f]) + (all_bytes)p->bias[f]);
}

/* One of the four elements of the rhs in each lane, rounded as the program rounds it. */
INLINE f32 element_of(u32 codes, int byte, const f32 *group) {
    const u32 top = codes << (24 - 8 * byte);
    f32 x = CONVERT(HAS_SIGNED_BYTES ? (i32)top >> 24 : (i32)(top >> 24), f32) - CODE_OFFSET;
    if (HAS_ZERO) x = ROUNDED(x - group[1]);
    x = ROUNDED(x * group[0]);
    return HAS_MINIMUM ? ROUNDED(x + group[1]) : x;
}

/* The number in the low bits of each lane. */
INLINE f32 value_of_f32(u32 bits) { return (f32)bits; }
INLINE f32 value_of_bf16(u32 bits) { return (f32)(bits << 16); }
INLINE f32 value_of_f16(u32 bits) { return decode_f16(CONVERT(bits, u16)); }
INLINE f32 value_of_i8(u32 bits) { return CONVERT((i32)(bits << 24) >> 24, f32); }
INLINE f32 value_of_u8(u32 bits) { return CONVERT((i32)(bits & 255), f32); }

/* to[g * GROUP_VECTORS] gets the number that each lane's column has for group g. */
INLINE void load_by_group(const product_t *p, matrices_t each, const int size, f32 value_of(u32), index_t b, index_t n, f32 *to) {
    const u8_t *from = (const u8_t *)each.data + size * (b * each.batch + n * each.column);
    const index_t count = p->output.columns - n, per_word = 4 / size, repeats = p->groups_per_scale;
    u32 square[LANES];
    for (uindex_t g = 0, own = 0; g < p->groups; own++) {
        u32 bits = {0};
        if (each.k == 1) {
            if (own % (per_word * LANES) == 0) transpose_words(p, from, size * each.column, n, own / per_word, square);
            bits = square[own / per_word % LANES] >> (int)(own % per_word * 8 * size);
        } else {
            u32_t gathered[LANES] = {0};
            ROLLED EACH_LANE(LANES) __builtin_memcpy(gathered + l, from + size * (own * each.k + index_minimum(l, count - 1) * each.column), size);
            bits = load_u32(gathered);
        }
        for (const uindex_t end = g + repeats; g < end; g++) to[g * GROUP_VECTORS] = value_of(bits);
    }
}

static __attribute__((noinline)) void load_groups(const product_t *p, index_t b, index_t n, f32 *groups) {
    if (HAS_FLOAT_SUMS) load_by_group(p, p->scales, SCALE_BYTES, SCALE_VALUE, b, n, groups);
    if (HAS_SHIFT) load_by_group(p, p->shifts, SHIFT_BYTES, SHIFT_VALUE, b, n, groups + 1);
}

/* A group's integer sum, from its start to its share of the result. `at` counts the lhs's groups. */

INLINE i32 first_sum(const product_t *p, index_t at) { return splat_i32(HAS_SHIFT || !CODE_OFFSET ? 0 : p->lhs_sums[at]); }

INLINE f32 add_group(const product_t *p, index_t at, i32 sum, const f32 *group, f32 total) {
    if (!IS_SCALED) return (f32)sum;
    const f32 scale = splat_f32(p->lhs_scales[at]);
    if (HAS_SHIFT) {
        const f32 lhs_sum = splat_f32(p->lhs_sums[at]);
        sum -= (i32_t)CODE_OFFSET * p->lhs_sums[at];
        if (HAS_ZERO) return FMA_f32(FMA_f32(-lhs_sum, group[1], CONVERT(sum, f32)), scale * group[0], total);
        total = FMA_f32(lhs_sum * scale, group[1], total);
    }
    return FMA_f32(CONVERT(sum, f32), scale * group[0], total);
}

INLINE u32 lhs_word(const char *at) {
    u32_t word;
    __builtin_memcpy(&word, at, sizeof word);
    return splat_u32(word);
}

/* Scaling a group's sum equals scaling its terms only while all is finite. So results that are not get
 * summed as the program wrote them, unless they are NaNs because the lhs has one. */
static __attribute__((noinline, cold)) f32 sum_as_written(const product_t *p, index_t b, index_t row, index_t n, const f32 *groups) {
    f32 total = {0};
    u32 square[LANES];
    for (index_t g = 0; g < p->groups; g++)
        if (__builtin_isnan(p->lhs_scales[row * p->groups + g])) return splat_f32(NOT_A_NUMBER);
    for (index_t word = 0; word < p->words; word++) {
        const index_t g = word / p->group_words;
        if (word % LANES == 0) load_square(p, b, n, word, square);
        ROLLED for (int f = 0; f < FIELDS; f++) {
            const i8_t *lhs = (const i8_t *)p->lhs + row * p->row_bytes + 4 * (word + (g * (FIELDS - 1) + f) * p->group_words);
            ROLLED for (int i = 0; i < 4 && 4 * word + i < p->bytes; i++)
                total += lhs[i] * p->lhs_scales[row * p->groups + g] * element_of(codes_of(p, square[word % LANES], f), i, groups + g * GROUP_VECTORS);
        }
    }
    return total;
}

INLINE void mend_nonfinite(const product_t *p, index_t b, index_t row, index_t n, const f32 *groups, f32 *total) {
    const b8 is_nonfinite = *total - *total != 0;
    if (IS_INTEGER && IS_SCALED && __builtin_expect(any_lane(is_nonfinite), 0))
        *total = select_f32(is_nonfinite, sum_as_written(p, b, row, n, groups), *total);
}

/* One row. */

INLINE f32 multiply_row(const product_t *p, index_t b, index_t n, const f32 *groups) {
    const char *lhs = p->lhs + b * p->row_bytes;
    const index_t group_words = GROUP_WORDS ? GROUP_WORDS : p->words;
    f32 totals[4] = {{0}};
    i32 sums[FIELDS] = {first_sum(p, b * p->groups)};
    for (index_t first = 0; first < p->words; first += LANES) {
        u32 square[LANES];
        load_square(p, b, n, first, square);
        ALL_LANES for (int run = 0; run < LANES; run += RUN) {
            if (first + run >= p->words) break;
            const index_t g = GROUP_WORDS ? (uindex_t)(first + run) / group_words : 0;
            const index_t within = RUN == GROUP_WORDS ? 0 : first + run - g * group_words;
            const f32 *group = groups + g * GROUP_VECTORS;
            if (IS_INTEGER && GROUP_WORDS && within == 0)
                UNROLLED for (int f = 0; f < FIELDS; f++) sums[f] = f ? (i32){0} : first_sum(p, b * p->groups + g);
            ALL_LANES for (int w = 0; w < RUN; w++)
                UNROLLED for (int f = 0; f < FIELDS; f++) {
                    const char *at = lhs + ((g * FIELDS + f) * group_words + within + w) * STEP_BYTES;
                    const u32 codes = codes_of(p, square[run + w], f);
                    if (IS_INTEGER) sums[f] = DOT(lhs_word(at), codes, sums[f]);
                    else UNROLLED for (int i = 0; i < 4; i++)
                        totals[i] = FMA_f32(splat_f32(((const f32_t *)at)[i]), element_of(codes, i, group), totals[i]);
                }
            if (IS_INTEGER && within + RUN == group_words) {
                UNROLLED for (int f = 1; f < FIELDS; f++) sums[0] += sums[f];
                totals[0] = add_group(p, b * p->groups + g, sums[0], group, totals[0]);
            }
        }
    }
    return IS_INTEGER ? totals[0] : (totals[0] + totals[1]) + (totals[2] + totals[3]);
}

/* A task is one block. */
INLINE void quantized_gemv(const index_t *args, index_t begin, index_t end, void *scratch) {
    product_t p;
    read_product(args, &p);
    const index_t across = ceil_div(p.output.columns, p.block_n);
    f32 *block = scratch, *groups = block + p.block_n / LANES;
    for (index_t task = begin; task < end; task++) {
        const index_t b = task / across, n0 = task % across * p.block_n;
        const index_t width = index_minimum(p.block_n, p.output.columns - n0);
        const char *first = (const char *)p.rhs.data + b * p.rhs.batch + n0 * p.rhs.column;
        for (index_t at = 0; IS_K_MAJOR && at < LANES * p.bytes; at += 64) __builtin_prefetch(first + at);
        p.lead = LANES, p.last_column = n0 + width;
        for (index_t n = 0; n < width; n += LANES) {
            load_groups(&p, b, n0 + n, groups);
            block[n / LANES] = multiply_row(&p, b, n0 + n, groups);
            mend_nonfinite(&p, b, b, n0 + n, groups, block + n / LANES);
        }
        store_block(&p.output, (const real *)block, p.block_n, b, 0, 1, n0, width);
    }
}

/* Several rows. A panel is [step][vector], and each of its vectors has its groups after that. */

INLINE void pack_vector(const product_t *p, index_t b, index_t n, const f32 *groups, u32 *panel) {
    const index_t group_words = GROUP_WORDS ? GROUP_WORDS : p->words;
    for (index_t first = 0; first < p->words; first += LANES) {
        u32 square[LANES];
        load_square(p, b, n, first, square);
        for (index_t word = first; word < index_minimum(first + LANES, p->words); word++) {
            const index_t g = GROUP_WORDS ? (uindex_t)word / group_words : 0;
            UNROLLED for (int f = 0; f < FIELDS; f++) {
                u32 *to = panel + (word + (g * (FIELDS - 1) + f) * group_words) * STEP_VECTORS * PANEL_VECTORS;
                const u32 codes = codes_of(p, square[word - first], f);
                UNROLLED for (int i = 0; i < STEP_VECTORS; i++)
                    to[i * PANEL_VECTORS] = IS_INTEGER ? codes : (u32)element_of(codes, i, groups + g * GROUP_VECTORS);
            }
        }
    }
}

#define EACH_OF_TILE UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)

/* `row` has each row's place in the lhs. */
INLINE void integer_tile(const int rows, const product_t *p, const index_t *row, const u32 *panel, const f32 *groups, f32 *block, index_t pitch) {
    const index_t group_steps = FIELDS * (GROUP_WORDS ? GROUP_WORDS : index_maximum(p->words, 1));
    const char *lhs[STRIP_ROWS];
    f32 totals[STRIP_ROWS][PANEL_VECTORS];
    EACH_OF_TILE lhs[r] = p->lhs + row[r] * p->row_bytes, totals[r][v] = (f32){0};
    for (index_t g = 0, step = 0; g < (GROUP_WORDS ? p->groups : 1); g++) {
        i32 sums[STRIP_ROWS][PANEL_VECTORS];
        EACH_OF_TILE sums[r][v] = first_sum(p, row[r] * p->groups + g);
        STEP_UNROLLING for (index_t left = group_steps; left > 0; left--, step++, panel += PANEL_VECTORS)
            EACH_OF_TILE sums[r][v] = DOT(lhs_word(lhs[r] + 4 * step), panel[v], sums[r][v]);
        EACH_OF_TILE totals[r][v] = add_group(p, row[r] * p->groups + g, sums[r][v], groups + (v * p->groups + g) * GROUP_VECTORS, totals[r][v]);
    }
    EACH_OF_TILE block[r * pitch + v] = totals[r][v];
}

/* It sums in blocks, so that rounding errors do not pile up. */
INLINE void float_tile(const int rows, const product_t *p, const index_t *row, const f32 *panel, f32 *block, index_t pitch) {
    const index_t steps = p->row_bytes / sizeof(f32_t);
    const f32_t *lhs[STRIP_ROWS];
    EACH_OF_TILE lhs[r] = (const f32_t *)p->lhs + row[r] * steps, block[r * pitch + v] = (f32){0};
    for (index_t step = 0; step < steps;) {
        const index_t end = index_minimum(step + FLOAT_STEPS, steps);
        f32 sums[STRIP_ROWS][PANEL_VECTORS];
        EACH_OF_TILE sums[r][v] = (f32){0};
        do {
            EACH_OF_TILE sums[r][v] = FMA_f32(splat_f32(lhs[r][step]), panel[v], sums[r][v]);
            panel += PANEL_VECTORS;
        } while (++step < end);
        __asm__("" : "+r"(block) :: "memory"); /* or the compiler keeps the block in registers too */
        EACH_OF_TILE block[r * pitch + v] += sums[r][v];
    }
}

/* Beyond `count`, a tile repeats the last row. */
static __attribute__((noinline)) void multiply_panel(const product_t *p, index_t first, index_t count, const u32 *panel, const f32 *groups, f32 *block, index_t pitch) {
    index_t row[STRIP_ROWS];
    UNROLLED for (int r = 0; r < STRIP_ROWS; r++) row[r] = first + index_minimum(r, count - 1);
#define MULTIPLY_TILE(rows) (IS_INTEGER ? integer_tile(rows, p, row, panel, groups, block, pitch) : float_tile(rows, p, row, (const f32 *)panel, block, pitch))
    if (count > STRIP_ROWS / 2) MULTIPLY_TILE(STRIP_ROWS);
    else MULTIPLY_TILE(STRIP_ROWS / 2);
}

/* A task is one block. Those that follow each other have the same rows. */
INLINE void quantized_gemm(const index_t *args, index_t begin, index_t end, void *scratch) {
    product_t p;
    read_product(args, &p);
    const index_t rows = p.output.rows, columns = p.output.columns, pitch = p.block_n / LANES;
    const index_t across = ceil_div(columns, p.block_n), down = ceil_div(rows, p.block_m);
    const index_t panel_size = p.row_bytes / 4 * PANEL_VECTORS, groups_size = p.groups * GROUP_VECTORS;
    f32 *block = scratch, *groups = block + STRIP_ROWS * pitch;
    u32 *panels = (u32 *)(groups + pitch * groups_size);
    for (index_t task = begin; task < end; task++) {
        const index_t b = task / across / down, m0 = task / across % down * p.block_m, n0 = task % across * p.block_n;
        const index_t m1 = index_minimum(m0 + p.block_m, rows), width = index_minimum(p.block_n, columns - n0);
        const index_t vectors = ceil_div(width, LANES);
        for (index_t v = 0; v < ceil_div(width, COLUMNS) * PANEL_VECTORS; v++) {
            const index_t n = n0 + index_minimum(v, vectors - 1) * LANES;
            load_groups(&p, b, n, groups + v * groups_size);
            pack_vector(&p, b, n, groups + v * groups_size, panels + v / PANEL_VECTORS * panel_size + v % PANEL_VECTORS);
        }
        for (index_t m = m0; m < m1; m += STRIP_ROWS) {
            const index_t count = index_minimum(STRIP_ROWS, m1 - m), row = b * rows + m;
            for (index_t v = 0; v < vectors; v += PANEL_VECTORS)
                multiply_panel(&p, row, count, panels + v / PANEL_VECTORS * panel_size, groups + v * groups_size, block + v, pitch);
            for (index_t r = 0; IS_INTEGER && IS_SCALED && r < count; r++)
                for (index_t v = 0; v < vectors; v++)
                    mend_nonfinite(&p, b, row + r, n0 + v * LANES, groups + v * groups_size, block + r * pitch + v);
            store_block(&p.output, (const real *)block, p.block_n, b, m, count, n0, width);
        }
    }
}
