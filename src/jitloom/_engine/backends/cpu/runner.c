/* Executes a plan's command buffer, and divides each large kernel's tasks among a thread pool. */

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define SCRATCH_BYTES (16 << 20) /* only the pages that a kernel touches are ever mapped */
#define MAX_ARGUMENTS 16384
#define MAX_GUESTS 1024
#define MAX_SHARES 256
#define CHUNKS_PER_THREAD 8
#define SPIN_NANOSECONDS 200000
#define SLICE_NANOSECONDS 250000000 /* how long Python's thread may go without seeing a signal */
#define MAX_CHUNK_COST 4096            /* so that a time slice ends on time */
#define NEVER INT64_MAX

typedef void kernel_t(const int64_t *args, int64_t begin, int64_t end, void *scratch);

/* Sources of an argument other than a slot of the frame; see compiled.py. */
enum { LITERAL = -1, IN_FRAME = -2, FAULT = -3 };

/* As in runner.py. */
enum { UNFINISHED, FINISHED, FAULTED, CANCELLED, NO_SCRATCH };
typedef struct {
    int64_t check, value, size; /* a fault */
    int64_t outcome, commands_begun;
    int64_t is_resumed, stop; /* a resumed run takes as long as it needs to reach command `stop` */
    atomic_llong is_cancelled;
} progress_t;

/* Each thread has a share of the chunks, which it takes in order. So it tends to meet the data that
 * it touched in the previous kernel, and those that it has prefetched. Then it steals others' last. */
typedef struct { _Alignas(64) atomic_ullong ends; } share_t; /* the first chunk left, and above it the end */
static struct {
    _Alignas(64) atomic_llong unclaimed;
    kernel_t *kernel;
    int64_t tasks, chunks, sharers;
    _Alignas(64) atomic_llong unfinished;
    share_t shares[MAX_SHARES];
    int64_t args[MAX_ARGUMENTS];
} job;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
static atomic_int sleepers;
static int workers, forks_watched;
static void *caller_scratch;

/* Another library's OpenMP threads spin long after its last op, so they stand in for the pool. */
typedef struct { void (*parallel)(void (*member)(void *), void *data, unsigned threads, unsigned flags); int64_t threads; } team_t;
static team_t team;
static atomic_int is_in_team;

static inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static int64_t take_chunk(int is_caller) {
    static atomic_int numbered;
    static _Thread_local int number;
    if (!is_caller && !number) number = ++numbered;
    const int64_t own = is_caller || job.sharers == 1 ? 0 : 1 + (number - 1) % (job.sharers - 1);
    for (int64_t at = own;; at = (at + 1) % job.sharers) {
        atomic_ullong *const ends = &job.shares[at].ends;
        for (unsigned long long seen = *ends; (uint32_t)seen < seen >> 32;)
            if (atomic_compare_exchange_weak(ends, &seen, at == own ? seen + 1 : seen - (1ull << 32)))
                return at == own ? (uint32_t)seen : (seen >> 32) - 1;
    }
}

/* The job cannot change between a successful claim and the end of that chunk. */
static int run_one_chunk(void *scratch, int is_caller) {
    long long left = atomic_load(&job.unclaimed);
    do {
        if (left <= 0) return 0;
    } while (!atomic_compare_exchange_weak(&job.unclaimed, &left, left - 1));
    const int64_t chunk = take_chunk(is_caller);
    job.kernel(job.args, chunk * job.tasks / job.chunks, (chunk + 1) * job.tasks / job.chunks, scratch);
    job.unfinished--;
    return 1;
}

static void *worker_main(void *scratch) {
    for (;;) {
        while (run_one_chunk(scratch, 0)) {}
        const int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
        for (int spins = 1; job.unclaimed <= 0 && (spins % 64 || nanoseconds() < deadline); spins++)
            relax();
        if (job.unclaimed > 0) continue;
        pthread_mutex_lock(&lock);
        sleepers++;
        while (job.unclaimed <= 0) pthread_cond_wait(&wake, &lock);
        sleepers--;
        pthread_mutex_unlock(&lock);
    }
    return 0;
}

static void forget_workers(void) {
    workers = sleepers = 0;
    job.unclaimed = job.unfinished = 0;
    pthread_mutex_init(&lock, 0);
    pthread_cond_init(&wake, 0);
}

/* With fewer workers than asked for, the caller simply does more. */
static void start_workers(int wanted) {
    if (!forks_watched) forks_watched = !pthread_atfork(0, 0, forget_workers);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (; workers < wanted; workers++) {
        pthread_t thread;
        void *scratch = aligned_alloc(4096, SCRATCH_BYTES);
        if (scratch && !pthread_create(&thread, 0, worker_main, scratch)) pthread_detach(thread);
        else free(scratch);
    }
    pthread_sigmask(SIG_SETMASK, &before, 0);
}

