/* The interface of an exported model: its variables, its checks, and its stages on runner.c.
 * program.py puts the macros before this file, and the variants and `program` after it. */

#include <sys/mman.h>
#include <sys/random.h>
#include <stddef.h>
#include <unistd.h>

#define HIDDEN __attribute__((visibility("hidden")))
#define CACHE_LINE 64
#define PAGE 4096
#define HUGE_PAGE (2 << 20)

HIDDEN extern char jitloom_weights[];
static const struct { const char *name; int64_t size; } dtypes[] = DTYPES;

/* Its own elements follow its shape in one block. Those of an input or a weight lie elsewhere. */
typedef struct { int64_t references, dtype, rank, nbytes, is_borrowed; char *data; int64_t shape[]; } array_t;
typedef struct { number_t number; array_t *array; } value_t;

/* All that one run needs. A model keeps those that are idle. */
typedef struct context {
    struct context *next;
    int threads;
    const jitloom_tensor *inputs;
    value_t at[VARIABLES], pending[MOST_PENDING];
    void *arena, *scratch;
    int64_t arena_bytes, frame[MOST_SLOTS + 1], words[MOST_WORDS];
} context_t;

struct EXPORTED(model) { int threads; pthread_mutex_t lock; context_t *idle; };
typedef struct EXPORTED(model) model_t;

typedef struct { const char *op, *what, *line; } check_t;
/* If it suits the sizes, it fills in `words` and gives its checks. */
typedef const check_t *variant_t(const int64_t *sizes, int64_t *words);

static void program(context_t *c);

static void *allocated(void *block, int64_t nbytes) {
    if (!block) fail(JITLOOM_NO_MEMORY, "%s cannot allocate %lld bytes.", NAME, (long long)nbytes);
    return block;
}

static char *aligned(void *address, uintptr_t to) { return (char *)(((uintptr_t)address + to - 1) & -to); }

/* With room to align it, and for a kernel to read one whole vector from its last element. */
static void *allocate_padded(int64_t nbytes) {
    char *block = allocated(malloc(plus(nbytes, 2 * CACHE_LINE)), nbytes);
    if (nbytes >= 2 * HUGE_PAGE) madvise(aligned(block, PAGE), nbytes - PAGE, MADV_HUGEPAGE);
    return block;
}

static void drop(value_t *value) {
    if (value->array && !--value->array->references) free(value->array);
    *value = (value_t){0};
}

static value_t shared(value_t value) {
    if (value.array) value.array->references++;
    return value;
}

/* Results wait in `pending` until all of an instruction's are there. */
static void commit(context_t *c, int64_t position, int64_t variable) {
    drop(&c->at[variable]);
    c->at[variable] = c->pending[position];
    c->pending[position] = (value_t){0};
}

static int64_t bytes_of(int64_t dtype, int64_t rank, const int64_t *shape) {
    int64_t nbytes = dtypes[dtype].size;
    for (int64_t axis = 0; axis < rank; axis++) nbytes = times(nbytes, shape[axis]);
    return nbytes;
}

/* Gives its data. */
static char *create_array(value_t *value, int64_t dtype, int64_t rank, const int64_t *shape, char *borrowed) {
    const int64_t nbytes = bytes_of(dtype, rank, shape), head = sizeof(array_t) + rank * sizeof *shape;
    array_t *array = value->array = allocate_padded(plus(head, borrowed ? 0 : nbytes));
    *array = (array_t){1, dtype, rank, nbytes, !!borrowed, borrowed ? borrowed : aligned((char *)array + head, CACHE_LINE)};
    if (rank) memcpy(array->shape, shape, rank * sizeof *shape);
    return array->data;
}

static void append(const char *format, ...) {
    const size_t used = strlen(failure.text);
    va_list args;
    va_start(args, format);
    vsnprintf(failure.text + used, sizeof failure.text - used, format, args);
    va_end(args);
}

/* Ends the message with the types of some inputs. */
__attribute__((noreturn)) static void reject(const jitloom_tensor *inputs, int count) {
    for (const jitloom_tensor *x = inputs; x < inputs + count; x++) {
        const int is_known = x->dtype > 0 && x->dtype < sizeof dtypes / sizeof *dtypes;
        append("%s%s[", x == inputs ? "" : ", ", is_known ? dtypes[x->dtype].name : "an unknown dtype");
        for (int axis = 0; axis < min(x->rank, 64); axis++) append(axis ? ", %lld" : "%lld", (long long)x->shape[axis]);
        append("]");
    }
    append(".");
    failure.status = JITLOOM_BAD_INPUT;
    longjmp(failure.exit, 1);
}

