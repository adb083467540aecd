// Fuzzes the reader and the evaluator. An input is a manifest: it is sealed with right checksums, read, and
// its functions are called on a driver that runs no code. fuzzing.py builds this, with libFuzzer or with
// `main` below.
#include <tilewright_driver.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <random>
#include <sstream>
#include <vector>

#include "checksum.h"

#define CHECK(condition) \
  if (!(condition))      \
  std::fprintf(stderr, "line %d: %s\n%s\n", __LINE__, #condition, tw_last_error()), std::abort()

namespace {

using Random = std::minstd_rand;
using Text = const char*;

constexpr size_t kBinaryBytes = 1024;  // as in fuzzing.py
constexpr int64_t kEdges[] = {0,
                              1,
                              -1,
                              2,
                              3,
                              16,
                              17,
                              63,
                              64,
                              255,
                              1024,
                              65535,
                              65536,
                              1 << 20,
                              INT32_MAX,
                              INT32_MIN,
                              1ll << 31,
                              1ll << 32,
                              1ll << 61,
                              1ll << 62,
                              INT64_MAX,
                              INT64_MIN,
                              0x7FF0ll << 48,
                              0x7FF8ll << 48,
                              0x43E0ll << 48};

struct {
  long read, called, launched;
} seen;
volatile unsigned sink;

template <class List>
auto pick(Random& random, const List& list) {
  return list[random() % std::size(list)];
}

void touch(const void* data, size_t bytes) {
  for (size_t at = 0; at < bytes; ++at) sink = sink + static_cast<const uint8_t*>(data)[at];
}

// ---- Changing a manifest so that it is still JSON ----

// The end of the value that starts at `at`.
size_t end_of(const std::string& text, size_t at) {
  for (int depth = 0; at < text.size(); ++at) {
    if (!depth && std::strchr(",]}", text[at])) break;
    if (text[at] == '"') at = std::min(text.find('"', at + 1), text.size() - 1);
    depth += (text[at] == '[' || text[at] == '{') - (text[at] == ']' || text[at] == '}');
  }
  return at;
}

size_t some_value(const std::string& text, Random& random) {
  size_t at = text.find_first_of(":,[", random() % text.size());
  if (at == text.npos) return 0;
  const size_t quote = text[++at] == '"' ? text.find('"', at + 1) : text.npos;
  return quote != text.npos && text[quote + 1] == ':' ? quote + 2 : at;
}

void mutate(std::string& text, Random& random) {
  const size_t at = some_value(text, random), size = end_of(text, at) - at;
  const std::string old = text.substr(at, size);
  const bool number = std::isdigit(uint8_t(text[at])) || text[at] == '-';
  const unsigned way = random() % 16;
  if (way == 0) {
    text.erase(at, size + (text[at + size] == ','));
  } else if (way == 1) {
    for (int copies = 1 << random() % 6; copies--;) text.insert(at, old + ",");
  } else if (number && way > 3) {
    text.replace(at, size, std::to_string(way < 10 ? pick(random, kEdges) : int64_t(random() % 24)));
  } else {
    // Another value, and if possible one of this type under the same key.
    const size_t context = std::min<size_t>(at, random() % 8);
    size_t from = text.find(text.substr(at - context, context + 1), random() % text.size());
    from = way == 2 || from == text.npos ? some_value(text, random) : from + context;
    text.replace(at, size, text.substr(from, end_of(text, from) - from));
  }
}

// ---- Using what was read ----

void walk(const tw_value& value) {
  CHECK(value.kind >= TW_NONE && value.kind <= TW_DICT);
  if (value.kind == TW_STRING) touch(value.as.string, std::strlen(value.as.string));
  for (int dim = 0; value.kind == TW_TENSOR && dim < value.as.tensor->ndim; ++dim) {
    CHECK(value.as.tensor->shape[dim] >= 0);
    touch(value.as.tensor->strides + dim, 8);
  }
  for (uint32_t index = 0; value.kind >= TW_TUPLE && index < value.count; ++index)
    walk(value.as.items[index]);
}

// The arguments have the signatures of the seeds. Now and then a number is extreme, or a field is wrong.
void call(tw_function* function, const std::string& name, Random& random) {
  const auto number = [&](int64_t usual) { return random() % 8 ? usual : pick(random, kEdges); };
  const bool half = name == "tiles", matrix = half || name == "describe";
  int64_t shape[] = {number(64), number(64)}, other[] = {number(shape[0])},
          strides[] = {number(matrix ? 64 : 1), number(1)};
  const DLTensor x{reinterpret_cast<void*>(number(4096)),
                   {kDLExtDev, 0},
                   random() % 32 ? 1 + matrix : int(random() % 3),
                   {kDLFloat, uint8_t(half ? 16 : 32), 1},
                   shape,
                   random() % 2 ? strides : nullptr,
                   uint64_t(number(0))};
  DLTensor y = x;
  y.ndim = random() % 32 ? 1 : pick(random, std::array{-1, 0, 17}), y.shape = random() % 32 ? other : nullptr;
  const tw_value options[] = {tw_string("flag"), tw_bool(1), tw_string(random() % 32 ? "size" : nullptr),
                              tw_int(number(3))};
  tw_value real = tw_float(0.5);
  real.as.integer = number(real.as.integer);
  std::vector<tw_value> values = {tw_tensor(&x), tw_tensor(&y), tw_tensor(&y)};
  values.resize(name == "tuned" ? 1 : name == "add_many" ? 2 : 3);
  if (half) values = {values[0], tw_int(number(32)), real};
  if (name == "describe")
    values = {values[0], tw_int(number(5)), tw_items(TW_DICT, options, 4 - (random() % 32 == 0)), real};
  if (random() % 16 == 0) values[random() % values.size()] = tw_of_kind(tw_kind(random() % 14));
  values.back().flags = random() % 16 == 0;

  tw_results* results = nullptr;
  const tw_status status =
      tw_call(function, values.data(), values.size(), nullptr, nullptr, random() % 4 ? &results : nullptr);
  // Only a walk can tell that a plan does not fit the calls on its path.
  CHECK(status != TW_ERROR_BUNDLE ||
        std::strstr(tw_last_error(), "does not fit the function that it calls") ||
        std::strstr(tw_last_error(), "lacks the buffers"));
  CHECK(status != TW_ERROR_INTERNAL && !(status && results));
  seen.called += !status;
  if (results) walk(*tw_results_value(results));
  tw_results_release(results);
}

std::string sealed(std::string_view manifest) {
  const bool has_constants = manifest.find("\"captured\"") != manifest.npos;
  const size_t padding = has_constants ? -(32 + manifest.size() + kBinaryBytes) % 256 : 0;
  const std::string binaries(kBinaryBytes + padding, 'b'), constants(256, 'c');
  const uint32_t header[] = {1u + has_constants,        tw::crc32(manifest),       tw::crc32(binaries),
                             uint32_t(manifest.size()), uint32_t(binaries.size()), 0};
  const uint32_t checksum = tw::crc32(constants);
  return "TWBUNDLE" + std::string(reinterpret_cast<Text>(header), sizeof header) + std::string(manifest) +
         binaries +
         (has_constants ? constants + std::string(reinterpret_cast<Text>(&checksum), sizeof checksum) : "");
}

}  // namespace

extern "C" const tw_driver* tw_driver_table() {
  static const tw_driver driver = {
      TW_DRIVER_VERSION,
      kDLExtDev,
      "fuzz",
      [](int32_t* count) { return *count = 1, Text(); },
      [](int32_t, tw_device_info* info) {
        *info = {"Stand-in 90 (1)", "cuda:90 cpu:x86-64 hip:gfx942", INT32_MAX, 132, 0, INT32_MAX,
                 1 << 16,           {INT32_MAX, 65535, 65535},       0};
        return Text();
      },
      [](tw_scope*) { return Text(); },
      [](const tw_scope*) {},
      [](const tw_scope*, const tw_kernel_info* kernel, void**, void**) {
        return touch(kernel->image, kernel->image_bytes), Text();
      },
      [](const tw_scope*, const tw_launch_info* launch) {
        CHECK(launch->grid[0] && launch->grid[1] && launch->grid[2]);
        for (uint32_t index = 0; index < launch->kernel->parameter_count; ++index)
          touch(launch->parameters[index], launch->kernel->parameter_bytes[index]);
        return ++seen.launched, Text();
      },
      [](const tw_scope*, size_t bytes, void** data) {
        CHECK(int64_t(bytes) > 0);
        return *data = std::malloc(std::min<size_t>(bytes, 256)), Text();
      },
      [](const tw_scope*, void* data) { return std::free(data), Text(); },
      [](const tw_scope*, void* to, const void*, size_t bytes) {  // a read, or the constants
        return std::memset(to, 0, bytes), *static_cast<char*>(to) = seen.launched % 3, Text();
      },
      [](const tw_scope*, void*, size_t) { return Text("not for a call"); },
      [](const tw_scope*) { return Text(); },
      nullptr,
      nullptr,
      [](const tw_tensor_map_info* info, void* map) {
        CHECK(info->rank >= 1 && info->rank <= 5);
        return std::memset(map, 0, 128), Text();
      },
      nullptr,
      nullptr,
      nullptr};
  return &driver;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const tw_status loaded = tw_driver_load("");  // the empty name is this program's
  CHECK(loaded == TW_OK);
  const std::string_view manifest(reinterpret_cast<Text>(data), size);
  const std::string bytes = sealed(manifest);
  tw_bundle* bundle;
  const tw_status status = tw_bundle_read(bytes.data(), bytes.size(), &bundle);
  CHECK(status == TW_OK || (status == TW_ERROR_BUNDLE && !bundle));
  if (status) return 0;
  ++seen.read;
  Random random(tw::crc32(manifest));
  for (Text name : {"add_into", "add_many", "describe", "tuned", "tiles", "nested"}) {
    tw_function* function;
    if (tw_bundle_find(bundle, name, &function)) continue;
    for (int turn = 0; turn < 12; ++turn) {
      if (turn == 9) tw_function_configured(function, "more=2", &function);
      call(function, name, random);
    }
  }
  tw_bundle_close(bundle);
  return 0;
}

#ifdef WITH_LIBFUZZER
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t limit);

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t limit, unsigned seed) {
  Random random(seed);
  if (!size || random() % 8 == 0) return LLVMFuzzerMutate(data, size, limit);
  std::string text(data, data + size);
  mutate(text, random);
  return text.copy(reinterpret_cast<char*>(data), limit);
}
#else
// `fuzz COUNT FILE...` runs each file as it is, and then COUNT changed copies of it.
int main(int argc, char** argv) {
  for (int index = 2; index < argc; ++index) {
    std::ostringstream original;
    original << std::ifstream(argv[index]).rdbuf();
    Random random(index);
    for (int turn = 0; turn <= std::atoi(argv[1]); ++turn) {
      std::string text = original.str();
      for (int changes = turn ? 1 + turn % 2 : 0; changes-- && !text.empty();) mutate(text, random);
      LLVMFuzzerTestOneInput(reinterpret_cast<const uint8_t*>(text.data()), text.size());
    }
  }
  std::printf("%ld %ld %ld\n", seen.read, seen.called, seen.launched);
}
#endif
