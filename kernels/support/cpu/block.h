// What a kernel shares with its scheduler, which is src/backend/cpu/block.rs.
#pragma once

typedef decltype(sizeof 0) size_t;

namespace devsession_cpu {

enum Reason : unsigned { block_barrier, warp_barrier, convergence, grid_barrier, pause, step };

struct Wait {
    Reason reason;
    unsigned thread;
    unsigned mask; // In: the lanes to wait for, or a step's place in the code. Out: the lanes that came, or
                   // after a pause whether the block seems to be waiting.
    unsigned long long value;
    unsigned long long values[32]; // In, for a pause or a step: the first is the address that is polled.
};

struct ThreadBlock {
    unsigned blocks[3], threads[3], index[3];
    unsigned next, count;
    unsigned rank;  // Of the running thread.
    unsigned polls; // Its atomics and fences since its last pause.
    unsigned round; // How often waiting threads have been released.
    bool has_read_clock;
    char* stack_top;
    void (*wait)(ThreadBlock*, Wait*);
    // `code` tells the place. The file and the line serve where that can't be looked up.
    void (*fail)(ThreadBlock*, const char* what, const char* file, int line, const void* code);
    void* (*allocate)(size_t);
    void (*release)(ThreadBlock*, void*, const void* code);
};

} // namespace devsession_cpu

// What `watch.cpp` is told of, besides plain reads and writes.
enum devsession_access_kind : unsigned { devsession_reads = 0, devsession_writes = 1, devsession_is_atomic = 2, devsession_updates = 5 };
extern "C" {
void devsession_watch_access(const volatile void* place, size_t bytes, unsigned kind, const void* code);
void devsession_watch_block();
void devsession_watch_wait(const devsession_cpu::Wait*, bool is_over);
void devsession_watch_fence();
void devsession_watch_allocation(void*);
}
