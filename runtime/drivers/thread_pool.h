#pragma once

#include <cstdint>

namespace tw::drivers {

// TILEWRIGHT_NUM_THREADS, else the processors that this process may use. 0 if the variable is malformed.
int thread_count();

// Calls `body` on disjoint ranges that cover [0, count), and returns when all are done. The calling thread
// takes part; while the pool serves another caller, it works alone.
void parallel_for(uint64_t count, void (*body)(void* context, uint64_t begin, uint64_t end), void* context);

}  // namespace tw::drivers