/* An extent of -1 in `shape` may be any. */
static void check_input(const jitloom_tensor *x, const char *name, const char *wanted, int dtype, int rank, const int64_t *shape) {
    if (x->rank && !x->shape) fail(JITLOOM_BAD_INPUT, "%s got a null pointer as the shape of %s.", NAME, name);
    int fits = x->dtype == dtype && x->rank == rank;
    for (int64_t axis = 0, nbytes = dtypes[dtype].size; fits && axis < rank; axis++) {
        const int64_t extent = x->shape[axis];
        fits = (shape[axis] < 0 ? extent >= 0 : extent == shape[axis]) && !__builtin_mul_overflow(nbytes, extent, &nbytes);
    }
    if (!fits) append("%s expects %s to be %s, but got ", NAME, name, wanted), reject(x, 1);
    if (!x->data && bytes_of(dtype, rank, x->shape)) fail(JITLOOM_BAD_INPUT, "%s got a null pointer as the data of %s.", NAME, name);
}

/* It is read where it lies, unless a vector from its last element could reach the next page. */
static void bind_input(value_t *value, const jitloom_tensor *x) {
    const uintptr_t address = (uintptr_t)x->data, nbytes = bytes_of(x->dtype, x->rank, x->shape);
    const int is_safe = nbytes && address % dtypes[x->dtype].size == 0 && (address + nbytes - 1) % PAGE + CACHE_LINE < PAGE;
    char *data = create_array(value, x->dtype, x->rank, x->shape, is_safe ? x->data : 0);
    if (nbytes && !is_safe) memcpy(data, x->data, nbytes);
}

static void bind_extent(number_t *extent, int64_t size, const char *input, const char *name) {
    if (extent->kind && extent->integer != size)
        fail(JITLOOM_BAD_INPUT, "%s got both %lld and, in %s, %lld as %s.", NAME, (long long)extent->integer, input, (long long)size, name);
    *extent = integer(size);
}

static number_t random_key(void) {
    int64_t key;
    require(!getentropy(&key, sizeof key), "The system gives no random numbers.");
    return integer(key);
}

static double from_float16(int bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const double size = exponent == 31 ? fraction ? NAN : INFINITY : exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24);
    return bits >> 15 ? -size : size;
}

#define DAMAGED "The saved graph gives an op an operand of another type."

static number_t only_element(const array_t *x) {
    require(x && x->nbytes == dtypes[x->dtype].size, "ValueError: only an array of one element is a number.");
    switch (x->dtype) {
#define ELEMENT(type) (*(const type *)x->data)
    case JITLOOM_FLOAT32: return real(ELEMENT(float));
    case JITLOOM_FLOAT64: return real(ELEMENT(double));
    case JITLOOM_FLOAT16: return real(from_float16(ELEMENT(uint16_t)));
    case JITLOOM_BFLOAT16: return real((union { uint32_t bits; float value; }){(uint32_t)ELEMENT(uint16_t) << 16}.value);
    case JITLOOM_INT8: return integer(ELEMENT(int8_t));
    case JITLOOM_INT16: return integer(ELEMENT(int16_t));
    case JITLOOM_INT32: return integer(ELEMENT(int32_t));
    case JITLOOM_INT64: return integer(ELEMENT(int64_t));
    case JITLOOM_UINT8: return integer(ELEMENT(uint8_t));
    case JITLOOM_UINT16: return integer(ELEMENT(uint16_t));
    case JITLOOM_UINT32: return integer(ELEMENT(uint32_t));
    case JITLOOM_UINT64: return require(ELEMENT(int64_t) >= 0, TOO_LARGE), integer(ELEMENT(int64_t));
    default: return boolean(ELEMENT(uint8_t));
    }
}

/* Each output gets a block that no other has. */
static void set_output(value_t *output, value_t value) {
    const array_t *x = value.array;
    if (x && !x->is_borrowed && x->references == 1) {
        *output = shared(value);
    } else if (x) {
        memcpy(create_array(output, x->dtype, x->rank, x->shape, 0), x->data, x->nbytes);
    } else {
        const number_t number = value.number;
        require(number.kind, "The model gives no value for one of its outputs.");
        if (number.kind == REAL) *(double *)create_array(output, JITLOOM_FLOAT64, 0, 0, 0) = number.real;
        else if (number.kind == INTEGER) *(int64_t *)create_array(output, JITLOOM_INT64, 0, 0, 0) = number.integer;
        else *create_array(output, JITLOOM_BOOL, 0, 0, 0) = number.integer;
    }
}

