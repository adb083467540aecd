#include "thread_pool.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <cstdlib>

namespace tw::drivers {
namespace {

// Plain data: workers outlive main, and after a fork the child starts again from zeros.
struct Pool {
  std::atomic<bool> taken;
  int workers;
  // Odd while a job is open. A worker may touch the job only while it is counted in `inside`.
  alignas(64) std::atomic<uint32_t> epoch;
  std::atomic<uint32_t> sleepers;
  void (*body)(void*, uint64_t, uint64_t);
  void* context;
  uint64_t count;
  alignas(64) std::atomic<uint64_t> next;
  alignas(64) std::atomic<uint32_t> inside;
  std::atomic<uint32_t> caller_sleeps;
} pool;

void wake_all(std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, INT_MAX, 0, 0, 0);
}

// Spins for a moment before it sleeps, since the launches of a plan follow each other within microseconds.
void wait_while(std::atomic<uint32_t>& word, uint32_t value, std::atomic<uint32_t>& sleepers) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  while (word == value && std::chrono::steady_clock::now() < deadline) sched_yield();
  if (word != value) return;
  ++sleepers;
  while (word == value) syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, value, 0, 0, 0);
  --sleepers;
}

// Ranges shrink as the job nears its end: long ones stream well, and short ones even out the finish.
void work() {
  const uint64_t shares = 2 * (uint64_t(pool.workers) + 1);
  for (uint64_t begin = pool.next; begin < pool.count;) {
    const uint64_t end = begin + std::max<uint64_t>(1, (pool.count - begin) / shares);
    if (!pool.next.compare_exchange_weak(begin, end)) continue;
    pool.body(pool.context, begin, end);
    begin = pool.next;
  }
}

void* serve(void*) {
  for (uint32_t seen = 0;;) {
    wait_while(pool.epoch, seen, pool.sleepers);
    seen = pool.epoch;
    if (seen % 2 == 0) continue;
    ++pool.inside;
    if (pool.epoch == seen) work();
    if (--pool.inside == 0 && pool.caller_sleeps) wake_all(pool.inside);
  }
}

// Workers leave signals to the program's own threads. If one cannot be started, the others do its share.
void start_workers() {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (pthread_t thread;
       pool.workers + 1 < thread_count() && pthread_create(&thread, nullptr, serve, nullptr) == 0;) {
    pthread_detach(thread);
    ++pool.workers;
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

[[maybe_unused]] const int kForgetWorkersAfterFork = pthread_atfork(nullptr, nullptr, [] {
  pool.taken = false;
  pool.workers = 0;
  pool.epoch = pool.sleepers = pool.inside = pool.caller_sleeps = 0;
});

}  // namespace

int thread_count() {
  static const int count = [] {
    if (const char* text = std::getenv("TILEWRIGHT_NUM_THREADS"); text && *text) {
      char* end;
      const long wanted = std::strtol(text, &end, 10);
      return *end || wanted < 1 || wanted > 1024 ? 0 : int(wanted);
    }
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  }();
  return count;
}

void parallel_for(uint64_t count, void (*body)(void*, uint64_t, uint64_t), void* context) {
  if (count < 2 || thread_count() < 2 || pool.taken.exchange(true)) return body(context, 0, count);
  if (pool.workers == 0) start_workers();
  pool.body = body;
  pool.context = context;
  pool.count = count;
  pool.next = 0;
  ++pool.epoch;
  if (pool.sleepers) wake_all(pool.epoch);
  work();
  ++pool.epoch;
  while (const uint32_t inside = pool.inside) wait_while(pool.inside, inside, pool.caller_sleeps);
  pool.taken = false;
}

}  // namespace tw::drivers