static void wake_workers(int threads) {
    if (is_in_team || threads < 2) return;
    if (workers < threads - 1) start_workers(threads - 1);
    if (sleepers) {
        pthread_mutex_lock(&lock);
        pthread_cond_broadcast(&wake);
        pthread_mutex_unlock(&lock);
    }
}

static void dispatch(kernel_t *kernel, int64_t tasks, int64_t chunks, int threads) {
    const int64_t sharers = min(min(threads, MAX_SHARES), chunks);
    for (int64_t n = 0; n < sharers; n++) {
        const uint64_t first = (n * chunks + sharers - 1) / sharers, end = ((n + 1) * chunks + sharers - 1) / sharers;
        atomic_store_explicit(&job.shares[n].ends, first | end << 32, memory_order_relaxed);
    }
    atomic_store_explicit(&job.unfinished, chunks, memory_order_relaxed);
    job.kernel = kernel, job.tasks = tasks, job.chunks = chunks, job.sharers = sharers;
    job.unclaimed = chunks;
    wake_workers(threads);
}

/* Whether the job has ended. If the deadline comes first, the workers go on with it. */
static int work_and_wait(const progress_t *progress, int64_t deadline) {
    do {
        if (progress->is_cancelled) job.unfinished -= atomic_exchange(&job.unclaimed, 0);
        if (deadline != NEVER && nanoseconds() > deadline) return 0;
    } while (run_one_chunk(caller_scratch, 1));
    for (int spins = 0; job.unfinished; spins++) {
        if (spins < 4096) relax();
        else sched_yield();
    }
    return 1;
}

static inline int64_t resolve(const int64_t *pair, const int64_t *frame, progress_t *progress) {
    const int64_t source = pair[0];
    return pair[1] + (source >= 0 ? frame[source] : source == LITERAL ? 0
                      : source == IN_FRAME ? (int64_t)frame : (int64_t)progress);
}

static const int64_t *command_at(const int64_t *first, int64_t number) {
    while (number--) first += 5 + 2 * first[2];
    return first;
}

/* A fork's arguments, and those that the runner adds: the commands that follow it, and their times. */
typedef struct { int64_t commands, *shard_slot, slots_to_end, *first, *frame, *times; progress_t *progress; } fork_t;

/* Completes a fork's `count` arguments, and skips its commands, which start at `buffer`. */
static const int64_t *enter_fork(int64_t *args, int64_t count, const int64_t *buffer, const int64_t *frame, int64_t *times, progress_t *progress) {
    const int64_t added[] = {(int64_t)buffer, (int64_t)frame, times ? (int64_t)(times + progress->commands_begun) : 0, (int64_t)progress};
    memcpy(args + count, added, sizeof added);
    progress->commands_begun += args[0];
    return command_at(buffer, args[0]);
}

/* A task runs a whole loop for one shard, on its own copy of the frame and its cursors. */
static void run_shards(const int64_t *fork_args, int64_t begin, int64_t end, void *scratch) {
    fork_t fork;
    memcpy(&fork, fork_args, sizeof fork);
    const int64_t shard_slot = fork.shard_slot - fork.frame, slots = shard_slot + fork.slots_to_end;
    int64_t *args = scratch, *frame = memcpy(args + MAX_ARGUMENTS, fork.frame, slots * sizeof *frame);
    scratch = frame + (slots | 511) + 1;
    for (int64_t shard = begin; shard < end; shard++) {
        progress_t own = {0};
        const int64_t *buffer = fork.first;
        int64_t *times = shard ? 0 : fork.times;
        frame[shard_slot] = shard;
        while (own.commands_begun < fork.commands && !own.check && !fork.progress->is_cancelled) {
            kernel_t *kernel = (kernel_t *)buffer[0];
            const int64_t count = buffer[2], tasks = resolve(buffer + 3, frame, &own);
            const int64_t command = own.commands_begun++, started = times ? nanoseconds() : 0;
            buffer += 5;
            for (int64_t n = 0; n < count; n++, buffer += 2) args[n] = resolve(buffer, frame, &own);
            if (!kernel) kernel = run_shards, buffer = enter_fork(args, count, buffer, frame, 0, &own);
            if (tasks > 0) kernel(args, 0, tasks, scratch);
            if (times) times[command] += nanoseconds() - started;
            if (own.commands_begun <= command) buffer = command_at(fork.first, own.commands_begun);
        }
        if (own.check && __sync_bool_compare_and_swap(&fork.progress->check, 0, own.check))
            fork.progress->value = own.value, fork.progress->size = own.size;
    }
}