/* One run at a time has the pool. Any other runs on its own thread, as a loop's only shard would. */
static void launch(context_t *c, int64_t *buffer, int64_t slots, progress_t *progress) {
    static atomic_flag pool_is_taken;
    if (c->threads > 1 && !atomic_flag_test_and_set(&pool_is_taken)) {
        buffer[0] = c->threads;
        progress->is_resumed = 1, progress->stop = buffer[1]; /* with no time limit */
        execute(buffer, c->frame, progress, 0);
        atomic_flag_clear(&pool_is_taken);
        if (progress->outcome == NO_SCRATCH) allocated(0, SCRATCH_BYTES);
        return;
    }
    const int64_t scratch_bytes = SCRATCH_BYTES + (intptr_t)aligned((void *)(8 * (MAX_ARGUMENTS + MOST_SLOTS)), PAGE) + PAGE;
    if (!c->scratch) c->scratch = allocated(aligned_alloc(PAGE, scratch_bytes), scratch_bytes);
    const fork_t whole = {buffer[1], c->frame + slots, 1, buffer + 2, c->frame, 0, progress};
    run_shards((const int64_t *)&whole, 0, 1, c->scratch);
}

enum { ADDRESS = -1, INTEGER_SLOT = -2, REAL_SLOT = -3 };

static int64_t input_slot(const context_t *c, int64_t kind, int64_t source, int64_t nbytes) {
    if (kind == ADDRESS) return source;
    const value_t *x = &c->at[source];
    if (kind == INTEGER_SLOT) return x->number.kind == REAL ? whole(x->number.real).integer : x->number.integer;
    if (kind == REAL_SLOT) return (union { double value; int64_t bits; }){x->number.real}.bits;
    require(x->array && x->array->dtype == kind && x->array->nbytes == nbytes, DAMAGED);
    return (int64_t)x->array->data;
}

/* A variant's words are the arena's bytes, the counts of slots, inputs, outputs and prepacks, and then
 *   for each input: its dtype or kind of slot, its variable or address, and its bytes;
 *   for each output: its variable, its dtype, its rank and its extents;
 *   for each prepack: the address of its result, or else an offset in the arena or -1, and its tasks;
 *   the command buffer. */
static void run_stage(context_t *c, variant_t **variants, const int64_t *sizes) {
    const check_t *checks = 0;
    while (*variants && !(checks = (*variants)(sizes, c->words))) variants++;
    if (!checks) append("%s cannot work on the sizes that follow from ", NAME), reject(c->inputs, INPUTS);
    const int64_t arena_bytes = c->words[0], slots = c->words[1], inputs = c->words[2], outputs = c->words[3], prepacks = c->words[4];
    int64_t *word = c->words + 5, *slot = memset(c->frame, 0, slots * sizeof *slot), targets[MOST_PENDING];
    if (!c->arena || arena_bytes > c->arena_bytes) {
        free(c->arena), c->arena = 0;
        c->arena = allocate_padded(arena_bytes), c->arena_bytes = arena_bytes;
    }
    const int64_t arena = *slot++ = (int64_t)aligned(c->arena, CACHE_LINE);
    for (int64_t n = 0; n < inputs; n++, word += 3) *slot++ = input_slot(c, word[0], word[1], word[2]);
    for (int64_t n = 0; n < outputs; n++, word += 3 + word[2])
        targets[n] = word[0], *slot++ = (int64_t)create_array(&c->pending[n], word[1], word[2], word + 3, 0);
    for (int64_t n = 0; n < prepacks; n++, word += 3, slot += 2)
        slot[0] = word[1] < 0 ? word[0] : arena + word[1], slot[1] = word[1] < 0 ? 0 : word[2];
    progress_t progress = {0};
    launch(c, word, slots, &progress);
    if (progress.check) {
        const check_t *check = &checks[progress.check - 1];
        if (progress.size < 0) fail(JITLOOM_FAILED, "%s: an element is outside its domain, at %s.", check->op, check->line);
        fail(JITLOOM_BAD_INDEX, "%s: %s %lld is out of range for size %lld, at %s.", check->op, check->what,
             (long long)progress.value, (long long)progress.size, check->line);
    }
    for (int64_t n = 0; n < outputs; n++) commit(c, n, targets[n]);
}

#ifdef __x86_64__
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };

