// Calls `axpy` from ops.twb, on the CPU and on an NVIDIA GPU if there is one.
#include <iostream>
#include <tilewright.hpp>

#include "../gpu.h"
#include "ops.h"

namespace tw = tilewright;

namespace {

constexpr int64_t kLength = 100003;
constexpr size_t kBytes = kLength * sizeof(float);

void verify(const char* device, const float* result) {
  for (int64_t i = 0; i < kLength; ++i)
    if (result[i] != 0.5f * float(i) + 3)
      throw std::runtime_error("element " + std::to_string(i) + " is wrong");
  std::cout << "C++ on " << device << ": " << kLength << " values are right\n";
}

void run(const char* path) {
  std::vector<float> x(kLength), y(kLength, 3), host(kLength);
  for (int64_t i = 0; i < kLength; ++i) x[i] = float(i);
  const tw::Bundle bundle(path);

  // Through the generated header, the compiler checks the arguments.
  ops_functions ops;
  tw::check(ops_bind(bundle.get(), &ops));
  const auto axpy = [&](const tw::TensorView& a, const tw::TensorView& b) {
    return tw::invoke(ops_axpy, &ops, 0.5, a, b, /*stream=*/nullptr, /*allocator=*/nullptr).tensor();
  };
  verify("cpu", axpy({x.data(), {kLength}}, {y.data(), {kLength}}).data<float>());

  if (gpu_open()) {
    using Memory = std::unique_ptr<float, void (*)(void*)>;
    const Memory a(static_cast<float*>(gpu_copy_of(x.data(), kBytes)), gpu_free);
    const Memory b(static_cast<float*>(gpu_copy_of(y.data(), kBytes)), gpu_free);
    const DLDevice device{kDLCUDA, 0};
    const tw::Tensor result = axpy({a.get(), {kLength}, device}, {b.get(), {kLength}, device});
    gpu_read(host.data(), result.data<float>(), kBytes);
    verify("cuda", host.data());
  }

  // By name, with no generated header. The host code's checks hold either way.
  try {
    bundle["axpy"](0.5, tw::TensorView(x.data(), {8}), tw::TensorView(y.data(), {4}));
  } catch (const tw::Error& error) {
    std::cout << "Refused, as it should be: " << error.what() << "\n";
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return std::cerr << "usage: " << argv[0] << " BUNDLE\n", 2;
  try {
    run(argv[1]);
  } catch (const std::exception& error) {
    return std::cerr << error.what() << "\n", 1;
  }
}
