// Checks tilewright.hpp against the bundle that test_cpp.py saves. It prints each check that fails.
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <iterator>
#include <tilewright.hpp>

using namespace tilewright;

namespace {

int failures = 0, live_blocks = 0;

#define EXPECT(condition) \
  if (!(condition)) ++failures, std::cerr << "line " << __LINE__ << ": " #condition "\n"
#define EXPECT_ERROR(expression, status, text) EXPECT(fails([&] { expression; }, status, text))

template <class Body>
bool fails(Body body, tw_status status, const char* text) {
  try {
    body();
  } catch (const Error& error) {
    if (error.status() == status && std::string(error.what()).find(text) != std::string::npos) return true;
    std::cerr << error.status() << ": " << error.what() << "\n";
  }
  return false;
}

const tw_allocator kCounting{nullptr,
                             [](void*, const DLTensor* wanted, int, void*, void** data, void**) {
                               ++live_blocks;
                               return posix_memalign(data, 16,
                                                     size_t(wanted->shape[0]) * wanted->dtype.bits / 8);
                             },
                             [](void*, void* data, void*, void*) { --live_blocks, std::free(data); }};

float numbers[] = {1, 2, 3, 4, 5, 6};
const TensorView x(numbers, {3});

void results_outlive_their_bundle_and_are_freed_once(const std::string& path) {
  std::optional<Tensor> copy;
  {
    const Function add = Bundle(path)["add"].on(nullptr, &kCounting);
    const Tensor sum = add(add(x, x).tensor(), x).tensor();
    copy = sum;
  }
  EXPECT(live_blocks == 1 && copy->rank() == 1 && copy->size(0) == 3 && copy->data<float>()[2] == 9);
  EXPECT_ERROR(copy->data<int32_t>(), TW_ERROR_ARGUMENT, "another type");
  copy.reset();
  EXPECT(live_blocks == 0);
}

void views_keep_their_own_shape(const Bundle& bundle) {
  std::vector<TensorView> views(1, x);
  views[0] = TensorView(numbers, {2, 3}, kCpu, {1, 2});
  views.resize(100, views[0]);
  const Tensor row = bundle["last_row"](views[0]).tensor();
  EXPECT(row.data<float>() == numbers + 1 && row.numel() == 3 && row.stride(0) == 2);
  EXPECT(TensorView(numbers, {1, 2, 3}).stride(0) == 6 && TensorView(numbers, {}).numel() == 1);
  EXPECT_ERROR(TensorView(numbers, {2, 3}, kCpu, {1}), TW_ERROR_ARGUMENT, "as many strides");
  EXPECT_ERROR(TensorView(numbers, std::vector<int64_t>(17, 1)), TW_ERROR_ARGUMENT, "at most 16");
  EXPECT(TensorView(numbers, {2, 3}, {kDLCUDA, 1}).device().device_id == 1);
  EXPECT_ERROR(x.size(1), TW_ERROR_ARGUMENT, "no dimension 1");
}

void const_memory_is_never_written(const Bundle& bundle) {
  const float fixed[] = {7, 8, 9};
  const TensorView view(fixed, {3});
  EXPECT(bundle["add"](view, view).tensor().data<float>()[0] == 14);
  EXPECT_ERROR(bundle["add_into"](x, x, view), TW_ERROR_ARGUMENT, "read-only");
  EXPECT_ERROR(view.data<float>(), TW_ERROR_ARGUMENT, "read-only");
  EXPECT(view.data<const float>()[0] == 7);
}

void every_kind_of_value_crosses(const Bundle& bundle) {
  const std::map<std::string, std::vector<int>> table{{"sizes", {4, 5}}};
  const Result result = bundle["echo"](x, std::tuple(size_t(7), 0.5f, true, std::string("é")), table,
                                       std::optional<TensorView>(), kBfloat16);
  EXPECT(result.size() == 5 && result[0][0].integer() == 7 && result[0][1].real() == 0.5);
  EXPECT(result[0][2].boolean() && result[0][3].string() == "é" && result[1]["sizes"][1].integer() == 5);
  EXPECT(result[2].kind() == TW_NONE && result[3].dtype().code == kDLBfloat && result[4].integer() == 42);
  EXPECT_ERROR(result.tensor(), TW_ERROR_ARGUMENT, "not a tensor");
  EXPECT_ERROR(result[5], TW_ERROR_ARGUMENT, "no item 5");
  EXPECT_ERROR(result[1]["other"], TW_ERROR_ARGUMENT, "no key 'other'");
}

void a_configuration_is_explicit(const Bundle& bundle) {
  const Function chosen = bundle["chosen"];
  EXPECT(chosen(x).integer() == 1 && chosen.configured("block = 2")(x).integer() == 2);
  EXPECT_ERROR(chosen.configured("block=3"), TW_ERROR_NO_PLAN, "It has: 'block=2'");
}

void failures_are_exceptions(const Bundle& bundle) {
  EXPECT_ERROR(Bundle("absent.twb"), TW_ERROR_BUNDLE, "absent.twb: No such file");
  EXPECT_ERROR(bundle["sub"], TW_ERROR_ARGUMENT, "no function 'sub'");
  EXPECT_ERROR(bundle["add"](), TW_ERROR_ARGUMENT, "x is missing");
  EXPECT_ERROR(bundle["add"](x, TensorView(numbers, kFloat16, {3})), TW_ERROR_NO_PLAN, "float16");
  EXPECT_ERROR(bundle["chosen"](TensorView(numbers, {6})), TW_ERROR_NO_PLAN, " (test_cpp.py:");
}

}  // namespace

int main(int, char** argv) {
  std::ifstream file(argv[1], std::ios::binary);
  const std::string bytes(std::istreambuf_iterator<char>(file), {});
  const Bundle bundle(bytes.data(), bytes.size());
  results_outlive_their_bundle_and_are_freed_once(argv[1]);
  views_keep_their_own_shape(bundle);
  const_memory_is_never_written(bundle);
  every_kind_of_value_crosses(bundle);
  a_configuration_is_explicit(bundle);
  failures_are_exceptions(bundle);
  return failures;
}
