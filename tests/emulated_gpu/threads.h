/* What a kernel and the scheduler in threads.cpp know of each other. */

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

enum class Exchange { none, indexed, up, down, butterfly, ballot };

extern "C" {
extern dim3 emulated_thread, emulated_block, emulated_block_size, emulated_grid_size;
void emulated_barrier(int line);
unsigned long long emulated_exchange(
    Exchange kind, unsigned mask, unsigned long long bits, int operand, int width);
}
