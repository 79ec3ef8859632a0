/* Runs a grid on the host: one block at a time, and each of its threads on a fiber.
 *
 * A warp goes as far as it can before the next one starts, blocks run last to first, and odd blocks
 * take their threads backwards, so that a kernel which counts on any order gives a wrong result. */

#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <ucontext.h>

#include <utility>

#include "threads.h"

dim3 emulated_thread, emulated_block, emulated_block_size, emulated_grid_size;

namespace {

using u64 = unsigned long long;
constexpr int WARP = 32, MAX_THREADS = 1024, MAX_WORDS = 512, STACK_BYTES = 256 << 10;

enum Outcome { FINISHED, ILLEGAL_ADDRESS, MISALIGNED, DIVIDED_BY_ZERO, SPLIT_BARRIER, SPLIT_WARP };
enum State { READY, AT_BARRIER, AT_EXCHANGE, EXITED };

struct Fiber { jmp_buf resume; };

struct Thread {
    State state;
    Fiber *fiber;
    dim3 index;
    int line, operand, width;
    Exchange kind;
    unsigned mask;
    u64 given, received;
};

Thread threads[MAX_THREADS], *current;
Fiber fibers[MAX_THREADS], *idle[MAX_THREADS], *newest;
int idle_count;
char *stacks;
jmp_buf scheduler;
sigjmp_buf launch;
void *kernel;
const u64 *words;
void (*call_kernel)();

/* The caller clears the stack, so a kernel may be given more words than it takes. */
template <size_t... N> void call_with(std::index_sequence<N...>) {
    ((void (*)(decltype(N)...))kernel)(words[N]...);
}
template <size_t COUNT> void call_padded() { call_with(std::make_index_sequence<COUNT>()); }

void pause(State state) {
    current->state = state;
    if (!_setjmp(current->fiber->resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
    if (!_setjmp(newest->resume)) _longjmp(scheduler, 1);
    for (;;) {
        call_kernel();
        pause(EXITED);
    }
}

void make_fibers() {
    if (!stacks) stacks = (char *)malloc((size_t)MAX_THREADS * STACK_BYTES);
    for (idle_count = 0; idle_count < MAX_THREADS; idle_count++) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {stacks + (size_t)idle_count * STACK_BYTES, 0, STACK_BYTES};
        context.uc_link = nullptr;
        makecontext(&context, fiber_main, 0);
        newest = idle[idle_count] = &fibers[idle_count];
        if (!_setjmp(scheduler)) setcontext(&context);
    }
}

void resume(Thread &thread) {
    current = &thread;
    emulated_thread = thread.index;
    if (!thread.fiber) thread.fiber = idle[--idle_count];
    if (!_setjmp(scheduler)) _longjmp(current->fiber->resume, 1);
    if (current->state == EXITED) idle[idle_count++] = current->fiber;
}

int source_lane(const Thread &thread, int lane) {
    const int first = lane & -thread.width, end = first + thread.width, step = thread.operand;
    switch (thread.kind) {
    case Exchange::indexed: return first + (step & (thread.width - 1));
    case Exchange::up: return lane - step >= first ? lane - step : lane;
    case Exchange::down: return lane + step < end ? lane + step : lane;
    case Exchange::butterfly: return (lane ^ step) < end ? lane ^ step : lane;
    default: return lane;
    }
}

/* Lets go each group whose living members have all arrived. */
bool finish_exchanges(Thread *warp, int lanes) {
    unsigned waiting = 0, living = 0, released = 0;
    for (int l = 0; l < lanes; l++) {
        waiting |= unsigned(warp[l].state == AT_EXCHANGE) << l;
        living |= unsigned(warp[l].state != EXITED) << l;
    }
    if (!waiting) return false;
    for (int l = 0; l < lanes; l++) {
        Thread &thread = warp[l];
        if (!(waiting >> l & 1) || thread.mask & living & ~waiting) continue;
        const unsigned group = thread.mask & waiting;
        const int source = source_lane(thread, l);
        if (!(group >> l & 1)) siglongjmp(launch, SPLIT_WARP);
        /* What a lane outside the group holds is undefined. */
        thread.received = group >> source & 1 ? warp[source].given : 0x7fff7fff7fff7fff;
        if (thread.kind == Exchange::ballot) {
            thread.received = 0;
            for (int m = 0; m < lanes; m++)
                if (group >> m & 1 && warp[m].given) thread.received |= 1u << m;
        }
        thread.state = READY;
        released |= 1u << l;
    }
    if (!released) siglongjmp(launch, SPLIT_WARP);
    return true;
}

bool finish_barrier(int count) {
    int line = 0;
    for (Thread *thread = threads; thread < threads + count; thread++) {
        if (thread->state != AT_BARRIER) continue;
        if (line && line != thread->line) siglongjmp(launch, SPLIT_BARRIER);
        line = thread->line;
        thread->state = READY;
    }
    return line;
}

void run_block(int count, bool backwards) {
    for (int n = 0; n < count; n++) threads[n].state = READY, threads[n].fiber = nullptr;
    const int warps = (count + WARP - 1) / WARP;
    do {
        for (int w = 0; w < warps; w++) {
            const int first = (backwards ? warps - 1 - w : w) * WARP;
            const int lanes = count - first < WARP ? count - first : WARP;
            do {
                for (int l = 0; l < lanes; l++) {
                    Thread &thread = threads[first + (backwards ? lanes - 1 - l : l)];
                    if (thread.state == READY) resume(thread);
                }
            } while (finish_exchanges(threads + first, lanes));
        }
    } while (finish_barrier(count));
}

dim3 unravel(u64 n, dim3 size) { return dim3(n % size.x, n / size.x % size.y, n / size.x / size.y); }

void run_grid() {
    const dim3 grid = emulated_grid_size, block = emulated_block_size;
    const int count = block.x * block.y * block.z;
    for (int n = 0; n < count; n++) threads[n].index = unravel(n, block);
    for (u64 n = (u64)grid.x * grid.y * grid.z; n--;) {
        emulated_block = unravel(n, grid);
        run_block(count, n % 2);
    }
}

/* The alignment checks that kernels are compiled with end in a trap. */
constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP};

void on_signal(int number) {
    if (number == SIGSEGV || number == SIGBUS) siglongjmp(launch, ILLEGAL_ADDRESS);
    siglongjmp(launch, number == SIGFPE ? DIVIDED_BY_ZERO : MISALIGNED);
}

}  // namespace

