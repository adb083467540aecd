// Hard use of the C API, for the sanitizers to watch: `scenarios NAME BUNDLE COUNT`. The bundle is the
// released one. A failed check aborts.
#include <dlfcn.h>
#include <malloc.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>
#include <tilewright.hpp>

#include "container.h"
#include "reader.h"

using namespace tilewright;

#define CHECK(condition) \
  if (!(condition))      \
  std::fprintf(stderr, "line %d: %s\n%s\n", __LINE__, #condition, tw_last_error()), std::abort()

namespace {

std::string& path = *new std::string;  // threads use it during exit
int count;
float numbers[] = {1, 2, 3, 4, 5, 6};

template <class Body>
void on_eight_threads(Body body) {
  std::thread threads[8];
  for (int index = 0; index < 8; ++index) threads[index] = std::thread(body, index);
  for (std::thread& thread : threads) thread.join();
}

void add_and_check(const Function& add_many, int64_t size, DLDevice device = kCpu) {
  std::vector<float> x(size_t(size), float(size % 100));
  const TensorView view(x.data(), {size}, device);
  const Tensor sum = add_many(view, view).tensor();
  CHECK(sum.size(0) == size && (!size || sum.data<float>()[size - 1] == 3 * x[0]));
}

// Prints the heap's size after a tenth of the calls, and at the end.
void calls(DLDeviceType type) {
  if (type != kDLCPU) {
    void* standin = dlopen(type == kDLCUDA ? "libcuda.so.1" : "libamdhip64.so.7", RTLD_NOW);
    reinterpret_cast<void (*)(const char*, int64_t)>(dlsym(standin, "standin_set"))("recording", 0);
  }
  const Bundle shared(path);
  for (const int turns : {count / 80, count / 8 - count / 80}) {
    on_eight_threads([&](int index) {
      std::minstd_rand random(unsigned(turns + index));
      const DLDevice device{type, type == kDLCPU ? 0 : index % 2};
      const Function add_many = shared["add_many"];
      for (int turn = 0; turn < turns; ++turn) {
        // The largest go to the pool of workers.
        const int64_t size = random() % (turn % 1000 < 3 ? 1 << 20 : 3000);
        add_and_check(turn % 5000 == 1 ? Bundle(path)["add_many"] : add_many, size, device);
        if (turn % 50) continue;
        const TensorView x(numbers, {2}, device), y(numbers, {3}, device);
        const tw_value unequal[] = {tw_tensor(x), tw_tensor(x), tw_tensor(y)};
        CHECK(tw_call(shared["add_into"].get(), unequal, 3, nullptr, nullptr, nullptr) == TW_ERROR_REFUSED);
        CHECK(add_many.configured("more=2")(x, x).tensor().data<float>()[1] == 8);
      }
    });
    std::printf("%d\n", mallinfo().uordblks + mallinfo().hblkhd);
  }
}

// As the JIT does, one thread adds plans while others walk. File `n` has the plan that returns `n`.
void grafts() {
  const Bundle bundle(path + "0");
  const Function tuned = bundle["tuned"];
  on_eight_threads([&](int index) {
    for (int n = 1; index == 0 && n < count; ++n)
      tw::extend_function(*tuned.get(), tw::read_container((path + std::to_string(n)).c_str()).front);
    for (int n = 0; n < count; std::this_thread::yield()) {
      try {
        CHECK(tuned(TensorView(numbers, {n})).integer() == n);
        ++n;
      } catch (const Error& error) {
        CHECK(error.status() == TW_ERROR_NO_PLAN);
      }
    }
  });
}

// A second file has the same kernels, which there ask for more memory for their tiles.
void leaving() {
  static const Function& add_many = *new Function(Bundle(path)["add_many"]);
  struct Late {
    ~Late() { add_and_check(Bundle(path + ".larger")["add_many"], 2000); }
  };
  std::thread([] {
    thread_local Late destroyed_after_the_runtime_s_own;
    add_and_check(add_many, 2000);
  }).join();
  std::atexit([] {
    Late();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  });
  add_and_check(add_many, 1 << 20);
  static std::atomic<int> turns;
  for (int index = 0; index < 4; ++index)
    std::thread([index] {
      for (;; ++turns) add_and_check(index ? add_many : Bundle(path)["add_many"], index << 18);
    }).detach();
  while (turns < 8) std::this_thread::yield();
}

thread_local int64_t allocations_left = -1;

// Lets `attempt` allocate more and more, until it has enough. Returns its status then.
template <class Attempt>
tw_status starved(int step, Attempt attempt) {
  for (int64_t allowed = 0;; allowed += step) {
    allocations_left = allowed;
    const tw_status status = attempt();
    allocations_left = -1;
    CHECK(allowed || status == TW_ERROR_MEMORY);
    if (status != TW_ERROR_MEMORY) return status;
  }
}

void starving() {
  tw_bundle* bundle;
  tw_function *add_many, *describe;
  CHECK(!starved(count, [&] { return tw_bundle_open(path.c_str(), &bundle); }));
  CHECK(!tw_bundle_find(bundle, "add_many", &add_many) && !tw_bundle_find(bundle, "describe", &describe));
  const TensorView vector(numbers, {6}), matrix(numbers, {2, 3});
  const tw_value pair[] = {tw_tensor(vector), tw_tensor(vector)};
  const tw_value options[] = {tw_string("flag"), tw_bool(1), tw_string("size"), tw_int(4)};
  const tw_value mixed[] = {tw_tensor(matrix), tw_int(5), tw_items(TW_DICT, options, 4)};
  tw_results* results;
  CHECK(!starved(1, [&] { return tw_call(add_many, pair, 2, nullptr, nullptr, &results); }));
  CHECK(Result(results).tensor().data<float>()[5] == 18);
  CHECK(!starved(1, [&] { return tw_call(describe, mixed, 3, nullptr, nullptr, &results); }));
  CHECK(Result(results)["rest"][4].integer() == 8);
  CHECK(starved(1, [&] { return tw_call(add_many, mixed, 2, nullptr, nullptr, nullptr); }) ==
        TW_ERROR_NO_PLAN);
  allocations_left = 0;
  tw_bundle_close(bundle);
  allocations_left = -1;
}

// The allocator fails in each way at the result, and then at the workspace.
void allocators() {
  static int way, good_ones, live;
  const tw_allocator allocator{
      nullptr,
      [](void*, const DLTensor*, int, void*, void** data, void** handle) {
        const bool bad = good_ones-- == 0;
        if (bad && way == 0) return 1;
        if (bad && way == 1) throw 7;
        ++live, *handle = std::malloc(1024);
        *data = !bad ? *handle : way == 2 ? nullptr : static_cast<char*>(*handle) + 4;
        return 0;
      },
      [](void*, void*, void* handle, void*) { --live, std::free(handle); }};
  const Function add_many = Bundle(path)["add_many"];
  const TensorView x(numbers, {6});
  const tw_value pair[] = {tw_tensor(x), tw_tensor(x)};
  for (int turn = 0; turn < 8; ++turn) {
    way = turn / 2, good_ones = turn % 2;
    tw_results* results;
    const tw_status status = tw_call(add_many.get(), pair, 2, nullptr, &allocator, &results);
    CHECK(status == (way == 1 ? TW_ERROR_INTERNAL : TW_ERROR_MEMORY) && !results && live == 0);
  }
  add_and_check(add_many, 6);
}

// Misuse that shows only in the runtime's own code, and so proves that a sanitizer watches it.
void planted(const std::string& fault) {
  const Function add_many = Bundle(path)["add_many"];
  const auto sizes = new int64_t[2]{0, 0};
  const DLTensor x{numbers,
                   kCpu,
                   1,
                   dtype_of<float>(),
                   reinterpret_cast<int64_t*>(uintptr_t(sizes) + (fault == "misaligned")),
                   nullptr,
                   0};
  const tw_value pair[] = {tw_tensor(&x), tw_tensor(&x)};
  if (fault == "freed") delete[] sizes;
  std::atomic<bool> written{false};
  std::thread writer([&] {
    if (fault == "race") sizes[0] = 1;
    written.store(true, std::memory_order_relaxed);
  });
  while (!written.load(std::memory_order_relaxed)) std::this_thread::yield();
  for (int turn = 0; turn < 10; ++turn) {
    tw_results* never_released;
    tw_call(add_many.get(), pair, 2, nullptr, nullptr, fault == "leak" ? &never_released : nullptr);
  }
  writer.join();
  if (fault != "freed") delete[] sizes;
}

}  // namespace

void* operator new(size_t bytes) {
  if (allocations_left == 0) throw std::bad_alloc();
  allocations_left -= allocations_left > 0;
  return std::malloc(bytes);
}
void* operator new[](size_t bytes) { return operator new(bytes); }
void operator delete(void* data) noexcept { std::free(data); }
void operator delete(void* data, size_t) noexcept { std::free(data); }
void operator delete[](void* data) noexcept { std::free(data); }
void operator delete[](void* data, size_t) noexcept { std::free(data); }

int main(int, char** argv) {
  path = argv[2], count = std::atoi(argv[3]);
  const std::map<std::string, void (*)()> scenarios = {{"cpu", [] { calls(kDLCPU); }},
                                                       {"cuda", [] { calls(kDLCUDA); }},
                                                       {"hip", [] { calls(kDLROCM); }},
                                                       {"grafts", grafts},
                                                       {"leaving", leaving},
                                                       {"starving", starving},
                                                       {"allocators", allocators},
                                                       {"freed", [] { planted("freed"); }},
                                                       {"misaligned", [] { planted("misaligned"); }},
                                                       {"leak", [] { planted("leak"); }},
                                                       {"race", [] { planted("race"); }}};
  scenarios.at(argv[1])();
}