/* A command buffer is the thread count and the command count, and then for each command: the kernel,
 * its cost in chunks, its argument count, and a (source, offset) for its tasks and each argument.
 * A loop's last command jumps back, by lowering `commands_begun`. A kernel of 0 is a fork.
 * A run that would outlast a time slice returns UNFINISHED, and must be resumed before another starts.
 * Where `times` is given, each command's nanoseconds are added to it. */
static void execute(const int64_t *buffer, const int64_t *frame, progress_t *progress, int64_t *times) {
    static int64_t started, command;
    const int planned_threads = *buffer++, threads = team.threads ? team.threads : planned_threads;
    const int is_resumed = progress->is_resumed;
    const int64_t commands = *buffer++, stop = is_resumed ? progress->stop : commands;
    const int64_t *const first = buffer, *loop_head = buffer;
    int64_t loop_head_number = 0;
    if (!caller_scratch && !(caller_scratch = aligned_alloc(4096, SCRATCH_BYTES))) {
        progress->outcome = NO_SCRATCH;
        return;
    }
    const int64_t deadline = is_resumed ? NEVER : nanoseconds() + SLICE_NANOSECONDS;
    if (is_resumed) {
        buffer = command_at(first, progress->commands_begun);
        if (job.unclaimed > 0) wake_workers(threads);
        work_and_wait(progress, NEVER);
        if (times && started) times[command] += nanoseconds() - started;
    }
    started = 0;
    while (progress->commands_begun < stop && !progress->check && !progress->is_cancelled) {
        kernel_t *kernel = (kernel_t *)buffer[0];
        const int64_t cost = buffer[1], count = buffer[2], tasks = resolve(buffer + 3, frame, progress);
        const int64_t even = threads > 1 ? min(cost, threads * CHUNKS_PER_THREAD) : 1;
        const int64_t chunks = min(tasks, cost / MAX_CHUNK_COST > even ? cost / MAX_CHUNK_COST : even);
        if (!is_resumed && cost && tasks > 0 && (cost > 2 * MAX_CHUNK_COST * chunks || nanoseconds() > deadline)) return;
        buffer += 5;
        for (int64_t n = 0; n < count; n++, buffer += 2) job.args[n] = resolve(buffer, frame, progress);
        command = progress->commands_begun++;
        if (!kernel) kernel = run_shards, buffer = enter_fork(job.args, count, buffer, frame, times, progress);
        if (tasks <= 0) continue;
        if (times) started = nanoseconds();
        if (chunks > 1) {
            dispatch(kernel, tasks, chunks, threads);
            if (!work_and_wait(progress, deadline)) return;
        } else {
            kernel(job.args, 0, tasks, caller_scratch);
        }
        if (times) times[command] += nanoseconds() - started, started = 0;
        if (progress->commands_begun <= command) {
            if (progress->commands_begun != loop_head_number)
                loop_head = command_at(first, loop_head_number = progress->commands_begun);
            buffer = loop_head;
        }
    }
    progress->outcome = progress->check ? FAULTED : progress->is_cancelled ? CANCELLED
                        : progress->commands_begun == commands ? FINISHED : UNFINISHED;
}

static int has_parallel_command(const int64_t *buffer) {
    const int64_t *command = buffer + 2;
    for (int64_t left = buffer[1]; left--; command = command_at(command, 1))
        if (command[1] > 1) return 1;
    return 0;
}

typedef struct { const int64_t *buffer, *frame; progress_t *progress; int64_t *times; pthread_t caller; atomic_int guests; } team_run_t;

static void team_member(void *data) {
    static void *scratches[MAX_GUESTS];
    team_run_t *run = data;
    if (pthread_equal(pthread_self(), run->caller)) {
        execute(run->buffer, run->frame, run->progress, run->times);
        is_in_team = 0;
        return;
    }
    const int guest = run->guests++;
    if (guest >= MAX_GUESTS || !(scratches[guest] || (scratches[guest] = aligned_alloc(4096, SCRATCH_BYTES)))) return;
    for (int64_t spins = 0; is_in_team; spins++) {
        if (run_one_chunk(scratches[guest], 0)) spins = 0;
        else if (spins < 4096) relax();
        else sched_yield();
    }
}

/* Executes `buffer`. Without one, `frame` is the `team_t` for the runs that follow. */
void KERNEL(const int64_t *buffer, const int64_t *frame, progress_t *progress, int64_t *times) {
    if (!buffer) {
        memcpy(&team, frame, sizeof team);
    } else if (team.parallel && team.threads > 1 && !progress->is_resumed && has_parallel_command(buffer)) {
        team_run_t run = {buffer, frame, progress, times, pthread_self()};
        is_in_team = 1;
        team.parallel(team_member, &run, team.threads, 0);
    } else {
        execute(buffer, frame, progress, times);
    }
}