void emulated_barrier(int line) {
    current->line = line;
    pause(AT_BARRIER);
}

u64 emulated_exchange(Exchange kind, unsigned mask, u64 bits, int operand, int width) {
    current->kind = kind, current->mask = mask, current->given = bits;
    current->operand = operand, current->width = width;
    pause(AT_EXCHANGE);
    return current->received;
}

/* `arguments` has MAX_WORDS words, and `sizes` is the grid's and then the block's. */
extern "C" int emulated_launch(void *function, const u64 *arguments, int count, const unsigned *sizes) {
    if (idle_count != MAX_THREADS) make_fibers();  /* a fault leaves some in mid-flight */
    kernel = function, words = arguments;
    call_kernel = count <= 8 ? call_padded<8> : count <= 32 ? call_padded<32> : call_padded<MAX_WORDS>;
    emulated_grid_size = dim3(sizes[0], sizes[1], sizes[2]);
    emulated_block_size = dim3(sizes[3], sizes[4], sizes[5]);

    struct sigaction ours = {}, theirs[NSIG];
    ours.sa_handler = on_signal;
    for (int number : SIGNALS) sigaction(number, &ours, &theirs[number]);
    const int outcome = sigsetjmp(launch, 1);
    if (outcome == FINISHED) run_grid();
    for (int number : SIGNALS) sigaction(number, &theirs[number], nullptr);
    return outcome;
}