/* Whether the processor has that bit, and the system saves the registers that `state` names. */
static int has_cpuid(unsigned leaf, unsigned subleaf, int answer, int bit, unsigned state) {
    unsigned r[4], saved, high;
    if (!__get_cpuid(1, r, r + 1, r + 2, r + 3) || !(r[ECX] & bit_OSXSAVE)) return 0;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
    if ((saved & state) != state || !__get_cpuid_count(leaf, 0, r, r + 1, r + 2, r + 3) || r[EAX] < subleaf) return 0;
    __cpuid_count(leaf, subleaf, r[EAX], r[EBX], r[ECX], r[EDX]);
    return r[answer] >> bit & 1;
}
#elif defined(__linux__)
#include <sys/auxv.h>
#define HAS_HWCAP(entry, bit) (getauxval(entry) >> (bit) & 1)
#else /* every processor of Apple's has the dot product of bytes, and no other is used there */
#define HAS_HWCAP(entry, bit) 1
#endif

static int default_threads(void) {
    const char *setting = getenv("OMP_NUM_THREADS");
    if (setting && atoi(setting) > 0) return atoi(setting);
    cpu_set_t allowed;
    long long cpus = sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&allowed), time, period;
    FILE *quota = fopen("/sys/fs/cgroup/cpu.max", "re"); /* a container's own */
    if (quota && fscanf(quota, "%lld %lld", &time, &period) == 2 && period > 0) cpus = min(cpus, (time + period - 1) / period);
    if (quota) fclose(quota);
    return index_maximum(cpus, 1);
}

jitloom_status EXPORTED(create)(model_t **model, int threads) {
    failure.text[0] = 0;
    if (setjmp(failure.exit)) return failure.status;
    if (model) *model = 0;
    if (!model || threads < 0) fail(JITLOOM_BAD_INPUT, "%s_create got a null pointer or a negative count of threads.", NAME);
    const char *missing = MISSING_FEATURE;
    if (missing) fail(JITLOOM_BAD_PROCESSOR, "%s was built for %s, and this processor lacks %s.", NAME, INSTRUCTION_SET, missing);
    *model = allocated(malloc(sizeof **model), sizeof **model);
    **model = (model_t){threads ? threads : default_threads(), PTHREAD_MUTEX_INITIALIZER};
    return JITLOOM_OK;
}

static context_t *take_context(model_t *model) {
    pthread_mutex_lock(&model->lock);
    context_t *c = model->idle;
    if (c) model->idle = c->next;
    pthread_mutex_unlock(&model->lock);
    return c ? c : allocated(calloc(1, sizeof *c), sizeof *c);
}

static void return_context(model_t *model, context_t *c) {
    for (int n = 0; n < VARIABLES; n++) drop(&c->at[n]);
    for (int n = 0; n < MOST_PENDING; n++) drop(&c->pending[n]);
    pthread_mutex_lock(&model->lock);
    c->next = model->idle, model->idle = c;
    pthread_mutex_unlock(&model->lock);
}

jitloom_status EXPORTED(run)(model_t *model, const jitloom_tensor *inputs, jitloom_tensor *outputs) {
    context_t *volatile c = 0;
    failure.text[0] = 0;
    if (setjmp(failure.exit)) {
        if (c) return_context(model, c);
        if (outputs) memset(outputs, 0, OUTPUTS * sizeof *outputs);
        return failure.status;
    }
    if (!model || !outputs || (INPUTS && !inputs)) fail(JITLOOM_BAD_INPUT, "%s_run got a null pointer.", NAME);
    c = take_context(model);
    c->threads = model->threads, c->inputs = inputs;
    program(c);
    for (int n = 0; n < OUTPUTS; n++) {
        const array_t *x = shared(c->pending[n]).array;
        outputs[n] = (jitloom_tensor){x->data, x->dtype, x->rank, x->shape};
    }
    return_context(model, c);
    return JITLOOM_OK;
}

void EXPORTED(free_outputs)(jitloom_tensor *outputs) {
    for (int n = 0; outputs && n < OUTPUTS; n++) {
        if (outputs[n].shape) free((char *)outputs[n].shape - offsetof(array_t, shape));
        outputs[n] = (jitloom_tensor){0};
    }
}

void EXPORTED(free)(model_t *model) {
    for (context_t *c; model && (c = model->idle); free(c)) {
        model->idle = c->next;
        free(c->arena), free(c->scratch);
    }
    free(model);
}

const char *EXPORTED(message)(void) { return failure.text; }
